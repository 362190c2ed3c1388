"""Apply extractors (frozen layers that turn series, text or images into features) lazily."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from delm.data import relay
from delm.data.columns import is_packed, to_numpy
from delm.data.frames import Encode, Encoded, encoded
from delm.data.inputs import (
    as_features,
    as_frame,
    as_sliceable,
    as_table_or_array,
    with_known_shape,
)
from delm.data.kinds import columns_at, is_lazy
from delm.data.sequences import as_padded
from delm.input_types import Data
from delm.layers import Extractor, Pretrained
from delm.settings import is_on_worker

# One call of an extractor gets at most this many operations (a few seconds) or this many rows.
_PIECE_FLOPS, _PIECE_ROWS = 5e11, 256
_OBJECT_KINDS = "text", "files"


@dataclass(frozen=True)
class Cases:
    """An extractor's input array. `is_of_any_length` marks series that were padded from a list."""

    values: Any
    is_of_any_length: bool = False

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "dtype"):
            return getattr(self.values, name)
        raise AttributeError(name)


def as_extractor_input(X: Any, kind: str, channels_first: bool = False) -> Cases:
    """Convert X, without reading lazy data, to the `kind` of input that an extractor takes."""
    if kind in _OBJECT_KINDS:
        return Cases(_as_object_column(X, "text" if kind == "text" else "image"))
    if kind == "series" and isinstance(X, list | tuple) and len(X) and np.ndim(X[0]) in (1, 2):
        padded = as_padded([np.transpose(case) for case in X] if channels_first else X)
        return Cases(padded.transpose(0, 2, 1) if channels_first else padded, True)
    X = as_features(as_table_or_array(X))
    if kind == "series" and X.ndim > 3:
        raise ValueError(f"Series have the shape (cases, steps, channels), and X has {X.shape}.")
    return Cases(as_sliceable(X) if is_lazy(X) else X)


def holds_text_or_files(X: Any) -> bool:
    """Check whether X holds texts, bytes or file paths, as opposed to numbers."""
    if isinstance(X, list | tuple):
        return not all(isinstance(each, np.ndarray | list) for each in X[:1])
    frame = as_frame(X)
    return (X.dtype if frame is None else frame.dtypes.iloc[0]).kind in "OUT"


def _as_object_column(X: Data, noun: str) -> Any:
    if isinstance(X, str):
        raise ValueError(f"X is one string. Pass a list of {noun}s, even if it has only one.")
    if (frame := as_frame(X)) is not None:
        if len(frame.columns) > 1:
            raise ValueError(
                f"The extractor reads one column of {noun}, and X has {list(frame.columns)[:10]}. "
                "Pass that column alone, or name it, as in features={'column': extractor}."
            )
        X = columns_at(frame, 0)
    texts = np.array(X, object) if isinstance(X, list | tuple) else as_sliceable(X)
    texts = texts[:, 0] if texts.shape[1:] == (1,) else texts
    if isinstance(texts, np.ndarray) and texts.dtype.kind == "f" and np.isnan(texts).all():
        texts = texts.astype(object)  # pandas reads an entirely missing column as floats
    if texts.ndim != 1 or texts.dtype.kind not in "OUT":
        raise ValueError(
            f"The extractor reads one {noun} a row, and X is {texts.dtype} of shape {texts.shape}."
        )
    return texts


def evenly_spaced_rows(rows: Data, count: int) -> np.ndarray:
    """Read up to `count` evenly spaced rows into a NumPy array."""
    rows = with_known_shape(rows)
    if not rows.shape[0]:
        raise ValueError("X has no rows: 0 sample(s), while a minimum of 1 is required.")
    places = np.unique(np.linspace(0, rows.shape[0] - 1, count).astype(int))
    if is_packed(rows):
        return np.concatenate([to_numpy(rows[i : i + 1]) for i in places.tolist()])
    return to_numpy(rows[places])


def extracted(layer: Extractor, X: Data, counts_first: bool = False) -> Encoded | da.Array:
    """Return an array of the extractor's features of X, which are computed when read.

    With `counts_first`, count X's rows now if unknown, so the extractor is not run just to count.
    """
    rows = as_extractor_input(X, layer.takes, getattr(layer, "channels_first", False))
    layer.check(rows.shape[1:], rows.dtype)
    values = with_known_shape(rows.values) if counts_first and is_lazy(rows.values) else rows.values
    encode = layer.embed_column if layer.takes in _OBJECT_KINDS else layer
    return with_extractors(values, encode, [layer], layer.shape[1], layer.dtype)


def with_extractors(
    rows: Data, encode: Encode, layers: Sequence[Extractor], width: int, dtype: np.dtype
) -> Encoded | da.Array:
    """Apply `encode`, which runs `layers`, lazily. Let workers fetch the pretrained networks."""
    if not layers:
        return encoded(rows, encode, width, dtype)
    networks = [layer for layer in layers if isinstance(layer, Pretrained)]
    for layer in networks:
        relay.offer(layer.digest)
    piece_rows = int(np.clip(_PIECE_FLOPS / sum(each.flops for each in layers), 1, _PIECE_ROWS))
    return encoded(rows, partial(_with_networks, networks, encode), width, dtype, piece_rows)


def _with_networks(networks: Sequence[Pretrained], encode: Encode, rows: Data) -> np.ndarray:
    for layer in networks if is_on_worker() else ():
        layer.runtime(partial(relay.on_driver, layer.digest))
    return encode(rows)
