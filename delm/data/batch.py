"""The data arguments of one call (X, y, weights, groups), some of which may name columns of X."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from delm.data.columns import is_packed
from delm.data.coordinates import mask_fill_values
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
from delm.input_types import ColumnName, Data
from delm.tables.names import find_columns, find_named

_PARTS = "X", "y", "sample_weight", "cv"


@dataclass(frozen=True)
class Named:
    """Marks an argument, such as y="price", that names one or more columns of X."""

    names: Any


@dataclass(frozen=True)
class Batch:
    """The data arguments of one call such as `fit`, as the user passed them.

    `cv` has a value for each row: its fold, or its `groups` or `order_by` if `held_out_by` names
    one of those. An argument that names columns of X is wrapped in `Named` until
    `with_columns_taken` extracts them.
    """

    X: Any
    y: Any = None
    sample_weight: Any = None
    cv: Any = None
    held_out_by: str | None = None

    def __post_init__(self) -> None:
        for part in _PARTS[1:]:
            value, is_group = getattr(self, part), part == "cv" and self.held_out_by
            if (is_group and isinstance(value, str | Integral)) or _are_column_names(value, self.X):
                vars(self).update(_resolve_names(self.X, part, value))

    @classmethod
    def unlabelled(cls, X: Data, y: Data | None, sample_weight: Data | None = None) -> "Batch":
        """Build a batch for an unsupervised fit, using y only to drop columns or xarray samples."""
        y = cls(X, y).y if is_dataset(X) else y
        if is_data_array(y):
            return cls(X, mask_fill_values(y).notnull(), sample_weight)
        return cls(X, y if _are_column_names(y, X) else None, sample_weight)

    @classmethod
    def of_validation(
        cls, X: Data | None, y: Data | None, sample_weight: Data | None
    ) -> "Batch | None":
        is_absent = X is None and y is None and sample_weight is None
        return None if is_absent else cls(X, y, sample_weight)

    def grouped(self, groups: Data | None, order_by: Data | None) -> "Batch":
        if groups is not None and order_by is not None:
            raise ValueError("Rows are held out by groups or by order_by, not by both.")
        if groups is not None:
            return replace(self, cv=groups, held_out_by="groups")
        return self if order_by is None else replace(self, cv=order_by, held_out_by="order_by")

    @property
    def parts(self) -> dict[str, Any]:
        """The arguments that hold one value per row, keyed by name."""
        given = {name: getattr(self, name) for name in _PARTS}
        return {k: v for k, v in given.items() if not isinstance(v, Named | Integral | None)}

    def with_columns_taken(self, features: Collection[ColumnName], keeps_groups: bool) -> "Batch":
        """Replace each `Named` argument by its values, and drop those columns from X.

        A column stays in X if it is one of `features`, or is `cv` and `keeps_groups` is set.
        """
        named = {part: v.names for part, v in vars(self).items() if isinstance(v, Named)}
        if not named:
            return self
        X, values, leaving = as_table_or_array(self.X), {}, set[int]()
        for part, names in named.items():
            argument = self.held_out_by if part == "cv" and self.held_out_by else part
            values[part], places = _named_columns(X, names, argument)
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


def _are_column_names(value: object, X: Data) -> bool:
    """Check whether `value` names columns of X, as opposed to being a list of labels."""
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


def _resolve_names(X: Any, part: str, names: Any) -> dict[str, Any]:
    """Return the `Batch` fields to update when the argument `part` names columns of X.

    xarray variables and coordinates are extracted at once, since y decides what the samples are.
    """
    is_one = not isinstance(names, list | tuple)
    if is_data_array(X) and is_one and names in X.coords:
        return {part: X[names]}
    if not is_dataset(X):
        return {part: Named(names)}
    variables: list = list(X.variables)
    found = find_named([names] if is_one else names, variables, part, "X")
    values = X[found[0]] if is_one else X[found].to_dataarray("target")
    leaving = [name for name in found if name in X.data_vars and part != "cv"]
    return {part: values, "X": X.drop_vars(leaving)}


def _named_columns(X: Any, names: Any, argument: str) -> tuple[Any, list[int]]:
    """Return the columns of X called `names`, and their positions (none for a frame's index)."""
    columns = column_names(X) or list(range(np.shape(X)[1]))
    is_one = not isinstance(names, list | tuple)
    if is_one and is_frame(X) and names not in columns and names == X.index.name:
        values = X.index.to_series()
        return with_lengths(values, lengths_of(X)) if is_lazy(X) else values, []
    texts = list(map(str, columns))
    found = find_named([str(names)] if is_one else names, texts, argument, "X")
    places = [texts.index(name) for name in found]
    if is_frame(X) or is_data_array(X) or isinstance(X, NamedArray):
        return columns_at(X, places[0] if is_one and not places[1:] else places), places
    return as_sliceable(X[:, places] if is_packed(X) else as_sliceable(X)[:, places])[:, 0], places
