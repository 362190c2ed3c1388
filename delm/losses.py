"""The loss functions, shared by minibatch training, L-BFGS, the readout and early stopping."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import repeat
from typing import ClassVar, Self

import numpy as np

from delm.maths.activations import clip
from delm.maths.devices import Array, cast, device_of, namespace

# Exponents are clipped to ± this, to avoid subnormal numbers, which slow BLAS down.
_WIDEST_EXPONENT = 25.0
# Huber's 1.345σ, where σ is 1.483 times the median absolute error.
_THRESHOLD_IN_MEDIANS = 2.0
_SMOOTHING_IN_MEDIANS = 0.1


class Loss(ABC):
    """A loss function: its inverse link, and each row's value, gradient and curvature.

    Scores are the raw outputs, before the inverse link, and derivatives are with respect to them.
    Scores and targets have the shape (n_rows, n_outputs).
    """

    name: ClassVar[str]  # as in `loss=`
    needs_newton: ClassVar[bool] = True  # False if one least-squares solve minimises it
    has_scale: ClassVar[bool] = False  # whether `suited_to` fits a scale parameter

    def predictions(self, scores: Array) -> Array:
        """Apply the inverse link function, which turns raw scores into predictions."""
        return scores

    def best_constant(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the raw scores of the constant model that minimises this loss."""
        return np.asarray(np.average(targets, axis=0, weights=weights))

    @abstractmethod
    def values(self, scores: Array, targets: Array) -> Array:
        """Return the loss of each row, with the shape (n_rows,)."""

    def gradient(self, scores: Array, targets: Array) -> Array:
        return self.predictions(scores) - targets

    @abstractmethod
    def curvature(self, scores: Array, targets: Array) -> Array:
        """Return each row's Newton weight: its second derivative, raised to avoid overshoot."""

    @property
    def unit(self) -> float:
        """The size of a large change in a raw score, on this loss's scale."""
        return 1.0

    def suited_to(self, errors: np.ndarray, weights: np.ndarray) -> Self:
        """Return this loss with any scale (such as Huber's threshold) fitted to residuals."""
        return self


def _row_sums(values: Array) -> Array:
    if values.shape[1] == 1:
        return values[:, 0]
    return values @ namespace(values).ones_like(values[0, :]) if values.shape[0] else values[:, 0]


# The formulas below work on arrays and, in the compiled kernel, on scalars. So they call only these
# four functions, which `training/compiled_losses.py` also defines for scalars.


def clipped(x: Array, low: float, high: float) -> Array:
    bounds = (None if np.isinf(bound) else bound for bound in (low, high))
    return clip(cast(x, x.dtype, copy=True), *bounds)


def exp(x: Array) -> Array:
    return namespace(x).exp(x)


def log(x: Array) -> Array:
    return namespace(x).log(x)


def log1p(x: Array) -> Array:
    return namespace(x).log1p(x)


def bounded_exp(score: Array) -> Array:
    return exp(clipped(score, -_WIDEST_EXPONENT, _WIDEST_EXPONENT))


def sigmoid(score: Array) -> Array:
    return 1 / (1 + bounded_exp(-score))


def softplus(score: Array) -> Array:
    return (score + abs(score)) / 2 + log1p(bounded_exp(-abs(score)))


def huber(distance: Array, threshold: float) -> Array:
    within = clipped(distance, -np.inf, threshold)
    return within * (distance - within / 2)


def huber_weight(distance: Array, threshold: float) -> Array:
    return threshold / clipped(distance, threshold, np.inf)


def pinball(error: Array, level: float, smoothing: float) -> Array:
    within = clipped(smoothing - abs(error), 0.0, np.inf)
    return abs(error) / 2 + (0.5 - level) * error + within * within / (4 * (smoothing or 1.0))


def pinball_slope(error: Array, level: float, smoothing: float) -> Array:
    return clipped(error / (2 * smoothing), -0.5, 0.5) + (0.5 - level)


def inverse_log_link(score: Array) -> Array:
    """Return exp(score), the mean under a log link, with the score clipped against overflow."""
    return exp(clipped(score, -2 * _WIDEST_EXPONENT, 2 * _WIDEST_EXPONENT))


def deviance(score: Array, y: Array, p: float) -> Array:
    """Return half the Tweedie deviance of power p, for the target y and the mean exp(score)."""
    log_y, mean = log(clipped(y, 1e-30, np.inf)), inverse_log_link(score)
    if p == 1:
        return mean - y + y * (log_y - score)
    if p == 2:
        return y / mean - 1 + score - log_y
    own = y ** (2 - p) / ((1 - p) * (2 - p))
    return own - y * mean ** (1 - p) / (1 - p) + mean ** (2 - p) / (2 - p)


def deviance_slope(score: Array, y: Array, p: float) -> Array:
    mean = inverse_log_link(score)
    return (mean - y) * mean ** (1 - p)


FORMULAS = (
    *(bounded_exp, sigmoid, softplus, huber, huber_weight),
    *(pinball, pinball_slope, inverse_log_link, deviance, deviance_slope),
)


def _quantile(values: np.ndarray, weights: np.ndarray, level: float) -> np.ndarray:
    return np.asarray(np.quantile(values, level, axis=0, weights=weights, method="inverted_cdf"))


def _quantiles(values: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the weighted `levels[j]` quantile of each column j. A single column is broadcast."""
    columns = np.broadcast_to(values, (len(values), len(levels))).T
    return np.array([_quantile(*pair) for pair in zip(columns, repeat(weights), levels)])


def _median_size(errors: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted median norm of the residuals, leaving out those tied for smallest.

    A constant fits a mostly zero target exactly, so the plain median could be 0.
    """
    sizes = np.linalg.norm(errors, axis=1)
    counts = sizes > sizes.min()
    median = _quantile(sizes[counts], weights[counts], 0.5) if counts.any() else sizes[0]
    return max(float(median), 1e-12)


@dataclass(frozen=True)
class SquaredError(Loss):
    """The least-squares loss: half the squared distance between scores and targets."""

    name = "squared_error"
    needs_newton = False

    def values(self, scores: Array, targets: Array) -> Array:
        return _row_sums((scores - targets) ** 2) / 2

    def curvature(self, scores: Array, targets: Array) -> Array:
        return namespace(scores).ones_like(scores[:, 0])


@dataclass(frozen=True)
class Huber(Loss):
    """The Huber loss: quadratic in the residual's norm up to `threshold`, and linear beyond."""

    name = "huber"
    has_scale = True
    threshold: float = 0.5

    @property
    def unit(self) -> float:
        return self.threshold

    def suited_to(self, errors: np.ndarray, weights: np.ndarray) -> Self:
        return replace(self, threshold=_THRESHOLD_IN_MEDIANS * _median_size(errors, weights))

    def best_constant(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return _quantile(targets, weights, 0.5)

    def _distances(self, scores: Array, targets: Array) -> Array:
        return namespace(scores).sqrt(_row_sums((scores - targets) ** 2))

    def values(self, scores: Array, targets: Array) -> Array:
        return huber(self._distances(scores, targets), self.threshold)

    def gradient(self, scores: Array, targets: Array) -> Array:
        return (scores - targets) * self.curvature(scores, targets)[:, None]

    def curvature(self, scores: Array, targets: Array) -> Array:
        return huber_weight(self._distances(scores, targets), self.threshold)


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss for quantiles of one target, with its kink smoothed within `smoothing`.

    With several levels, the model has one output for each, and their losses are summed.
    """

    name = "quantile"
    has_scale = True
    level: float | tuple[float, ...] = 0.5
    smoothing: float = 0.01

    @property
    def levels(self) -> np.ndarray:
        return np.atleast_1d(self.level)

    def _levels_for(self, scores: Array) -> Array:
        return cast(device_of(scores).put(self.levels), scores.dtype)

    @property
    def unit(self) -> float:
        return self.smoothing / _SMOOTHING_IN_MEDIANS

    def suited_to(self, errors: np.ndarray, weights: np.ndarray) -> Self:
        size = _median_size(errors, weights) / errors.shape[1] ** 0.5
        return replace(self, smoothing=_SMOOTHING_IN_MEDIANS * size)

    def best_constant(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return _quantiles(targets, weights, self.levels)

    def values(self, scores: Array, targets: Array) -> Array:
        return _row_sums(pinball(scores - targets, self._levels_for(scores), self.smoothing))

    def gradient(self, scores: Array, targets: Array) -> Array:
        return pinball_slope(scores - targets, self._levels_for(scores), self.smoothing)

    def curvature(self, scores: Array, targets: Array) -> Array:
        return 0.5 / clip(namespace(scores).min(abs(scores - targets), axis=1), self.smoothing)


@dataclass(frozen=True)
class ExpectedQuantile(Quantile):
    """The pinball loss with its expected curvature, the residuals' `density` at the quantile.

    With `Quantile`'s curvature a Newton step hardly moves the scores, so it cannot compare alphas.
    All levels share one curvature, so each level's gradient is multiplied by its entry in `ratios`.
    `damping` shortens the step, which would overshoot where residuals are smaller than average.
    """

    density: float = 1.0
    ratios: tuple[float, ...] = (1.0,)
    damping: float = 1.0

    def suited_to(self, errors: np.ndarray, weights: np.ndarray) -> Self:
        half = np.minimum(self.levels, 1 - self.levels) / 2
        low, high = (_quantiles(-errors, weights, self.levels + by) for by in (-half, half))
        loss = super().suited_to(errors, weights)
        # Tied targets have no finite density, so cap it at about that of Gaussian residuals.
        densities = 1 / np.maximum((high - low) / (2 * half), 3 * loss.unit)
        density = float(densities.max())
        return replace(loss, density=density, ratios=tuple((density / densities).tolist()))

    def gradient(self, scores: Array, targets: Array) -> Array:
        return super().gradient(scores, targets) * np.array(self.ratios, scores.dtype)

    def curvature(self, scores: Array, targets: Array) -> Array:
        return self.damping * self.density * namespace(scores).ones_like(scores[:, 0])


@dataclass(frozen=True)
class Tweedie(Loss):
    """Half the Tweedie deviance, with a log link, of a target whose variance is mean^`power`."""

    name = "tweedie"
    power: float = 1.5

    def predictions(self, scores: Array) -> Array:
        return inverse_log_link(scores)

    def best_constant(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(super().best_constant(targets, weights), 1e-20))

    def values(self, scores: Array, targets: Array) -> Array:
        return deviance(scores[:, 0], targets[:, 0], self.power)

    def gradient(self, scores: Array, targets: Array) -> Array:
        return deviance_slope(scores, targets, self.power)

    def curvature(self, scores: Array, targets: Array) -> Array:
        p, y, means = self.power, targets[:, 0], self.predictions(scores[:, 0])
        exact = (2 - p) * means + (p - 1) * y
        # Raise the curvature so that no row's Newton step in the log mean exceeds 3.
        return namespace(scores).maximum(exact, abs(y - means) / 3) * means ** (1 - p)


@dataclass(frozen=True)
class Poisson(Tweedie):
    """Half the Poisson deviance, with a log link, for counts."""

    name = "poisson"
    power: float = 1.0


@dataclass(frozen=True)
class Gamma(Tweedie):
    """Half the gamma deviance, with a log link, for positive targets with relative errors."""

    name = "gamma"
    power: float = 2.0


@dataclass(frozen=True)
class LogLoss(Loss):
    """The softmax cross-entropy, for mutually exclusive classes."""

    name = "log_loss"

    def predictions(self, scores: Array) -> Array:
        odds = bounded_exp(scores - namespace(scores).max(scores, axis=1, keepdims=True))
        return odds / _row_sums(odds)[:, None]

    def best_constant(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(super().best_constant(targets, weights), 0.5 / len(targets)))

    def values(self, scores: Array, targets: Array) -> Array:
        xp = namespace(scores)
        scores = scores - xp.max(scores, axis=1, keepdims=True)
        return xp.log(_row_sums(bounded_exp(scores))) - _row_sums(targets * scores)

    def curvature(self, scores: Array, targets: Array) -> Array:
        return 2 * _bounded_curvature(self.predictions(scores), targets)


@dataclass(frozen=True)
class BinaryLogLoss(LogLoss):
    """The sigmoid cross-entropy, summed over labels that are each true or false."""

    def predictions(self, scores: Array) -> Array:
        return sigmoid(scores)

    def best_constant(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        yes, no = (LogLoss().best_constant(each, weights) for each in (targets, 1 - targets))
        return np.asarray(yes - no)

    def values(self, scores: Array, targets: Array) -> Array:
        return _row_sums(softplus(scores) - targets * scores)

    def curvature(self, scores: Array, targets: Array) -> Array:
        return _bounded_curvature(self.predictions(scores), targets)


def _bounded_curvature(chances: Array, targets: Array) -> Array:
    """Return each row's largest p(1 − p) over classes, raised if it is confidently wrong."""
    xp = namespace(chances)
    largest = xp.max(xp.maximum(chances * (1 - chances), abs(chances - targets) / 8), axis=1)
    return clip(largest, 1e-12)


LOSSES = {
    each.name: each for each in (SquaredError, Huber, Quantile, Tweedie, Poisson, Gamma, LogLoss)
}
