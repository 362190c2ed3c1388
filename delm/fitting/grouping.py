"""Holding out rows that belong together: a user's groups, the latest rows, or runs of neighbours.

Each row gets a 64-bit key. Its high bits are a rank that rows of one group share, and the lowest
ranks are held out. Its low bits tell the rows of a group apart.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.engine.plan import power_of_two
from delm.fitting.sampling import LowestKeys, with_keys
from delm.maths.hashing import GOLDEN_RATIO, row_keys, scramble

PLACE_BITS = 24
_PLACES = np.uint64(2**PLACE_BITS - 1)
# Runs are as long as leaves about this many of them, within these lengths.
_N_RUNS, _SHORTEST_RUN, _LONGEST_RUN = 256, 16, 256
_FEWEST_ROWS, _FEWEST_INPUTS, _FEWEST_QUANTITIES, _MOST_PAIRS = 1000, 50, 3, 256
# Neighbours are near copies if they differ by less than this share of what any two rows do.
_NEAR = 0.5
_MOST_OF_A_CLASS = 0.6


def _ranked(block: Block, ranks: np.ndarray) -> Block:
    # An odd factor shuffles the places without letting two meet.
    return replace(
        block, groups=(ranks & ~_PLACES) | (block.places * np.uint64(GOLDEN_RATIO) & _PLACES)
    )


def ranks_of(keys: np.ndarray) -> np.ndarray:
    return keys >> np.uint64(PLACE_BITS)


@dataclass(frozen=True)
class ByValue:
    """The step that ranks rows by their group's hash, or by their time with the latest first.

    A rank has only a float's leading bits, so times count from the key of one of them, `origin`.
    """

    rule: Any  # a `ByColumn`
    origin: float = 0.0

    def __call__(self, block: Block) -> Block:
        values = np.asarray(self.rule.keys(block.groups), np.float64)
        bits = (self.origin - values).view(np.uint64)
        sign = np.uint64(2**63)
        in_order = np.where(bits >= sign, ~bits, bits | sign)
        return _ranked(block, scramble(in_order) if self.rule.kind == "groups" else in_order)


@dataclass(frozen=True)
class ByRun:
    """The step that ranks runs of neighbouring rows, whose `length` is a power of two.

    The rows within `margin` of a run's ends share steps with other runs, and so cannot judge.
    """

    length: int
    margin: int = 0

    def __call__(self, block: Block) -> Block:
        runs = block.places // np.uint64(self.length)
        if self.margin:  # they are long, so many share a rank, and a small sample has some of each
            return _ranked(block, (runs + np.uint64(5)) % np.uint64(10) << np.uint64(PLACE_BITS))
        return _ranked(block, scramble(runs))

    def inner(self, rows: Block) -> Block:
        """Keep those of a sample's rows that lie beyond the margins, going by their keys."""
        places = rows.keys * np.uint64(pow(GOLDEN_RATIO, -1, 2**64)) % np.uint64(self.length)
        is_inner = (places >= self.margin) & (places < self.length - self.margin)
        return rows.where(is_inner) if is_inner.any() else rows


@dataclass(frozen=True)
class ByInput:
    """The step that ranks rows by their X alone, so that one input's targets stay together."""

    def __call__(self, block: Block) -> Block:
        keys = with_keys(block).keys
        return replace(block, groups=(row_keys(block.X) & ~_PLACES) | (keys & _PLACES))


def inputs_repeat(sample: Block) -> bool:
    """Whether most rows have another's X, though there are inputs enough to hold some out."""
    counts = np.unique(row_keys(sample.X), return_counts=True)[1]
    return len(counts) >= _FEWEST_INPUTS and bool(2 * counts[counts > 1].sum() > len(sample))


def apart_in_runs(rows: Dataset, overlap: int) -> Dataset:
    """Hold out runs of windows, of which each shares steps with so many on either side."""
    longest = min(power_of_two(rows.n_rows / 8), 2**PLACE_BITS)
    length = min(power_of_two(max(_SHORTEST_RUN, 8 * overlap)), longest)
    margin = max(1, min(overlap, 7 * length // 16))
    return replace(rows, steps=(ByRun(length, margin), *rows.steps))


def in_runs(rows: Dataset) -> Dataset:
    length = int(
        np.clip(2 ** np.round(np.log2(rows.n_rows / _N_RUNS)), _SHORTEST_RUN, _LONGEST_RUN)
    )
    return replace(rows, steps=(ByRun(length), *(s for s in rows.steps if s is not ungrouped)))


Grouping = ByValue | ByRun | ByInput


def is_by_order(step: object) -> bool:
    return isinstance(step, ByValue) and step.rule.kind == "order_by"


def grouping_of(rows: Dataset) -> Grouping | None:
    return next((step for step in rows.steps if isinstance(step, Grouping)), None)


def without_order(rows: Dataset) -> Dataset | None:
    """Give the rows as if they had no `order_by`, or None if they have none."""
    if not is_by_order(step := grouping_of(rows)):
        return None
    return replace(rows, steps=tuple(ungrouped if each is step else each for each in rows.steps))


def ungrouped(block: Block) -> Block:
    return replace(block, groups=None)


@dataclass(frozen=True)
class Side:
    """The step that keeps the rows whose rank is above `bound`, or else all the others.

    Rows with a `spared` label count as above it.
    """

    bound: int
    spared: tuple[Any, ...]
    is_above: bool

    def __call__(self, block: Block) -> Block:
        is_above = ranks_of(block.groups) > self.bound
        if self.spared:
            is_above |= np.isin(block.y, self.spared)
        return ungrouped(block).where(is_above == self.is_above)


@dataclass(frozen=True)
class HeldOut:
    """The `rows` with ranks up to `bound`, but for `spared` labels. They may not be all such."""

    rows: Block
    bound: int
    spared: tuple[Any, ...]
    are_all: bool


@dataclass
class LowestGroups:
    """The rows of the lowest ranks, and the highest rank of all."""

    sample: LowestKeys
    highest: int = 0
    hide_a_class: bool = False  # as `held_out` has found

    def add(self, block: Block) -> None:
        self.highest = max(self.highest, int(ranks_of(block.groups).max(initial=0)))
        self.sample.add(replace(block, keys=block.groups, groups=None))

    def merge(self, other: Self) -> None:
        self.highest = max(self.highest, other.highest)
        self.sample.merge(other.sample)

    def held_out(self, count: int, class_sizes: dict[Any, float]) -> HeldOut | None:
        """Choose about so many rows, but none of a class that they would hide most of.

        Give None if every class is like that.
        """
        rows, spared = self.sample.rows(), list[Any]()
        if ranks_of(rows.keys[0]) == self.highest:
            raise ValueError(
                "groups or order_by has one value in all the rows, so none can be held out."
            )
        last = ranks_of(rows.keys[-1])
        while len(ranks := ranks_of(rows.keys)) and ranks[0] < self.highest:
            bound = int(ranks[:count][ranks[:count] < self.highest][-1])
            if bound == last and 2 * len(whole := ranks[ranks < last]) >= len(ranks):
                bound = int(whole[-1])  # since the sample may lack some of its last rank
            chosen = rows[ranks <= bound]
            held = Counter(chosen.y.tolist() if class_sizes else ())
            hidden = [k for k, n in held.items() if n > _MOST_OF_A_CLASS * class_sizes[k]]
            if not hidden:
                return HeldOut(chosen, bound, tuple(spared), bool(bound < last))
            rows, spared = rows[~np.isin(rows.y, hidden)], spared + hidden
            self.hide_a_class = True
        return None


@dataclass
class Neighbours:
    """How far some rows lie from the next ones, column by column. Exact copies do not count."""

    distances: np.ndarray = field(default_factory=lambda: np.zeros(()))
    n_pairs: int = 0

    def add(self, block: Block) -> None:
        X, y = block.X, block.y
        step = 2 * (len(X) // _MOST_PAIRS // 2) + 1  # odd, so as not to follow a period of 2ⁿ
        with np.errstate(over="ignore"):
            gaps = np.abs(np.subtract(X[1::step], X[:-1:step], dtype=np.float64))
        differ = gaps.any(axis=1)
        if y is not None and y.ndim == 2:  # as `with_keys` tells rows apart
            differ |= (y[1::step] != y[:-1:step]).any(axis=1)
        self.merge(Neighbours(gaps.sum(axis=0), int(differ.sum())))

    def merge(self, other: "Neighbours") -> None:
        self.distances, self.n_pairs = (
            self.distances + other.distances,
            self.n_pairs + other.n_pairs,
        )

    def are_near_copies(self, sample: Block, n_rows: float, n_codes: int) -> bool:
        """Compare them with the rows of a random sample, in the columns that are quantities."""
        if n_rows < _FEWEST_ROWS or self.n_pairs < _MOST_PAIRS // 8:
            return False
        X = sample.X[:1000, : sample.X.shape[1] - n_codes].astype(np.float64)
        (quantities,) = np.nonzero(((X.min(axis=0) < X) & (X.max(axis=0) > X)).any(axis=0))
        if len(quantities) < _FEWEST_QUANTITIES:
            return False
        usual = np.abs(np.diff(X[:, quantities], axis=0)).mean(axis=0)
        return bool(
            np.minimum(self.distances[quantities] / self.n_pairs / usual, 1.5).mean() < _NEAR
        )
