"""Plan a fit before training: validate its settings, and list its steps and their passes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from typing import Any, cast

import numpy as np

from delm.data.batch import Batch
from delm.data.dataset import Block
from delm.data.input_spec import check_shape
from delm.engine.passes import Engine
from delm.fitting.augmentation import Augmentation
from delm.fitting.calibrating import check_calibration_fits
from delm.fitting.categories import n_means
from delm.fitting.forecast import Forecast, Work, moments, reading
from delm.fitting.loss_targets import check_loss
from delm.fitting.offsets import check_offsets
from delm.fitting.opening import open_job
from delm.fitting.preprocessing import check_whitening_fits
from delm.fitting.recipe import Head, Job, Outline, Recipe, Trainer, seed_of
from delm.layers import Chain
from delm.losses import Tweedie

_PLANNED_LABELS = 100_000  # `forecast` counts the classes among this many leading labels


def forecast(recipe: Recipe, rows: Batch, is_saved: bool = False) -> Forecast:
    """Estimate the time and memory that `fit` would need, and run its initial checks."""
    with Engine(recipe.verbose) as engine:
        unweighted = replace(recipe, class_weight=None, random_state=0)
        job, blank = open_job(engine, unweighted, rows, is_dry=True)
        if job.task == "classification":
            job = replace(job, n_targets=_count_classes(job))
        # Before the survey, encoding takes two passes, and a checkpoint or balancing one each.
        n_before = 2 * bool(blank.input_spec.encoding)
        n_before += is_saved + (recipe.class_weight == "balanced")
        works = [reading("Checksum", n_before, job.rows.width), *plan_passes(job)]
        if layer := blank.input_spec.extractor:
            works.insert(0, Work("Extracting features", 1, layer.flops))
        augmented = recipe.augment and augmentation_of(job).applied_to(job.rows)
        works = [work for work in works if work.n_passes]
        return Forecast.of(engine, augmented or job.rows, works, job.dtype)


def _count_classes(job: Job) -> int:
    """Estimate the number of classes from the first labels."""
    labels = job.rows.source.columns["y"]  # type: ignore[attr-defined]
    return len(np.unique(job.engine.first_rows(labels, _PLANNED_LABELS)))


def plan_passes(job: Job) -> list[Work]:
    """List a fit's passes over the data, raising an error if the job is invalid or too large.

    The cost of each pass includes recomputing the layers since the last cached output.
    """
    recipe, first = job.recipe, first_job(job)
    check_loss(recipe.loss, job.task, job.n_targets)
    works = [reading("Survey", 1 + bool(job.codes), job.rows.width)]
    if isinstance(recipe.features, Recipe) and job.previous is None:
        inner = plan_passes(features_job(job, replace(recipe.features, random_state=0)))
        works = [replace(work, name=f"Features: {work.name}") for work in inner] + works
    if recipe.head and job.needs_validation:
        check_calibration_fits(job)
    if recipe.interactions not in ("auto", ()):
        _check_effects_apply(first)
    if job.offsets:
        check_offsets(first)
    if job.signs:
        _check_can_be_monotone(first)
    if recipe.whiten:
        check_whitening_fits(job.engine, first.width)
        works.append(moments("Whitening", 1, 0, first.width, 0, n_solves=17))
    lower_flops = 0
    for step, own, is_cached in steps_of(job):
        lower_flops += own.below.row_flops * isinstance(step, Trainer)
        if is_cached:
            cache = reading(f"Layer {own.depth + 1}: cache", 1, own.width)
            works.append(replace(cache, row_flops=cache.row_flops + lower_flops))
            lower_flops = 0
        works += [replace(w, row_flops=w.row_flops + lower_flops) for w in step.works(own)]
    if recipe.has_effects and first.may_be_table:
        summing = reading("Interaction effects", 1, first.width)
        row_flops = summing.row_flops + own.below.row_flops
        works.append(replace(summing, row_flops=row_flops, is_upper_bound=True))
    if isinstance(recipe.loss, Tweedie) and recipe.blends_baselines:
        total = reading("Matching the total", 1, first.width)
        works.append(replace(total, row_flops=total.row_flops + own.below.row_flops))
    return works


def _check_can_be_monotone(job: Job) -> None:
    recipe, ridge = job.recipe, cast(Any, job.recipe.head)
    if job.task == "multilabel" or job.n_targets > 1 + (job.task == "classification"):
        raise ValueError("monotonic_cst needs one target or two classes. Fit a model for each.")
    if job.signs.keys() & {layer.column for layer in job.offsets}:
        raise ValueError("An offset or an exposure is not a feature. Omit it from monotonic_cst.")
    if job.is_preprocessed or not all(trainer.can_be_monotone for trainer in recipe.trainers):
        raise ValueError(
            "monotonic_cst cannot hold for random or unsupervised layers, or after L-BFGS. Use an "
            "ELM with n_hidden=0, or an MLMO-ELM with its default training and readout."
        )
    if ridge.keeps_moments or ridge.penalty.l1_ratio or ridge.solver not in ("auto", "direct"):
        raise ValueError("monotonic_cst does not support keep_moments, l1_ratio or this solver.")


def _check_effects_apply(job: Job) -> None:
    if getattr(job.recipe.head, "keeps_moments", False) or not job.may_be_table:
        raise ValueError(
            "interactions are for the columns of a table, with standardize=True, and without "
            "keep_moments or a model as features. Set interactions=0."
        )


def steps_of(job: Job) -> Iterator[tuple[Trainer | Head, Job, bool]]:
    """Yield each step of the recipe with its job, and whether to cache its input first."""
    job, is_computed = first_job(job), False
    for trainer in job.recipe.trainers:
        yield trainer, job, is_computed or trainer.iterates
        job, is_computed = job.above(trainer), trainer.caches_output
    if job.recipe.head is not None:
        yield job.recipe.head, job, False


def widest_layer(job: Job) -> int:
    """Return the largest number of columns in X or in the output of a trainer."""
    jobs = accumulate(job.recipe.trainers, Job.above, initial=first_job(job))
    return max(job.rows.width, *(each.width for each in jobs))


def first_job(job: Job) -> Job:
    """Return the job of the first trainer, whose input follows any features or target encoding."""
    features = job.recipe.features
    if job.previous is not None and job.previous.network.preprocessing:
        return replace(job, below=_outline_of(job.previous.network.preprocessing))
    if isinstance(features, Recipe):
        inner = first_job(features_job(job, replace(features, random_state=0)))
        return replace(job, below=reduce(Job.above, features.trainers, inner).below)
    if features is not None:
        check_shape(features.input_spec.owner, "X", job.row_shape, features.input_spec.shape)
        return replace(job, below=_outline_of(features.layers()))
    n_added = job.n_coded * (n_means(job.task, job.n_targets) - 1)
    return replace(job, below=Outline(job.rows.width + n_added))


def features_job(job: Job, features: Recipe) -> Job:
    """Return the job that fits an unfitted `features` model on the same rows, without y."""
    if features.goal is not None:
        raise ValueError("features that learn from labels must be fitted first, on other rows.")
    if features.image_shape is None and features.channels == "auto":
        features = replace(
            features, image_shape=job.recipe.image_shape, channels=job.recipe.channels
        )
    seed = job.seed + 1 if features.random_state is None else seed_of(features.random_state)
    rows = job.rows.then(_without_targets)
    return replace(
        job, recipe=features, rows=rows, seed=seed, task=None, validation=None, n_targets=0
    )


def _without_targets(block: Block) -> Block:
    return replace(block, y=None)


def _outline_of(layers: Chain) -> Outline:
    return Outline(layers[-1].shape[1], row_flops=sum(layer.flops for layer in layers))


def augmentation_of(job: Job) -> Augmentation:
    return Augmentation.of(job.recipe.augment or {}, job.layout, job.seed)
