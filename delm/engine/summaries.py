"""Summarising a table from its parts as they are, before it is known how to encode them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from delm.data.dataset import Block, Columns, Dataset
from delm.data.frames import each_part, each_slice
from delm.data.kinds import is_lazy
from delm.engine.passes import Reduction
from delm.engine.plan import Cost, power_of_two

# Reading a part costs about as much as this arithmetic.
_PART_FLOPS = 10**10


def summarised(
    engine: Any, rows: Any, summarise: Callable[[Any], Any], merge: Callable[[Any, Any], Any]
) -> Any:
    """Summarise each part of a frame or an array, and merge the summaries, in their order."""
    if not is_lazy(rows):
        return reduce(merge, each_slice(rows, summarise))
    summaries = Dataset(Columns({"X": engine.column(each_part(rows, summarise), "X")}))
    n_lanes = power_of_two(summaries.n_rows)
    return engine.reduce(summaries, _Merge(merge), None, n_lanes=n_lanes)[0]


@dataclass(frozen=True)
class _Merge(Reduction[list[Any]]):
    merged: Callable[[Any, Any], Any]

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(row_flops=_PART_FLOPS, tile_rows=1)

    def start(self) -> list[Any]:
        return []

    def fold(self, state: list[Any], block: Block) -> None:
        self.merge(state, list(block.X))

    def merge(self, state: list[Any], other: list[Any]) -> None:
        state[:] = [reduce(self.merged, state + other)]
