"""Loops that NumPy cannot fuse, which Numba compiles at first use and caches on disk.

Numba is slow to import, so import this module only where it is about to be used.

A lookup table holds rows `starts[j]` to `starts[j + 1]` for input column j, one for each knot. A
*position* p is a fractional index into those rows: it interpolates between rows ⌊p⌋ and ⌊p⌋ + 1.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numpy import ndarray

# Code that allocates must pass _nrt=True. The rest needs no reference counts, which compile slowly.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


class _Cache(FunctionCache):
    """Numba's disk cache, made to ignore read and write errors, which only cost a recompile."""

    def load_overload(self, *arguments: object) -> object:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return super().load_overload(*arguments)
        return None

    def save_overload(self, *arguments: object) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            super().save_overload(*arguments)


def compiled(function: Callable[..., object], **options: Any) -> Any:
    """Decorate a function for Numba to compile at its first call, and cache on disk if able."""
    options = {**_OPTIONS, "nogil": True, "fastmath": {"contract"}, **options}
    dispatcher = numba.njit(**options)(function)
    with suppress(RuntimeError):  # no folder can be written to
        dispatcher._cache = _Cache(function)
    return dispatcher


# Like `compiled`, but LLVM must keep the floating-point arithmetic exactly as written.
exact = partial(compiled, fastmath=False)
# For helpers that only compiled code calls. They are cached on disk as part of their caller.
INNER_OPTIONS: Any = _OPTIONS | {"no_cpython_wrapper": True}
inner = numba.njit(**INNER_OPTIONS)
# For a helper that only calls other helpers, which LLVM would otherwise compile again for it.
inlined = numba.njit(inline="always")


@compiled
def find_positions(
    X: ndarray, columns: ndarray, starts: ndarray, knots: ndarray, values: ndarray, counts: ndarray
) -> None:
    """Write each value's position among its column's knots into the last columns of X.

    `columns` lists the columns of X to locate. `values` and `counts` are scratch buffers.
    """
    first = X.shape[1] - len(columns)
    for top in range(0, X.shape[0], len(values)):
        rows = X[top : top + len(values)]
        for j in range(len(columns)):
            own = knots[starts[j] : starts[j + 1]]
            for i in range(len(rows)):
                values[i], counts[i] = rows[i, columns[j]], 0
            for knot in own[1:-1]:  # counting is vectorised, and so beats a binary search
                for i in range(len(rows)):
                    counts[i] += np.int32(knot <= values[i])
            for i in range(len(rows)):
                k = np.uintp(counts[i])
                share = (values[i] - own[k]) / (own[k + np.uintp(1)] - own[k])
                rows[i, first + j] = counts[i] + min(max(share, 0), 1)


@compiled
def fill_table(table: ndarray, starts: ndarray, rises: ndarray, height: float) -> None:
    """Fill the table of a `Lookup` layer, which is a piecewise-linear function of each input.

    Rows `starts[j]` to `starts[j + 1]` of `table` are the function's values at the knots of input
    j. They start at 0, and each is the one before plus `height` times a row of `rises`.
    """
    for j in range(len(starts) - 1):
        for u in range(table.shape[1]):
            table[starts[j], u] = 0
        for k in range(starts[j] + 1, starts[j + 1]):
            for u in range(table.shape[1]):
                table[k, u] = table[k - 1, u] + height * rises[k - 1, u]


@compiled
def add_lookups(Z: ndarray, X: ndarray, starts: ndarray, table: ndarray) -> None:
    """Add to Z the lookup table's rows, interpolated at the positions in X's last columns."""
    first = X.shape[1] - (len(starts) - 1)
    for i in range(X.shape[0]):
        for j in range(len(starts) - 1):
            position, highest = X[i, first + j], starts[j + 1] - starts[j] - 2
            whole = highest if position >= highest else int(position) if position > 0 else 0
            share, low = position - X.dtype.type(whole), starts[j] + whole
            for u in range(Z.shape[1]):
                Z[i, u] += table[low, u] + share * (table[low + 1, u] - table[low, u])


@exact
def adam_sweep(
    x: ndarray, mean: ndarray, square: ndarray, gradient: ndarray, constants: ndarray
) -> None:
    """Take one Adam step in place, updating x and both running sums in a single loop."""
    momentum, smoothing, rate = constants[0], constants[1], constants[2]
    shrinkage, floor, epsilon = constants[3], constants[4], constants[5]
    for i in range(len(x)):
        g = gradient[i] + floor
        m, v = momentum * mean[i] + g, smoothing * square[i] + g * g
        mean[i], square[i] = m, v
        x[i] = shrinkage * x[i] - rate * m / (np.sqrt(v) + epsilon)
