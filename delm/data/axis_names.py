"""The names along a row's axes, such as columns, targets or bands, and matching data to them."""

from dataclasses import dataclass
from typing import Any, Self

import dask.array as da
import narwhals as nw
import numpy as np

from delm.data.coordinates import feature_order
from delm.tables.names import has_names, places_of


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


def is_data_array(data: Any) -> bool:
    """Whether it is one of xarray's."""
    return hasattr(data, "dims") and hasattr(data, "variable")


def column_names(data: Any) -> list[Any] | None:
    """Those of a data frame, a stored numeric frame, or a matrix of xarray's."""
    if is_data_array(data):
        return _coordinate(data, data.dims[1]) if data.ndim == 2 else None
    if hasattr(data, "column_names"):  # as an Arrow table and a `NamedArray` have
        return list(data.column_names)
    return list(data.columns) if not is_lazy_query(data) and hasattr(data, "columns") else None


def is_lazy_query(data: Any) -> bool:
    """Whether it is a polars LazyFrame or an Arrow dataset."""
    return nw.dependencies.is_polars_lazyframe(data) or is_arrow_dataset(data)


def is_arrow_dataset(data: Any) -> bool:
    return hasattr(type(data), "get_fragments") and hasattr(type(data), "scanner")


def _coordinate(data: Any, dimension: Any) -> list[Any] | None:
    return data.indexes[dimension].tolist() if dimension in data.indexes else None


@dataclass(frozen=True)
class AxisNames:
    """For each axis of a row: its dimension, if xarray names it, and its entries' names."""

    dimensions: list[Any]
    names: list[list[Any] | None]

    @classmethod
    def of(cls, data: Any) -> Self | None:
        if is_data_array(data) and data.ndim > 2:
            return cls(list(data.dims[1:]), [_coordinate(data, each) for each in data.dims[1:]])
        names = column_names(data)
        return cls([None], [names]) if names is not None and len(names) > 1 else None

    @property
    def columns(self) -> list[Any] | None:
        return self.names[0] if len(self.names) == 1 else None

    def stored(self) -> dict[str, Any]:
        return {"dimensions": self.dimensions, "names": self.names}

    def matched(self, data: Any, name: str) -> Any:
        """Put the axes and entries of `data` in this order. Without names, it stays as it is."""
        if self.columns is not None:
            places = places_of(self.columns, column_names(data), name)
            return data if places is None else _columns_at(data, places)
        if not is_data_array(data) or set(data.dims[1:]) != set(self.dimensions):
            return data
        data = data.transpose(data.dims[0], *self.dimensions)
        for dimension, wanted in zip(self.dimensions, self.names, strict=True):
            if wanted and dimension in data.indexes:
                data = in_feature_order(data, dimension, wanted)
        return data


def in_feature_order(array: Any, dimension: Any, wanted: list[Any]) -> Any:
    """Put a DataArray's features along a dimension in the order that they had at fit."""
    if (found := array.indexes[dimension].tolist()) == wanted:
        return array
    if has_names(wanted) or has_names(found) or dimension == "band":
        places: Any = places_of(list(map(str, wanted)), list(map(str, found)), "X")
    else:
        places = feature_order(wanted, found, dimension)
    return array if places is None else array.isel({dimension: places})


def _columns_at(data: Any, places: list[int]) -> Any:
    if hasattr(data, "iloc"):
        return data.iloc[:, places]
    if isinstance(data, NamedArray):
        return NamedArray.of(data[:, places], [data.column_names[i] for i in places])
    return (
        data[:, places] if is_data_array(data) else nw.from_native(data).to_pandas().iloc[:, places]
    )
