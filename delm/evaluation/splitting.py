"""`train_test_split`, which splits lazy data without loading it."""

import atexit
from dataclasses import replace
from itertools import accumulate, pairwise
from math import ceil
from numbers import Integral, Real
from typing import Any

import dask.array as da
import numpy as np

from delm.data.batch import Batch
from delm.data.columns import READ_BYTES, Packed, bytes_per_row
from delm.data.coordinates import mask_fill_values
from delm.data.frames import each_part
from delm.data.inputs import as_array, as_frame, as_sliceable, with_known_shape
from delm.data.kinds import (
    NamedArray,
    column_names,
    is_dask_frame,
    is_data_array,
    is_dataset,
    is_frame,
    is_lazy,
    lengths_of,
)
from delm.data.splits import FIRST_VALUES, ByColumn, at_random, is_within
from delm.data.subsets import Mask, masked
from delm.data.windows import Windows, overlap_of
from delm.engine.arguments import prepare_inputs
from delm.engine.passes import Engine
from delm.engine.summaries import summarised
from delm.fitting.recipe import seed_of
from delm.input_types import Data
from delm.maths.histograms import Histogram

_SEVERAL_SAMPLE_DIMENSIONS = (
    "X has several sample dimensions. Split a scene by masking y with .where."
)


def train_test_split(
    X: Any,
    y: Any,
    test_size: float | int = 0.2,
    *,
    groups: Data | None = None,
    order_by: Data | None = None,
    random_state: int | np.random.RandomState | None = None,
) -> tuple[Any, Any, Any, Any]:
    """Split rows into a training set and a test set: at random, by group or by time.

    Both sets keep the original order of the rows. Lazy input stays lazy, and the split holds at
    most one bit for each row in memory.

    Parameters
    ----------
    X : array or data frame
    y : column name, list of names, array, series, data frame or None
    test_size : float or int, default=0.2
        The share of the rows in the test set, or their number. With `groups` or `order_by`, rows
        with equal values stay together, so the size is approximate.
    groups : column name or array, optional
        All the rows of one group, such as a customer, go to the same set.
    order_by : column name or array, optional
        The rows with the highest values, such as the latest times, are the test set.
    random_state : int, optional
        The seed of a random or grouped split.

    Returns
    -------
    X_train, X_test, y_train, y_test

    Examples
    --------
    >>> import delm, numpy as np
    >>> days = np.array([3, 1, 4, 2, 0])
    >>> delm.train_test_split(days[:, None], days, 0.4, order_by=days)[3]
    array([3, 4])
    """
    if groups is None and order_by is None and overlap_of(X):
        raise ValueError(
            "These windows overlap, so a random split would test on steps that were trained on. "
            "Split the series first, and then cut each part into windows."
        )
    batch = Batch(X, y).grouped(groups, order_by)
    if is_dataset(X):
        return _split_dataset(batch, test_size, random_state)
    rule = ByColumn(batch.held_out_by or "order_by", seed_of(random_state))
    engine = Engine()
    atexit.register(engine.scratch.remove)  # the result reads from there, long after this call
    X, y, by = _opened(engine, batch)
    by = by.data if is_data_array(by) else by
    sizes = {
        name: _lengths(part)
        for name, part in [("X", X), ("y", y), (rule.kind, by)]
        if part is not None
    }
    totals = {name: sum(lengths) for name, lengths in sizes.items()}
    if len(set(totals.values())) > 1:
        counts = ", ".join(f"{name} has {total} rows" for name, total in totals.items())
        raise ValueError(f"Found inconsistent numbers of samples: {counts}. They must be equal.")
    n_rows, n_test = totals["X"], _n_test(test_size, totals["X"])
    masks = None if by is None else _masks_by(engine, rule, by, n_test)
    edges = list(accumulate(sizes.get(rule.kind, ()), initial=0))

    def is_test(start: int, stop: int) -> Mask:
        """Return the mask of the test rows among the rows from `start` to `stop`."""
        if masks is None:
            return Mask.of(at_random(range(start, stop), n_rows, n_test, rule.seed))
        first = int(np.searchsorted(edges, start, "right")) - 1
        flags = [mask.flags for mask in masks[first : np.searchsorted(edges, stop)]]
        return Mask.of(
            np.concatenate([np.empty(0, bool), *flags])[start - edges[first] :][: stop - start]
        )

    def sides(part: Data, name: str) -> list[object]:
        """Split X or y into its training rows and its test rows."""
        if part is None:
            return [None, None]
        tested = [is_test(*ends) for ends in pairwise(accumulate(sizes[name], initial=0))]
        both = [~mask for mask in tested], tested
        return [_taken(part, side) for side in both]

    X_train, X_test, y_train, y_test = *sides(X, "X"), *sides(y, "y")
    return X_train, X_test, y_train, y_test


def _split_dataset(
    batch: Batch, test_size: float, random_state: int | np.random.RandomState | None
) -> tuple[Data, Data, Data, Data]:
    """Split an xarray Dataset, by splitting the indices along its sample dimension."""
    import xarray as xr

    X, y = batch.X, batch.y
    dimension, *others = y.dims[:1] if is_data_array(y) else X.sizes
    if others or dimension not in X.sizes:
        raise ValueError("Pass y as a DataArray whose first dimension is that of X's samples.")
    coordinates = {k: v for k, v in X.coords.items() if v.dims == (dimension,)}
    places = xr.DataArray(np.arange(X.sizes[dimension])[:, None], coordinates, (dimension, "place"))
    if is_data_array(y) and set(y.dims[1:]) & set(X.sizes):
        raise ValueError(_SEVERAL_SAMPLE_DIMENSIONS)
    by = {batch.held_out_by: batch.cv} if batch.held_out_by else {}
    train, test, y_train, y_test = train_test_split(
        places, y, test_size, random_state=random_state, **by
    )
    return (
        X.isel({dimension: train.data[:, 0]}),
        X.isel({dimension: test.data[:, 0]}),
        y_train,
        y_test,
    )


def _taken(part: Any, masks: list[Mask]) -> object:
    """Select rows of an array or a frame, given a mask for each of its chunks."""
    if is_data_array(part):  # indexing keeps its coordinates, and keeps it lazy
        return part[np.concatenate([mask.flags for mask in masks])]
    return masked(part, masks) if is_lazy(part) else masks[0](part)


def _opened(engine: Engine, batch: Batch) -> tuple[Any, Any, Any]:
    """Return X, y and the `groups` or `order_by` values, with their rows in one fixed order."""
    X, y = batch.X, batch.y
    if is_data_array(X) and is_data_array(y) and y.ndim:
        if set(y.dims[1:]) & set(X.dims):
            raise ValueError(_SEVERAL_SAMPLE_DIMENSIONS)
        X = X.transpose(y.dims[0], ...) if y.dims[0] in X.dims else X
    batch = replace(batch, X=mask_fill_values(X) if is_data_array(X) else X)
    batch = prepare_inputs(engine, batch, as_given=True)
    return _sliceable(batch.X), _sliceable(batch.y), _sliceable(batch.cv)


def _sliceable(part: Any) -> object:
    """Return the input as a frame, or as an array of known shape whose rows can be selected."""
    if part is None or is_frame(part) or is_data_array(part) or isinstance(part, Windows):
        return part
    if (frame := as_frame(part)) is not None:
        return frame
    array = as_array(part)
    if isinstance(array, Packed):  # it is still in its file
        height = max(1, READ_BYTES // bytes_per_row(part.shape, part.dtype))
        return da.from_array(part, (height, *part.shape[1:]), name=False)
    if not is_lazy(array):
        return array
    array, names = with_known_shape(as_sliceable(array)), column_names(part)
    return NamedArray.of(array, names) if names else array


def _lengths(part: Any) -> list[int]:
    """Return the number of rows in each chunk or partition. In-memory data is one chunk."""
    if is_dask_frame(part):
        return lengths_of(part) or []
    return list(part.chunks[0]) if isinstance(part, da.Array) else [part.shape[0]]


def _n_test(test_size: float, n_rows: int) -> int:
    count = test_size if isinstance(test_size, Integral) else 0
    if not count and isinstance(test_size, Real) and 0 < float(test_size) < 1:
        count = ceil(round(float(test_size) * n_rows, 6))
    if not 0 < int(count) < n_rows:
        raise ValueError(
            f"test_size must be a share between 0 and 1, or a number of rows, that leaves some of "
            f"the {n_rows:,} on each side. It is {test_size!r}."
        )
    return int(count)


def _masks_by(engine: Engine, rule: ByColumn, values: Any, n_test: int) -> list[Mask]:
    """Return a mask of the test rows for each chunk of the `groups` or `order_by` values.

    One pass finds the range of keys that holds about `n_test` rows, and another marks those rows.
    """

    def merged(histogram: Histogram, other: Histogram) -> Histogram:
        histogram.merge(other)
        return histogram

    if values.dtype.kind in "iuOUT" and rule.kind == "order_by":
        firsts = summarised(
            engine,
            values,
            lambda part: list(part[:FIRST_VALUES]),
            lambda a, b: (a + b)[:FIRST_VALUES],
        )
        rule = rule.suited_to(firsts)
    histogram = summarised(engine, values, lambda part: rule.counted(rule.keys(part)), merged)
    ends = rule.test_range(histogram, n_test)

    def marked(part: Data) -> Mask:
        return Mask.of(is_within(rule.keys(part), *ends))

    return list(each_part(values, marked).compute()) if is_lazy(values) else [marked(values)]
