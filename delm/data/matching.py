"""Matching the rows of data frames by their index: within a partition, or across whole frames."""

import uuid
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.dataframe.dask_expr import new_collection
from dask.task_spec import Task, TaskRef
from pandas.util import hash_pandas_object

from delm.compat import meta_of, partitions_of
from delm.data.frames import map_parts
from delm.data.kinds import is_dask_frame, lengths_of, with_lengths
from delm.data.lineage import Expression, columns_used
from delm.data.subsets import as_table
from delm.maths.workspace import slices

_PARTITION_ROWS = 2**20


def used_part_of(origin: Expression, frames: list[Any]) -> Any:
    """Give a step as a Dask frame, without any column that the frames made from it leave out."""
    source = new_collection(origin)
    columns = source.ndim == 2 and columns_used(origin, frames)
    return source[columns] if columns else source


def rebased(frames: list[Any], origin: Expression, source: Any) -> list[Any]:
    """Give the frames as they would be if they were made from `source`, and not from `origin`."""
    return [new_collection(frame.expr.substitute(origin, source.expr)) for frame in frames]


def together(frames: list[Any], origin: Expression, pair: Callable[..., Any]) -> Any:
    """Give the collection of `pair(source, *parts)` for each partition of the frames' origin."""
    source = used_part_of(origin, frames)
    # Dask cannot see through a function, so it cannot rewrite the origin for each frame.
    source = source.map_partitions(_labelled, meta=meta_of(source), enforce_metadata=False)
    options = {"meta": meta_of(frames[0]), "enforce_metadata": False, "align_dataframes": False}
    return dd.map_partitions(pair, source, *rebased(frames, origin, source), **options)


def _labelled(part: Any) -> Any:
    """Name an index of numbers, so that one which a later step makes anew stands out."""
    index = part.index
    if _is_key(index):
        return part
    # "index" is the name that reset_index would give it anyway.
    return part.set_axis(pd.Index(index if index.is_unique else range(len(index)), name="index"))


def _is_key(index: pd.Index) -> bool:
    """Whether an index is more than numbers without a name, which may only count the rows."""
    return any(name is not None for name in index.names) or index.dtype.kind not in "iu"


def _are_same_rows(index: pd.Index, other: pd.Index) -> bool:
    are_keys = all(_is_key(each) and each.is_unique for each in (index, other))
    return bool(index.is_(other) or (index.equals(other) and (are_keys or index.empty)))


def by_index(refusal: str, source: Any, first: Any, *others: Any) -> list[Any]:
    """Put partitions that were made from one in the order of the first."""

    def matched(part: Any) -> Any:
        if _are_same_rows(part.index, first.index):
            return part
        places = part.index.get_indexer(first.index) if part.index.is_unique else None
        if places is not None and _are_same_rows(part.index.take(places), first.index):
            return part.iloc[places]
        raise ValueError(refusal)

    return [first, *map(matched, others)]


def unmoved(refusal: str, source: Any, *parts: Any) -> list[Any]:
    """Pass on partitions that still have the rows of their source, in its order."""
    if not all(_are_same_rows(part.index, source.index) for part in parts):
        raise ValueError(refusal)
    return list(parts)


def index_of(frame: Any) -> pd.Index:
    """Give a pandas object's index, or an empty one like that of a Dask frame."""
    return (meta_of(frame) if is_dask_frame(frame) else frame).index


def has_key(frame: Any) -> bool:
    return _is_key(index_of(frame))


def _labels(index: pd.Index) -> pd.DataFrame:
    """Give each level as a column, in one type for all the ways to store the same labels."""
    levels = (index.get_level_values(i) for i in range(index.nlevels))
    plain = {"i": "int64", "u": "int64", "f": "float64"}
    return pd.DataFrame(
        {
            f"label {i}": level.as_unit("ns")
            if level.dtype.kind in "mM"
            else level.astype(plain.get(level.dtype.kind, "string"))
            for i, level in enumerate(levels)
        }
    )


def _partitioned(frame: Any) -> Any:
    if is_dask_frame(frame):
        return frame
    lengths = [rows.stop - rows.start for rows in slices(len(frame), _PARTITION_ROWS)]
    return with_lengths(dd.from_pandas(frame, chunksize=_PARTITION_ROWS, sort=False), lengths)


def have_same_index(frame: Any, other: Any) -> bool:
    """Whether two frames of one length have the same labels in the same order."""

    def hashes(part: Any) -> np.ndarray:
        return np.asarray(hash_pandas_object(_labels(part.index), index=False))

    own, others = (map_parts(_partitioned(f), hashes, (), np.dtype("u8")) for f in (frame, other))
    return bool((own == others).all().compute())


def in_order_of(wanted: Any, frame: Any) -> Any:
    """Join a frame's rows to those of another, by their labels, lazily.

    The result is as long as `wanted` only if each of its rows has just one partner.
    """
    wanted, frame = _partitioned(wanted), _partitioned(frame)
    edges = sorted(set(accumulate(lengths_of(wanted) or (), initial=0)))
    places, rows = _beside_labels(wanted, False), _beside_labels(frame, True)
    labels = [name for name in places.columns if name != "place"]
    if [places[name].dtype for name in labels] != [rows.dtypes.get(name) for name in labels]:
        return frame.map_partitions(lambda part: part[:0])
    with dask.config.set({"dataframe.convert-string": False}):
        joined = places.merge(rows, on=labels, suffixes=("", " in its own order"))
        ordered = joined.set_index("place", divisions=[*edges[:-1], edges[-1] - 1])
        return ordered.map_partitions(_restored, like := meta_of(frame), meta=like)


def _beside_labels(frame: Any, with_values: bool) -> Any:
    (graph, keys), name = partitions_of(frame), f"numbered-{uuid.uuid4().hex}"
    for i, start in enumerate(accumulate((lengths_of(frame) or ())[:-1], initial=0)):
        graph[name, i] = Task((name, i), _numbered, TaskRef(keys[i]), start, with_values)
    return as_table(graph, name, _numbered(meta_of(frame), 0, with_values), len(keys))


def _numbered(part: Any, start: int, with_values: bool) -> pd.DataFrame:
    part = part if part.index.is_unique else part[:0]  # a join would multiply the repeats
    rows = _labels(part.index).assign(place=np.arange(start, start + len(part)))
    if not with_values:
        return rows
    values = pd.DataFrame(part).reset_index(drop=True)
    names = [f"value {i}" for i in range(values.shape[1])]
    return pd.concat([rows, values.set_axis(names, axis=1)], axis=1)


def _restored(part: pd.DataFrame, like: Any) -> Any:
    values = part[~part.index.duplicated(keep=False)].filter(like="value ")
    if like.ndim == 1:
        return values.iloc[:, 0].rename(like.name)
    return values.set_axis(like.columns, axis=1)
