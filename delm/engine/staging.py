"""Computing lazy inputs together and once. One task makes all the inputs' rows of a partition."""

import pickle
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from operator import getitem
from typing import Any

import dask
import dask.array as da
import fsspec
import numpy as np
from dask.delayed import Delayed
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize

from delm.compat import convert_legacy_graph, meta_of, name_of_expression
from delm.data.axis_names import NamedArray
from delm.data.columns import to_numpy
from delm.data.lineage import Origin, columns_used
from delm.engine.calls import dependencies_first
from delm.engine.passes import Engine

Graph = dict[Any, Any]
# Given a partition of the origin and those made from it, it gives the latter, with paired rows.
Pair = Callable[..., list[Any]]


@dataclass(frozen=True)
class Partitions:
    """A graph, and the keys of the tasks that each give a list with one partition of each input."""

    graph: Graph
    keys: list[Any]

    @classmethod
    def of_frames(cls, frames: list[Any], origin: Origin, pair: Pair) -> "Partitions":
        import dask.dataframe as dd
        from dask.dataframe.dask_expr import new_collection

        source = new_collection(origin.step)
        if source.ndim == 2 and (columns := columns_used(origin.step, frames)):
            source = source[columns]
        source = source.optimize()
        parts, name = source.to_delayed(optimize_graph=False), f"delm-origin-{uuid.uuid4().hex}"
        keys = [(name, i) for i in range(len(parts))]
        relabel = _as_it_is if origin.is_row_by_row else _labelled
        graph = dict(parts[0].dask) | {
            key: Task(key, relabel, TaskRef(part.key))
            for key, part in zip(keys, parts, strict=True)
        }
        # Dask cannot see into a graph, so it cannot rewrite the origin for each frame.
        with dask.config.set({"dataframe.convert-string": False}):
            sealed = dd.from_graph(graph, meta_of(source), source.divisions, keys, name).expr
        columns = [[(name_of_expression(sealed), i) for i in range(len(keys))]]
        for frame in frames:
            own = new_collection(frame.expr.substitute(origin.step, sealed))
            graph |= (parts := own.to_delayed(optimize_graph=False))[0].dask
            columns.append([part.key for part in parts])
        return cls._joined(graph, columns, pair, {name})

    @classmethod
    def of_arrays(cls, arrays: list[da.Array], shared: set[str]) -> "Partitions":
        heights = arrays[0].chunks[0]
        graph: Graph = {}
        columns = []
        for array in arrays:
            is_known = not np.isnan([*heights, array.shape[0]]).any()
            rest = dict.fromkeys(range(1, array.ndim), -1)
            array = array.rechunk({0: heights} | rest if is_known else rest, method="tasks")
            graph |= array.dask
            columns.append([(array.name, i, *[0] * len(rest)) for i in range(array.numblocks[0])])
        return cls._joined(graph, columns, _blocks_of_one_height, shared)

    @classmethod
    def _joined(
        cls, graph: Graph, columns: list[list[Any]], pair: Pair, shared: Collection[str]
    ) -> "Partitions":
        """Fuse the steps after the `shared` ones, so that no retry mixes two runs of those."""
        graph, name = convert_legacy_graph(graph), f"delm-pair-{uuid.uuid4().hex}"
        keys = []
        for i, inputs in enumerate(zip(*columns, strict=True)):

            def own_inputs(key: Any, i: int = i) -> list[Any]:
                tuples = (each for each in graph[key].dependencies if isinstance(each, tuple))
                return [k for k in tuples if k in graph and k[1:2] == (i,) and k[0] not in shared]

            keys.append(key := (name, i))
            graph[key] = Task(key, pair, *map(TaskRef, inputs))
            graph[key] = Task.fuse(*map(graph.get, dependencies_first([key], own_inputs)), key=key)
        return cls(graph, keys)

    def then(self, function: Callable[..., Any], *arguments: Any) -> "Partitions":
        name = f"delm-{function.__name__.strip('_')}-{uuid.uuid4().hex}"
        tasks = [
            Task((name, i), function, TaskRef(key), *arguments) for i, key in enumerate(self.keys)
        ]
        graph = self.graph | {task.key: task for task in tasks}
        return Partitions(graph, [task.key for task in tasks])

    def culled(self) -> Graph:
        graph = self.graph
        needed = dependencies_first(self.keys, lambda k: graph[k].dependencies & graph.keys())
        return {key: graph[key] for key in needed}

    def compute(self) -> Any:
        name = f"delm-all-{uuid.uuid4().hex}"
        graph = self.culled() | {name: Task(name, _listed, *map(TaskRef, self.keys))}
        return Delayed(name, graph).compute(optimize_graph=False)


def _listed(*values: Any) -> list[Any]:
    return list(values)


def _as_it_is(part: Any) -> Any:
    return part


def _labelled(part: Any) -> Any:
    """Spell out an index that only counts, so that one which a later step makes anew stands out."""
    import pandas as pd

    index = part.index
    if index.name is None and index.dtype.kind == "i":
        labels = np.asarray(index) if index.is_unique else np.arange(len(index))
        return part.set_axis(pd.Index(labels))
    return part


def _blocks_of_one_height(*blocks: Any) -> list[Any]:
    if len({block.shape[0] for block in blocks}) > 1:
        raise ValueError(
            "Found inconsistent numbers of samples in the blocks of arrays that have one source. "
            "Select the same rows in each."
        )
    return list(map(to_numpy, blocks))


def staged(engine: Engine, partitions: Partitions, inputs: list[Any]) -> list[Any]:
    """Compute the partitions, and give each input anew, as a plain read of the result.

    They go into the scratch folder. Workers that share none keep them, and Dask computes again
    those that a dead worker held. Such a partition is read only if it is just what it was.
    """
    graph: Graph = {}
    if engine.is_local or engine.scratch.is_shared:
        urls, lengths = zip(
            *partitions.then(_write, engine.scratch.new_url()).compute(), strict=True
        )
        reads: Any = [(_read, url) for url in urls]
    else:
        held = partitions.then(_with_summary)
        futures = engine.executor.persist(held.culled(), held.keys)
        graph, client = {future.key: future for future in futures}, futures[0].client
        summaries = client.gather([client.submit(getitem, future, 1) for future in futures])
        digests, lengths = zip(*summaries, strict=True)
        reads = [(_unchanged, TaskRef(k), d) for k, d in zip(held.keys, digests, strict=True)]
    results = []
    for j, like in enumerate(inputs):
        name = f"delm-rows-{uuid.uuid4().hex}"
        rest = (0,) * (like.ndim - 1) if isinstance(like, da.Array) else ()
        tasks = [Task((name, i, *rest), *read, j) for i, read in enumerate(reads)]
        results.append(_collection(like, graph | {t.key: t for t in tasks}, name, list(lengths)))
    return results


def _collection(like: Any, graph: Graph, name: str, lengths: list[int]) -> Any:
    if not isinstance(like, da.Array):
        from delm.data.subsets import as_table

        return as_table(graph, name, meta_of(like), lengths)
    chunks = tuple(lengths), *((size,) for size in like.shape[1:])
    array = da.Array(graph, name, chunks, meta=np.empty((0,) * like.ndim, like.dtype))
    return NamedArray.of(array, like.column_names) if isinstance(like, NamedArray) else array


def _with_summary(parts: list[Any]) -> tuple[list[Any], tuple[str, int]]:
    return parts, (tokenize(parts), len(parts[0]))


def _unchanged(held: tuple[list[Any], tuple[str, int]], digest: str, j: int) -> Any:
    parts, (found, _) = held
    if found != digest:
        raise RuntimeError(
            "A worker was lost, and Dask computed its rows again in another order, so they no "
            "longer match those already read. Run the job again. To survive such a loss, set "
            "scratch to a folder or URL that every worker reaches, or write the rows to Parquet."
        )
    return parts[j]


# Pickle alone keeps every pandas type. The files are this job's own, and go with it.
def _write(parts: list[Any], prefix: str) -> tuple[str, int]:
    url = f"{prefix}-{uuid.uuid4().hex}"  # an earlier attempt may still be writing
    filesystem, path = fsspec.url_to_fs(url)
    for j, part in enumerate(parts):
        with filesystem.open(f"{path}-{j}", "wb") as file:
            pickle.dump(part, file, protocol=5)
    return url, len(parts[0])


def _read(url: str, j: int) -> Any:
    with fsspec.open(f"{url}-{j}", "rb") as file:
        return pickle.load(file)
