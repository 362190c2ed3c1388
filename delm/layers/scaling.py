"""Layers that shift and scale columns or rows."""

from dataclasses import dataclass

import numpy as np

from delm.layers.base import Layer


@dataclass(frozen=True, eq=False)
class Scale(Layer):
    """(X − shift) · factor, in the dtype of `factor`.

    `shift` may be more precise, so that a large offset goes before the digits do.
    """

    kind = "scale"
    shift: np.ndarray
    factor: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.shift), len(self.shift)

    @property
    def dtype(self) -> np.dtype:
        return self.factor.dtype

    def __call__(self, X: np.ndarray) -> np.ndarray:
        Z = X - self.shift
        Z *= self.factor
        return Z.astype(self.dtype, copy=False)


@dataclass(frozen=True, eq=False)
class NormalizeRows(Layer):
    """Gives each row a mean of 0 and a variance of 1. A constant row becomes zeros."""

    kind = "normalize_rows"
    width: int
    precision: str

    @property
    def shape(self) -> tuple[int, int]:
        return self.width, self.width

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.precision)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        # Subtracting a value first leaves exact zeros, where the mean would leave rounding.
        Z = np.subtract(X, X[:, :1], dtype=np.result_type(X.dtype, self.dtype))
        Z -= Z.mean(axis=1, keepdims=True)
        spread = np.sqrt(np.vecdot(Z, Z) / self.width)
        Z /= np.where(spread > 0, spread, 1)[:, None]
        return Z.astype(self.dtype, copy=False)
