"""Applying fitted layers to every row: eagerly for arrays in memory, and lazily for others."""

import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from math import isnan, prod
from typing import Any
from weakref import WeakKeyDictionary

import dask.array as da
import numpy as np
import zarr
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from delm.data.columns import bytes_per_row, to_numpy
from delm.data.inputs import check_features
from delm.data.kinds import is_lazy
from delm.data.zarr_arrays import lazy_zarr
from delm.engine.blas import blas_threads
from delm.engine.calls import Graph
from delm.engine.dask_arrays import underlying_zarr
from delm.engine.executors import chosen_device, driver, driver_device
from delm.engine.plan import even_size
from delm.layers import Chain, apply
from delm.maths.devices import HOST, Device
from delm.settings import current_settings, is_on_worker

_TILE_VALUES = 2**21
# A tile is in memory as it was read, scaled and transformed, in float64 at worst.
_BYTES_PER_VALUE, _MAX_TILE_BYTES = 32, 2**29
_OUTPUT_BLOCK_BYTES = 32 * 2**20
_BLOCK_FLOPS = 1e11


@dataclass(frozen=True, eq=False)
class RowMap:
    """A function of rows that applies `layers`, then `finish` to format their output."""

    layers: Chain
    finish: Callable[[np.ndarray], np.ndarray]
    device: Device = field(default_factory=chosen_device)
    room: int = field(default_factory=lambda: driver().memory // driver().threads)

    @property
    def tile_rows(self) -> int:
        """The rows to process at once: enough for efficient products, within `room` bytes."""
        widest = max(layer.widest for layer in self.layers)
        usual = max(256, _TILE_VALUES * (8 if self.device.is_accelerator else 1) // widest)
        return max(1, min(usual, min(self.room, _MAX_TILE_BYTES) // (_BYTES_PER_VALUE * widest)))

    @cached_property
    def _placed(self) -> Chain:
        self.device.capacity()
        return self.layers if self.device == HOST else self.device.put(self.layers)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_placed"}

    def empty(self, n_rows: int) -> np.ndarray:
        last = self.layers[-1]
        sample = self.finish(np.empty((0, last.shape[1]), last.dtype))
        return np.empty((n_rows, *sample.shape[1:]), sample.dtype)

    def __call__(self, X: Any, start: int = 0, name: str = "X", each: Callable = map) -> np.ndarray:
        """Transform X in tiles, looping with `each`. `start` and `name` go in error messages."""
        output = self.empty(X.shape[0])
        tile_rows, layers = self.tile_rows, self._placed

        def fill(i: int) -> None:
            tile = check_features(to_numpy(X[i : i + tile_rows]), start + i, name)
            with np.errstate(over="ignore", invalid="ignore"), self.device.computing():
                result = HOST.put(apply(layers, tile))
            if not np.isfinite(result).all():
                row = start + i + np.isfinite(result).all(axis=1).argmin()
                raise OverflowError(
                    f"Row {row} of {name} is so large that the model overflows. Check its "
                    "values, or fit with dtype='float64'."
                )
            output[i : i + tile_rows] = self.finish(result)

        list(each(fill, range(0, len(output), tile_rows)))
        return output


# For each `RowMap` that a Dask graph still uses: the name of its output array, and its input.
_ARRAYS: WeakKeyDictionary[RowMap, tuple[str, da.Array]] = WeakKeyDictionary()


def parts_of(array: object) -> tuple[RowMap, da.Array] | None:
    """Return the function and input behind a lazy result of `map_rows`, or else None."""
    name = getattr(array, "name", None)
    return next(((each, X) for each, (own, X) in list(_ARRAYS.items()) if own == name), None)


def map_rows(X: Any, function: RowMap, heights: list[int] | None = None) -> np.ndarray | da.Array:
    """Apply `function` to the rows of X. `heights` sets the rows per chunk of a lazy result."""
    if not is_lazy(X):
        return _in_memory(X, function)

    sample = function.empty(0)
    X = _row_blocks(X, function, bytes_per_row(sample.shape, sample.dtype))
    name = f"delm-map-{uuid.uuid4().hex}"
    shared = f"{name}-model"
    graph: Graph = {shared: DataNode(shared, function)}
    for i, start in enumerate(accumulate(X.chunks[0][:-1], initial=0)):
        key: Any = (name, i, *[0] * (sample.ndim - 1))
        place = (0, f"block {i} of X") if isnan(start) else (start, "X")
        block = TaskRef((X.name, i, *[0] * (X.ndim - 1)))
        graph[key] = Task(key, RowMap.__call__, TaskRef(shared), block, *place)
    chunks = (X.chunks[0], *((size,) for size in sample.shape[1:]))
    output = da.Array(HighLevelGraph.from_collections(name, graph, [X]), name, chunks, meta=sample)
    output = output.rechunk({0: tuple(heights)}, method="tasks") if heights else output
    _ARRAYS[function] = output.name, X
    return output


def _in_memory(X: Any, function: RowMap) -> np.ndarray:
    """Transform X now. Large inputs get a thread per tile, as BLAS threads only products."""
    n_threads, device = driver().threads, driver_device()
    function = function if device == function.device else replace(function, device=device)
    if not 1 < n_threads <= X.shape[0] // (2 * function.tile_rows) or is_on_worker():
        limit = current_settings().threads
        with blas_threads(limit), device.threads(limit):
            return function(X)
    with (
        blas_threads(1),
        device.threads(1),
        ThreadPoolExecutor(n_threads, "delm") as pool,
    ):
        return function(X, each=pool.map)


def _row_blocks(X: zarr.Array | da.Array, function: RowMap, output_row_bytes: int) -> da.Array:
    """Rechunk X into blocks of whole rows, small enough to bound each task's time and output."""
    stored = X if isinstance(X, zarr.Array) else underlying_zarr(X)
    if isinstance(X, zarr.Array):
        X = lazy_zarr(X)
    elif stored is not None:
        X = lazy_zarr(stored, X.chunks[0])
    heights = X.chunks[0]
    if not isnan(X.shape[0]):
        flops = sum(layer.flops for layer in function.layers)
        most = max(1, int(min(_OUTPUT_BLOCK_BYTES / output_row_bytes, _BLOCK_FLOPS / flops)))
        heights = tuple(piece for height in heights for piece in _pieces(height, most))
    return X.rechunk((heights, *X.shape[1:]), method="tasks") if prod(X.shape) != 0 else X[:0]


def _pieces(total: int, most: int) -> list[int]:
    size = even_size(total, most) if total else 1
    return [min(size, total - start) for start in range(0, total, size)]
