"""Ridge regression with an unpenalised intercept, from moments (direct) or from rows (dual)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce

import numpy as np
import scipy.linalg

from delm.maths.devices import HOST, Device
from delm.maths.moments import Moments
from delm.maths.symmetric import PANEL_ROWS, Cholesky, Symmetric, column_dots
from delm.maths.workspace import slices

_KRYLOV_STEPS = 8


class LostPrecision(ArithmeticError):
    """Raised when float32 is too coarse for a solve, so that `with_float64_retry` repeats it."""


@dataclass(frozen=True)
class Spectrum:
    """An eigendecomposition of a ridge system, which solves it for any alpha in one product."""

    values: np.ndarray
    vectors: np.ndarray
    rhs: np.ndarray  # in the basis of `vectors`

    def solve(self, alpha: float) -> np.ndarray:
        return self.vectors @ (self.rhs / (self.values + alpha)[:, None])


class RidgeSystem(ABC):
    """The base class of ridge problems written as (matrix + αI) x = rhs, solvable for any α."""

    def __init__(
        self,
        matrix: Symmetric,
        rhs: np.ndarray,
        *,
        h_mean: np.ndarray,
        t_mean: np.ndarray,
        weight: float,
        target_scatter: float,
        precision: np.dtype,
    ) -> None:
        self.matrix, self.rhs = matrix, rhs
        self.h_mean, self.t_mean, self.weight = h_mean, t_mean, weight
        self.target_scatter = target_scatter
        self.precision = precision
        self.trace = float(matrix.diagonal().sum())
        if not np.isfinite(self.trace):
            self._require_float64()
            raise OverflowError(
                "The hidden activations overflow float64. Rescale X or sample_weight, "
                "or set standardize=True."
            )
        # Eigenvalues below this are indistinguishable from float64 rounding in the matrix or H.
        eps = np.finfo(np.float64).eps
        self.cutoff = max(4 * eps * self.trace, (100 * eps) ** 2 * weight * (h_mean @ h_mean))
        self.is_constant = self.trace <= self.cutoff
        self._last_factor: dict[float, Cholesky] = {}

    @abstractmethod
    def coefficients(self, solution: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _rounding_cost(self, solution: np.ndarray, factor: Cholesky) -> float:
        """Estimate how much float32 rounding has raised the ridge objective."""

    @abstractmethod
    def _objective(self, solution: np.ndarray, alpha: float) -> float:
        """Return the ridge objective ‖Hβ − T‖² + α‖β‖² at the solution."""

    @abstractmethod
    def explained(self, spectrum: Spectrum) -> np.ndarray:
        """Return the targets' sum of squares explained by each principal component of H."""

    @abstractmethod
    def _quadratic_form(self, centred: np.ndarray, factor: Cholesky, alpha: float) -> np.ndarray:
        """Return hᵀ(HᵀH + αI)⁻¹h for each row h of `centred`."""

    def leverage(self, H: np.ndarray, weights: np.ndarray, alpha: float) -> np.ndarray:
        """Return the leverage (the hat matrix's diagonal, 0 to 1) of the training rows H."""
        if self.is_constant:
            return weights / self.weight
        factor = self.safe_factor(alpha)
        return weights * (1 / self.weight + self._quadratic_form(H - self.h_mean, factor, alpha))

    def safe_factor(self, alpha: float) -> Cholesky:
        """Return the Cholesky factor of matrix + αI, raising α tenfold until that succeeds."""
        while (factor := self.factorise(alpha)) is None:
            alpha = 10 * max(alpha, self.cutoff)
        return factor

    def intercept(self, coef: np.ndarray) -> np.ndarray:
        return self.t_mean - self.h_mean @ coef

    def solve(self, alpha: float, tolerance: float = 1e-4) -> np.ndarray:
        """Return the ridge coefficients for `alpha`, of shape (n_features, n_targets).

        Raise `LostPrecision` if float32 may have raised the objective by a share over `tolerance`.
        """
        if self.is_constant:
            self._require_float64()
            return self.coefficients(np.zeros_like(self.rhs))
        factor = self.factorise(alpha)
        if factor is None:
            return self.coefficients(self.spectrum().solve(alpha))
        solution = factor.solve(self.rhs)
        if self.precision != np.float64:
            allowed = tolerance * self._objective(solution, alpha)
            if not self._rounding_cost(solution, factor) <= allowed:
                raise LostPrecision
        return self.coefficients(solution)

    def spectrum(self) -> Spectrum:
        """Return all the eigenpairs above `cutoff`. At alpha = 0 they give the pseudoinverse."""
        self._last_factor.clear()
        return self._truncated(*self.matrix.eigh())

    def spectrum_near(self, alpha: float) -> Spectrum:
        """Return approximate eigenpairs that solve the system from alpha/30 to 30·alpha.

        They cost about one Cholesky factorisation, being the Ritz pairs of the Krylov space of
        (matrix + αI)⁻¹, started from the solution.
        """
        factor = self.factorise(alpha)
        if factor is None:
            return self.spectrum()
        blocks = [self.rhs]
        for _ in range(_KRYLOV_STEPS):
            blocks.append(_orthonormal(factor.solve(blocks[-1])))
        basis = _orthonormal(np.hstack(blocks))
        values, vectors = np.linalg.eigh(basis.T @ (self.matrix @ basis))
        return self._truncated(values, basis @ vectors)

    @property
    def prefers_full_spectrum(self) -> bool:
        """Whether `spectrum` costs less than a few calls of `spectrum_near`."""
        largest = max(600, 4 * _KRYLOV_STEPS * self.rhs.shape[1])
        return self.matrix.is_whole and self.matrix.size <= largest

    def _truncated(self, values: np.ndarray, vectors: np.ndarray) -> Spectrum:
        kept = slice(np.searchsorted(values, self.cutoff, side="right"), None)
        return Spectrum(values[kept], vectors[:, kept], vectors[:, kept].T @ self.rhs)

    def factorise(self, alpha: float) -> Cholesky | None:
        """Return the cached Cholesky factor of matrix + αI, or None if α is too small.

        In float32, raise `LostPrecision` instead of returning None.
        """
        if alpha > self.cutoff:
            try:
                if alpha not in self._last_factor:
                    self._last_factor.clear()  # first, since two may not fit in memory
                    self._last_factor[alpha] = self.matrix.factor(alpha)
                return self._last_factor[alpha]
            except np.linalg.LinAlgError:
                pass
        self._require_float64()
        return None

    def free_factor(self) -> None:
        """Drop the cached Cholesky factor, to free its memory."""
        self._last_factor.clear()

    def _require_float64(self) -> None:
        if self.precision != np.float64:
            raise LostPrecision


class DirectSystem(RidgeSystem):
    """The primal ridge system (HᵀH + αI) β = HᵀT, whose products had the dtype `precision`."""

    def __init__(self, moments: Moments, precision: np.dtype) -> None:
        super().__init__(
            moments.hh,
            moments.ht,
            h_mean=moments.h_mean,
            t_mean=moments.t_mean,
            weight=moments.weight,
            target_scatter=moments.tt.sum(),
            precision=precision,
        )
        self.moments = moments

    def _quadratic_form(self, centred: np.ndarray, factor: Cholesky, alpha: float) -> np.ndarray:
        whitened = factor.forward(centred.T)
        return column_dots(whitened, whitened)

    def coefficients(self, solution: np.ndarray) -> np.ndarray:
        return solution

    def explained(self, spectrum: Spectrum) -> np.ndarray:
        return np.square(spectrum.rhs).sum(axis=1) / spectrum.values

    def _objective(self, solution: np.ndarray, alpha: float) -> float:
        return float(self.target_scatter - np.vdot(solution, self.rhs))

    def _rounding_cost(self, solution: np.ndarray, factor: Cholesky) -> float:
        # An error E in HᵀH costs (Eβ)ᵀ(HᵀH + αI)⁻¹(Eβ). With entries of about ε√(GᵢᵢGⱼⱼ), a
        # random vector of the right size stands in for Eβ.
        scatter = self.matrix.diagonal()
        probe = np.sqrt(scatter) * np.random.default_rng(0).standard_normal(len(scatter))
        in_products = scatter * (probe @ factor.solve(probe[:, None])[:, 0])
        in_features = scatter + self.weight * self.h_mean**2
        return noise_power(in_products + in_features, solution)


class DualSystem(RidgeSystem):
    """The dual ridge system (HHᵀ + αI) a = T, β = Hᵀa, for fewer rows than features."""

    def __init__(
        self, H: np.ndarray, T: np.ndarray, weights: np.ndarray, device: Device = HOST
    ) -> None:
        self.H = H
        self._weights = weights
        self._roots = np.sqrt(weights)[:, None]
        self._bands = slices(H.shape[1], PANEL_ROWS)
        shares = weights / weights.sum()
        self.h_mean = np.concatenate([shares @ H[:, band] for band in self._bands])
        kernel = Symmetric(len(H), device)
        for band in self._bands:
            centred = self._centred(band)
            kernel.add_product(np.multiply(centred, self._roots, out=centred).T)
        t_mean = shares @ T
        rhs = (T - t_mean) * self._roots
        super().__init__(
            kernel,
            rhs,
            h_mean=self.h_mean,
            t_mean=t_mean,
            weight=weights.sum(),
            target_scatter=float(np.vdot(rhs, rhs)),
            precision=H.dtype,
        )

    def _quadratic_form(self, centred: np.ndarray, factor: Cholesky, alpha: float) -> np.ndarray:
        products = reduce(np.add, (self._centred(b) @ centred[:, b].T for b in self._bands))
        known = factor.forward(products * self._roots)
        return (np.vecdot(centred, centred) - column_dots(known, known)) / alpha

    def _centred(self, band: slice) -> np.ndarray:
        centred = self.H[:, band].astype(np.float64)
        return np.subtract(centred, self.h_mean[band], out=centred)

    def coefficients(self, solution: np.ndarray) -> np.ndarray:
        weighted = solution * self._roots
        return np.concatenate([self._centred(band).T @ weighted for band in self._bands])

    def explained(self, spectrum: Spectrum) -> np.ndarray:
        return np.square(spectrum.rhs).sum(axis=1)

    def _objective(self, solution: np.ndarray, alpha: float) -> float:
        return float(alpha * np.vdot(solution, self.rhs))

    def _rounding_cost(self, solution: np.ndarray, factor: Cholesky) -> float:
        power = np.einsum("i,ij,ij->j", self._weights, self.H, self.H)
        return noise_power(power, self.coefficients(solution))


def noise_power(feature_power: np.ndarray, coef: np.ndarray) -> float:
    """Estimate the squared error in H·coef from rounding H to float32, given diag(HᵀH)."""
    return float(np.finfo(np.float32).eps) ** 2 * float(feature_power @ np.square(coef).sum(axis=1))


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    return scipy.linalg.qr(columns, mode="economic", check_finite=False)[0]
