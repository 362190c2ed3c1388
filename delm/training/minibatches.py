"""Minibatch training on the workers, by local SGD, as a method of the training loop.

A *replica* is a copy of the network that takes a few hundred steps on its own rows, after which all
replicas are averaged. Their number depends only on the length of training, so the workers affect
the speed but not the result.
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
from delm.maths.threads import CORES
from delm.training.fused import is_fusable
from delm.training.loop import Figures, Method, Note, Progress, Run
from delm.training.optimisers import STEPS_PER_AVERAGE, first_state, trained_parameters
from delm.training.steps import Replica, Steps

MAX_ROUNDS = 8
AVERAGING_INTERVAL = 250
_MOST_BATCHES_ALONE, _MOST_STEPS = 4000, 10_000
# This many replicas drift further apart, so they are averaged twice as often.
_MANY_REPLICAS = 8
# Averaging slows training down. Nesterov momentum on the successive averages makes up for that.
_MOMENTUM_OF_FEW, _MOMENTUM_OF_MANY = 0.5, 0.7


def round_step_count(n_steps: float) -> int:
    """Round a step count so that each training round ends with a moving-average update."""
    unit = MAX_ROUNDS * STEPS_PER_AVERAGE
    return unit * max(1, round(n_steps / unit))


def count_replicas(n_batches: float) -> int:
    """Choose how many copies of a network share `n_batches` minibatches and are averaged.

    The number grows as √n_batches, since more copies cannot make up for too few steps in each. Once
    each copy takes many steps, the number grows linearly.
    """
    balanced = power_of_two(2 * (n_batches / _MOST_BATCHES_ALONE) ** 0.5)
    return max(balanced, power_of_two(2 * n_batches / _MOST_STEPS))


def steps_between_averages(n_replicas: int) -> int:
    return AVERAGING_INTERVAL // 2 if n_replicas >= _MANY_REPLICAS else AVERAGING_INTERVAL


def stretches(start: int, stop: int, most: int = AVERAGING_INTERVAL) -> Iterator[tuple[int, int]]:
    """Split steps evenly into pieces of at most `most`. Yield each one's start and length."""
    count = ceil((stop - start) / most)
    edges = (start + (stop - start) * i // count for i in range(count + 1))
    return ((first, last - first) for first, last in pairwise(edges))


@dataclass(frozen=True, eq=False)
class Stepping(Reduction[dict[int, Replica]]):
    """A reduction that trains several networks, each on its own `network_rows` of the rows."""

    networks: tuple[Steps, ...]
    network_rows: int

    def cost(self, width: int, itemsize: int) -> Cost:
        costs = [steps.cost(width, itemsize) for steps in self.networks]
        largest = max(costs, key=lambda cost: cost.work_bytes)
        return replace(largest, state_bytes=sum(cost.state_bytes for cost in costs))

    def start(self) -> dict[int, Replica]:
        return {}

    def accumulate(self, state: dict[int, Replica], block: Block) -> None:
        index = block.start // self.network_rows
        steps = self.networks[index]
        if index not in state:
            state[index] = steps.start()
        steps.accumulate(state[index], block)

    def merge(self, state: dict[int, Replica], other: dict[int, Replica]) -> None:
        for index, replica in other.items():
            if index in state:
                state[index].merge(replica)
            else:
                state[index] = replica


class _SteppingOnDevice(Stepping, Portable):
    """`Stepping` for networks that the compiled kernel does not train, which may use a GPU."""


def averaged(work: Sequence[tuple[Shuffled, Steps, int]], n_replicas: int) -> list[Replica]:
    """Train `n_replicas` copies for each (rows, steps, step count), and return their averages."""
    draws = [Draw(rows, s.seed, s.batch_rows, n_replicas, s.n_taken, n) for rows, s, n in work]
    lanes = batches(draws)
    n_lanes = lanes.n_rows // max(draw.lane_rows for draw in draws)
    network_rows = n_replicas * lanes.n_rows // n_lanes
    engine = work[0][0].engine
    n_threads = 1 if CORES.are_busy else engine.threads_each(n_replicas * len(work))
    networks = tuple(replace(steps, n_threads=n_threads) for _, steps, _ in work)
    # A GPU takes longer to launch a small network's step than the compiled kernel takes to run it.
    is_small = all(is_fusable(each.model, each.optimiser, each.origin) for each in networks)
    reduction = (Stepping if is_small else _SteppingOnDevice)(networks, network_rows)
    replicas = engine.reduce(lanes, reduction, None, n_lanes=n_lanes)
    return [replicas.get(i) or steps.start() for i, (_, steps, _) in enumerate(work)]


@dataclass
class Minibatches(Method):
    """Minibatch training for `n_steps` steps, which pause now and then to average the replicas.

    Attributes
    ----------
    steps_from
        Takes the progress so far, and returns the model and optimiser for the next steps.
    evaluate
        Takes parameters, and returns their validation loss.
    steps_apart
        The most steps between two calls of `steps_from`. By default it depends on `n_replicas`.
    n_rounds
        How many times the losses are reported.
    """

    rows: Shuffled
    steps_from: Callable[[Progress], Steps]
    evaluate: Callable[[np.ndarray], float]
    n_steps: int
    n_replicas: int = 1
    steps_apart: int | None = None
    n_rounds: int = MAX_ROUNDS

    @property
    def momentum(self) -> float:
        """The Nesterov momentum on the replicas' successive averages."""
        return _MOMENTUM_OF_MANY if self.n_replicas >= _MANY_REPLICAS else _MOMENTUM_OF_FEW

    def round(self, now: Progress, note: Note) -> tuple[Progress, Figures]:
        return _rounds([self], [now], [note])[0]

    @classmethod
    def rounds(cls, runs: Sequence[Run]) -> list[tuple[Progress, Figures]]:
        """Train several models for one round in parallel. Their `n_replicas` must be equal."""
        methods: Any = [run.method for run in runs]
        return _rounds(methods, [run.now for run in runs], [run.note for run in runs])

    def next_stretch(self, now: Progress) -> tuple[Steps, int] | None:
        """Return the steps until the next averaging and their count, or None at a round's end."""
        first, last = (self.n_steps * n // self.n_rounds for n in (now.n_rounds, now.n_rounds + 1))
        most = self.steps_apart or steps_between_averages(self.n_replicas)
        for n_taken, n_steps in stretches(first, last, most):
            if n_taken >= now.state.get("n_steps", 0):
                origin = now.state.get("state")
                steps = self.steps_from(
                    now if origin is None else replace(now, parameters=origin[0])
                )
                if origin is None:
                    origin = first_state(steps.optimiser, now.parameters)
                return replace(steps, origin=origin, n_taken=n_taken), n_steps
        return None

    def end_round(self, now: Progress) -> tuple[Progress, Figures]:
        """Finish a round: adopt the optimiser's result, such as a moving average, and score it."""
        result = trained_parameters(now.state["state"])
        figures = {"loss": float(np.mean(now.state["losses"])), "validation": self.evaluate(result)}
        return replace(now, parameters=result, state=now.state | {"losses": []}), figures

    def after_steps(self, now: Progress, steps: Steps, n_steps: int, replica: Replica) -> Progress:
        """Return the progress after `n_steps` more steps, given the replicas' average."""
        losses = [*now.state.get("losses", ()), replica.loss / max(1, replica.n_batches)]
        state = {"state": replica.state, "n_steps": steps.n_taken + n_steps, "losses": losses}
        if self.n_replicas > 1 and self.momentum:
            move = replica.state[0] - steps.origin[0]
            state["velocity"] = self.momentum * now.state.get("velocity", 0) + move
            replica.state[0] += self.momentum * state["velocity"]
        return replace(now, state=state)


def _rounds(
    methods: list[Minibatches], progress: list[Progress], notes: list[Note]
) -> list[tuple[Progress, Figures]]:
    rows, n_replicas = methods[0].rows, methods[0].n_replicas
    while True:
        upcoming = (method.next_stretch(now) for method, now in zip(methods, progress, strict=True))
        work = {i: stretch for i, stretch in enumerate(upcoming) if stretch}
        if not work:
            break
        replicas = averaged([(methods[i].rows, *each) for i, each in work.items()], n_replicas)
        for i, replica in zip(work, replicas, strict=True):
            progress[i] = methods[i].after_steps(progress[i], *work[i], replica)
            notes[i](progress[i])
        if rows.engine.watch.is_overdue:
            rows.engine.journal.close()  # so that a resumed fit finishes this round
            break
    return [method.end_round(now) for method, now in zip(methods, progress, strict=True)]
