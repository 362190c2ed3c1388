"""Learning a table's schema and encoding, from one pass over its columns."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import floor, log10
from typing import Any, Self

import numpy as np
import pandas as pd

from delm.layers import Extractor
from delm.tables.encoding import Encoding, Feature, as_frame, values_of
from delm.tables.frames import as_numbers, category_keys, to_arrow
from delm.tables.names import find_columns, names_an_id
from delm.tables.parsing import MISSING_TEXT
from delm.tables.schema import Field, kind_of
from delm.tables.type_inference import AMBIGUITIES, TypeEvidence

MOST_CATEGORIES = 500
MOST_FEATURES = 100_000
# Beyond this many categories, the rarest of a column count as unknown, which bounds the memory.
MOST_COUNTED = 250_000
# A category of fewer rows is pooled with the unknown ones, since it could name one person.
FEWEST_ROWS = 2
# Where target means tell the categories apart, only this many get a column each.
_ONE_HOT_BESIDE_MEANS = 16
# Float32 holds every whole number up to six times this, as the folds of target means need.
_MOST_CODES = 2**24 // 6
# In so few rows, no value need repeat.
_FEW = 20
_FREE_TEXT = Field("category", na="value", is_declared=True)

# It makes a pass, given a function of a part of the rows and one that merges two results.
Reduce = Callable[[Callable[[Any], Any], Callable[[Any, Any], Any]], Any]


@dataclass(frozen=True)
class Style:
    """How to encode a table.

    Attributes
    ----------
    is_rich
        Whether to flag gaps, split dates and count categories. If not, each column stays one number
        or becomes one-hot.
    has_means
        Whether target means can stand for many categories.
    holds_dates
        Whether later dates are to count as the last one, since the model cannot extrapolate.
    is_partial
        Whether more rows will follow, and so later dates.
    extractors
        Those of the columns that hold text or images.
    offsets
        The columns that add to the score. They stay one number, and none may be missing.
    """

    fills_in: bool
    is_rich: bool = False
    has_means: bool = False
    holds_dates: bool = True
    is_partial: bool = False
    extractors: Mapping[Any, Extractor] = field(default_factory=dict)
    offsets: tuple[Any, ...] = ()


@dataclass
class Tally:
    """What a column holds. `counts` has the commonest categories, and "" for the gaps."""

    evidence: TypeEvidence
    counts: Counter[str] = field(default_factory=Counter)
    n_values: int = 0
    total: float = 0.0
    lowest: float = np.inf
    highest: float = -np.inf
    is_whole: bool = True
    is_narrow: bool = True
    counts_up: bool = True

    @classmethod
    def of(cls, column: pd.Series, known: Field | None) -> Self:
        """Tally a column as the type that is known, or that its dtype gives. Else, as text."""
        tally = cls(TypeEvidence())
        if known is None:
            evidence = tally.evidence.add(values := to_arrow(column))
            known = evidence.field(kind_of(values.type) or "category")
        if known.kind == "category":
            codes, keys = category_keys(column)
            for key, count in zip(
                keys, np.bincount(codes % len(keys), minlength=len(keys)).tolist(), strict=True
            ):
                tally.counts[key] += count
            return replace(tally, counts=_commonest(tally.counts))
        values = as_numbers(column, known)
        values = values[np.isfinite(values)]
        clock = Feature(column.name, known).on_its_clock(values)
        return cls(
            tally.evidence,
            Counter({"": len(column) - len(values)}),
            len(values),
            values.sum(),
            values.min(initial=np.inf),
            values.max(initial=-np.inf),
            is_whole=bool((clock == np.rint(clock)).all()),
            is_narrow=isinstance(column.dtype, np.dtype) and np.can_cast(column.dtype, np.float32),
            counts_up=bool((np.diff(values) == 1).all()),
        )

    def plus(self, later: Self) -> "Tally":
        joins_on = not (self.n_values and later.n_values) or later.lowest == self.highest + 1
        return Tally(
            TypeEvidence().merge(self.evidence).merge(later.evidence),
            _commonest(self.counts + later.counts),
            self.n_values + later.n_values,
            self.total + later.total,
            min(self.lowest, later.lowest),
            max(self.highest, later.highest),
            self.is_whole and later.is_whole,
            self.is_narrow and later.is_narrow,
            self.counts_up and later.counts_up and joins_on,
        )


def _commonest(counts: Counter[str]) -> Counter[str]:
    return (
        counts if len(counts) <= MOST_COUNTED else Counter(dict(counts.most_common(MOST_COUNTED)))
    )


def tallied(rows: Reduce, fields: Mapping[int, Field | None], names: list[Any]) -> dict[int, Tally]:
    """Tally the columns at these places, in one pass."""
    tallies = rows(partial(_tally_part, fields, names), _merged)
    return dict(zip(fields, tallies, strict=True))


def _tally_part(fields: Mapping[int, Field | None], names: list[Any], part: Any) -> list[Tally]:
    columns = [column for _, column in as_frame(part).items()]
    return [Tally.of(columns[i].rename(names[i]), known) for i, known in fields.items()]


def _merged(tallies: list[Tally], later: list[Tally]) -> list[Tally]:
    return list(map(Tally.plus, tallies, later))


def learn_encoding(
    rows: Reduce, columns: list[Any], style: Style, known: Mapping[Any, Field]
) -> Encoding:
    """Settle each column that is not `known`. Text of numbers or dates takes a second pass."""
    if len(set(columns)) < len(columns):
        repeated = next(name for name, count in Counter(columns).items() if count > 1)
        raise ValueError(f"More than one column is named {repeated!r}. Rename all but one.")
    plain = {i: known.get(name) for i, name in enumerate(columns) if name not in style.extractors}
    tallies = tallied(rows, plain, columns)
    fields = {i: plain[i] or _settled(columns[i], tallies[i].evidence) for i in plain}
    if again := {i: fields[i] for i, tally in tallies.items() if _is_miscast(tally, fields[i])}:
        tallies |= tallied(rows, again, columns)
    features = [
        _feature(name, fields[i], tallies[i], style)
        if i in plain
        else Feature(name, _FREE_TEXT, extractor=style.extractors[name])
        for i, name in enumerate(columns)
    ]
    reasons = {columns[i]: why for i in plain if (why := _unusable(features[i], tallies[i], style))}
    for name, place in zip(style.offsets, find_columns(style.offsets, columns), strict=True):
        i = name if place is None else place
        if i in plain and fields[i].kind == "number":
            features[i] = Feature(columns[i], fields[i], fill=np.nan)
            reasons.pop(columns[i], None)
    if len(reasons) == len(columns):
        if not any(feature.width for feature in features):
            raise ValueError(f"No column can be a feature: {_listed(reasons)}. Add other columns.")
        reasons = {}
    if reasons:
        warnings.warn(f"Left out of the features: {_listed(reasons)}.", stacklevel=2)
    kept = [i for i, name in enumerate(columns) if name not in reasons]
    is_narrow = all(
        tallies[i].is_narrow and "value" not in features[i].parts for i in kept if i in plain
    )
    encoding = Encoding(columns, [features[i] for i in kept], "float32", style.fills_in)
    if not is_narrow or encoding.code_starts[-1] > _MOST_CODES:
        encoding = replace(encoding, dtype="float64")
    if encoding.width > max(MOST_FEATURES, len(columns)):
        raise ValueError(
            f"One-hot encoding would give {encoding.width:,} features, and the limit is "
            f"{MOST_FEATURES:,}. Drop some text columns."
        )
    return encoding


def _settled(name: Any, evidence: TypeEvidence) -> Field:
    kind = evidence.kind(is_typed=True) or "number"
    spelling = None if kind == "category" else evidence.vote(kind)
    doubt = evidence.doubts.get({"number": ",", "date": "order"}.get(kind, ""))
    if doubt and not spelling:
        raise ValueError(
            f"In column {name!r}, {doubt!r} could have {AMBIGUITIES[kind]}. Convert the column "
            f"with pandas.to_{'numeric' if kind == 'number' else 'datetime'}."
        )
    return evidence.field(kind, spelling or "")


def _is_miscast(tally: Tally, settled: Field) -> bool:
    """Whether some part of a column was tallied as another type than the column has."""
    if settled.kind == "category":
        return tally.n_values > 0
    return any(+tally.counts) or len(tally.evidence.zones) > 1


def _listed(reasons: dict[Any, str]) -> str:
    shown = [f"column {name!r}, which {reason}" for name, reason in reasons.items()][:20]
    return "; ".join(shown + [f"and {len(reasons) - 20} more"] * (len(reasons) > 20))


def _unusable(feature: Feature, tally: Tally, style: Style) -> str | None:
    if not (tally.n_values or any(+tally.counts)):
        return (
            None if style.is_partial and style.fills_in and feature.kind == "number" else "is empty"
        )
    if feature.kind == "category":
        is_used = any(feature.categories) or feature.counts or feature.parts
        if is_used and not _is_free_text(feature, tally.counts):
            return None
        return (
            f"is text that {'seldom' if is_used else 'never'} repeats (to learn from it, pass "
            f"features={{{feature.name!r}: delm.TextFeatures()}}, "
            f"or --features {feature.name}=text)"
        )
    is_counter = feature.kind == "number" and tally.counts_up and tally.is_whole
    is_counter &= not tally.counts[""]
    is_id = is_counter and tally.n_values > _FEW and names_an_id(feature.name)
    return "counts the rows" if is_id else None


def _is_free_text(feature: Feature, counts: Counter[str]) -> bool:
    """Whether most rows have a phrase of their own, or nearly all have a word of their own."""
    own, n_rows = [key for key, n in counts.items() if key and n == 1], counts.total() - counts[""]
    if feature.field.is_declared or feature.parts or n_rows <= _FEW or 2 * len(own) <= n_rows:
        return False
    return sum(key.count(" ") for key in own) >= 2 * len(own) or len(own) > 0.95 * n_rows


def _mean(tally: Tally) -> float:
    """Give a column's mean, rounded so that its last bits do not depend on the chunks."""
    if not tally.n_values or tally.lowest == tally.highest:
        return float(tally.lowest) if tally.n_values else 0.0
    return round(
        tally.total / tally.n_values, 9 - floor(log10(tally.highest / 2 - tally.lowest / 2))
    )


def _feature(name: Any, field: Field, tally: Tally, style: Style) -> Feature:
    if field.kind == "category":
        return _categories(Feature(name, field), tally, style)
    feature = Feature(name, field, _mean(tally))
    if not style.is_rich:
        return feature
    n_days = (tally.highest - tally.lowest) * (field.kind == "date") if tally.n_values else 0
    # A part that has not yet come round again would only restate the trend. A stream's soon will.
    goes_on = style.is_partial and field.kind == "date"
    wanted = {
        "gap": tally.counts[""] > 0 and style.fills_in,
        "hour": (n_days > 2 or goes_on) and not tally.is_whole,
        "weekday": n_days >= 14 or goes_on,
        "sine": n_days >= 350,
        "cosine": n_days >= 350,
    }
    span = (float(tally.lowest), float(tally.highest)) if n_days else None
    return replace(
        feature,
        parts=tuple(part for part in wanted if wanted[part]),
        span=span,
        is_held=style.holds_dates,
    )


def _categories(feature: Feature, tally: Tally, style: Style) -> Feature:
    counts = +tally.counts
    if not feature.field.is_declared:
        for word in MISSING_TEXT - {"", "NA" if feature.field.na == "value" else ""}:
            counts += Counter({"": counts.pop(word, 0)})
        feature = _with_value(feature, counts)
    fewest = FEWEST_ROWS if counts.total() > _FEW else 1
    common = sorted(
        (k for k in counts if counts[k] >= fewest or not k), key=lambda k: (-counts[k], k)
    )
    has_means = style.is_rich and len(common) > _ONE_HOT_BESIDE_MEANS and style.has_means
    if not has_means and len(common) > MOST_CATEGORIES:
        warnings.warn(
            f"Column {feature.name!r} has {len(common):,} categories. Only the {MOST_CATEGORIES} "
            "most common are told apart.",
            stacklevel=2,
        )
    n_pooled = counts.total() - sum(
        counts[key] for key in common[: None if has_means else MOST_CATEGORIES]
    )
    # By Good and Turing, new rows have the categories that were seen once as often as twice.
    n_unknown = n_pooled and n_pooled + 2 * sum(count == 2 for count in counts.values())
    return replace(
        feature,
        unknown_share=n_unknown / max(1, counts.total()),
        categories=tuple(sorted(common[: _ONE_HOT_BESIDE_MEANS if has_means else MOST_CATEGORIES])),
        is_open=len(counts) > min(len(common), MOST_CATEGORIES),
        counts={key: counts[key] for key in sorted(common)} if has_means else None,
        is_coded=has_means,
    )


def _with_value(feature: Feature, counts: Counter[str]) -> Feature:
    """Let numerals give their value too, so that they serve whether they are codes or amounts."""
    values, rows = values_of(list(counts)), np.array(list(counts.values()))
    is_numeral = np.isfinite(values)
    are_most = 2 * rows[is_numeral].sum() >= rows.sum() - counts[""] or is_numeral.mean() > 0.5
    if is_numeral.sum() <= _ONE_HOT_BESIDE_MEANS or not are_most:
        return feature
    if rows.max() == 1 and any(re.fullmatch(r"0\d+", key) for key in counts):
        return feature  # ids, since amounts have no leading zeros
    mean = float(np.average(values[is_numeral], weights=rows[is_numeral]))
    return replace(feature, fill=mean, parts=("value",))
