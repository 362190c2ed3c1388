"""Extracting a model's features into a store."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import dask.array as da
import narwhals as nw
import numpy as np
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
from delm.storage.stores import Location, Path, StorageOptions
from delm.tables.frames import to_pandas
from delm.tables.names import find_named


@hiding_secrets()
def write_features(
    path: Path,
    model: Any,
    X: Any,
    *,
    keep: str | Sequence[str] | Mapping[str, Any] = (),
    layer: int = -1,
    dtype: Any = None,
    append: bool = False,
    overwrite: bool = False,
    checkpoint: Path | None = None,
    storage_options: StorageOptions = None,
    verbose: Verbosity = "auto",
) -> None:
    """Stream a hidden layer's activations, with each row's ids, into Parquet or zarr.

    The output records the model and the layer that made it. A failure leaves it as it was.

    Parameters
    ----------
    path : path or URL
        One that ends in ".parquet" becomes a folder, which `pandas.read_parquet` reads. Any other
        becomes a zarr dataset, with the features as "X" and an array for each kept column.
    model : a fitted estimator
    X : array or data frame
    keep : column name, list of them, or dict of name to array
        What to copy to the output, such as ids.
    layer : int, default=-1
    dtype : {"float16", "float32", "float64"}, optional
        By default, that of `transform`.
    append : bool, default=False
        Add the rows to the output, if there is one. The same model must have made it.
    overwrite : bool, default=False
        Whether to replace an output that delm wrote. Nothing else is ever replaced.
    checkpoint : path or URL, optional
        A folder that lets the same call resume. It takes one more pass, to recognise X.
    storage_options : dict, optional
        Passed to fsspec.
    verbose : bool or "auto", default="auto"
        Whether to show progress.
    """
    place = Location(path, storage_options)
    flags = {"append": append, "overwrite": overwrite}
    with Engine(verbose) as engine:
        features = features_of(engine, model, X, keep, layer, dtype)
        write(
            engine,
            features,
            place,
            as_array=False,
            checkpoint=checkpoint,
            storage_options=storage_options,
            **flags,
        )


def features_of(engine: Engine, model: Any, X: Any, keep: Any, layer: int, dtype: Any) -> Features:
    network, depth = model._network, model._depth(layer)
    if (dtype := np.dtype(dtype or network.dtype)).name not in ("float16", "float32", "float64"):
        raise ValueError(f"dtype must be float16, float32 or float64, not {dtype}.")
    if samples := network.grid and network.grid.arranged(X):
        if not samples.is_plain:
            raise ValueError(
                "The features of a scene keep its coordinates. Use model.transform(X).to_zarr."
            )
        (X,) = samples.features
    given = {k: _as_pandas(v) for k, v in keep.items()} if isinstance(keep, Mapping) else {}
    inputs = {f"the kept {name}": column for name, column in given.items()}
    # Without ids, only their order tells whose the features are.
    X, *columns = paired(engine.scratch, {"X": X} | inputs, keeps_order=not keep).values()
    given = dict(zip(given, columns, strict=True))
    if keep and not given:
        if (frame := as_frame(X)) is None:
            raise ValueError(
                "keep names the columns of a table. For an array, pass {'id': values}."
            )
        labels = list(map(str, frame.columns))
        names = find_named([keep] if isinstance(keep, str) else keep, labels, "keep", "X")
        given = {name: columns_at(frame, labels.index(name)) for name in names}
    layers = network.layers(depth)
    source = _lazy(network.input_spec.open(X, is_counted=True))
    names = model._names(layers[-1].shape[1]).tolist()
    if clashes := [name for name in given if name in ("X", *names) or "/" in name]:
        raise ValueError(f"A kept column cannot be named {clashes[0]!r}. Rename it.")
    kept = {name: _ids(column) for name, column in given.items()}
    nullable = {name: column.dtype for name, column in given.items() if _may_have_gaps(column)}
    if any(len(column) != source.shape[0] for column in kept.values()):
        raise ValueError(
            f"What is kept must have one value for each of the {source.shape[0]:,} rows."
        )
    encoding = network.input_spec.encoding
    made_by = {
        "model": digest(digest_of_layers(network.all_layers(depth)), encoding and encoding.layout),
        "estimator": type(model).__name__,
        "layer": depth - 1,
        "dtype": dtype.name,
    }
    # As in `transform` where that is enough, so that either's checkpoint knows the other's work.
    finish: Any = partial(np.asarray, dtype=network.dtype)
    finish = finish if dtype == network.dtype else partial(_narrowed, dtype)
    values = map_rows(source, RowMap(layers, finish))
    return Features(values, names, kept, nullable, made_by, digest(encoding and encoding.constants))


def _narrowed(dtype: np.dtype, H: np.ndarray) -> np.ndarray:
    if H.size and np.abs(H).max() > np.finfo(dtype).max:
        raise OverflowError(
            f"A feature of {np.abs(H).max():.3g} is too large for {dtype}. Use a wider dtype."
        )
    return H.astype(dtype, copy=False)


def _lazy(rows: Any) -> Any:
    """Give rows as a lazy array of known length, so that their features are never whole."""
    if is_lazy(rows):
        return with_known_shape(as_sliceable(rows))
    height = max(1, READ_BYTES // (8 * int(np.prod(rows.shape[1:]))))
    meta = np.empty((0,) * rows.ndim, rows.dtype)
    source = rows if isinstance(rows, np.ndarray) else _Sliced(rows)
    return da.from_array(source, (height, *rows.shape[1:]), name=False, meta=meta, fancy=False)


class _Sliced:
    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self.shape, self.ndim, self.dtype = rows.shape, rows.ndim, rows.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return to_numpy(self._rows[index[0]])[:, *index[1:]]


def _as_pandas(column: Any) -> Any:
    """Give a list, or a polars or Arrow column, in a type that holds its values exactly."""
    if isinstance(column, list | tuple) and None in column:
        return pd.array(column)
    if nw.dependencies.is_polars_series(column) or isinstance(column, pa.Array | pa.ChunkedArray):
        values = to_pandas(pa.table({"": pa.chunked_array(column)}))[""]
        return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array
    return column


def _may_have_gaps(column: Any) -> bool:
    """Whether it holds integers of one of pandas' own types."""
    dtype = getattr(column, "dtype", None)
    return isinstance(dtype, pd.api.extensions.ExtensionDtype) and dtype.kind in "iu"


def _ids(column: Any) -> Any:
    """Give numbers or times as they are, and anything else as text, with "" for a gap."""
    dtype: Any = getattr(column, "dtype", None)
    is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biufM"
    if is_dask_frame(column):
        if is_plain:
            return map_parts(column, partial(_as_declared, dtype), (), dtype)
        return map_parts(column, _as_written, (), np.dtype(object))
    if isinstance(dtype, pd.api.extensions.ExtensionDtype):
        return _as_written(column)
    values = as_array(column)
    if values.dtype.kind in "biufM":
        return values
    return _lazy(values).map_blocks(_as_written, meta=np.empty(0, object))


def _as_declared(dtype: np.dtype, part: pd.Series) -> np.ndarray:
    if dtype.kind in "biu" and part.hasnans:
        raise ValueError(
            f"The kept column {part.name!r} has gaps, which its dtype {dtype} cannot hold. Read it "
            "with dtype_backend='numpy_nullable'."
        )
    return np.asarray(part)


def _as_written(values: Any) -> np.ndarray:
    values = np.asarray(values.astype(object))
    return np.where(pd.isna(values), "", values.astype(str)).astype(object)
