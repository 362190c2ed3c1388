"""Infer a column's type and text format from its values alone, never from its name."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from delm.tables import parsing
from delm.tables.parsing import MISSING_DATES, MISSING_NUMBERS, MISSING_TEXT, TRUTHS
from delm.tables.schema import DAYS, LOCAL, Field, Kind, is_text, kind_of

# For each kind of column: the reader option that sets its text format, and that option's choices.
SPELLINGS = {"number": ("decimal", ".", ","), "date": ("date_order", "day-first", "month-first")}
AMBIGUITIES = {
    "number": "a decimal mark or a thousands separator",
    "date": "the day or the month first",
}
_EXACT_DIGITS = 15  # the decimal digits that a float64 holds exactly
_FEW_VALUES, _FEW_UNITS = 20, 3


@dataclass
class TypeEvidence:
    """Mergeable counts of what a column's values look like, from which its type is inferred.

    Attributes
    ----------
    counts
        The number of rows that match each pattern, such as "number", "date" and "word".
    doubts
        An example of each ambiguity seen: a "." or "," in a number, or the "order" in a date.
    lengths, units, offsets, zones, truths
        The integer lengths, units, UTC offsets, time zones and true/false spellings seen.
    """

    counts: Counter[str] = field(default_factory=Counter)
    doubts: dict[str, str] = field(default_factory=dict)
    lengths: set[int] = field(default_factory=set)
    units: Counter[str] = field(default_factory=Counter)
    offsets: set[float] = field(default_factory=set)
    zones: set[str] = field(default_factory=set)
    truths: set[str] = field(default_factory=set)
    n_distinct: int = 0

    def add(self, column: pa.Array, na_words: frozenset[str] = frozenset()) -> Self:
        self.counts.update({"empty": column.null_count, "text": is_text(column.type)})
        if column.null_count == len(column) and not pa.types.is_floating(column.type):
            return self
        if kind := kind_of(column.type):
            self.counts.update({f"typed {kind}": 1, kind: len(column)})
            self.zones |= {column.type.tz} if getattr(column.type, "tz", None) else set()
            return self
        tallies = pc.value_counts(pc.utf8_trim_whitespace(column.cast(pa.string())).drop_null())
        texts = pd.Series(
            parsing.without_full_width(tallies.field("values")), dtype="string[pyarrow]"
        )
        counts = np.asarray(tallies.field("counts"))
        is_missing = texts.isin(MISSING_NUMBERS | MISSING_DATES | na_words).to_numpy(bool)
        for text, count in zip(texts[is_missing], counts[is_missing].tolist(), strict=True):
            self.counts[{"": "empty", "NA": "NA"}.get(text, "gap word")] += count
            self.counts["gap or word"] += count * (text not in MISSING_TEXT | na_words)
        self.n_distinct = max(self.n_distinct, int((~is_missing).sum()))
        self._add_text(texts[~is_missing], counts[~is_missing])
        return self

    def _add_text(self, texts: pd.Series, counts: np.ndarray) -> None:
        values = pa.array(texts, pa.string())

        def like(pattern: str) -> np.ndarray:
            return np.asarray(pc.match_substring_regex(values, pattern), bool)

        is_truth = texts.str.lower().isin(TRUTHS).to_numpy(bool)
        self.truths |= set(texts[is_truth])
        if not like(parsing.DIGIT_OR_INF).any():  # the patterns below are slow to compile
            self.counts.update({"word": int(counts.sum()), "truth": int(counts @ is_truth)})
            return
        is_point, is_comma = (like(parsing.numeral(mark)) for mark in ".,")
        is_number, is_whole, is_dotted = is_point | is_comma, like(r"^\d+$"), like(parsing.DOTTED)
        first, second = np.zeros((2, len(texts)), int)
        is_ordered = like(parsing.DAY_AND_MONTH)
        if is_ordered.any():
            dates = values.filter(is_ordered)
            parts = pc.extract_regex(dates, r"^(?P<a>\d+)\D(?P<b>\d+)").flatten()
            first[is_ordered], second[is_ordered] = (part.cast(pa.int64()) for part in parts)
        is_ordered &= ~is_dotted | ((first > 0) & (first <= 31) & (second > 0) & (second <= 12))
        is_weak = like(parsing.YEAR_AND_MONTH) | (is_dotted & is_ordered)
        is_date = (like(parsing.DATE) | is_ordered | is_weak) & ~(is_number & ~like(" [A-Za-z]"))
        is_number &= ~is_date
        is_day_first = is_ordered & (second <= 12) & ((first > 12) | like(r"^\d+\."))
        sorts = {
            "number": is_number,
            "whole": is_whole,
            "integral": like(r"^\d+(\.0+)?$"),
            "padded": like(r"^0\d+$"),
            "percent": is_number & like("%"),
            "zero": like(parsing.ZERO),
            "truth": is_truth,
            ".": is_point & ~is_comma,
            ",": is_comma & ~is_point,
            "date": is_date,
            "weak date": is_weak,
            "compact": like(parsing.COMPACT_DATE),
            "ordered": is_ordered,
            "day-first": is_day_first,
            "month-first": is_ordered & (second > 12),
            "infinite": is_number & ~like(r"\d"),
            "word": ~(is_number | is_date),
            "duration": like(parsing.DURATION),
            "code": ~(is_number | is_date) & like(r"\d"),
            "measure": is_number
            & ~(like(parsing.numeral(".", "")) | like(parsing.numeral(",", ""))),
        }
        self.counts.update({name: int(counts @ rows) for name, rows in sorts.items()})
        doubts = {mark: is_point & is_comma & like(rf"\{mark}") for mark in ".,"}
        doubts["order"] = is_ordered & ~is_day_first & (second <= 12) & (first != second)
        self.doubts = {k: texts[v].iloc[0] for k, v in doubts.items() if v.any()} | self.doubts
        self.lengths |= set(texts[is_whole].str.len().unique().tolist())
        units = parsing.units_of(values.filter(is_number)).to_pandas()
        self.units.update(pd.Series(counts[is_number]).groupby(units).sum().to_dict())
        if is_date.any():
            offsets = parsing.split_offsets(texts[is_date])[1]
            self.offsets |= set(np.unique(offsets[~np.isnan(offsets)]).tolist())

    def merge(self, other: Self) -> Self:
        self.counts.update(other.counts)
        self.doubts = other.doubts | self.doubts
        for name in ("lengths", "units", "offsets", "zones", "truths"):
            getattr(self, name).update(getattr(other, name))
        self.n_distinct = max(self.n_distinct, other.n_distinct)
        return self

    def kind(self, is_typed: bool) -> Kind | None:
        """Infer "number", "date" or "category". Return None if the column has no values.

        `is_typed` means that the source has dtypes, as a data frame does. Integers stored there as
        text are taken to be categories, unless a missing-value word explains why they are text.
        """
        counts = self.counts
        n_numbers, n_dates, n_words = counts["number"], counts["date"], counts["word"]
        if counts["category"] or (
            counts["gap or word"] and not n_numbers + n_dates + counts["truth"]
        ):
            return "category"
        if not n_numbers + n_dates + n_words:
            return "category" if is_typed and counts["text"] else None
        if counts["infinite"] == n_numbers > 0 == n_dates:  # such as a code "INF"
            return "category"
        if self._are_durations:
            return "number"
        if n_dates > n_numbers or (
            n_dates > counts["weak date"] and counts["compact"] == n_numbers
        ):
            looks_alike = counts["code"] and counts["weak date"] == n_dates
            return "category" if n_dates < n_words or looks_alike else "date"
        if n_words == counts["truth"] > 0 == n_numbers:
            return "number"
        is_few = self.n_distinct <= _FEW_VALUES or len(self.units) > _FEW_UNITS
        if counts["measure"] and (n_words or len(self.units) > 1) and is_few:
            return "category"
        are_whole = counts["whole"] == n_numbers
        are_plain = not (self.units or counts[","])  # as categories, these keep their value
        repeats = are_whole or (are_plain and 10 * self.n_distinct <= n_numbers)
        if n_words > n_numbers or (repeats and n_words > max(2, n_numbers / 100)):
            return "category"
        is_code = are_whole and (
            (counts["padded"] and len(self.lengths) == 1) or max(self.lengths) > _EXACT_DIGITS
        )
        # A few distinct integers are still codes if a program has written them as "1.0".
        are_codes = are_whole or (
            counts["integral"] == n_numbers and self.n_distinct <= _FEW_VALUES
        )
        is_meant = is_typed and are_codes and not n_words + counts["gap word"] + counts["NA"]
        return "category" if is_code or is_meant else "number"

    @property
    def has_words_among_amounts(self) -> bool:
        """Whether the column is mostly numbers, too varied to be classes, but has some words."""
        counts = self.counts
        is_code = counts["category"] or counts["padded"] or counts["date"]
        return (
            counts["number"] > counts["word"] > 0 and self.n_distinct > _FEW_VALUES and not is_code
        )

    @property
    def _are_durations(self) -> bool:
        """Whether all values are durations or times of day, and too varied to be categories."""
        n_values = self.counts["number"] + self.counts["date"] + self.counts["word"]
        return self.counts["duration"] == n_values and self.n_distinct > _FEW_VALUES

    def vote(self, kind: Kind) -> str | None:
        """Return the decimal mark or date order that most unambiguous values use, or else None."""
        best = max(SPELLINGS[kind][1:], key=self.counts.__getitem__)
        return best if self.counts[best] else None

    @property
    def zone(self) -> str:
        if self.zones:
            return min(self.zones)
        if self.offsets <= {0}:
            return "UTC" if self.offsets else ""
        # An offset of 60 minutes may be British Summer Time, in a zone that is UTC in winter.
        return "" if 0 in self.offsets or self.offsets == {60} else LOCAL

    def field(self, kind: Kind, spelling: str = "") -> Field:
        counts = self.counts
        if kind != "category":
            unit = max(sorted(self.units), key=self.units.__getitem__, default="")
            unit = "%" if 2 * counts["percent"] > counts["number"] - counts["zero"] else unit
            unit = DAYS if self._are_durations else unit
            return Field(kind, self.zone, spelling, unit)
        are_truths = counts["truth"] == counts["word"] + counts["number"] + counts["date"]
        truths = {word.lower(): word for word in sorted(self.truths) if are_truths}
        na = "value" if counts["NA"] and counts["empty"] else "gap"
        return Field(kind, na=na, truths=tuple(truths.values()), is_declared=counts["category"] > 0)
