"""The reduce verb: fold every block of a dataset into a state, wherever Dask runs."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import astuple
from functools import cache, partial
from importlib import import_module
from math import prod
from typing import Any, Generic, Self, TypeVar, cast

import dask.array as da
import numpy as np
import zarr
from dask.system import CPU_COUNT
from threadpoolctl import ThreadpoolController

from delm.data.columns import Column, MemoryColumn
from delm.data.dataset import Block, Dataset
from delm.data.secrets import hiding_secrets
from delm.data.spans import Value
from delm.data.zarr_arrays import (
    ZarrColumn,
    for_reading,
    is_reachable,
    out_of_reach,
)
from delm.engine.calls import Advance, Call, Process
from delm.engine.dask_arrays import DaskColumn, underlying_zarr
from delm.engine.executors import Threads, chosen_device, current_executor, driver, driver_device
from delm.engine.journal import Journal
from delm.engine.partitioning import Partitioning
from delm.engine.plan import Cost, Plan, require_memory
from delm.engine.progress import Verbosity, progress_bar
from delm.engine.scratch import Scratch
from delm.engine.staging import staged_array
from delm.engine.subtotals import Lanes, Sum
from delm.engine.tasks import KeptLane, SharedPart, same, tree
from delm.engine.watching import Watch, log
from delm.maths.devices import HOST
from delm.settings import current_settings

State = TypeVar("State")


class Reduction(ABC, Generic[State]):
    """Something summed over rows. `fold` and `merge` change `state` in place.

    One that is also `Portable` folds on the chosen device, where its state and its blocks then are.
    """

    @abstractmethod
    def cost(self, width: int, itemsize: int) -> Cost:
        """What it needs for blocks whose X has this width and precision."""

    @abstractmethod
    def start(self) -> State: ...

    @abstractmethod
    def fold(self, state: State, block: Block) -> None: ...

    def merge(self, state: Any, other: State) -> None:
        """Add the rows of `other`. Lanes merge in a fixed order, which may not be their rows'."""
        state.merge(other)


class Resumable(Reduction[State]):
    """A reduction whose state a checkpoint can hold."""

    @abstractmethod
    def stored(self, state: State) -> Any: ...

    @abstractmethod
    def restored(self, stored: Any) -> State: ...


@cache
def _thread_pools() -> ThreadpoolController:
    import_module("scipy.linalg")  # it has a BLAS of its own, which must be loaded to be found
    return ThreadpoolController()


def blas_threads(count: int | None) -> AbstractContextManager[Any]:
    """Limit BLAS in the whole process. Use it around tasks, never inside one."""
    # Some builds of OpenBLAS crash if they are given more threads than there are cores.
    return _thread_pools().limit(limits=count and min(count, CPU_COUNT), user_api="blas")


def count_blas_threads() -> int:
    pools = _thread_pools().select(user_api="blas").info()
    return int(min((pool["num_threads"] for pool in pools), default=CPU_COUNT))


class Engine:
    """One job's view of its resources. Leaving its `with` block frees all that it cached.

    The partitioning is fixed at the start, so workers that come and go change only the time.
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
        self._most_blas_threads = CPU_COUNT
        self._cleanup = ExitStack()
        self.scratch = Scratch(self.executor)

    def __enter__(self) -> Self:
        self._cleanup.enter_context(hiding_secrets())
        self._cleanup.callback(self.scratch.remove)
        self._cleanup.enter_context(blas_threads(current_settings().threads))
        # Whoever has limited BLAS, as joblib does in its workers, has other uses for the cores.
        self._most_blas_threads = count_blas_threads()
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
        """Count bytes that the driver keeps for the rest of the job."""
        self._held_bytes += n_bytes

    def require(
        self, n_bytes: int, what: str, remedy: str = "Use fewer units, or more memory."
    ) -> None:
        """Refuse work that the driver's memory cannot take, beside what it holds."""
        require_memory(n_bytes + self._held_bytes, self.driver.memory, what, remedy)

    def first_rows(self, column: Column, count: int) -> np.ndarray:
        span = column.span(0, min(count, column.shape[0]))
        return np.concatenate(
            self.executor.run([Call(partial(_listed, span.read), span.inputs)])[0]
        )

    def reserve(self, n_bytes: int) -> None:
        """Count bytes that a cache holds in each process against what passes may use."""
        self.cached_bytes += n_bytes

    def column(self, array: Any, name: str) -> Column:
        """Open what `inputs.as_array` returned."""
        if isinstance(array, da.Array) and (stored := underlying_zarr(array)) is not None:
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
            raise out_of_reach(array, name)

    def computed(self, array: Any) -> Any:
        """Compute a lazy array once, into scratch. Expand a packed one, if memory has room."""
        if not isinstance(array, da.Array):
            if 8 * (n_bytes := prod(array.shape) * array.dtype.itemsize) > self.driver.memory:
                return array
            self.hold(n_bytes)
            return array.toarray()
        return staged_array(self.scratch, array)

    def plan(self, dataset: Dataset, cost: Cost, **options: Any) -> Plan:
        taken = self.cached_bytes + self._held_bytes * self.is_local
        plan = self.partitioning.plan(dataset, cost, taken, **options)
        if self.partitioning is not self._own_partitioning:
            require_memory(
                plan.lane_bytes,
                self._own_partitioning.memory,
                "One task, cut as it was when the checkpoint began,",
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
        """Make one pass. Each lane is folded in order, and the lanes merge up a fixed tree.

        A checkpoint knows a pass by its place in the work, so one that is made on demand must not
        be among those that it `saves`. The result is in NumPy, unless it `stays` on the driver's
        device.
        """
        saved = (
            reduction
            if saves and self.journal.is_kept and isinstance(reduction, Resumable)
            else None
        )
        cost = reduction.cost(dataset.width, dataset.dtype.itemsize)
        plan = self.plan(dataset, cost, is_saved=saved is not None, **options)
        job = self._job(dataset, reduction)
        with self.running(plan, label) as advance:
            total = self._pass(dataset, job, plan, saved, advance)
        return cast(State, HOST.put(total) if job.value.stays and not stays else total)

    def _pass(
        self,
        dataset: Dataset,
        job: Value,
        plan: Plan,
        saved: Resumable[Any] | None,
        advance: Advance,
    ) -> Any:
        """Fold the plan's trees in turn, each in stages that the workers of the moment can take."""
        trees, merge = (
            [Lanes(plan, each, dataset.source) for each in plan.trees],
            job.value.reduction.merge,
        )
        saved = saved if plan.is_long else None
        name = self.journal.next_pass() if saved else ""
        total, n_done, part = None, 0, Sum(merge, {}, set())
        # An entry that another release cut differently is of no use.
        if saved and (entry := self.journal.load(name)) and entry["cuts"] == plan.cuts:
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
            self.executor.fold(job, lanes, stage, part, advance)
            if stage.stop == len(lanes):
                total, n_done = part.emptied_into(total), n_done + 1
            if saved:
                nodes = [[*node, saved.stored(each)] for node, each in part.subtotals.items()]
                entry = {"cuts": plan.cuts, "n_done": n_done, "subtotals": nodes}
                self.journal.save(name, entry | {"state": saved.stored(total) if n_done else None})
        return total

    def _restored(self, job: Value, stored: Any) -> Any:
        state = job.value.reduction.restored(stored)
        return self.device.put(state) if job.value.stays else state

    def reduce_each(
        self, dataset: Dataset, reductions: list[tuple[Resumable[Any], int]], label: str | None
    ) -> list[Call]:
        """Side by side, a pass for each (reduction, worker). The results stay on those workers.

        Each lane carries its state from stage to stage, and a checkpoint saves them one by one.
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
                spent = [lane.extend(dataset, plan) for lane in running]
                self.executor.keep([lane.state for lane in running], bar.update)
                for lane, before in zip(running, spent, strict=True):
                    before.kept = None
                    if self.journal.is_kept:
                        lane.save(self.fetch(lane.state))
        states = [[lane.state for lane in group] for group in lanes]
        results = [tree(job, group, 1)[0] for job, group in zip(jobs, states, strict=True)]
        self.executor.keep([result for result in results if result.kept is None])
        for state in {state for group in states for state in group} - set(results):
            state.kept = None
        return results

    def fetch(self, call: Call) -> Any:
        """Copy a result that a worker keeps to the driver."""
        return self.executor.run([Call(same, [call], "fetch", call.lane)])[0]

    def _job(self, dataset: Dataset, reduction: Reduction[Any]) -> Value:
        job = SharedPart(dataset.steps, reduction, self.device, self.executor.repeats_tasks)
        if self.is_local:
            _ = job.placed  # now, or every lane would race to copy the weights
        return Value(job)

    @contextmanager
    def running(self, plan: Plan, label: str | None) -> Iterator[Advance]:
        """Sets the threads for a pass, and gives the function that moves its progress bar."""
        spare_threads = self.is_local and not plan.is_light
        n_threads = max(1, self.driver.threads // len(plan.lanes)) if spare_threads else 1
        pace = self.pace()
        with (
            blas_threads(min(n_threads, self._most_blas_threads)),
            self.driver_device.threads(n_threads),
            progress_bar(self.verbose, label, plan.n_rows) as bar,
        ):
            yield bar.update
        self._n_rows_read += plan.n_rows
        if label:
            log.info("%s: %s", label, pace())

    def pace(self) -> Callable[[], str]:
        """Give the function that says how fast the passes from now on have gone."""
        began, n_before = time.monotonic(), self._n_rows_read

        def said() -> str:
            n_rows, seconds = self._n_rows_read - n_before, max(time.monotonic() - began, 1e-9)
            rate = f"{n_rows:,} rows in {seconds:.1f} s, {n_rows / seconds:,.0f} a second"
            return f"{rate}, on {len(self.executor.processes)} process(es)"

        return said


def _listed(read: Callable[..., Iterator[Any]], *inputs: Any) -> list[Any]:
    return list(read(*inputs))
