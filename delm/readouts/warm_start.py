"""Warm-start a default model by keeping its layers and fitting corrections to the new rows.

The rows may be only the new ones, so nothing is refitted from scratch. Each new category gets an
intercept, a ridge on the residuals adjusts the linear part, and interaction effects are added. The
last two are scaled by the ratio of new to earlier rows (at most 1), to mimic one fit on all rows.
The readout is kept: the hidden units may have trained on these rows, so validating a change to it
would be optimistic.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delm.data.batch import Batch
from delm.data.dataset import Block, Dataset
from delm.engine.arguments import prepare_inputs
from delm.engine.passes import Engine
from delm.fitting.combining import in_output_units
from delm.fitting.dividing import survey_and_split
from delm.fitting.interactions.factors import Factor, empty_effect
from delm.fitting.interactions.fit import fit_interactions
from delm.fitting.loss_targets import encode_for_loss, with_domain_check
from delm.fitting.newton import tuning_loss
from delm.fitting.opening import open_job
from delm.fitting.recipe import Job, Recipe
from delm.fitting.results import Fitted
from delm.fitting.sampling import Sample, max_sample_rows, with_keys
from delm.fitting.scaling import clip_layer
from delm.fitting.selection import ValidationSet
from delm.fitting.targets import ClassTargets, Targets
from delm.fitting.training_data import TrainingData, computed, with_raw
from delm.fitting.weighting import class_totals
from delm.layers import Effect, LogitReadout, Output, Readout, Scale
from delm.layers.base import NumPyLayer
from delm.losses import LogLoss
from delm.model import Network
from delm.readouts.growth import Category, common_categories, unknown_categories, with_categories
from delm.readouts.linear import fit_on_folds, weight_signs

_FLOAT64 = np.dtype(np.float64)
# With this many times the rows that its layers learned from, a model is better trained afresh.
RETRAIN_RATIO = 1.5
# A new category's intercept is smoothed by this many pseudo-rows with zero residual.
_PRIOR_ROWS, _NEWTON_STEPS = 1, 20


@dataclass(frozen=True, eq=False)
class _Scores(NumPyLayer):
    """A layer that gives a fitted network's scores in encoded-target units, without offsets."""

    output: Output
    targets: Targets

    @classmethod
    def of(cls, network: Network, targets: Targets) -> "_Scores":
        identity_readout = Readout(network.readout.weights, network.readout.intercept)
        return cls(replace(network.output(), readout=identity_readout, offsets=()), targets)

    @property
    def shape(self) -> tuple[int, int]:
        return self.output.shape[0], self.targets.width

    @property
    def dtype(self) -> np.dtype:
        return _FLOAT64

    @property
    def widest(self) -> int:
        return self.output.widest

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return self.targets.of_outputs(self.output(X))


def warm_start_update(
    recipe: Recipe, previous: Fitted, rows: Batch, validation: Batch | None
) -> Fitted | None:
    """Return `previous` corrected on `rows`, or None if they have new classes or another loss."""
    with Engine(recipe.verbose) as engine:
        network = previous.network
        X = prepare_inputs(engine, rows, network.grid, network.input_spec.features).X
        new = common_categories(network, unknown_categories(engine, network, X))
        network = with_categories(network, new, draws_weights=False)
        job, blank = open_job(
            engine, recipe, rows, validation, Fitted(network, previous.attributes)
        )
        has_same_offsets = list(map(vars, blank.offsets)) == list(map(vars, network.offsets))
        if blank.constraints != network.constraints or not has_same_offsets:
            raise ValueError(
                "warm_start cannot change monotonic_cst, offset or exposure. Set it to False."
            )
        has_same_loss = network.loss in (None, blank.loss)
        data = _training_data(job, previous.attributes.get("classes_")) if has_same_loss else None
        if data is None:
            return None
        network = _with_category_intercepts(job, data, _with_wider_range(job, data, network), new)
        names = list(previous.attributes.get("interactions_", []))
        if data.folds:
            share = min(1, job.rows.n_rows / (network.n_rows or 1))
            network, scores = _corrected(job, data, network, share)
            if recipe.has_effects and data.is_table:
                model = _Scores.of(network, data.labelled)
                found = fit_interactions(job, data, network.input_spec, model, scores)
                effects = tuple(_scaled(each, data.labelled, share) for each in found.effects)
                network = replace(network, added=network.added + effects)
                names = list(dict.fromkeys([*names, *found.names]))
    attributes = previous.attributes | {"interactions_": names}
    attributes.pop("validation_losses_", None)  # these rows may have trained the layers
    return Fitted(network, attributes)


def _training_data(job: Job, classes: Any) -> TrainingData | None:
    """Split the rows and encode y as the previous readout expects, or return None if impossible."""
    assert job.previous is not None
    readout, loss, targets = job.previous.network.readout, job.recipe.loss, None
    if job.task == "classification":
        if not class_totals(job.engine, job.rows).keys() <= set(classes.tolist()):
            return None
        targets = ClassTargets(classes)
    loss = LogLoss() if loss is None and isinstance(readout, LogitReadout) else loss
    validation = job.validation and with_domain_check(job.validation, loss, "y_val")
    data = survey_and_split(
        job, with_domain_check(job.rows, loss, "y"), validation, targets, adds_means=False
    )
    data = encode_for_loss(data, loss, getattr(readout, "limits", (None, None))[1])
    width = data.labelled.width
    like = data.labelled.readout(np.zeros((readout.shape[0], width)), np.zeros(width), _FLOAT64)
    data = replace(data, is_table=job.previous.network.clip is not None)
    return data if type(like) is type(readout) and like.shape == readout.shape else None


def _with_wider_range(job: Job, data: TrainingData, network: Network) -> Network:
    """Extend the clipping range and linear trend to the new rows. Hidden units keep their range."""
    before, linear = network.clip, network.linear
    if before is None:
        return network
    plain = slice(len(before.lowest) - job.n_coded)
    clip = clip_layer(job, data)
    network = replace(network, clip=clip)
    if linear is None:
        return network
    floor, ceiling = linear.floor.copy(), linear.ceiling.copy()
    floor[plain] += clip.lowest[plain] - before.lowest[plain]
    ceiling[plain] += clip.highest[plain] - before.highest[plain]
    return replace(network, linear=replace(linear, floor=floor, ceiling=ceiling))


def _scaled(effect: Effect, targets: Targets, share: float = 1) -> Effect:
    return replace(effect, values=share * in_output_units(targets, effect.values))


@dataclass(frozen=True, eq=False)
class _InCategories:
    """A row filter that keeps the rows of new categories, so that their effects can be learned."""

    factor: Factor

    def __call__(self, block: Block) -> Block:
        return with_keys(block.where(self.factor.of(block.X) > 0))


def _with_category_intercepts(
    job: Job, data: TrainingData, network: Network, new: list[Category]
) -> Network:
    """Add an effect that gives each `new` category the intercept that best fits its rows."""
    targets, width = data.labelled, data.input_width
    for column in dict.fromkeys(name for name, _ in new):
        outputs = job.encoding.output_names if job.encoding else []
        places = np.array([outputs.index(each) for each in new if each[0] == column])
        factor = Factor(column, places, 1.0 + np.arange(len(places)))
        having = data.train.then(_InCategories(factor))
        sample = job.engine.reduce(having, Sample(max_sample_rows(width)), None)
        if not sample:
            continue
        rows = sample.rows()
        cells, owners = np.unique(factor.of(rows.X), return_inverse=True)
        levels = _fit_intercepts(
            replace(rows, X=_Scores.of(network, targets)(rows.X)), owners, data
        )
        effect = replace(empty_effect([factor], width, 0), cells=cells[:, None], values=levels)
        network = replace(network, added=(*network.added, _scaled(effect, targets)))
    return network


def _fit_intercepts(rows: Block, owners: np.ndarray, data: TrainingData) -> np.ndarray:
    """Fit an intercept for each category in `owners` on top of the scores `rows.X`, by Newton."""
    T = data.labelled.matrix(rows.y, _FLOAT64)
    levels = np.zeros((owners.max() + 1, T.shape[1]))
    prior = _PRIOR_ROWS * data.mean_row_weight / 4  # the log loss's curvature is at most 1/4
    for n_taken in range(_NEWTON_STEPS):
        scores = rows.X + levels[owners]
        loss = tuning_loss(data.labelled.loss, n_taken).suited_to(scores - T, rows.weights)
        slopes = prior * levels
        np.add.at(slopes, owners, rows.weights[:, None] * loss.gradient(scores, T))
        curvatures = np.bincount(owners, rows.weights * loss.curvature(scores, T))
        levels -= slopes / (curvatures[:, None] + prior)
    return levels


def _range_scaling(job: Job, data: TrainingData, network: Network, n_plain: int) -> Scale:
    """Return a layer that scales the linear part's columns by their ranges over all fits so far.

    A slope estimated from one week of dates then stays too small to matter a year later.
    """
    ranges = np.zeros(data.input_width)
    clip = network.clip
    if network.linear and clip:
        ranges[:n_plain] = clip.highest[:n_plain] - clip.lowest[:n_plain]
    ranges[[layer.column for layer in job.offsets]] = 0
    return Scale(data.columns.mean, 1 / np.where(ranges > 0, ranges, np.inf))


def _corrected(
    job: Job, data: TrainingData, network: Network, share: float
) -> tuple[Network, np.ndarray]:
    """Add `share` of a ridge on the residuals to the linear part, if the gain is significant.

    Also return the resulting out-of-fold scores.
    """
    targets, linear = data.labelled, network.linear
    n_plain = data.input_width - job.n_coded
    scaling = _range_scaling(job, data, network, n_plain)
    model, n_rows = _Scores.of(network, targets), max_sample_rows(data.input_width)

    def scored(rows: Dataset, count: int | None = None) -> Block:
        block = computed(with_raw(rows).then(model), count)
        return replace(block, X=np.hstack([block.X, scaling(block.raw)]), raw=None)

    trains = [scored(fold.sample, n_rows) for fold in data.folds]
    validations = [scored(fold.validation) for fold in data.folds]
    before = np.concatenate([rows.X[:, : targets.width] for rows in validations])
    signs = weight_signs(job, data)
    change, after = fit_on_folds(data, trains, validations, signs, targets.width, share)
    val_set, after = ValidationSet.of(data.folds, targets), before + share * (after - before)
    if not val_set.is_clear(val_set.losses(before) - val_set.losses(after)):
        return network, before
    slopes = share * in_output_units(targets, change.weights * scaling.factor[:, None])[:n_plain]
    moved = share * in_output_units(targets, change.intercept[None])[0]
    if linear:
        moved += (linear.centre[:n_plain] - scaling.shift[:n_plain]) @ slopes
        slopes = np.pad(slopes, ((0, len(linear.centre) - n_plain), (0, 0)))
        linear = replace(linear, weights=linear.weights + slopes, trend=linear.trend + slopes)
    readout = replace(network.readout, intercept=network.readout.intercept + moved)
    return replace(network, readout=readout, linear=linear), after
