"""Memory that a hot loop reuses.

Dask's workers hand freed memory straight back to the system, so each fresh temporary is faulted in
page by page. In a tile's worth of work that can cost a third of the time.
"""

import threading

import numpy as np

_LARGEST_KEPT = 80 * 2**20

_buffers = threading.local()


def product(name: str, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """A @ B, valid until this thread next uses `name`."""
    out = temporary(name, (len(A), B.shape[1]), np.result_type(A, B))
    # matmul makes an outer product without BLAS, and slowly.
    return (np.multiply if len(B) == 1 else np.matmul)(A, B, out=out)


def temporary(name: str, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array, valid until this thread next uses `name`."""
    n_bytes = shape[0] * shape[1] * dtype.itemsize
    buffer = getattr(_buffers, name, None)
    if buffer is None or len(buffer) < n_bytes:
        buffer = np.empty(n_bytes, np.uint8)
        if n_bytes <= _LARGEST_KEPT:
            setattr(_buffers, name, buffer)
    return buffer[:n_bytes].view(dtype).reshape(shape)
