"""Merging accumulators so that the sum is bit-identical however the work is shared or ordered.

The lanes (row ranges) of a pass are the leaves of a fixed binary tree, and two accumulators merge
only if they are siblings in it. A *subtotal* is the accumulator of a finished subtree.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import distributed

from delm.data.dataset import Block, Source
from delm.data.spans import Span
from delm.engine.plan import Plan
from delm.engine.tasks import PassInputs, accumulate_rows

# The accumulator of each finished subtree, keyed by its first lane and its number of lanes.
Subtotals = dict[tuple[int, int], object]
_Lane = tuple[Iterator[Block], tuple[int, int]]  # a lane's blocks, and its start and stop rows

_SUBTOTALS_LOCK = threading.Lock()
# One pool per worker, so that the threads and their allocated buffers are reused between tasks.
_POOLS: WeakKeyDictionary[distributed.Worker, ThreadPoolExecutor] = WeakKeyDictionary()


@dataclass
class Sum:
    """A thread-safe set of partial sums, which merges any two that are siblings in a binary tree.

    `borrowed` lists the subtrees whose accumulators are task inputs, which must not be modified.
    """

    merge: Callable[..., None]
    subtotals: Subtotals
    borrowed: set[tuple[int, int]]

    def add(self, start: int, size: int, state: object, is_borrowed: bool = False) -> None:
        while True:
            with _SUBTOTALS_LOCK:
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

    def drain_into(self, total: object) -> object:
        """Merge all partial sums, in order, into `total` (which may be None), and return it."""
        for node in sorted(self.subtotals):
            if total is None:
                total = self.subtotals.pop(node)
            else:
                self.merge(total, self.subtotals.pop(node))
        return total


@dataclass(frozen=True)
class Lanes:
    """A group of lanes (contiguous row ranges) whose accumulators merge in one binary tree."""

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
        """Return a span that yields a block stream and row range for each lane in `run`."""
        ends = [(rows.start, rows.stop) for rows in map(self.rows, run)]
        spans = [self.source.span(*each, self.plan.tile_rows) for each in ends]
        return Span.combine(partial(_with_rows, ends), spans)


def _with_rows(ends: list[tuple[int, int]], *streams: Iterator[Block]) -> Iterator[_Lane]:
    return zip(streams, ends, strict=True)


def accumulate_lanes(
    read: Callable[..., Iterator[_Lane]],
    run: range,
    n_threads: int,
    job: PassInputs,
    earlier: Subtotals | None,
    *inputs: object,
) -> Subtotals:
    """Accumulate the lanes in `run` on a worker's threads, adding to the `earlier` partial sums."""
    total = Sum(job.reduction.merge, {}, set())
    total.update(earlier or {}, job.repeats)
    _ = job.placed  # copy the weights to the device before threads race to do so
    context = copy_context()  # so that Dask's get_worker() works in the threads

    def add_lane(index: int, lane: _Lane) -> None:
        blocks, (start, stop) = lane
        total.add(
            index, 1, context.copy().run(accumulate_rows, lambda: blocks, start, stop, job, None)
        )

    with _mapping(min(n_threads, len(run)), n_threads) as each:
        list(each(add_lane, run, read(*inputs)))
    return total.subtotals


def merge_subtotals(job: PassInputs, *parts: Subtotals) -> Subtotals:
    total = Sum(job.reduction.merge, {}, set())
    for part in parts:
        total.update(part, job.repeats)
    return total.subtotals


@contextmanager
def _mapping(n_needed: int, n_allowed: int) -> Iterator[Callable[..., Iterator[object]]]:
    """Yield a `map` function that runs on a thread pool, reusing the worker's if possible."""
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
