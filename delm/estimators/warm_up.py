"""The first rows of a stream, kept so that the hidden layers can be fitted to them again."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Self

import dask
import numpy as np
import scipy.sparse

from delm.engine.columns import to_numpy
from delm.engine.inputs import as_array, as_frame, is_lazy


@dataclass(frozen=True)
class Batch:
    """The arguments of one `partial_fit`."""

    X: Any
    y: Any
    sample_weight: Any

    def __len__(self) -> int:
        if as_frame(self.X) is not None:
            return len(self.X)
        X = as_array(self.X)
        n_rows = X.shape[0] if X.ndim else 0
        return int(X.copy().compute_chunk_sizes().shape[0] if np.isnan(n_rows) else n_rows)

    @property
    def width(self) -> int:
        is_table = hasattr(self.X, "columns")
        return max(1, len(self.X.columns) if is_table else prod(as_array(self.X).shape[1:]))

    @property
    def is_lazy(self) -> bool:
        return any(is_lazy(part) or dask.is_dask_collection(part) for part in vars(self).values())

    def in_memory(self) -> "Batch":
        """A copy, since users refill their buffers."""
        if (frame := as_frame(self.X)) is None:
            X = _copy(self.X)
        else:
            X = frame.compute() if dask.is_dask_collection(frame) else frame.copy()
        y = _copy(self.y)
        weights = np.ones(len(X)) if self.sample_weight is None else _copy(self.sample_weight)
        return Batch(X, y, weights)


def _copy(data: Any) -> np.ndarray:
    data = as_array(data)
    return to_numpy(data) if scipy.sparse.issparse(data) else np.array(to_numpy(data[...]))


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
        batches = [*self.batches, *more]
        parts = zip(*(vars(batch).values() for batch in batches), strict=True)
        return Batch(*(_joined(arrays) for arrays in parts))

    def stored(self) -> dict[str, Any]:
        rows = vars(self.joined())
        if hasattr(rows["X"], "iloc"):
            from delm.engine.tables import plain_columns

            rows = rows | {"X": plain_columns(rows["X"])}
        return {"rows": rows, "n_trained": self.n_trained}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        rows = Batch(**stored["rows"])
        if isinstance(rows.X, dict):
            import pandas as pd

            rows = replace(rows, X=pd.DataFrame(rows.X))
        return cls([rows], len(rows), stored["n_trained"])


def _joined(parts: tuple[Any, ...]) -> Any:
    if hasattr(parts[0], "iloc"):
        from delm.engine.tables import joined_frames

        return joined_frames(parts)
    row_shape = parts[0].shape[1:]
    return np.concatenate([np.asarray(part).reshape(len(part), *row_shape) for part in parts])
