"""Save and load models: JSON for settings and zarr arrays for numbers, with no pickled code."""

from math import prod
from typing import Any

import numpy as np
import zarr

from delm.data.zarr_arrays import create_array, for_reading, read
from delm.engine.executors import driver
from delm.engine.plan import require_memory
from delm.input_types import Json
from delm.storage.encoding import decode, encode
from delm.storage.stores import Path, StorageOptions, create_root, mark_of, open_root, writing


def write_model(
    path: Path, contents: Json, overwrite: bool, storage_options: StorageOptions
) -> None:
    with writing(path, "model", overwrite, storage_options) as draft:
        store = draft.store()
        root = create_root(store, "model")

        def put(name: str, array: np.ndarray) -> None:
            create_array(store, name, array.shape, array.dtype)[:] = array

        root.attrs["model"] = {name: encode(value, name, put) for name, value in contents.items()}


def read_model(path: Path, storage_options: StorageOptions) -> Json:
    root = open_root(path, storage_options)
    if not isinstance(root, zarr.Group) or mark_of(root).get("kind") != "model":
        raise ValueError(f"{path} is not a delm model. If it is data, open it with open_dataset.")
    try:
        encoded: Any = root.attrs["model"]
        arrays = {name: _array(root, name) for name in _array_names(encoded)}
        _check_fits_in_memory(path, list(arrays.values()))
        return {
            key: decode(value, lambda name: read(arrays[name], slice(None), is_fresh=True))
            for key, value in encoded.items()
        }
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise unreadable_model(path, error) from error


def unreadable_model(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"The model {path} is damaged, or needs a newer delm: {error!r}. "
        "Restore it, or upgrade delm."
    )


def _array_names(value: object) -> list[str]:
    if isinstance(value, dict) and isinstance(value.get("array"), str):
        return [value["array"]]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [name for item in items for name in _array_names(item)]


def _check_fits_in_memory(path: Path, arrays: list[zarr.Array]) -> None:
    """Raise an error, before allocating anything, if the arrays would not fit in memory."""
    chunk_bytes = max((prod(a.chunks) * a.dtype.itemsize for a in arrays), default=0)
    require_memory(
        sum(array.nbytes for array in arrays) + chunk_bytes,
        driver().memory,
        f"Loading {path}",
        "Use more memory. If the model cannot be that large, it is damaged: restore it.",
    )


def _array(root: zarr.Group, name: str) -> zarr.Array:
    # Format 3 only: format 2 can name a codec that unpickles.
    array = root[name]
    if not isinstance(array, zarr.Array) or array.metadata.zarr_format != 3:
        raise ValueError(f"{name} is not an array of zarr format 3")
    return for_reading(array)
