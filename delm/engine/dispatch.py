"""Balancing the lanes (row ranges) of a pass among a cluster's workers, by work stealing.

Each worker starts with a share of consecutive lanes, which it processes in a few multithreaded
tasks. A worker that runs out of work, or has just joined, takes the end of the share that would
finish last. So few accumulators are transferred, and cached rows stay where they are.
"""

import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from math import ceil, sqrt
from weakref import WeakKeyDictionary, WeakSet

from distributed import Future

from delm.data.spans import Value
from delm.engine.calls import Advance, Call, T
from delm.engine.shares import Share, divide_lanes
from delm.engine.submitting import Arrivals, FailureCounter, Submitter
from delm.engine.subtotals import Lanes, Sum, accumulate_lanes, merge_subtotals

# The scheduling overhead of a task, and the speed assumed for a thread until it is measured.
SECONDS_PER_TASK, _FLOPS_PER_SECOND = 0.004, 3e10
# A task takes this fraction of its share's remaining lanes, so that the rest can still be stolen.
_TASK_FRACTION = 1 / 4
_MIN_TASK_SECONDS, _MAX_OVERHEAD = 0.4, 0.2
# Lanes are stolen only if that saves this fraction of the time so far, and this many seconds.
_LEAST_GAIN, _MIN_GAIN_SECONDS = 0.02, 0.05
# The most bytes and results that one merge task takes, and the most that the driver merges itself.
_MERGED_BYTES, _MOST_MERGED, _FEW_SHARES = 2**25, 32, 6


class Dispatch:
    """The scheduler of one stage of a pass on a cluster: it assigns row ranges to workers."""

    def __init__(
        self, submitter: Submitter, job: Value, lanes: Lanes, stage: range, advance: Advance
    ) -> None:
        self._submitter, self._workers = submitter, submitter.workers
        self._job, self._lanes, self._plan, self._advance = job, lanes, lanes.plan, advance
        self._name = type(job.value.reduction).__name__.lower()
        self._sent = WeakKeyDictionary[Value, object]()
        self._seen = WeakSet[Value]()
        self._arrivals, self._failures = Arrivals(self._workers), FailureCounter()
        self._tasks: dict[Future, Share] = {}
        self._demand: list[Future] = []
        self._n_later = len(lanes) - stage.stop
        # For each worker, the lanes completed per thread, and the seconds that they took.
        self._rounds, self._seconds = Counter[str](), dict[str, float]()
        self._started, self._n_done = time.monotonic(), 0
        self._workers.wait()
        speeds = self._speeds()
        seconds_alone = len(stage) * len(speeds) / sum(speeds.values())
        runs = divide_lanes(stage, speeds, max(2, sqrt(seconds_alone / SECONDS_PER_TASK)))
        self._shares = [Share(address, run) for address, run in runs.items() if run]

    def run(self, total: Sum) -> None:
        try:
            while self._shares:
                for future in self._arrivals.during(self._assign_if_unfinished, self._review):
                    self._on_task_done(future)
                self._collect(total)
        finally:
            for future in self._demand:
                future.release()
            self._submitter.cancel(self._tasks)
            self._shares.clear()
            self._sent.clear()
        usual = self._usual_speed()
        for address, seconds in self._seconds.items():
            self._workers.paces[address].observe(self._rounds[address] / seconds / usual, seconds)

    def _usual_speed(self) -> float:
        """Estimate the lanes per second that one thread of an average worker processes."""
        paces = self._workers.paces
        effort = sum(seconds * paces[a].recent for a, seconds in self._seconds.items())
        if not effort:
            return _FLOPS_PER_SECOND / self._plan.lane_flops
        return self._rounds.total() / effort

    def _speeds(self) -> dict[str, float]:
        """Estimate the lanes per second that each running worker processes, by address."""
        usual, paces = self._usual_speed(), self._workers.paces
        measured = {a: self._rounds[a] / seconds for a, seconds in self._seconds.items()}
        return {
            a: self._plan.threads(process) * measured.get(a, usual * paces[a].settled)
            for a, process in self._workers.running.items()
        }

    def _assign_if_unfinished(self) -> bool:
        """Submit tasks to idle workers, and return whether any work is unfinished."""
        is_unfinished = bool(self._tasks) or any(share.rest for share in self._shares)
        if is_unfinished:
            self._assign()
        return is_unfinished

    def _review(self) -> None:
        self._reclaim()
        self._show_demand()

    def _assign(self) -> None:
        """Submit a task to each idle worker that has lanes left or can usefully steal some."""
        speeds, calls = self._speeds(), {}
        own = {share.address: share for share in self._shares if share.rest or share.run}
        for address in sorted(speeds, key=lambda address: (address not in own, -speeds[address])):
            share = own.get(address) or self._steal(address, speeds)
            if share is None:  # so none is left for a slower worker either
                break
            if not share.run:
                calls[self._next_task(share, address, speeds[address])] = address, share
        if not calls:
            return
        try:
            addresses = {call: address for call, (address, _) in calls.items()}
            futures = self._submitter.submit(list(calls), self._sent, addresses)
        except FailureCounter.ERRORS as error:
            self._fail([share for _, share in calls.values()], error)
            return
        for call, (_, share) in calls.items():
            share.task, share.started = futures[call], time.monotonic()
            self._tasks[share.task] = share
            self._arrivals.watch(share.task)

    def _steal(self, address: str, speeds: dict[str, float]) -> Share | None:
        now = time.monotonic()
        unfinished = [share for share in self._shares if share.rest]
        for share in unfinished:
            if share.address is None:
                share.address = address
                return share
        owned = [(share, speeds[share.address]) for share in unfinished if share.address in speeds]
        if not owned:
            return None
        last, speed = max(owned, key=lambda pair: pair[0].seconds_left(pair[1], now))
        least_gain = max(_MIN_GAIN_SECONDS, _LEAST_GAIN * (now - self._started))
        if not (taken := last.split(speed, speeds[address], now, least_gain)):
            return None
        self._shares.append(Share(address, taken))
        return self._shares[-1]

    def _next_task(self, share: Share, address: str, speed: float) -> Call:
        """Choose how many of the share's lanes the worker takes next, and build that task."""
        n_threads = self._plan.threads(self._workers.running[address])
        overhead = SECONDS_PER_TASK * len(self._workers.running)
        least = speed * max(_MIN_TASK_SECONDS, overhead / _MAX_OVERHEAD)
        left = len(share.rest)
        n_lanes = left if left < 2 * least else max(least, _TASK_FRACTION * left)
        run = share.begin(n_threads * min(ceil(n_lanes / n_threads), self._plan.task_lanes))
        share.started = time.monotonic()
        return self._call(run, n_threads, share.result, address)

    def _call(self, run: range, n_threads: int, earlier: Future | None, address: str) -> Call:
        """Build the task for the lanes in `run`, packing inputs not sent before into one."""
        span = self._lanes.span(run)
        packed, apart = {}, []  # most new inputs are slices of the rows, which are used only once
        for i, item in enumerate(span.inputs):
            if isinstance(item, Value) and item not in self._seen:
                packed[i] = item.value
            else:
                apart.append(item)
            if isinstance(item, Call) and not item.is_shared:
                self._submitter.note_use(item, address)
        self._seen.update(span.inputs[i] for i in packed)
        task = partial(accumulate_lanes, partial(_unpacked, span.read, packed), run, n_threads)
        return Call(task, [self._job, earlier, *apart], self._name)

    def _on_task_done(self, future: Future) -> None:
        if (share := self._tasks.pop(future, None)) is None:
            return
        try:
            if future.status in ("error", "cancelled"):
                future.result()
        except FailureCounter.ERRORS as error:
            self._fail([share], error)
            return
        address = share.address or ""
        if process := self._workers.running.get(address):
            self._rounds[address] += ceil(len(share.run) / self._plan.threads(process))
            elapsed = time.monotonic() - share.started
            self._seconds[address] = self._seconds.get(address, 0) + elapsed
        self._n_done += len(share.run)
        self._advance(self._lanes.count_rows(share.run))
        if share.result is not None:
            share.result.release()
        share.finish()

    def _fail(self, shares: list[Share], error: BaseException) -> None:
        self._failures.note(error, self._n_done, self._running_rows(shares[0]))
        for share in shares:
            self._abandon(share)
        self._workers.refresh(is_urgent=True)
        self._reclaim()

    def _running_rows(self, share: Share) -> list[range]:
        return [self._lanes.rows(lane) for lane in share.run]

    def _abandon(self, share: Share) -> None:
        if self._tasks.pop(share.task, None):
            self._submitter.cancel([share.task])
        if share.run or share.rest:
            self._shares.append(share.abandon())
        if not share.done:
            self._shares.remove(share)

    def _reclaim(self) -> None:
        """Requeue the lanes of paused or dead workers, and lanes whose result has been lost."""
        for share in self._shares[:]:
            is_lost = bool(share.done) and share.result.status != "finished"
            if share.address and not self._workers.is_alive(share.address):
                self._failures.blame(self._running_rows(share))
            if is_lost:
                self._submitter.cancel([share.result])
                self._advance(-self._lanes.count_rows(share.done))
                self._shares.append(Share(None, share.done))
                share.done = range(0)
            if is_lost or (share.address and share.address not in self._workers.running):
                self._abandon(share)
        if any(share.rest for share in self._shares):
            self._workers.wait()

    def _show_demand(self) -> None:
        """Submit placeholder tasks that never run, so Dask's `adapt()` sees the backlog."""
        n_waiting = self._n_later + sum(len(share.rest) for share in self._shares)
        threads = sum(process.threads for process in self._workers.running.values())
        count = min(n_waiting, max(32, 2 * threads), 1000)
        while len(self._demand) > count:
            self._demand.pop().release()
        if not self._demand and count:
            # Use the real tasks' name, from which Dask estimates their duration.
            keys = [f"{self._name}-{uuid.uuid4().hex}" for _ in range(count)]
            unmet = {"delm-next-worker": 1}
            self._demand = self._submitter.client.map(int, range(count), key=keys, resources=unmet)

    def _collect(self, total: Sum) -> None:
        """Merge the workers' results into `total`. The lanes of a lost result are requeued."""
        self._shares.sort(key=lambda share: share.done.start)
        groups = [(share.result, [share]) for share in self._shares]
        n_merged = min(max(2, _MERGED_BYTES // max(1, self._plan.state_bytes) // 4), _MOST_MERGED)
        try:
            while len(groups) > _FEW_SHARES:
                groups = [
                    self._merged(groups[i : i + n_merged]) for i in range(0, len(groups), n_merged)
                ]
            for _ in self._arrivals.during(partial(self._are_merging, groups), self._workers.wait):
                pass
            for i in range(0, len(groups), n_merged):
                futures, members = zip(*groups[i : i + n_merged], strict=True)
                for subtotals in self._submitter.fetch(list(futures)):
                    total.update(subtotals)
                fetched = {share for shares in members for share in shares}
                self._shares = [share for share in self._shares if share not in fetched]
        except FailureCounter.ERRORS as error:
            self._submitter.cancel(future for future, _ in groups)
            self._failures.note(error, self._n_done, [range(0)])
            self._workers.wait(is_urgent=True)
            self._reclaim()

    def _are_merging(self, groups: list[tuple[Future, list[Share]]]) -> bool:
        if all(future.done() for future, _ in groups):
            return False
        if any(share.result.status != "finished" for share in self._shares):
            raise CancelledError("Workers keep leaving with their results.")
        return True

    def _merged(self, groups: list[tuple[Future, list[Share]]]) -> tuple[Future, list[Share]]:
        if len(groups) == 1:
            return groups[0]
        shares = [share for _, members in groups for share in members]
        owners = (share.address or "" for share in shares)
        running = (address for address in owners if address in self._workers.running)
        call = Call(merge_subtotals, [self._job, *(future for future, _ in groups)], "merge")
        future = self._submitter.submit([call], self._sent, {call: next(running, "")})[call]
        self._arrivals.watch(future)
        return future, shares


def _unpacked(read: Callable[..., T], packed: dict[int, object], *apart: object) -> T:
    others = iter(apart)
    n_inputs = len(packed) + len(apart)
    return read(*(packed[i] if i in packed else next(others) for i in range(n_inputs)))
