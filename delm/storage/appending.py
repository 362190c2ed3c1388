"""Adding rows to what is stored, by one protocol for datasets, arrays and folders of Parquet.

The writer takes the lock, puts its rows where no reader looks, and then commits them by replacing
one record. Whatever a failed append leaves is written over by the next.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import zarr
from zarr.abc.store import Store

from delm.data.zarr_arrays import MARK, create_array, for_reading, for_writing, read, usual_height
from delm.storage.stores import Location, mark_of


class Appendable(ABC):
    """An output that is open for more rows. `record` says what it holds, and is saved last."""

    record: dict[str, Any]

    @abstractmethod
    def __init__(self, place: Location) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...


Output = TypeVar("Output", bound=Appendable)


@contextmanager
def appending(place: Location, kind: type[Output]) -> Iterator[Output]:
    """Open an output for more rows, which count only if the block succeeds."""
    if place.filesystem.isfile(place.path):
        raise FileExistsError(f"{place.url} is a file, so nothing is appended. Unzip it first.")
    with place.locked():
        yield (output := kind(place))
        output.commit()


class ZarrRows(Appendable):
    """A zarr array, or a group of them. `appenders` has those that are being written."""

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
        """Open an array after its first `n_rows`, which by default are all that count."""
        if name not in self.appenders:
            array = zarr.open_array(self.store, path=name, mode="r+", zarr_format=3)
            self.appenders[name] = Appender(array, self.n_rows_before if n_rows is None else n_rows)
        return self.appenders[name]

    def commit(self) -> None:
        for appender in self.appenders.values():
            appender.flush()
        if self._is_array:  # whose shape and record are one file
            self.appenders[""].publish({MARK: self.record})
            return
        root = zarr.open_group(self.store, mode="r+", use_consolidated=False, zarr_format=3)
        # Format 1 has no count, so its readers would see the rows of an append that fails here.
        root.attrs[MARK] = mark_of(root) | {"n_rows": self.n_rows_before, "format": 2}
        for appender in self.appenders.values():
            appender.publish({})
        root.attrs[MARK] = self.record | {"n_rows": self.n_rows, "format": 2}


class Appender:
    """Writes whole chunks beyond an array's end, so that none is read back or seen too soon."""

    def __init__(self, array: zarr.Array, n_rows: int) -> None:
        self._array, self._height = array, array.chunks[0]
        self._start = n_rows - n_rows % self._height
        self._pending = [read(for_reading(array), slice(self._start, n_rows), is_fresh=True)]
        self.n_rows = n_rows

    @classmethod
    def create(
        cls, store: Store, name: str, row_shape: tuple[int, ...], dtype: np.dtype, height: int = 0
    ) -> "Appender":
        height = height or usual_height((1, *row_shape), dtype)
        return cls(create_array(store, name, (height, *row_shape), dtype, height), 0)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._array.dtype)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape[1:])

    def append(self, rows: np.ndarray) -> None:
        """Add rows. Raises if they have another shape, or if storing would change a value."""
        if rows.shape[1:] != self.row_shape or not holds_exactly(self.dtype, rows):
            raise ValueError(
                f"The rows of {self._array.basename or 'the array'} were {self.dtype} of shape "
                f"{self.row_shape}, and are now {rows.dtype} of shape {rows.shape[1:]}, which it "
                "cannot hold exactly. Give them one type in all the files."
            )
        self._pending.append(rows)
        self.n_rows += len(rows)
        if (stop := self.n_rows - self.n_rows % self._height) > self._start:
            self._write(stop)

    def flush(self) -> None:
        self._write(self.n_rows)

    def publish(self, attributes: dict[str, Any]) -> None:
        """Save the array's new length, and these attributes with it."""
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
    """Whether an array of that type would give these values back."""
    if dtype.kind == "T" or values.dtype.kind in "OUT":
        is_text = values.dtype.kind in "iuUT" or all(isinstance(v, str) for v in values.flat)
        return dtype.kind == "T" and is_text
    if values.dtype == dtype:
        return True
    if {dtype.kind, values.dtype.kind} & set("mM") and dtype.kind != values.dtype.kind:
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        # Both ways, since NumPy compares a large integer with a float as a float.
        kept = values.astype(dtype)
        return all(
            np.array_equal(each, values, equal_nan=dtype.kind != "S")
            for each in (kept, kept.astype(values.dtype))
        )
