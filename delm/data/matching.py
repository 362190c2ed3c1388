"""Match the rows of data frames by their index, within a partition or across whole frames."""

import uuid
from collections.abc import Callable
from itertools import accumulate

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
from delm.input_types import Frame
from delm.maths.workspace import slices

_PARTITION_ROWS = 2**20


def used_part_of(origin: Expression, frames: list[Frame]) -> Frame:
    """Return the expression `origin` as a Dask frame, with only the columns that `frames` use."""
    source = new_collection(origin)
    columns = source.ndim == 2 and columns_used(origin, frames)
    return source[columns] if columns else source


def rebased(frames: list[Frame], origin: Expression, source: Frame) -> list[Frame]:
    """Rebuild the Dask frames with `source` in place of their ancestor expression `origin`."""
    return [new_collection(frame.expr.substitute(origin, source.expr)) for frame in frames]


def together(frames: list[Frame], origin: Expression, pair: Callable[..., object]) -> Frame:
    """Lazily call `pair(source, *parts)` on each partition of `origin` and of the `frames`."""
    source = used_part_of(origin, frames)
    # An opaque function stops Dask from optimising the origin differently for each frame.
    source = source.map_partitions(_with_named_index, meta=meta_of(source), enforce_metadata=False)
    options = {"meta": meta_of(frames[0]), "enforce_metadata": False, "align_dataframes": False}
    return dd.map_partitions(pair, source, *rebased(frames, origin, source), **options)


def _with_named_index(part: Frame) -> Frame:
    """Name a partition's unnamed integer index, so that a later `reset_index` can be detected."""
    index = part.index
    if _identifies_rows(index):
        return part
    # "index" is the name that reset_index would give it anyway.
    return part.set_axis(pd.Index(index if index.is_unique else range(len(index)), name="index"))


def _identifies_rows(index: pd.Index) -> bool:
    """Check whether an index identifies rows. Unnamed integers may only be row numbers."""
    return any(name is not None for name in index.names) or index.dtype.kind not in "iu"


def _are_same_rows(index: pd.Index, other: pd.Index) -> bool:
    are_keys = all(_identifies_rows(each) and each.is_unique for each in (index, other))
    return bool(index.is_(other) or (index.equals(other) and (are_keys or index.empty)))


def aligned_by_index(refusal: str, source: Frame, first: Frame, *others: Frame) -> list[Frame]:
    """Reorder `others` to follow the index of `first`, or raise ValueError(refusal)."""

    def matched(part: Frame) -> Frame:
        if _are_same_rows(part.index, first.index):
            return part
        places = part.index.get_indexer(first.index) if part.index.is_unique else None
        if places is not None and _are_same_rows(part.index.take(places), first.index):
            return part.iloc[places]
        raise ValueError(refusal)

    return [first, *map(matched, others)]


def require_same_order(refusal: str, source: Frame, *parts: Frame) -> list[Frame]:
    """Return `parts` if all have the rows of `source` in order, or raise ValueError(refusal)."""
    if not all(_are_same_rows(part.index, source.index) for part in parts):
        raise ValueError(refusal)
    return list(parts)


def index_of(frame: Frame) -> pd.Index:
    """Return a pandas object's index or, for a Dask frame, an empty index of the same type."""
    return (meta_of(frame) if is_dask_frame(frame) else frame).index


def has_key(frame: Frame) -> bool:
    return _identifies_rows(index_of(frame))


def _index_as_columns(index: pd.Index) -> pd.DataFrame:
    """Return an index's levels as columns, in canonical dtypes so that equal labels match."""
    levels = (index.get_level_values(i) for i in range(index.nlevels))
    plain = {"i": "int64", "u": "int64", "f": "float64"}
    columns = {}
    for i, level in enumerate(levels):
        kind = level.dtype.kind
        level = level.as_unit("ns") if kind in "mM" else level.astype(plain.get(kind, "string"))
        columns[f"label {i}"] = level
    return pd.DataFrame(columns)


def _partitioned(frame: Frame) -> Frame:
    if is_dask_frame(frame):
        return frame
    lengths = [rows.stop - rows.start for rows in slices(len(frame), _PARTITION_ROWS)]
    return with_lengths(dd.from_pandas(frame, chunksize=_PARTITION_ROWS, sort=False), lengths)


def have_same_index(frame: Frame, other: Frame) -> bool:
    """Check whether two equally long frames have the same index labels in the same order."""

    def hashes(part: Frame) -> np.ndarray:
        return np.asarray(hash_pandas_object(_index_as_columns(part.index), index=False))

    own, others = (map_parts(_partitioned(f), hashes, (), np.dtype("u8")) for f in (frame, other))
    return bool((own == others).all().compute())


def in_order_of(wanted: Frame, frame: Frame) -> Frame:
    """Lazily reorder the rows of `frame` to follow the index of `wanted`.

    The result is as long as `wanted` only if every label matches exactly one row.
    """
    wanted, frame = _partitioned(wanted), _partitioned(frame)
    edges = sorted(set(accumulate(lengths_of(wanted) or (), initial=0)))
    places, rows = _labels_and_positions(wanted, False), _labels_and_positions(frame, True)
    labels = [name for name in places.columns if name != "place"]
    if [places[name].dtype for name in labels] != [rows.dtypes.get(name) for name in labels]:
        return frame.map_partitions(lambda part: part[:0])
    with dask.config.set({"dataframe.convert-string": False}):
        joined = places.merge(rows, on=labels, suffixes=("", " in its own order"))
        ordered = joined.set_index("place", divisions=[*edges[:-1], edges[-1] - 1])
        return ordered.map_partitions(_values_like, meta_of(frame), meta=meta_of(frame))


def _labels_and_positions(frame: Frame, with_values: bool) -> dd.DataFrame:
    (graph, keys), name = partitions_of(frame), f"numbered-{uuid.uuid4().hex}"
    for i, start in enumerate(accumulate((lengths_of(frame) or ())[:-1], initial=0)):
        graph[name, i] = Task((name, i), _numbered, TaskRef(keys[i]), start, with_values)
    return as_table(graph, name, _numbered(meta_of(frame), 0, with_values), len(keys))


def _numbered(part: Frame, start: int, with_values: bool) -> pd.DataFrame:
    part = part if part.index.is_unique else part[:0]  # a join would multiply duplicate labels
    rows = _index_as_columns(part.index).assign(place=np.arange(start, start + len(part)))
    if not with_values:
        return rows
    values = pd.DataFrame(part).reset_index(drop=True)
    names = [f"value {i}" for i in range(values.shape[1])]
    return pd.concat([rows, values.set_axis(names, axis=1)], axis=1)


def _values_like(part: pd.DataFrame, like: Frame) -> Frame:
    values = part[~part.index.duplicated(keep=False)].filter(like="value ")
    if like.ndim == 1:
        return values.iloc[:, 0].rename(like.name)
    return values.set_axis(like.columns, axis=1)
