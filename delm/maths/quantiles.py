"""Quantiles of weighted values."""

import numpy as np
import numpy.typing as npt


def weighted_quantiles(
    values: np.ndarray, weights: np.ndarray, levels: npt.ArrayLike
) -> np.ndarray:
    """Return the lowest value whose share of cumulative weight reaches each level (to 1e-9)."""
    order = np.argsort(values)
    totals = np.cumsum(weights[order])
    places = np.searchsorted(totals, (np.asarray(levels) - 1e-9) * totals[-1])
    return np.asarray(values[order[np.minimum(places, len(values) - 1)]])
