"""Limited-memory BFGS that steps on demand, in any precision, with a preconditioner."""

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
    """An objective evaluated at `x`. `details` is the caller's own."""

    x: Array
    loss: float
    gradient: Array
    details: Any = None


class LBFGS:
    """The curvature memory. It outlives any one objective, so it suits alternating schemes.

    Parameters
    ----------
    memory
        How many steps to remember.
    precondition
        Multiplies by a guess at the inverse Hessian, up to scale, into a new array.
    first_gain
        The share of the loss that a step aims to remove, while there is no curvature to go by.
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
        """A snapshot: no array in it is ever changed."""
        return {"pairs": list(self._pairs), "scale": self._scale}

    def restore(self, stored: dict[str, Any]) -> None:
        self._pairs.extend(stored["pairs"])
        self._scale = stored["scale"]

    def step(self, evaluate: Callable[[Array], Point], start: Point) -> Point | None:
        """A lower point, or None if rounding hides any further descent."""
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
            return (
                direction * (self._first_gain * (abs(point.loss) or 1) / -slope)
                if slope < 0
                else direction
            )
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
    """Bracket a step that meets the weak Wolfe conditions. Nearly always the first trial does."""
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
