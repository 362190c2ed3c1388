"""The `Device` for PyTorch, on a CPU or a CUDA GPU. PyTorch is imported only at first use."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from delm.maths.devices import HOST, KINDS, Array, Device, widely_supported
from delm.maths.threads import ThreadLimits

# Below this, a copy is not worth a stream of its own.
_SMALL_COPY_BYTES = 2**12
# PyTorch rounds pinned memory up to a power of two and keeps it, so only tiles are pinned.
_MOST_PINNED_BYTES = 2**27
# cuSOLVER has been reported to fail above about 25,000 columns.
_WIDEST_EIGH = 20_000


@cache
def _torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise ImportError(
            "A device needs PyTorch, which is not installed. Install delm's gpu extra "
            '(pip install ".[gpu]" in its folder), or leave the device out to use NumPy.'
        ) from error
    return torch


def count_gpus() -> int:
    return int(_torch().cuda.device_count())


@dataclass(frozen=True)
class TorchDevice(Device):
    """A device that computes in PyTorch. Its `place` is a name such as "cpu" or "cuda:0"."""

    @property
    def is_accelerator(self) -> bool:
        return self.place != "cpu"

    def capacity(self) -> tuple[str, int] | None:
        return _checked_capacity(self)

    @contextmanager
    def computing(self) -> Iterator[None]:
        torch = _torch()
        try:
            with _FULL_PRECISION, torch.autocast(self.place.partition(":")[0], enabled=False):
                yield
        except torch.OutOfMemoryError as error:
            raise MemoryError(
                f"{self.place} ran out of memory. If other programs use it, set memory_limit to "
                "what they leave free, so that delm plans for that."
            ) from error

    def threads(self, count: int | None) -> AbstractContextManager[None]:
        return _THREAD_LIMITS.at(count)

    def _from_host(self, array: np.ndarray) -> Array:
        torch = _torch()
        array = widely_supported(array)
        # NumPy ignores the stride of an axis of length 1, and PyTorch rejects a negative one.
        tensor = torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)
        if not self.is_accelerator or array.nbytes < _SMALL_COPY_BYTES:
            return tensor.to(self.place, non_blocking=True)
        # On its own stream, the copy does not wait for the arithmetic on the tiles before it.
        # Outside `cuda.device`, leaving the stream would open a context on the first GPU.
        with torch.cuda.device(self.place), torch.cuda.stream(_copying_stream(self.place)):
            is_pinned = array.nbytes <= _MOST_PINNED_BYTES
            moved = (tensor.pin_memory() if is_pinned else tensor).to(self.place)
        moved.record_stream(torch.cuda.current_stream(self.place))
        return moved

    def _to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array.cpu().numpy())

    def into(self, out: Array, function: str, *operands: Array) -> None:
        getattr(_torch(), function)(*operands, out=out)

    def windows(self, images: Array, size: tuple[int, int]) -> Array:
        return images.unfold(1, size[0], 1).unfold(2, size[1], 1).permute(0, 1, 2, 4, 5, 3)

    def cholesky(self, A: Array) -> Array:
        factor, failed = _torch().linalg.cholesky_ex(A)
        if failed:
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        return factor

    def eigh(self, A: Array) -> tuple[Array, Array]:
        if self.is_accelerator and A.shape[0] > _WIDEST_EIGH:
            return HOST.eigh(HOST.put(A))
        return super().eigh(A)

    def solve_triangular(self, L: Array, B: Array, transposed: bool = False) -> Array:
        return _torch().linalg.solve_triangular(L.T if transposed else L, B, upper=transposed)


torch_device = KINDS["torch"] = partial(TorchDevice, "array_api_compat.torch")


@cache
def _copying_stream(place: str) -> Any:
    return _torch().cuda.Stream(place)


@cache
def _checked_capacity(device: TorchDevice) -> tuple[str, int] | None:
    torch, capacity = _torch(), None
    if device.is_accelerator:
        if (count := count_gpus()) <= torch.device(device.place).index:
            raise ValueError(
                f"There is no device {device.place}: PyTorch {torch.__version__} sees {count} CUDA "
                "devices here. Check nvidia-smi and CUDA_VISIBLE_DEVICES, install a CUDA build of "
                "PyTorch, or leave the device out to use NumPy."
            )
        card = torch.cuda.get_device_properties(device.place)
        capacity = str(card.uuid), card.total_memory
    # The check for lost precision assumes float32's 24 bits, but TF32 has only 11.
    A = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    with device.computing():
        product = device._to_host(device.put(A) @ device.put(np.eye(256, dtype=np.float32)))
    if not np.allclose(product, A, rtol=1e-6, atol=0):
        raise ValueError(
            f"{device.place} multiplies float32 in a lower precision, such as TF32, even when told "
            "not to. Unset NVIDIA_TF32_OVERRIDE and TORCH_ALLOW_TF32_CUBLAS_OVERRIDE."
        )
    return capacity


class _FullPrecision:
    """A context that turns off TF32 and bfloat16 products, then restores the user's setting.

    The setting is process-wide, so overlapping uses are counted and the last to exit restores it.
    """

    def __init__(self) -> None:
        self._lock, self._n_open = threading.Lock(), 0
        self._overall, self._each = "highest", list[tuple[Any, str]]()

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_open:
                torch, self._overall = _torch(), "highest"
                with suppress(RuntimeError):  # raised if only the newer flags were set
                    self._overall = torch.get_float32_matmul_precision()
                backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
                self._each = [(backend, _reset_precision(backend)) for backend in backends]
                # This sets the older flags and the newer ones, which must agree to be read.
                torch.set_float32_matmul_precision("highest")
            self._n_open += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._n_open -= 1
            if not self._n_open:
                _torch().set_float32_matmul_precision(self._overall)
                for backend, precision in self._each:
                    backend.fp32_precision = precision


def _reset_precision(backend: Any) -> str:
    """Clear a PyTorch backend's `fp32_precision`, and return the value that will restore it.

    The setting decides whether float32 products may use TF32. A backend whose setting is "none"
    inherits the global one, and reports that instead. So the only way to tell an inherited value
    from the backend's own is to clear it, and see whether the reported value changes.
    """
    effective, backend.fp32_precision = backend.fp32_precision, "none"
    return "none" if backend.fp32_precision == effective else str(effective)


_FULL_PRECISION = _FullPrecision()
_THREAD_LIMITS = ThreadLimits(lambda: [_torch()])
