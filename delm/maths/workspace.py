"""Named, thread-local scratch buffers that hot loops reuse instead of allocating.

Dask's workers return freed memory straight to the system, so each fresh temporary is faulted in
page by page. That can cost a third of the time spent on a tile of rows.
"""

import threading

import numpy as np

from delm.maths.devices import HOST, Array, Device

_LARGEST_KEPT = 80 * 2**20
_CACHED_VALUES = 2**17

_buffers = threading.local()


def slices(length: int, step: int) -> list[slice]:
    """Split range(length) into slices of `step`. None overruns, which the array API forbids."""
    return [slice(i, min(i + step, length)) for i in range(0, length, step)]


def cached_rows(array: Array) -> list[slice]:
    """Return slices of a matrix's rows, each small enough to stay in the CPU cache."""
    if not isinstance(array, np.ndarray):
        return [slice(None)]
    return slices(len(array), max(16, _CACHED_VALUES // max(1, array.shape[1])))


def product(name: str, A: Array, B: Array) -> Array:
    """Return A @ B in the scratch buffer `name`, which this thread's next use overwrites."""
    if not isinstance(A, np.ndarray):
        return A @ B
    out = temporary(name, (len(A), B.shape[1]), np.result_type(A, B))
    # matmul makes an outer product without BLAS, and slowly.
    return (np.multiply if len(B) == 1 else np.matmul)(A, B, out=out)


def temporary(name: str, shape: tuple[int, int], dtype: np.dtype, device: Device = HOST) -> Array:
    """Return an uninitialised array, valid until this thread next uses the buffer `name`."""
    if device != HOST:  # other libraries cache freed memory themselves
        return device.empty(shape, dtype)
    n_bytes = shape[0] * shape[1] * dtype.itemsize
    buffer = getattr(_buffers, name, None)
    if buffer is None or len(buffer) < n_bytes:
        buffer = np.empty(n_bytes, np.uint8)
        if n_bytes <= _LARGEST_KEPT:
            setattr(_buffers, name, buffer)
    return buffer[:n_bytes].view(dtype).reshape(shape)
