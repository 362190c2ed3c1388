"""The loops that NumPy cannot fuse. Numba compiles each at its first use, and keeps it on disk.

Numba is slow to import, so this module is imported only where it is about to be used.

A lookup table has a run of rows for each column, from `starts[j]` to `starts[j + 1]`. A position
p in that column means the point p − ⌊p⌋ of the way from the run's row ⌊p⌋ to the next.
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
    """Numba's cache on disk. If it cannot be read or written, that costs only time."""

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return super().load_overload(*arguments)

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            super().save_overload(*arguments)


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function at its first call, and keep the result on disk if that is possible."""
    options = {**_OPTIONS, "nogil": True, "fastmath": {"contract"}, **options}
    dispatcher = numba.njit(**options)(function)
    with suppress(RuntimeError):  # no folder can be written to
        dispatcher._cache = _Cache(function)
    return dispatcher


# For code whose arithmetic LLVM must leave as it is written.
exact = partial(compiled, fastmath=False)
# For its parts, which Python never calls, and which are kept on disk within their caller.
INNER_OPTIONS: Any = _OPTIONS | {"no_cpython_wrapper": True}
inner = numba.njit(**INNER_OPTIONS)
# A part that only calls others. LLVM would otherwise compile those once more for it.
inlined = numba.njit(inline="always")


@compiled
def find_positions(
    X: ndarray, columns: ndarray, starts: ndarray, knots: ndarray, values: ndarray, counts: ndarray
) -> None:
    """Fill the last columns of X with the positions of some of its first among their knots.

    `values` and `counts` are buffers for a run of rows.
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
    for j in range(len(starts) - 1):
        for u in range(table.shape[1]):
            table[starts[j], u] = 0
        for k in range(starts[j] + 1, starts[j + 1]):
            for u in range(table.shape[1]):
                table[k, u] = table[k - 1, u] + height * rises[k - 1, u]


@compiled
def add_lookups(Z: ndarray, X: ndarray, starts: ndarray, table: ndarray) -> None:
    """Add to Z the table's interpolated row for each of the positions that X ends in."""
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
    """Update Adam's averages and its parameters, in one sweep."""
    momentum, smoothing, rate = constants[0], constants[1], constants[2]
    shrinkage, floor, epsilon = constants[3], constants[4], constants[5]
    for i in range(len(x)):
        g = gradient[i] + floor
        m, v = momentum * mean[i] + g, smoothing * square[i] + g * g
        mean[i], square[i] = m, v
        x[i] = shrinkage * x[i] - rate * m / (np.sqrt(v) + epsilon)
