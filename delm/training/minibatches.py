"""Minibatch steps on the workers, as rounds of the training loop.

Replicas of the network each take some hundred steps on rows of their own, and are then averaged.
Their number follows from the length of the run, so the workers change only the time.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np

from delm.data.dataset import Block
from delm.engine.passes import Reduction
from delm.engine.plan import Cost, power_of_two
from delm.engine.shuffling import Draw, Shuffled, batches
from delm.maths.devices import Portable
from delm.training.loop import Method, Note, Progress, Run
from delm.training.optimisers import STEPS_PER_AVERAGE, first_state
from delm.training.steps import Replica, Steps

MOST_ROUNDS = 8
STEPS_APART = 250
_MOST_BATCHES_ALONE, _MOST_STEPS = 4000, 10_000
# So many replicas drift further apart, so they meet twice as often.
_MANY_REPLICAS = 8
# Averaging slows the replicas down. Nesterov's momentum between the averages makes up for it.
_MOMENTUM_OF_FEW, _MOMENTUM_OF_MANY = 0.5, 0.7


def whole_rounds(n_steps: float) -> int:
    """Round a number of steps so that each round ends on an average."""
    unit = MOST_ROUNDS * STEPS_PER_AVERAGE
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


@dataclass(frozen=True, eq=False)
class Stepping(Reduction[dict[int, Replica]], Portable):
    """The steps of several networks. Each takes its own `network_rows` rows of the dataset."""

    networks: tuple[Steps, ...]
    network_rows: int

    def cost(self, width: int, itemsize: int) -> Cost:
        costs = [steps.cost(width, itemsize) for steps in self.networks]
        largest = max(costs, key=lambda cost: cost.work_bytes)
        return replace(largest, state_bytes=sum(cost.state_bytes for cost in costs))

    def start(self) -> dict[int, Replica]:
        return {}

    def fold(self, state: dict[int, Replica], block: Block) -> None:
        steps = self.networks[index := block.start // self.network_rows]
        if index not in state:
            state[index] = steps.start()
        steps.fold(state[index], block)

    def merge(self, state: dict[int, Replica], other: dict[int, Replica]) -> None:
        for index, replica in other.items():
            if index in state:
                state[index].merge(replica)
            else:
                state[index] = replica


def averaged(work: Sequence[tuple[Shuffled, Steps, int]], n_replicas: int) -> list[Replica]:
    """Give each network's average over replicas that each take its number of steps, in parallel."""
    draws = [Draw(rows, s.seed, s.batch_rows, n_replicas, s.n_taken, n) for rows, s, n in work]
    lanes = batches(draws)
    n_lanes = lanes.n_rows // max(draw.lane_rows for draw in draws)
    network_rows = n_replicas * lanes.n_rows // n_lanes
    reduction = Stepping(tuple(steps for _, steps, _ in work), network_rows)
    replicas = work[0][0].engine.reduce(lanes, reduction, None, n_lanes=n_lanes)
    return [replicas.get(i) or steps.start() for i, (_, steps, _) in enumerate(work)]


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
    n_rounds
        The number of times that the run reports its losses. It must divide `MOST_ROUNDS`.
    """

    rows: Shuffled
    steps_from: Callable[[np.ndarray], Steps]
    judge: Callable[[np.ndarray], float]
    n_steps: int
    n_replicas: int = 1
    steps_apart: int | None = None
    n_rounds: int = MOST_ROUNDS

    def round(self, now: Progress, note: Note) -> tuple[Progress, dict[str, Any]]:
        return _rounds([self], [now], [note])[0]

    @classmethod
    def rounds(cls, runs: Sequence[Run]) -> list[tuple[Progress, dict[str, Any]]]:
        """Take a round of several runs in parallel. They must share their `n_replicas`."""
        methods: Any = [run.method for run in runs]
        return _rounds(methods, [run.now for run in runs], [run.note for run in runs])

    def next_stretch(self, now: Progress) -> tuple[Steps, int] | None:
        """Give the steps up to the replicas' next average and their number, if any are left."""
        first, last = (self.n_steps * n // self.n_rounds for n in (now.n_rounds, now.n_rounds + 1))
        most = self.steps_apart or steps_between_averages(self.n_replicas)
        for n_taken, n_steps in stretches(first, last, most):
            if n_taken >= now.state.get("n_steps", 0):
                origin = now.state.get("state")
                steps = self.steps_from(now.parameters if origin is None else origin[0])
                if origin is None:
                    origin = first_state(steps.optimiser, now.parameters)
                return replace(steps, origin=origin, n_taken=n_taken), n_steps
        return None

    def ended(self, now: Progress) -> tuple[Progress, dict[str, Any]]:
        """End a round: take the running average of the weights, and give its validation loss."""
        average = now.state["state"][3].copy()
        figures = {"loss": float(np.mean(now.state["losses"])), "validation": self.judge(average)}
        return replace(now, parameters=average, state=now.state | {"losses": []}), figures

    def stepped(self, now: Progress, steps: Steps, n_steps: int, replica: Replica) -> Progress:
        """Give the progress after some steps, from the average of the replicas that took them."""
        losses = [*now.state.get("losses", ()), replica.loss / max(1, replica.n_batches)]
        state = {"state": replica.state, "n_steps": steps.n_taken + n_steps, "losses": losses}
        if self.n_replicas > 1:
            momentum = _MOMENTUM_OF_MANY if self.n_replicas >= _MANY_REPLICAS else _MOMENTUM_OF_FEW
            move = replica.state[0] - steps.origin[0]
            state["velocity"] = momentum * now.state.get("velocity", 0) + move
            replica.state[0] += momentum * state["velocity"]
        return replace(now, state=state)


def _rounds(
    methods: list[Minibatches], nows: list[Progress], notes: list[Note]
) -> list[tuple[Progress, dict[str, Any]]]:
    rows, n_replicas = methods[0].rows, methods[0].n_replicas
    while work := {i: each for i, m in enumerate(methods) if (each := m.next_stretch(nows[i]))}:
        replicas = averaged([(methods[i].rows, *each) for i, each in work.items()], n_replicas)
        for i, replica in zip(work, replicas, strict=True):
            nows[i] = methods[i].stepped(nows[i], *work[i], replica)
            notes[i](nows[i])
        if rows.engine.watch.is_overdue:
            rows.engine.journal.close()  # so that a resumed fit finishes this round
            break
    return [method.ended(now) for method, now in zip(methods, nows, strict=True)]
