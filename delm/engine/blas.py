"""Limiting the threads of BLAS, the matrix library under NumPy and SciPy, in the whole process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module

from dask.system import CPU_COUNT
from threadpoolctl import LibController, ThreadpoolController

_LOCK = threading.Lock()
# The limits in force, of which the last applies. Jobs on several threads may end in any order.
_limits: dict[object, int] = {}
_users_counts: list[int] = []  # each library's threads before the first of those limits


@cache
def _libraries() -> list[LibController]:
    import_module("scipy.linalg")  # SciPy's own BLAS is found only once it is loaded
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _apply_limits() -> None:
    for library, users_count in zip(_libraries(), _users_counts, strict=True):
        library.set_num_threads(next(reversed(_limits.values()), users_count))


@contextmanager
def blas_threads(count: int | None) -> Iterator[None]:
    """Give BLAS `count` threads, if that is not None. Use this around tasks, never inside one."""
    if count is None:
        yield
        return
    key = object()
    with _LOCK:
        if not _limits:
            _users_counts[:] = [library.num_threads for library in _libraries()]
        # Some builds of OpenBLAS crash if they are given more threads than there are cores.
        _limits[key] = min(count, CPU_COUNT)
        _apply_limits()
    try:
        yield
    finally:
        with _LOCK:
            del _limits[key]
            _apply_limits()


def users_blas_threads() -> int:
    """Return the threads that BLAS has outside delm's limits. joblib's workers lower them."""
    with _LOCK:
        counts = _users_counts if _limits else [library.num_threads for library in _libraries()]
        return min(counts, default=CPU_COUNT)
