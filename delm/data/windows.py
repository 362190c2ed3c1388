"""Cut a long series into overlapping windows, and detect arrays that hold such windows."""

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
from dask.typing import Key
from numpy.lib.stride_tricks import sliding_window_view

from delm.data.batch import Batch
from delm.data.columns import READ_BYTES, bytes_per_row, to_numpy
from delm.data.inputs import as_frame, as_sliceable, with_known_shape
from delm.data.kinds import column_names
from delm.input_types import ColumnName, Data
from delm.maths.workspace import slices

_NAME = "delm-windows-"


class Windows(np.ndarray):
    """A NumPy array of windows whose slices and copies remember how far the windows `overlap`.

    They also keep the names of the `channels`, unless the last axis is indexed.
    """

    overlap = 0
    channels: list[ColumnName] | None = None

    def __array_finalize__(self, source: object) -> None:
        self.overlap = overlap_of(source)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else super().__array_wrap__(array, context)

    def __getitem__(self, key: Any) -> Any:
        keys = [each for each in (key if isinstance(key, tuple) else [key]) if each is not None]
        spares_channels = len(keys) < self.ndim and not any(each is ... for each in keys[:-1])
        found = super().__getitem__(key)
        return self._with_channels(found) if spares_channels else found

    def copy(self, *arguments: Any, **options: Any) -> Any:
        return self._with_channels(super().copy(*arguments, **options))

    def astype(self, *arguments: Any, **options: Any) -> Any:
        return self._with_channels(super().astype(*arguments, **options))

    def _with_channels(self, other: Any) -> Any:
        if isinstance(other, Windows) and other.shape[-1:] == self.shape[-1:]:
            other.channels = self.channels
        return other


def windows(series: Data, length: int, step: int = 1, *, groups: Data | None = None) -> Any:
    """Cut one long series into windows of equal length, without copying it.

    Window i holds the steps from `i·step` up to, but not including, `i·step + length`. So
    `y[length - 1 :: step]` is the value of y at each window's last step. To forecast the next
    step, take the windows of `series[:-1]`, and `y[length::step]`.

    A fit on these windows, or on a subset, holds out consecutive windows, and validates only on
    those that share no step with a training window. For a test set, split the series first.

    Parameters
    ----------
    series : array of shape (n_steps, n_channels) or (n_steps,)
        NumPy, zarr or Dask, or a data frame of numeric and boolean columns. A fitted model then
        matches a frame's columns by name.
    length : int
        The number of time steps in a window.
    step : int, default=1
        The number of time steps from one window's start to the next.
    groups : column name or array of shape (n_steps,), optional
        The recording that each step belongs to. No window spans two recordings. The value of y
        at each window's last step is then `windows(y, length, step, groups=groups)[:, -1, 0]`.

    Returns
    -------
    cases : array of shape (n_windows, length, n_channels)
        A lazy Dask array for lazy input, and otherwise a read-only NumPy view, or with `groups`
        a copy.

    Examples
    --------
    >>> import delm, numpy as np
    >>> delm.windows(np.arange(7), 3, step=2)[:, :, 0].tolist()
    [[0, 1, 2], [2, 3, 4], [4, 5, 6]]
    """
    batch = Batch(series).grouped(groups, None).with_columns_taken((), keeps_groups=False)
    channels, series = column_names(batch.X), with_known_shape(_as_steps(batch.X))
    series = series[:, None] if series.ndim == 1 else series
    edges = _group_edges(batch.cv, len(series))
    longest = np.diff(edges).max(initial=0)
    if not all(isinstance(n, Integral) and n > 0 for n in (length, step)) or length > longest:
        raise ValueError(
            f"length and step must be whole numbers from 1, and a window must fit into the "
            f"{longest:,} steps of the series. They are {length!r} and {step!r}."
        )
    runs = np.c_[edges[:-1], (np.diff(edges) - length) // step + 1]
    runs = runs[runs[:, 1] > 0]
    channels = channels if channels and len(channels) > 1 else None
    if not isinstance(series, np.ndarray):
        cases = _lazy_windows(series.rechunk({1: -1}), int(length), int(step), runs)
        cases.dask.layers[cases.name].collection_annotations["channels"] = channels
        return cases
    cut = _cut(length, step, runs, series).view(Windows)
    cut.overlap, cut.channels = (length - 1) // step, channels
    return cut


def _as_steps(series: Data) -> Any:
    """Convert a series to an array. A frame of mixed or nullable numeric dtypes becomes float64."""
    if (frame := as_frame(series)) is not None:
        kinds = set(frame.dtypes)
        is_plain = len(kinds) == 1 and all(isinstance(kind, np.dtype) for kind in kinds)
        are_numbers = all(kind.kind in "biuf" for kind in kinds)
        series = frame.astype("float64") if are_numbers and not is_plain else frame
    series = as_sliceable(series)
    if series.ndim != 1 and (series.ndim != 2 or series.dtype.kind not in "biuf"):
        raise ValueError(
            f"series must be numbers of the shape (steps, channels), not {series.dtype} of the "
            f"shape {series.shape}. Leave out any column of times or text."
        )
    return series


def _group_edges(groups: Data | None, n_steps: int) -> np.ndarray:
    """Return the index of each group's first step, followed by `n_steps`."""
    if groups is None:
        return np.array([0, n_steps])
    import pandas as pd

    codes = pd.factorize(to_numpy(as_sliceable(groups)), use_na_sentinel=False)[0]
    if len(codes) != n_steps or (np.diff(codes) < 0).any():
        raise ValueError(
            "groups must have a value for each step, and each group's steps must lie together. "
            "Sort the rows by group, and then by time."
        )
    return np.r_[np.flatnonzero(np.diff(codes, prepend=-1)), n_steps]


def _cut(length: int, step: int, runs: np.ndarray, *chunks: np.ndarray) -> np.ndarray:
    """Cut windows from consecutive chunks. Each row of `runs` is (first step, window count)."""
    start, stop = runs[0, 0], runs[-1, 0] + (runs[-1, 1] - 1) * step + length
    firsts = accumulate(map(len, chunks), initial=0)
    parts = [
        to_numpy(chunk[max(0, start - first) : stop - first])
        for chunk, first in zip(chunks, firsts, strict=False)
    ]
    joined = np.concatenate(parts) if parts[1:] else parts[0]
    every = sliding_window_view(joined, length, axis=0).transpose(0, 2, 1)
    views = [every[first - start :: step][:count] for first, count in runs]
    return np.concatenate(views) if views[1:] else views[0]


def _lazy_windows(series: Any, length: int, step: int, runs: np.ndarray) -> da.Array:
    name = f"{_NAME}{(length - 1) // step}-{uuid.uuid4().hex}"
    edges, shape = list(accumulate(series.chunks[0], initial=0)), (0, length, series.shape[1])
    height = max(1, READ_BYTES // bytes_per_row((0, max(length, step), shape[2]), series.dtype))
    numbers = np.r_[0, np.cumsum(runs[:, 1])]  # the index of each run's first window
    blocks, graph = slices(int(numbers[-1]), height), dict[Key, Task]()
    for i, block in enumerate(blocks):
        within = numbers.clip(block.start, block.stop)
        own = np.c_[runs[:, 0] + (within - numbers)[:-1] * step, np.diff(within)]
        own = own[own[:, 1] > 0]
        stop = own[-1, 0] + (own[-1, 1] - 1) * step + length
        first, last = bisect_right(edges, own[0, 0]) - 1, bisect_left(edges, stop)
        chunks = [TaskRef((series.name, j, 0)) for j in range(first, last)]
        own[:, 0] -= edges[first]
        graph[name, i, 0, 0] = Task((name, i, 0, 0), _cut, length, step, own, *chunks)
    heights = tuple(block.stop - block.start for block in blocks)
    layers = HighLevelGraph.from_collections(name, graph, [series])
    meta = np.empty((0, 0, 0), series.dtype)
    return da.Array(layers, name, (heights, *((n,) for n in shape[1:])), meta=meta)


def channels_of(X: object) -> list[ColumnName] | None:
    """Return the channel names if X was cut from a data frame by `windows`, and else None."""
    if isinstance(X, da.Array) and X.name.startswith(_NAME) and X.name in X.dask.layers:
        return (X.dask.layers[X.name].collection_annotations or {}).get("channels")
    return X.channels if isinstance(X, Windows) and X.ndim == 3 else None


def overlap_of(X: object) -> int:
    """Return how many later rows share time steps with each row: 0 unless X holds windows."""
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
