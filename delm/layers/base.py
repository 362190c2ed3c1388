"""What every layer is: an immutable map from rows to rows, made of arrays and JSON settings."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from math import prod
from typing import Any, ClassVar, Self

import numpy as np

from delm.maths.devices import Array, Device, Portable, namespace
from delm.maths.workspace import product


@dataclass(frozen=True, eq=False)
class Layer(Portable, ABC):
    """Subclasses are dataclasses. Their array fields are weights; the others are settings."""

    kind: ClassVar[str]  # its name in saved models
    # Its stored fields, which are released names. An array's axes are letters, and equal letters
    # have equal lengths. A setting has None.
    schema: ClassVar[dict[str, str | None]]

    @abstractmethod
    def __call__(self, X: Array) -> Array:
        """Map rows on its own device to a new array, leaving X as it is."""

    def into(self, X: Array, out: Array) -> Array:
        """The same, but free to put the result in `out`."""
        return self(X)

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The widths of the input and the output."""

    @property
    @abstractmethod
    def dtype(self) -> np.dtype:
        """The dtype of the output."""

    @property
    def flops(self) -> int:
        """The arithmetic for one row."""
        return 2 * sum(array.size for array in self.arrays().values())

    @property
    def widest(self) -> int:
        """The most columns that a row has on its way through."""
        return max(self.shape)

    def arrays(self) -> dict[str, np.ndarray]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    def settings(self) -> dict[str, Any]:
        arrays = self.arrays()
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in arrays}
        return {name: value for name, value in values.items() if value is not None}

    def stored(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in self.schema if getattr(self, name) is not None
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        """Rebuild a layer. Raises `ValueError` if its arrays do not fit each other."""
        lengths: dict[str, int] = {}
        for name, axes in cls.schema.items():
            array = stored.get(name)  # a setting that came later has a default
            if axes is not None and not (
                isinstance(array, np.ndarray)
                and array.dtype.kind == "f"
                and array.ndim == len(axes)
                and all(
                    lengths.setdefault(a, n) == n for a, n in zip(axes, array.shape, strict=True)
                )
            ):
                raise ValueError(f"the {name} of a {cls.kind} layer has the wrong shape or type")
        return cls(**stored)

    def of_units(self, units: np.ndarray) -> Self:
        """The layer that gives only those columns."""
        raise ValueError(f"A {self.kind} layer has no units that could be left out.")

    def equals(self, other: "Layer") -> bool:
        return (
            self.kind == other.kind
            and self.settings() == other.settings()
            and all(map(np.array_equal, self.arrays().values(), other.arrays().values()))
        )

    def in_float64(self) -> Self:
        """The same function, computed in float64."""
        return self.in_precision(np.float64)

    def in_precision(self, dtype: Any) -> Self:
        arrays: dict[str, Any] = {k: v.astype(dtype) for k, v in self.arrays().items()}
        return replace(self, **arrays)


class Learnable(Layer):
    """A layer whose `learned` arrays can follow a gradient. They lie in that order when flat."""

    learned: ClassVar[tuple[str, ...]]

    @property
    def parameters(self) -> list[Array]:
        return [getattr(self, name) for name in self.learned]

    @property
    def size(self) -> int:
        return sum(prod(array.shape) for array in self.parameters)

    @property
    def row_values(self) -> int:
        """The activations that it computes for one row."""
        return self.shape[1]

    @property
    def matrix(self) -> Array:
        """Its weights, with a column for each unit."""
        weights = self.parameters[0]
        return namespace(weights).reshape(weights, (-1, weights.shape[-1]))

    def at(self, flat: Array) -> Self:
        """Give the layer whose parameters are views of the first of these values."""
        views, stop = {}, 0
        for name, array in zip(self.learned, self.parameters, strict=True):
            start, stop = stop, stop + prod(array.shape)
            views[name] = namespace(flat).reshape(flat[start:stop], tuple(array.shape))
        return self.but(**views)

    @abstractmethod
    def forward(self, X: Array, name: str) -> tuple[Array, Any]:
        """Give the output and a memo for `backward`, valid until this thread next uses `name`."""

    @abstractmethod
    def backward(self, X: Array, memo: Any, error: Array, gradient: Self, name: str) -> Array:
        """Fill `gradient`, and turn the output's error into that of the pre-activations.

        The memo, the output and its error are destroyed.
        """

    def sent_back(self, error: Array, transposed: Array, name: str) -> Array:
        """Send the pre-activations' error to the input, through weights like `matrix.T`."""
        return product(name, error, transposed)


class NumPyLayer(Layer):
    """A layer that computes in NumPy, whatever the device of those around it."""

    def to(self, device: Device) -> Self:
        return self


class Extractor(NumPyLayer):
    """A frozen first layer, whose input is series, text or images just as the user has them."""

    # Whether its output is worth storing, however large, so that no pass computes it again.
    is_costly: ClassVar[bool] = False

    @property
    @abstractmethod
    def takes(self) -> str:
        """The kind of its input: "series", "text", "files" of images, or "arrays"."""

    @abstractmethod
    def check(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Raise `ValueError` if it cannot take rows of this shape and type."""

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def of_cells(self, cells: np.ndarray) -> np.ndarray:
        """Give the features of a column of texts or files, in which a missing value is empty."""
        import pandas as pd

        cells = np.where(pd.isna(cells), "", cells.astype(object))
        if self.takes != "text":
            return np.asarray(self(cells))
        if strays := [each for each in cells if not isinstance(each, str)]:
            raise ValueError(
                f"X holds {reprlib.repr(strays[0])}, which is no text. Convert it to a string."
            )
        # Half of a surrogate pair, as a cut emoji leaves it, has no UTF-8.
        texts = [each.encode(errors="replace").decode() for each in cells]
        return np.asarray(self(np.array(texts, object)))


Chain = tuple[Layer, ...]


def apply(layers: Sequence[Layer], X: Array) -> Array:
    """Map rows through layers. The result is on the last one's device."""
    for layer in layers:
        X = layer(layer.device.put(X))
    return X
