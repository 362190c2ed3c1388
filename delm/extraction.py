"""`delm.write_features`, which writes a model's hidden activations to zarr or Parquet."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import dask.array as da
import narwhals as nw
import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa

from delm.data.columns import READ_BYTES, to_numpy
from delm.data.frames import map_parts
from delm.data.inputs import as_array, as_frame, as_sliceable, with_known_shape
from delm.data.kinds import columns_at, is_dask_frame, is_lazy
from delm.data.secrets import hiding_secrets
from delm.engine.fingerprints import digest, digest_of_layers
from delm.engine.mapping import RowMap, map_rows
from delm.engine.pairing import paired
from delm.engine.passes import Engine
from delm.engine.progress import Verbosity
from delm.files.features import Features, write
from delm.input_types import Data
from delm.storage.stores import Location, Path, StorageOptions
from delm.tables.frames import to_pandas
from delm.tables.names import find_named

if TYPE_CHECKING:
    from delm.estimators.base import Estimator


@hiding_secrets()
def write_features(
    path: Path,
    model: "Estimator",
    X: Data,
    *,
    keep: str | Sequence[str] | Mapping[str, Data] = (),
    layer: int = -1,
    dtype: npt.DTypeLike | None = None,
    append: bool = False,
    overwrite: bool = False,
    checkpoint: Path | None = None,
    storage_options: StorageOptions = None,
    verbose: Verbosity = "auto",
) -> None:
    """Stream a hidden layer's activations, with each row's ids, into Parquet or zarr.

    The output records which model and layer made it. On failure, any older output is unchanged.

    Parameters
    ----------
    path : path or URL
        A path that ends in ".parquet" becomes a folder that `pandas.read_parquet` reads. Any other
        becomes a zarr dataset, with the features as "X" and an array for each kept column.
    model : a fitted estimator
    X : array or data frame
    keep : column name, list of them, or dict of name to array
        Columns to copy to the output, such as ids.
    layer : int, default=-1
        The hidden layer, counted from 0. By default, the last.
    dtype : {"float16", "float32", "float64"}, optional
        By default, the dtype that `transform` returns.
    append : bool, default=False
        Add the rows to the output, if it exists. The same model must have made it.
    overwrite : bool, default=False
        Whether to replace an output that delm wrote. Nothing else is ever replaced.
    checkpoint : path or URL, optional
        A folder in which to save progress, so that repeating an interrupted call resumes it. This
        takes one more pass, to fingerprint X.
    storage_options : dict, optional
        Passed to fsspec.
    verbose : bool or "auto", default="auto"
        Whether to show progress.
    """
    place = Location(path, storage_options)
    with Engine(verbose) as engine:
        features = features_of(engine, model, X, keep, layer, dtype)
        write(
            engine,
            features,
            place,
            as_array=False,
            append=append,
            overwrite=overwrite,
            checkpoint=checkpoint,
            storage_options=storage_options,
        )


def features_of(
    engine: Engine,
    model: "Estimator",
    X: Data,
    keep: str | Sequence[str] | Mapping[str, Data],
    layer: int,
    dtype: npt.DTypeLike | None,
) -> Features:
    """Return the lazy activations of a hidden layer for X, with the columns to `keep`."""
    network, depth = model._network, model._depth(layer)
    dtype = np.dtype(dtype or network.dtype)
    if dtype.name not in ("float16", "float32", "float64"):
        raise ValueError(f"dtype must be float16, float32 or float64, not {dtype}.")
    if samples := network.grid and network.grid.arranged(X):
        if not samples.is_plain:
            raise ValueError(
                "This output would lose the grid's coordinates. Use model.transform(X).to_zarr."
            )
        (X,) = samples.features
    given = {k: _as_pandas(v) for k, v in keep.items()} if isinstance(keep, Mapping) else {}
    inputs = {f"the kept {name}": column for name, column in given.items()}
    # Without ids, only row order links the features to the input, so the order must be kept.
    X, *columns = paired(engine.scratch, {"X": X} | inputs, keeps_order=not keep).values()
    given = dict(zip(given, columns, strict=True))
    if keep and not given:
        if (frame := as_frame(X)) is None:
            raise ValueError(
                f"keep names the columns of a data frame, but X is a {type(X).__name__}. For an "
                "array, pass keep={'id': values}. For a file, read it into a frame first."
            )
        labels = list(map(str, frame.columns))
        names = find_named([keep] if isinstance(keep, str) else list(keep), labels, "keep", "X")
        given = {name: columns_at(frame, labels.index(name)) for name in names}
    layers = network.layers(depth)
    source = _lazy(network.input_spec.open(X, counts_first=True))
    names = model._names(layers[-1].shape[1]).tolist()
    if clashes := [name for name in given if name in ("X", *names) or "/" in name]:
        raise ValueError(f"A kept column cannot be named {clashes[0]!r}. Rename it.")
    kept = {name: _kept_array(column) for name, column in given.items()}
    nullable = {
        name: column.dtype for name, column in given.items() if _is_nullable_integer(column)
    }
    if any(len(column) != source.shape[0] for column in kept.values()):
        raise ValueError(
            f"Each kept column must have one value for each of the {source.shape[0]:,} rows."
        )
    encoding = network.input_spec.encoding
    made_by = {
        "model": digest(digest_of_layers(network.all_layers(depth)), encoding and encoding.layout),
        "estimator": type(model).__name__,
        "layer": depth - 1,
        "dtype": dtype.name,
    }
    # Use the same function as `transform` if possible, so that both have the same fingerprint.
    finish: Callable[[np.ndarray], np.ndarray] = partial(np.asarray, dtype=network.dtype)
    finish = finish if dtype == network.dtype else partial(_narrowed, dtype)
    values = map_rows(source, RowMap(layers, finish))
    return Features(values, names, kept, nullable, made_by, digest(encoding and encoding.constants))


def _narrowed(dtype: np.dtype, H: np.ndarray) -> np.ndarray:
    """Cast H to `dtype`, raising on overflow. Checkpoints hash this name, so do not rename it."""
    if H.size and np.abs(H).max() > np.finfo(dtype).max:
        raise OverflowError(
            f"A feature of {np.abs(H).max():.3g} is too large for {dtype}. Use a wider dtype."
        )
    return H.astype(dtype, copy=False)


def _lazy(rows: Any) -> da.Array:
    """Return rows as a lazy array of known length, so their features are never all in memory."""
    if is_lazy(rows):
        return with_known_shape(as_sliceable(rows))
    height = max(1, READ_BYTES // (8 * int(np.prod(rows.shape[1:]))))
    meta = np.empty((0,) * rows.ndim, rows.dtype)
    source = rows if isinstance(rows, np.ndarray) else _Sliced(rows)
    return da.from_array(source, (height, *rows.shape[1:]), name=False, meta=meta, fancy=False)


class _Sliced:
    """Wraps rows that can be sliced, such as a sparse matrix, so that Dask gets NumPy blocks."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self.shape, self.ndim, self.dtype = rows.shape, rows.ndim, rows.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return to_numpy(self._rows[index[0]])[:, *index[1:]]


def _as_pandas(column: Data) -> Any:
    """Convert a list with None, or a polars or Arrow column, to an array of the exact values."""
    if isinstance(column, list | tuple) and None in column:
        return pd.array(column)
    if nw.dependencies.is_polars_series(column) or isinstance(column, pa.Array | pa.ChunkedArray):
        values = to_pandas(pa.table({"": pa.chunked_array(column)}))[""]
        return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array
    return column


def _is_nullable_integer(column: object) -> bool:
    dtype = getattr(column, "dtype", None)
    return isinstance(dtype, pd.api.extensions.ExtensionDtype) and dtype.kind in "iu"


def _kept_array(column: Data) -> da.Array | np.ndarray:
    """Return a kept column as an array: NumPy numbers and times unchanged, and others as text."""
    dtype: Any = getattr(column, "dtype", None)
    is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biufM"
    if is_dask_frame(column):
        if is_plain:
            return map_parts(column, partial(_partition_values, dtype), (), dtype)
        return map_parts(column, _as_text, (), np.dtype(object))
    if isinstance(dtype, pd.api.extensions.ExtensionDtype):
        return _as_text(column)
    values = as_array(column)
    if values.dtype.kind in "biufM":
        return values
    return _lazy(values).map_blocks(_as_text, meta=np.empty(0, object))


def _partition_values(dtype: np.dtype, part: pd.Series) -> np.ndarray:
    """Convert a partition to NumPy, and raise if it has missing values `dtype` cannot hold."""
    if dtype.kind in "biu" and part.hasnans:
        raise ValueError(
            f"The kept column {part.name!r} has missing values, which its dtype {dtype} cannot "
            "hold. Read it with dtype_backend='numpy_nullable'."
        )
    return np.asarray(part)


def _as_text(values: pd.Series | np.ndarray) -> np.ndarray:
    """Convert values to strings, with "" for a missing value."""
    values = np.asarray(values.astype(object))
    return np.where(pd.isna(values), "", values.astype(str)).astype(object)
