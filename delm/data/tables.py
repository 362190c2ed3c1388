"""A table's columns as numbers: categories, the parts of dates, and gaps filled in and flagged."""

import re
import reprlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from decimal import Decimal
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, Literal

import distributed
import numpy as np
import pandas as pd

from delm.data.labels import find_columns, has_names, places_of
from delm.layers.columns import N_FOLDS
from delm.maths.hashing import row_keys
from delm.settings import is_on_worker

Kind = Literal["number", "date", "category"]

_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
_WHOLE = re.compile(r"(-?\d+)\.0")
_ID_NAME = re.compile(
    r"(?i:(|.*[_ .-])(id|idx|uid)|index|key|#|n[ro°º]?\.?|num(ber)?|level_0|unnamed: \d+|\.\.\.\d+|"
    r"__index_level_\d+__|instant|(row|record|rec|case|obs|observation|sample|serial|sl|sr|s|seq|"
    r"sequence|line|entry|instance)[_ .-]*(|no|nr|num|number|index|idx|id|names?|#)\.?|)"
    r"|.*[a-z]I[dD]"
)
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
        encoded, start = np.zeros((len(rows), self.width), self.dtype), 0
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


def is_named_id(name: Any) -> bool:
    return isinstance(name, str) and bool(_ID_NAME.fullmatch(name))


def kind_of(column: pd.Series) -> Kind | None:
    """None if the column's type leaves it open, and it holds no value to tell by."""
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return "category"
    if pd.api.types.is_complex_dtype(dtype):
        raise ValueError(f"Complex data not supported. Split column {column.name!r} in two.")
    if isinstance(dtype, pd.ArrowDtype) and dtype.type is Decimal:
        return "number"
    if dtype.kind in "biufm":
        return "number"
    if dtype.kind == "M":
        return "date"
    if not column.notna().any():
        return None
    inferred = pd.api.types.infer_dtype(column)
    if inferred in ("integer", "floating", "mixed-integer-float", "decimal", "boolean"):
        return "number"
    return "date" if inferred in ("date", "datetime", "datetime64") else "category"


def zone_of(column: pd.Series) -> str | None:
    """The zone of a column of times: "" for none, and None if it holds no times."""
    present = column.notna().to_numpy()
    first = column.iloc[present.argmax()] if present.any() else None
    if not isinstance(first, datetime):
        return None
    if (offset := first.utcoffset()) is None:
        return ""
    return str(
        getattr(first.tzinfo, "key", None) or getattr(first.tzinfo, "zone", timezone(offset))
    )


def as_numbers(column: pd.Series, kind: Kind) -> np.ndarray:
    """float64, with NaN for what is missing. Dates become days since 1970, and durations days."""
    try:
        if kind == "date":
            if column.dtype.kind in "biuf" and column.notna().any():
                raise ValueError("it holds plain numbers")
            moments = pd.to_datetime(column, utc=True, format="ISO8601")
            column = moments - pd.Timestamp(0, unit="s", tz="UTC")
        if column.dtype.kind == "m":
            column = column / pd.Timedelta(days=1)
        elif column.dtype.kind == "M":
            raise ValueError("it holds dates")
        elif column.dtype.kind not in "biuf":
            codes, keys = category_keys(column)
            return np.array([float(_TRUTH_VALUES.get(key, key or "nan")) for key in keys])[codes]
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    except (ValueError, TypeError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise ValueError(
            f"Column {column.name!r} should hold {kind}s, but: {cause}. Correct or blank the value."
        ) from None


def category_keys(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's index among the keys. A key is text, so that 1, 1.0 and "1" are one category."""
    codes, values = pd.factorize(column)
    return codes, [*map(_key, values.tolist()), ""]  # a missing value has the code −1


def plain_columns(frame: pd.DataFrame) -> dict[Any, np.ndarray]:
    """Give the columns as floats, times in UTC or text, which an encoding reads alike."""

    def plain(column: pd.Series) -> np.ndarray:
        kind = kind_of(column)
        if kind == "number":
            return as_numbers(column, kind).astype(np.float32 if is_narrow(column) else np.float64)
        if kind == "date":
            return np.asarray(pd.to_datetime(column, utc=True).dt.tz_localize(None), "M8[us]")
        return as_text(column)

    return {name: plain(column) for name, column in frame.items()}


def as_text(column: pd.Series) -> np.ndarray:
    """Each row's category key, or None if it is missing."""
    codes, keys = category_keys(column)
    return np.array([key or None for key in keys], object)[codes]


def is_narrow(column: pd.Series) -> bool:
    """Whether its type fits in float32."""
    return isinstance(column.dtype, np.dtype) and np.can_cast(column.dtype, np.float32)


def joined_frames(parts: Sequence[Any]) -> pd.DataFrame:
    """With the first part's columns, which the others have by name or else by place."""
    columns = list(parts[0].columns)

    def aligned(part: Any) -> pd.DataFrame:
        if not isinstance(part, pd.DataFrame):
            return pd.DataFrame(part, columns=columns).infer_objects()
        if list(part.columns) == columns or not (has_names(columns) and has_names(part.columns)):
            return part.set_axis(columns, axis=1)
        places = zip(columns, find_columns(columns, part.columns), strict=True)
        return pd.DataFrame({name: part.iloc[:, i] for name, i in places if i is not None})

    return pd.concat(list(map(aligned, parts)), ignore_index=True).infer_objects()


def _key(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = str(value).strip()
    if whole := _WHOLE.fullmatch(text):  # as pandas writes a column that has a gap
        return whole[1]
    return text.lower() if text.lower() in _TRUTH_VALUES else text
