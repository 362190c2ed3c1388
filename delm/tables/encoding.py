"""Encode a table as numbers: one-hot categories, date parts, and imputed missing values."""

import re
import reprlib
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, Literal

import distributed
import numpy as np
import pandas as pd

from delm.input_types import ColumnName, Json
from delm.layers import Extractor
from delm.settings import is_on_worker
from delm.tables.frames import as_numbers, category_key, category_keys
from delm.tables.names import has_names, matching_positions
from delm.tables.parsing import MISSING_NUMBERS
from delm.tables.schema import Field, Kind

DAYS_IN_A_YEAR = 365.2425
PLAIN_NUMERAL = r"-?[0-9]{1,30}(\.[0-9]{1,30})?"


@dataclass(frozen=True)
class Feature:
    """How one input column of a table is encoded into one or more numeric output columns.

    Attributes
    ----------
    fill
        The value imputed for a missing number or date. If NaN, a missing value is an error.
    categories
        The categories that get a one-hot column, as text. "" stands for a missing value.
    is_open
        Whether some rare categories were left out, and are treated as unknown.
    unknown_share
        The expected fraction of new rows whose category is unknown.
    parts
        Extra output columns: "gap" (a missing-value indicator); a date's "hour", "weekday", and
        yearly "sine" and "cosine"; and the numeric "value" of a category such as "12".
    span, is_held
        A date column's first and last day in training, and whether new dates are clipped to them.
    counts
        For a column of many categories, each one's training count, whose log is an output column.
    unknown_count
        The count that stands in for an unknown category's.
    is_coded
        Whether to output an integer code of the category too, for `TargetMeans`.
    extractor
        For a column of text or images, the layer whose features replace the column.
    """

    name: Any
    field: Field
    fill: float = 0.0
    categories: tuple[str, ...] = ()
    is_open: bool = False
    parts: tuple[str, ...] = ()
    span: tuple[float, float] | None = None
    counts: dict[str, int] | None = None
    is_coded: bool = False
    is_held: bool = True
    unknown_share: float = 0.0
    extractor: Extractor | None = None
    unknown_count: float = 1.0

    @property
    def limits(self) -> tuple[float, float] | None:
        return self.span if self.is_held else None

    @property
    def kind(self) -> Kind | Literal["extracted"]:
        return "extracted" if self.extractor else self.field.kind

    @property
    def width(self) -> int:
        """The number of output columns, not counting the integer code."""
        if self.extractor:
            return self.extractor.shape[1]
        own = len(self.categories) + bool(self.counts) if self.kind == "category" else 1
        return own + len(self.parts)

    def stored(self) -> Json:
        return {each.name: getattr(self, each.name) for each in fields(self)} | {
            "field": self.field.stored(),
            "counts": self.counts and [list(self.counts), np.array([*self.counts.values()])],
        }

    @classmethod
    def restored(cls, stored: Json) -> "Feature":
        stored = dict(stored)
        if counts := stored.get("counts"):
            stored["counts"] = dict(zip(counts[0], counts[1].tolist(), strict=True))
        stored["field"] = Field.restored(stored["field"])
        return cls(**stored)

    @cached_property
    def ranks(self) -> dict[str, int]:
        """Maps each known category, and its aliases, to a number from 1. 0 means unknown."""
        return _with_aliases({key: i for i, key in enumerate(self.counts or self.categories, 1)})

    @cached_property
    def log_counts(self) -> np.ndarray:
        """The log training count of each category, indexed by `ranks`."""
        return np.log(np.array([self.unknown_count, *(self.counts or {}).values()]))

    @cached_property
    def places(self) -> dict[str, int]:
        """Maps each one-hot category, and its aliases, to the index of its one-hot column."""
        own: dict = {key: i for i, key in enumerate(self.categories)}
        keys = [None, *(self.counts or self.categories)]
        return {alias: own[keys[i]] for alias, i in self.ranks.items() if keys[i] in own} | own

    def to_local_time(self, days: np.ndarray) -> np.ndarray:
        """Convert days since 1970 from UTC to the column's time zone, if it has a named one."""
        if not self.field.has_named_zone or self.field.zone == "UTC":
            return days
        moments = pd.DatetimeIndex(np.rint(days * 86_400).astype("M8[s]"), tz="UTC")
        clocks = moments.tz_convert(self.field.zone).tz_localize(None)
        return np.asarray(clocks.to_numpy("M8[s]").astype(float) / 86_400)


def _with_aliases(numbers: dict[str, int]) -> dict[str, int]:
    """Add other spellings to a category lookup: missing-value words, NFC, and "7" for "007"."""
    missing = numbers.get("", numbers.get("NA"))
    aliases = {} if missing is None else dict.fromkeys(MISSING_NUMBERS, missing)
    for key, number in numbers.items():
        if not key.isascii():
            aliases[category_key(key)] = number
        elif key.startswith("0") and key.isdecimal():
            aliases[key.lstrip("0") or "0"] = number
    return aliases | numbers


def numeral_values(keys: list[str]) -> np.ndarray:
    """Return the value of each string that is a plain decimal number, and NaN for the others."""
    is_numeral = re.compile(PLAIN_NUMERAL).fullmatch
    return np.array([float(key) if is_numeral(key) else np.nan for key in keys])


def as_frame(rows: pd.DataFrame | np.ndarray) -> pd.DataFrame:
    if isinstance(rows, pd.DataFrame):
        return rows
    return pd.DataFrame(rows.reshape(len(rows), prod(rows.shape[1:])), copy=False)


@dataclass(frozen=True)
class Encoding:
    """The fitted transformation from a table to a numeric matrix.

    `columns` lists all the columns seen during fit, and `features` those in use. The output has
    each feature's columns in turn, then the category codes. `fills_in` enables imputation.
    """

    columns: list[Any]
    features: list[Feature]
    dtype: str
    fills_in: bool = True
    _reported: set[ColumnName] = field(default_factory=set, init=False, compare=False)

    @property
    def width(self) -> int:
        return sum(feature.width + feature.is_coded for feature in self.features)

    @property
    def code_starts(self) -> list[int]:
        """The first code of each `is_coded` feature, followed by the total number of codes."""
        sizes = (1 + len(f.counts or f.categories) for f in self.features if f.is_coded)
        return list(accumulate(sizes, initial=0))

    @property
    def extractors(self) -> dict[ColumnName, Extractor]:
        return {each.name: each.extractor for each in self.features if each.extractor}

    @property
    def extracted(self) -> list[slice]:
        """The slice of the output columns that each extractor fills."""
        stops = accumulate(feature.width for feature in self.features)
        pairs = zip(self.features, stops, strict=True)
        return [slice(stop - each.width, stop) for each, stop in pairs if each.extractor]

    @property
    def groups(self) -> list[int]:
        """A group id per output column. One feature's one-hot or extracted columns share an id."""
        sizes = [f.width if f.extractor else len(f.categories) for f in self.features]
        pairs = zip(self.features, sizes, strict=True)
        is_first = [not 0 < i < size for each, size in pairs for i in range(each.width)]
        return [group - 1 for group in accumulate(is_first)]

    @property
    def output_names(self) -> list[Hashable]:
        """Each output column's name: its input column's, or (that name, category or part)."""
        return [
            name
            for f in self.features
            for name in [(f.name, key) for key in (range(f.width) if f.extractor else f.categories)]
            + [f.name] * (f.kind in ("number", "date"))
            + [(f.name, part) for part in ("count",) * bool(f.counts) + f.parts]
        ]

    @property
    def layout(self) -> list[tuple]:
        """Each feature's name, kind and categories, which define what the output columns mean."""
        return [(feature.name, feature.kind, feature.categories) for feature in self.features]

    @property
    def constants(self) -> list[tuple]:
        """Each feature's fitted values, such as its fill value, that `layout` does not cover."""
        return [(float(f.fill), f.parts, f.limits, f.field.zone, f.counts) for f in self.features]

    def stored(self) -> Json:
        return {
            "columns": self.columns,
            "features": [feature.stored() for feature in self.features],
            "dtype": self.dtype,
            "fills_in": self.fills_in,
        }

    @classmethod
    def restored(cls, stored: Json) -> "Encoding":
        rebuilt: Json = {"features": list(map(Feature.restored, stored["features"]))}
        return cls(**stored | rebuilt)

    def positions_in(self, columns: Sequence[ColumnName] | None) -> list[int]:
        """Find each feature in `columns`: by name if both have names, and else by fit position."""
        names = [feature.name for feature in self.features]
        if columns is not None and has_names(columns) and has_names(self.columns):
            return matching_positions(names, list(columns), "X") or list(range(len(names)))
        if columns is None or set(columns) != set(self.columns):
            columns = self.columns
        places = {name: i for i, name in enumerate(columns)}
        return [places[name] for name in names]

    def __call__(self, rows: pd.DataFrame | np.ndarray, positions: list[int]) -> np.ndarray:
        rows = as_frame(rows)
        is_numeric = all(f.kind == "number" and not f.parts for f in self.features)
        if is_numeric and all(
            isinstance(t, np.dtype) and t.kind in "biuf" for t in set(rows.dtypes)
        ):
            return self._imputed(rows.iloc[:, positions].to_numpy(self.dtype), self.features)
        encoded = np.zeros((len(rows), self.width), self.dtype)
        start, ranks = 0, []
        for feature, position in zip(self.features, positions, strict=True):
            column, own = rows.iloc[:, position], encoded[:, start : start + feature.width]
            if feature.extractor:
                own[:] = _extracted(feature.extractor, column)
            elif feature.kind != "category":
                self._encode_numeric(feature, column, own)
            else:
                rank = self._encode_categories(feature, column, own)
                if feature.is_coded:
                    ranks.append(rank)
            start += feature.width
        if ranks:
            encoded[:, start:] = np.transpose(ranks) + self.code_starts[:-1]
        return encoded

    def _encode_numeric(self, feature: Feature, column: pd.Series, out: np.ndarray) -> None:
        values = as_numbers(column, feature.field)
        days = self._imputed(values[:, None], [feature])[:, 0]
        out[:, 0] = days.clip(*feature.limits) if feature.limits else days
        days = feature.to_local_time(days) if feature.parts else days
        for i, part in enumerate(feature.parts, 1):
            out[:, i] = np.isnan(values) if part == "gap" else _PARTS_OF_A_DATE[part](days)

    def _imputed(self, values: np.ndarray, features: list[Feature]) -> np.ndarray:
        if np.isfinite(values).all():
            return values
        fills = [each.fill if self.fills_in else np.nan for each in features]
        values = np.where(np.isnan(values), np.array(fills, values.dtype), values)
        is_bad = ~np.isfinite(values)
        if is_bad.any():
            row, column = np.argwhere(is_bad)[0]
            raise _bad_value(features[column].name, np.isinf(values[row, column]), self.fills_in)
        return values

    def _encode_categories(
        self, feature: Feature, column: pd.Series, out: np.ndarray
    ) -> np.ndarray:
        """Write a categorical column's encoding into `out`, and return each row's rank."""
        codes, keys = category_keys(column)
        places = np.array([feature.places.get(key, -1) for key in keys])[codes]
        out[np.flatnonzero(places >= 0), places[places >= 0]] = 1
        ranks = np.array([feature.ranks.get(key, 0) for key in keys])[codes]
        if feature.counts:
            out[:, len(feature.categories)] = feature.log_counts[ranks]
        if feature.parts:
            out[:, -1] = np.nan_to_num(numeral_values(keys), nan=feature.fill)[codes]
        if not self.fills_in and (np.array(keys, object) == "")[codes].any():
            raise _bad_value(feature.name, is_infinite=False, fills_in=False)
        unseen = [k for k in keys if k not in feature.ranks and k not in feature.places]
        unseen = [key for key in unseen if key not in MISSING_NUMBERS]
        # Warn of unseen categories only if far more rows have one than training predicted.
        n_unknown, expected = np.count_nonzero(ranks == 0), feature.unknown_share * len(ranks)
        is_surprising = (
            n_unknown > 1.5 * expected + 3 * expected**0.5 or n_unknown == len(ranks) > 20
        )
        if unseen and is_surprising and feature.name not in self._reported:
            self._reported.add(feature.name)
            message = (
                f"Column {feature.name!r} holds categories that the model never saw, such as "
                f"{reprlib.repr(unseen)}. They count as none of the known ones."
            )
            # A worker's own warnings would not reach the user's process.
            (distributed.warn if is_on_worker() else warnings.warn)(message)
        return ranks


_PARTS_OF_A_DATE = {
    "hour": lambda days: (days + 1e-9) % 1 * 24,
    "weekday": lambda days: (np.floor(days + 1e-9) + 3) % 7,
    "sine": lambda days: np.sin(2 * np.pi * days / DAYS_IN_A_YEAR),
    "cosine": lambda days: np.cos(2 * np.pi * days / DAYS_IN_A_YEAR),
}


def _extracted(layer: Extractor, column: pd.Series) -> np.ndarray:
    try:
        return layer.embed_column(column.to_numpy(object))
    except ValueError as error:
        raise ValueError(f"In column {column.name!r}: {error}") from None


def _bad_value(name: ColumnName, is_infinite: bool, fills_in: bool) -> ValueError:
    if is_infinite:
        return ValueError(f"Input X contains infinity in column {name!r}. Correct or blank it.")
    why = "since an offset or an exposure cannot be imputed"
    remedy = why if fills_in else "or use missing='impute'"
    return ValueError(f"Input X contains NaN in column {name!r}. Fill it in, {remedy}.")
