"""`delm.write_dataset`, which stores a user's arrays or data frame as a zarr dataset."""

import dask
import numpy as np

from delm.data.batch import Batch
from delm.data.inputs import as_frame
from delm.data.kinds import column_names
from delm.data.secrets import hiding_secrets
from delm.engine.arguments import prepare_inputs
from delm.engine.passes import Engine
from delm.engine.progress import Verbosity
from delm.input_types import Data, Frame
from delm.storage.datasets import storable, write_arrays
from delm.storage.stores import Path, StorageOptions, check_destination, writing


@hiding_secrets()
def write_dataset(
    path: Path,
    X: Data,
    y: Data | None = None,
    *,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    verbose: Verbosity = "auto",
) -> None:
    """Stream rows into a compressed, checksummed zarr group that `open_dataset` reads.

    The dataset appears only once it is complete. On failure, any older dataset there is unchanged.

    Parameters
    ----------
    path : path or URL
    X : NumPy, zarr or Dask array of shape (n_rows, ...), or a data frame
        A frame is stored as an array if one dtype holds all its values, and otherwise as a table.
    y : column name, list of them, or array of shape (n_rows,) or (n_rows, n_targets), optional
        Labels or targets, chunked in any way.
    overwrite : bool, default=False
        Whether to replace a dataset that delm wrote. Nothing else is ever replaced.
    storage_options : dict, optional
        Passed to fsspec.
    verbose : bool or "auto", default="auto"
        Whether to show progress.
    """
    check_destination(path, "dataset", overwrite, storage_options)
    with Engine(verbose) as engine:
        batch = prepare_inputs(engine, Batch(X, y), as_given=True)
        frame = as_frame(batch.X)
        names = {"X": column_names(batch.X), "y": column_names(batch.y)}
        if frame is not None and not _fits_one_dtype(frame):
            from delm.files.conversion import write_frame  # pandas and Arrow are slow to import

            write_frame(path, frame, storable(batch.y), names["y"], overwrite, storage_options)
        else:
            with writing(path, "dataset", overwrite, storage_options) as draft:
                arrays = {"X": batch.X if frame is None else frame, "y": batch.y}
                write_arrays(engine, draft, arrays, names)


def _fits_one_dtype(frame: Frame) -> bool:
    """Return whether one NumPy dtype can hold all of a frame's values without any loss."""
    import pandas as pd

    dtypes = list(frame.dtypes)
    if all(dtype.kind in "biuf" for dtype in dtypes):
        long = [
            i for i, d in enumerate(dtypes) if d.kind in "iu" and getattr(d, "itemsize", 8) == 8
        ]
        if not long or (len(set(dtypes)) == 1 and isinstance(dtypes[0], np.dtype)):
            return True
        integers = frame.iloc[:, long]
        return not _any(integers > 2**53) and not _any(integers < -(2**53))
    if all(isinstance(dtype, np.dtype) and dtype.kind in "mM" for dtype in dtypes):
        return len({dtype.kind for dtype in dtypes}) == 1
    are_text = (
        isinstance(column.dtype, pd.StringDtype)
        or (
            column.dtype == object
            and isinstance(column, pd.Series)
            and pd.api.types.infer_dtype(column) == "string"
        )
        for _, column in frame.items()
    )
    return all(are_text) and not _any(frame.isna())


def _any(flags: Frame) -> bool:
    return bool(dask.compute(flags.fillna(False).any().any())[0])
