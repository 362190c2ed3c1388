"""Lining xarray's objects up by their coordinates, to fit, score, weigh and split."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from delm.compat import is_in_memory

_FLOAT32_ROUNDING = 2.0**-23


def declared_gaps(array: Any) -> list[Any]:
    """List the numbers that a DataArray declares to be missing, as rioxarray leaves them."""
    declared = (array.attrs.get(name, ()) for name in ("_FillValue", "missing_value"))
    marks = [mark for each in declared for mark in np.ravel(each) if mark == mark]
    return marks if array.dtype.kind in "iuf" else []


def with_gaps(array: Any) -> Any:
    """Make NaN of the values that a DataArray declares to be missing."""
    if not (marks := declared_gaps(array)):
        return array
    array = array if is_in_memory(array) else array.chunk()
    is_gap = array.isin(np.array(marks, array.dtype if array.dtype.kind == "f" else None))
    return array.where(~is_gap).drop_attrs(deep=False)


def as_layer(array: Any) -> Any:
    """Drop the one band of a raster of labels or weights."""
    return array.squeeze("band", drop=True) if array.sizes.get("band") == 1 else array


def bounds_of(dataset: Any) -> set[Any]:
    """Name the variables that hold the edges of a coordinate's cells."""
    described = (each.attrs | each.encoding for each in dataset.variables.values())
    return {each[key] for each in described for key in ("bounds", "climatology") if key in each}


def places_in(found: Any, wanted: Any) -> np.ndarray:
    """Give the place of each wanted label in a unique pandas index, or −1 if it has none."""
    if found.nlevels != wanted.nlevels:
        return np.full(len(wanted), -1)
    if found.nlevels == 1:
        return np.asarray(_rounded_to(found, wanted).get_indexer(wanted))
    if set(found.names) != set(wanted.names):
        return np.full(len(wanted), -1)
    found = found.reorder_levels(wanted.names)
    levels = list(map(_rounded_to, found.levels, wanted.levels))
    return np.asarray(found.set_levels(levels).get_indexer(wanted))


def _rounded_to(found: Any, wanted: Any) -> Any:
    """Replace each number by the wanted one from which it differs only by float32's rounding."""
    if {found.dtype.kind, wanted.dtype.kind} - set("iuf") or not len(wanted):
        return found
    if "f" not in (found.dtype.kind, wanted.dtype.kind):
        return found
    values, known = found.astype(float), wanted.astype(float).unique().sort_values()
    nearest = known[known.get_indexer(values, "nearest")]
    # Never so far that a neighbour would be as near.
    reach = np.minimum(_FLOAT32_ROUNDING * abs(values), np.diff(known).min(initial=np.inf) / 4)
    rounded = nearest.where(abs(nearest - values) <= reach, values)
    return rounded if rounded.is_unique else found


def along(data: Any, indexes: Mapping[Any, Any], name: str) -> tuple[Any, dict[Any, np.ndarray]]:
    """Put a DataArray on these indexes, with NaN where it has no value. Also mark those places."""
    lacking = {}
    for dimension, wanted in indexes.items():
        if dimension not in data.dims and wanted.nlevels > 1 and set(wanted.names) <= {*data.dims}:
            data = data.stack({dimension: list(wanted.names)})
        if (own := data.indexes.get(dimension)) is None or (
            own.names == wanted.names and own.equals(wanted)
        ):
            continue
        places = places_in(own, wanted) if own.is_unique else np.array([-1])
        if (places < 0).all():
            raise ValueError(
                f"X and {name} have different coordinates along {dimension!r}. Give them the same, "
                "as with .reindex_like or .assign_coords."
            )
        data = data.drop_vars({dimension, *own.names} & {*data.coords}).isel({dimension: places})
        if (places < 0).any():
            lacking[dimension] = places < 0
            data = data if is_in_memory(data) else data.chunk()
            data = data.where(type(data)(places >= 0, dims=dimension))
    return data, lacking


def feature_order(wanted: list[Any], found: list[Any], dimension: Any) -> np.ndarray:
    """Give the places of the features along a coordinate of numbers or times.

    Other positions, such as another year's dates, are taken in the order of size that those at fit
    had. Numbers of which only some are the same are refused, since any of them could be meant.
    """
    import pandas as pd

    places = places_in(pd.Index(found), pd.Index(wanted))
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
