"""Handing calls to a `distributed` cluster, and telling a setback from a failure."""

import time
import uuid
from collections import Counter
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import dask
import distributed
from dask.task_spec import Task, TaskRef
from distributed.comm import CommClosedError

from delm.data.spans import Value
from delm.engine.calls import Call, dependencies_first
from delm.engine.serialisation import Parcel, run_on_worker
from delm.engine.tasks import same
from delm.engine.workers import POLL_SECONDS, Workers

# Dask keeps each connection's last 1,000 messages, and with them all that travelled inside tasks.
_INLINE_BYTES = 20_000
# Losses in a row, with no progress between them, before a run gives up.
_MOST_LOSSES = 20
# Times that the same rows may fail to be read, and that a worker may die on them.
_MOST_FAILURES, _MOST_DEATHS = 3, 7
# Dask itself gives up on a task after this many deaths.
_DEATHS_PER_BLAME = 3

Sent = MutableMapping[Value, Any]


class Submitter:
    """Turns calls into futures, each with a hint of the worker that should run it."""

    def __init__(self, client: distributed.Client) -> None:
        self.client, self.workers = client, Workers(client)
        self._futures = WeakSet[distributed.Future]()
        # For each kept call, the worker that holds it and the one that last used it.
        self._homes = WeakKeyDictionary[Call, tuple[str, str]]()
        # Bypass the scheduler where the workers are surely within reach.
        addresses = [client.scheduler.address, *self.workers.running]
        is_here = client.cluster is not None and all("//127.0.0.1:" in a for a in addresses)
        self._direct = is_here or None

    def submit(
        self, wanted: Sequence[Call], sent: Sent, addresses: Mapping[Call, str] | None = None
    ) -> dict[Call, Any]:
        """Submit the calls and all that they need, each to its address or else its lane's worker.

        `sent` remembers the values that are on the cluster already.
        """

        def needs(call: Call) -> list[Call]:
            inputs = [item for item in call.inputs if isinstance(item, Call)]
            return [c for c in inputs if c.kept is None or c.kept.status in ("cancelled", "error")]

        calls = dependencies_first(wanted, needs)
        uses = Counter(item for call in calls for item in call.inputs if isinstance(item, Value))
        keys = {call: f"{call.name}-{uuid.uuid4().hex}" for call in calls}
        tasks, places = [], {}

        def argument(item: Any) -> Any:
            if isinstance(item, Call):
                return TaskRef(keys[item]) if item in keys else item.kept
            return sent[item] if isinstance(item, Value) else item

        for call, key in keys.items():
            worker = (addresses or {}).get(call) or self.workers.at_slot(call.lane)
            items = [Value(call.function), *call.inputs]
            self._send([item for item in items if isinstance(item, Value)], uses, sent, worker)
            tasks.append(Task(key, run_on_worker, *map(argument, items)))
            places[key], self._homes[call] = [worker], (worker, worker)
        futures = dict(zip(calls, self._submitted(tasks, places), strict=True))
        for call in calls:
            if call.kept is not None:
                call.kept = futures[call]
        return futures

    def draw(self, call: Call, address: str) -> None:
        """Note that a worker uses a kept result. It moves there at the second use in a row."""
        home, last_user = self._homes[call]
        if home != address == last_user and call.kept.status == "finished":
            task = Task(f"move-{uuid.uuid4().hex}", same, call.kept)
            home = address
            (call.kept,) = self._submitted([task], {task.key: [address]})
        self._homes[call] = home, address

    def home(self, call: Call) -> str:
        return self._homes[call][0]

    def fetch(self, futures: list[Any]) -> list[Any]:
        return [parcel.content for parcel in self.client.gather(futures, direct=self._direct)]

    def cancel(self, futures: Iterable[Any]) -> None:
        if unfinished := [future for future in futures if not future.done()]:
            with suppress(OSError, RuntimeError):  # of a client that has closed
                self.client.cancel(unfinished)

    @contextmanager
    def cancelling(self) -> Iterator[None]:
        """Stop the work if the block fails: a notebook keeps the traceback, and so its futures."""
        try:
            yield
        except BaseException:
            self.cancel(list(self._futures))
            raise

    def _submitted(self, tasks: list[Task], places: dict[Any, list[str]]) -> list[Any]:
        """Send them as one graph, which costs the scheduler far less than one for each."""
        graph = {task.key: task for task in tasks}
        with dask.annotate(workers=places.get, allow_other_workers=True):
            futures = self.client.get(graph, list(graph), sync=False)
        self._futures.update(futures)
        return list(futures)

    def _send(self, values: list[Value], uses: Counter[Value], sent: Sent, worker: str) -> None:
        """Let small values travel inside their task. Large ones would clog the scheduler."""
        large, inlined = {}, 0
        for value in dict.fromkeys(values):
            if value not in sent or getattr(sent[value], "status", "finished") != "finished":
                parcel = sent[value] = Parcel(value.value)
                size = parcel.nbytes
                if size > _INLINE_BYTES or inlined + size * uses[value] > 10 * _INLINE_BYTES:
                    large[value] = sent.pop(value)
                    continue
            inlined += getattr(sent[value], "nbytes", 0)
        if not large:
            return
        try:
            futures = self.client.scatter(
                list(large.values()), [worker], hash=False, direct=self._direct, timeout=1
            )
        except (OSError, KeyError) as error:
            raise CancelledError(f"Could not send data to the workers: {error}") from error
        sent.update(zip(large, futures, strict=True))


class Arrivals:
    """The one loop that waits for a cluster. It gives futures in the order that they end."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._ended = workers, SimpleQueue[Any]()

    def watch(self, future: Any) -> None:
        future.add_done_callback(self._ended.put)

    def during(self, is_waiting: Callable[[], object], review: Callable[[], None]) -> Iterator[Any]:
        """Yield futures for as long as it `is_waiting`, and `review` each new list of workers."""
        while is_waiting():
            with suppress(Empty):
                yield self._ended.get(timeout=POLL_SECONDS)
                while True:
                    yield self._ended.get_nowait()
            if self._workers.refresh():
                review()


class Setbacks:
    """Counts what has gone wrong, and raises once trying again has stopped helping."""

    ERRORS = (CancelledError, distributed.KilledWorker, OSError)

    def __init__(self) -> None:
        self._counts = Counter[Hashable]()

    def note(self, error: BaseException, progress: int, culprits: Iterable[range] = ()) -> None:
        """`progress` is the work finished by now, and `culprits` are the failed task's rows."""
        if isinstance(error, distributed.KilledWorker):
            self.blame(culprits, _DEATHS_PER_BLAME, error)
            return
        self._counts[progress] += 1
        if self._counts[progress] == _MOST_LOSSES:
            raise error
        if not isinstance(error, CancelledError | CommClosedError):  # a file system's hiccup
            self._counts[str(error)] += 1
            if self._counts[str(error)] == _MOST_FAILURES:
                raise error
            time.sleep(0.2 * self._counts[str(error)] ** 2)

    def blame(
        self, culprits: Iterable[range], n_deaths: int = 1, cause: BaseException | None = None
    ) -> None:
        """Count the deaths of workers against the rows that they were folding."""
        self._counts.update(dict.fromkeys(culprits := list(culprits), n_deaths))
        if guilty := [rows for rows in culprits if self._counts[rows] >= _MOST_DEATHS]:
            what = f"rows {guilty[0][0]} to {guilty[-1][-1]}" if guilty[0] else "a merge"
            raise ChildProcessError(
                f"Every worker that took on {what} died. Look for the cause in the workers' logs. "
                "If it is memory, lower memory_limit, so that delm plans for less."
            ) from cause
