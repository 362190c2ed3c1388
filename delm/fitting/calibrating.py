"""Calibrating a fit on its out-of-fold scores: base rates, probabilities and intervals."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from delm.data.dataset import Block
from delm.fitting.recipe import Job
from delm.fitting.reductions import Measure
from delm.fitting.sampling import most_scored_rows
from delm.fitting.selection import Judge, mixed
from delm.fitting.survey import with_numbers
from delm.fitting.targets import (
    Logits,
    LogTargets,
    RealTargets,
    Targets,
    probabilities_of,
    row_log_losses,
)
from delm.fitting.training_data import TrainingData, computed, targets_of, with_raw
from delm.layers import Output
from delm.losses import LogLoss, Quantile, Tweedie
from delm.maths.calibration import Calibration
from delm.maths.intervals import interval_calibration, interval_units
from delm.model import Network

_FLOAT64 = np.dtype(np.float64)
# Intervals are calibrated on at most this many rows, since that needs their activations.
_INTERVAL_ROWS = 2500


def check_calibration_fits(job: Job) -> None:
    n_rows = job.n_sampled * min(1, job.n_folds * job.recipe.validation_fraction)
    n_rows = min(int(n_rows), most_scored_rows(job.n_targets))
    job.engine.require(
        n_rows * job.n_targets * (72 if job.task == "regression" else 104),
        f"Calibrating {job.n_targets:,} outputs",
        "Use more memory, or fit fewer targets at a time.",
    )


def real_rows(data: TrainingData) -> tuple[Judge, Any]:
    """Give the validation rows as they were before any offsets were taken out, and the offsets."""
    judge = Judge.of(data.telling_folds, data.labelled)
    if not data.offsetting:
        return judge, 0.0
    raw = np.concatenate([targets_of(with_raw(f.validation)).raw for f in data.telling_folds])
    rows, offsets = data.offsetting.undone(replace(judge.rows, raw=raw), data.labelled)
    return replace(judge, rows=rows, T=data.labelled.matrix(rows.y, _FLOAT64)), offsets


def _real_targets(data: TrainingData) -> RealTargets:
    """Give a regressor's targets, for scores that include any offsets, which no limit binds."""
    targets = cast(RealTargets, data.labelled)
    is_limited = data.offsetting and isinstance(targets, LogTargets)
    return replace(cast(LogTargets, targets), highest=np.inf) if is_limited else targets


def probability_curves(data: TrainingData, judge: Judge, scores: np.ndarray) -> Calibration | None:
    """Fit the curves from a classifier's out-of-fold scores to its probabilities."""
    if isinstance(targets := data.labelled, RealTargets):
        return None
    rows = replace(judge.rows, X=scores)
    found = targets.calibration(rows, np.empty(0, int), scores[:, :0])
    if isinstance(targets, Logits):  # which are probabilities already, and keep the base rate
        plain = found | {"values": targets.plain_curves}
        gains = row_log_losses(targets, rows, plain) - row_log_losses(targets, rows, found)
        # A curve would rescale an offset too.
        return found if judge.is_clear(gains, 0.5) and not data.offsetting else plain
    return found


def intervals(
    job: Job, data: TrainingData, model: Output, rows: Block, further: np.ndarray
) -> Calibration:
    """Calibrate a regressor's intervals on rows whose X is their out-of-fold scores.

    Of those scores, the `further` part is not the `model`'s, but that of effects and offsets.
    """
    targets, folds = _real_targets(data), data.telling_folds
    n_each = _INTERVAL_ROWS // len(folds)
    used = np.flatnonzero(np.concatenate([np.arange(f.validation.n_rows) for f in folds]) < n_each)
    # Rows of a few groups or times are too narrow a basis for a width that follows the units.
    # Such a width would not be monotone either.
    units = interval_units(model.readout.shape[0], len(used) * (not (data.is_grouped or job.signs)))
    model, rows = replace(model, units=tuple(units.tolist())), rows[used]
    found = [computed(fold.validation.then(model), n_each).X for fold in folds]
    own, H = np.hsplit(np.concatenate(found), [targets.width])
    inverse_link = targets.readout(np.eye(targets.width), np.zeros(targets.width), _FLOAT64)
    fitted, predicted = inverse_link(own + further[used]), inverse_link(rows.X)
    actual = rows.y * targets.scale + targets.mean
    # Whole-number targets have few distinct errors, and a width just short of one would miss it.
    predicted = np.where(abs(fitted - actual) > abs(predicted - actual), fitted, predicted)
    groups = rows.groups if data.is_grouped else None
    return interval_calibration(predicted, actual, rows.weights, units, H, groups)


def base_rate(
    data: TrainingData, judge: Judge, scores: list[np.ndarray], weights: np.ndarray
) -> np.ndarray:
    """Give the mean prediction that the validation rows should have.

    That is their mean target as far as they are all the rows, and otherwise what the candidates
    predict, since those learned from the other rows too.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        predicted = mixed([judge.shares @ judge.loss.predictions(each) for each in scores], weights)
    share = min(1, len(judge.T) / data.n_distinct)
    return np.asarray(share * (judge.shares @ judge.T) + (1 - share) * predicted)


def shift_to(
    wanted: np.ndarray,
    targets: Targets,
    judge: Judge,
    scores: np.ndarray,
    curves: Calibration | None,
) -> np.ndarray:
    """Give what to add to log odds or logarithms, so that their mean prediction is that wanted.

    Quantiles are shifted until the right share of the targets lies below each.
    """
    shift, loss = np.zeros(scores.shape[1]), judge.loss
    if isinstance(loss, Quantile):
        return loss.best_constant(judge.T - scores, judge.shares)
    if not isinstance(loss, LogLoss | Tweedie):
        return shift

    def link(predictions: np.ndarray) -> np.ndarray:
        return loss.best_constant(np.broadcast_to(predictions, scores.shape), judge.shares)

    for _ in range(3):
        if curves is None:
            predictions = loss.predictions(scores + shift)
        else:
            predictions = probabilities_of(targets, scores + shift, curves)[:, -targets.width :]
        shift += link(wanted) - link(predictions)
    # Where the scores are nearly flawless, a shift changes the mean only by spoiling them.
    return shift if judge.mean_loss(scores + shift) < 1.01 * judge.mean_loss(scores) else 0 * shift


def _beside_target(block: Block) -> Block:
    return replace(block, X=np.hstack([block.X, block.y]))


def matching_total(job: Job, network: Network) -> Network:
    """Scale the predictions so that they add up to the training rows' total, as a GLM's do."""
    rows = with_numbers(job.rows, job.task).then(*network.predicting_layers(), _beside_target)
    predicted, actual = job.engine.reduce(rows, Measure(2), "Matching the total").mean
    intercept = network.readout.intercept + np.log(actual / predicted)
    return replace(network, readout=replace(network.readout, intercept=intercept))


def reported_loss(
    data: TrainingData, judge: Judge, scores: np.ndarray, calibration: Calibration | None
) -> float:
    """Give the log loss of the probabilities, or a regressor's loss in the units of y."""
    rows, targets = replace(judge.rows, X=scores), data.labelled
    if isinstance(targets, RealTargets):
        return float(judge.shares @ _real_targets(data).reported_losses(scores, judge.T))
    if calibration is None and isinstance(targets, Logits):
        calibration = {"values": targets.plain_curves, "n_rows": len(rows)}
    calibration = calibration or targets.calibration(rows, np.empty(0, int), scores[:, :0])
    return float(judge.shares @ row_log_losses(targets, rows, calibration))
