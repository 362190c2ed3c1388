"""Limiting the threads of BLAS, the matrix library under NumPy and SciPy, in the whole process."""

from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module

from dask.system import CPU_COUNT
from threadpoolctl import LibController, ThreadpoolController

from delm.maths.threads import ThreadLimits


@cache
def _libraries() -> list[LibController]:
    import_module("scipy.linalg")  # SciPy's own BLAS is found only once it is loaded
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


_LIMITS = ThreadLimits(_libraries)


def blas_threads(count: int | None) -> AbstractContextManager[None]:
    """Give BLAS `count` threads, if that is not None. Use this around tasks, never inside one."""
    # Some builds of OpenBLAS crash if they are given more threads than there are cores.
    return _LIMITS.at(count and min(count, CPU_COUNT))


def users_blas_threads() -> int:
    """Return the threads that BLAS has outside delm's limits. joblib's workers lower them."""
    return min(_LIMITS.users_counts(), default=CPU_COUNT)
