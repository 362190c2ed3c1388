"""The engine, which accumulates a statistic over every row, on threads or on a Dask cluster."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from functools import partial
from math import prod
from typing import Any, Generic, Self, TypeVar, cast

import dask.array as da
import numpy as np
import zarr
from dask.system import CPU_COUNT

from delm.data.columns import Column, MemoryColumn
from delm.data.dataset import Block, Dataset
from delm.data.secrets import hiding_secrets
from delm.data.spans import Value
from delm.data.zarr_arrays import (
    ZarrColumn,
    for_reading,
    is_reachable,
    unreachable_error,
)
from delm.engine.blas import blas_threads, users_blas_threads
from delm.engine.calls import Advance, Call, Process
from delm.engine.dask_arrays import DaskColumn, underlying_zarr
from delm.engine.executors import Threads, chosen_device, current_executor, driver, driver_device
from delm.engine.journal import Journal
from delm.engine.partitioning import Partitioning
from delm.engine.plan import Cost, Plan, make_plan, require_memory
from delm.engine.progress import Verbosity, progress_bar
from delm.engine.scratch import Scratch
from delm.engine.staging import staged_array
from delm.engine.subtotals import Lanes, Sum
from delm.engine.tasks import KeptLane, PassInputs, identity, merge_tree
from delm.engine.watching import Watch, log
from delm.maths.devices import HOST
from delm.settings import current_settings

State = TypeVar("State")


class Reduction(ABC, Generic[State]):
    """A statistic accumulated over rows. `accumulate` adds a block to a state, in place.

    If the reduction is also `Portable`, its state and its blocks are on the chosen device.
    """

    @abstractmethod
    def cost(self, width: int, itemsize: int) -> Cost:
        """Estimate the memory and arithmetic for `width` columns of `itemsize` bytes each."""

    @abstractmethod
    def start(self) -> State: ...

    @abstractmethod
    def accumulate(self, state: State, block: Block) -> None: ...

    def merge(self, state: Any, other: State) -> None:
        """Add the accumulator `other` to `state` in place. Merge order is not row order."""
        state.merge(other)


class Resumable(Reduction[State]):
    """A reduction whose accumulator can be saved in a checkpoint and restored from it."""

    @abstractmethod
    def stored(self, state: State) -> object: ...

    @abstractmethod
    def restored(self, stored: Any) -> State: ...


class Engine:
    """Runs a job's passes over the data, and tracks its memory. Leaving `with` frees its caches.

    How rows are split is fixed at the start, so workers that come and go affect only the speed.
    """

    def __init__(self, verbose: Verbosity = "auto") -> None:
        self.verbose = verbose
        self.executor = current_executor()
        self.driver = driver()
        self.device = chosen_device()
        self.driver_device = driver_device()
        self.journal, self.watch = Journal(), Watch()
        self.partitioning = self._own_partitioning = Partitioning(
            tuple(self.executor.processes),
            self.executor.repeats_tasks,
            self.device.is_accelerator,
            not self.is_local,
        )
        self.cached_bytes = self._held_bytes = self._n_rows_read = 0
        self._most_blas_threads = current_settings().threads or users_blas_threads()
        self._cleanup = ExitStack()
        self.scratch = Scratch(self.executor)

    def __enter__(self) -> Self:
        self._cleanup.enter_context(hiding_secrets())
        self._cleanup.callback(self.scratch.remove)
        self._cleanup.enter_context(blas_threads(current_settings().threads))
        self._cleanup.enter_context(self.driver_device.threads(current_settings().threads))
        self._cleanup.enter_context(self.driver_device.computing())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)

    @property
    def is_local(self) -> bool:
        return isinstance(self.executor, Threads)

    @property
    def processes(self) -> tuple[Process, ...]:
        return self.partitioning.processes

    def hold(self, n_bytes: int) -> None:
        """Record that this process keeps `n_bytes` in memory for the rest of the job."""
        self._held_bytes += n_bytes

    def require(
        self, n_bytes: int, what: str, remedy: str = "Use fewer units, or more memory."
    ) -> None:
        """Raise `MemoryError` if this process lacks room for `n_bytes` beside what it holds."""
        require_memory(n_bytes + self._held_bytes, self.driver.memory, what, remedy)

    def first_rows(self, column: Column, count: int) -> np.ndarray:
        span = column.span(0, min(count, column.shape[0]))
        return np.concatenate(
            self.executor.run([Call(partial(_listed, span.read), span.inputs)])[0]
        )

    def reserve(self, n_bytes: int) -> None:
        """Record that a cache takes `n_bytes` in each process, leaving less for later passes."""
        self.cached_bytes += n_bytes

    def column(self, array: object, name: str) -> Column:
        """Wrap a zarr, Dask or in-memory array in a reader that tasks use to get row ranges."""
        stored = underlying_zarr(array) if isinstance(array, da.Array) else None
        if stored is not None:
            array = stored
        if isinstance(array, zarr.Array):
            self._require_reachable(array, name)
            return ZarrColumn(array)
        if not isinstance(array, da.Array):
            return MemoryColumn(array)
        column = DaskColumn(array, name, self.executor)
        for stored in column.stores:
            self._require_reachable(stored, name)
        return column if column.row_local else self.column(self.computed(column.array), name)

    def _require_reachable(self, array: zarr.Array, name: str) -> None:
        ask = partial(is_reachable, for_reading(array))
        if not self.is_local and not all(self.executor.everywhere(ask)):
            raise unreachable_error(array, name)

    def computed(self, array: Any) -> Any:
        """Compute a Dask array once, into scratch; or densify another array, if there is room."""
        if not isinstance(array, da.Array):
            n_bytes = prod(array.shape) * array.dtype.itemsize
            if 8 * n_bytes > self.driver.memory:
                return array
            self.hold(n_bytes)
            return array.toarray()
        return staged_array(self.scratch, array)

    def plan(self, dataset: Dataset, cost: Cost, **options: Any) -> Plan:
        taken = self.cached_bytes + self._held_bytes * self.is_local
        plan = make_plan(dataset, cost, taken_bytes=taken, **vars(self.partitioning), **options)
        if self.partitioning is not self._own_partitioning:
            require_memory(
                plan.lane_bytes,
                self._own_partitioning.memory,
                "One task, at the size chosen when the checkpoint began,",
                "Resume with as much memory as then, or start again.",
            )
        return plan

    def reduce(
        self,
        dataset: Dataset,
        reduction: Reduction[State],
        label: str | None,
        saves: bool = True,
        stays: bool = False,
        **options: Any,
    ) -> State:
        """Accumulate `reduction` over all the rows in one pass, in a reproducible order.

        A checkpoint identifies passes by their sequence, so use `saves=False` for a pass that is
        made only on demand. The result is in NumPy, unless `stays` leaves it on this process's
        device. `label` names the progress bar, and `options` go to `make_plan`.
        """
        may_save = saves and self.journal.is_kept
        saved = reduction if may_save and isinstance(reduction, Resumable) else None
        cost = reduction.cost(dataset.width, dataset.dtype.itemsize)
        plan = self.plan(dataset, cost, is_saved=saved is not None, **options)
        job = self._job(dataset, reduction)
        with self.running(plan, label) as advance:
            total = self._pass(dataset, job, plan, saved, advance)
        return cast(State, HOST.put(total) if job.value.stays_on_device and not stays else total)

    def _pass(
        self,
        dataset: Dataset,
        job: Value,
        plan: Plan,
        saved: Resumable | None,
        advance: Advance,
    ) -> object:
        """Run a planned pass stage by stage, checkpointing after each, and resuming if saved."""
        trees = [Lanes(plan, each, dataset.source) for each in plan.trees]
        saved = saved if plan.is_long else None
        name = self.journal.next_pass() if saved else ""
        total, n_done, part = None, 0, Sum(job.value.reduction.merge, {}, set())
        entry = self.journal.load(name) if saved else None
        if entry and entry["cuts"] == plan.cuts:  # another release may split rows differently
            n_done = entry.get("n_done", 0)
            total = self._restored(job, entry["state"]) if n_done else None
            for start, size, state in entry.get("subtotals", ()):
                part.add(start, size, self._restored(job, state))
            advance(sum(lanes.count_rows(range(len(lanes))) for lanes in trees[:n_done]))
        if n_done < len(trees):
            advance(trees[n_done].count_rows(range(part.n_lanes)))
        while n_done < len(trees):
            lanes, size = trees[n_done], plan.stage_lanes(self.executor.n_threads)
            stage = range(part.n_lanes, min(len(lanes), (part.n_lanes // size + 1) * size))
            self.executor.accumulate(job, lanes, stage, part, advance)
            if stage.stop == len(lanes):
                total, n_done = part.drain_into(total), n_done + 1
            if saved:
                nodes = [[*node, saved.stored(each)] for node, each in part.subtotals.items()]
                entry = {"cuts": plan.cuts, "n_done": n_done, "subtotals": nodes}
                self.journal.save(name, entry | {"state": saved.stored(total) if n_done else None})
        return total

    def _restored(self, job: Value, stored: object) -> object:
        state = job.value.reduction.restored(stored)
        return self.device.put(state) if job.value.stays_on_device else state

    def reduce_each(
        self, dataset: Dataset, reductions: list[tuple[Resumable, int]], label: str | None
    ) -> list[Call]:
        """Run several (reduction, worker) pairs in parallel, leaving results on those workers.

        Each accumulator stays on its worker throughout, and is checkpointed separately.
        """
        costs = (each.cost(dataset.width, dataset.dtype.itemsize) for each, _ in reductions)
        n_threads = sum(process.threads for process in self.processes)
        plan = self.plan(
            dataset,
            Cost(*map(max, zip(*map(astuple, costs), strict=True))),
            most_lanes=max(1, n_threads // len(reductions)),
            is_saved=self.journal.is_kept,
        )
        jobs = [self._job(dataset, reduction) for reduction, _ in reductions]
        with (
            self.journal.part() as name,
            progress_bar(self.verbose, label, plan.n_rows * len(jobs)) as bar,
        ):
            lanes = [
                [
                    KeptLane(job, worker + i, segments, self.journal, f"{name}.{k}-{i}")
                    for i, segments in enumerate(plan.lanes)
                ]
                for k, (job, (_, worker)) in enumerate(zip(jobs, reductions, strict=True))
            ]
            running = [lane for group in lanes for lane in group]
            bar.update(sum(lane.n_rows_done for lane in running))
            while running := [lane for lane in running if lane.segments_left]:
                spent = [lane.extend(dataset.source, plan) for lane in running]
                self.executor.keep([lane.state for lane in running], bar.update)
                for lane, before in zip(running, spent, strict=True):
                    before.kept = None
                    if self.journal.is_kept:
                        lane.save(self.fetch(lane.state))
        states = [[lane.state for lane in group] for group in lanes]
        results = [merge_tree(job, group) for job, group in zip(jobs, states, strict=True)]
        self.executor.keep([result for result in results if result.kept is None])
        for state in {state for group in states for state in group} - set(results):
            state.kept = None
        return results

    def fetch(self, call: Call) -> Any:
        """Copy the result of `call` from the worker that holds it to this process."""
        return self.executor.run([Call(identity, [call], "fetch", call.lane)])[0]

    def _job(self, dataset: Dataset, reduction: Reduction) -> Value:
        job = PassInputs(dataset.steps, reduction, self.device, self.executor.repeats_tasks)
        if self.is_local:
            _ = job.placed  # copy the weights to the device before threads race to do so
        return Value(job)

    def threads_each(self, n_lanes: int) -> int:
        """Return how many threads each of a pass's lanes may use, to fill the idle cores."""
        n_spare = self.driver.threads // n_lanes if self.is_local else 1
        return max(1, min(n_spare, self._most_blas_threads, CPU_COUNT))

    @contextmanager
    def running(self, plan: Plan, label: str | None) -> Iterator[Advance]:
        """Set the BLAS threads for a pass, and yield a function to advance its progress bar."""
        n_threads = 1 if plan.is_light else self.threads_each(len(plan.lanes))
        pace = self.pace()
        with (
            blas_threads(n_threads),
            self.driver_device.threads(n_threads),
            progress_bar(self.verbose, label, plan.n_rows) as bar,
        ):
            yield bar.update
        self._n_rows_read += plan.n_rows
        if label:
            log.info("%s: %s", label, pace())

    def pace(self) -> Callable[[], str]:
        """Start a timer, and return a function that describes the rows per second since then."""
        began, n_before = time.monotonic(), self._n_rows_read

        def describe() -> str:
            n_rows, seconds = self._n_rows_read - n_before, max(time.monotonic() - began, 1e-9)
            rate = f"{n_rows:,} rows in {seconds:.1f} s, {n_rows / seconds:,.0f} a second"
            return f"{rate}, on {len(self.executor.processes)} process(es)"

        return describe


def _listed(read: Callable[..., Iterator[np.ndarray]], *inputs: object) -> list[np.ndarray]:
    return list(read(*inputs))
