"""Find the rows that must share a cross-validation fold, because splitting them would leak.

A grouping is a dataset step that sets `Block.groups` to a 64-bit id that such rows share.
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

# With fewer rows or numeric columns than these, adjacent rows can look alike by chance.
_FEWEST_ROWS, _FEWEST_COLUMNS = 1000, 3
# Adjacent rows, such as hourly readings, are near-duplicates if they differ by less than this
# fraction of the difference between random rows.
_NEAR = 0.5
_MOST_COPIES = 5000  # a table of counts is expanded to about this many rows at most


@dataclass(frozen=True)
class ByContent:
    """The default grouping, which puts the exact duplicates of a row in one group."""

    def __call__(self, block: Block) -> Block:
        return replace(block, groups=with_keys(block).keys)


@dataclass(frozen=True)
class ByInput:
    """A grouping that puts rows with the same X in one group, whatever their targets."""

    def __call__(self, block: Block) -> Block:
        return replace(block, groups=row_keys(block.X))


@dataclass(frozen=True)
class ByPosition:
    """A grouping that gives each row its position as its id. It must precede steps that drop rows.

    Attributes
    ----------
    in_runs
        Whether to hold out runs of adjacent rows. If not, even duplicates count as independent.
    overlap
        For windows of a time series, how many windows on each side share time steps with a window.
    """

    in_runs: bool
    overlap: int = 0

    def __call__(self, block: Block) -> Block:
        return replace(block, groups=block.places)


@dataclass(frozen=True)
class ByValue:
    """A grouping by the user's `groups` or `order_by`, whose ids preserve the order of times."""

    rule: "ByColumn"

    def __call__(self, block: Block) -> Block:
        bits = (np.asarray(self.rule.keys(block.groups), np.float64) + 0.0).view(np.uint64)
        sign = np.uint64(2**63)
        return replace(block, groups=np.where(bits >= sign, ~bits, bits | sign))


@dataclass(frozen=True, eq=False)
class InStretches:
    """A step that bins ordered group ids (times or positions) into stretches between `edges`."""

    edges: np.ndarray

    def __call__(self, block: Block) -> Block:
        stretches = self.edges.searchsorted(block.groups, "right")
        return replace(block, groups=stretches.astype(np.uint64))


Grouping = ByInput | ByPosition | ByValue


def grouping_of(rows: Dataset) -> Grouping | None:
    return next((step for step in rows.steps if isinstance(step, Grouping)), None)


def grouped(rows: Dataset, grouping: Grouping) -> Dataset:
    """Label each row with a group, so that rows of one group share a cross-validation fold."""
    if isinstance(grouping, ByInput):  # must run after X has been validated
        return rows.then(grouping)
    return replace(rows, steps=(grouping, *rows.steps))


def is_by_order(grouping: Grouping | None) -> bool:
    return isinstance(grouping, ByValue) and grouping.rule.kind == "order_by"


def split_by_input(block: Block) -> Block:
    """Subdivide each group, so that rows share a group only if they also have the same X."""
    return replace(block, groups=scramble(block.groups) ^ row_keys(block.X))


def drop_groups(block: Block) -> Block:
    return replace(block, groups=None)


@dataclass
class Neighbours:
    """Statistics of how much rows differ from the next row in the data.

    Attributes
    ----------
    distances, n_pairs
        Each column's summed absolute difference, and the number of pairs that were not duplicates.
    n_changes
        How often the value changed, for each target-encoded column and then for the class label.
    """

    distances: np.ndarray = field(default_factory=lambda: np.zeros(()))
    n_pairs: int = 0
    n_changes: np.ndarray = field(default_factory=lambda: np.zeros(()))

    def add(self, block: Block, n_codes: int) -> None:
        X, y = block.X, block.y
        step = 2 * (len(X) // 512) + 1  # odd, to avoid aliasing with a period of 2ⁿ rows
        with np.errstate(over="ignore"):
            differences = np.abs(np.subtract(X[1::step], X[:-1:step], dtype=np.float64))
        differ = differences.any(axis=1)
        if y is not None and y.ndim == 2:
            differ |= (y[1::step] != y[:-1:step]).any(axis=1)
        changes = [np.count_nonzero(each[1:] != each[:-1]) for each in _discrete(block, n_codes)]
        self.merge(type(self)(differences.sum(axis=0), int(differ.sum()), np.array(changes)))

    def merge(self, other: Self) -> None:
        self.distances = self.distances + other.distances
        self.n_pairs += other.n_pairs
        self.n_changes = self.n_changes + other.n_changes

    def are_near_copies(self, sample: Block) -> bool:
        """Return whether adjacent rows are far closer than random rows, ignoring binary columns."""
        X = sample.X[:_FEWEST_ROWS].astype(np.float64)
        (numeric,) = np.nonzero(((X.min(axis=0) < X) & (X.max(axis=0) > X)).any(axis=0))
        if len(X) < _FEWEST_ROWS or len(numeric) < _FEWEST_COLUMNS or not self.n_pairs:
            return False
        usual = np.abs(np.diff(X[:, numeric], axis=0)).mean(axis=0)
        return bool(np.minimum(self.distances[numeric] / self.n_pairs / usual, 1.5).mean() < _NEAR)

    def are_sorted_by_category(self, sample: Block, n_codes: int) -> bool:
        """Return whether rows are sorted by a category or class, which one fold would swallow."""
        n_values = np.array([len(set(each.tolist())) for each in _discrete(sample, n_codes)])
        return bool(np.any(self.n_changes < 2 * n_values))


def _discrete(block: Block, n_codes: int) -> list[np.ndarray]:
    """Return the codes of each target-encoded column, followed by any class labels."""
    labels = [block.y] if block.y is not None and block.y.ndim == 1 else []
    return [*block.X.T[block.X.shape[1] - n_codes :], *labels]


def implied_grouping(
    sample: Block, n_rows: int, n_distinct: float, neighbours: Neighbours, codes: Codes | None
) -> Grouping | None:
    """Detect the grouping that the data needs when the user gave no `groups` or `order_by`."""
    _, firsts, counts = np.unique(row_keys(sample.X), return_index=True, return_counts=True)
    rows_per_input = n_rows / n_distinct * len(sample) / len(counts)
    if rows_per_input > 2 and _covers_discrete_domain(sample.X[firsts], codes):
        return ByPosition(in_runs=False)  # duplicates do not leak: new rows will repeat these too
    if sample.y is not None and sample.y.ndim == 2 and 2 * counts[counts > 1].sum() > len(sample):
        return ByInput()
    is_in_runs = neighbours.are_near_copies(sample)
    if is_in_runs and not neighbours.are_sorted_by_category(
        sample, codes.n_columns if codes else 0
    ):
        return ByPosition(in_runs=True)
    return None


def expand_counts(rows: Block, codes: Codes | None) -> Block | None:
    """Expand a contingency table into repeated rows, or return None if `rows` are not one.

    Such a table has a row for each class of each discrete input, with counts as weights. Holding
    out a whole row would leave only the other classes of that input to train on.
    """
    inputs = rows.X[np.unique(row_keys(rows.X), return_index=True)[1]]
    are_counts = not np.any(rows.weights % 1) and rows.weights.sum() > 2 * len(inputs)
    if not (are_counts and len(inputs) < len(rows) and _covers_discrete_domain(inputs, codes)):
        return None
    copies = np.minimum(rows.weights, max(1, _MOST_COPIES // len(rows))).astype(np.intp)
    return Block(rows.X, rows.y, rows.weights / copies)[np.repeat(np.arange(len(rows)), copies)]


def _covers_discrete_domain(inputs: np.ndarray, codes: Codes | None) -> bool:
    """Return whether `inputs` fill much of their columns' value grid, or follow one category."""
    if codes:  # a category's code replaces its other encoded columns
        inputs = inputs[:, np.r_[codes.others, -codes.n_columns : 0]]
    n_values = 1 + np.count_nonzero(np.diff(np.sort(inputs, axis=0), axis=0), axis=0)
    if codes and 2 * n_values[-codes.n_columns :].max() > len(inputs):
        return True
    is_flag = n_values == 2
    sizes = [*n_values[~is_flag], *_category_sizes(inputs[:, is_flag])]
    return bool(np.log(sizes).sum() <= np.log(4 * len(inputs)))


def _category_sizes(flags: np.ndarray) -> Iterator[int]:
    """Yield the number of levels of each run of mutually exclusive 0/1 (one-hot) columns."""
    is_taken, count = np.zeros(len(flags), bool), 0
    for is_on in (flags > flags.min(axis=0)).T:
        if (is_taken & is_on).any():
            yield count + (not is_taken.all())
            is_taken, count = np.zeros(len(flags), bool), 0
        is_taken, count = is_taken | is_on, count + 1
    yield count + (not is_taken.all())
