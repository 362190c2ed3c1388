"""A table's encoding in ONNX's operators. It follows `Encoding`, column for column."""

import numpy as np
import pandas as pd

from delm.data.tables import DAYS_IN_A_YEAR, Encoding, Feature
from delm.files.onnx.graph import Graph, Tensor, side_by_side
from delm.layers.columns import N_FOLDS
from delm.maths.hashing import FOLDING_SHIFT, GOLDEN_RATIO, MIXING, multipliers

# How a gap comes out when a column is turned into text.
_GAPS = ("", "nan", "NaN", "None", "<NA>", "NaT")
_YEARS_OF_CLOCK_CHANGES = "1970", "2070"
_LEAST_EXPONENT = -152


def encoded(graph: Graph, encoding: Encoding, rows: Tensor | None = None) -> Tensor:
    """Encode one new input for each feature, or else the columns of `rows`."""
    columns, ranks = [], []
    for feature, place in zip(encoding.features, encoding.positions_in(None), strict=True):
        dtype = np.float64 if feature.kind == "number" else object
        values = (
            rows.columns([place]).astype(dtype)
            if rows
            else graph.input(str(feature.name), dtype, (1,))
        )
        if feature.kind == "category":
            own, rank = _categories(feature, _stripped(values))
            ranks += [rank] * feature.is_coded
        else:
            own = _quantities(
                feature, _days(_stripped(values)) if feature.kind == "date" else values
            )
        columns += [column.astype(encoding.dtype) for column in own]
    if not ranks:
        return side_by_side(columns)
    codes = side_by_side(ranks)
    keyed = side_by_side([*columns, codes.astype(encoding.dtype)]).astype(np.float32)
    folds = (_row_keys(keyed, encoding.width) % N_FOLDS).astype(np.int64)
    codes = codes * N_FOLDS + folds + encoding.code_starts[:-1]
    return side_by_side([*columns, codes.astype(encoding.dtype)])


def _looked_up(text: Tensor, numbers: dict[str, int], default: int) -> Tensor:
    table = {"keys_strings": list(numbers), "values_int64s": list(numbers.values())}
    return text.op(
        "LabelEncoder", gives=np.int64, domain="ai.onnx.ml", default_int64=default, **table
    )


def _stripped(text: Tensor) -> Tensor:
    """Strip white space. One word goes in front, since an all-blank batch would lose its column."""
    words = text.graph.constant([["word"]], object).op("Concat", text, axis=0)
    words = words.op("StringSplit", maxsplit=0).reshape(1)
    return words.op("Slice", *(text.graph.constant([i], np.int64) for i in (1, 2**62)))


def _spellings(numbers: dict[str, int], default: int) -> dict[str, int]:
    """Add the other ways in which a category's key may be written."""
    others = dict.fromkeys(_GAPS, numbers.get("", default))
    for key, number in numbers.items():
        if key.removeprefix("-").isdecimal():
            others[f"{key}.0"] = number
        elif key in ("true", "false"):
            others |= {key.title(): number, key.upper(): number}
    return others | numbers


def _categories(feature: Feature, text: Tensor) -> tuple[list[Tensor], Tensor]:
    rank = _looked_up(text, _spellings(feature.ranks, 0), 0)
    places = _looked_up(text, _spellings(feature.places, -1), -1)
    columns = [places.equals(np.arange(len(feature.categories)))]
    return [*columns, rank.indexing(feature.log_counts)] if feature.counts else columns, rank


def _quantities(feature: Feature, values: Tensor) -> list[Tensor]:
    is_present = values.equals(values)
    days = is_present.where(values, feature.fill)
    first = days.clip(*feature.span) if feature.span else days
    if feature.zone and feature.parts:
        days = _on_the_clock(days, feature.zone)
    angle = days * (2 * np.pi / DAYS_IN_A_YEAR)
    parts = {
        "gap": lambda: is_present.op("Not"),
        "hour": lambda: (days + 1e-9) % 1 * 24,
        "weekday": lambda: ((days + 1e-9).op("Floor") + 3) % 7,
        "sine": lambda: angle.op("Sin"),
        "cosine": lambda: angle.op("Cos"),
    }
    return [first, *(parts[part]() for part in feature.parts)]


def _on_the_clock(days: Tensor, zone: str) -> Tensor:
    """Move times from UTC to a zone, by the list of its clock changes."""
    moments = pd.date_range(*_YEARS_OF_CLOCK_CHANGES, freq="30min", tz="UTC", unit="s")
    local = moments.tz_convert(zone).tz_localize(None)
    universal = moments.tz_localize(None)
    offsets = (local - universal).total_seconds().to_numpy()
    changes = np.flatnonzero(np.diff(offsets)) + 1
    seconds = (days * 86_400).op("Round")
    has_passed = seconds >= np.r_[-np.inf, universal[changes].to_numpy().astype(float)]
    steps = np.diff(offsets[np.r_[0, changes]], prepend=0)[:, None]
    return (seconds + has_passed.astype(np.float64) @ steps) / 86_400


def _fields(text: Tensor, delimiter: str, count: int, default: str) -> list[Tensor]:
    """Split text into that many fields, of which the missing ones get the default."""
    fields = (text + (delimiter + default) * count).op("StringSplit", delimiter=delimiter)
    return [fields.op("Gather", text.graph.constant(i, np.int64), axis=2) for i in range(count)]


def _days(text: Tensor) -> Tensor:
    """Read ISO 8601 as days since 1970, in UTC if it has an offset. A gap gives NaN."""
    is_present = _looked_up(text, dict.fromkeys(_GAPS, 0), 1).astype(bool)
    date, time = _fields(is_present.where(text, "1970-01-01"), "T", 2, "0")
    date, time = _fields(date + " " + time, " ", 2, "0")
    time, east = _fields(_fields(time, "Z", 1, "0")[0], "+", 2, "0")
    time, west = _fields(time, "-", 2, "0")
    clocks = [
        side_by_side(_fields(each, ":", 3, "0")).astype(np.float64) @ [[3600], [60], [1]]
        for each in (time, east, west)
    ]
    year, month, day = (field.astype(np.int64) for field in _fields(date, "-", 3, "1"))
    # Years that begin in March have their leap day last.
    month = (month + 9) % 12
    year = year - month / 10
    days = year * 365 + year / 4 - year / 100 + year / 400 + (month * 153 + 2) / 5 + day - 719_469
    seconds = days.astype(np.float64) * 86_400 + clocks[0] - clocks[1] + clocks[2]
    return is_present.where(seconds / 86_400, np.nan)


def _row_keys(X: Tensor, width: int) -> Tensor:
    """Follow `hashing.row_keys`. No operator gives a number's bits, so they are worked out."""
    X = X.astype(np.float64)
    is_set = X.op("Abs") > 0
    size = is_set.where(X.op("Abs"), 1)
    powers = 2.0 ** np.arange(_LEAST_EXPONENT, 130)
    place = (size.op("Log") / np.log(2)).op("Round").astype(np.int64) - _LEAST_EXPONENT
    place = place - (place.indexing(powers) > size).astype(np.int64)
    fraction = ((size / place.indexing(powers) - 1) * 2.0**52).astype(np.int64)
    exponent = place + (_LEAST_EXPONENT + 1023) + (X.op("Neg") > 0).astype(np.int64) * 2048
    bits = _shifted(exponent.astype(np.uint64), 52, "LEFT").op(
        "BitwiseOr", fraction.astype(np.uint64)
    )
    bits = _folded(_times(bits, is_set.astype(np.int64)), FOLDING_SHIFT)
    sums = bits.astype(np.int64) @ multipliers(width).view(np.int64)[:, None]
    keys = (sums + np.uint64(GOLDEN_RATIO).view(np.int64)).astype(np.uint64)
    for shift, factor in MIXING:
        keys = _times(_folded(keys, shift), np.uint64(factor).view(np.int64))
    return keys


def _shifted(bits: Tensor, count: int, direction: str) -> Tensor:
    return bits.op("BitShift", count, direction=direction)


def _folded(bits: Tensor, count: int) -> Tensor:
    return bits.op("BitwiseXor", _shifted(bits, count, "RIGHT"))


def _times(bits: Tensor, factor: object) -> Tensor:
    """Multiply as signed integers, which wrap alike and which every runtime has."""
    return (bits.astype(np.int64) * factor).astype(np.uint64)
