"""The linear model on the raw columns, against which every network is measured."""

from dataclasses import replace
from functools import partial

import numpy as np

from delm.data.dataset import Block
from delm.data.inputs import rows_in_memory
from delm.engine.cache import tiles_of
from delm.fitting.newton import constant_readout, tuning_loss, working_rows
from delm.fitting.recipe import Job, LinearModel
from delm.fitting.sampling import most_sampled_rows
from delm.fitting.scaling import linear_scaling
from delm.fitting.training_data import TrainingData, computed
from delm.layers import Readout
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem, DualSystem, RidgeSystem
from delm.readouts.base import validation_error
from delm.readouts.penalty import Penalty

_FLOAT64 = np.dtype(np.float64)
# Newton's method ends after so many steps, or when one gains less than this share of the loss.
_MOST_STEPS, _LEAST_GAIN = 8, 0.01


def linear_model(job: Job, data: TrainingData) -> LinearModel:
    """Fit a penalised linear model to each fold's sample on the driver, and average them."""
    targets, scaling = data.labelled, linear_scaling(job, data)
    n_rows = most_sampled_rows(scaling.shape[0] + targets.width, data.sampled.n_rows)
    trains = [computed(fold.sample.then(scaling), n_rows) for fold in data.folds]
    unseen = [computed(fold.validation.then(scaling)) for fold in data.folds]
    truths = [targets.matrix(rows.y, _FLOAT64) for rows in trains]
    readouts = [constant_readout(targets, rows, scaling.shape[0]) for rows in trains]
    error, lowest = partial(validation_error, list(map(rows_in_memory, unseen)), targets), np.inf
    for _ in range(_MOST_STEPS if targets.loss.needs_newton else 1):
        systems = []
        for rows, T, readout in zip(trains, truths, readouts, strict=True):
            scores = _scores(readout, rows)
            loss = tuning_loss(targets.loss).suited_to(scores - T, rows.weights)
            systems.append(_system(working_rows(loss, replace(rows, y=T), scores)))
        curve = Penalty("auto").choose(systems, targets.scale, data.n_distinct, error)
        before, lowest = lowest, curve.errors.min()
        if lowest < before:
            coefs = [system.solve(curve.best) for system in systems]
            readouts = [Readout(c, s.intercept(c)) for c, s in zip(coefs, systems, strict=True)]
        if not lowest < (1 - _LEAST_GAIN) * before:
            break
    return LinearModel(
        centre=scaling.shift.astype(_FLOAT64),
        slopes=np.mean([each.weights for each in readouts], axis=0) * scaling.factor[:, None],
        intercept=np.mean([each.intercept for each in readouts], axis=0),
        scores=np.concatenate(list(map(_scores, readouts, unseen))),
    )


def _scores(readout: Readout, rows: Block) -> np.ndarray:
    return np.asarray(rows.X @ readout.weights.astype(rows.X.dtype) + readout.intercept)


def _system(rows: Block) -> RidgeSystem:
    if len(rows) < rows.X.shape[1]:
        return DualSystem(rows.X.astype(_FLOAT64), rows.y, rows.weights)
    moments = Moments(rows.X.shape[1], rows.y.shape[1])
    for tile in tiles_of(rows, 2048):
        moments.add(tile.X.astype(_FLOAT64), tile.y, tile.weights)
    return DirectSystem(moments, _FLOAT64)
