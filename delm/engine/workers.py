"""Which workers a cluster has now, and how fast each has been."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import distributed
from dask.utils import format_time
from distributed.system import MEMORY_LIMIT

from delm.engine.calls import Process
from delm.settings import USABLE_SHARE, current_settings

# How often to ask the scheduler, unless asking is slow.
POLL_SECONDS = 0.2
_MOST_SHARE_OF_POLLING = 0.05
_QUIET_SECONDS = 3
# An idle worker already holds its imports.
_IDLE_WORKER_BYTES = 200_000_000
# A pace is averaged over about this long, and a smaller change than this is noise.
_PACE_SECONDS, _LEAST_CHANGE = 2, 1.2

_log = logging.getLogger("delm")


@dataclass
class Pace:
    """How fast a worker's threads are, where 1 is usual.

    Shares follow the `settled` figure, which seldom moves, so that cached rows stay where they are.
    """

    recent: float = 1
    settled: float = 1

    def observe(self, pace: float, seconds: float) -> None:
        self.recent += (pace - self.recent) * seconds / (seconds + _PACE_SECONDS)
        if max(self.recent / self.settled, self.settled / self.recent) > _LEAST_CHANGE:
            self.settled = self.recent


class Workers:
    """A view of the workers, which `refresh` keeps up to date.

    Attributes
    ----------
    running
        Those that take work, in the order of their slots. Paused and retiring ones are left out.
    slots
        An address for each worker seen so far. A newcomer takes the slot of one that has gone.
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
        """Ask the scheduler, if it is time to. Gives whether it was."""
        if (started := time.monotonic()) < self._due and not is_urgent:
            return False
        if self._client.status not in ("running", "connecting"):
            raise ConnectionError("The Dask client was closed while delm was using its workers.")
        # Not `scheduler_info`, whose cache a periodic update may cut short before 2026.11.
        found = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]
        now = time.monotonic()
        self._due = now + max(POLL_SECONDS, (now - started) / _MOST_SHARE_OF_POLLING)
        able = {a for a, worker in found.items() if worker["status"] == "running"}
        self._known = {a: process for a, process in self._known.items() if a in found}
        if newcomers := sorted(able - set(self._known)):
            self._admit({address: found[address] for address in newcomers})
        self.running = {a: self._known[a] for a in self.slots if a in able and a in self._known}
        return True

    def wait(self, is_urgent: bool = False, count: int = 1) -> None:
        """Refresh the view, and wait until it has that many running workers."""
        self.refresh(is_urgent)
        if len(self.running) >= count:
            return
        lack = "no running worker" if count == 1 else f"fewer than {count} running workers"
        started = time.monotonic()
        patience = self._settings.worker_timeout
        is_said = False
        demand = self._client.submit(int, pure=False)  # work makes an adaptive cluster grow
        try:
            while len(self.running) < count:
                waited = time.monotonic() - started
                if waited > _QUIET_SECONDS and not is_said:
                    _log.warning(
                        f"delm is waiting for {self._client.scheduler.address}, which has {lack}."
                    )
                    is_said = True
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

    def ask(self, function: Callable[[], Any], addresses: Sequence[str] = ()) -> dict[str, Any]:
        """Call a function on these workers, or on all. Any that die meanwhile are left out."""

        def answer() -> tuple[bool, Any]:  # tells its errors from those of a dying worker
            try:
                return False, function()
            except Exception as error:
                return True, error

        answers = self._client.run(answer, workers=list(addresses) or None, on_error="ignore")
        for is_error, result in answers.values():
            if is_error:
                raise result
        return {address: result for address, (_, result) in answers.items()}

    def _admit(self, newcomers: dict[str, Any]) -> None:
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
        """Plan for no more memory than each worker's share of its accelerator."""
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
