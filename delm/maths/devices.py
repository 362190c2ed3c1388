"""Where arrays live, and the few things that kernels need beyond the Python array API.

A kernel is written once, against the namespace of the arrays that it is given. The engine decides
where those are.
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
    """A place for the arrays of one library. Subclasses use what theirs has beyond the standard."""

    library: str
    place: Any

    @property
    def xp(self) -> Any:
        return _module(self.library)

    @property
    def is_accelerator(self) -> bool:
        """Whether it has memory of its own, and needs long tiles to keep it busy."""
        return False

    def block_size(self, n_cached: int) -> int:
        """How many values a loop should take at a time, if a processor's cache holds `n_cached`."""
        return n_cached * (64 if self.is_accelerator else 1)

    def capacity(self) -> tuple[str, int] | None:
        """Check that it works here. Give an accelerator's identity, and its memory in bytes."""
        return None

    def computing(self) -> AbstractContextManager[Any]:
        """Hold the library to full precision. Blocks may overlap, in any threads."""
        return nullcontext()

    def threads(self, count: int | None) -> AbstractContextManager[Any]:
        """Limit the library's own threads, in the whole process."""
        return nullcontext()

    def put(self, value: Any) -> Any:
        """Move an array, a `Portable` or a container of them here. Other values stay the same."""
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

    def dtype(self, dtype: Any) -> Any:
        """The library's own name for a NumPy dtype, or for one of its own."""
        return getattr(self.xp, dtype.name) if isinstance(dtype, np.dtype) else dtype

    def zeros(self, shape: int | tuple[int, ...], dtype: Any = np.dtype(float)) -> Array:  # noqa: B008
        return self.xp.zeros(shape, dtype=self.dtype(dtype), device=self.place)

    def ones(self, shape: int | tuple[int, ...], dtype: Any = np.dtype(float)) -> Array:  # noqa: B008
        return self.xp.ones(shape, dtype=self.dtype(dtype), device=self.place)

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        return self.xp.empty(shape, dtype=self.dtype(dtype), device=self.place)

    def arange(self, *bounds: int) -> Array:
        return self.xp.arange(*bounds, device=self.place)

    def into(self, out: Array, function: str, *operands: Any) -> None:
        """Write the result of one of the namespace's functions to `out`."""
        out[...] = self.xp.astype(getattr(self.xp, function)(*operands), out.dtype)

    def windows(self, images: Array, size: tuple[int, int]) -> Array:
        """The patches of images (n, y, x, channel), with the axes (n, y, x, dy, dx, channel)."""
        (height, width) = (images.shape[1 + i] - size[i] + 1 for i in (0, 1))
        stack = self.xp.stack
        rows = stack([images[:, :, dx : dx + width, :] for dx in range(size[1])], axis=3)
        return stack([rows[:, dy : dy + height, ...] for dy in range(size[0])], axis=3)

    def cholesky(self, A: Array) -> Array:
        """The lower factor, from A's lower triangle, which may be lost. Raises `LinAlgError`."""
        return self.xp.linalg.cholesky(A)

    def solve_triangular(self, L: Array, B: Array, transposed: bool = False) -> Array:
        """L⁻¹B or L⁻ᵀB, from L's lower triangle."""
        L = self.xp.tril(L)
        return self.xp.linalg.solve(L.T if transposed else L, B)

    def solve_cholesky(self, L: Array, B: Array) -> Array:
        """(LLᵀ)⁻¹B."""
        return self.solve_triangular(L, self.solve_triangular(L, B), transposed=True)

    def eigh(self, A: Array) -> tuple[Array, Array]:
        """Ascending eigenvalues and their vectors, from A's lower triangle, which may be lost."""
        values, vectors = self.xp.linalg.eigh(A)
        return values, vectors


@dataclass(frozen=True)
class _Host(Device):
    """NumPy and SciPy, which can work in place."""

    @property
    def xp(self) -> Any:
        return np

    def _from_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def dtype(self, dtype: Any) -> Any:
        return dtype

    def zeros(self, shape: int | tuple[int, ...], dtype: Any = float) -> np.ndarray:
        # Not np.zeros: its pages would each fault twice, when first read and when first written.
        return np.full(shape, 0, dtype)

    def into(self, out: np.ndarray, function: str, *operands: Any) -> None:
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
    """A value that can compute on any device. Its arrays and portable parts move with it."""

    device = HOST

    def to(self, device: Device) -> Self:
        """Give it with its arrays on `device`. It may share them with this one."""
        moved = copy.copy(self)
        vars(moved).update(device.put(vars(self)), device=device)
        return moved

    def but(self, **changes: Any) -> Self:
        """Give it with other values of the same kinds, unchecked and on the same device."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed


_module = cache(import_module)
# For each library that has a subclass of `Device`: how to make it from the name of a place.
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
    """The NumPy dtype that matches an array's own."""
    dtype = array.dtype
    return dtype if isinstance(dtype, np.dtype) else np.dtype(str(dtype).rpartition(".")[2])


def cast(array: Array, dtype: Any, copy: bool = False) -> Array:
    """Convert to a dtype of NumPy's, or of the array's own library."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=copy)
    device = device_of(array)
    return device.xp.astype(array, device.dtype(dtype), copy=copy)


def overwrite(out: Array, function: str, *operands: Any) -> Array:
    """Write a function of the namespace to `out`. Its operand is `out` too, unless others are."""
    device_of(out).into(out, function, *(operands or (out,)))
    return out


def widely_supported(array: np.ndarray) -> np.ndarray:
    """The same values, in a dtype and a layout that every array library computes with."""
    kind, size = array.dtype.kind, array.dtype.itemsize
    if kind == "f":
        dtype = np.dtype(np.float32 if size <= 4 else np.float64)
    elif kind == "u" and size > 1:
        dtype = np.promote_types(array.dtype, np.float32)
    else:
        dtype = array.dtype.newbyteorder("=")
    return np.require(array, dtype, ["A", "W"] if array.flags.forc else ["A", "W", "C"])
