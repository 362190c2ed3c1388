"""The rows that a user passes to one call, and the columns of X that other arguments name."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from delm.data.columns import is_packed
from delm.data.coordinates import with_gaps
from delm.data.inputs import as_array, as_frame, as_sliceable, as_table_or_array, with_known_shape
from delm.data.kinds import (
    NamedArray,
    column_names,
    columns_at,
    is_data_array,
    is_dataset,
    is_frame,
    is_lazy,
    lengths_of,
    with_lengths,
)
from delm.tables.names import find_columns, find_named

_PARTS = "X", "y", "sample_weight", "cv"


@dataclass(frozen=True)
class Named:
    """An argument that names a column of X, or a list of them."""

    names: Any


@dataclass(frozen=True)
class Batch:
    """X, y, the weights and any folds, as the user gave them.

    If it is `held_out_by` "groups" or "order_by", `cv` has their values. A part that names columns
    of X is `Named` until `with_columns_taken`.
    """

    X: Any
    y: Any = None
    sample_weight: Any = None
    cv: Any = None
    held_out_by: str | None = None

    def __post_init__(self) -> None:
        for part in _PARTS[1:]:
            value, is_group = getattr(self, part), part == "cv" and self.held_out_by
            if (is_group and isinstance(value, str | Integral)) or _are_names(value, self.X):
                vars(self).update(_by_name(self.X, part, value))

    @classmethod
    def unlabelled(cls, X: Any, y: Any, sample_weight: Any = None) -> "Batch":
        """Ignore y, unless it names columns to leave out of X, or marks xarray's samples."""
        y = cls(X, y).y if is_dataset(X) else y
        if is_data_array(y):
            return cls(X, with_gaps(y).notnull(), sample_weight)
        return cls(X, y if _are_names(y, X) else None, sample_weight)

    @classmethod
    def of_validation(cls, X: Any, y: Any, sample_weight: Any) -> "Batch | None":
        return (
            None if X is None and y is None and sample_weight is None else cls(X, y, sample_weight)
        )

    def grouped(self, groups: Any, order_by: Any) -> "Batch":
        if groups is not None and order_by is not None:
            raise ValueError("Rows are held out by groups or by order_by, not by both.")
        if groups is not None:
            return replace(self, cv=groups, held_out_by="groups")
        return self if order_by is None else replace(self, cv=order_by, held_out_by="order_by")

    @property
    def parts(self) -> dict[str, Any]:
        """The parts that have a value for each row."""
        given = {name: getattr(self, name) for name in _PARTS}
        return {k: v for k, v in given.items() if not isinstance(v, Named | Integral | None)}

    def with_columns_taken(self, features: Collection[Any], keeps_groups: bool) -> "Batch":
        """Give each `Named` part its values. Its columns leave X, unless they are `features`."""
        named = {part: v.names for part in _PARTS if isinstance(v := getattr(self, part), Named)}
        if not named:
            return self
        X, values, leaving = as_table_or_array(self.X), {}, set[int]()
        for part, names in named.items():
            values[part], places = _columns_of(X, names, _argument(part, self.held_out_by))
            leaving.update(() if part == "cv" and keeps_groups else places)
        columns = column_names(X) or []
        leaving.difference_update(find_columns(list(features), columns))
        if leaving and columns:
            X = columns_at(X, [i for i in range(len(columns)) if i not in leaving])
        return replace(self, X=X, **values)

    def __len__(self) -> int:
        if as_frame(self.X) is not None:
            return len(self.X)
        X = with_known_shape(as_array(self.X))
        return int(X.shape[0]) if X.ndim else 0

    @property
    def width(self) -> int:
        frame = as_frame(self.X)
        return max(1, prod(as_array(self.X).shape[1:]) if frame is None else len(frame.columns))

    @property
    def is_lazy(self) -> bool:
        return any(map(is_lazy, self.parts.values()))


def _argument(part: str, held_out_by: str | None) -> str:
    return held_out_by if part == "cv" and held_out_by else part


def _are_names(value: Any, X: Any) -> bool:
    """Tell the name of a column, or a list of names, from a list of labels."""
    if not isinstance(value, list | tuple):
        return isinstance(value, str)
    columns = list(X.variables) if is_dataset(X) else column_names(X) or []
    if len(value) > len(columns) or not all(isinstance(each, str) for each in value):
        return False
    is_column = [name in columns for name in value]
    if len(set(value)) < len(value) or not any(is_column):
        return False
    if is_lazy(X) or is_dataset(X) or len(as_table_or_array(X)) != len(value):
        return True
    if all(is_column):
        raise ValueError(
            f"{list(value)} could name columns of X, or be a label for each of its rows. Pass the "
            "values themselves, as an array."
        )
    return False


def _by_name(X: Any, part: str, names: Any) -> dict[str, Any]:
    """Take a variable or a coordinate of xarray's at once, since y decides what the samples are."""
    is_one = not isinstance(names, list | tuple)
    if is_data_array(X) and is_one and names in X.coords:
        return {part: X[names]}
    if not is_dataset(X):
        return {part: Named(names)}
    found = find_named([names] if is_one else names, list(X.variables), part, "X")
    values = X[found[0]] if is_one else X[found].to_dataarray("target")
    leaving = [name for name in found if name in X.data_vars and part != "cv"]
    return {part: values, "X": X.drop_vars(leaving)}


def _columns_of(X: Any, names: Any, argument: str) -> tuple[Any, list[int]]:
    """Give the values that an argument names, and their places. A frame's index has none."""
    columns, is_one = (
        column_names(X) or list(range(np.shape(X)[1])),
        not isinstance(names, list | tuple),
    )
    if is_one and is_frame(X) and names not in columns and names == X.index.name:
        values = X.index.to_series()
        return with_lengths(values, lengths_of(X)) if is_lazy(X) else values, []
    texts = list(map(str, columns))
    found = find_named([str(names)] if is_one else names, texts, argument, "X")
    places = [texts.index(name) for name in found]
    if is_frame(X) or is_data_array(X) or isinstance(X, NamedArray):
        return columns_at(X, places[0] if is_one and not places[1:] else places), places
    return as_sliceable(X[:, places] if is_packed(X) else as_sliceable(X)[:, places])[:, 0], places
