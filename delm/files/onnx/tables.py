"""Encoding a table's columns with ONNX operators, exactly as `Encoding` does."""

import numpy as np
import pandas as pd

from delm.files.onnx.graph import Graph, Tensor, hstack
from delm.tables.encoding import DAYS_IN_A_YEAR, PLAIN_NUMERAL, Encoding, Feature
from delm.tables.parsing import MISSING_NUMBERS
from delm.tables.schema import LOCAL

_LAST_YEAR = 2100
_DUMMY_VALUE: dict[str, float | str] = {"number": 0, "date": "2000-01-01", "category": "0"}
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(1[26]|[2468][048])00)"
_ISO_8601 = (
    r"([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|{_LEAP_YEAR}-02-29)"
    r"([T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,9})?)?(Z|[-+](0\d|1[0-4])(:?[0-5]\d)?)?)?"
)
# Strings that `category_key` would normalise in a way that no ONNX operator can.
_UNUSUAL_KEY = (
    r"(?s)[\pZ\pC].*|.*[\pZ\pC]|(?i:true|false)"
    r"|.*[\x{a0}\x{300}-\x{36f}\x{1100}-\x{11ff}\x{3099}\x{309a}].*"
)


def encoded(graph: Graph, encoding: Encoding, rows: Tensor | None = None) -> Tensor:
    """Return the encoded table, from the columns of `rows` or else one new input per feature."""
    columns, codes = list[Tensor](), list[Tensor]()
    for feature, place in zip(encoding.features, encoding.positions_in(None), strict=True):
        graph.subject = f"input in column {feature.name!r}, node"
        dtype = np.float64 if feature.kind == "number" else object
        values = (
            rows.columns([place]).astype(dtype)
            if rows
            else graph.input(str(feature.name), dtype, (1,))
        )
        # Prepend a dummy row, or StringSplit would return no column for an empty or blank batch.
        values = graph.constant([[_DUMMY_VALUE[feature.kind]]], dtype).op("Concat", values, axis=0)
        if feature.kind == "category":
            own, rank = _categorical_columns(feature, _stripped(values), encoding.fills_in)
            if feature.is_coded:
                codes.append(rank + encoding.code_starts[len(codes)])
        else:
            values = _parse_days(feature, _stripped(values)) if feature.kind == "date" else values
            own = _numeric_columns(feature, values, encoding.fills_in)
        columns += own
    graph.subject = "input"
    joined = hstack([column.astype(encoding.dtype) for column in (*columns, *codes)])
    return joined.op("Slice", *(graph.constant([i], np.int64) for i in (1, 2**62)))


def _stripped(text: Tensor) -> Tensor:
    """Strip whitespace from both ends of each string, which a split with no cuts does."""
    return text.op("StringSplit", maxsplit=0).reshape(1)


def _spellings(numbers: dict[str, int]) -> dict[str, int]:
    """Add other spellings of the category keys: "1.0" for "1", "True" and "TRUE" for "true"."""
    others = {f"{key}.0": n for key, n in numbers.items() if key.removeprefix("-").isdecimal()}
    for key in numbers.keys() & {"true", "false"}:
        others |= {key.title(): numbers[key], key.upper(): numbers[key]}
    return others | numbers


def _categorical_columns(
    feature: Feature, text: Tensor, fills_in: bool
) -> tuple[list[Tensor], Tensor]:
    """Return a categorical feature's encoded columns, and its category's rank (0 if unknown)."""
    places = text.look_up(_spellings(feature.places), -1)
    rank = text.look_up(_spellings(feature.ranks), 0)
    is_valid = (rank > 0) | (places >= 0) | ~text.matches(_UNUSUAL_KEY)
    rank = rank.fail_unless(is_valid if fills_in else is_valid & text.matches("(?s).+"))
    columns = [(places + rank * 0).equals(np.arange(len(feature.categories)))]
    if feature.counts:
        columns.append(rank.index_into(feature.log_counts))
    if feature.parts:
        is_numeral = text.matches(PLAIN_NUMERAL)
        columns.append(
            is_numeral.where(is_numeral.where(text, "0").astype(np.float64), feature.fill)
        )
    return columns, rank


def _numeric_columns(feature: Feature, values: Tensor, fills_in: bool) -> list[Tensor]:
    """Return a numeric or date feature's encoded columns: its value, and then its `parts`."""
    is_present = values.equals(values)
    days = is_present.where(values, feature.fill if fills_in else np.nan)
    first = days.clip(*feature.limits) + days * 0 if feature.limits else days
    if feature.field.has_named_zone and feature.field.zone != "UTC" and feature.parts:
        seconds = (days * 86_400).op("Round")
        days = (seconds + _utc_offsets(seconds, feature)) / 86_400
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
    """Return the Unix times at which a time zone's UTC offset changes, and the offsets.

    The offsets are in seconds: the one before the first change, and then the one after each change.
    """

    def offsets(seconds: np.ndarray) -> np.ndarray:
        times = pd.DatetimeIndex(seconds.astype("M8[s]"), tz="UTC").tz_convert(zone)
        return np.asarray(times.tz_localize(None).to_numpy("M8[s]").astype(np.int64) - seconds)

    dates = np.arange(f"{first_year}", f"{_LAST_YEAR + 2}", dtype="M8[D]")
    days = dates.astype("M8[s]").astype(np.int64)
    daily = offsets(days)
    places = np.flatnonzero(np.diff(daily))
    before, after = days[places], days[places + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        has_changed = offsets(middle) != daily[places]
        before, after = np.where(has_changed, before, middle), np.where(has_changed, middle, after)
    return after, daily[np.r_[0, places + 1]]


def _utc_offsets(seconds: Tensor, feature: Feature) -> Tensor:
    """Return the UTC offset of the feature's time zone at each Unix time, both in seconds."""
    first_year = min(1970, 1969 + int((feature.span or [feature.fill])[0] // DAYS_IN_A_YEAR))
    changes, offsets = _clock_changes(feature.field.zone, first_year)
    has_passed = (seconds >= np.r_[-np.inf, changes]).astype(np.float64)
    low, high = (
        np.array([first_year - 1970, _LAST_YEAR - 1970], "M8[Y]").astype("M8[s]").astype(float)
    )
    found = has_passed @ np.diff(offsets, prepend=0)[:, None]
    return found.fail_unless(seconds.clip(low, high).equals(seconds)) if len(changes) else found


def _fields(text: Tensor, delimiter: str, count: int, default: str) -> list[Tensor]:
    """Split each string at `delimiter`, and return `count` fields, padded with `default`."""
    fields = (text + (delimiter + default) * count).op("StringSplit", delimiter=delimiter)
    return [fields.op("Gather", text.graph.constant(i, np.int64), axis=2) for i in range(count)]


def _seconds_of(clock: Tensor) -> Tensor:
    return hstack(_fields(clock, ":", 3, "0")).astype(np.float64) @ [[3600], [60], [1]]


def _parse_days(feature: Feature, text: Tensor) -> Tensor:
    """Parse times like `Field.cast`, to days since 1970 or NaN. Anything but ISO 8601 fails."""
    is_present = text.look_up(dict.fromkeys(MISSING_NUMBERS, 0), 1).astype(bool)
    text = is_present.where(text, "2000-01-01")
    is_valid = text.matches(_ISO_8601)
    text = is_valid.where(text, "2000-01-01")
    date, time = _fields(text, "T", 2, "0")
    date, time = _fields(date + " " + time, " ", 2, "0")
    time, east = _fields(_fields(time, "Z", 1, "0")[0], "+", 2, "0")
    time, west = _fields(time, "-", 2, "0")
    offset = _seconds_of(east) - _seconds_of(west)
    digits = offset / 3600  # an offset with no colon, such as +0130, was read as 130 hours
    hours = (digits / 100).astype(np.int64).astype(np.float64)
    offset = text.matches(r".*:.*[-+]\d{4}").where((digits - hours * 40) * 60, offset)
    has_offset = text.matches(r".*:.*[-+Z].*")

    year, month, day = (field.astype(np.int64) for field in _fields(date, "-", 3, "1"))
    # Count years from March, so that the leap day comes last. These divisions are of integers.
    month = (month + 9) % 12
    year = year - month / 10
    days = year * 365 + year / 4 - year / 100 + year / 400 + (month * 153 + 2) / 5 + day - 719_469
    seconds = days.astype(np.float64) * 86_400 + _seconds_of(time)
    if feature.field.has_named_zone:
        early, late = (_utc_offsets(seconds + hours * 3600, feature) for hours in (-15, 15))
        own = _utc_offsets(seconds - early, feature)
        # Reject a time with no offset in the hour that a clock change skips or repeats.
        is_valid = is_valid & (has_offset | own.equals(_utc_offsets(seconds - late, feature)))
        seconds = seconds - has_offset.where(offset, own)
    elif feature.field.zone == LOCAL:
        is_valid = is_valid & ~(has_offset & offset.equals(0))
    return is_present.where(seconds / 86_400, np.nan).fail_unless(is_valid)
