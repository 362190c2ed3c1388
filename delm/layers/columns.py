"""Layers that treat each of a table's columns on its own."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from delm.layers.base import NumPyLayer


@dataclass(frozen=True, eq=False)
class Compress(NumPyLayer):
    """asinh((x − shift)·factor) for the columns whose factor is not 0: linear, then logarithmic."""

    kind = "compress"
    schema: ClassVar = {"precision": None, "is_inverse": None, "shift": "i", "factor": "i"}
    shift: np.ndarray
    factor: np.ndarray
    precision: str
    is_inverse: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.shift), len(self.shift)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.precision)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        Z = X.astype(np.result_type(X.dtype, self.dtype))
        bent = np.flatnonzero(self.factor)
        shift, factor = self.shift[bent], self.factor[bent]
        if self.is_inverse:
            Z[:, bent] = np.sinh(Z[:, bent]) / factor + shift
        else:
            Z[:, bent] = np.arcsinh((Z[:, bent] - shift) * factor)
        return Z


@dataclass(frozen=True, eq=False)
class TargetMeans(NumPyLayer):
    """Replaces each of the last columns, which are codes, by the rows of `table` that they name."""

    kind = "target_means"
    schema: ClassVar = {"width": None, "n_coded": None, "precision": None, "table": "cm"}
    table: np.ndarray
    width: int
    n_coded: int
    precision: str

    @property
    def shape(self) -> tuple[int, int]:
        return self.width, self.width + self.n_coded * (self.table.shape[1] - 1)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.precision)

    @property
    def flops(self) -> int:
        return 20 * self.shape[1]

    def __call__(self, X: np.ndarray) -> np.ndarray:
        plain, codes = np.split(X, [self.width - self.n_coded], axis=1)
        means = self.table[codes.astype(np.intp)].reshape(len(X), self.shape[1] - plain.shape[1])
        return np.hstack([plain, means], dtype=np.result_type(X.dtype, self.dtype))
