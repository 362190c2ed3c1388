"""Target means for a table's many categories, summed in the first pass.

A training row gets the means of the folds that it is not in, so that its own target never reaches
it. New rows get the means of all the folds.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import numpy as np

from delm.data.dataset import Block, Dataset, Step
from delm.data.inputs import as_array
from delm.engine.passes import Engine
from delm.engine.summaries import summarised
from delm.fitting.grouping import ranks_of
from delm.fitting.labels import distinct_labels
from delm.fitting.targets import ClassTargets, RealTargets, Targets
from delm.layers import TargetMeans
from delm.maths.hashing import scramble

N_FOLDS = 5
MOST_MEANS = 8
# A category's mean is shrunk as if by this many rows of the overall mean.
_PRIOR_ROWS = 5
# One row hardly moves the mean of so many. Their folds' means would differ so little that units
# would bend between them, just where new rows fall.
_MANY_ROWS = 150


@dataclass(frozen=True)
class Codes:
    """The last `n_columns` of the encoded rows, which hold integer codes below `count`."""

    n_columns: int
    count: int

    @classmethod
    def of(cls, encoding: Any) -> Self | None:
        starts = encoding.code_starts if encoding else [0]
        return cls(len(starts) - 1, starts[-1]) if starts[-1] else None

    @property
    def sums_bytes(self) -> int:
        return 8 * N_FOLDS * self.count

    def __call__(self, block: Block) -> Block:
        """As a step, point each training row's codes at the means without its fold."""
        if block.folds is None:
            return block
        X = block.X.copy()
        X[:, -self.n_columns :] += self.count * (1 + block.folds[:, None].astype(X.dtype))
        return replace(block, X=X, folds=None)


@dataclass(frozen=True)
class _AtRandom:
    seed: int

    def __call__(self, block: Block) -> Block:
        draws = scramble(block.places ^ scramble(np.array([self.seed], np.uint64)))
        return replace(block, folds=(draws % np.uint64(N_FOLDS)).astype(np.uint8))


def in_folds(rows: Dataset, seed: int) -> Dataset:
    """Draw each row's fold from its place and the seed, ahead of any step that drops rows."""
    return replace(rows, steps=(_AtRandom(seed), *rows.steps))


def in_folds_of_groups(block: Block) -> Block:
    """Put the rows of a group in one fold, so that none gets a mean of its near copies."""
    folds = scramble(ranks_of(block.groups)) % np.uint64(N_FOLDS)
    return replace(block, folds=folds.astype(np.uint8))


def n_means(task: Any, n_targets: int) -> int:
    """The target means of each category. With too many targets there are none."""
    count = 1 if task == "classification" and n_targets <= 2 else n_targets
    return count if count <= MOST_MEANS else 0


def has_few_targets(engine: Engine, y: Any, task: Any) -> bool:
    """Whether there are targets or classes, and few enough for each to have its means."""
    if task is None:
        return False
    if task != "classification":
        return prod(as_array(y).shape[1:]) <= MOST_MEANS
    labels = summarised(engine, as_array(y), _some_labels, set.union)
    return len(labels) <= MOST_MEANS


def _some_labels(part: Any) -> set[Any]:
    import pandas as pd

    return set(pd.unique(np.ravel(part))[: MOST_MEANS + 1].tolist())


class CodeSums:
    """For each code in each fold: its rows, their weight, and their sum of each target or label."""

    def __init__(self, codes: Codes) -> None:
        self._codes = codes
        self._rows, self._weights = np.zeros((2, codes.count * N_FOLDS))
        self._sums: dict[Any, np.ndarray] = {}

    def in_one_fold(self, rows: Block) -> Block:
        """Move rows that were added into the first fold, so that none gets a mean of the others."""
        self.add(rows, -1)
        self.add(rows := replace(rows, folds=np.zeros_like(rows.folds)))
        return rows

    def add(self, block: Block, sign: float = 1) -> None:
        codes = block.X[:, -self._codes.n_columns :].astype(np.intp)
        cells = codes * N_FOLDS + block.folds[:, None]
        weights = sign * block.weights_or_ones()[:, None]
        np.add.at(self._rows, cells, float(sign))
        np.add.at(self._weights, cells, weights)
        if block.y.ndim == 2:
            columns = dict(enumerate(block.y.T[: MOST_MEANS + 1]))
        else:
            columns = {
                label: block.y == label for label in distinct_labels(block.y)[: MOST_MEANS + 1]
            }
        for key, values in columns.items():
            if (sums := self._of(key)) is not None:
                np.add.at(sums, cells, weights * values[:, None])

    def _of(self, key: Any) -> np.ndarray | None:
        """A target's sums. None once there are so many that none will be used."""
        if key not in self._sums and len(self._sums) <= MOST_MEANS:
            self._sums[key] = np.zeros(len(self._weights))
        return self._sums.get(key)

    def merge(self, other: Self) -> None:
        self._rows += other._rows
        self._weights += other._weights
        for key, more in other._sums.items():
            if (sums := self._of(key)) is not None:
                sums += more

    def means(
        self, task: Any, targets: Targets, rows: Dataset, are_grouped: bool = False
    ) -> tuple[TargetMeans, tuple[Step, ...]]:
        """Give the layer of standardised means for new rows, and the steps for training rows."""
        keys = list(targets.classes if isinstance(targets, ClassTargets) else range(targets.width))
        keys = keys[len(keys) - n_means(task, targets.width) :]
        weights = _left_out(self._weights)
        # Each fold's mean is shrunk as far as the whole one is, or the model would learn other
        # values than new rows get. One that rests on under half of the weight is shrunk more.
        shares = np.divide(weights, weights[0], out=np.ones_like(weights), where=weights[0] > 0)
        prior = _PRIOR_ROWS * self._weights.sum() / self._rows.sum() * shares.clip(0.5, 1)
        table: Any = np.zeros((1 + N_FOLDS, self._codes.count, len(keys)))
        for i, key in enumerate(keys):
            sums = self._sums.get(key, 0 * self._weights)
            gains = sums - self._weights * (sums.sum() / self._weights.sum())
            scale = targets.scale[i] if isinstance(targets, RealTargets) else 1
            table[:, :, i] = _left_out(gains) / (weights + prior) / scale
        n_rows = _left_out(self._rows)[0]
        table[0, n_rows < 2] = 0  # which would be one row's target
        if not are_grouped:  # in which case the many may be few groups
            are_many = n_rows * self._evenness(targets) >= _MANY_ROWS
            table[1:, are_many] = table[0, are_many]
        dtype = np.result_type(rows.dtype, np.float32)
        table = table.reshape((1 + N_FOLDS) * self._codes.count, len(keys)).astype(dtype)
        layer = TargetMeans(table, rows.width, self._codes.n_columns, dtype.name)
        return replace(layer, table=table[: self._codes.count].copy()), (self._codes, layer)

    def _evenness(self, targets: Targets) -> float:
        """Give twice the share of the rarer of two classes, whose few rows decide a mean."""
        if not isinstance(targets, ClassTargets) or targets.width != 2:
            return 1
        return float(2 * min(each.sum() for each in self._sums.values()) / self._weights.sum())


def _left_out(cells: np.ndarray) -> np.ndarray:
    """Sum each code's folds: all of them, and then all but each."""
    folds = cells.reshape(-1, N_FOLDS).T
    return np.vstack([folds.sum(axis=0), folds.sum(axis=0) - folds])
