"""The last step of a fit: mixing in the simple candidates, adding effects, and calibrating."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from delm.fitting.calibrating import (
    base_rate,
    intervals,
    matching_total,
    probability_curves,
    real_rows,
    reported_loss,
    shift_to,
)
from delm.fitting.interactions.fit import Interactions, fit_interactions
from delm.fitting.recipe import Finished, Job, LinearModel
from delm.fitting.scaling import table_range
from delm.fitting.selection import Judge, mixed
from delm.fitting.targets import (
    ClassTargets,
    Targets,
)
from delm.fitting.training_data import TrainingData, targets_of
from delm.layers import Clip, LinearPart, Output, Readout
from delm.losses import LogLoss, Tweedie
from delm.model import Network

_FLOAT64 = np.dtype(np.float64)
# A trend goes on for one range of its column. With few or skewed rows the range is likely to grow,
# so the trend goes on for up to this many.
_WIDEST_MARGIN, _FEW_ROWS = 8, 200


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
        found = fit_interactions(job, data, network.input_spec, model, scores["model"])
    scores["model"] = scores["model"] + found.scores

    reporter, offsets = real_rows(data)
    told = slice(len(reporter.T))
    curves = probability_curves(data, reporter, scores["model"][told] + offsets)
    if linear:
        wanted = base_rate(data, judge, list(candidates.scores.values()), weights)
        shift = shift_to(wanted, targets, judge, scores["model"], curves)
        scores["model"] += shift
        model = replace(model, readout=model.readout.but(intercept=model.readout.intercept + shift))
    real = {name: each[told] + offsets for name, each in reversed(scores.items())}
    losses = {
        name: reported_loss(data, reporter, each, curves if name == "model" else None)
        for name, each in real.items()
    }
    network = _with_parts(network, targets, replace(model, added=found.effects), dtype)
    if not (curves or network.levels):
        further = np.broadcast_to(found.scores, scores["model"].shape)[told] + offsets
        curves = intervals(job, data, model, replace(reporter.rows, X=real["model"]), further)
    if linear and isinstance(targets.loss, Tweedie):
        network = matching_total(job, network)
    reports = {"validation_losses_": losses, "interactions_": list(found.names)}
    return replace(network, calibration=curves), reports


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
