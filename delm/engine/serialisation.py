"""Serialising the values that are sent to and from a cluster's workers."""

import pickle
from typing import Any

import cloudpickle
import numpy as np


class Parcel:
    """A pickled value, wrapped so that Dask knows its size but does not traverse or log it."""

    def __init__(self, content: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self.content = content
        self._header = cloudpickle.dumps(content, protocol=5, buffer_callback=buffers.append)
        self._buffers = [np.asarray(buffer.raw()) for buffer in buffers]

    @property
    def nbytes(self) -> int:
        return len(self._header) + sum(buffer.nbytes for buffer in self._buffers)

    def __sizeof__(self) -> int:
        return self.nbytes

    def __getstate__(self) -> tuple[bytes, list[np.ndarray]]:
        return self._header, self._buffers

    def __setstate__(self, state: tuple[bytes, list[np.ndarray]]) -> None:
        # Buffers may arrive unaligned. NumPy would copy them at each use, and round differently.
        self._header, buffers = state
        self._buffers = [each.copy() if each.ctypes.data % 16 else each for each in buffers]
        self.content = pickle.loads(self._header, buffers=self._buffers)


def run_on_worker(*parcels: Any) -> Parcel:
    """Unwrap the arguments, call the first with the rest, and wrap the result in a `Parcel`."""
    function, *inputs = (item.content if isinstance(item, Parcel) else item for item in parcels)
    return Parcel(function(*inputs))
