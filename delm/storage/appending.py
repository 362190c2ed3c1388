"""Writing a stream of unknown length into a zarr array."""

from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store

from delm.data.zarr_arrays import create_array, for_reading, for_writing, read, usual_height


class Appender:
    """Writes whole chunks, so that none is read back, and each row goes out once."""

    def __init__(self, array: zarr.Array, n_rows: int) -> None:
        """Anything beyond `n_rows` is left from a failed append, and is written over."""
        self._array, self._height = for_writing(array), array.chunks[0]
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
        self._pending.append(rows)
        self.n_rows += len(rows)
        if (stop := self.n_rows - self.n_rows % self._height) > self._start:
            self._write(stop)

    def close(self) -> None:
        self._write(self.n_rows)
        self._array.resize((self.n_rows, *self.row_shape))

    def _write(self, stop: int) -> None:
        if stop > self._array.shape[0]:  # by doubling, since a resize lists every chunk
            self._array.resize((2 * stop, *self.row_shape))
        is_text = self.dtype.kind == "T"
        parts: list[Any] = [p.astype(self.dtype) if is_text else p for p in self._pending]
        rows = np.concatenate(parts, dtype=None if is_text else self.dtype, casting="unsafe")
        self._array[self._start : stop] = rows[: stop - self._start]
        self._pending = [rows[stop - self._start :].copy()]
        self._start = stop
