"""Datasets: aligned blocks of features, targets and weights, and the steps applied to each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Protocol, Self

import numpy as np

from delm.data.columns import Column, bytes_per_row, retile
from delm.data.spans import Span
from delm.layers import Layer
from delm.maths.devices import HOST, Array, Device, device_of, namespace


@dataclass(frozen=True)
class Block:
    """Some rows of a dataset, in memory. Never write to them: they may be the user's arrays.

    Attributes
    ----------
    keys
        An integer per row, used to sample rows or assign folds. Usually a hash of the row.
    groups
        A value per row that decides which rows are held out together.
    raw
        X as it was before any layer, if a step has kept it.
    start
        The first row's position in the dataset. Not valid after a step has dropped rows.
    """

    X: Array
    y: Array = None
    weights: Array = None
    keys: Array = None
    groups: Array = None
    raw: Array = None
    start: int = 0

    def __len__(self) -> int:
        return int(self.X.shape[0])

    def __getitem__(self, rows: slice | np.ndarray) -> "Block":
        return Block(**{name: _rows_of(array, rows) for name, array in self.arrays().items()})

    def on(self, device: Device) -> "Block":
        """Move X, y and the weights to a device. The other arrays stay where they are."""
        if device == HOST and all(isinstance(a, np.ndarray) for a in self.arrays().values()):
            return self
        X, y, weights = device.put((self.X, self.y, self.weights))
        return replace(self, X=X, y=y, weights=weights)

    def arrays(self) -> dict[str, Array]:
        return {k: v for k, v in vars(self).items() if v is not None and k != "start"}

    @property
    def places(self) -> np.ndarray:
        """Each row's position in the dataset. Not valid after a step has dropped rows."""
        return np.arange(self.start, self.start + len(self), dtype=np.uint64)

    def where(self, kept: np.ndarray) -> "Block":
        return self if kept.all() else self[kept]

    def weights_or_ones(self) -> Array:
        return device_of(self.X).ones(len(self)) if self.weights is None else self.weights

    @staticmethod
    def concatenate(blocks: list["Block"]) -> "Block":
        joined: dict[str, Array] = {
            name: namespace(first).concat([getattr(block, name) for block in blocks])
            for name, first in blocks[0].arrays().items()
        }
        return Block(**joined)


def _rows_of(array: Array, rows: slice | np.ndarray) -> Array:
    if isinstance(array, np.ndarray):
        if isinstance(rows, np.ndarray) and rows.dtype.kind == "i":
            return array.take(rows, axis=0)  # faster than fancy indexing
        return array[rows]
    if isinstance(rows, slice):
        return array[slice(*rows.indices(array.shape[0])), ...]
    places = np.flatnonzero(rows) if rows.dtype == bool else rows
    return namespace(array).take(array, device_of(array).put(places), axis=0)


Step = Layer | Callable[[Block], Block]


class Source(Protocol):
    """The origin of a dataset's rows, such as the user's arrays or a cache.

    Attributes
    ----------
    row_bytes
        The size of one row as stored.
    chunk_rows, chunk_bytes
        The number of rows that are read at once, and the memory that they take.
    n_pieces
        The most ranges of rows that the source can be split into.
    travels
        Whether the rows are sent to a task as its inputs, and so are all in memory while it runs.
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
        """Return a `Span` that yields rows `start` to `stop` in blocks of up to `tile_rows`."""


class Columns:
    """A `Source` of equally long arrays, keyed by `Block` field. Their chunks may differ."""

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
    """A source of rows, and the steps applied to each block: layers (which map X) or functions."""

    source: Source
    steps: tuple[Step, ...] = ()

    def then(self, *steps: Step) -> Self:
        return replace(self, steps=self.steps + steps)

    @property
    def n_rows(self) -> int:
        """The number of rows in the source, before any step drops some."""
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
    """Apply steps to a block. A layer receives X on its own device; functions receive NumPy."""
    for step in steps:
        if isinstance(step, Layer):
            block = replace(block, X=step(step.device.put(block.X)))
        else:
            block = step(block.on(HOST))
    return block
