"""Map functions over a table in parts: partitions if it is lazy, or slices if it is in memory."""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from math import isnan, nan, prod
from typing import Any, TypeVar

import dask.array as da
import numpy as np
import zarr
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key

from delm.compat import partitions_of
from delm.data.columns import READ_BYTES, Packed, to_numpy
from delm.data.kinds import is_dask_frame, is_lazy, is_pandas, lengths_of, rows_at
from delm.data.zarr_arrays import lazy_zarr
from delm.input_types import Data
from delm.maths.workspace import slices
from delm.settings import current_settings

Encode = Callable[[Any], np.ndarray]

T = TypeVar("T")

_PART_VALUES = 2**22


@dataclass(frozen=True)
class Encoded(Packed):
    """The matrix `encode(rows)` of in-memory rows, computed only when it is read.

    `piece_rows` is set for a costly function: threads then encode that many rows at a time.
    """

    rows: Any
    encode: Encode
    width: int
    dtype: np.dtype
    piece_rows: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape[0], self.width

    def __getitem__(self, rows: slice) -> "Encoded":
        return replace(self, rows=rows_at(self.rows, rows))

    def toarray(self) -> np.ndarray:
        values = np.empty(self.shape, self.dtype)
        pieces = slices(len(values), self.piece_rows or max(1, _PART_VALUES // self.width))

        def fill(rows: slice) -> None:
            values[rows] = _apply_to_rows(self.encode, self.rows, rows)

        # Off the main thread, the caller (a pass or a server) is already running in parallel.
        is_alone = threading.current_thread() is threading.main_thread()
        if not (self.piece_rows and pieces[1:] and is_alone):
            list(map(fill, pieces))
            return values
        pool = ThreadPoolExecutor(current_settings().threads or CPU_COUNT, "delm")
        try:
            list(pool.map(fill, pieces))
        finally:
            pool.shutdown(cancel_futures=True)
        return values

    def to_dask(self) -> da.Array:
        """Return the same values as a Dask array, so that workers compute them."""
        name, parts = uuid.uuid4().hex, slices(self.shape[0], 4 * (self.piece_rows or 4096))
        keys = [f"delm-rows-{name}-{i}" for i in range(len(parts))]
        pairs = list(zip(keys, parts, strict=True))
        graph: dict = {key: DataNode(key, rows_at(self.rows, at)) for key, at in pairs}
        blocks = [(key, slice(None), float(at.stop - at.start)) for key, at in pairs]
        return _array_of(graph, blocks, self.encode, (self.width,), self.dtype)


def _apply_to_rows(function: Callable[..., T], part: Data, rows: slice) -> T:
    part = rows_at(part, rows)
    return function(part if is_pandas(part) else to_numpy(part))


def encoded(
    rows: Data, encode: Encode, width: int, dtype: np.dtype, piece_rows: int | None = None
) -> Encoded | da.Array:
    """Return the matrix `encode(rows)`, which is computed a few rows at a time when read."""
    if is_lazy(rows):
        return map_parts(rows, encode, (width,), dtype)
    return Encoded(rows, encode, width, dtype, piece_rows)


def map_parts(rows: Data, encode: Encode, row_shape: tuple[int, ...], dtype: np.dtype) -> da.Array:
    """Map `encode` over lazy rows into a Dask array, splitting long partitions into blocks."""
    step = max(1, 4 * READ_BYTES // (max(1, prod(row_shape)) * dtype.itemsize))
    graph, keys, lengths = _partitions(rows)
    blocks: list[tuple[Key, slice, float]] = []
    for key, length in zip(keys, lengths, strict=True):
        if isnan(length) or not length:
            blocks.append((key, slice(None), length))
        else:
            blocks += [(key, at, at.stop - at.start) for at in slices(int(length), step)]
    return _array_of(graph, blocks, encode, row_shape, dtype)


def each_part(rows: Data, function: Callable[..., object]) -> da.Array:
    """Return a Dask array of objects with one entry, `function(partition)`, per partition."""
    graph, keys, _ = _partitions(rows)
    blocks = [(key, slice(None), 1.0) for key in keys]
    return _array_of(graph, blocks, partial(_boxed, function), (), np.dtype(object))


def each_slice(rows: Any, function: Callable[..., T]) -> Iterator[T]:
    """Yield `function(part)` for consecutive slices of rows that are in memory."""
    step = max(1, _PART_VALUES // max(1, prod(rows.shape[1:])))
    return (_apply_to_rows(function, rows, at) for at in slices(max(1, rows.shape[0]), step))


def _boxed(function: Callable[..., object], part: Data) -> np.ndarray:
    return np.fromiter([function(part)], object)


def _partitions(rows: Any) -> tuple[dict, list[Key], Sequence[float]]:
    """Return lazy rows' Dask graph, and each partition's key and length (NaN if unknown)."""
    if is_dask_frame(rows):
        graph, keys = partitions_of(rows)
        return graph, keys, lengths_of(rows) or [nan] * len(keys)
    array = lazy_zarr(rows) if isinstance(rows, zarr.Array) else rows
    array = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
    parts = array.to_delayed().ravel()
    return dict(parts[0].dask), [part.key for part in parts], list(array.chunks[0])


def _array_of(
    graph: dict,
    blocks: Sequence[tuple[Key, slice, float]],
    function: Encode,
    row_shape: tuple[int, ...],
    dtype: np.dtype,
) -> da.Array:
    """Build a Dask array by applying `function` to each (key, row slice, length) in `blocks`."""
    name = f"delm-encode-{uuid.uuid4().hex}"
    shared = DataNode(f"function-{name}", function)
    tasks: dict = {shared.key: shared}
    for i, (part, rows, _) in enumerate(blocks):
        key = (name, i, *[0] * len(row_shape))
        tasks[key] = Task(key, _apply_to_rows, TaskRef(shared.key), TaskRef(part), rows)
    heights = tuple(height if isnan(height) else int(height) for *_, height in blocks)
    chunks = heights, *((size,) for size in row_shape)
    layers = HighLevelGraph.from_collections(name, graph | tasks)
    return da.Array(layers, name, chunks, meta=np.empty((0,) * len(chunks), dtype))
