"""Lazy predictions that are a Dask array, and can also be assigned to the frame they came from."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np

from delm import compat
from delm.data.kinds import is_dask_frame

OfRows = Callable[[Any], np.ndarray]


class Assignable(da.Array):
    """The Dask array of a function of each partition of a frame.

    Dask cannot assign a plain array to a frame whose partitions its optimiser merges, as it does
    those of Parquet. But `assign` calls what is callable, and this then gives it a series.
    """

    _frame: Any
    _of_rows: OfRows

    @classmethod
    def of(cls, array: da.Array, frame: Any, of_rows: OfRows) -> Self:
        made = cls(array.dask, array.name, array.chunks, meta=array._meta)
        made._frame, made._of_rows = frame, of_rows
        return made

    def __getitem__(self, index: Any) -> da.Array:
        taken = super().__getitem__(index)
        rows, *others = index if isinstance(index, tuple) and index else (index,)
        keeps_rows = isinstance(rows, slice) and rows == slice(None)
        if not (keeps_rows and all(isinstance(each, int | slice) for each in others)):
            return taken
        return self.of(taken, self._frame, partial(_taken, self._of_rows, index))

    def __call__(self, frame: Any) -> Any:
        array = da.Array(self.dask, self.name, self.chunks, meta=self._meta)
        if not is_dask_frame(frame):
            return array.compute()
        if self.ndim > 1 or not compat.are_co_aligned(frame.expr, self._frame.expr):
            return frame.assign(prediction=array)["prediction"]
        as_series = partial(_as_series, self._of_rows)
        return self._frame.map_partitions(as_series, meta=as_series(compat.meta_of(self._frame)))


def _taken(of_rows: OfRows, index: Any, rows: Any) -> np.ndarray:
    return np.asarray(of_rows(rows)[index])


def _as_series(of_rows: OfRows, rows: Any) -> Any:
    import pandas as pd

    return pd.Series(of_rows(rows), rows.index)
