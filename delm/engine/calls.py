"""Data classes for a task and for a worker's resources, shared by both executors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from dask.typing import Key

from delm.data.spans import Value

T = TypeVar("T")
Advance = Callable[[int], object]  # moves a progress bar on by a number of rows
Graph = dict[Key, Any]  # a Dask task graph


def no_progress(n_rows: int) -> None:
    """Ignore a report of progress. This is the default for work without a progress bar."""


@dataclass(frozen=True)
class Process:
    """The threads of a worker or the local process, and the bytes delm may allocate there."""

    threads: int
    memory: int
    address: str | None = None


class Deferred(Value):
    """A task input that is loaded each time it is sent, so the driver need not keep it."""

    def __init__(self, fetch: Callable[[], object]) -> None:
        self._fetch = fetch

    @property
    def value(self) -> object:
        return self._fetch()


@dataclass(eq=False)
class Call:
    """A task, `function(*inputs)`, where each input is a `Value`, another `Call` or a Dask future.

    Attributes
    ----------
    lane
        Calls with the same lane number run on the same worker, while that worker is alive.
    start, rows
        The index of the first row that the task reads, and the number of rows.
    kept
        The result, or its future, once an executor has been asked to keep it.
    is_shared
        Whether every worker will use the result, so that moving it to one worker gains nothing.
    """

    function: Callable[..., object]
    inputs: Sequence[Any] = ()
    name: str = "delm"
    lane: int = 0
    start: int = 0
    rows: int = 0
    kept: Any = None
    is_shared: bool = False


def dependencies_first(roots: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """Sort the nodes reachable from `roots` topologically, without recursion (for long chains)."""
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
