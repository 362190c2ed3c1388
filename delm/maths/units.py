"""Choosing how many hidden units to keep, and which, from the moments of all of them."""

from collections.abc import Sequence

import numpy as np

from delm.maths.alpha import Curve, ValidationError
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem

_WIDTH_STEP = 2**0.25
# The narrowest layer is chosen whose error is within this ratio of the lowest.
_AS_GOOD = 1.005


def choose_width(
    systems: Sequence[DirectSystem], alpha: float, error: ValidationError | None
) -> Curve:
    """Choose how many leading hidden units to keep, by validation error over many widths.

    The Cholesky factor for the first k units is a leading block of the full factor.
    """
    size = systems[0].matrix.size
    widths = np.unique(np.rint(size / _WIDTH_STEP ** np.arange(4 * np.log2(size) + 1))).astype(int)
    if error is None or systems[0].is_constant:
        return Curve(widths, np.zeros(len(widths)), size)
    is_kept, readouts = np.arange(size)[:, None] < widths, []
    for system in systems:
        factor = system.safe_factor(alpha)
        padded = (is_kept[:, :, None] * factor.forward(system.rhs)[:, None]).reshape(size, -1)
        coefs = factor.backward(padded).reshape(size, len(widths), -1).swapaxes(0, 1)
        readouts.append((coefs, system.intercept(coefs)))
    errors = error(readouts)
    return Curve(widths, errors, int(widths[np.argmax(errors <= _AS_GOOD * errors.min())]))


def most_useful_units(moments: Moments, alpha: float, count: int) -> np.ndarray:
    """Return the indices of `count` hidden units, chosen greedily to lower the ridge objective.

    This forward selection is a Cholesky factorisation whose pivots are chosen by the targets.
    """
    gram, cross = moments.hh.dense(), moments.ht.copy()
    scatter = gram.diagonal() + alpha
    unexplained = scatter.copy()
    factor = np.zeros((count, len(gram)))
    is_free = np.ones(len(gram), bool)
    for k in range(count):
        is_new = is_free & (unexplained > 1e-12 * scatter)
        gains = np.vecdot(cross, cross) / np.where(is_new, unexplained, np.inf)
        unit = np.where(is_free, gains, -1).argmax()
        is_free[unit] = False
        if is_new[unit]:
            root = np.sqrt(unexplained[unit])
            factor[k] = (gram[unit] - factor[:k, unit] @ factor[:k]) / root
            cross -= np.outer(factor[k], cross[unit] / root)
            unexplained -= factor[k] ** 2
    return np.flatnonzero(~is_free)
