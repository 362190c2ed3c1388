"""The linear baseline on the input columns, which the network is compared and blended with."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np

from delm.data.dataset import Block
from delm.data.inputs import rows_in_memory
from delm.engine.cache import tiles_of
from delm.fitting.newton import constant_readout, tuning_loss, working_rows
from delm.fitting.recipe import Job
from delm.fitting.results import LinearModel
from delm.fitting.sampling import max_sample_rows
from delm.fitting.scaling import linear_scaling
from delm.fitting.targets import Targets, score_directions
from delm.fitting.training_data import TrainingData, computed
from delm.layers import Readout
from delm.losses import Loss
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem, DualSystem, RidgeSystem
from delm.readouts.base import validation_error
from delm.readouts.penalty import Penalty

_FLOAT64 = np.dtype(np.float64)
# Newton's method stops after this many steps, or when a step gains under this fraction of the loss.
_MOST_STEPS, _LEAST_GAIN = 8, 0.01
# The minimum alpha, per unit of row weight, when correcting an existing model's scores.
_LEAST_CORRECTING = 0.01


def linear_model(job: Job, data: TrainingData) -> LinearModel:
    """Fit a regularised linear model to each fold's in-memory sample, and average the models."""
    targets, scaling = data.labelled, linear_scaling(job, data)
    n_rows = max_sample_rows(scaling.shape[0] + targets.width, data.sampled.n_rows)
    trains = [computed(fold.sample.then(scaling), n_rows) for fold in data.folds]
    validations = [computed(fold.validation.then(scaling)) for fold in data.folds]
    readout, scores = fit_on_folds(data, trains, validations, weight_signs(job, data))
    return LinearModel.of(scaling, readout, scores)


def weight_signs(job: Job, data: TrainingData) -> np.ndarray | None:
    """Return the sign that `monotonic_cst` imposes on each linear coefficient, or None."""
    signs = np.outer(job.directions(data.train.width), score_directions(data.labelled))
    return signs if job.signs else None


def fit_on_folds(
    data: TrainingData,
    trains: list[Block],
    validations: list[Block],
    signs: np.ndarray | None = None,
    n_given: int = 0,
    share: float = 1,
) -> tuple[Readout, np.ndarray]:
    """Fit a ridge to each fold by Newton's method. Return the mean model and out-of-fold scores.

    The first `n_given` columns of X hold an existing model's scores, to which the ridge adds. If
    the rows are only a `share` of all the data, that share of the steps is taken, to limit the
    change.
    """
    targets, penalty = data.labelled, Penalty("auto", signs=signs)
    n_inputs, validation = trains[0].X.shape[1] - n_given, list(map(rows_in_memory, validations))

    def with_given(coef: np.ndarray) -> np.ndarray:
        """Prepend identity weights for the given scores to one or several coefficient matrices."""
        given = np.eye(n_given, targets.width)
        return np.concatenate([np.broadcast_to(given, (*coef.shape[:-2], *given.shape)), coef], -2)

    def error(trials: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        return validation_error(validation, targets, [(with_given(c), each) for c, each in trials])

    firsts = [constant_readout(targets, rows, n_inputs) for rows in trains]
    readouts = [
        Readout(with_given(each.weights), each.intercept * (not n_given)) for each in firsts
    ]
    lowest = np.inf
    for n_taken in range(ceil(share * _MOST_STEPS) if targets.loss.needs_newton else 1):
        loss = tuning_loss(targets.loss, n_taken)
        steps = map(partial(_newton_rows, targets, loss, n_given), trains, readouts)
        systems = [_system(rows, is_direct=signs is not None) for rows in steps]
        penalty = replace(penalty, least=_LEAST_CORRECTING * systems[0].weight * bool(n_given))
        curve = penalty.choose(systems, targets.scale, data.n_distinct, error)
        before, lowest = lowest, curve.errors.min()
        if lowest < before:
            coefs = [penalty.solve(system, curve.best, targets.scale) for system in systems]
            pairs = zip(coefs, systems, strict=True)
            readouts = [Readout(with_given(coef), system.intercept(coef)) for coef, system in pairs]
        if not lowest < (1 - _LEAST_GAIN) * before:
            break
    weights = np.mean([each.weights[n_given:] for each in readouts], axis=0)
    mean = Readout(weights, np.mean([each.intercept for each in readouts], axis=0))
    return mean, np.concatenate(list(map(_scores, readouts, validations)))


def _scores(readout: Readout, rows: Block) -> np.ndarray:
    return np.asarray(rows.X @ readout.weights.astype(rows.X.dtype) + readout.intercept)


def _newton_rows(
    targets: Targets, loss: Loss, n_given: int, rows: Block, readout: Readout
) -> Block:
    """Return the weighted least-squares rows for one Newton step from `readout`."""
    scores, T = _scores(readout, rows), targets.matrix(rows.y, _FLOAT64)
    rows = working_rows(loss.suited_to(scores - T, rows.weights), replace(rows, y=T), scores)
    return replace(rows, X=rows.X[:, n_given:], y=rows.y - rows.X[:, :n_given]) if n_given else rows


def _system(rows: Block, is_direct: bool) -> RidgeSystem:
    if len(rows) < rows.X.shape[1] and not is_direct:
        return DualSystem(rows.X.astype(_FLOAT64), rows.y, rows.weights)
    moments = Moments(rows.X.shape[1], rows.y.shape[1])
    for tile in tiles_of(rows, 2048):
        moments.add(tile.X.astype(_FLOAT64), tile.y, tile.weights)
    return DirectSystem(moments, _FLOAT64)
