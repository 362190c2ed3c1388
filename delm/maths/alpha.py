"""Choosing the ridge penalty alpha by cross-validation, without another pass over the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from delm.maths.ridge import LostPrecision, RidgeSystem

# Takes k candidate readouts for each cross-validation fold, as coefficients (k, n_features,
# n_targets) and intercepts (k, n_targets). Returns their k errors, pooled over the folds.
ValidationError = Callable[[Sequence[tuple[np.ndarray, np.ndarray]]], np.ndarray]

# Candidates are half a decade apart. One Cholesky factor serves a window of three decades.
_WINDOW = 10 ** np.linspace(-1.25, 1.25, 6)
# If every eigenvalue exceeds this share of a window's central alpha, smaller alphas need no new
# factor. They hardly change the solution, so the two `_FURTHER` candidates stand for them all.
_WELL_CONDITIONED, _FURTHER = 0.1, 10 ** np.array([-2.75, -1.75])
_CLEARLY_WORSE = 1.005
# Errors within this ratio tie. The largest tied alpha wins, because it is the best conditioned.
_AS_GOOD = 1.0005


@dataclass(frozen=True)
class Curve:
    """A validation curve: a setting's candidate values, their errors, and the best value."""

    values: np.ndarray
    errors: np.ndarray
    best: Any

    @classmethod
    def of_alphas(cls, errors: dict[float, float], slack: float = 0) -> "Curve":
        """Build the curve, choosing the largest alpha within a relative `slack` of the best."""
        alphas, ordered = map(np.array, zip(*sorted(errors.items()), strict=True))
        lowest = ordered.min()  # rounding can make this negative
        is_tied = ordered <= max(lowest, (_AS_GOOD + slack) * lowest)
        return cls(alphas, ordered, float(alphas[is_tied][-1]))

    def as_dict(self, name: str) -> dict[str, np.ndarray]:
        return {name: self.values, "error": self.errors}


class _Search:
    """Evaluates windows of candidate alphas, and records each alpha's validation error."""

    def __init__(self, systems: Sequence[RidgeSystem], error: ValidationError) -> None:
        self._systems, self._error = systems, error
        self._full = [each.spectrum() for each in systems if systems[0].prefers_full_spectrum]
        self.errors: dict[float, float] = {}

    def score(self, alphas: np.ndarray, least: float = np.inf) -> bool:
        """Evaluate a window of alphas. Return whether smaller alphas could change the solution.

        Smaller alphas, down to `least`, are evaluated too if they need no new factorisation.
        """
        centre = np.sqrt(alphas[0] * alphas[-1])
        spectra = self._full or [system.spectrum_near(centre) for system in self._systems]
        smallest = min(spectrum.values.min(initial=np.inf) for spectrum in spectra)
        is_last = not self._full and smallest >= _WELL_CONDITIONED * centre
        if is_last:
            alphas = np.r_[centre * _FURTHER[centre * _FURTHER >= least], alphas]
        readouts = []
        for system, spectrum in zip(self._systems, spectra, strict=True):
            stacked = system.coefficients(np.hstack([spectrum.solve(alpha) for alpha in alphas]))
            coefs = stacked.reshape(len(stacked), len(alphas), -1).swapaxes(0, 1)
            readouts.append((coefs, system.intercept(coefs)))
        self.errors.update(zip(alphas, self._error(readouts), strict=True))
        change = np.linalg.norm(coefs[0] - coefs[1:2])
        return not is_last and bool(change > 0.01 * np.linalg.norm(coefs[0]))

    @property
    def best(self) -> float:
        return min(self.errors, key=self.errors.__getitem__)


def alpha_by_validation(
    systems: Sequence[RidgeSystem],
    error: ValidationError,
    alphas: np.ndarray | None = None,
    least: float = 0,
    slack: float = 0,
) -> Curve:
    """Choose the alpha with the lowest validation error, given a ridge system for each fold.

    Try the ascending `alphas`. Without them, search down (to `least`) and up until the error rises.
    """
    search, system = _Search(systems, error), max(systems, key=lambda each: each.trace)
    errors = search.errors
    if alphas is not None:
        while len(alphas):
            window, alphas = np.split(alphas, [np.searchsorted(alphas, 1e3 * alphas[0], "right")])
            search.score(window)
        return Curve.of_alphas(errors)

    start = centre = max(1e-2 * system.trace / len(system.h_mean), least / _WINDOW[0])
    try:
        while (
            search.score(centre * _WINDOW, least)
            and errors[min(errors)] <= _CLEARLY_WORSE * errors[search.best]
            and centre * _WINDOW[0] > max(1e3 * system.cutoff, 1.01 * least)
        ):
            centre /= 1e3
    except LostPrecision:
        if not errors or search.best == min(errors):
            raise
    while search.best == max(errors) < system.trace:
        start *= 1e3
        search.score(start * _WINDOW)
    allowed = {alpha: errors[alpha] for alpha in errors if alpha >= 0.99 * least}
    return Curve.of_alphas(allowed, slack)


def alpha_by_gcv(system: RidgeSystem, n_rows: float, alphas: np.ndarray | None = None) -> Curve:
    """Choose alpha by generalised cross-validation (GCV), which needs no validation rows."""
    spectrum = system.spectrum()
    if alphas is None:
        alphas = system.trace * 10 ** np.arange(-14, 1.1, 0.25)
    shrinkage = alphas[:, None] / (spectrum.values + alphas[:, None])
    explained = system.explained(spectrum)
    unexplained = max(system.target_scatter - explained.sum(), 1e-14 * system.target_scatter)
    residuals = unexplained + shrinkage**2 @ explained
    scores = gcv_scores(residuals, (1 - shrinkage).sum(axis=1), n_rows, system.weight)
    return Curve.of_alphas(dict(zip(alphas, scores, strict=True)))


def gcv_scores(
    residuals: np.ndarray, n_parameters: np.ndarray, n_rows: float, weight: float
) -> np.ndarray:
    """Return GCV estimates of test error, from the training residuals' sums of squares."""
    freedom = n_rows - 1 - n_parameters
    scores = residuals / weight * (n_rows / np.maximum(freedom, 1e-9)) ** 2
    # When the model nearly interpolates, the score is 0/0, and rounding could make it the lowest.
    return np.where(freedom >= min(1, freedom.max()), scores, np.inf)
