"""Reading a Dask array by running each block's own subgraph inside the task that needs the block.

If the scheduler ran the graph, idle threads would load blocks long before they could be used.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import dask.array as da
import distributed
import numpy as np
import zarr
from dask.array.utils import meta_from_array
from dask.core import flatten
from dask.task_spec import DataNode
from dask.typing import Key

from delm.compat import convert_legacy_graph
from delm.data.columns import to_numpy
from delm.data.retrying import retrying
from delm.data.spans import Span, Value
from delm.data.zarr_arrays import ZARR_PREFIX, for_reading
from delm.engine.calls import Graph, dependencies_first
from delm.engine.cluster import Cluster
from delm.engine.executors import Threads

# Neighbouring blocks may share tasks, as after a rechunk, if that at most triples the work.
_MAX_SHARING = 3


def underlying_zarr(array: da.Array) -> zarr.Array | None:
    if not array.name.startswith(ZARR_PREFIX):
        return None
    key = f"original-{array.name}"
    source = array.dask.layers.get(key, {}).get(key)
    source = source.value if isinstance(source, DataNode) else source
    return source if isinstance(source, zarr.Array) else None


class DaskColumn:
    """A reader of row ranges of a Dask array, which runs the array's tasks inside delm's own.

    `row_local` says whether each block of rows can be computed without much of the others' work.
    """

    def __init__(self, array: da.Array, name: str, executor: Threads | Cluster) -> None:
        self.name, self.dtype = name, array.dtype
        self._keys = array.__dask_keys__()
        self._raw = dict(array.__dask_graph__())
        self._split_graph(executor)
        self.row_local = self._is_row_local() or (
            self._persist_shared(executor) and self._is_row_local()
        )
        self.array = array
        if self.row_local:
            self.array = da.Array(self._raw, array.name, array.chunks, meta=meta_from_array(array))
        if np.isnan(array.shape).any():
            self.array = self.array.copy().compute_chunk_sizes()
        self.shape = self.array.shape
        self.chunk_rows = max(1, *self.array.chunks[0])
        self.travels = any(isinstance(key, tuple) for key in self._inputs)
        self._edges = list(accumulate(self.array.chunks[0], initial=0))

    @property
    def stores(self) -> list[zarr.Array]:
        """Up to three of the zarr arrays that this Dask array reads."""
        values = (item.value for item in self._inputs.values() if isinstance(item, Value))
        return [value for value in values if isinstance(value, zarr.Array)][:3]

    def span(self, start: int, stop: int) -> Span:
        edges = self._edges
        indices = range(bisect_right(edges, start) - 1, bisect_right(edges, stop - 1))
        filled = [i for i in indices if edges[i] < edges[i + 1]]
        blocks = [(self._keys[i], edges[i], edges[i + 1]) for i in filled]
        needed = _subgraph(self._tasks, [keys for keys, _, _ in blocks])
        tasks = {key: self._tasks[key] for key in needed if key in self._tasks}
        given = [key for key in needed if key not in self._tasks]
        return Span(
            partial(_read_blocks, self.name, tasks, given, blocks, start, stop),
            [self._inputs[key] for key in given],
        )

    def _split_graph(self, executor: Threads | Cluster) -> None:
        graph = convert_legacy_graph(self._raw)
        reached = _subgraph(graph, self._keys)
        futures = {future.key: future for future in distributed.futures_of(self._raw)}
        executor.await_futures(list(futures.values()))
        self._tasks: Graph = {}
        self._inputs: Graph = {}
        for key in reached:
            node = graph.get(key)
            if key in futures:
                self._inputs[key] = futures[key]
            elif isinstance(node, DataNode):
                value = node.value
                if isinstance(value, zarr.Array):
                    value = self._raw[key] = for_reading(value)
                self._inputs[key] = Value(value)
            else:
                self._tasks[key] = node

    @property
    def _needs_scheduler(self) -> bool:
        return any(str(key).startswith("shuffle-barrier") for key in self._tasks)

    def _is_row_local(self) -> bool:
        allowance = _MAX_SHARING * len(self._tasks)
        for keys in self._keys:
            allowance -= sum(key in self._tasks for key in _subgraph(self._tasks, [keys]))
            if allowance < 0:
                return False
        return not self._needs_scheduler

    def _persist_shared(self, executor: Threads | Cluster) -> bool:
        """Precompute the few results that all blocks use, as in X − X.mean(0). Say if any."""
        uses = Counter(key for task in self._tasks.values() for key in task.dependencies)
        hubs = [key for key in self._tasks if uses[key] >= len(self._keys)]
        if not 0 < 2 * len(hubs) <= len(list(flatten(self._keys))) or self._needs_scheduler:
            return False
        graph = {key: self._raw[key] for key in _subgraph(self._tasks, hubs) if key in self._raw}
        for key, result in zip(hubs, executor.persist(graph, hubs), strict=True):
            is_future = isinstance(result, distributed.Future)
            self._raw[key] = result if is_future else DataNode(key, result)
        self._split_graph(executor)
        return True


def _subgraph(tasks: Graph, keys: list) -> list[Key]:
    return dependencies_first(
        flatten(keys), lambda key: tasks[key].dependencies if key in tasks else ()
    )


def _read_blocks(
    name: str,
    tasks: Graph,
    given: list[Key],
    blocks: list[tuple[Key | list, int, int]],
    start: int,
    stop: int,
    *inputs: object,
) -> Iterator[np.ndarray]:
    known = dict(zip(given, inputs, strict=True))
    results: Graph = {}
    for keys, first, end in blocks:
        order = _subgraph(tasks, [keys])
        # Keep only the results shared with the previous block, before loading any more.
        results = {key: results[key] for key in order if key in results}
        for key in order:
            if key not in results:
                results[key] = known[key] if key in known else retrying(tasks[key], results)
        rows = _assemble(keys, results)
        if len(rows) != end - first:
            raise ValueError(
                f"The block of {name} at row {first} has {len(rows)} rows, but its chunks say "
                f"{end - first}. Give map_blocks the right chunks=, or call compute_chunk_sizes()."
            )
        yield rows[max(start - first, 0) : stop - first]


def _assemble(keys: Key | list, results: Graph, axis: int = 1) -> np.ndarray:
    if not isinstance(keys, list):
        return to_numpy(results[keys])
    parts = [_assemble(part, results, axis + 1) for part in keys]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=axis)
