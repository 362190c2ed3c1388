"""The form of a model's input, and opening X to match it."""

from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from delm.engine.frames import Partitioned
from delm.engine.inputs import as_features, as_frame
from delm.engine.sequences import as_marked, as_padded

if TYPE_CHECKING:  # pandas is slow to import, and arrays do not need it
    from delm.engine.tables import Encoding


@dataclass(frozen=True)
class Intake:
    """`shape` is that of one of the user's rows, and `owner` is for messages."""

    owner: str
    shape: tuple[int, ...]
    encoding: "Encoding | None"
    takes_sequences: bool = False

    @classmethod
    def learn(cls, owner: str, X: Any, missing: str, takes_sequences: bool) -> tuple["Intake", Any]:
        """Also gives X, opened. A table takes a pass, and so does imputing an array."""
        if takes_sequences:
            return cls(owner, (X := as_padded(X)).shape[2:], None, True), as_marked(X)
        frame = as_frame(X)
        X = as_features(X) if frame is None else frame
        shape = X.shape[1:] if frame is None else (len(frame.columns),)
        if frame is None and missing != "impute":
            return cls(owner, tuple(shape), None), X
        from delm.training.encoding import learn_encoding

        rows = Partitioned(X)
        columns = list(range(prod(shape)) if frame is None else frame.columns)
        intake = cls(owner, tuple(shape), learn_encoding(rows, columns, missing != "raise"))
        return intake, intake._encoded(rows, None)

    @property
    def names(self) -> np.ndarray | None:
        columns = self.encoding.columns if self.encoding else []
        is_named = columns and all(isinstance(name, str) for name in columns)
        return np.array(columns, object) if is_named else None

    def open(self, X: Any, name: str = "X") -> Any:
        """New rows, compared with those of `fit`. Nothing lazy is read."""
        if self.takes_sequences:
            check_shape(self.owner, name, (X := as_padded(X, name)).shape[2:], self.shape)
            return as_marked(X)
        frame = as_frame(X)
        if self.encoding is None:
            X = as_features(X)
            check_shape(self.owner, name, X.shape[1:], self.shape)
            return X
        if frame is None:
            is_mixed = self.encoding.width != len(self.encoding.columns) or self.names is not None
            X = as_features(X, any_type=is_mixed)
            check_shape(self.owner, name, X.shape[1:], self.shape)
            return self._encoded(Partitioned(X), None)
        columns = list(frame.columns)
        if not all(
            any(isinstance(c, str) for c in both) for both in (columns, self.encoding.columns)
        ):
            check_shape(self.owner, name, (len(columns),), self.shape)
        return self._encoded(Partitioned(frame), columns)

    def _encoded(self, rows: Partitioned, columns: list[Any] | None) -> Any:
        assert self.encoding is not None
        encoding = replace(self.encoding)  # which has yet to report any unseen category
        encode = partial(encoding, positions=encoding.positions_in(columns))
        return rows.encoded(encode, encoding.width, np.dtype(encoding.dtype))


def by_name(names: np.ndarray) -> "Encoding":
    """For a model that was saved with the names of its columns, but no encoding."""
    from delm.engine.tables import Encoding, Feature

    return Encoding(list(names), [Feature(name, "number") for name in names], "float64", False)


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
