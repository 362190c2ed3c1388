"""Scaling layers, from column statistics."""

import numpy as np

from delm.layers import Scale
from delm.maths.moments import ColumnStatistics


def standardizer(
    columns: ColumnStatistics, total_variance: float, input_dtype: np.dtype, dtype: np.dtype
) -> Scale:
    """Centre the columns, remove their units, and scale them together to `total_variance`.

    An ordinary column is z-scored. One that nearly always sits at an end of its range, like a
    pixel near the border or a rare category, has a tiny deviation, and z-scoring would let it
    drown the others. It is divided by about half of its typical excursion instead.
    """
    variance = columns.variance
    to_nearer_end = np.minimum(columns.mean - columns.minimum, columns.maximum - columns.mean)
    # Both bound the mean absolute deviation, which one pass cannot find.
    deviation = np.minimum(np.sqrt(variance), 2 * np.maximum(to_nearer_end, 0))
    factor = np.divide(deviation, variance, out=np.zeros_like(variance), where=variance > 0)
    return _scale(columns, factor, total_variance, input_dtype, dtype)


def centring(columns: ColumnStatistics, total_variance: float, dtype: np.dtype) -> Scale:
    """Centre columns that share their units, and scale them together to `total_variance`."""
    return _scale(columns, np.ones_like(columns.mean), total_variance, dtype, dtype)


def _scale(
    columns: ColumnStatistics,
    factor: np.ndarray,
    total_variance: float,
    input_dtype: np.dtype,
    dtype: np.dtype,
) -> Scale:
    total = (columns.variance * factor) @ factor
    if total > 0:
        factor = factor * np.sqrt(total_variance / total)
    if not np.isfinite(total) or factor.max() > np.finfo(dtype).max:
        raise OverflowError(
            f"The values of X are too extreme to standardise in {dtype}. Rescale X."
        )
    return Scale(columns.mean.astype(np.result_type(input_dtype, dtype)), factor.astype(dtype))
