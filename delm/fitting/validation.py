"""Scoring a model on validation rows, and warning when training stops short."""

import warnings

import numpy as np

from delm.data.dataset import Dataset
from delm.fitting.targets import Targets
from delm.fitting.training_data import tiles
from delm.maths.devices import HOST, device_of


def warn_unconverged(message: str) -> None:
    from sklearn.exceptions import ConvergenceWarning  # which workers need not import

    warnings.warn(message, ConvergenceWarning, stacklevel=3)


def summed_losses(
    features: Dataset, coefs: np.ndarray, intercepts: np.ndarray, targets: Targets
) -> tuple[np.ndarray, float]:
    """Sum the losses of k readouts, given as (k, n_features, n_targets) and (k, n_targets).

    Give an array of shape (k, n_variants), of which each readout's lowest counts, and the weight.
    """
    coef, sums, weight = np.hstack(list(coefs), dtype=features.dtype), np.zeros(()), 0.0
    for tile in tiles(features):
        if len(tile):
            products = HOST.put(tile.X @ device_of(tile.X).put(coef))
            scores = products.reshape(-1, *intercepts.shape) + intercepts
            sums = sums + np.tensordot(tile.weights, targets.losses(scores, tile.y), 1)
            weight += tile.weights.sum()
    return sums, weight


def validation_loss(
    features: Dataset, coef: np.ndarray, intercept: np.ndarray, targets: Targets
) -> float:
    """Give the mean loss of one readout."""
    coefs, intercepts = HOST.put(coef)[None], HOST.put(intercept)[None]
    sums, weight = summed_losses(features, coefs, intercepts, targets)
    return float(sums.min() / weight)
