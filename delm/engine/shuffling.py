"""Shuffling a dataset of any size, in bounded memory, to draw minibatches from it.

One pass splits the rows into parts, and shuffles and caches each part. Any slice of a part is then
a random sample of that part, so the same slice of every part is a random sample of all the rows. If
there are too many parts to read together, further passes mix them until each group of parts is
itself a random sample.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from math import ceil

import numpy as np

from delm.data.dataset import Block, Dataset, Step, prepare
from delm.data.spans import Span
from delm.engine.cache import Part, cache_parts, cached_row_bytes, has_room, tiles_of
from delm.engine.calls import Call
from delm.engine.passes import Engine
from delm.engine.plan import Cost, power_of_two
from delm.layers import Chain
from delm.layers.scaling import Cast
from delm.maths.devices import HOST, Device
from delm.maths.workspace import slices

_PART_BYTES = _WINDOW_BYTES = 16 * 2**20
# Narrow data is still split into parts of this many rows, up to a limit, to keep workers busy.
_PART_ROWS, _MAX_SHORT_PARTS = 2**16, 64
# The total size of a group: the parts, from all over the data, whose rows are mixed on reading.
_MIXED_BYTES = 2**28
# A pass caches this many times the rows that were requested, up to this many bytes.
_SPARE, _SPARE_BYTES = 16, 2**30


@dataclass
class Shuffled:
    """A cached, shuffled sample of a dataset, which grows on request. Call `close` to free it.

    Attributes
    ----------
    encoding
        Layers applied after the dataset's own transformations, and only to the sampled rows.
    target_bytes, mean_weight
        The size of one row's y, and the mean sample weight.
    n_all
        The number of rows with a nonzero weight, which is all that the dataset yields.
    precision
        The dtype in which to cache the encoded rows, if not their own.
    share
        The fraction of the rows that is in the sample.
    """

    engine: Engine
    dataset: Dataset
    encoding: Chain
    target_bytes: int
    mean_weight: float
    n_all: int
    seed: int
    precision: np.dtype | None = None
    share: float = field(default=0.0, init=False)
    _cleanup: ExitStack = field(default_factory=ExitStack, init=False)

    @property
    def n_rows(self) -> int:
        """The approximate number of rows in the sample."""
        return ceil(self.share * self.n_all)

    def reserve(self, n_rows: int, is_exact: bool = False) -> None:
        """Grow the sample to at least `n_rows`, or all rows. Data is read only on first use."""
        if self.share < 1 and n_rows > self.n_rows:
            spare = 0 if is_exact else min(_SPARE * n_rows, _SPARE_BYTES // self._row_bytes)
            self.close()
            self.share = min(1, max(n_rows, spare) / self.n_all)

    def close(self) -> None:
        self._cleanup.close()
        vars(self).pop("_parts", None)

    def sample(self, start: int, stop: int) -> Dataset:
        """Return a range of the shuffled rows, reweighted to represent the whole dataset."""
        self.reserve(stop)
        first, last = start / self.n_rows, min(1, stop / self.n_rows)
        factor, each_alone = 1 / ((last - first) * self.share), [[part] for part in self._parts]
        return Dataset(_Runs(self, each_alone, first, last, factor), self._layers_after_cache)

    def _groups(self, parts: list[Call]) -> list[list[Call]]:
        """Assign the parts round-robin to groups that are small enough to be read together."""
        n_mixed = max(2, power_of_two(_MIXED_BYTES * len(parts) / self._n_bytes))
        n_groups = max(1, len(parts) // n_mixed)
        return [parts[i::n_groups] for i in range(n_groups)]

    @cached_property
    def _layers_after_cache(self) -> Chain:
        """The layers to apply to each minibatch as it is read, rather than before caching.

        They are all of `encoding` if that would swell the cache, as when pixels in bytes become
        floats, and otherwise none.
        """
        plain = cached_row_bytes(self.dataset, 0)
        encoded = cached_row_bytes(self.dataset.then(*self.encoding), 0)
        return self.encoding if encoded > 3 * plain else ()

    @property
    def _layers_before_cache(self) -> Chain:
        """The encoding layers that are applied before the rows are cached."""
        if self._layers_after_cache or not self.encoding:
            return ()
        if not self.precision:
            return self.encoding
        return *self.encoding, Cast(self.encoding[-1].shape[1], self.precision.name)

    @property
    def _kept(self) -> Dataset:
        return self.dataset.then(*self._layers_before_cache)

    @property
    def _row_bytes(self) -> int:
        return cached_row_bytes(self._kept, self.target_bytes)

    @property
    def _n_bytes(self) -> int:
        """The size of the cached sample, assuming that the dataset filters out no rows."""
        return ceil(self.share * self.dataset.n_rows) * self._row_bytes

    @cached_property
    def _parts(self) -> list[Call]:
        n_rows = self.dataset.n_rows
        n_short = min(n_rows // _PART_ROWS, _MAX_SHORT_PARTS)
        n_parts = power_of_two(min(max(n_short, 2 * self._n_bytes / _PART_BYTES), n_rows))
        settings = self.engine.device, self.mean_weight, max(1, _PART_BYTES // self._row_bytes)
        make = _Shuffle(
            self.dataset.steps, self._layers_before_cache, *settings, self.share, (self.seed, 5)
        )
        parts, n_sources = self._keep(self._kept, n_parts, make, "Shuffling"), 1
        # Each pass multiplies the number of original parts that a new part takes rows from.
        while n_sources < len(groups := self._groups(parts)):
            make = _Shuffle((), (), *settings, 1, (self.seed, 7, n_sources))
            with self._cleanup.pop_all():  # frees the old parts once the new ones are cached
                parts = self._keep(Dataset(_Runs(self, groups, 0, 1, 1)), n_parts, make, "Mixing")
            n_sources *= len(groups[0])
        return parts

    def _keep(self, rows: Dataset, n_parts: int, make: "_Shuffle", label: str) -> list[Call]:
        engine, cost = self.engine, Cost(work_bytes=3 * self._n_bytes // n_parts, tile_rows=4096)
        plan = engine.plan(rows, cost, n_lanes=n_parts)
        # Every worker eventually reads every part, and also keeps a serialised copy of each.
        fits = has_room(engine, self._n_bytes * (1 if engine.is_local else 3))
        kept = cache_parts(engine, rows, plan, make, label, self._n_bytes if fits else None)
        parts = self._cleanup.enter_context(kept)
        for part in parts:
            part.is_shared = True
        return parts


@dataclass(frozen=True)
class _Shuffle:
    """A function that samples about `share` of a range of rows, encodes them and shuffles them.

    Heavily weighted rows are split into lighter copies, so that no row dominates a minibatch. That
    adds at most `most_copies` rows.
    """

    steps: tuple[Step, ...]
    encoding: Chain
    device: Device
    mean_weight: float
    most_copies: int
    share: float
    seed: tuple[int, ...]

    def __call__(self, start: int, stream: Iterator[Block]) -> Block | None:
        thinning, order = np.random.default_rng([*self.seed, start]).spawn(2)
        with self.device.computing():
            steps, encoding = self.device.put((self.steps, self.encoding))
            thinned = (self._subsampled(prepare(block, steps), thinning) for block in stream)
            blocks = [prepare(block, encoding).on(HOST) for block in thinned if len(block)]
        if not blocks:
            return None
        rows = Block.concatenate(blocks)
        blocks.clear()
        if rows.weights is None:
            return rows[order.permutation(len(rows))]
        extra = np.floor(rows.weights / self.mean_weight).clip(1) - 1
        copies = 1 + (extra * min(1, self.most_copies / max(1, extra.sum()))).astype(np.intp)
        places = np.repeat(np.arange(len(rows)), copies)
        return replace(rows, weights=rows.weights / copies)[order.permutation(places)]

    def _subsampled(self, block: Block, rng: np.random.Generator) -> Block:
        block = Block(block.X, block.y, HOST.put(block.weights))
        if self.share == 1:
            return block
        if block.weights is None:
            return block[rng.random(len(block)) < self.share]
        chances = (self.share * block.weights / self.mean_weight).clip(self.share, 1)
        block = replace(block, weights=block.weights * self.share / chances)
        return block[rng.random(len(block)) < chances]


class _ShuffledSource:
    """The base class of dataset sources that read the cached parts of a `Shuffled`."""

    chunk_rows, travels = 1, False

    def __init__(self, shuffled: Shuffled, n_rows: int) -> None:
        self.n_rows = self.n_pieces = n_rows
        self.width, self.dtype = shuffled._kept.width, shuffled._kept.dtype
        self.row_bytes = shuffled._row_bytes
        self.chunk_bytes = min(_WINDOW_BYTES, n_rows * self.row_bytes)


def _slice_by_fraction(part: Block, start: float, stop: float) -> Block:
    """Return the rows between the fractions `start` and `stop` of a block's length."""
    return part[int(start * len(part)) : int(stop * len(part))]


class _Runs(_ShuffledSource):
    """A dataset source of the rows between the fractions `start` and `stop` of every shuffled part.

    It reads one group of parts after another, and multiplies the sample weights by `factor`.
    """

    def __init__(
        self, shuffled: Shuffled, groups: list[list[Call]], start: float, stop: float, factor: float
    ) -> None:
        super().__init__(shuffled, ceil((stop - start) * shuffled.n_rows))
        self._groups, self._start, self._length, self._factor = groups, start, stop - start, factor

    def span(self, start: int, stop: int, tile_rows: int) -> Span:
        first, last = (row * len(self._groups) / self.n_rows for row in (start, stop))
        places = [(i, part) for i in range(int(first), ceil(last)) for part in self._groups[i]]
        runs = [
            [self._start + self._length * min(max(end - i, 0), 1) for end in (first, last)]
            for i, _ in places
        ]
        read = partial(_read_runs, runs, self._factor, tile_rows)
        return Span(read, [part for _, part in places])


def _read_runs(
    runs: list[list[float]], factor: float, tile_rows: int, *parts: Part
) -> Iterator[Block]:
    for ends, part in zip(runs, parts, strict=True):
        for rows in (_slice_by_fraction(each, *ends) for each in part):
            weighed = (
                rows if factor == 1 else replace(rows, weights=factor * rows.weights_or_ones())
            )
            yield from tiles_of(weighed, tile_rows)


def batches(draws: Sequence["Draw"]) -> Dataset:
    """Return a dataset of the requested minibatches, with one lane (row range) per replica.

    All lanes span the same number of rows, and empty lanes pad their count to a power of two.
    """
    return Dataset(_Batches(draws), draws[0].rows._layers_after_cache)


@dataclass(frozen=True)
class Draw:
    """A request for `n_steps` minibatches per replica of a network that has taken `n_taken`."""

    rows: Shuffled
    seed: tuple[int, ...]
    batch_rows: int
    n_replicas: int
    n_taken: int
    n_steps: int

    @property
    def lane_rows(self) -> int:
        return self.n_steps * self.batch_rows


class _Batches(_ShuffledSource):
    """A dataset source of minibatches. Each replica reads the next group of parts in rotation."""

    def __init__(self, draws: Sequence[Draw]) -> None:
        self._lane_rows = max(draw.lane_rows for draw in draws)
        self._groups = {id(draw.rows): draw.rows._groups(draw.rows._parts) for draw in draws}
        self._lanes = [(draw, replica) for draw in draws for replica in range(draw.n_replicas)]
        super().__init__(draws[0].rows, power_of_two(2 * len(self._lanes) - 1) * self._lane_rows)

    def span(self, start: int, stop: int, tile_rows: int) -> Span:
        if (lane := start // self._lane_rows) >= len(self._lanes):
            return Span(partial(iter, ()))
        draw, replica = self._lanes[lane]
        groups = self._groups[id(draw.rows)]
        origin = int(np.random.default_rng(draw.seed).integers(2**32))
        n_drawn = draw.n_taken * draw.n_replicas * draw.batch_rows + replica * draw.lane_rows
        turn, place = divmod(n_drawn // draw.lane_rows, len(groups))
        first_row = origin + turn * draw.lane_rows + n_drawn % draw.lane_rows
        window_steps = max(1, _WINDOW_BYTES // self.row_bytes // draw.batch_rows)
        windows = slices(draw.lane_rows, window_steps * draw.batch_rows)
        return Span(
            partial(_read_windows, start, first_row, windows, [*draw.seed, n_drawn]),
            groups[(origin + place) % len(groups)],
        )


def _read_windows(
    place: int, first_row: int, windows: list[slice], seed: list[int], *group: Part
) -> Iterator[Block]:
    """Yield a shuffled block for each window of rows, wrapping around at the end of the group."""
    rng, parts = np.random.default_rng(seed), list(chain(*group))
    n_held = sum(map(len, parts))
    for window in windows if parts else ():
        n_rows = window.stop - window.start
        start = (first_row + window.start) % n_held / n_held if n_rows < n_held else 0
        stop = start + min(1, max(n_rows, len(parts)) / n_held)
        runs = [(start, 1), (0, stop - 1)] if stop > 1 else [(start, stop)]
        pieces = [_slice_by_fraction(part, *ends) for part in parts for ends in runs]
        rows = Block.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        if len(rows):
            epochs = [rng.permutation(len(rows)) for _ in range(ceil(n_rows / len(rows)))]
            yield replace(rows[np.concatenate(epochs)[:n_rows]], start=place + window.start)
