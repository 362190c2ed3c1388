"""64-bit hashes (keys) of rows. A key depends on the values, not the dtype, place or chunk."""

import numpy as np

from delm.maths.workspace import temporary

GOLDEN_RATIO = 0x9E3779B97F4A7C15
# The shifts and factors of SplitMix64's finaliser.
MIXING = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
FOLDING_SHIFT = 37
_CACHED_VALUES = 2**16


def scramble(keys: np.ndarray) -> np.ndarray:
    """Apply SplitMix64 to 64-bit keys, so that each input bit affects every output bit."""
    keys = keys + np.uint64(GOLDEN_RATIO)
    for shift, factor in MIXING:
        keys = (keys ^ (keys >> shift)) * np.uint64(factor)
    return keys


def multipliers(width: int) -> np.ndarray:
    return scramble(np.arange(width, dtype=np.uint64)) | 1


def row_keys(X: np.ndarray) -> np.ndarray:
    factors = multipliers(X.shape[1])
    keys = np.empty(len(X), np.uint64)
    step = max(1, _CACHED_VALUES // X.shape[1])
    for start in range(0, len(X), step):
        rows = X[start : start + step]
        values = temporary("input", (len(rows), rows.shape[1]), np.dtype(np.float64))
        bits = np.add(rows, 0.0, out=values, dtype=np.float64).view(np.uint64)  # −0 becomes 0
        # Round numbers differ only in their high bits, which a product would mostly shift out.
        bits ^= np.right_shift(bits, FOLDING_SHIFT, out=temporary("sum", bits.shape, bits.dtype))
        keys[start : start + step] = np.einsum("ij,j->i", bits, factors)
    return scramble(keys)
