"""The last step of a fit: mixing in the simple candidates, adding effects, and calibrating."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from delm.data.dataset import Block
from delm.fitting.interactions.fit import Interactions, fit_interactions
from delm.fitting.recipe import Finished, Job, LinearModel
from delm.fitting.reductions import Measure
from delm.fitting.sampling import most_scored_rows
from delm.fitting.scaling import table_range
from delm.fitting.selection import Judge, mixed
from delm.fitting.survey import with_numbers
from delm.fitting.targets import (
    ClassTargets,
    Logits,
    LogTargets,
    RealTargets,
    Targets,
    probabilities_of,
    row_log_losses,
)
from delm.fitting.training_data import TrainingData, computed, targets_of, with_raw
from delm.layers import Clip, LinearPart, Output, Readout
from delm.losses import LogLoss, Quantile, Tweedie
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
) -> tuple[Network, dict[str, Any]]:
    """Give the network its readout, linear part, effects and calibration, and report on them.

    `data` is the input of the first hidden layer, with the folds that `finished` has scores for.
    """
    targets, dtype = data.labelled, finished.hidden[-1].dtype
    model = Output((), sum(network.hidden, ()), finished.readout)
    if not data.folds:
        return _with_parts(network, targets, model, dtype), {"interactions_": []}
    judge, candidates = Judge.of(data.folds, targets), _Candidates.of(job, data, finished)
    scores = dict(candidates.scores)
    linear = candidates.linear if job.recipe.mixes_candidates else None
    if linear:
        weights = _weights(data, judge, list(scores.values()))
        scores["model"] = mixed(list(scores.values()), weights)
        network = replace(network, clip=table_range(job, data)) if data.is_table else network
        model = _mixture(job, data, network.clip, model, candidates, weights)

    found = Interactions()
    if job.recipe.has_effects and (data.is_table or job.recipe.interactions != "auto"):
        found = fit_interactions(job, data, network.intake, model, scores["model"])
    scores["model"] = scores["model"] + found.scores

    reporter, offsets = _real_rows(data)
    told = slice(len(reporter.T))
    curves = _curves(data, reporter, scores["model"][told] + offsets)
    if linear:
        wanted = _base_rate(data, judge, list(candidates.scores.values()), weights)
        shift = _shift_to(wanted, targets, judge, scores["model"], curves)
        scores["model"] += shift
        model = replace(model, readout=model.readout.but(intercept=model.readout.intercept + shift))
    real = {name: each[told] + offsets for name, each in reversed(scores.items())}
    losses = {
        name: _reported_loss(data, reporter, each, curves if name == "model" else None)
        for name, each in real.items()
    }
    network = _with_parts(network, targets, replace(model, added=found.effects), dtype)
    if not (curves or network.levels):
        further = np.broadcast_to(found.scores, scores["model"].shape)[told] + offsets
        curves = _intervals(job, data, model, replace(reporter.rows, X=real["model"]), further)
    if linear and isinstance(targets.loss, Tweedie):
        network = _matching_total(job, network)
    reports = {"validation_losses_": losses, "interactions_": list(found.names)}
    return replace(network, calibration=curves), reports


def _real_rows(data: TrainingData) -> tuple[Judge, Any]:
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


def _beside_target(block: Block) -> Block:
    return replace(block, X=np.hstack([block.X, block.y]))


def _matching_total(job: Job, network: Network) -> Network:
    """Scale the predictions so that they add up to the training rows' total, as a GLM's do."""
    rows = with_numbers(job.rows, job.task).then(*network.predicting_layers(), _beside_target)
    predicted, actual = job.engine.reduce(rows, Measure(2), "Matching the total").mean
    intercept = network.readout.intercept + np.log(actual / predicted)
    return replace(network, readout=replace(network.readout, intercept=intercept))


def in_output_units(targets: Targets, weights: np.ndarray) -> np.ndarray:
    """Turn what adds to the scores of the encoded targets into what adds to the readout's."""
    return np.asarray(targets.readout(weights, np.zeros(targets.width), _FLOAT64).weights)


def _with_parts(network: Network, targets: Targets, model: Output, dtype: np.dtype) -> Network:
    """Give the network the parts of a model whose scores are those of the encoded targets."""
    linear, scaled = model.linear, partial(in_output_units, targets)
    return replace(
        network,
        readout=targets.readout(model.readout.weights, model.readout.intercept, dtype),
        linear=linear
        and replace(linear, weights=scaled(linear.weights), trend=scaled(linear.trend)),
        added=tuple(replace(each, values=scaled(each.values)) for each in cast(Any, model.added)),
    )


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
    """Give what to add to log odds or logarithms, so that their mean prediction is that wanted.

    Quantiles are shifted until the right share of the targets lies below each.
    """
    shift, loss = np.zeros(scores.shape[1]), judge.loss
    if isinstance(loss, Quantile):
        return loss.best_constant(judge.T - scores, judge.shares)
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


def _mixture(
    job: Job,
    data: TrainingData,
    clip: Clip | None,
    model: Output,
    candidates: _Candidates,
    weights: np.ndarray,
) -> Output:
    """Mix the constant and the linear model in. Beyond a table's range, its slopes alone go on."""
    linear, readout = cast(LinearModel, candidates.linear), model.readout
    coef = weights[2] * readout.weights if weights[2] else np.zeros_like(readout.weights)
    intercept = mixed([candidates.constant, linear.intercept, readout.intercept], weights)
    model = replace(model, readout=Readout(coef, intercept))
    ends = np.full((4, len(linear.slopes)), [[-np.inf], [np.inf]] * 2)
    if clip:
        plain = slice(len(clip.lowest) - (job.codes.n_columns if job.codes else 0))
        lowest, highest, mean = clip.lowest[plain], clip.highest[plain], data.columns.mean[plain]
        sides = np.array([mean - lowest, highest - mean]).clip(0) + np.finfo(np.float32).tiny
        margins = np.clip(sides / sides[::-1] * _FEW_ROWS / data.n_distinct, 1, _WIDEST_MARGIN)
        below, above = margins * (highest - lowest)
        ends[:, plain] = lowest, highest, lowest - below, highest + above
    elif not weights[1]:
        return model
    lowest, highest, floor, ceiling = ends
    within, trend = weights[1] * linear.slopes, (1 - weights[0]) * linear.slopes
    part = LinearPart(linear.centre, lowest, highest, floor, ceiling, within, trend)
    return replace(model, linear=part)


def _curves(data: TrainingData, judge: Judge, scores: np.ndarray) -> Calibration | None:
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


def _intervals(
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
    unlinked = targets.readout(np.eye(targets.width), np.zeros(targets.width), _FLOAT64)
    fitted, predicted = unlinked(own + further[used]), unlinked(rows.X)
    actual = rows.y * targets.scale + targets.mean
    # Whole-number targets have few distinct errors, and a width just short of one would miss it.
    predicted = np.where(abs(fitted - actual) > abs(predicted - actual), fitted, predicted)
    return interval_calibration(predicted, actual, rows.weights, units, H)


def _reported_loss(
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
