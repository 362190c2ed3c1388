"""The model format: JSON for settings, zarr arrays for numbers, and no code.

A value is written as JSON if it is plain. Otherwise it becomes a one-key object that says what it
is: an "array" stored beside the JSON, text "values", "bytes", a "float" that is not finite,
a "tuple", a "dict", the "pairs" of a dict with any keys, or a "layer".
"""

from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store

from delm.engine.zarr_arrays import create_array, for_reading, read
from delm.layers import KINDS, Layer
from delm.storage.stores import Path, StorageOptions, mark_of, open_root, unfinished_mark, writing


def write_model(
    path: Path, contents: dict[str, Any], overwrite: bool, storage_options: StorageOptions
) -> None:
    with writing(path, "model", overwrite, storage_options) as store:
        root = zarr.create_group(store, attributes=unfinished_mark("model"))
        root.attrs["model"] = {
            name: _encode(value, name, store) for name, value in contents.items()
        }


def read_model(path: Path, storage_options: StorageOptions) -> dict[str, Any]:
    root = open_root(path, storage_options)
    if not isinstance(root, zarr.Group) or mark_of(root).get("kind") != "model":
        raise ValueError(f"{path} is not a delm model. If it is data, open it with open_dataset.")
    try:
        encoded: Any = root.attrs["model"]
        return {name: _decode(value, root) for name, value in encoded.items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise unreadable_model(path, error) from error


def unreadable_model(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"The model {path} is damaged, or needs a newer delm: {error!r}. "
        "Restore it, or upgrade delm."
    )


def _encode(value: Any, name: str, store: Store) -> Any:
    def each(values: Any) -> list[Any]:
        return [_encode(item, f"{name}.{i}", store) for i, item in enumerate(values)]

    def by_name(values: dict[str, Any]) -> dict[str, Any]:
        return {key: _encode(item, f"{name}.{key}", store) for key, item in values.items()}

    match value:
        case np.generic():
            return _encode(value.item(), name, store)
        case float() if not np.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return {"bytes": value.hex()}
        case list() | range():
            return each(value)
        case tuple():
            return {"tuple": each(value)}
        case dict() if all(isinstance(key, str) and key.isidentifier() for key in value):
            return {"dict": by_name(value)}
        case dict():
            return {"pairs": each(value.items())}
        case Layer():
            return {"layer": {"kind": value.kind, **by_name(value.settings() | value.arrays())}}
        case np.ndarray() if value.dtype.kind in "OUS":
            return {"values": {"dtype": value.dtype.str, "items": each(value)}}
        case np.ndarray():
            create_array(store, name, value.shape, value.dtype)[:] = value
            return {"array": name}
    raise TypeError(
        f"{name} holds a {type(value).__name__}, which cannot be saved without pickle. "
        "Use numbers, text or NumPy dates."
    )


def _decode(value: Any, root: zarr.Group) -> Any:
    def by_name(values: dict[Any, Any]) -> dict[str, Any]:
        return {key: _decode(item, root) for key, item in values.items()}

    match value:
        case list():
            return [_decode(item, root) for item in value]
        case {"float": text}:
            return float(text)
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"tuple": items}:
            return tuple(_decode(items, root))
        case {"dict": items}:
            return by_name(items)
        case {"pairs": items}:
            return dict(_decode(items, root))
        case {"layer": {"kind": kind, **fields}}:
            return KINDS[kind](**by_name(fields))
        case {"values": {"dtype": dtype, "items": items}}:
            return np.array(_decode(items, root), dtype)
        case {"array": name}:
            return read(_array(root, name), slice(None))
        case dict():
            raise ValueError(f"unknown entry {list(value)}")
    return value


def _array(root: zarr.Group, name: str) -> zarr.Array:
    # Format 3 only: format 2 can name a codec that unpickles.
    array = root[name]
    if not isinstance(array, zarr.Array) or array.metadata.zarr_format != 3:
        raise ValueError(f"{name} is not an array of zarr format 3")
    return for_reading(array)
