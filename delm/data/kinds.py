"""Recognise the kinds of array and data frame that users pass, and select rows or columns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import dask
import dask.array as da
import narwhals as nw
import numpy as np
import zarr

from delm.input_types import ColumnName, Data, Frame

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd
    import pyarrow.dataset
    import xarray as xr


class NamedArray(da.Array):
    """A 2D Dask array with column names, which are kept when rows are selected."""

    column_names: list[ColumnName]

    @classmethod
    def of(cls, array: da.Array, names: Sequence[ColumnName]) -> Self:
        named = cls(array.dask, array.name, array.chunks, meta=np.empty((0, 0), array.dtype))
        named.column_names = list(names)
        return named

    def __getitem__(self, index: object) -> da.Array:
        taken = super().__getitem__(index)
        rows, *columns = index if isinstance(index, tuple) and index else (index,)
        keeps_columns = all(
            each is ... or (isinstance(each, slice) and each == slice(None)) for each in columns
        )
        is_matrix = rows is not None and taken.ndim == 2
        return self.of(taken, self.column_names) if keeps_columns and is_matrix else taken

    def __reduce__(self) -> tuple[object, ...]:
        return type(self).of, (da.Array(*super().__reduce__()[1]), self.column_names)


def is_dask_frame(data: object) -> "TypeGuard[dd.DataFrame | dd.Series]":
    return dask.is_dask_collection(data) and hasattr(data, "to_dask_array")


def is_pandas(data: object) -> "TypeGuard[pd.DataFrame | pd.Series]":
    return hasattr(data, "iloc") and not is_dask_frame(data)


def is_frame(data: object) -> TypeGuard[Frame]:
    return hasattr(data, "iloc") or is_dask_frame(data)


def is_data_array(data: object) -> "TypeGuard[xr.DataArray]":
    return hasattr(data, "dims") and hasattr(data, "variable")


def is_dataset(data: object) -> "TypeGuard[xr.Dataset]":
    return hasattr(data, "dims") and hasattr(data, "data_vars")


def is_hdf5(data: object) -> bool:
    return type(data).__module__.startswith("h5py") and hasattr(data, "shape")


def is_arrow_dataset(data: object) -> "TypeGuard[pyarrow.dataset.Dataset]":
    return hasattr(type(data), "get_fragments") and hasattr(type(data), "scanner")


def is_lazy_query(data: object) -> bool:
    """Check whether `data` is a polars LazyFrame or an Arrow dataset."""
    return nw.dependencies.is_polars_lazyframe(data) or is_arrow_dataset(data)


def is_lazy(data: object) -> bool:
    """Check whether `data` is a zarr array, a Dask collection or a lazy polars or Arrow query."""
    return isinstance(data, zarr.Array) or dask.is_dask_collection(data) or is_lazy_query(data)


def is_records(data: object) -> TypeGuard[Sequence[Mapping]]:
    """Check whether `data` is a list of dicts, one for each row."""
    return isinstance(data, list | tuple) and len(data) > 0 and isinstance(data[0], Mapping)


def dask_array_of(data: object) -> da.Array | None:
    """Return `data` if it is a Dask array, the Dask array inside a DataArray, or else None."""
    array = data.data if is_data_array(data) and data.chunks else data
    return array if isinstance(array, da.Array) else None


def column_names(data: Any) -> list[Any] | None:
    """Return the column names of a table, query, `NamedArray` or 2D DataArray, or else None."""
    if is_data_array(data):
        has_names = data.ndim == 2 and data.dims[1] in data.indexes
        return data.indexes[data.dims[1]].tolist() if has_names else None
    if is_lazy_query(data):
        return list(data.schema.names if is_arrow_dataset(data) else data.collect_schema())
    if is_frame(data):
        return list(data.columns) if data.ndim == 2 else None
    if is_records(data) or type(data) is dict:
        return list(data[0] if is_records(data) else data)
    names = getattr(data, "column_names", getattr(data, "columns", None))
    return None if names is None else list(names)


def rows_at(data: Any, rows: slice | np.ndarray) -> Any:
    """Select rows of a pandas object or an array, by position."""
    return getattr(data, "iloc", data)[rows]


def columns_at(data: Any, places: int | list[int]) -> Any:
    """Select one or several columns of a table or a matrix, by position."""
    if is_dask_frame(data):
        names = data.columns[places]
        return with_lengths(data[names if np.ndim(places) == 0 else list(names)], lengths_of(data))
    if is_pandas(data):
        return data.iloc[:, places]
    if isinstance(data, NamedArray) and isinstance(places, list):
        return NamedArray.of(data[:, places], [data.column_names[i] for i in places])
    if nw.dependencies.is_into_dataframe(data):
        return nw.from_native(data).to_pandas().iloc[:, places]
    return data[:, places]


def lengths_of(frame: object) -> list[int] | None:
    """Return a Dask frame's partition lengths as recorded by `with_lengths`, or else None."""
    return vars(frame).get("partition_lengths")


def with_lengths(frame: Frame, lengths: Sequence[int] | None) -> Any:
    """Return a copy of a Dask frame that records its partition lengths, which Dask does not."""
    noted = frame.copy()
    vars(noted)["partition_lengths"] = lengths and list(lengths)
    return noted


def as_dask_column(values: np.ndarray, classes: Iterable[object]) -> Data:
    """Convert text labels to the string dtype, which Dask cannot infer from an empty partition."""
    import pandas as pd

    is_text = values.dtype.kind in "OU" and all(isinstance(label, str) for label in classes)
    return pd.array(values, dtype="string") if is_text else values
