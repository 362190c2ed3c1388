"""Spans: picklable descriptions of how a task, on any worker, reads a range of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any


@dataclass(eq=False)
class Value:
    """Marks a task input that the driver holds, so that it is sent to the cluster only once."""

    value: Any


@dataclass(frozen=True)
class Span:
    """A range of rows, which a task reads by iterating over `read(*inputs)`."""

    read: Callable[..., Iterator]
    inputs: Sequence[Any] = ()

    @classmethod
    def combine(cls, function: Callable[..., Iterator], spans: Sequence["Span"]) -> "Span":
        """Return a span that yields from `function(*streams)`, with one stream for each span."""
        readers = [(span.read, len(span.inputs)) for span in spans]
        inputs = [item for span in spans for item in span.inputs]
        return cls(partial(_read_combined, function, readers), inputs)


def _read_combined(
    function: Callable[..., Iterator],
    readers: list[tuple[Callable[..., Iterator], int]],
    *inputs: object,
) -> Iterator:
    remaining = iter(inputs)
    return function(*(read(*islice(remaining, count)) for read, count in readers))
