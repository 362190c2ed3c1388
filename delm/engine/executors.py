"""Choosing where tasks run: on a Dask cluster if there is one, or else on local threads.

The *driver* is the process that called delm, as opposed to a cluster's workers.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import dask.base
import dask.local
import dask.threaded
import distributed
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed.system import MEMORY_LIMIT

from delm.data.spans import Value
from delm.engine.calls import Advance, Call, Graph, Process, T, dependencies_first, no_progress
from delm.engine.cluster import Cluster
from delm.engine.plan import Plan
from delm.engine.subtotals import Lanes, Sum
from delm.engine.tasks import chain_tasks
from delm.maths.devices import HOST, Device
from delm.maths.workspace import slices
from delm.settings import USABLE_SHARE, current_settings, is_on_worker


def driver() -> Process:
    settings = current_settings()
    memory = settings.memory_limit or int(USABLE_SHARE * MEMORY_LIMIT)
    if card := driver_device().capacity():
        memory = min(memory, int(USABLE_SHARE * card[1]))
    return Process(settings.threads or CPU_COUNT, memory)


def chosen_device() -> Device:
    return current_settings().device or HOST


def driver_device() -> Device:
    """Return the device for this process: the CPU on a cluster, where only workers use GPUs."""
    device = chosen_device()
    return HOST if device == HOST or _current_client() is not None else device


def _current_client() -> distributed.Client | None:
    """Return Dask's current client, or None inside a task, where waiting could deadlock."""
    client = None if is_on_worker() else getattr(dask.base.get_scheduler(), "__self__", None)
    return client if isinstance(client, distributed.Client) else None


def current_executor() -> "Threads | Cluster":
    if (client := _current_client()) is not None:
        return Cluster(client)
    return Threads(None if is_on_worker() else dask.base.get_scheduler())


def _calls_needed(call: Call) -> list[Call]:
    return [item for item in call.inputs if isinstance(item, Call) and item.kept is None]


class _Fetching:
    """A callable that fetches a future's result. Dask would mistake a bare future for a key."""

    def __init__(self, future: distributed.Future) -> None:
        self._future = future

    def __call__(self) -> object:
        return self._future.result()


class Threads:
    """The executor that uses Dask's local schedulers. A task runs once, so may modify inputs."""

    repeats_tasks = False

    def __init__(self, scheduler: Callable[..., Any] | None) -> None:
        self.processes = [driver()]
        self.n_threads, self._scheduler = self.processes[0].threads, scheduler

    def accumulate(
        self, job: Value, lanes: Lanes, stage: range, total: Sum, advance: Advance
    ) -> None:
        """Accumulate the rows of the lanes in `stage`, one per thread, and add to `total`."""
        plan, source = lanes.plan, lanes.source
        for at in slices(len(stage), plan.threads(self.processes[0])):
            calls = [
                chain_tasks(job, Value(None), source, lanes.segments[lane], plan.tile_rows, thread)
                for thread, lane in enumerate(stage[at])
            ]
            states = self.run(calls, advance)
            for lane in stage[at]:
                total.add(lane, 1, states.pop(0))

    def assign_lanes(self, plan: Plan) -> list[int]:
        return [lane % plan.threads(self.processes[0]) for lane in range(len(plan.lanes))]

    def run(self, wanted: Sequence[Call], advance: Advance = no_progress) -> list[Any]:
        calls = dependencies_first(wanted, _calls_needed)
        keys = {call: (call.name, i) for i, call in enumerate(calls)}

        def argument(item: Value | Call | distributed.Future) -> object:
            if isinstance(item, Value):
                return item.value
            if isinstance(item, distributed.Future):
                return Task(None, _Fetching(item))
            return TaskRef(keys[item]) if item.kept is None else item.kept

        graph = {
            key: Task(key, call.function, *map(argument, call.inputs)) for call, key in keys.items()
        }
        n_lanes = len({call.lane for call in calls})
        after_task = (None, None, None, lambda key, *_: advance(calls[key[1]].rows), None)
        arguments = graph, [keys[call] for call in wanted]
        if self._scheduler is not None or n_lanes == 1:
            get = self._scheduler or dask.local.get_sync
            return list(get(*arguments, num_workers=n_lanes, callbacks=[after_task]))
        # Our own pool, so that after a failure no task is still writing when we clean up.
        with ThreadPoolExecutor(n_lanes, "delm") as pool:
            return list(dask.threaded.get(*arguments, pool=pool, callbacks=[after_task]))

    def keep(self, wanted: Sequence[Call], advance: Advance = no_progress) -> None:
        for call, result in zip(wanted, self.run(wanted, advance), strict=True):
            call.kept, call.inputs = result, ()

    def persist(self, graph: Graph, keys: list[Key]) -> list[Any]:
        fetching = {f.key: Task(f.key, _Fetching(f)) for f in distributed.futures_of(graph)}
        return list((self._scheduler or dask.threaded.get)(graph | fetching, keys))

    def results(self, function: Callable[..., T], persisted: Sequence[object]) -> list[T]:
        return list(map(function, persisted))

    def await_futures(self, futures: list[distributed.Future]) -> None:
        """Wait for the futures. Inside a task, free the worker's thread, which they may need."""
        if unfinished := [future for future in futures if not future.done()]:
            with distributed.worker_client() if is_on_worker() else nullcontext():
                distributed.wait(unfinished)

    def everywhere(self, function: Callable[[], T]) -> list[T]:
        return [function()]
