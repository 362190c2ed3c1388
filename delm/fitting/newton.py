"""Newton steps on any loss as weighted least squares (IRLS), and full-batch gradients."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from delm.data.dataset import Block
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.fitting.targets import RealTargets, Targets
from delm.layers import Chain, Readout, apply
from delm.losses import ExpectedQuantile, Huber, Loss, Quantile
from delm.maths.activations import clip
from delm.maths.devices import HOST, Array, Portable, cast, dtype_of
from delm.training.perceptron import Perceptron

_FLOAT64 = np.dtype(np.float64)
MIN_CURVATURE = 1e-30


@dataclass(frozen=True, eq=False)
class Linearised(Portable):
    """A dataset step that replaces y and the weights by IRLS working responses and weights.

    `layers` map X to the current scores, around which the loss is expanded. The object also serves
    as the target encoder of the least-squares problem. Validation rows skip the step, so candidates
    are evaluated by the true loss.
    """

    targets: Targets
    loss: Loss
    layers: Chain

    def scores(self, block: Block) -> np.ndarray:
        return np.asarray(HOST.put(apply(self.layers, block.X)), _FLOAT64)

    def truth(self, block: Block) -> np.ndarray:
        return np.asarray(self.targets.matrix(block.y, _FLOAT64))

    def suited_to(self, sample: Block) -> Self:
        """Return a copy whose loss has its scale, such as Huber's threshold, fitted to `sample`."""
        if not self.loss.has_scale:
            return self
        errors = self.scores(sample) - self.truth(sample)
        return replace(self, loss=self.loss.suited_to(errors, sample.weights))

    def distance(self, other: Self, sample: Block) -> float:
        """Return the curvature-weighted RMS difference from `other`'s scores, over `loss.unit`."""
        scores = self.scores(sample)
        weights = sample.weights * self.loss.curvature(scores, self.truth(sample))
        squares = np.square(scores - other.scores(sample)).sum(axis=1)
        return float(np.sqrt(np.average(squares, weights=weights))) / self.loss.unit

    def __call__(self, block: Block) -> Block:
        if not len(block):
            return replace(block, y=np.empty((0, self.width)), weights=np.empty(0))
        return working_rows(self.loss, replace(block, y=self.truth(block)), self.scores(block))

    @property
    def width(self) -> int:
        return self.targets.width

    @property
    def row_bytes(self) -> int:
        return 8 * self.width

    @property
    def scale(self) -> np.ndarray:
        return self.targets.scale

    def matrix(self, response: Array, dtype: np.dtype) -> Array:
        return cast(response, dtype)

    def losses(self, scores: Array, y: Array) -> Array:
        losses = replace(self.targets, loss=self.loss).losses(scores, y)
        if isinstance(self.loss, Huber) and isinstance(self.targets, RealTargets):
            # Cap the losses, or outliers would dominate and make all candidates look equally good.
            return clip(losses, high=(2 * self.loss.threshold) ** 2 / self.width)
        return losses


def working_rows(loss: Loss, rows: Block, scores: np.ndarray) -> Block:
    """Replace `rows.y` (the matrix T) and the weights by their IRLS values at `scores`."""
    curvature = np.maximum(loss.curvature(scores, rows.y), MIN_CURVATURE)
    response = scores - loss.gradient(scores, rows.y) / curvature[:, None]
    return replace(rows, y=response, weights=rows.weights_or_ones() * curvature)


def tuning_loss(loss: Loss, n_taken: int = 0) -> Loss:
    """Return the loss to tune alpha with. A quantile loss gets its expected curvature.

    Its true curvature gives Newton steps too short to compare alphas. `n_taken` steps add damping.
    """
    if not isinstance(loss, Quantile):
        return loss
    return ExpectedQuantile(loss.level, damping=1 + n_taken / 2)


def constant_readout(targets: Targets, sample: Block, n_units: int) -> Readout:
    """Return the best intercept-only readout, as a starting point for Newton's method."""
    best = targets.loss.best_constant(targets.matrix(sample.y, _FLOAT64), sample.weights_or_ones())
    return Readout(np.zeros((n_units, targets.width)), best)


@dataclass
class LossAndGradient(Portable):
    """A loss summed over rows, with its gradient."""

    gradient: Array
    loss: float = 0.0

    def merge(self, other: Self) -> None:
        self.gradient += other.gradient
        self.loss += other.loss


@dataclass(frozen=True, eq=False)
class Backpropagate(Reduction[LossAndGradient], Portable):
    """The reduction that sums a network's loss and its gradient over the rows, times `factor`."""

    network: Perceptron
    targets: Targets
    factor: float = 1.0

    @property
    def _dtype(self) -> np.dtype:
        return dtype_of(self.network.layers[0].parameters[0])

    def cost(self, width: int, itemsize: int) -> Cost:
        n_bytes, n_values = self.network.size * self._dtype.itemsize, self.network.row_values
        tile_rows = int(np.clip(2**19 // n_values, 512, 4096))
        return Cost(n_bytes, 3 * n_bytes, 24 * n_values, self.network.flops, tile_rows)

    def start(self) -> LossAndGradient:
        return LossAndGradient(self.device.zeros(self.network.size, self._dtype))

    def accumulate(self, state: LossAndGradient, block: Block) -> None:
        network, dtype = self.network, self._dtype
        gradient = self.device.empty(network.size, dtype)
        X, T = cast(block.X, dtype), self.targets.matrix(block.y, dtype)
        shares = cast(self.factor * block.weights_or_ones(), dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # the line search will backtrack
            loss = network.backpropagate(X, T, shares, network.at(gradient))
        state.merge(LossAndGradient(gradient, float(loss)))
