"""The first rows of a stream, kept so that the hidden layers can be fitted to them again."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import dask
import numpy as np

from delm.data.batch import Batch
from delm.data.columns import is_packed, to_numpy
from delm.data.inputs import as_array, as_frame


def copied(batch: Batch) -> Batch:
    """Copy rows into memory, since users refill their buffers."""
    frame = as_frame(batch.X)
    X = _copy(batch.X) if frame is None else _plain(dask.compute(frame)[0])
    weights = np.ones(len(X)) if batch.sample_weight is None else _copy(batch.sample_weight)
    return Batch(X, _copy(batch.y), weights)


def _copy(data: Any) -> np.ndarray:
    data = as_array(data)
    return np.array(to_numpy(data if is_packed(data) else data[...]))


def _plain(frame: Any) -> Any:
    """Give a frame only a few types, so that batches with different ones can be joined."""
    import pandas as pd

    from delm.data.values import plain_columns

    return pd.DataFrame(plain_columns(pd.DataFrame(frame)))


@dataclass
class WarmUp:
    """`n_trained` is how many of the rows the hidden layers have seen."""

    batches: list[Batch] = field(default_factory=list)
    n_rows: int = 0
    n_trained: int = 0

    def append(self, batch: Batch) -> None:
        self.batches.append(batch)
        self.n_rows += len(batch)

    def joined(self, *more: Batch) -> Batch:
        parts = [(batch.X, batch.y, batch.sample_weight) for batch in (*self.batches, *more)]
        return Batch(*map(_joined, zip(*parts, strict=True)))

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        rows = Batch(**stored["rows"])
        rows = replace(rows, X=_plain(rows.X)) if isinstance(rows.X, dict) else rows
        return cls([rows], len(rows), stored["n_trained"])


def _joined(parts: tuple[Any, ...]) -> Any:
    if hasattr(parts[0], "iloc"):
        from delm.data.values import joined_frames

        return joined_frames(parts)
    row_shape = parts[0].shape[1:]
    return np.concatenate([np.asarray(part).reshape(len(part), *row_shape) for part in parts])
