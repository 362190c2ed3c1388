"""The first pass of every fit: it checks the rows, and learns all that is needed to start."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Literal, Self

import numpy as np

from delm.engine.dataset import Block, Dataset
from delm.engine.inputs import as_array, numeric_targets, require_weight, rows_in_memory
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.layers import Chain, Layer
from delm.maths.hashing import row_keys, scramble
from delm.maths.moments import ColumnStatistics
from delm.training.targets import ClassTargets, RealTargets, Targets, distinct_labels

Task = Literal["classification", "regression"] | None

MOST_CLASSES = 10_000
# Rows that repeat this often, and are few, cover their domain: new rows will be among them.
_COVERING_REPEATS, _FEW_ROWS = 10, 2000
_SAMPLE_ROWS = 10_000
_SAMPLE_VALUES = 2**23
_CACHED_VALUES = 2**17


def infer_task(y: Any) -> Task:
    """Floats, or several columns, are real targets. Anything else is labels."""
    y = as_array(y)
    return "regression" if y.dtype.kind == "f" or prod(y.shape[1:]) > 1 else "classification"


def most_sampled_rows(width: int) -> int:
    return int(np.clip(_SAMPLE_VALUES // width, 200, _SAMPLE_ROWS))


class LowestKeys:
    """The distinct rows with the lowest keys: a uniform sample that ignores order and chunking.

    Repeats of a row become one row with their total weight.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._blocks: list[Block] = []
        self._bound = np.uint64(2**64 - 1)

    def add(self, block: Block) -> None:
        block = block[block.keys <= self._bound]
        self._blocks.append(replace(block, weights=block.weights_or_ones()))
        if sum(map(len, self._blocks)) > 1.5 * self._size or len(self._blocks) > 64:
            self.rows()

    def merge(self, other: Self) -> None:
        for block in other._blocks:
            self.add(block)

    def rows(self) -> Block:
        """The sample, in order of key."""
        rows = Block.concatenate(self._blocks)
        identity = [rows.keys]
        if rows.y is not None and rows.y.ndim == 1:  # labels, unlike targets, are not in the key
            identity.insert(0, np.unique(rows.y, return_inverse=True)[1])
        order = np.lexsort(identity)
        is_new = np.ones(len(rows), bool)
        is_new[1:] = np.any(
            [column[order[1:]] != column[order[:-1]] for column in identity], axis=0
        )
        firsts = np.flatnonzero(is_new)
        weights = np.add.reduceat(rows.weights[order], firsts)
        keys = np.unique(rows.keys)
        if len(keys) >= self._size:
            self._bound = keys[self._size - 1]
        kept = rows.keys[order[firsts]] <= self._bound
        self._blocks = [replace(rows[order[firsts[kept]]], weights=weights[kept])]
        return self._blocks[0]

    def lowest(self, count: int) -> Block:
        """The rows with the `count` lowest keys."""
        rows = self.rows()
        return rows[rows.keys <= np.unique(rows.keys)[:count][-1]]

    def n_distinct(self) -> float:
        """Exact up to the sample's size. Beyond it, estimated from how low the keys are."""
        count = len(np.unique(self.rows().keys))
        return count if count < self._size else count * 2.0**64 / float(self._bound)


@dataclass
class Findings:
    features: ColumnStatistics
    targets: ColumnStatistics
    sample: LowestKeys
    n_rows: int = 0
    classes: list[np.ndarray] = field(default_factory=list)

    def add_labels(self, labels: np.ndarray) -> None:
        classes = distinct_labels(np.concatenate([*self.classes, distinct_labels(labels)]))
        fractions = [c for c in classes.tolist() if isinstance(c, float) and not c.is_integer()]
        if fractions:
            raise ValueError(
                f"Unknown label type: continuous. y holds {fractions[0]}, which is no class. "
                "Use a regressor, or convert the labels to text."
            )
        if len(classes) > MOST_CLASSES:
            raise ValueError(
                f"y has more than {MOST_CLASSES:,} classes, which is the limit. "
                "If it is a quantity, use a regressor."
            )
        self.classes = [classes]

    def merge(self, other: Self) -> None:
        for classes in other.classes:
            self.add_labels(classes)
        self.n_rows += other.n_rows
        self.features.merge(other.features)
        self.targets.merge(other.targets)
        self.sample.merge(other.sample)


@dataclass(frozen=True)
class Survey(Reduction[Findings]):
    width: int
    task: Task = None
    n_targets: int = 0
    measures_columns: bool = True
    sample_size: int = 0

    def cost(self, width: int, itemsize: int) -> Cost:
        sample_bytes = self.sample_size * width * itemsize
        return Cost(
            state_bytes=32 * width + 2 * sample_bytes,
            work_bytes=3 * sample_bytes,
            row_bytes=width,
            row_flops=200 * width,
            tile_rows=max(64, 8 * _CACHED_VALUES // width),
        )

    def start(self) -> Findings:
        return Findings(
            ColumnStatistics(self.width if self.measures_columns else 0),
            ColumnStatistics(self.n_targets),
            LowestKeys(self.sample_size),
        )

    def fold(self, state: Findings, block: Block) -> None:
        state.n_rows += len(block)
        if self.task == "classification":
            state.add_labels(block.y)
        elif self.task == "regression":
            state.targets.add(block.y, block.weights)
        X = block.X if self.measures_columns else block.X[:, :0]
        step = max(64, _CACHED_VALUES // max(1, X.shape[1]))
        for rows in (slice(i, i + step) for i in range(0, len(X), step)):
            state.features.add(X[rows], None if block.weights is None else block.weights[rows])
        if self.sample_size:
            state.sample.add(with_keys(block))


def with_keys(block: Block) -> Block:
    """Hash each row's features, and its targets if they are real numbers.

    Labels stay out, so renaming the classes changes nothing, and copies of one input are never on
    both sides of the split.
    """
    keys = row_keys(block.X)
    if block.y is not None and block.y.ndim == 2:
        keys ^= scramble(row_keys(block.y))
    return replace(block, keys=keys)


@dataclass(frozen=True)
class KeysAbove:
    """The step that drops the held-out rows."""

    bound: np.uint64

    def __call__(self, block: Block) -> Block:
        return block.where(with_keys(block).keys > self.bound)


@dataclass(frozen=True)
class TrainingData:
    """Rows ready to train on.

    Attributes
    ----------
    train, held_out
        Their y is encoded for `targets`.
    rejoins
        Whether `held_out` was taken from the training rows, and so belongs in the final ridge.
    columns
        Statistics of X as the user gave it, held-out rows included.
    n_effective
        How many independent rows they amount to: repeats count for little.
    sample
        Some of the user's rows, if they were asked for.
    preprocessing
        The layers between the user's X and that of `train`.
    """

    train: Dataset
    held_out: Dataset | None
    rejoins: bool
    targets: Targets | None
    columns: ColumnStatistics
    n_effective: float
    input_width: int
    sample: Block | None
    preprocessing: Chain = ()

    @property
    def dimension(self) -> int:
        """How many ways the rows of `train` can vary: layers widen them, but add no freedom."""
        return min(self.input_width, self.train.width)

    def then(self, *layers: Layer) -> Self:
        held_out = self.held_out and self.held_out.then(*layers)
        return replace(self, train=self.train.then(*layers), held_out=held_out)


@dataclass(frozen=True)
class HoldOut:
    """Hold out `fraction` of the distinct rows, if there are at least `fewest_rows` of them."""

    fraction: float
    fewest_rows: float


def survey(
    engine: Engine,
    rows: Dataset,
    task: Task,
    *,
    n_targets: int = 0,
    measure_columns: bool = True,
    hold_out: HoldOut | None = None,
    validation: Dataset | None = None,
    sample_rows: int = 0,
) -> TrainingData:
    """One pass. Rows are held out only if there is no `validation`."""
    if task == "regression":
        rows = rows.then(numeric_targets)
        validation = validation and validation.then(numeric_targets)
    hold_out = hold_out if validation is None else None
    most = most_sampled_rows(rows.width)
    size = most if hold_out else min(most, sample_rows)
    found = engine.reduce(
        rows, Survey(rows.width, task, n_targets, measure_columns, size), "Surveying"
    )
    require_weight(found.features.weight)

    n_distinct = found.sample.n_distinct() if hold_out else rows.n_rows
    n_effective = max(n_distinct, found.n_rows / _COVERING_REPEATS)
    covers_domain = n_distinct < min(n_effective, _FEW_ROWS)
    rejoins = False
    if hold_out and n_distinct >= hold_out.fewest_rows and not covers_domain:
        count = min(round(hold_out.fraction * n_distinct), int(n_distinct) - 2)
        held_out = found.sample.lowest(max(count, 1))
        rows = rows.then(KeysAbove(held_out.keys[-1]))
        validation, rejoins = rows_in_memory(held_out), True

    sample = found.sample.lowest(sample_rows) if sample_rows else None
    targets = _targets(task, found)
    if targets is not None:
        rows = rows.then(targets)
        validation = validation and validation.then(targets)
    return TrainingData(
        rows, validation, rejoins, targets, found.features, n_effective, rows.width, sample
    )


def _targets(task: Task, found: Findings) -> Targets | None:
    if task == "regression":
        spread = np.sqrt(found.targets.variance)
        if not np.isfinite(spread).all():
            raise OverflowError("The values of y are too large to square. Rescale y.")
        return RealTargets(found.targets.mean, np.where(spread > 0, spread, 1))
    if task is None:
        return None
    (classes,) = found.classes
    if len(classes) < 2:
        raise ValueError(
            f"y has only one class, {classes.tolist()[0]!r}, in the rows that have weight. "
            "A classifier needs two or more."
        )
    return ClassTargets(classes)
