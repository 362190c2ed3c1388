"""A dataset that is written from a stream of pieces: a new one, or one that is extended."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import zarr
from zarr.abc.store import Store

from delm.data.zarr_arrays import MARK, for_reading, read, usual_height
from delm.files.readers.base import Expected, Piece
from delm.maths.workspace import slices
from delm.storage.appending import Appender
from delm.storage.stores import (
    Location,
    Path,
    StorageOptions,
    create_root,
    mark_of,
    open_root,
    writable_root,
    writing,
)
from delm.storage.tables import TableWriter, are_whole, kinds_of

# Earlier releases would not see a table, or would see the rows of a failed append.
_FORMAT = 2
# Chunks that are this many times too small, from a small first write, are written anew.
_SMALL = 8


class Growing:
    """The rows count only once `finish` has put their number in the mark."""

    def __init__(self, store: Store, mark: dict[str, Any]) -> None:
        self._store, self._mark = store, mark
        self._table: TableWriter | None = None
        self._arrays: dict[str, Appender] = {}
        self.n_rows = self.n_rows_before = mark.get("n_rows", 0)
        if self.n_rows:
            root: Any = writable_root(store)
            if "table" in mark:
                self._table = TableWriter.resume(root, mark["table"]["columns"], self.n_rows)
            self._arrays = {name: Appender(root[name], self.n_rows) for name in mark["arrays"]}

    def take_over(self, arrays: dict[str, zarr.Array], mark: dict[str, Any]) -> None:
        """Begin with the rows of another dataset of arrays."""
        self.n_rows = self.n_rows_before = mark["n_rows"]
        self._mark |= {name: mark[name] for name in ("labels_are_whole", "names") if name in mark}
        for name, array in arrays.items():
            self._arrays[name] = Appender.create(self._store, name, array.shape[1:], array.dtype)
            for rows in slices(self.n_rows, usual_height(array.shape, array.dtype)):
                self._arrays[name].append(read(array, rows, is_fresh=True))

    @property
    def targets(self) -> list[str]:
        return list(self._mark.get("table", {}).get("targets", ()))

    @property
    def expected(self) -> Expected | None:
        """What further rows must be like. None until there are some."""
        if self._table is not None:
            table = self._mark["table"]
            kinds = kinds_of(self._table.columns)
            spelling = table.get("spelling", {})
            return Expected(kinds, [table["source_columns"]], spelling=spelling)
        return Expected(row_shape=self._arrays["X"].row_shape) if self._arrays else None

    def append(
        self, piece: Piece, columns: Sequence[str], targets: Sequence[str], name: object
    ) -> None:
        if isinstance(piece.X, pa.Table) != (self._table is not None) and self.expected is not None:
            raise ValueError(
                f"{name} cannot join the rows before it: one is a table, one an array."
            )
        if not isinstance(piece.X, pa.Table):
            self._append_arrays(piece, name)
        else:
            if self._table is None:
                self._table = TableWriter.create(self._store, piece.X.schema, list(targets))
                self._mark["table"] = {"targets": list(targets), "source_columns": list(columns)}
            self._table.append(piece.X)
        self.n_rows += len(piece)

    def threshold(self, split: dict[str, Any], find: Callable[[], float]) -> float:
        """Give the key from which rows are for testing: the earlier rows', or else a new one."""
        if not self.n_rows:
            self._mark["split"] = [split, find()]
        if (known := self._mark.get("split", [None]))[0] != split:
            raise ValueError(
                "The earlier rows were split in another way, so test rows would leak into "
                "training. Append with the same column and seed, or convert all the files again."
            )
        return float(known[1])

    def note_spelling(self, spelling: dict[str, Any]) -> None:
        if self._table is not None:
            self._mark["table"]["spelling"] = self._mark["table"].get("spelling", {}) | spelling

    def _append_arrays(self, piece: Piece, source: object) -> None:
        arrays = {name: array for name, array in vars(piece).items() if array is not None}
        if not self._arrays:
            for name, array in arrays.items():
                self._arrays[name] = Appender.create(
                    self._store, name, array.shape[1:], array.dtype
                )
            self._mark["labels_are_whole"] = "y" in arrays and piece.y.dtype.kind == "f"
        if set(arrays) != set(self._arrays):
            raise ValueError(f"Either {source} or the rows before it have targets, but not both.")
        for name, array in arrays.items():
            appender = self._arrays[name]
            if array.shape[1:] != appender.row_shape or not _fits(array, appender.dtype):
                raise ValueError(
                    f"The rows of {name} in {source} are {array.dtype} of shape {array.shape[1:]}, "
                    f"but those before were {appender.dtype} of shape {appender.row_shape}. "
                    "Save them alike."
                )
            appender.append(array)
        if self._mark.get("labels_are_whole"):
            self._mark["labels_are_whole"] = are_whole(piece.y)

    def finish(self) -> None:
        for appender in self._arrays.values():
            appender.close()
        if self._table is not None:
            self._table.close()
            self._mark["table"]["columns"] = self._table.columns
        mark = self._mark | {"n_rows": self.n_rows, "arrays": list(self._arrays)}
        writable_root(self._store).attrs[MARK] = mark


def _fits(array: np.ndarray, dtype: np.dtype) -> bool:
    if dtype.kind == "T" or array.dtype.kind in "OUT":
        return dtype.kind == "T" and all(isinstance(value, str) for value in array.flat)
    with np.errstate(invalid="ignore"):
        if array.dtype == dtype:
            return True
        # Both ways, since NumPy compares a large integer with a float as a float.
        kept = array.astype(dtype)
        return all(
            np.array_equal(k, array, equal_nan=True) for k in (kept, kept.astype(array.dtype))
        )


@contextmanager
def growing(
    path: Path, append: bool, overwrite: bool, storage_options: StorageOptions
) -> Iterator[Growing]:
    """A failure leaves what was at `path` as it was."""
    location = Location(path, storage_options)
    if not append or location.is_vacant():
        with _new(path, overwrite, storage_options) as dataset:
            yield dataset
        return
    if location.filesystem.isfile(location.path):
        raise FileExistsError(f"{path} is a file, so nothing is appended. Unzip it first.")
    with location.locked():
        root: Any = open_root(path, storage_options)
        if (mark := dict(mark_of(root))).get("kind") != "dataset":
            raise FileExistsError(
                f"{path} is not a dataset that delm wrote, so nothing is appended."
            )
        if "n_rows" not in mark:
            mark |= {"n_rows": root["X"].shape[0], "format": _FORMAT}
        arrays = {name: for_reading(root[name]) for name in mark["arrays"]}
        if any(_SMALL * a.chunks[0] < usual_height(a.shape, a.dtype) for a in arrays.values()):
            with _new(path, True, storage_options, has_lock=True) as dataset:
                dataset.take_over(arrays, mark)
                yield dataset
            return
        writable_root(location.store()).attrs[MARK] = mark
        yield (dataset := Growing(location.store(), mark))
        dataset.finish()


@contextmanager
def _new(
    path: Path, overwrite: bool, storage_options: StorageOptions, has_lock: bool = False
) -> Iterator[Growing]:
    with writing(path, "dataset", overwrite, storage_options, has_lock=has_lock) as draft:
        root = create_root(store := draft.store(), "dataset", format=_FORMAT)
        yield (dataset := Growing(store, dict(mark_of(root))))
        dataset.finish()
