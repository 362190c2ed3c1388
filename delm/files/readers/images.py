"""The reader of a folder of images that has a subfolder for each class."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from delm.compat import needing
from delm.files.readers.base import MOST_ROW_VALUES, PIECE_BYTES, File, Options, Piece

if TYPE_CHECKING:
    from PIL import Image

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_MAGIC = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|....ftyp(hei|avif)|P[1-6]\n", re.DOTALL
)
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_GREY_MODES = {"1", "L", "LA"}


def image_names(folder: File) -> list[str]:
    """Return the sorted relative paths of a folder's images, except hidden files and folders."""
    filesystem, root = folder.locate()
    found = filesystem.find(root, detail=True).items()
    names = [path.removeprefix(root).lstrip("/") for path, facts in found if facts["size"]]
    visible = [name for name in names if "/." not in f"/{name}" and "__MACOSX" not in name]
    # Check the content of only one file per suffix.
    examples = {os.path.splitext(name)[1].lower(): name for name in visible}
    suffixes = {
        suffix
        for suffix, name in examples.items()
        if suffix in _SUFFIXES or _MAGIC.match(filesystem.head(f"{root}/{name}", 16))
    }
    return sorted(name for name in visible if os.path.splitext(name)[1].lower() in suffixes)


def image_pieces(folder: File, options: Options) -> Iterator[Piece]:
    names = image_names(folder)
    labels = [name.partition("/")[0] for name in names if "/" in name]
    if 0 < len(labels) < len(names):
        stray = next(name for name in names if "/" not in name)
        raise ValueError(f"{stray} in {folder} is in no class's subfolder. Move it into one.")
    inner = Counter(b for _, b in {tuple(n.split("/")[:2]) for n in names if n.count("/") > 1})
    if len(shared := sorted(name for name, count in inner.items() if count > 1)) > 1:
        raise ValueError(
            f"The folders of {folder} each have the subfolders {shared[:5]}, so either could be "
            f"the classes. Pass the folder that holds the classes, such as {folder}/{labels[0]}."
        )
    files = [File(f"{folder.url}/{name}", folder.storage_options) for name in names]
    shape, is_deep = _common_shape(files, options)
    step = max(1, PIECE_BYTES // int(np.prod(shape)))
    for start in range(0, len(files), step):
        X = np.stack([_pixels(file, shape, is_deep) for file in files[start : start + step]])
        yield Piece(X, np.array(labels[start : start + step]) if labels else None)


def _common_shape(files: list[File], options: Options) -> tuple[tuple[int, ...], bool]:
    """Return the shape to give every image, and whether the pixels have more than 8 bits."""
    sizes, modes = {}, set()
    for file in files:
        with _opened(file) as image:
            is_turned = image.getexif().get(0x0112, 1) > 4  # these orientations swap the axes
            sizes[(_upright(image) if is_turned else image).size[::-1]] = file
            colours = "grey" if image.mode in _GREY_MODES else "colour"
            modes.add("deep" if image.mode[0] in "IF" else colours)
    if "deep" in modes and len(modes) > 1:
        raise ValueError("Some images have 8 bits a pixel and some have more. Save them all alike.")
    expected = options.expected.row_shape
    if expected and len(expected) > 1:
        if set(sizes) != {expected[:2]}:
            warnings.warn(f"Images are resized to {expected[0]}×{expected[1]}.", stacklevel=2)
        return expected, "deep" in modes
    if options.image_size is None and len(sizes) > 1:
        found = " but ".join(f"{file} is {h}×{w}" for (h, w), file in list(sizes.items())[:2])
        raise ValueError(f"The images differ in size: {found}. Pass --image-size HEIGHT,WIDTH.")
    shape = (*(options.image_size or next(iter(sizes))), *[3] * ("colour" in modes))
    if np.prod(shape) > MOST_ROW_VALUES:
        raise ValueError(f"Images of shape {shape} are too large. Pass a smaller --image-size.")
    return shape, "deep" in modes


def _upright(image: "Image.Image") -> "Image.Image":
    from PIL import ImageOps

    return ImageOps.exif_transpose(image)


def _pixels(file: File, shape: tuple[int, ...], is_deep: bool) -> np.ndarray:
    from PIL import Image

    with _opened(file) as image:
        image = _upright(image)
        mode = "F" if is_deep else "RGB" if shape[2:] == (3,) else "L"
        if image.has_transparency_data and not is_deep:  # grey keeps black and white visible
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "grey"), image.convert("RGBA")
            )
        return np.asarray(image.convert(mode).resize((shape[1], shape[0]))).reshape(shape)


@contextmanager
def _opened(file: File) -> Iterator["Image.Image"]:
    with needing("pillow", "Reading images"):
        from PIL import Image
    with file.open() as stream:
        try:
            yield Image.open(stream, formats=_FORMATS)
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise file.damaged(error) from error
