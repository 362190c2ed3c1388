"""The two places where calls run: this process's threads, and a cluster's workers."""

import pickle
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
import dask.base
import dask.local
import dask.threaded
import distributed
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef
from distributed.system import MEMORY_LIMIT

from delm.engine.calls import Call, Value, dependencies_first
from delm.engine.settings import current_settings

Advance = Callable[[int], object]

# Dask pauses a worker at 80% of its limit, and an idle one already holds its imports.
_USABLE_SHARE = 0.8
_IDLE_WORKER_BYTES = 200_000_000
_INLINE_BYTES = 500_000
_ATTEMPTS = 10


@dataclass(frozen=True)
class Process:
    """A process that runs calls: its threads, and the bytes that delm may allocate in it."""

    threads: int
    memory: int
    address: str | None = None


def driver() -> Process:
    settings = current_settings()
    return Process(
        settings.threads or CPU_COUNT, settings.memory_limit or int(_USABLE_SHARE * MEMORY_LIMIT)
    )


def current_executor() -> "Threads | Cluster":
    """Run where Dask would, except inside a worker's task, where waiting on others can deadlock."""
    with suppress(ValueError):
        distributed.get_worker()
        return Threads(None)
    scheduler = dask.base.get_scheduler()
    client = getattr(scheduler, "__self__", None)
    return Cluster(client) if isinstance(client, distributed.Client) else Threads(scheduler)


def _calls_needed(call: Call) -> list[Call]:
    return [item for item in call.inputs if isinstance(item, Call) and item.kept is None]


class Threads:
    """Dask's local schedulers. A task runs once, so it may change its inputs."""

    repeats_tasks = False

    def __init__(self, scheduler: Callable[..., Any] | None) -> None:
        self.processes = [driver()]
        self._scheduler = scheduler

    def run(self, wanted: Sequence[Call], advance: Advance) -> list[Any]:
        calls = dependencies_first(wanted, _calls_needed)
        keys = {call: (call.name, i) for i, call in enumerate(calls)}

        def argument(item: Value | Call) -> Any:
            if isinstance(item, Value):
                return item.value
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

    def keep(self, wanted: Sequence[Call], advance: Advance) -> None:
        for call, result in zip(wanted, self.run(wanted, advance), strict=True):
            call.kept, call.inputs = result, ()

    def persist(self, graph: dict[Any, Any], keys: list[Any]) -> list[Any]:
        return list((self._scheduler or dask.threaded.get)(graph, keys))

    def everywhere(self, function: Callable[[], Any]) -> list[Any]:
        return [function()]


class Cluster:
    """A `distributed` cluster. What a dead worker takes with it is sent or computed again."""

    repeats_tasks = True

    def __init__(self, client: distributed.Client) -> None:
        self._client = client
        while not (workers := client.scheduler_info(n_workers=-1).get("workers")):
            client.submit(int, pure=False).result()  # work is what makes an adaptive cluster grow
        self.processes = [
            Process(worker["nthreads"], self._usable(worker["memory_limit"]), address)
            for address, worker in sorted(workers.items())
        ]
        # Bypass the scheduler where the workers are surely within reach.
        addresses = [client.scheduler.address, *workers]
        is_here = client.cluster is not None and all("//127.0.0.1:" in a for a in addresses)
        self._direct = is_here or None

    @staticmethod
    def _usable(limit: int | None) -> int:
        limit = limit or MEMORY_LIMIT
        usable = max(int(_USABLE_SHARE * limit) - _IDLE_WORKER_BYTES, limit // 10)
        return min(usable, current_settings().memory_limit or usable)

    def run(self, wanted: Sequence[Call], advance: Advance) -> list[Any]:
        return self._retrying(wanted, advance, self._fetch)

    def _fetch(self, future: Any) -> Any:
        return self._client.gather(future, direct=self._direct).content

    def keep(self, wanted: Sequence[Call], advance: Advance) -> None:
        for call, future in zip(
            wanted, self._retrying(wanted, advance, lambda future: future), strict=True
        ):
            call.kept = future

    def persist(self, graph: dict[Any, Any], keys: list[Any]) -> list[Any]:
        return list(self._client.get(graph, keys, sync=False))

    def everywhere(self, function: Callable[[], Any]) -> list[Any]:
        return list(self._client.run(function).values())

    def _retrying(
        self, wanted: Sequence[Call], advance: Advance, collect: Callable[[Any], Any]
    ) -> list[Any]:
        """What `collect` makes of each wanted call's future, as soon as that is done."""
        results: dict[Call, Any] = {}
        for attempt in range(1, _ATTEMPTS + 1):
            rows_done = 0
            try:
                calls = self._submit(wanted)
                completed = distributed.as_completed(calls)
                for future in completed:
                    if future.status in ("error", "cancelled"):
                        future.result()
                    call = calls.pop(future)  # so that the worker can drop a spent state
                    rows_done += call.rows
                    advance(call.rows)
                    if call in wanted:
                        results[call] = collect(future)
                break
            except CancelledError:
                if attempt == _ATTEMPTS or self._client.status != "running":
                    raise
                advance(-rows_done)
            finally:
                # A traceback keeps this frame, and its futures would keep the work running.
                calls = completed = future = None  # type: ignore[assignment]
        return [results[call] for call in wanted]

    def _submit(self, wanted: Sequence[Call]) -> dict[Any, Call]:
        """The futures to watch: those of the wanted calls, and those that show progress."""

        def needs(call: Call) -> list[Call]:
            inputs = [item for item in call.inputs if isinstance(item, Call)]
            return [c for c in inputs if c.kept is None or c.kept.status in ("cancelled", "error")]

        calls = dependencies_first(wanted, needs)
        uses = Counter(item for call in calls for item in call.inputs if isinstance(item, Value))
        live = self._client.nthreads()
        sent: dict[Value | Call, Any] = {}
        for call in calls:
            address = self.processes[call.lane % len(self.processes)].address
            workers = [address] if address in live else None
            arguments = []
            for item in call.inputs:
                if isinstance(item, Value):
                    if item not in sent:
                        sent[item] = self._send(item.value, uses[item], workers)
                    arguments.append(sent[item])
                else:
                    arguments.append(sent.get(item, item.kept) if isinstance(item, Call) else item)
            sent[call] = self._client.submit(
                _run_on_worker,
                self._send(call.function, 1, workers),
                *arguments,
                key=f"{call.name}-{uuid.uuid4().hex}",
                workers=workers,
                allow_other_workers=workers is not None,
            )
            if call.kept is not None:
                call.kept = sent[call]
        return {sent[call]: call for call in calls if call.rows or call in wanted}

    def _send(self, value: Any, n_uses: int, workers: list[Any] | None) -> Any:
        """Small things travel inside their tasks; large ones would clog the scheduler."""
        parcel = _Parcel(value)
        if parcel.nbytes <= _INLINE_BYTES and parcel.nbytes * n_uses <= 10 * _INLINE_BYTES:
            return parcel
        try:
            return self._client.scatter(parcel, workers=workers, hash=False, direct=self._direct)
        except OSError as error:
            raise CancelledError(f"Could not send data to the workers: {error}") from error


class _Parcel:
    """Keeps Dask from looking inside a value, and tells it the value's true size."""

    def __init__(self, content: Any) -> None:
        self.content = content
        buffers: list[pickle.PickleBuffer] = []
        self.nbytes = len(cloudpickle.dumps(content, protocol=5, buffer_callback=buffers.append))
        self.nbytes += sum(buffer.raw().nbytes for buffer in buffers)

    def __sizeof__(self) -> int:
        return self.nbytes


def _run_on_worker(*parcels: Any) -> _Parcel:
    function, *inputs = (item.content if isinstance(item, _Parcel) else item for item in parcels)
    return _Parcel(function(*inputs))
