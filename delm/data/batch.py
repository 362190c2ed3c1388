"""The rows that a user passes to one call."""

from dataclasses import dataclass
from math import prod
from typing import Any

import dask
import numpy as np

from delm.data.inputs import as_array, as_frame, is_lazy
from delm.data.labels import is_lazy_query


@dataclass(frozen=True)
class Batch:
    """X, y, the weights and any folds, as the user gave them."""

    X: Any
    y: Any = None
    sample_weight: Any = None
    cv: Any = None

    def __len__(self) -> int:
        if as_frame(self.X) is not None:
            return len(self.X)
        X = as_array(self.X)
        n_rows = X.shape[0] if X.ndim else 0
        return int(X.copy().compute_chunk_sizes().shape[0] if np.isnan(n_rows) else n_rows)

    @property
    def width(self) -> int:
        frame = as_frame(self.X)
        return max(1, prod(as_array(self.X).shape[1:]) if frame is None else len(frame.columns))

    @property
    def is_lazy(self) -> bool:
        return any(
            is_lazy(part) or is_lazy_query(part) or dask.is_dask_collection(part)
            for part in vars(self).values()
        )
