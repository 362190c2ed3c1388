"""The form of a model's input, and opening X to match it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from delm.data.axis_names import AxisNames
from delm.data.extracted import extracted, with_extractors
from delm.data.inputs import as_features, as_frame, as_table_or_array, require_keys
from delm.data.kinds import column_names
from delm.data.lineage import stored_fields
from delm.data.sequences import as_marked, as_padded
from delm.layers import Extractor
from delm.tables.names import has_names

if TYPE_CHECKING:  # pandas is slow to import, and arrays do not need it
    from delm.tables.encoding import Encoding


@dataclass(frozen=True)
class InputSpec:
    """`shape` is that of one of the user's rows, and `owner` is for messages.

    A table has an `encoding`, which knows its columns. An array may have `labels` instead.
    With an `extractor`, the rows that the model takes are its features, and `shape` is theirs.
    """

    owner: str
    shape: tuple[int, ...]
    encoding: "Encoding | None"
    labels: AxisNames | None = None
    takes_sequences: bool = False
    extractor: Extractor | None = None

    @classmethod
    def learn(
        cls,
        owner: str,
        X: Any,
        missing: str,
        takes_sequences: bool,
        stored: Any,
        summarised: Callable[..., Any],
        **style: Any,
    ) -> tuple["InputSpec", Any]:
        """Learn the form of X, and open it. A table takes a pass, as does imputing an array.

        A checkpoint's `stored` encoding spares that pass.
        """
        if takes_sequences:
            return cls(owner, (X := as_padded(X)).shape[2:], None, None, True), as_marked(X)
        X = X if (frame := as_frame(X)) is None else frame
        names = column_names(X)
        labels = AxisNames.of(X) if frame is None else None
        X = as_features(X, any_type=names is not None) if frame is None else frame
        shape = X.shape[1:] if frame is None else (len(frame.columns),)
        if frame is None and missing != "impute" and X.dtype.kind in "biuf" + "O" * (not names):
            return cls(owner, tuple(shape), None, labels), X
        from delm.tables.encoding import Encoding
        from delm.tables.statistics import Style, learn_encoding

        columns = names or list(range(prod(shape)))
        input_spec = cls(
            owner,
            tuple(shape),
            Encoding.restored(stored)
            if stored and stored["columns"] == columns
            else learn_encoding(
                partial(summarised, X),
                columns,
                Style(missing != "raise", **style),
                stored_fields(X),
            ),
            None if names else labels,
        )
        return input_spec, input_spec._encoded(X, None)

    @property
    def names(self) -> np.ndarray | None:
        columns = self.encoding.columns if self.encoding else self.labels and self.labels.columns
        is_named = columns and all(isinstance(name, str) for name in columns)
        return np.array(columns, object) if is_named else None

    @property
    def features(self) -> list[Any]:
        """The names of the columns that new rows must have."""
        if self.encoding:
            return [feature.name for feature in self.encoding.features]
        return [] if self.names is None else self.names.tolist()

    @property
    def has_columns(self) -> bool:
        """Whether the model's first layer takes the user's own columns."""
        return not (self.takes_sequences or self.extractor)

    @property
    def extractors(self) -> dict[Any, Extractor]:
        """The extractor of each column that has one, or under None that of all of X."""
        if self.extractor:
            return {None: self.extractor}
        return self.encoding.extractors if self.encoding else {}

    def with_extractor(self, column: Any, layer: Extractor) -> "InputSpec":
        """Replace one of the `extractors`."""
        if self.encoding is None:
            return replace(self, extractor=layer)
        own = self.encoding.features
        features = [replace(f, extractor=layer) if f.name == column else f for f in own]
        return replace(self, encoding=replace(self.encoding, features=features))

    def of_features(self) -> "InputSpec":
        """Give the input_spec of rows that are extracted already."""
        return InputSpec(self.owner, self.shape, None) if self.extractor else self

    def open(self, X: Any, name: str = "X", is_counted: bool = False) -> Any:
        """Open new rows, compared with those of `fit`.

        Nothing lazy is read, unless it `is_counted` to spare an extractor a pass.
        """
        if self.extractor:
            X = as_table_or_array(X)
            X = self.labels.matched(X, name) if self.labels else X
            return extracted(self.extractor, X, is_counted)
        if self.takes_sequences:
            check_shape(self.owner, name, (X := as_padded(X, name)).shape[2:], self.shape)
            return as_marked(X)
        require_keys(X, self.features)
        X = as_table_or_array(X)
        X = self.labels.matched(X, name) if self.labels else X
        frame, columns = as_frame(X), column_names(X)
        if self.encoding is None:
            if columns and len(columns) > 1 and has_names(columns) and not self.labels:
                warnings.warn(
                    f"{name} has feature names, but {self.owner} was fitted without feature "
                    "names, so its columns are taken in the order that they have.",
                    stacklevel=2,
                )
            check_shape(self.owner, name, (X := as_features(X)).shape[1:], self.shape)
            return X
        if frame is None:
            is_mixed = (
                any(feature.kind != "number" for feature in self.encoding.features)
                or self.names is not None
            )
            X = as_features(X, any_type=is_mixed)
        if not (columns and has_names(columns) and has_names(self.encoding.columns)):
            shape = X.shape[1:] if frame is None else (len(frame.columns),)
            check_shape(self.owner, name, shape, self.shape)
        return self._encoded(X if frame is None else frame, columns)

    def _encoded(self, rows: Any, columns: list[Any] | None) -> Any:
        assert self.encoding is not None
        encoding = replace(self.encoding)  # which has yet to report any unseen category
        encode = partial(encoding, positions=encoding.positions_in(columns))
        layers = list(encoding.extractors.values())
        return with_extractors(rows, encode, layers, encoding.width, np.dtype(encoding.dtype))


def check_shape(owner: str, name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    noun = "features" if name.startswith("X") else "targets"
    if prod(shape) != prod(expected):
        raise ValueError(
            f"{name} has {prod(shape)} {noun}, but {owner} is expecting "
            f"{prod(expected)} {noun} as input. Pass the columns that it was fitted on."
        )
    axes = [[size for size in sizes if size > 1] for sizes in (shape, expected)]
    if min(map(len, axes)) > 1 and axes[0] != axes[1]:
        raise ValueError(
            f"The rows of {name} have shape {shape}, but those at fit had shape {expected}. "
            "Transpose or reshape them to match."
        )
