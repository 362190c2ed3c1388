"""Samples of rows, chosen by a hash of their content."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from delm.data.dataset import Block
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.fitting.labels import factorised
from delm.maths.hashing import row_keys, scramble

_SAMPLE_ROWS, _SAMPLE_VALUES = 10_000, 2**23
# A fit samples this many rows. Training layers on long data is worth a sample of this many values.
_FEWEST_SURVEYED, _SURVEYED_VALUES = 20_000, 2**22
# Out-of-fold scores are kept for this many rows, or more within this many values.
_FEWEST_SCORED, _SCORED_VALUES = 2000, 2**18
_LARGEST_SHARE = 0.02
# A row that repeats more often than this is expected again.
MOST_COPIES = 10


def most_sampled_rows(width: int, wanted: int | None = None) -> int:
    """Give the rows that were wanted, or fewer if they are so wide that memory would suffer."""
    return min(max(_SAMPLE_VALUES // width, 200), wanted or _SAMPLE_ROWS)


def sample_size(n_rows: int, width: int, trains_layers: bool) -> int:
    """Give the rows of a fit's sample: beyond the usual number, at most a quarter of them."""
    wanted = min(n_rows // 4, _SURVEYED_VALUES // (width + 16)) * trains_layers
    return most_sampled_rows(width, max(wanted, _FEWEST_SURVEYED))


def most_scored_rows(n_targets: int) -> int:
    return max(_FEWEST_SCORED, _SCORED_VALUES // max(1, n_targets))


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
        if sum(map(len, self._blocks)) > 1.25 * self.size or len(self._blocks) > 64:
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
        self._blocks, self._settled = [rows], None  # which frees the pieces
        identity = [rows.keys]
        if rows.y is not None and rows.y.ndim == 1:  # labels, unlike targets, are not in the key
            identity.insert(0, factorised(rows.y))
        order = np.lexsort(identity)
        is_new = np.ones(len(rows), bool)
        is_new[1:] = np.any(
            [column[order[1:]] != column[order[:-1]] for column in identity], axis=0
        )
        firsts = np.flatnonzero(is_new)
        weights = np.add.reduceat(rows.weights[order], firsts)
        if len(firsts) >= self.size and len(keys := np.unique(rows.keys)) >= self.size:
            self._bound = keys[self.size - 1]
        kept = rows.keys[order[firsts]] <= self._bound
        self._settled = replace(rows[order[firsts[kept]]], weights=weights[kept])
        self._blocks = [self._settled]
        return self._settled

    def n_distinct(self) -> float:
        """Exact up to the sample's size. Beyond it, estimated from how low the keys are."""
        count = 1 + int(np.count_nonzero(np.diff(self.rows().keys)))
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
