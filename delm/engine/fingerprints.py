"""Hashes of data and of layers, which check that a checkpoint belongs to the work at hand."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.layers import Chain
from delm.maths.hashing import row_keys, scramble


@dataclass
class _Sum:
    total: int = 0

    def merge(self, other: Self) -> None:
        self.total = (self.total + other.total) % 2**64


@dataclass(frozen=True)
class Fingerprint(Reduction[_Sum]):
    """Hashes the rows and their order, whatever the chunks, so a checkpoint recognises its data.

    Unless `is_exact`, integers in X are hashed as floats, which is how a model sees them.
    """

    is_exact: bool

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(row_flops=200 * width, tile_rows=max(64, 2**20 // width))

    def start(self) -> _Sum:
        return _Sum()

    def accumulate(self, state: _Sum, block: Block) -> None:
        keys = block.places
        for name, array in block.arrays().items():
            array = array.reshape(len(array), -1)
            keys = scramble(scramble(keys) ^ row_keys(_as_numbers(array)))
            is_64_bit_integer = array.dtype.kind in "iu" and array.dtype.itemsize == 8
            if is_64_bit_integer and (self.is_exact or name != "X"):
                # Floats drop the low bits of long integers.
                low_bits = np.where(np.abs(array.astype(float)) >= 2**53, array % 2**12, 0)
                keys = np.where(low_bits.any(axis=1), scramble(keys ^ row_keys(low_bits)), keys)
        state.merge(_Sum(int(keys.sum())))


def _as_numbers(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "biuf":
        return array
    texts, places = np.unique(array.astype(str), return_inverse=True)
    numbers = [int(digest(text)[:12], 16) for text in texts.tolist()]
    return np.array(numbers)[places].reshape(array.shape)


def fingerprint(engine: Engine, rows: Dataset, is_exact: bool = False) -> str:
    """Return a string that identifies the raw, untransformed data. This takes one pass."""
    found = engine.reduce(
        Dataset(rows.source), Fingerprint(is_exact), "Computing the data's checksum"
    )
    return f"{rows.n_rows}×{rows.source.width} {rows.source.dtype} {found.total:016x}"


def digest(*parts: object) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return hashed.hexdigest()[:32]


def digest_of_layers(layers: Chain) -> str:
    return digest(
        *(part for layer in layers for part in (layer.settings(), *layer.arrays().values()))
    )
