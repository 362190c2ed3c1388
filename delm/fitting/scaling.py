"""The scaling ahead of a hidden layer, from column statistics."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
from scipy.special import ndtri

from delm.data.inputs import rows_in_memory
from delm.fitting.forecast import Work, reading
from delm.fitting.recipe import Job
from delm.fitting.reductions import Measure
from delm.fitting.sampling import tempered
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, Clip, Compress, Ramps, Scale
from delm.maths.moments import ColumnStatistics
from delm.maths.quantiles import weighted_quantiles

_FEW_QUANTITIES = 48
_WIDEST_SWING = 30
# A column that stays within this many spreads of its median is left linear.
_LINEAR_SPREADS = 6
# The features of one extractor vary as much together as so many standardised columns.
_EXTRACTED_VARIANCE = 16
_FEWEST_PIXELS, _MANY_PIXELS = 36, 64


def scaling_works(job: Job) -> list[Work]:
    """The pass that `input_scaling` makes, if it needs one."""
    measures = job.recipe.standardize and (job.depth > 0 or job.is_preprocessed)
    return [reading(f"Layer {job.depth + 1}: scaling", int(measures), job.width)]


def kept_inputs(job: Job, make: Callable[[], Chain]) -> Chain:
    """Make the layers under a trainer's own once. A checkpoint's progress needs these very ones."""
    return tuple(job.engine.journal.remembered(f"inputs-{job.depth}", make))


def is_table(job: Job, data: TrainingData) -> bool:
    """Whether a step's input is the columns of the user's table."""
    return job.may_be_table and data.is_table


def looks_like_a_table(job: Job, data: TrainingData) -> bool:
    """Whether the columns are separate quantities, and not pixels or the steps of a signal.

    Those share one unit, and each resembles the next.
    """
    if not job.may_be_table:
        return False
    if job.width < _FEWEST_PIXELS or (
        job.encoding and job.encoding.width != len(job.encoding.features)
    ):
        return True
    if job.has_names:  # whose order says nothing. Pixels are many, and most span the same range
        spans = data.columns.maximum - data.columns.minimum
        return job.width < _MANY_PIXELS or np.mean(np.isclose(spans, spans.max(), 0.05)) < 0.5
    X = data.sample.X[:1000].astype(np.float64)
    X = (X - X.mean(axis=0))[:, np.ptp(X, axis=0) > 0]
    spreads = np.sqrt(np.mean(X**2, axis=0))
    if len(spreads) < 2:
        return True
    likeness = np.median(np.mean(X[:, 1:] * X[:, :-1], axis=0) / spreads[1:] / spreads[:-1])
    steps = (np.median(np.abs(np.diff(np.log(size)))) for size in (spreads, np.ptp(X, axis=0)))
    return not (likeness > 0.3 and (next(steps) < 0.3 or next(steps) < 0.1))


def are_extracted(job: Job) -> np.ndarray:
    """Mark the columns of a table that an extractor gave."""
    marks = np.zeros(job.width, bool)
    for block in job.extracted:
        marks[block] = True
    return marks


def _n_measured(data: TrainingData) -> int:
    """Count a table's columns that the survey measured. Its target means follow them."""
    n_coded = data.preprocessing[0].n_coded if data.preprocessing else 0  # type: ignore[attr-defined]
    return int(len(data.columns.mean) - n_coded)


def column_ends(data: TrainingData) -> np.ndarray:
    """Give a table's lowest and highest values, as two rows."""
    X, n = data.sample.X, _n_measured(data)
    ends = np.array([X.min(axis=0), X.max(axis=0)])
    ends[:, :n] = data.columns.minimum[:n], data.columns.maximum[:n]
    return ends


def has_rectifiers(layers: Chain) -> bool:
    """Whether some units grow without end, so that a wild input needs clipping."""
    return any(
        isinstance(each, Ramps) or getattr(each, "activation", None) == "relu" for each in layers
    )


def table_range(job: Job, data: TrainingData) -> Clip:
    """Give the layer that keeps new rows near a table's range, and near that of an earlier fit."""
    lowest, highest = data.columns.minimum.copy(), data.columns.maximum.copy()
    n = len(lowest) - (job.codes.n_columns if job.codes else 0)
    lowest[n:], highest[n:] = -np.inf, np.inf  # the codes of categories
    if job.previous and job.previous.network.clip:
        return job.previous.network.clip.covering(lowest, highest)
    nowhere = np.full(len(lowest), np.inf)
    return Clip(nowhere, -nowhere, job.dtype.name).covering(lowest, highest)


def _table_scaling(
    job: Job, data: TrainingData, compresses: bool
) -> tuple[Chain, np.ndarray, np.ndarray, np.ndarray]:
    """Compress the columns that have long tails. Also give the means, variances and factors."""
    rows = data.sample
    weights, stats, n_measured = tempered(rows.weights), data.columns, _n_measured(data)
    sampled = ColumnStatistics(job.width)
    sampled.add(rows.X, weights)
    mean, variance, low, high = (
        np.concatenate([getattr(stats, name)[:n_measured], getattr(sampled, name)[n_measured:]])
        for name in ("mean", "variance", "minimum", "maximum")
    )
    rounding = 8 * np.finfo(np.result_type(rows.X.dtype, np.float32)).eps * np.abs(mean)
    variance[high - low <= rounding * (rows.X.dtype.kind == "f")] = 0
    is_flag = (low == 0) & (high == 1) & ((rows.X == 0) | (rows.X == 1)).all(axis=0)
    shift, bend = np.zeros((2, job.width))
    for j in np.flatnonzero((variance > 0) & ~is_flag & ~are_extracted(job) & compresses):
        values = rows.X[:, j].astype(np.float64)
        shift[j], bend[j] = _compression(values, weights, low[j], high[j])
        if bend[j]:
            mean[j] = np.average(
                values := np.arcsinh((values - shift[j]) * bend[j]), weights=weights
            )
            variance[j] = np.average(np.square(values - mean[j]), weights=weights)
    # A rare value is not inflated so far that it would drown the other columns.
    span = np.where(
        bend > 0, np.arcsinh((high - shift) * bend) - np.arcsinh((low - shift) * bend), high - low
    )
    spread = np.maximum(np.sqrt(variance), span / _WIDEST_SWING)
    factor = np.where(
        is_flag, 1, np.divide(1, spread, out=np.zeros_like(spread), where=variance > 0)
    )
    for block in job.extracted:  # whose features keep their proportions
        factor[block] = np.sqrt(_EXTRACTED_VARIANCE / (variance[block].sum() or np.inf))
    precision = np.result_type(data.train.dtype, job.dtype).name
    return (Compress(shift, bend, precision),) if bend.any() else (), mean, variance, factor


def _compression(
    values: np.ndarray, weights: np.ndarray, low: float, high: float
) -> tuple[float, float]:
    """Choose a column's shift and factor for `Compress`, by how near to normal they bring it."""
    levels = (np.arange(32) + 0.5) / 32
    quantiles = weighted_quantiles(values, weights, levels)
    median = quantiles[16]
    if not (others := values != median).any():
        return 0, 0
    spread = 1.5 * weighted_quantiles(np.abs(values - median)[others], weights[others], 0.5)
    if max(high - median, median - low) <= _LINEAR_SPREADS * spread:
        return 0, 0
    candidates = [(median, 1 / (3 * spread)), (median, 1 / spread)]
    for end in (quantiles[0], quantiles[-1]):
        candidates += [
            (end, 1 / (width * abs(median - end))) for width in (1, 0.1) if end != median
        ]
    if len(np.unique(quantiles)) < 8:  # mostly one value, so only its tail is to be tamed
        return candidates[0]
    bent = [np.arcsinh((quantiles - shift) * factor) for shift, factor in candidates]
    return candidates[np.corrcoef(ndtri(levels), bent)[0, 1:].round(3).argmax()]


def linear_scaling(job: Job, data: TrainingData) -> Scale:
    """Centre and scale the input of a linear model, going by the sample."""
    if not job.recipe.standardize:
        rows = data.sample
        return Scale(
            np.average(rows.X, axis=0, weights=rows.weights), np.ones(job.width, job.dtype)
        )
    on_sample = replace(data, train=rows_in_memory(data.sample))
    return cast(Scale, input_scaling(job, on_sample, None, compresses=False)[-1])


def input_scaling(
    job: Job, data: TrainingData, total_variance: float | None = 1, compresses: bool = True
) -> Chain:
    """Centre a layer's input, and scale it to `total_variance`, if the recipe standardises.

    The user's columns each lose their own units. The output of a layer has one unit throughout, and
    its columns keep their proportions; measuring them takes a pass.
    """
    if not job.recipe.standardize:
        return ()
    compression: Chain = ()
    if is_own := job.depth == 0 and not job.is_preprocessed:
        if is_table(job, data):
            compression, mean, variance, factor = _table_scaling(job, data, compresses)
        elif is_own := not data.preprocessing:
            mean = data.columns.mean
            variance = data.columns.variance
            factor = _unit_factors(data.columns)
    if not is_own:
        columns = job.engine.reduce(data.train, Measure(data.train.width), None)
        mean = columns.mean
        variance = columns.variance
        factor = np.ones_like(columns.mean)
    elif data.is_partial and factor.any() and not is_table(job, data):
        # A pixel that is constant so far may vary later, in units that are not known yet.
        cautious = 1 / np.maximum(1 / factor[factor > 0].min(), np.abs(mean))
        factor = np.where(factor > 0, factor, cautious)
    if job.depth == 0:  # an offset is no feature
        factor[[layer.column for layer in job.offsets]] = 0
    total = (variance * factor) @ factor
    if total > 0 and total_variance is not None:
        factor *= np.sqrt(total_variance / total)
    if not np.isfinite(total) or factor.max() > np.finfo(job.dtype).max:
        raise OverflowError(f"The values of X are too extreme to scale in {job.dtype}. Rescale X.")
    shift = mean.astype(np.result_type(data.train.dtype, job.dtype))
    return (*compression, Scale(shift, factor.astype(job.dtype)))


def _unit_factors(columns: ColumnStatistics) -> np.ndarray:
    """1/σ for an ordinary column, less for a sparse one, and zero for a constant one.

    A column that nearly always sits at an end of its range, like a pixel near the border or a rare
    category, has a tiny σ, and z-scoring would let it drown the others. It shows itself by a mean
    that is much closer than σ to that end. Among a few quantities in different units, though, a
    sparse one matters as much as any other, and only the columns of 0 and 1 are held back.
    """
    sigma = np.sqrt(columns.variance)
    inverse = np.divide(1, sigma, out=np.zeros_like(sigma), where=sigma > 0)
    to_nearer_end = np.minimum(columns.mean - columns.minimum, columns.maximum - columns.mean)
    factor = inverse * np.clip(2 * to_nearer_end * inverse, 0, 1) ** 2
    # However rare, a full swing still counts for a quarter of a common binary column's.
    span = np.where(sigma > 0, columns.maximum - columns.minimum, np.inf)
    is_flag = (columns.minimum == 0) & (columns.maximum == 1)
    spans = span[(sigma > 0) & ~is_flag]
    share_a_unit = len(spans) > 1 and np.mean(np.abs(spans / np.median(spans) - 1) < 0.05) > 2 / 3
    if 0 < len(spans) <= _FEW_QUANTITIES and not share_a_unit:
        return np.where(is_flag, 1, np.minimum(inverse, _WIDEST_SWING / span))
    return np.clip(0.5 / span, factor, inverse)
