"""Ranges of rows that a task can stream, wherever it runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any


@dataclass(eq=False)
class Value:
    """Something the driver holds. It is sent once per run, however many calls use it."""

    value: Any


@dataclass(frozen=True)
class Span:
    """A range of rows, which a task streams with `read(*inputs)`."""

    read: Callable[..., Iterator[Any]]
    inputs: Sequence[Any] = ()

    @classmethod
    def combine(cls, function: Callable[..., Iterator[Any]], spans: Sequence["Span"]) -> "Span":
        """The span that streams `function(*streams)`."""
        readers = [(span.read, len(span.inputs)) for span in spans]
        inputs = [item for span in spans for item in span.inputs]
        return cls(partial(_read_combined, function, readers), inputs)


def _read_combined(
    function: Callable[..., Iterator[Any]],
    readers: list[tuple[Callable[..., Iterator[Any]], int]],
    *inputs: Any,
) -> Iterator[Any]:
    remaining = iter(inputs)
    return function(*(read(*islice(remaining, count)) for read, count in readers))
