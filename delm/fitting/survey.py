"""The survey: a fit's first pass, which checks the rows, measures them and draws a sample."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.data.inputs import Task, numeric_targets
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.fitting.grouping import Neighbours
from delm.fitting.labels import check_classes, distinct_labels, warn_of_spellings
from delm.fitting.sampling import LowestKeys, with_keys
from delm.fitting.targets import ClassTargets, LabelSets, RealTargets, Targets, label_sets
from delm.maths.hashing import scramble
from delm.maths.moments import ColumnStatistics
from delm.maths.workspace import slices

# Columns are measured in slices of this many values, sized for the CPU cache.
_CACHED_VALUES = 2**17


def with_numeric_y(rows: Dataset, task: Task) -> Dataset:
    """Add a step that validates a regression or multilabel y and converts it to float64."""
    return rows.then(
        *{"regression": [numeric_targets], "multilabel": [label_sets]}.get(task or "", [])
    )


@dataclass
class Profile:
    """The result of a survey: statistics of X and y, the classes, and a sample of the rows."""

    features: ColumnStatistics
    targets: ColumnStatistics
    sample: LowestKeys
    n_rows: int = 0
    classes: list[np.ndarray] = field(default_factory=list)
    neighbours: Neighbours = field(default_factory=Neighbours)

    def add_labels(self, labels: np.ndarray) -> None:
        classes = distinct_labels(np.concatenate([*self.classes, distinct_labels(labels)]))
        check_classes(classes.tolist())
        self.classes = [classes]

    def merge(self, other: Self) -> None:
        for classes in other.classes:
            self.add_labels(classes)
        self.n_rows += other.n_rows
        self.features.merge(other.features)
        self.targets.merge(other.targets)
        self.sample.merge(other.sample)
        self.neighbours.merge(other.neighbours)

    def encoded_targets(self, task: Task, is_partial: bool) -> Targets | None:
        """Return the encoder for y. A single class is an error unless more rows will follow."""
        if task == "regression":
            targets = RealTargets.standardising(self.targets.mean, self.targets.variance)
            return replace(targets, is_never_negative=bool(self.targets.minimum.min() >= 0))
        if task == "multilabel":
            return LabelSets(len(self.targets.mean))
        if task is None:
            return None
        (classes,) = self.classes
        if len(classes) < 2 and not is_partial:
            raise ValueError(
                f"y has only one class, {classes.tolist()[0]!r}, in the rows that have weight. "
                "A classifier needs two or more."
            )
        warn_of_spellings(classes.tolist())
        return ClassTargets(classes)


@dataclass(frozen=True)
class Survey(Reduction[Profile]):
    """The reduction that accumulates a `Profile` of the rows.

    If `n_codes` (the number of target-encoded columns) is given, it also compares adjacent rows.
    """

    width: int
    task: Task = None
    n_targets: int = 0
    measures_columns: bool = True
    sample_size: int = 0
    n_codes: int | None = None

    def cost(self, width: int, itemsize: int) -> Cost:
        sample_bytes = self.sample_size * (width * itemsize + 8 * self.n_targets)
        return Cost(
            state_bytes=96 * width + 5 * sample_bytes // 4,
            work_bytes=2 * sample_bytes + 24 * max(_CACHED_VALUES, width),
            row_bytes=width * (1 + itemsize) + 24 * self.n_targets,
            row_flops=200 * width,
            tile_rows=max(64, 8 * _CACHED_VALUES // width),
        )

    def start(self) -> Profile:
        return Profile(
            ColumnStatistics(self.width if self.measures_columns else 0),
            ColumnStatistics(self.n_targets),
            LowestKeys(self.sample_size),
        )

    def accumulate(self, state: Profile, block: Block) -> None:
        state.n_rows += len(block)
        if self.task == "classification":
            state.add_labels(block.y)
        elif self.task is not None:
            state.targets.add(block.y, block.weights)
        X = block.X if self.measures_columns else block.X[:, :0]
        step = max(1, _CACHED_VALUES // max(1, X.shape[1]))
        for rows in slices(len(X), step):
            state.features.add(X[rows], None if block.weights is None else block.weights[rows])
        if self.n_codes is not None:
            state.neighbours.add(block, self.n_codes)
        if self.sample_size:
            keys = with_keys(block).keys
            if block.groups is not None:  # do not merge duplicates from different groups
                keys = scramble(keys) ^ scramble(block.groups)
            state.sample.add(replace(block, keys=keys))
