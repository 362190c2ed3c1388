"""Compute a ridge's leave-one-out predictions for its training rows, from their leverages."""

import numpy as np

from delm.data.dataset import Block
from delm.fitting.sampling import MOST_COPIES, is_heavily_duplicated
from delm.fitting.targets import Targets
from delm.layers import Readout, apply
from delm.maths.devices import HOST
from delm.maths.ridge import DirectSystem, RidgeSystem
from delm.maths.workspace import slices
from delm.readouts.base import Solution

_TILE_ROWS = 250
# If 99% of a block's leverages are below this, their mean is used for all the later rows.
_SLIGHT_LEVERAGE = 0.15


def left_out_scores(
    fit: Solution, targets: Targets, rows: Block, row_weight: float, l1_ratio: float
) -> np.ndarray:
    """Return the leave-one-out scores of `rows`, whose X is the input of `fit.hidden`.

    `row_weight` is the typical weight of one row before duplicates were merged.
    """
    system, alpha, coef = fit.system, fit.alpha * (1 - l1_ratio), fit.coef
    # Merged duplicates are left out together, unless the data is heavily duplicated.
    n_copies = 1 if is_heavily_duplicated(rows.weights, row_weight) else MOST_COPIES
    left_out = np.minimum(rows.weights, row_weight * n_copies)
    leverage_system, units = system, np.arange(len(coef))
    if l1_ratio:  # to first order, the fit is least squares on the units with non-zero weights
        assert isinstance(system, DirectSystem)
        units = np.flatnonzero(coef.any(axis=1)) if coef.any() else np.arange(1)
        leverage_system = DirectSystem(system.moments.select_units(units), system.precision)
    elif not system.is_constant and alpha < _min_alpha(system, left_out):
        alpha = _min_alpha(system, left_out)
        coef = system.coefficients(system.safe_factor(alpha).solve(system.rhs))
    scores = targets.matrix(rows.y, np.dtype(np.float64)).copy()
    *layers, readout = system.matrix.device.put(
        (*fit.hidden, Readout(coef, system.intercept(coef)))
    )
    usual = None  # the mean leverage per unit of row weight
    for tile in slices(len(rows), _TILE_ROWS):
        H = apply(layers, rows.X[tile])
        errors = HOST.put(apply([readout], H)) - scores[tile]
        if usual is None:
            leverage = leverage_system.leverage(HOST.put(H)[:, units], left_out[tile], alpha)
            if np.quantile(leverage, 0.99) < _SLIGHT_LEVERAGE:
                usual = leverage.sum() / left_out[tile].sum()
        else:
            leverage = np.minimum(usual * left_out[tile], _SLIGHT_LEVERAGE)
        scores[tile] += errors / np.maximum(1 - leverage, 1e-9)[:, None]
    return np.asarray(scores)


def _min_alpha(system: RidgeSystem, left_out: np.ndarray) -> float:
    """Return the smallest safe alpha. Near interpolation, a leave-one-out error tends to 0/0."""
    may_interpolate = system.weight / left_out.mean() < 2 * len(system.h_mean)
    return float(1e-7 * system.trace / system.matrix.size * may_interpolate)
