"""Layers built on one matrix product: dense and RBF layers, and readouts (output layers)."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from delm.layers.base import Layer, Learnable
from delm.maths.activations import ACTIVATIONS, clip, decay
from delm.maths.devices import Array, cast, dtype_of, overwrite
from delm.maths.symmetric import column_dots, row_dots
from delm.maths.workspace import cached_rows, temporary


@dataclass(frozen=True, eq=False)
class _Product(Layer):
    weights: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.weights.shape[0], self.weights.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.weights)

    def select_units(self, units: np.ndarray) -> Self:
        arrays: dict[str, Array] = {k: v.take(units, axis=-1) for k, v in self.arrays().items()}
        return replace(self, **arrays)

    def _multiply(self, X: Array) -> Array:
        return cast(X, self.weights.dtype) @ self.weights


@dataclass(frozen=True, eq=False)
class _Activated(_Product):
    """A base for g(X·weights + bias), which applies the bias and g in cache-sized slices."""

    bias: Array

    def __call__(self, X: Array) -> Array:
        return self.into(X, self.device.empty((X.shape[0], self.shape[1]), self.dtype))

    def into(self, X: Array, out: Array) -> Array:
        Z = self._product_into(cast(X, out.dtype), out)
        for rows in cached_rows(Z):
            part = Z[rows, :]
            part += self.bias
            self._activate(part)
        return Z

    def _product_into(self, X: Array, out: Array) -> Array:
        return overwrite(out, "matmul", X, self.weights)

    @abstractmethod
    def _activate(self, Z: Array) -> None: ...


@dataclass(frozen=True, eq=False)
class Dense(_Activated, Learnable):
    """A fully connected layer: activation(X·weights + bias)."""

    kind = "dense"
    schema: ClassVar = {"activation": None, "weights": "iu", "bias": "u"}
    learned: ClassVar[tuple[str, ...]] = "weights", "bias"
    activation: str

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"Unknown activation {self.activation!r}.")

    def _activate(self, Z: Array) -> None:
        ACTIVATIONS[self.activation].apply(Z)

    def forward(self, X: Array, name: str) -> tuple[Array, Array]:
        out = temporary(name, (X.shape[0], self.shape[1]), self.dtype, self.device)
        if not ACTIVATIONS[self.activation].slope_needs_input:
            return self.into(X, out), out
        Z = self.but(activation="identity").into(X, out)
        output = cast(Z, Z.dtype, copy=True)
        self._activate(output)
        return output, Z

    def backward(self, X: Array, memo: Array, error: Array, gradient: Self, name: str) -> Array:
        ACTIVATIONS[self.activation].backpropagate(error, memo)
        # The bias gradient is written as a row, since PyTorch resizes an output that is a vector.
        ones = self.device.ones((1, X.shape[0]), self.dtype)
        overwrite(gradient.bias[None, :], "matmul", ones, error)
        overwrite(gradient.weights, "matmul", X.T, error)
        return error


@dataclass(frozen=True, eq=False)
class Ramps(_Activated):
    """A dense layer that clips each unit to its own `low` and `high`, which may be infinite.

    So one layer can mix ReLUs (0, ∞), ramps (0, 1) and skip connections (−∞, ∞).
    """

    kind = "ramps"
    schema: ClassVar = {"weights": "iu", "bias": "u", "low": "u", "high": "u"}
    low: Array
    high: Array

    def _activate(self, Z: Array) -> None:
        overwrite(overwrite(Z, "maximum", Z, self.low), "minimum", Z, self.high)


@dataclass(frozen=True, eq=False)
class Radial(_Product):
    """A layer of RBF units exp(−γⱼ‖x − cⱼ‖²), whose centres cⱼ are the columns of `weights`."""

    kind = "radial"
    schema: ClassVar = {"weights": "iu", "gamma": "u"}
    gamma: Array

    def __call__(self, X: Array) -> Array:
        X = cast(X, self.dtype)
        Z = self._multiply(-2 * X)
        Z += row_dots(X, X)[:, None]
        Z += column_dots(self.weights, self.weights)
        Z *= self.gamma
        decay(Z)
        return Z


@dataclass(frozen=True, eq=False)
class Readout(_Product):
    """The linear output layer, whose raw scores are X·weights + intercept.

    The intercept is added in float64, so that targets with a large mean lose no precision.
    """

    kind = "readout"
    schema: ClassVar[dict[str, str | None]] = {"weights": "iu", "intercept": "u"}
    intercept: Array

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)

    def scores(self, X: Array) -> Array:
        return self._multiply(X) + self.intercept

    def settled(self, scores: Array, offsets: Array = None) -> Array:
        """Return raw scores with `offsets` and any clipping or sorting applied. May overwrite."""
        return scores if offsets is None else scores + offsets

    def inverse_link(self, scores: Array, offsets: Array = None) -> Array:
        """Turn raw scores and any `offsets` into predictions. May overwrite `scores`."""
        return self.settled(scores, offsets)

    def __call__(self, X: Array) -> Array:
        return self.inverse_link(self.scores(X))


@dataclass(frozen=True, eq=False)
class LogitReadout(Readout):
    """A linear output layer whose outputs are logits (log odds)."""

    kind = "logit_readout"


@dataclass(frozen=True, eq=False)
class LogReadout(Readout):
    """An output layer with a log link: exp(scores clipped to `limits`, plus any offsets)."""

    kind = "log_readout"
    schema: ClassVar = Readout.schema | {"limits": None}
    limits: tuple[float, float]

    def settled(self, scores: Array, offsets: Array = None) -> Array:
        return super().settled(clip(scores, *self.limits), offsets)

    def inverse_link(self, scores: Array, offsets: Array = None) -> Array:
        return overwrite(self.settled(scores, offsets), "exp")


@dataclass(frozen=True, eq=False)
class QuantileReadout(Readout):
    """An output layer that predicts quantiles, sorted across `levels` and at least `lowest`.

    Sorting cannot raise their pinball loss, and preserves any monotonic constraint.
    """

    kind = "quantile_readout"
    schema: ClassVar = Readout.schema | {"lowest": None, "levels": None}
    lowest: float
    levels: tuple[float, ...] | None = None

    def settled(self, scores: Array, offsets: Array = None) -> Array:
        ordered = self.device.xp.sort(super().settled(scores, offsets), axis=1)
        return clip(ordered, self.lowest) if np.isfinite(self.lowest) else ordered
