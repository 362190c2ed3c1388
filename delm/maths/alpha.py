"""Choosing the ridge penalty from a system that is already formed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delm.maths.ridge import LostPrecision, RidgeSystem
from delm.maths.symmetric import column_dots

# Given coefficients (k, n_features, n_targets) and intercepts (k, n_targets), the k errors.
HeldOutError = Callable[[np.ndarray, np.ndarray], np.ndarray]

# Candidates are half a decade apart, and are tried in windows of three decades.
_WINDOW = 10 ** np.linspace(-1.25, 1.25, 6)
# If no eigenvalue is under this share of a window's centre, its eigenpairs serve any smaller alpha.
# Those hardly change the solution, so two more candidates stand for them all.
_WELL_CONDITIONED, _FURTHER = 0.1, 10 ** np.array([-2.75, -1.75])
_CLEARLY_WORSE = 1.005
# Of alphas that are as good as each other, the largest is the best conditioned.
_AS_GOOD = 1.0005


@dataclass(frozen=True)
class Curve:
    """The values that were tried, ascending, with their errors, and the one chosen."""

    values: np.ndarray
    errors: np.ndarray
    best: Any

    @classmethod
    def of_alphas(cls, errors: dict[float, float]) -> "Curve":
        alphas, ordered = map(np.array, zip(*sorted(errors.items()), strict=True))
        lowest = ordered.min()  # which rounding can take below zero
        return cls(alphas, ordered, float(alphas[ordered <= max(lowest, _AS_GOOD * lowest)][-1]))

    def at_least(self, least: float) -> "Curve":
        return replace(self, best=max(self.best, least))

    def as_dict(self, name: str) -> dict[str, np.ndarray]:
        return {name: self.values, "error": self.errors}


class _Search:
    def __init__(self, system: RidgeSystem, held_out_error: HeldOutError) -> None:
        self._system, self._held_out_error = system, held_out_error
        self._full = system.spectrum() if system.prefers_full_spectrum else None
        self.errors: dict[float, float] = {}

    def score(self, alphas: np.ndarray, least: float = np.inf) -> bool:
        """Score one window's candidates, and say whether smaller ones remain that would differ.

        Smaller ones, down to `least`, are scored too if they need no factorisation of their own.
        """
        system, centre = self._system, np.sqrt(alphas[0] * alphas[-1])
        spectrum = self._full or system.spectrum_near(centre)
        is_last = not self._full and spectrum.values[0] >= _WELL_CONDITIONED * centre
        if is_last:
            alphas = np.r_[centre * _FURTHER[centre * _FURTHER >= least], alphas]
        coefs = np.stack([system.coefficients(spectrum.solve(alpha)) for alpha in alphas])
        errors = self._held_out_error(coefs, system.intercept(coefs))
        self.errors.update(zip(alphas, errors, strict=True))
        change = np.linalg.norm(coefs[0] - coefs[1:2])
        return not is_last and bool(change > 0.01 * np.linalg.norm(coefs[0]))

    @property
    def best(self) -> float:
        return min(self.errors, key=self.errors.__getitem__)


def by_held_out_error(
    system: RidgeSystem,
    held_out_error: HeldOutError,
    alphas: np.ndarray | None = None,
    least: float = 0,
) -> Curve:
    """Try ascending `alphas`, or search outwards until the error turns, no lower than `least`."""
    search = _Search(system, held_out_error)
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
    return Curve.of_alphas({alpha: errors[alpha] for alpha in errors if alpha >= 0.99 * least})


def by_gcv(system: RidgeSystem, n_rows: float, alphas: np.ndarray | None = None) -> Curve:
    """Minimise generalised cross-validation, which needs no held-out rows."""
    spectrum = system.spectrum()
    if alphas is None:
        alphas = system.trace * 10 ** np.arange(-14, 1.1, 0.25)
    shrinkage = alphas[:, None] / (spectrum.values + alphas[:, None])
    explained = system.explained(spectrum)
    unexplained = max(system.target_scatter - explained.sum(), 1e-14 * system.target_scatter)
    residuals = unexplained + shrinkage**2 @ explained
    scores = gcv_scores(residuals, (1 - shrinkage).sum(axis=1), n_rows, system.weight)
    return Curve.of_alphas(dict(zip(alphas, scores, strict=True)))


def by_leave_one_out(
    H: np.ndarray, T: np.ndarray, weights: np.ndarray, votes: np.ndarray, alphas: np.ndarray | None
) -> Curve:
    """Minimise the exact leave-one-out error of weighted rows, averaged by their `votes`."""
    shares = weights / weights.sum()
    roots = np.sqrt(weights)[:, None]
    H, T = (H - shares @ H) * roots, (T - shares @ T) * roots
    U, singular_values, _ = np.linalg.svd(H, full_matrices=False)
    values, along, squares = singular_values**2, U.T @ T, U**2
    alphas = values.sum() * 10 ** np.arange(-10, 1.1, 0.25) if alphas is None else alphas
    errors = {}
    for alpha in alphas:
        kept = values / (values + max(alpha, 1e-13 * values[0]))
        slack = np.maximum(1 - shares - squares @ kept, 1e-9)[:, None]
        errors[alpha] = np.average(
            np.square((T - U * kept @ along) / slack / roots).sum(axis=1), weights=votes
        )
    return Curve.of_alphas(errors)


def gcv_scores(
    residuals: np.ndarray, n_parameters: np.ndarray, n_rows: float, weight: float
) -> np.ndarray:
    """Estimates of a new row's squared error, from the sums of squares on the training rows."""
    freedom = n_rows - 1 - n_parameters
    scores = residuals / weight * (n_rows / np.maximum(freedom, 1e-9)) ** 2
    # Near interpolation the score is 0/0, and its noise would win.
    return np.where(freedom >= min(1, freedom.max()), scores, np.inf)


def by_left_out_loss(
    system: RidgeSystem,
    H: np.ndarray,
    T: np.ndarray,
    weights: np.ndarray,
    loss_of: Callable[[np.ndarray], float],
    alphas: np.ndarray | None,
) -> Curve:
    """Minimise a loss of the scores that some of the system's rows get, if each is left out.

    For a step of Newton's method, this is Rad and Maleki's approximate leave-one-out.
    """
    spectrum = system.spectrum()
    directions = system.coefficients(spectrum.vectors)
    along = (H - system.h_mean) @ directions
    squares = along**2 / column_dots(directions, directions)
    errors = {}
    for alpha in system.trace * 10 ** np.arange(-10, 1.1, 0.25) if alphas is None else alphas:
        inverse = 1 / (spectrum.values + alpha)
        residuals = system.t_mean + along @ (spectrum.rhs * inverse[:, None]) - T
        slack = np.maximum(1 - weights * (1 / system.weight + squares @ inverse), 1e-9)
        errors[alpha] = loss_of(T + residuals / slack[:, None])
    return Curve.of_alphas(errors)
