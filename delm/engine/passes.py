"""The reduce verb: fold every block of a dataset into a state, wherever Dask runs."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib import import_module
from typing import Any, Generic, Self, TypeVar, cast

import dask.array as da
import zarr
from dask.system import CPU_COUNT
from threadpoolctl import ThreadpoolController

from delm.engine.calls import Advance, Call, Process, Span, Value
from delm.engine.columns import Column, MemoryColumn, to_numpy
from delm.engine.dask_arrays import DaskColumn, underlying_zarr
from delm.engine.dataset import Block, Dataset, Step, prepare
from delm.engine.executors import Threads, chosen_device, current_executor, driver, driver_device
from delm.engine.journal import Journal
from delm.engine.plan import Cost, Plan, make_plan, require_memory
from delm.engine.progress import Verbosity, progress_bar
from delm.engine.scratch import Scratch
from delm.engine.settings import current_settings
from delm.engine.zarr_arrays import ZarrColumn, create_array, for_reading, is_reachable, open_store
from delm.maths.devices import (
    HOST,
    Device,
    Portable,
)

State = TypeVar("State")
_Link = tuple[int, int, Span]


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
        """Add the rows of `other`. Lanes merge in a fixed order, but not in that of their rows."""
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


class Engine:
    """One job's view of its resources. Leaving its `with` block frees all that it cached.

    The workers are counted once, so that every pass of a job is cut the same way.
    """

    def __init__(self, verbose: Verbosity = "auto") -> None:
        self.verbose = verbose
        self.executor = current_executor()
        self.driver, self.device, self.driver_device = driver(), chosen_device(), driver_device()
        self._is_accelerated = self.device.is_accelerator
        self.journal = Journal()
        self.processes, self._copies_state = self.executor.processes, self.executor.repeats_tasks
        self.cached_bytes = 0
        self._cleanup = ExitStack()
        self.scratch = Scratch(self.executor)

    def __enter__(self) -> Self:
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
    def layout(self) -> dict[str, Any]:
        """All that a plan takes from the machines. A resumed job sets its first run's."""
        processes = [[process.threads, process.memory] for process in self.processes]
        return {
            "processes": processes,
            "copies_state": self._copies_state,
            "is_accelerated": self._is_accelerated,
        }

    @layout.setter
    def layout(self, layout: dict[str, Any]) -> None:
        self.processes = [Process(*process) for process in layout["processes"]]
        self._copies_state = layout["copies_state"]
        self._is_accelerated = layout.get("is_accelerated", False)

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
        return column if column.row_local else self._staged(column.array, name)

    def _require_reachable(self, array: zarr.Array, name: str) -> None:
        ask = partial(is_reachable, for_reading(array))
        if not self.is_local and not all(self.executor.everywhere(ask)):
            raise FileNotFoundError(
                f"Not every worker can read {name}, at {array.store_path}. Put it in a shared "
                "folder or at a URL."
            )

    def _staged(self, array: da.Array, name: str) -> Column:
        """Let the scheduler compute, once, an array whose blocks depend on many others."""
        if not self.is_local and not self.scratch.is_shared:
            return DaskColumn(array.persist(), name, self.executor)
        store = open_store(self.scratch.new_url())
        target = create_array(store, "", array.shape, array.dtype, max(1, *array.chunks[0]))
        # Each task must write whole chunks: two that shared one would lose each other's rows.
        array.map_blocks(to_numpy, dtype=array.dtype).rechunk(target.chunks).store(
            target, lock=False
        )
        return ZarrColumn(target)

    def plan(self, dataset: Dataset, cost: Cost, **options: Any) -> Plan:
        processes = [replace(p, memory=p.memory - self.cached_bytes) for p in self.processes]
        options |= {"copies_state": self._copies_state, "is_accelerated": self._is_accelerated}
        plan = make_plan(dataset, cost, processes, **options)
        if self.processes is not self.executor.processes:
            require_memory(
                plan.lane_bytes,
                min(process.memory for process in self.executor.processes),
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
        """One pass. Each lane folds its links in order, and the lanes merge up a fixed tree.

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
        stages, job = plan.stages, self._job(dataset, reduction)
        total: Any = None
        n_done, saved = 0, saved if stages[1:] else None
        # An entry that another release cut differently is of no use.
        cuts = [links[-1][1] for links in stages[0] if links] + [len(stages)]
        name = self.journal.next_pass() if saved else ""
        if saved and (entry := self.journal.load(name)) and entry["cuts"] == cuts:
            total, n_done = saved.restored(entry["state"]), entry["n_done"]
            total = self.device.put(total) if job.value.stays else total
        with self.running(plan, label) as advance:
            advance(sum(b - a for stage in stages[:n_done] for links in stage for a, b in links))
            for i, lanes in enumerate(stages[n_done:], n_done):
                calls = self._calls(job, _links(dataset, lanes, plan.tile_rows))
                for j, state in enumerate(self.executor.run(calls, advance)):
                    if i or j:
                        reduction.merge(total, state)
                    else:
                        total = state
                del state
                if saved:
                    entry = {"cuts": cuts, "n_done": i + 1}
                    self.journal.save(name, entry | {"state": saved.stored(total)})
        return cast(State, HOST.put(total) if job.value.stays and not stays else total)

    def reduce_each(
        self, dataset: Dataset, reductions: list[tuple[Reduction[Any], int]], label: str | None
    ) -> list[Call]:
        """Side by side, a pass for each (reduction, worker). The results stay on those workers."""
        if not reductions:
            return []
        cost = reductions[-1][0].cost(dataset.width, dataset.dtype.itemsize)
        n_threads = sum(process.threads for process in self.processes)
        plan = self.plan(dataset, cost, most_lanes=max(1, n_threads // len(reductions)))
        lanes, results = _links(dataset, plan.lanes, plan.tile_rows), []
        for reduction, worker in reductions:
            job = self._job(dataset, reduction)
            results += _tree(job, self._calls(job, lanes, worker), 1)
        with progress_bar(self.verbose, label, plan.n_rows * len(results)) as bar:
            self.executor.keep(results, bar.update)
        return results

    def _job(self, dataset: Dataset, reduction: Reduction[Any]) -> Value:
        job = _Job(dataset.steps, reduction, self.device, self.executor.repeats_tasks)
        if self.is_local:
            _ = job.placed  # now, or every lane would race to copy the weights
        return Value(job)

    def _calls(self, job: Value, lanes: list[list[_Link]], first_lane: int = 0) -> list[Call]:
        """One or two, whose results merge into that of these lanes."""
        name = type(job.value.reduction).__name__.lower()
        by_process: dict[int, list[Call]] = {}
        for lane, links in enumerate(lanes, first_lane):
            state: Any = Value(None)
            for start, stop, span in links:
                fold = partial(_fold, span.read, start, stop)
                state = Call(fold, [job, state, *span.inputs], name, lane, start, stop - start)
            if links:
                by_process.setdefault(lane % len(self.processes), []).append(state)
        # Lanes that share a worker merge before anything is sent.
        return _tree(job, [_tree(job, states, 1)[0] for states in by_process.values()], 2)

    @contextmanager
    def running(self, plan: Plan, label: str | None) -> Iterator[Advance]:
        """Sets the threads for a pass, and gives the function that moves its progress bar."""
        spare_threads = self.is_local and not plan.is_light
        n_threads = max(1, self.driver.threads // len(plan.lanes)) if spare_threads else 1
        with (
            blas_threads(n_threads),
            self.driver_device.threads(n_threads),
            progress_bar(self.verbose, label, plan.n_rows) as bar,
        ):
            yield bar.update


@dataclass
class _Job:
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


def _links(
    dataset: Dataset, lanes: list[list[tuple[int, int]]], tile_rows: int
) -> list[list[_Link]]:
    return [[(a, b, dataset.source.span(a, b, tile_rows)) for a, b in links] for links in lanes]


def _fold(
    read: Callable[..., Iterator[Block]], start: int, stop: int, job: _Job, state: Any, *inputs: Any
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


def _merge(job: _Job, state: Any, other: Any) -> Any:
    state = job.own(state)
    job.reduction.merge(state, other)
    return state


def _tree(job: Value, states: list[Call], n_roots: int) -> list[Call]:
    while len(states) > n_roots:
        pairs = [states[i : i + 2] for i in range(0, len(states), 2)]
        states = [
            Call(_merge, [job, *pair], "merge", pair[0].lane) if pair[1:] else pair[0]
            for pair in pairs
        ]
    return states
