"""A column's type, which is settled once, and to which all later input is cast."""

import unicodedata
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from delm.tables import parsing
from delm.tables.parsing import MISSING_DATES, MISSING_NUMBERS, MISSING_TEXT, Stray, trimmed

Kind = Literal["number", "date", "category"]
# The zone of times whose offsets showed that their clock is not UTC.
LOCAL = "local"
# The unit of durations and times of day that come as text.
DAYS = "h:mm:ss"


@dataclass(frozen=True)
class Field:
    """The type of one column.

    Attributes
    ----------
    zone
        The clock of a column of times. With "" or `LOCAL`, each time keeps the clock that it is
        written in. With a zone's name, times are moved to it, and those with no offset are on it.
    spelling
        The decimal mark, or "day-first" or "month-first", for values that come as text.
    unit
        The currency or unit of amounts, "%", or `DAYS`.
    na
        Whether the category "NA" is a "gap" or a "value", or is "refused" as ambiguous.
    truths
        How false and true are spelt, if they are the categories.
    is_declared
        Whether the user said that these are categories.
    """

    kind: Kind
    zone: str = ""
    spelling: str = ""
    unit: str = ""
    na: str = "gap"
    truths: tuple[str, ...] = ()
    is_declared: bool = False

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        return cls(**{**stored, "truths": tuple(stored.get("truths", ()))})

    @property
    def has_named_zone(self) -> bool:
        return self.zone not in ("", LOCAL)

    def cast(self, column: pa.Array, gaps: frozenset[str] = frozenset()) -> pa.Array:
        """Give the values as text, numbers or times, with null for `gaps` too. Raises `Stray`."""
        if self.kind == "category":
            return self._text(column.cast(pa.string()), gaps)
        if is_text(column.type):
            text = parsing.narrowed(column.cast(pa.string()))
            column = trimmed(text, MISSING_NUMBERS | MISSING_DATES | gaps)
        is_float = self.kind == "number" and pa.types.is_floating(column.type)
        if column.null_count == len(column) and not is_float:
            column = pa.nulls(len(column), pa.string())
        return self._times(column) if self.kind == "date" else self._numbers(column, gaps)

    def _text(self, column: pa.Array, gaps: frozenset[str]) -> pa.Array:
        kept = MISSING_TEXT - {""} if self.is_declared else {"NA"} if self.na != "gap" else set()
        column = trimmed(column, MISSING_TEXT - kept | gaps)
        if self.na == "refused" and (index := pc.index(column, "NA").as_py()) >= 0:
            raise Stray(index, "could be a class or a gap. Pass --text to keep it, or --na NA")
        if not self.truths and pc.all(pc.string_is_ascii(column)).as_py() is not False:
            return column
        # Not by Arrow, whose older releases decompose when they are asked to compose.
        encoded = pc.dictionary_encode(pc.replace_substring(column, "\xa0", " "))
        spelt = {truth.lower(): truth for truth in self.truths}
        texts = (spelt.get(text.lower(), text) for text in encoded.dictionary.to_pylist())
        composed = [unicodedata.normalize("NFC", text) for text in texts]
        return pa.array(composed, pa.string()).take(encoded.indices)

    def _numbers(self, column: pa.Array, gaps: frozenset[str]) -> pa.Array:
        types, given = pa.types, column.type
        if types.is_string(given) and self.unit == DAYS:
            return parsing.parse_durations(column)
        if types.is_string(given):
            return parsing.parse_numbers(column, self.spelling or ".", self.unit)
        if types.is_duration(given):
            microseconds = column.cast(pa.duration("us"), safe=False).cast(pa.int64())
            return pc.divide(microseconds.cast(pa.float64(), safe=False), 864e8)
        if types.is_temporal(given):
            raise Stray(pc.index(column.is_valid(), True).as_py())
        if not (types.is_boolean(given) or types.is_float32(given)):
            column = column.cast(pa.int64() if types.is_integer(given) else pa.float64())
        marks = pd.to_numeric(list(gaps), errors="coerce")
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
            raise Stray(pc.index(column.is_valid(), True).as_py())
        if self.zone == LOCAL and (offsets == 0).any():
            raise Stray(
                int(np.argmax(offsets == 0)),
                "is in UTC, but the column keeps a local clock. Give it the local offset, or none",
            )
        if not self.has_named_zone:
            return pa.array(clocks, from_pandas=True)
        if np.isinf(offsets).any():
            reason = f"has a zone's short name, which may not mean {self.zone}. Give it an offset"
            raise Stray(int(np.isinf(offsets).argmax()), reason)
        # Of a time that the clock shows twice, take the first.
        on_the_clock = pd.DatetimeIndex(clocks).tz_localize(
            self.zone, ambiguous=np.ones(len(clocks), bool), nonexistent="shift_forward"
        )
        moved = clocks - (60 * np.nan_to_num(offsets)).round().astype("m8[s]")
        moments = np.where(
            np.isnan(offsets), on_the_clock.tz_convert(None).to_numpy("M8[us]"), moved
        )
        return pa.array(moments, from_pandas=True).cast(pa.timestamp("us", self.zone))


def is_text(given: pa.DataType) -> bool:
    types = pa.types
    kinds = types.is_string, types.is_large_string, types.is_string_view, types.is_binary
    return any(is_kind(given) for is_kind in (*kinds, types.is_dictionary, types.is_time))


def kind_of(given: pa.DataType) -> Kind | None:
    """Give the kind that an Arrow type settles. None for text, and for a column of nulls."""
    if pa.types.is_dictionary(given):
        return "category"
    if pa.types.is_timestamp(given) or pa.types.is_date(given):
        return "date"
    return None if is_text(given) or pa.types.is_null(given) else "number"
