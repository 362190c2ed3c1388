"""Record the form of a model's input during fit, and convert later inputs to match it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from delm.data.axis_names import AxisNames
from delm.data.extracted import extracted, with_extractors
from delm.data.inputs import as_features, as_frame, as_table_or_array, check_record_keys
from delm.data.kinds import column_names
from delm.data.lineage import stored_fields
from delm.data.sequences import as_marked, as_padded
from delm.input_types import ColumnName, Data, Json
from delm.layers import Extractor
from delm.tables.names import has_names

if TYPE_CHECKING:  # pandas is slow to import, and arrays do not need it
    from delm.tables.encoding import Encoding


@dataclass(frozen=True)
class InputSpec:
    """What a model knows of its input: the `shape` of a row, its names, and how to encode it.

    A table has an `encoding`, which holds its column names; an array may have `labels` instead.
    With an `extractor`, `shape` is that of the extracted features. `owner` names the estimator.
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
        stored: Json | None,
        summarised: Callable[..., object],
        **style: Any,
    ) -> tuple["InputSpec", Any]:
        """Learn the form of X. Return the spec, and X as an array of numbers.

        Encoding a table, or imputing an array, takes a pass over the data by `summarised`, unless a
        checkpoint has `stored` the encoding. `style` holds the options of `Style`.
        """
        if takes_sequences:
            X = as_padded(X)
            return cls(owner, X.shape[2:], None, takes_sequences=True), as_marked(X)
        frame = as_frame(X)
        names = column_names(X if frame is None else frame)
        labels = AxisNames.of(X) if frame is None else None
        X = as_features(X, any_type=names is not None) if frame is None else frame
        shape = X.shape[1:] if frame is None else (len(frame.columns),)
        if frame is None and missing != "impute" and X.dtype.kind in "biuf" + "O" * (not names):
            return cls(owner, tuple(shape), None, labels), X
        from delm.tables.encoding import Encoding
        from delm.tables.statistics import Style, learn_encoding

        columns = names or list(range(prod(shape)))
        if stored and stored["columns"] == columns:
            encoding = Encoding.restored(stored)
        else:
            options = Style(missing != "raise", **style)
            encoding = learn_encoding(partial(summarised, X), columns, options, stored_fields(X))
        input_spec = cls(owner, tuple(shape), encoding, None if names else labels)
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
        """Whether the first layer takes X's own columns, not sequences or extracted features."""
        return not (self.takes_sequences or self.extractor)

    @property
    def extractors(self) -> dict[ColumnName, Extractor]:
        """The layers that turn raw text, images or series into numbers, by input column.

        The key is None if one extractor takes the whole of X.
        """
        if self.extractor:
            return {None: self.extractor}
        return self.encoding.extractors if self.encoding else {}

    def with_extractor(self, column: ColumnName, layer: Extractor) -> "InputSpec":
        """Return a copy in which `layer` is the extractor of `column`."""
        if self.encoding is None:
            return replace(self, extractor=layer)
        own = self.encoding.features
        features = [replace(f, extractor=layer) if f.name == column else f for f in own]
        return replace(self, encoding=replace(self.encoding, features=features))

    def of_features(self) -> "InputSpec":
        """Return the spec for rows that have already been through the extractor, if any."""
        return InputSpec(self.owner, self.shape, None) if self.extractor else self

    def open(self, X: Any, name: str = "X", counts_first: bool = False) -> Any:
        """Check new rows against those seen during fit, and return them as an array of numbers.

        Lazy data is not read, except that `counts_first` counts the rows ahead of an extractor.
        """
        if self.extractor:
            X = as_table_or_array(X)
            X = self.labels.matched(X, name) if self.labels else X
            return extracted(self.extractor, X, counts_first)
        if self.takes_sequences:
            X = as_padded(X, name)
            check_shape(self.owner, name, X.shape[2:], self.shape)
            return as_marked(X)
        check_record_keys(X, self.features)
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
            X = as_features(X)
            check_shape(self.owner, name, X.shape[1:], self.shape)
            return X
        if frame is None:
            is_mixed = any(feature.kind != "number" for feature in self.encoding.features)
            X = as_features(X, any_type=is_mixed or self.names is not None)
        if not (columns and has_names(columns) and has_names(self.encoding.columns)):
            shape = X.shape[1:] if frame is None else (len(frame.columns),)
            check_shape(self.owner, name, shape, self.shape)
        return self._encoded(X if frame is None else frame, columns)

    def _encoded(self, rows: Data, columns: list[ColumnName] | None) -> Data:
        assert self.encoding is not None
        encoding = replace(self.encoding)  # a copy warns again about unseen categories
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
