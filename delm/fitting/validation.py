"""Evaluate readouts on validation rows, and warn when an optimiser does not converge."""

import warnings

import numpy as np

from delm.data.dataset import Dataset
from delm.fitting.targets import Targets
from delm.fitting.training_data import tiles
from delm.maths.devices import HOST, device_of


def warn_unconverged(message: str) -> None:
    from sklearn.exceptions import ConvergenceWarning  # here, so that workers skip the import

    warnings.warn(message, ConvergenceWarning, stacklevel=3)


def summed_losses(
    features: Dataset, coefs: np.ndarray, intercepts: np.ndarray, targets: Targets
) -> tuple[np.ndarray, float]:
    """Return the weighted sums of the losses of k readouts, and the rows' total weight.

    `coefs` is (k, n_features, n_targets) and `intercepts` is (k, n_targets). The sums have the
    shape (k, n_variants), and a readout's loss is its lowest variant: see `targets.losses`.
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
    """Return the weighted mean loss of one readout on the rows of `features`."""
    coefs, intercepts = HOST.put(coef)[None], HOST.put(intercept)[None]
    sums, weight = summed_losses(features, coefs, intercepts, targets)
    return float(sums.min() / weight)
