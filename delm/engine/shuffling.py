"""A dataset's rows in random order, without reading them at random."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from delm.data.dataset import Block, Dataset, Step, prepare
from delm.data.spans import Span

_WINDOW_BYTES = 32 * 2**20
_PIECES_PER_WINDOW = 32
# A chunk is read once for each of its pieces.
_MOST_PIECES_PER_CHUNK = 16


class Shuffled:
    """A source. Pieces of the rows come in random order, and a window of them is mixed.

    The next window is read and prepared, in a thread, while this one is used.
    """

    def __init__(self, dataset: Dataset, seed: list[int]) -> None:
        self._dataset, self._seed, source = dataset, seed, dataset.source
        self.n_rows, self.width, self.dtype = dataset.n_rows, dataset.width, dataset.dtype
        self.row_bytes, self.travels, self.chunk_rows = source.row_bytes, source.travels, 1
        row_bytes = max(source.row_bytes, self.width * self.dtype.itemsize)
        self._window_rows = min(self.n_rows, max(256, _WINDOW_BYTES // row_bytes))
        self.chunk_bytes = source.chunk_bytes + 2 * self._window_rows * row_bytes
        least = max(1, min(source.chunk_rows // _MOST_PIECES_PER_CHUNK, self._window_rows // 8))
        piece_rows = max(least, self._window_rows // _PIECES_PER_WINDOW)
        self._starts = np.random.default_rng(seed).permutation(
            np.arange(0, self.n_rows, piece_rows)
        )
        self.n_pieces = len(self._starts)
        self._lengths = np.minimum(piece_rows, self.n_rows - self._starts)
        self._places = np.cumsum(self._lengths) - self._lengths

    def span(self, start: int, stop: int, tile_rows: int) -> Span:
        """The pieces that begin in this range."""
        pieces = slice(*np.searchsorted(self._places, [start, stop]))
        spans = [
            self._dataset.source.span(first, first + length, length)
            for first, length in zip(
                self._starts[pieces].tolist(), self._lengths[pieces].tolist(), strict=True
            )
        ]
        read = partial(_windows, self._dataset.steps, self._window_rows, [*self._seed, start])
        return Span.combine(read, spans)


def _windows(
    steps: tuple[Step, ...], window_rows: int, seed: list[int], *pieces: Iterator[Block]
) -> Iterator[Block]:
    rng = np.random.default_rng(seed)
    blocks = (block for piece in pieces for block in piece)

    def next_window() -> Block | None:
        held: list[Block] = []
        for block in blocks:
            held.append(prepare(block, steps))
            if sum(map(len, held)) >= window_rows:
                break
        return (rows := Block.concatenate(held))[rng.permutation(len(rows))] if held else None

    with ThreadPoolExecutor(1, "delm-prefetch") as pool:
        coming = pool.submit(next_window)
        while (window := coming.result()) is not None:
            coming = pool.submit(next_window)
            yield window
