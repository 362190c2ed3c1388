"""Carrying out a recipe: `fit` gives its network, and `forecast` its cost."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from delm.data.batch import Batch
from delm.data.dataset import Block
from delm.data.intake import check_shape
from delm.engine.cache import cached
from delm.engine.door import admitted
from delm.engine.fingerprints import digest, fingerprint
from delm.engine.journal import Aside, Journal
from delm.engine.passes import Engine
from delm.engine.watching import Watch
from delm.fitting.augmentation import Augmentation
from delm.fitting.categories import n_means
from delm.fitting.combining import check_calibration_fits, combined
from delm.fitting.dividing import divided
from delm.fitting.extracting import computed_once, extractor_intake
from delm.fitting.forecast import Forecast, Work, moments, reading
from delm.fitting.links import check_loss, in_domain, under_loss
from delm.fitting.opening import grid_of, open_job
from delm.fitting.preprocessing import check_whitening_fits, preprocess
from delm.fitting.recipe import (
    Finished,
    Fitted,
    Job,
    Outline,
    Recipe,
    RecipeStep,
    Trained,
    Trainer,
    seed_of,
)
from delm.fitting.scaling import has_rectifiers, looks_like_a_table, table_range
from delm.fitting.targets import ClassTargets, RealTargets
from delm.fitting.training_data import TrainingData
from delm.fitting.weighting import ByClass
from delm.layers import Chain
from delm.model import Network
from delm.storage.checkpoints import Checkpoint, checkpointing
from delm.storage.stores import Path

_PLANNED_LABELS = 100_000


def fit(
    recipe: Recipe,
    rows: Batch,
    validation: Batch | None = None,
    *,
    previous: Fitted | None = None,
    is_partial: bool = False,
    checkpoint: Path | None = None,
    identity: dict[str, Any] | None = None,
) -> Fitted:
    """Train a network, afresh or from a `previous` one.

    A `checkpoint` resumes only work of the same `identity`, on the same rows.
    """
    with Engine(recipe.verbose) as engine, ExitStack() as stack:
        engine.watch = Watch(recipe.max_time, recipe.callback)
        if checkpoint is not None and previous is not None:
            raise ValueError("A checkpoint cannot vouch for a warm start. Set one of the two off.")
        journal = checkpoint and stack.enter_context(checkpointing(checkpoint))
        chosen = journal.chosen() if journal else {}
        job, blank = open_job(engine, recipe, rows, validation, previous, is_partial, chosen)
        if journal:
            _bind(journal, job, identity or {})
        job, data = _prepared(job)
        return _assembled(job, blank, _trained(job, data))


@dataclass(frozen=True)
class _Training:
    """Trained layers, what each trainer found, and the head's result.

    `data` is the first layer's input, with the folds that the head has scores for.
    """

    data: TrainingData
    chains: list[Chain]
    results: list[tuple[Trainer, Job, dict[str, Any]]]
    finished: Finished | None


def _trained(job: Job, data: TrainingData) -> _Training:
    """Train the layers and the head.

    Under `order_by`, layers that learn from y are trained twice: without the latest rows, which
    then show how well they forecast, and with them.
    """
    if len(data.folds) < 2 or not data.folds[0].is_latest:
        return _layers_and_head(job, data)
    engine = job.engine
    aside = Aside(engine.journal, "earlier-rows-")
    with _aside(engine, aside, engine.watch), warnings.catch_warnings(action="ignore"):
        first = _layers_and_head(job, replace(data, folds=data.folds[:1]))
    if engine.watch.has_stopped:
        return first
    second = _layers_and_head(job, replace(data, folds=data.folds[1:]))
    if engine.watch.has_stopped or not (first.finished and second.finished):
        return first if engine.watch.has_stopped else second
    scores = [*first.finished.scores, *second.finished.scores]
    data = replace(second.data, folds=first.data.folds + second.data.folds)
    return replace(second, data=data, finished=replace(second.finished, scores=scores))


@contextmanager
def _aside(engine: Engine, journal: Journal, watch: Watch) -> Iterator[None]:
    """Give a lesser fit a journal and a watch, since the engine's own are the model's."""
    before, (engine.journal, engine.watch) = (engine.journal, engine.watch), (journal, watch)
    try:
        yield
    finally:
        engine.journal, engine.watch = before


def _bind(journal: Checkpoint, job: Job, settings: dict[str, Any]) -> None:
    """Begin the checkpoint with all that this fit has chosen, or check that it is this fit's."""
    encoding = job.encoding
    identity = settings | {
        "columns": digest(job.row_shape, encoding and encoding.layout),
        "data": fingerprint(job.engine, job.rows),
        "validation data": job.validation and fingerprint(job.engine, job.validation),
    }
    journal.upgrade(identity, is_encoded=bool(encoding), has_means=bool(job.codes))
    journal.bind(
        job.engine,
        identity,
        seed=job.seed,
        start=getattr(job.recipe.trainers[-1], "start", None),
        encoding=encoding and encoding.stored(),
    )


def forecast(recipe: Recipe, rows: Batch, is_saved: bool = False) -> Forecast:
    """Say what `fit` would cost, and make the checks that it begins with."""
    with Engine(recipe.verbose) as engine:
        unweighted = replace(recipe, class_weight=None, random_state=0)
        job, blank = open_job(engine, unweighted, rows, is_dry=True)
        if job.task == "classification":
            job = replace(job, n_targets=_count_classes(job))
        n_before = 2 * bool(blank.intake.encoding) + is_saved + (recipe.class_weight == "balanced")
        works = [reading("Identifying", n_before, job.rows.width), *_works(job)]
        if layer := blank.intake.extractor:
            works.insert(0, Work("Extracting features", 1, layer.flops))
        augmented = recipe.augment and _augmentation(job).applied_to(job.rows)
        works = [work for work in works if work.n_passes]
        return Forecast.of(engine, augmented or job.rows, works, job.dtype)


def _count_classes(job: Job) -> int:
    """Estimate them from the first labels."""
    labels = job.rows.source.columns["y"]  # type: ignore[attr-defined]
    return len(np.unique(job.engine.first_rows(labels, _PLANNED_LABELS)))


def _features_job(job: Job, features: Recipe) -> Job:
    if features.goal is not None:
        raise ValueError("features that learn from labels must be fitted first, on other rows.")
    if features.image_shape is None and features.channels == "auto":
        features = replace(
            features, image_shape=job.recipe.image_shape, channels=job.recipe.channels
        )
    seed = job.seed + 1 if features.random_state is None else seed_of(features.random_state)
    unlabelled: dict[str, Any] = {"task": None, "validation": None, "n_targets": 0}
    return replace(
        job, recipe=features, rows=job.rows.then(_without_targets), seed=seed, **unlabelled
    )


def _without_targets(block: Block) -> Block:
    return replace(block, y=None)


def _first_job(job: Job) -> Job:
    """The job of the first trainer, whose input is the output of any features."""
    features = job.recipe.features
    if job.previous is not None and job.previous.network.preprocessing:
        return replace(job, below=_outline_of(job.previous.network.preprocessing))
    if isinstance(features, Recipe):
        inner = _first_job(_features_job(job, replace(features, random_state=0)))
        return replace(job, below=reduce(Job.above, features.trainers, inner).below)
    if features is not None:
        check_shape(features.intake.owner, "X", job.row_shape, features.intake.shape)
        return replace(job, below=_outline_of(features.layers()))
    n_coded = job.codes.n_columns if job.codes else 0
    n_added = n_coded * (n_means(job.task, job.n_targets) - 1)
    return replace(job, below=Outline(job.rows.width + n_added))


def _outline_of(layers: Chain) -> Outline:
    return Outline(layers[-1].shape[1], row_flops=sum(layer.flops for layer in layers))


def _steps(job: Job) -> Iterator[tuple[Any, Job, bool]]:
    """Each step with its job, and whether its input is cached first."""
    job, is_computed = _first_job(job), False
    for trainer in job.recipe.trainers:
        yield trainer, job, is_computed or trainer.iterates
        job, is_computed = job.above(trainer), trainer.caches_output
    if job.recipe.head is not None:
        yield job.recipe.head, job, False


def _works(job: Job) -> list[Work]:
    """List the passes. Each also pays for the layers between it and the last cache."""
    recipe, first = job.recipe, _first_job(job)
    check_loss(recipe.loss, job.task, job.n_targets)
    works = [reading("Survey", 1, job.rows.width)]
    if isinstance(recipe.features, Recipe) and job.previous is None:
        inner = _works(_features_job(job, replace(recipe.features, random_state=0)))
        works = [replace(work, name=f"Features: {work.name}") for work in inner] + works
    if recipe.head and job.needs_validation:
        check_calibration_fits(job)
    if recipe.whiten:
        check_whitening_fits(job.engine, first.width)
        works.append(moments("Whitening", 1, 0, first.width, 0, n_solves=17))
    lower_flops = 0
    for step, own, is_cached in _steps(job):
        lower_flops += own.below.row_flops * isinstance(step, Trainer)
        if is_cached:
            cache = reading(f"Layer {own.depth + 1}: cache", 1, own.width)
            works.append(replace(cache, row_flops=cache.row_flops + lower_flops))
            lower_flops = 0
        works += [replace(w, row_flops=w.row_flops + lower_flops) for w in step.works(own)]
    return works


def _augmentation(job: Job) -> Augmentation:
    return Augmentation.of(job.recipe.augment or {}, job.layout, job.seed)


def _extracted(job: Job) -> Chain:
    """The layers of the features. Fitted ones stay as they are, and others are fitted here."""
    engine, features = job.engine, job.recipe.features

    def fitted(recipe: Recipe) -> Chain:
        with _aside(engine, Journal(), Watch()):
            done = _layers_and_head(*_prepared(_features_job(job, recipe)))
        return sum(done.chains, start=done.data.preprocessing)

    if isinstance(features, Recipe):
        layers = tuple(engine.journal.remembered("features", lambda: fitted(features)))
    else:
        layers = () if features is None else features.layers()
    if layers and getattr(layers[-1], "output", None) == "states":
        raise ValueError("features must give one row a sequence. Set the reservoir's output.")
    return layers


def _prepared(job: Job) -> tuple[Job, TrainingData]:
    """Survey, divide and preprocess the rows. Only then is the number of classes known."""
    recipe = job.recipe
    augmentation = job.recipe.augment and _augmentation(job)
    _works(job)
    extracted = _extracted(job) if job.previous is None else ()
    rows = in_domain(job.rows, recipe.loss, "y")
    validation = job.validation and in_domain(job.validation, recipe.loss, "y_val")
    data = divided(job, rows, validation)
    if isinstance(data.targets, ClassTargets):
        _works(job := replace(job, n_targets=data.targets.width))
        if isinstance(recipe.class_weight, dict) and not job.is_partial:
            ByClass(recipe.class_weight).check_labels(data.targets.classes)
    data = replace(data, is_table=looks_like_a_table(_first_job(job), data))
    data = under_loss(data.augmented(augmentation) if augmentation else data, recipe.loss)
    if job.previous is not None:
        return job, data.preprocessed(job.previous.network.preprocessing[len(data.preprocessing) :])
    data = data.preprocessed(extracted)
    return job, preprocess(job.engine, data, recipe.normalize_rows, recipe.whiten, job.dtype)


def _layers_and_head(job: Job, given: TrainingData) -> _Training:
    """Train each step on the output of those below."""
    data = given.on(given.folds) if job.recipe.uses_labels else given
    engine = job.engine
    chains = list[Chain]()
    results = list[Any]()
    finished = None
    target_bytes = 0 if data.targets is None else data.targets.row_bytes
    n_applied = 0
    with ExitStack() as current:
        for step, own, is_cached in _steps(job):
            # A head computes the last hidden layer itself, so that it may change its precision.
            lower = chains if isinstance(step, Trainer) else chains[:-1]
            data = data.then(*sum(lower[n_applied:], start=()))
            n_applied = len(lower)
            if is_cached:  # the user's own rows are stored already, so they never go to disk
                cache = cached(
                    engine, data.train, target_bytes, "Caching", to_disk=bool(data.train.layers)
                )
                with current.pop_all():  # frees the layer below, once this one is cached
                    data = data.read_from(current.enter_context(cache))
            if isinstance(step, Trainer):
                # Layers from a checkpoint may have another width than the recipe now gives.
                own = replace(own, below=replace(own.below, width=data.train.width))
                trained = _remembered(step, own, data)
                chains += trained.chains
                results.append((step, own, trained.findings))
            else:
                engine.journal.enter("readout")
                finished = step.fit(own, data, chains[-1], results[-1][2])
                chains[-1] = finished.hidden
    if finished and finished.targets:
        given = replace(given, targets=finished.targets, folds=given.folds[: len(finished.scores)])
    return _Training(given, chains, results, finished)


def _remembered(trainer: Trainer, job: Job, data: TrainingData) -> Trained:
    if not trainer.is_remembered:
        return trainer.train(job, data)

    def entry() -> dict[str, Any]:
        trained = trainer.train(job, data)
        return {"chain": trained.chains[0], "findings": trained.findings}

    stored = job.engine.journal.remembered(f"layer-{job.depth}", entry)
    job.engine.journal.discard(f"progress-{job.depth}")
    return Trained([tuple(stored["chain"])], stored["findings"])


def _assembled(job: Job, blank: Network, done: _Training) -> Fitted:
    """Make the fitted network, and collect the attributes that describe it."""
    data, chains, results, finished = done.data, done.chains, done.results, done.finished
    recipe, attributes = job.recipe, dict[str, Any]()
    for trainer, own, findings in results:
        reports = trainer.report(own, findings)
        for report in reports if isinstance(reports, list) else [reports]:
            for name, value in report.items():
                if name in ("n_iter_", "start_"):  # which describe a stack as a whole
                    attributes[name] = max(value, attributes.get(name, value))
                else:
                    attributes[name] = (
                        [*attributes.get(name, ()), value] if recipe.is_stack else value
                    )
    labelled = recipe if job.task else replace(recipe, trainers=())
    network = replace(
        blank,
        preprocessing=data.preprocessing,
        hidden=chains,
        decoder=tuple(
            found[k] for *_, found in results[::-1] for k in ("decoder", "expander") if k in found
        ),
        uses_labels=labelled.has_seen_labels,
    )
    if finished is None:
        return Fitted(network, attributes)
    if not isinstance(data.labelled, RealTargets):
        attributes["classes_"] = data.labelled.classes
    # keep_moments promises that forget undoes a merge, which a wider range would not.
    may_clip = job.is_partial or not finished.learner
    if may_clip and data.is_table and has_rectifiers(network.layers()):
        network = replace(network, clip=table_range(job, data))
    if finished.targets is None:
        network = replace(network, readout=finished.readout)
    else:
        network, losses = combined(_first_job(job), data, network, finished)
        attributes |= {"validation_losses_": losses} if losses else {}
    return Fitted(network, attributes | finished.attributes, finished.learner)


def partial_fit(recipe: Recipe, fitted: Fitted | None, batch: Batch, classes: Any = None) -> Fitted:
    """Learn from one more batch, as the recipe's last step knows how to."""
    if recipe.augment:
        raise ValueError("partial_fit does not augment rows. Use fit, or set augment=None.")
    grid, known = grid_of(recipe, batch, fitted), fitted and fitted.network
    with Engine(recipe.verbose) if batch.is_lazy or recipe.extractor else nullcontext() as engine:
        batch = admitted(engine, batch, grid, known.intake.features if known else ())
        if engine and recipe.extractor:
            return _partial_fit_on_features(engine, recipe, fitted, batch, classes)
        if known:  # now, since a warm-up keeps the values without their names
            named = {"X": known.intake.labels, "y": known.target_labels}
            matched = {k: v.matched(getattr(batch, k), k) for k, v in named.items() if v}
            batch = replace(batch, **matched)
        last: RecipeStep = recipe.steps[-1]
        fitted = last.updated(recipe, fitted, batch, classes)
    fitted.network = replace(fitted.network, grid=grid) if grid else fitted.network
    return fitted


def _partial_fit_on_features(
    engine: Engine, recipe: Recipe, fitted: Fitted | None, batch: Batch, classes: Any
) -> Fitted:
    """Extract a batch's features once. The stream then sees, and may keep, only those."""
    intake: Any = extractor_intake(recipe, batch.X, fitted, seed_of(recipe.random_state))
    batch = replace(batch, X=computed_once(engine, intake, batch.X))
    if fitted is not None:
        fitted = fitted.copy()
        fitted.network = replace(fitted.network, intake=intake.of_features())
    fitted = partial_fit(replace(recipe, extractor=None), fitted, batch, classes)
    fitted.network = replace(fitted.network, intake=intake)
    return fitted
