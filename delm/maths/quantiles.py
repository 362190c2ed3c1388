"""Quantiles of weighted values."""

from typing import Any

import numpy as np


def weighted_quantiles(values: np.ndarray, weights: np.ndarray, levels: Any) -> np.ndarray:
    """Give the lowest value at which each level of the weight is reached, but for rounding."""
    order = np.argsort(values)
    totals = np.cumsum(weights[order])
    places = np.searchsorted(totals, (np.asarray(levels) - 1e-9) * totals[-1])
    return np.asarray(values[order[np.minimum(places, len(values) - 1)]])
