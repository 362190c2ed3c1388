"""Sharing the cores: limits on a library's threads, and noticing that the cores are busy."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

# The cores count as busy if a thread spent this share of its time waiting for one. They then count
# as busy for this many times the wait, so that finding out again costs little.
_BUSY_SHARE, _BUSY_FOR = 0.25, 20


class Library(Protocol):
    """A library with a pool of threads, such as OpenBLAS or PyTorch."""

    def get_num_threads(self) -> int: ...

    def set_num_threads(self, count: int, /) -> object: ...


class ThreadLimits:
    """The limits on the threads of some libraries, which hold in the whole process.

    The latest limit applies. Jobs on several threads may end in any order, and the user's own
    settings return when the last has ended.
    """

    def __init__(self, libraries: Callable[[], Sequence[Library]]) -> None:
        self._libraries = libraries
        self._lock = threading.Lock()
        self._limits: dict[object, int] = {}
        self._users_counts: list[int] = []

    def users_counts(self) -> list[int]:
        """Return the threads that each library has outside these limits."""
        with self._lock:
            return self._counts_outside()

    @contextmanager
    def at(self, count: int | None) -> Iterator[None]:
        """Give each library `count` threads, if that is not None."""
        if count is None:
            yield
            return
        key = object()
        try:  # first, so that an interrupt cannot leave the limit in force
            with self._lock:
                self._users_counts = self._counts_outside()
                self._limits[key] = count
                self._apply()
            yield
        finally:
            with self._lock:
                if self._limits.pop(key, None):
                    self._apply()

    def _counts_outside(self) -> list[int]:
        if self._limits:
            return self._users_counts
        return [library.get_num_threads() for library in self._libraries()]

    def _apply(self) -> None:
        for library, users_count in zip(self._libraries(), self._users_counts, strict=True):
            library.set_num_threads(next(reversed(self._limits.values()), users_count))


class Cores:
    """Tracks whether other work is competing for the cores.

    Threads that meet at every training step are then slower than one thread alone, because they all
    wait for whichever has lost its core.
    """

    def __init__(self) -> None:
        self._busy_until = 0.0

    @property
    def are_busy(self) -> bool:
        return time.perf_counter() < self._busy_until

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Measure how long this thread is kept off a core, around work that never sleeps."""
        started, used_before = time.perf_counter(), time.thread_time()
        yield
        now = time.perf_counter()
        waited = now - started - (time.thread_time() - used_before)
        if waited > _BUSY_SHARE * (now - started):
            self._busy_until = now + _BUSY_FOR * waited


CORES = Cores()
