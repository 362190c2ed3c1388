"""Read and create zarr arrays, detecting missing chunks and arrays replaced since opening."""

import os
import uuid
from collections.abc import Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING

import dask.array as da
import fsspec
import numpy as np
import zarr
from zarr.abc.store import ByteRequest, Store
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import FsspecStore, LocalStore, WrapperStore, ZipStore

from delm.data import relay
from delm.data.columns import READ_BYTES, bytes_per_row, to_numpy
from delm.data.retrying import OutOfReach, retrying
from delm.data.secrets import hiding_secrets
from delm.data.spans import Span
from delm.settings import is_on_worker

if TYPE_CHECKING:
    from zarr.core.buffer import Buffer, BufferPrototype

# The attribute that marks a group or array as written by delm, which always writes every chunk.
MARK = "delm"
# Dask arrays with this name read a zarr array and do nothing else.
ZARR_PREFIX = "from-zarr-"
# The attribute with an array's random id, which changes if the array is overwritten.
_IDENTITY = "delm-id"
_DEFINING_ATTRIBUTES = (_IDENTITY, "scale_factor", "add_offset")
_LARGEST_READ = 128 * 2**20


class StrictStore(WrapperStore):
    """A store wrapper that raises an error for a missing chunk, which zarr would read as zeros."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.inner = store

    async def get(
        self, key: str, prototype: "BufferPrototype", byte_range: ByteRequest | None = None
    ) -> "Buffer":
        return _required(key, await self.inner.get(key, prototype, byte_range))

    def get_sync(self, key: str, **options: object) -> "Buffer":
        return _required(key, self.inner.get_sync(key, **options))  # type: ignore[attr-defined]


def _required(key: str, value: "Buffer | None") -> "Buffer":
    if value is None:
        raise FileNotFoundError(f"the chunk {key} is missing")
    return value


def open_store(url: str, storage_options: Mapping[str, object] | None = None) -> Store:
    filesystem, path = fsspec.url_to_fs(url, **(storage_options or {}))
    if is_local(filesystem):
        return LocalStore(path)
    return FsspecStore.from_mapper(filesystem.get_mapper(path))


def default_chunk_rows(shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Return the default number of rows per chunk for an array that delm writes."""
    return max(1, READ_BYTES // bytes_per_row(shape, dtype))


def is_local(filesystem: fsspec.AbstractFileSystem) -> bool:
    return "local" in filesystem.protocol


def for_reading(array: zarr.Array) -> zarr.Array:
    """Return the array safe to send to workers. If delm wrote it, missing chunks will raise."""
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
    """Return the array set to write all-zero chunks too, a setting that zarr does not store."""
    return array.with_config({"write_empty_chunks": True})


def create_array(
    store: Store, name: str, shape: tuple[int, ...], dtype: np.dtype, chunk_rows: int | None = None
) -> zarr.Array:
    """Create an empty zarr array with compressed, checksummed chunks of whole rows."""
    chunk_rows = chunk_rows or default_chunk_rows(shape, dtype)
    return zarr.create_array(
        store,
        name=name or None,
        shape=shape,
        dtype=str if dtype.kind in "OUT" else dtype,
        chunks=tuple(max(1, size) for size in (min(chunk_rows, shape[0]), *shape[1:])),
        compressors=[BloscCodec(cname="lz4"), Crc32cCodec()],
        attributes={MARK: {}, _IDENTITY: uuid.uuid4().hex},
        config={"write_empty_chunks": True},
        dimension_names=["row", *(f"{name or 'X'}_{axis}" for axis in range(1, len(shape)))],
        zarr_format=3,
    )


def _reopened(array: zarr.Array) -> zarr.Array | None:
    """Reopen a zarr array from its store, with fresh metadata. Return None if it is not found."""
    store = getattr(array.store, "inner", array.store)
    try:
        store = store if store.read_only else store.with_read_only(True)
        return zarr.open_array(
            store, path=array.path, mode="r", zarr_format=array.metadata.zarr_format
        )
    except FileNotFoundError:
        return None
    except NotImplementedError:  # this type of store cannot be reopened read-only
        return array


def is_reachable(array: zarr.Array) -> bool:
    """Check whether this process can read the array, directly or through the driver."""
    return bool(_distant_owner(array)) or _reopened(array) is not None


def _distant_owner(array: zarr.Array) -> str | None:
    store = getattr(array.store, "inner", array.store)
    return relay.distant_owner(str(store.root)) if isinstance(store, LocalStore) else None


def unreachable_error(array: zarr.Array, name: str = "the rows") -> OSError:
    return FileNotFoundError(
        f"Not every worker can read {name}, at {_path_of(array)}. Use a shared folder or a URL."
    )


def _is_replaced(array: zarr.Array, now: zarr.Array) -> bool:
    """Check whether the reopened array `now` differs from `array` by more than appended rows."""

    def layout(each: zarr.Array) -> str:
        metadata = each.metadata.to_dict() | {"shape": each.shape[1:]}
        return repr(
            metadata | {"attributes": [each.attrs.get(name) for name in _DEFINING_ATTRIBUTES]}
        )

    return now.shape[:1] < array.shape[:1] or layout(now) != layout(array)


def _is_uniform(values: np.ndarray) -> bool:
    flat = values.reshape(-1)
    return bool(flat.size) and all(
        ((part == flat[0]) | (part != part)).all() for part in (flat[::997], flat)
    )


@hiding_secrets()
def read(
    array: zarr.Array, selection: slice | tuple[slice, ...], is_fresh: bool = False
) -> np.ndarray:
    """Read rows, with retries. Unless `is_fresh` (just opened), raise if it was overwritten."""
    if owner := _distant_owner(array):
        return np.asarray(relay.on_driver(owner, read, array, selection, is_fresh))
    try:
        return retrying(_read_once, array, selection, is_fresh)
    except _Replaced:
        raise ValueError(
            f"{_path_of(array)} was replaced after it was opened. Open it again."
        ) from None
    except (OSError, ValueError, RuntimeError) as error:
        if isinstance(error, FileNotFoundError) and is_on_worker() and not is_reachable(array):
            raise unreachable_error(array) from error
        rows = selection[0] if isinstance(selection, tuple) else selection
        start, stop, _ = rows.indices(array.shape[0])
        raise (OutOfReach if isinstance(error, OutOfReach) else OSError)(
            f"Could not read rows {start} to {stop - 1} of {_path_of(array)}: {error}. Check that "
            "this process can reach the store. If it is damaged, restore it or write it again."
        ) from error


def _read_once(
    array: zarr.Array, selection: slice | tuple[slice, ...], is_fresh: bool
) -> np.ndarray:
    try:
        values = to_numpy(array[selection])
    finally:  # check after a failed read too, since a replaced array may be the cause
        now = array if is_fresh else _reopened(array)
        if now is not None and now is not array and _is_replaced(array, now):
            raise _Replaced
    # zarr reads a store that has vanished as nothing but the fill value.
    if now is None and _is_uniform(values):
        raise FileNotFoundError("it is not there")
    return values


class _Replaced(Exception):
    """Raised when a zarr array has been overwritten since it was opened."""


def _path_of(array: zarr.Array) -> str:
    return str(array.store_path).removeprefix("wrapping-")


def _chunk_shape(array: zarr.Array) -> tuple[int, ...]:
    try:
        return tuple(array.chunks)
    except NotImplementedError:  # rectilinear chunks, which differ in size
        return tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)  # type: ignore[attr-defined, unused-ignore]


class ZarrColumn:
    """A `Column` backed by zarr. Tasks read their own rows, bypassing the driver and scheduler."""

    travels = False

    def __init__(self, array: zarr.Array) -> None:
        self.array = for_reading(array)
        self.shape = array.shape
        self.dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype
        self.chunk_rows = 1
        if array.ndim:
            row_bytes = bytes_per_row(self.shape, self.dtype)
            height, *widths = _chunk_shape(array)
            rows = height * max(1, READ_BYTES // (height * row_bytes))
            if any(np.less(widths, array.shape[1:])):
                # One row of chunks may be the whole array. Cap memory, even if chunks decode twice.
                rows = min(rows, _LARGEST_READ // row_bytes)
            self.chunk_rows = max(1, min(rows, self.shape[0]))

    def span(self, start: int, stop: int) -> Span:
        return Span(partial(_read_rows, self.array, start, stop, self.chunk_rows))


def _read_rows(array: zarr.Array, start: int, stop: int, chunk_rows: int) -> Iterator[np.ndarray]:
    for edge in range(start - start % chunk_rows, stop, chunk_rows):
        yield read(array, slice(max(edge, start), min(edge + chunk_rows, stop)))


def lazy_zarr(array: zarr.Array, heights: tuple[int, ...] | None = None) -> da.Array:
    """Wrap a zarr array in a Dask array, uniquely named since the store may have been rewritten."""
    column = ZarrColumn(array)
    source: object
    try:
        source = array.chunks and column.array
    except NotImplementedError:  # Dask reads .chunks, which raises for rectilinear chunks
        source = SimpleNamespace(
            array=column.array, shape=array.shape, dtype=array.dtype, ndim=array.ndim
        )
    return da.from_array(
        source,
        chunks=(heights or column.chunk_rows, *column.shape[1:]),
        name=ZARR_PREFIX + uuid.uuid4().hex,
        getitem=_get_rows,
        fancy=False,
        meta=np.empty((0,) * array.ndim, column.dtype),
    )


def _get_rows(
    source: zarr.Array | SimpleNamespace, selection: tuple[slice, ...], *_: object, **__: object
) -> np.ndarray:
    return read(source.array if isinstance(source, SimpleNamespace) else source, selection)
