"""A table's columns as numbers: categories, the parts of dates, and gaps filled in and flagged."""

import re
import reprlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, Literal

import distributed
import numpy as np
import pandas as pd

from delm.layers import Extractor
from delm.settings import is_on_worker
from delm.tables.frames import as_numbers, category_key, category_keys
from delm.tables.names import has_names, places_of
from delm.tables.parsing import MISSING_NUMBERS
from delm.tables.schema import Field, Kind

DAYS_IN_A_YEAR = 365.2425
PLAIN_NUMERAL = r"-?[0-9]{1,30}(\.[0-9]{1,30})?"


@dataclass(frozen=True)
class Feature:
    """One column of a table.

    Attributes
    ----------
    fill
        What stands for a missing number or date. With NaN, none may be missing.
    categories
        Those that get a column each, as keys. "" stands for a missing value.
    is_open
        Whether rare categories were pooled.
    unknown_share
        The share of new rows that are expected to have a category that is pooled or new.
    parts
        Further columns: "gap", a date's "hour", "weekday", "sine" and "cosine", and the "value" of
        a category that is a numeral.
    span, is_held
        A date's first and last day in training, and whether new dates are held within them.
    counts
        For a column of many categories: how often each was seen. It then gives a log count too.
    is_coded
        Whether it also gives an integer code of the category, for `TargetMeans`.
    extractor
        For a column of text or images: the layer whose features take its place.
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

    @property
    def limits(self) -> tuple[float, float] | None:
        return self.span if self.is_held else None

    @property
    def kind(self) -> Kind | Literal["extracted"]:
        return "extracted" if self.extractor else self.field.kind

    @property
    def width(self) -> int:
        """The number of its columns, without any code."""
        if self.extractor:
            return self.extractor.shape[1]
        own = len(self.categories) + bool(self.counts) if self.kind == "category" else 1
        return own + len(self.parts)

    def stored(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)} | {
            "field": self.field.stored(),
            "counts": self.counts and [list(self.counts), np.array([*self.counts.values()])],
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Feature":
        stored = dict(stored)
        if "field" not in stored:  # store format 2 took times with no zone to be in UTC
            kind, zone = (
                stored.pop("kind"),
                re.sub("^UTC(?=.)", "", stored.pop("zone", None) or "UTC"),
            )
            stored["field"] = {"kind": kind, "zone": zone * (kind == "date")}
        if counts := stored.get("counts"):
            stored["counts"] = dict(zip(counts[0], counts[1].tolist(), strict=True))
        stored["field"] = Field.restored(stored["field"])
        return cls(**stored)

    @cached_property
    def ranks(self) -> dict[str, int]:
        """Each counted category's number, from 1. An unknown one has 0."""
        return _with_aliases({key: i for i, key in enumerate(self.counts or self.categories, 1)})

    @cached_property
    def log_counts(self) -> np.ndarray:
        """By rank. An unknown category counts as one that was seen once."""
        return np.log(np.array([1, *(self.counts or {}).values()]))

    @cached_property
    def places(self) -> dict[str, int]:
        """The column of each category that has one."""
        own = {key: i for i, key in enumerate(self.categories)}
        keys: list[Any] = [None, *(self.counts or self.categories)]
        return {alias: own[keys[i]] for alias, i in self.ranks.items() if keys[i] in own} | own

    def on_its_clock(self, days: np.ndarray) -> np.ndarray:
        """Move times from UTC to the column's zone, if it has one."""
        if not self.field.has_named_zone or self.field.zone == "UTC":
            return days
        moments = pd.DatetimeIndex(np.rint(days * 86_400).astype("M8[s]"), tz="UTC")
        clocks = moments.tz_convert(self.field.zone).tz_localize(None)
        return np.asarray(clocks.to_numpy("M8[s]").astype(float) / 86_400)


def _with_aliases(numbers: dict[str, int]) -> dict[str, int]:
    """Add what other programs make of the keys: other words for a gap, and no leading zeros."""
    gap = numbers.get("", numbers.get("NA"))
    aliases = {} if gap is None else dict.fromkeys(MISSING_NUMBERS, gap)
    for key, number in numbers.items():
        if not key.isascii():
            aliases[category_key(key)] = number
        elif key.startswith("0") and key.isdecimal():
            aliases[key.lstrip("0") or "0"] = number
    return aliases | numbers


def values_of(keys: list[str]) -> np.ndarray:
    """Give the value of each key that is a plain numeral, and NaN for the others."""
    is_numeral = re.compile(PLAIN_NUMERAL).fullmatch
    return np.array([float(key) if is_numeral(key) else np.nan for key in keys])


def as_frame(rows: Any) -> pd.DataFrame:
    if isinstance(rows, pd.DataFrame):
        return rows
    return pd.DataFrame(rows.reshape(len(rows), prod(rows.shape[1:])), copy=False)


@dataclass(frozen=True)
class Encoding:
    """A table's schema and encoding. `columns` are those at `fit`, of which some may be left out.

    The output has each feature's columns in turn, and then the codes.
    """

    columns: list[Any]
    features: list[Feature]
    dtype: str
    fills_in: bool = True
    _reported: set[Any] = field(default_factory=set, init=False, compare=False)

    @property
    def width(self) -> int:
        return sum(feature.width + feature.is_coded for feature in self.features)

    @property
    def code_starts(self) -> list[int]:
        """The first code of each coded feature, and then the number of all the codes."""
        sizes = (1 + len(f.counts or f.categories) for f in self.features if f.is_coded)
        return list(accumulate(sizes, initial=0))

    @property
    def extractors(self) -> dict[Any, Extractor]:
        return {each.name: each.extractor for each in self.features if each.extractor}

    @property
    def extracted(self) -> list[slice]:
        """The output columns of each extractor."""
        stops = accumulate(feature.width for feature in self.features)
        pairs = zip(self.features, stops, strict=True)
        return [slice(stop - each.width, stop) for each, stop in pairs if each.extractor]

    @property
    def groups(self) -> list[int]:
        """A number for each output column, which a feature's one-hot or extracted ones share."""
        sizes = [f.width if f.extractor else len(f.categories) for f in self.features]
        pairs = zip(self.features, sizes, strict=True)
        is_first = [not 0 < i < size for each, size in pairs for i in range(each.width)]
        return [group - 1 for group in accumulate(is_first)]

    @property
    def output_names(self) -> list[Any]:
        """Name each output column by its feature, and any category or part."""
        return [
            name
            for f in self.features
            for name in [(f.name, key) for key in (range(f.width) if f.extractor else f.categories)]
            + [f.name] * (f.kind in ("number", "date"))
            + [(f.name, part) for part in ("count",) * bool(f.counts) + f.parts]
        ]

    @property
    def layout(self) -> list[Any]:
        """What gives each output column its meaning."""
        return [(feature.name, feature.kind, feature.categories) for feature in self.features]

    @property
    def constants(self) -> list[Any]:
        """What, beside the layout, decides the output."""
        return [(float(f.fill), f.parts, f.limits, f.field.zone, f.counts) for f in self.features]

    def stored(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "features": [feature.stored() for feature in self.features],
            "dtype": self.dtype,
            "fills_in": self.fills_in,
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Encoding":
        rebuilt: dict[str, Any] = {"features": list(map(Feature.restored, stored["features"]))}
        return cls(**stored | rebuilt)

    def positions_in(self, columns: Sequence[Any] | None) -> list[int]:
        """Where each feature is, by name. Unless both tables have names, by its place at `fit`."""
        names = [feature.name for feature in self.features]
        if columns is not None and has_names(columns) and has_names(self.columns):
            return places_of(names, list(columns), "X") or list(range(len(names)))
        is_reordered = columns is not None and set(columns) == set(self.columns)
        places = {name: i for i, name in enumerate(columns if is_reordered else self.columns)}  # type: ignore[arg-type]
        return [places[name] for name in names]

    def __call__(self, rows: Any, positions: list[int]) -> np.ndarray:
        rows = as_frame(rows)
        is_numeric = all(f.kind == "number" and not f.parts for f in self.features)
        if is_numeric and all(
            isinstance(t, np.dtype) and t.kind in "biuf" for t in set(rows.dtypes)
        ):
            return self._filled(rows.iloc[:, positions].to_numpy(self.dtype), self.features)
        encoded = np.zeros((len(rows), self.width), self.dtype)
        start, ranks = 0, []
        for feature, position in zip(self.features, positions, strict=True):
            column, own = rows.iloc[:, position], encoded[:, start : start + feature.width]
            if feature.extractor:
                own[:] = _extracted(feature.extractor, column)
            elif feature.kind != "category":
                self._quantities(feature, column, own)
            elif (rank := self._categories(feature, column, own)) is not None:
                ranks.append(rank)
            start += feature.width
        if ranks:
            encoded[:, start:] = np.transpose(ranks) + self.code_starts[:-1]
        return encoded

    def _quantities(self, feature: Feature, column: pd.Series, out: np.ndarray) -> None:
        values = as_numbers(column, feature.field)
        days = self._filled(values[:, None], [feature])[:, 0]
        out[:, 0] = days.clip(*feature.limits) if feature.limits else days
        days = feature.on_its_clock(days) if feature.parts else days
        for i, part in enumerate(feature.parts, 1):
            out[:, i] = np.isnan(values) if part == "gap" else _PARTS_OF_A_DATE[part](days)

    def _filled(self, values: np.ndarray, features: list[Feature]) -> np.ndarray:
        if np.isfinite(values).all():
            return values
        fills = np.array(
            [each.fill if self.fills_in else np.nan for each in features], values.dtype
        )
        values = np.where(np.isnan(values), fills, values)
        if (is_bad := ~np.isfinite(values)).any():
            row, column = np.argwhere(is_bad)[0]
            raise _bad_value(features[column].name, np.isinf(values[row, column]), self.fills_in)
        return values

    def _categories(self, feature: Feature, column: pd.Series, out: np.ndarray) -> Any:
        """Fill in a feature's columns. If it is coded, give each row's rank."""
        codes, keys = category_keys(column)
        places = np.array([feature.places.get(key, -1) for key in keys])[codes]
        out[np.flatnonzero(places >= 0), places[places >= 0]] = 1
        ranks = np.array([feature.ranks.get(key, 0) for key in keys])[codes]
        if feature.counts:
            out[:, len(feature.categories)] = feature.log_counts[ranks]
        if feature.parts:
            out[:, -1] = np.nan_to_num(values_of(keys), nan=feature.fill)[codes]
        if not self.fills_in and (np.array(keys, object) == "")[codes].any():
            raise _bad_value(feature.name, is_infinite=False, fills_in=False)
        unseen = [k for k in keys if k not in feature.ranks and k not in feature.places]
        unseen = [key for key in unseen if key not in MISSING_NUMBERS]
        # Rare categories are no news, unless far more rows have one than in training.
        n_unknown, expected = np.count_nonzero(ranks == 0), feature.unknown_share * len(ranks)
        is_news = n_unknown > 1.5 * expected + 3 * expected**0.5 or n_unknown == len(ranks) > 20
        if unseen and is_news and feature.name not in self._reported:
            self._reported.add(feature.name)
            message = (
                f"Column {feature.name!r} holds categories that the model never saw, such as "
                f"{reprlib.repr(unseen)}. They count as none of the known ones."
            )
            # A worker's own warnings would not reach the user's process.
            (distributed.warn if is_on_worker() else warnings.warn)(message)
        return ranks if feature.is_coded else None


_PARTS_OF_A_DATE = {
    "hour": lambda days: (days + 1e-9) % 1 * 24,
    "weekday": lambda days: (np.floor(days + 1e-9) + 3) % 7,
    "sine": lambda days: np.sin(2 * np.pi * days / DAYS_IN_A_YEAR),
    "cosine": lambda days: np.cos(2 * np.pi * days / DAYS_IN_A_YEAR),
}


def _extracted(layer: Extractor, column: pd.Series) -> np.ndarray:
    try:
        return layer.of_cells(column.to_numpy(object))
    except ValueError as error:
        raise ValueError(f"In column {column.name!r}: {error}") from None


def _bad_value(name: Any, is_infinite: bool, fills_in: bool) -> ValueError:
    if is_infinite:
        return ValueError(f"Input X contains infinity in column {name!r}. Correct or blank it.")
    remedy = (
        ", since an offset or an exposure cannot be imputed"
        if fills_in
        else ", or use missing='impute'"
    )
    return ValueError(f"Input X contains NaN in column {name!r}. Fill it in{remedy}.")
