"""What layers that start together see: the scaled columns and, for a table, ramps on them."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import scipy.sparse

from delm.data.dataset import Block
from delm.fitting.recipe import Job
from delm.fitting.sampling import tempered
from delm.fitting.scaling import input_scaling, is_table
from delm.fitting.survey import TrainingData
from delm.layers import Chain, Ramps, apply
from delm.trainers.table_units import quantile_knots

_TABLE_VARIANCE, _IMAGE_VARIANCE = 200, 30
_RAMP_HEIGHT, _RAMPS_PER_COLUMN, _MOST_RAMPS = 0.3, 16, 600
_MOST_JUMPS, _FINEST_BINS = 96, 256
# Where a column has no effect, the gain of a cut is χ²-distributed, and seldom as high as this.
_LEAST_GAIN = 12
_MOST_ROWS, _MOST_VALUES = 2**15, 2**22

Ramp = tuple[int, float, float]  # its column, its start and its stop


def stack_inputs(job: Job, data: TrainingData, sample: Block) -> Chain:
    """Scale the columns. Each of a table's quantities also gives ramps.

    Some lie between its quantiles, and steep ones lie where the targets of `sample` jump.
    """
    if data.reference is None or not is_table(job, data):
        return input_scaling(job, data, min(job.width, _IMAGE_VARIANCE))
    scaling = input_scaling(job, data, None if job.width <= _TABLE_VARIANCE else _TABLE_VARIANCE)
    X = apply(scaling, data.reference.X).astype(np.float64)
    shares = _shares(data.reference)
    n_gaps = np.count_nonzero(np.diff(np.sort(X, axis=0), axis=0), axis=0)
    quantities = np.flatnonzero(n_gaps > 1).tolist()
    count = min(_RAMPS_PER_COLUMN, _MOST_RAMPS // max(1, len(quantities)))
    if count < 2 or not quantities:
        return scaling
    even = [
        (j, *ends)
        for j in quantities
        for ends in pairwise(quantile_knots(X[:, j], shares, (count,))[0])
    ]
    n_rows = min(_MOST_ROWS, 1 + _MOST_VALUES // (job.width + 4 * job.n_targets))
    rows = sample[:: -(-len(sample) // n_rows)]
    T = data.labelled.matrix(rows.y, np.dtype(np.float64))
    steep = ramps_at_jumps(apply(scaling, rows.X), T, _shares(rows), quantities)
    return *scaling, _as_layer(list(dict.fromkeys(even + steep)), X, shares, job.dtype)


def _shares(rows: Block) -> np.ndarray:
    weights = tempered(rows.weights)
    return weights / weights.sum()


def ramps_at_jumps(
    X: np.ndarray, T: np.ndarray, shares: np.ndarray, columns: list[int]
) -> list[Ramp]:
    """Find where a regression tree of one column alone would cut it, the best cuts first."""
    T = T - shares @ T
    variance_of_mean = (shares @ np.square(T)).sum() * (shares @ shares)
    if not variance_of_mean:
        return []
    found = []
    for j in columns:
        (knots,) = quantile_knots(X[:, j], shares, (_FINEST_BINS,))
        bins = scipy.sparse.csr_array((shares, (knots.searchsorted(X[:, j]), np.arange(len(X)))))
        cuts = _cuts(bins.sum(axis=1), bins @ T / np.sqrt(variance_of_mean))
        found += [(gain, (j, float(knots[i - 1]), float(knots[i]))) for gain, i in cuts]
    return [ramp for _, ramp in sorted(found, reverse=True)[:_MOST_JUMPS]]


def _cuts(weights: np.ndarray, sums: np.ndarray) -> Iterator[tuple[float, int]]:
    """Split a row of bins again and again. Yield each cut's gain, and the bin that follows it."""
    runs = [(0, len(weights))]
    while runs:
        start, stop = runs.pop()
        if stop - start < 2:
            continue
        left = weights[start : stop - 1].cumsum()
        right = weights[start + 1 : stop][::-1].cumsum()[::-1]
        totals = sums[start:stop].cumsum(axis=0)
        excess = totals[:-1] - np.outer(left / (left + right), totals[-1])
        gains = np.square(excess).sum(axis=1) * (1 / left + 1 / right)
        if gains.max() > _LEAST_GAIN:
            cut = start + 1 + int(gains.argmax())
            yield float(gains.max()), cut
            runs += [(start, cut), (cut, stop)]


def _as_layer(ramps: list[Ramp], X: np.ndarray, shares: np.ndarray, dtype: np.dtype) -> Ramps:
    """Pass every column on as it is, and add the ramps, centred on these rows."""
    columns, starts, stops = map(np.array, zip(*ramps, strict=True))
    slopes = _RAMP_HEIGHT / (stops - starts)
    means = shares @ ((X[:, columns] - starts) * slopes).clip(0, _RAMP_HEIGHT)
    identity = np.eye(X.shape[1])
    unbounded = np.full(X.shape[1], np.inf)
    return Ramps(
        weights=np.hstack([identity, identity[:, columns] * slopes], dtype=dtype),
        bias=np.r_[np.zeros(len(identity)), -starts * slopes - means].astype(dtype),
        low=np.r_[-unbounded, -means].astype(dtype),
        high=np.r_[unbounded, _RAMP_HEIGHT - means].astype(dtype),
    )
