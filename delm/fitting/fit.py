"""One fit from start to finish. The functions below follow the order of its steps.

1. Open X, y and the weights, and encode a table's columns as numbers (`opening.py`).
2. Survey the rows: check them, measure each column and draw a sample (`survey.py`).
3. Split the sample into cross-validation folds, and target-encode categories (`dividing.py`).
4. Train each hidden layer and then the readout, keeping out-of-fold scores (`stacking.py`).
5. Use those scores to blend the network with a constant and a linear baseline, to add interaction
   effects, and to calibrate probabilities or intervals (`combining.py`).
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from delm.data.batch import Batch
from delm.data.dataset import Block
from delm.engine.blas import blas_threads
from delm.engine.fingerprints import digest, fingerprint
from delm.engine.journal import Journal, PrefixedJournal
from delm.engine.passes import Engine
from delm.engine.watching import Watch
from delm.fitting.combining import blend_and_calibrate
from delm.fitting.dividing import survey_and_split
from delm.fitting.loss_targets import encode_for_loss, with_domain_check
from delm.fitting.opening import open_job
from delm.fitting.planning import (
    augmentation_of,
    features_job,
    first_job,
    plan_passes,
    widest_layer,
)
from delm.fitting.preprocessing import preprocess
from delm.fitting.recipe import Job, Recipe
from delm.fitting.results import Fitted
from delm.fitting.scaling import clip_layer, has_relu_units, looks_like_a_table
from delm.fitting.stacking import Training, train_steps
from delm.fitting.targets import ClassTargets, RealTargets
from delm.fitting.training_data import TrainingData, targets_only, with_raw
from delm.fitting.validation import warn_unconverged
from delm.fitting.weighting import ByClass
from delm.input_types import Json
from delm.layers import Chain
from delm.model import Network
from delm.storage.checkpoints import Checkpoint, checkpointing
from delm.storage.stores import Path

# `explain` centres each column on its mean contribution over this many training rows.
_EXPLAINED_ROWS = 1000
# Systems up to this wide are solved sooner on one thread. NumPy and SciPy each have a pool of BLAS
# threads, which spin after a call and take the cores from the other pool.
_WIDEST_ON_ONE_THREAD = 1500


def fit(
    recipe: Recipe,
    rows: Batch,
    validation: Batch | None = None,
    *,
    previous: Fitted | None = None,
    is_partial: bool = False,
    checkpoint: Path | None = None,
    identity: Json | None = None,
) -> Fitted:
    """Train the model that `recipe` describes, from scratch or as a warm start from `previous`.

    `is_partial` means that `partial_fit` will add more rows. A `checkpoint` is resumed only if it
    was written for the same rows and the same `identity`, which holds the estimator's settings.
    """
    if checkpoint is not None and previous is not None:
        raise ValueError(
            "A checkpoint cannot be used with a warm start. "
            "Set checkpoint=None or warm_start=False."
        )
    with Engine(recipe.verbose) as engine, ExitStack() as stack:
        engine.watch = Watch(recipe.max_time, recipe.callback)
        journal = checkpoint and stack.enter_context(checkpointing(checkpoint))
        # A resumed fit reuses the interrupted fit's choices, such as the seed and the encoding.
        chosen = journal.chosen() if journal else {}
        job, blank = open_job(engine, recipe, rows, validation, previous, is_partial, chosen)
        if journal:
            _start_or_resume(journal, job, identity or {})
        plan_passes(job)  # rejects bad settings, or a job that is too large, before reading data
        if widest_layer(job) <= _WIDEST_ON_ONE_THREAD:
            stack.enter_context(blas_threads(1))  # passes over the data still use every thread
        job, data = _prepare_data(job)
        training = _train(job, data)
        for trained in training.results:
            if trained.warning and not engine.watch.has_stopped:
                warn_unconverged(trained.warning)
        return _assemble_model(job, blank, training)


def _start_or_resume(journal: Checkpoint, job: Job, settings: Json) -> None:
    """Record this fit in a new checkpoint, or check that an existing checkpoint matches it."""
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


def _prepare_data(job: Job) -> tuple[Job, TrainingData]:
    """Survey the rows, split them into folds and preprocess them for the first hidden layer."""
    recipe = job.recipe
    augmentation = augmentation_of(job) if recipe.augment else None
    feature_layers = _feature_layers(job) if job.previous is None else ()

    # Survey the rows, encode y, and choose the cross-validation folds.
    rows = with_domain_check(job.rows, recipe.loss, "y")
    validation = job.validation and with_domain_check(job.validation, recipe.loss, "y_val")
    data = survey_and_split(job, rows, validation)

    # The classes are known only now, so repeat the checks that depend on them.
    if isinstance(data.targets, ClassTargets):
        job = replace(job, n_targets=data.targets.width)
        plan_passes(job)
        if isinstance(recipe.class_weight, dict) and not job.is_partial:
            ByClass(recipe.class_weight).check_labels(data.targets.classes)

    data = replace(data, is_table=looks_like_a_table(first_job(job), data))
    if augmentation:
        data = data.augmented(augmentation)
    data = encode_for_loss(data, recipe.loss)

    if job.previous is not None:  # a warm start keeps the earlier model's preprocessing
        remaining = job.previous.network.preprocessing[len(data.preprocessing) :]
        return job, data.preprocessed(remaining)
    data = data.preprocessed(feature_layers)
    return job, preprocess(job.engine, data, recipe.normalize_rows, recipe.whiten, job.dtype)


def _feature_layers(job: Job) -> Chain:
    """Return the layers of the model passed as `features`, fitting that model if it is unfitted."""
    engine, features = job.engine, job.recipe.features

    def fit_features(recipe: Recipe) -> Chain:
        with _auxiliary_fit(engine, Journal(), Watch()):
            inner_job, data = _prepare_data(features_job(job, recipe))
            training = train_steps(inner_job, data)
        return sum(training.chains, start=training.data.preprocessing)

    if isinstance(features, Recipe):
        layers = tuple(engine.journal.remembered("features", lambda: fit_features(features)))
    else:
        layers = () if features is None else features.layers()
    if layers and getattr(layers[-1], "output", None) == "states":
        raise ValueError("features must give one row per sequence. Set the reservoir's output.")
    return layers


def _train(job: Job, data: TrainingData) -> Training:
    """Train the hidden layers and then the head, which is usually the ridge readout.

    With `order_by`, supervised layers are trained twice: first without the latest rows, to measure
    how well the model forecasts them, and then with those rows, to give the final model.
    """
    if len(data.folds) < 2 or not data.folds[0].is_latest:
        return train_steps(job, data)

    engine = job.engine
    journal = PrefixedJournal(engine.journal, "earlier-rows-")
    with _auxiliary_fit(engine, journal, engine.watch), warnings.catch_warnings(action="ignore"):
        backtest = train_steps(job, replace(data, folds=data.folds[:1]))
    if engine.watch.has_stopped:  # by max_time or the callback
        return backtest
    final = train_steps(job, replace(data, folds=data.folds[1:]))
    if engine.watch.has_stopped:
        return backtest
    if not (backtest.head and final.head):
        return final
    # Keep the backtest's fold and its scores first, because calibration uses the latest rows.
    scores = [*backtest.head.scores, *final.head.scores]
    data = replace(final.data, folds=backtest.data.folds + final.data.folds)
    return replace(final, data=data, head=replace(final.head, scores=scores))


def _assemble_model(job: Job, blank: Network, training: Training) -> Fitted:
    """Put the trained layers and readout into the `blank` network, and return the fitted model."""
    data, head = training.data, training.head
    attributes = training.attributes(job.recipe.is_stack)
    # Without a y, only the layers passed as `features` can have seen labels.
    supervised = job.recipe if job.task else replace(job.recipe, trainers=())
    network = replace(
        blank,
        preprocessing=data.preprocessing,
        hidden=training.chains,
        decoder=training.decoder,
        uses_labels=supervised.has_seen_labels,
        n_rows=job.rows.n_rows,
    )
    if head is None:  # a transformer, such as an auto-encoder
        return Fitted(network, attributes)
    if not isinstance(data.labelled, RealTargets):
        attributes["classes_"] = data.labelled.classes

    # Clip new rows to near the training range, because ReLU units are unbounded. A fit with
    # keep_moments does not clip: `merge` would widen the range, and `forget` could not undo that.
    may_clip = job.is_partial or not head.learner
    if may_clip and data.is_table and has_relu_units(network.layers()):
        network = replace(network, clip=clip_layer(job, data))

    if head.targets is None:
        network = replace(network, readout=head.readout)
    else:  # blend with the baselines, add interaction effects, and calibrate
        network, reports = blend_and_calibrate(first_job(job), data, network, head)
        attributes |= reports
    fitted = Fitted(network, attributes | head.attributes, head.learner)
    if data.is_table and not head.learner:
        fitted.training_rows = _rows_for_explain(data)
    return fitted


def _rows_for_explain(data: TrainingData) -> Block:
    """Copy a sample of the encoded training rows, with weights that no offset has changed."""
    rows = targets_only(with_raw(data.sampled))[:_EXPLAINED_ROWS]
    if data.offsetting:
        rows, _ = data.offsetting.undo(rows, data.labelled)
    return Block(rows.raw.copy(), weights=rows.weights.copy())


@contextmanager
def _auxiliary_fit(engine: Engine, journal: Journal, watch: Watch) -> Iterator[None]:
    """Run a preliminary fit with its own checkpoint `journal` and stopping conditions (`watch`)."""
    original = engine.journal, engine.watch
    engine.journal, engine.watch = journal, watch
    try:
        yield
    finally:
        engine.journal, engine.watch = original
