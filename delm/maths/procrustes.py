"""The orthogonal Procrustes problem: the rotation β that best fits Hβ ≈ X."""

import numpy as np


def procrustes(cross: np.ndarray, resolution: float) -> np.ndarray:
    """Return the orthogonal β that minimises ‖Hβ − X‖, given the square matrix `cross` = HᵀX.

    Singular values below `resolution` times the largest count as zero. In that null space, β is the
    rotation nearest to a fixed matrix, so it does not depend on the bases that LAPACK picks.
    """
    U, values, Vt = np.linalg.svd(cross)
    rank = np.count_nonzero(values > resolution * values[0])
    fixed = np.random.default_rng(0).standard_normal(cross.shape)
    left, _, right = np.linalg.svd(U[:, rank:].T @ fixed @ Vt[rank:].T)
    return U[:, :rank] @ Vt[:rank] + U[:, rank:] @ left @ right @ Vt[rank:]
