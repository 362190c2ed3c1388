"""Running calls on a `distributed` cluster, through the loss of any of its workers."""

import pickle
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import cloudpickle
import distributed
import numpy as np
from distributed.comm import CommClosedError
from distributed.system import MEMORY_LIMIT

from delm.data.spans import Value
from delm.engine.calls import Advance, Call, Process, dependencies_first, unwatched
from delm.settings import USABLE_SHARE, current_settings

# An idle worker already holds its imports.
_IDLE_WORKER_BYTES = 200_000_000
# Dask keeps each connection's last 1,000 messages, and with them all that travelled inside tasks.
_INLINE_BYTES = 20_000
# Losses in a row, with no progress between them, before a run gives up.
_MOST_LOSSES = 20
# Times that the same rows may fail to be read, or be blamed by Dask for the death of its workers.
_MOST_FAILURES = 3


class Cluster:
    """What a dead worker takes with it is sent or computed again."""

    repeats_tasks = True

    def __init__(self, client: distributed.Client) -> None:
        self._client = client
        workers = self._wait_for_workers()
        self.processes = [
            Process(worker["nthreads"], self._usable(worker["memory_limit"]), address)
            for address, worker in sorted(workers.items())
        ]
        self._addresses = sorted(workers)
        self._futures = WeakSet[distributed.Future]()
        # Bypass the scheduler where the workers are surely within reach.
        addresses = [client.scheduler.address, *workers]
        is_here = client.cluster is not None and all("//127.0.0.1:" in a for a in addresses)
        self._direct = is_here or None
        self._require_this_delm()
        if (device := current_settings().device) is not None:
            self._limit_to(self._on_each(device.capacity))

    def _limit_to(self, cards: dict[str, tuple[str, int] | None]) -> None:
        """Plan for no more memory than each worker's share of its accelerator."""
        n_users = Counter(cards.values())
        for i, process in enumerate(self.processes):
            if card := cards.get(process.address or ""):
                share = int(USABLE_SHARE * card[1]) // n_users[card]
                self.processes[i] = replace(process, memory=min(process.memory, share))

    def _wait_for_workers(self) -> dict[str, Any]:
        while not (workers := self._client.scheduler_info(n_workers=-1).get("workers")):
            self._client.submit(int, pure=False).result()  # work makes an adaptive cluster grow
        return dict(workers)

    def _require_this_delm(self) -> None:
        def version() -> str:  # sent by value, so that it runs where delm is missing
            try:
                return f"delm {__import__('delm').__version__}"
            except ImportError:
                return "no delm"

        for address, found in self._on_each(version).items():
            if found != version():
                raise ImportError(
                    f"The worker at {address} has {found}, and this process has {version()}. "
                    "Install the same version on every worker."
                )

    @staticmethod
    def _usable(limit: int | None) -> int:
        limit = limit or MEMORY_LIMIT
        usable = max(int(USABLE_SHARE * limit) - _IDLE_WORKER_BYTES, limit // 10)
        return min(usable, current_settings().memory_limit or usable)

    def run(self, wanted: Sequence[Call], advance: Advance = unwatched) -> list[Any]:
        return self._retrying(wanted, advance, self._fetch)

    def _fetch(self, future: Any) -> Any:
        return self._client.gather(future, direct=self._direct).content

    def keep(self, wanted: Sequence[Call], advance: Advance = unwatched) -> None:
        futures = self._retrying(wanted, advance, lambda future: future)
        for call, future in zip(wanted, futures, strict=True):
            call.kept = future

    def persist(self, graph: dict[Any, Any], keys: list[Any]) -> list[Any]:
        return list(self._client.get(graph, keys, sync=False))

    def everywhere(self, function: Callable[[], Any]) -> list[Any]:
        return list(self._on_each(function).values())

    def _on_each(self, function: Callable[[], Any]) -> dict[str, Any]:
        """Workers that die meanwhile are left out."""

        def answer() -> tuple[bool, Any]:  # tells its errors from those of a dying worker
            try:
                return False, function()
            except Exception as error:
                return True, error

        answers = self._client.run(answer, on_error="ignore")
        for is_error, result in answers.values():
            if is_error:
                raise result
        return {address: result for address, (_, result) in answers.items()}

    def _retrying(
        self, wanted: Sequence[Call], advance: Advance, collect: Callable[[Any], Any]
    ) -> list[Any]:
        """What `collect` makes of each wanted call's future, as soon as that is done."""
        results: dict[Call, Any] = {}
        failures: Counter[Any] = Counter()
        while missing := [call for call in wanted if call not in results]:
            rows_done = 0
            try:
                submitted = self._submit(missing)
                calls = {f: call for call, f in submitted.items() if call.rows or call in missing}
                blamed = {future.key: call for call, future in submitted.items()}
                del submitted
                for future in distributed.as_completed(calls):
                    if future.status in ("error", "cancelled"):
                        future.result()
                    call = calls.pop(future)  # so that the worker can drop a spent state
                    rows_done += call.rows
                    advance(call.rows)
                    if call in missing:
                        results[call] = collect(future)
            except (CancelledError, CommClosedError):
                failures[len(results)] += 1
                if failures[len(results)] == _MOST_LOSSES or self._client.status != "running":
                    raise
                self._wait_for_workers()
            except distributed.KilledWorker as error:
                culprit = blamed.get(error.task)
                failures[culprit] += 1
                if failures[culprit] == _MOST_FAILURES:
                    raise _keeps_killing(culprit) from error
            except OSError as error:  # a store that is briefly out of reach
                failures[str(error)] += 1
                if failures[str(error)] == _MOST_FAILURES or failures.total() > _MOST_LOSSES:
                    raise
                time.sleep(0.2 * failures[str(error)] ** 2)
            except (KeyboardInterrupt, SystemExit):
                # A notebook keeps the traceback, whose frames inside Dask hold the futures.
                self._client.cancel(list(self._futures))
                raise
            finally:
                # A traceback keeps this frame, and its futures would keep the work running.
                submitted = calls = future = None  # type: ignore[assignment]
            if len(results) < len(wanted):
                advance(-rows_done)
        return [results[call] for call in wanted]

    def _places(self) -> list[str | None]:
        """A worker for each of those that the job began with. Newcomers stand in for the dead."""
        live = self._client.nthreads()
        newcomers = iter(sorted(set(live) - set(self._addresses)))
        self._addresses = [a if a in live else next(newcomers, a) for a in self._addresses]
        self._addresses += newcomers
        return [address if address in live else None for address in self._addresses]

    def _submit(self, wanted: Sequence[Call]) -> dict[Call, Any]:
        def needs(call: Call) -> list[Call]:
            inputs = [item for item in call.inputs if isinstance(item, Call)]
            return [c for c in inputs if c.kept is None or c.kept.status in ("cancelled", "error")]

        calls = dependencies_first(wanted, needs)
        uses = Counter(item for call in calls for item in call.inputs if isinstance(item, Value))
        places = self._places()
        sent: dict[Value | Call, Any] = {}
        for call in calls:
            address = places[call.lane % len(places)]
            workers = None if address is None else [address]
            arguments: list[Any] = []
            for item in call.inputs:
                if isinstance(item, Value):
                    if item not in sent:
                        inlined = sum(a.nbytes for a in arguments if isinstance(a, _Parcel))
                        sent[item] = self._send(item.value, uses[item], workers, inlined)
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
            self._futures.add(sent[call])
            if call.kept is not None:
                call.kept = sent[call]
        return {call: sent[call] for call in calls}

    def _send(self, value: Any, n_uses: int, workers: list[Any] | None, inlined: int = 0) -> Any:
        """Small things travel inside their tasks, which hold `inlined` bytes already.

        Large ones would clog the scheduler.
        """
        parcel = _Parcel(value)
        if (
            parcel.nbytes <= _INLINE_BYTES
            and inlined + parcel.nbytes * n_uses <= 10 * _INLINE_BYTES
        ):
            return parcel
        try:
            return self._client.scatter(parcel, workers=workers, hash=False, direct=self._direct)
        except (OSError, KeyError) as error:
            raise CancelledError(f"Could not send data to the workers: {error}") from error


def _keeps_killing(call: Call | None) -> Exception:
    what = f"rows {call.start} to {call.start + call.rows - 1}" if call and call.rows else "a merge"
    return ChildProcessError(
        f"Every worker that took on {what} died. Look for the cause in the workers' logs. If it is "
        "memory, lower memory_limit, so that delm plans for less."
    )


class _Parcel:
    """Keeps Dask from looking inside a value, or logging it, and tells it the value's true size."""

    def __init__(self, content: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self.content = content
        self._header = cloudpickle.dumps(content, protocol=5, buffer_callback=buffers.append)
        self._buffers = [np.asarray(buffer.raw()) for buffer in buffers]

    @property
    def nbytes(self) -> int:
        return len(self._header) + sum(buffer.nbytes for buffer in self._buffers)

    def __sizeof__(self) -> int:
        return self.nbytes

    def __getstate__(self) -> tuple[bytes, list[np.ndarray]]:
        return self._header, self._buffers

    def __setstate__(self, state: tuple[bytes, list[np.ndarray]]) -> None:
        # Arrays arrive at any offset. NumPy would copy those at each use, and round differently.
        self._header, buffers = state
        self._buffers = [each.copy() if each.ctypes.data % 16 else each for each in buffers]
        self.content = pickle.loads(self._header, buffers=self._buffers)


def _run_on_worker(*parcels: Any) -> _Parcel:
    function, *inputs = (item.content if isinstance(item, _Parcel) else item for item in parcels)
    return _Parcel(function(*inputs))
