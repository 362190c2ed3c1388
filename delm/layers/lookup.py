"""A first layer that learns a piecewise-linear function of each numeric column of a table."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np
from scipy.sparse import csr_array

from delm.layers.base import NumPyLayer
from delm.layers.dense import Dense
from delm.maths.activations import clip
from delm.maths.devices import HOST, Array, cast, overwrite

_BUFFER_ROWS = 256  # rows that stay in cache


def _knot_starts(counts: tuple[int, ...], n_knots: int) -> np.ndarray:
    """Return the index of each column's first knot, then the total. Raise if inconsistent.

    The compiled loops do not check bounds, so the counts must be validated here.
    """
    starts = np.cumsum([0, *counts], dtype=np.int64)
    if starts[-1] != n_knots or min(counts, default=0) < 2:
        raise ValueError("a layer's knots do not agree with their counts")
    return starts


@dataclass(frozen=True, eq=False)
class Bins(NumPyLayer):
    """Appends to X the position of each of some `columns` among that column's ascending knots.

    The position is k at knot k, linear between knots, and constant beyond the ends. `knots` holds
    all the columns' knots end to end, and `counts` has the number for each column.
    """

    kind = "bins"
    schema: ClassVar = {"width": None, "columns": None, "counts": None, "knots": "k"}
    knots: np.ndarray
    width: int
    columns: tuple[int, ...]
    counts: tuple[int, ...]

    def __post_init__(self) -> None:
        _knot_starts(self.counts, len(self.knots))
        is_within = all(0 <= j < self.width for j in self.columns)
        if len(self.columns) != len(self.counts) or not is_within:
            raise ValueError("a layer bins columns that it does not have")

    @property
    def shape(self) -> tuple[int, int]:
        return self.width, self.width + len(self.columns)

    @property
    def dtype(self) -> np.dtype:
        return self.knots.dtype

    @property
    def flops(self) -> int:
        return 400 * len(self.columns)

    @cached_property
    def starts(self) -> np.ndarray:
        return _knot_starts(self.counts, len(self.knots))

    def __call__(self, X: np.ndarray) -> np.ndarray:
        from delm.maths.compiled import find_positions

        out = np.empty((len(X), self.shape[1]), self.dtype)
        out[:, : self.width] = X
        buffers = np.empty(_BUFFER_ROWS, self.dtype), np.empty(_BUFFER_ROWS, np.int32)
        columns = np.array(self.columns, np.int64)
        find_positions(out, columns, self.starts, self.knots.copy(), *buffers)
        return out


@dataclass(frozen=True, eq=False)
class Lookup(Dense):
    """A dense layer that also adds a learned piecewise-linear function of each binned column.

    It takes the output of `Bins`, and computes g(X·weights + height·(R − centres)·rises + bias). R
    has one *ramp*, clip(position − k, 0, 1), for each knot k of each binned column. In NumPy, R is
    never formed: a position interpolates two rows of a table of the cumulative rises, so the cost
    does not grow with the number of knots.
    """

    kind = "lookup"
    schema: ClassVar = Dense.schema | {
        "height": None,
        "counts": None,
        "rises": "ku",
        "centres": "k",
    }
    learned: ClassVar = "weights", "bias", "rises"
    rises: Array
    centres: Array
    height: float
    counts: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        _knot_starts(self.counts, self.rises.shape[0])

    @property
    def shape(self) -> tuple[int, int]:
        return self.weights.shape[0] + len(self.counts), self.weights.shape[1]

    @property
    def flops(self) -> int:
        return 2 * (self.weights.shape[0] + 8 * len(self.counts)) * self.shape[1]

    @cached_property
    def starts(self) -> np.ndarray:
        return _knot_starts(self.counts, self.rises.shape[0])

    def select_units(self, units: np.ndarray) -> Self:
        arrays: dict[str, Array] = {k: getattr(self, k).take(units, axis=-1) for k in self.learned}
        return replace(self, **arrays)

    def ramp_starts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each ramp's input column, and the position at which it starts to rise."""
        columns = np.repeat(np.arange(self.weights.shape[0], self.shape[0]), self.counts)
        return columns, np.concatenate([np.arange(n, dtype=self.dtype) for n in self.counts])

    def table(self) -> np.ndarray:
        """Return each unit's piecewise-linear function at every knot: height·cumsum(rises)."""
        from delm.maths.compiled import fill_table

        table = np.empty(self.rises.shape, self.dtype)
        rises = np.require(self.rises, None, ["C", "W"])
        fill_table(table, self.starts, rises, self.dtype.type(self.height))
        return table

    def _interpolation(self, X: np.ndarray) -> csr_array:
        """Return the sparse matrix of each row's interpolation weights on the table's rows."""
        positions = X[:, self.weights.shape[0] :]
        wholes = np.nan_to_num(positions).astype(np.int32).clip(0, np.subtract(self.counts, 2))
        fractions, lows = (positions - wholes).astype(self.dtype), wholes + self.starts[:-1]
        shares, places = np.hstack([1 - fractions, fractions]), np.hstack([lows, lows + 1])
        ends = np.arange(len(X) + 1) * places.shape[1]
        return csr_array((shares.ravel(), places.ravel(), ends), (len(X), self.starts[-1]))

    def _ramps(self, X: Array) -> Array:
        columns, bottoms = self.device.put(self.ramp_starts())
        ramps = clip(self.device.xp.take(X, columns, axis=1) - bottoms, 0, 1)
        return self.height * (ramps - cast(self.centres, self.dtype))

    def _product_into(self, X: Array, out: Array) -> Array:
        Z = overwrite(out, "matmul", X[:, : self.weights.shape[0]], self.weights)
        if self.device != HOST:
            Z += self._ramps(X) @ self.rises
            return Z
        from delm.maths.compiled import add_lookups

        table = self.table()
        table[: self.counts[0]] -= self.height * (self.centres @ self.rises)
        add_lookups(Z, np.require(X, None, ["C", "W"]), self.starts, table)
        return Z

    def backward(self, X: Array, memo: Array, error: Array, gradient: Self, name: str) -> Array:
        error = super().backward(X[:, : self.weights.shape[0]], memo, error, gradient, name)
        if self.device != HOST:
            overwrite(gradient.rises, "matmul", self._ramps(X).T, error)
            return error
        # A rise is added to all its column's later table rows, so it gets their summed gradient.
        of_table = self._interpolation(X).T @ error
        for start, stop in pairwise(self.starts.tolist()):
            above = np.cumsum(of_table[start:stop][::-1], axis=0)[::-1] - of_table[start:stop]
            centring = np.outer(self.centres[start:stop], gradient.bias)
            gradient.rises[start:stop] = self.height * (above - centring)
        return error
