"""The reduction of a fit's first pass: column statistics, classes, samples and category sums."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from delm.data.dataset import Block
from delm.data.inputs import Task
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.fitting.categories import MOST_MEANS, Codes, CodeSums
from delm.fitting.grouping import (
    LowestGroups,
    Neighbours,
)
from delm.fitting.labels import check_classes, distinct_labels
from delm.fitting.sampling import (
    LowestKeys,
    with_keys,
)
from delm.maths.moments import ColumnStatistics
from delm.maths.workspace import slices

_CACHED_VALUES = 2**17


@dataclass
class Findings:
    features: ColumnStatistics
    targets: ColumnStatistics
    sample: LowestKeys
    n_rows: int = 0
    classes: list[np.ndarray] = field(default_factory=list)
    code_sums: CodeSums | None = None
    groups: LowestGroups | None = None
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
        if self.code_sums and other.code_sums:
            self.code_sums.merge(other.code_sums)
        if self.groups and other.groups:
            self.groups.merge(other.groups)
        self.neighbours.merge(other.neighbours)


@dataclass(frozen=True)
class Survey(Reduction[Findings]):
    width: int
    task: Task = None
    n_targets: int = 0
    measures_columns: bool = True
    sample_size: int = 0
    codes: Codes | None = None
    has_groups: bool = False
    compares_neighbours: bool = False

    def cost(self, width: int, itemsize: int) -> Cost:
        sample_bytes = (
            (1 + self.has_groups) * self.sample_size * (width * itemsize + 8 * self.n_targets)
        )
        n_sums = 1 + min(self.n_targets or MOST_MEANS + 1, MOST_MEANS + 1)
        return Cost(
            state_bytes=(self.codes.sums_bytes * (1 + n_sums) if self.codes else 0)
            + 96 * width
            + 2 * sample_bytes,
            work_bytes=4 * sample_bytes + 24 * max(_CACHED_VALUES, width),
            row_bytes=width * (1 + itemsize) + 24 * self.n_targets,
            row_flops=200 * width,
            tile_rows=max(64, 8 * _CACHED_VALUES // width),
        )

    def start(self) -> Findings:
        return Findings(
            ColumnStatistics(self.width if self.measures_columns else 0),
            ColumnStatistics(self.n_targets),
            LowestKeys(self.sample_size),
            code_sums=CodeSums(self.codes) if self.codes else None,
            groups=LowestGroups(LowestKeys(self.sample_size)) if self.has_groups else None,
        )

    def fold(self, state: Findings, block: Block) -> None:
        state.n_rows += len(block)
        if self.task == "classification":
            state.add_labels(block.y)
        elif self.task is not None:
            state.targets.add(block.y, block.weights)
        X = block.X if self.measures_columns else block.X[:, :0]
        step = max(1, _CACHED_VALUES // max(1, X.shape[1]))
        for rows in slices(len(X), step):
            state.features.add(X[rows], None if block.weights is None else block.weights[rows])
        if state.code_sums:
            state.code_sums.add(block)
        if state.groups:
            state.groups.add(block)
        if self.compares_neighbours:
            state.neighbours.add(block)
        if self.sample_size:
            state.sample.add(with_keys(replace(block, groups=None)))
