"""Lazy predictions that are a Dask array, but can also be assigned to their input data frame."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import dask.array as da
import numpy as np

from delm import compat
from delm.data.kinds import is_dask_frame
from delm.input_types import Frame

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd

RowFunction = Callable[[Frame], np.ndarray]


class Assignable(da.Array):
    """A Dask array of predictions for a Dask frame, which supports `frame.assign(name=array)`.

    Dask cannot assign a plain array to a frame whose partitions its optimiser merges, as it does
    for Parquet. But `assign` calls any callable value with the frame, and calling this array
    returns a series, which is computed partition by partition.
    """

    _frame: Any
    _predict: RowFunction

    @classmethod
    def of(cls, array: da.Array, frame: "dd.DataFrame | dd.Series", predict: RowFunction) -> Self:
        """Wrap `array`, which is the result of applying `predict` to each partition of `frame`."""
        made = cls(array.dask, array.name, array.chunks, meta=array._meta)
        made._frame, made._predict = frame, predict
        return made

    def __getitem__(self, index: object) -> da.Array:
        """Index the array. The result is still assignable if it keeps all the rows."""
        taken = super().__getitem__(index)
        rows, *others = index if isinstance(index, tuple) and index else (index,)
        keeps_rows = isinstance(rows, slice) and rows == slice(None)
        if not (keeps_rows and all(isinstance(each, int | slice) for each in others)):
            return taken
        return self.of(taken, self._frame, partial(_predict_and_index, self._predict, index))

    def __call__(self, frame: "dd.DataFrame") -> "dd.Series | np.ndarray":
        """Return the values in a form that `frame.assign` can align with the frame's rows."""
        array = da.Array(self.dask, self.name, self.chunks, meta=self._meta)
        if not is_dask_frame(frame):
            return array.compute()
        if self.ndim > 1 or not compat.are_co_aligned(frame.expr, self._frame.expr):
            return frame.assign(prediction=array)["prediction"]
        as_series = partial(_as_series, self._predict)
        return self._frame.map_partitions(as_series, meta=as_series(compat.meta_of(self._frame)))


def _predict_and_index(predict: RowFunction, index: Any, rows: Frame) -> np.ndarray:
    return np.asarray(predict(rows)[index])


def _as_series(predict: RowFunction, rows: "pd.DataFrame") -> "pd.Series":
    import pandas as pd

    return pd.Series(predict(rows), rows.index)
