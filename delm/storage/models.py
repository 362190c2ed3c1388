"""The model format: JSON for settings, zarr arrays for numbers, and no code."""

from functools import partial
from typing import Any

import numpy as np
import zarr

from delm.engine.zarr_arrays import create_array, for_reading, read
from delm.storage.encoding import decode, encode
from delm.storage.stores import Path, StorageOptions, mark_of, open_root, unfinished_mark, writing


def write_model(
    path: Path, contents: dict[str, Any], overwrite: bool, storage_options: StorageOptions
) -> None:
    with writing(path, "model", overwrite, storage_options) as store:
        root = zarr.create_group(store, attributes=unfinished_mark("model"))

        def put(name: str, array: np.ndarray) -> None:
            create_array(store, name, array.shape, array.dtype)[:] = array

        root.attrs["model"] = {name: encode(value, name, put) for name, value in contents.items()}


def read_model(path: Path, storage_options: StorageOptions) -> dict[str, Any]:
    root = open_root(path, storage_options)
    if not isinstance(root, zarr.Group) or mark_of(root).get("kind") != "model":
        raise ValueError(f"{path} is not a delm model. If it is data, open it with open_dataset.")
    try:
        encoded: Any = root.attrs["model"]
        return {name: decode(value, partial(_array, root)) for name, value in encoded.items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise unreadable_model(path, error) from error


def unreadable_model(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"The model {path} is damaged, or needs a newer delm: {error!r}. "
        "Restore it, or upgrade delm."
    )


def _array(root: zarr.Group, name: str) -> np.ndarray:
    # Format 3 only: format 2 can name a codec that unpickles.
    array = root[name]
    if not isinstance(array, zarr.Array) or array.metadata.zarr_format != 3:
        raise ValueError(f"{name} is not an array of zarr format 3")
    return read(for_reading(array), slice(None))
