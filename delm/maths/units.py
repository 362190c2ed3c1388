"""Choosing how many hidden units to keep, and which, from the moments of all of them."""

import numpy as np

from delm.maths.alpha import Curve, HeldOutError, gcv_scores
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem

_WIDTH_STEP = 2**0.25
# A narrower model is worth this much more error.
_AS_GOOD = 1.005


def choose_width(
    system: DirectSystem, alpha: float, n_rows: float, held_out_error: HeldOutError | None
) -> Curve:
    """Score the first k units for many k. Their Cholesky factors are leading blocks of one."""
    size = system.matrix.size
    widths = np.unique(np.rint(size / _WIDTH_STEP ** np.arange(4 * np.log2(size) + 1))).astype(int)
    if system.is_constant:
        return Curve(widths, np.zeros(len(widths)), 1)
    factor = system.safe_factor(alpha)
    forward = factor.forward(system.rhs)
    is_kept = np.arange(size)[:, None] < widths
    padded = (is_kept[:, :, None] * forward[:, None]).reshape(size, -1)
    coefs = factor.backward(padded).reshape(size, len(widths), -1).swapaxes(0, 1)
    if held_out_error is not None:
        errors = held_out_error(coefs, system.intercept(coefs))
    else:
        penalties = alpha * np.square(coefs).sum(axis=(1, 2))
        residuals = system.target_scatter - np.square(forward).sum(axis=1) @ is_kept - penalties
        freedom = 1 - alpha * np.square(factor.forward(np.eye(size))).sum(axis=1)
        errors = gcv_scores(np.maximum(residuals, 0), freedom @ is_kept, n_rows, system.weight)
    return Curve(widths, errors, int(widths[np.argmax(errors <= _AS_GOOD * errors.min())]))


def most_useful_units(moments: Moments, alpha: float, count: int) -> np.ndarray:
    """Forward selection: each pick is the unit that most lowers the ridge objective.

    It is a Cholesky factorisation whose pivots are chosen by the targets.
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
