"""The scaling ahead of a hidden layer, from column statistics."""

import numpy as np

from delm.engine.passes import Engine
from delm.layers import Chain, Scale
from delm.maths.moments import ColumnStatistics
from delm.training.reductions import Measure
from delm.training.survey import TrainingData


def input_scaling(
    engine: Engine, data: TrainingData, depth: int, dtype: np.dtype, total_variance: float = 1
) -> Chain:
    """Centre a layer's input, and scale it to `total_variance`.

    The user's columns each lose their own units. The output of a layer has one unit throughout, and
    its columns keep their proportions; measuring them takes a pass.
    """
    if depth == 0 and not data.preprocessing:
        columns, factor = data.columns, _unit_factors(data.columns)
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
    """Mean absolute deviation over variance, and zero for a constant column.

    An ordinary column is z-scored. One that nearly always sits at an end of its range, like a
    pixel near the border or a rare category, has a tiny variance, and z-scoring would let it
    drown the others. It is divided by about half of its typical excursion instead.
    """
    variance = columns.variance
    to_nearer_end = np.minimum(columns.mean - columns.minimum, columns.maximum - columns.mean)
    # Both bound the mean absolute deviation, which one pass cannot find.
    deviation = np.minimum(np.sqrt(variance), 2 * np.maximum(to_nearer_end, 0))
    return np.divide(deviation, variance, out=np.zeros_like(variance), where=variance > 0)
