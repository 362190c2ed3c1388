"""Locate the columns named by `offset`, `exposure` and `monotonic_cst` in an encoded row."""

from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from delm.data.input_spec import InputSpec
from delm.input_types import ColumnName
from delm.layers import Offset
from delm.tables.names import find_columns


def offset_layers(
    input_spec: InputSpec, width: int, offset: ColumnName, exposure: ColumnName
) -> tuple[Offset, ...]:
    """Return the layers that read the offset and the exposure from an encoded row."""
    named = {"offset": offset, "exposure": exposure}
    return tuple(
        Offset(width, _encoded_index(input_spec, column, parameter), parameter == "exposure")
        for parameter, column in named.items()
        if column is not None
    )


def constraints_of(input_spec: InputSpec, monotonic_cst: object) -> dict[ColumnName, int]:
    """Validate `monotonic_cst` (a dict or a list), and return ±1 for each constrained column."""
    given: Any = {} if monotonic_cst is None else monotonic_cst
    if not hasattr(given, "items"):  # neither a dict nor a pandas series
        columns = _columns(input_spec)
        if np.shape(given) != (len(columns),):
            raise ValueError(
                f"monotonic_cst must be a dict, or have an entry for each of the {len(columns)} "
                f"columns of X, but has the shape {np.shape(given)}."
            )
        given = dict(zip(columns, given, strict=True))
    if strays := [sign for _, sign in given.items() if sign not in (-1, 0, 1)]:
        raise ValueError(f"The values of monotonic_cst must be -1, 0 or 1, not {strays[0]!r}.")
    return {column: int(sign) for column, sign in given.items() if sign}


def signs_by_index(input_spec: InputSpec, constraints: dict[ColumnName, int]) -> dict[int, int]:
    """Return the monotonic constraints keyed by each column's index in an encoded row."""
    return {
        _encoded_index(input_spec, column, "monotonic_cst"): sign
        for column, sign in constraints.items()
    }


def _columns(input_spec: InputSpec) -> list[ColumnName]:
    if input_spec.encoding:
        return input_spec.encoding.columns
    return list(range(prod(input_spec.shape)) if input_spec.names is None else input_spec.names)


def _encoded_index(input_spec: InputSpec, column: ColumnName, parameter: str) -> int:
    """Return the index in an encoded row of the numeric column with this name or position in X."""
    columns = _columns(input_spec)
    (place,) = find_columns([column], columns)
    if place is None and isinstance(column, Integral) and 0 <= int(column) < len(columns):
        place = int(column)
    if place is None or not input_spec.has_columns:
        raise ValueError(
            f"{parameter} names {column!r}, and X has the columns {columns[:50]}, apart from "
            "any that are the target or the weights."
        )
    if input_spec.encoding is None:
        return place
    start = 0
    for feature in input_spec.encoding.features:
        if feature.name == columns[place] and feature.kind == "number":
            return start
        start += feature.width
    raise ValueError(
        f"{parameter} names {column!r}, which is no numeric feature. Give an ordered category or "
        "a date as numbers."
    )
