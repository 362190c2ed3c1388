"""What a fit is to do, as a value, and what its steps must say of themselves."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, ClassVar, Literal

import numpy as np

from delm.data.batch import Batch
from delm.data.dataset import Block, Dataset
from delm.data.input_spec import InputSpec
from delm.data.inputs import Task
from delm.engine.passes import Engine
from delm.engine.progress import Verbosity
from delm.fitting.categories import Codes
from delm.fitting.folds import count_folds
from delm.fitting.forecast import Work
from delm.fitting.sampling import sample_size
from delm.fitting.targets import Targets
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, Extractor, Offset
from delm.losses import Loss, SquaredError
from delm.maths.images import Layout
from delm.model import Network

_WIDEST_TABLE = 2048
# "labels" are classes, or label sets if y has several columns. "any" is whatever y holds.
Goal = Literal["labels", "classification", "regression", "any"] | None


def seed_of(random_state: Any) -> int:
    if isinstance(random_state, Integral):
        return int(random_state)
    return int((random_state or np.random).randint(2**31))


class Extraction(ABC):
    """Makes a frozen extractor, from at most a few of the user's rows."""

    @property
    def n_bytes(self) -> int:
        """The memory that making the extractor takes, as far as its settings decide that."""
        return 0

    @abstractmethod
    def fitted(self, X: Any, seed: int) -> Extractor: ...


@dataclass(frozen=True)
class Recipe:
    """All that one fit is to do. The settings are those of the estimators' parameters.

    Attributes
    ----------
    features
        A fitted network, or the recipe of one, whose layers go ahead of the trainers'.
    extractor
        What turns series, text or images into the rows that all the rest takes, or its making.
    column_extractors
        The same for single columns of a table, by their names.
    is_extracted
        Whether the rows that the first trainer gets are an extractor's features.
    has_default_size
        Whether the user left the hidden layers' sizes open.
    is_stack
        Whether what the trainers report is listed layer by layer.
    name
        What messages call the model.
    """

    trainers: Sequence["Trainer"]
    head: "Head | None" = None
    goal: Goal = None
    features: "Network | Recipe | None" = None
    extractor: Extraction | InputSpec | None = None
    column_extractors: dict[Any, Extraction | InputSpec] = field(default_factory=dict)
    is_extracted: bool = False
    standardize: bool = True
    normalize_rows: bool = False
    whiten: bool = False
    augment: dict[str, Any] | None = None
    image_shape: Any = None
    channels: str = "auto"
    missing: str = "auto"
    interactions: Any = ()
    monotonic_cst: Any = None
    offset: Any = None
    exposure: Any = None
    class_weight: Any = None
    forgetting_factor: float = 1.0
    validation_fraction: float = 0.2
    dtype: Any = None
    random_state: Any = None
    verbose: Verbosity = "auto"
    max_time: float | None = None
    callback: Any = None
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
        """Put these features below it. Their extractor, if they have one, becomes its own."""
        if isinstance(features, Recipe):
            extractor, features = features.extractor, replace(features, extractor=None)
        else:
            extractor = features.input_spec if features.input_spec.extractor else None
            features = replace(features, input_spec=features.input_spec.of_features())
        below = None if only_extracts else features
        return replace(self, features=below, extractor=extractor, is_extracted=only_extracts)

    @property
    def suits_tables(self) -> bool:
        """Whether the columns, if they are a table's, are to be encoded and scaled as such."""
        is_plain = self.normalize_rows or self.whiten or self.image_shape is not None
        return self.standardize and not is_plain

    @property
    def mixes_candidates(self) -> bool:
        """Whether the model may be a mix of the network, a linear model and a constant.

        A user who chose the sizes or the readout gets that one network.
        """
        is_open = self.head is not None and self.head.is_automatic
        return self.has_default_size and is_open and self.standardize

    @property
    def has_effects(self) -> bool:
        """Whether interaction effects are to be fitted, if the rows are those of a table."""
        return self.mixes_candidates if self.interactions == "auto" else bool(self.interactions)

    @property
    def extrapolates(self) -> bool:
        """Whether the model has a linear part, which carries a trend in dates on."""
        return self.mixes_candidates or self.trainers[-1].is_linear

    @property
    def uses_labels(self) -> bool:
        """Whether its own hidden layers learn from the labels."""
        return any(trainer.uses_labels for trainer in self.trainers)

    @property
    def has_seen_labels(self) -> bool:
        """Whether its hidden layers, or any of its features, learn from labels."""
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
    """What is known of a layer's output before any row is read.

    Attributes
    ----------
    fan_in, row_flops
        The inputs of one unit, and the arithmetic for one row.
    image
        How a row holds an image, if it is one that the layer made.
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
    """One fit, as one of its steps sees it. The rows are opened, but may not have been read.

    Attributes
    ----------
    below, depth
        The step's input, and how many hidden layers lie under it.
    row_shape
        One of the user's rows.
    encoding
        That of a table.
    is_partial
        Whether more rows will follow.
    previous
        The model to continue from, in a warm start.
    chosen
        What the run that began the checkpoint chose, where the settings left it open.
    has_names
        Whether the columns have names, so that their order means nothing.
    offsets, signs
        The layers that read any offsets, and the direction of each monotone column by its place.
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
    encoding: Any = None
    depth: int = 0
    is_partial: bool = False
    previous: "Fitted | None" = None
    chosen: dict[str, Any] = field(default_factory=dict)
    has_names: bool = False
    offsets: tuple[Offset, ...] = ()
    signs: dict[int, int] = field(default_factory=dict)

    def directions(self, width: int) -> np.ndarray:
        """Give each of so many columns 1, −1 or, if it is free, 0."""
        return np.array([self.signs.get(place, 0) for place in range(width)])

    @property
    def width(self) -> int:
        """The number of columns that enter the step."""
        return self.below.width

    @property
    def n_augmented_rows(self) -> int:
        """The number of rows, with the altered copies that `augment` adds."""
        augment = self.recipe.augment
        return self.rows.n_rows * (1 + (augment.get("copies", 1) if augment else 0))

    @property
    def layout(self) -> Layout:
        """How the user's rows hold images. Raises if they hold none."""
        return Layout.of(self.row_shape, self.recipe.image_shape, self.recipe.channels)

    @property
    def is_preprocessed(self) -> bool:
        """Whether any layer stands between the user's columns and the first hidden layer."""
        recipe = self.recipe
        return recipe.normalize_rows or recipe.whiten or recipe.features is not None

    @property
    def may_be_table(self) -> bool:
        """Whether the step's input is the user's own flat columns, and they are not too many."""
        is_flat = len(self.row_shape) == 1 and not self.recipe.takes_sequences
        is_first = self.depth == 0 and self.recipe.features is None and not self.recipe.is_extracted
        has_codes = bool(self.encoding and self.encoding.code_starts[-1])
        is_narrow = self.width - self.n_extracted <= _WIDEST_TABLE or has_codes
        return self.recipe.suits_tables and is_first and is_flat and is_narrow

    @property
    def extracted(self) -> list[slice]:
        """The columns that each extractor gives a table."""
        return list(self.encoding.extracted) if self.encoding else []

    @property
    def n_extracted(self) -> int:
        return sum(each.stop - each.start for each in self.extracted)

    @property
    def codes(self) -> Codes | None:
        """The categories whose target means this fit is to find."""
        return Codes.of(self.encoding) if self.recipe.features is None else None

    @property
    def n_sampled(self) -> int:
        """The most rows that the fit's sample can have."""
        n_rows, width = (
            self.rows.n_rows,
            self.rows.width + self.n_targets * (self.task != "classification"),
        )
        return min(n_rows, sample_size(n_rows, width, self.recipe.uses_labels))

    @property
    def n_folds(self) -> int:
        """The number of folds that rows without copies would be dealt into."""
        fraction = self.recipe.validation_fraction
        return 1 if self.validation else count_folds(self.n_sampled, self.rows.n_rows, fraction)

    @property
    def needs_validation(self) -> bool:
        return any(step.needs_validation(self) for step in self.recipe.steps)

    def above(self, trainer: "Trainer") -> "Job":
        return replace(self, below=trainer.outline(self), depth=self.depth + trainer.n_layers)


@dataclass
class Fitted:
    """A network, what was reported of it, and what it keeps in order to go on learning.

    Some `training_rows` wait in memory until `explain` or saving needs their mean contributions.
    """

    network: Network
    attributes: dict[str, Any]
    learner: Any = None
    warm_up: Any = None
    training_rows: Block | None = None

    def copy(self) -> "Fitted":
        return replace(self, attributes=dict(self.attributes))


class RecipeStep(ABC):
    """A frozen value that makes one part of a network."""

    def needs_validation(self, job: Job) -> bool:
        """Say whether it needs rows that it does not learn from."""
        return False

    @abstractmethod
    def works(self, job: Job) -> list[Work]:
        """List its passes. Raises, before any work, for a job that it cannot do or hold."""

    def updated(self, recipe: Recipe, fitted: Fitted | None, batch: Batch, classes: Any) -> Fitted:
        """As a recipe's last step, learn from one more batch. A failure changes nothing."""
        raise NotImplementedError


@dataclass(frozen=True)
class Trained:
    """A trainer's result: a chain for each of its hidden layers, and what else it found.

    A checkpoint stores `findings`, so their names are released. A "decoder", and an "expander"
    after it, join the network.
    """

    chains: list[Chain]
    findings: dict[str, Any] = field(default_factory=dict)


class Trainer(RecipeStep):
    """Turns a layer's input into hidden layers.

    Attributes
    ----------
    uses_labels
        Whether the layers learn from the labels, so that their own rows flatter them.
    is_linear
        Whether it only scales its input, so that the model is linear.
    iterates
        Whether it makes so many passes that even the user's rows are worth caching.
    caches_output
        Whether the next trainer should read its output from a cache.
    is_remembered
        Whether a checkpoint stores its one chain. If not, it resumes from entries of its own.
    """

    uses_labels: ClassVar[bool] = False
    takes_sequences: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False
    iterates: ClassVar[bool] = False
    caches_output: ClassVar[bool] = True
    is_remembered: ClassVar[bool] = True

    @property
    def decodes(self) -> bool:
        """Whether it also finds the way back to its input, whose columns must then stay plain."""
        return False

    @property
    def brings_readout(self) -> bool:
        """Whether its own output layer serves, so that the head has nothing to solve."""
        return False

    @property
    def can_be_monotone(self) -> bool:
        """Whether the model can be kept monotone in some of its columns."""
        return False

    @property
    def n_layers(self) -> int:
        return 1

    def for_job(self, job: Job) -> Sequence["Trainer"]:
        """Give the trainers that are to do its work, now that the shape of the data is known."""
        return [self]

    def depends_on_rows(self, recipe: Recipe) -> bool:
        """Whether other rows would give other layers."""
        return True

    @abstractmethod
    def outline(self, job: Job) -> Outline:
        """Describe its last layer."""

    @abstractmethod
    def train(self, job: Job, data: TrainingData) -> Trained: ...

    def report(self, job: Job, findings: dict[str, Any]) -> Any:
        """Name the findings as fitted attributes, in a dict or one for each layer, and warn."""
        return {}


@dataclass(frozen=True)
class Finished:
    """A head's result.

    Attributes
    ----------
    hidden
        The last chain: narrower or in float64, if the head made it so.
    readout, targets
        The map to the scores of those targets. Without any, it gives the model's outputs.
    scores
        The out-of-fold scores of the validation rows, for each of the first folds.
    """

    hidden: Chain
    readout: Any
    attributes: dict[str, Any]
    targets: Targets | None = None
    scores: Sequence[np.ndarray] = ()
    learner: Any = None


@dataclass(frozen=True)
class LinearModel:
    """The scores (X − centre)·slopes + intercept, and those that it gave out of fold."""

    centre: np.ndarray
    slopes: np.ndarray
    intercept: np.ndarray
    scores: np.ndarray


class Head(RecipeStep):
    """Turns the last hidden layer's output into predictions.

    Attributes
    ----------
    loss
        What it and the layers that learn from labels minimise. None leaves that to the layers.
    """

    loss: Loss | None = None

    @property
    def is_automatic(self) -> bool:
        """Whether the user asked nothing of the readout, so that the fit may choose its form."""
        return False

    def linear_model(self, job: Job, data: TrainingData) -> LinearModel | None:
        """Fit the linear model that the network is to be compared with, if there is one."""
        return None

    @abstractmethod
    def fit(self, job: Job, data: TrainingData, hidden: Chain, findings: Any) -> Finished:
        """Fit on the output of `hidden`, whose input is `data` and whose trainer found these."""
