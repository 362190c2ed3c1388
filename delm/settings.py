"""`delm.config`, which sets the memory, threads, device and scratch folder that delm uses."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any

from dask.utils import parse_bytes, parse_timedelta

if TYPE_CHECKING:
    from delm.maths.devices import Device

# Dask pauses a worker at this fraction of its memory limit.
USABLE_SHARE = 0.8


@dataclass(frozen=True)
class Settings:
    memory_limit: int | None = None
    threads: int | None = None
    scratch: str | None = None
    device: "Device | None" = None
    worker_timeout: float = 3600
    storage_options: dict[str, Any] | None = field(default=None, repr=False)


_settings: ContextVar[Settings] = ContextVar("delm settings")


def current_settings() -> Settings:
    return _settings.get(Settings())


@contextmanager
def config(
    *,
    memory_limit: int | str | None = None,
    threads: int | None = None,
    scratch: str | os.PathLike[str] | None = None,
    storage_options: dict[str, Any] | None = None,
    device: object = None,
    worker_timeout: float | str | None = None,
) -> Iterator[None]:
    """Choose the resources that delm uses inside a ``with`` block.

    Arguments left out keep the values of any enclosing block.

    Parameters
    ----------
    memory_limit : int or str, optional
        The bytes that delm may allocate in any one process, such as ``"4GB"``. By default, 80% of
        this machine's memory, and on a cluster what each worker's own limit leaves free.
    threads : int, optional
        Cores to use in this process. By default, all of them.
    scratch : path or URL, optional
        Where to cache layer outputs that do not fit in memory. Workers must be able to reach it.
        By default, Dask's temporary directory.
    storage_options : dict, optional
        Passed to fsspec for a `checkpoint` or `scratch` URL. They are never saved with a model.
    device : str or torch.device, optional
        The PyTorch device to compute on: ``"cuda"``, ``"cuda:1"`` or ``"cpu"``. On a cluster, each
        worker uses its own. By default, NumPy is used. Models and outputs are always NumPy.
    worker_timeout : float or str, optional
        How long to wait while a cluster has no running worker: seconds, or a string such as
        ``"10min"``. The default is an hour, and ``math.inf`` waits for ever.

    Examples
    --------
    >>> with delm.config(memory_limit="2GB", threads=4):  # doctest: +SKIP
    ...     model.fit(X, y)
    """
    outer = current_settings()
    if threads is not None and (not isinstance(threads, Integral) or threads < 1):
        raise ValueError(f"threads must be a positive integer, not {threads!r}.")
    token = _settings.set(
        Settings(
            memory_limit=outer.memory_limit if memory_limit is None else as_bytes(memory_limit),
            threads=outer.threads if threads is None else int(threads),
            scratch=outer.scratch if scratch is None else os.fspath(scratch),
            storage_options=storage_options or outer.storage_options,
            device=outer.device if device is None else _as_device(device),
            worker_timeout=_as_seconds(
                outer.worker_timeout if worker_timeout is None else worker_timeout
            ),
        )
    )
    try:
        yield
    finally:
        _settings.reset(token)


def is_on_worker() -> bool:
    from distributed import get_worker

    with suppress(ValueError):
        get_worker()
        return True
    return False


def as_bytes(size: int | str) -> int:
    try:
        n_bytes = parse_bytes(size)
    except (ValueError, AttributeError):
        n_bytes = 0
    if n_bytes <= 1:
        raise ValueError(f"memory_limit must be a size such as '4GB' or 4e9, not {size!r}.")
    return n_bytes


def _as_seconds(duration: float | str) -> float:
    with suppress(KeyError, ValueError, TypeError, IndexError):
        is_text = isinstance(duration, str) and duration != "inf"
        seconds = parse_timedelta(duration) if is_text else float(duration)
        if seconds >= 0:
            return float(seconds)
    raise ValueError(f"worker_timeout must be a time such as 600 or '10min', not {duration!r}.")


def _as_device(device: object) -> "Device":
    from delm.maths.devices import Device  # imported late, to keep `delm --help` fast
    from delm.maths.torch_device import torch_device

    if isinstance(device, Device):
        return device
    name = str(device)
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise ValueError(
            f"device must be 'cpu', 'cuda' or such as 'cuda:1', not {device!r}. Other devices lack "
            "the float64 that the solvers need, or have not been tried."
        )
    return torch_device("cuda:0" if name == "cuda" else name)
