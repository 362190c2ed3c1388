"""The input layers of a jointly trained MLMO-ELM: scaling and, for a table, binning."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse

from delm.data.dataset import Block
from delm.fitting.recipe import Job
from delm.fitting.sampling import capped_weights
from delm.fitting.scaling import extracted_mask, input_scaling, is_table
from delm.fitting.training_data import TrainingData, computed
from delm.layers import Bins, Chain, apply
from delm.methods.table_units import even_knots, quantile_knots

# The total variance of the scaled input is at most this, for a table and for anything else.
_TABLE_VARIANCE, _IMAGE_VARIANCE = 200, 30
_FEWEST_KNOTS, _KNOTS_PER_COLUMN, _MOST_KNOTS = 4, 32, 1280
_MOST_JUMPS, _FINEST_BINS, _JUMP_ROWS = 96, 256, 2**15
# Where a column has no effect, the gain of a cut is χ²-distributed, and seldom as high as this.
_LEAST_GAIN = 12

Ramp = tuple[int, float, float]  # its column, its start and its stop


def stack_inputs(job: Job, data: TrainingData) -> Chain:
    """Return layers that scale the columns and, for a table, bin each numeric column.

    The knots are a column's quantiles, plus close pairs where the targets change abruptly.
    """
    if not is_table(job, data):
        return input_scaling(job, data, min(job.width, _IMAGE_VARIANCE))
    is_wide = job.width - job.n_extracted > _TABLE_VARIANCE
    scaling = input_scaling(job, data, _TABLE_VARIANCE if is_wide else None)
    X = apply(scaling, data.sample.X).astype(np.float64)
    shares = _shares(data.sample)
    n_changes = np.count_nonzero(np.diff(np.sort(X, axis=0), axis=0), axis=0)
    numeric = np.flatnonzero((n_changes > 1) & ~extracted_mask(job)).tolist()
    sample = computed(data.sampled.then(*scaling), _JUMP_ROWS)
    T = data.labelled.matrix(sample.y, np.dtype(np.float64))
    knots: dict[int, list[float]] = {}
    count = min(_KNOTS_PER_COLUMN, _MOST_KNOTS // max(1, len(numeric)))
    if count >= _FEWEST_KNOTS:
        knots = {j: quantile_knots(X[:, j], shares, (count,))[0].tolist() for j in numeric}
    for j, *ends in ramps_at_jumps(sample.X, T, _shares(sample), numeric):
        knots.setdefault(j, []).extend(ends)
    # Knots that float32 cannot tell apart would make a ramp of no width.
    distinct = {j: np.unique(np.array(knots[j], np.float32)) for j in sorted(knots)}
    kept = {j: each for j, each in distinct.items() if len(each) > 1}
    if not kept:
        return scaling
    values = np.concatenate(list(kept.values()), dtype=job.dtype)
    return *scaling, Bins(values, job.width, tuple(kept), tuple(map(len, kept.values())))


def _shares(rows: Block) -> np.ndarray:
    weights = capped_weights(rows.weights)
    return weights / weights.sum()


def ramps_at_jumps(
    X: np.ndarray, T: np.ndarray, shares: np.ndarray, columns: list[int]
) -> list[Ramp]:
    """Return (column, start, stop) where one-column regression trees would split, best first."""
    T = T - shares @ T
    variance_of_mean = (shares @ np.square(T)).sum() * (shares @ shares)
    if not variance_of_mean:
        return []
    found = []
    for j in columns:
        values, places = np.unique(X[:, j], return_inverse=True)
        knots = even_knots(values, np.bincount(places, shares), _FINEST_BINS)
        bins = knots.searchsorted(values)[places]
        of_rows = scipy.sparse.csc_array((shares, bins, np.arange(len(X) + 1)))
        cuts = _cuts(np.bincount(bins, shares), of_rows @ T / np.sqrt(variance_of_mean))
        found += [(gain, (j, float(knots[i - 1]), float(knots[i]))) for gain, i in cuts]
    return [ramp for _, ramp in sorted(found, reverse=True)[:_MOST_JUMPS]]


def _cuts(weights: np.ndarray, sums: np.ndarray) -> Iterator[tuple[float, int]]:
    """Split a histogram recursively. Yield each split's gain, and the first bin to its right."""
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
