"""Computing parts of a Dask graph once, so that every later pass reads the same values."""

import uuid
from collections.abc import Callable, Collection
from functools import partial
from operator import itemgetter
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from delm.compat import convert_legacy_graph
from delm.data.columns import to_numpy
from delm.engine.calls import Graph, dependencies_first
from delm.engine.scratch import Folder, Scratch, Spilled
from delm.engine.tasks import identity

# A stored value's file, or else its hash if that is needed; and the result of `measure`.
_Receipt = tuple[Spilled | None, str | None, object]


def staged(
    scratch: Scratch, graph: Graph, keys: list[Key], measure: Callable = len, may_vary: bool = True
) -> tuple[Graph, list[Key], list[Any]]:
    """Compute `keys` once. Return a graph that rereads them, its keys, and `measure` of each value.

    The values go to scratch files. Workers without a shared folder hold them in memory, and Dask
    recomputes any that are lost. `may_vary` says that the graph might give other values the
    second time, so a recomputed value that differs from the first raises an error.
    """
    name = uuid.uuid4().hex
    keep = partial(_store, scratch.folder if scratch.is_shared else None, measure, may_vary)
    tasks = [Task((f"delm-stage-{name}", i), keep, TaskRef(key)) for i, key in enumerate(keys)]
    keys = [task.key for task in tasks]
    graph = convert_legacy_graph(graph) | dict(zip(keys, tasks, strict=True))
    needed = dependencies_first(keys, lambda key: graph[key].dependencies & graph.keys())
    held = scratch.executor.persist({key: graph[key] for key in needed}, keys)
    receipts = scratch.executor.results(itemgetter(1), held)
    reads: Graph = {}
    new_keys: list[Key] = [(f"delm-staged-{name}", i) for i in range(len(keys))]
    for key, result, (spilled, digest, _) in zip(new_keys, held, receipts, strict=True):
        if spilled:
            reads[key] = Task(key, spilled.load)
        else:
            reads[result.key] = result
            reads[key] = Task(key, _load_checked, TaskRef(result.key), digest)
    return reads, new_keys, [size for *_, size in receipts]


def _store(
    folder: Folder | None, measure: Callable, may_vary: bool, value: object
) -> tuple[object, _Receipt]:
    """Try to write `value` to a file. Return the value (None if written) and a receipt."""
    spilled = folder and folder.spill(value)
    if isinstance(spilled, Spilled):
        return None, (spilled, None, measure(value))
    return value, (None, tokenize(value) if may_vary else None, measure(value))


def _load_checked(held: tuple[object, _Receipt], digest: str | None) -> object:
    value, (spilled, found, _) = held
    if spilled:  # the task has run again, on a worker that shares the folder
        value = spilled.load()
        found = digest and tokenize(value)
    if found != digest:
        raise RuntimeError(
            "A worker was lost, and Dask computed its rows again in another order, so they no "
            "longer match those already read. Run the job again. To survive such a loss, set "
            "scratch to a folder or URL that every worker reaches, or write the rows to Parquet."
        )
    return value


def staged_array(scratch: Scratch, array: da.Array) -> da.Array:
    """Compute a Dask array once, into scratch, and return an array that reads the result."""
    whole_rows = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
    blocks = whole_rows.map_blocks(to_numpy, dtype=array.dtype).to_delayed().ravel()
    keys = [block.key for block in blocks]
    graph, keys, heights = staged(scratch, dict(blocks[0].dask), keys, may_vary=False)
    name, rest = f"delm-rows-{uuid.uuid4().hex}", (0,) * (array.ndim - 1)
    tasks = [Task((name, i, *rest), to_numpy, TaskRef(key)) for i, key in enumerate(keys)]
    chunks = tuple(heights), *((size,) for size in array.shape[1:])
    meta = np.empty((0,) * array.ndim, array.dtype)
    return da.Array(graph | {task.key: task for task in tasks}, name, chunks, meta=meta)


def with_layers_staged(
    scratch: Scratch, arrays: list[da.Array], layers: Collection[str]
) -> list[da.Array]:
    """Compute the named Dask graph layers once, and rebuild the arrays on the stored results."""
    graph = convert_legacy_graph({k: v for array in arrays for k, v in array.dask.items()})
    shared = {
        key for a in arrays for n in a.dask.layers.keys() & layers for key in a.dask.layers[n]
    }
    blocks = list(flatten([array.__dask_keys__() for array in arrays]))
    reached = dependencies_first(
        blocks, lambda key: () if key in shared else graph[key].dependencies & graph.keys()
    )
    cut = [key for key in reached if key in shared]
    reads, keys, _ = staged(scratch, graph, cut, measure=type)
    # Rename the tasks, or a cluster would mistake them for those that it already knows.
    prefix = f"delm-rows-{uuid.uuid4().hex}-"
    names = {k: (prefix + k[0], *k[1:]) if isinstance(k, tuple) else prefix + k for k in reached}
    graph |= {key: Task(key, identity, TaskRef(new)) for key, new in zip(cut, keys, strict=True)}
    reads |= {names[key]: graph[key].substitute(names, key=names[key]) for key in reached}
    return [
        da.Array(reads, prefix + a.name, a.chunks, meta=np.empty((0,) * a.ndim, a.dtype))
        for a in arrays
    ]
