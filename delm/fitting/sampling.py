"""Samples and splits of rows, chosen by a hash of their content."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from delm.data.dataset import Block
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.maths.hashing import row_keys, scramble

_SAMPLE_ROWS = 10_000
_SAMPLE_VALUES = 2**23
_LARGEST_SHARE = 0.02
# A row that repeats more often than this is expected again.
MOST_COPIES = 10


def most_sampled_rows(width: int) -> int:
    return int(np.clip(_SAMPLE_VALUES // width, 200, _SAMPLE_ROWS))


def n_events(rows: Block) -> int:
    """Count the rows whose target is not the commonest. With several targets, all count."""
    if rows.y is None or rows.y.size > len(rows):
        return len(rows)
    return len(rows) - int(np.unique(rows.y, return_counts=True)[1].max())


class LowestKeys:
    """The distinct rows with the lowest keys: a uniform sample that ignores order and chunking.

    Repeats of a row become one row with their total weight.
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
            self.clear()  # a stream's rows have gained a column
        self._blocks.append(replace(block, weights=block.weights_or_ones()))
        if sum(map(len, self._blocks)) > 1.5 * self.size or len(self._blocks) > 64:
            self.rows()

    def merge(self, other: Self) -> None:
        for block in other._blocks:
            self.add(block)

    def remove(self, other: Self) -> None:
        """Undo `merge`, as far as `other` holds the rows."""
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
        """The sample, in order of key."""
        if len(self._blocks) == 1 and self._blocks[0] is self._settled:
            return self._settled
        rows = Block.concatenate(self._blocks)
        identity = [rows.keys]
        if rows.y is not None and rows.y.ndim == 1:  # labels, unlike targets, are not in the key
            identity.insert(0, np.unique(rows.y, return_inverse=True)[1])
        order = np.lexsort(identity if rows.folds is None else [rows.folds, *identity])
        is_new = np.ones(len(rows), bool)
        is_new[1:] = np.any(
            [column[order[1:]] != column[order[:-1]] for column in identity], axis=0
        )
        firsts = np.flatnonzero(is_new)
        weights = np.add.reduceat(rows.weights[order], firsts)
        keys = np.unique(rows.keys)
        if len(keys) >= self.size:
            self._bound = keys[self.size - 1]
        kept = rows.keys[order[firsts]] <= self._bound
        self._settled = replace(rows[order[firsts[kept]]], weights=weights[kept])
        self._blocks = [self._settled]
        return self._settled

    def lowest(self, count: int) -> Block:
        """The rows with the `count` lowest keys."""
        rows = self.rows()
        return rows[rows.keys <= np.unique(rows.keys)[:count][-1]]

    def n_distinct(self) -> float:
        """Exact up to the sample's size. Beyond it, estimated from how low the keys are."""
        count = len(np.unique(self.rows().keys))
        return count if count < self.size else count * 2.0**64 / float(self._bound)


def tempered(weights: np.ndarray) -> np.ndarray:
    """Lower the few weights that would decide an average almost alone."""
    most = max(_LARGEST_SHARE, 4 / len(weights))
    ordered = np.sort(weights)
    # With the k largest at the cap, the cap is that share of them and the rest together.
    rests = np.cumsum(ordered)[::-1]
    n_capped = np.arange(len(weights))
    caps = most * rests / np.maximum(1 - most * n_capped, 1e-12)
    return np.minimum(weights, caps[np.argmax(ordered[::-1] <= caps)])


def tempered_inputs(rows: Block) -> np.ndarray:
    """Temper the weights of whole inputs, so that each keeps the proportions of its targets."""
    inputs = np.unique(row_keys(rows.X), return_inverse=True)[1]
    totals = np.bincount(inputs, rows.weights)
    return np.asarray(rows.weights * (tempered(totals) / totals)[inputs])


def all_repeat(weights: np.ndarray, row_weight: float) -> bool:
    """Whether a sample's rows, each with the weight of all its copies, are all expected again."""
    return bool(weights.mean() > MOST_COPIES * row_weight)


def unmerged(rows: Block, row_weight: float) -> tuple[Block, np.ndarray]:
    """Split rows that all repeat into copies again, so that they count as the many that they are.

    Also give the row that each copy came from.
    """
    copies = np.ones(len(rows), np.intp)
    if all_repeat(rows.weights, row_weight):
        copies += (rows.weights // max(row_weight, rows.weights.sum() / _SAMPLE_ROWS)).astype(int)
    places = np.repeat(np.arange(len(rows)), copies)
    return replace(rows, weights=rows.weights / copies)[places], places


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
class Thin:
    """The step that keeps about `share` of the rows, heavy ones more often.

    Their weights then add up to that share of the whole, times `scale`.
    """

    share: float
    mean_weight: float
    scale: float = 1.0

    def __call__(self, block: Block) -> Block:
        weights = block.weights_or_ones()
        chances = np.minimum(1, self.share * weights / self.mean_weight)
        is_kept = scramble(with_keys(block).keys) / 2.0**64 < chances
        return replace(block, weights=weights / chances * (self.share * self.scale)).where(is_kept)


@dataclass(frozen=True)
class Sample(Reduction[LowestKeys]):
    """For blocks that have keys."""

    size: int

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(state_bytes=2 * self.size * width * itemsize, row_flops=100 * width)

    def start(self) -> LowestKeys:
        return LowestKeys(self.size)

    def fold(self, state: LowestKeys, block: Block) -> None:
        state.add(block)
