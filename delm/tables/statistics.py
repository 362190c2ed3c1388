"""Learn a table's column types and encoding from statistics gathered in one or two passes."""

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

from delm.input_types import ColumnName
from delm.layers import Extractor
from delm.tables.encoding import Encoding, Feature, as_frame, numeral_values
from delm.tables.frames import as_numbers, category_keys, to_arrow
from delm.tables.names import find_columns, is_id_name
from delm.tables.parsing import MISSING_TEXT
from delm.tables.schema import Field, kind_of
from delm.tables.type_inference import AMBIGUITIES, TypeEvidence

MOST_CATEGORIES = 500
MOST_FEATURES = 100_000
# Beyond this many categories, the rarest of a column count as unknown, which bounds the memory.
MOST_COUNTED = 250_000
# A category with fewer rows is treated as unknown, since storing it could identify a person.
FEWEST_ROWS = 2
# In a target-encoded column, only this many of the commonest categories are also one-hot encoded.
_ONE_HOT_BESIDE_MEANS = 16
# Cross-fitted target means need integers up to six times this, and float32 is exact up to 2**24.
_MOST_CODES = 2**24 // 6
# In a table this short, values that never repeat are no sign of an id or of free text.
_FEW_ROWS = 20
_FREE_TEXT = Field("category", na="value", is_declared=True)

# Runs a pass over a table, given a function that summarises some rows and one that merges results.
Reduce = Callable[[Callable, Callable], Any]


@dataclass(frozen=True)
class Style:
    """The options for encoding a table.

    Attributes
    ----------
    is_rich
        Whether to add missing-value indicators, date parts and category counts. If not, each column
        stays one number or is one-hot encoded.
    has_means
        Whether columns with many categories may be target encoded.
    holds_dates
        Whether to clip new dates to the training range, for a model that cannot extrapolate.
    is_partial
        Whether more rows, with later dates, will follow through `partial_fit`.
    extractors
        The extractor for each column of text or images.
    offsets
        The offset and exposure columns. Each stays one number, and may not have missing values.
    """

    fills_in: bool
    is_rich: bool = False
    has_means: bool = False
    holds_dates: bool = True
    is_partial: bool = False
    extractors: Mapping[ColumnName, Extractor] = field(default_factory=dict)
    offsets: tuple[ColumnName, ...] = ()


@dataclass
class Tally:
    """Mergeable statistics of one column. `counts` counts its categories, with "" for missing."""

    evidence: TypeEvidence
    counts: Counter[str] = field(default_factory=Counter)
    n_values: int = 0
    total: float = 0.0
    lowest: float = np.inf
    highest: float = -np.inf
    is_whole: bool = True
    fits_float32: bool = True
    is_consecutive: bool = True

    @classmethod
    def of(cls, column: pd.Series, known: Field | None) -> Self:
        """Tally a column as the `known` type, or else by its dtype. Text counts as categories."""
        tally = cls(TypeEvidence())
        if known is None:
            values = to_arrow(column)
            known = tally.evidence.add(values).field(kind_of(values.type) or "category")
        if known.kind == "category":
            codes, keys = category_keys(column)
            counts = np.bincount(codes % len(keys), minlength=len(keys)).tolist()
            for key, count in zip(keys, counts, strict=True):
                tally.counts[key] += count
            return replace(tally, counts=_commonest(tally.counts))
        values = as_numbers(column, known)
        values = values[np.isfinite(values)]
        clock = Feature(column.name, known).to_local_time(values)
        return cls(
            tally.evidence,
            Counter({"": len(column) - len(values)}),
            len(values),
            values.sum(),
            values.min(initial=np.inf),
            values.max(initial=-np.inf),
            is_whole=bool((clock == np.rint(clock)).all()),
            fits_float32=isinstance(column.dtype, np.dtype)
            and np.can_cast(column.dtype, np.float32),
            is_consecutive=bool((np.diff(values) == 1).all()),
        )

    def plus(self, later: Self) -> "Tally":
        continues = not (self.n_values and later.n_values) or later.lowest == self.highest + 1
        return Tally(
            TypeEvidence().merge(self.evidence).merge(later.evidence),
            _commonest(self.counts + later.counts),
            self.n_values + later.n_values,
            self.total + later.total,
            min(self.lowest, later.lowest),
            max(self.highest, later.highest),
            self.is_whole and later.is_whole,
            self.fits_float32 and later.fits_float32,
            self.is_consecutive and later.is_consecutive and continues,
        )


def _commonest(counts: Counter[str]) -> Counter[str]:
    if len(counts) <= MOST_COUNTED:
        return counts
    return Counter(dict(counts.most_common(MOST_COUNTED)))


def tallied(
    rows: Reduce, fields: Mapping[int, Field | None], names: list[ColumnName]
) -> dict[int, Tally]:
    """Compute a `Tally` for each column whose position is a key of `fields`, in one pass."""
    tallies = rows(partial(_tally_part, fields, names), _merged)
    return dict(zip(fields, tallies, strict=True))


def _tally_part(
    fields: Mapping[int, Field | None], names: list[ColumnName], part: pd.DataFrame | np.ndarray
) -> list[Tally]:
    columns = [column for _, column in as_frame(part).items()]
    return [Tally.of(columns[i].rename(names[i]), known) for i, known in fields.items()]


def _merged(tallies: list[Tally], later: list[Tally]) -> list[Tally]:
    return list(map(Tally.plus, tallies, later))


def learn_encoding(
    rows: Reduce, columns: list[ColumnName], style: Style, known: Mapping[ColumnName, Field]
) -> Encoding:
    """Learn a table's encoding, inferring the type of each column that is not in `known`.

    This takes one pass, and a second if numbers or dates come as text.
    """
    if len(set(columns)) < len(columns):
        repeated = next(name for name, count in Counter(columns).items() if count > 1)
        raise ValueError(f"More than one column is named {repeated!r}. Rename all but one.")
    plain = {i: known.get(name) for i, name in enumerate(columns) if name not in style.extractors}
    tallies = tallied(rows, plain, columns)
    fields = {i: plain[i] or _inferred_field(columns[i], tallies[i].evidence) for i in plain}
    if again := {i: fields[i] for i, tally in tallies.items() if _needs_retally(tally, fields[i])}:
        tallies |= tallied(rows, again, columns)
    features = [
        _feature(name, fields[i], tallies[i], style)
        if i in plain
        else Feature(name, _FREE_TEXT, extractor=style.extractors[name])
        for i, name in enumerate(columns)
    ]
    verdicts = {columns[i]: _reason_to_drop(features[i], tallies[i], style) for i in plain}
    reasons = {name: reason for name, reason in verdicts.items() if reason}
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
    fits_float32 = all(
        tallies[i].fits_float32 and "value" not in features[i].parts for i in kept if i in plain
    )
    encoding = Encoding(columns, [features[i] for i in kept], "float32", style.fills_in)
    if not fits_float32 or encoding.code_starts[-1] > _MOST_CODES:
        encoding = replace(encoding, dtype="float64")
    if encoding.width > max(MOST_FEATURES, len(columns)):
        raise ValueError(
            f"One-hot encoding would give {encoding.width:,} features, and the limit is "
            f"{MOST_FEATURES:,}. Drop some text columns."
        )
    return encoding


def _inferred_field(name: ColumnName, evidence: TypeEvidence) -> Field:
    kind = evidence.kind(is_typed=True) or "number"
    spelling = None if kind == "category" else evidence.vote(kind)
    doubt = evidence.doubts.get({"number": ",", "date": "order"}.get(kind, ""))
    if doubt and not spelling:
        raise ValueError(
            f"In column {name!r}, {doubt!r} could have {AMBIGUITIES[kind]}. Convert the column "
            f"with pandas.to_{'numeric' if kind == 'number' else 'datetime'}."
        )
    return evidence.field(kind, spelling or "")


def _needs_retally(tally: Tally, settled: Field) -> bool:
    """Check whether some of a column's rows were tallied as a type other than its final type."""
    if settled.kind == "category":
        return tally.n_values > 0
    return any(+tally.counts) or len(tally.evidence.zones) > 1


def _listed(reasons: dict[ColumnName, str]) -> str:
    shown = [f"column {name!r}, which {reason}" for name, reason in reasons.items()][:20]
    return "; ".join(shown + [f"and {len(reasons) - 20} more"] * (len(reasons) > 20))


def _reason_to_drop(feature: Feature, tally: Tally, style: Style) -> str | None:
    if not (tally.n_values or any(+tally.counts)):
        may_fill_later = style.is_partial and style.fills_in and feature.kind == "number"
        return None if may_fill_later else "is empty"
    if feature.kind == "category":
        is_used = any(feature.categories) or feature.counts or feature.parts
        if is_used and not _is_free_text(feature, tally.counts):
            return None
        return (
            f"is text that {'seldom' if is_used else 'never'} repeats (to learn from it, pass "
            f"features={{{feature.name!r}: delm.TextFeatures()}}, "
            f"or --features {feature.name}=text)"
        )
    is_counter = feature.kind == "number" and tally.is_consecutive and tally.is_whole
    is_counter &= not tally.counts[""]
    is_id = is_counter and tally.n_values > _FEW_ROWS and is_id_name(feature.name)
    return "counts the rows" if is_id else None


def _is_free_text(feature: Feature, counts: Counter[str]) -> bool:
    """Detect free text or ids: most rows hold a unique phrase, or nearly all a unique word."""
    own, n_rows = [key for key, n in counts.items() if key and n == 1], counts.total() - counts[""]
    if feature.field.is_declared or feature.parts or n_rows <= _FEW_ROWS or 2 * len(own) <= n_rows:
        return False
    return sum(key.count(" ") for key in own) >= 2 * len(own) or len(own) > 0.95 * n_rows


def _mean(tally: Tally) -> float:
    """Return a column's mean, rounded so that its last bits do not depend on the chunking."""
    if not tally.n_values or tally.lowest == tally.highest:
        return float(tally.lowest) if tally.n_values else 0.0
    decimals = 9 - floor(log10(tally.highest / 2 - tally.lowest / 2))
    return round(tally.total / tally.n_values, decimals)


def _feature(name: ColumnName, field: Field, tally: Tally, style: Style) -> Feature:
    if field.kind == "category":
        return _categorical_feature(Feature(name, field), tally, style)
    feature = Feature(name, field, _mean(tally))
    if not style.is_rich:
        return feature
    n_days = (tally.highest - tally.lowest) * (field.kind == "date") if tally.n_values else 0
    # A cycle longer than the data would only repeat the trend. A stream will soon cover short ones.
    is_streaming = style.is_partial and field.kind == "date"
    wanted = {
        "gap": tally.counts[""] > 0 and style.fills_in,
        "hour": (n_days > 2 or is_streaming) and not tally.is_whole,
        "weekday": n_days >= 14 or is_streaming,
        "sine": n_days >= 350,
        "cosine": n_days >= 350,
    }
    span = (float(tally.lowest), float(tally.highest)) if n_days else None
    parts = tuple(part for part in wanted if wanted[part])
    return replace(feature, parts=parts, span=span, is_held=style.holds_dates)


def _categorical_feature(feature: Feature, tally: Tally, style: Style) -> Feature:
    counts = +tally.counts
    if not feature.field.is_declared:
        for word in MISSING_TEXT - {"", "NA" if feature.field.na == "value" else ""}:
            counts += Counter({"": counts.pop(word, 0)})
        feature = _with_numeric_value(feature, counts)
    fewest = FEWEST_ROWS if counts.total() > _FEW_ROWS else 1
    common = [key for key in counts if counts[key] >= fewest or not key]
    common.sort(key=lambda key: (-counts[key], key))
    has_means = style.is_rich and len(common) > _ONE_HOT_BESIDE_MEANS and style.has_means
    if not has_means and len(common) > MOST_CATEGORIES:
        warnings.warn(
            f"Column {feature.name!r} has {len(common):,} categories. Only the {MOST_CATEGORIES} "
            "most common are told apart.",
            stacklevel=2,
        )
    known = common if has_means else common[:MOST_CATEGORIES]
    n_pooled = counts.total() - sum(counts[key] for key in known)
    # Good–Turing: categories seen once take as many new rows as those seen twice took old rows.
    n_unknown = n_pooled and n_pooled + 2 * sum(count == 2 for count in counts.values())
    # A model can learn what a count of 1 means only from pooled rows. The fewer there are, the
    # nearer an unknown category's count stays to the rarest known one's, so nothing extrapolates.
    rarest = counts[common[-1]] if has_means else 1
    return replace(
        feature,
        unknown_count=max(1.0, rarest / (1 + n_pooled)),
        unknown_share=n_unknown / max(1, counts.total()),
        categories=tuple(sorted(common[: _ONE_HOT_BESIDE_MEANS if has_means else MOST_CATEGORIES])),
        is_open=len(counts) > min(len(common), MOST_CATEGORIES),
        counts={key: counts[key] for key in sorted(common)} if has_means else None,
        is_coded=has_means,
    )


def _with_numeric_value(feature: Feature, counts: Counter[str]) -> Feature:
    """Add a numeric output to a feature whose categories are mostly numbers, and may be amounts."""
    values, rows = numeral_values(list(counts)), np.array(list(counts.values()))
    is_numeral = np.isfinite(values)
    are_most = 2 * rows[is_numeral].sum() >= rows.sum() - counts[""] or is_numeral.mean() > 0.5
    if is_numeral.sum() <= _ONE_HOT_BESIDE_MEANS or not are_most:
        return feature
    if rows.max() == 1 and any(re.fullmatch(r"0\d+", key) for key in counts):
        return feature  # ids, since amounts have no leading zeros
    mean = float(np.average(values[is_numeral], weights=rows[is_numeral]))
    return replace(feature, fill=mean, parts=("value",))
