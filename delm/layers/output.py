"""The layers that join a network's readout with its linear part and effects, in a prediction."""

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
    """All from a row to its predictions, as one layer that is never stored.

    Attributes
    ----------
    lower
        The layers ahead of both the hidden layers and the `linear` part.
    added, offsets
        Layers of the row itself, whose outputs add to the scores: before and after any limits.
    units
        Those of the last hidden layer whose activations follow the predictions, as further columns.
    """

    lower: Chain
    hidden: Chain
    readout: Readout
    linear: LinearPart | None = None
    added: Chain = ()
    units: tuple[int, ...] = ()
    offsets: Chain = ()

    @property
    def _layers(self) -> Chain:
        return *self.lower, *self.hidden, self.readout, *self.added

    @property
    def shape(self) -> tuple[int, int]:
        return self._layers[0].shape[0], self.readout.shape[1] + len(self.units)

    @property
    def dtype(self) -> np.dtype:
        return _FLOAT64

    @property
    def flops(self) -> int:
        return sum(layer.flops for layer in self._layers)

    @property
    def widest(self) -> int:
        return max(layer.widest for layer in self._layers)

    def __call__(self, X: Array) -> Array:
        put, xp = self.device.put, self.device.xp
        inputs = put(apply(self.lower, X))
        H = put(apply(self.hidden, self.linear.held(inputs) if self.linear else inputs))
        scores = self.readout.scores(H)
        if self.linear:
            scores = scores + self.linear(inputs)
        for layer in self.added:
            scores = scores + put(apply([layer], X))
        offsets = sum(put(apply([layer], X)) for layer in self.offsets) if self.offsets else None
        outputs = self.readout.inverse_link(scores, offsets)
        if not self.units:
            return outputs
        activations = xp.take(H, put(np.array(self.units)), axis=1)
        return xp.concat([outputs, cast(activations, _FLOAT64)], axis=1)
