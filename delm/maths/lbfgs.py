"""Preconditioned L-BFGS, in any precision, with the caller taking one step at a time."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from delm.maths.devices import Array, cast, dtype_of
from delm.maths.symmetric import dot

_SUFFICIENT_DECREASE = 1e-4
_CURVATURE = 0.9
_MAX_EVALUATIONS = 25


@dataclass(frozen=True)
class Point:
    """The loss and gradient at parameters `x`, plus any `details` that the caller attaches."""

    x: Array
    loss: float
    gradient: Array
    details: Any = None


class LBFGS:
    """An L-BFGS optimiser whose curvature history survives changes of the objective.

    Parameters
    ----------
    memory
        How many steps to remember.
    precondition
        Returns a new array: a vector times an approximate inverse Hessian, of any scale.
    first_gain
        The share of the loss that a step aims to remove while the history is empty.
    """

    def __init__(
        self,
        memory: int = 10,
        precondition: Callable[[Array], Array] | None = None,
        first_gain: float = 0.1,
    ) -> None:
        self._pairs: deque[tuple[Array, Array, float]] = deque(maxlen=memory)
        self.precondition = precondition or (lambda v: cast(v, v.dtype, copy=True))
        self._scale, self._first_gain = 1.0, first_gain

    def stored(self) -> dict[str, Any]:
        """Return the curvature history for a checkpoint. Its arrays are never modified."""
        return {"pairs": list(self._pairs), "scale": self._scale}

    def restore(self, stored: dict[str, Any]) -> None:
        self._pairs.extend(stored["pairs"])
        self._scale = stored["scale"]

    def step(self, evaluate: Callable[[Array], Point], start: Point) -> Point | None:
        """Take one step from `start`. Return None if the loss cannot fall beyond rounding."""
        end = _line_search(evaluate, start, self._direction(start))
        if end is None and self._pairs:
            self._pairs.clear()
            end = _line_search(evaluate, start, self._direction(start))
        if end is not None:
            self._remember(end.x - start.x, end.gradient - start.gradient)
        return end

    def _remember(self, step: Array, change: Array) -> None:
        curvature = dot(step, change)
        size = dot(change, self.precondition(change))
        if curvature > 0 and size > 0:
            self._pairs.append((step, change, curvature))
            self._scale = curvature / size

    def _direction(self, point: Point) -> Array:
        direction = -point.gradient
        if not self._pairs:
            direction = self.precondition(direction)
            slope = dot(direction, point.gradient)
            wanted_gain = self._first_gain * (abs(point.loss) or 1)
            return direction * (wanted_gain / -slope) if slope < 0 else direction
        shares = []
        for step, change, curvature in reversed(self._pairs):
            shares.append(dot(step, direction) / curvature)
            direction -= shares[-1] * change
        direction = self.precondition(direction)
        direction *= self._scale
        for step, change, curvature in self._pairs:
            direction += (shares.pop() - dot(change, direction) / curvature) * step
        return direction


def _line_search(
    evaluate: Callable[[Array], Point], start: Point, direction: Array
) -> Point | None:
    """Search along `direction` for a point that meets the weak Wolfe conditions.

    The first trial nearly always does. Return None if no trial lowers the loss enough.
    """
    slope = dot(start.gradient, direction)
    rounding = float(np.finfo(dtype_of(start.x)).eps) * abs(start.loss)
    low, high, length, best = 0.0, np.inf, 1.0, None
    for _ in range(_MAX_EVALUATIONS):
        if not -length * slope > rounding:
            break
        trial = evaluate(start.x + length * direction)
        rise = trial.loss - start.loss
        if rise <= _SUFFICIENT_DECREASE * length * slope:
            if dot(trial.gradient, direction) >= _CURVATURE * slope:
                return trial
            low, best = length, trial
            length = min(4 * length, (low + high) / 2)
        elif best is not None:
            break
        else:
            high = length
            parabola = slope * length / (2 * (slope * length - rise))
            length *= max(parabola, 0.1) if np.isfinite(rise) else 0.1
    return best
