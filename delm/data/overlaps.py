"""Overlapping windows of one long series, and telling that an array is made of them."""

import re
import uuid
from bisect import bisect_left, bisect_right
from itertools import accumulate
from numbers import Integral
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from numpy.lib.stride_tricks import sliding_window_view

from delm.data.columns import READ_BYTES, bytes_per_row, to_numpy
from delm.data.inputs import as_sliceable, with_known_shape
from delm.maths.workspace import slices

_NAME = "delm-windows-"


class Windows(np.ndarray):
    """Windows in memory, whose selections and copies remember how far they overlap."""

    overlap = 0

    def __array_finalize__(self, source: Any) -> None:
        self.overlap = overlap_of(source)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else super().__array_wrap__(array, context)


def windows(series: Any, length: int, step: int = 1) -> Any:
    """Cut one long series into cases, without copying it.

    Window i holds the steps from `i·step` up to, but not including, `i·step + length`. So
    `y[length - 1 :: step]` is the value of y at each window's last step. To forecast the next
    step, take the windows of `series[:-1]`, and `y[length::step]`.

    A fit on these windows, or on some of them, holds out runs of them, and judges only by those
    that share no step with a training window. To test, split the series before you cut it.

    Parameters
    ----------
    series : array of shape (n_steps, n_channels) or (n_steps,)
        NumPy, zarr or Dask, or a data frame of numbers.
    length : int
        The steps in a window.
    step : int, default=1
        The steps from one window's start to the next.

    Returns
    -------
    cases : array of shape (n_windows, length, n_channels)
        A lazy Dask array for lazy input, and otherwise a read-only NumPy view.

    Examples
    --------
    >>> import delm, numpy as np
    >>> delm.windows(np.arange(7), 3, step=2)[:, :, 0].tolist()
    [[0, 1, 2], [2, 3, 4], [4, 5, 6]]
    """
    series = as_sliceable(series)
    if series.ndim not in (1, 2) or series.dtype.kind not in "biuf":
        raise ValueError(
            f"series must be numbers of the shape (steps, channels), not {series.dtype} of the "
            f"shape {series.shape}. Leave out any column of times or text."
        )
    series = with_known_shape(series)
    series = series[:, None] if series.ndim == 1 else series
    if not all(isinstance(n, Integral) and n > 0 for n in (length, step)) or length > len(series):
        raise ValueError(
            f"length and step must be whole numbers from 1, and a window must fit into the "
            f"{len(series):,} steps of the series. They are {length!r} and {step!r}."
        )
    if isinstance(series, np.ndarray):
        return _cut(length, step, slice(None), series).view(Windows)
    return _lazy_windows(series.rechunk({1: -1}), int(length), int(step))


def _cut(length: int, step: int, steps: slice, *chunks: Any) -> np.ndarray:
    """Give the windows of those steps of the chunks, copying only the steps that are needed."""
    start, stop, _ = steps.indices(sum(map(len, chunks)))
    firsts = accumulate(map(len, chunks), initial=0)
    parts = [
        to_numpy(chunk[max(0, start - first) : stop - first])
        for chunk, first in zip(chunks, firsts, strict=False)
    ]
    joined = np.concatenate(parts) if parts[1:] else parts[0]
    return sliding_window_view(joined, length, axis=0)[::step].transpose(0, 2, 1)


def _lazy_windows(series: Any, length: int, step: int) -> da.Array:
    name = f"{_NAME}{(length - 1) // step}-{uuid.uuid4().hex}"
    edges, shape = list(accumulate(series.chunks[0], initial=0)), (0, length, series.shape[1])
    height = max(1, READ_BYTES // bytes_per_row((0, max(length, step), shape[2]), series.dtype))
    blocks, graph = slices((len(series) - length) // step + 1, height), dict[Any, Any]()
    for i, block in enumerate(blocks):
        start, stop = block.start * step, (block.stop - 1) * step + length
        first, last = bisect_right(edges, start) - 1, bisect_left(edges, stop)
        chunks = [TaskRef((series.name, j, 0)) for j in range(first, last)]
        steps = slice(start - edges[first], stop - edges[first])
        graph[name, i, 0, 0] = Task((name, i, 0, 0), _cut, length, step, steps, *chunks)
    heights = tuple(block.stop - block.start for block in blocks)
    layers = HighLevelGraph.from_collections(name, graph, [series])
    meta = np.empty((0, 0, 0), series.dtype)
    return da.Array(layers, name, (heights, *((n,) for n in shape[1:])), meta=meta)


def overlap_of(X: Any) -> int:
    """Count the later rows with which a row shares steps, if X is windows of one series."""
    if isinstance(X, da.Array):
        marks = (re.match(rf"{_NAME}(\d+)", name) for name in X.dask.layers)
        return max((int(mark[1]) for mark in marks if mark), default=0)
    if not isinstance(X, np.ndarray) or X.ndim < 2 or len(X) < 2:
        return 0
    if X.flags.writeable:  # a copy, whose strides tell nothing
        return X.overlap if isinstance(X, Windows) else 0
    between = X.strides[0]
    reaches = [
        (length - 1) * within // between
        for length, within in zip(X.shape[1:], X.strides[1:], strict=True)
        if within > 0 and between > 0 and between % within == 0
    ]
    return max(reaches, default=0)
