"""A fit from beginning to end: open the rows, divide them into folds, train, and combine."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from delm.data.batch import Batch
from delm.data.dataset import Block
from delm.engine.fingerprints import digest, fingerprint
from delm.engine.journal import Aside, Journal
from delm.engine.passes import Engine
from delm.engine.watching import Watch
from delm.fitting.combining import combined
from delm.fitting.dividing import divided
from delm.fitting.loss_targets import in_domain, under_loss
from delm.fitting.opening import open_job
from delm.fitting.planning import augmentation_of, checked_works, features_job, first_job
from delm.fitting.preprocessing import preprocess
from delm.fitting.recipe import (
    Fitted,
    Job,
    Recipe,
)
from delm.fitting.scaling import has_rectifiers, looks_like_a_table, table_range
from delm.fitting.stacking import Training, train_steps
from delm.fitting.targets import ClassTargets, RealTargets
from delm.fitting.training_data import TrainingData, targets_of, with_raw
from delm.fitting.weighting import ByClass
from delm.layers import Chain
from delm.model import Network
from delm.storage.checkpoints import Checkpoint, checkpointing
from delm.storage.stores import Path

# `explain` centres each column on its mean contribution to this many training rows.
_EXPLAINED_ROWS = 1000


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
    if checkpoint is not None and previous is not None:
        raise ValueError("A checkpoint cannot vouch for a warm start. Set one of the two off.")
    with Engine(recipe.verbose) as engine, ExitStack() as stack:
        engine.watch = Watch(recipe.max_time, recipe.callback)
        journal = checkpoint and stack.enter_context(checkpointing(checkpoint))
        chosen = journal.chosen() if journal else {}
        job, blank = open_job(engine, recipe, rows, validation, previous, is_partial, chosen)
        if journal:
            _bind(journal, job, identity or {})
        job, data = _prepared(job)
        training = _trained(job, data)
        return _assembled(job, blank, training)


def _prepared(job: Job) -> tuple[Job, TrainingData]:
    """Survey, divide and preprocess the rows. Only then is the number of classes known."""
    recipe = job.recipe
    augmentation = job.recipe.augment and augmentation_of(job)
    checked_works(job)  # so that a job that is too large is refused before any pass
    extracted = _extracted(job) if job.previous is None else ()
    rows = in_domain(job.rows, recipe.loss, "y")
    validation = job.validation and in_domain(job.validation, recipe.loss, "y_val")
    data = divided(job, rows, validation)
    if isinstance(data.targets, ClassTargets):
        job = replace(job, n_targets=data.targets.width)
        checked_works(job)
        if isinstance(recipe.class_weight, dict) and not job.is_partial:
            ByClass(recipe.class_weight).check_labels(data.targets.classes)
    data = replace(data, is_table=looks_like_a_table(first_job(job), data))
    data = under_loss(data.augmented(augmentation) if augmentation else data, recipe.loss)
    if job.previous is not None:
        return job, data.preprocessed(job.previous.network.preprocessing[len(data.preprocessing) :])
    data = data.preprocessed(extracted)
    return job, preprocess(job.engine, data, recipe.normalize_rows, recipe.whiten, job.dtype)


def _trained(job: Job, data: TrainingData) -> Training:
    """Train the layers and the head.

    Under `order_by`, layers that learn from y are trained twice: without the latest rows, which
    then show how well they forecast, and with them.
    """
    if len(data.folds) < 2 or not data.folds[0].is_latest:
        return train_steps(job, data)
    engine = job.engine
    journal = Aside(engine.journal, "earlier-rows-")
    with _aside(engine, journal, engine.watch), warnings.catch_warnings(action="ignore"):
        first = train_steps(job, replace(data, folds=data.folds[:1]))
    if engine.watch.has_stopped:
        return first
    second = train_steps(job, replace(data, folds=data.folds[1:]))
    if engine.watch.has_stopped:
        return first
    if not (first.finished and second.finished):
        return second
    scores = [*first.finished.scores, *second.finished.scores]
    data = replace(second.data, folds=first.data.folds + second.data.folds)
    return replace(second, data=data, finished=replace(second.finished, scores=scores))


def _assembled(job: Job, blank: Network, training: Training) -> Fitted:
    """Make the network: mix in the simple candidates, add effects, and calibrate."""
    data, finished, attributes = training.data, training.finished, training.attributes(job.recipe)
    labelled = job.recipe if job.task else replace(job.recipe, trainers=())
    network = replace(
        blank,
        preprocessing=data.preprocessing,
        hidden=training.chains,
        decoder=training.decoder,
        uses_labels=labelled.has_seen_labels,
        n_rows=job.rows.n_rows,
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
        network, reports = combined(first_job(job), data, network, finished)
        attributes |= reports
    fitted = Fitted(network, attributes | finished.attributes, finished.learner)
    if data.is_table and not finished.learner:
        fitted.training_rows = _some_rows(data)
    return fitted


def _some_rows(data: TrainingData) -> Block:
    """Copy some of the encoded rows, with their real weights."""
    rows = targets_of(with_raw(data.sampled))[:_EXPLAINED_ROWS]
    rows = data.offsetting.undone(rows, data.labelled)[0] if data.offsetting else rows
    return Block(rows.raw.copy(), weights=rows.weights.copy())


def _extracted(job: Job) -> Chain:
    """The layers of the features. Fitted ones stay as they are, and others are fitted here."""
    engine, features = job.engine, job.recipe.features

    def fitted(recipe: Recipe) -> Chain:
        with _aside(engine, Journal(), Watch()):
            done = train_steps(*_prepared(features_job(job, recipe)))
        return sum(done.chains, start=done.data.preprocessing)

    if isinstance(features, Recipe):
        layers = tuple(engine.journal.remembered("features", lambda: fitted(features)))
    else:
        layers = () if features is None else features.layers()
    if layers and getattr(layers[-1], "output", None) == "states":
        raise ValueError("features must give one row a sequence. Set the reservoir's output.")
    return layers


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
