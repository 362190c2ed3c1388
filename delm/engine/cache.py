"""Computing a dataset's steps once, for work that makes many passes."""

import uuid
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import zarr

from delm.data.dataset import Block, Dataset, Step, prepare
from delm.data.spans import Span, Value
from delm.data.zarr_arrays import create_array, for_reading, open_store, read
from delm.engine.calls import Call
from delm.engine.passes import Engine
from delm.engine.plan import Cost, even_size
from delm.engine.scratch import remove_folder
from delm.maths.devices import HOST, Device
from delm.maths.workspace import slices

_PART_BYTES = 32 * 2**20
_SHARE_OF_MEMORY = 0.5
_WEIGHT_BYTES = 8

Part = dict[str, Any]  # the arrays of a block, in memory or in zarr


class Parts:
    """Cached rows, numbered as in their source. Spans and tiles never straddle a part.

    So a part in memory stays on its worker, and a pass rounds alike wherever the parts are.
    """

    def __init__(
        self, dataset: Dataset, parts: dict[int, Call], row_bytes: int, in_memory: bool
    ) -> None:
        self.n_rows, self.width, self.dtype = dataset.n_rows, dataset.width, dataset.dtype
        self.row_bytes = row_bytes
        self.chunk_rows = 1
        self.chunk_bytes = 0 if in_memory else min(_PART_BYTES, self.n_rows * row_bytes) // 2
        self.travels = False
        self._middles = list(parts)
        self._parts = list(parts.values())
        self.n_pieces = len(parts)

    def span(self, start: int, stop: int, tile_rows: int) -> Span:
        """Stream the parts whose middle rows are in this range."""
        first = bisect_left(self._middles, start)
        last = bisect_left(self._middles, stop)
        return Span(partial(_read_parts, tile_rows), self._parts[first:last])


@contextmanager
def cached(
    engine: Engine,
    dataset: Dataset,
    target_bytes: int,
    label: str,
    *,
    to_disk: bool = True,
    kept_share: float = 1,
) -> Iterator[Dataset]:
    """The dataset with its steps done: in memory if it fits, else in zarr, if `to_disk` allows.

    In memory means on the chosen device. `target_bytes` is the size of one row's y after the
    steps, which keep about `kept_share` of the rows.
    """
    row_bytes = dataset.width * dataset.dtype.itemsize + target_bytes + _WEIGHT_BYTES
    processes = engine.processes
    share = int(kept_share * dataset.n_rows * row_bytes) // len(processes)
    fits = engine.cached_bytes + share <= _SHARE_OF_MEMORY * min(p.memory for p in processes)
    if not fits and not to_disk:
        yield dataset
        return
    # Workers that share no disk keep their parts, and spill them to their own.
    folder = engine.scratch.new_url() if not fits and engine.scratch.is_shared else None

    part_rows = max(1, _PART_BYTES // row_bytes)
    cost = Cost(work_bytes=2 * min(part_rows, dataset.n_rows) * row_bytes)
    plan = engine.plan(dataset, cost, link_rows=int(part_rows / kept_share))
    steps = Value(dataset.steps)
    # A worker also keeps a copy that it can send, which would double rows that are in its memory.
    is_resident = fits and (engine.is_local or engine.device.is_accelerator)
    places = engine.device, engine.device if is_resident else HOST
    parts = {}
    lanes = engine.executor.homes(plan) if plan.is_elastic else range(len(plan.lanes))
    for lane, links in zip(lanes, plan.lanes, strict=True):
        for start, stop in links:
            span = dataset.source.span(start, stop, plan.tile_rows)
            make = partial(_make_part, span.read, *places, folder and f"{folder}/{start}")
            call = Call(make, [steps, *span.inputs], "cache", lane, start, stop - start)
            parts[(start + stop) // 2] = call
    with ExitStack() as cleanup:
        cleanup.callback(_release, parts)
        if folder:
            cleanup.callback(remove_folder, folder)
        with engine.running(plan, label) as advance:
            engine.executor.keep(list(parts.values()), advance)
        if fits:
            engine.reserve(share)
            cleanup.callback(engine.reserve, -share)
        yield Dataset(Parts(dataset, parts, row_bytes, in_memory=folder is None))


def _release(parts: dict[int, Call]) -> None:
    for part in parts.values():
        part.kept = None


def _make_part(
    stream: Callable[..., Iterator[Block]],
    device: Device,
    home: Device,
    url: str | None,
    steps: tuple[Step, ...],
    *inputs: Any,
) -> Part:
    with device.computing():
        steps = device.put(steps)
        blocks = [prepare(block, steps).on(home) for block in stream(*inputs)]
        arrays = Block.concatenate(blocks).arrays() if blocks else {}
    if url is None:
        return arrays
    url = f"{url}-{uuid.uuid4().hex[:8]}"  # an earlier attempt may still be writing, or be read
    stored = {}
    for name, array in arrays.items():
        target = create_array(open_store(f"{url}/{name}"), "", array.shape, array.dtype)
        target[:] = array
        stored[name] = for_reading(target)
    return stored


def _read_parts(tile_rows: int, *parts: Part) -> Iterator[Block]:
    for part in parts:
        if part and part["X"].shape[0]:
            rows = Block(**{name: _load(array) for name, array in part.items()})
            for tile in slices(len(rows), even_size(len(rows), tile_rows)):
                yield rows[tile]


def _load(array: Any) -> Any:
    return read(array, slice(None)) if isinstance(array, zarr.Array) else array
