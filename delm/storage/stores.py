"""Open zarr stores, and write them so that a failure leaves no corrupt store and loses no data.

The root of a store that delm writes has a *mark*: an attribute with the store's kind, format
version and completeness. A store is written as a *draft* beside its destination and then moved into
place, except at an unused URL. The old store is renamed, and is deleted only after the move.
"""

import glob
import json
import os
import re
import shutil
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import fsspec
import zarr
from zarr.abc.store import Store
from zarr.storage import LocalStore, ZipStore

from delm.data.retrying import retrying
from delm.data.secrets import without_secrets
from delm.data.temporary_names import clear_orphans, is_orphan, owned_name
from delm.data.zarr_arrays import MARK, is_local, open_store
from delm.input_types import Json

Path = str | os.PathLike[str]
StorageOptions = dict[str, Any] | None

# The newest format that can be read. A store is marked with the oldest format that can describe it.
FORMAT_VERSION = 2
_METADATA = "zarr.json"
PARQUET_RECORD = "_delm.json"
PARQUET_PART = re.compile(r"part-(\d{5})-(\d{12})\.parquet")
_ARRAY_FILE = re.compile(r"zarr\.json|c(/\d+)*(\.\w+\.partial)?")
_DRAFT = ".delm-draft-"
_REPLACED = ".delm-replaced"
_LOCK = ".delm-lock"


class Location:
    """A local path or URL with its fsspec filesystem, where a store can be opened or replaced."""

    def __init__(self, path: Path, storage_options: StorageOptions) -> None:
        if isinstance(path, Store) and not isinstance(path, LocalStore):
            raise TypeError(f"delm can read a {type(path).__name__}, but writes to a path or URL.")
        path = path.root if isinstance(path, LocalStore) else path
        self.url = os.fspath(path).rstrip("/") or "/"
        self._options = storage_options
        self.filesystem, self.path = fsspec.url_to_fs(self.url, **(storage_options or {}))
        if is_local(self.filesystem):
            self.path = os.path.realpath(self.path)  # replace a symlink's target, not the symlink

    def beside(self, suffix: str) -> "Location":
        base = self.path if is_local(self.filesystem) else self.url
        return Location(base + suffix, self._options)

    def draft(self, name: str = "") -> "Location":
        """Return a temporary location beside this one. Remove drafts left by dead processes."""
        if is_local(self.filesystem):
            clear_orphans(self.path + _DRAFT)
        return self.beside(_DRAFT + (name or owned_name()))

    def store(self) -> Store:
        return open_store(self.url, self._options)

    def exists(self) -> bool:
        self.filesystem.invalidate_cache()
        return bool(self.filesystem.exists(self.path))

    def is_vacant(self) -> bool:
        return not self.exists() or (
            self.filesystem.isdir(self.path) and not self.filesystem.ls(self.path)
        )

    @property
    def is_zip(self) -> bool:
        return self.url.lower().endswith(".zip")

    def node(self) -> zarr.Group | zarr.Array | None:
        """Open the root group or array of the zarr store here. Return None if there is no store."""
        try:
            if is_local(self.filesystem) and os.path.isfile(self.path):
                return self._root_in_zip()
            # A web server need not list folders, so only the metadata tells that one is there.
            if "http" in self.filesystem.protocol or self.exists():
                return _root_of(self.store())
            return None
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"The metadata of {self.url} is damaged ({error}). Restore it or write it again."
            ) from error

    def _root_in_zip(self) -> zarr.Group | zarr.Array | None:
        """Open the zarr store in this zip file, at the archive's root or in a folder inside it."""
        if not zipfile.is_zipfile(self.path):
            return None
        with zipfile.ZipFile(self.path) as archive:
            splits = [name.rpartition("/") for name in archive.namelist()]
        roots = [folder for folder, _, name in splits if name in (_METADATA, ".zgroup", ".zarray")]
        if not roots:
            return None
        return _root_of(ZipStore(self.path, mode="r"), min(roots, key=len))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the store's lock file. If another writer has it, raise an error without waiting."""
        lock, files = self.path + _LOCK, self.filesystem
        with suppress(FileNotFoundError):
            if is_orphan(files.cat_file(lock).decode()):
                files.rm_file(lock)
        try:
            with files.open(lock, "xb") as file:
                file.write(owned_name().encode())
        except FileExistsError:
            raise FileExistsError(
                f"Another process is writing to {self.url}. Try again when it is done. If it was "
                f"killed on another machine, remove {self.url}{_LOCK}."
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):
                files.rm_file(lock)

    def zipped(self) -> "Location":
        """Replace this local draft folder by a zip file, without compressing the chunks again."""
        archive = Location(self.path.rpartition(_DRAFT)[0], None).draft()
        try:
            with zipfile.ZipFile(archive.path, "w") as zipped:
                for name in self.filesystem.find(self.path):
                    zipped.write(name, os.path.relpath(name, self.path))
        except BaseException:
            archive.remove()
            raise
        self.remove()
        return archive

    def remove(self) -> None:
        if self.exists():
            self.filesystem.rm(self.path, recursive=True)

    def move_to(self, target: "Location") -> None:
        target.remove()
        if is_local(self.filesystem):
            os.rename(self.path, target.path)
            return
        # Object stores can only copy. Without its root metadata, a part-copied store does not open.
        names = [name.removeprefix(self.path) for name in self.filesystem.find(self.path)]
        roots = {f"/{_METADATA}", f"/{PARQUET_RECORD}"}.intersection(names)
        for name in sorted(names, key=roots.__contains__):
            self.filesystem.cp_file(self.path + name, target.path + name)
        for name in roots:
            self.filesystem.rm_file(self.path + name)
        self.remove()

    def _users_files(self) -> list[str]:
        """List the files in this store's folder that do not belong to the store."""
        if not self.exists() or not self.filesystem.isdir(self.path):
            return []
        names = [name.removeprefix(f"{self.path}/") for name in self.filesystem.find(self.path)]
        if PARQUET_RECORD in names:
            return [
                n for n in names if not (n.startswith(PARQUET_RECORD) or PARQUET_PART.fullmatch(n))
            ]
        if _METADATA not in names:  # the remains of an interrupted move in an object store
            return []
        folders = [name.removesuffix(_METADATA) for name in names if name.endswith(f"/{_METADATA}")]
        # This store's arrays have an empty mark. A nested store, such as predictions, has a kind.
        own = {"", *(each for each in folders if self._mark_in(each) == {})}
        splits = ((name, *name.partition("/")) for name in names)
        return [
            name
            for name, folder, slash, rest in splits
            if not _ARRAY_FILE.fullmatch(name)
            and not (folder + slash in own and _ARRAY_FILE.fullmatch(rest))
        ]

    def _mark_in(self, folder: str) -> object:
        with suppress(ValueError):  # raised for damaged metadata
            metadata = json.loads(self.filesystem.cat_file(f"{self.path}/{folder}{_METADATA}"))
            return metadata.get("attributes", {}).get(MARK)
        return {}

    def replace_by(self, draft: "Location", root_of: Callable[["Location"], object]) -> None:
        """Move `draft` here, keeping the user's own files. Restore the old store on failure.

        `root_of` must return None for a location that holds no complete store.
        """
        replaced = self.beside(_REPLACED)
        for name in self._users_files():
            target = f"{draft.path}/{name}"
            if self.filesystem.exists(target):
                raise FileExistsError(
                    f"{name} in {self.url} is not delm's, and would be replaced. Move it away."
                )
            if is_local(self.filesystem):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                shutil.copy2(f"{self.path}/{name}", target, follow_symlinks=False)
            else:
                self.filesystem.cp_file(f"{self.path}/{name}", target)
        try:
            if root_of(self) is not None:
                self.move_to(replaced)
            draft.move_to(self)
        except BaseException:
            with suppress(OSError):
                if root_of(self) is None and root_of(replaced) is not None:
                    replaced.move_to(self)
            raise
        replaced.remove()


def _root_of(store: Store, path: str = "") -> zarr.Group | zarr.Array:
    """Open a store's root. Ignore consolidated metadata in delm's stores: appends outdate it."""
    store = store if store.read_only else store.with_read_only(True)
    root = zarr.open(store, path=path, mode="r")
    if isinstance(root, zarr.Group) and root.metadata.consolidated_metadata and mark_of(root):
        return zarr.open_group(store, path=path, mode="r", use_consolidated=False)
    return root


def create_root(store: Store, kind: str, **contents: object) -> zarr.Group:
    """Create a store's root group, marked incomplete, in zarr format 3 whatever `zarr.config`."""
    return zarr.create_group(store, attributes=unfinished_mark(kind, **contents), zarr_format=3)


def mark_of(node: zarr.Group | zarr.Array | None) -> Json:
    """Return the metadata that delm keeps on a store's root, or {} if `node` has none."""
    mark = None if node is None else node.attrs.get(MARK)
    return mark if isinstance(mark, dict) else {}


def is_store(path: Path, storage_options: StorageOptions) -> bool:
    location = Location(path, storage_options)
    return location.url.endswith(".zarr") or location.node() is not None


def open_root(path: Path | Store, storage_options: StorageOptions) -> zarr.Group | zarr.Array:
    if isinstance(path, Store) and not isinstance(path, LocalStore):
        return _checked(_root_of(path), str(path))
    location = Location(path, storage_options)  # type: ignore[arg-type]
    node = retrying(location.node)
    if node is None:
        node = retrying(location.beside(_REPLACED).node)
        if node is not None:
            message = (
                f"The replacement of {location.url} did not finish, so the older store is read "
                f"from {location.url}{_REPLACED}. Rename it back, or write it again."
            )
            warnings.warn(without_secrets(message), stacklevel=4)
    if node is None and not location.exists():
        raise FileNotFoundError(
            f"{location.url} does not exist. Check the path, and that what wrote it finished."
        )
    if node is None:
        raise ValueError(
            f"{location.url} is not a zarr store, or was only half written: it has no zarr "
            "metadata. Write it with delm.write_dataset."
        )
    return _checked(node, location.url)


def _checked(node: zarr.Group | zarr.Array, url: str) -> zarr.Group | zarr.Array:
    mark = mark_of(node)
    if mark and not mark.get("complete"):
        raise ValueError(
            f"{url} is incomplete: it is being written, or its writer stopped. "
            "Wait, or write it again."
        )
    if mark.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise ValueError(
            f"{url} has format {mark['format']}, and this delm reads up to format "
            f"{FORMAT_VERSION}. Upgrade delm."
        )
    return node


def check_destination(
    path: Path, kind: str, overwrite: bool, storage_options: StorageOptions
) -> None:
    """Raise an error unless a store of this kind may be written at `path`."""
    location = Location(path, storage_options)
    if is_local(location.filesystem):
        folder = os.path.dirname(location.path)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            raise PermissionError(
                f"Cannot write {location.url}: {folder} is not a writable folder."
            )
    elif location.is_zip:
        raise ValueError(f"A zip is written and read only on a local disk, not at {location.url}.")
    elif glob.has_magic(location.path):  # fsspec would match, and remove, other objects
        raise ValueError(f"Cannot write to {location.url}. Choose a name without *, ? or [.")
    existing = location.node()
    # In an object store, a move that was cut short leaves some chunks at the destination.
    if existing is None and (location.is_vacant() or not is_local(location.filesystem)):
        existing = location.beside(_REPLACED).node()
        if existing is None and location.is_vacant():
            return
    is_stray_file = location.filesystem.isfile(location.path) and not location.is_zip
    found = None if is_stray_file else mark_of(existing).get("kind")
    if found != kind:
        what = f"is a delm {found}" if found else "was not written by delm"
        raise FileExistsError(
            f"{location.url} exists and {what}, so it is never replaced by this {kind}. "
            "Choose another path, or remove it yourself."
        )
    if not overwrite:
        raise FileExistsError(
            f"{location.url} exists. Choose another path, or pass overwrite=True (--overwrite)."
        )


def unfinished_mark(kind: str, **contents: object) -> Json:
    return {MARK: {"kind": kind, "format": 1, "complete": False, **contents}}


@contextmanager
def writing(
    path: Path,
    kind: str,
    overwrite: bool,
    storage_options: StorageOptions,
    resumable_as: str = "",
    has_lock: bool = False,
) -> Iterator[Location]:
    """Yield a location for a new store, which is moved to `path` if the block succeeds.

    The caller must give the root an `unfinished_mark`. With `resumable_as`, the draft has that name
    and survives a failure, so that a later call can continue it.
    """
    check_destination(path, kind, overwrite, storage_options)
    final = Location(path, storage_options)
    is_free = (
        not is_local(final.filesystem)
        and final.is_vacant()
        and not final.beside(_REPLACED).exists()
    )
    in_place = is_free and not resumable_as
    draft = final if in_place else final.draft(resumable_as)
    try:
        yield draft
        root = zarr.open(draft.store(), mode="r+", zarr_format=3)
        root.attrs[MARK] = {**mark_of(root), "complete": True}
        draft = draft.zipped() if final.is_zip else draft
        if not in_place:
            with final.locked() if kind == "dataset" and not has_lock else nullcontext():
                check_destination(path, kind, overwrite, storage_options)  # it may exist by now
                final.replace_by(draft, Location.node)
    except BaseException:
        if not resumable_as:
            with suppress(OSError):
                draft.remove()
        raise
