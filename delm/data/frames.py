"""Functions of a table's parts, which are the partitions of a lazy one or slices of any other."""

import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from math import isnan, nan, prod
from typing import Any

import dask.array as da
import numpy as np
import zarr
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef

from delm.compat import partitions_of
from delm.data.columns import READ_BYTES, Packed, to_numpy
from delm.data.kinds import is_dask_frame, is_lazy, is_pandas, lengths_of, rows_at
from delm.data.zarr_arrays import lazy_zarr
from delm.maths.workspace import slices
from delm.settings import current_settings

Encode = Callable[[Any], np.ndarray]

_PART_VALUES = 2**22


@dataclass(frozen=True)
class Encoded(Packed):
    """A function of rows in memory. If it is costly, threads share pieces of `piece_rows`."""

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
            values[rows] = _of_rows(self.encode, self.rows, rows)

        # Any other thread is already one of several, in a pass or in a server.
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
        """Give the same values as a Dask array, so that workers compute them."""
        name, parts = uuid.uuid4().hex, slices(self.shape[0], 4 * (self.piece_rows or 4096))
        keys = [f"delm-rows-{name}-{i}" for i in range(len(parts))]
        pairs = list(zip(keys, parts, strict=True))
        graph = {key: DataNode(key, rows_at(self.rows, at)) for key, at in pairs}
        blocks = [(key, slice(None), float(at.stop - at.start)) for key, at in pairs]
        return _array_of(graph, blocks, self.encode, (self.width,), self.dtype)


def _of_rows(function: Callable[[Any], Any], part: Any, rows: slice) -> Any:
    part = rows_at(part, rows)
    return function(part if is_pandas(part) else to_numpy(part))


def encoded(
    rows: Any, encode: Encode, width: int, dtype: np.dtype, piece_rows: int | None = None
) -> Any:
    """Give the matrix that `encode` makes of the rows, computed a few rows at a time when read."""
    if is_lazy(rows):
        return map_parts(rows, encode, (width,), dtype)
    return Encoded(rows, encode, width, dtype, piece_rows)


def map_parts(rows: Any, encode: Encode, row_shape: tuple[int, ...], dtype: np.dtype) -> da.Array:
    """Give the Dask array that `encode` makes of lazy rows. Long partitions give several blocks."""
    step = max(1, 4 * READ_BYTES // (max(1, prod(row_shape)) * dtype.itemsize))
    graph, keys, lengths = _partitions(rows)
    blocks: list[tuple[Any, slice, float]] = []
    for key, length in zip(keys, lengths, strict=True):
        if isnan(length) or not length:
            blocks.append((key, slice(None), length))
        else:
            blocks += [(key, at, at.stop - at.start) for at in slices(int(length), step)]
    return _array_of(graph, blocks, encode, row_shape, dtype)


def each_part(rows: Any, function: Callable[[Any], Any]) -> da.Array:
    """Give a Dask array of objects, which holds `function(partition)` for each of lazy rows'."""
    graph, keys, _ = _partitions(rows)
    blocks = [(key, slice(None), 1.0) for key in keys]
    return _array_of(graph, blocks, partial(_boxed, function), (), np.dtype(object))


def each_slice(rows: Any, function: Callable[[Any], Any]) -> Iterator[Any]:
    """Yield `function(part)` for short parts of rows that are in memory."""
    step = max(1, _PART_VALUES // max(1, prod(rows.shape[1:])))
    return (_of_rows(function, rows, at) for at in slices(max(1, rows.shape[0]), step))


def _boxed(function: Callable[[Any], Any], part: Any) -> np.ndarray:
    return np.fromiter([function(part)], object)


def _partitions(rows: Any) -> tuple[dict[Any, Any], list[Any], list[Any]]:
    """Give a graph, the keys of its parts of whole rows, and their lengths or else NaN."""
    if is_dask_frame(rows):
        graph, keys = partitions_of(rows)
        return graph, keys, lengths_of(rows) or [nan] * len(keys)
    array = lazy_zarr(rows) if isinstance(rows, zarr.Array) else rows
    array = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
    parts = array.to_delayed().ravel()
    return dict(parts[0].dask), [part.key for part in parts], list(array.chunks[0])


def _array_of(
    graph: dict[Any, Any],
    blocks: list[tuple[Any, slice, float]],
    function: Encode,
    row_shape: tuple[int, ...],
    dtype: np.dtype,
) -> da.Array:
    """Make an array, with a block for each key in the graph, slice of its rows, and height."""
    name = f"delm-encode-{uuid.uuid4().hex}"
    shared = DataNode(f"function-{name}", function)
    tasks: dict[Any, Any] = {shared.key: shared}
    for i, (part, rows, _) in enumerate(blocks):
        key = (name, i, *[0] * len(row_shape))
        tasks[key] = Task(key, _of_rows, TaskRef(shared.key), TaskRef(part), rows)
    heights = tuple(height if isnan(height) else int(height) for *_, height in blocks)
    chunks = heights, *((size,) for size in row_shape)
    layers = HighLevelGraph.from_collections(name, graph | tasks)
    return da.Array(layers, name, chunks, meta=np.empty((0,) * len(chunks), dtype))
