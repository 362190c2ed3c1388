"""Probabilities, from a model's errors on rows that it did not learn from."""

from typing import Any, NotRequired, TypedDict

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

# The sharpness and bend that suit most ridge classifiers, whose scores run from −1 to 1.
USUAL_CURVE = np.array([5.0, 2.0])
# A fraction of a row that counts as wrong, so that flawless rows do not lead to certainty.
_DOUBT = 0.1
# A class with less than this share of the weight is rare.
RARE = 0.05
_OFFSET_STEPS = 50


class Calibration(TypedDict):
    """`values` are curves or quantiles, estimated from the equivalent of `n_rows` rows.

    A regressor's may have a stored `intervals.Spread`, and a classifier's `offsets` for its logits.
    Rows in groups are worth only `n_independent`.
    """

    values: np.ndarray
    n_rows: float
    n_independent: NotRequired[float]
    offsets: NotRequired[np.ndarray]
    spread: NotRequired[dict[str, Any]]


def equivalent_rows(weights: np.ndarray) -> float:
    """How many equal rows would estimate a mean as well (Kish's formula)."""
    shares = weights / weights.sum()
    return float(1 / (shares @ shares))


def logits(
    scores: np.ndarray, sharpness: np.ndarray, bend: np.ndarray, knee: Any = 0.0
) -> np.ndarray:
    """Turn centred scores into logits. A ridge score far from the knee means less than its size."""
    return sharpness * np.arcsinh(bend * (scores - knee)) / np.arcsinh(bend)


def logit_curve(is_two_sided: bool) -> np.ndarray:
    """Give the curve that leaves log odds nearly as they are. Two sides each take half."""
    return np.array([0.5 if is_two_sided else 1.0, 0.02])


def best_curve(
    scores: np.ndarray, truth: np.ndarray, weights: np.ndarray, usual: np.ndarray = USUAL_CURVE
) -> np.ndarray:
    """Give the sharpness, bend and knee that minimise the log loss, given one-hot `truth`.

    A ridge scores a rare class by about its probability. A sharp knee at that class's mean score
    then gives about the logarithm of that.
    """
    scores = scores - scores.mean(axis=1, keepdims=True)
    found = [_fitted_curve(scores, truth, weights, usual, 0.0)]
    knee = float(np.average(scores, axis=0, weights=weights).min())
    if usual is USUAL_CURVE and scores.shape[1] == 2 and (share := (1 + knee) / 2) < 2 * RARE:
        bend = 1 / np.clip(share, 1e-3, 1)
        found.append(
            _fitted_curve(scores, truth, weights, np.array([np.arcsinh(bend), bend]), knee)
        )
    return min(found, key=lambda each: each[0])[1]


def _fitted_curve(
    scores: np.ndarray, truth: np.ndarray, weights: np.ndarray, usual: np.ndarray, knee: float
) -> tuple[float, np.ndarray]:
    """Give the least loss with this knee, and its curve."""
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
    """Give what to add to each class's logit, so that its chances add up to its rows."""
    wanted, offsets = weights @ truth + _DOUBT * weights.mean(), np.zeros(truth.shape[1])
    logs = np.log(np.maximum(chances, 1e-300))
    for _ in range(_OFFSET_STEPS):
        offsets += np.log(
            wanted / (weights @ softmax(logs + offsets, axis=1) + _DOUBT * weights.mean())
        )
    return offsets


def both_sides(scores: np.ndarray) -> np.ndarray:
    """The scores of "no" and "yes" along a new last axis, given those of "yes"."""
    return np.stack([-scores, scores], axis=-1)
