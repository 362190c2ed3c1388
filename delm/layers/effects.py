"""Layers whose output is added to a model's raw scores: interaction effects and GLM offsets."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from delm.layers.base import NumPyLayer
from delm.maths.hashing import row_keys

LEAST_EXPOSURE = 1e-300  # replaces 0, whose logarithm is not finite


@dataclass(frozen=True, eq=False)
class Effect(NumPyLayer):
    """An interaction effect: a table from combinations of column values to score adjustments.

    A row's combination, or *cell*, is floor(X·readers + shifts): an integer for each combined
    column, such as a category's number or a day. A cell that is not in `cells` adds nothing.
    """

    kind = "effect"
    schema: ClassVar = {"readers": "ik", "shifts": "k", "cells": "ck", "values": "cu"}

    readers: np.ndarray
    shifts: np.ndarray
    cells: np.ndarray
    values: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.readers), self.values.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)

    @property
    def flops(self) -> int:
        return 1000

    @cached_property
    def inputs(self) -> np.ndarray:
        """The indices of the encoded columns that this effect depends on."""
        return np.flatnonzero(self.readers.any(axis=1))

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """The cells' sorted hashes and their values, with a last row of zeros for unseen cells."""
        keys = row_keys(self.cells)
        order = np.argsort(keys)
        return np.append(keys[order], np.uint64(0)), np.pad(self.values[order], ((0, 1), (0, 0)))

    def cells_of(self, X: np.ndarray) -> np.ndarray:
        return np.asarray(np.floor(X[:, self.inputs] @ self.readers[self.inputs] + self.shifts))

    def __call__(self, X: np.ndarray) -> np.ndarray:
        (known, values), keys = self._table, row_keys(self.cells_of(X))
        places = known[:-1].searchsorted(keys)
        return np.asarray(values[np.where(known[places] == keys, places, -1)])


@dataclass(frozen=True, eq=False)
class Offset(NumPyLayer):
    """Selects one input column as a GLM offset, taking its logarithm if it `is_exposure`."""

    kind = "offset"
    schema: ClassVar = dict.fromkeys(["width", "column", "is_exposure"])

    width: int
    column: int
    is_exposure: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.width, 1

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)

    @property
    def inputs(self) -> np.ndarray:
        return np.array([self.column])

    def __call__(self, X: np.ndarray) -> np.ndarray:
        values = X[:, self.inputs].astype(np.float64)
        if not self.is_exposure:
            return values
        if (values < 0).any():
            raise ValueError(f"An exposure cannot be {values.min():g}. Correct or drop that row.")
        return np.log(np.maximum(values, LEAST_EXPOSURE))
