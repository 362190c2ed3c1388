"""Running tasks on a `distributed` cluster, in a way that survives the loss of any worker."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from dask.typing import Key
from distributed import Client, Future

from delm.data.relay import serve
from delm.data.spans import Value
from delm.engine.calls import Advance, Call, Graph, T, no_progress
from delm.engine.dispatch import Dispatch
from delm.engine.plan import Plan
from delm.engine.shares import divide_lanes
from delm.engine.submitting import Arrivals, FailureCounter, Submitter
from delm.engine.subtotals import Lanes, Sum

# A worker that Dask pauses while it spills usually resumes within this time.
_PAUSE_SECONDS = 5


class Cluster:
    """The executor that runs tasks on a Dask cluster, and resubmits those lost with a worker."""

    repeats_tasks = True

    def __init__(self, client: Client) -> None:
        serve(client)
        self._submitter = Submitter(client)
        self._workers = self._submitter.workers
        self.processes = list(self._workers.running.values())

    @property
    def n_threads(self) -> int:
        """The total number of threads on the workers that are running now."""
        self._workers.wait()
        return sum(process.threads for process in self._workers.running.values())

    def accumulate(
        self, job: Value, lanes: Lanes, stage: range, total: Sum, advance: Advance
    ) -> None:
        """Accumulate the rows of the lanes in `stage` on the workers, and add to `total`."""
        with self._submitter.cancelling():
            Dispatch(self._submitter, job, lanes, stage, advance).run(total)

    def assign_lanes(self, plan: Plan) -> list[int]:
        """Assign each lane to a worker, in proportion to their speeds. Return their indices."""
        self._workers.wait()
        running, paces = self._workers.running, self._workers.paces
        speeds = {a: plan.threads(process) * paces[a].settled for a, process in running.items()}
        slots = {address: i for i, address in enumerate(self._workers.slots)}
        runs = divide_lanes(range(len(plan.lanes)), speeds)
        return [slots[address] for address, run in runs.items() for _ in run]

    def run(self, wanted: Sequence[Call], advance: Advance = no_progress) -> list[Any]:
        return self._retrying(wanted, advance, lambda future: self._submitter.fetch([future])[0])

    def keep(self, wanted: Sequence[Call], advance: Advance = no_progress) -> None:
        futures = self._retrying(wanted, advance, lambda future: future)
        for call, future in zip(wanted, futures, strict=True):
            call.kept = future

    def persist(self, graph: Graph, keys: list[Key]) -> list[Future]:
        return list(self._submitter.client.get(graph, keys, sync=False))

    def results(self, function: Callable[..., T], persisted: list[Future]) -> list[T]:
        """Apply `function` on the workers to each result of `persist`, and fetch the outputs."""
        client = self._submitter.client
        return list(client.gather(client.map(function, persisted, pure=False)))

    def await_futures(self, futures: list[Future]) -> None:
        """Do nothing: on a cluster, the scheduler makes tasks wait for the futures they use."""

    def everywhere(self, function: Callable[[], T]) -> list[T]:
        return list(self._workers.ask(function).values())

    def _retrying(
        self, wanted: Sequence[Call], advance: Advance, collect: Callable[[Future], T]
    ) -> list[T]:
        """Run the `wanted` calls, resubmitting lost ones. Return `collect(future)` for each."""
        results: dict[Call, T] = {}
        failures, is_retry = FailureCounter(), False
        with self._submitter.cancelling():
            while missing := [call for call in wanted if call not in results]:
                self._workers.wait(is_retry)
                is_retry, rows_done = True, 0
                pending: dict[Future, Call] = {}
                rows: dict[Key, range] = {}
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
                except FailureCounter.ERRORS as error:
                    if not self._workers.running:  # the error is the timeout of waiting for one
                        raise
                    self._submitter.cancel(pending)
                    advance(-rows_done)
                    failed_rows = rows.get(getattr(error, "task", ""), range(0))
                    failures.note(error, len(results), [failed_rows])
        return [results[call] for call in wanted]

    def _ended(self, pending: dict[Future, Call]) -> Iterator[tuple[Call, Future]]:
        """Yield each call and future as it finishes, and forget it so its memory is freed."""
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
