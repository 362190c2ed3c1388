"""Least squares with an L1 penalty, by FISTA (Beck and Teboulle, 2009) on the moments."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from delm.maths.moments import Moments
from delm.maths.symmetric import Symmetric, column_dots

_POWER_STEPS = 200
_STEPS_PER_CHECK = 25


def lasso(raw: Moments, penalty: float, max_iter: int, tol: float) -> tuple[np.ndarray, int]:
    """Minimise ‖Hβ − T‖² + penalty·‖β‖₁ by plain FISTA from zero. Return β and the steps taken.

    `raw` holds uncentred moments. Stop when a step moves β by less than `tol` times its norm.
    """
    curvature = _eigenvalue_bound(raw.hh, np.ones((raw.hh.size, 1)))
    steps = _fista(raw, penalty / 2, 0, curvature, np.zeros_like(raw.ht), restarts=False)
    for n_steps, (beta, move) in enumerate(islice(steps, max_iter), 1):
        if np.linalg.norm(move) <= tol * np.linalg.norm(beta):
            return beta, n_steps
    return beta, max_iter


class ElasticNet:
    """Minimises ‖Hβ − T‖² + 2·l1·‖β‖₁ + l2·‖β‖², warm-starting each solve from the last."""

    def __init__(self, moments: Moments) -> None:
        self._moments = moments
        self._beta = np.zeros_like(moments.ht)
        # Precondition diagonally, so that each column of H has its own step size.
        scatter = moments.hh.diagonal()[:, None]
        scatter = np.where(scatter > 0, scatter, 1)
        self._curvature = scatter * _eigenvalue_bound(moments.hh, scatter**-0.5)

    def solve(
        self, l1: np.ndarray, l2: float, tol: float, max_iter: int
    ) -> tuple[np.ndarray, float]:
        """Return β and its duality gap relative to T's sum of squares. `l1` is per target."""
        steps = _fista(self._moments, l1, l2, self._curvature + l2, self._beta, restarts=True)
        for self._beta, _ in islice(steps, 0, max_iter, _STEPS_PER_CHECK):
            if (gap := self._gap(l1, l2)) <= tol:
                break
        return self._beta, gap

    def _gap(self, l1: np.ndarray, l2: float) -> float:
        m, beta = self._moments, self._beta
        pull = m.ht - m.hh @ beta - l2 * beta
        fitted = column_dots(beta, m.ht)
        squares = m.tt - fitted - column_dots(beta, pull)
        # The residual, shrunk until it is feasible, is the dual point.
        shrink = l1 / np.maximum(np.abs(pull).max(axis=0), l1)
        gap = (1 + shrink**2) * squares + 2 * (l1 * np.abs(beta).sum(0) - shrink * (m.tt - fitted))
        return float((gap / np.where(m.tt > 0, m.tt, np.inf)).max())


def _fista(
    moments: Moments,
    l1: np.ndarray | float,
    l2: float,
    curvature: np.ndarray | float,
    beta: np.ndarray,
    restarts: bool,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each FISTA iterate β with its proximal step. `restarts` resets uphill momentum."""
    ahead = beta
    threshold = l1 / curvature
    pace = np.ones(beta.shape[1])
    while True:
        moved = ahead - (moments.hh @ ahead + l2 * ahead - moments.ht) / curvature
        previous = beta
        beta = moved - np.clip(moved, -threshold, threshold)
        yield beta, beta - ahead
        if restarts:
            pace[column_dots(curvature * (ahead - beta), beta - previous) > 0] = 1
        last_pace, pace = pace, (1 + np.sqrt(1 + 4 * pace**2)) / 2
        ahead = beta + (last_pace - 1) / pace * (beta - previous)


def _eigenvalue_bound(matrix: Symmetric, scale: np.ndarray) -> float:
    """Return a slight overestimate of the largest eigenvalue of diag(scale)·matrix·diag(scale)."""
    vector = np.random.default_rng(0).standard_normal((matrix.size, 1))
    for _ in range(_POWER_STEPS):  # power iteration converges from below
        vector = scale * (matrix @ (scale * vector / (np.linalg.norm(vector) or 1)))
    return 1.02 * float(np.linalg.norm(vector)) or 1.0
