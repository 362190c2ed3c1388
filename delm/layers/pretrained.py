"""The layer that embeds text, images or other arrays with a frozen ONNX network."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice
from math import prod
from typing import Any, ClassVar, Self

import numpy as np

from delm.layers.base import Extractor
from delm.layers.networks import TOKENIZER, Fetch, PinnedFiles, Repository, Runtime
from delm.layers.pixels import as_image, prepared
from delm.maths.workspace import slices

_BATCH_TOKENS, _BATCH_VALUES = 1024, 2**19
# A text is cut to this many characters for each allowed token before it is tokenised.
_LONGEST_TOKEN = 100
_TYPES = {"float": "f4", "double": "f8", "float16": "f2"}
# Poolings of (n_rows, n_tokens, width), by sentence-transformers' names. Each is right only up to a
# factor, which normalising the embedding removes.
POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cls": lambda tokens: tokens[:, 0],
    "lasttoken": lambda tokens: tokens[:, -1],
    "max": lambda tokens: tokens.max(axis=1),
    "mean": lambda tokens: tokens.mean(axis=1),
    "mean_sqrt_len_tokens": lambda tokens: tokens.mean(axis=1),
    "weightedmean": lambda tokens: np.arange(1, tokens.shape[1] + 1) @ tokens,
}

Feed = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Pretrained(Extractor):
    """An extractor that runs a pretrained ONNX network and pools one output into an embedding.

    The network's weights are not saved with the model, only their location and hash.

    Attributes
    ----------
    files, digest
        The graph, any external weights and any tokenizer; and the SHA-256 that they must match.
    row_shape
        The shape of one input row, or () for a text or an image file.
    pooling
        The key in `POOLINGS` that combines the embeddings of tokens.
    prompt, lowercases, max_tokens, cut_side
        The prefix of each text, whether the text is lowercased, and how it is truncated.
    pixels, channels_first
        For images: the settings of preprocessor_config.json, and whether X has channels first.
    places
        The spatial axes of the output, which are averaged. Empty for an output of tokens.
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
            "prompt",
            "lowercases",
            "cut_side",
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
    prompt: str | None = None
    lowercases: bool | None = None
    cut_side: str | None = None

    is_costly: ClassVar = True

    @property
    def takes(self) -> str:
        if self.files[-1] == TOKENIZER:
            return "text"
        return "files" if self.pixels and not self.row_shape else "arrays"

    @property
    def shape(self) -> tuple[int, int]:
        return prod(self.row_shape), self.width

    @property
    def flops(self) -> int:
        return 10**9  # about that of a small network

    def runtime(self, fetch: Fetch | None = None) -> Runtime:
        repository = Repository(self.source, self.is_on_hub, self.revision)
        cut = self.max_tokens, self.cut_side or "right"
        return PinnedFiles(repository, self.files, self.digest, *cut, fetch).runtime()

    def moved_to(self, model: str | os.PathLike[str], revision: str | None) -> Self:
        """Return a copy that reads the same network files from the new location `model`."""
        repository, name = Repository.of(model, revision or self.revision)
        files = self.files
        if name and name != files[0]:  # external weights move with the graph
            old, new = (each[: each.rfind("/") + 1] for each in (files[0], name))
            others = (f if f == TOKENIZER else new + f.removeprefix(old) for f in files[1:])
            files = name, *others
        return replace(self, files=files, **vars(repository))

    def check(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if self.pixels and self.row_shape and dtype != np.uint8:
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
        """Return the parts of a row's shape that must match training. Images may be any size."""
        if not self.pixels:
            return tuple(shape)
        return len(shape), *(shape[:-2] if self.channels_first else shape[2:])

    def __call__(self, X: np.ndarray) -> np.ndarray:
        features = np.zeros((len(X), self.width), np.float32)
        for rows, values in self.outputs(X):
            features[rows] = self.pooled(values)
        return features

    def outputs(self, X: np.ndarray) -> Iterator[tuple[np.ndarray | slice, np.ndarray]]:
        """Run the network on X in batches, yielding (row indices, unpooled output)."""
        runtime = self.runtime()
        session = runtime.session
        types = {each.name: each.type[len("tensor(") : -1] for each in session.get_inputs()}
        batches = (
            self._tokens if self.takes == "text" else self._images if self.pixels else self._arrays
        )
        for rows, feed in batches(X, runtime):
            feed = {name: feed[name].astype(_TYPES.get(kind, kind)) for name, kind in types.items()}
            yield rows, session.run([self.output], feed)[0].astype(np.float32)

    def pooled(self, values: np.ndarray) -> np.ndarray:
        if self.places:
            values = values.mean(axis=tuple(self.places))
        elif values.ndim == 3:
            values = POOLINGS[self.pooling](values)
        values = values.reshape(len(values), -1)[:, : self.width or None]
        if self.takes == "text":
            values = values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
        return values

    def _tokens(
        self, texts: np.ndarray, runtime: Runtime
    ) -> Iterator[tuple[np.ndarray | slice, Feed]]:
        """Tokenise texts, and yield batches of equal token count so that none needs padding."""
        by_length, most = defaultdict(list), _LONGEST_TOKEN * self.max_tokens
        for row, text in enumerate(texts.tolist()):
            text = (self.prompt or "") + text
            text = text[-most:] if self.cut_side == "left" else text[:most]
            if ids := runtime.tokenizer.encode(text.lower() if self.lowercases else text).ids:
                by_length[len(ids)].append((row, ids))
        for length, found in by_length.items():
            for at in _batches(len(found), _BATCH_TOKENS // length, runtime):
                rows, ids = map(np.array, zip(*found[at], strict=True))
                ones = np.ones_like(ids)
                feed = {"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones}
                yield rows, feed | {"position_ids": ones * np.arange(length)}

    def _arrays(self, X: np.ndarray, runtime: Runtime) -> Iterator[tuple[np.ndarray | slice, Feed]]:
        for rows in _batches(len(X), _BATCH_VALUES // prod(self.row_shape), runtime):
            yield rows, {runtime.session.get_inputs()[0].name: X[rows]}

    def _images(self, X: np.ndarray, runtime: Runtime) -> Iterator[tuple[np.ndarray | slice, Feed]]:
        """Yield batches of consecutive images of equal size. Missing ones keep zero features."""
        images = enumerate(np.moveaxis(X, 1, -1) if self.channels_first else X)
        present = ((row, each) for row, each in images if self.row_shape or each != "")
        pairs = ((row, prepared(as_image(each), self.pixels or {})) for row, each in present)
        for shape, alike in groupby(pairs, lambda pair: pair[1].shape):
            count = 1 if runtime.runs_singly else max(1, _BATCH_VALUES // prod(shape))
            while batch := list(islice(alike, count)):
                rows, values = map(np.array, zip(*batch, strict=True))
                yield rows, {runtime.session.get_inputs()[0].name: values}


def _batches(n_rows: int, wanted: int, runtime: Runtime) -> list[slice]:
    return slices(n_rows, 1 if runtime.runs_singly else max(1, wanted))
