"""Data frames, and arrays with gaps, as arrays that are encoded a few rows at a time."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, TypeVar

import dask
import dask.array as da
import numpy as np
import zarr
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from delm.compat import delayed_partitions, kinds_of_expression
from delm.data.columns import READ_BYTES, Packed, to_numpy
from delm.data.zarr_arrays import lazy_zarr
from delm.maths.workspace import slices

T = TypeVar("T")
Encode = Callable[[Any], np.ndarray]

_PART_VALUES = 2**22
_MERGED_AT_ONCE = 8


@dataclass(frozen=True)
class _Encoded(Packed):
    rows: Any
    encode: Encode
    width: int
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape[0], self.width

    def __getitem__(self, rows: slice) -> "_Encoded":
        return replace(self, rows=_cut(self.rows, rows))

    def toarray(self) -> np.ndarray:
        encoded = np.empty(self.shape, self.dtype)
        for rows in slices(len(encoded), max(1, _PART_VALUES // self.width)):
            encoded[rows] = self.encode(_readable(_cut(self.rows, rows)))
        return encoded


def _cut(rows: Any, selection: slice) -> Any:
    return getattr(rows, "iloc", rows)[selection]


def _readable(rows: Any) -> Any:
    return rows if hasattr(rows, "iloc") else to_numpy(rows)


class Partitioned:
    """A frame or an array, in memory or lazy, as a sequence of parts of whole rows."""

    def __init__(self, rows: Any) -> None:
        self.rows = lazy_zarr(rows) if isinstance(rows, zarr.Array) else rows
        self._lazy_parts: list[Any] | None = None
        self._lengths: Sequence[float] = ()
        if isinstance(self.rows, da.Array):
            whole_rows = self.rows.rechunk(dict.fromkeys(range(1, self.rows.ndim), -1))
            self._lazy_parts = list(whole_rows.to_delayed().ravel())
            self._lengths = whole_rows.chunks[0]
        elif dask.is_dask_collection(rows):
            self._lazy_parts = delayed_partitions(rows)
            known = known_lengths(rows)
            is_whole = len(known) == len(self._lazy_parts)
            self._lengths = known if is_whole else [np.nan] * len(self._lazy_parts)

    def lengths(self) -> list[int]:
        """Give those of the lazy parts. It takes a pass, unless they are known."""
        if np.isnan(self._lengths).any():
            self.reduce(lambda part: None, lambda parts: None)
        return list(map(int, self._lengths))

    def reduce(self, summarise: Callable[[Any], T], merge: Callable[[list[T]], T]) -> T:
        """One pass, which also finds the lengths of the parts."""
        if self._lazy_parts is None:
            step = max(1, _PART_VALUES // prod(self.rows.shape[1:]))
            total = summarise(_readable(_cut(self.rows, slice(step))))
            for start in range(step, self.rows.shape[0], step):
                part = _readable(_cut(self.rows, slice(start, start + step)))
                total = merge([total, summarise(part)])
            return total
        states = [dask.delayed(partial(_summarised, summarise))(p) for p in self._lazy_parts]
        while len(states) > 1:
            groups = [
                states[i : i + _MERGED_AT_ONCE] for i in range(0, len(states), _MERGED_AT_ONCE)
            ]
            states = [dask.delayed(partial(_merged, merge))(*group) for group in groups]
        result: T
        self._lengths, result = states[0].compute()
        return result

    def encoded(self, encode: Encode, width: int, dtype: np.dtype) -> Any:
        """Lazy if the rows are. Where the lengths are known, no block is much over `READ_BYTES`."""
        if self._lazy_parts is None:
            return _Encoded(self.rows, encode, width, dtype)
        return self.mapped(encode, (width,), dtype)

    def mapped(self, encode: Encode, row_shape: tuple[int, ...], dtype: np.dtype) -> da.Array:
        """Give the Dask array of a function of each lazy part's rows."""
        assert self._lazy_parts is not None
        name = f"delm-encode-{uuid.uuid4().hex}"
        shared = f"delm-encoding-{uuid.uuid4().hex}"
        graph: dict[Any, Any] = {shared: DataNode(shared, encode)}
        heights: list[float] = []
        step = max(1, 4 * READ_BYTES // (max(1, prod(row_shape)) * dtype.itemsize))
        for part, length in zip(self._lazy_parts, self._lengths, strict=True):
            is_known = not np.isnan(length)
            for start in range(0, max(1, int(length)), step) if is_known else [0]:
                key = (name, len(heights), *[0] * len(row_shape))
                rows = slice(start, start + step if is_known else None)
                graph[key] = Task(key, _encode, TaskRef(shared), TaskRef(part.key), rows)
                heights.append(min(step, length - start) if is_known else np.nan)
        layers = HighLevelGraph.from_collections(name, graph, self._lazy_parts[:1])
        chunks = tuple(heights), *((size,) for size in row_shape)
        return da.Array(layers, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def known_lengths(frame: Any) -> Sequence[int]:
    """Dask does not track them, but a frame that only reads one of delm's tables can tell."""
    if lengths := vars(frame).get("partition_lengths"):
        return list(lengths)
    expression = frame.expr
    if "ArrowStringConversion" in kinds_of_expression(expression):
        expression = expression.frame
    reads_only = "FromMap" in kinds_of_expression(expression)
    return getattr(expression.func, "partition_lengths", ()) if reads_only else ()


def _summarised(summarise: Callable[[Any], T], part: Any) -> tuple[list[int], T]:
    return [part.shape[0]], summarise(_readable(part))


def _merged(merge: Callable[[list[T]], T], *states: tuple[list[int], T]) -> tuple[list[int], T]:
    return [n for lengths, _ in states for n in lengths], merge([state for _, state in states])


def _encode(encode: Encode, part: Any, rows: slice) -> np.ndarray:
    return encode(_readable(_cut(part, rows)))
