"""The settings of a fit (`Recipe`), its context (`Job`), and the interfaces of its steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import numpy.typing as npt

from delm.data.batch import Batch
from delm.data.dataset import Dataset
from delm.data.input_spec import InputSpec
from delm.data.inputs import Task
from delm.engine.passes import Engine
from delm.engine.progress import Verbosity
from delm.engine.watching import Record
from delm.fitting.categories import Codes
from delm.fitting.folds import count_folds
from delm.fitting.forecast import Work
from delm.fitting.labels import Label
from delm.fitting.results import Fitted, HeadResult, LinearModel, Trained, TrainedOutput
from delm.fitting.sampling import sample_size
from delm.fitting.training_data import TrainingData
from delm.input_types import ColumnName, Data, Json
from delm.layers import Chain, Extractor, Offset
from delm.losses import Loss, SquaredError
from delm.maths.images import Layout
from delm.model import Network

if TYPE_CHECKING:
    from delm.tables.encoding import Encoding

_WIDEST_TABLE = 2048  # flat rows with at most this many columns may be treated as a table
# What y holds: "labels" is classes, or multilabel if y has several columns. "any" infers the task.
Goal = Literal["labels", "classification", "regression", "any"] | None


def seed_of(random_state: Any) -> int:
    """Return an integer `random_state` unchanged, or else draw an integer seed from it."""
    if isinstance(random_state, Integral):
        return int(random_state)
    return int((random_state or np.random).randint(2**31))


class ExtractorSpec(ABC):
    """The settings of an extractor: a fixed map from text, images or series to features."""

    @property
    def n_bytes(self) -> int:
        """The memory needed to build the extractor, as far as the settings determine it."""
        return 0

    @abstractmethod
    def fitted(self, X: Data, seed: int) -> Extractor:
        """Build the extractor, reading at most a few rows of X."""


@dataclass(frozen=True)
class Recipe:
    """An immutable description of a model to fit, which an estimator builds from its parameters.

    Fields that are not listed here have the meaning of the estimator parameter of the same name.

    Attributes
    ----------
    trainers, head
        The steps that train the hidden layers, from the input upwards, and then the output layer.
    features
        A fitted network, or the recipe for one, whose layers come before the hidden layers.
    extractor, column_extractors
        The extractor (fitted or not) for all of X, and those for single columns of a table.
    is_extracted
        Whether the first trainer's input is the output of an extractor.
    has_default_size
        Whether the user left the sizes of the hidden layers at their defaults.
    is_stack
        Whether each fitted attribute from the trainers is a list with one entry per layer.
    name
        The model's name in error messages.
    """

    trainers: Sequence["Trainer"]
    head: "Head | None" = None
    goal: Goal = None
    features: "Network | Recipe | None" = None
    extractor: ExtractorSpec | InputSpec | None = None
    column_extractors: dict[ColumnName, ExtractorSpec | InputSpec] = field(default_factory=dict)
    is_extracted: bool = False
    standardize: bool = True
    normalize_rows: bool = False
    whiten: bool = False
    augment: Json | None = None
    image_shape: tuple[int, ...] | None = None
    channels: str = "auto"
    missing: str = "auto"
    interactions: Any = ()
    monotonic_cst: object = None
    offset: ColumnName = None
    exposure: ColumnName = None
    class_weight: dict[Label, float] | str | None = None
    forgetting_factor: float = 1.0
    validation_fraction: float = 0.2
    dtype: npt.DTypeLike | None = None
    random_state: int | np.random.RandomState | None = None
    verbose: Verbosity = "auto"
    max_time: float | None = None
    callback: Callable[[Record], object] | None = None
    has_default_size: bool = False
    is_stack: bool = False
    name: str = "the model"

    @property
    def steps(self) -> list["RecipeStep"]:
        return [*self.trainers, *filter(None, [self.head])]

    @property
    def loss(self) -> Loss | None:
        return self.head.loss if self.head else SquaredError()

    def above(self, features: "Network | Recipe", only_extracts: bool) -> "Recipe":
        """Return this recipe stacked on `features`, taking over any extractor of theirs."""
        if isinstance(features, Recipe):
            extractor, features = features.extractor, replace(features, extractor=None)
        else:
            extractor = features.input_spec if features.input_spec.extractor else None
            features = replace(features, input_spec=features.input_spec.of_features())
        below = None if only_extracts else features
        return replace(self, features=below, extractor=extractor, is_extracted=only_extracts)

    @property
    def suits_tables(self) -> bool:
        """Whether the settings allow the encoding and scaling that are meant for tabular data."""
        is_plain = self.normalize_rows or self.whiten or self.image_shape is not None
        return self.standardize and not is_plain

    @property
    def blends_baselines(self) -> bool:
        """Whether the model may blend the network with a linear and a constant baseline.

        A user who sets the layer sizes or the readout's parameters gets that network alone.
        """
        is_open = self.head is not None and self.head.is_automatic
        return self.has_default_size and is_open and self.standardize

    @property
    def has_effects(self) -> bool:
        """Whether to fit interaction effects, provided that X is tabular."""
        return self.blends_baselines if self.interactions == "auto" else bool(self.interactions)

    @property
    def extrapolates(self) -> bool:
        """Whether the model has a linear part, which can extrapolate a trend to later dates."""
        return self.blends_baselines or self.trainers[-1].is_linear

    @property
    def uses_labels(self) -> bool:
        """Whether any of this recipe's hidden layers is supervised, that is, trained on y."""
        return any(trainer.uses_labels for trainer in self.trainers)

    @property
    def has_seen_labels(self) -> bool:
        """Whether any hidden layer is supervised, including the layers of `features`."""
        features = self.features
        inherited = (
            features.has_seen_labels
            if isinstance(features, Recipe)
            else features and features.uses_labels
        )
        return self.uses_labels or bool(inherited)

    @property
    def takes_sequences(self) -> bool:
        if isinstance(self.features, Network):
            return self.features.input_spec.takes_sequences
        return (self.features or self.trainers[0]).takes_sequences


@dataclass(frozen=True)
class Outline:
    """The size and cost of a layer's output, known before any data is read.

    Attributes
    ----------
    fan_in, row_flops
        The number of inputs to one unit, and the floating-point operations for one row.
    image
        The image layout of an output row, if the layer outputs images.
    """

    width: int
    fan_in: int = 0
    row_flops: int = 0
    image: Layout | None = None

    @classmethod
    def dense(cls, n_inputs: int, n_units: int) -> "Outline":
        return cls(n_units, n_inputs, 2 * (n_inputs + 1) * n_units)


@dataclass(frozen=True)
class Job:
    """The context of one step of a fit: the recipe, the engine, the data and the step's input.

    Attributes
    ----------
    rows, validation
        The training rows and any `X_val`. They are opened, but may not have been read yet.
    row_shape, encoding
        The shape of one row of the user's X and, for a table, how its columns become numbers.
    below, depth
        The outline of the step's input, and the number of hidden layers before the step.
    is_partial
        Whether `partial_fit` will add more rows.
    previous
        The model that a warm start continues from.
    resumed_start
        The `start` of the interrupted fit that is being resumed, which its finished layers need.
    has_names
        Whether X has column names, in which case the order of the columns carries no information.
    offsets, signs
        The layers that read the offset and exposure, and the sign of each monotonic constraint by
        column index.
    """

    recipe: Recipe
    engine: Engine
    rows: Dataset
    validation: Dataset | None
    task: Task
    n_targets: int
    dtype: np.dtype
    seed: int
    row_shape: tuple[int, ...]
    below: Outline
    encoding: "Encoding | None" = None
    depth: int = 0
    is_partial: bool = False
    previous: "Fitted | None" = None
    resumed_start: str | None = None
    has_names: bool = False
    offsets: tuple[Offset, ...] = ()
    signs: dict[int, int] = field(default_factory=dict)

    def directions(self, width: int) -> np.ndarray:
        """Return the monotonic constraint of each of `width` columns: 1, −1, or 0 for none."""
        return np.array([self.signs.get(place, 0) for place in range(width)])

    @property
    def width(self) -> int:
        """The number of input columns of the current step."""
        return self.below.width

    @property
    def n_augmented_rows(self) -> int:
        """The number of training rows, including the copies that `augment` adds."""
        augment = self.recipe.augment
        return self.rows.n_rows * (1 + (augment.get("copies", 1) if augment else 0))

    @property
    def layout(self) -> Layout:
        """The image layout of a row of X. Raises an error if the rows are not images."""
        return Layout.of(self.row_shape, self.recipe.image_shape, self.recipe.channels)

    @property
    def is_preprocessed(self) -> bool:
        """Whether `features`, row normalisation or whitening precedes the first hidden layer."""
        recipe = self.recipe
        return recipe.normalize_rows or recipe.whiten or recipe.features is not None

    @property
    def may_be_table(self) -> bool:
        """Whether the step's input could be tabular: X's own flat columns, and not too many."""
        is_flat = len(self.row_shape) == 1 and not self.recipe.takes_sequences
        is_first = self.depth == 0 and self.recipe.features is None and not self.recipe.is_extracted
        has_codes = bool(self.encoding and self.encoding.code_starts[-1])
        is_narrow = self.width - self.n_extracted <= _WIDEST_TABLE or has_codes
        return self.recipe.suits_tables and is_first and is_flat and is_narrow

    @property
    def extracted(self) -> list[slice]:
        """The range of encoded columns that each of a table's column extractors produces."""
        return list(self.encoding.extracted) if self.encoding else []

    @property
    def n_extracted(self) -> int:
        return sum(each.stop - each.start for each in self.extracted)

    @property
    def codes(self) -> Codes | None:
        """The categorical columns that this fit must target-encode, or None."""
        return Codes.of(self.encoding) if self.recipe.features is None else None

    @property
    def n_coded(self) -> int:
        return self.codes.n_columns if self.codes else 0

    @property
    def n_sampled(self) -> int:
        """The maximum number of rows in the sample that the fit keeps in the driver's memory."""
        n_rows = self.rows.n_rows
        width = self.rows.width + self.n_targets * (self.task != "classification")
        return min(n_rows, sample_size(n_rows, width, self.recipe.uses_labels))

    @property
    def n_folds(self) -> int:
        """The expected number of cross-validation folds, assuming no duplicate rows."""
        fraction = self.recipe.validation_fraction
        return 1 if self.validation else count_folds(self.n_sampled, self.rows.n_rows, fraction)

    @property
    def needs_validation(self) -> bool:
        return any(step.needs_validation(self) for step in self.recipe.steps)

    def above(self, trainer: "Trainer") -> "Job":
        """Return the job of the next step, whose input is the output of `trainer`."""
        return replace(self, below=trainer.outline(self), depth=self.depth + trainer.n_layers)


class RecipeStep(ABC):
    """An immutable step of a recipe, which trains one part of the network."""

    def needs_validation(self, job: Job) -> bool:
        """Return whether this step needs validation rows that are held out from training."""
        return False

    @abstractmethod
    def works(self, job: Job) -> list[Work]:
        """List this step's passes over the data. Raise if the job is invalid or too large."""

    def updated(
        self, recipe: Recipe, fitted: Fitted | None, batch: Batch, classes: Data | None
    ) -> Fitted:
        """Implement `partial_fit` as a recipe's last step. An error leaves `fitted` unchanged."""
        raise NotImplementedError


class Trainer(RecipeStep):
    """A recipe step that trains one or more hidden layers on the output of the previous step.

    Attributes
    ----------
    uses_labels
        Whether the layers learn from y, which makes scores on their training rows optimistic.
    is_linear
        Whether the trainer only scales its input, so that the model is linear.
    iterates
        Whether the trainer makes so many passes that its input is worth caching, even if that is X.
    caches_output
        Whether the next trainer should read this trainer's output from a cache.
    is_checkpointed
        Whether `train_steps` saves the trainer's result in the checkpoint. If not, the
        trainer writes its own checkpoint entries.
    """

    uses_labels: ClassVar[bool] = False
    takes_sequences: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False
    iterates: ClassVar[bool] = False
    caches_output: ClassVar[bool] = True
    is_checkpointed: ClassVar[bool] = True

    @property
    def decodes(self) -> bool:
        """Whether the trainer also fits a decoder, which needs plainly encoded input columns."""
        return False

    @property
    def has_own_readout(self) -> bool:
        """Whether the trainer also trains the output layer, so that no ridge is solved."""
        return False

    @property
    def can_be_monotone(self) -> bool:
        """Whether the trainer supports `monotonic_cst`."""
        return False

    @property
    def n_layers(self) -> int:
        return 1

    def for_job(self, job: Job) -> Sequence["Trainer"]:
        """Return the trainers to run in place of this trainer, given the shape of the data."""
        return [self]

    def depends_on_rows(self, recipe: Recipe) -> bool:
        """Return whether the trained layers depend on the data, and not only on the seed."""
        return True

    @abstractmethod
    def outline(self, job: Job) -> Outline:
        """Return the size and cost of the last layer that this trainer will produce."""

    @abstractmethod
    def train(self, job: Job, data: TrainingData) -> Trained: ...


class Head(RecipeStep):
    """The last step of a recipe, which fits the output layer on the last hidden layer.

    `loss` is what the head and any supervised layers minimise. None lets the layers choose.
    """

    loss: Loss | None = None

    @property
    def is_automatic(self) -> bool:
        """Whether the readout's parameters are all defaults, so the fit may blend in baselines."""
        return False

    def linear_model(
        self, job: Job, data: TrainingData, itself: LinearModel | None
    ) -> LinearModel | None:
        """Return the linear baseline, or None to skip it. A linear network is given as `itself`."""
        return None

    @abstractmethod
    def fit(
        self, job: Job, data: TrainingData, hidden: Chain, output: TrainedOutput | None
    ) -> HeadResult:
        """Fit the output layer on `data` passed through `hidden`, and any trained `output`."""
