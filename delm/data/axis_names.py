"""Record the names along a row's axes (columns, targets, bands), and match new data to them."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from delm.data.coordinates import feature_order
from delm.data.kinds import column_names, columns_at, is_data_array
from delm.data.windows import channels_of
from delm.input_types import ColumnName, Data, Json
from delm.tables.names import has_names, matching_positions

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True)
class AxisNames:
    """For each axis of a row: its xarray dimension and its entries' names (None if unnamed)."""

    dimensions: list[Hashable]
    names: list[list[ColumnName] | None]

    @classmethod
    def of(cls, data: Data) -> Self | None:
        if is_data_array(data) and data.ndim > 2:
            axes, indexes = list(data.dims[1:]), data.indexes
            return cls(axes, [indexes[axis].tolist() if axis in indexes else None for axis in axes])
        if channels := channels_of(data):
            return cls([None, None], [None, channels])
        names = column_names(data)
        return cls([None], [names]) if names is not None and len(names) > 1 else None

    @property
    def columns(self) -> list[ColumnName] | None:
        return self.names[0] if len(self.names) == 1 else None

    def stored(self) -> Json:
        return {"dimensions": self.dimensions, "names": self.names}

    def matched(self, data: Any, name: str) -> Any:
        """Reorder the axes and columns of `data` to match these names, if `data` has names."""
        if self.columns is not None:
            places = matching_positions(self.columns, column_names(data), name)
            return data if places is None else columns_at(data, places)
        if (channels := channels_of(data)) and len(self.names) == 2 and self.names[1]:
            places = matching_positions(self.names[1], channels, name)
            return data if places is None else data[:, :, places]
        if not is_data_array(data) or set(data.dims[1:]) != set(self.dimensions):
            return data
        data = data.transpose(data.dims[0], *self.dimensions)
        for dimension, wanted in zip(self.dimensions, self.names, strict=True):
            if wanted and dimension in data.indexes:
                data = in_feature_order(data, dimension, wanted)
        return data


def in_feature_order(
    array: "xr.DataArray", dimension: Hashable, wanted: list[ColumnName]
) -> "xr.DataArray":
    """Reorder a DataArray along `dimension` to match `wanted`, the labels seen during fit."""
    if (found := array.indexes[dimension].tolist()) == wanted:
        return array
    if has_names(wanted) or has_names(found) or dimension == "band":
        places: Any = matching_positions(list(map(str, wanted)), list(map(str, found)), "X")
    else:
        places = feature_order(wanted, found, dimension)
    return array if places is None else array.isel({dimension: places})
