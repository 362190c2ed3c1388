"""64-bit keys that depend on a row's values alone: not on its dtype, position or chunk."""

import numpy as np

from delm.maths.workspace import temporary

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_CACHED_VALUES = 2**16


def scramble(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: each bit of a key affects every bit of the result."""
    keys = keys + np.uint64(_GOLDEN_RATIO)
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)


def row_keys(X: np.ndarray) -> np.ndarray:
    multipliers = scramble(np.arange(X.shape[1], dtype=np.uint64)) | 1
    keys = np.empty(len(X), np.uint64)
    step = max(1, _CACHED_VALUES // X.shape[1])
    for start in range(0, len(X), step):
        rows = X[start : start + step]
        values = temporary("input", (len(rows), rows.shape[1]), np.dtype(np.float64))
        bits = np.add(rows, 0.0, out=values, dtype=np.float64).view(np.uint64)  # −0 becomes 0
        # Round numbers differ only in their high bits, which a product would mostly shift out.
        bits ^= np.right_shift(bits, 37, out=temporary("sum", bits.shape, bits.dtype))
        keys[start : start + step] = np.einsum("ij,j->i", bits, multipliers)
    return scramble(keys)
