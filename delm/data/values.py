"""What a frame's column holds, and its values as numbers or as keys of categories."""

import re
from collections.abc import Sequence
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pandas as pd

from delm.data.labels import find_columns, has_names

Kind = Literal["number", "date", "category"]

_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
_WHOLE = re.compile(r"(-?\d+)\.0")
_ID_NAME = re.compile(
    r"(?i:(|.*[_ .-])(id|idx|uid)|index|key|#|n[ro°º]?\.?|num(ber)?|level_0|unnamed: \d+|\.\.\.\d+|"
    r"__index_level_\d+__|instant|(row|record|rec|case|obs|observation|sample|serial|sl|sr|s|seq|"
    r"sequence|line|entry|instance)[_ .-]*(|no|nr|num|number|index|idx|id|names?|#)\.?|)"
    r"|.*[a-z]I[dD]"
)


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


def to_pandas(table: Any) -> pd.DataFrame:
    """Convert an Arrow table. Integers beside a null stay so, since floats would round them."""
    import pyarrow as pa

    frame = table.to_pandas()
    exact = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count and column.type in exact and name in frame:
            frame[name] = column.to_pandas(types_mapper=exact.get).array
    return frame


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
