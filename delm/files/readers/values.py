"""Numbers and dates as people write them."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from delm.data.values import Kind

MISSING_TEXT = frozenset(
    {"", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N"}
)
MISSING_NUMBERS = MISSING_TEXT | {"na", "None", "none", "NaT", "-", "--", "–", "—", ".", "n.a."}

_SPACES = " \xa0\u202f\u2009"
_CURRENCY = "$€£¥₹"


def _numeral(decimal: str) -> str:
    point = re.escape(decimal)
    group = f"[{',' if decimal == '.' else '.'}{_SPACES}'’]"
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}"
    digits = rf"(?:(?:{grouped}|\d+)(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?"
    money = f"(?:[{_CURRENCY}][{_SPACES}]?)?"
    amount = rf"{money}{digits}(?:[{_SPACES}]?[%{_CURRENCY}])?"
    return rf"^(?:{money}[-+−]?{amount}|\({amount}\)|{amount}-|[-+]?(?i:inf|infinity))$"


_NUMERALS = {decimal: _numeral(decimal) for decimal in ".,"}
_NUMBER = {decimal: re.compile(pattern, re.ASCII) for decimal, pattern in _NUMERALS.items()}
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = r"(?:,?[ T]+\d\d?:\d\d.*)?"
_DAY_AND_MONTH = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2(?:\d\d){{1,2}}{_TIME}")
_DATE = re.compile(
    rf"(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?[- ]{_MONTH}[- ](?:\d\d){{1,2}}"
    rf"|{_MONTH} \d\d?,? \d{{4}}){_TIME}",
    re.IGNORECASE,
)
# These are as often times, versions or seasons, so they are dates only if the whole column is.
_DOTTED = re.compile(r"(\d\d?)\.(\d\d?)\.\d\d")
_YEAR_AND_MONTH = re.compile(
    rf"(?:19|20)\d\d[-/](?:0[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])/(?:19|20)\d\d|{_MONTH}[- ]\d{{4}}",
    re.IGNORECASE,
)
_MONTHS = ["%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y", "%B-%Y"]
_TIMES = [
    "",
    *map(
        "".join,
        product([" ", ", ", "T"], ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"]),
    ),
]
_NAMED_MONTHS = [
    shape.replace("M", month).replace("Y", year)
    for shape, month, year in product(
        ["%d M Y", "%d-M-Y", "M %d, Y", "M %d Y"], ["%b", "%B"], ["%Y", "%y"]
    )
]
_TRUTHS = pa.array(["false", "true"])
_LONGEST_EXACT = 15  # digits that a float64 holds


def looks_typed(text: str) -> bool:
    """Whether it is a number or a date."""
    text = text.strip()
    return any(
        p.fullmatch(text) for p in (*_NUMBER.values(), _DATE, _DAY_AND_MONTH, _YEAR_AND_MONTH)
    )


class Stray(Exception):
    """The value at `index` is not of its column's kind."""

    def __init__(self, index: int) -> None:
        self.index = index


@dataclass
class Evidence:
    """What a column's values say of its kind, its decimal mark and the order of its dates."""

    counts: Counter[str] = field(default_factory=Counter)
    lengths: set[int] = field(default_factory=set)
    doubts: dict[str, str] = field(default_factory=dict)  # an example of each ambiguity

    def add(self, values: list[str]) -> None:
        for value in values:
            is_point, is_comma = (bool(_NUMBER[mark].fullmatch(value)) for mark in ".,")
            if is_point or is_comma:
                self.counts["number"] += 1
                self._add_number(value, is_point, is_comma)
            elif (dotted := _DOTTED.fullmatch(value)) and not (
                0 < int(dotted[1]) <= 31 and 0 < int(dotted[2]) <= 12
            ):
                self.counts.update(["category", "look-alike"])
            elif _YEAR_AND_MONTH.fullmatch(value):
                self.counts.update(["date", "weak date"])
            elif match := _DAY_AND_MONTH.fullmatch(value):
                self.counts.update(["date", "weak date"] if dotted else ["date"])
                first, second = int(match[1]), int(match[3])
                if second > 12 or first > 12 or match[2] == ".":
                    self.counts["month-first" if second > 12 else "day-first"] += 1
                elif first != second:
                    self.doubts.setdefault("order", value)
            else:
                self.counts["date" if _DATE.fullmatch(value) else "category"] += 1
                if not _DATE.fullmatch(value) and any(map(str.isdecimal, value)):
                    self.counts.update(["code", "look-alike"])
                    self.doubts.setdefault("code", value)

    def _add_number(self, value: str, is_point: bool, is_comma: bool) -> None:
        if is_point != is_comma:
            self.counts["." if is_point else ","] += 1
        elif "," in value or "." in value:
            self.doubts.setdefault("," if "," in value else ".", value)
        self.lengths.add(len(value) if value.isdecimal() else -1)
        self.counts["padded"] += value.isdecimal() and len(value) > 1 and value[0] == "0"

    @property
    def kind(self) -> Kind | None:
        counts = self.counts
        if not counts["number"] + counts["date"] + counts["category"]:
            return None
        if self.has_codes or (counts["look-alike"] and 0 < counts["weak date"] == counts["date"]):
            return "category"
        if counts["number"] < counts["date"] >= counts["category"]:
            return "date"
        if counts["number"] < counts["category"]:
            return "category"
        is_code = min(self.lengths) > 0 and (
            (counts["padded"] and len(self.lengths) == 1) or min(self.lengths) > _LONGEST_EXACT + 4
        )
        return "category" if is_code else "number"

    @property
    def has_codes(self) -> bool:
        """Whether whole numbers mix with too many values such as "3+" for those to be slips."""
        n_codes, n_numbers = self.counts["code"], self.counts["number"]
        return max(2, n_numbers / 100) < n_codes <= n_numbers and min(self.lengths) > 0

    @property
    def has_inexact_integers(self) -> bool:
        return min(self.lengths, default=0) > 0 and max(self.lengths) > _LONGEST_EXACT

    def vote(self, *choices: str) -> str | None:
        best = max(choices, key=self.counts.__getitem__)
        return best if self.counts[best] else None


def trimmed(column: pa.Array, missing: frozenset[str]) -> pa.Array:
    column = pc.utf8_trim_whitespace(column)
    is_missing = pc.is_in(column, pa.array(missing, pa.string()))
    return pc.if_else(is_missing, None, column) if is_missing.true_count else column


def parse_text(column: pa.Array, missing: frozenset[str]) -> pa.Array:
    column = trimmed(column, missing)
    is_ascii = pc.all(pc.string_is_ascii(column)).as_py() is not False
    if is_ascii:
        return column
    # Not by Arrow, whose older releases decompose when they are asked to compose.
    encoded = pc.dictionary_encode(pc.replace_substring(column, "\xa0", " "))
    composed = [unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist()]
    return pa.array(composed, pa.string()).take(encoded.indices)


@dataclass
class NumberParser:
    """It tries the quickest way that has not failed yet: a failed cast is slow."""

    decimal: str
    missing: frozenset[str]
    _level: int = 0

    def __call__(self, column: pa.Array) -> pa.Array:
        for level, clean in enumerate([self._as_it_is, self._trimmed]):
            if self._level <= level:
                try:
                    return pc.cast(clean(column), pa.float64())
                except pa.ArrowInvalid:
                    self._level = level + 1
        return self._in_any_spelling(trimmed(column, self.missing))

    def _as_it_is(self, column: pa.Array) -> pa.Array:
        if self.decimal == "," or self.missing != MISSING_NUMBERS:
            raise pa.ArrowInvalid
        return column

    def _trimmed(self, column: pa.Array) -> pa.Array:
        column = trimmed(column, self.missing)
        if self.decimal == ".":
            return column
        return pc.replace_substring(pc.replace_substring(column, ".", "?"), ",", ".")

    def _in_any_spelling(self, column: pa.Array) -> pa.Array:
        truths = pc.index_in(pc.utf8_lower(column), _TRUTHS)
        if truths.null_count == column.null_count:
            return pc.cast(truths, pa.float64())
        is_stray = pc.invert(pc.match_substring_regex(column, _NUMERALS[self.decimal]))
        if is_stray.true_count:
            raise Stray(pc.index(is_stray, True).as_py())
        group = "," if self.decimal == "." else "."
        bare = pc.replace_substring_regex(column, f"[{group}{_SPACES}'’{_CURRENCY}%()]|-$", "")
        bare = pc.replace_substring(pc.replace_substring(bare, ",", "."), "−", "-")
        sign = pc.if_else(pc.match_substring_regex(column, r"^\(|-$"), -1.0, 1.0)
        divisor = pc.if_else(pc.match_substring(column, "%"), 100.0, 1.0)
        return pc.divide(pc.multiply(pc.cast(bare, pa.float64()), sign), divisor)


def parse_dates(column: pa.Array, order: str, missing: frozenset[str]) -> pa.Array:
    """To UTC where a value has an offset. Each format is tried on all that the last ones left."""
    encoded = pc.dictionary_encode(trimmed(column, missing))
    texts = pd.Series(encoded.dictionary.to_pylist(), dtype=object)
    moments = np.full(len(texts), np.datetime64("NaT", "us"))
    while (left := np.flatnonzero(np.isnat(moments))).size:
        if (spelling := _format_of(texts[left[0]], order)) is not None:
            left = (
                left[texts[left].str.match(r"\d{4}-\d\d-\d\d")] if spelling == "ISO8601" else left
            )
            parsed = pd.to_datetime(texts[left], format=spelling, errors="coerce", utc=True)
            moments[left] = parsed.dt.tz_localize(None).to_numpy("M8[us]")
        if np.isnat(moments[left[0]]):
            raise Stray(pc.index(encoded.indices, int(left[0])).as_py())
    return pa.array(moments).take(encoded.indices)


def _format_of(text: str, order: str) -> str | None:
    if re.match(r"\d{4}-\d\d-\d\d", text):
        return "ISO8601"
    parts = ["%d", "%m"] if order == "day-first" else ["%m", "%d"]
    orders = [["%Y", "%m", "%d"], [*parts, "%Y"], [*parts, "%y"]]
    dates = [separator.join(fields) for fields in orders for separator in "/-."] + _NAMED_MONTHS
    for spelling in [*map("".join, product(dates, _TIMES)), *_MONTHS]:
        try:
            datetime.strptime(text, spelling)
        except ValueError:
            continue
        return spelling
    return None
