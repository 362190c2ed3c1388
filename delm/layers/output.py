"""The layers that join a network's readout with its linear part, in a prediction."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from delm.layers.base import Chain, Layer, apply
from delm.layers.dense import Readout
from delm.maths.devices import Array, cast

_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True, eq=False)
class LinearPart(Layer):
    """A linear function of the raw columns, which is added to the readout's scores.

    Its slopes are `weights` between `lowest` and `highest`, and `trend` beyond them. The hidden
    layers see the columns held within that range. The trend ends at `floor` and `ceiling`, so that
    a mistyped value gives no wild prediction.
    """

    kind = "linear_part"
    schema: ClassVar = {
        "centre": "i",
        "lowest": "i",
        "highest": "i",
        "floor": "i",
        "ceiling": "i",
        "weights": "iu",
        "trend": "iu",
    }

    centre: Array
    lowest: Array
    highest: Array
    floor: Array
    ceiling: Array
    weights: Array
    trend: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.weights.shape[0], self.weights.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return _FLOAT64

    def held(self, X: Array) -> Array:
        return self._between(X, self.lowest, self.highest)

    def _between(self, X: Array, low: Array, high: Array) -> Array:
        return self.device.xp.minimum(self.device.xp.maximum(cast(X, _FLOAT64), low), high)

    def __call__(self, X: Array) -> Array:
        inside, near = self.held(X), self._between(X, self.floor, self.ceiling)
        return (inside - self.centre) @ self.weights + (near - inside) @ self.trend


@dataclass(frozen=True, eq=False)
class Output(Layer):
    """The hidden layers, the readout and any linear part, as one layer that is never stored.

    The activations of the last hidden layer's `units` follow the predictions, as further columns.
    """

    hidden: Chain
    readout: Readout
    linear: LinearPart | None
    units: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.hidden[0].shape[0], self.readout.shape[1] + self.units.shape[0]

    @property
    def dtype(self) -> np.dtype:
        return _FLOAT64

    @property
    def flops(self) -> int:
        return sum(layer.flops for layer in (*self.hidden, self.readout))

    @property
    def widest(self) -> int:
        return max(layer.widest for layer in (*self.hidden, self.readout))

    def __call__(self, X: Array) -> Array:
        H = self.device.put(apply(self.hidden, self.linear.held(X) if self.linear else X))
        scores = self.readout.scores(H)
        outputs = self.readout.unlinked(scores + self.linear(X) if self.linear else scores)
        if not self.units.shape[0]:
            return outputs
        xp = self.device.xp
        return xp.concat([outputs, cast(xp.take(H, self.units, axis=1), _FLOAT64)], axis=1)
