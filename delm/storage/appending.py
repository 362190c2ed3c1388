"""Append rows safely to a stored dataset, array or Parquet folder.

The writer takes a lock, writes its rows where readers do not look, and commits them by replacing
one metadata record. The next append overwrites whatever a failed append left.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import zarr
from zarr.abc.store import Store

from delm.data.zarr_arrays import (
    MARK,
    create_array,
    default_chunk_rows,
    for_reading,
    for_writing,
    read,
)
from delm.input_types import Json
from delm.storage.stores import Location, mark_of


class Appendable(ABC):
    """A stored output that is open for appending. `commit` saves its metadata, `record`, last."""

    record: Json

    @abstractmethod
    def __init__(self, place: Location) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...


Output = TypeVar("Output", bound=Appendable)


@contextmanager
def appending(place: Location, kind: type[Output]) -> Iterator[Output]:
    """Lock and open an output for appending. The rows are committed only if the block succeeds."""
    if place.filesystem.isfile(place.path):
        raise FileExistsError(f"{place.url} is a file, so nothing is appended. Unzip it first.")
    with place.locked():
        output = kind(place)
        yield output
        output.commit()


class ZarrRows(Appendable):
    """A zarr array or group that is open for appending, with an `Appender` per written array."""

    def __init__(self, place: Location) -> None:
        root = place.node()
        self.store, self.record = place.store(), dict(mark_of(root))
        self.appenders: dict[str, Appender] = {}
        self._is_array = isinstance(root, zarr.Array)
        self.n_rows = 0
        if self._is_array or "n_rows" not in self.record:
            first = root if self._is_array else root and root.get("X")  # type: ignore[union-attr]
            self.n_rows = first.shape[0] if isinstance(first, zarr.Array) else 0
        self.n_rows = self.n_rows_before = self.record.get("n_rows", self.n_rows)

    def appender(self, name: str, n_rows: int | None = None) -> "Appender":
        """Return the array's `Appender`, which starts after `n_rows` (default: committed rows)."""
        if name not in self.appenders:
            array = zarr.open_array(self.store, path=name, mode="r+", zarr_format=3)
            self.appenders[name] = Appender(array, self.n_rows_before if n_rows is None else n_rows)
        return self.appenders[name]

    def commit(self) -> None:
        for appender in self.appenders.values():
            appender.flush()
        if self._is_array:  # a lone array's shape and record are in one file
            self.appenders[""].publish({MARK: self.record})
            return
        root = zarr.open_group(self.store, mode="r+", use_consolidated=False, zarr_format=3)
        # Format 1 has no row count. Record the old count first, to hide a half-committed append.
        root.attrs[MARK] = mark_of(root) | {"n_rows": self.n_rows_before, "format": 2}
        for appender in self.appenders.values():
            appender.publish({})
        root.attrs[MARK] = self.record | {"n_rows": self.n_rows, "format": 2}


class Appender:
    """Buffers rows and writes whole chunks past a zarr array's end, unseen until `publish`."""

    def __init__(self, array: zarr.Array, n_rows: int) -> None:
        self._array, self._height = array, array.chunks[0]
        self._start = n_rows - n_rows % self._height
        self._pending = [read(for_reading(array), slice(self._start, n_rows), is_fresh=True)]
        self.n_rows = n_rows

    @classmethod
    def create(
        cls, store: Store, name: str, row_shape: tuple[int, ...], dtype: np.dtype, height: int = 0
    ) -> "Appender":
        height = height or default_chunk_rows((1, *row_shape), dtype)
        return cls(create_array(store, name, (height, *row_shape), dtype, height), 0)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._array.dtype)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape[1:])

    def append(self, rows: np.ndarray) -> None:
        """Add rows. Raise an error if their shape differs, or if storing would change a value."""
        if rows.shape[1:] != self.row_shape or not holds_exactly(self.dtype, rows):
            raise ValueError(
                f"The rows of {self._array.basename or 'the array'} were {self.dtype} of shape "
                f"{self.row_shape}, and are now {rows.dtype} of shape {rows.shape[1:]}, which it "
                "cannot hold exactly. Give them one type in all the files."
            )
        self._pending.append(rows)
        self.n_rows += len(rows)
        stop = self.n_rows - self.n_rows % self._height
        if stop > self._start:
            self._write(stop)

    def flush(self) -> None:
        self._write(self.n_rows)

    def publish(self, attributes: Json) -> None:
        """Make the appended rows visible, by saving the new length together with `attributes`."""
        self._of_length(self.n_rows).update_attributes(attributes)

    def _of_length(self, n_rows: int) -> zarr.Array:
        metadata = self._array.metadata.update_shape((n_rows, *self.row_shape))
        return for_writing(zarr.Array(zarr.AsyncArray(metadata, self._array.store_path)))

    def _write(self, stop: int) -> None:
        rows = np.concatenate([part.astype(self.dtype, copy=False) for part in self._pending])
        self._of_length(stop)[self._start : stop] = rows[: stop - self._start]
        self._pending = [rows[stop - self._start :].copy()]
        self._start = stop


def holds_exactly(dtype: np.dtype, values: np.ndarray) -> bool:
    """Check whether `values` can be stored as `dtype` without changing any of them."""
    if dtype.kind == "T" or values.dtype.kind in "OUT":
        is_text = values.dtype.kind in "iuUT" or all(isinstance(v, str) for v in values.flat)
        return dtype.kind == "T" and is_text
    if values.dtype == dtype:
        return True
    if {dtype.kind, values.dtype.kind} & set("mM") and dtype.kind != values.dtype.kind:
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        # Compare after the round trip too, since NumPy compares integers with floats as floats.
        kept = values.astype(dtype)
        return all(
            np.array_equal(each, values, equal_nan=dtype.kind != "S")
            for each in (kept, kept.astype(values.dtype))
        )
