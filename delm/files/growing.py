"""Writing a new zarr dataset, or extending an existing one, a piece of rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import zarr

from delm.data.zarr_arrays import default_chunk_rows, for_reading, read
from delm.files.readers.base import Expected, Piece
from delm.input_types import Json
from delm.maths.workspace import slices
from delm.storage.appending import Appender, ZarrRows, appending
from delm.storage.stores import (
    Location,
    Path,
    StorageOptions,
    create_root,
    mark_of,
    open_root,
    writing,
)
from delm.storage.tables import TableWriter, are_whole, fields_of

# A small first write leaves small chunks. An append rewrites any this many times too small.
_RECHUNK_FACTOR = 8


class GrowingDataset(ZarrRows):
    """A zarr dataset, of arrays or a table, that is open for appending `Piece`s of rows."""

    def __init__(self, place: Location) -> None:
        super().__init__(place)
        self.record.setdefault("arrays", [])
        self._table: TableWriter | None = None
        if "table" in self.record:
            self._table = TableWriter.resume(self, self.record["table"]["columns"])

    def copy_from(self, arrays: dict[str, zarr.Array], mark: Json) -> None:
        """Copy the rows and metadata (`mark`) of another dataset of arrays into this empty one."""
        self.n_rows = self.n_rows_before = mark.get("n_rows", arrays["X"].shape[0])
        self.record |= {k: v for k, v in mark.items() if k not in ("complete", "format")}
        for name, array in arrays.items():
            self.appenders[name] = Appender.create(self.store, name, array.shape[1:], array.dtype)
            for rows in slices(self.n_rows, default_chunk_rows(array.shape, array.dtype)):
                self.appenders[name].append(read(array, rows, is_fresh=True))

    @property
    def targets(self) -> list[str]:
        return list(self.record.get("table", {}).get("targets", ()))

    @property
    def expected(self) -> Expected | None:
        """The columns or shapes that new rows must have, or None if there are no rows yet."""
        if self._table is not None:
            table = self.record["table"]
            spelling = table.get("spelling", {})
            return Expected(
                fields_of(self._table.columns), [table["source_columns"]], spelling=spelling
            )
        shapes = {name: self.appender(name).row_shape for name in self.record["arrays"]}
        n_labels = sum(shapes.get("y", ()))
        return (
            Expected(row_shape=shapes["X"], n_labels=n_labels, is_dataset=True) if shapes else None
        )

    def append(
        self, piece: Piece, columns: Sequence[str], targets: Sequence[str], name: object
    ) -> None:
        """Append a piece. `columns` lists all its file's columns, and `name` is for errors."""
        if isinstance(piece.X, pa.Table) != (self._table is not None) and self.expected is not None:
            raise ValueError(
                f"{name} cannot join the rows before it: one is a table, one an array."
            )
        if not isinstance(piece.X, pa.Table):
            self._append_arrays(piece, name)
        else:
            if self._table is None:
                self._table = TableWriter.create(self, piece.X.schema, list(targets))
                self.record["table"] = {"targets": list(targets), "source_columns": list(columns)}
            self._table.append(piece.X)
            self.record["table"]["columns"] = self._table.columns
        self.n_rows += len(piece)

    def key_origin(self, proposed: int) -> int:
        """Return the value to subtract from `order_by` keys: `proposed`, if there are no rows."""
        if not self.n_rows:
            self.record["split_zero"] = proposed
        return int(self.record.get("split_zero", 0))

    def test_range(self, split: Json, find: Callable[[], list[float]]) -> list[float]:
        """Return the stored range of the test rows' keys. If there are no rows, `find` it."""
        if not self.n_rows:
            self.record["split"] = [split, *find()]
        stored_split, *ends = self.record.get("split", [None])
        if stored_split != split:
            raise ValueError(
                "The earlier rows were split in another way, so test rows would leak into "
                "training. Append with the same column and seed, or convert all the files again."
            )
        return list(map(float, ends))

    def note_spelling(self, spelling: Json) -> None:
        """Store how a table's file wrote decimal marks, dates and missing values."""
        if self._table is not None:
            self.record["table"]["spelling"] = self.record["table"].get("spelling", {}) | spelling

    def _append_arrays(self, piece: Piece, source: object) -> None:
        arrays = {name: array for name, array in vars(piece).items() if array is not None}
        if not self.record["arrays"]:
            for name, array in arrays.items():
                self.appenders[name] = Appender.create(
                    self.store, name, array.shape[1:], array.dtype
                )
            self.record["arrays"] = list(arrays)
            self.record["labels_are_whole"] = "y" in arrays and arrays["y"].dtype.kind == "f"
        if set(arrays) != set(self.record["arrays"]):
            raise ValueError(f"Either {source} or the rows before it have targets, but not both.")
        for name, array in arrays.items():
            try:
                self.appender(name).append(array)
            except ValueError as error:
                raise ValueError(f"{source} cannot join the rows before it. {error}") from None
        if self.record.get("labels_are_whole"):
            self.record["labels_are_whole"] = are_whole(arrays["y"])


@contextmanager
def growing_dataset(
    path: Path, append: bool, overwrite: bool, storage_options: StorageOptions
) -> Iterator[GrowingDataset]:
    """Create a dataset, or open it for appending. On failure, `path` is left unchanged."""
    place = Location(path, storage_options)
    if not append or place.is_vacant():
        with _new_dataset(path, overwrite, storage_options) as dataset:
            yield dataset
        return
    mark = mark_of(open_root(path, storage_options))
    if mark.get("kind") != "dataset" or "features" in mark:
        what = (
            "holds a model's features" if "features" in mark else "is not a dataset that delm wrote"
        )
        raise FileExistsError(f"{path} {what}, so nothing is appended.")
    if place.is_zip or not any(map(_has_small_chunks, _arrays_of(place).values())):
        with appending(place, GrowingDataset) as dataset:
            yield dataset
        return
    with place.locked(), _new_dataset(path, True, storage_options, has_lock=True) as dataset:
        dataset.copy_from(_arrays_of(place), mark_of(place.node()))
        yield dataset


def _arrays_of(place: Location) -> dict[str, zarr.Array]:
    root: Any = place.node()
    return {name: for_reading(root[name]) for name in mark_of(root)["arrays"]}


def _has_small_chunks(array: zarr.Array) -> bool:
    return _RECHUNK_FACTOR * array.chunks[0] < default_chunk_rows(array.shape, array.dtype)


@contextmanager
def _new_dataset(
    path: Path, overwrite: bool, storage_options: StorageOptions, has_lock: bool = False
) -> Iterator[GrowingDataset]:
    with writing(path, "dataset", overwrite, storage_options, has_lock=has_lock) as draft:
        create_root(draft.store(), "dataset")
        dataset = GrowingDataset(draft)
        yield dataset
        dataset.commit()
