"""Layers that shift and scale columns."""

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
