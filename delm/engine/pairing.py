"""Aligning the rows of lazy inputs, so that each row of X keeps its own target, weight and ids.

A *plain* source gives the same rows in the same order each time, and is read in place. Any other is
computed once. Inputs from different sources are aligned by their index, or by position if each has
a known order.
"""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any

from dask.task_spec import Task, TaskRef
from dask.typing import Key

from delm.compat import meta_of, partitions_of
from delm.data import array_lineage, lineage, queries
from delm.data.frames import each_part
from delm.data.kinds import (
    column_names,
    columns_at,
    dask_array_of,
    is_dask_frame,
    is_data_array,
    is_frame,
    is_lazy_query,
    lengths_of,
    with_lengths,
)
from delm.engine.calls import Graph
from delm.engine.executors import current_executor
from delm.engine.scratch import Scratch
from delm.engine.staging import staged, with_layers_staged
from delm.input_types import Frame, Query
from delm.tables.names import require_few_columns

Inputs = dict[str, Any]

_NO_ORDER_MESSAGE = (
    "The rows of X may come in another order each time, so this output could not be matched with "
    "them. Use delm.with_predictions(model, frame) or write_features(keep=...), which keep each "
    "output beside its row; or first persist X, or write it to Parquet."
)


def _unaligned_message(names: Iterable[str]) -> str:
    return (
        f"The rows of {' and '.join(names)} may come in different orders, and no unique index "
        'proves which belong together. Keep them in one frame, and pass y="column" (likewise '
        "sample_weight and groups). Or give each the same unique, named index; or first persist "
        "the frame, or write it with to_parquet or sink_parquet."
    )


def paired(scratch: Scratch, inputs: Inputs, keeps_order: bool = False) -> Inputs:
    """Return lazy inputs with their rows aligned to the first's, or raise if that is impossible.

    With `keeps_order`, also raise unless the rows stay in an order that the user can predict.
    Queries become Dask frames, and every Dask frame that is returned has known partition lengths.
    """
    given = dict(inputs)
    X = given["X"]
    if is_lazy_query(X) or is_dask_frame(X):
        require_few_columns(len(column_names(X) or ()), "X")
    message = _unaligned_message(given) if len(given) > 1 else _NO_ORDER_MESSAGE
    if lazy := {name: part for name, part in given.items() if is_lazy_query(part)}:
        given |= _collected(scratch, lazy, keeps_order or len(lazy) < len(given), message)
    arrays = {k: array for k, v in given.items() if (array := dask_array_of(v)) is not None}
    needs_order = keeps_order or len(given) > 1
    if needs_order and not all(map(array_lineage.has_known_order, arrays.values())):
        raise ValueError(message)
    if shared := array_lineage.shared_unknown_layers(list(arrays.values())):
        arrays = {k: array for k, array in arrays.items() if shared & array.dask.layers.keys()}
        results = with_layers_staged(scratch, list(arrays.values()), shared)
        for name, array in zip(arrays, results, strict=True):
            given[name] = given[name].copy(data=array) if is_data_array(given[name]) else array
    if any(map(is_dask_frame, given.values())):
        frames = {name: part for name, part in given.items() if is_frame(part)}
        given |= _paired_frames(scratch, frames, keeps_order or len(frames) < len(given), message)
    return given


def _collected(scratch: Scratch, lazy: Inputs, keeps_order: bool, message: str) -> Inputs:
    """Run polars or Arrow queries into scratch files, keeping rows aligned. Return Dask frames."""
    members = list(lazy.values())
    if keeps_order and not all(map(queries.is_plain, members)):
        raise ValueError(message)
    if len(members) == 1 or all(queries.is_plain(each, ("DataFrameScan",)) for each in members):
        frames = [_frame_of_query(scratch, each) for each in members]
    elif (joint := queries.side_by_side(members)) is not None:
        frames = queries.apart(_frame_of_query(scratch, joint), len(members))
    else:
        raise ValueError(message)
    return {
        name: columns_at(frame, 0) if name != "X" and len(frame.columns) == 1 else frame
        for name, frame in zip(lazy, frames, strict=True)
    }


def _frame_of_query(scratch: Scratch, query: Query) -> Frame:
    from delm.data.subsets import as_table  # pandas is slow to import

    parts = queries.parts_of(query)
    meta = next(parts)
    dtypes, files, lengths = dict(meta.dtypes), [], []
    for part in parts:
        # A missing value changes the dtype of integers, which must be the same in every part.
        dtypes |= {name: dtype for name, dtype in part.dtypes.items() if dtype != meta[name].dtype}
        files.append(scratch.folder.spill(part))
        lengths.append(len(part))
    files, lengths = files or [scratch.folder.spill(meta)], lengths or [0]
    name, cast = f"delm-rows-{uuid.uuid4().hex}", methodcaller("astype", dtypes)
    tasks = [Task((name, i), cast, Task(None, file.load)) for i, file in enumerate(files)]
    return as_table({task.key: task for task in tasks}, name, cast(meta), lengths)


@dataclass(frozen=True)
class _Group:
    """Data frames whose rows are already aligned with each other.

    Frames from pandas or from a delm dataset are expected to align by position, as arrays do.
    """

    frames: Inputs
    is_ordered: bool = True  # the rows are in an order that the user can predict
    is_from_memory: bool = True  # from pandas, with the user's own index
    is_stored: bool = False  # from a delm dataset, which has no index

    @property
    def first(self) -> Frame:
        return next(iter(self.frames.values()))


def _paired_frames(scratch: Scratch, frames: Inputs, keeps_order: bool, message: str) -> Inputs:
    from delm.data.matching import has_key

    origins = _by_origin(frames)
    wants_order = keeps_order or (len(origins) > 1 and not all(map(has_key, frames.values())))
    first, *others = (_made_repeatable(scratch, each, wants_order, message) for each in origins)
    if keeps_order and not first.is_ordered:
        raise ValueError(message)
    results = dict(first.frames)
    for other in others:
        results |= _aligned_to(scratch, other, first, message)
    return results


def _by_origin(frames: Inputs) -> list[Inputs]:
    groups: list[Inputs] = []
    for name, frame in frames.items():
        for group in groups:
            members = [*group.values(), frame]
            if all(map(is_dask_frame, members)) and lineage.origin_of(members):
                group[name] = frame
                break
        else:
            groups.append({name: frame})
    return groups


def _made_repeatable(scratch: Scratch, frames: Inputs, wants_order: bool, message: str) -> _Group:
    """Make frames that derive from one source yield the same rows, in order, on every pass."""
    from delm.data import matching

    members = list(frames.values())
    if not is_dask_frame(members[0]):
        return _Group(frames)
    origin: Any = lineage.origin_of(members, wants_order) or lineage.origin_of(members)
    step, are_plain = origin.step, all(lineage.is_plain(each.expr) for each in members)
    is_ordered = lineage.has_known_order(step) and (are_plain or wants_order)
    group = _Group({}, is_ordered, lineage.is_from_memory(step), lineage.is_stored_by_delm(step))
    lengths = lengths_of(members[0])
    if not lineage.is_plain(step) or lineage.is_held_by_workers(step):
        source = _staged_frame(scratch, matching.used_part_of(step, members))
        members, step = matching.rebased(members, step, source), source.expr
        lengths = lengths_of(source)
    if origin.is_row_by_row and all(lineage.is_plain(each.expr) for each in members):
        lengths = lengths or _counted(members[0])
        members = [with_lengths(each, lengths) for each in members]
    else:
        check = (
            matching.require_same_order
            if is_ordered and not are_plain
            else matching.aligned_by_index
        )
        joint = matching.together(members, step, partial(check, message))
        graph, keys, lengths = staged(scratch, *partitions_of(joint), lambda parts: len(parts[0]))
        members = [_frame_of(graph, keys, each, lengths, j) for j, each in enumerate(members)]
    return replace(group, frames=dict(zip(frames, members, strict=True)))


def _counted(frame: Frame) -> list[int]:
    """Count the rows in each partition of a Dask frame, reading only one column."""
    column = columns_at(frame, 0) if frame.ndim == 2 and len(frame.columns) else frame
    return list(each_part(column, len).compute())


def _staged_frame(scratch: Scratch, frame: Frame) -> Frame:
    graph, keys, lengths = staged(scratch, *partitions_of(frame))
    return _frame_of(graph, keys, frame, lengths)


def _frame_of(
    graph: Graph, keys: list[Key], like: Frame, lengths: list[int] | int, entry: int | None = None
) -> Frame:
    """Build a Dask frame whose partitions are the values of `keys`, or item `entry` of each."""
    from delm.data.subsets import as_table

    name = f"delm-rows-{uuid.uuid4().hex}"
    tasks = [Task((name, i), _picked, TaskRef(key), entry) for i, key in enumerate(keys)]
    return as_table(graph | {task.key: task for task in tasks}, name, meta_of(like), lengths)


def _picked(value: Any, entry: int | None) -> object:
    return value if entry is None else value[entry]


def _n_rows(frame: Frame) -> int:
    return sum(lengths_of(frame) or ()) if is_dask_frame(frame) else len(frame)


def _aligned_to(scratch: Scratch, group: _Group, first: _Group, message: str) -> Inputs:
    """Put the rows of `group` in the order of `first`'s, by position or index, or raise."""
    from delm.data import matching

    both, n_rows = (group, first), _n_rows(first.first)
    by_position = all(g.is_ordered for g in both) and any(
        g.is_from_memory or g.is_stored for g in both
    )
    if by_position and (
        any(g.is_stored for g in both)
        or not any(is_dask_frame(g.first) for g in both)
        or _n_rows(group.first) != n_rows  # a later check reports both lengths
        or not n_rows
        or matching.have_same_index(first.first, group.first)
    ):
        return group.frames
    own, wanted = (list(matching.index_of(g.first).names) for g in both)
    is_named = any(own) and own == wanted
    are_labels = all(g.is_from_memory or matching.has_key(g.first) for g in both)
    if (by_position or are_labels) and _n_rows(group.first) == n_rows > 0:
        joined = {
            name: _staged_frame(scratch, matching.in_order_of(first.first, frame))
            for name, frame in group.frames.items()
        }
        if all(_n_rows(frame) == n_rows for frame in joined.values()):
            if by_position and not is_named:
                raise ValueError(
                    f"{' and '.join([*first.frames, *group.frames])} have the same index in "
                    "different orders, so they could pair by position or by label. Name the index "
                    "to pair by it, or pass the values in memory with .to_numpy()."
                )
            return joined
    if by_position and not is_named:  # differing ids in one named index would rule this out
        return group.frames
    raise ValueError(message)


def require_known_order(X: Any) -> Any:
    """Return X with a predictable row order, as a lazy output without an index needs, or raise.

    If X comes from user-defined functions, each partition's order is checked as it is computed.
    """
    if not is_dask_frame(X):
        scratch = Scratch(current_executor()) if is_lazy_query(X) else None
        return paired(scratch, {"X": X}, keeps_order=True)["X"]  # type: ignore[arg-type]
    origin = lineage.origin_of([X], must_be_plain=True)
    if origin is None or not lineage.has_known_order(origin.step):
        raise ValueError(_NO_ORDER_MESSAGE)
    if origin.is_row_by_row:
        return X
    from delm.data.matching import require_same_order, together

    graph, keys = partitions_of(
        together([X], origin.step, partial(require_same_order, _NO_ORDER_MESSAGE))
    )
    return _frame_of(graph, keys, X, len(keys), 0)


def needs_index_to_align(X: Any) -> bool:
    """Return whether X is a Dask frame with an unpredictable row order but a named index."""
    return is_dask_frame(X) and any(meta_of(X).index.names) and not lineage.has_known_order(X.expr)
