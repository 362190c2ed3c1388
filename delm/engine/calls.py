"""Work described apart from where it runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from delm.data.spans import Value

T = TypeVar("T")
Advance = Callable[[int], object]


def unwatched(n_rows: int) -> None:
    """The `Advance` of work that has no progress bar."""


@dataclass(frozen=True)
class Process:
    """A process that runs calls: its threads, and the bytes that delm may allocate in it."""

    threads: int
    memory: int
    address: str | None = None


class Deferred(Value):
    """A value that the driver fetches each time it is to be sent, and so need not hold."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    @property
    def value(self) -> Any:
        return self._fetch()


@dataclass(eq=False)
class Call:
    """`function(*inputs)`, where an input is a `Value`, a `Call` or a Dask future.

    Attributes
    ----------
    lane
        Calls in one lane run on one worker, if it lives.
    start, rows
        The first row that it reads, and how many.
    kept
        The result, or its future, once an executor has been asked to keep it.
    is_shared
        Whether every worker will use that result, so that moving it gains nothing.
    """

    function: Callable[..., Any]
    inputs: Sequence[Any] = ()
    name: str = "delm"
    lane: int = 0
    start: int = 0
    rows: int = 0
    kept: Any = None
    is_shared: bool = False


def dependencies_first(roots: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """The nodes that `roots` reach, each after those it needs. Long chains cannot overflow it."""
    ordered: list[T] = []
    seen: set[T] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((needed, False) for needed in needs(node))
    return ordered
