"""Local receptive fields: convolution, an activation and pooling, in one sweep."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from delm.layers.base import Layer
from delm.maths.activations import ACTIVATIONS
from delm.maths.images import Layout, Pair, n_windows, patches, pool
from delm.maths.workspace import product

# The maps of a few images stay in cache from the convolution to the pooling.
_CACHED_VALUES = 2**18


@dataclass(frozen=True, eq=False)
class Convolution(Layer):
    """`filters` has shape (height, width, channels, count). The output has its channels last.

    `image` is the input's `Layout`. Pooled values are raised to `power`, keeping their sign.
    """

    kind = "convolution"
    filters: np.ndarray
    bias: np.ndarray
    image: tuple[int, int, int, bool]
    padding: Pair
    activation: str
    pooling: str
    pool_size: Pair
    pool_stride: Pair
    pool_padding: Pair
    power: float

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS or self.pooling not in ("sqrt", "mean", "max"):
            raise ValueError(f"Unknown activation or pooling: {self.activation}, {self.pooling}.")
        if min(self.map_size) < 1:
            raise ValueError(
                f"A filter of {self.filter_size} is larger than its input of {self.image[:2]}. "
                "Lower filter_size, or add padding."
            )
        if min(self.output.height, self.output.width) < 1:
            raise ValueError(
                f"A pooling window of {self.pool_size} is larger than its maps of {self.map_size}. "
                "Lower pool_size or filter_size, or add padding."
            )
        if any(map(int.__ge__, self.pool_padding, self.pool_size)):
            raise ValueError("pool_padding must be less than pool_size.")

    @property
    def filter_size(self) -> Pair:
        return self.filters.shape[0], self.filters.shape[1]

    @property
    def map_size(self) -> Pair:
        height, width = map(n_windows, self.image[:2], self.filter_size, (1, 1), self.padding)
        return height, width

    @property
    def output(self) -> Layout:
        windows = self.map_size, self.pool_size, self.pool_stride, self.pool_padding
        height, width = map(n_windows, *windows)
        return Layout(height, width, len(self.bias))

    @property
    def shape(self) -> tuple[int, int]:
        return Layout(*self.image).size, self.output.size

    @property
    def dtype(self) -> np.dtype:
        return self.filters.dtype

    @property
    def flops(self) -> int:
        return prod(self.map_size) * (2 * self.filters.size + 100 * len(self.bias))

    def responses(self, X: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """For a few rows at a time: their patches, and each filter's activation at each."""
        weights = np.vstack([self.filters.reshape(-1, len(self.bias)), self.bias])
        images, size = Layout(*self.image).images(X), self.filter_size
        step = max(1, _CACHED_VALUES // (prod(self.map_size) * max(weights.shape)))
        for rows in (slice(start, start + step) for start in range(0, len(X), step)):
            matrix = patches(images[rows], size, self.padding, self.dtype)
            maps = product("maps", matrix, weights)
            ACTIVATIONS[self.activation].apply(maps)
            yield rows, matrix[:, :-1], maps

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return self.into(X, np.empty((len(X), self.shape[1]), self.dtype))

    def into(self, X: np.ndarray, out: np.ndarray) -> np.ndarray:
        shape = (-1, *self.map_size, len(self.bias))
        windows = self.pool_size, self.pool_stride, self.pool_padding
        for rows, _, maps in self.responses(X):
            pooled = pool(maps.reshape(shape), self.pooling, *windows).reshape(-1, out.shape[1])
            out[rows] = (
                pooled if self.power == 1 else np.copysign(np.abs(pooled) ** self.power, pooled)
            )
        return out
