"""A job's temporary folder."""

import os
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial

import dask
import fsspec
import numpy as np

from delm.data.queries import RowGroups
from delm.data.zarr_arrays import create_array, is_local, is_reachable, open_store
from delm.engine.cluster import Cluster
from delm.engine.executors import Threads
from delm.engine.temporary_names import clear_orphans, owned_name
from delm.settings import current_settings


class Scratch:
    """A folder that is made on first use, and removed at the latest when Python exits."""

    def __init__(self, executor: Threads | Cluster) -> None:
        self._executor = executor
        self._chosen = current_settings().scratch
        self._removal: Callable[[], object] | None = None

    @classmethod
    @contextmanager
    def for_driver(cls) -> Iterator[str]:
        """A new path in a folder that is removed afterwards."""
        scratch = cls(Threads(None))
        try:
            yield scratch.new_url()
        finally:
            scratch.remove()

    @cached_property
    def _url(self) -> str:
        parent = self._chosen or dask.config.get("temporary-directory", None)
        filesystem, path = fsspec.url_to_fs(os.fspath(parent or tempfile.gettempdir()))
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
        url = str(filesystem.unstrip_protocol(path))
        self._removal = weakref.finalize(self, remove_folder, url)
        return url

    @cached_property
    def is_shared(self) -> bool:
        """Whether every worker sees the folder."""
        probe = create_array(open_store(self.new_url()), "", (0,), np.dtype(bool))
        shared = all(self._executor.everywhere(partial(is_reachable, probe)))
        if self._chosen and not shared:
            raise OSError(
                f"Not every worker can reach the scratch folder {self._chosen}. "
                "Choose a shared folder or a URL."
            )
        return shared

    def new_url(self) -> str:
        return f"{self._url}/{uuid.uuid4().hex}"

    def for_query(self) -> RowGroups:
        """Give a new file for a lazy query's rows. The folder lasts while anything reads it."""
        if not self.is_shared:
            raise OSError(
                "A lazy query is run into a file. Set scratch to a folder that every worker sees."
            )
        return RowGroups(self.new_url(), owner=self)

    def remove(self) -> None:
        if self._removal is not None:
            self._removal()


def remove_folder(url: str) -> None:
    filesystem, path = fsspec.url_to_fs(url)
    with suppress(OSError):  # a failure here must not hide the job's own
        filesystem.rm(path, recursive=True)
