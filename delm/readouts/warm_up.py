"""The warm-up of `partial_fit`: the first rows are kept, so that the layers can be refitted."""

from dataclasses import dataclass, field
from typing import Any

import dask
import numpy as np

from delm.data.batch import Batch
from delm.data.columns import is_packed, to_numpy
from delm.data.inputs import as_array, as_frame
from delm.data.kinds import is_pandas
from delm.input_types import Data


def copied(batch: Batch) -> Batch:
    """Copy a batch into memory, since the caller may reuse its buffers."""
    frame = as_frame(batch.X)
    X = _copy(batch.X) if frame is None else dask.compute(frame)[0].copy()
    weights = np.ones(len(X)) if batch.sample_weight is None else _copy(batch.sample_weight)
    return Batch(X, _copy(batch.y), weights)


def _copy(data: Data) -> np.ndarray:
    array = as_array(data)
    return np.array(to_numpy(array if is_packed(array) else array[...]))


@dataclass
class WarmUp:
    """The batches kept during warm-up, of whose rows the hidden layers have seen `n_trained`.

    `is_paused` postpones refitting until the warm-up ends, so that the model matches a saved copy.
    """

    batches: list[Batch] = field(default_factory=list)
    n_rows: int = 0
    n_trained: int = 0
    is_paused: bool = False

    def is_due(self, n_more: int, last: int) -> bool:
        """Return whether `n_more` rows would double the trained rows or reach the limit `last`."""
        return self.n_rows + n_more >= (last if self.is_paused else min(2 * self.n_trained, last))

    def append(self, batch: Batch) -> None:
        self.batches.append(batch)
        self.n_rows += len(batch)

    def joined(self, *more: Batch) -> Batch:
        parts = [(batch.X, batch.y, batch.sample_weight) for batch in (*self.batches, *more)]
        return Batch(*map(_joined, zip(*parts, strict=True)))


def _joined(parts: tuple[Any, ...]) -> Any:
    if is_pandas(parts[0]):
        from delm.tables.frames import joined_frames

        return joined_frames(parts)
    row_shape = parts[0].shape[1:]
    return np.concatenate([np.asarray(part).reshape(len(part), *row_shape) for part in parts])
