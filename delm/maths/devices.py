"""Devices (NumPy, PyTorch or another array library), and operations the array API lacks.

Numerical code is written once, against the namespace `xp` of the arrays that it receives. The
engine decides which device holds those arrays. The *host* is NumPy, in main memory.
"""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Self

import numpy as np
import scipy.linalg
from array_api_compat import array_namespace, is_array_api_obj
from numpy.lib.stride_tricks import as_strided

Array = Any  # of NumPy, or of any other library that follows the array API


@dataclass(frozen=True)
class Device:
    """An array library plus a location for its arrays, such as PyTorch on "cuda:0".

    These methods use only the array API standard. Subclasses use their library's faster routines.
    """

    library: str
    place: Any

    @property
    def xp(self) -> Any:
        return _module(self.library)

    @property
    def is_accelerator(self) -> bool:
        """Whether the device, like a GPU, has its own memory and needs large batches."""
        return False

    def block_size(self, n_cached: int) -> int:
        """Return how many values to process at once, given how many fit in a CPU's cache."""
        return n_cached * (64 if self.is_accelerator else 1)

    def capacity(self) -> tuple[str, int] | None:
        """Check that the device works. Return a GPU's (UUID, memory in bytes), or else None."""
        return None

    def computing(self) -> AbstractContextManager[None]:
        """Return a context that turns off reduced precision, such as TF32. Thread-safe."""
        return nullcontext()

    def threads(self, count: int | None) -> AbstractContextManager[None]:
        """Return a context that limits the array library's threads, in the whole process."""
        return nullcontext()

    def put(self, value: Any) -> Any:
        """Move an array, a `Portable` or a container of them to this device. Keep the rest."""
        if type(value) is np.ndarray:
            return self._from_host(value)
        if isinstance(value, Portable):
            return value.to(self)
        if isinstance(value, dict):
            return type(value)({key: self.put(item) for key, item in value.items()})
        if isinstance(value, list | tuple):
            return type(value)(map(self.put, value))
        if isinstance(value, np.ndarray | np.generic) or not is_array_api_obj(value):
            return value
        source = device_of(value)
        return value if source == self else self._from_host(source._to_host(value))

    def _from_host(self, array: np.ndarray) -> Array:
        return self.xp.asarray(widely_supported(array), device=self.place)

    def _to_host(self, array: Array) -> np.ndarray:
        host = self.xp.from_dlpack(np.empty(0)).device
        return np.array(np.from_dlpack(array.to_device(host)))

    def dtype(self, dtype: object) -> object:
        """Convert a NumPy dtype to this library's dtype. Return any other dtype unchanged."""
        return getattr(self.xp, dtype.name) if isinstance(dtype, np.dtype) else dtype

    def zeros(self, shape: int | tuple[int, ...], dtype: object = np.dtype(float)) -> Array:
        return self.xp.zeros(shape, dtype=self.dtype(dtype), device=self.place)

    def ones(self, shape: int | tuple[int, ...], dtype: object = np.dtype(float)) -> Array:
        return self.xp.ones(shape, dtype=self.dtype(dtype), device=self.place)

    def empty(self, shape: int | tuple[int, ...], dtype: object) -> Array:
        return self.xp.empty(shape, dtype=self.dtype(dtype), device=self.place)

    def arange(self, *bounds: int) -> Array:
        return self.xp.arange(*bounds, device=self.place)

    def into(self, out: Array, function: str, *operands: Array) -> None:
        """Call the array library's function of this name, writing the result to `out`."""
        out[...] = self.xp.astype(getattr(self.xp, function)(*operands), out.dtype)

    def windows(self, images: Array, size: tuple[int, int]) -> Array:
        """Return the sliding windows of images (n, y, x, c), as (n, y, x, dy, dx, c)."""
        (height, width) = (images.shape[1 + i] - size[i] + 1 for i in (0, 1))
        stack = self.xp.stack
        rows = stack([images[:, :, dx : dx + width, :] for dx in range(size[1])], axis=3)
        return stack([rows[:, dy : dy + height, ...] for dy in range(size[0])], axis=3)

    def cholesky(self, A: Array) -> Array:
        """Return A's lower Cholesky factor, or raise `LinAlgError`. May overwrite A.

        Only the lower triangle of A is read.
        """
        return self.xp.linalg.cholesky(A)

    def solve_triangular(self, L: Array, B: Array, transposed: bool = False) -> Array:
        """Return L⁻¹B, or L⁻ᵀB if `transposed`. Only the lower triangle of L is read."""
        L = self.xp.tril(L)
        return self.xp.linalg.solve(L.T if transposed else L, B)

    def solve_cholesky(self, L: Array, B: Array) -> Array:
        """Return (LLᵀ)⁻¹B, given the lower Cholesky factor L."""
        return self.solve_triangular(L, self.solve_triangular(L, B), transposed=True)

    def eigh(self, A: Array) -> tuple[Array, Array]:
        """Return A's ascending eigenvalues and their eigenvectors. May overwrite A.

        Only the lower triangle of A is read.
        """
        values, vectors = self.xp.linalg.eigh(A)
        return values, vectors


@dataclass(frozen=True)
class _Host(Device):
    """The default device: NumPy arrays in main memory, with SciPy's in-place linear algebra."""

    @property
    def xp(self) -> Any:
        return np

    def _from_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def dtype(self, dtype: object) -> object:
        return dtype

    def zeros(self, shape: int | tuple[int, ...], dtype: Any = float) -> np.ndarray:
        # Not np.zeros: its pages would each fault twice, when first read and when first written.
        return np.full(shape, 0, dtype)

    def into(self, out: np.ndarray, function: str, *operands: Array) -> None:
        getattr(np, function)(*operands, out=out)

    def windows(self, images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        (n, height, width, channels), strides = images.shape, images.strides
        shape = n, height - size[0] + 1, width - size[1] + 1, *size, channels
        return as_strided(images, shape, strides[:3] + strides[1:], writeable=False)

    def cholesky(self, A: np.ndarray) -> np.ndarray:
        return scipy.linalg.cho_factor(A, lower=True, overwrite_a=True, check_finite=False)[0]

    def solve_triangular(
        self, L: np.ndarray, B: np.ndarray, transposed: bool = False
    ) -> np.ndarray:
        return scipy.linalg.solve_triangular(L, B, int(transposed), lower=True, check_finite=False)

    def solve_cholesky(self, L: np.ndarray, B: np.ndarray) -> np.ndarray:
        return scipy.linalg.cho_solve((L, True), B, check_finite=False)

    def eigh(self, A: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, vectors = scipy.linalg.eigh(A, overwrite_a=True, check_finite=False, driver="evd")
        return values, vectors


HOST: Device = _Host("numpy", "cpu")


class Portable:
    """A mixin for objects that can be moved to a device, with all the arrays that they hold."""

    device = HOST

    def to(self, device: Device) -> Self:
        """Return a shallow copy whose arrays are on `device`. Arrays already there are shared."""
        moved = copy.copy(self)
        vars(moved).update(device.put(vars(self)), device=device)
        return moved

    def but(self, **changes: object) -> Self:
        """Return a copy with some fields replaced, on the same device.

        Unlike `dataclasses.replace`, this does not call `__init__`, so no field is validated.
        """
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed


_module = cache(import_module)
# Maps the module of an array type to a function that makes its `Device` from a name like "cuda:0".
KINDS: dict[str, Callable[[str], Device]] = {}


def device_of(array: Array) -> Device:
    if isinstance(array, np.ndarray | np.generic):
        return HOST
    if kind := KINDS.get(type(array).__module__):
        return kind(str(array.device))
    return Device(array_namespace(array).__name__, array.device)


def namespace(array: Array) -> Any:
    return device_of(array).xp


def dtype_of(array: Array) -> np.dtype:
    """Return the NumPy dtype equivalent to the dtype of an array from any library."""
    dtype = array.dtype
    return dtype if isinstance(dtype, np.dtype) else np.dtype(str(dtype).rpartition(".")[2])


def cast(array: Array, dtype: Any, copy: bool = False) -> Array:
    """Convert an array from any library to `dtype`, which may be NumPy's or that library's."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=copy)
    device = device_of(array)
    return device.xp.astype(array, device.dtype(dtype), copy=copy)


def overwrite(out: Array, function: str, *operands: Array) -> Array:
    """Compute `xp.function(*operands)` into `out` and return `out`, the default operand."""
    device_of(out).into(out, function, *(operands or (out,)))
    return out


def widely_supported(array: np.ndarray) -> np.ndarray:
    """Convert an array to a dtype and memory layout that every array library accepts."""
    kind, size = array.dtype.kind, array.dtype.itemsize
    if kind == "f":
        dtype = np.dtype(np.float32 if size <= 4 else np.float64)
    elif kind == "u" and size > 1:
        dtype = np.promote_types(array.dtype, np.float32)
    else:
        dtype = array.dtype.newbyteorder("=")
    return np.require(array, dtype, ["A", "W"] if array.flags.forc else ["A", "W", "C"])
