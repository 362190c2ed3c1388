"""Sample rows by a hash of their content (their key), whatever their order and chunking."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from delm.data.dataset import Block
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.fitting.labels import factorised
from delm.maths.hashing import row_keys, scramble

# The default size of an in-memory sample, such as the warm-up of `partial_fit`. The limit on values
# bounds memory, and reduces the rows beyond 838 columns.
_SAMPLE_ROWS, _SAMPLE_VALUES = 10_000, 2**23
# A fit samples this many rows, or up to this many values for supervised layers on long data.
_FEWEST_SURVEYED, _SURVEYED_VALUES = 20_000, 2**22
# Out-of-fold scores are kept for this many rows, or for more if they fit in this many values.
_FEWEST_SCORED, _SCORED_VALUES = 2000, 2**18
_LARGEST_SHARE = (
    0.02  # the largest fraction of the total weight that `capped_weights` leaves to a row
)
MOST_COPIES = 10  # a row with more duplicates than this is expected to recur in new data


def max_sample_rows(width: int, wanted: int | None = None) -> int:
    """Return a sample size: `wanted` rows, reduced if rows of `width` would use too much memory."""
    return min(max(_SAMPLE_VALUES // width, 200), wanted or _SAMPLE_ROWS)


def sample_size(n_rows: int, width: int, trains_layers: bool) -> int:
    """Return the sample size for a fit: 20,000 rows, or up to a quarter for supervised layers."""
    wanted = min(n_rows // 4, _SURVEYED_VALUES // (width + 16)) * trains_layers
    return max_sample_rows(width, max(wanted, _FEWEST_SURVEYED))


def most_scored_rows(n_targets: int) -> int:
    """Return the maximum number of validation rows whose out-of-fold scores are kept."""
    return max(_FEWEST_SCORED, _SCORED_VALUES // max(1, n_targets))


class LowestKeys:
    """A bottom-k sample: the `size` distinct rows with the lowest hashes.

    The sample is uniform and mergeable. Duplicates become one row with their total weight.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._blocks: list[Block] = []
        self._settled: Block | None = None
        self._bound = np.uint64(2**64 - 1)

    def add(self, block: Block) -> None:
        block = block[block.keys <= self._bound]
        if not len(block):
            return
        if self._blocks and self._blocks[0].X.shape[1:] != block.X.shape[1:]:
            self.clear()  # partial_fit has added a column, so the earlier rows no longer fit
        self._blocks.append(replace(block, weights=block.weights_or_ones()))
        if sum(map(len, self._blocks)) > 1.25 * self.size or len(self._blocks) > 64:
            self.rows()

    def merge(self, other: Self) -> None:
        for block in other._blocks:
            self.add(block)

    def remove(self, other: Self) -> None:
        """Subtract the weights of `other`'s rows, and drop the rows that have no weight left."""
        if self and other:
            gone = other.rows()
            scale = gone.weights.max()
            self._blocks.append(replace(gone, weights=-gone.weights))
            rows = self.rows()
            self._blocks = [rows[rows.weights > 1e-12 * scale]]

    def clear(self) -> None:
        self._blocks = []

    def decay(self, factor: float) -> None:
        self._blocks = [replace(block, weights=block.weights * factor) for block in self._blocks]

    def __bool__(self) -> bool:
        return any(map(len, self._blocks))

    def rows(self) -> Block:
        """Merge duplicates, trim the sample to its size, and return its rows sorted by key."""
        if len(self._blocks) == 1 and self._blocks[0] is self._settled:
            return self._settled
        rows = Block.concatenate(self._blocks)
        self._blocks, self._settled = [rows], None  # frees the separate blocks
        identity = [rows.keys]
        if rows.y is not None and rows.y.ndim == 1:  # class labels are not part of the key
            identity.insert(0, factorised(rows.y))
        order = np.lexsort(identity)
        is_new = np.ones(len(rows), bool)
        is_new[1:] = np.any(
            [column[order[1:]] != column[order[:-1]] for column in identity], axis=0
        )
        firsts = np.flatnonzero(is_new)
        weights = np.add.reduceat(rows.weights[order], firsts)
        if len(firsts) >= self.size:
            keys = np.unique(rows.keys)
            if len(keys) >= self.size:
                self._bound = keys[self.size - 1]
        kept = rows.keys[order[firsts]] <= self._bound
        self._settled = replace(rows[order[firsts[kept]]], weights=weights[kept])
        self._blocks = [self._settled]
        return self._settled

    def n_distinct(self) -> float:
        """Count the distinct rows seen: exactly up to `size`, then estimated from the top key."""
        count = 1 + int(np.count_nonzero(np.diff(self.rows().keys)))
        return count if count < self.size else count * 2.0**64 / float(self._bound)


def capped_weights(weights: np.ndarray) -> np.ndarray:
    """Cap the largest weights, so that no single row dominates a weighted average."""
    most = max(_LARGEST_SHARE, 4 / len(weights))
    ordered = np.sort(weights)
    # If the k largest weights are capped, the cap must be the fraction `most` of the new total.
    rests = np.cumsum(ordered)[::-1]
    n_capped = np.arange(len(weights))
    caps = most * rests / np.maximum(1 - most * n_capped, 1e-12)
    return np.minimum(weights, caps[np.argmax(ordered[::-1] <= caps)])


def capped_input_weights(rows: Block) -> np.ndarray:
    """Cap the total weight of each distinct X, keeping the proportions among its duplicates."""
    inputs = np.unique(row_keys(rows.X), return_inverse=True)[1]
    totals = np.bincount(inputs, rows.weights)
    return np.asarray(rows.weights * (capped_weights(totals) / totals)[inputs])


def is_heavily_duplicated(weights: np.ndarray, row_weight: float) -> bool:
    """Return whether a sample's rows, merged with their duplicates, are on average many rows."""
    return bool(weights.mean() > MOST_COPIES * row_weight)


def split_into_copies(rows: Block, row_weight: float) -> tuple[Block, np.ndarray]:
    """Split heavily duplicated sample rows back into copies. Also return each copy's source row."""
    copies = np.ones(len(rows), np.intp)
    if is_heavily_duplicated(rows.weights, row_weight):
        copies += (rows.weights // max(row_weight, rows.weights.sum() / _SAMPLE_ROWS)).astype(int)
    places = np.repeat(np.arange(len(rows)), copies)
    return replace(rows, weights=rows.weights / copies)[places], places


def with_keys(block: Block) -> Block:
    """Set `Block.keys` to a hash of each row's X and, unless y holds class labels, of its y.

    Labels are left out so that renaming the classes changes nothing, and so that rows with the same
    X are never on both sides of a split.
    """
    keys = row_keys(block.X)
    if block.y is not None and block.y.ndim == 2:
        keys ^= scramble(row_keys(block.y))
    return replace(block, keys=keys)


@dataclass(frozen=True)
class Thin:
    """A step that keeps about `share` of the rows, with probability proportional to weight.

    The kept rows are reweighted so that their total is about `share` of the original total.
    """

    share: float
    mean_weight: float

    def __call__(self, block: Block) -> Block:
        weights = block.weights_or_ones()
        chances = np.minimum(1, self.share * weights / self.mean_weight)
        is_kept = scramble(with_keys(block).keys) / 2.0**64 < chances
        return replace(block, weights=weights / chances * self.share).where(is_kept)


@dataclass(frozen=True)
class Sample(Reduction[LowestKeys]):
    """The reduction that draws a `LowestKeys` sample from blocks whose `keys` are already set."""

    size: int

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(state_bytes=2 * self.size * width * itemsize, row_flops=100 * width)

    def start(self) -> LowestKeys:
        return LowestKeys(self.size)

    def accumulate(self, state: LowestKeys, block: Block) -> None:
        state.add(block)
