"""Caching a dataset's transformed rows, for work that makes many passes over them."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain

from delm.data.dataset import Block, Dataset, Step, prepare
from delm.data.spans import Span, Value
from delm.engine.calls import Call
from delm.engine.passes import Engine
from delm.engine.plan import Cost, Plan, even_size
from delm.engine.scratch import Folder
from delm.maths.devices import HOST, Device
from delm.maths.workspace import slices

_PART_BYTES = 32 * 2**20
_SHARE_OF_MEMORY = 0.5
_WEIGHT_BYTES = 8

# The cached rows of one segment: one block, perhaps of `Spilled` arrays, or none if no row is left.
Part = list[Block]
# Takes the index of a segment's first row and the segment's blocks. Returns the rows to cache.
PartMaker = Callable[[int, Iterator[Block]], Block | None]


class Parts:
    """A dataset source that reads cached parts (blocks of rows), keeping the original row numbers.

    No task splits a part or joins two in one matrix product. So a part in memory stays on its
    worker, and rounding errors do not depend on where the parts are kept.
    """

    def __init__(self, dataset: Dataset, parts: list[Call], row_bytes: int, fits: bool) -> None:
        self.n_rows, self.width, self.dtype = dataset.n_rows, dataset.width, dataset.dtype
        self.row_bytes = row_bytes
        self.chunk_rows = 1
        self.chunk_bytes = 0 if fits else min(_PART_BYTES, self.n_rows * row_bytes) // 2
        self.travels = False
        self._middles = [part.start + part.rows // 2 for part in parts]
        self._parts = parts
        self.n_pieces = len(parts)

    def span(self, start: int, stop: int, tile_rows: int) -> Span:
        """Return a span that reads the cached parts whose middle row is in [start, stop)."""
        first = bisect_left(self._middles, start)
        last = bisect_left(self._middles, stop)
        return Span(partial(_read_parts, tile_rows), self._parts[first:last])


def cached_row_bytes(dataset: Dataset, target_bytes: int) -> int:
    """Return the bytes of one cached row: its transformed X, y (`target_bytes`) and weight."""
    return dataset.width * dataset.dtype.itemsize + target_bytes + _WEIGHT_BYTES


def has_room(engine: Engine, n_bytes: int) -> bool:
    """Return whether `n_bytes` more of cached data would fit in the memory of each process."""
    return engine.cached_bytes + n_bytes <= _SHARE_OF_MEMORY * engine.partitioning.memory


@contextmanager
def cached(
    engine: Engine, dataset: Dataset, target_bytes: int, label: str, *, to_disk: bool = True
) -> Iterator[Dataset]:
    """Apply the dataset's transformations once, and yield a dataset that reads the results.

    The results stay in memory, on the chosen device, if they fit. Otherwise they go to scratch
    files or, if `to_disk` is false, the original dataset is yielded uncached.
    """
    row_bytes = cached_row_bytes(dataset, target_bytes)
    share = dataset.n_rows * row_bytes // len(engine.processes)
    fits = has_room(engine, share)
    if not fits and not to_disk:
        yield dataset
        return
    n_rows = max(1, _PART_BYTES // row_bytes)
    cost = Cost(work_bytes=2 * min(n_rows, dataset.n_rows) * row_bytes)
    plan = engine.plan(dataset, cost, segment_rows=n_rows)
    # A worker also keeps a serialised copy, so rows on a CPU device would take twice the memory.
    is_resident = fits and (engine.is_local or engine.device.is_accelerator)
    make = partial(_prepared, dataset.steps, engine.device, engine.device if is_resident else HOST)
    with cache_parts(engine, dataset, plan, make, label, share if fits else None) as parts:
        yield Dataset(Parts(dataset, parts, row_bytes, fits))


@contextmanager
def cache_parts(
    engine: Engine, dataset: Dataset, plan: Plan, make: PartMaker, label: str, n_bytes: int | None
) -> Iterator[list[Call]]:
    """Cache what `make` returns for each segment of the plan, and yield the calls that hold it.

    The parts take `n_bytes` of memory in each process, or go to disk if `n_bytes` is None.
    """
    # Without a shared folder, the workers hold the parts, and Dask spills them to local disks.
    is_spilled = n_bytes is None and engine.scratch.is_shared
    folder = engine.scratch.folder.subfolder() if is_spilled else None
    maker, parts = Value(make), []
    lanes = engine.executor.assign_lanes(plan) if plan.is_elastic else range(len(plan.lanes))
    for lane, segments in zip(lanes, plan.lanes, strict=True):
        for start, stop in segments:
            span = dataset.source.span(start, stop, plan.tile_rows)
            function = partial(_make_part, span.read, start, folder)
            parts.append(Call(function, [maker, *span.inputs], "cache", lane, start, stop - start))
    with ExitStack() as cleanup:
        cleanup.callback(_release, parts)
        if folder:
            cleanup.callback(folder.remove)
        with engine.running(plan, label) as advance:
            engine.executor.keep(parts, advance)
        if n_bytes is not None:
            engine.reserve(n_bytes)
            cleanup.callback(engine.reserve, -n_bytes)
        yield parts


def _release(parts: list[Call]) -> None:
    for part in parts:
        part.kept = None


def _prepared(
    steps: tuple[Step, ...], device: Device, home: Device, start: int, stream: Iterator[Block]
) -> Block | None:
    with device.computing():
        steps = device.put(steps)
        blocks = [prepare(block, steps).on(home) for block in stream]
        return Block.concatenate(blocks) if blocks else None


def _make_part(
    read: Callable[..., Iterator[Block]],
    start: int,
    folder: Folder | None,
    make: PartMaker,
    *inputs: object,
) -> Part:
    if not (rows := make(start, read(*inputs))):
        return []
    if folder is None:
        return [rows]
    return [Block(**{name: folder.spill(array) for name, array in rows.arrays().items()})]


def _read_parts(tile_rows: int, *parts: Part) -> Iterator[Block]:
    for part in chain(*parts):
        yield from tiles_of(part[: len(part)], tile_rows)


def tiles_of(rows: Block, tile_rows: int) -> Iterator[Block]:
    if len(rows):
        yield from (rows[tile] for tile in slices(len(rows), even_size(len(rows), tile_rows)))
