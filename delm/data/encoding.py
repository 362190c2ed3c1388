"""Learning a table's encoding, in one pass."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self

import numpy as np
import pandas as pd

from delm.data.frames import Partitioned
from delm.data.tables import Encoding, Feature
from delm.data.values import (
    Kind,
    as_numbers,
    category_keys,
    is_named_id,
    is_narrow,
    kind_of,
    zone_of,
)

MOST_CATEGORIES = 500
MOST_FEATURES = 100_000
# Beyond this many categories, the rarest of a column count as unknown, which bounds the memory.
MOST_COUNTED = 250_000
# Where target means tell the categories apart, only this many get a column each.
_ONE_HOT_BESIDE_MEANS = 16
# Float32 holds every whole number up to this.
_MOST_CODES = 2**24
_FEW = 20
_NUMERAL = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True)
class Style:
    """How to encode a table.

    Attributes
    ----------
    is_rich
        Whether to flag gaps, split dates and count categories. If not, each column stays one number
        or becomes one-hot.
    has_targets
        Whether target means can stand for many categories.
    is_partial
        Whether more rows will follow, and so later dates.
    """

    fills_in: bool
    is_rich: bool = False
    has_targets: bool = False
    is_partial: bool = False


@dataclass
class _Tally:
    """What a column holds. `counts` has the commonest categories, and "" for the gaps."""

    kind: Kind | None = None
    n_values: int = 0
    total: float = 0.0
    lowest: float = np.inf
    highest: float = -np.inf
    is_whole: bool = True
    is_narrow: bool = True
    counts: Counter[str] = field(default_factory=Counter)
    zone: str | None = None
    is_declared: bool = False

    @classmethod
    def of(cls, column: pd.Series) -> Self:
        if (kind := kind_of(column)) is None:
            return cls(counts=Counter({"": len(column)}))
        if kind == "category":
            codes, keys = category_keys(column)
            counts: Counter[str] = Counter()
            for key, count in zip(
                keys, np.bincount(codes % len(keys), minlength=len(keys)), strict=True
            ):
                counts[key] += int(count)
            return cls(
                kind,
                len(column) - counts[""],
                counts=_commonest(counts),
                is_declared=isinstance(column.dtype, pd.CategoricalDtype),
            )
        values = as_numbers(column, kind)
        values = values[np.isfinite(values)]
        return cls(
            kind,
            len(values),
            values.sum(),
            values.min(initial=np.inf),
            values.max(initial=-np.inf),
            is_whole=_are_whole(values, column),
            is_narrow=is_narrow(column),
            zone=zone_of(column),
            counts=Counter({"": len(column) - len(values)}),
        )

    def plus(self, other: Self, name: Any) -> "_Tally":
        kinds = {tally.kind for tally in (self, other) if tally.n_values}
        if len(kinds) > 1:
            raise ValueError(
                f"Column {name!r} mixes kinds: {sorted(map(str, kinds))}. Give it one type."
            )
        return _Tally(
            kinds.pop() if kinds else None,
            self.n_values + other.n_values,
            self.total + other.total,
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
            self.is_whole and other.is_whole,
            self.is_narrow and other.is_narrow,
            _commonest(self.counts + other.counts),
            self.zone if other.zone is None else other.zone,
            self.is_declared or other.is_declared,
        )


def _are_whole(values: np.ndarray, column: pd.Series) -> bool:
    """Whether it holds whole numbers, or times that are all midnight on their own clock."""
    if getattr(column.dtype, "tz", None):
        return bool((column.dt.normalize() == column)[column.notna()].all())
    return bool((values == np.rint(values)).all())


def _commonest(counts: Counter[str]) -> Counter[str]:
    return (
        counts if len(counts) <= MOST_COUNTED else Counter(dict(counts.most_common(MOST_COUNTED)))
    )


def learn_encoding(rows: Partitioned, columns: list[Any], style: Style) -> Encoding:
    if len(set(columns)) < len(columns):
        repeated = next(name for name, count in Counter(columns).items() if count > 1)
        raise ValueError(f"More than one column is named {repeated!r}. Rename all but one.")

    def summarise(part: Any) -> list[_Tally]:
        if not isinstance(part, pd.DataFrame):
            part = pd.DataFrame(part.reshape(len(part), len(columns)), copy=False)
        return [_Tally.of(column) for _, column in part.items()]

    def merge(summaries: list[list[_Tally]]) -> list[_Tally]:
        return [
            reduce(lambda a, b: a.plus(b, name), tallies)
            for name, *tallies in zip(columns, *summaries, strict=True)
        ]

    tallies = dict(zip(columns, rows.reduce(summarise, merge), strict=True))
    reasons = {name: why for name, tally in tallies.items() if (why := _unusable(name, tally))}
    if len(reasons) == len(columns) and any(tally.kind == "category" for tally in tallies.values()):
        raise ValueError(f"No column can be a feature: {_listed(reasons)}. Add other columns.")
    if len(reasons) == len(columns):
        reasons = {}
    if reasons:
        warnings.warn(f"Left out of the features: {_listed(reasons)}.", stacklevel=2)
    kept = {name: tally for name, tally in tallies.items() if name not in reasons}
    for name, tally in kept.items():
        _warn_if_miscast(name, tally, rows.may_hold_converted_text)
    dtype = "float32" if all(tally.is_narrow for tally in kept.values()) else "float64"
    if all(tally.kind == "category" for tally in kept.values()):
        dtype = "float32"
    encoding = Encoding(
        columns, [_feature(*item, style) for item in kept.items()], dtype, style.fills_in
    )
    if encoding.code_starts[-1] > _MOST_CODES:
        encoding = replace(encoding, dtype="float64")
    if encoding.width > max(MOST_FEATURES, len(columns)):
        raise ValueError(
            f"One-hot encoding would give {encoding.width:,} features, and the limit is "
            f"{MOST_FEATURES:,}. Drop some text columns."
        )
    return encoding


def _listed(reasons: dict[Any, str]) -> str:
    shown = [f"column {name!r}, which {reason}" for name, reason in reasons.items()][:20]
    return "; ".join(shown + [f"and {len(reasons) - 20} more"] * (len(reasons) > 20))


def _unusable(name: Any, tally: _Tally) -> str | None:
    if not tally.n_values:
        return "is empty"
    if tally.kind == "category":
        n_uncounted = tally.n_values - tally.counts.total() + tally.counts[""]
        if len(+tally.counts) + n_uncounted > max(_FEW, tally.n_values / 2):
            return "looks like row ids or free text"
    may_be_id = tally.kind == "number" and is_named_id(name)
    if may_be_id and tally.is_whole and tally.highest - tally.lowest + 1 >= tally.n_values > _FEW:
        return "looks like row ids"
    return None


def _warn_if_miscast(name: Any, tally: _Tally, may_be_converted: bool) -> None:
    """Warn of text that holds numbers or dates, as Dask makes of decimals and of date objects."""
    if tally.kind != "category":
        return
    counts = +tally.counts
    words = sorted(key for key in counts if key and not _NUMERAL.fullmatch(key))
    are_numerals = not (words or tally.is_declared)
    if len(counts) > _FEW and 0 < sum(counts[word] for word in words) < 0.1 * tally.n_values:
        what, function = f"nearly all are numbers and {words[0]!r} is not", "to_numeric"
    elif (
        are_numerals and may_be_converted and (len(counts) > _FEW or any("." in k for k in counts))
    ):
        what, function = "all are numbers (Dask turns decimals into text)", "to_numeric"
    elif words and may_be_converted and not tally.is_declared and all(map(_DATE.match, words)):
        what, function = "all are dates (Dask turns date objects into text)", "to_datetime"
    else:
        return
    warnings.warn(
        f"Column {name!r} is text, so its values are categories, though {what}. If it is a "
        f"quantity, convert it with pandas.{function}.",
        stacklevel=2,
    )


def _quantity(name: Any, tally: _Tally, style: Style) -> Feature:
    feature = Feature(
        name, tally.kind or "number", tally.total / (tally.n_values or 1), zone=tally.zone
    )
    if not style.is_rich:
        return feature
    n_days = (tally.highest - tally.lowest) * (tally.kind == "date") if tally.n_values else 0
    # A part that has not yet come round again would only restate the trend.
    wanted = {
        "gap": tally.counts[""] > 0 and style.fills_in,
        "hour": n_days > 2 and not tally.is_whole,
        "weekday": n_days >= 14,
        "sine": n_days >= 350,
        "cosine": n_days >= 350,
    }
    span = (float(tally.lowest), float(tally.highest)) if n_days and not style.is_partial else None
    return replace(feature, parts=tuple(part for part in wanted if wanted[part]), span=span)


def _feature(name: Any, tally: _Tally, style: Style) -> Feature:
    if tally.kind != "category":
        return _quantity(name, tally, style)
    counts = +tally.counts
    by_count = sorted(counts, key=lambda key: (-counts[key], key))
    if style.is_rich and style.has_targets and len(counts) > _ONE_HOT_BESIDE_MEANS:
        return Feature(
            name,
            "category",
            categories=tuple(sorted(by_count[:_ONE_HOT_BESIDE_MEANS])),
            is_open=len(counts) > MOST_CATEGORIES,
            counts={key: counts[key] for key in sorted(counts)},
            is_coded=True,
        )
    common = by_count[:MOST_CATEGORIES]
    if is_open := len(counts) > MOST_CATEGORIES:
        warnings.warn(
            f"Column {name!r} has {len(counts):,} categories. Only the {MOST_CATEGORIES} most "
            "common are told apart.",
            stacklevel=2,
        )
    return Feature(name, "category", categories=tuple(sorted(common)), is_open=is_open)
