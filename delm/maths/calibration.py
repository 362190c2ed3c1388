"""Probabilities, from a model's errors on rows that it did not learn from."""

from typing import Any, NotRequired, TypedDict

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

# The sharpness and bend that suit most ridge classifiers, whose scores run from −1 to 1.
USUAL_CURVE = np.array([5.0, 2.0])
# A fraction of a row that counts as wrong, so that flawless rows do not lead to certainty.
_DOUBT = 0.1


class Calibration(TypedDict):
    """`values` are curves or quantiles, estimated from the equivalent of `n_rows` rows.

    A regressor's may have a stored `intervals.Spread`.
    """

    values: np.ndarray
    n_rows: float
    spread: NotRequired[dict[str, Any]]


def equivalent_rows(weights: np.ndarray) -> float:
    """How many equal rows would estimate a mean as well (Kish's formula)."""
    shares = weights / weights.sum()
    return float(1 / (shares @ shares))


def logits(scores: np.ndarray, sharpness: np.ndarray, bend: np.ndarray) -> np.ndarray:
    """Of centred scores. A ridge score far from zero means less than its size, hence the bend."""
    return sharpness * np.arcsinh(bend * scores) / np.arcsinh(bend)


def logit_curve(is_two_sided: bool) -> np.ndarray:
    """Give the curve that leaves log odds nearly as they are. Two sides each take half."""
    return np.array([0.5 if is_two_sided else 1.0, 0.02])


def best_curve(
    scores: np.ndarray,
    truth: np.ndarray,
    weights: np.ndarray,
    usual_curve: np.ndarray = USUAL_CURVE,
) -> np.ndarray:
    """The sharpness and bend that minimise the log loss, given one-hot `truth`."""
    scores = scores - scores.mean(axis=1, keepdims=True)
    weights = (weights / weights.mean())[:, None]
    usual = np.log(usual_curve)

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
    return np.exp(minimize(objective, usual, jac=True, bounds=[(-7, 7)] * 2, options=options).x)


def both_sides(scores: np.ndarray) -> np.ndarray:
    """The scores of "no" and "yes" along a new last axis, given those of "yes"."""
    return np.stack([-scores, scores], axis=-1)
