"""A frozen ONNX network, over text, images or other arrays."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import numpy as np

from delm.compat import needing
from delm.layers.base import Extractor
from delm.layers.networks import TOKENIZER, Repository, Runtime, runtime
from delm.maths.workspace import slices

_BATCH_TOKENS, _BATCH_VALUES = 1024, 2**19
# Text beyond this many characters a token cannot count, and is cut before it is tokenised.
_LONGEST_TOKEN = 100
_BILINEAR = 2  # as Pillow and preprocessor_config.json number it
_TYPES = {"float": "f4", "double": "f8", "float16": "f2"}

Feed = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Pretrained(Extractor):
    """One output of a network, pooled over its tokens or its pixels. The weights stay outside.

    Attributes
    ----------
    files, digest
        The network, any weights beside it and any tokenizer; and the SHA-256 that pins them.
    row_shape
        One of the user's rows, or () for text.
    pooling
        "mean" or "cls", for an output of tokens.
    pixels
        For images: the contents of preprocessor_config.json.
    channels_first
        Whether those images' channels come first.
    places
        The axes of the output that are averaged, if it is not of tokens.
    """

    kind = "pretrained"
    schema: ClassVar = dict.fromkeys(
        [
            "source",
            "is_on_hub",
            "revision",
            "files",
            "digest",
            "output",
            "pooling",
            "width",
            "row_shape",
            "max_tokens",
            "pixels",
            "channels_first",
            "places",
        ]
    )
    source: str
    is_on_hub: bool
    files: tuple[str, ...]
    digest: str
    output: str
    pooling: str
    width: int
    row_shape: tuple[int, ...]
    revision: str | None = None
    max_tokens: int = 0
    pixels: dict[str, Any] | None = None
    channels_first: bool = False
    places: tuple[int, ...] = ()

    is_costly: ClassVar = True

    @property
    def takes(self) -> str:
        return "text" if self.files[-1] == TOKENIZER else "arrays"

    @property
    def shape(self) -> tuple[int, int]:
        return prod(self.row_shape), self.width

    @property
    def flops(self) -> int:
        return 10**9  # about that of a small network

    @property
    def runtime(self) -> Runtime:
        repository = Repository(self.source, self.is_on_hub, self.revision)
        return runtime(repository, self.files, self.digest, self.max_tokens)

    def check(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if self.pixels and dtype != np.uint8:
            raise ValueError(
                f"This network takes images of bytes from 0 to 255, and scales them itself, but X "
                f"is {dtype}. Pass the images as uint8."
            )
        if self._fixed_sizes(shape) != self._fixed_sizes(self.row_shape):
            raise ValueError(
                f"The rows of X have the shape {shape}, but those at fit had {self.row_shape}. "
                "Transpose or reshape them to match."
            )

    def _fixed_sizes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Give those of a row's sizes that no resizing changes."""
        if not self.pixels:
            return tuple(shape)
        return len(shape), *(shape[:-2] if self.channels_first else shape[2:])

    def __call__(self, X: np.ndarray) -> np.ndarray:
        features = np.zeros((len(X), self.width), np.float32)
        for rows, values in self.outputs(X):
            features[rows] = self.pooled(values)
        return features

    def outputs(self, X: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield the places of some rows, and the network's output for them."""
        session = self.runtime.session
        types = {each.name: each.type[len("tensor(") : -1] for each in session.get_inputs()}
        is_single = session.get_inputs()[0].shape[0] == 1
        for rows, feed in (self._tokens if self.takes == "text" else self._arrays)(X, is_single):
            feed = {name: feed[name].astype(_TYPES.get(kind, kind)) for name, kind in types.items()}
            yield rows, session.run([self.output], feed)[0].astype(np.float32)

    def pooled(self, values: np.ndarray) -> np.ndarray:
        if self.places:
            values = values.mean(axis=tuple(self.places))
        elif values.ndim == 3:
            values = values[:, 0] if self.pooling == "cls" else values.mean(axis=1)
        values = values.reshape(len(values), -1)
        if self.takes == "text":
            values = values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
        return values

    def _tokens(self, texts: np.ndarray, is_single: bool) -> Iterator[tuple[Any, Feed]]:
        """Batch texts of equal length together, so that none is ever padded."""
        tokenizer, by_length = self.runtime.tokenizer, defaultdict(list)
        for row, text in enumerate(texts.tolist()):
            if ids := tokenizer.encode(text[: _LONGEST_TOKEN * self.max_tokens]).ids:
                by_length[len(ids)].append((row, ids))
        for length, found in by_length.items():
            for at in slices(len(found), 1 if is_single else max(1, _BATCH_TOKENS // length)):
                rows, ids = map(np.array, zip(*found[at], strict=True))
                ones = np.ones_like(ids)
                yield (
                    rows,
                    {
                        "input_ids": ids,
                        "attention_mask": ones,
                        "token_type_ids": 0 * ones,
                        "position_ids": ones * np.arange(length),
                    },
                )

    def _arrays(self, X: np.ndarray, is_single: bool) -> Iterator[tuple[Any, Feed]]:
        (first,) = self.runtime.session.get_inputs()
        size = X.shape[-2:] if self.channels_first else X.shape[1:3]
        pixels = self.pixels and _pixels(self.pixels, *size)
        n_values = 3 * prod(pixels["crop"]) if pixels else prod(self.row_shape)
        for rows in slices(len(X), 1 if is_single else max(1, _BATCH_VALUES // n_values)):
            yield rows, {first.name: self._images(X[rows], pixels) if pixels else X[rows]}

    def _images(self, X: np.ndarray, pixels: dict[str, Any]) -> np.ndarray:
        """Resize, crop and scale images, as (n, 3, height, width)."""
        with needing("pillow", "Resizing images"):
            from PIL import Image
        X = np.moveaxis(X, 1, -1) if self.channels_first else X
        (height, width), crop = pixels["size"], pixels["crop"]
        top, left = (height - crop[0]) // 2, (width - crop[1]) // 2
        images = [
            Image.fromarray(each[..., 0] if each.shape[2:] == (1,) else each)
            .convert("RGB")
            .resize((width, height), pixels["resample"])
            .crop((left, top, left + crop[1], top + crop[0]))
            for each in np.ascontiguousarray(X)
        ]
        scaled = (np.array(images, np.float32) / 255 - pixels["mean"]) / pixels["std"]
        return np.moveaxis(scaled, -1, 1)


def _pixels(settings: dict[str, Any], height: int, width: int) -> dict[str, Any]:
    """Read a preprocessor_config.json, for images of that size."""

    def pair(size: Any) -> tuple[int, int]:
        if isinstance(size, dict) and "height" in size:
            return size["height"], size["width"]
        return (edge := size["shortest_edge"] if isinstance(size, dict) else size), edge

    size = crop = height, width
    if settings.get("do_resize", True) and "size" in settings:
        size = crop = pair(wanted := settings["size"])
        if settings.get("do_center_crop"):
            crop = pair(settings.get("crop_size", wanted))
        if "crop_pct" in settings or (isinstance(wanted, dict) and "shortest_edge" in wanted):
            factor = size[0] / settings.get("crop_pct", 1) / min(height, width)
            size = int(factor * height + 1e-6), int(factor * width + 1e-6)
    is_scaled = settings.get("do_normalize", True) and "image_mean" in settings
    mean, std = (settings["image_mean"], settings["image_std"]) if is_scaled else (0, 1)
    unit = 255 * (
        settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    )
    return {
        "size": size,
        "crop": crop,
        "resample": settings.get("resample", _BILINEAR),
        "mean": (np.asarray(mean) / unit).tolist(),
        "std": (np.asarray(std) / unit).tolist(),
    }
