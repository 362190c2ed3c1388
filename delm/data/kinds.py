"""Telling apart the kinds of array and data frame that users pass, and selecting from them."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import dask
import dask.array as da
import narwhals as nw
import numpy as np
import zarr


class NamedArray(da.Array):
    """A Dask matrix that knows the names of its columns, and keeps them when rows are taken."""

    column_names: list[Any]

    @classmethod
    def of(cls, array: da.Array, names: list[Any]) -> Self:
        named = cls(array.dask, array.name, array.chunks, meta=np.empty((0, 0), array.dtype))
        named.column_names = names
        return named

    def __getitem__(self, index: Any) -> da.Array:
        taken = super().__getitem__(index)
        rows, *columns = index if isinstance(index, tuple) and index else (index,)
        keeps_columns = all(
            each is ... or (isinstance(each, slice) and each == slice(None)) for each in columns
        )
        is_matrix = rows is not None and taken.ndim == 2
        return self.of(taken, self.column_names) if keeps_columns and is_matrix else taken

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).of, (da.Array(*super().__reduce__()[1]), self.column_names)


def is_dask_frame(data: Any) -> bool:
    """Whether `data` is a Dask data frame or series."""
    return dask.is_dask_collection(data) and hasattr(data, "to_dask_array")


def is_pandas(data: Any) -> bool:
    """Whether `data` is a pandas data frame or series."""
    return hasattr(data, "iloc") and not is_dask_frame(data)


def is_frame(data: Any) -> bool:
    """Whether `data` is a data frame or series, of pandas or of Dask."""
    return hasattr(data, "iloc") or is_dask_frame(data)


def is_data_array(data: Any) -> bool:
    """Whether `data` is an xarray DataArray."""
    return hasattr(data, "dims") and hasattr(data, "variable")


def is_dataset(data: Any) -> bool:
    """Whether `data` is an xarray Dataset."""
    return hasattr(data, "dims") and hasattr(data, "data_vars")


def is_hdf5(data: Any) -> bool:
    return type(data).__module__.startswith("h5py") and hasattr(data, "shape")


def is_arrow_dataset(data: Any) -> bool:
    return hasattr(type(data), "get_fragments") and hasattr(type(data), "scanner")


def is_lazy_query(data: Any) -> bool:
    """Whether `data` is a polars LazyFrame or an Arrow dataset."""
    return nw.dependencies.is_polars_lazyframe(data) or is_arrow_dataset(data)


def is_lazy(data: Any) -> bool:
    """Whether the rows of `data` are read or computed only when they are asked for."""
    return isinstance(data, zarr.Array) or dask.is_dask_collection(data) or is_lazy_query(data)


def is_records(data: Any) -> bool:
    """Whether `data` is a list of dicts, one for each row."""
    return isinstance(data, list | tuple) and len(data) > 0 and isinstance(data[0], Mapping)


def dask_array_of(data: Any) -> da.Array | None:
    """Give `data` if it is a Dask array, or the one that a DataArray holds."""
    array = data.data if is_data_array(data) and data.chunks else data
    return array if isinstance(array, da.Array) else None


def column_names(data: Any) -> list[Any] | None:
    """Give the column names of a data frame, a query, a `NamedArray` or a matrix of xarray's."""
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


def rows_at(data: Any, rows: Any) -> Any:
    """Take rows of a pandas object or an array, by position."""
    return getattr(data, "iloc", data)[rows]


def columns_at(data: Any, places: int | list[int]) -> Any:
    """Take one column or several of a table or a matrix, by position."""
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


def lengths_of(frame: Any) -> list[int] | None:
    """Give the lengths of a Dask frame's partitions, if delm has noted them. Dask does not."""
    return vars(frame).get("partition_lengths")


def with_lengths(frame: Any, lengths: Sequence[int] | None) -> Any:
    """Give the same Dask frame, with a note of its partitions' lengths."""
    noted = frame.copy()
    vars(noted)["partition_lengths"] = lengths and list(lengths)
    return noted
