"""Minibatch steps on the workers, as rounds of the training loop.

Replicas of the network each take some hundred steps on rows of their own, and are then averaged.
Their number follows from the length of the run, so the workers change only the time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np

from delm.engine.plan import power_of_two
from delm.engine.shuffling import Draw, Shuffled
from delm.training.loop import Method, Note, Progress
from delm.training.optimisers import STEPS_PER_AVERAGE, first_state
from delm.training.steps import Replica, Steps

N_ROUNDS = 8
STEPS_APART = 250
_MOST_BATCHES_ALONE, _MOST_STEPS = 4000, 10_000
# So many replicas drift further apart, so they meet twice as often.
_MANY_REPLICAS = 8
# Averaging slows the replicas down. Nesterov's momentum between the averages makes up for it.
_MOMENTUM_OF_FEW, _MOMENTUM_OF_MANY = 0.5, 0.7


def whole_rounds(n_steps: float) -> int:
    """Round a number of steps so that each round ends on an average."""
    unit = N_ROUNDS * STEPS_PER_AVERAGE
    return unit * max(1, round(n_steps / unit))


def count_replicas(n_batches: float) -> int:
    """Choose the replicas that share a run.

    They grow like the steps that each takes, since more replicas cannot make up for fewer steps.
    Once those are many, only the replicas grow.
    """
    balanced = power_of_two(2 * (n_batches / _MOST_BATCHES_ALONE) ** 0.5)
    return max(balanced, power_of_two(2 * n_batches / _MOST_STEPS))


def steps_between_averages(n_replicas: int) -> int:
    return STEPS_APART // 2 if n_replicas >= _MANY_REPLICAS else STEPS_APART


def stretches(start: int, stop: int, most: int = STEPS_APART) -> Iterator[tuple[int, int]]:
    """Cut a run of steps evenly. Give each stretch's first step, and its length."""
    count = ceil((stop - start) / most)
    edges = (start + (stop - start) * i // count for i in range(count + 1))
    return ((first, last - first) for first, last in pairwise(edges))


def averaged(rows: Shuffled, steps: Steps, n_steps: int, n_replicas: int) -> Replica:
    """Let each replica take so many steps, and give their average."""
    draw = Draw(steps.seed, steps.batch_rows, n_replicas, steps.n_taken, n_steps)
    return rows.engine.reduce(rows.batches(draw), steps, None, n_lanes=n_replicas)


@dataclass
class Minibatches(Method):
    """A run of `n_steps`, whose optimiser keeps a moving average of the parameters.

    Attributes
    ----------
    steps_from
        Gives the steps that are to follow these parameters.
    judge
        Gives the held-out loss of some parameters.
    steps_apart
        The most steps between two calls of `steps_from`, if not as many as suit the replicas.
    """

    rows: Shuffled
    steps_from: Callable[[np.ndarray], Steps]
    judge: Callable[[np.ndarray], float]
    n_steps: int
    n_replicas: int = 1
    steps_apart: int | None = None

    def round(self, now: Progress, note: Note) -> tuple[Progress, dict[str, Any]]:
        first, last = (self.n_steps * n // N_ROUNDS for n in (now.n_rounds, now.n_rounds + 1))
        most = self.steps_apart or steps_between_averages(self.n_replicas)
        for n_taken, n_steps in stretches(first, last, most):
            if n_taken >= now.state.get("n_steps", 0):
                note(now := replace(now, state=self._stepped(now, n_taken, n_steps)))
                if self.rows.engine.watch.is_overdue:
                    self.rows.engine.journal.close()  # so that a resumed fit finishes this round
                    break
        average = now.state["state"][3].copy()
        figures = {"loss": float(np.mean(now.state["losses"])), "validation": self.judge(average)}
        return replace(now, parameters=average, state=now.state | {"losses": []}), figures

    def _stepped(self, now: Progress, n_taken: int, n_steps: int) -> dict[str, Any]:
        origin = now.state.get("state")
        steps = self.steps_from(now.parameters if origin is None else origin[0])
        if origin is None:
            origin = first_state(steps.optimiser, now.parameters)
        steps = replace(steps, origin=origin, n_taken=n_taken)
        replica = averaged(self.rows, steps, n_steps, self.n_replicas)
        losses = [*now.state.get("losses", ()), replica.loss / max(1, replica.n_batches)]
        state = {"state": replica.state, "n_steps": n_taken + n_steps, "losses": losses}
        if self.n_replicas > 1:
            momentum = _MOMENTUM_OF_MANY if self.n_replicas >= _MANY_REPLICAS else _MOMENTUM_OF_FEW
            move = replica.state[0] - origin[0]
            state["velocity"] = momentum * now.state.get("velocity", 0) + move
            replica.state[0] += momentum * state["velocity"]
        return state
