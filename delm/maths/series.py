"""Compiled loops for the ROCKET transform, which convolves time series with fixed kernels.

A kernel has nine taps: three of weight 2 and six of weight −1. So its response is three times the
sum of those three, minus the sum of all nine, which every kernel of one dilation shares.

A *case* is one series, of shape (channels, steps). A *group* is one kernel at one dilation, summed
over some channels.
"""

from functools import partial

import numba
import numpy as np
from numpy import ndarray

from delm.maths.compiled import compiled

_allocating = partial(compiled, _nrt=True)
# Sums may be reordered, which lets them be vectorised.
_summing = partial(_allocating, fastmath={"contract", "reassoc", "nsz"})


@numba.njit(inline="always")
def _dilate(padded: ndarray, base: ndarray, case: ndarray, n_steps: int, dilation: int) -> None:
    """Write 3 × the zero-padded series to `padded`, and its dilated nine-tap sums to `base`."""
    reach = 4 * dilation
    for c in range(case.shape[0]):
        row, sums, inner = padded[c], base[c], padded[c, reach:]
        row[:reach] = 0
        row[reach + n_steps : 2 * reach + n_steps] = 0
        for t in range(n_steps):
            inner[t], sums[t] = case[c, t], 0
        for tap in range(9):
            shifted = row[tap * dilation :]
            for t in range(n_steps):
                sums[t] += shifted[t]
        for t in range(n_steps):
            inner[t] *= np.float32(3)


@numba.njit(inline="always")
def _respond(
    out: ndarray, padded: ndarray, base: ndarray, taps: ndarray, dilation: int, channels: ndarray
) -> None:
    """Write one kernel's convolution with the series, summed over `channels`, to `out`."""
    out[:] = 0
    for c in channels:
        if c >= 0:
            row, sums = padded[c], base[c]
            one, two = row[taps[0] * dilation :], row[taps[1] * dilation :]
            three = row[taps[2] * dilation :]
            for t in range(len(out)):
                out[t] += one[t] + two[t] + three[t] - sums[t]


@_allocating
def fill_responses(
    out: ndarray, case: ndarray, dilation: int, taps: ndarray, channels: ndarray
) -> None:
    """Convolve one series with kernel `taps[k]` over `channels[k]`, into row k of `out`."""
    n_channels, n_steps = case.shape
    padded = np.empty((n_channels, n_steps + 8 * dilation), np.float32)
    base = np.empty((n_channels, n_steps), np.float32)
    _dilate(padded, base, case, n_steps, dilation)
    for k in range(len(taps)):
        _respond(out[k], padded, base, taps[k], dilation, channels[k])


@_summing
def pool_responses(
    out: ndarray,
    cases: ndarray,
    lengths: ndarray,
    dilations: ndarray,
    counts: ndarray,
    taps: ndarray,
    channels: ndarray,
    biases: ndarray,
    caps: ndarray,
    damping: float,
) -> None:
    """Convolve each series with every kernel, and write three features for each bias to `out`.

    out[case, :, bias] describes the steps where the response exceeds the bias: their share, their
    mean excess, and their mean position from 0 to 1. Each excess is limited to its dilation's cap,
    and both means are shrunk by adding a `damping` share of the steps to their denominator. Each
    group at dilation d has `counts[d]` biases. Alternate groups skip the steps that touch padding.
    """
    _, n_channels, most_steps = cases.shape
    padded = np.empty((n_channels, most_steps + 8 * dilations.max()), np.float32)
    base = np.empty((n_channels, most_steps), np.float32)
    response = np.empty(most_steps, np.float32)
    places, zero, one = np.arange(most_steps).astype(np.float32), np.float32(0), np.float32(1)
    for i in range(len(cases)):
        n_steps, first = lengths[i], 0
        for d, dilation in enumerate(dilations):
            _dilate(padded, base, cases[i], n_steps, dilation)
            for k in range(len(taps)):
                _respond(response[:n_steps], padded, base, taps[k], dilation, channels[d, k])
                margin = 4 * dilation * ((d + k) % 2 == 1 and n_steps > 8 * dilation)
                values, cap = response[margin : n_steps - margin], caps[d]
                for j in range(first, first + counts[d]):
                    bias, count, excess, place = biases[j], zero, zero, zero
                    for t in range(len(values)):
                        is_above = one if values[t] > bias else zero
                        count += is_above
                        excess += is_above * min(values[t] - bias, cap)
                        place += is_above * places[t]
                    out[i, 0, j] = count / max(1, len(values))
                    total = count + damping * len(values)
                    offset = (place + 0.5 * count) / max(1, len(values)) - 0.5 * count
                    out[i, 1, j] = excess / total if count else zero
                    out[i, 2, j] = 0.5 + offset / total if count else 0.5
                first += counts[d]
