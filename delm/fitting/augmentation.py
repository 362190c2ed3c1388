"""Image augmentation: shifted, rotated and flipped copies, generated on the fly in each pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real

import numpy as np

from delm.data.dataset import Block, Dataset, Source
from delm.data.spans import Span
from delm.input_types import Json
from delm.maths.hashing import row_keys, scramble
from delm.maths.images import Layout, warp
from delm.maths.workspace import slices

_CACHED_VALUES = 2**16  # images are warped in slices of this many values, sized for the CPU cache


@dataclass(frozen=True)
class Augmentation:
    """A dataset step that warps each image copy, seeded by its content, copy number and `seed`."""

    layout: Layout
    seed: int
    copies: int = 1
    shift: int = 0
    rotation: float = 0.0
    flip: bool = False

    @classmethod
    def of(cls, settings: Json, layout: Layout, seed: int) -> "Augmentation":
        kinds = {"copies": Integral, "shift": Integral, "rotation": Real, "flip": Integral}
        is_valid = all(
            isinstance(value, kinds.get(name, ())) and 0 <= float(settings[name]) < np.inf
            for name, value in settings.items()
        )
        if not is_valid or not any(settings.get(name) for name in ("shift", "rotation", "flip")):
            raise ValueError(
                "augment takes 'copies', and one or more of 'shift' (whole pixels), 'rotation' "
                f"(degrees) and 'flip', none negative. It is {settings!r}."
            )
        return cls(layout, seed, **settings)

    def applied_to(self, rows: Dataset) -> Dataset:
        """Return `rows` followed by their augmented copies. Dropping a row drops its copies too."""
        return Dataset(_Repeated(rows.source, self.copies + 1), (*rows.steps, self))

    def __call__(self, block: Block) -> Block:
        if not block.keys.any():
            return replace(block, keys=None)
        X = np.empty_like(block.X)
        step = max(1, _CACHED_VALUES // self.layout.size)
        keys = row_keys(block.X) ^ scramble(block.keys + np.uint64(self.seed << 20))
        draws = scramble(keys[:, None] + np.arange(4, dtype=np.uint64)) / 2.0**64
        shifts = np.floor(draws[:, :2] * (2 * self.shift + 1)) - self.shift
        angles = np.radians(self.rotation) * (2 * draws[:, 2] - 1)
        flips = (draws[:, 3] < 0.5) & bool(self.flip)
        for rows in slices(len(X), step):
            images = warp(
                self.layout.images(block.X[rows]), shifts[rows], angles[rows], flips[rows]
            )
            X[rows] = self.layout.rows(images if X.dtype.kind == "f" else np.rint(images))
        return replace(block, X=X, keys=None)


class _Repeated:
    """A source that repeats another `times` over, with the copy number (from 0) in `Block.keys`."""

    def __init__(self, source: Source, times: int) -> None:
        self._source, self.n_rows = source, times * source.n_rows
        self.width, self.dtype, self.row_bytes = source.width, source.dtype, source.row_bytes
        self.chunk_rows, self.chunk_bytes = source.chunk_rows, source.chunk_bytes
        self.travels, self.n_pieces = source.travels, times * source.n_pieces

    def span(self, start: int, stop: int, tile_rows: int) -> Span:
        length = self._source.n_rows
        copies = range(start // length, (stop - 1) // length + 1)
        spans = [
            self._source.span(max(0, start - i * length), min(length, stop - i * length), tile_rows)
            for i in copies
        ]
        return Span.combine(partial(_numbered, copies), spans)


def _numbered(copies: range, *streams: Iterator[Block]) -> Iterator[Block]:
    for copy, stream in zip(copies, streams, strict=True):
        for block in stream:
            yield replace(block, keys=np.full(len(block), copy, np.uint64))
