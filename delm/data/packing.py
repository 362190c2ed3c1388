"""The CF conventions, by which xarray packs numbers and marks missing ones."""

import base64
import struct
from typing import Any

import dask.array as da
import numpy as np
import zarr

from delm.data.zarr_arrays import lazy_zarr


def unpacked(array: zarr.Array) -> zarr.Array | da.Array:
    """The values that xarray would give, lazily; or the array itself, if those are its own."""
    attributes: dict[str, Any] = dict(array.attrs)
    if array.dtype.kind not in "iuf" or not array.ndim:
        return array
    marks = [attributes.get("_FillValue"), *np.ravel(attributes.get("missing_value", []))]
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes:
        marks.append(array.fill_value)
    marks = [mark for mark in map(_number, marks) if mark is not None and not np.isnan(mark)]
    scale, offset = attributes.get("scale_factor", 1), attributes.get("add_offset", 0)
    if not marks and (scale, offset) == (1, 0):
        return array
    dtype = np.dtype(np.float32 if array.dtype == np.float32 else np.float64)
    return lazy_zarr(array).map_blocks(
        _unpack, marks, scale, offset, dtype, meta=np.empty((0,) * array.ndim, dtype)
    )


def _number(mark: Any) -> Any:
    if not isinstance(mark, str):
        return mark
    try:
        return float(mark)
    except ValueError:  # in zarr format 3, xarray writes a float's bytes
        return struct.unpack("<d", base64.b64decode(mark))[0]


def _unpack(
    packed: np.ndarray, marks: list[Any], scale: float, offset: float, dtype: np.dtype
) -> np.ndarray:
    values = packed.astype(dtype) * scale + offset
    values[np.isin(packed, np.array(marks, packed.dtype if packed.dtype.kind == "f" else None))] = (
        np.nan
    )
    return values
