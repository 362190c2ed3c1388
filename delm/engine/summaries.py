"""Summarising a table from its raw partitions, before the encoding of its columns is known."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from delm.data.dataset import Block, Columns, Dataset
from delm.data.frames import each_part, each_slice
from delm.data.kinds import is_lazy
from delm.engine.calls import T
from delm.engine.passes import Reduction
from delm.engine.plan import Cost, power_of_two

# Reading a partition takes about as long as this many floating-point operations.
_PART_FLOPS = 10**10


def summarised(
    engine: Any, rows: Any, summarise: Callable[..., T], merge: Callable[[T, T], T]
) -> T:
    """Apply `summarise` to each partition of a frame or array, and merge the results in order."""
    if not is_lazy(rows):
        return reduce(merge, each_slice(rows, summarise))
    summaries = Dataset(Columns({"X": engine.column(each_part(rows, summarise), "X")}))
    n_lanes = power_of_two(summaries.n_rows)
    return engine.reduce(summaries, _Merge(merge), None, n_lanes=n_lanes)[0]


@dataclass(frozen=True)
class _Merge(Reduction[list[T]]):
    merged: Callable[[T, T], T]

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(row_flops=_PART_FLOPS, tile_rows=1)

    def start(self) -> list[T]:
        return []

    def accumulate(self, state: list[T], block: Block) -> None:
        self.merge(state, list(block.X))

    def merge(self, state: list[T], other: list[T]) -> None:
        state[:] = [reduce(self.merged, state + other)]
