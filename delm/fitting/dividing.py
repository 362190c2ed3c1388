"""Turn a fit's opened rows into `TrainingData`: survey, split into folds, and encode."""

from dataclasses import dataclass, replace
from itertools import islice
from math import prod

import numpy as np

from delm.data.dataset import Block, Dataset, Step, prepare
from delm.data.inputs import Task, require_weight, rows_in_memory
from delm.engine.passes import Engine
from delm.fitting.categories import CategoryMeans, Codes
from delm.fitting.folds import HeldOut, count_folds, latest_fold, stratified_folds, stretches_of
from delm.fitting.grouping import (
    ByContent,
    ByPosition,
    ByValue,
    Grouping,
    drop_groups,
    expand_counts,
    grouped,
    grouping_of,
    implied_grouping,
    is_by_order,
    split_by_input,
)
from delm.fitting.offsets import Offsetting
from delm.fitting.recipe import Job, Recipe
from delm.fitting.sampling import (
    Sample,
    capped_input_weights,
    max_sample_rows,
    most_scored_rows,
    sample_size,
    with_keys,
)
from delm.fitting.survey import Profile, Survey, with_numeric_y
from delm.fitting.targets import Targets
from delm.fitting.training_data import SAMPLE_ROWS, Fold, TrainingData
from delm.layers import TargetMeans
from delm.losses import Tweedie
from delm.model import Network


def survey_and_split(
    job: Job,
    rows: Dataset,
    validation: Dataset | None,
    targets: Targets | None = None,
    adds_means: bool = True,
) -> TrainingData:
    """Survey the rows, encode y, and make cross-validation folds unless `validation` is given.

    A warm start passes the earlier model's `targets`, and turns target encoding off by
    `adds_means`.
    """
    engine, offsetting = job.engine, Offsetting.of(job)
    codes = job.codes if adds_means else None
    steps = [offsetting] if offsetting else []
    rows = with_numeric_y(rows, job.task).then(*steps)
    validation = validation and with_numeric_y(validation, job.task).then(*steps)
    needs_folds = validation is None and job.needs_validation
    rows, profile = _survey_and_group(job, rows, needs_folds)
    targets = targets or profile.encoded_targets(job.task, job.is_partial)
    grouping, sample = grouping_of(rows), profile.sample.rows()
    engine.hold(3 * sum(array.nbytes for array in sample.arrays().values()))
    n_distinct = min(profile.sample.n_distinct(), profile.n_rows)
    groups = _Groups.of(rows, sample, grouping, len(sample) < profile.sample.size)
    encoding: tuple[Step, ...] = (targets,) if targets else ()
    data = TrainingData(
        train=(groups.rows if codes else rows).then(*encoding),
        sampled=rows_in_memory(groups.sample).then(*encoding),
        folds=(),
        targets=targets,
        columns=profile.features,
        n_rows=profile.n_rows,
        n_distinct=n_distinct,
        weighted_share=profile.n_rows / rows.n_rows,
        is_partial=job.is_partial,
        is_grouped=grouping not in (None, ByPosition(in_runs=False)) and validation is None,
        offsetting=offsetting,
    )
    n_scored = most_scored_rows(targets.width if targets else 1)
    if validation is not None:
        given = _load_validation_rows(job, validation, targets, n_scored)
        folds = [Fold(data.train, data.sampled, given.then(*encoding), None)]
    else:
        found = groups.folds(job.recipe, n_distinct, n_scored) if needs_folds else []
        folds = [fold.then(*encoding) for fold in found]
    data = replace(data, folds=tuple(folds))
    data = _with_target_means(job, data, codes) if codes and targets else data
    folds = [replace(fold, train=fold.train.then(drop_groups)) for fold in data.folds]
    return replace(data, train=data.train.then(drop_groups), folds=tuple(folds))


def _survey_and_group(job: Job, rows: Dataset, needs_folds: bool) -> tuple[Dataset, Profile]:
    """Survey the rows. If some turn out to need the same fold, group them and survey again."""
    n_targets = job.n_targets * (job.task in ("regression", "multilabel"))
    size = job.n_sampled + 1  # one spare, so that a sample that is not full has every row
    measures_columns = job.recipe.standardize and not job.is_preprocessed
    survey = Survey(rows.width, job.task, n_targets, measures_columns, size)
    seeks_groups = (needs_folds or job.n_coded) and not grouping_of(rows)
    compares_neighbours = seeks_groups and job.may_be_table and not job.is_partial
    first_survey = replace(survey, n_codes=job.n_coded if compares_neighbours else None)
    profile = job.engine.reduce(rows, first_survey, "Surveying")
    require_weight(profile.features.weight)
    if not seeks_groups:
        return rows, profile
    sample = profile.sample.rows()
    may_be_counts = job.task == "classification" and job.recipe.class_weight is None
    is_weighted = len(sample) < size and profile.features.weight > profile.n_rows
    copies = expand_counts(sample, job.codes) if may_be_counts and is_weighted else None
    if copies:
        rows = grouped(rows_in_memory(copies), ByPosition(in_runs=False))
        return rows, job.engine.reduce(rows, replace(survey, sample_size=len(copies) + 1), None)
    counts = profile.n_rows, profile.sample.n_distinct()
    if grouping := implied_grouping(sample, *counts, profile.neighbours, job.codes):
        rows = grouped(rows, grouping)
        return rows, job.engine.reduce(rows, survey, "Surveying")
    return rows, profile


@dataclass(frozen=True)
class _Groups:
    """The full dataset and its sample, labelled with the groups that folds hold out whole.

    Attributes
    ----------
    is_all
        Whether the sample contains every row.
    margins
        For overlapping windows, the sample labelled with the groups of each row's earliest and
        latest overlapping window. A row is scored only if those groups are held out too.
    """

    rows: Dataset
    sample: Block
    grouping: Grouping | None
    is_all: bool
    margins: tuple[Block, ...] = ()

    @classmethod
    def of(cls, rows: Dataset, sample: Block, grouping: Grouping | None, is_all: bool) -> "_Groups":
        if grouping is None:
            return cls(rows.then(ByContent()), replace(sample, groups=sample.keys), None, is_all)
        if isinstance(grouping, ByValue) and not np.ptp(sample.groups):
            raise ValueError(
                "groups or order_by has one value in all the rows, so none can be held out."
            )
        if not (is_by_order(grouping) or getattr(grouping, "in_runs", False)):
            return cls(rows, sample, grouping, is_all)
        overlap = getattr(grouping, "overlap", 0)
        stretches = stretches_of(sample, rows.n_rows, overlap)
        reach = np.uint64(min(overlap, rows.n_rows // (3 * len(stretches.edges) + 3)))
        ends = sample.groups - np.minimum(sample.groups, reach), sample.groups + reach
        margins = tuple(stretches(replace(sample, groups=each)) for each in ends if reach)
        return cls(rows.then(stretches), stretches(sample), grouping, is_all, margins)

    def folds(self, recipe: Recipe, n_distinct: float, n_scored: int) -> list[Fold]:
        """Return the cross-validation folds. With `order_by`, the first has the latest rows."""
        fraction, latest = recipe.validation_fraction, []
        if is_by_order(self.grouping):
            latest = [self._fold(each, n_scored) for each in latest_fold(self.sample, fraction)]
            latest = [replace(fold, is_latest=True) for fold in latest]
            if latest and not recipe.uses_labels:  # the final readout uses all the rows
                return latest
        count = count_folds(len(self.sample), n_distinct, fraction)
        dealt = islice(stratified_folds(self.sample, fraction), count)
        folds = latest + [self._fold(each, n_scored // count) for each in dealt]
        if self.is_all:  # train the other folds from memory, without another pass
            folds[1:] = [replace(fold, train=fold.sample) for fold in folds[1:]]
        return folds

    def _fold(self, held: HeldOut, n_scored: int) -> Fold:
        is_held = held.has(self.sample)
        own = self.sample[is_held]
        is_apart = np.all([is_held, *map(held.has, self.margins)], axis=0)
        scored = (self.sample[is_apart] if is_apart.any() else own)[:n_scored]
        has_whole_groups = self.is_all or self.grouping is None
        return Fold(
            train=self.rows.then(held.without),
            sample=rows_in_memory(self.sample[~is_held]),
            validation=rows_in_memory(replace(scored, weights=capped_input_weights(scored))),
            held_out=rows_in_memory(own) if has_whole_groups else self.rows.then(held.only),
        )


def _load_validation_rows(
    job: Job, rows: Dataset, targets: Targets | None, n_scored: int
) -> Dataset:
    """Load `X_val` and `y_val` into the driver's memory, or a sample of them if they are large."""
    size = min(
        sample_size(4 * rows.n_rows, rows.width, job.recipe.uses_labels), n_scored, rows.n_rows + 1
    )
    found = job.engine.reduce(rows.then(with_keys), Sample(size), None)
    if not found:
        raise ValueError("X_val has no row with weight. Give some a weight above zero.")
    if targets and not len(prepare(found.rows(), (targets,))):
        raise ValueError("No label of y_val occurs in y. Check that they are spelled alike.")
    return rows_in_memory(replace(found.rows(), groups=found.rows().keys))


def _with_target_means(job: Job, data: TrainingData, codes: Codes) -> TrainingData:
    """Add target encoding to the data. Each fold's means exclude that fold's held-out rows."""
    # With `order_by`, cross-fit by input and not by time, so that a category that first appears in
    # the last stretch of time still gets a mean.
    is_ordered = is_by_order(grouping_of(data.train))
    split: tuple[Step, ...] = (split_by_input,) if is_ordered else ()
    means = CategoryMeans.of(
        job.engine,
        data.train.then(*split),
        data.sample,
        codes,
        data.labelled,
        is_logarithmic=isinstance(job.recipe.loss, Tweedie),
        is_grouped=data.is_grouped and not is_ordered,
    )
    layer, steps = means.of_all()

    def with_means(fold: Fold) -> Fold:
        held_out = fold.held_out and fold.held_out.then(*split)
        own_layer, own_steps = means.without(held_out) if held_out else (layer, steps)
        return replace(
            fold,
            train=fold.train.then(*split, *own_steps),
            sample=fold.sample.then(*split, *own_steps),
            validation=fold.validation.then(own_layer),
            held_out=held_out and held_out.then(*steps),
        )

    folds = tuple(map(with_means, data.folds))
    data = replace(data, folds=()).then(*split, *steps)
    return replace(data, folds=folds, preprocessing=(layer,))


def out_of_fold_means(
    engine: Engine, recipe: Recipe, network: Network, rows: Dataset, task: Task
) -> tuple[Dataset, tuple[Codes, TargetMeans]]:
    """Return a network's training rows, and steps that target-encode them without leakage.

    The steps replace the network's first layer, whose means include these rows' own targets.
    """
    rows, codes = with_numeric_y(rows, task), Codes.of(network.input_spec.encoding)
    n_targets = prod(network.target_shape) * (task != "classification")
    survey = Survey(rows.width, task, n_targets, False, max_sample_rows(rows.width, SAMPLE_ROWS))
    profile = engine.reduce(rows, survey, "Surveying")
    targets, rows = profile.encoded_targets(task, True), grouped(rows, ByPosition(in_runs=False))
    assert codes is not None
    assert targets is not None
    sample, is_logarithmic = targets(profile.sample.rows()), isinstance(recipe.loss, Tweedie)
    means = CategoryMeans.of(
        engine, rows.then(targets), sample, codes, targets, is_logarithmic=is_logarithmic
    )
    return rows, means.of_all()[1]
