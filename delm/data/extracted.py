"""Series, text and images as the features of a frozen layer, which are computed when read."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.system import CPU_COUNT

from delm.data.columns import Packed, is_packed, to_numpy
from delm.data.frames import map_parts
from delm.data.inputs import (
    as_features,
    as_frame,
    as_sliceable,
    as_table_or_array,
    with_known_shape,
)
from delm.data.kinds import columns_at, is_lazy
from delm.data.sequences import as_padded
from delm.layers import Extractor
from delm.maths.workspace import slices
from delm.settings import current_settings

# One call of a layer takes about this much arithmetic, which is some seconds, or this many rows.
_PIECE_FLOPS, _PIECE_ROWS = 5e11, 256


@dataclass(frozen=True)
class Cases:
    """An extractor's input: a NumPy, packed or Dask array. A list's cases may have any length."""

    values: Any
    is_of_any_length: bool = False

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "dtype"):
            return getattr(self.values, name)
        raise AttributeError(name)


def as_rows(X: Any, kind: str, channels_first: bool = False) -> Cases:
    """Open X as "text", "series" or "arrays". Nothing lazy is read."""
    if kind == "text":
        return Cases(_as_texts(X))
    if kind == "series" and isinstance(X, list | tuple) and len(X) and np.ndim(X[0]) in (1, 2):
        padded = as_padded([np.transpose(case) for case in X] if channels_first else X)
        return Cases(padded.transpose(0, 2, 1) if channels_first else padded, True)
    X = as_features(as_table_or_array(X))
    if kind == "series" and X.ndim > 3:
        raise ValueError(f"Series have the shape (cases, steps, channels), and X has {X.shape}.")
    return Cases(as_sliceable(X) if is_lazy(X) else X)


def _as_texts(X: Any) -> Any:
    if isinstance(X, str):
        raise ValueError("X is one string. Pass a list of texts, even if it has only one.")
    if (frame := as_frame(X)) is not None:
        if len(frame.columns) > 1:
            raise ValueError(
                f"The network reads one column of text, and X has {list(frame.columns)[:10]}. "
                "Pass that column alone. On the command line, --drop the others."
            )
        X = columns_at(frame, 0)
    texts = np.array(X, object) if isinstance(X, list | tuple) else as_sliceable(X)
    texts = texts[:, 0] if texts.shape[1:] == (1,) else texts
    if isinstance(texts, np.ndarray) and texts.dtype.kind == "f" and np.isnan(texts).all():
        texts = texts.astype(object)  # as pandas reads a column that is all gaps
    if texts.ndim != 1 or texts.dtype.kind not in "OUT":
        raise ValueError(
            f"The network reads one text a row, and X is {texts.dtype} of shape {texts.shape}."
        )
    return texts


def spread_sample(rows: Any, count: int) -> np.ndarray:
    """Read up to so many rows, at even spaces."""
    rows = with_known_shape(rows)
    if not rows.shape[0]:
        raise ValueError("X has no rows: 0 sample(s), while a minimum of 1 is required.")
    places = np.unique(np.linspace(0, rows.shape[0] - 1, count).astype(int))
    if is_packed(rows):
        return np.concatenate([to_numpy(rows[i : i + 1]) for i in places.tolist()])
    return to_numpy(rows[places])


def extracted(layer: Extractor, X: Any, is_counted: bool = False) -> "Extracted | da.Array":
    """Give the layer's features of X, which are lazy if X is.

    If it `is_counted`, a pass over X alone finds any unknown length, so that none is wasted on it.
    """
    rows = as_rows(X, layer.takes, getattr(layer, "channels_first", False))
    layer.check(rows.shape[1:], rows.dtype)
    if is_lazy(rows.values):
        values = with_known_shape(rows.values) if is_counted else rows.values
        return map_parts(values, partial(_features, layer), layer.shape[1:], layer.dtype)
    return Extracted(rows.values, layer)


def _features(layer: Extractor, rows: Any) -> np.ndarray:
    rows = to_numpy(rows)
    return layer(_without_gaps(rows) if layer.takes == "text" else rows)


def _without_gaps(texts: np.ndarray) -> np.ndarray:
    import pandas as pd

    texts = np.where(pd.isna(texts), "", texts.astype(object))
    if strays := [each for each in texts if not isinstance(each, str)]:
        raise ValueError(f"X holds {strays[0]!r}, which is no text. Convert it to a string.")
    return texts


@dataclass(frozen=True)
class Extracted(Packed):
    """The features of rows that are in memory."""

    rows: Any
    layer: Extractor

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape[0], self.layer.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.layer.dtype

    @property
    def _piece_rows(self) -> int:
        return int(np.clip(_PIECE_FLOPS / self.layer.flops, 1, _PIECE_ROWS))

    def __getitem__(self, rows: slice) -> "Extracted":
        return replace(self, rows=self.rows[rows])

    def toarray(self) -> np.ndarray:
        features, pieces = np.empty(self.shape, self.dtype), slices(self.shape[0], self._piece_rows)

        def fill(rows: slice) -> None:
            features[rows] = _features(self.layer, self.rows[rows])

        # Any other thread is already one of several, in a pass or in a server.
        if len(pieces) < 2 or threading.current_thread() is not threading.main_thread():
            list(map(fill, pieces))
            return features
        pool = ThreadPoolExecutor(current_settings().threads or CPU_COUNT, "delm")
        try:
            list(pool.map(fill, pieces))
        finally:
            pool.shutdown(cancel_futures=True)
        return features

    def to_dask(self) -> da.Array:
        """Give the same features as a Dask array, so that workers compute them."""
        rows = to_numpy(self.rows)
        chunks = 4 * self._piece_rows, *rows.shape[1:]
        return extracted(self.layer, da.from_array(rows, chunks, name=False))  # type: ignore[return-value]
