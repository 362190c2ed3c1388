"""Running calls on a `distributed` cluster, through the loss of any of its workers."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import distributed

from delm.data.relay import serve
from delm.data.spans import Value
from delm.engine.calls import Advance, Call, unwatched
from delm.engine.dispatch import Dispatch
from delm.engine.plan import Plan
from delm.engine.shares import divided
from delm.engine.submitting import Arrivals, Setbacks, Submitter
from delm.engine.subtotals import Lanes, Sum

# A worker that Dask pauses while it spills usually goes on within this time.
_PAUSE_SECONDS = 5


class Cluster:
    """Runs calls on a Dask cluster, and resubmits those that are lost with a worker."""

    repeats_tasks = True

    def __init__(self, client: distributed.Client) -> None:
        serve(client)
        self._submitter = Submitter(client)
        self._workers = self._submitter.workers
        self.processes = list(self._workers.running.values())

    @property
    def n_threads(self) -> int:
        """Those of the workers that are running now."""
        self._workers.wait()
        return sum(process.threads for process in self._workers.running.values())

    def fold(self, job: Value, lanes: Lanes, stage: range, total: Sum, advance: Advance) -> None:
        """Add some lanes to `total`."""
        with self._submitter.cancelling():
            Dispatch(self._submitter, job, lanes, stage, advance).run(total)

    def homes(self, plan: Plan) -> list[int]:
        """Give the slot of the worker that each lane of an elastic pass would begin on."""
        self._workers.wait()
        running, paces = self._workers.running, self._workers.paces
        speeds = {a: plan.threads(process) * paces[a].settled for a, process in running.items()}
        slots = {address: i for i, address in enumerate(self._workers.slots)}
        runs = divided(range(len(plan.lanes)), speeds)
        return [slots[address] for address, run in runs.items() for _ in run]

    def run(self, wanted: Sequence[Call], advance: Advance = unwatched) -> list[Any]:
        return self._retrying(wanted, advance, lambda future: self._submitter.fetch([future])[0])

    def keep(self, wanted: Sequence[Call], advance: Advance = unwatched) -> None:
        futures = self._retrying(wanted, advance, lambda future: future)
        for call, future in zip(wanted, futures, strict=True):
            call.kept = future

    def persist(self, graph: dict[Any, Any], keys: list[Any]) -> list[Any]:
        return list(self._submitter.client.get(graph, keys, sync=False))

    def results(self, function: Callable[[Any], Any], persisted: list[Any]) -> list[Any]:
        """Fetch a function of each of the values that `persist` left on the workers."""
        client = self._submitter.client
        return list(client.gather(client.map(function, persisted, pure=False)))

    def await_futures(self, futures: list[Any]) -> None:
        """Do nothing, since the tasks that need them wait for them."""

    def everywhere(self, function: Callable[[], Any]) -> list[Any]:
        return list(self._workers.ask(function).values())

    def _retrying(
        self, wanted: Sequence[Call], advance: Advance, collect: Callable[[Any], Any]
    ) -> list[Any]:
        """Give what `collect` makes of each wanted call's future, as soon as that is done."""
        results: dict[Call, Any] = {}
        setbacks, is_retry = Setbacks(), False
        with self._submitter.cancelling():
            while missing := [call for call in wanted if call not in results]:
                self._workers.wait(is_retry)
                is_retry, rows_done = True, 0
                pending: dict[Any, Call] = {}
                rows: dict[str, range] = {}
                try:
                    for call, future in self._submitter.submit(missing, {}).items():
                        rows[future.key] = range(call.start, call.start + call.rows)
                        if call.rows or call in missing:
                            pending[future] = call
                    for call, future in self._ended(pending):
                        rows_done += call.rows
                        advance(call.rows)
                        if call in missing:
                            results[call] = collect(future)
                except Setbacks.ERRORS as error:
                    if not self._workers.running:  # which is the error of having waited too long
                        raise
                    self._submitter.cancel(pending)
                    advance(-rows_done)
                    setbacks.note(
                        error, len(results), [rows.get(getattr(error, "task", ""), range(0))]
                    )
        return [results[call] for call in wanted]

    def _ended(self, pending: dict[Any, Call]) -> Iterator[tuple[Call, Any]]:
        """Yield each call and its future as it ends. A worker may then drop a spent state."""
        arrivals, unhindered_at = Arrivals(self._workers), time.monotonic()

        def review() -> None:
            nonlocal unhindered_at
            self._workers.wait()
            homes = {self._submitter.home(call) for call in pending.values()}
            if not any(map(self._workers.is_alive, homes - set(self._workers.running))):
                unhindered_at = time.monotonic()
            elif time.monotonic() - unhindered_at > _PAUSE_SECONDS:
                raise CancelledError("Workers keep pausing. They may be short of memory.")

        for future in pending:
            arrivals.watch(future)
        for future in arrivals.during(lambda: pending, review):
            if future.status in ("error", "cancelled"):
                future.result()
            yield pending.pop(future), future
