"""Aligned rows of features, targets and weights, and the steps that prepare them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, Protocol, Self

import numpy as np

from delm.data.columns import Column, bytes_per_row, retile
from delm.data.spans import Span
from delm.layers import Layer
from delm.maths.devices import HOST, Array, Device, device_of, namespace


@dataclass(frozen=True)
class Block:
    """Rows in memory. They may be views of the user's arrays, so they are never written to.

    Attributes
    ----------
    keys
        A hash of each row's content, in a sample of rows.
    groups
        What says which rows are to be held out together, if anything does.
    raw
        The rows as they were before any layer, if a step has kept them.
    start
        The first row's place in the dataset, until a step drops rows.
    """

    X: Array
    y: Any = None
    weights: Any = None
    keys: Any = None
    groups: Any = None
    raw: Any = None
    start: int = 0

    def __len__(self) -> int:
        return int(self.X.shape[0])

    def __getitem__(self, rows: slice | np.ndarray) -> "Block":
        return Block(**{name: _rows_of(array, rows) for name, array in self.arrays().items()})

    def on(self, device: Device) -> "Block":
        """Move the rows to a device. Their keys stay in NumPy."""
        if device == HOST and all(isinstance(a, np.ndarray) for a in self.arrays().values()):
            return self
        X, y, weights = device.put((self.X, self.y, self.weights))
        return replace(self, X=X, y=y, weights=weights)

    def arrays(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if v is not None and k != "start"}

    @property
    def places(self) -> np.ndarray:
        """Each row's place in the dataset, until a step drops rows."""
        return np.arange(self.start, self.start + len(self), dtype=np.uint64)

    def where(self, kept: np.ndarray) -> "Block":
        return self if kept.all() else self[kept]

    def weights_or_ones(self) -> Array:
        return device_of(self.X).ones(len(self)) if self.weights is None else self.weights

    @staticmethod
    def concatenate(blocks: list["Block"]) -> "Block":
        joined: dict[str, Any] = {
            name: namespace(first).concat([getattr(block, name) for block in blocks])
            for name, first in blocks[0].arrays().items()
        }
        return Block(**joined)


def _rows_of(array: Array, rows: slice | np.ndarray) -> Array:
    if isinstance(array, np.ndarray):
        if isinstance(rows, np.ndarray) and rows.dtype.kind == "i":
            return array.take(rows, axis=0)  # which is faster than indexing
        return array[rows]
    if isinstance(rows, slice):
        return array[slice(*rows.indices(array.shape[0])), ...]
    places = np.flatnonzero(rows) if rows.dtype == bool else rows
    return namespace(array).take(array, device_of(array).put(places), axis=0)


Step = Layer | Callable[[Block], Block]


class Source(Protocol):
    """Where a dataset's rows come from.

    Attributes
    ----------
    row_bytes
        One row, as stored.
    chunk_rows, chunk_bytes
        The unit of reading, and the memory that it takes.
    n_pieces
        How many spans it can be cut into.
    travels
        Whether a span's rows are all in memory while its task runs.
    """

    n_rows: int
    width: int
    dtype: np.dtype
    row_bytes: int
    chunk_rows: int
    chunk_bytes: int
    n_pieces: int
    travels: bool

    def span(self, start: int, stop: int, tile_rows: int) -> Span:
        """Streams those rows as blocks of up to `tile_rows`."""


class Columns:
    """Arrays of one length, named as the fields of `Block` and each chunked in its own way."""

    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = columns
        X = columns["X"]
        self.n_rows = X.shape[0]
        self.width = prod(X.shape[1:])
        self.dtype = X.dtype
        sizes = [(bytes_per_row(c.shape, c.dtype), c.chunk_rows) for c in columns.values()]
        self.row_bytes = sum(size for size, _ in sizes)
        self.chunk_rows, self.n_pieces = X.chunk_rows, self.n_rows
        self.chunk_bytes = sum(size * rows for size, rows in sizes)
        self.travels = any(column.travels for column in columns.values())

    def span(self, start: int, stop: int, tile_rows: int) -> Span:
        spans = [column.span(start, stop) for column in self.columns.values()]
        return Span.combine(partial(_aligned, list(self.columns), start, tile_rows), spans)


def _aligned(
    names: list[str], start: int, tile_rows: int, *streams: Iterator[np.ndarray]
) -> Iterator[Block]:
    for tiles in zip(*(retile(stream, tile_rows) for stream in streams), strict=True):
        yield Block(**dict(zip(names, tiles, strict=True)), start=start)
        start += len(tiles[0])


@dataclass(frozen=True)
class Dataset:
    """A source, and the steps that every block goes through. A layer is a step that maps X."""

    source: Source
    steps: tuple[Step, ...] = ()

    def then(self, *steps: Step) -> Self:
        return replace(self, steps=self.steps + steps)

    @property
    def n_rows(self) -> int:
        """The rows of the source. Steps may drop some."""
        return self.source.n_rows

    @property
    def layers(self) -> list[Layer]:
        return [step for step in self.steps if isinstance(step, Layer)]

    @property
    def width(self) -> int:
        return self.layers[-1].shape[1] if self.layers else self.source.width

    @property
    def dtype(self) -> np.dtype:
        return self.layers[-1].dtype if self.layers else self.source.dtype


def prepare(block: Block, steps: tuple[Step, ...]) -> Block:
    """Take a block through steps. A layer gets X on its own device, and other steps get NumPy."""
    for step in steps:
        if isinstance(step, Layer):
            block = replace(block, X=step(step.device.put(block.X)))
        else:
            block = step(block.on(HOST))
    return block
