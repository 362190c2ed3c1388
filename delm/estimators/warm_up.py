"""The first rows of a stream, kept so that the hidden layers can be fitted to them again."""

from dataclasses import dataclass, field
from typing import Any, Self

import dask
import numpy as np
import scipy.sparse

from delm.engine.columns import to_numpy
from delm.engine.inputs import as_array, is_lazy


@dataclass(frozen=True)
class Batch:
    """The arguments of one `partial_fit`."""

    X: Any
    y: Any
    sample_weight: Any

    def __len__(self) -> int:
        X = as_array(self.X)
        n_rows = X.shape[0] if X.ndim else 0
        return int(X.copy().compute_chunk_sizes().shape[0] if np.isnan(n_rows) else n_rows)

    @property
    def is_lazy(self) -> bool:
        return any(is_lazy(part) or dask.is_dask_collection(part) for part in vars(self).values())

    def in_memory(self) -> "Batch":
        """A copy, since users refill their buffers."""
        X, y = _copy(self.X), _copy(self.y)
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
        return {"rows": vars(self.joined()), "n_trained": self.n_trained}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        rows = Batch(**stored["rows"])
        return cls([rows], len(rows), stored["n_trained"])


def _joined(arrays: tuple[np.ndarray, ...]) -> np.ndarray:
    row_shape = arrays[0].shape[1:]
    return np.concatenate([array.reshape(len(array), *row_shape) for array in arrays])
