"""A table's encoding in ONNX's operators. It follows `Encoding`, column for column."""

import numpy as np
import pandas as pd

from delm.files.onnx.graph import Graph, Tensor, side_by_side
from delm.tables.encoding import DAYS_IN_A_YEAR, PLAIN_NUMERAL, Encoding, Feature
from delm.tables.parsing import MISSING_NUMBERS
from delm.tables.schema import LOCAL

_LAST_YEAR = 2100
_SOME_VALUE = {"number": 0, "date": "2000-01-01", "category": "0"}
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(1[26]|[2468][048])00)"
_ISO_8601 = (
    r"([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|{_LEAP_YEAR}-02-29)"
    r"([T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,9})?)?(Z|[-+](0\d|1[0-4])(:?[0-5]\d)?)?)?"
)
# Text that `category_key` would change in a way that no operator can.
_UNUSUAL_KEY = (
    r"(?s)[\pZ\pC].*|.*[\pZ\pC]|(?i:true|false)"
    r"|.*[\x{a0}\x{300}-\x{36f}\x{1100}-\x{11ff}\x{3099}\x{309a}].*"
)


def encoded(graph: Graph, encoding: Encoding, rows: Tensor | None = None) -> Tensor:
    """Encode one new input for each feature, or else the columns of `rows`."""
    columns, codes = list[Tensor](), list[Tensor]()
    for feature, place in zip(encoding.features, encoding.positions_in(None), strict=True):
        dtype = np.float64 if feature.kind == "number" else object
        values = (
            rows.columns([place]).astype(dtype)
            if rows
            else graph.input(str(feature.name), dtype, (1,))
        )
        # One row goes in front, since splitting would leave an empty or blank batch no column.
        values = graph.constant([[_SOME_VALUE[feature.kind]]], dtype).op("Concat", values, axis=0)
        if feature.kind == "category":
            own, rank = _categories(feature, _stripped(values), encoding.fills_in)
            if feature.is_coded:
                codes.append(rank + encoding.code_starts[len(codes)])
        else:
            values = _days(feature, _stripped(values)) if feature.kind == "date" else values
            own = _quantities(feature, values, encoding.fills_in)
        columns += own
    joined = side_by_side([column.astype(encoding.dtype) for column in (*columns, *codes)])
    return joined.op("Slice", *(graph.constant([i], np.int64) for i in (1, 2**62)))


def _stripped(text: Tensor) -> Tensor:
    return text.op("StringSplit", maxsplit=0).reshape(1)


def _spellings(numbers: dict[str, int]) -> dict[str, int]:
    """Add the other ways in which a category's key may be written."""
    others = {f"{key}.0": n for key, n in numbers.items() if key.removeprefix("-").isdecimal()}
    for key in numbers.keys() & {"true", "false"}:
        others |= {key.title(): numbers[key], key.upper(): numbers[key]}
    return others | numbers


def _categories(feature: Feature, text: Tensor, fills_in: bool) -> tuple[list[Tensor], Tensor]:
    places = text.looked_up(_spellings(feature.places), -1)
    rank = text.looked_up(_spellings(feature.ranks), 0)
    is_valid = (rank > 0) | (places >= 0) | ~text.matches(_UNUSUAL_KEY)
    rank = rank.provided(is_valid if fills_in else is_valid & text.matches("(?s).+"))
    columns = [(places + rank * 0).equals(np.arange(len(feature.categories)))]
    if feature.counts:
        columns.append(rank.indexing(feature.log_counts))
    if feature.parts:
        is_numeral = text.matches(PLAIN_NUMERAL)
        columns.append(
            is_numeral.where(is_numeral.where(text, "0").astype(np.float64), feature.fill)
        )
    return columns, rank


def _quantities(feature: Feature, values: Tensor, fills_in: bool) -> list[Tensor]:
    is_present = values.equals(values)
    days = is_present.where(values, feature.fill if fills_in else np.nan)
    first = days.clip(*feature.limits) + days * 0 if feature.limits else days
    if feature.field.has_named_zone and feature.field.zone != "UTC" and feature.parts:
        seconds = (days * 86_400).op("Round")
        days = (seconds + _offsets(seconds, feature)) / 86_400
    angle = days * (2 * np.pi / DAYS_IN_A_YEAR)
    parts = {
        "gap": lambda: is_present.op("Not"),
        "hour": lambda: (days + 1e-9) % 1 * 24,
        "weekday": lambda: ((days + 1e-9).op("Floor") + 3) % 7,
        "sine": lambda: angle.op("Sin"),
        "cosine": lambda: angle.op("Cos"),
    }
    return [first, *(parts[part]() for part in feature.parts)]


def _clock_changes(zone: str, first_year: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the seconds at which a zone's offset changes, and the offset before and after each."""

    def offsets(seconds: np.ndarray) -> np.ndarray:
        moments = pd.DatetimeIndex(seconds.astype("M8[s]"), tz="UTC").tz_convert(zone)
        return np.asarray(moments.tz_localize(None).to_numpy("M8[s]").astype(np.int64) - seconds)

    days = (
        np.arange(f"{first_year}", f"{_LAST_YEAR + 2}", dtype="M8[D]")
        .astype("M8[s]")
        .astype(np.int64)
    )
    places = np.flatnonzero(np.diff(daily := offsets(days)))
    before, after = days[places], days[places + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        has_changed = offsets(middle) != daily[places]
        before, after = np.where(has_changed, before, middle), np.where(has_changed, middle, after)
    return after, daily[np.r_[0, places + 1]]


def _offsets(seconds: Tensor, feature: Feature) -> Tensor:
    """Give the zone's offset at each moment."""
    first_year = min(1970, 1969 + int((feature.span or [feature.fill])[0] // DAYS_IN_A_YEAR))
    changes, offsets = _clock_changes(feature.field.zone, first_year)
    has_passed = (seconds >= np.r_[-np.inf, changes]).astype(np.float64)
    low, high = (
        np.array([first_year - 1970, _LAST_YEAR - 1970], "M8[Y]").astype("M8[s]").astype(float)
    )
    found = has_passed @ np.diff(offsets, prepend=0)[:, None]
    return found.provided(seconds.clip(low, high).equals(seconds)) if len(changes) else found


def _fields(text: Tensor, delimiter: str, count: int, default: str) -> list[Tensor]:
    """Split text into that many fields, of which the missing ones get the default."""
    fields = (text + (delimiter + default) * count).op("StringSplit", delimiter=delimiter)
    return [fields.op("Gather", text.graph.constant(i, np.int64), axis=2) for i in range(count)]


def _seconds_of(clock: Tensor) -> Tensor:
    return side_by_side(_fields(clock, ":", 3, "0")).astype(np.float64) @ [[3600], [60], [1]]


def _days(feature: Feature, text: Tensor) -> Tensor:
    """Read times as `Field.cast` does, with NaN for a gap. All but plain ISO 8601 fails."""
    is_present = text.looked_up(dict.fromkeys(MISSING_NUMBERS, 0), 1).astype(bool)
    is_valid = (text := is_present.where(text, "2000-01-01")).matches(_ISO_8601)
    date, time = _fields(text := is_valid.where(text, "2000-01-01"), "T", 2, "0")
    date, time = _fields(date + " " + time, " ", 2, "0")
    time, east = _fields(_fields(time, "Z", 1, "0")[0], "+", 2, "0")
    time, west = _fields(time, "-", 2, "0")
    offset = _seconds_of(east) - _seconds_of(west)
    digits = offset / 3600  # as in +0130
    hours = (digits / 100).astype(np.int64).astype(np.float64)
    offset = text.matches(r".*:.*[-+]\d{4}").where((digits - hours * 40) * 60, offset)
    has_offset = text.matches(r".*:.*[-+Z].*")

    year, month, day = (field.astype(np.int64) for field in _fields(date, "-", 3, "1"))
    # Years that begin in March have their leap day last.
    month = (month + 9) % 12
    year = year - month / 10
    days = year * 365 + year / 4 - year / 100 + year / 400 + (month * 153 + 2) / 5 + day - 719_469
    seconds = days.astype(np.float64) * 86_400 + _seconds_of(time)
    if feature.field.has_named_zone:
        early, late = (_offsets(seconds + hours * 3600, feature) for hours in (-15, 15))
        own = _offsets(seconds - early, feature)
        # In the hour in which the clocks change, a time with no offset is no one moment.
        is_valid = is_valid & (has_offset | own.equals(_offsets(seconds - late, feature)))
        seconds = seconds - has_offset.where(offset, own)
    elif feature.field.zone == LOCAL:
        is_valid = is_valid & ~(has_offset & offset.equals(0))
    return is_present.where(seconds / 86_400, np.nan).provided(is_valid)
