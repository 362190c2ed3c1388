"""Calibrate a model's mean prediction, probabilities and intervals on out-of-fold scores."""

from dataclasses import replace
from typing import cast

import numpy as np

from delm.data.dataset import Block
from delm.fitting.recipe import Job
from delm.fitting.reductions import Measure
from delm.fitting.sampling import most_scored_rows
from delm.fitting.selection import ValidationSet, mixed
from delm.fitting.survey import with_numeric_y
from delm.fitting.targets import (
    Logits,
    LogTargets,
    RealTargets,
    Targets,
    probabilities_of,
    row_log_losses,
)
from delm.fitting.training_data import TrainingData, computed, targets_only, with_raw
from delm.layers import Output
from delm.losses import LogLoss, Quantile, Tweedie
from delm.maths.calibration import Calibration
from delm.maths.intervals import interval_calibration, interval_units
from delm.model import Network

_FLOAT64 = np.dtype(np.float64)
# Intervals are calibrated on at most this many rows, because that needs their hidden activations.
_INTERVAL_ROWS = 2500


def check_calibration_fits(job: Job) -> None:
    n_rows = job.n_sampled * min(1, job.n_folds * job.recipe.validation_fraction)
    n_rows = min(int(n_rows), most_scored_rows(job.n_targets))
    job.engine.require(
        n_rows * job.n_targets * (72 if job.task == "regression" else 104),
        f"Calibrating {job.n_targets:,} outputs",
        "Use more memory, or fit fewer targets at a time.",
    )


def validation_without_offsets(data: TrainingData) -> tuple[ValidationSet, np.ndarray | float]:
    """Return the validation set with its original targets and weights, and its rows' offsets."""
    val_set = ValidationSet.of(data.evaluation_folds, data.labelled)
    if not data.offsetting:
        return val_set, 0.0
    raw = np.concatenate([targets_only(with_raw(f.validation)).raw for f in data.evaluation_folds])
    rows, offsets = data.offsetting.undo(replace(val_set.rows, raw=raw), data.labelled)
    return replace(val_set, rows=rows, T=data.labelled.matrix(rows.y, _FLOAT64)), offsets


def _real_targets(data: TrainingData) -> RealTargets:
    """Return a regressor's target encoder, without its cap on predictions if there are offsets."""
    targets = cast(RealTargets, data.labelled)
    is_limited = data.offsetting and isinstance(targets, LogTargets)
    return replace(cast(LogTargets, targets), highest=np.inf) if is_limited else targets


def probability_curves(
    data: TrainingData, val_set: ValidationSet, scores: np.ndarray
) -> Calibration | None:
    """Fit the calibration from out-of-fold scores to probabilities. Return None for a regressor."""
    targets = data.labelled
    if isinstance(targets, RealTargets):
        return None
    rows = replace(val_set.rows, X=scores)
    found = targets.calibration(rows, np.empty(0, int), scores[:, :0])
    if isinstance(targets, Logits):  # log odds are calibrated already, and match the base rate
        plain = found | {"values": targets.identity_curves}
        gains = row_log_losses(targets, rows, plain) - row_log_losses(targets, rows, found)
        # Use the curve only if it clearly helps, and never with an offset, which it would rescale.
        return found if val_set.is_clear(gains, 0.5) and not data.offsetting else plain
    return found


def intervals(
    data: TrainingData, model: Output, rows: Block, added_scores: np.ndarray, is_monotone: bool
) -> Calibration:
    """Calibrate a regressor's prediction intervals on the out-of-fold scores in `rows.X`.

    `added_scores` is the part of those scores that comes from interaction effects and offsets.
    """
    targets, folds = _real_targets(data), data.evaluation_folds
    n_each = _INTERVAL_ROWS // len(folds)
    used = np.flatnonzero(np.concatenate([np.arange(f.validation.n_rows) for f in folds]) < n_each)
    # Let the width depend on hidden units only without groups or monotonic constraints: a few
    # groups or times are too little evidence, and such a width would not be monotonic.
    units = interval_units(
        model.readout.shape[0], len(used) * (not (data.is_grouped or is_monotone))
    )
    model, rows = replace(model, units=tuple(units.tolist())), rows[used]
    found = [computed(fold.validation.then(model), n_each).X for fold in folds]
    own, H = np.hsplit(np.concatenate(found), [targets.width])
    inverse_link = targets.readout(np.eye(targets.width), np.zeros(targets.width), _FLOAT64)
    fitted, predicted = inverse_link(own + added_scores[used]), inverse_link(rows.X)
    actual = rows.y * targets.scale + targets.mean
    # Take the larger of the out-of-fold and the final model's errors. Integer targets have few
    # distinct errors, and an interval that is just short of one would miss all its rows.
    predicted = np.where(abs(fitted - actual) > abs(predicted - actual), fitted, predicted)
    groups = rows.groups if data.is_grouped else None
    return interval_calibration(predicted, actual, rows.weights, units, H, groups)


def base_rate(
    data: TrainingData, val_set: ValidationSet, scores: list[np.ndarray], weights: np.ndarray
) -> np.ndarray:
    """Return the mean prediction that the model should give on the validation rows.

    Their own mean target counts in proportion to their fraction of all the rows. The rest comes
    from the candidates' mean predictions, since the candidates learned from the other rows too.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        predicted = mixed(
            [val_set.shares @ val_set.loss.predictions(each) for each in scores], weights
        )
    share = min(1, len(val_set.T) / data.n_distinct)
    return np.asarray(share * (val_set.shares @ val_set.T) + (1 - share) * predicted)


def intercept_shift(
    wanted: np.ndarray,
    targets: Targets,
    val_set: ValidationSet,
    scores: np.ndarray,
    curves: Calibration | None,
) -> np.ndarray:
    """Return the intercept shift that makes the mean prediction `wanted`, for a log or logit link.

    For a quantile loss, the shift puts the right fraction of the targets below each quantile.
    """
    shift, loss = np.zeros(scores.shape[1]), val_set.loss
    if isinstance(loss, Quantile):
        return loss.best_constant(val_set.T - scores, val_set.shares)
    if not isinstance(loss, LogLoss | Tweedie):
        return shift

    def link(predictions: np.ndarray) -> np.ndarray:
        return loss.best_constant(np.broadcast_to(predictions, scores.shape), val_set.shares)

    for _ in range(3):
        if curves is None:
            predictions = loss.predictions(scores + shift)
        else:
            predictions = probabilities_of(targets, scores + shift, curves)[:, -targets.width :]
        shift += link(wanted) - link(predictions)
    # If the scores are nearly perfect, a shift can move the mean only by spoiling them, so skip it.
    return (
        shift if val_set.mean_loss(scores + shift) < 1.01 * val_set.mean_loss(scores) else 0 * shift
    )


def _beside_target(block: Block) -> Block:
    return replace(block, X=np.hstack([block.X, block.y]))


def match_training_total(job: Job, network: Network) -> Network:
    """Rescale a log-link model so that its predictions sum to the total of y, as a GLM's do."""
    rows = with_numeric_y(job.rows, job.task).then(*network.predicting_layers(), _beside_target)
    predicted, actual = job.engine.reduce(rows, Measure(2), "Matching the total").mean
    intercept = network.readout.intercept + np.log(actual / predicted)
    return replace(network, readout=replace(network.readout, intercept=intercept))


def reported_loss(
    data: TrainingData, val_set: ValidationSet, scores: np.ndarray, calibration: Calibration | None
) -> float:
    """Return a value for `validation_losses_`: the log loss, or a regressor's loss in y's units."""
    rows, targets = replace(val_set.rows, X=scores), data.labelled
    if isinstance(targets, RealTargets):
        return float(val_set.shares @ _real_targets(data).reported_losses(scores, val_set.T))
    if calibration is None and isinstance(targets, Logits):
        calibration = {"values": targets.identity_curves, "n_rows": len(rows)}
    calibration = calibration or targets.calibration(rows, np.empty(0, int), scores[:, :0])
    return float(val_set.shares @ row_log_losses(targets, rows, calibration))
