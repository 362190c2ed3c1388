"""Finding the rows that could flatter each other, and so must share a fold.

Each grouping is a step that sets `Block.groups`, a 64-bit number that such rows have in common.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.fitting.categories import Codes
from delm.fitting.sampling import with_keys
from delm.maths.hashing import row_keys, scramble

if TYPE_CHECKING:
    from delm.data.splits import ByColumn

# Fewer rows or numeric columns than this can resemble their neighbours by chance.
_FEWEST_ROWS, _FEWEST_COLUMNS = 1000, 3
# Neighbours are near copies if they differ by less than this share of what any two rows do.
_NEAR = 0.5
_MOST_COPIES = 5000


@dataclass(frozen=True)
class ByContent:
    """Groups the exact copies of a row. This is the default."""

    def __call__(self, block: Block) -> Block:
        return replace(block, groups=with_keys(block).keys)


@dataclass(frozen=True)
class ByInput:
    """Groups the rows that have the same X, whatever their targets."""

    def __call__(self, block: Block) -> Block:
        return replace(block, groups=row_keys(block.X))


@dataclass(frozen=True)
class ByPlace:
    """Numbers the rows in their stored order. It must come before any step that drops rows.

    Attributes
    ----------
    in_runs
        Whether neighbours belong together. If not, even exact copies count as independent rows.
    overlap
        For windows of a series, how many neighbours on either side share steps with a row.
    """

    in_runs: bool
    overlap: int = 0

    def __call__(self, block: Block) -> Block:
        return replace(block, groups=block.places)


@dataclass(frozen=True)
class ByValue:
    """Numbers the rows by the user's `groups` or `order_by`, in ascending order of the values."""

    rule: "ByColumn"

    def __call__(self, block: Block) -> Block:
        bits = (np.asarray(self.rule.keys(block.groups), np.float64) + 0.0).view(np.uint64)
        sign = np.uint64(2**63)
        return replace(block, groups=np.where(bits >= sign, ~bits, bits | sign))


@dataclass(frozen=True, eq=False)
class InStretches:
    """Merges times or places into stretches, each of which begins at one of the `edges`."""

    edges: np.ndarray

    def __call__(self, block: Block) -> Block:
        stretches = self.edges.searchsorted(block.groups, "right")
        return replace(block, groups=stretches.astype(np.uint64))


Grouping = ByInput | ByPlace | ByValue


def grouping_of(rows: Dataset) -> Grouping | None:
    return next((step for step in rows.steps if isinstance(step, Grouping)), None)


def grouped(rows: Dataset, grouping: Grouping) -> Dataset:
    if isinstance(grouping, ByInput):  # which needs X to have been checked
        return rows.then(grouping)
    return replace(rows, steps=(grouping, *rows.steps))


def is_by_order(grouping: Grouping | None) -> bool:
    return isinstance(grouping, ByValue) and grouping.rule.kind == "order_by"


def split_by_input(block: Block) -> Block:
    """As a step, split each group into its distinct inputs."""
    return replace(block, groups=scramble(block.groups) ^ row_keys(block.X))


def ungrouped(block: Block) -> Block:
    return replace(block, groups=None)


@dataclass
class Neighbours:
    """How much some rows differ from the next ones.

    Attributes
    ----------
    distances, n_pairs
        The summed absolute difference in each column, and the pairs that were not exact copies.
    n_changes
        How often the value changed, for the codes of each categorical column and then the label.
    """

    distances: np.ndarray = field(default_factory=lambda: np.zeros(()))
    n_pairs: int = 0
    n_changes: np.ndarray = field(default_factory=lambda: np.zeros(()))

    def add(self, block: Block, n_codes: int) -> None:
        X, y = block.X, block.y
        step = 2 * (len(X) // 512) + 1  # odd, so as not to follow a period of 2ⁿ
        with np.errstate(over="ignore"):
            gaps = np.abs(np.subtract(X[1::step], X[:-1:step], dtype=np.float64))
        differ = gaps.any(axis=1)
        if y is not None and y.ndim == 2:
            differ |= (y[1::step] != y[:-1:step]).any(axis=1)
        changes = [np.count_nonzero(each[1:] != each[:-1]) for each in _discrete(block, n_codes)]
        self.merge(type(self)(gaps.sum(axis=0), int(differ.sum()), np.array(changes)))

    def merge(self, other: Self) -> None:
        self.distances = self.distances + other.distances
        self.n_pairs += other.n_pairs
        self.n_changes = self.n_changes + other.n_changes

    def are_near_copies(self, sample: Block) -> bool:
        """Compare the neighbours with the rows of a random sample, in all columns but flags."""
        X = sample.X[:_FEWEST_ROWS].astype(np.float64)
        (numeric,) = np.nonzero(((X.min(axis=0) < X) & (X.max(axis=0) > X)).any(axis=0))
        if len(X) < _FEWEST_ROWS or len(numeric) < _FEWEST_COLUMNS or not self.n_pairs:
            return False
        usual = np.abs(np.diff(X[:, numeric], axis=0)).mean(axis=0)
        return bool(np.minimum(self.distances[numeric] / self.n_pairs / usual, 1.5).mean() < _NEAR)

    def follow_a_category(self, sample: Block, n_codes: int) -> bool:
        """Whether the rows are sorted by a category or by the class, which runs would then hide."""
        n_values = np.array([len(set(each.tolist())) for each in _discrete(sample, n_codes)])
        return bool(np.any(self.n_changes < 2 * n_values))


def _discrete(block: Block, n_codes: int) -> list[np.ndarray]:
    """Give the codes of each categorical column that has them, and then any labels."""
    labels = [block.y] if block.y is not None and block.y.ndim == 1 else []
    return [*block.X.T[block.X.shape[1] - n_codes :], *labels]


def implied_grouping(
    sample: Block, n_rows: int, n_distinct: float, neighbours: Neighbours, codes: Codes | None
) -> Grouping | None:
    """Find what belongs together in a table for which the user gave no groups and no order."""
    _, firsts, counts = np.unique(row_keys(sample.X), return_index=True, return_counts=True)
    rows_per_input = n_rows / n_distinct * len(sample) / len(counts)
    if rows_per_input > 2 and _covers_discrete_domain(sample.X[firsts], codes):
        return ByPlace(in_runs=False)  # since new rows will repeat these inputs too
    if sample.y is not None and sample.y.ndim == 2 and 2 * counts[counts > 1].sum() > len(sample):
        return ByInput()
    is_in_runs = neighbours.are_near_copies(sample)
    if is_in_runs and not neighbours.follow_a_category(sample, codes.n_columns if codes else 0):
        return ByPlace(in_runs=True)
    return None


def as_counted(rows: Block, codes: Codes | None) -> Block | None:
    """Split the rows of a table of counts into copies, or give None if they are no such table.

    That has a row for each class of each discrete input, and the counts as weights. Held out whole,
    a row would leave behind only the other classes of its input.
    """
    inputs = rows.X[np.unique(row_keys(rows.X), return_index=True)[1]]
    are_counts = not np.any(rows.weights % 1) and rows.weights.sum() > 2 * len(inputs)
    if not (are_counts and len(inputs) < len(rows) and _covers_discrete_domain(inputs, codes)):
        return None
    copies = np.minimum(rows.weights, max(1, _MOST_COPIES // len(rows))).astype(np.intp)
    return Block(rows.X, rows.y, rows.weights / copies)[np.repeat(np.arange(len(rows)), copies)]


def _covers_discrete_domain(inputs: np.ndarray, codes: Codes | None) -> bool:
    """Whether distinct rows fill much of their columns' grid, or follow from one category."""
    if codes:  # a code stands for its category's other columns
        inputs = inputs[:, np.r_[codes.others, -codes.n_columns : 0]]
    n_values = 1 + np.count_nonzero(np.diff(np.sort(inputs, axis=0), axis=0), axis=0)
    if codes and 2 * n_values[-codes.n_columns :].max() > len(inputs):
        return True
    is_flag = n_values == 2
    sizes = [*n_values[~is_flag], *_category_sizes(inputs[:, is_flag])]
    return bool(np.log(sizes).sum() <= np.log(4 * len(inputs)))


def _category_sizes(flags: np.ndarray) -> Iterator[int]:
    """Count the values of each run of flags that exclude each other, as one category's do."""
    is_taken, count = np.zeros(len(flags), bool), 0
    for is_on in (flags > flags.min(axis=0)).T:
        if (is_taken & is_on).any():
            yield count + (not is_taken.all())
            is_taken, count = np.zeros(len(flags), bool), 0
        is_taken, count = is_taken | is_on, count + 1
    yield count + (not is_taken.all())
