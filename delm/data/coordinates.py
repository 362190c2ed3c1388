"""Align xarray objects, such as X, y and the weights, by their coordinates."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from delm.compat import is_in_memory

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_FLOAT32_ROUNDING = 2.0**-23


def declared_fill_values(array: "xr.DataArray") -> list[np.generic]:
    """Return the fill values that a DataArray's attributes declare, as rioxarray's often do."""
    declared = (array.attrs.get(name, ()) for name in ("_FillValue", "missing_value"))
    marks = [mark for each in declared for mark in np.ravel(each) if mark == mark]
    return marks if array.dtype.kind in "iuf" else []


def mask_fill_values(array: "xr.DataArray") -> "xr.DataArray":
    """Replace a DataArray's declared fill values with NaN."""
    if not (marks := declared_fill_values(array)):
        return array
    array = array if is_in_memory(array) else array.chunk()
    is_gap = array.isin(np.array(marks, array.dtype if array.dtype.kind == "f" else None))
    return array.where(~is_gap).drop_attrs(deep=False)


def without_single_band(array: "xr.DataArray") -> "xr.DataArray":
    """Drop a "band" dimension of size 1, as in a raster of labels or weights."""
    return array.squeeze("band", drop=True) if array.sizes.get("band") == 1 else array


def cell_bounds_variables(dataset: "xr.Dataset") -> set[Hashable]:
    """Return the names of the variables that hold coordinate cell bounds, and so are not data."""
    described = (each.attrs | each.encoding for each in dataset.variables.values())
    return {each[key] for each in described for key in ("bounds", "climatology") if key in each}


def label_positions(found: "pd.Index", wanted: "pd.Index") -> np.ndarray:
    """Return the position of each `wanted` label in the unique index `found`, or −1 if absent."""
    if found.nlevels != wanted.nlevels:
        return np.full(len(wanted), -1)
    if found.nlevels == 1:
        return np.asarray(_rounded_to(found, wanted).get_indexer(wanted))
    if set(found.names) != set(wanted.names):
        return np.full(len(wanted), -1)
    found = found.reorder_levels(wanted.names)
    levels = list(map(_rounded_to, found.levels, wanted.levels))
    return np.asarray(found.set_levels(levels).get_indexer(wanted))


def _rounded_to(found: "pd.Index", wanted: "pd.Index") -> "pd.Index":
    """Snap each number in `found` to the `wanted` number within float32 rounding of it, if any."""
    if {found.dtype.kind, wanted.dtype.kind} - set("iuf") or not len(wanted):
        return found
    if "f" not in (found.dtype.kind, wanted.dtype.kind):
        return found
    values, known = found.astype(float), wanted.astype(float).unique().sort_values()
    nearest = known[known.get_indexer(values, "nearest")]
    # Cap the tolerance, so that a value can never be matched with a neighbouring label.
    tolerance = np.minimum(_FLOAT32_ROUNDING * abs(values), np.diff(known).min(initial=np.inf) / 4)
    rounded = nearest.where(abs(nearest - values) <= tolerance, values)
    return rounded if rounded.is_unique else found


def reindexed(
    data: "xr.DataArray", indexes: "Mapping[Hashable, pd.Index]", name: str
) -> "tuple[xr.DataArray, dict[Hashable, np.ndarray]]":
    """Reindex a DataArray, filling with NaN. Also return a mask of absent labels per dimension."""
    lacking = {}
    for dimension, wanted in indexes.items():
        if dimension not in data.dims and wanted.nlevels > 1 and set(wanted.names) <= {*data.dims}:
            data = data.stack({dimension: list(wanted.names)})
        own = data.indexes.get(dimension)
        if own is None or (own.names == wanted.names and own.equals(wanted)):
            continue
        places = label_positions(own, wanted) if own.is_unique else np.array([-1])
        if (places < 0).all():
            raise ValueError(
                f"X and {name} have different coordinates along {dimension!r}. Give them the same, "
                "as with .reindex_like or .assign_coords."
            )
        data = data.drop_vars({dimension, *own.names} & {*data.coords}).isel({dimension: places})
        if (places < 0).any():
            lacking[dimension] = places < 0
            data = data if is_in_memory(data) else data.chunk()
            data = data.where(type(data)(places >= 0, dims=[dimension]))
    return data, lacking


def feature_order(wanted: list, found: list, dimension: Hashable) -> np.ndarray:
    """Return the position in `found` of each numeric or time coordinate `wanted` from the fit.

    If the values differ, as another year's dates do, they are paired in sorted order. Raise an
    error if that pairing contradicts numbers that both lists share, since either could be meant.
    """
    import pandas as pd

    places = label_positions(pd.Index(found), pd.Index(wanted))
    if (places >= 0).all():
        return places
    if len(found) != len(wanted):
        raise ValueError(
            f"X has {len(found)} features along {dimension!r}, but the model is expecting "
            f"{len(wanted)}. Select those that it was fitted on."
        )
    by_size = np.argsort(found)[np.argsort(np.argsort(wanted))]
    if pd.Index(wanted).dtype.kind in "iuf" and ((places >= 0) & (places != by_size)).any():
        raise ValueError(
            f"The coordinate {dimension!r} has only some of its values at fit, and in other "
            f"places. Select those, or call .drop_vars({dimension!r}) to take it in order."
        )
    return np.asarray(by_size)
