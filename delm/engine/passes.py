"""The reduce verb: fold every block of a dataset into a state, wherever Dask runs."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any, Generic, Self, TypeVar

import dask.array as da
import zarr
from threadpoolctl import ThreadpoolController

from delm.engine.calls import Call, Value
from delm.engine.columns import Column, MemoryColumn, to_numpy
from delm.engine.dask_arrays import DaskColumn, underlying_zarr
from delm.engine.dataset import Block, Dataset, Step, prepare
from delm.engine.executors import Threads, current_executor, driver
from delm.engine.plan import Cost, Plan, make_plan
from delm.engine.progress import Verbosity, progress_bar
from delm.engine.scratch import Scratch
from delm.engine.settings import current_settings
from delm.engine.zarr_arrays import ZarrColumn, create_array, open_store

State = TypeVar("State")


class Reduction(ABC, Generic[State]):
    """Something summed over rows. `fold` and `merge` change `state` in place."""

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


@cache
def _thread_pools() -> ThreadpoolController:
    import_module("scipy.linalg")  # it has a BLAS of its own, which must be loaded to be found
    return ThreadpoolController()


def blas_threads(count: int | None) -> AbstractContextManager[Any]:
    """Limit BLAS in the whole process. Use it around tasks, never inside one."""
    return _thread_pools().limit(limits=count, user_api="blas")


class Engine:
    """One job's view of its resources. Leaving its `with` block frees all that it cached.

    The workers are counted once, so that every pass of a job is cut the same way.
    """

    def __init__(self, verbose: Verbosity = "auto") -> None:
        self.verbose = verbose
        self.executor = current_executor()
        self.driver = driver()
        self.cached_bytes = 0
        self._cleanup = ExitStack()
        self.scratch = Scratch(self.executor)

    def __enter__(self) -> Self:
        self._cleanup.callback(self.scratch.remove)
        self._cleanup.enter_context(blas_threads(current_settings().threads))
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def is_local(self) -> bool:
        return isinstance(self.executor, Threads)

    def reserve(self, n_bytes: int) -> None:
        """Count bytes that a cache holds in each process against what passes may use."""
        self.cached_bytes += n_bytes

    def column(self, array: Any, name: str) -> Column:
        """Open what `inputs.as_array` returned."""
        if isinstance(array, da.Array) and (stored := underlying_zarr(array)) is not None:
            array = stored
        if isinstance(array, zarr.Array):
            return ZarrColumn(array)
        if not isinstance(array, da.Array):
            return MemoryColumn(array)
        column = DaskColumn(array, name, self.executor)
        return column if column.row_local else self._staged(column.array, name)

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
        processes = [
            replace(process, memory=process.memory - self.cached_bytes)
            for process in self.executor.processes
        ]
        return make_plan(
            dataset, cost, processes, copies_state=self.executor.repeats_tasks, **options
        )

    def reduce(
        self, dataset: Dataset, reduction: Reduction[State], label: str | None, **options: Any
    ) -> State:
        """One pass. Each lane folds its links in order, and the lanes merge up a fixed tree."""
        plan = self.plan(dataset, reduction.cost(dataset.width, dataset.dtype.itemsize), **options)
        job = Value(_Job(dataset.steps, reduction, self.executor.repeats_tasks))
        name = type(reduction).__name__.lower()
        states = []
        for lane, links in enumerate(plan.lanes):
            state: Any = Value(None)
            for start, stop in links:
                span = dataset.source.span(start, stop, plan.tile_rows)
                inputs = [job, state, *span.inputs]
                state = Call(partial(_fold, span.read), inputs, name, lane, rows=stop - start)
            states.append(state)
        # Lanes i and i + n share one of n workers, so they merge before anything is sent.
        n_processes = len(self.executor.processes)
        states = [
            _tree(job, states[i::n_processes], 1)[0] for i in range(n_processes) if states[i:]
        ]
        first, *others = self.execute(self.executor.run, _tree(job, states, 2), plan, label)
        for other in others:
            reduction.merge(first, other)
        return first

    def execute(
        self, verb: Callable[..., Any], calls: list[Call], plan: Plan, label: str | None
    ) -> Any:
        spare_threads = self.is_local and not plan.is_light
        n_rows = sum(links[-1][1] - links[0][0] for links in plan.lanes)
        with (
            blas_threads(self.driver.threads // len(plan.lanes) if spare_threads else 1),
            progress_bar(self.verbose, label, n_rows) as bar,
        ):
            return verb(calls, bar.update)


class _Job:
    """What every task of a pass shares."""

    def __init__(self, steps: tuple[Step, ...], reduction: Reduction[Any], repeats: bool) -> None:
        self.steps, self.reduction, self._repeats = steps, reduction, repeats

    def own(self, state: Any) -> Any:
        # A task that changed its input would count rows twice if it ran again.
        return copy.deepcopy(state) if self._repeats else state


def _fold(read: Callable[..., Iterator[Block]], job: _Job, state: Any, *inputs: Any) -> Any:
    state = job.reduction.start() if state is None else job.own(state)
    for block in read(*inputs):
        if len(block := prepare(block, job.steps)):
            job.reduction.fold(state, block)
    return state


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
