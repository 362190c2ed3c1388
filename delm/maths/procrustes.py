"""The rotation that best fits Hβ ≈ X."""

import numpy as np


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
