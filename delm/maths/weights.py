"""Random weights. Each function returns float64, so precision never changes the draw."""

import numpy as np


def gaussian(rng: np.random.Generator, n_inputs: int, n_units: int) -> np.ndarray:
    """Standard normal entries, drawn unit by unit: column j does not depend on `n_units`."""
    return rng.standard_normal((n_units, n_inputs)).T


def orthonormal(rng: np.random.Generator, n_inputs: int, n_units: int) -> np.ndarray:
    """A uniformly random A with AᵀA = I, or AAᵀ = I if there are more units than inputs."""
    Q, R = np.linalg.qr(rng.standard_normal((max(n_inputs, n_units), min(n_inputs, n_units))))
    Q *= np.copysign(1, R.diagonal())
    return Q if n_inputs >= n_units else Q.T


def orthogonal(rng: np.random.Generator, n_inputs: int, n_units: int) -> np.ndarray:
    """`orthonormal`, scaled so that its entries have the variance of `gaussian`'s."""
    return orthonormal(rng, n_inputs, n_units) * np.sqrt(max(n_inputs, n_units))


def unit_vector(rng: np.random.Generator, size: int) -> np.ndarray:
    return orthonormal(rng, size, 1)[:, 0]


WEIGHTS = {"gaussian": gaussian, "orthogonal": orthogonal}
