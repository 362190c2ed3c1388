"""Random weight matrices. They are drawn in float64, so a model's dtype never changes them."""

import numpy as np


def gaussian(rng: np.random.Generator, n_inputs: int, n_units: int) -> np.ndarray:
    """Draw an n_inputs × n_units standard normal matrix. Column j does not depend on `n_units`."""
    return rng.standard_normal((n_units, n_inputs)).T


def orthonormal(rng: np.random.Generator, n_inputs: int, n_units: int) -> np.ndarray:
    """Draw a uniformly random n_inputs × n_units matrix A with AᵀA = I, or AAᵀ = I if wide."""
    Q, R = np.linalg.qr(rng.standard_normal((max(n_inputs, n_units), min(n_inputs, n_units))))
    Q *= np.copysign(1, R.diagonal())
    return Q if n_inputs >= n_units else Q.T


def orthogonal(rng: np.random.Generator, n_inputs: int, n_units: int) -> np.ndarray:
    """Draw an `orthonormal` matrix, scaled so that its entries have a variance of 1."""
    return orthonormal(rng, n_inputs, n_units) * np.sqrt(max(n_inputs, n_units))


def tilt(
    directions: np.ndarray, X: np.ndarray, row_weights: np.ndarray, share: float
) -> np.ndarray:
    """Bias random weight columns towards the high-variance directions of the centred rows X.

    Their covariance becomes (1 − share)·I + share·Σ·tr(Σ)/tr(Σ²), where Σ is the covariance of X.
    On average, the variance of X's projections on them is unchanged.
    """
    X = X * np.sqrt(row_weights / row_weights.sum()).astype(X.dtype)[:, None]
    covariance = (X.T @ X).astype(np.float64)
    if not covariance.any():
        return directions
    blend = covariance * (share * covariance.trace() / np.vdot(covariance, covariance))
    blend[np.diag_indices_from(blend)] += 1 - share
    return np.linalg.cholesky(blend).astype(directions.dtype) @ directions


def unit_vector(rng: np.random.Generator, size: int) -> np.ndarray:
    return orthonormal(rng, size, 1)[:, 0]


WEIGHTS = {"auto": gaussian, "gaussian": gaussian, "orthogonal": orthogonal}
