"""Sums over lanes that come out the same, bit for bit, whoever makes them and in whatever order.

The lanes of a pass are the leaves of a binary tree. Two states merge only if they are
siblings in it, so it does not matter where the work was divided.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import distributed

from delm.data.dataset import Source
from delm.data.spans import Span
from delm.engine.plan import Plan
from delm.engine.tasks import SharedPart, fold_rows

# The state of each finished subtree, by its first lane and its number of lanes.
Subtotals = dict[tuple[int, int], Any]

_ADDING = threading.Lock()
# Threads outlive a task, and so do the buffers that they have faulted in.
_POOLS: WeakKeyDictionary[Any, ThreadPoolExecutor] = WeakKeyDictionary()


@dataclass
class Sum:
    """Subtotals that grow, from any thread.

    Attributes
    ----------
    borrowed
        The subtrees whose states belong to a task's inputs, and so must not change.
    """

    merge: Callable[[Any, Any], None]
    subtotals: Subtotals
    borrowed: set[tuple[int, int]]

    def add(self, start: int, size: int, state: Any, is_borrowed: bool = False) -> None:
        while True:
            with _ADDING:
                if (sibling := (start ^ size, size)) not in self.subtotals:
                    self.subtotals[start, size] = state
                    self.borrowed.update([(start, size)] * is_borrowed)
                    return
                pair = [
                    (state, is_borrowed),
                    (self.subtotals.pop(sibling), sibling in self.borrowed),
                ]
            (state, is_shared), (other, is_borrowed) = pair[::-1] if start & size else pair
            del pair
            state = copy.deepcopy(state) if is_shared else state
            self.merge(state, other)  # which may keep parts of `other`, so it stays borrowed
            start, size = start & ~size, 2 * size

    def update(self, subtotals: Subtotals, is_borrowed: bool = False) -> None:
        for (start, size), state in subtotals.items():
            self.add(start, size, state, is_borrowed)

    @property
    def n_lanes(self) -> int:
        return sum(size for _, size in self.subtotals)

    def emptied_into(self, total: Any) -> Any:
        """Merge the subtotals, in their order, into `total` or else the first. Give the result."""
        for node in sorted(self.subtotals):
            if total is None:
                total = self.subtotals.pop(node)
            else:
                self.merge(total, self.subtotals.pop(node))
        return total


@dataclass(frozen=True)
class Lanes:
    """The lanes of one of a plan's trees, from which runs are cut."""

    plan: Plan
    segments: list[list[tuple[int, int]]]
    source: Source

    def __len__(self) -> int:
        return len(self.segments)

    def rows(self, lane: int) -> range:
        return range(self.segments[lane][0][0], self.segments[lane][-1][1])

    def count_rows(self, run: range) -> int:
        return sum(len(self.rows(lane)) for lane in run)

    def span(self, run: range) -> Span:
        """Stream a function for each lane, which folds it when given the job."""
        ends = [(rows.start, rows.stop) for rows in map(self.rows, run)]
        spans = [self.source.span(*each, self.plan.tile_rows) for each in ends]
        return Span.combine(partial(_folders, ends), spans)


def _folders(
    segments: list[tuple[int, int]], *streams: Any
) -> Iterator[Callable[[SharedPart], Any]]:
    return (partial(_fold_lane, *pair) for pair in zip(segments, streams, strict=True))


def _fold_lane(segment: tuple[int, int], stream: Any, job: SharedPart) -> Any:
    return fold_rows(lambda: stream, *segment, job, None)


def fold_run(
    folders: Callable[..., Iterator[Any]],
    run: range,
    n_threads: int,
    job: SharedPart,
    earlier: Subtotals | None,
    *inputs: Any,
) -> Subtotals:
    """Fold a run of lanes on this process's threads, and add it to the `earlier` subtotals."""
    total = Sum(job.reduction.merge, {}, set())
    total.update(earlier or {}, job.repeats)
    _ = job.placed  # now, or every thread would race to copy the weights
    context = copy_context()  # which says what worker this is

    def fold(lane: int, folder: Callable[[SharedPart], Any]) -> None:
        total.add(lane, 1, context.copy().run(folder, job))

    with _mapping(min(n_threads, len(run)), n_threads) as each:
        list(each(fold, run, folders(*inputs)))
    return total.subtotals


def joined(job: SharedPart, *parts: Subtotals) -> Subtotals:
    total = Sum(job.reduction.merge, {}, set())
    for part in parts:
        total.update(part, job.repeats)
    return total.subtotals


@contextmanager
def _mapping(n_needed: int, n_allowed: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Give a `map` that runs on several threads."""
    worker = None
    with suppress(ValueError):
        worker = distributed.get_worker()
    if n_needed == 1:
        yield map
    elif worker is None or n_allowed < worker.state.nthreads:
        with ThreadPoolExecutor(n_needed, "delm") as pool:
            yield pool.map
    else:
        yield _POOLS.setdefault(worker, ThreadPoolExecutor(n_allowed, "delm")).map
