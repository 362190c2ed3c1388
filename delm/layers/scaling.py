"""Layers that shift and scale columns or rows."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from delm.layers.base import Layer
from delm.maths.devices import Array, cast, dtype_of, overwrite
from delm.maths.symmetric import row_dots


@dataclass(frozen=True, eq=False)
class Scale(Layer):
    """Standardises columns as (X − shift)·factor, giving the dtype of `factor`.

    `shift` may have a higher precision, so that a large mean is subtracted before rounding.
    """

    kind = "scale"
    schema: ClassVar = {"shift": "i", "factor": "i"}
    shift: Array
    factor: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.shift.shape[0], self.shift.shape[0]

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.factor)

    def __call__(self, X: Array) -> Array:
        Z = cast(X, np.result_type(dtype_of(X), dtype_of(self.shift)), copy=True)
        Z -= self.shift
        overwrite(Z, "multiply", Z, self.factor)
        return cast(Z, self.dtype)


@dataclass(frozen=True, eq=False)
class Cast(Layer):
    """Converts X to the dtype `precision`. It is used only in training, and never saved."""

    width: int
    precision: str

    @property
    def shape(self) -> tuple[int, int]:
        return self.width, self.width

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.precision)

    def __call__(self, X: Array) -> Array:
        return cast(X, self.dtype, copy=True)


@dataclass(frozen=True, eq=False)
class NormalizeRows(Cast):
    """Standardises each row to a mean of 0 and a variance of 1. A constant row becomes zeros."""

    kind = "normalize_rows"
    schema: ClassVar = {"width": None, "precision": None}

    def __call__(self, X: Array) -> Array:
        xp = self.device.xp
        X = cast(X, np.result_type(dtype_of(X), self.dtype))
        Z = X - X[:, :1]  # unlike subtracting the mean, this makes a constant row exactly 0
        Z -= xp.mean(Z, axis=1, keepdims=True)
        std = xp.sqrt(row_dots(Z, Z) / self.width)
        Z /= xp.where(std > 0, std, xp.ones_like(std))[:, None]
        return cast(Z, self.dtype)
