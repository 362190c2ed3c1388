"""Keeping each row of X with its own target, weight and ids, whatever lazy steps lie behind them.

Inputs that have one origin are computed together, once, unless they are a plain read of it. Inputs
of different origins pair by an index that proves the match, or by position if each has a known one.
"""

from dataclasses import dataclass, replace
from functools import partial
from math import nan
from numbers import Integral
from operator import getitem
from typing import Any

import dask.array as da

from delm.compat import meta_of
from delm.data import lineage, queries
from delm.data.axis_names import is_data_array, is_lazy_query
from delm.data.batch import Batch
from delm.data.frames import known_lengths
from delm.data.lineage import is_dask_frame, origin_of
from delm.engine.executors import current_executor
from delm.engine.passes import Engine
from delm.engine.scratch import Scratch
from delm.engine.staging import Partitions, staged

Inputs = dict[str, Any]

_FROM_ONE_FRAME = (
    "Take them all from one Dask data frame, after its last merge, sort, groupby or "
    "map_partitions, and pass those frames, not arrays made from them. Or give each the same "
    "unique index, or call .persist() on that frame first."
)
_NO_ORDER = (
    "Dask may give the rows of X in another order each time, so this output could not be matched "
    "with them. Call X.persist() or write X to Parquet first, name its index with set_index, or "
    "use write_features(keep=...) or X.map_partitions."
)


def _unproven(names: Any) -> str:
    return (
        f"Dask may give the rows of {' and '.join(names)} in different orders, and no unique index "
        f"proves which belong together. {_FROM_ONE_FRAME}"
    )


def paired(engine: Engine, batch: Batch) -> Batch:
    return replace(batch, **paired_inputs(engine, vars(batch)))


def paired_inputs(engine: Engine, inputs: Inputs, keeps_order: bool = False) -> Inputs:
    """Give the same inputs in one fixed order of rows, or raise if they have none in common.

    That order is the first input's. If it `keeps_order`, it is also one that the user can know.
    """
    given = {k: v for k, v in inputs.items() if v is not None and not isinstance(v, Integral)}
    if lazy := {name: part for name, part in given.items() if is_lazy_query(part)}:
        given |= queries.collected(
            lazy, keeps_order or len(lazy) < len(given), engine.scratch.for_query
        )
    arrays = {
        name: array for name, part in given.items() if (array := _dask_array(part)) is not None
    }
    refusal = _unproven(given) if len(given) > 1 else _NO_ORDER
    if (len(given) > 1 or keeps_order) and not all(map(lineage.has_known_order, arrays.values())):
        raise ValueError(refusal)
    if shared := lineage.shared_unknown_layers(list(arrays.values())):
        given |= _staged_arrays(engine, given, arrays, shared)
    if any(map(is_dask_frame, given.values())):
        given |= _paired_frames(engine, given, keeps_order, refusal)
    return inputs | given


def _dask_array(part: Any) -> da.Array | None:
    array = part.data if is_data_array(part) and part.chunks else part
    return array if isinstance(array, da.Array) else None


def _staged_arrays(engine: Engine, given: Inputs, arrays: Inputs, shared: set[str]) -> Inputs:
    sharing = {name: array for name, array in arrays.items() if shared & array.dask.layers.keys()}
    inputs = list(sharing.values())
    results = staged(engine, Partitions.of_arrays(inputs, shared), inputs)
    return {
        name: given[name].copy(data=array) if is_data_array(given[name]) else array
        for name, array in zip(sharing, results, strict=True)
    }


@dataclass
class _Group:
    """Frames whose rows are paired with each other.

    Attributes
    ----------
    is_ordered
        Whether the rows are in an order that the user can know.
    is_positional
        Whether, like an array's, they are meant to pair by that order.
    has_labels
        Whether the index can name the rows.
    """

    frames: Inputs
    is_ordered: bool = True
    is_positional: bool = True
    has_labels: bool = True

    @property
    def first(self) -> Any:
        return next(iter(self.frames.values()))


def _paired_frames(engine: Engine, given: Inputs, keeps_order: bool, refusal: str) -> Inputs:
    frames = {
        name: part for name, part in given.items() if hasattr(part, "iloc") or is_dask_frame(part)
    }
    keeps_order |= len(frames) < len(given)
    first, *others = (
        _settled(engine, members, keeps_order and not i, refusal)
        for i, members in enumerate(_by_origin(frames))
    )
    if keeps_order and not first.is_ordered:
        raise ValueError(refusal)
    results = dict(first.frames)
    for other in others:
        results |= _matched(engine, other, first, refusal)
    return results


def _by_origin(frames: Inputs) -> list[Inputs]:
    groups: list[Inputs] = []
    for name, frame in frames.items():
        for group in groups:
            members = [*group.values(), frame]
            if all(map(is_dask_frame, members)) and origin_of(members):
                group[name] = frame
                break
        else:
            groups.append({name: frame})
    return groups


def _settled(engine: Engine, frames: Inputs, keeps_order: bool, refusal: str) -> _Group:
    """Make frames of one origin give the same rows in every pass."""
    from delm.engine import matching

    members = list(frames.values())
    if not is_dask_frame(members[0]):
        return _Group(frames)
    origin: Any = origin_of(members)
    are_plain = all(lineage.is_plain(frame.expr) for frame in members)
    if are_plain and origin.is_row_by_row and not lineage.is_held_by_workers(origin.step):
        has_labels = not lineage.is_stored_by_delm(origin.step)
        return _Group(frames, True, lineage.is_positional(origin.step), has_labels)
    pair: Any = partial(matching.by_index, refusal)
    plain = None if are_plain else origin_of(members, must_be_plain=True)
    if is_ordered := plain is not None and (keeps_order or plain.is_row_by_row):
        origin, pair = plain, partial(matching.unmoved, refusal)
    pair = matching.as_they_are if origin.is_row_by_row else pair
    results = staged(engine, Partitions.of_frames(members, origin, pair), members)
    return _Group(dict(zip(frames, results, strict=True)), are_plain or is_ordered, False)


def _matched(engine: Engine, group: _Group, first: _Group, refusal: str) -> Inputs:
    """Put a group's rows in the order of the first group's."""
    from delm.engine import matching

    both = group, first
    by_position = all(g.is_ordered for g in both) and any(g.is_positional for g in both)
    in_memory = [g.first for g in both if not is_dask_frame(g.first)]
    has_labels = len(in_memory) < 2 and all(g.has_labels for g in both)
    if has_labels:
        own, wanted = (matching.Index.of(g.first, g.is_positional) for g in both)
        has_labels = own.has_labels_of(wanted)
        # Ids of one name that differ are proof against pairing by position.
        by_position &= has_labels or not own.is_named_like(wanted) or own.has_order_of(wanted)
    if has_labels and own.has_order_of(wanted) and (by_position or own.is_rising):
        return group.frames
    if has_labels and by_position and in_memory and not any(in_memory[0].index.names):
        raise ValueError(
            f"{' and '.join([*first.frames, *group.frames])} have the same index in different "
            "orders, so they could pair by position or by label. Name the index to pair by it, or "
            "pass the values in memory with .to_numpy()."
        )
    if has_labels:
        others = [matching.Index.of(frame, True) for frame in list(group.frames.values())[1:]]
        ordered = [_computed(engine, index.in_order_of(wanted)) for index in (own, *others)]
        if all(sum(known_lengths(frame)) == sum(wanted.lengths) for frame in ordered):
            return dict(zip(group.frames, ordered, strict=True))
    if not by_position:
        raise ValueError(refusal)
    return group.frames


def _computed(engine: Engine, frame: Any) -> Any:
    from delm.engine.matching import as_they_are

    partitions = Partitions.of_frames([frame], lineage.Origin(frame.expr, True), as_they_are)
    return staged(engine, partitions, [frame])[0]


def in_known_order(X: Any) -> Any:
    """Give X for a lazy output that has no index. Raises if no one could tell the rows' order.

    Where the user's own code lies behind X, each partition is checked as it is computed.
    """
    if is_lazy_query(X):
        return queries.collected({"X": X}, True, Scratch(current_executor()).for_query)["X"]
    if (array := _dask_array(X)) is not None and not lineage.has_known_order(array):
        raise ValueError(_NO_ORDER)
    if not is_dask_frame(X):
        return X
    if (origin := origin_of([X], must_be_plain=True)) is None:
        raise ValueError(_NO_ORDER)
    if origin.is_row_by_row:
        return X
    from delm.data.subsets import as_table
    from delm.engine.matching import unmoved

    checked = Partitions.of_frames([X], origin, partial(unmoved, _NO_ORDER)).then(getitem, 0)
    return as_table(checked.culled(), checked.keys[0][0], meta_of(X), [nan] * len(checked.keys))


def is_known_by_its_index(X: Any) -> bool:
    """Whether X is a Dask frame whose order is unknown, but whose rows have a named index."""
    return is_dask_frame(X) and any(meta_of(X).index.names) and not lineage.is_plain(X.expr)
