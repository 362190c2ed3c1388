"""Build the layers that centre and scale a hidden layer's input, from column statistics."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
from scipy.special import ndtri

from delm.data.inputs import rows_in_memory
from delm.fitting.forecast import Work, reading
from delm.fitting.recipe import Job
from delm.fitting.reductions import Measure
from delm.fitting.sampling import capped_weights
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, Clip, Compress, Ramps, Scale
from delm.maths.moments import ColumnStatistics
from delm.maths.quantiles import weighted_quantiles

# With at most this many numeric columns in different units, sparse ones are not down-weighted.
_FEW_NUMERIC_COLUMNS = 48
# The widest range of a scaled column, so that a rare value cannot swamp the other columns.
_MAX_SCALED_RANGE = 30
# A column that strays over this many robust standard deviations from its median is compressed by
# asinh. That evens out a skewed amount, and stops one 9999 from erasing the other values.
_COMPRESS_BEYOND_STDS = 6
# The features of one extractor together get the variance of this many standardised columns.
_EXTRACTED_VARIANCE = 16
# Rows with fewer columns are always tabular. The second limit applies if the columns have names.
_FEWEST_PIXELS, _MANY_PIXELS = 36, 64


def scaling_works(job: Job) -> list[Work]:
    """List the pass over the data that `input_scaling` makes, for the cost forecast."""
    measures = job.recipe.standardize and (job.depth > 0 or job.is_preprocessed)
    return [reading(f"Layer {job.depth + 1}: scaling", int(measures), job.width)]


def checkpointed_inputs(job: Job, make: Callable[[], Chain]) -> Chain:
    """Build a trainer's input layers by `make`, or reload them to match checkpointed progress."""
    return tuple(job.engine.journal.remembered(f"inputs-{job.depth}", make))


def is_table(job: Job, data: TrainingData) -> bool:
    """Return whether the current step's input is the user's own tabular columns."""
    return job.may_be_table and data.is_table


def looks_like_a_table(job: Job, data: TrainingData) -> bool:
    """Guess whether X is tabular, as opposed to pixels or the samples of a signal.

    Pixels and samples share one unit, and adjacent columns are correlated.
    """
    if not job.may_be_table:
        return False
    has_expanded_columns = job.encoding and job.encoding.width != len(job.encoding.features)
    if job.width < _FEWEST_PIXELS or has_expanded_columns:
        return True
    if job.has_names:  # order means nothing, but pixels are many and mostly span one range
        spans = data.columns.maximum - data.columns.minimum
        return job.width < _MANY_PIXELS or np.mean(np.isclose(spans, spans.max(), 0.05)) < 0.5
    X = data.sample.X[:1000].astype(np.float64)
    X = (X - X.mean(axis=0))[:, np.ptp(X, axis=0) > 0]
    stds = np.sqrt(np.mean(X**2, axis=0))
    if len(stds) < 2:
        return True
    correlation = np.median(np.mean(X[:, 1:] * X[:, :-1], axis=0) / stds[1:] / stds[:-1])
    steps = (np.median(np.abs(np.diff(np.log(size)))) for size in (stds, np.ptp(X, axis=0)))
    return not (correlation > 0.3 and (next(steps) < 0.3 or next(steps) < 0.1))


def extracted_mask(job: Job) -> np.ndarray:
    """Return a mask of the table's encoded columns that come from an extractor."""
    marks = np.zeros(job.width, bool)
    for block in job.extracted:
        marks[block] = True
    return marks


def _n_measured(data: TrainingData) -> int:
    """Count the leading columns that the survey measured. The target-encoded columns follow."""
    n_coded = data.preprocessing[0].n_coded if data.preprocessing else 0  # type: ignore[attr-defined]
    return int(len(data.columns.mean) - n_coded)


def column_min_max(data: TrainingData) -> np.ndarray:
    """Return the minimum and maximum of each column of a table, with shape (2, n_columns)."""
    X, n = data.sample.X, _n_measured(data)
    ends = np.array([X.min(axis=0), X.max(axis=0)])
    ends[:, :n] = data.columns.minimum[:n], data.columns.maximum[:n]
    return ends


def has_relu_units(layers: Chain) -> bool:
    """Return whether any layer has ReLU or ramp units, so that extreme inputs need clipping."""
    return any(
        isinstance(each, Ramps) or getattr(each, "activation", None) == "relu" for each in layers
    )


def clip_layer(job: Job, data: TrainingData) -> Clip:
    """Return the layer that clips new rows to near the range of this and any previous fit's X."""
    lowest, highest = data.columns.minimum.copy(), data.columns.maximum.copy()
    n = len(lowest) - job.n_coded
    lowest[n:], highest[n:] = -np.inf, np.inf  # category codes are never clipped
    if job.previous and job.previous.network.clip:
        return job.previous.network.clip.covering(lowest, highest)
    nowhere = np.full(len(lowest), np.inf)
    return Clip(nowhere, -nowhere, job.dtype.name).covering(lowest, highest)


def _table_scaling(
    job: Job, data: TrainingData, compresses: bool
) -> tuple[Chain, np.ndarray, np.ndarray, np.ndarray]:
    """Return a table's long-tail compression layer (if any), means, variances and scale factors."""
    rows = data.sample
    weights, stats, n_measured = capped_weights(rows.weights), data.columns, _n_measured(data)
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
    for j in np.flatnonzero((variance > 0) & ~is_flag & ~extracted_mask(job) & compresses):
        values = rows.X[:, j].astype(np.float64)
        shift[j], bend[j] = _compression(values, weights, low[j], high[j])
        if bend[j]:
            values = np.arcsinh((values - shift[j]) * bend[j])
            mean[j] = np.average(values, weights=weights)
            variance[j] = np.average(np.square(values - mean[j]), weights=weights)
    span = np.where(
        bend > 0, np.arcsinh((high - shift) * bend) - np.arcsinh((low - shift) * bend), high - low
    )
    std = np.maximum(np.sqrt(variance), span / _MAX_SCALED_RANGE)
    factor = np.where(is_flag, 1, np.divide(1, std, out=np.zeros_like(std), where=variance > 0))
    for block in job.extracted:  # one factor, so that the features keep their relative scales
        factor[block] = np.sqrt(_EXTRACTED_VARIANCE / (variance[block].sum() or np.inf))
    precision = np.result_type(data.train.dtype, job.dtype).name
    return (Compress(shift, bend, precision),) if bend.any() else (), mean, variance, factor


def _compression(
    values: np.ndarray, weights: np.ndarray, low: float, high: float
) -> tuple[float, float]:
    """Choose the asinh shift and factor that make a column most normal, or (0, 0) for none."""
    levels = (np.arange(32) + 0.5) / 32
    quantiles = weighted_quantiles(values, weights, levels)
    median = quantiles[16]
    others = values != median
    if not others.any():
        return 0, 0
    std = 1.5 * weighted_quantiles(np.abs(values - median)[others], weights[others], 0.5)
    if max(high - median, median - low) <= _COMPRESS_BEYOND_STDS * std:
        return 0, 0
    candidates = [(median, 1 / (3 * std)), (median, 1 / std)]
    for end in (quantiles[0], quantiles[-1]):
        candidates += [
            (end, 1 / (width * abs(median - end))) for width in (1, 0.1) if end != median
        ]
    if len(np.unique(quantiles)) < 8:  # mostly one value, so compress only the tail
        return candidates[0]
    bent = [np.arcsinh((quantiles - shift) * factor) for shift, factor in candidates]
    return candidates[np.corrcoef(ndtri(levels), bent)[0, 1:].round(3).argmax()]


def linear_scaling(job: Job, data: TrainingData) -> Scale:
    """Return the layer that centres and scales the linear baseline's input, from the sample."""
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
    """Return layers that centre a layer's input and scale it to `total_variance`, if enabled.

    The user's columns are scaled individually, since their units differ. A layer's output has one
    unit, so its columns share one factor, and measuring them takes a pass over the data.
    """
    if not job.recipe.standardize:
        return ()
    compression: Chain = ()
    is_user_input = job.depth == 0 and not job.is_preprocessed
    if is_user_input and is_table(job, data):
        compression, mean, variance, factor = _table_scaling(job, data, compresses)
    elif is_user_input and not data.preprocessing:
        mean, variance = data.columns.mean, data.columns.variance
        factor = _unit_factors(data.columns)
        if data.is_partial and factor.any():
            # A pixel that is constant so far may vary later, in units that are not known yet.
            cautious = 1 / np.maximum(1 / factor[factor > 0].min(), np.abs(mean))
            factor = np.where(factor > 0, factor, cautious)
    else:
        columns = job.engine.reduce(data.train, Measure(data.train.width), None)
        mean, variance = columns.mean, columns.variance
        factor = np.ones_like(columns.mean)
    if job.depth == 0:  # hide the offset and exposure columns from the model
        factor[[layer.column for layer in job.offsets]] = 0
    total = (variance * factor) @ factor
    if total > 0 and total_variance is not None:
        factor *= np.sqrt(total_variance / total)
    if not np.isfinite(total) or factor.max() > np.finfo(job.dtype).max:
        raise OverflowError(f"The values of X are too extreme to scale in {job.dtype}. Rescale X.")
    shift = mean.astype(np.result_type(data.train.dtype, job.dtype))
    return (*compression, Scale(shift, factor.astype(job.dtype)))


def _unit_factors(columns: ColumnStatistics) -> np.ndarray:
    """Return each column's scale factor: 1/σ usually, less if it is sparse, and 0 if constant.

    A column that nearly always sits at one end of its range, like a border pixel or a rare
    category, has a tiny σ, so z-scoring would let it swamp the others. It is recognised by a mean
    much closer than σ to that end. Among a few numeric columns in different units, however, a
    sparse column matters as much as any other, so only the 0/1 columns are held back.
    """
    sigma = np.sqrt(columns.variance)
    inverse = np.divide(1, sigma, out=np.zeros_like(sigma), where=sigma > 0)
    to_nearer_end = np.minimum(columns.mean - columns.minimum, columns.maximum - columns.mean)
    factor = inverse * np.clip(2 * to_nearer_end * inverse, 0, 1) ** 2
    # However sparse a column is, its scaled range is at least a quarter of a balanced binary one's.
    span = np.where(sigma > 0, columns.maximum - columns.minimum, np.inf)
    is_flag = (columns.minimum == 0) & (columns.maximum == 1)
    spans = span[(sigma > 0) & ~is_flag]
    share_a_unit = len(spans) > 1 and np.mean(np.abs(spans / np.median(spans) - 1) < 0.05) > 2 / 3
    if 0 < len(spans) <= _FEW_NUMERIC_COLUMNS and not share_a_unit:
        return np.where(is_flag, 1, np.minimum(inverse, _MAX_SCALED_RANGE / span))
    return np.clip(0.5 / span, factor, inverse)
