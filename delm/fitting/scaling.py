"""The scaling ahead of a hidden layer, from column statistics."""

import numpy as np

from delm.fitting.forecast import Work, reading
from delm.fitting.recipe import Job
from delm.fitting.reductions import Measure
from delm.fitting.survey import TrainingData
from delm.layers import Chain, Scale
from delm.maths.moments import ColumnStatistics

_FEW_QUANTITIES = 48
_WIDEST_SWING = 30


def scaling_works(job: Job) -> list[Work]:
    """The pass that `input_scaling` makes, if it needs one."""
    measures = job.recipe.standardize and (job.depth > 0 or job.is_preprocessed)
    return [reading(f"Layer {job.depth + 1}: scaling", int(measures), job.width)]


def input_scaling(job: Job, data: TrainingData, total_variance: float = 1) -> Chain:
    """Centre a layer's input, and scale it to `total_variance`, if the recipe standardises.

    The user's columns each lose their own units. The output of a layer has one unit throughout, and
    its columns keep their proportions; measuring them takes a pass.
    """
    if not job.recipe.standardize:
        return ()
    engine, dtype = job.engine, job.dtype
    if job.depth == 0 and not data.preprocessing:
        columns, factor = data.columns, _unit_factors(data.columns)
        if data.is_partial and factor.any():
            # A column that is constant so far may vary later, in units that are not known yet.
            cautious = 1 / np.maximum(1 / factor[factor > 0].min(), np.abs(columns.mean))
            factor = np.where(factor > 0, factor, cautious)
    else:
        columns = engine.reduce(data.train, Measure(data.train.width), None)
        factor = np.ones_like(columns.mean)
    total = (columns.variance * factor) @ factor
    if total > 0:
        factor *= np.sqrt(total_variance / total)
    if not np.isfinite(total) or factor.max() > np.finfo(dtype).max:
        raise OverflowError(f"The values of X are too extreme to scale in {dtype}. Rescale X.")
    shift = columns.mean.astype(np.result_type(data.train.dtype, dtype))
    return (Scale(shift, factor.astype(dtype)),)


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
