"""Preconditioned conjugate gradients, for many right-hand sides at once."""

from collections.abc import Callable, Iterator

import numpy as np

from delm.maths.symmetric import column_dots

Operator = Callable[[np.ndarray], np.ndarray]


def conjugate_gradients(
    multiply: Operator, precondition: Operator, x: np.ndarray, residual: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields x, then ever better solutions of Ax = b, where `residual` is b − Ax.

    Each comes with rᵀM⁻¹r for every column. If M is near A, that is how far the column's objective
    xᵀAx − 2bᵀx is above its minimum. Asking for the next costs one call of each operator.
    """
    direction = precondition(residual)
    excess = column_dots(residual, direction)
    while True:
        yield x, excess
        image = multiply(direction)
        step = _ratio(excess, column_dots(direction, image))
        x, residual = x + step * direction, residual - step * image
        descent = precondition(residual)
        previous, excess = excess, column_dots(residual, descent)
        direction = descent + _ratio(excess, previous) * direction


def _ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A column that is already solved gives 0/0, and must stay where it is."""
    return np.divide(a, b, out=np.zeros_like(a), where=b > 0)
