"""The readout's regularisation: choose alpha, and solve with an L2, L1 or sign constraint."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from delm.fitting.validation import warn_unconverged
from delm.maths.alpha import Curve, ValidationError, alpha_by_gcv, alpha_by_validation, gcv_scores
from delm.maths.lasso import ElasticNet
from delm.maths.ridge import DirectSystem, RidgeSystem

# The elastic net's (duality gap, maximum iterations), for the final fit and for tuning alpha.
_FINAL, _TRIAL = (1e-6, 20_000), (1e-3, 2000)
_ACCEPTABLE_GAP = 1e-3  # a larger duality gap in the final fit gives a warning
# The alphas to try, as fractions of the alpha at which every coefficient is zero.
_SPARSE_PATH = 10 ** -np.arange(0.25, 6.1, 0.25)
_PATIENCE = 3  # the path stops after this many alphas without improvement


def with_signs(system: RidgeSystem, alpha: float, signs: np.ndarray) -> np.ndarray:
    """Solve a ridge regression whose coefficients must have `signs`: 1, −1, or 0 for either.

    The dual problem is a non-negative least squares, with one unknown for each constraint.
    """
    coef, places = system.solve(alpha).copy(), np.flatnonzero(signs.any(axis=1))
    picks = np.equal.outer(np.arange(len(coef)), places).astype(np.float64)
    inverse = system.safe_factor(alpha or 1e-12 * system.trace).solve(picks)
    root = np.linalg.cholesky(inverse[places])
    for weights, own in zip(coef.T, signs[places].T, strict=True):
        pushes = nnls(root.T * own, -solve_triangular(root, weights[places], lower=True))[0]
        weights += inverse @ (own * pushes)
    return np.where(coef * signs < 0, 0, coef)  # a wrong sign is only rounding error


@dataclass(frozen=True)
class Penalty:
    """The penalty α·((1 − l1_ratio)·‖β‖² + 2·l1_ratio·‖β‖₁), where α may be "auto" or a grid.

    The methods take `scale`, the factor from each target column to the model's output, because an
    L1 penalty depends on the targets' units.

    Attributes
    ----------
    least, least_share
        Lower bounds on an automatic ridge alpha: absolute, and relative to the mean of diag(HᵀH).
    slack
        A larger alpha is preferred while its error is within this fraction of the lowest error.
    signs
        The sign that each coefficient must have, or 0 for no constraint.
    """

    alpha: float | str | tuple[float, ...]
    l1_ratio: float = 0.0
    least: float = 0.0
    least_share: float = 0.0
    slack: float = 0.0
    signs: np.ndarray | None = field(default=None, compare=False)

    @classmethod
    def of(cls, alpha: npt.ArrayLike, l1_ratio: float) -> "Penalty":
        """Validate the user's `alpha` ("auto", a number or a list) and build a penalty."""
        alphas = np.asarray(alpha)
        if not alphas.ndim:
            return cls(alpha if isinstance(alpha, str) else float(alphas), l1_ratio)
        is_valid = alphas.dtype.kind in "iuf" and ((alphas >= 0) & (alphas < np.inf)).all()
        if not is_valid or alphas.ndim > 1 or not alphas.size:
            raise ValueError(f"A list for alpha must hold numbers of 0 or more, not {alpha!r}.")
        return cls(tuple(map(float, alphas)), l1_ratio)

    @property
    def is_fixed(self) -> bool:
        return not isinstance(self.alpha, str | tuple)

    @property
    def is_plain_ridge(self) -> bool:
        return not self.l1_ratio and self.signs is None

    @property
    def may_be_zero(self) -> bool:
        return 0 in (self.alpha if isinstance(self.alpha, tuple) else (self.alpha,))

    def chosen(self, curve: Curve | None) -> float:
        """Return the best alpha on a tuning `curve`, or the fixed alpha if there is no curve."""
        return float(curve.best if curve else self.alpha)  # type: ignore[arg-type]

    def nearest(self, alpha: float) -> "Penalty":
        """Return a penalty fixed at `alpha`, or at the nearest value if alpha is a grid."""
        listed = self.alpha if isinstance(self.alpha, tuple) else [alpha]
        return replace(self, alpha=min(listed, key=lambda value: abs(value - alpha)))

    def choose(
        self,
        systems: Sequence[RidgeSystem],
        scale: np.ndarray,
        n_rows: float,
        error: ValidationError | None,
    ) -> Curve:
        """Tune alpha by the validation `error` or, without one, generalised cross-validation."""
        alphas = np.unique(self.alpha) if isinstance(self.alpha, tuple) else None
        system = systems[0]
        if all(each.is_constant for each in systems):
            return Curve.of_alphas(dict.fromkeys([1.0] if alphas is None else alphas, 0.0))
        if self.l1_ratio:
            curve = self._sparse_path(systems, scale, n_rows, error, alphas)
        elif error is None:
            curve = alpha_by_gcv(system, n_rows, alphas)
        else:
            least = max(self.least, self.least_share * system.trace / len(system.h_mean))
            curve = alpha_by_validation(systems, error, alphas, least, self.slack)
        if alphas is not None and len(alphas) > 1 and 0 < curve.best in (alphas[0], alphas[-1]):
            end = "smallest" if curve.best == alphas[0] else "largest"
            warnings.warn(
                f"The best alpha, {curve.best:g}, is the {end} in the list, so a better one may "
                "lie beyond it. Extend the list, or use alpha='auto'.",
                stacklevel=2,
            )
        return curve

    def solve(self, system: RidgeSystem, alpha: float, scale: np.ndarray) -> np.ndarray:
        if self.signs is not None and not system.is_constant:
            return with_signs(system, alpha, self.signs)
        if not self.l1_ratio * alpha or system.is_constant:
            return system.solve(alpha)
        assert isinstance(system, DirectSystem)
        coef, gap = self._sparse(ElasticNet(system.moments), alpha, scale, _FINAL)
        if gap > _ACCEPTABLE_GAP:
            warn_unconverged(
                f"The sparse readout stopped with a duality gap of {gap:.1e}. "
                "Raise alpha, or lower l1_ratio."
            )
        return coef

    def _sparse(
        self, solver: ElasticNet, alpha: float, scale: np.ndarray, budget: tuple[float, int]
    ) -> tuple[np.ndarray, float]:
        l1, l2 = alpha * self.l1_ratio / scale, alpha * (1 - self.l1_ratio)
        return solver.solve(l1, l2, *budget)

    def _sparse_path(
        self,
        systems: Sequence[Any],
        scale: np.ndarray,
        n_rows: float,
        error: ValidationError | None,
        alphas: np.ndarray | None,
    ) -> Curve:
        """Evaluate the elastic net along decreasing alphas, warm-starting each from the last."""
        solvers, errors = [ElasticNet(each.moments) for each in systems], {}
        system = systems[0]
        largest = np.abs(system.rhs * scale).max() / self.l1_ratio or 1.0
        for alpha in largest * _SPARSE_PATH if alphas is None else alphas[::-1]:
            coefs = [self._sparse(solver, alpha, scale, _TRIAL)[0][None] for solver in solvers]
            readouts = [(c, each.intercept(c)) for c, each in zip(coefs, systems, strict=True)]
            if error is None:
                (coef,), (intercept,) = readouts[0]
                residual = system.moments.squared_errors(coef, intercept).sum(keepdims=True)
                n_parameters = np.count_nonzero(coef, axis=0).mean(keepdims=True)
                (errors[alpha],) = gcv_scores(residual, n_parameters, n_rows, system.weight)
            else:
                (errors[alpha],) = error(readouts)
            # A classifier's loss can stall at first, as classes separate before they are fitted.
            is_past_best = np.argmin(list(errors.values())) < len(errors) - _PATIENCE
            if alphas is None and is_past_best and alpha < 0.02 * largest:
                break
        return Curve.of_alphas(errors)
