"""The tasks of a pass: those that accumulate rows, and those that merge the accumulators."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from delm.data.dataset import Block, Source, Step, prepare
from delm.data.spans import Value
from delm.engine.calls import Call, Deferred, T
from delm.engine.journal import Journal
from delm.engine.plan import Plan
from delm.maths.devices import HOST, Device, Portable


@dataclass
class PassInputs:
    """The inputs common to all tasks of a pass. `repeats` says whether a task may run twice."""

    steps: tuple[Step, ...]
    reduction: Any
    device: Device
    repeats: bool

    @cached_property
    def placed(self) -> tuple[tuple[Step, ...], Any]:
        """The transformations and the reduction, copied to the device once per process."""
        parts = self.steps, self.reduction
        return parts if self.device == HOST else self.device.put(parts)

    @property
    def accumulates_on(self) -> Device:
        return self.device if isinstance(self.reduction, Portable) else HOST

    @property
    def stays_on_device(self) -> bool:
        """Whether accumulators stay on the device between tasks, or else return to NumPy."""
        return self.accumulates_on != HOST and not self.repeats

    def writable(self, state: T) -> T:
        # A task that changed its input would count rows twice if it ran again.
        return copy.deepcopy(state) if self.repeats else state


class KeptLane:
    """A range of rows whose accumulator stays on one worker, with its own checkpoint entry."""

    def __init__(
        self, job: Value, index: int, segments: list[tuple[int, int]], journal: Journal, entry: str
    ) -> None:
        self._job, self.index, self._journal, self._entry = job, index, journal, entry
        self._segments, self._n_done, start = segments, 0, Value(None)
        saved = journal.load(entry)
        if saved and saved["links"] == segments:  # "links" is the stored name for segments
            self._n_done, start = saved["n_done"], Deferred(self._saved)
        self.state = Call(identity, [start], "restore", index)

    @property
    def segments_left(self) -> list[tuple[int, int]]:
        return self._segments[self._n_done :]

    @property
    def n_rows_done(self) -> int:
        return sum(stop - start for start, stop in self._segments[: self._n_done])

    def extend(self, source: Source, plan: Plan) -> Call:
        """Chain tasks for the next rows onto `state`, and return the previous `state`."""
        segments = self.segments_left[: plan.stage_segments]
        before = self.state
        self.state = chain_tasks(self._job, before, source, segments, plan.tile_rows, self.index)
        self._n_done += len(segments)
        return before

    def _saved(self) -> object:
        return self._job.value.reduction.restored(self._journal.load(self._entry)["state"])

    def save(self, state: object) -> None:
        """Checkpoint the accumulator, so that it is reloaded if its worker dies."""
        entry = {"links": self._segments, "n_done": self._n_done}
        self._journal.save(self._entry, entry | {"state": self._job.value.reduction.stored(state)})
        self.state.function = identity
        self.state.inputs = [Deferred(self._saved)]
        self.state.rows = 0


def identity(value: T) -> T:
    return value


def chain_tasks(
    job: Value, state: Any, source: Source, ranges: list[tuple[int, int]], tile_rows: int, lane: int
) -> Call:
    """Chain one task per row range, each adding its rows to `state`. Return the last task."""
    name = type(job.value.reduction).__name__.lower()
    for start, stop in ranges:
        span = source.span(start, stop, tile_rows)
        task = partial(accumulate_rows, span.read, start, stop)
        state = Call(task, [job, state, *span.inputs], name, lane, start, stop - start)
    return state


def accumulate_rows(
    read: Callable[..., Iterator[Block]],
    start: int,
    stop: int,
    job: PassInputs,
    state: object,
    *inputs: object,
) -> object:
    (steps, reduction), device = job.placed, job.accumulates_on
    travels = device != HOST and not job.stays_on_device
    with job.device.computing(), naming_rows(start, stop):
        if state is None:
            state = reduction.start()
        else:
            state = device.put(job.writable(state)) if travels else job.writable(state)
        for block in read(*inputs):
            block = prepare(block, steps)
            if len(block):
                reduction.accumulate(state, block.on(device))
        return HOST.put(state) if travels else state


@contextmanager
def naming_rows(start: int, stop: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not re.search(r"\b(rows?|[Ll]ine) \d", str(error)):
            error.add_note(f"This happened in rows {start} to {stop - 1}.")
        raise


def _merge(job: PassInputs, state: T, other: T) -> T:
    state = job.writable(state)
    job.reduction.merge(state, other)
    return state


def merge_tree(job: Value, states: list[Call]) -> Call:
    while len(states) > 1:
        pairs = [states[i : i + 2] for i in range(0, len(states), 2)]
        states = [
            Call(_merge, [job, *pair], "merge", pair[0].lane) if pair[1:] else pair[0]
            for pair in pairs
        ]
    return states[0]
