"""Newton's method on any loss, as weighted least squares; and a loss's gradient over the rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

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
_LEAST_CURVATURE = 1e-30


@dataclass(frozen=True, eq=False)
class Linearised(Portable):
    """The step that gives each row the working response and weight of one Newton step.

    It also stands for the targets in that least-squares problem. Held-out rows do not take the
    step, so they judge each candidate by the loss itself.

    Attributes
    ----------
    layers
        From X to the scores at which the loss is expanded.
    """

    targets: Targets
    loss: Loss
    layers: Chain

    def scores(self, block: Block) -> np.ndarray:
        return np.asarray(HOST.put(apply(self.layers, block.X)), _FLOAT64)

    def truth(self, block: Block) -> np.ndarray:
        return np.asarray(self.targets.matrix(block.y, _FLOAT64))

    def suited_to(self, sample: Block) -> Self:
        if not self.loss.has_scale:
            return self
        errors = self.scores(sample) - self.truth(sample)
        return replace(self, loss=self.loss.suited_to(errors, sample.weights))

    def distance(self, other: Self, sample: Block) -> float:
        """Give the root mean square of the scores' differences, in the loss's own units."""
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
            # Outliers would add so much that the candidates all seemed as good as each other.
            return clip(losses, high=(2 * self.loss.threshold) ** 2 / self.width)
        return losses


def working_rows(loss: Loss, rows: Block, scores: np.ndarray) -> Block:
    """Give rows, whose y is T, the working response and weight of a Newton step from `scores`."""
    curvature = np.maximum(loss.curvature(scores, rows.y), _LEAST_CURVATURE)
    response = scores - loss.gradient(scores, rows.y) / curvature[:, None]
    return replace(rows, y=response, weights=rows.weights_or_ones() * curvature)


def tuning_loss(loss: Loss, n_taken: int = 0) -> Loss:
    """Give the form of a loss whose next Newton step goes far enough to compare values of alpha."""
    if not isinstance(loss, Quantile):
        return loss
    return ExpectedQuantile(loss.level, damping=1 + n_taken / 2)


def constant_readout(targets: Targets, sample: Block, n_units: int) -> Readout:
    """Give the readout that ignores the units, from which Newton's method can begin."""
    best = targets.loss.best_constant(targets.matrix(sample.y, _FLOAT64), sample.weights_or_ones())
    return Readout(np.zeros((n_units, targets.width)), best)


@dataclass
class Slope(Portable):
    """A loss that is summed over rows, and its gradient."""

    gradient: Array
    loss: float = 0.0

    def merge(self, other: Self) -> None:
        self.gradient += other.gradient
        self.loss += other.loss


@dataclass(frozen=True, eq=False)
class Backpropagate(Reduction[Slope], Portable):
    """A network's loss over the rows, times `factor`, and its gradient in all the parameters."""

    network: Perceptron
    targets: Targets
    factor: float = 1.0

    @property
    def _dtype(self) -> Any:
        return dtype_of(self.network.layers[0].parameters[0])

    def cost(self, width: int, itemsize: int) -> Cost:
        n_bytes, n_values = self.network.size * self._dtype.itemsize, self.network.row_values
        tile_rows = int(np.clip(2**19 // n_values, 512, 4096))
        return Cost(n_bytes, 3 * n_bytes, 24 * n_values, self.network.flops, tile_rows)

    def start(self) -> Slope:
        return Slope(self.device.zeros(self.network.size, self._dtype))

    def fold(self, state: Slope, block: Block) -> None:
        network, dtype = self.network, self._dtype
        gradient = self.device.empty(network.size, dtype)
        X, T = cast(block.X, dtype), self.targets.matrix(block.y, dtype)
        shares = cast(self.factor * block.weights_or_ones(), dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # the line search backs away
            loss = network.backpropagate(X, T, shares, network.at(gradient))
        state.merge(Slope(gradient, float(loss)))
