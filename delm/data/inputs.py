"""Convert users' inputs to arrays or data frames, and then to a dataset of checked values."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, Literal

import dask.array as da
import narwhals as nw
import numpy as np
import scipy.sparse
import zarr

from delm.compat import is_in_memory, meta_of
from delm.data.cf_conventions import unpacked
from delm.data.columns import Column, FileRows, MemoryColumn, Packed, to_numpy
from delm.data.dataset import Block, Columns, Dataset
from delm.data.frames import map_parts
from delm.data.kinds import (
    is_dask_frame,
    is_data_array,
    is_frame,
    is_hdf5,
    is_lazy,
    is_lazy_query,
    is_pandas,
    is_records,
)
from delm.data.zarr_arrays import lazy_zarr
from delm.input_types import ColumnName, Data
from delm.tables.names import find_columns, require_few_columns

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd

_USER_NAMES = {
    "X": "X",
    "y": "y",
    "weights": "sample_weight",
    "keys": "cv",
    "groups": "groups or order_by",
}
_USE_CLASSIFIER = "For labels, use a classifier."
_COMPLEX = "Complex data not supported. Pass real and imaginary parts as columns."

Task = Literal["classification", "multilabel", "regression"] | None
OpenColumn = Callable[[Data, str], Column]


def as_array(data: Any) -> Any:
    """Convert to a NumPy, CSR, zarr, Dask or `Packed` array, without reading lazy data."""
    if isinstance(data, zarr.Array):
        return unpacked(data)
    if isinstance(data, da.Array | Packed):
        return data
    _reject_lazy_query(data)
    if is_data_array(data) and not is_in_memory(data):
        return FileRows(data.variable) if data.chunks is None else data.data
    if is_hdf5(data) and data.ndim:
        return FileRows(data)
    if is_dask_frame(data):
        return _frame_values(data)
    if scipy.sparse.issparse(data):
        return data.tocsr()
    if isinstance(data, str | zarr.Group) or hasattr(data, "__fspath__"):
        raise TypeError(
            f"Expected an array, not {data!r}. Open a store with X, y = delm.open_dataset(path)."
        )
    array = to_numpy(data)
    if isinstance(data, list | tuple) and array.dtype.kind == "U":
        objects = np.array(data, object)
        if not all(isinstance(item, str) for item in objects.flat):
            return objects  # or NumPy would turn NaN into the string "nan"
    return array


def _reject_lazy_query(data: object) -> None:
    if is_lazy_query(data):
        raise TypeError(f"A {type(data).__name__} cannot be read here. Call .collect() on it.")


def _frame_values(frame: "dd.DataFrame | dd.Series") -> da.Array:
    """Convert a Dask frame to a Dask array, keeping nullable and sparse numbers numeric."""
    own = list(frame.dtypes) if frame.ndim == 2 else [frame.dtype]
    plain = [getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for dtype in own]
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in plain):
        return map_parts(frame, np.asarray, frame.shape[1:], np.asarray(meta_of(frame)).dtype)
    dtype = np.result_type(*plain)
    return map_parts(frame, partial(_plain_values, dtype=dtype), frame.shape[1:], dtype)


def nullable_as_objects(values: Data) -> Data:
    """Convert a Dask series of nullable integers or booleans to objects, which can hold NA."""
    dtype = getattr(values, "dtype", None)
    is_nullable = getattr(dtype, "numpy_dtype", np.dtype(float)).kind in "biu"
    if not (is_nullable and is_dask_frame(values)):
        return values
    return map_parts(values, partial(np.asarray, dtype=object), (), np.dtype(object))


def _plain_values(part: "pd.DataFrame | pd.Series", dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return np.asarray(part.to_numpy(dtype, na_value=np.nan))
    if np.any(part.isna().to_numpy()):
        name = f"Column {part.name!r}" if part.ndim == 1 else "A data frame"
        raise ValueError(f"{name} contains NaN. Drop such rows, or fill the values in.")
    return np.asarray(part.to_numpy(dtype))


def as_sliceable(data: Data) -> Any:
    """Convert to an array with NumPy's indexing: Dask if `data` is lazy, and otherwise NumPy."""
    array = as_array(data)
    if isinstance(array, zarr.Array):
        return lazy_zarr(array)
    return array if is_lazy(array) else to_numpy(array)


def with_known_shape(array: Any) -> Any:
    """Return the array with a known shape. For unknown Dask chunk sizes, this takes one pass."""
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def as_frame(X: Any) -> Any:
    """Return X as a pandas or Dask data frame, or None if X is not a table."""
    if type(X) is np.ndarray and X.dtype.kind == "f":  # fast path, for single-row predictions
        return None
    _reject_lazy_query(X)
    if is_records(X) or (isinstance(X, dict) and not scipy.sparse.issparse(X)):
        X = _of_records(X)
    if not (X.ndim == 2 if is_frame(X) else nw.dependencies.is_into_dataframe(X)):
        return None
    require_few_columns(len(X.columns), "X")
    if not is_frame(X):
        from delm.tables.frames import to_pandas

        X = to_pandas(nw.from_native(X).to_arrow())
    if not len(X.columns):
        raise ValueError("X has 0 feature(s) while a minimum of 1 is required.")
    return X if is_dask_frame(X) else _expand_list_columns(X)


def as_table_or_array(X: Data) -> Any:
    """Return X as a pandas or Dask data frame if it is a table, and otherwise unchanged."""
    frame = as_frame(X)
    return X if frame is None else frame


def _expand_list_columns(frame: "pd.DataFrame") -> "pd.DataFrame":
    """Expand each column of lists, such as embeddings, into one column per entry."""
    objects = [i for i, dtype in enumerate(frame.dtypes) if dtype == np.dtype(object)]
    firsts = {i: frame.iloc[:100, i].dropna().tolist()[:1] for i in objects}
    for i, first in reversed(firsts.items()):
        if first and isinstance(first[0], list | np.ndarray):
            import pandas as pd

            name, column = frame.columns[i], frame.iloc[:, i]
            widths = column.dropna().map(np.size)
            if widths.nunique() > 1:
                raise ValueError(
                    f"The lists in column {name!r} differ in length. Drop or pad them."
                )
            rows = [row if np.ndim(row) else [np.nan] * widths.iloc[0] for row in column]
            entries = pd.DataFrame(np.array(rows), frame.index).add_prefix(f"{name}_")
            frame = pd.concat([frame.iloc[:, :i], entries, frame.iloc[:, i + 1 :]], axis=1)
    return frame


def check_record_keys(X: Data, names: list[ColumnName]) -> None:
    """If X is a list of dicts, check that each has all the keys `names`, spelt the same way."""
    if names and is_records(X):
        for keys in dict.fromkeys(map(tuple, X)):
            places = find_columns(list(names), keys)
            if None in places or len(set(keys) & set(X[0])) < len(names):
                raise ValueError(
                    f"A record has the keys {list(keys)}, and each must have {list(names)}, spelt "
                    "alike. Give None for a missing value."
                )


def _of_records(X: Any) -> "pd.DataFrame":
    """Build a data frame from a dict of columns, a dict of one row, or a list of row dicts."""
    import pandas as pd

    is_one_row = not is_records(X) and not all(map(np.ndim, X.values()))
    return pd.DataFrame([X] if is_one_row else X)


def as_features(X: Data, any_type: bool = False) -> Any:
    """Convert X to an array of two or more dimensions, which must be numeric unless `any_type`."""
    if is_pandas(X) and X.ndim == 2:
        X = _numeric_frame(X)
    X = as_array(X)
    if X.ndim < 2:
        raise ValueError(
            f"Expected a 2D array of rows, but X has shape {X.shape}. Reshape your data with "
            "X.reshape(-1, 1) if it is one column, or X.reshape(1, -1) if it is one row."
        )
    if X.dtype.kind == "c":
        raise ValueError(_COMPLEX)
    if X.dtype.kind not in "biufO" and not any_type:
        raise ValueError(f"X must hold numbers, not {X.dtype}. Pass text in a data frame.")
    if np.isnan(X.shape[1:]).any():
        X = with_known_shape(X)
    if prod(X.shape[1:]) == 0:
        raise ValueError(f"X has 0 feature(s) (shape={X.shape}) while a minimum of 1 is required.")
    is_objects = X.dtype.kind == "O" and not isinstance(X, Packed)
    return X.astype(np.float64) if is_objects and not any_type else X


def _numeric_frame(frame: "pd.DataFrame") -> "pd.DataFrame | np.ndarray":
    frame = frame.infer_objects()
    others = frame.select_dtypes(exclude=["number", "bool"]).columns
    if len(others):
        raise ValueError(f"X must hold numbers, but the columns {list(others)} do not. Drop them.")
    if frame.dtypes.nunique() == 1 and isinstance(frame.dtypes.iloc[0], np.dtype):
        return frame
    return frame.to_numpy(dtype=np.float64, na_value=np.nan)


def as_labels(y: Data) -> Any:
    y = as_array(y)
    if y.ndim == 2 and y.shape[1] == 1:
        from sklearn.exceptions import DataConversionWarning  # workers need not import it

        warnings.warn(
            "A column-vector y was passed when a 1d array was expected. Pass y[:, 0].",
            DataConversionWarning,
            stacklevel=2,
        )
        y = as_sliceable(y)[:, 0]
    if y.ndim != 1:
        raise ValueError(
            f"y should be a 1d array with one label per row, but has shape {y.shape}. "
            "If it is one-hot, pass y.argmax(axis=1)."
        )
    return y


def as_targets(y: Data) -> Any:
    y = as_array(y)
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(f"y must have shape (n_rows,) or (n_rows, n_targets), not {y.shape}.")
    if y.dtype.kind == "c":
        raise ValueError(_COMPLEX)
    if y.dtype.kind not in "biufO":
        raise ValueError(
            f"A regressor's y must hold real numbers, not {y.dtype}. {_USE_CLASSIFIER}"
        )
    return y


def infer_task(y: Data) -> Task:
    """Return "regression" if y holds floats or several columns, and else "classification"."""
    y = as_array(y)
    return "regression" if y.dtype.kind == "f" or prod(y.shape[1:]) > 1 else "classification"


def as_y(y: Data | None, task: Task) -> Any:
    if task is None:
        return None
    return as_labels(y) if task == "classification" else as_targets(y)


def open_columns(
    arrays: Mapping[str, Data | None], open_column: OpenColumn, suffix: str = ""
) -> Columns:
    """Build a source from arrays keyed by `Block` field, skipping None and checking lengths."""
    columns = {}
    for field, array in arrays.items():
        if array is not None:
            name, array = _USER_NAMES[field] + suffix, as_array(array)
            if array.ndim == 0:
                raise ValueError(f"{name} must have one entry per row, but is a scalar.")
            columns[field] = open_column(array, name)
    lengths = {_USER_NAMES[field] + suffix: column.shape[0] for field, column in columns.items()}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{name} has {length} rows" for name, length in lengths.items())
        raise ValueError(f"Found inconsistent numbers of samples: {counts}. They must be equal.")
    return Columns(columns)


def open_rows(
    X: Data,
    y: Data | None,
    sample_weight: Data | None,
    open_column: OpenColumn,
    suffix: str = "",
    keys: Data | None = None,
    groups: Data | None = None,
) -> Dataset:
    """Build the dataset for a fit or a score. Every value is checked as it is read."""
    arrays = {"X": X, "y": y, "weights": sample_weight, "keys": keys, "groups": groups}
    source = open_columns(arrays, open_column, suffix)
    if source.n_rows == 0:
        raise ValueError(
            f"X{suffix} has no rows: 0 sample(s) (shape={source.columns['X'].shape}) while a "
            "minimum of 1 is required. Check any filter or slice that made it."
        )
    if sample_weight is not None and len(source.columns["weights"].shape) != 1:
        shape = source.columns["weights"].shape
        raise ValueError(f"sample_weight must have one number per row, but has shape {shape}.")
    return Dataset(source, (partial(check_block, suffix=suffix),))


def in_memory_column(array: Data, name: str) -> Column:
    """Wrap a small array as a `Column` in memory, so that `read_whole` can read it."""
    return MemoryColumn(to_numpy(array))


def read_whole(dataset: Dataset) -> Block:
    """Return all the raw rows of an in-memory dataset, as one block.

    The functions added with `Dataset.then`, such as checks and layers, are not applied.
    """
    span = dataset.source.span(0, dataset.n_rows, dataset.n_rows)
    (block,) = span.read(*(item.value for item in span.inputs))
    return block


def rows_in_memory(block: Block) -> Dataset:
    return Dataset(Columns({name: MemoryColumn(array) for name, array in block.arrays().items()}))


def check_features(X: np.ndarray, start: int, name: str = "X") -> np.ndarray:
    """Flatten each row of X, and raise an error if any value is NaN or infinite."""
    X = X.reshape(len(X), prod(X.shape[1:]))
    if X.dtype.kind == "O":
        X = X.astype(np.float64)
    _require_finite(X, name, start)
    return X


def check_block(block: Block, suffix: str) -> Block:
    """Check that a block's values are finite and its weights not negative. Drop zero weights."""
    block = replace(block, X=check_features(block.X, block.start, f"X{suffix}"))
    if block.y is not None:
        _require_finite(block.y, f"y{suffix}", block.start)
    if block.weights is None:
        return block
    weights = block.weights.astype(np.float64, copy=False)
    _require_finite(weights, "sample_weight", block.start)
    if weights.min() < 0:
        raise ValueError(
            f"sample_weight is negative at row {block.start + weights.argmin()}. "
            "Weights must be zero or more."
        )
    return replace(block, weights=weights).where(weights > 0)


def require_weight(total: float) -> None:
    if total == 0:
        raise ValueError("Every sample_weight is zero. At least one row must have weight.")


def numeric_targets(block: Block) -> Block:
    """Convert a block's y to a float64 matrix, with one column per target."""
    try:
        y = block.y.astype(np.float64, copy=False)
    except ValueError as error:
        raise ValueError(f"A regressor's y must hold numbers: {error}. {_USE_CLASSIFIER}") from None
    if block.y.dtype.kind == "O" and not np.isfinite(y).all():
        raise ValueError("Input y contains infinity or NaN. Convert it to float to find the row.")
    return replace(block, y=y[:, None] if y.ndim == 1 else y)


def _require_finite(array: np.ndarray, name: str, start: int) -> None:
    if array.dtype.kind in "fmM":
        present = np.isfinite(array)
    elif array.dtype.kind == "O":
        if set(map(type, array.flat)) <= {str}:  # fast path for string labels
            return
        present = np.fromiter(map(_is_present, array.flat), bool, array.size)
    else:
        return
    if not present.all():
        index = np.unravel_index(present.argmin(), array.shape)
        what = "infinity" if array.dtype.kind == "f" and np.isinf(array[index]) else "NaN"
        place = f"row {start + index[0]}" + "".join(f", column {j}" for j in index[1:])
        raise ValueError(
            f"Input {name} contains {what} at {place} (counting from 0). "
            "Drop such rows, or fill the values in"
            + (", as missing='impute' does." if (name[0], what) == ("X", "NaN") else ".")
        )


def _is_present(value: object) -> bool:
    # NaN differs from itself, and pandas' NA compares as neither True nor False.
    same = value == value
    return value is not None and isinstance(same, bool | np.bool_) and bool(same)
