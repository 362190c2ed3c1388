"""Probability calibration: turning a classifier's scores into logits, using held-out rows.

A calibration curve is the three parameters of `logits`: (sharpness, bend, knee).
"""

from typing import Any, NotRequired, TypedDict

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

# The sharpness and bend that suit most ridge classifiers, whose scores run from −1 to 1.
DEFAULT_CALIBRATION_CURVE = np.array([5.0, 2.0])
# This fraction of a row counts as misclassified, so that perfect scores do not give certainty.
_DOUBT = 0.1
# A class with less than this share of the weight is rare.
RARE = 0.05
_OFFSET_STEPS = 50


class Calibration(TypedDict):
    """A fitted model's calibration data, for class probabilities or prediction intervals.

    `values` holds a classifier's calibration curves, or a regressor's quantiles of absolute error.
    `n_rows` is their effective sample size, and `n_independent` is that size if rows are grouped.
    `offsets` are added to the logits. `spread` is a stored `intervals.Spread`.
    """

    values: np.ndarray
    n_rows: float
    n_independent: NotRequired[float]
    offsets: NotRequired[np.ndarray]
    spread: NotRequired[dict[str, Any]]


def effective_sample_size(weights: np.ndarray) -> float:
    """Return the effective sample size of rows with these weights (Kish's formula)."""
    shares = weights / weights.sum()
    return float(1 / (shares @ shares))


def logits(
    scores: np.ndarray, sharpness: np.ndarray, bend: np.ndarray, knee: np.ndarray | float = 0.0
) -> np.ndarray:
    """Map centred scores to logits by an asinh, which compresses scores far from the `knee`."""
    return sharpness * np.arcsinh(bend * (scores - knee)) / np.arcsinh(bend)


def near_identity_curve(is_two_sided: bool) -> np.ndarray:
    """Return a near-identity calibration curve, halved if "no" and "yes" both get a score."""
    return np.array([0.5 if is_two_sided else 1.0, 0.02])


def fit_calibration_curve(
    scores: np.ndarray,
    truth: np.ndarray,
    weights: np.ndarray,
    usual: np.ndarray = DEFAULT_CALIBRATION_CURVE,
) -> np.ndarray:
    """Fit the calibration curve that minimises the log loss, given one-hot labels `truth`.

    Return its (sharpness, bend, knee). The search starts from the sharpness and bend in `usual`.

    A ridge's score for a rare class is about linear in the probability, so its logit is about the
    logarithm of the score. For such a class, a curve of that shape is also tried, with a sharp knee
    at the class's mean score, and the better of the two is kept.
    """
    scores = scores - scores.mean(axis=1, keepdims=True)
    found = [_fitted_curve(scores, truth, weights, usual, 0.0)]
    knee = float(np.average(scores, axis=0, weights=weights).min())
    share = (1 + knee) / 2  # of the rarer class
    if usual is DEFAULT_CALIBRATION_CURVE and scores.shape[1] == 2 and share < 2 * RARE:
        bend = 1 / np.clip(share, 1e-3, 1)
        start = np.array([np.arcsinh(bend), bend])
        found.append(_fitted_curve(scores, truth, weights, start, knee))
    return min(found, key=lambda each: each[0])[1]


def _fitted_curve(
    scores: np.ndarray, truth: np.ndarray, weights: np.ndarray, usual: np.ndarray, knee: float
) -> tuple[float, np.ndarray]:
    """Fit the sharpness and bend for a fixed knee. Return the penalised loss and the curve."""
    weights, scores, usual = (weights / weights.mean())[:, None], scores - knee, np.log(usual)

    def objective(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        sharpness, bend = np.exp(logarithms)
        Z = logits(scores, sharpness, bend)
        log_p = log_softmax(Z, axis=1)
        by_bend = sharpness * scores / np.hypot(1, bend * scores) - Z / np.hypot(1, bend)
        pull = weights * (np.exp(log_p) - truth)
        stray = logarithms[1] - usual[1]
        loss = -np.vdot(weights * truth, log_p) + _DOUBT * sharpness + stray**2 / 2
        gradient = (
            np.vdot(pull, Z) + _DOUBT * sharpness,
            np.vdot(pull, by_bend) * bend / np.arcsinh(bend) + stray,
        )
        return loss / len(Z), np.array(gradient) / len(Z)

    options = {"ftol": 1e-13, "gtol": 1e-9}
    best = minimize(objective, usual, jac=True, bounds=[(-7, 7)] * 2, options=options)
    return best.fun, np.r_[np.exp(best.x), knee]


def base_rate_offsets(chances: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return an offset for each class's logit, so its mean probability equals its base rate."""
    wanted, offsets = weights @ truth + _DOUBT * weights.mean(), np.zeros(truth.shape[1])
    logs = np.log(np.maximum(chances, 1e-300))
    for _ in range(_OFFSET_STEPS):
        expected = weights @ softmax(logs + offsets, axis=1) + _DOUBT * weights.mean()
        offsets += np.log(wanted / expected)
    return offsets


def no_and_yes_scores(scores: np.ndarray) -> np.ndarray:
    """Turn scores s for "yes" into pairs (−s, s) for "no" and "yes", on a new last axis."""
    return np.stack([-scores, scores], axis=-1)
