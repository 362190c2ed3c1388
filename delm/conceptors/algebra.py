"""Conceptors and their Boolean operations (Jaeger, 2014).

The conceptor of rows with R = E[xxᵀ] is C = R(R + a⁻²I)⁻¹, where a is called the aperture. It is a
soft projection on the directions in which the rows vary.
"""

from collections.abc import Sequence
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

# An eigenvalue this near to 0 or 1 is rounded to it, since AND and OR are discontinuous there.
_RESOLUTION = 1e-12
_ANGLE_RESOLUTION = 1e-10


def best_aperture(variances: np.ndarray) -> float:
    """Return the aperture a at which ‖C‖² grows fastest with log a, given the eigenvalues of R."""
    variances = variances[variances > _RESOLUTION * variances.max(initial=0)]
    if not variances.size:
        return 1.0
    logarithms = np.arange(-np.log(variances.max()) / 2 - 1, -np.log(variances.min()) / 2 + 1, 0.01)
    odds = np.exp(2 * logarithms)[:, None] * variances
    return float(np.exp(logarithms[(odds**2 / (1 + odds) ** 3).sum(axis=1).argmax()]))


def _checked_aperture(aperture: object) -> float:
    if not isinstance(aperture, Real) or not 0 < float(aperture) < np.inf:
        raise ValueError(f"An aperture must be a positive number or 'auto', not {aperture!r}.")
    return float(aperture)


def _spectrum(matrix: ArrayLike, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and eigenvectors of a matrix, which must be positive semi-definite."""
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
    """A conceptor: an immutable symmetric matrix with eigenvalues from 0 to 1.

    It acts as a soft projection on the directions in which some data varies. `~C`, `C & B` and
    `C | B` are NOT, AND and OR, and they also work for singular matrices. To get the conceptor of
    some rows, use `from_correlation` or `ConceptorFilter`.

    Parameters
    ----------
    matrix : array of shape (n, n)

    Attributes
    ----------
    eigenvalues : ndarray of shape (n,)
    eigenvectors : ndarray of shape (n, n)
        One in each column.

    Examples
    --------
    >>> from delm.conceptors import Conceptor
    >>> C, B = Conceptor([[1, 0], [0, 0.5]]), Conceptor([[0, 0], [0, 0.5]])
    >>> (C & B).matrix.diagonal().round(2), (C | B).matrix.diagonal().round(2)
    (array([0.  , 0.33]), array([1.  , 0.67]))
    """

    def __init__(self, matrix: ArrayLike) -> None:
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
    def from_correlation(cls, R: ArrayLike, aperture: float | str = "auto") -> "Conceptor":
        """Return the conceptor R(R + aperture⁻²I)⁻¹ of a correlation matrix R = E[xxᵀ].

        "auto" is the aperture at which ‖C‖² grows fastest with the logarithm of the aperture.
        """
        values, vectors = _spectrum(R, "R")
        values = np.where(values > 1e-14 * len(values) * values[-1], values, 0)
        aperture = best_aperture(values) if aperture == "auto" else _checked_aperture(aperture)
        return cls._of(values / (values + aperture**-2), vectors)

    @classmethod
    def mixture(cls, conceptors: Sequence["Conceptor"], shares: Sequence[float]) -> "Conceptor":
        """Return a weighted sum of conceptors, for non-negative shares that sum to at most 1."""
        return cls(sum(share * C.matrix for C, share in zip(conceptors, shares, strict=True)))

    @property
    def matrix(self) -> np.ndarray:
        """The conceptor as an array of shape (n, n)."""
        return self.eigenvectors * self.eigenvalues @ self.eigenvectors.T

    @property
    def quota(self) -> float:
        """The mean eigenvalue, which is the share of the space that the conceptor occupies."""
        return float(self.eigenvalues.mean())

    def scaled(self, factor: float | str = "auto") -> "Conceptor":
        """Return the conceptor with its aperture (its inverse regularisation) times `factor`.

        "auto" gives the aperture that `from_correlation` would choose.
        """
        s = self.eigenvalues
        if factor == "auto":
            factor = best_aperture(s[s < 1] / (1 - s[s < 1]))
        return self._of(s / (s + (1 - s) * _checked_aperture(factor) ** -2), self.eigenvectors)

    def similarity(self, other: "Conceptor") -> float:
        """Return the cosine between two conceptors: 1 if proportional, and 0 if orthogonal."""
        norms = np.linalg.norm(self.eigenvalues) * np.linalg.norm(
            self._same_size(other).eigenvalues
        )
        return float(np.vdot(self.matrix, other.matrix) / norms) if norms else 0.0

    def __invert__(self) -> "Conceptor":
        return self._of(1 - self.eigenvalues, self.eigenvectors)

    def __and__(self, other: "Conceptor") -> "Conceptor":
        both = self, self._same_size(other)
        nulls = np.hstack([C.eigenvectors[:, C.eigenvalues == 0] for C in both])
        overlaps, basis = np.linalg.eigh(nulls @ nulls.T)
        shared, outside = np.split(basis, [np.count_nonzero(overlaps < _ANGLE_RESOLUTION)], axis=1)
        # On the range that both share, C & B is (I + FᵀF)⁻¹, where FᵀF = (C⁻¹ − I) + (B⁻¹ − I).
        # The SVD of F keeps the precision that forming this sum would lose.
        F = np.vstack(
            [C._odds_against()[:, None] ** 0.5 * (C.eigenvectors.T @ shared) for C in both]
        )
        _, roots, Vt = np.linalg.svd(F, full_matrices=False)
        values = np.concatenate([1 / (1 + roots**2), np.zeros(outside.shape[1])])
        return self._of(values, np.hstack([shared @ Vt.T, outside]))

    def __or__(self, other: "Conceptor") -> "Conceptor":
        return ~(~self & ~self._same_size(other))

    def _odds_against(self) -> np.ndarray:
        """Return the eigenvalues of C⁻¹ − I, with 0 on the null space of C."""
        s = self.eigenvalues
        return np.divide(1 - s, s, out=np.zeros_like(s), where=s > 0)

    def _same_size(self, other: "Conceptor") -> "Conceptor":
        if not isinstance(other, Conceptor) or len(other.eigenvalues) != len(self.eigenvalues):
            raise ValueError(f"{self!r} combines only with a Conceptor of its size, not {other!r}.")
        return other

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.matrix, dtype)

    def __repr__(self) -> str:
        return f"<Conceptor of size {len(self.eigenvalues)}, quota {self.quota:.3f}>"


def feature_conceptor(Z: ArrayLike, aperture: float) -> np.ndarray:
    """Return the random-feature conceptor of some features: E[z²] / (E[z²] + aperture⁻²).

    It has one weight from 0 to 1 for each feature, and is the fixed point of
    `adapt_feature_conceptor`.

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


def adapt_feature_conceptor(
    c: ArrayLike, Z: ArrayLike, aperture: float, rate: float = 0.5
) -> np.ndarray:
    """Update a random-feature conceptor online, with one step for each row z of Z.

    The step is c ← c + rate·((z − cz)z − c/aperture²).

    Parameters
    ----------
    c : array of shape (n_features,)
    Z : array of shape (n_steps, n_features) or (n_features,)
    aperture : float
    rate : float, default=0.5
        The learning rate.

    Returns
    -------
    c : ndarray of shape (n_features,)
        The updated conceptor, clipped to between 0 and 1.
    """
    leak = _checked_aperture(aperture) ** -2
    c = np.array(c, np.float64)
    for z in np.atleast_2d(Z):
        c = (c + rate * ((1 - c) * z * z - leak * c)).clip(0, 1)
    return np.asarray(c)
