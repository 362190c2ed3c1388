"""Preconditioned conjugate gradients, for many right-hand sides at once."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from delm.maths.symmetric import column_dots

Operator = Callable[[np.ndarray], np.ndarray]


class Iterate(NamedTuple):
    """The state of conjugate gradients on Ax = b, with a column for each right-hand side.

    `excess` is rᵀM⁻¹r for each column, where r is the residual and M the preconditioner. If M is
    near A, it tells how far the objective xᵀAx − 2bᵀx is above its minimum.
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
    """Yield the state `now`, then each next iterate for ever. A step calls each operator once."""
    while True:
        yield now
        image = multiply(now.direction)
        step = _ratio(now.excess, column_dots(now.direction, image))
        x, residual = now.x + step * now.direction, now.residual - step * image
        plain = Iterate.first(precondition, x, residual)
        direction = plain.direction + _ratio(plain.excess, now.excess) * now.direction
        now = plain._replace(direction=direction)


def _ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Divide a by b, returning 0 for a right-hand side that is already solved (0/0)."""
    return np.divide(a, b, out=np.zeros_like(a), where=b > 0)
