"""Where calls run: on this process's threads, unless there is a cluster."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count
from typing import Any

import dask.base
import dask.local
import dask.threaded
import distributed
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef
from distributed.system import MEMORY_LIMIT

from delm.data.dataset import Dataset
from delm.data.spans import Value
from delm.engine.calls import Advance, Call, Process, dependencies_first, unwatched
from delm.engine.cluster import Cluster
from delm.engine.plan import Plan
from delm.engine.subtotals import Lanes, Sum
from delm.engine.tasks import chain, with_spans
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
    """The device of this process. On a cluster only the workers need have the chosen one."""
    device = chosen_device()
    return HOST if device == HOST or _current_client() is not None else device


def _current_client() -> distributed.Client | None:
    """The client that Dask would use; none inside a task, where waiting on others can deadlock."""
    client = None if is_on_worker() else getattr(dask.base.get_scheduler(), "__self__", None)
    return client if isinstance(client, distributed.Client) else None


def current_executor() -> "Threads | Cluster":
    if (client := _current_client()) is not None:
        return Cluster(client)
    return Threads(None if is_on_worker() else dask.base.get_scheduler())


def _calls_needed(call: Call) -> list[Call]:
    return [item for item in call.inputs if isinstance(item, Call) and item.kept is None]


class _Fetching:
    """Fetches a block of a persisted array when it is due. Dask would take a future for a key."""

    def __init__(self, future: distributed.Future) -> None:
        self._future = future

    def __call__(self) -> Any:
        return self._future.result()


class Threads:
    """Dask's local schedulers. A task runs once, so it may change its inputs."""

    repeats_tasks = False

    def __init__(self, scheduler: Callable[..., Any] | None) -> None:
        self.processes = [driver()]
        self.n_threads, self._scheduler = self.processes[0].threads, scheduler

    def fold(self, job: Value, lanes: Lanes, stage: range, total: Sum, advance: Advance) -> None:
        """Add some lanes to `total`, as many at a time as there are threads."""
        plan, source = lanes.plan, Dataset(lanes.source)
        for at in slices(len(stage), plan.threads(self.processes[0])):
            segments = with_spans(
                source, [lanes.segments[lane] for lane in stage[at]], plan.tile_rows
            )
            states = self.run(
                [chain(job, Value(None), *each) for each in zip(segments, count())], advance
            )
            for lane in stage[at]:
                total.add(lane, 1, states.pop(0))

    def homes(self, plan: Plan) -> list[int]:
        return [lane % plan.threads(self.processes[0]) for lane in range(len(plan.lanes))]

    def run(self, wanted: Sequence[Call], advance: Advance = unwatched) -> list[Any]:
        calls = dependencies_first(wanted, _calls_needed)
        keys = {call: (call.name, i) for i, call in enumerate(calls)}

        def argument(item: Value | Call | distributed.Future) -> Any:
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

    def keep(self, wanted: Sequence[Call], advance: Advance = unwatched) -> None:
        for call, result in zip(wanted, self.run(wanted, advance), strict=True):
            call.kept, call.inputs = result, ()

    def persist(self, graph: dict[Any, Any], keys: list[Any]) -> list[Any]:
        fetching = {f.key: Task(f.key, _Fetching(f)) for f in distributed.futures_of(graph)}
        return list((self._scheduler or dask.threaded.get)(graph | fetching, keys))

    def results(self, function: Callable[[Any], Any], persisted: list[Any]) -> list[Any]:
        return list(map(function, persisted))

    def await_futures(self, futures: list[Any]) -> None:
        """Wait for a persisted array. A task gives up its thread meanwhile, which that may need."""
        if unfinished := [future for future in futures if not future.done()]:
            with distributed.worker_client() if is_on_worker() else nullcontext():
                distributed.wait(unfinished)

    def everywhere(self, function: Callable[[], Any]) -> list[Any]:
        return [function()]
