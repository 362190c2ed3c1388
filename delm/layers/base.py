"""The base classes of layers: immutable row-wise functions made of arrays and JSON settings."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from math import prod
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt

from delm.maths.devices import Array, Device, Portable, namespace
from delm.maths.workspace import product


@dataclass(frozen=True, eq=False)
class Layer(Portable, ABC):
    """One step of a fitted model: a frozen dataclass of weight arrays and plain settings."""

    kind: ClassVar[str]  # its name in saved models
    # The saved fields, whose names are part of the file format. An array has a letter for each
    # axis, and axes with the same letter must have the same length. A setting has None.
    schema: ClassVar[dict[str, str | None]]

    @abstractmethod
    def __call__(self, X: Array) -> Array:
        """Transform X, which must be on the layer's device, into a new array."""

    def into(self, X: Array, out: Array) -> Array:
        """Transform X like `__call__`, using the buffer `out` for the result if the layer can."""
        return self(X)

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The numbers of input and output columns."""

    @property
    @abstractmethod
    def dtype(self) -> np.dtype:
        """The dtype of the output."""

    @property
    def flops(self) -> int:
        """The approximate number of floating-point operations to transform one row."""
        return 2 * sum(array.size for array in self.arrays().values())

    @property
    def widest(self) -> int:
        """The largest number of columns in the layer's input, output or intermediate results."""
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
        """Rebuild a layer from `stored()`. Raise `ValueError` if its arrays defy the schema."""
        lengths: dict[str, int] = {}
        for name, axes in cls.schema.items():
            array = stored.get(name)  # older files may lack a setting, which then has a default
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

    def select_units(self, units: np.ndarray) -> Self:
        """Return a copy of the layer that keeps only the output columns `units`."""
        raise ValueError(f"A {self.kind} layer has no units that could be left out.")

    def equals(self, other: "Layer") -> bool:
        return (
            self.kind == other.kind
            and self.settings() == other.settings()
            and all(map(np.array_equal, self.arrays().values(), other.arrays().values()))
        )

    def in_float64(self) -> Self:
        """Return a copy of the layer with its arrays converted to float64."""
        return self.in_precision(np.float64)

    def in_precision(self, dtype: npt.DTypeLike) -> Self:
        arrays: dict[str, Any] = {k: v.astype(dtype) for k, v in self.arrays().items()}
        return replace(self, **arrays)


class Learnable(Layer):
    """A layer that back-propagation can train.

    `learned` names its trainable arrays, in their order in a flat parameter vector. An "error" is a
    gradient of the loss. A result with a `name` lives in that `workspace` scratch buffer.
    """

    learned: ClassVar[tuple[str, ...]]

    @property
    def parameters(self) -> list[Array]:
        return [getattr(self, name) for name in self.learned]

    @property
    def size(self) -> int:
        return sum(prod(array.shape) for array in self.parameters)

    @property
    def row_values(self) -> int:
        """The number of activations that the layer computes for one row."""
        return self.shape[1]

    @property
    def matrix(self) -> Array:
        """The layer's weights as a 2-D matrix, with a column for each unit."""
        weights = self.parameters[0]
        return namespace(weights).reshape(weights, (-1, weights.shape[-1]))

    def at(self, flat: Array) -> Self:
        """Return a copy of the layer whose parameters are views of the start of `flat`."""
        views, stop = {}, 0
        for name, array in zip(self.learned, self.parameters, strict=True):
            start, stop = stop, stop + prod(array.shape)
            views[name] = namespace(flat).reshape(flat[start:stop], tuple(array.shape))
        return self.but(**views)

    @abstractmethod
    def forward(self, X: Array, name: str) -> tuple[Array, Any]:
        """Run the forward pass. Return the output, and the `memo` that `backward` needs."""

    @abstractmethod
    def backward(self, X: Array, memo: Any, error: Array, gradient: Self, name: str) -> Array:
        """Write the parameters' gradient to `gradient`, and return the pre-activations' one.

        `error` is the output's gradient. It is overwritten, as are the memo and the output.
        """

    def input_gradient(self, error: Array, transposed: Array, name: str) -> Array:
        """Return the input's gradient, from the pre-activations' and weights like `matrix.T`."""
        return product(name, error, transposed)


class NumPyLayer(Layer):
    """A layer that always computes in NumPy, even if the other layers are on a GPU."""

    def to(self, device: Device) -> Self:
        return self


class Extractor(NumPyLayer):
    """A frozen first layer that turns raw time series, text or images into numeric features."""

    # Whether the features should be cached, however large, rather than recomputed in each pass.
    is_costly: ClassVar[bool] = False

    @property
    @abstractmethod
    def takes(self) -> str:
        """The kind of input that the extractor takes: "series", "text", "files" or "arrays"."""

    @abstractmethod
    def check(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Raise `ValueError` if the extractor cannot take rows of this shape and dtype."""

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def embed_column(self, cells: np.ndarray) -> np.ndarray:
        """Extract features from a column of texts or image files. A missing value becomes ""."""
        import pandas as pd

        cells = np.where(pd.isna(cells), "", cells.astype(object))
        if self.takes != "text":
            return np.asarray(self(cells))
        if strays := [each for each in cells if not isinstance(each, str)]:
            raise ValueError(
                f"X holds {reprlib.repr(strays[0])}, which is not text. Convert it to a string."
            )
        # A lone surrogate, as left by a truncated emoji, cannot be encoded in UTF-8.
        texts = [each.encode(errors="replace").decode() for each in cells]
        return np.asarray(self(np.array(texts, object)))


Chain = tuple[Layer, ...]


def apply(layers: Sequence[Layer], X: Array) -> Array:
    """Pass X through the layers in order. The result is on the last layer's device."""
    for layer in layers:
        X = layer(layer.device.put(X))
    return X
