"""Local receptive fields: convolution, an activation and pooling, in one sweep."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import ClassVar

import numpy as np

from delm.layers.base import Layer
from delm.maths.activations import ACTIVATIONS
from delm.maths.devices import Array, dtype_of
from delm.maths.images import Layout, Pair, n_windows, normalize_contrast, patches, pool
from delm.maths.workspace import product

# The maps of a few images stay in cache from the convolution to the pooling.
_CACHED_VALUES = 2**18


@dataclass(frozen=True, eq=False)
class Convolution(Layer):
    """`filters` has shape (height, width, channels, count). The output has its channels last.

    `image` is the input's `Layout`. Pooled values are raised to `power`, keeping their sign. With
    a `contrast_floor`, each patch is first divided by the root of that plus its own variance.
    """

    kind = "convolution"
    schema: ClassVar = {
        "image": None,
        "padding": None,
        "activation": None,
        "pooling": None,
        "pool_size": None,
        "pool_stride": None,
        "pool_padding": None,
        "power": None,
        "contrast_floor": None,
        "filters": "hwcu",
        "bias": "u",
    }
    filters: Array
    bias: Array
    image: tuple[int, int, int, bool]
    padding: Pair
    activation: str
    pooling: str
    pool_size: Pair
    pool_stride: Pair
    pool_padding: Pair
    power: float
    contrast_floor: float | None = None

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS or self.pooling not in ("sqrt", "mean", "max"):
            raise ValueError(f"Unknown activation or pooling: {self.activation}, {self.pooling}.")
        if self.filters.shape[2] != self.image[2]:
            raise ValueError("The filters and the images have different numbers of channels.")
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
    def n_filters(self) -> int:
        return int(self.filters.shape[3])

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
        return Layout(height, width, self.n_filters)

    @property
    def shape(self) -> tuple[int, int]:
        return Layout(*self.image).size, self.output.size

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.filters)

    @property
    def flops(self) -> int:
        return prod(self.map_size) * (2 * prod(self.filters.shape) + 100 * self.n_filters)

    def responses(self, X: Array, activates: bool = True) -> Iterator[tuple[slice, Array, Array]]:
        """For a few rows at a time: their patches, and each filter's activation at each."""
        xp, images = self.device.xp, Layout(*self.image).images(X)
        weights = xp.concat([xp.reshape(self.filters, (-1, self.n_filters)), self.bias[None, :]])
        values_per_image = prod(self.map_size) * max(weights.shape)
        step = max(1, self.device.block_size(_CACHED_VALUES) // values_per_image)
        for rows, matrix in patches(images, self.filter_size, self.padding, self.dtype, step):
            if self.contrast_floor is not None:
                normalize_contrast(matrix[:, :-1], self.contrast_floor)
            maps = product("maps", matrix, weights)
            if activates:
                ACTIVATIONS[self.activation].apply(maps)
            yield rows, matrix[:, :-1], maps

    def __call__(self, X: Array) -> Array:
        return self.into(X, self.device.empty((X.shape[0], self.shape[1]), self.dtype))

    def into(self, X: Array, out: Array) -> Array:
        xp, shape = self.device.xp, (-1, *self.map_size, self.n_filters)
        windows = self.pool_size, self.pool_stride, self.pool_padding
        g = ACTIVATIONS[self.activation]
        pools_first = self.pooling == "max" and g.is_monotonic  # which leaves g fewer values
        for rows, _, maps in self.responses(X, activates=not pools_first):
            pooled = pool(xp.reshape(maps, shape), self.pooling, *windows)
            if pools_first:
                g.apply(pooled)
            if self.power != 1:
                pooled = xp.copysign(xp.abs(pooled) ** self.power, pooled)
            out[rows, :] = xp.reshape(pooled, (-1, out.shape[1]))
        return out
