"""Layers that are one matrix product."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from delm.layers.base import Layer
from delm.maths.activations import ACTIVATIONS, decay


@dataclass(frozen=True, eq=False)
class _Product(Layer):
    weights: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.weights.shape[0], self.weights.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def of_units(self, units: np.ndarray) -> Self:
        arrays: dict[str, Any] = {k: v.take(units, axis=-1) for k, v in self.arrays().items()}
        return replace(self, **arrays)

    def _multiply(self, X: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        return np.matmul(X.astype(self.weights.dtype, copy=False), self.weights, out=out)


@dataclass(frozen=True, eq=False)
class Dense(_Product):
    """g(X·weights + bias)."""

    kind = "dense"
    bias: np.ndarray
    activation: str

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"Unknown activation {self.activation!r}.")

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return self.into(X, np.empty((len(X), self.shape[1]), self.dtype))

    def into(self, X: np.ndarray, out: np.ndarray) -> np.ndarray:
        Z = self._multiply(X, out)
        Z += self.bias
        ACTIVATIONS[self.activation].apply(Z)
        return Z


@dataclass(frozen=True, eq=False)
class Radial(_Product):
    """exp(−γⱼ‖x − cⱼ‖²), where the centres cⱼ are the columns of `weights`."""

    kind = "radial"
    gamma: np.ndarray

    def __call__(self, X: np.ndarray) -> np.ndarray:
        X = X.astype(self.dtype, copy=False)
        Z = self._multiply(-2 * X)
        Z += np.einsum("ij,ij->i", X, X)[:, None]
        Z += np.einsum("ij,ij->j", self.weights, self.weights)
        Z *= self.gamma
        decay(Z)
        return Z


@dataclass(frozen=True, eq=False)
class Readout(_Product):
    """X·weights + intercept, added in float64 so that a large offset in the targets is harmless."""

    kind = "readout"
    intercept: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return self._multiply(X) + self.intercept
