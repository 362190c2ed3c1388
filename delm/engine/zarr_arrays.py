"""Reading and creating zarr arrays, with the traps of each closed."""

import os
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

import dask.array as da
import fsspec
import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import FsspecStore, LocalStore, WrapperStore, ZipStore

from delm.engine.calls import Span
from delm.engine.columns import READ_BYTES, bytes_per_row, to_numpy

# The attribute that marks a group or array as written by delm, which leaves out no chunk.
MARK = "delm"
# Dask arrays with this name read a zarr array and do nothing else.
ZARR_PREFIX = "from-zarr-"
_LARGEST_READ = 128 * 2**20


class StrictStore(WrapperStore):
    """Makes a missing chunk an error. zarr would read it as zeros."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        value = await self._store.get(key, prototype, byte_range)
        if value is None:
            raise FileNotFoundError(f"the chunk {key} is missing")
        return value


def open_store(url: str, storage_options: dict[str, Any] | None = None) -> Store:
    filesystem, path = fsspec.url_to_fs(url, **(storage_options or {}))
    if is_local(filesystem):
        return LocalStore(path)
    return FsspecStore.from_mapper(filesystem.get_mapper(path))


def is_local(filesystem: fsspec.AbstractFileSystem) -> bool:
    return "local" in filesystem.protocol


def for_reading(array: zarr.Array) -> zarr.Array:
    """The same array, safe to send to a worker, and checked for gaps if delm wrote it."""
    store = array.store
    if isinstance(store, StrictStore):
        return array
    if isinstance(store, ZipStore) and not store.read_only:
        raise ValueError(
            f"{store} is open for writing, and a worker that reopened it could truncate it. "
            "Close it, and open it again with mode='r'."
        )
    if isinstance(store, LocalStore):
        store = LocalStore(os.path.abspath(store.root), read_only=True)
    if MARK in array.attrs:
        store = StrictStore(store)
    return zarr.Array(zarr.AsyncArray(array.metadata, zarr.storage.StorePath(store, array.path)))


def for_writing(array: zarr.Array) -> zarr.Array:
    """The same array, set to write chunks of zeros too. A store does not remember that."""
    return array.with_config({"write_empty_chunks": True})


def create_array(
    store: Store, name: str, shape: tuple[int, ...], dtype: np.dtype, chunk_rows: int | None = None
) -> zarr.Array:
    """An empty array of whole-row chunks, compressed and checksummed."""
    chunk_rows = chunk_rows or max(1, READ_BYTES // bytes_per_row(shape, dtype))
    return zarr.create_array(
        store,
        name=name or None,
        shape=shape,
        dtype=str if dtype.kind in "OUT" else dtype,
        chunks=tuple(max(1, size) for size in (min(chunk_rows, shape[0]), *shape[1:])),
        compressors=[BloscCodec(cname="lz4"), Crc32cCodec()],
        attributes={MARK: {}},
        config={"write_empty_chunks": True},
        zarr_format=3,
    )


def is_reachable(array: zarr.Array) -> bool:
    """Whether this process sees the array. If not, its writes would land on the wrong disk."""
    try:
        store = array.store._store if isinstance(array.store, StrictStore) else array.store
        store = store if store.read_only else store.with_read_only(True)
        zarr.open_array(store, path=array.path, mode="r")
    except FileNotFoundError:
        return False
    except NotImplementedError:  # a kind of store that cannot be asked
        pass
    return True


def _is_uniform(values: np.ndarray) -> bool:
    flat = values.reshape(-1)
    return bool(flat.size) and all(
        ((part == flat[0]) | (part != part)).all() for part in (flat[::997], flat)
    )


def read(array: zarr.Array, selection: Any) -> np.ndarray:
    try:
        values = to_numpy(array[selection])
        # A store that is out of reach reads as all fill value, so that is when to look for it.
        is_blank = not isinstance(array.store, StrictStore) and _is_uniform(values)
        if is_blank and not is_reachable(array):
            raise FileNotFoundError("it is not there")
        return values
    except (OSError, ValueError, RuntimeError) as error:
        rows = selection[0] if isinstance(selection, tuple) else selection
        start, stop, _ = rows.indices(array.shape[0])
        raise OSError(
            f"Could not read rows {start} to {stop - 1} of "
            f"{str(array.store_path).removeprefix('wrapping-')}: {error}. Check that this process "
            "can reach the store. If it is damaged, restore it or write it again."
        ) from error


class ZarrColumn:
    """Each task reads its own rows, so none pass through the driver or the scheduler."""

    travels = False

    def __init__(self, array: zarr.Array) -> None:
        self.array = for_reading(array)
        self.shape = array.shape
        self.dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype
        self.chunk_rows = 1
        if array.ndim:
            row_bytes, height = bytes_per_row(self.shape, self.dtype), array.chunks[0]
            rows = height * max(1, READ_BYTES // (height * row_bytes))
            if any(np.less(array.chunks[1:], array.shape[1:])):
                # A band of column chunks can be the whole array. Decoding twice is the lesser evil.
                rows = min(rows, _LARGEST_READ // row_bytes)
            self.chunk_rows = max(1, min(rows, self.shape[0]))

    def span(self, start: int, stop: int) -> Span:
        return Span(partial(_read_rows, self.array, start, stop, self.chunk_rows))


def _read_rows(array: zarr.Array, start: int, stop: int, chunk_rows: int) -> Iterator[np.ndarray]:
    for edge in range(start - start % chunk_rows, stop, chunk_rows):
        yield read(array, slice(max(edge, start), min(edge + chunk_rows, stop)))


def lazy_zarr(array: zarr.Array, heights: tuple[int, ...] | None = None) -> da.Array:
    """A Dask array of whole rows. Its name is new, because the store may have been rewritten."""
    column = ZarrColumn(array)
    return da.from_array(
        column.array,
        chunks=(heights or column.chunk_rows, *column.shape[1:]),
        name=ZARR_PREFIX + uuid.uuid4().hex,
        getitem=_get_rows,
        fancy=False,
        meta=np.empty((0,) * array.ndim, column.dtype),
    )


def _get_rows(array: zarr.Array, selection: Any, *_: Any, **__: Any) -> np.ndarray:
    return read(array, selection)
