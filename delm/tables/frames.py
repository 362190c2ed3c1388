"""Convert pandas columns to Arrow arrays, to floats, and to normalised category strings."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from delm.input_types import ColumnName
from delm.tables.names import find_columns, has_names
from delm.tables.parsing import TRUTHS, ParseError
from delm.tables.schema import Field, kind_of

_WHOLE = re.compile(r"(-?\d+)\.0")
_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "timedelta"}
_TIMES = {"date", "datetime", "datetime64"}


def to_arrow(column: pd.Series) -> pa.Array:
    """Convert a pandas column to Arrow. Objects become text, unless all are numbers or times."""
    dtype = column.dtype
    if isinstance(dtype, pd.SparseDtype):
        return to_arrow(column.sparse.to_dense())
    if isinstance(dtype, pd.PeriodDtype):
        return to_arrow(column.dt.to_timestamp())
    if isinstance(dtype, pd.CategoricalDtype | pd.IntervalDtype):
        codes, keys = category_keys(column)
        return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), keys)
    inferred = pd.api.types.infer_dtype(column) if dtype == np.dtype(object) else ""
    if dtype.kind == "c" or inferred == "complex":
        raise ValueError(f"Complex data not supported. Split column {column.name!r} in two.")
    if inferred in _TIMES:
        zones = {getattr(time, "tzinfo", None) for time in column.dropna()}
        if len(zones) > 1:
            inferred = "datetime" if len({str(zone) for zone in zones}) == 1 else "mixed"
    if inferred in ("decimal", "mixed-integer-float"):
        column = column.astype("Float64")
    elif inferred == "integer" and max(column.dropna(), default=0) >= 2**63:
        column = column.astype("UInt64")
    elif inferred in _TIMES:
        column = pd.to_datetime(column)
    elif inferred and inferred not in {"string", "empty", *_NUMBERS}:
        if any(isinstance(value, list | dict | np.ndarray) for value in column):
            raise _nested(column.name)
        column = column.map(str, na_action="ignore")
    values = pa.array(column, from_pandas=True)
    if pa.types.is_nested(values.type):
        raise _nested(column.name)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _nested(name: ColumnName) -> ValueError:
    return ValueError(
        f"Column {name!r} holds lists or records. Give each of their entries a column, or drop it."
    )


def to_pandas(table: pa.Table) -> pd.DataFrame:
    """Convert an Arrow table to pandas, keeping int64 with nulls exact rather than as floats."""
    frame = table.to_pandas()
    exact = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count and column.type in exact and name in frame:
            frame[name] = column.to_pandas(types_mapper=exact.get).array
    return frame


def as_numbers(column: pd.Series, field: Field) -> np.ndarray:
    """Convert a column to float64, with NaN if missing, and dates and durations counted in days."""
    if column.dtype.kind in "biuf" and field.kind == "number":
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    try:
        values = field.cast(to_arrow(column))
    except ParseError as stray:
        remedy = "Write it as 2030-05-17" if field.kind == "date" else "Correct it"
        reason = stray.reason or (
            f"cannot be read as one. {remedy} or blank it, or if the column holds categories, "
            "fit on it with the dtype 'category'"
        )
        raise ValueError(
            f"Column {column.name!r} should hold {field.kind}s, but {column.iloc[stray.index]!r}, "
            f"in the row {column.index[stray.index]}, {reason}."
        ) from None
    if field.kind == "number":
        return np.asarray(values.cast(pa.float64(), safe=False).fill_null(np.nan))
    moments = values.cast(pa.timestamp("us")).to_numpy(zero_copy_only=False)
    return np.asarray((moments - np.datetime64(0, "us")) / np.timedelta64(1, "D"))


def category_keys(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Factorise a column into codes and keys. Keys are text, so 1, 1.0 and "1" share a key."""
    try:
        codes, values = pd.factorize(column)
    except (TypeError, pa.ArrowException):
        raise _nested(column.name) from None
    return codes, [*map(category_key, values.tolist()), ""]  # a missing value has the code −1


def category_key(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = str(value).strip()
    if not text.isascii():
        return unicodedata.normalize("NFC", text.replace("\xa0", " "))
    if whole := _WHOLE.fullmatch(text):  # pandas writes 1 as "1.0" in a column with NaN
        return whole[1]
    return text.lower() if text.lower() in TRUTHS else text


def joined_frames(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate tables, matching the first one's columns by name, or else by position."""
    columns = list(parts[0].columns)

    def aligned(part: pd.DataFrame | np.ndarray) -> pd.DataFrame:
        if not isinstance(part, pd.DataFrame):
            return pd.DataFrame(part, columns=columns).infer_objects()
        if list(part.columns) == columns or not (has_names(columns) and has_names(part.columns)):
            return part.set_axis(columns, axis=1)
        places = zip(columns, find_columns(columns, part.columns), strict=True)
        return pd.DataFrame({name: part.iloc[:, i] for name, i in places if i is not None})

    def with_floats(part: pd.DataFrame) -> pd.DataFrame:
        """Cast durations and booleans to floats, or concatenating with numbers would box them."""
        names = [
            k
            for k, v in part.items()
            if kind_of(to_arrow(v).type) == "number" and v.dtype.kind not in "iuf"
        ]
        part = part.copy(deep=False)
        for name in names:
            part[name] = as_numbers(part[name], Field("number"))
        return part

    alike = list(map(aligned, parts))
    if len({tuple(part.dtypes) for part in alike}) > 1:
        alike = list(map(with_floats, alike))
    joined = pd.concat(alike, ignore_index=True).infer_objects()
    return joined.astype(dict.fromkeys(parts[0].select_dtypes("category"), "category"))
