"""What goes into one `fit`, and what comes out."""

import copy
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from delm.engine.dataset import Block, Dataset
from delm.engine.fingerprints import digest, digest_of_layers, fingerprint
from delm.engine.journal import Journal
from delm.engine.passes import Engine
from delm.estimators.intake import Intake
from delm.layers import Chain, Readout
from delm.maths.calibration import Calibration
from delm.maths.images import Layout
from delm.storage.checkpoints import Checkpoint
from delm.training.augmentation import Augmentation
from delm.training.learner import Learner
from delm.training.preprocessing import check_whitening_fits, preprocess
from delm.training.survey import Needs, Task, TrainingData, survey

if TYPE_CHECKING:
    from delm.engine.tables import Encoding


@dataclass(frozen=True)
class Network:
    """A fitted model.

    Attributes
    ----------
    preprocessing
        The layers ahead of the first hidden layer.
    hidden
        One chain per hidden layer: its scaling, then its units.
    readout, decoder
        From the last hidden layer to the targets, and back to the input, if the model has them.
    input_shape, target_shape
        One row of X, and of y, as they were at `fit`.
    dtype
        The precision of `transform`'s output.
    seed
        What `random_state` came to.
    calibration
        For probabilities or intervals.
    encoding
        From a table, or an array with gaps, to the input of the layers.
    origin
        If known, the training file's "targets", all its "columns", and its "spelling".
    takes_sequences
        If so, `input_shape` is that of one step.
    """

    preprocessing: Chain
    hidden: list[Chain]
    readout: Readout | None
    decoder: Chain
    input_shape: tuple[int, ...]
    target_shape: tuple[int, ...]
    dtype: str
    seed: int
    calibration: Calibration | None = None
    encoding: "Encoding | None" = None
    origin: dict[str, Any] | None = None
    takes_sequences: bool = False

    def stored(self) -> dict[str, Any]:
        return vars(self) | {"encoding": self.encoding and self.encoding.stored()}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        if stored.get("encoding"):
            from delm.engine.tables import Encoding

            stored = stored | {"encoding": Encoding.restored(stored["encoding"])}
        return cls(**stored)


@dataclass(frozen=True)
class Job:
    """One call of `fit`, with its input opened but not yet read.

    A warm start has `previous`, and a model with `features` has their layers as `extracted`.
    """

    model: BaseEstimator
    previous: Network | None
    engine: Engine
    rows: Dataset
    validation: Dataset | None
    task: Task
    n_targets: int
    dtype: np.dtype
    seed: int
    row_shape: tuple[int, ...]
    is_partial: bool = False
    extracted: Chain = ()

    @property
    def layout(self) -> Layout:
        return Layout.of(self.row_shape, self.model.image_shape, self.model.channels)

    @property
    def width(self) -> int:
        """Of the first hidden layer's input."""
        return self.extracted[-1].shape[1] if self.extracted else self.rows.width

    def with_features(self, features: Any) -> Self:
        """Fitted features stay as they are. Others are fitted here, and are not changed."""
        if features is None:
            return self
        if self.previous is not None:
            return replace(self, extracted=self.previous.preprocessing)
        if features.__sklearn_is_fitted__():
            features._check_shape("X", self.row_shape, features._network.input_shape)
            layers = features._layers()
        else:
            layers = tuple(self.engine.journal.remembered("features", lambda: self._fit(features)))
        if getattr(layers[-1], "output", None) == "states":
            raise ValueError("features must give one row a sequence. Set the reservoir's output.")
        return replace(self, extracted=layers)

    def _fit(self, features: Any) -> Chain:
        if features.__sklearn_tags__().target_tags.required or hasattr(features, "label_weight"):
            raise ValueError("features that learn from labels must be fitted first, on other rows.")
        inherited = {name: getattr(self.model, name) for name in ("image_shape", "channels")}
        features = copy.copy(features)
        if features.image_shape is None and features.channels == "auto":
            features.set_params(**inherited)
        features._validate_params()
        seed = self.seed + 1 if features.random_state is None else features._seed()
        job = replace(self, model=features, task=None, validation=None, n_targets=0, seed=seed)
        job = replace(job, rows=self.rows.then(_without_targets))
        journal, self.engine.journal = self.engine.journal, Journal()  # its entries are the model's
        try:
            fitted = features._train(job.with_features(features.features))
        finally:
            self.engine.journal = journal
        return tuple(sum(fitted.hidden, start=fitted.preprocessing))

    def survey(self, needs: Needs | None = None) -> TrainingData:
        """The first pass, and any preprocessing."""
        model = self.model
        if model.whiten:
            check_whitening_fits(self.engine, self.width)
        needs = needs or Needs()
        augmentation = model.augment and Augmentation.of(model.augment, self.layout, self.seed)
        is_preprocessed = model.normalize_rows or model.whiten or self.extracted
        needs = replace(
            needs,
            measures_columns=model.standardize and not is_preprocessed,
            is_partial=self.is_partial,
        )
        data = survey(self.engine, self.rows, self.task, self.n_targets, needs, self.validation)
        data = data.augmented(augmentation) if augmentation else data
        if self.previous is not None:
            return data.preprocessed(self.previous.preprocessing)
        data = data.preprocessed(self.extracted)
        return preprocess(self.engine, data, model.normalize_rows, model.whiten, self.dtype)


def _without_targets(block: Block) -> Block:
    return replace(block, y=None)


@dataclass(frozen=True)
class Fitted:
    """What training found. `attributes` become the estimator's."""

    preprocessing: Chain
    hidden: list[Chain]
    attributes: dict[str, Any]
    readout: Readout | None = None
    decoder: Chain = ()
    calibration: Calibration | None = None
    learner: Learner | None = None

    def reporting(self, **attributes: Any) -> Self:
        return replace(self, attributes=self.attributes | attributes)


def resumed(job: Job, intake: Intake, checkpoint: Checkpoint) -> Job:
    """The job, with the seed and the plan of its first run if the checkpoint has seen one."""
    if job.previous is not None:
        raise ValueError("A checkpoint cannot vouch for a warm start. Set one of the two off.")
    identity = _comparable_settings(job.model) | {
        "estimator": type(job.model).__name__,
        "columns": digest(intake.shape, intake.encoding and intake.encoding.layout),
        "data": fingerprint(job.engine, job.rows),
        "validation data": job.validation and fingerprint(job.engine, job.validation),
    }
    return replace(job, **checkpoint.bind(job.engine, identity, seed=job.seed))


def _comparable_settings(model: BaseEstimator) -> dict[str, str]:
    settings = model.get_params(deep=False).items()
    return {k: _comparable(v) for k, v in settings if k not in ("checkpoint", "verbose")}


def _comparable(value: Any) -> str:
    """Text that is the same for equal settings, however they were spelt."""
    if isinstance(value, np.random.RandomState):
        return "a RandomState"
    if isinstance(value, BaseEstimator):
        settings = _comparable_settings(value)
        layers = value._layers() if value.__sklearn_is_fitted__() else ()
        return f"{type(value).__name__}({settings}) {digest_of_layers(layers)}"
    if hasattr(value, "__array__") and np.ndim(value) > 1:
        return digest(np.asarray(value))
    if isinstance(value, list | tuple | np.ndarray):
        return f"({', '.join(map(_comparable, value))})"
    return (
        f"{value:.17g}" if isinstance(value, Real) and not isinstance(value, bool) else str(value)
    )
