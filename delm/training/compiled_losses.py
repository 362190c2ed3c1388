"""The loss functions compiled with Numba, by applying the formulas of `losses.py` to scalars."""

import math
from collections.abc import Callable

import numpy as np
from numba.extending import overload, register_jitable
from numpy import ndarray
from numpy.typing import ArrayLike

from delm import losses
from delm.maths.compiled import INNER_OPTIONS, inner
from delm.maths.vectors import LANES, store

SQUARED_ERROR, HUBER, QUANTILE, TWEEDIE, LOG_LOSS, BINARY_LOG_LOSS = range(6)


def compiled_form(loss: losses.Loss, n_outputs: int) -> tuple[int, ndarray]:
    """Encode a loss for compiled code, as an integer code and two parameters per output."""
    kind, pair = _form(loss)
    settings = np.empty((n_outputs, 2))
    settings[:, 0], settings[:, 1] = pair
    return kind, settings


def _form(loss: losses.Loss) -> tuple[int, tuple[ArrayLike, float]]:
    match loss:
        case losses.SquaredError():
            return SQUARED_ERROR, (0.0, 0.0)
        case losses.Huber():
            return HUBER, (float(loss.threshold), 0.0)
        case losses.Quantile():
            return QUANTILE, (loss.levels, float(loss.smoothing))
        case losses.Tweedie():
            return TWEEDIE, (float(loss.power), 0.0)
        case losses.BinaryLogLoss():
            return BINARY_LOG_LOSS, (0.0, 0.0)
        case losses.LogLoss():
            return LOG_LOSS, (0.0, 0.0)
    raise TypeError(f"{loss} has no compiled form.")


def _for_numbers(function: Callable, implementation: Callable) -> None:
    overload(function, INNER_OPTIONS, strict=False)(lambda *_: implementation)


# Comparisons with NaN are false, so NaN passes through.
_for_numbers(losses.clipped, lambda x, low, high: low if x < low else high if x > high else x)
_for_numbers(losses.exp, lambda x: math.exp(x))
_for_numbers(losses.log, lambda x: math.log(x))
_for_numbers(losses.log1p, lambda x: math.log1p(x))
for _formula in losses.FORMULAS:
    register_jitable(**INNER_OPTIONS)(_formula)


@inner
def loss_and_errors(
    kind: int,
    settings: ndarray,
    scores: ndarray,
    errors: ndarray,
    T: ndarray,
    shares: ndarray,
    values: ndarray,
) -> None:
    """Write each row's loss, weighted by `shares`, to `values`, and its gradient to `errors`."""
    n_outputs = T.shape[1]
    for i in range(len(scores)):
        store(errors, i, (n_outputs - 1) // LANES * LANES, 0)
        value, factor = 0.0, 1.0
        if kind in (SQUARED_ERROR, HUBER):
            for k in range(n_outputs):
                errors[i, k] = error = scores[i, k] - T[i, k]
                value += error * error / 2
            if kind == HUBER:
                distance = math.sqrt(2 * value)
                value = losses.huber(distance, settings[0, 0])
                factor = losses.huber_weight(distance, settings[0, 0])
        elif kind == LOG_LOSS:
            value = _softmax_loss(scores, T, i, errors)
        else:
            for k in range(n_outputs):
                own, errors[i, k] = _of_one_output(
                    kind, (settings[k, 0], settings[k, 1]), scores[i, k], T[i, k]
                )
                value += own
        values[i] = shares[i] * value
        for k in range(n_outputs):
            errors[i, k] *= shares[i] * factor


@inner
def _of_one_output(
    kind: int, settings: tuple[float, float], score: float, target: float
) -> tuple[float, float]:
    """Return the quantile, Tweedie or binary log loss of one score, and its derivative."""
    s, t, (first, second) = np.float64(score), np.float64(target), settings
    if kind == QUANTILE:
        return losses.pinball(s - t, first, second), losses.pinball_slope(s - t, first, second)
    if kind == TWEEDIE:
        return losses.deviance(s, t, first), losses.deviance_slope(s, t, first)
    return losses.softplus(s) - t * s, losses.sigmoid(s) - t


@inner
def _softmax_loss(scores: ndarray, T: ndarray, i: int, errors: ndarray) -> float:
    """Return the softmax cross-entropy of row `i`, and write its gradient to `errors[i]`."""
    highest, total, own = scores[i, 0], 0.0, 0.0
    for k in range(T.shape[1]):
        highest = max(highest, scores[i, k])
    for k in range(T.shape[1]):
        score = np.float64(scores[i, k] - highest)
        errors[i, k] = odds = losses.bounded_exp(score)
        total, own = total + odds, own + T[i, k] * score
    for k in range(T.shape[1]):
        errors[i, k] = errors[i, k] / total - T[i, k]
    return math.log(total) - own
