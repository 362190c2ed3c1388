"""The algebra of conceptors (Jaeger, 2014)."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

# An eigenvalue this near to 0 or 1 is taken for it, since AND and OR jump there.
_RESOLUTION = 1e-12
_ANGLE_RESOLUTION = 1e-10


def best_aperture(variances: np.ndarray) -> float:
    """Where ‖C‖² grows fastest with the aperture's logarithm, given the eigenvalues of R."""
    variances = variances[variances > _RESOLUTION * variances.max(initial=0)]
    if not variances.size:
        return 1.0
    logarithms = np.arange(-np.log(variances.max()) / 2 - 1, -np.log(variances.min()) / 2 + 1, 0.01)
    odds = np.exp(2 * logarithms)[:, None] * variances
    return float(np.exp(logarithms[(odds**2 / (1 + odds) ** 3).sum(axis=1).argmax()]))


def _checked_aperture(aperture: Any) -> float:
    if not isinstance(aperture, Real) or not 0 < float(aperture) < np.inf:
        raise ValueError(f"An aperture must be a positive number or 'auto', not {aperture!r}.")
    return float(aperture)


def _spectrum(matrix: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    matrix = np.asarray(matrix, np.float64)
    is_square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1] > 0
    if not (
        is_square
        and np.isfinite(matrix).all()
        and np.allclose(matrix, matrix.T, atol=1e-6 * np.abs(matrix).max())
    ):
        raise ValueError(f"{name} must be a square, symmetric matrix of finite numbers.")
    values, vectors = np.linalg.eigh(matrix)
    if values[0] < -1e-6 * max(values[-1], 1e-6):
        raise ValueError(f"{name} must have no negative eigenvalue, but has {values[0]:.3g}.")
    return values, vectors


class Conceptor:
    """A soft projection: a symmetric matrix with eigenvalues from 0 to 1. It is immutable.

    `~C`, `C & B` and `C | B` are NOT, AND and OR, and they are right for singular matrices too.

    Parameters
    ----------
    matrix : array of shape (n, n)

    Attributes
    ----------
    eigenvalues : ndarray of shape (n,)
    eigenvectors : ndarray of shape (n, n)
        As columns.

    Examples
    --------
    >>> from delm.conceptors import Conceptor
    >>> C, B = Conceptor([[1, 0], [0, 0.5]]), Conceptor([[0, 0], [0, 0.5]])
    >>> (C & B).matrix.diagonal().round(2), (C | B).matrix.diagonal().round(2)
    (array([0.  , 0.33]), array([1.  , 0.67]))
    """

    def __init__(self, matrix: Any) -> None:
        values, vectors = _spectrum(matrix, "A conceptor")
        if values[-1] > 1 + 1e-6:
            raise ValueError(
                f"A conceptor's eigenvalues are at most 1, but one is {values[-1]:.3g}. "
                "For a correlation matrix, use Conceptor.from_correlation."
            )
        self._set(values, vectors)

    def _set(self, values: np.ndarray, vectors: np.ndarray) -> None:
        is_end = np.minimum(values, 1 - values) < _RESOLUTION
        self.eigenvalues = np.where(is_end, values > 0.5, values)
        self.eigenvectors = vectors
        self.eigenvalues.flags.writeable = vectors.flags.writeable = False

    @classmethod
    def _of(cls, values: np.ndarray, vectors: np.ndarray) -> "Conceptor":
        conceptor = object.__new__(cls)
        conceptor._set(values, vectors)
        return conceptor

    @classmethod
    def from_correlation(cls, R: Any, aperture: float | str = "auto") -> "Conceptor":
        """Make R(R + aperture⁻²I)⁻¹ from R = E[xxᵀ].

        "auto" is the aperture at which ‖C‖² grows fastest with its logarithm.
        """
        values, vectors = _spectrum(R, "R")
        values = np.where(values > 1e-14 * len(values) * values[-1], values, 0)
        aperture = best_aperture(values) if aperture == "auto" else _checked_aperture(aperture)
        return cls._of(values / (values + aperture**-2), vectors)

    @classmethod
    def mixture(cls, conceptors: Sequence["Conceptor"], shares: Sequence[float]) -> "Conceptor":
        """Make the weighted sum, for shares that are not negative and add up to at most 1."""
        return cls(sum(share * C.matrix for C, share in zip(conceptors, shares, strict=True)))

    @property
    def matrix(self) -> np.ndarray:
        """C itself."""
        return self.eigenvectors * self.eigenvalues @ self.eigenvectors.T

    @property
    def quota(self) -> float:
        """The share of the space that it claims: its mean eigenvalue."""
        return float(self.eigenvalues.mean())

    def scaled(self, factor: float | str = "auto") -> "Conceptor":
        """Multiply the aperture by `factor`. "auto" gives the aperture of `from_correlation`."""
        s = self.eigenvalues
        if factor == "auto":
            factor = best_aperture(s[s < 1] / (1 - s[s < 1]))
        return self._of(s / (s + (1 - s) * _checked_aperture(factor) ** -2), self.eigenvectors)

    def similarity(self, other: "Conceptor") -> float:
        """The cosine between the two matrices: 1 if they are alike, 0 if they share nothing."""
        norms = np.linalg.norm(self.eigenvalues) * np.linalg.norm(self._alike(other).eigenvalues)
        return float(np.vdot(self.matrix, other.matrix) / norms) if norms else 0.0

    def __invert__(self) -> "Conceptor":
        return self._of(1 - self.eigenvalues, self.eigenvectors)

    def __and__(self, other: "Conceptor") -> "Conceptor":
        both = self, self._alike(other)
        nulls = np.hstack([C.eigenvectors[:, C.eigenvalues == 0] for C in both])
        overlaps, basis = np.linalg.eigh(nulls @ nulls.T)
        shared, outside = np.split(basis, [np.count_nonzero(overlaps < _ANGLE_RESOLUTION)], axis=1)
        # On the shared range it is (I + FᵀF)⁻¹, where FᵀF = (C⁻¹ − I) + (B⁻¹ − I). The SVD of F
        # keeps the digits that forming that sum would lose.
        F = np.vstack(
            [C._odds_against()[:, None] ** 0.5 * (C.eigenvectors.T @ shared) for C in both]
        )
        _, roots, Vt = np.linalg.svd(F, full_matrices=False)
        values = np.concatenate([1 / (1 + roots**2), np.zeros(outside.shape[1])])
        return self._of(values, np.hstack([shared @ Vt.T, outside]))

    def __or__(self, other: "Conceptor") -> "Conceptor":
        return ~(~self & ~self._alike(other))

    def _odds_against(self) -> np.ndarray:
        s = self.eigenvalues
        return np.divide(1 - s, s, out=np.zeros_like(s), where=s > 0)

    def _alike(self, other: "Conceptor") -> "Conceptor":
        if not isinstance(other, Conceptor) or len(other.eigenvalues) != len(self.eigenvalues):
            raise ValueError(f"{self!r} combines only with a Conceptor of its size, not {other!r}.")
        return other

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.matrix, dtype)

    def __repr__(self) -> str:
        return f"<Conceptor of size {len(self.eigenvalues)}, quota {self.quota:.3f}>"


def feature_conceptor(Z: Any, aperture: float) -> np.ndarray:
    """Give the fixed point of a random-feature conceptor: E[z²] / (E[z²] + aperture⁻²).

    Parameters
    ----------
    Z : array of shape (n_steps, n_features)
        In memory or a Dask array.
    aperture : float

    Returns
    -------
    c : ndarray of shape (n_features,)
    """
    power = np.asarray(np.mean(np.square(Z), axis=0))
    return power / (power + _checked_aperture(aperture) ** -2)


def adapt_feature_conceptor(c: Any, Z: Any, aperture: float, rate: float = 0.5) -> np.ndarray:
    """Move a random-feature conceptor by c ← c + rate·((z − cz)z − c/aperture²), for each z.

    Parameters
    ----------
    c : array of shape (n_features,)
    Z : array of shape (n_steps, n_features) or (n_features,)
    aperture : float
    rate : float, default=0.5

    Returns
    -------
    c : ndarray of shape (n_features,)
        It is kept between 0 and 1.
    """
    leak = _checked_aperture(aperture) ** -2
    c = np.array(c, np.float64)
    for z in np.atleast_2d(Z):
        c = (c + rate * ((1 - c) * z * z - leak * c)).clip(0, 1)
    return np.asarray(c)
