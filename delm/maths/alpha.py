"""Choosing the ridge penalty from a system that is already formed."""

from collections.abc import Callable

import numpy as np

from delm.maths.ridge import LostPrecision, RidgeSystem

# Given coefficients (k, n_features, n_targets) and intercepts (k, n_targets), the k errors.
HeldOutError = Callable[[np.ndarray, np.ndarray], np.ndarray]

# Candidates are half a decade apart, and are tried in windows of three decades.
_WINDOW = 10 ** np.linspace(-1.25, 1.25, 6)
_CLEARLY_WORSE = 1.005
# Of alphas that are as good as each other, the largest is the best conditioned.
_AS_GOOD = 1.0005


def by_held_out_error(system: RidgeSystem, held_out_error: HeldOutError) -> float:
    """Search outwards from a typical alpha, until the error turns or settles."""
    if system.is_constant:
        return 1.0
    full = system.spectrum() if system.prefers_full_spectrum else None
    errors: dict[float, float] = {}

    def try_window(centre: float) -> bool:
        """Score the candidates around `centre`, and say whether smaller ones would differ."""
        spectrum = full or system.spectrum_near(centre)
        alphas = centre * _WINDOW
        coefs = np.stack([system.coefficients(spectrum.solve(alpha)) for alpha in alphas])
        errors.update(zip(alphas, held_out_error(coefs, system.intercept(coefs)), strict=True))
        return bool(np.linalg.norm(coefs[0] - coefs[1]) > 0.01 * np.linalg.norm(coefs[0]))

    def best() -> float:
        return min(errors, key=errors.__getitem__)

    start = centre = 1e-2 * system.trace / len(system.h_mean)
    try:
        while (
            try_window(centre)
            and errors[min(errors)] <= _CLEARLY_WORSE * errors[best()]
            and centre * _WINDOW[0] > 1e3 * system.cutoff
        ):
            centre /= 1e3
    except LostPrecision:
        if not errors or best() == min(errors):
            raise
    while best() == max(errors) < system.trace:
        start *= 1e3
        try_window(start)
    return float(max(alpha for alpha in errors if errors[alpha] <= _AS_GOOD * errors[best()]))


def by_gcv(system: RidgeSystem, n_rows: float) -> float:
    """Minimise generalised cross-validation, which needs no held-out rows."""
    if system.is_constant:
        return 1.0
    spectrum = system.spectrum()
    alphas = system.trace * 10 ** np.arange(1, -14.1, -0.25)
    shrinkage = alphas[:, None] / (spectrum.values + alphas[:, None])
    explained = system.explained(spectrum)
    unexplained = max(system.target_scatter - explained.sum(), 1e-14 * system.target_scatter)
    residual = unexplained + shrinkage**2 @ explained
    freedom = n_rows - 1 - (1 - shrinkage).sum(axis=1)
    # Near interpolation the score is 0/0, and its noise would win.
    scores = (
        np.where(freedom >= min(1, freedom[0]), residual, np.inf) / np.maximum(freedom, 1e-9) ** 2
    )
    return float(alphas[np.argmax(scores <= _AS_GOOD * scores.min())])
