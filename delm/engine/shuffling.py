"""Rows in random order, from data of any length and in any order, in bounded memory.

One pass cuts the rows into parts, shuffles each and keeps it. Any run of a part is then a fair
sample of that part, so the same run of every part is a fair sample of all the rows. Where the
parts are too many to read together, further passes mix them until any one group is such a sample.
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
from delm.engine.cache import Part, cached_row_bytes, has_room, kept_parts, tiles_of
from delm.engine.calls import Call
from delm.engine.passes import Engine
from delm.engine.plan import Cost, power_of_two
from delm.layers import Chain
from delm.layers.scaling import Cast
from delm.maths.devices import HOST, Device
from delm.maths.workspace import slices

_PART_BYTES = _WINDOW_BYTES = 16 * 2**20
# Short rows are also cut into parts of this length, up to so many, so that workers share the pass.
_PART_ROWS, _MOST_SHORT_PARTS = 2**16, 64
# A window mixes parts from all over the data: as many as this many bytes hold.
_MIXED_BYTES = 2**28
# A pass keeps this many times the rows that were asked for, up to so many bytes.
_SPARE, _SPARE_BYTES = 16, 2**30


@dataclass
class Shuffled:
    """As many of a dataset's rows as have been asked for, at random. Close it to free them.

    Attributes
    ----------
    encoding
        Layers that follow the dataset's steps. Rows that are passed over are spared them.
    target_bytes, mean_weight
        The size of one row's y, and the mean of the rows' weights.
    n_all
        The rows that have weight, which are all that the dataset's steps let through.
    precision
        The dtype in which the encoded rows are kept, if not their own.
    share
        That of the rows which is kept.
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
        """About how many rows are kept."""
        return ceil(self.share * self.n_all)

    def reserve(self, n_rows: int, is_exact: bool = False) -> None:
        """Keep at least so many rows, or all. The pass waits until they are read."""
        if self.share < 1 and n_rows > self.n_rows:
            spare = 0 if is_exact else min(_SPARE * n_rows, _SPARE_BYTES // self._row_bytes)
            self.close()
            self.share = min(1, max(n_rows, spare) / self.n_all)

    def close(self) -> None:
        self._cleanup.close()
        vars(self).pop("_parts", None)

    def sample(self, start: int, stop: int) -> Dataset:
        """Give that run of the shuffled rows, with weights that stand for all the data."""
        self.reserve(stop)
        first, last = start / self.n_rows, min(1, stop / self.n_rows)
        factor, each_alone = 1 / ((last - first) * self.share), [[part] for part in self._parts]
        return Dataset(_Runs(self, each_alone, first, last, factor), self._later)

    def _groups(self, parts: list[Call]) -> list[list[Call]]:
        """Deal the parts out, into groups that are small enough to be read together."""
        n_mixed = max(2, power_of_two(_MIXED_BYTES * len(parts) / self._n_bytes))
        n_groups = max(1, len(parts) // n_mixed)
        return [parts[i::n_groups] for i in range(n_groups)]

    @cached_property
    def _later(self) -> Chain:
        """The encoding, if it would swell the parts, as that of pixels in bytes does."""
        plain, encoded = (
            cached_row_bytes(rows, 0) for rows in (self.dataset, self.dataset.then(*self.encoding))
        )
        return self.encoding if encoded > 3 * plain else ()

    @property
    def _sooner(self) -> Chain:
        """The layers whose output is kept."""
        if self._later or not self.encoding:
            return ()
        width = self.encoding[-1].shape[1]
        return (
            (*self.encoding, Cast(width, self.precision.name)) if self.precision else self.encoding
        )

    @property
    def _kept(self) -> Dataset:
        return self.dataset.then(*self._sooner)

    @property
    def _row_bytes(self) -> int:
        return cached_row_bytes(self._kept, self.target_bytes)

    @property
    def _n_bytes(self) -> int:
        """Those of the parts, were all as full as the fullest may be."""
        return ceil(self.share * self.dataset.n_rows) * self._row_bytes

    @cached_property
    def _parts(self) -> list[Call]:
        n_rows = self.dataset.n_rows
        n_short = min(n_rows // _PART_ROWS, _MOST_SHORT_PARTS)
        n_parts = power_of_two(min(max(n_short, 2 * self._n_bytes / _PART_BYTES), n_rows))
        settings = self.engine.device, self.mean_weight, max(1, _PART_BYTES // self._row_bytes)
        make = _Shuffle(self.dataset.steps, self._sooner, *settings, self.share, (self.seed, 5))
        parts, n_sources = self._keep(self._kept, n_parts, make, "Shuffling"), 1
        # Each pass is a perfect shuffle: it multiplies the first parts that a new one draws on.
        while n_sources < len(groups := self._groups(parts)):
            make = _Shuffle((), (), *settings, 1, (self.seed, 7, n_sources))
            with self._cleanup.pop_all():  # frees these parts, once the next are kept
                parts = self._keep(Dataset(_Runs(self, groups, 0, 1, 1)), n_parts, make, "Mixing")
            n_sources *= len(groups[0])
        return parts

    def _keep(self, rows: Dataset, n_parts: int, make: "_Shuffle", label: str) -> list[Call]:
        engine, cost = self.engine, Cost(work_bytes=3 * self._n_bytes // n_parts, tile_rows=4096)
        plan = engine.plan(rows, cost, n_lanes=n_parts)
        # Every worker comes to read every part, and keeps a copy of each that it can send.
        fits = has_room(engine, self._n_bytes * (1 if engine.is_local else 3))
        kept = kept_parts(engine, rows, plan, make, label, self._n_bytes if fits else None)
        parts = self._cleanup.enter_context(kept)
        for part in parts:
            part.is_shared = True
        return parts


@dataclass(frozen=True)
class _Shuffle:
    """Makes a part. It keeps about `share` of the rows, and splits heavy ones into copies.

    So no row's weight stands out in a minibatch. A part gains at most `most_copies` rows by that.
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
            thinned = (self._thinned(prepare(block, steps), thinning) for block in stream)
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

    def _thinned(self, block: Block, rng: np.random.Generator) -> Block:
        block = Block(block.X, block.y, HOST.put(block.weights))
        if self.share == 1:
            return block
        if block.weights is None:
            return block[rng.random(len(block)) < self.share]
        chances = (self.share * block.weights / self.mean_weight).clip(self.share, 1)
        block = replace(block, weights=block.weights * self.share / chances)
        return block[rng.random(len(block)) < chances]


class _OfParts:
    """What the sources over shuffled parts have in common."""

    chunk_rows, travels = 1, False

    def __init__(self, shuffled: Shuffled, n_rows: int) -> None:
        self.n_rows = self.n_pieces = n_rows
        self.width, self.dtype = shuffled._kept.width, shuffled._kept.dtype
        self.row_bytes = shuffled._row_bytes
        self.chunk_bytes = min(_WINDOW_BYTES, n_rows * self.row_bytes)


def _run(part: Block, start: float, stop: float) -> Block:
    """Give the rows between two shares of a part."""
    return part[int(start * len(part)) : int(stop * len(part))]


class _Runs(_OfParts):
    """A source: the rows between two shares of every part, with their weights times `factor`.

    It goes through the groups one by one, and through the parts of a group side by side.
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
        for rows in (_run(each, *ends) for each in part):
            weighed = (
                rows if factor == 1 else replace(rows, weights=factor * rows.weights_or_ones())
            )
            yield from tiles_of(weighed, tile_rows)


def batches(draws: Sequence["Draw"]) -> Dataset:
    """Give a lane of whole minibatches for each replica of each draw.

    The lanes take up equal spans of rows, and empty ones make their number a power of two.
    """
    return Dataset(_Batches(draws), draws[0].rows._later)


@dataclass(frozen=True)
class Draw:
    """The minibatches of each replica's next `n_steps`, after it has taken `n_taken`."""

    rows: Shuffled
    seed: tuple[int, ...]
    batch_rows: int
    n_replicas: int
    n_taken: int
    n_steps: int

    @property
    def lane_rows(self) -> int:
        return self.n_steps * self.batch_rows


class _Batches(_OfParts):
    """A source: for each replica, the next rows of one group of parts. The groups take turns."""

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
    """Stream windows of the group's rows, which begin again when they run out."""
    rng, parts = np.random.default_rng(seed), list(chain(*group))
    n_held = sum(map(len, parts))
    for window in windows if parts else ():
        n_rows = window.stop - window.start
        start = (first_row + window.start) % n_held / n_held if n_rows < n_held else 0
        stop = start + min(1, max(n_rows, len(parts)) / n_held)
        runs = [(start, 1), (0, stop - 1)] if stop > 1 else [(start, stop)]
        pieces = [_run(part, *ends) for part in parts for ends in runs]
        rows = Block.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        if len(rows):
            epochs = [rng.permutation(len(rows)) for _ in range(ceil(n_rows / len(rows)))]
            yield replace(rows[np.concatenate(epochs)[:n_rows]], start=place + window.start)
