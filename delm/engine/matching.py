"""Matching the rows of data frames by their index: within a partition, or across whole frames."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from pandas.util import hash_pandas_object

from delm.compat import meta_of
from delm.data.lineage import is_dask_frame
from delm.maths.hashing import scramble


def are_same_rows(index: pd.Index, other: pd.Index) -> bool:
    """Whether two indexes prove that their rows are the same, and in the same order."""
    return bool(index.is_(other) or (_is_key(index) and _is_key(other) and index.equals(other)))


def _is_key(index: pd.Index) -> bool:
    # A merge or a reset numbers the rows anew, and that count says nothing of which they are.
    return not len(index) or (index.is_unique and not isinstance(index, pd.RangeIndex))


def as_they_are(source: Any, *parts: Any) -> list[Any]:
    return list(parts)


def by_index(refusal: str, source: Any, first: Any, *others: Any) -> list[Any]:
    """Put partitions that were made from one in the order of the first."""

    def matched(part: Any) -> Any:
        if are_same_rows(part.index, first.index):
            return part
        if _is_key(part.index) and _is_key(first.index) and len(part) == len(first):
            places = part.index.get_indexer(first.index)
            if (places >= 0).all():
                return part.iloc[places]
        raise ValueError(refusal)

    return [first, *map(matched, others)]


def unmoved(refusal: str, source: Any, *parts: Any) -> list[Any]:
    """Pass on partitions that still have the rows of their source, in its order."""
    if not all(are_same_rows(part.index, source.index) for part in parts):
        raise ValueError(refusal)
    return list(parts)


@dataclass(frozen=True)
class _Summary:
    """The labels of one partition."""

    hashes: int
    hashes_by_place: int
    length: int
    lowest_hash: int
    is_unique: bool
    is_rising: bool
    is_count: bool
    ends: tuple[Any, Any]

    @classmethod
    def of(cls, part: Any) -> Self | None:
        if not len(index := part.index):
            return None
        hashes = scramble(hash_pandas_object(_labels(index), index=False).to_numpy())
        return cls(
            int(hashes.sum()),
            int(hashes @ np.arange(len(index), dtype=np.uint64)),
            len(index),
            int(hashes.min()),
            index.is_unique,
            index.is_monotonic_increasing,
            isinstance(index, pd.RangeIndex) and index.name is None,
            (index[0], index[-1]),
        )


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


@dataclass(frozen=True)
class Index:
    """The index of a frame or series whose rows stay the same from pass to pass."""

    frame: Any
    parts: list[Any]
    summaries: list[_Summary]
    is_users_own: bool

    @classmethod
    def of(cls, frame: Any, is_users_own: bool) -> Self:
        """Make one pass. An index that counts the rows is a key only if it `is_users_own`."""
        if not is_dask_frame(frame):
            frame = dd.from_pandas(frame, chunksize=2**20, sort=False)
        parts = frame.to_delayed()
        found = dask.compute(*map(dask.delayed(_Summary.of), parts))
        filled = [(part, summary) for part, summary in zip(parts, found, strict=True) if summary]
        return cls(frame, [p for p, _ in filled], [s for _, s in filled], is_users_own)

    @property
    def lengths(self) -> list[int]:
        return [summary.length for summary in self.summaries]

    @property
    def _digest(self) -> tuple[int, int]:
        return sum(self.lengths), sum(summary.hashes for summary in self.summaries) % 2**64

    @property
    def _may_be_key(self) -> bool:
        summaries = self.summaries
        is_count = len(summaries) == 1 and summaries[0].is_count and not self.is_users_own
        # Partitions that each count their own rows share many labels, and often that one.
        are_apart = len({summary.lowest_hash for summary in summaries}) == len(summaries)
        return are_apart and not is_count and all(summary.is_unique for summary in summaries)

    @property
    def is_rising(self) -> bool:
        return all(summary.is_rising for summary in self.summaries) and all(
            before.ends[1] < after.ends[0] for before, after in pairwise(self.summaries)
        )

    @property
    def _counts(self) -> bool:
        """Whether it has no name and counts the rows, as one that Dask stores in files does."""
        like = meta_of(self.frame).index
        if self.is_users_own or any(like.names) or like.dtype.kind != "i" or not self.summaries:
            return False
        ends = self.summaries[0].ends[0], self.summaries[-1].ends[1]
        return ends == (0, sum(self.lengths) - 1) and self.is_rising

    def has_labels_of(self, other: Self) -> bool:
        """Whether both hold the same labels, and none is known to repeat."""
        are_keys = self._may_be_key and other._may_be_key
        return are_keys and self._digest == other._digest and not (self._counts and other._counts)

    def is_named_like(self, other: Self) -> bool:
        names = [list(meta_of(each.frame).index.names) for each in (self, other)]
        return any(names[0]) and names[0] == names[1]

    def has_order_of(self, other: Self) -> bool:
        def digest(index: Self) -> int:
            starts = accumulate(index.lengths, initial=0)
            parts = zip(index.summaries, starts, strict=False)
            return sum(each.hashes_by_place + start * each.hashes for each, start in parts) % 2**64

        return digest(self) == digest(other)

    def in_order_of(self, other: Self) -> Any:
        """Join the rows to the other's places, lazily. It has more rows if a label repeats."""
        edges = list(accumulate(other.lengths, initial=0))
        with dask.config.set({"dataframe.convert-string": False}):
            places, rows = other._beside_labels(False), self._beside_labels(True)
            labels = [name for name in places.columns if name != "place"]
            joined = places.merge(rows, on=labels, suffixes=("", " in its own order"))
            ordered = joined.set_index("place", divisions=[*edges[:-1], edges[-1] - 1])
            return ordered.map_partitions(_restored, like := meta_of(self.frame)[:0], meta=like)

    def _beside_labels(self, with_values: bool) -> Any:
        starts = accumulate(self.lengths, initial=0)
        parts = [
            dask.delayed(_numbered)(part, start, with_values)
            for part, start in zip(self.parts, starts, strict=False)
        ]
        meta = _numbered(meta_of(self.frame), 0, with_values)
        return dd.from_delayed(parts, meta, verify_meta=False)


def _numbered(part: Any, start: int, with_values: bool) -> pd.DataFrame:
    rows = _labels(part.index).assign(place=np.arange(start, start + len(part)))
    if not with_values:
        return rows
    values = pd.DataFrame(part).reset_index(drop=True)
    names = [f"value {i}" for i in range(values.shape[1])]
    return pd.concat([rows, values.set_axis(names, axis=1)], axis=1)


def _restored(part: pd.DataFrame, like: Any) -> Any:
    values = part.filter(like="value ")
    return (
        values.iloc[:, 0].rename(like.name)
        if like.ndim == 1
        else values.set_axis(like.columns, axis=1)
    )
