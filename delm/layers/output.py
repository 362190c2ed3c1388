"""Layers that combine a network's output with its linear part, effects and offsets."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from delm.layers.base import Chain, Layer, apply
from delm.layers.dense import Readout
from delm.maths.devices import Array, cast

_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True, eq=False)
class LinearPart(Layer):
    """A linear model of the raw columns, whose output is added to the readout's scores.

    Its slopes are `weights` between `lowest` and `highest`, and `trend` beyond them. The hidden
    layers see the columns clipped to that range. The trend stops at `floor` and `ceiling`, so that
    a mistyped value cannot give an extreme prediction.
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
    """A whole model, from input rows to predictions, wrapped as one layer that is never saved.

    Attributes
    ----------
    lower
        The preprocessing layers, which feed both the hidden layers and the `linear` part.
    added, offsets
        Layers of the input row that add to the scores: before, and after, the readout clips them.
    units
        Units of the last hidden layer, whose activations are appended to the predictions.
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
