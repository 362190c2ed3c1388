"""A table's columns as numbers: categories, the parts of dates, and gaps filled in and flagged."""

import reprlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

import distributed
import numpy as np
import pandas as pd

from delm.data.labels import has_names, places_of
from delm.data.values import Kind, as_numbers, category_keys, zone_of
from delm.layers.columns import N_FOLDS
from delm.maths.hashing import row_keys
from delm.settings import is_on_worker

DAYS_IN_A_YEAR = 365.2425


@dataclass(frozen=True)
class Feature:
    """One column of a table.

    Attributes
    ----------
    fill
        What stands for a missing number or date.
    categories
        Those that get a column each, as keys. "" stands for a missing value.
    is_open
        Whether rare categories were left out, so that an unknown one is no news.
    parts
        The further columns of a number or a date: "gap", "hour", "weekday", "sine" and "cosine".
    span
        The days that a date is held within, since a trend must not run on into the future.
    counts
        For a column of many categories: how often each was seen. It then gives a log count too.
    is_coded
        Whether it also gives a code of the category and the row's fold, for `TargetMeans`.
    zone
        The time zone of a column of times: "" for none, and None if it is not known.
    """

    name: Any
    kind: Kind
    fill: float = 0.0
    categories: tuple[str, ...] = ()
    is_open: bool = False
    zone: str | None = None
    parts: tuple[str, ...] = ()
    span: tuple[float, float] | None = None
    counts: dict[str, int] | None = None
    is_coded: bool = False

    @property
    def width(self) -> int:
        """The number of its columns, without any code."""
        return (
            len(self.categories) + bool(self.counts)
            if self.kind == "category"
            else 1 + len(self.parts)
        )

    def stored(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "fill": self.fill,
            "categories": self.categories,
            "is_open": self.is_open,
            "zone": self.zone,
            "parts": self.parts,
            "span": self.span,
            "counts": self.counts and [list(self.counts), np.array([*self.counts.values()])],
            "is_coded": self.is_coded,
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Feature":
        if counts := stored.get("counts"):
            stored = stored | {"counts": dict(zip(counts[0], counts[1].tolist(), strict=True))}
        return cls(**stored)

    @cached_property
    def ranks(self) -> dict[str, int]:
        """Each counted category's number, from 1. An unknown one has 0."""
        return _with_gaps({key: i for i, key in enumerate(self.counts or self.categories, 1)})

    @cached_property
    def log_counts(self) -> np.ndarray:
        """By rank. An unknown category counts as one that was seen once."""
        return np.log(np.array([1, *(self.counts or {}).values()]))

    @cached_property
    def places(self) -> dict[str, int]:
        return _with_gaps({key: i for i, key in enumerate(self.categories)})


def _with_gaps(places: dict[str, int]) -> dict[str, int]:
    # A text file cannot tell the category "NA" from a missing value.
    return {"": places["NA"]} | places if "NA" in places else places


@dataclass(frozen=True)
class Encoding:
    """`columns` are those of the table at `fit`, some of which may be no features.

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
        sizes = (N_FOLDS * (1 + len(f.counts or f.categories)) for f in self.features if f.is_coded)
        return list(accumulate(sizes, initial=0))

    @property
    def groups(self) -> list[int]:
        """A number for each output column, which the one-hot columns of a feature share."""
        is_first = [not 0 < i < len(f.categories) for f in self.features for i in range(f.width)]
        return [group - 1 for group in accumulate(is_first)]

    @property
    def layout(self) -> list[Any]:
        """What gives each output column its meaning."""
        return [(feature.name, feature.kind, feature.categories) for feature in self.features]

    @property
    def constants(self) -> list[Any]:
        """What, beside the layout, decides the output."""
        return [(float(f.fill), tuple(f.parts), f.span, f.zone, f.counts) for f in self.features]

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

    def in_own_zones(self, frame: Any) -> Any:
        """Give times that `plain_columns` left in UTC the zones that they had."""
        for feature in self.features:
            if feature.zone and feature.name in frame and frame[feature.name].dtype.kind == "M":
                frame[feature.name] = (
                    frame[feature.name].dt.tz_localize("UTC").dt.tz_convert(feature.zone)
                )
        return frame

    def positions_in(self, columns: Sequence[Any] | None) -> list[int]:
        """Where each feature is, by name. Unless both tables have names, by its place at `fit`."""
        names = [feature.name for feature in self.features]
        if columns is not None and has_names(columns) and has_names(self.columns):
            return places_of(names, list(columns), "X") or list(range(len(names)))
        is_reordered = columns is not None and set(columns) == set(self.columns)
        places = {name: i for i, name in enumerate(columns if is_reordered else self.columns)}  # type: ignore[arg-type]
        return [places[name] for name in names]

    def __call__(self, rows: Any, positions: list[int]) -> np.ndarray:
        if not isinstance(rows, pd.DataFrame):
            rows = pd.DataFrame(rows.reshape(len(rows), prod(rows.shape[1:])), copy=False)
        is_numeric = all(
            feature.kind == "number" and not feature.parts for feature in self.features
        )
        if is_numeric and all(map(_is_plain, set(rows.dtypes))):
            return self._filled(rows.iloc[:, positions].to_numpy(self.dtype), self.features)
        encoded = np.zeros((len(rows), self.width), self.dtype)
        start = 0
        ranks = []
        for feature, position in zip(self.features, positions, strict=True):
            column, own = rows.iloc[:, position], encoded[:, start : start + feature.width]
            if feature.kind == "category":
                rank = self._categories(feature, column, own)
                ranks += [rank] * feature.is_coded
            else:
                self._quantities(feature, column, own)
            start += feature.width
        if ranks:  # by the row's content, so that it has the same fold whenever it is encoded
            encoded[:, start:] = np.transpose(ranks)
            folds = (row_keys(encoded.astype(np.float32)) % np.uint64(N_FOLDS)).astype(int)
            encoded[:, start:] = (
                N_FOLDS * encoded[:, start:] + folds[:, None] + self.code_starts[:-1]
            )
        return encoded

    def _quantities(self, feature: Feature, column: pd.Series, out: np.ndarray) -> None:
        self._check_zone(feature, column)
        values = as_numbers(column, feature.kind)
        days = self._filled(values[:, None], [feature])[:, 0]
        out[:, 0] = days if feature.span is None else days.clip(*feature.span)
        if feature.zone and feature.parts:  # people keep the local clock
            moments = pd.DatetimeIndex(np.rint(days * 86_400).astype("M8[s]"), tz="UTC")
            days = (
                moments.tz_convert(feature.zone).tz_localize(None).to_numpy("M8[s]").astype(float)
                / 86_400
            )
        for i, part in enumerate(feature.parts, 1):
            out[:, i] = np.isnan(values) if part == "gap" else _PARTS_OF_A_DATE[part](days)

    def _check_zone(self, feature: Feature, column: pd.Series) -> None:
        if feature.zone is None or feature.name in self._reported:
            return
        zones = {feature.zone, zone_of(column)}
        if "" in zones and zones - {"", "UTC", None}:
            self._reported.add(feature.name)
            then = f"the zone {feature.zone}" if feature.zone else "no time zone"
            _warn(
                f"Column {feature.name!r} had {then} at fit, and now has "
                f"{zone_of(column) or 'none'}. Times without a zone count as UTC. If that is "
                "wrong, give or remove the zone with .dt.tz_localize."
            )

    def _filled(self, values: np.ndarray, features: list[Feature]) -> np.ndarray:
        if np.isfinite(values).all():
            return values
        is_bad = np.isinf(values) if self.fills_in else ~np.isfinite(values)
        if is_bad.any():
            row, column = np.argwhere(is_bad)[0]
            raise _bad_value(features[column].name, np.isinf(values[row, column]))
        return np.where(
            np.isnan(values), np.array([f.fill for f in features], values.dtype), values
        )

    def _categories(self, feature: Feature, column: pd.Series, out: np.ndarray) -> np.ndarray:
        """Fill in its columns, and give each row's rank."""
        codes, keys = category_keys(column)
        places = np.array([feature.places.get(key, -1) for key in keys])[codes]
        out[np.flatnonzero(places >= 0), places[places >= 0]] = 1
        ranks = np.array([feature.ranks.get(key, 0) for key in keys])[codes]
        if feature.counts:
            out[:, -1] = feature.log_counts[ranks]
        if not self.fills_in and (np.array(keys, object) == "")[codes].any():
            raise _bad_value(feature.name, is_infinite=False)
        unseen = [key for key in keys if key and key not in feature.ranks]
        if unseen and not feature.is_open and feature.name not in self._reported:
            self._reported.add(feature.name)
            _warn(
                f"Column {feature.name!r} holds categories that the model never saw, such as "
                f"{reprlib.repr(unseen)}. They count as none of the known ones."
            )
        return ranks


_PARTS_OF_A_DATE = {
    "hour": lambda days: (days + 1e-9) % 1 * 24,
    "weekday": lambda days: (np.floor(days + 1e-9) + 3) % 7,
    "sine": lambda days: np.sin(2 * np.pi * days / DAYS_IN_A_YEAR),
    "cosine": lambda days: np.cos(2 * np.pi * days / DAYS_IN_A_YEAR),
}


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _bad_value(name: Any, is_infinite: bool) -> ValueError:
    if is_infinite:
        return ValueError(f"Input X contains infinity in column {name!r}. Correct or blank it.")
    return ValueError(
        f"Input X contains NaN in column {name!r}. Fill it in, or use missing='impute'."
    )


def _warn(message: str) -> None:
    if is_on_worker():
        distributed.warn(message)  # which reaches the user's process
    else:
        warnings.warn(message, stacklevel=2)
