"""The forward and backward passes of a trainable convolution followed by max pooling."""

from dataclasses import dataclass
from itertools import product as every
from math import prod

from delm.maths.convolution import Patches
from delm.maths.devices import Array, cast, device_of, dtype_of, namespace
from delm.maths.images import Layout, Pair, n_windows, pool
from delm.maths.workspace import slices, temporary

_CACHED_VALUES = 2**18


@dataclass(frozen=True)
class ConvolutionBlock:
    """A convolution of padded images with square filters, followed by 2 × 2 max pooling.

    Its weights are a matrix with a column for each filter, and the biases as the last row. An
    "error" is the gradient of the loss. A result with a `name` lives in that `workspace` buffer.
    """

    image: Layout
    n_filters: int
    size: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.size**2 * self.image.channels + 1, self.n_filters

    @property
    def padding(self) -> int:
        return (self.size - 1) // 2

    @property
    def maps(self) -> Pair:
        height, width = (
            n_windows(n, self.size, 1, self.padding) for n in (self.image.height, self.image.width)
        )
        return height, width

    @property
    def window(self) -> Pair:
        return min(2, self.maps[0]), min(2, self.maps[1])

    @property
    def output(self) -> Layout:
        height, width = self.maps[0] // self.window[0], self.maps[1] // self.window[1]
        return Layout(height, width, self.n_filters)

    def forward(self, X: Array, weights: Array, name: str) -> tuple[Array, Array]:
        """Return the pooled output as flat rows, and the index of each window's maximum."""
        xp = namespace(X)
        device = device_of(X)
        dtype = dtype_of(weights)
        shape, corners = (X.shape[0], self.output.size), self._corners()
        pooled = temporary(name, shape, dtype, device)
        winners = temporary(f"{name} winners", shape, dtype, device)
        for rows, maps in self._patches(self.padding).convolve(self.image.images(X), weights):
            largest = pool(maps, "max", self.window, self.window, (0, 0))
            # Break ties, as on a flat background, in favour of the first position.
            place, is_open = xp.zeros_like(largest), True
            for corner in corners[:-1]:
                is_open = (maps[corner] != largest) & is_open
                place += cast(is_open, dtype)
            pooled[rows, :] = xp.reshape(largest, (-1, shape[1]))
            winners[rows, :] = xp.reshape(place, (-1, shape[1]))
        return pooled, winners

    def unpooled(self, error: Array, winners: Array, name: str) -> Array:
        """Back-propagate through max pooling: route each gradient to its window's maximum."""
        device, n_rows, corners = device_of(error), error.shape[0], self._corners()
        shape = n_rows * prod(self.maps), self.n_filters
        flat = temporary(name, shape, dtype_of(error), device)
        maps = device.xp.reshape(flat, (n_rows, *self.maps, self.n_filters))
        # If a side is odd, its last row or column lies in no pooling window.
        maps[:, self.window[0] * self.output.height :, ...] = 0.0
        maps[:, :, self.window[1] * self.output.width :, :] = 0.0
        step = max(1, device.block_size(_CACHED_VALUES) // (prod(self.maps) * self.n_filters))
        for rows in slices(n_rows, step):
            pooled, won = (self.output.images(each[rows, :]) for each in (error, winners))
            for place, corner in enumerate(corners):
                maps[rows, *corner[1:]] = pooled * cast(won == place, error.dtype)
        return device.xp.reshape(maps, shape)

    def gradient(self, X: Array, error: Array, out: Array) -> None:
        """Write the weights' gradient to `out`, given the feature maps' gradient `error`."""
        n_positions, out[...] = prod(self.maps), 0.0
        images, patches = self.image.images(X), self._patches(self.padding)
        for rows, matrix in patches.matrices(images, dtype_of(error), self.n_filters):
            out += matrix.T @ error[rows.start * n_positions : rows.stop * n_positions, :]

    def input_gradient(self, error: Array, transposed: Array, name: str) -> Array:
        """Back-propagate the feature maps' gradient to the images, via `weights[:-1].T`."""
        xp, channels = namespace(error), self.image.channels
        bank = xp.flip(xp.reshape(transposed, (self.n_filters, self.size**2, channels)), axis=1)
        bank = xp.reshape(xp.permute_dims(bank, (1, 0, 2)), (-1, channels))
        bank = xp.concat([bank, xp.zeros_like(bank[:1, :])])  # no bias
        maps = xp.reshape(error, (-1, *self.maps, self.n_filters))
        below = temporary(name, (maps.shape[0], self.image.size), dtype_of(error), device_of(error))
        for rows, images in self._patches(self.size - 1 - self.padding).convolve(maps, bank):
            below[rows, :] = xp.reshape(images, (-1, self.image.size))
        return below

    def _corners(self) -> list[tuple[slice, ...]]:
        """Return, for each position in a pooling window, the slices that select it in all."""
        (tall, wide), output = self.window, self.output
        return [
            (
                slice(None),
                slice(i, tall * output.height, tall),
                slice(j, wide * output.width, wide),
                slice(None),
            )
            for i, j in every(range(tall), range(wide))
        ]

    def _patches(self, padding: int) -> Patches:
        return Patches((self.size, self.size), (padding, padding))
