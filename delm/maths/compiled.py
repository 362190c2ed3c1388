"""The loops that NumPy cannot fuse. Numba compiles each at its first use, and keeps it on disk.

Numba is slow to import, so this module is imported only where it is about to be used.

A lookup table has a run of rows for each column, from `starts[j]` to `starts[j + 1]`. A position
p in that column means the point p − ⌊p⌋ of the way from the run's row ⌊p⌋ to the next.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import ndarray

_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
_RUN = 256  # rows that stay in cache


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    try:
        return numba.njit(cache=True, **_OPTIONS | options)(function)
    except RuntimeError:  # no folder can be written to
        return numba.njit(**_OPTIONS | options)(function)


@compiled
def find_positions(X: ndarray, columns: ndarray, starts: ndarray, knots: ndarray) -> None:
    """Fill the last columns of X with the positions of some of its first among their knots."""
    first = X.shape[1] - len(columns)
    values, counts = np.empty(_RUN, X.dtype), np.empty(_RUN, np.int32)
    for top in range(0, X.shape[0], _RUN):
        rows = X[top : top + _RUN]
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


@numba.njit(inline="always")
def _place(position: Any, start: int, stop: int, n_units: Any) -> tuple[Any, Any]:
    """Give a position's whole part, and its row's offset in the flat table.

    Offsets are unsigned, which spares the inner loops a test for negative indices.
    """
    whole = max(0, min(int(position), stop - start - 2))
    return whole, np.uintp(start + whole) * n_units


@compiled
def add_lookups(Z: ndarray, X: ndarray, starts: ndarray, table: ndarray) -> None:
    """Add to Z the table's interpolated row for each of the positions that X ends in."""
    first, n_units = X.shape[1] - (len(starts) - 1), np.uintp(Z.shape[1])
    values = table.reshape(-1)
    for i in range(X.shape[0]):
        z = Z[i]
        for j in range(len(starts) - 1):
            whole, low = _place(X[i, first + j], starts[j], starts[j + 1], n_units)
            share, high = X[i, first + j] - X.dtype.type(whole), low + n_units
            for u in range(n_units):
                z[u] += values[low + u] + share * (values[high + u] - values[low + u])


@compiled
def fill_table(table: ndarray, starts: ndarray, rises: ndarray, height: float) -> None:
    """Sum each column's rises, times their height, from each knot to the next."""
    for j in range(len(starts) - 1):
        for u in range(table.shape[1]):
            table[starts[j], u] = 0
        for k in range(starts[j], starts[j + 1] - 1):
            for u in range(table.shape[1]):
                table[k + 1, u] = table[k, u] + height * rises[k, u]


@compiled
def rise_gradient(
    out: ndarray, X: ndarray, starts: ndarray, D: ndarray, centres: ndarray, height: float
) -> None:
    """Fill `out` with the gradient in the rises, given that in the pre-activations, D."""
    first, n_units = X.shape[1] - (len(starts) - 1), np.uintp(D.shape[1])
    above, sums, errors = np.empty(D.shape[1], D.dtype), out.reshape(-1), D.reshape(-1)
    for j in range(len(starts) - 1):
        start, stop = starts[j], starts[j + 1]
        for k in range(start, stop):
            for u in range(n_units):
                out[k, u] = 0
        for i in range(X.shape[0]):
            whole, low = _place(X[i, first + j], start, stop, n_units)
            share, row = X[i, first + j] - X.dtype.type(whole), np.uintp(i) * n_units
            for u in range(n_units):
                sums[low + n_units + u] += share * errors[row + u]
            share = X.dtype.type(1) - share
            for u in range(n_units):
                sums[low + u] += share * errors[row + u]
        # A rise lifts all the table's rows above it.
        for u in range(n_units):
            above[u] = 0
        for k in range(starts[j + 1] - 1, starts[j] - 1, -1):
            for u in range(n_units):
                out[k, u], above[u] = above[u], above[u] + out[k, u]
        for k in range(starts[j], starts[j + 1]):
            centre = centres[k]
            for u in range(n_units):
                out[k, u] = height * (out[k, u] - centre * above[u])


@compiled
def table_variances(starts: ndarray, table: ndarray) -> ndarray:
    """Give the variance of each column's rows of the table, summed over the units."""
    variances = np.empty(len(starts) - 1)
    sums, squares = np.empty(table.shape[1], table.dtype), np.empty(table.shape[1], table.dtype)
    for j in range(len(starts) - 1):
        for u in range(table.shape[1]):
            sums[u] = squares[u] = 0
        for k in range(starts[j], starts[j + 1]):
            for u in range(table.shape[1]):
                sums[u] += table[k, u]
                squares[u] += table[k, u] * table[k, u]
        count, variances[j] = starts[j + 1] - starts[j], 0
        for u in range(table.shape[1]):
            variances[j] += squares[u] / count - (sums[u] / count) ** 2
    return variances


@compiled
def rectify(Z: ndarray, bias: ndarray) -> None:
    """Overwrite Z with max(Z + bias, 0)."""
    zero = Z.dtype.type(0)
    for i in range(Z.shape[0]):
        for u in range(Z.shape[1]):
            z = Z[i, u] + bias[u]
            Z[i, u] = zero if z < zero else z


@compiled
def through_rectifier(D: ndarray, S: ndarray, sums: ndarray) -> None:
    """Zero the errors D of the outputs S that are off, and fill `sums` with each unit's total."""
    zero = D.dtype.type(0)
    for u in range(D.shape[1]):
        sums[u] = zero
    for i in range(D.shape[0]):
        for u in range(D.shape[1]):
            D[i, u] = error = D[i, u] * D.dtype.type(S[i, u] > zero)
            sums[u] += error


@compiled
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
