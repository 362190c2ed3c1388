"""Decode arrays that use the CF conventions of NetCDF and xarray: scale, offset, fill value."""

import base64
import struct
import warnings
from typing import Any

import dask.array as da
import numpy as np
import zarr

from delm.data.zarr_arrays import lazy_zarr
from delm.input_types import Json

_FILL_ATTRIBUTES = ("_FillValue", "missing_value")


def packing_of(attributes: Json, dtype: np.dtype) -> Json:
    """Return the CF attributes, such as scale_factor, that change how an array's values decode."""
    names = (
        (*_FILL_ATTRIBUTES, "scale_factor", "add_offset", "_Unsigned")
        if dtype.kind in "iuf"
        else ()
    )
    found = {name: attributes[name] for name in names if attributes.get(name) is not None}
    found |= {
        name: list(map(_parse_fill_value, np.ravel(found[name])))
        for name in _FILL_ATTRIBUTES
        if name in found
    }
    neutral = {"scale_factor": 1, "add_offset": 0} | dict.fromkeys(_FILL_ATTRIBUTES, np.nan)
    return {
        k: v
        for k, v in found.items()
        if not all(str(x) == "nan" or x == neutral.get(k) for x in np.ravel(v))
    }


def _parse_fill_value(mark: object) -> object:
    if not isinstance(mark, str):
        return mark
    try:
        return float(mark)
    except ValueError:  # in zarr format 3, xarray writes a float's bytes
        return struct.unpack("<d", base64.b64decode(mark))[0]


def decoded(values: np.ndarray, attributes: Json) -> np.ndarray:
    """Decode values as xarray does. Numbers become float64, unless they were float32."""
    import xarray as xr

    def plain(name: str, value: Any) -> object:
        value = np.asarray(
            value, values.dtype if name in _FILL_ATTRIBUTES and values.dtype.kind == "f" else None
        )
        value = value.astype(str) if value.dtype.kind == "S" else value
        return value if value.size > 1 else value.ravel()[0]

    axes = list(map(str, range(values.ndim)))
    attributes = {k: plain(k, v) for k, v in attributes.items()}
    packed = xr.Dataset({"values": (axes, values, attributes)})
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        found = xr.decode_cf(packed, decode_timedelta=False)["values"].to_numpy()
    if found.dtype.kind not in "iuf":
        return found
    return found.astype(np.float32 if values.dtype == np.float32 else np.float64)


def unpacked(array: zarr.Array) -> zarr.Array | da.Array:
    """Return a zarr array's CF-decoded values lazily, or the array itself if it needs none."""
    attributes: Json = dict(array.attrs)
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes:
        attributes.setdefault("_FillValue", array.fill_value)
    if not array.ndim or not (packing := packing_of(attributes, array.dtype)):
        return array
    meta = np.empty((0,) * array.ndim, np.float32 if array.dtype == np.float32 else np.float64)
    return lazy_zarr(array).map_blocks(decoded, packing, meta=meta)
