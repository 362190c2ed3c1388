"""Layers that treat each of a table's columns on its own."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from delm.layers.base import NumPyLayer

# A trend goes on for this share of a column's range beyond either end, and is then flat.
_MARGIN = 0.5
# The ends are rounded outwards to one of about so many steps, so that they are no row's values.
_STEPS = 16


@dataclass(frozen=True, eq=False)
class Clip(NumPyLayer):
    """Holds each column near the range, from `lowest` to `highest`, of the rows that were learned.

    Rectifiers grow without end, so one mistyped value would otherwise give any output at all.
    """

    kind = "clip"
    schema: ClassVar = {"precision": None, "lowest": "i", "highest": "i"}
    lowest: np.ndarray
    highest: np.ndarray
    precision: str

    def covering(self, lowest: np.ndarray, highest: np.ndarray) -> Self:
        """Give the layer whose range takes in this one too."""
        if (lowest >= self.lowest).all() and (highest <= self.highest).all():
            return self
        lowest, highest = np.minimum(self.lowest, lowest), np.maximum(self.highest, highest)
        varies = np.flatnonzero((highest > lowest) & np.isfinite(highest))
        steps = 2 ** np.floor(np.log2(highest[varies] - lowest[varies])) / _STEPS
        lowest[varies] = np.floor(lowest[varies] / steps) * steps
        highest[varies] = np.ceil(highest[varies] / steps) * steps
        return replace(self, lowest=lowest, highest=highest)

    @cached_property
    def limits(self) -> np.ndarray:
        margin = _MARGIN * (self.highest - self.lowest)
        return np.array([self.lowest - margin, self.highest + margin])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lowest), len(self.lowest)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.precision)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return X.clip(*self.limits.astype(np.result_type(X.dtype, self.dtype)))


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
