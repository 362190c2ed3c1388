"""What training minimises. Minibatches, L-BFGS, the readout and early stopping all call these."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from delm.maths.activations import clip
from delm.maths.devices import Array, cast, namespace

# Exponents are held within this, so that no subnormal number, on which BLAS crawls, arises.
_WIDEST_EXPONENT = 25
# Huber's 1.345σ, where σ is 1.483 times the median absolute error.
_THRESHOLD_IN_MEDIANS = 2.0
_SMOOTHING_IN_MEDIANS = 0.1


class Loss(ABC):
    """A link from scores to predictions, and each row's loss with its derivatives in the scores.

    Scores and targets have the shape (n_rows, n_outputs).
    """

    name: ClassVar[str]  # as in `loss=`

    def predictions(self, scores: Array) -> Array:
        """Undo the link."""
        return scores

    def best_constant(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Give the scores that suit these rows best, if all must have the same."""
        return np.asarray(np.average(targets, axis=0, weights=weights))

    @abstractmethod
    def values(self, scores: Array, targets: Array) -> Array:
        """Give each row's loss."""

    def gradient(self, scores: Array, targets: Array) -> Array:
        return self.predictions(scores) - targets

    @abstractmethod
    def curvature(self, scores: Array, targets: Array) -> Array:
        """Give one number a row: its second derivative, or more where a step could overshoot."""

    @property
    def unit(self) -> float:
        """A change in a score that is large for this loss."""
        return 1.0

    def suited_to(self, errors: np.ndarray, weights: np.ndarray) -> Self:
        """Give the loss whose own scale, if it has one, suits errors like these."""
        return self


def _row_sums(values: Array) -> Array:
    if values.shape[1] == 1:
        return values[:, 0]
    return values @ namespace(values).ones_like(values[0, :]) if values.shape[0] else values[:, 0]


def _clipped(values: Array, low: float | None = None, high: float | None = None) -> Array:
    return clip(cast(values, values.dtype, copy=True), low, high)


def _exp(scores: Array) -> Array:
    return namespace(scores).exp(_clipped(scores, -_WIDEST_EXPONENT, _WIDEST_EXPONENT))


def _quantile(values: np.ndarray, weights: np.ndarray, level: float) -> np.ndarray:
    return np.asarray(np.quantile(values, level, axis=0, weights=weights, method="inverted_cdf"))


def _median_size(errors: np.ndarray, weights: np.ndarray) -> float:
    """Give the median error, without the smallest: a constant fits a mostly zero target exactly."""
    sizes = np.linalg.norm(errors, axis=1)
    counts = sizes > sizes.min()
    median = _quantile(sizes[counts], weights[counts], 0.5) if counts.any() else sizes[0]
    return max(float(median), 1e-12)


@dataclass(frozen=True)
class SquaredError(Loss):
    """Half the squared distance from the targets."""

    name = "squared_error"

    def values(self, scores: Array, targets: Array) -> Array:
        return _row_sums((scores - targets) ** 2) / 2

    def curvature(self, scores: Array, targets: Array) -> Array:
        return namespace(scores).ones_like(scores[:, 0])


@dataclass(frozen=True)
class Huber(Loss):
    """Half the squared distance up to a `threshold`, and linear in it beyond."""

    name = "huber"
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
        distances = self._distances(scores, targets)
        within = _clipped(distances, high=self.threshold)
        return within * (distances - within / 2)

    def gradient(self, scores: Array, targets: Array) -> Array:
        return (scores - targets) * self.curvature(scores, targets)[:, None]

    def curvature(self, scores: Array, targets: Array) -> Array:
        return self.threshold / clip(self._distances(scores, targets), self.threshold)


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss of one target's quantile, whose corner is rounded within `smoothing`."""

    name = "quantile"
    level: float = 0.5
    smoothing: float = 0.01

    @property
    def unit(self) -> float:
        return self.smoothing / _SMOOTHING_IN_MEDIANS

    def suited_to(self, errors: np.ndarray, weights: np.ndarray) -> Self:
        return replace(self, smoothing=_SMOOTHING_IN_MEDIANS * _median_size(errors, weights))

    def best_constant(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return _quantile(targets, weights, self.level)

    def values(self, scores: Array, targets: Array) -> Array:
        errors = (scores - targets)[:, 0]
        rounding = clip(self.smoothing - abs(errors), 0) ** 2 / (4 * (self.smoothing or 1))
        return abs(errors) / 2 + (0.5 - self.level) * errors + rounding

    def gradient(self, scores: Array, targets: Array) -> Array:
        return clip((scores - targets) / (2 * self.smoothing), -0.5, 0.5) + (0.5 - self.level)

    def curvature(self, scores: Array, targets: Array) -> Array:
        return 0.5 / clip(abs(scores - targets)[:, 0], self.smoothing)


@dataclass(frozen=True)
class ExpectedQuantile(Quantile):
    """The pinball loss with its expected curvature, which is the errors' `density` at zero.

    Under `Quantile`'s curvature a step hardly leaves the last scores, so it cannot judge alpha.
    """

    density: float = 1.0

    def suited_to(self, errors: np.ndarray, weights: np.ndarray) -> Self:
        half = min(self.level, 1 - self.level) / 2
        low, high = (_quantile(-errors[:, 0], weights, self.level + by) for by in (-half, half))
        loss = super().suited_to(errors, weights)
        # Tied targets have no finite density, so it is at most that of Gaussian errors, or so.
        return replace(loss, density=1 / max(float(high - low) / (2 * half), 3 * loss.unit))

    def curvature(self, scores: Array, targets: Array) -> Array:
        return self.density * namespace(scores).ones_like(scores[:, 0])


@dataclass(frozen=True)
class Tweedie(Loss):
    """Half the deviance of one target with the variance mean^`power`, under a logarithmic link."""

    name = "tweedie"
    power: float = 1.5

    def predictions(self, scores: Array) -> Array:
        return namespace(scores).exp(_clipped(scores, -2 * _WIDEST_EXPONENT, 2 * _WIDEST_EXPONENT))

    def best_constant(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(super().best_constant(targets, weights), 1e-20))

    def values(self, scores: Array, targets: Array) -> Array:
        xp, p, y = namespace(scores), self.power, targets[:, 0]
        logs, means = xp.log(_clipped(y, 1e-30)), self.predictions(scores[:, 0])
        if p == 1:
            return means - y + y * (logs - scores[:, 0])
        if p == 2:
            return y / means - 1 + scores[:, 0] - logs
        own = y ** (2 - p) / ((1 - p) * (2 - p))
        return own - y * means ** (1 - p) / (1 - p) + means ** (2 - p) / (2 - p)

    def gradient(self, scores: Array, targets: Array) -> Array:
        means = self.predictions(scores)
        return (means - targets) * means ** (1 - self.power)

    def curvature(self, scores: Array, targets: Array) -> Array:
        p, y, means = self.power, targets[:, 0], self.predictions(scores[:, 0])
        exact = (2 - p) * means + (p - 1) * y
        # No row asks its logarithm to move by more than 3.
        return namespace(scores).maximum(exact, abs(y - means) / 3) * means ** (1 - p)


@dataclass(frozen=True)
class Poisson(Tweedie):
    """Half the deviance of counts."""

    name = "poisson"
    power: float = 1.0


@dataclass(frozen=True)
class Gamma(Tweedie):
    """Half the deviance of positive amounts whose errors are in proportion to their size."""

    name = "gamma"
    power: float = 2.0


@dataclass(frozen=True)
class LogLoss(Loss):
    """The cross-entropy of classes that exclude each other, under a softmax."""

    name = "log_loss"

    def predictions(self, scores: Array) -> Array:
        odds = _exp(scores - namespace(scores).max(scores, axis=1, keepdims=True))
        return odds / _row_sums(odds)[:, None]

    def best_constant(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(super().best_constant(targets, weights), 0.5 / len(targets)))

    def values(self, scores: Array, targets: Array) -> Array:
        xp = namespace(scores)
        scores = scores - xp.max(scores, axis=1, keepdims=True)
        return xp.log(_row_sums(_exp(scores))) - _row_sums(targets * scores)

    def curvature(self, scores: Array, targets: Array) -> Array:
        return 2 * _bounded_curvature(self.predictions(scores), targets)


@dataclass(frozen=True)
class BinaryLogLoss(LogLoss):
    """The cross-entropy of labels that are each true or false, under sigmoids."""

    def predictions(self, scores: Array) -> Array:
        return 1 / (1 + _exp(-scores))

    def best_constant(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        yes, no = (LogLoss().best_constant(each, weights) for each in (targets, 1 - targets))
        return np.asarray(yes - no)

    def values(self, scores: Array, targets: Array) -> Array:
        xp = namespace(scores)
        return _row_sums(xp.logaddexp(xp.zeros_like(scores), scores) - targets * scores)

    def curvature(self, scores: Array, targets: Array) -> Array:
        return _bounded_curvature(self.predictions(scores), targets)


def _bounded_curvature(chances: Array, targets: Array) -> Array:
    """Give the largest p(1 − p) of a row, or more for a row that is confidently wrong."""
    xp = namespace(chances)
    largest = xp.max(xp.maximum(chances * (1 - chances), abs(chances - targets) / 8), axis=1)
    return clip(largest, 1e-12)


LOSSES = {
    each.name: each for each in (SquaredError, Huber, Quantile, Tweedie, Poisson, Gamma, LogLoss)
}
