"""Arrays whose rows can be streamed inside a task."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, Protocol

import numpy as np
import scipy.sparse

from delm.data.kinds import is_hdf5
from delm.data.spans import Span, Value

READ_BYTES = 4 * 2**20


class Column(Protocol):
    """X, y or the weights.

    Attributes
    ----------
    chunk_rows
        The most rows that reading holds in memory at once.
    travels
        Whether a span's rows are inputs of its task, and so are all in memory while it runs.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int
    travels: bool

    def span(self, start: int, stop: int) -> Span:
        """Streams those rows as NumPy arrays of any lengths."""


class Packed(ABC):
    """An array that, like a sparse one, is expanded or read only a few rows at a time."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @abstractmethod
    def toarray(self) -> np.ndarray: ...


class Unread(Packed):
    """Some rows of an array in a file, such as an h5py dataset, that are read when they are due."""

    def __init__(self, array: Any, rows: range | None = None) -> None:
        self._array, self.dtype = array, array.dtype
        self._rows = range(len(array)) if rows is None else rows

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self._rows), *self._array.shape[1:]

    def __getitem__(self, rows: slice) -> "Unread":
        return Unread(self._array, self._rows[rows])

    def toarray(self) -> np.ndarray:
        return to_numpy(self._array[self._rows.start : self._rows.stop])

    def __reduce__(self) -> tuple[Any, ...]:
        array = self._array
        if is_hdf5(array):  # whose open file cannot travel
            array = _Hdf5(
                os.path.abspath(array.file.filename), array.name, array.shape, array.dtype
            )
        return Unread, (array, self._rows)


@dataclass(frozen=True)
class _Hdf5:
    path: str
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> Any:
        import h5py

        with h5py.File(self.path, "r") as file:
            return file[self.name][rows]


def is_packed(array: Any) -> bool:
    return isinstance(array, Packed) or scipy.sparse.issparse(array)


def bytes_per_row(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return max(1, prod(shape[1:]) * dtype.itemsize)


class MemoryColumn:
    """A NumPy array, or a packed matrix that is expanded a few rows at a time."""

    travels = True

    def __init__(self, array: Any) -> None:
        self.array = array
        self.shape, self.dtype = array.shape, array.dtype
        self.chunk_rows = 1
        if is_packed(array):
            self.chunk_rows += READ_BYTES // bytes_per_row(self.shape, self.dtype)

    def span(self, start: int, stop: int) -> Span:
        return Span(partial(_read_memory, self.chunk_rows), [Value(self.array[start:stop])])


def _read_memory(chunk_rows: int, array: Any) -> Iterator[np.ndarray]:
    if is_packed(array):
        for start in range(0, array.shape[0], chunk_rows):
            yield array[start : start + chunk_rows].toarray()
    else:
        yield array


def to_numpy(chunk: Any) -> np.ndarray:
    """A chunk as a plain array. Masked values become missing ones, so that they are caught."""
    if is_packed(chunk):
        return chunk.toarray()
    if np.ma.is_masked(chunk):
        return chunk.astype(float if chunk.dtype.kind in "biuf" else object).filled(np.nan)
    chunk = np.asarray(chunk)
    return chunk.astype(object) if chunk.dtype.kind == "T" else chunk


def retile(chunks: Iterator[np.ndarray], tile_rows: int) -> Iterator[np.ndarray]:
    """Cut a stream into tiles of `tile_rows`, whatever its chunks. The last may be short."""
    pieces: list[np.ndarray] = []
    missing = tile_rows
    for chunk in chunks:
        while len(chunk):
            piece, chunk = chunk[:missing], chunk[missing:]
            pieces.append(piece)
            missing -= len(piece)
            if not missing:
                yield _joined(pieces)
                pieces, missing = [], tile_rows
    if pieces:
        yield _joined(pieces)


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    # One memory order, so that BLAS rounds the same way however the rows were stored.
    return np.ascontiguousarray(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))
