"""Calibrating a readout on a sample of rows, each predicted as if it had been left out."""

from dataclasses import replace

import numpy as np

from delm.data.dataset import Block
from delm.data.inputs import Task
from delm.fitting.newton import Linearised
from delm.fitting.sampling import MOST_COPIES, all_repeat, tempered_inputs, unmerged
from delm.fitting.survey import CALIBRATION_ROWS
from delm.fitting.targets import Targets
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, Readout, apply
from delm.maths.calibration import Calibration
from delm.maths.devices import HOST
from delm.maths.intervals import interval_units
from delm.maths.ridge import DirectSystem, RidgeSystem
from delm.maths.workspace import slices
from delm.readouts.base import Problem, Solution

_TILE_ROWS = 250
# Where leverage is this slight, its mean over one tile stands for that of each later row.
_SLIGHT_LEVERAGE = 0.15


def calibration_bytes(problem: Problem, task: Task) -> int:
    """The memory that calibrating takes."""
    n_rows = min(problem.n_rows, CALIBRATION_ROWS)
    per_output = 72 if task == "regression" else 104
    return n_rows * problem.n_targets * per_output + 40 * min(n_rows, _TILE_ROWS) * problem.n_units


def calibration_of(fit: Solution, data: TrainingData, l1_ratio: float) -> Calibration | None:
    """Calibrate on the probe, unless the solver had to before those rows rejoined."""
    if (rows := data.probe) is None or data.probe_is_about_to_rejoin:
        return fit.calibration
    left_out = weights_to_leave_out(rows.weights, data.typical_weight) * data.probe_is_trained_on
    solved_for = replace(rows, weights=left_out)
    if isinstance(data.targets, Linearised):
        solved_for = data.targets(solved_for)
    ridge_alpha = fit.alpha * (1 - l1_ratio)
    # Rows of a few groups or times are too narrow a basis for a spread that follows the units.
    n_telling = 0 if data.is_grouped else None
    return calibrate(
        fit.system,
        ridge_alpha,
        fit.coef,
        fit.hidden,
        data.labelled,
        rows,
        solved_for,
        data.typical_weight,
        l1_ratio > 0,
        n_telling,
    )


def calibrate(
    system: RidgeSystem,
    alpha: float,
    coef: np.ndarray,
    layers: Chain,
    targets: Targets,
    rows: Block,
    solved_for: Block,
    row_weight: float,
    is_sparse: bool,
    n_telling: int | None = None,
) -> Calibration:
    """Calibrate on rows. `solved_for` has their T, and the weight to leave out of each.

    `row_weight` is that of one independent row.
    """
    left_out = solved_for.weights
    telling = interval_units(len(coef), len(rows))[:n_telling]
    activations = np.empty((len(rows), len(telling)))
    leverage_system, units = system, np.arange(len(coef))
    if is_sparse:  # to first order, it is least squares on the units in use
        assert isinstance(system, DirectSystem)
        used = np.flatnonzero(coef.any(axis=1)) if coef.any() else np.arange(1)
        leverage_system = DirectSystem(system.moments.of_units(used), system.precision)
        units = used
    elif left_out.any() and not system.is_constant and alpha < (floor := _floor(system, left_out)):
        alpha = floor
        coef = system.coefficients(system.safe_factor(alpha).solve(system.rhs))

    predicted = T = targets.matrix(solved_for.y, np.dtype(np.float64)).copy()
    usual = None if left_out.any() else 0.0  # leverage for each unit of weight
    *layers_there, readout = system.matrix.device.put(
        (*layers, Readout(coef, system.intercept(coef)))
    )
    for tile in slices(len(rows), _TILE_ROWS):
        H = apply(layers_there, rows.X[tile])
        errors = HOST.put(apply([readout], H)) - T[tile]
        activations[tile] = (H := HOST.put(H))[:, telling]
        if usual is None:
            H = H[:, units] if is_sparse else H
            leverage = leverage_system.leverage(H, left_out[tile], alpha)
            if np.quantile(leverage, 0.99) < _SLIGHT_LEVERAGE:
                usual = leverage.sum() / left_out[tile].sum()
        else:
            leverage = np.minimum(usual * left_out[tile], _SLIGHT_LEVERAGE)
        predicted[tile] += errors / np.maximum(1 - leverage, 1e-9)[:, None]
    rows, places = unmerged(replace(rows, X=predicted, weights=tempered_inputs(rows)), row_weight)
    return targets.calibration(rows, telling, activations[places])


def _floor(system: RidgeSystem, left_out: np.ndarray) -> float:
    """The least alpha to trust. Near interpolation a left-out error is 0/0, so rounding decides."""
    may_interpolate = system.weight / left_out.mean() < 2 * len(system.h_mean)
    return 1e-7 * system.trace / system.matrix.size * may_interpolate


def weights_to_leave_out(weights: np.ndarray, mean_row_weight: float) -> np.ndarray:
    """For a sample in which the copies of a row have become one."""
    n_copies = 1 if all_repeat(weights, mean_row_weight) else MOST_COPIES
    return np.minimum(weights, mean_row_weight * n_copies)
