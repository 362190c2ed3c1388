"""The last stage of a fit, which turns the trained network into the final model.

It averages the network with two simpler models, the *baselines*: a constant and a linear model.
It then adds interaction effects, and calibrates probabilities or prediction intervals.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from delm.fitting.calibrating import (
    base_rate,
    intercept_shift,
    intervals,
    match_training_total,
    probability_curves,
    reported_loss,
    validation_without_offsets,
)
from delm.fitting.interactions.fit import Interactions, fit_interactions
from delm.fitting.recipe import Job
from delm.fitting.results import HeadResult, LinearModel
from delm.fitting.scaling import clip_layer
from delm.fitting.selection import ValidationSet, mixed
from delm.fitting.targets import ClassTargets, Targets
from delm.fitting.training_data import TrainingData, targets_only
from delm.input_types import Json
from delm.layers import Clip, LinearPart, Output, Readout, Scale
from delm.losses import LogLoss, Tweedie
from delm.model import Network

_FLOAT64 = np.dtype(np.float64)
# A linear trend extends one column range beyond the training data, so that a value mistyped a
# thousandfold gives no wild prediction. With few rows or a skewed column the range is likely to
# grow, so the trend extends for up to this many ranges.
_WIDEST_MARGIN, _FEW_ROWS = 8, 200


@dataclass(frozen=True)
class _Candidates:
    """The out-of-fold scores of the constant, any linear baseline and the network, in order."""

    scores: dict[str, np.ndarray]
    constant: np.ndarray
    linear: LinearModel | None
    is_own_baseline: bool  # the network is linear, so it serves as the linear baseline

    @classmethod
    def of(cls, job: Job, data: TrainingData, model: Output, finished: HeadResult) -> "_Candidates":
        targets, constants, scores = data.labelled, [], []
        for fold, own in zip(data.folds, finished.scores, strict=True):
            rows = targets_only(fold.sample)
            T = targets.matrix(rows.y, _FLOAT64)
            constants.append(targets.loss.best_constant(T, rows.weights))
            scores.append(np.broadcast_to(constants[-1], own.shape))
        found = {"constant": np.concatenate(scores)}
        own_scores = np.concatenate(finished.scores, dtype=_FLOAT64)
        assert job.recipe.head is not None
        itself = None
        if len(model.hidden) == 1 and isinstance(model.hidden[0], Scale):
            itself = LinearModel.of(model.hidden[0], model.readout, own_scores)
        linear = job.recipe.head.linear_model(job, data, itself)
        if linear:
            found["linear"] = linear.scores
        return cls(
            found | {"model": own_scores}, np.mean(constants, axis=0), linear, linear is itself
        )


def blend_and_calibrate(
    job: Job, data: TrainingData, network: Network, finished: HeadResult
) -> tuple[Network, Json]:
    """Add the readout, linear part, interaction effects and calibration to `network`.

    Also return the fitted attributes `validation_losses_` and `interactions_`. `data` is the first
    hidden layer's input, with the folds that `finished` has scores for.
    """
    targets, dtype = data.labelled, finished.hidden[-1].dtype
    model = Output((), sum(network.hidden, ()), finished.readout)
    if not data.folds:
        return _with_parts(network, targets, model, dtype), {"interactions_": []}
    val_set = ValidationSet.of(data.folds, targets)
    candidates = _Candidates.of(job, data, model, finished)
    scores = dict(candidates.scores)
    linear = candidates.linear if job.recipe.blends_baselines else None
    if linear:
        weights = _blend_weights(data, val_set, list(scores.values()))
        if candidates.is_own_baseline:  # keep the slopes in the readout, where `coef_` reads them
            weights = np.array([weights[0], 0, weights[1] + weights[2]])
        scores["model"] = mixed(list(scores.values()), weights)
        network = replace(network, clip=clip_layer(job, data)) if data.is_table else network
        model = _blended_output(data, job.n_coded, network.clip, model, candidates, weights)

    found = Interactions()
    if job.recipe.has_effects and (data.is_table or job.recipe.interactions != "auto"):
        found = fit_interactions(job, data, network.input_spec, model, scores["model"])
    scores["model"] = scores["model"] + found.scores

    evaluation, offsets = validation_without_offsets(data)
    evaluated = slice(len(evaluation.T))
    curves = probability_curves(data, evaluation, scores["model"][evaluated] + offsets)
    if linear:
        wanted = base_rate(data, val_set, list(candidates.scores.values()), weights)
        shift = intercept_shift(wanted, targets, val_set, scores["model"], curves)
        scores["model"] += shift
        model = replace(model, readout=model.readout.but(intercept=model.readout.intercept + shift))
    real = {name: each[evaluated] + offsets for name, each in reversed(scores.items())}
    losses = {
        name: reported_loss(data, evaluation, each, curves if name == "model" else None)
        for name, each in real.items()
    }
    network = _with_parts(network, targets, replace(model, added=found.effects), dtype)
    if not (curves or network.levels):
        added_scores = np.broadcast_to(found.scores, scores["model"].shape)[evaluated] + offsets
        rows = replace(evaluation.rows, X=real["model"])
        curves = intervals(data, model, rows, added_scores, is_monotone=bool(job.signs))
    if linear and isinstance(targets.loss, Tweedie):
        network = match_training_total(job, network)
    reports = {"validation_losses_": losses, "interactions_": list(found.names)}
    return replace(network, calibration=curves), reports


def in_output_units(targets: Targets, weights: np.ndarray) -> np.ndarray:
    """Rescale coefficients from the units of the encoded targets to those of the output layer."""
    return np.asarray(targets.readout(weights, np.zeros(targets.width), _FLOAT64).weights)


def _with_parts(network: Network, targets: Targets, model: Output, dtype: np.dtype) -> Network:
    """Give `network` the output layer, linear baseline and interaction effects of `model`.

    Their coefficients predict the encoded targets, so they are rescaled to the units of y.
    """
    linear, scaled = model.linear, partial(in_output_units, targets)
    return replace(
        network,
        readout=targets.readout(model.readout.weights, model.readout.intercept, dtype),
        linear=linear
        and replace(linear, weights=scaled(linear.weights), trend=scaled(linear.trend)),
        added=tuple(replace(each, values=scaled(each.values)) for each in cast(Any, model.added)),
    )


def _blend_weights(
    data: TrainingData, val_set: ValidationSet, scores: list[np.ndarray]
) -> np.ndarray:
    """Return the blend weights of the constant, the linear baseline and the network."""
    # The baselines saw only the sample, so on long data the network needs a smaller margin.
    n_errors, targets = data.sampled.n_rows / data.n_distinct, data.labelled
    if not isinstance(targets, ClassTargets) or targets.width <= 2:
        return val_set.simplest_mix(scores, n_errors)
    # Compare multiclass ridge scores as in tuning: as logits, each at its best temperature.
    losses = np.tensordot(
        val_set.shares, targets.losses(np.stack(scores, axis=1), val_set.rows.y), 1
    )
    sharpness = targets.sharpness[losses.argmin(axis=1)]
    logits = [factor * each for factor, each in zip(sharpness, scores, strict=True)]
    weights = sharpness * replace(val_set, loss=LogLoss()).simplest_mix(logits, n_errors)
    return np.asarray(weights / weights.sum())


def _blended_output(
    data: TrainingData,
    n_coded: int,
    clip: Clip | None,
    model: Output,
    candidates: _Candidates,
    weights: np.ndarray,
) -> Output:
    """Blend the baselines into `model`. Beyond the training range only linear slopes continue."""
    linear, readout = cast(LinearModel, candidates.linear), model.readout
    coef = weights[2] * readout.weights if weights[2] else np.zeros_like(readout.weights)
    intercept = mixed([candidates.constant, linear.intercept, readout.intercept], weights)
    model = replace(model, readout=Readout(coef, intercept))
    ends = np.full((4, len(linear.slopes)), [[-np.inf], [np.inf]] * 2)
    if clip:
        plain = slice(len(clip.lowest) - n_coded)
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
