"""The convolutional layer (local receptive fields): convolution, activation and pooling."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from math import prod
from typing import ClassVar, Self

import numpy as np

from delm.layers.base import Learnable
from delm.maths.activations import ACTIVATIONS
from delm.maths.convolution import Patches
from delm.maths.convolution_block import ConvolutionBlock
from delm.maths.devices import Array, dtype_of
from delm.maths.images import Layout, Pair, n_windows, pool
from delm.maths.workspace import product


@dataclass(frozen=True, eq=False)
class Convolution(Learnable):
    """A layer that convolves flattened images, applies an activation, and pools.

    `filters` has the shape (height, width, channels, count), and `image` is the input's `Layout`.
    The output has its channels last. Pooled values are raised to `power`, keeping their sign. With
    a `contrast_floor`, each patch is first divided by sqrt(contrast_floor + its variance). Only
    layers made by `from_block` support back-propagation.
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
    learned: ClassVar = "filters", "bias"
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

    @property
    def _patches(self) -> Patches:
        return Patches(self.filter_size, self.padding, self.contrast_floor)

    @property
    def _weights(self) -> Array:
        xp = self.device.xp
        return xp.concat([xp.reshape(self.filters, (-1, self.n_filters)), self.bias[None, :]])

    def responses(self, X: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Yield (slice of X, patches, unpooled activations) for a few images at a time."""
        images, weights = Layout(*self.image).images(X), self._weights
        for rows, matrix in self._patches.matrices(images, self.dtype, self.n_filters):
            maps = product("maps", matrix, weights)
            ACTIVATIONS[self.activation].apply(maps)
            yield rows, matrix[:, :-1], maps

    def __call__(self, X: Array) -> Array:
        return self.into(X, self.device.empty((X.shape[0], self.shape[1]), self.dtype))

    def into(self, X: Array, out: Array) -> Array:
        xp, images = self.device.xp, Layout(*self.image).images(X)
        windows = self.pool_size, self.pool_stride, self.pool_padding
        g = ACTIVATIONS[self.activation]
        pools_first = self.pooling == "max" and g.is_monotonic  # same result, less work for g
        activate = ACTIVATIONS["identity"].apply if pools_first else g.apply
        for rows, maps in self._patches.convolve(images, self._weights, activate):
            pooled = xp.reshape(pool(maps, self.pooling, *windows), (-1, out.shape[1]))
            if pools_first:
                g.apply(pooled)
            if self.power != 1:
                pooled = xp.copysign(xp.abs(pooled) ** self.power, pooled)
            out[rows, :] = pooled
        return out

    @classmethod
    def from_block(cls, block: ConvolutionBlock, weights: np.ndarray, activation: str) -> Self:
        """Build a trainable max-pooling layer from a block and its weights (biases last)."""
        filters = weights[:-1].reshape(block.size, block.size, -1, block.n_filters)
        pooling = "max", block.window, block.window, (0, 0), 1.0
        padding = block.padding, block.padding
        return cls(filters, weights[-1], astuple(block.image), padding, activation, *pooling)

    @property
    def _block(self) -> ConvolutionBlock:
        return ConvolutionBlock(Layout(*self.image), self.n_filters, self.filter_size[0])

    @property
    def row_values(self) -> int:
        return prod(self.map_size) * self.n_filters

    def forward(self, X: Array, name: str) -> tuple[Array, tuple[Array, Array]]:
        pooled, winners = self._block.forward(X, self._weights, name)
        ACTIVATIONS[self.activation].apply(pooled)
        return pooled, (pooled, winners)

    def backward(
        self, X: Array, memo: tuple[Array, Array], error: Array, gradient: Self, name: str
    ) -> Array:
        (pooled, winners), block = memo, self._block
        ACTIVATIONS[self.activation].backpropagate(error, pooled)
        error = block.unpooled(error, winners, name)
        slopes = self.device.empty(block.shape, self.dtype)
        block.gradient(X, error, slopes)
        gradient.filters[...] = self.device.xp.reshape(slopes[:-1, :], tuple(self.filters.shape))
        gradient.bias[...] = slopes[-1, :]
        return error

    def input_gradient(self, error: Array, transposed: Array, name: str) -> Array:
        return self._block.input_gradient(error, transposed, name)
