"""The last step of a fit: the network meets a constant and a linear model, and is calibrated."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from delm.data.dataset import Block
from delm.fitting.recipe import Finished, Job, LinearModel
from delm.fitting.sampling import most_scored_rows
from delm.fitting.scaling import table_range
from delm.fitting.selection import Judge, mixed
from delm.fitting.targets import (
    ClassTargets,
    Logits,
    RealTargets,
    Targets,
    probabilities_of,
    row_log_losses,
)
from delm.fitting.training_data import TrainingData, computed, targets_of
from delm.layers import LinearPart, Output
from delm.losses import LogLoss, Tweedie
from delm.maths.calibration import Calibration
from delm.maths.intervals import interval_calibration, interval_units
from delm.model import Network

_FLOAT64 = np.dtype(np.float64)
# A trend goes on for one range of its column. With few or skewed rows the range is likely to grow,
# so the trend goes on for up to this many.
_WIDEST_MARGIN, _FEW_ROWS = 8, 200
# Intervals are calibrated on at most this many rows, since that needs their activations.
_INTERVAL_ROWS = 2500


@dataclass(frozen=True)
class _Candidates:
    """The out-of-fold scores of a constant, any linear model and the network, in that order."""

    scores: dict[str, np.ndarray]
    constant: np.ndarray
    linear: LinearModel | None

    @classmethod
    def of(cls, job: Job, data: TrainingData, finished: Finished) -> "_Candidates":
        targets, constants, scores = data.labelled, [], []
        for fold, own in zip(data.folds, finished.scores, strict=True):
            rows = targets_of(fold.sample)
            T = targets.matrix(rows.y, _FLOAT64)
            constants.append(targets.loss.best_constant(T, rows.weights))
            scores.append(np.broadcast_to(constants[-1], own.shape))
        found = {"constant": np.concatenate(scores)}
        assert job.recipe.head is not None
        if linear := job.recipe.head.linear_model(job, data):
            found["linear"] = linear.scores
        found["model"] = np.concatenate(finished.scores, dtype=_FLOAT64)
        return cls(found, np.mean(constants, axis=0), linear)


def check_calibration_fits(job: Job) -> None:
    n_rows = job.n_sampled * min(1, job.n_folds * job.recipe.validation_fraction)
    n_rows = min(int(n_rows), most_scored_rows(job.n_targets))
    job.engine.require(
        n_rows * job.n_targets * (72 if job.task == "regression" else 104),
        f"Calibrating {job.n_targets:,} outputs",
        "Use more memory, or fit fewer targets at a time.",
    )


def combined(
    job: Job, data: TrainingData, network: Network, finished: Finished
) -> tuple[Network, dict[str, float]]:
    """Give the network its readout, linear part and calibration. Also give the validation losses.

    `data` is the input of the first hidden layer, with the folds that `finished` has scores for.
    """
    targets, coef, intercept = data.labelled, finished.readout.weights, finished.readout.intercept
    dtype = finished.hidden[-1].dtype
    if not data.folds:
        return replace(network, readout=targets.readout(coef, intercept, dtype)), {}
    judge, candidates = Judge.of(data.folds, targets), _Candidates.of(job, data, finished)
    # Under `order_by`, only the latest rows differ from the training rows as new ones will.
    telling = replace(data, folds=data.folds[:1]) if data.folds[0].is_latest else data
    reporter = Judge.of(telling.folds, targets)
    scores, told = dict(candidates.scores), slice(len(reporter.T))
    linear = candidates.linear if job.recipe.mixes_candidates else None
    if linear:
        weights = _weights(data, judge, list(scores.values()))
        scores["model"] = mixed(list(scores.values()), weights)
    curves = _curves(targets, reporter, scores["model"][told])
    if linear:
        wanted = _base_rate(data, judge, list(candidates.scores.values()), weights)
        shift = _shift_to(wanted, targets, judge, scores["model"], curves)
        scores["model"] += shift
        coef = weights[2] * coef if weights[2] else np.zeros_like(coef)
        intercept = mixed([candidates.constant, linear.intercept, intercept], weights) + shift
        network = _with_linear_part(job, data, network, linear, weights)
    network = replace(network, readout=targets.readout(coef, intercept, dtype))
    calibration = curves or _intervals(
        telling, network, replace(reporter.rows, X=scores["model"][told])
    )
    losses = {
        name: _reported_loss(targets, reporter, each[told], curves if name == "model" else None)
        for name, each in reversed(scores.items())
    }
    return replace(network, calibration=calibration), losses


def _weights(data: TrainingData, judge: Judge, scores: list[np.ndarray]) -> np.ndarray:
    """Weigh the constant, the linear model and the network."""
    # The simple candidates saw only the sample, so on long data they earn little preference.
    n_errors, targets = data.sampled.n_rows / data.n_distinct, data.labelled
    if not isinstance(targets, ClassTargets) or targets.width <= 2:
        return judge.simplest_mix(scores, n_errors)
    # A ridge's scores of many classes are compared as it was tuned: as logits, each at its best.
    losses = np.tensordot(judge.shares, targets.losses(np.stack(scores, axis=1), judge.rows.y), 1)
    sharpness = targets.sharpness[losses.argmin(axis=1)]
    logits = [factor * each for factor, each in zip(sharpness, scores, strict=True)]
    weights = sharpness * replace(judge, loss=LogLoss()).simplest_mix(logits, n_errors)
    return np.asarray(weights / weights.sum())


def _base_rate(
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


def _shift_to(
    wanted: np.ndarray,
    targets: Targets,
    judge: Judge,
    scores: np.ndarray,
    curves: Calibration | None,
) -> np.ndarray:
    """Give what to add to log odds or logarithms, so that their mean prediction is that wanted."""
    shift, loss = np.zeros(scores.shape[1]), judge.loss
    if not isinstance(loss, LogLoss | Tweedie):
        return shift

    def linked(predictions: np.ndarray) -> np.ndarray:
        return loss.best_constant(np.broadcast_to(predictions, scores.shape), judge.shares)

    for _ in range(3):
        if curves is None:
            predictions = loss.predictions(scores + shift)
        else:
            predictions = probabilities_of(targets, scores + shift, curves)[:, -targets.width :]
        shift += linked(wanted) - linked(predictions)
    # Where the scores are nearly flawless, a shift changes the mean only by spoiling them.
    return shift if judge.mean_loss(scores + shift) < 1.01 * judge.mean_loss(scores) else 0 * shift


def _with_linear_part(
    job: Job, data: TrainingData, network: Network, linear: LinearModel, weights: np.ndarray
) -> Network:
    """Add the linear model's share. Beyond a table's range, its slopes alone carry on."""
    slopes = data.labelled.readout(linear.slopes, linear.intercept, _FLOAT64).weights
    ends = np.full((4, len(slopes)), [[-np.inf], [np.inf]] * 2)
    if data.is_table:
        network = replace(network, clip=(clip := table_range(job, data)))
        plain = slice(len(clip.lowest) - (job.codes.n_columns if job.codes else 0))
        lowest, highest, mean = clip.lowest[plain], clip.highest[plain], data.columns.mean[plain]
        sides = np.array([mean - lowest, highest - mean]).clip(0) + np.finfo(np.float32).tiny
        margins = np.clip(sides / sides[::-1] * _FEW_ROWS / data.n_distinct, 1, _WIDEST_MARGIN)
        below, above = margins * (highest - lowest)
        ends[:, plain] = lowest, highest, lowest - below, highest + above
    elif not weights[1]:
        return network
    lowest, highest, floor, ceiling = ends
    within, trend = weights[1] * slopes, (1 - weights[0]) * slopes
    part = LinearPart(linear.centre, lowest, highest, floor, ceiling, within, trend)
    return replace(network, linear=part)


def _curves(targets: Targets, judge: Judge, scores: np.ndarray) -> Calibration | None:
    """Fit the curves from a classifier's out-of-fold scores to its probabilities."""
    if isinstance(targets, RealTargets):
        return None
    rows = replace(judge.rows, X=scores)
    found = targets.calibration(rows, np.empty(0, int), scores[:, :0])
    if isinstance(targets, Logits):  # which are probabilities already, and keep the base rate
        plain = found | {"values": targets.plain_curves}
        gains = row_log_losses(targets, rows, plain) - row_log_losses(targets, rows, found)
        return found if judge.is_clear(gains, 0.5) else plain
    return found


def _intervals(data: TrainingData, network: Network, rows: Block) -> Calibration:
    """Calibrate a regressor's intervals on rows whose X is their out-of-fold scores."""
    targets = cast(RealTargets, data.labelled)
    n_each = _INTERVAL_ROWS // len(data.folds)
    rows = rows[np.concatenate([np.arange(f.validation.n_rows) for f in data.folds]) < n_each]
    # Rows of a few groups or times are too narrow a basis for a width that follows the units.
    units = interval_units(network.widths[-1], len(rows) * (not data.is_grouped))
    output = Output(sum(network.hidden, ()), network.readout, network.linear, units)
    found = [computed(fold.validation.then(output), n_each).X for fold in data.folds]
    fitted, H = np.hsplit(np.concatenate(found), [targets.width])
    unlinked = targets.readout(np.eye(targets.width), np.zeros(targets.width), _FLOAT64)
    predicted, actual = unlinked(rows.X), rows.y * targets.scale + targets.mean
    # Whole-number targets have few distinct errors, and a width just short of one would miss it.
    predicted = np.where(abs(fitted - actual) > abs(predicted - actual), fitted, predicted)
    return interval_calibration(predicted, actual, rows.weights, units, H)


def _reported_loss(
    targets: Targets, judge: Judge, scores: np.ndarray, calibration: Calibration | None
) -> float:
    """Give the log loss of the probabilities, or a regressor's loss in the units of y."""
    rows = replace(judge.rows, X=scores)
    if isinstance(targets, RealTargets):
        return float(judge.shares @ targets.reported_losses(scores, judge.T))
    if calibration is None and isinstance(targets, Logits):
        calibration = {"values": targets.plain_curves, "n_rows": len(rows)}
    calibration = calibration or targets.calibration(rows, np.empty(0, int), scores[:, :0])
    return float(judge.shares @ row_log_losses(targets, rows, calibration))
