"""Represent sequences of unequal length as rows of equal width, for recurrent layers."""

import dask.array as da
import numpy as np

from delm.data.columns import to_numpy
from delm.data.inputs import as_sliceable
from delm.input_types import Data


def is_ragged(X: object) -> bool:
    return (
        isinstance(X, list | tuple)
        and len({np.shape(item) for item in X}) > 1
        and all(np.ndim(item) == 2 for item in X)
    )


def as_padded(X: Data, name: str = "X") -> np.ndarray | da.Array:
    """Return sequences as an array (n_sequences, n_steps, n_channels), padded with NaN."""
    if isinstance(X, list | tuple):
        items = [np.asarray(item) for item in X]
        items = [item[:, None] if item.ndim == 1 else item for item in items]
        if not items or any(item.ndim != 2 or item.shape[1] != items[0].shape[1] for item in items):
            raise ValueError(
                f"The sequences of {name} must be (n_steps, n_channels), with one n_channels."
            )
        shape = len(items), max(map(len, items)), items[0].shape[1]
        X = np.full(shape, np.nan, np.result_type(np.float32, *{item.dtype for item in items}))
        for row, item in zip(X, items, strict=True):
            row[: len(item)] = item
    X = as_sliceable(X)
    if X.ndim != 3 or X.dtype.kind not in "biuf" or 0 in X.shape[1:]:
        raise ValueError(
            f"{name} must be a list of sequences, or numbers of shape (n_sequences, n_steps, "
            f"n_channels) with NaN after each one's end. It is {X.dtype} of shape {X.shape}."
        )
    return X.rechunk({1: -1, 2: -1}) if isinstance(X, da.Array) else X


def as_marked(padded: np.ndarray | da.Array) -> np.ndarray | da.Array:
    """Flatten NaN-padded sequences. Each step becomes its channels and a 1, or zeros if padding."""
    dtype = np.result_type(padded.dtype, np.float32)
    width = padded.shape[1] * (padded.shape[2] + 1)
    if isinstance(padded, np.ndarray):
        return _marked(padded)
    chunks = padded.chunks[0], (width,)
    return padded.map_blocks(_marked, drop_axis=2, chunks=chunks, meta=np.empty((0, 0), dtype))


def _marked(padded: np.ndarray) -> np.ndarray:
    padded = to_numpy(padded)
    is_missing = np.isnan(padded)
    exists = ~is_missing.all(axis=2)
    if (
        (is_missing.any(axis=2) & exists).any()
        or (exists[:, 1:] > exists[:, :-1]).any()
        or not exists[:, 0].all()
    ):
        raise ValueError(
            "A sequence is empty, or has NaN before its end. NaN may only pad it: impute the rest."
        )
    steps = np.concatenate([np.where(is_missing, 0, padded), exists[:, :, None]], axis=2)
    rows = steps.reshape(len(steps), steps.shape[1] * steps.shape[2])
    return rows.astype(np.result_type(padded.dtype, np.float32), copy=False)


def as_nan_padded(marked: np.ndarray, n_channels: int) -> np.ndarray:
    """Turn the flat rows of `as_marked` back into NaN-padded sequences, overwriting `marked`."""
    steps = marked.reshape(len(marked), marked.shape[1] // (n_channels + 1), n_channels + 1)
    steps[steps[:, :, -1] == 0] = np.nan
    return steps[:, :, :-1]
