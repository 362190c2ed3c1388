"""The type of a table's column, which is inferred once and then applied to all later input."""

import unicodedata
from dataclasses import asdict, dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from delm.input_types import Json
from delm.tables import parsing
from delm.tables.parsing import MISSING_DATES, MISSING_NUMBERS, MISSING_TEXT, ParseError, trimmed

Kind = Literal["number", "date", "category"]
# The `zone` of a column whose times had UTC offsets other than zero, but no named zone.
LOCAL = "local"
# The `unit` of a text column of durations or times of day, which are parsed as days.
DAYS = "h:mm:ss"


@dataclass(frozen=True)
class Field:
    """The type of one column (number, date or category), and how to parse its values.

    Attributes
    ----------
    zone
        A date column's time zone. With "" or `LOCAL`, each local time is kept as written. With a
        zone's name, times are converted to that zone, or assumed to be in it if they lack an
        offset.
    spelling
        For values that come as text: the decimal mark, or "day-first" or "month-first".
    unit
        The currency or unit of a numeric column, "%", or `DAYS`.
    na
        Whether the category "NA" is missing ("gap"), a real "value", or ambiguous ("refused").
    truths
        The spellings of false and true, if those are the categories.
    is_declared
        Whether the user declared the column categorical.
    """

    kind: Kind
    zone: str = ""
    spelling: str = ""
    unit: str = ""
    na: str = "gap"
    truths: tuple[str, ...] = ()
    is_declared: bool = False

    def stored(self) -> Json:
        return {name: value for name, value in asdict(self).items() if value}

    @classmethod
    def restored(cls, stored: Json) -> Self:
        return cls(**{**stored, "truths": tuple(stored.get("truths", ()))})

    @property
    def has_named_zone(self) -> bool:
        return self.zone not in ("", LOCAL)

    def cast(self, column: pa.Array, na_words: frozenset[str] = frozenset()) -> pa.Array:
        """Cast a column to this type, or raise `ParseError`. `na_words` count as missing."""
        if self.kind == "category":
            return self._text(column.cast(pa.string()), na_words)
        if is_text(column.type):
            text = parsing.without_full_width(column.cast(pa.string()))
            column = trimmed(text, MISSING_NUMBERS | MISSING_DATES | na_words)
        is_float = self.kind == "number" and pa.types.is_floating(column.type)
        if column.null_count == len(column) and not is_float:
            column = pa.nulls(len(column), pa.string())
        return self._times(column) if self.kind == "date" else self._numbers(column, na_words)

    def _text(self, column: pa.Array, na_words: frozenset[str]) -> pa.Array:
        kept = MISSING_TEXT - {""} if self.is_declared else {"NA"} if self.na != "gap" else set()
        column = trimmed(column, MISSING_TEXT - kept | na_words)
        index = pc.index(column, "NA").as_py() if self.na == "refused" else -1
        if index >= 0:
            reason = "could be a class or a missing value. Pass --text to keep it, or --na NA"
            raise ParseError(index, reason)
        if not self.truths and pc.all(pc.string_is_ascii(column)).as_py() is not False:
            return column
        # Normalise in Python: older Arrow releases decompose characters when asked for NFC.
        encoded = pc.dictionary_encode(pc.replace_substring(column, "\xa0", " "))
        spelt = {truth.lower(): truth for truth in self.truths}
        texts = (spelt.get(text.lower(), text) for text in encoded.dictionary.to_pylist())
        composed = [unicodedata.normalize("NFC", text) for text in texts]
        return pa.array(composed, pa.string()).take(encoded.indices)

    def _numbers(self, column: pa.Array, na_words: frozenset[str]) -> pa.Array:
        types, given = pa.types, column.type
        if types.is_string(given) and self.unit == DAYS:
            return parsing.parse_durations(column)
        if types.is_string(given):
            return parsing.parse_numbers(column, self.spelling or ".", self.unit)
        if types.is_duration(given):
            microseconds = column.cast(pa.duration("us"), safe=False).cast(pa.int64())
            return pc.divide(microseconds.cast(pa.float64(), safe=False), 864e8)
        if types.is_temporal(given):
            raise ParseError(pc.index(column.is_valid(), True).as_py())
        if not (types.is_boolean(given) or types.is_float32(given)):
            column = column.cast(pa.int64() if types.is_integer(given) else pa.float64())
        marks = pd.to_numeric(list(na_words), errors="coerce")
        if len(marks) and not types.is_boolean(given):
            column = pc.if_else(np.isin(column.to_numpy(zero_copy_only=False), marks), None, column)
        return column

    def _times(self, column: pa.Array) -> pa.Array:
        if pa.types.is_string(column.type):
            clocks, offsets = parsing.parse_times(column, self.spelling)
        elif kind_of(column.type) == "date":
            zone = getattr(column.type, "tz", None)
            column = column.cast(pa.timestamp("us", zone), safe=False)
            if (zone or "") == self.zone:
                return column
            clocks = column.to_pandas().dt.tz_localize(None).to_numpy("M8[us]")
            offsets = (clocks - column.to_numpy(zero_copy_only=False)) / np.timedelta64(1, "m")
            offsets = offsets if zone else offsets * np.nan
        else:
            raise ParseError(pc.index(column.is_valid(), True).as_py())
        if self.zone == LOCAL and (offsets == 0).any():
            raise ParseError(
                int(np.argmax(offsets == 0)),
                "is in UTC, but the column keeps a local clock. Give it the local offset, or none",
            )
        if not self.has_named_zone:
            return pa.array(clocks, from_pandas=True)
        if np.isinf(offsets).any():
            reason = f"has a zone's short name, which may not mean {self.zone}. Give it an offset"
            raise ParseError(int(np.isinf(offsets).argmax()), reason)
        # When daylight saving ends and a local time occurs twice, take the first.
        localised = pd.DatetimeIndex(clocks).tz_localize(
            self.zone, ambiguous=np.ones(len(clocks), bool), nonexistent="shift_forward"
        )
        moved = clocks - (60 * np.nan_to_num(offsets)).round().astype("m8[s]")
        times = np.where(np.isnan(offsets), localised.tz_convert(None).to_numpy("M8[us]"), moved)
        return pa.array(times, from_pandas=True).cast(pa.timestamp("us", self.zone))


def is_text(given: pa.DataType) -> bool:
    types = pa.types
    kinds = types.is_string, types.is_large_string, types.is_string_view, types.is_binary
    return any(is_kind(given) for is_kind in (*kinds, types.is_dictionary, types.is_time))


def kind_of(given: pa.DataType) -> Kind | None:
    """Return the kind of column that an Arrow type implies, or None for text and for nulls."""
    if pa.types.is_dictionary(given):
        return "category"
    if pa.types.is_timestamp(given) or pa.types.is_date(given):
        return "date"
    return None if is_text(given) or pa.types.is_null(given) else "number"
