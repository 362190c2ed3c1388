"""What goes into one `fit`, and what comes out."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from delm.engine.dataset import Dataset
from delm.engine.fingerprints import digest, digest_of_layers, fingerprint
from delm.engine.passes import Engine
from delm.estimators.intake import Intake
from delm.layers import Chain, Layer, Readout
from delm.maths.calibration import Calibration
from delm.maths.images import Layout
from delm.storage.checkpoints import Checkpoint
from delm.training.augmentation import Augmentation
from delm.training.filters import SAMPLE_ROWS
from delm.training.learner import Learner
from delm.training.preprocessing import check_whitening_fits, preprocess
from delm.training.stack import trained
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
        If known, the names of the "targets", and of all the "columns" in the training file.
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
    origin: dict[str, list[str]] | None = None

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
    """One call of `fit`, with its input opened but not yet read. A warm start has `previous`."""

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

    @property
    def layout(self) -> Layout:
        return Layout.of(self.row_shape, self.model.image_shape, self.model.channels)

    @property
    def width(self) -> int:
        """Of the first hidden layer's input."""
        features = self.model.features
        return self.rows.width if features is None else int(features._as_features(self)[1])

    def survey(self, needs: Needs | None = None) -> TrainingData:
        """The first pass, and any preprocessing."""
        model = self.model
        if model.whiten:
            check_whitening_fits(self.engine, self.rows.width)
        needs = needs or Needs()
        augmentation = model.augment and Augmentation.of(model.augment, self.layout, self.seed)
        is_preprocessed = model.normalize_rows or model.whiten or model.features is not None
        needs = replace(
            needs,
            sample_rows=needs.sample_rows if model.features is None else SAMPLE_ROWS,
            measures_columns=model.standardize and not is_preprocessed,
            is_partial=self.is_partial,
        )
        data = survey(self.engine, self.rows, self.task, self.n_targets, needs, self.validation)
        data = data.augmented(augmentation) if augmentation else data
        if self.previous is not None:
            return data.preprocessed(self.previous.preprocessing)
        data = preprocess(self.engine, data, model.normalize_rows, model.whiten, self.dtype)
        for i, stage in enumerate(
            [] if model.features is None else model.features._as_features(self)[0]
        ):
            is_fitted = isinstance(stage, Layer)
            data = data.preprocessed(
                (stage,) if is_fitted else trained(self.engine, stage, data, f"features-{i}")
            )
        return data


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
    settings = job.model.get_params(deep=False)
    del settings["checkpoint"], settings["verbose"]
    identity = {name: _comparable(value) for name, value in settings.items()} | {
        "estimator": type(job.model).__name__,
        "columns": digest(intake.shape, intake.encoding and intake.encoding.layout),
        "data": fingerprint(job.engine, job.rows),
        "validation data": job.validation and fingerprint(job.engine, job.validation),
    }
    return replace(job, **checkpoint.bind(job.engine, identity, seed=job.seed))


def _comparable(value: Any) -> str:
    """Text that is the same for equal settings, however they were spelt."""
    if isinstance(value, np.random.RandomState):
        return "a RandomState"
    if isinstance(value, BaseEstimator):
        settings = {name: _comparable(item) for name, item in value.get_params(False).items()}
        layers = value._layers() if value.__sklearn_is_fitted__() else ()
        return f"{type(value).__name__}({settings}) {digest_of_layers(layers)}"
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return digest(value)
    if isinstance(value, list | tuple | np.ndarray):
        return f"({', '.join(map(_comparable, value))})"
    return (
        f"{value:.17g}" if isinstance(value, Real) and not isinstance(value, bool) else str(value)
    )
