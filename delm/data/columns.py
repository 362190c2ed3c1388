"""Wrap X, y or the weights as arrays that a task can read a few rows at a time."""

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
    """One input array of a dataset (all of X, y or the weights), readable by ranges of rows.

    Attributes
    ----------
    chunk_rows
        The most rows that reading holds in memory at once.
    travels
        Whether the rows are sent to a task as its inputs, and so are all in memory while it runs.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int
    travels: bool

    def span(self, start: int, stop: int) -> Span:
        """Return a `Span` that yields rows `start` to `stop` as NumPy arrays of any length."""


class Packed(ABC):
    """Base class of arrays that, like sparse ones, are sliced cheaply and then made dense."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @abstractmethod
    def toarray(self) -> np.ndarray: ...


class FileRows(Packed):
    """A range of rows of an array in a file, such as an h5py dataset, read only by `toarray`."""

    def __init__(self, array: Any, rows: range | None = None) -> None:
        self._array, self.dtype = array, array.dtype
        self._rows = range(len(array)) if rows is None else rows

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self._rows), *self._array.shape[1:]

    def __getitem__(self, rows: slice) -> "FileRows":
        return FileRows(self._array, self._rows[rows])

    def toarray(self) -> np.ndarray:
        return to_numpy(self._array[self._rows.start : self._rows.stop])

    def __reduce__(self) -> tuple[object, ...]:
        array = self._array
        if is_hdf5(array):  # an open h5py file cannot be pickled, so send its path
            path = os.path.abspath(array.file.filename)
            array = _Hdf5(path, array.name, array.shape, array.dtype)
        return FileRows, (array, self._rows)


@dataclass(frozen=True)
class _Hdf5:
    path: str
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        import h5py

        with h5py.File(self.path, "r") as file:
            return file[self.name][rows]


def is_packed(array: object) -> bool:
    return isinstance(array, Packed) or scipy.sparse.issparse(array)


def bytes_per_row(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return max(1, prod(shape[1:]) * dtype.itemsize)


class MemoryColumn:
    """A `Column` backed by a NumPy array, or by a sparse or `Packed` one made dense in chunks."""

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
    """Convert a chunk to a dense NumPy array. Masked values become NaN, so checks catch them."""
    if is_packed(chunk):
        return chunk.toarray()
    if np.ma.is_masked(chunk):
        return chunk.astype(float if chunk.dtype.kind in "biuf" else object).filled(np.nan)
    chunk = np.asarray(chunk)
    return chunk.astype(object) if chunk.dtype.kind == "T" else chunk


def retile(chunks: Iterator[np.ndarray], tile_rows: int) -> Iterator[np.ndarray]:
    """Regroup a stream of chunks into tiles of `tile_rows` rows. The last may be shorter."""
    pieces: list[np.ndarray] = []
    missing = tile_rows
    for chunk in chunks:
        while len(chunk):
            piece, chunk = chunk[:missing], chunk[missing:]
            pieces.append(piece)
            missing -= len(piece)
            if not missing:
                yield _concatenate_contiguous(pieces)
                pieces, missing = [], tile_rows
    if pieces:
        yield _concatenate_contiguous(pieces)


def _concatenate_contiguous(pieces: list[np.ndarray]) -> np.ndarray:
    # Always C order, so that BLAS rounds the same way however the rows were stored.
    return np.ascontiguousarray(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))
