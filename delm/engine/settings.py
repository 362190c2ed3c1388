"""The resources that delm may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from dask.utils import parse_bytes

# Dask pauses a worker at this share of its memory limit.
USABLE_SHARE = 0.8


@dataclass(frozen=True)
class Settings:
    memory_limit: int | None = None
    threads: int | None = None
    scratch: str | None = None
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
) -> Iterator[None]:
    """Limit the resources that delm uses inside a ``with`` block.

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
        Passed to fsspec for a `checkpoint` URL. They are no part of a model, and never saved.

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
        )
    )
    try:
        yield
    finally:
        _settings.reset(token)


def as_bytes(size: int | str) -> int:
    try:
        n_bytes = parse_bytes(size)
    except (ValueError, AttributeError):
        n_bytes = 0
    if n_bytes <= 1:
        raise ValueError(f"memory_limit must be a size such as '4GB' or 4e9, not {size!r}.")
    return n_bytes
