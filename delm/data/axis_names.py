"""The names along a row's axes, such as columns, targets or bands, and matching data to them."""

from dataclasses import dataclass
from typing import Any, Self

from delm.data.coordinates import feature_order
from delm.data.kinds import column_names, columns_at, is_data_array
from delm.data.windows import channels_of
from delm.tables.names import has_names, places_of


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
        if channels := channels_of(data):
            return cls([None, None], [None, channels])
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
            return data if places is None else columns_at(data, places)
        if (channels := channels_of(data)) and len(self.names) == 2 and self.names[1]:
            places = places_of(self.names[1], channels, name)
            return data if places is None else data[:, :, places]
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
