"""Preconditioned conjugate gradients, for many right-hand sides at once."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from delm.maths.symmetric import column_dots

Operator = Callable[[np.ndarray], np.ndarray]


class Iterate(NamedTuple):
    """A solution of Ax = b so far, and all that the next step needs.

    `excess` is rᵀM⁻¹r for every column. If M is near A, that is how far the column's objective
    xᵀAx − 2bᵀx is above its minimum.
    """

    x: np.ndarray
    residual: np.ndarray
    direction: np.ndarray
    excess: np.ndarray

    @classmethod
    def first(cls, precondition: Operator, x: np.ndarray, residual: np.ndarray) -> "Iterate":
        direction = precondition(residual)
        return cls(x, residual, direction, column_dots(residual, direction))


def conjugate_gradients(
    multiply: Operator, precondition: Operator, now: Iterate
) -> Iterator[Iterate]:
    """Yield `now`, then ever better iterates. Each costs one call of each operator."""
    while True:
        yield now
        image = multiply(now.direction)
        step = _ratio(now.excess, column_dots(now.direction, image))
        plain = Iterate.first(
            precondition, now.x + step * now.direction, now.residual - step * image
        )
        now = plain._replace(
            direction=plain.direction + _ratio(plain.excess, now.excess) * now.direction
        )


def _ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A column that is already solved gives 0/0, and must stay where it is."""
    return np.divide(a, b, out=np.zeros_like(a), where=b > 0)
