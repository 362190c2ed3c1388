"""Keeping each row of X with its own target, weight and ids, whatever lazy steps lie behind them.

A lazy source is read in place if it is plain, and is otherwise computed once. Inputs of different
sources pair by their index, or by position if each has a known order.
"""

import uuid
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any

from dask.task_spec import Task, TaskRef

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
from delm.engine.executors import current_executor
from delm.engine.scratch import Scratch
from delm.engine.staging import staged, with_layers_staged
from delm.tables.names import require_few_columns

Inputs = dict[str, Any]

_NO_ORDER = (
    "The rows of X may come in another order each time, so this output could not be matched with "
    "them. Use delm.with_predictions(model, frame) or write_features(keep=...), which keep each "
    "output beside its row; or first persist X, or write it to Parquet."
)


def _unproven(names: Any) -> str:
    return (
        f"The rows of {' and '.join(names)} may come in different orders, and no unique index "
        'proves which belong together. Keep them in one frame, and pass y="column" (likewise '
        "sample_weight and groups). Or give each the same unique, named index; or first persist "
        "the frame, or write it with to_parquet or sink_parquet."
    )


def paired(scratch: Scratch, inputs: Inputs, keeps_order: bool = False) -> Inputs:
    """Give the same inputs in one fixed order of rows, or raise if they have none in common.

    That order is the first input's. If it `keeps_order`, it is also one that the user can know.
    Queries become Dask frames, and every Dask frame knows the lengths of its partitions.
    """
    given = dict(inputs)
    if is_lazy_query(X := given["X"]) or is_dask_frame(X):
        require_few_columns(len(column_names(X) or ()), "X")
    refusal = _unproven(given) if len(given) > 1 else _NO_ORDER
    if lazy := {name: part for name, part in given.items() if is_lazy_query(part)}:
        given |= _collected(scratch, lazy, keeps_order or len(lazy) < len(given), refusal)
    arrays = {k: array for k, v in given.items() if (array := dask_array_of(v)) is not None}
    needs_order = keeps_order or len(given) > 1
    if needs_order and not all(map(array_lineage.has_known_order, arrays.values())):
        raise ValueError(refusal)
    if shared := array_lineage.shared_unknown_layers(list(arrays.values())):
        arrays = {k: array for k, array in arrays.items() if shared & array.dask.layers.keys()}
        results = with_layers_staged(scratch, list(arrays.values()), shared)
        for name, array in zip(arrays, results, strict=True):
            given[name] = given[name].copy(data=array) if is_data_array(given[name]) else array
    if any(map(is_dask_frame, given.values())):
        frames = {name: part for name, part in given.items() if is_frame(part)}
        given |= _paired_frames(scratch, frames, keeps_order or len(frames) < len(given), refusal)
    return given


def _collected(scratch: Scratch, lazy: Inputs, keeps_order: bool, refusal: str) -> Inputs:
    """Run queries into the scratch folder, as one if there are several. Give Dask frames."""
    members = list(lazy.values())
    if keeps_order and not all(map(queries.is_plain, members)):
        raise ValueError(refusal)
    if len(members) == 1 or all(queries.is_plain(each, ("DataFrameScan",)) for each in members):
        frames = [_frame_of_query(scratch, each) for each in members]
    elif (joint := queries.side_by_side(members)) is not None:
        frames = queries.apart(_frame_of_query(scratch, joint), len(members))
    else:
        raise ValueError(refusal)
    return {
        name: columns_at(frame, 0) if name != "X" and len(frame.columns) == 1 else frame
        for name, frame in zip(lazy, frames, strict=True)
    }


def _frame_of_query(scratch: Scratch, query: Any) -> Any:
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
    """Frames whose rows are paired with each other.

    Attributes
    ----------
    is_ordered
        Whether the rows are in an order that the user can know.
    is_from_memory, is_stored
        Whether they came from pandas, with the user's own index; or from a store of delm's, which
        has none. Either are meant to pair by position, as an array's rows do.
    """

    frames: Inputs
    is_ordered: bool = True
    is_from_memory: bool = True
    is_stored: bool = False

    @property
    def first(self) -> Any:
        return next(iter(self.frames.values()))


def _paired_frames(scratch: Scratch, frames: Inputs, keeps_order: bool, refusal: str) -> Inputs:
    from delm.data.matching import has_key

    origins = _by_origin(frames)
    wants_order = keeps_order or (len(origins) > 1 and not all(map(has_key, frames.values())))
    first, *others = (_settled(scratch, each, wants_order, refusal) for each in origins)
    if keeps_order and not first.is_ordered:
        raise ValueError(refusal)
    results = dict(first.frames)
    for other in others:
        results |= _matched(scratch, other, first, refusal)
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


def _settled(scratch: Scratch, frames: Inputs, wants_order: bool, refusal: str) -> _Group:
    """Make frames of one origin give the same rows in every pass."""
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
        members = [with_lengths(each, lengths or (lengths := _counted(each))) for each in members]
    else:
        check = matching.unmoved if is_ordered and not are_plain else matching.by_index
        joint = matching.together(members, step, partial(check, refusal))
        graph, keys, lengths = staged(scratch, *partitions_of(joint), lambda parts: len(parts[0]))
        members = [_frame_of(graph, keys, each, lengths, j) for j, each in enumerate(members)]
    return replace(group, frames=dict(zip(frames, members, strict=True)))


def _counted(frame: Any) -> list[int]:
    """Count the rows of a plain frame's partitions, from one column."""
    column = columns_at(frame, 0) if frame.ndim == 2 and len(frame.columns) else frame
    return list(each_part(column, len).compute())


def _staged_frame(scratch: Scratch, frame: Any) -> Any:
    graph, keys, lengths = staged(scratch, *partitions_of(frame))
    return _frame_of(graph, keys, frame, lengths)


def _frame_of(graph: Any, keys: list[Any], like: Any, lengths: Any, entry: Any = None) -> Any:
    """Make a frame whose partitions are the keys' values or, if these are lists, one `entry`."""
    from delm.data.subsets import as_table

    name = f"delm-rows-{uuid.uuid4().hex}"
    tasks = [Task((name, i), _picked, TaskRef(key), entry) for i, key in enumerate(keys)]
    return as_table(graph | {task.key: task for task in tasks}, name, meta_of(like), lengths)


def _picked(value: Any, entry: int | None) -> Any:
    return value if entry is None else value[entry]


def _n_rows(frame: Any) -> int:
    return sum(lengths_of(frame) or ()) if is_dask_frame(frame) else len(frame)


def _matched(scratch: Scratch, group: _Group, first: _Group, refusal: str) -> Inputs:
    """Put a group's rows in the order of the first group's."""
    from delm.data import matching

    both, n_rows = (group, first), _n_rows(first.first)
    by_position = all(g.is_ordered for g in both) and any(
        g.is_from_memory or g.is_stored for g in both
    )
    if by_position and (
        any(g.is_stored for g in both)
        or not any(is_dask_frame(g.first) for g in both)
        or _n_rows(group.first) != n_rows  # which is refused later, with both lengths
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
    if by_position and not is_named:  # ids of one name that differ would be proof against it
        return group.frames
    raise ValueError(refusal)


def in_known_order(X: Any) -> Any:
    """Give X for a lazy output that has no index. Raises if no one could tell the rows' order.

    Where the user's own code lies behind X, each partition is checked as it is computed.
    """
    if not is_dask_frame(X):
        scratch = Scratch(current_executor()) if is_lazy_query(X) else None
        return paired(scratch, {"X": X}, keeps_order=True)["X"]  # type: ignore[arg-type]
    origin = lineage.origin_of([X], must_be_plain=True)
    if origin is None or not lineage.has_known_order(origin.step):
        raise ValueError(_NO_ORDER)
    if origin.is_row_by_row:
        return X
    from delm.data.matching import together, unmoved

    graph, keys = partitions_of(together([X], origin.step, partial(unmoved, _NO_ORDER)))
    return _frame_of(graph, keys, X, len(keys), 0)


def is_known_by_its_index(X: Any) -> bool:
    """Whether X is a Dask frame whose order is unknown, but whose rows have a named index."""
    return is_dask_frame(X) and any(meta_of(X).index.names) and not lineage.has_known_order(X.expr)
