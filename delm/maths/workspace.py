"""Memory that a hot loop reuses.

Dask's workers hand freed memory straight back to the system, so each fresh temporary is faulted in
page by page. In a tile's worth of work that can cost a third of the time.
"""

import threading
from typing import Any

import numpy as np

from delm.maths.devices import HOST, Array, Device

_LARGEST_KEPT = 80 * 2**20
_CACHED_VALUES = 2**17

_buffers = threading.local()


def slices(length: int, step: int) -> list[slice]:
    """Cut a length into steps. None runs past the end, which the array API does not allow."""
    return [slice(i, min(i + step, length)) for i in range(0, length, step)]


def cached_rows(array: Array) -> list[slice]:
    """Cut a matrix into runs of rows that stay in cache through several elementwise steps."""
    if not isinstance(array, np.ndarray):
        return [slice(None)]
    return slices(len(array), max(16, _CACHED_VALUES // max(1, array.shape[1])))


def product(name: str, A: Array, B: Array) -> Array:
    """A @ B, valid until this thread next uses `name`."""
    if not isinstance(A, np.ndarray):
        return A @ B
    out = temporary(name, (len(A), B.shape[1]), np.result_type(A, B))
    # matmul makes an outer product without BLAS, and slowly.
    return (np.multiply if len(B) == 1 else np.matmul)(A, B, out=out)


def temporary(name: str, shape: tuple[int, int], dtype: Any, device: Device = HOST) -> Array:
    """An uninitialised array, valid until this thread next uses `name`."""
    if device != HOST:  # whose library keeps freed memory itself
        return device.empty(shape, dtype)
    n_bytes = shape[0] * shape[1] * dtype.itemsize
    buffer = getattr(_buffers, name, None)
    if buffer is None or len(buffer) < n_bytes:
        buffer = np.empty(n_bytes, np.uint8)
        if n_bytes <= _LARGEST_KEPT:
            setattr(_buffers, name, buffer)
    return buffer[:n_bytes].view(dtype).reshape(shape)
