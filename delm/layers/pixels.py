"""Decoding, resizing, cropping and scaling an image for a pretrained network."""

import base64
import io
import os
import reprlib
from typing import TYPE_CHECKING, Any

import numpy as np

from delm.compat import needing

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

_BILINEAR = 2  # as Pillow and preprocessor_config.json number it


def as_image(value: object) -> "Picture":
    """Return an RGB Pillow image, given a pixel array, encoded bytes, a data URL or a path."""
    with needing("pillow", "Reading images"):
        from PIL import Image, ImageOps
    if isinstance(value, np.ndarray):
        pixels = np.ascontiguousarray(value[..., 0] if value.shape[2:] == (1,) else value)
        return Image.fromarray(pixels).convert("RGB")
    if not isinstance(value, bytes | str | os.PathLike):
        raise ValueError(f"X holds {reprlib.repr(value)}, which is not an image's bytes or path.")
    try:
        file = value
        if isinstance(value, str) and value.startswith("data:"):
            file = base64.b64decode(value.partition(",")[2])
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The image {reprlib.repr(value)} cannot be read: {error}. Correct it, or leave the "
            "value missing. On a cluster, every worker must reach the paths."
        ) from None


def prepared(image: "Picture", settings: dict[str, Any]) -> np.ndarray:
    """Resize, crop and normalise an image as preprocessor_config.json says, to (3, h, w)."""
    size = crop = image.height, image.width
    if settings.get("do_resize", True) and "size" in settings:
        wanted = settings["size"]
        size = crop = _height_and_width(wanted)
        if "crop_pct" in settings or (isinstance(wanted, dict) and "shortest_edge" in wanted):
            factor = size[0] / settings.get("crop_pct", 1) / min(image.size)
            size = int(factor * image.height + 1e-6), int(factor * image.width + 1e-6)
    if settings.get("do_center_crop"):
        crop = _height_and_width(settings.get("crop_size", crop))
    top, left = (size[0] - crop[0]) // 2, (size[1] - crop[1]) // 2
    image = image.resize(size[::-1], settings.get("resample", _BILINEAR))
    pixels = np.asarray(image.crop((left, top, left + crop[1], top + crop[0])), np.float32)
    if settings.get("do_rescale", True):
        pixels = pixels * settings.get("rescale_factor", 1 / 255)
    if settings.get("do_normalize", True) and "image_mean" in settings:
        pixels = (pixels - np.float32(settings["image_mean"])) / np.float32(settings["image_std"])
    return np.moveaxis(pixels, -1, 0)


def _height_and_width(size: Any) -> tuple[Any, ...]:
    if isinstance(size, dict):
        edge = size.get("shortest_edge", 0)
        return size.get("height", edge), size.get("width", edge)
    return (size, size) if isinstance(size, int) else tuple(size)
