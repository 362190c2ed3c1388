"""Layers that transform each column of a table independently."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from delm.layers.base import NumPyLayer

# Values are clipped this share of a column's range beyond either end, so a trend continues so far.
_MARGIN = 0.5
# A range is rounded outwards to a grid of about this many steps, so it reveals no row's values.
_STEPS = 16


@dataclass(frozen=True, eq=False)
class Clip(NumPyLayer):
    """Clips each column to its training range, `lowest` to `highest`, plus a margin.

    ReLUs are unbounded, so one mistyped value could otherwise give an arbitrarily large output.
    """

    kind = "clip"
    schema: ClassVar = {"precision": None, "lowest": "i", "highest": "i"}
    lowest: np.ndarray
    highest: np.ndarray
    precision: str

    def covering(self, lowest: np.ndarray, highest: np.ndarray) -> Self:
        """Return this layer with its range widened to include `lowest` to `highest`."""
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
    """Compresses heavy-tailed columns by asinh((x − shift)·factor). A factor of 0 skips one.

    This is linear near the shift and logarithmic far from it, so a skewed amount is evened out and
    one outlier does not erase the other values. With `is_inverse`, the layer undoes it.
    """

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
    """Target encoding: replaces the codes in the last `n_coded` columns by rows of `table`."""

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
