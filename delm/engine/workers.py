"""Tracking which workers a cluster has now, and how fast each one has been."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import distributed
from dask.utils import format_time
from distributed.system import MEMORY_LIMIT

from delm.engine.calls import Process, T
from delm.engine.watching import log
from delm.settings import USABLE_SHARE, current_settings

# How often to ask the scheduler, unless asking is slow.
POLL_SECONDS = 0.2
_MAX_POLLING_FRACTION = 0.05
_QUIET_SECONDS = 3
# The memory that an idle worker already uses for its imports.
_IDLE_WORKER_BYTES = 200_000_000
# A worker's speed is averaged over about this long, and a change by a smaller factor is noise.
_PACE_SECONDS, _MIN_CHANGE = 2, 1.2


@dataclass
class Pace:
    """The speed of a worker's threads relative to the average: `recent` is a moving average.

    Work is divided by `settled`, which follows only large changes, so that cached rows seldom move.
    """

    recent: float = 1
    settled: float = 1

    def observe(self, pace: float, seconds: float) -> None:
        self.recent += (pace - self.recent) * seconds / (seconds + _PACE_SECONDS)
        if max(self.recent / self.settled, self.settled / self.recent) > _MIN_CHANGE:
            self.settled = self.recent


class Workers:
    """A view of a cluster's workers, which `refresh` keeps up to date.

    Attributes
    ----------
    running
        The workers that accept tasks, in the order of `slots`, excluding paused and retiring ones.
    slots
        Worker addresses at stable indices. A new worker takes the index of one that has left.
    """

    def __init__(self, client: distributed.Client) -> None:
        self._client, self._settings = client, current_settings()
        self._known: dict[str, Process] = {}
        self._due = 0.0
        self.running: dict[str, Process] = {}
        self.slots: list[str] = []
        self.paces: dict[str, Pace] = {}
        self.wait()

    def is_alive(self, address: str) -> bool:
        return address in self._known

    def at_slot(self, slot: int) -> str:
        address = self.slots[slot % len(self.slots)]
        return address if address in self.running else [*self.running][slot % len(self.running)]

    def refresh(self, is_urgent: bool = False) -> bool:
        """Poll the scheduler for its workers, if due or urgent. Return whether it was polled."""
        if (started := time.monotonic()) < self._due and not is_urgent:
            return False
        if self._client.status not in ("running", "connecting"):
            raise ConnectionError("The Dask client was closed while delm was using its workers.")
        # Not `scheduler_info`, whose cache a periodic update may cut short before 2026.11.
        found = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]
        now = time.monotonic()
        self._due = now + max(POLL_SECONDS, (now - started) / _MAX_POLLING_FRACTION)
        able = {a for a, worker in found.items() if worker["status"] == "running"}
        self._known = {a: process for a, process in self._known.items() if a in found}
        if newcomers := sorted(able - set(self._known)):
            self._admit({address: found[address] for address in newcomers})
        self.running = {a: self._known[a] for a in self.slots if a in able and a in self._known}
        return True

    def wait(self, is_urgent: bool = False, count: int = 1) -> None:
        """Wait until the cluster has at least `count` running workers, or time out."""
        self.refresh(is_urgent)
        if len(self.running) >= count:
            return
        lack = "no running worker" if count == 1 else f"fewer than {count} running workers"
        started = time.monotonic()
        patience = self._settings.worker_timeout
        has_warned = False
        demand = self._client.submit(int, pure=False)  # work makes an adaptive cluster grow
        try:
            while len(self.running) < count:
                waited = time.monotonic() - started
                if waited > _QUIET_SECONDS and not has_warned:
                    log.warning(
                        f"delm is waiting for {self._client.scheduler.address}, which has {lack}."
                    )
                    has_warned = True
                if waited > patience:
                    raise TimeoutError(
                        f"The cluster has had {lack} for {format_time(patience)}. Start "
                        "some, or look in their logs for why they stopped or paused. To wait "
                        "longer, set worker_timeout in delm.config, or --worker-timeout."
                    )
                time.sleep(POLL_SECONDS)
                self.refresh(is_urgent=True)
        finally:
            demand.release()

    def ask(self, function: Callable[[], T], addresses: Sequence[str] = ()) -> dict[str, T]:
        """Run `function` on the given workers, or all. Omit results of workers that die."""

        def answer() -> tuple[bool, object]:  # separates its own errors from a dying worker's
            try:
                return False, function()
            except Exception as error:
                return True, error

        answers = self._client.run(answer, workers=list(addresses) or None, on_error="ignore")
        for is_error, result in answers.values():
            if is_error:
                raise result
        return {address: result for address, (_, result) in answers.items()}

    def _admit(self, newcomers: dict[str, dict]) -> None:
        self._require_this_delm(list(newcomers))
        vacant = (i for i, address in enumerate(self.slots[:]) if address not in self._known)
        for address, worker in newcomers.items():
            memory = self._usable(worker["memory_limit"])
            self._known[address] = Process(worker["nthreads"], memory, address)
            self.paces[address] = Pace()
            slot = next(vacant, len(self.slots))
            self.slots[slot : slot + 1] = [address]
        if (device := self._settings.device) is not None:
            self._limit_to(self.ask(device.capacity))

    def _limit_to(self, cards: dict[str, tuple[str, int] | None]) -> None:
        """Cap each worker's usable memory at its share of the memory of the GPU that it uses."""
        n_users = Counter(cards.values())
        for address, process in self._known.items():
            if card := cards.get(address):
                share = int(USABLE_SHARE * card[1]) // n_users[card]
                self._known[address] = replace(process, memory=min(process.memory, share))

    def _require_this_delm(self, addresses: list[str]) -> None:
        def version() -> str:  # sent by value, so that it runs where delm is missing
            try:
                return f"delm {__import__('delm').__version__}"
            except ImportError:
                return "no delm"

        for address, found in self.ask(version, addresses).items():
            if found != version():
                raise ImportError(
                    f"The worker at {address} has {found}, and this process has {version()}. "
                    "Install the same version on every worker."
                )

    def _usable(self, limit: int | None) -> int:
        limit = limit or MEMORY_LIMIT
        usable = max(int(USABLE_SHARE * limit) - _IDLE_WORKER_BYTES, limit // 10)
        return min(usable, self._settings.memory_limit or usable)
