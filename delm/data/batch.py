"""The rows that a user passes to one call."""

from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import dask
import numpy as np

from delm.data.axis_names import is_lazy_query
from delm.data.inputs import as_array, as_frame, is_lazy


@dataclass(frozen=True)
class Batch:
    """X, y, the weights and any folds, as the user gave them.

    If it is `held_out_by` "groups" or "order_by", `cv` has their values or their column's name.
    """

    X: Any
    y: Any = None
    sample_weight: Any = None
    cv: Any = None
    held_out_by: ClassVar[str | None] = None

    def grouped(self, groups: Any, order_by: Any) -> "Batch":
        if groups is not None and order_by is not None:
            raise ValueError("Rows are held out by groups or by order_by, not by both.")
        if groups is None and order_by is None:
            return self
        kind, by = (_Ordered, order_by) if groups is None else (_Grouped, groups)
        return kind(self.X, self.y, self.sample_weight, by)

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


class _Grouped(Batch):
    held_out_by = "groups"


class _Ordered(Batch):
    held_out_by = "order_by"
