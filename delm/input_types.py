"""Type aliases for the data that users pass, and for the JSON that delm stores."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd
    import polars as pl
    import pyarrow.dataset
    from numpy.typing import ArrayLike
    from scipy.sparse import sparray, spmatrix

    # A data frame or a series, of pandas or of Dask.
    Frame: TypeAlias = pd.DataFrame | pd.Series | dd.DataFrame | dd.Series
    # A query that gives rows only when it is run.
    Query: TypeAlias = pl.LazyFrame | pyarrow.dataset.Dataset
    # Any X, y or weights. ArrayLike covers zarr, Dask, h5py, xarray and the name of a column.
    Data: TypeAlias = ArrayLike | Frame | Query | sparray | spmatrix | Mapping | Sequence
else:  # so that annotating a function imports none of those libraries
    Frame = Query = Data = object

ColumnName: TypeAlias = Hashable
Json: TypeAlias = dict[str, Any]
