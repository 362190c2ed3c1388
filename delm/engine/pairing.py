"""Keeping the rows of X, y and the weights together when they come from Dask data frames.

Dask optimises each projection of a frame into its own graph. After a merge, a sort or a groupby
each graph gives the rows in its own order, and may give them in another every time it runs.
"""

import pickle
import re
import warnings
import weakref
from dataclasses import replace
from typing import Any

import dask
import dask.array as da
import fsspec
from dask.highlevelgraph import MaterializedLayer
from dask.utils import key_split

from delm import compat
from delm.data.batch import Batch
from delm.data.labels import is_lazy_query
from delm.data.queries import RowGroups, may_reorder
from delm.engine.executors import current_executor
from delm.engine.passes import Engine
from delm.engine.scratch import Scratch

_REORDERING = {
    "BaseSetIndexSortValues",
    "GroupByApply",
    "GroupByApplyConcatApply",
    "GroupByReduction",
    "JoinRecursive",
    "Merge",
    "PivotTable",
    "ShuffleBase",
    "Unique",
    "ValueCounts",
}
# The tasks that such a frame leaves in an array made from it, and those whose order is by chance.
_SHUFFLING_TASK = re.compile(r"(disk|task|simple|p2p)shuffle|shuffle.p2p|(hash|broadcast)join")
_RACING_TASK = re.compile(r"disk|p2p|hash")
_REMEDY = (
    "Take them all from one Dask data frame, after any merge, sort or groupby, and pass those "
    "frames rather than arrays made from them. Or call .persist() on that frame first."
)


def is_dask_frame(data: Any) -> bool:
    """Whether it is a Dask data frame or series."""
    return dask.is_dask_collection(data) and hasattr(data, "npartitions") and hasattr(data, "expr")


def paired(engine: Engine, batch: Batch) -> Batch:
    """Give the same inputs in one fixed order of rows, or raise if they have none in common.

    Each step that reorders rows is computed once, into the engine's scratch folder.
    """
    batch = _with_queries_run(engine, batch)
    given = {name: part for name, part in vars(batch).items() if part is not None}
    steps = {name: _reordering_steps(part) for name, part in given.items()}
    if not any(steps.values()):
        return batch
    expressions = {
        key: step for found in steps.values() for key, step in found.items() if step is not None
    }
    is_shared = len({frozenset(found) for found in steps.values()}) == 1
    is_racing = any(
        step is None and _RACING_TASK.search(key)
        for found in steps.values()
        for key, step in found.items()
    )
    unvouched = ValueError(
        f"Dask may give the rows of {' and '.join(given)} in different orders, because a merge, "
        f"sort, shuffle or groupby lies behind {next(name for name in given if steps[name])}. "
        + _REMEDY
    )
    has_indexes = all(
        (hasattr(part, "index") and hasattr(part, "iloc")) or is_dask_frame(part)
        for part in given.values()
    )
    if (is_racing and len(given) > 1) or not (is_shared or has_indexes):
        raise unvouched
    fixed = {key: _computed_once(engine, step) for key, step in expressions.items()}
    for name, found in steps.items():
        for key in found.keys() & fixed.keys():
            given[name] = _collection(given[name].expr.substitute(found[key], fixed[key].expr))
    if not is_shared:
        digests = set(map(_sorted_index, given.values()))
        if len(digests) > 1 or None in digests:
            raise unvouched
    return replace(batch, **given)


def _with_queries_run(engine: Engine, batch: Batch) -> Batch:
    given = {name: part for name, part in vars(batch).items() if part is not None}
    for name, query in given.items():
        if is_lazy_query(query):
            if len(given) > 1 and may_reorder(query):
                raise ValueError(
                    f"A join, sort or group_by lies behind {name}, so polars may give its rows in "
                    "another order than the others. Write the whole frame with sink_parquet and "
                    "scan that, or call .collect() on it, before you select X and y."
                )
            frame = _file_for_a_query(engine.scratch).filled(query)
            is_series = name != "X" and len(frame.columns) == 1
            batch = replace(batch, **{name: frame[frame.columns[0]] if is_series else frame})
    return batch


def _file_for_a_query(scratch: Scratch) -> RowGroups:
    if not scratch.is_shared:
        raise OSError(
            "A lazy query is run into a file. Set scratch to a folder that every worker sees."
        )
    return RowGroups(scratch.new_url())


def for_mapping(X: Any) -> Any:
    """Run a lazy query. Warn if lazy output, which has no index, could not be matched with X."""
    if is_lazy_query(X):
        file = _file_for_a_query(scratch := Scratch(current_executor()))
        weakref.finalize(file, scratch.remove)
        if may_reorder(X):
            warnings.warn(
                "A join, sort or group_by lies behind X, so polars may give its rows in another "
                "order each time. Write X with sink_parquet first, and scan that.",
                stacklevel=2,
            )
        return file.filled(X)
    if is_dask_frame(X) and _reordering_steps(X):
        warnings.warn(
            "A merge, sort, shuffle or groupby lies behind X, so Dask may give its rows in another "
            "order each time, and this output cannot be matched with them afterwards. Call "
            "X.persist() or write X to Parquet first, or use X.map_partitions.",
            stacklevel=2,
        )
    return X


def _reordering_steps(data: Any) -> dict[str, Any]:
    """The last steps that reorder its rows, by name. An array tells only the names."""
    if isinstance(data, da.Array):
        layers = (
            layer for layer in data.dask.layers.values() if isinstance(layer, MaterializedLayer)
        )
        names = {key[0] for layer in layers for key in layer if isinstance(key, tuple)}
        return {
            name: None
            for name in names
            if isinstance(name, str) and _SHUFFLING_TASK.search(key_split(name))
        }
    found = {}
    seen = set()
    pending = [data.expr] if is_dask_frame(data) else []
    while pending:
        step = pending.pop()
        if (name := dask.base.tokenize(step)) not in seen:
            seen.add(name)
            if compat.kinds_of_expression(step) & _REORDERING:
                found[name] = step
            else:
                pending += compat.row_sources(step)
    return found


def _collection(expression: Any) -> Any:
    from dask.dataframe.dask_expr import new_collection

    return new_collection(expression)


def _computed_once(engine: Engine, step: Any) -> Any:
    import dask.dataframe as dd

    frame = _collection(step).optimize()
    if not engine.is_local and not engine.scratch.is_shared:
        return frame.persist()
    folder = engine.scratch.new_url()
    urls = [f"{folder}/{i}" for i in range(frame.npartitions)]
    parts = frame.to_delayed(optimize_graph=False)
    dask.compute(*map(dask.delayed(_write), parts, urls))
    divisions = frame.divisions if frame.known_divisions else None
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_map(
            _read, urls, meta=frame._meta, divisions=divisions, enforce_metadata=False
        )


# Pickle alone keeps every pandas type. The files are this job's own, and go with it.
def _write(part: Any, url: str) -> None:
    with fsspec.open(url, "wb") as file:
        pickle.dump(part, file, protocol=5)


def _read(url: str) -> Any:
    with fsspec.open(url, "rb") as file:
        return pickle.load(file)


def _sorted_index(frame: Any) -> tuple[int, int] | None:
    """The length and a digest of an index that always rises, so that equal ones pair the rows."""
    parts = frame.to_delayed() if is_dask_frame(frame) else [frame]
    summaries = [each for each in dask.compute(*map(dask.delayed(_summary), parts)) if each]
    ends = [end for *_, first, last in summaries for end in (first, last)]
    if not all(rises for rises, *_ in summaries) or any(
        last >= first for last, first in zip(ends[1:-1:2], ends[2::2], strict=True)
    ):
        return None
    return sum(each[1] for each in summaries), sum(each[2] for each in summaries) % 2**64


def _summary(part: Any) -> tuple[bool, int, int, Any, Any] | None:
    from pandas.util import hash_pandas_object

    if not len(index := part.index):
        return None
    rises = index.is_monotonic_increasing and index.is_unique
    return rises, len(index), int(hash_pandas_object(index).to_numpy().sum()), index[0], index[-1]
