"""The columns that parameters name: those that are monotone, and those of offsets."""

from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from delm.data.input_spec import InputSpec
from delm.layers import Offset
from delm.tables.names import find_columns


def offset_layers(
    input_spec: InputSpec, width: int, offset: Any, exposure: Any
) -> tuple[Offset, ...]:
    """Give the layers that read the offset and the exposure from an encoded row."""
    named = {"offset": offset, "exposure": exposure}
    return tuple(
        Offset(width, _place(input_spec, column, parameter), parameter == "exposure")
        for parameter, column in named.items()
        if column is not None
    )


def constraints_of(input_spec: InputSpec, monotonic_cst: Any) -> dict[Any, int]:
    """Give the direction of each column that has one, from a dict or an entry for each column."""
    given: Any = {} if monotonic_cst is None else monotonic_cst
    if not hasattr(given, "items"):  # as a dict and a pandas series have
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


def signs_by_place(input_spec: InputSpec, constraints: dict[Any, int]) -> dict[int, int]:
    """Give the directions by the columns' places in an encoded row."""
    return {
        _place(input_spec, column, "monotonic_cst"): sign for column, sign in constraints.items()
    }


def _columns(input_spec: InputSpec) -> list[Any]:
    if input_spec.encoding:
        return input_spec.encoding.columns
    return list(range(prod(input_spec.shape)) if input_spec.names is None else input_spec.names)


def _place(input_spec: InputSpec, column: Any, parameter: str) -> int:
    """Find a numeric column in an encoded row, by its name or else its position in X."""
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
