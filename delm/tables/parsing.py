"""Parse numbers, dates and durations from text. All of delm's readers use these parsers."""

import re
from datetime import datetime
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

MISSING_TEXT = frozenset(
    {"", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N"}
)
MISSING_NUMBERS = MISSING_TEXT | {"na", "None", "none", "NaT", "-", "--", "–", "—", ".", "n.a."}
MISSING_NUMBERS |= {"#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"}  # Excel's errors
MISSING_DATES = frozenset({"0000-00-00", "0000-00-00 00:00:00", "00/00/0000", "00.00.0000"})
TRUTHS = ("false", "true")

_SPACES = " \xa0\u202f\u2009"
_CODES = "USD EUR GBP JPY CHF CAD AUD NZD CNY HKD SGD INR BRL MXN SEK NOK DKK PLN CZK HUF ZAR KRW"
CURRENCY = rf"(?:[A-Z]{{0,2}}[$€£¥₹₩₽₺₪]|{_CODES.replace(' ', '|')}|kr|zł|Kč)"
_MEASURE = rf"[{_SPACES}][a-zA-Zµ°][a-zA-Z²³/]{{0,6}}"
UNIT = rf"(?P<unit>{CURRENCY}|{_MEASURE}$)"


def numeral(decimal: str, measure: str = f"|{_MEASURE}") -> str:
    """Return the regex of a number with this decimal mark, and an optional currency or unit."""
    point = re.escape(decimal)
    group = f"[{',' if decimal == '.' else '.'}{_SPACES}'’]"
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}"
    digits = rf"(?:(?:{grouped}|\d+)(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?"
    money = f"(?:{CURRENCY}[{_SPACES}]?)?"
    amount = rf"{money}{digits}(?:[{_SPACES}]?(?:%|{CURRENCY}){measure})?"
    return rf"^(?:{money}[-+−]?{amount}|\({amount}\)|{amount}-|[-+]?(?i:inf|infinity))$"


_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_TIME = r"(?:,?[ T]+(?:at )?\d\d?:\d\d.*)?"
# A dotted date with a short year needs two digits per field, to differ from a version like 1.2.10.
DAY_AND_MONTH = (
    rf"^(?:\d\d?[-/]\d\d?[-/](?:\d\d){{1,2}}|\d\d?\.\d\d?\.\d{{4}}|\d\d\.\d\d\.\d\d){_TIME}$"
)
DATE = (
    rf"(?i)^(?:{_WEEKDAY})?(?:(?:1[5-9]|[2-9]\d)\d\d(?:-\d\d?-|/\d\d?/|\.\d\d\.\d)\d\d?"
    r"|\d{4}\. \d\d?\. \d\d?\.?|\d{4}\.\d\d\.\d\d\."
    rf"|{_DAY}[- ]?{_MONTH}[-, ]*(?:\d\d){{1,2}}|{_MONTH} {_DAY},? \d{{4}}){_TIME}$"
)
DIGIT_OR_INF = r"(?i)\d|inf"  # every number, date and duration matches this
COMPACT_DATE = r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d$"
ZERO = r"^[-+]?0*[.,]?0+$"
# These patterns also fit times, versions or seasons, so they are only weak evidence of dates.
DOTTED = r"^\d\d\.\d\d\.\d\d$"
YEAR_AND_MONTH = (
    rf"(?i)^(?:(?:19|20)\d\d[-/](?:0[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])/(?:19|20)\d\d"
    rf"|{_MONTH}[- ]\d{{4}})$"
)
_OFFSET = r"([-+])(\d\d?):?(\d\d)?$"
_ZONE_NAME = r"(?:Z|UTC|MSK|MES?Z|[A-Z]{2,4}T)$"
_ZONE = rf"(:\d\d(?:[.,]\d+)?(?: ?[AP]M)?) ?(?:{_ZONE_NAME}|(?:UTC|GMT)?{_OFFSET})"
_TYPED = [
    re.compile(pattern, re.ASCII)
    for pattern in (numeral(".", ""), numeral(",", ""), DATE, DAY_AND_MONTH, YEAR_AND_MONTH)
]

_MONTHS = ["%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y", "%B-%Y"]
_CLOCKS = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"]
_TIMES = ["", *map("".join, product([" ", ", ", "T", " at "], _CLOCKS))]
_NAMED_MONTHS = [
    shape.replace("M", month).replace("Y", year)
    for shape, month, year in product(
        ["%d M Y", "%d M, Y", "%d. M Y", "%d-M-Y", "%dMY", "M %d, Y", "M %d Y"],
        ["%b", "%B"],
        ["%Y", "%y"],
    )
]
# As two digits, these years are ambiguous: 55 may be a birth in 1955, or a loan that ends in 2055.
_EITHER_CENTURY = range(2040, 2069)
DURATION = r"^(-?\d+ days?,? \+?)?\d{1,3}:[0-5]\d(:[0-5]\d(\.\d+)?)?$"


class ParseError(Exception):
    """Raised when the value at `index` does not fit its column's type, perhaps with a `reason`."""

    def __init__(self, index: int, reason: str = "") -> None:
        super().__init__(index, reason)
        self.index, self.reason = index, reason


def is_number_or_date(text: str) -> bool:
    """Check whether a text looks like a number or a date."""
    return any(pattern.fullmatch(text.strip()) for pattern in _TYPED)


def trimmed(column: pa.Array, missing: frozenset[str]) -> pa.Array:
    column = pc.utf8_trim_whitespace(column)
    is_missing = pc.is_in(column, pa.array(missing, pa.string()))
    return pc.if_else(is_missing, None, column) if is_missing.true_count else column


def without_full_width(column: pa.Array) -> pa.Array:
    """Convert the full-width digits and signs that East Asian keyboards type to ASCII."""
    if pc.all(pc.string_is_ascii(column)).as_py() is not False:
        return column
    is_wide = pc.match_substring_regex(column, "[０-９]")
    return pc.if_else(is_wide, pc.utf8_normalize(column, "NFKC"), column)


def units_of(numerals: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(pc.extract_regex(numerals, UNIT).flatten()[0])


def _require_pattern(column: pa.Array, pattern: str) -> None:
    is_invalid = pc.invert(pc.match_substring_regex(column, pattern))
    if is_invalid.true_count:
        raise ParseError(pc.index(is_invalid, True).as_py())


def parse_durations(column: pa.Array) -> pa.Array:
    """Parse trimmed durations or times of day, such as "08:15" and "2 days 01:02:03", as days."""
    _require_pattern(column, DURATION)
    whole = pc.replace_substring_regex(column, r"^([^:]*:\d\d)$", r"\1:00")
    return pa.array(pd.to_timedelta(whole.to_pandas()) / pd.Timedelta(days=1), pa.float64())


def parse_numbers(column: pa.Array, decimal: str, unit: str) -> pa.Array:
    """Parse trimmed text such as "$1,200" or "5%" as floats, or "true" and "false" as booleans."""
    _check_percentages(column, unit == "%")
    plain, unit = column, "" if unit == "%" else unit
    if decimal == ",":
        plain = pc.replace_substring(pc.replace_substring(column, ".", "?"), ",", ".")
    try:
        return pc.cast(plain, pa.float64())
    except pa.ArrowInvalid:
        truths = pc.index_in(pc.utf8_lower(column), pa.array(TRUTHS))
    if truths.null_count == column.null_count:
        return pc.cast(truths, pa.bool_())
    _require_pattern(column, numeral(decimal) if unit else numeral(decimal, ""))
    units = units_of(column)
    if units.null_count < len(units):
        unit = unit or units.drop_null()[0].as_py()
        index = pc.index(pc.not_equal(units, unit), True).as_py()
        if index >= 0:
            raise ParseError(index, f"is not in {unit}, as others are. Use one unit or currency")
    group = "," if decimal == "." else "."
    bare = pc.replace_substring_regex(column, f"{UNIT}|[{group}{_SPACES}'’%()]|-$", "")
    bare = pc.replace_substring(pc.replace_substring(bare, ",", "."), "−", "-")
    sign = pc.if_else(pc.match_substring_regex(column, r"^\(|-$"), -1.0, 1.0)
    divisor = pc.if_else(pc.match_substring(column, "%"), 100.0, 1.0)
    return pc.divide(pc.multiply(pc.cast(bare, pa.float64()), sign), divisor)


def _check_percentages(column: pa.Array, are_expected: bool) -> None:
    """Reject a column in which only some numbers have a % sign, since 5 beside 5% is ambiguous."""
    has_sign = pc.match_substring(column, "%")
    if not (are_expected or has_sign.true_count):
        return
    is_bare = pc.match_substring_regex(column, "^[^%]*[1-9][^%]*$")
    if is_bare.true_count:
        is_odd = is_bare if are_expected or has_sign.true_count > is_bare.true_count else has_sign
        reason = "differs from the column's others in its % sign. Give the sign to all, or to none"
        raise ParseError(pc.index(is_odd, True).as_py(), reason)


def split_offsets(texts: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """Split time strings into the local time and the UTC offset in minutes (NaN if absent).

    An abbreviation such as CST gets an infinite offset, since several zones share it.
    """

    def minutes_of(end: str) -> float:
        if match := re.search(_OFFSET, end):
            return int(f"{match[1]}{60 * int(match[2]) + int(match[3] or 0)}")
        return 0 if re.search(r"([\d M]Z|UTC|GMT)$", end) else np.inf

    bare = texts.str.replace(_ZONE, r"\1", regex=True)
    has_offset = (bare != texts).to_numpy(bool)
    ends, places = np.unique(texts[has_offset].str[-6:].to_numpy(str), return_inverse=True)
    minutes = list(map(minutes_of, ends))
    offsets = np.full(len(texts), np.nan)
    offsets[has_offset] = np.array(minutes, float)[places]
    return bare, offsets


def parse_times(column: pa.Array, order: str) -> tuple[np.ndarray, np.ndarray]:
    """Parse text into local times and UTC offsets. `order` is "day-first", "month-first" or ""."""
    encoded = pc.dictionary_encode(column)
    texts, offsets = split_offsets(pd.Series(encoded.dictionary, dtype="string[pyarrow]"))
    texts = texts.str.replace(f"(?i)^{_WEEKDAY}", "", regex=True)
    texts = texts.str.replace(r"(\d)(?:st|nd|rd|th)\b", r"\1", regex=True)
    texts = texts.str.replace(r"^(\d{4})\. (\d\d?)\. (\d\d?)\.?", r"\1/\2/\3", regex=True)
    texts = texts.str.replace(r"^(\d{4})\.(\d\d)\.(\d\d)\.", r"\1/\2/\3", regex=True)
    texts = texts.str.replace(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", regex=True)
    times = np.full(len(texts), np.datetime64("NaT", "us"))
    while np.isnat(times).any():  # guess a format from the first unparsed text, and apply it
        left = np.flatnonzero(np.isnat(times))
        first, reason = left[0], ""
        if (spelling := _format_of(texts[first], order)) is not None:
            if spelling == "ISO8601":
                left = left[texts[left].str.fullmatch(r"\d{4}-\d\d-\d\d([T ][\d:.,]+)?")]
            parsed = pd.to_datetime(texts[left], format=spelling, errors="coerce")
            times[left] = parsed.to_numpy("M8[us]")
            unclear = parsed.dt.year.isin(_EITHER_CENTURY) if "%y" in spelling else None
            if unclear is not None and unclear.any():
                first, reason = unclear.idxmax(), "could be in either century. Write the whole year"
        if reason or np.isnat(times[first]):
            raise ParseError(pc.index(encoded.indices, int(first)).as_py(), reason)
    places = np.asarray(encoded.indices.fill_null(-1))
    times, offsets = np.append(times, np.datetime64("NaT", "us")), np.append(offsets, np.nan)
    return times[places], offsets[places]


def _format_of(text: str, order: str) -> str | None:
    if re.match(r"\d{4}-\d\d-\d\d($|[T ]\d\d(?!.*M$))", text):
        return "ISO8601"
    parts = {"day-first": ["%d", "%m"], "month-first": ["%m", "%d"]}.get(order)
    orders = [["%Y", "%m", "%d"], *([[*parts, "%Y"], [*parts, "%y"]] if parts else [])]
    dates = [separator.join(fields) for fields in orders for separator in "/-."] + _NAMED_MONTHS
    for spelling in [*map("".join, product(dates, _TIMES)), *_MONTHS]:
        try:
            datetime.strptime(text, spelling)
        except ValueError:
            continue
        return spelling
    return None
