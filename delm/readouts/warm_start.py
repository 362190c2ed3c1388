"""A warm start of a default model: it keeps its layers, and gains corrections that rows support.

The rows may be new ones alone, so nothing is solved from them afresh. New categories get a level,
the linear part moves by a ridge on the residuals, and interaction effects are added. Those two
count as far as the rows outweigh the earlier ones, as they would in one fit on all. The readout
stays, since the hidden units may have learned these very rows, and would flatter any change to it.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delm.data.batch import Batch
from delm.data.dataset import Block, Dataset
from delm.engine.arguments import admitted
from delm.engine.passes import Engine
from delm.fitting.combining import in_output_units
from delm.fitting.dividing import divided
from delm.fitting.interactions.factors import Factor, empty_effect
from delm.fitting.interactions.fit import fit_interactions
from delm.fitting.loss_targets import in_domain, under_loss
from delm.fitting.newton import tuning_loss
from delm.fitting.opening import open_job
from delm.fitting.recipe import Fitted, Job, Recipe
from delm.fitting.sampling import Sample, most_sampled_rows, with_keys
from delm.fitting.scaling import table_range
from delm.fitting.selection import Judge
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
# With so many times the rows that its layers learned from, a model is better trained afresh.
OUTGROWN = 1.5
# A new category's level is shrunk as if so many further rows had no residual.
_PRIOR_ROWS, _NEWTON_STEPS = 1, 20


@dataclass(frozen=True, eq=False)
class _Scores(NumPyLayer):
    """A fitted network's scores of the encoded targets, without any offsets."""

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


def refreshed(
    recipe: Recipe, previous: Fitted, rows: Batch, validation: Batch | None
) -> Fitted | None:
    """Correct a fitted model on some rows. Give None if they have other classes or another loss."""
    with Engine(recipe.verbose) as engine:
        network = previous.network
        X = admitted(engine, rows, network.grid, network.input_spec.features).X
        new = common_categories(network, unknown_categories(engine, network, X))
        network = with_categories(network, new, draws_weights=False)
        job, blank = open_job(
            engine, recipe, rows, validation, Fitted(network, previous.attributes)
        )
        named = ((each.constraints, list(map(vars, each.offsets))) for each in (blank, network))
        if next(named) != next(named):
            raise ValueError(
                "warm_start cannot change monotonic_cst, offset or exposure. Set it to False."
            )
        has_same_loss = network.loss in (None, blank.loss)
        if (
            not has_same_loss
            or (data := _rows_for(job, previous.attributes.get("classes_"))) is None
        ):
            return None
        network = _with_levels(job, data, _covering(job, data, network), new)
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
    attributes.pop("validation_losses_", None)  # since these rows may have trained the layers
    return Fitted(network, attributes)


def _rows_for(job: Job, classes: Any) -> TrainingData | None:
    """Divide the rows, and encode their targets as the previous readout scores them."""
    assert job.previous is not None
    readout, loss, targets = job.previous.network.readout, job.recipe.loss, None
    if job.task == "classification":
        if not class_totals(job.engine, job.rows).keys() <= set(classes.tolist()):
            return None
        targets = ClassTargets(classes)
    loss = LogLoss() if loss is None and isinstance(readout, LogitReadout) else loss
    validation = job.validation and in_domain(job.validation, loss, "y_val")
    data = divided(job, in_domain(job.rows, loss, "y"), validation, targets, adds_means=False)
    data = under_loss(data, loss, getattr(readout, "limits", (None, None))[1])
    width = data.labelled.width
    like = data.labelled.readout(np.zeros((readout.shape[0], width)), np.zeros(width), _FLOAT64)
    data = replace(data, is_table=job.previous.network.clip is not None)
    return data if type(like) is type(readout) and like.shape == readout.shape else None


def _covering(job: Job, data: TrainingData, network: Network) -> Network:
    """Let the trend go on beyond these rows. The hidden units keep to the range that they know."""
    if (before := network.clip) is None:
        return network
    plain = slice(len(before.lowest) - (job.codes.n_columns if job.codes else 0))
    network = replace(network, clip=(clip := table_range(job, data)))
    if (linear := network.linear) is None:
        return network
    floor, ceiling = linear.floor.copy(), linear.ceiling.copy()
    floor[plain] += clip.lowest[plain] - before.lowest[plain]
    ceiling[plain] += clip.highest[plain] - before.highest[plain]
    return replace(network, linear=replace(linear, floor=floor, ceiling=ceiling))


def _scaled(effect: Effect, targets: Targets, share: float = 1) -> Effect:
    return replace(effect, values=share * in_output_units(targets, effect.values))


@dataclass(frozen=True, eq=False)
class _Having:
    """The step that keeps the rows that have one of a factor's categories."""

    factor: Factor

    def __call__(self, block: Block) -> Block:
        return with_keys(block.where(self.factor.of(block.X) > 0))


def _with_levels(job: Job, data: TrainingData, network: Network, new: list[Category]) -> Network:
    """Give each new category the effect that suits its rows best."""
    targets, width = data.labelled, data.input_width
    for column in dict.fromkeys(name for name, _ in new):
        outputs = job.encoding.output_names
        places = np.array([outputs.index(each) for each in new if each[0] == column])
        factor = Factor(column, places, 1.0 + np.arange(len(places)))
        having = data.train.then(_Having(factor))
        if not (sample := job.engine.reduce(having, Sample(most_sampled_rows(width)), None)):
            continue
        rows = sample.rows()
        cells, owners = np.unique(factor.of(rows.X), return_inverse=True)
        levels = _levels(replace(rows, X=_Scores.of(network, targets)(rows.X)), owners, data)
        effect = replace(empty_effect([factor], width, 0), cells=cells[:, None], values=levels)
        network = replace(network, added=(*network.added, _scaled(effect, targets)))
    return network


def _levels(rows: Block, owners: np.ndarray, data: TrainingData) -> np.ndarray:
    """Find what to add to the scores X of each owner's rows, by Newton's method."""
    T = data.labelled.matrix(rows.y, _FLOAT64)
    levels = np.zeros((owners.max() + 1, T.shape[1]))
    prior = _PRIOR_ROWS * data.mean_row_weight / 4  # as the log loss curves by a quarter at most
    for n_taken in range(_NEWTON_STEPS):
        scores = rows.X + levels[owners]
        loss = tuning_loss(data.labelled.loss, n_taken).suited_to(scores - T, rows.weights)
        slopes = prior * levels
        np.add.at(slopes, owners, rows.weights[:, None] * loss.gradient(scores, T))
        bends = np.bincount(owners, rows.weights * loss.curvature(scores, T))
        levels -= slopes / (bends[:, None] + prior)
    return levels


def _by_ranges(job: Job, data: TrainingData, network: Network, n_plain: int) -> Scale:
    """Scale the columns that have slopes by their ranges in all the rows so far.

    A slope that one week's dates suggest then stays too small to matter a year away.
    """
    ranges = np.zeros(data.input_width)
    if network.linear and (clip := network.clip):
        ranges[:n_plain] = clip.highest[:n_plain] - clip.lowest[:n_plain]
    ranges[[layer.column for layer in job.offsets]] = 0
    return Scale(data.columns.mean, 1 / np.where(ranges > 0, ranges, np.inf))


def _corrected(
    job: Job, data: TrainingData, network: Network, share: float
) -> tuple[Network, np.ndarray]:
    """Move the linear part by a share of a ridge, if that clearly gains. Give the folds' scores."""
    targets, linear = data.labelled, network.linear
    n_plain = data.input_width - (job.codes.n_columns if job.codes else 0)
    scaling = _by_ranges(job, data, network, n_plain)
    model, n_rows = _Scores.of(network, targets), most_sampled_rows(data.input_width)

    def scored(rows: Dataset, count: int | None = None) -> Block:
        block = computed(with_raw(rows).then(model), count)
        return replace(block, X=np.hstack([block.X, scaling(block.raw)]), raw=None)

    trains = [scored(fold.sample, n_rows) for fold in data.folds]
    unseen = [scored(fold.validation) for fold in data.folds]
    before = np.concatenate([rows.X[:, : targets.width] for rows in unseen])
    signs = weight_signs(job, data)
    change, after = fit_on_folds(data, trains, unseen, signs, targets.width, share)
    judge, after = Judge.of(data.folds, targets), before + share * (after - before)
    if not judge.is_clear(judge.losses(before) - judge.losses(after)):
        return network, before
    slopes = share * in_output_units(targets, change.weights * scaling.factor[:, None])[:n_plain]
    moved = share * in_output_units(targets, change.intercept[None])[0]
    if linear:
        moved += (linear.centre[:n_plain] - scaling.shift[:n_plain]) @ slopes
        slopes = np.pad(slopes, ((0, len(linear.centre) - n_plain), (0, 0)))
        linear = replace(linear, weights=linear.weights + slopes, trend=linear.trend + slopes)
    readout = replace(network.readout, intercept=network.readout.intercept + moved)
    return replace(network, readout=readout, linear=linear), after
