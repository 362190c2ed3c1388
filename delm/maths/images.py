"""Layouts, pooling and warping, for batches of shape (n, height, width, channels)."""

from dataclasses import dataclass
from functools import lru_cache, reduce
from math import prod

import numpy as np

from delm.maths.devices import Array, Device, device_of, dtype_of, namespace, overwrite

Pair = tuple[int, int]

_MOST_CHANNELS = 4  # channels="auto" takes the end axis of at most this length for the channels
EPSILON = 1e-12


@dataclass(frozen=True)
class Layout:
    """The shape and channel order of an image that is stored as one flat row."""

    height: int
    width: int
    channels: int
    channels_first: bool = False

    @classmethod
    def of(
        cls, row_shape: tuple[int, ...], stated: tuple[int, ...] | None, channels: str
    ) -> "Layout":
        """Infer the layout from a row's shape, the user's `image_shape` and `channels`.

        `stated` is `image_shape`, and `channels` is "first", "last" or "auto".
        """
        shape = row_shape
        if stated is not None:
            try:
                shape = np.empty(prod(row_shape), []).reshape(stated).shape
            except (ValueError, TypeError):
                shape = ()
            axes_agree = [n for n in shape if n > 1] == [n for n in row_shape if n > 1]
            if len(shape) not in (2, 3) or (len(row_shape) > 1 and not axes_agree):
                raise ValueError(
                    f"image_shape={stated} does not describe rows of shape {row_shape}. It is "
                    "(height, width), with any channels first or last."
                )
        if len(shape) == 2:
            return cls(shape[0], shape[1], 1)
        if len(shape) != 3:
            raise ValueError(
                f"Rows of shape {row_shape} are not images. Pass image_shape=(height, width), with "
                "any channels first or last."
            )
        if channels == "auto":
            if (shape[0] <= _MOST_CHANNELS) == (shape[2] <= _MOST_CHANNELS):
                raise ValueError(
                    f"In images of shape {shape}, the channels could be first or last. "
                    "Pass channels='first' or channels='last'."
                )
            channels = "first" if shape[0] <= _MOST_CHANNELS else "last"
        if channels == "first":
            return cls(shape[1], shape[2], shape[0], True)
        return cls(shape[0], shape[1], shape[2])

    @property
    def size(self) -> int:
        return self.height * self.width * self.channels

    def images(self, rows: Array) -> Array:
        """View flat rows as images of shape (n, height, width, channels)."""
        xp, n = namespace(rows), rows.shape[0]
        if self.channels_first:
            planes = xp.reshape(rows, (n, self.channels, self.height, self.width))
            return xp.permute_dims(planes, (0, 2, 3, 1))
        return xp.reshape(rows, (n, self.height, self.width, self.channels))

    def rows(self, images: np.ndarray) -> np.ndarray:
        images = images.transpose(0, 3, 1, 2) if self.channels_first else images
        return images.reshape(len(images), self.size)


def n_windows(length: int, size: int, stride: int, padding: int) -> int:
    return (length + 2 * padding - size) // stride + 1


def pool(maps: Array, kind: str, size: Pair, stride: Pair, padding: Pair) -> Array:
    """Apply "max", "mean" or "sqrt" (L2) pooling to feature maps, which may be overwritten.

    Padding counts as zeros, except in max pooling, which ignores it.
    """
    if kind == "sqrt":
        overwrite(maps, "square")
    for axis, window in enumerate(zip(size, stride, padding, strict=True), 1):
        maps = (_window_maxima if kind == "max" else _sums)(maps, axis, *window)
    if kind == "mean":
        maps /= prod(size)
    elif kind == "sqrt":
        maps += EPSILON
        overwrite(maps, "sqrt")
    return maps


def window_sums(planes: Array, size: Pair) -> Array:
    """Return the sum of every sliding window of `size` in `planes`, of shape (n, h, w)."""
    dtype, device = dtype_of(planes), device_of(planes)
    down, across = (_band(planes.shape[1 + i], size[i], 1, 0, dtype, device) for i in (0, 1))
    return down @ planes @ across.T


def _sums(maps: Array, axis: int, size: int, stride: int, padding: int) -> Array:
    """Sum sliding windows along one axis by a banded matrix product, which beats adding slices."""
    before, length, after = maps.shape[:axis], maps.shape[axis], maps.shape[axis + 1 :]
    device = device_of(maps)
    band = _band(length, size, stride, padding, dtype_of(maps), device)
    sums = band @ device.xp.reshape(maps, (*before, length, -1))
    return device.xp.reshape(sums, (*before, band.shape[0], *after))


@lru_cache(16)
def _band(
    length: int, size: int, stride: int, padding: int, dtype: np.dtype, device: Device
) -> Array:
    starts = stride * np.arange(n_windows(length, size, stride, padding)) - padding
    offsets = np.arange(length) - starts[:, None]
    return device.put(((offsets >= 0) & (offsets < size)).astype(dtype))


def _window_maxima(maps: Array, axis: int, size: int, stride: int, padding: int) -> Array:
    device = device_of(maps)
    if padding:
        shape = (*maps.shape[:axis], padding, *maps.shape[axis + 1 :])
        edge = device.zeros(shape, maps.dtype) - np.inf
        maps = device.xp.concat([edge, maps, edge], axis=axis)
    span = maps.shape[axis] - size + 1
    before = (slice(None),) * axis
    shifted = (maps[*before, i : i + span : stride, ...] for i in range(size))
    return reduce(device.xp.maximum, shifted)


def warp(
    images: np.ndarray, shifts: np.ndarray, angles: np.ndarray, flips: np.ndarray
) -> np.ndarray:
    """Flip, rotate (about the centre) and shift (down and right) each image by its own amounts.

    Interpolation is bilinear, and pixels from outside the image repeat the nearest edge.
    """
    n, height, width, channels = images.shape
    middle = np.array([height - 1, width - 1], np.float32) / 2
    offsets = (shifts + middle).astype(np.float32)[:, :, None, None]
    y = np.arange(height, dtype=np.float32)[:, None] - offsets[:, 0]
    x = np.arange(width, dtype=np.float32) - offsets[:, 1]
    cos, sin = (f(angles).astype(np.float32)[:, None, None] for f in (np.cos, np.sin))
    mirror = np.where(flips, -1, 1).astype(np.float32)[:, None, None]
    y, x = cos * y + sin * x + middle[0], mirror * (cos * x - sin * y) + middle[1]
    y, x = y.clip(0, height - 1), x.clip(0, width - 1)

    top, left = np.floor(y), np.floor(x)
    down, right = (y - top)[..., None], (x - left)[..., None]
    # One more row and column, which get no weight, keep every index within bounds.
    flat = np.pad(images, [(0, 0), (0, 1), (0, 1), (0, 0)]).reshape(-1, channels)
    corner = (top.astype(np.intp) + (height + 1) * np.arange(n)[:, None, None]) * (width + 1)
    corner += left.astype(np.intp)

    def along_row(index: np.ndarray) -> np.ndarray:
        return (1 - right) * flat.take(index, axis=0) + right * flat.take(index + 1, axis=0)

    return (1 - down) * along_row(corner) + down * along_row(corner + width + 1)
