"""The tasks of a pass: chains that fold rows into states, and trees that merge the states."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from delm.data.dataset import Block, Dataset, Step, prepare
from delm.data.spans import Span, Value
from delm.engine.calls import Call, Deferred
from delm.engine.journal import Journal
from delm.engine.plan import Plan
from delm.maths.devices import HOST, Device, Portable

Segment = tuple[int, int, Span]


@dataclass
class SharedPart:
    """What every task of a pass shares. `repeats` says whether a task may run twice."""

    steps: tuple[Step, ...]
    reduction: Any
    device: Device
    repeats: bool

    @cached_property
    def placed(self) -> tuple[tuple[Step, ...], Any]:
        """The steps and the reduction, with their weights copied to the device once a process."""
        parts = self.steps, self.reduction
        return parts if self.device == HOST else self.device.put(parts)

    @property
    def folds_on(self) -> Device:
        return self.device if isinstance(self.reduction, Portable) else HOST

    @property
    def stays(self) -> bool:
        """Whether states stay on a device between tasks. Those that may travel go in NumPy."""
        return self.folds_on != HOST and not self.repeats

    def own(self, state: Any) -> Any:
        # A task that changed its input would count rows twice if it ran again.
        return copy.deepcopy(state) if self.repeats else state


class KeptLane:
    """A lane whose state stays on its worker between stages, and resumes from its own entry."""

    def __init__(
        self, job: Value, index: int, segments: list[tuple[int, int]], journal: Journal, entry: str
    ) -> None:
        self._job, self.index, self._journal, self._entry = job, index, journal, entry
        self._segments, self._n_done, start = segments, 0, Value(None)
        if (saved := journal.load(entry)) and saved["segments"] == segments:
            self._n_done, start = saved["n_done"], Deferred(self._saved)
        self.state = Call(same, [start], "restore", index)

    @property
    def segments_left(self) -> list[tuple[int, int]]:
        return self._segments[self._n_done :]

    @property
    def n_rows_done(self) -> int:
        return sum(stop - start for start, stop in self._segments[: self._n_done])

    def extend(self, dataset: Dataset, plan: Plan) -> Call:
        """Add the next stage's segments. Gives the state that they start from."""
        (segments,) = with_spans(
            dataset, [self.segments_left[: plan.stage_segments]], plan.tile_rows
        )
        before = self.state
        self.state = chain(self._job, before, segments, self.index)
        self._n_done += len(segments)
        return before

    def _saved(self) -> Any:
        return self._job.value.reduction.restored(self._journal.load(self._entry)["state"])

    def save(self, state: Any) -> None:
        """Save the state. If its worker dies, it then comes back from there."""
        entry = {"segments": self._segments, "n_done": self._n_done}
        self._journal.save(self._entry, entry | {"state": self._job.value.reduction.stored(state)})
        self.state.function = same
        self.state.inputs = [Deferred(self._saved)]
        self.state.rows = 0


def same(value: Any) -> Any:
    return value


def chain(job: Value, state: Any, segments: list[Segment], lane: int) -> Any:
    name = type(job.value.reduction).__name__.lower()
    for start, stop, span in segments:
        fold = partial(fold_rows, span.read, start, stop)
        state = Call(fold, [job, state, *span.inputs], name, lane, start, stop - start)
    return state


def with_spans(
    dataset: Dataset, lanes: list[list[tuple[int, int]]], tile_rows: int
) -> list[list[Segment]]:
    return [
        [(a, b, dataset.source.span(a, b, tile_rows)) for a, b in segments] for segments in lanes
    ]


def fold_rows(
    read: Callable[..., Iterator[Block]],
    start: int,
    stop: int,
    job: SharedPart,
    state: Any,
    *inputs: Any,
) -> Any:
    (steps, reduction), device = job.placed, job.folds_on
    travels = device != HOST and not job.stays
    with job.device.computing(), naming_rows(start, stop):
        if state is None:
            state = reduction.start()
        else:
            state = device.put(job.own(state)) if travels else job.own(state)
        for block in read(*inputs):
            if len(block := prepare(block, steps)):
                reduction.fold(state, block.on(device))
        return HOST.put(state) if travels else state


@contextmanager
def naming_rows(start: int, stop: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not re.search(r"\b(rows?|[Ll]ine) \d", str(error)):
            error.add_note(f"This happened in rows {start} to {stop - 1}.")
        raise


def _merge(job: SharedPart, state: Any, other: Any) -> Any:
    state = job.own(state)
    job.reduction.merge(state, other)
    return state


def tree(job: Value, states: list[Call], n_roots: int) -> list[Call]:
    while len(states) > n_roots:
        pairs = [states[i : i + 2] for i in range(0, len(states), 2)]
        states = [
            Call(_merge, [job, *pair], "merge", pair[0].lane) if pair[1:] else pair[0]
            for pair in pairs
        ]
    return states
