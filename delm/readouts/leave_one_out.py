"""Scoring a ridge's own training rows, each as if it had been left out."""

import numpy as np

from delm.data.dataset import Block
from delm.fitting.sampling import MOST_COPIES, all_repeat
from delm.fitting.targets import Targets
from delm.layers import Readout, apply
from delm.maths.devices import HOST
from delm.maths.ridge import DirectSystem, RidgeSystem
from delm.maths.workspace import slices
from delm.readouts.base import Solution

_TILE_ROWS = 250
# Where leverage is this slight, its mean over one tile stands for that of each later row.
_SLIGHT_LEVERAGE = 0.15


def left_out_scores(
    fit: Solution, targets: Targets, rows: Block, row_weight: float, l1_ratio: float
) -> np.ndarray:
    """Score rows whose X is the input of `fit.hidden`. `row_weight` is that of one row."""
    system, alpha, coef = fit.system, fit.alpha * (1 - l1_ratio), fit.coef
    # The copies of a row have become one, and are left out together unless all the rows repeat.
    n_copies = 1 if all_repeat(rows.weights, row_weight) else MOST_COPIES
    left_out = np.minimum(rows.weights, row_weight * n_copies)
    leverage_system, units = system, np.arange(len(coef))
    if l1_ratio:  # to first order, it is least squares on the units in use
        assert isinstance(system, DirectSystem)
        units = np.flatnonzero(coef.any(axis=1)) if coef.any() else np.arange(1)
        leverage_system = DirectSystem(system.moments.of_units(units), system.precision)
    elif not system.is_constant and alpha < (floor := _floor(system, left_out)):
        alpha = floor
        coef = system.coefficients(system.safe_factor(alpha).solve(system.rhs))
    scores = targets.matrix(rows.y, np.dtype(np.float64)).copy()
    *layers, readout = system.matrix.device.put(
        (*fit.hidden, Readout(coef, system.intercept(coef)))
    )
    usual = None  # the leverage of each unit of weight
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


def _floor(system: RidgeSystem, left_out: np.ndarray) -> float:
    """The least alpha to trust. Near interpolation a left-out error is 0/0, so rounding decides."""
    may_interpolate = system.weight / left_out.mean() < 2 * len(system.h_mean)
    return float(1e-7 * system.trace / system.matrix.size * may_interpolate)
