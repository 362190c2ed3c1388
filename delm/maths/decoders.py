"""Constrained solutions of Hβ ≈ X, from the uncentred moments of (H, X)."""

import numpy as np

from delm.maths.moments import Moments
from delm.maths.symmetric import Symmetric

_POWER_STEPS = 200


def procrustes(cross: np.ndarray, resolution: float) -> np.ndarray:
    """The orthogonal β that best fits Hβ ≈ X, given the square matrix HᵀX.

    Directions weaker than `resolution` times the strongest do not decide it. Between them it takes
    the rotation nearest to a fixed matrix, and so does not depend on the bases that LAPACK picks.
    """
    U, values, Vt = np.linalg.svd(cross)
    rank = np.count_nonzero(values > resolution * values[0])
    fixed = np.random.default_rng(0).standard_normal(cross.shape)
    left, _, right = np.linalg.svd(U[:, rank:].T @ fixed @ Vt[rank:].T)
    return U[:, :rank] @ Vt[:rank] + U[:, rank:] @ left @ right @ Vt[rank:]


def lasso(raw: Moments, penalty: float, max_iter: int, tol: float) -> tuple[np.ndarray, int]:
    """Minimise ‖Hβ − X‖² + penalty·‖β‖₁ by FISTA (Beck and Teboulle, 2009), starting from zero.

    Stops when a step moves β by less than `tol` of its norm. Also returns the steps taken.
    """
    beta = ahead = np.zeros_like(raw.ht)
    curvature = _eigenvalue_bound(raw.hh) or 1.0
    threshold, pace = penalty / (2 * curvature), 1.0
    for n_steps in range(1, max_iter + 1):
        moved = ahead - (raw.hh @ ahead - raw.ht) / curvature
        previous, beta = beta, moved - np.clip(moved, -threshold, threshold)
        if np.linalg.norm(beta - ahead) <= tol * np.linalg.norm(beta):
            return beta, n_steps
        last_pace, pace = pace, (1 + np.sqrt(1 + 4 * pace**2)) / 2
        ahead = beta + (last_pace - 1) / pace * (beta - previous)
    return beta, max_iter


def _eigenvalue_bound(matrix: Symmetric) -> float:
    """A little more than the largest eigenvalue, which power iteration nears from below."""
    vector = np.random.default_rng(0).standard_normal((matrix.size, 1))
    for _ in range(_POWER_STEPS):
        vector = matrix @ (vector / (np.linalg.norm(vector) or 1))
    return 1.02 * float(np.linalg.norm(vector))
