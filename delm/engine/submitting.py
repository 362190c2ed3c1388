"""Submitting tasks to a `distributed` cluster, and deciding which failures to retry."""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, MutableMapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import dask
import distributed
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed import Future
from distributed.comm import CommClosedError

from delm.data.spans import Value
from delm.engine.calls import Call, dependencies_first
from delm.engine.serialisation import Parcel, run_on_worker
from delm.engine.tasks import identity
from delm.engine.workers import POLL_SECONDS, Workers

# The largest value to embed in a task: Dask keeps each connection's last 1,000 messages in memory.
_INLINE_BYTES = 20_000
# The most consecutive failures, with no progress between them, before the error is raised.
_MAX_RETRIES = 20
# The most times that the same I/O error may occur, and that workers may die on the same rows.
_MAX_IO_ERRORS, _MAX_DEATHS = 3, 7
# Dask itself gives up on a task after this many deaths.
_DEATHS_PER_BLAME = 3

Sent = MutableMapping[Value, Any]


class Submitter:
    """Submits `Call` objects to a Dask client as futures, each with a preferred worker."""

    def __init__(self, client: distributed.Client) -> None:
        self.client, self.workers = client, Workers(client)
        self._futures = WeakSet[Future]()
        # For each kept call, the worker that holds it and the one that last used it.
        self._homes = WeakKeyDictionary[Call, tuple[str, str]]()
        # Bypass the scheduler where the workers are surely within reach.
        addresses = [client.scheduler.address, *self.workers.running]
        is_here = client.cluster is not None and all("//127.0.0.1:" in a for a in addresses)
        self._direct = is_here or None

    def submit(
        self, wanted: Sequence[Call], sent: Sent, addresses: dict[Call, str] | None = None
    ) -> dict[Call, Future]:
        """Submit calls and their dependencies, each to its worker in `addresses` or its lane's.

        `sent` records the input values that are already on the cluster, and is updated in place.
        """

        def needs(call: Call) -> list[Call]:
            inputs = [item for item in call.inputs if isinstance(item, Call)]
            return [c for c in inputs if c.kept is None or c.kept.status in ("cancelled", "error")]

        calls = dependencies_first(wanted, needs)
        uses = Counter(item for call in calls for item in call.inputs if isinstance(item, Value))
        keys = {call: f"{call.name}-{uuid.uuid4().hex}" for call in calls}
        tasks, places = [], dict[Key, list[str]]()

        def argument(item: object) -> object:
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

    def note_use(self, call: Call, address: str) -> None:
        """Record that a worker uses a cached result, and move it there on two uses in a row."""
        home, last_user = self._homes[call]
        if home != address == last_user and call.kept.status == "finished":
            task = Task(f"move-{uuid.uuid4().hex}", identity, call.kept)
            home = address
            (call.kept,) = self._submitted([task], {task.key: [address]})
        self._homes[call] = home, address

    def home(self, call: Call) -> str:
        return self._homes[call][0]

    def fetch(self, futures: list[Future]) -> list[Any]:
        return [parcel.content for parcel in self.client.gather(futures, direct=self._direct)]

    def cancel(self, futures: Iterable[Future]) -> None:
        if unfinished := [future for future in futures if not future.done()]:
            with suppress(OSError, RuntimeError):  # raised if the client has closed
                self.client.cancel(unfinished)

    @contextmanager
    def cancelling(self) -> Iterator[None]:
        """Cancel all tasks if the block raises, as a notebook's traceback keeps futures alive."""
        try:
            yield
        except BaseException:
            self.cancel(list(self._futures))
            raise

    def _submitted(self, tasks: list[Task], places: dict[Key, list[str]]) -> list[Future]:
        """Submit the tasks as one graph, which costs the scheduler far less than one each."""
        graph = {task.key: task for task in tasks}
        with dask.annotate(workers=places.get, allow_other_workers=True):
            futures = self.client.get(graph, list(graph), sync=False)
        self._futures.update(futures)
        return list(futures)

    def _send(self, values: list[Value], uses: Counter[Value], sent: Sent, worker: str) -> None:
        """Embed small values in their task, and scatter large ones to spare the scheduler."""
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
    """A queue of Dask futures in order of completion. All waiting for a cluster happens here."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._ended = workers, SimpleQueue[Future]()

    def watch(self, future: Future) -> None:
        future.add_done_callback(self._ended.put)

    def during(
        self, is_waiting: Callable[[], object], review: Callable[[], None]
    ) -> Iterator[Future]:
        """Yield finished futures while `is_waiting()`. Call `review` after each worker poll."""
        while is_waiting():
            with suppress(Empty):
                yield self._ended.get(timeout=POLL_SECONDS)
                while True:
                    yield self._ended.get_nowait()
            if self._workers.refresh():
                review()


class FailureCounter:
    """Counts a cluster's transient failures, and raises once retrying has stopped helping."""

    ERRORS = (CancelledError, distributed.KilledWorker, OSError)

    def __init__(self) -> None:
        self._counts = Counter[Hashable]()

    def note(self, error: BaseException, progress: int, failed_rows: list[range]) -> None:
        """Count an error, and raise it if it keeps recurring with no change in `progress`."""
        if isinstance(error, distributed.KilledWorker):
            self.blame(failed_rows, _DEATHS_PER_BLAME, error)
            return
        self._counts[progress] += 1
        if self._counts[progress] == _MAX_RETRIES:
            raise error
        if not isinstance(error, CancelledError | CommClosedError):  # perhaps a transient I/O error
            self._counts[str(error)] += 1
            if self._counts[str(error)] == _MAX_IO_ERRORS:
                raise error
            time.sleep(0.2 * self._counts[str(error)] ** 2)

    def blame(
        self, failed_rows: list[range], n_deaths: int = 1, cause: BaseException | None = None
    ) -> None:
        """Count worker deaths against the row ranges being processed, and raise if too many."""
        self._counts.update(dict.fromkeys(failed_rows, n_deaths))
        if guilty := [rows for rows in failed_rows if self._counts[rows] >= _MAX_DEATHS]:
            what = f"rows {guilty[0][0]} to {guilty[-1][-1]}" if guilty[0] else "a merge"
            raise ChildProcessError(
                f"Every worker that took on {what} died. Look for the cause in the workers' logs. "
                "If it is memory, lower memory_limit, so that delm plans for less."
            ) from cause
