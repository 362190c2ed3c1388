"""A job's temporary (scratch) folder, and the compressed files that values are spilled to."""

import os
import pickle
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import dask
import fsspec
import numpy as np
from numcodecs import lz4

from delm.data import relay
from delm.data.columns import bytes_per_row
from delm.data.retrying import retrying
from delm.data.temporary_names import clear_orphans, owned_name
from delm.data.zarr_arrays import is_local
from delm.engine.cluster import Cluster
from delm.engine.executors import Threads
from delm.settings import current_settings

_SLAB_BYTES = 2**18


@dataclass(eq=False)
class Folder:
    filesystem: fsspec.AbstractFileSystem
    path: str

    def subfolder(self) -> "Folder":
        folder = Folder(self.filesystem, f"{self.path}/{uuid.uuid4().hex}")
        self.filesystem.makedirs(folder.path, exist_ok=True)
        return folder

    def remove(self) -> None:
        with suppress(OSError):  # a failure here must not hide the job's own error
            self.filesystem.rm(self.path, recursive=True)

    def spill(self, value: Any) -> Any:
        """Write `value` to a file and return its handle, or `value` if the folder is absent."""
        if is_local(self.filesystem) and not os.path.isdir(self.path):
            return value
        is_numeric = type(value) is np.ndarray and not value.dtype.hasobject
        # Only pickle preserves every pandas type. It is safe, as the files are private to this job.
        content = memoryview(value.tobytes() if is_numeric else pickle.dumps(value, protocol=5))
        starts = range(0, len(content), _SLAB_BYTES)
        name = uuid.uuid4().hex  # the file of an earlier attempt may still be in use
        with self.filesystem.open(f"{self.path}/{name}", "wb") as file:
            sizes = [file.write(lz4.compress(content[i : i + _SLAB_BYTES])) for i in starts]
        layout = (value.shape, value.dtype) if is_numeric else ((), None)
        return Spilled(self, name, np.array([0, *accumulate(sizes)]), *layout)

    def read(self, name: str, start: int, stop: int) -> bytes:
        path = f"{self.path}/{name}"
        if owner := is_local(self.filesystem) and relay.distant_owner(path):
            return bytes(relay.on_driver(owner, self.read, name, start, stop))
        return bytes(retrying(partial(self.filesystem.cat_file, path, start=start, end=stop)))


@dataclass(frozen=True, eq=False)
class Spilled:
    """A handle to a value in a scratch file, stored as a numeric array's bytes or as a pickle.

    The bytes are compressed in slabs that start at the offsets `edges`, so that a range of rows
    takes one read. `dtype` is None for a pickle.
    """

    folder: Folder
    name: str
    edges: np.ndarray
    shape: tuple[int, ...]
    dtype: Any

    def load(self) -> Any:
        if self.dtype is None:
            return pickle.loads(self._slabs(0, len(self.edges) - 1))
        return self[:, ...]

    def __getitem__(self, rows: tuple[slice, object]) -> np.ndarray:
        start, stop, _ = rows[0].indices(self.shape[0])
        if start >= stop or 0 in self.shape:
            return np.empty((max(0, stop - start), *self.shape[1:]), self.dtype)
        row_bytes = bytes_per_row(self.shape, self.dtype)
        first, offset = divmod(start * row_bytes, _SLAB_BYTES)
        content = self._slabs(first, -(-stop * row_bytes // _SLAB_BYTES))
        return np.ndarray((stop - start, *self.shape[1:]), self.dtype, content, offset)

    def _slabs(self, first: int, last: int) -> bytes:
        edges = self.edges[first : last + 1].tolist()
        content = memoryview(self.folder.read(self.name, edges[0], edges[-1]))
        slabs = (content[a - edges[0] : b - edges[0]] for a, b in pairwise(edges))
        return b"".join(map(lz4.decompress, slabs))


class Scratch:
    """A job's temporary folder, created on first use and removed when garbage collected."""

    def __init__(self, executor: Threads | Cluster) -> None:
        self.executor, self._settings = executor, current_settings()

    @classmethod
    @contextmanager
    def for_driver(cls) -> Iterator[str]:
        """Yield a URL in a new temporary folder, and remove the folder afterwards."""
        scratch = cls(Threads(None))
        try:
            yield scratch.folder.filesystem.unstrip_protocol(f"{scratch.folder.path}/rows")
        finally:
            scratch.remove()

    @cached_property
    def folder(self) -> Folder:
        parent = self._settings.scratch or dask.config.get("temporary-directory", None)
        options = self._settings.storage_options if "://" in str(parent) else None
        url = os.fspath(parent or tempfile.gettempdir())
        filesystem, path = fsspec.url_to_fs(url, **(options or {}))
        prefix, path = f"{path}/delm-", f"{path}/delm-{owned_name()}"
        if is_local(filesystem):
            clear_orphans(prefix)
            os.makedirs(path, 0o700)  # it will hold the user's data, perhaps on a shared machine
        elif (bucket := path.partition("/")[0]) and not filesystem.exists(bucket):
            raise FileNotFoundError(
                f"The scratch folder {parent} is in {bucket!r}, which does not exist. Check its "
                "spelling, or create it."
            )
        elif not bucket:  # a file system with real folders
            filesystem.makedirs(path)
        folder = Folder(filesystem, path)
        weakref.finalize(folder, Folder(filesystem, path).remove)
        return folder

    @cached_property
    def is_shared(self) -> bool:
        """Whether every current worker can see the folder. One that joins later might not."""
        files, probe = self.folder.filesystem, f"{self.folder.path}/probe"
        files.pipe_file(probe, b"")
        shared = all(self.executor.everywhere(partial(files.exists, probe)))
        if self._settings.scratch and not shared:
            raise OSError(
                f"Not every worker can reach the scratch folder {self._settings.scratch}. "
                "Choose a shared folder or a URL."
            )
        return shared

    def remove(self) -> None:
        if "folder" in vars(self):
            self.folder.remove()
