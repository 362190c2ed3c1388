"""Select rows of a Dask frame or array lazily, keeping the partition lengths known."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from delm.compat import partitions_of
from delm.data.kinds import NamedArray, rows_at, with_lengths
from delm.input_types import Data


@dataclass(frozen=True)
class Mask:
    """A boolean row mask for one partition, packed into `bits` (empty if all or none are set)."""

    length: int
    count: int
    bits: bytes

    @classmethod
    def of(cls, is_taken: np.ndarray) -> Self:
        count = int(is_taken.sum())
        is_mixed = 0 < count < len(is_taken)
        return cls(len(is_taken), count, np.packbits(is_taken).tobytes() if is_mixed else b"")

    def __invert__(self) -> "Mask":
        return Mask.of(~self.flags)

    @property
    def flags(self) -> np.ndarray:
        if not self.bits:
            return np.full(self.length, self.count > 0)
        return np.unpackbits(np.frombuffer(self.bits, np.uint8), count=self.length).view(bool)

    def __call__(self, part: Any) -> Data:
        if part.shape[0] != self.length:
            raise ValueError("The rows have changed since they were split. Split them again.")
        return rows_at(part, self.flags)


class Table(dd.DataFrame):
    """A Dask data frame that knows its partition lengths, so scikit-learn can index its rows."""

    partition_lengths: Sequence[int] = ()

    @classmethod
    def of(cls, frame: dd.DataFrame, lengths: Sequence[int]) -> Self:
        table = cls(frame.expr)
        object.__setattr__(table, "partition_lengths", lengths)
        return table

    def __reduce__(self) -> tuple[object, ...]:
        return type(self).of, (dd.DataFrame(self.expr), self.partition_lengths)

    def __len__(self) -> int:
        return sum(self.partition_lengths)

    def __getitem__(self, key: Any) -> Any:
        selected = super().__getitem__(key)
        is_of_columns = isinstance(key, list | pd.Index)
        return self.of(selected, self.partition_lengths) if is_of_columns else selected

    def drop(self, *arguments: Any, **options: Any) -> Self:
        """Drop columns, as Dask does. The result's rows can still be indexed."""
        return self.of(super().drop(*arguments, **options), self.partition_lengths)

    def take(self, indices: Sequence[int] | np.ndarray, axis: int = 0) -> dd.DataFrame:
        """Select rows by position. Ascending positions stream; any other order needs a shuffle."""
        if axis:
            return self.iloc[:, list(indices)]
        places = np.arange(len(self))[indices]
        edges = list(accumulate(self.partition_lengths, initial=0))
        if (np.diff(places) > 0).all():
            flags = np.zeros(len(self), bool)
            flags[places] = True
            return masked(self, [Mask.of(flags[a:b]) for a, b in pairwise(edges)])
        graph, keys = partitions_of(self)
        name = f"delm-take-{uuid.uuid4().hex}"
        height = max(self.partition_lengths)
        runs = np.split(places, range(height, len(places), height))
        for i, run in enumerate(runs):
            sources = np.searchsorted(edges, run, "right") - 1
            pieces = {(f"piece-{name}", i, j): j for j in np.unique(sources).tolist()}
            for key, j in pieces.items():
                within = run[sources == j] - edges[j]
                graph[key] = Task(key, pd.DataFrame.take, TaskRef(keys[j]), within)
            order = sources.argsort(kind="stable").argsort()
            graph[name, i] = Task((name, i), _gathered, List(*map(TaskRef, pieces)), order)
        return as_table(graph, name, self._meta, list(map(len, runs)))


def _gathered(pieces: list[pd.DataFrame], order: np.ndarray) -> pd.DataFrame:
    return pd.concat(pieces).take(order)


def as_table(
    graph: dict, name: str, meta: pd.DataFrame | pd.Series, lengths: Sequence[int] | int
) -> Any:
    """Build a Dask frame or series whose partitions are the tasks `(name, i)` of `graph`.

    `lengths` lists the partition lengths or, if they are unknown, is the number of partitions.
    """
    keys = [(name, i) for i in range(lengths if isinstance(lengths, int) else len(lengths))]
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_graph(graph, meta, (None,) * (len(keys) + 1), keys, name)
    if isinstance(lengths, int):
        return frame
    return Table.of(frame, list(lengths)) if frame.ndim == 2 else with_lengths(frame, lengths)


def masked(rows: Any, masks: list[Mask]) -> Any:
    """Filter a Dask frame or array by one mask per partition, never reading unselected ones."""
    name = f"delm-rows-{uuid.uuid4().hex}"
    used = [(i, mask) for i, mask in enumerate(masks) if mask.count] or [(0, masks[0])]
    lengths = [mask.count for _, mask in used]
    if not isinstance(rows, da.Array):
        graph, keys = partitions_of(rows)
        graph |= {
            (name, j): Task((name, j), mask, TaskRef(keys[i])) for j, (i, mask) in enumerate(used)
        }
        return as_table(graph, name, rows._meta, lengths)
    whole = rows.rechunk((tuple(mask.length for mask in masks), *rows.shape[1:]), method="tasks")
    rest = (0,) * (rows.ndim - 1)
    tasks = [
        Task((name, j, *rest), mask, TaskRef((whole.name, i, *rest)))
        for j, (i, mask) in enumerate(used)
    ]
    layers = HighLevelGraph.from_collections(name, {task.key: task for task in tasks}, [whole])
    taken = da.Array(layers, name, (tuple(lengths), *whole.chunks[1:]), meta=whole._meta)
    return NamedArray.of(taken, rows.column_names) if isinstance(rows, NamedArray) else taken
