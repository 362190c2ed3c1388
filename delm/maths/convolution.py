"""Convolution as matrix products, for batches of shape (n, height, width, channels)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from delm.maths.devices import HOST, Array, cast, device_of, dtype_of, namespace
from delm.maths.images import Pair, n_windows, window_sums
from delm.maths.workspace import product, slices, temporary

# Sized so that a few images' feature maps stay in the CPU cache from convolution to pooling.
_CACHED_VALUES = 2**18
# With more filters, copying whole patches costs little, and one large product beats many small.
_MOST_FILTERS_FOR_STRIPS = 100


@dataclass(frozen=True)
class Patches:
    """Extracts the image patches under a filter of a given size, and convolves with them.

    With a `contrast_floor`, each patch is divided by sqrt(contrast_floor + the patch's variance).
    """

    size: Pair
    padding: Pair
    contrast_floor: float | None = None

    def matrices(
        self, images: Array, dtype: np.dtype, n_filters: int
    ) -> Iterator[tuple[slice, Array]]:
        """Yield (slice of images, im2col matrix) pairs. Each matrix overwrites the last.

        A matrix has one patch in each row, in the order (dy, dx, channel), then a 1 for the bias.
        """
        device, maps, channels = device_of(images), self._map_size(images), images.shape[3]
        xp, length = device.xp, prod(self.size) * channels
        # Copy along whichever run of memory is the longer: an image's rows, or a patch's.
        is_by_rows = maps[1] > self.size[1] * channels
        for rows, padded in self._padded(images, dtype, max(length, n_filters), is_by_rows):
            shape = padded.shape[0] * prod(maps), length + 1
            matrix = temporary("patches", shape[::-1] if is_by_rows else shape, dtype, device)
            matrix = matrix.T if is_by_rows else matrix
            target = xp.reshape(matrix[:, :-1], (-1, *maps, *self.size, channels))
            target[...] = device.windows(padded, self.size)
            matrix[:, -1] = 1.0
            if self.contrast_floor is not None:
                matrix[:, :-1] *= xp.reshape(1 / self._contrasts(padded), (-1, 1))
            yield rows, matrix

    def convolve(
        self, images: Array, weights: Array, activate: Callable[[Array], object] = lambda _: None
    ) -> Iterator[tuple[slice, Array]]:
        """Yield (slice of images, feature maps) pairs. Each set of maps overwrites the last.

        `weights` has a column for each filter, and the biases as its last row.
        """
        shape = (-1, *self._map_size(images), weights.shape[1])
        if isinstance(images, np.ndarray) and weights.shape[1] <= _MOST_FILTERS_FOR_STRIPS:
            for rows, maps in self._by_strips(images, weights):
                activate(maps)
                yield rows, maps.reshape(shape[1], -1, *shape[2:]).swapaxes(0, 1)
            return
        for rows, matrix in self.matrices(images, dtype_of(weights), weights.shape[1]):
            maps = product("maps", matrix, weights)
            activate(maps)
            yield rows, namespace(maps).reshape(maps, shape)

    def _by_strips(
        self, images: np.ndarray, weights: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Convolve with less copying than im2col: vertically overlapping patches share rows.

        This is Cho and Brand's lowering (2017). The feature maps have a row for each (y, image, x).
        """
        (height, width), (tall, wide) = self._map_size(images), self.size
        dtype, n_filters, length = weights.dtype, weights.shape[1], wide * images.shape[3] + 1
        bank = np.zeros((tall, length, n_filters), dtype)
        bank[:, :-1], bank[0, -1] = weights[:-1].reshape(tall, -1, n_filters), weights[-1]
        for rows, padded in self._padded(images, dtype, max(length, n_filters), True):
            n, n_lines = padded.shape[:2]
            strips = temporary("patches", (n_lines * length, n * width), dtype)
            lines = strips.reshape(n_lines, length, n, width)
            cut = HOST.windows(padded, (1, wide))[:, :, :, 0].transpose(1, 3, 4, 0, 2)
            lines[:, :-1].reshape(cut.shape)[...] = cut
            lines[:, -1] = 1
            if self.contrast_floor is not None:  # scale the bias up to cancel the division below
                lines[:height, -1] = contrasts = self._contrasts(padded).swapaxes(0, 1)
            strides = lines.strides[0], *strips.T.strides
            patches = as_strided(strips, (height, n * width, tall * length), strides)
            maps = temporary("maps", (height * n * width, n_filters), dtype)
            np.matmul(patches, bank.reshape(-1, n_filters), out=maps.reshape(height, -1, n_filters))
            if self.contrast_floor is not None:
                maps *= 1 / contrasts.reshape(-1, 1)
            yield rows, maps

    def _map_size(self, images: Array) -> Pair:
        height, width = map(n_windows, images.shape[1:3], self.size, (1, 1), self.padding)
        return height, width

    def _padded(
        self, images: Array, dtype: np.dtype, depth: int, is_planar: bool
    ) -> Iterator[tuple[slice, Array]]:
        """Yield zero-padded images in batches that fit the cache at `depth` values a pixel."""
        device, (n_images, height, width, channels) = device_of(images), images.shape
        step = max(1, device.block_size(_CACHED_VALUES) // (prod(self._map_size(images)) * depth))
        (top, left), n = self.padding, min(step, n_images)
        sides = height + 2 * top, width + 2 * left
        if is_planar:
            frame = device.xp.permute_dims(device.zeros((n, channels, *sides), dtype), (0, 2, 3, 1))
        else:
            frame = device.zeros((n, *sides, channels), dtype)
        for rows in slices(n_images, step):
            padded = frame[: rows.stop - rows.start, ...]
            padded[:, top : top + height, left : left + width, :] = cast(images[rows, ...], dtype)
            yield rows, padded

    def _contrasts(self, images: Array) -> Array:
        """Return sqrt(variance + contrast_floor) of each patch, without copying the patches."""
        xp, n = namespace(images), images.shape[0]
        planes = xp.concat([xp.mean(each, axis=3) for each in (images, images * images)])
        means = window_sums(planes, self.size) / prod(self.size)
        return xp.sqrt(xp.abs(means[n:, ...] - means[:n, ...] ** 2) + self.contrast_floor)
