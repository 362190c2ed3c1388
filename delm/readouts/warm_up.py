"""The first rows of a stream, kept so that the hidden layers can be fitted to them again."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import dask
import numpy as np

from delm.data.batch import Batch
from delm.data.columns import is_packed, to_numpy
from delm.data.inputs import as_array, as_frame
from delm.data.kinds import is_pandas


def copied(batch: Batch) -> Batch:
    """Copy rows into memory, since users refill their buffers."""
    frame = as_frame(batch.X)
    X = _copy(batch.X) if frame is None else dask.compute(frame)[0].copy()
    weights = np.ones(len(X)) if batch.sample_weight is None else _copy(batch.sample_weight)
    return Batch(X, _copy(batch.y), weights)


def _copy(data: Any) -> np.ndarray:
    data = as_array(data)
    return np.array(to_numpy(data if is_packed(data) else data[...]))


@dataclass
class WarmUp:
    """`n_trained` is how many of the rows the hidden layers have seen.

    One that `is_paused` keeps step with a saved copy, and fits the layers again only at its end.
    """

    batches: list[Batch] = field(default_factory=list)
    n_rows: int = 0
    n_trained: int = 0
    is_paused: bool = False

    def is_due(self, n_more: int, last: int) -> bool:
        """Whether, with that many more rows, it is time to fit the layers again."""
        return self.n_rows + n_more >= (last if self.is_paused else min(2 * self.n_trained, last))

    def append(self, batch: Batch) -> None:
        self.batches.append(batch)
        self.n_rows += len(batch)

    def joined(self, *more: Batch) -> Batch:
        parts = [(batch.X, batch.y, batch.sample_weight) for batch in (*self.batches, *more)]
        return Batch(*map(_joined, zip(*parts, strict=True)))

    @classmethod
    def restored(cls, stored: dict[str, Any], encoding: Any) -> Self:
        """Rebuild what earlier releases saved. They kept times in UTC, without their zones."""
        rows = Batch(**stored["rows"])
        rows = replace(rows, X=as_frame(rows.X)) if isinstance(rows.X, dict) else rows
        for feature in encoding.features if encoding and is_pandas(rows.X) else ():
            if feature.field.zone not in ("", "UTC") and feature.name in rows.X:
                in_utc = rows.X[feature.name].dt.tz_localize("UTC")
                rows.X[feature.name] = in_utc.dt.tz_convert(feature.field.zone)
        return cls([rows], len(rows), stored["n_trained"])


def _joined(parts: tuple[Any, ...]) -> Any:
    if is_pandas(parts[0]):
        from delm.tables.frames import joined_frames

        return joined_frames(parts)
    row_shape = parts[0].shape[1:]
    return np.concatenate([np.asarray(part).reshape(len(part), *row_shape) for part in parts])
