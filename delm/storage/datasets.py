"""Open and write datasets and arrays in zarr."""

import re
import uuid
from contextlib import ExitStack
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, NoReturn

import dask.array as da
import numpy as np
import zarr
from dask.tokenize import tokenize
from zarr.storage import LocalStore

from delm.data.cf_conventions import unpacked
from delm.data.columns import Column
from delm.data.dataset import Block, Columns, Dataset
from delm.data.inputs import as_array, open_columns
from delm.data.kinds import NamedArray, is_dask_frame, is_frame
from delm.data.secrets import hiding_secrets
from delm.data.zarr_arrays import create_array, for_writing, is_reachable, lazy_zarr
from delm.engine.fingerprints import digest_of_layers, fingerprint
from delm.engine.mapping import parts_of
from delm.engine.pairing import require_known_order
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.engine.progress import Verbosity
from delm.input_types import Data, Json
from delm.storage.checkpoints import checkpointing
from delm.storage.encoding import decode, encode
from delm.storage.stores import (
    Location,
    Path,
    StorageOptions,
    check_destination,
    create_root,
    mark_of,
    open_root,
    unfinished_mark,
    writing,
)
from delm.tables.names import find_named

if TYPE_CHECKING:
    import dask.dataframe as dd


class _DefaultName(str):
    """Marks the default `y="y"`, to tell it from a column name "y" that the user passes."""


_DEFAULT_Y = _DefaultName("y")


@hiding_secrets()
def open_dataset(
    path: Path, x: str = "X", y: str | None = _DEFAULT_Y, *, storage_options: StorageOptions = None
) -> tuple[Any, da.Array | None]:
    """Open a zarr dataset lazily. Only its metadata is read.

    Parameters
    ----------
    path : path, URL or zarr store
        A zarr group (format 2 or 3, perhaps zipped), or a single array, which is taken as X.
        xarray's scale, offset and fill values are applied.
    x, y : str
        The names of the features and the targets in the group. ``y=None`` leaves the targets out.
        For a table, `y` may name any column, and defaults to the targets stored with the table.
    storage_options : dict, optional
        Passed to fsspec.

    Returns
    -------
    X : dask.array.Array of shape (n_rows, ...), or dask.dataframe.DataFrame for a table
        An all-numeric frame opens as an array that keeps its column names for the estimators.
    y : dask.array.Array, or None if there is no array named "y"
    """
    root = open_root(path, storage_options)
    if isinstance(root, zarr.Array):
        return _lazy(root, path), None
    mark = mark_of(root)
    if mark.get("kind") == "model":
        raise ValueError(f"{path} is a model, not a dataset. Open it with delm.load.")
    if "table" in mark:
        return _open_table(root, mark, y, path)

    def member(name: str, parameter: str) -> da.Array:
        array = root.get(name)
        if isinstance(array, zarr.Array):
            rows = _lazy(array, path, mark.get("n_rows"))
            names = mark.get("names", {}).get(name)
            return rows if names is None else NamedArray.of(rows, decode(names, _no_array))
        if name in mark.get("arrays", ()):
            raise ValueError(f"{path} has lost its array {name!r}. Restore it or write it again.")
        raise ValueError(
            f"{path} has no array {name!r}. It has {sorted(root.array_keys())}: "
            f"name one with {parameter}."
        )

    X = member(x, "x= (--x)")
    if y is None or (y == "y" and y not in root and y not in mark.get("arrays", ())):
        return X, None
    targets = member(y, "y= (--target)")
    if len(X) != len(targets):
        raise ValueError(
            f"In {path}, {x} has {len(X)} rows but {y} has {len(targets)}. "
            "Write it again with one target per row."
        )
    return X, targets.astype(np.int64) if y == "y" and mark.get("labels_are_whole") else targets


def _no_array(name: str, *_: object) -> NoReturn:
    raise TypeError("A column's name cannot be an array.")


def _lazy(array: zarr.Array, path: Path, n_rows: int | None = None) -> da.Array:
    if array.ndim == 0:
        raise ValueError(f"{array.basename} in {path} is a scalar, not an array of rows.")
    if n_rows is not None and n_rows < array.shape[0]:  # hide the rows of a failed append
        metadata = array.metadata.update_shape((n_rows, *array.shape[1:]))
        array = zarr.Array(zarr.AsyncArray(metadata, array.store_path))
    values = unpacked(array)
    return lazy_zarr(values) if isinstance(values, zarr.Array) else values


def _open_table(
    root: zarr.Group, mark: Json, y: str | None, path: Path
) -> "tuple[dd.DataFrame, da.Array | None]":
    from delm.storage.tables import TableReader

    columns, targets = mark["table"]["columns"], mark["table"]["targets"]
    names = [column["name"] for column in columns]
    if y is not None and not isinstance(y, _DefaultName) and (y != "y" or y in names):
        targets = find_named([y], names, "y= (--target)", path)

    def reader(wanted: list[str]) -> TableReader:
        by_name = dict(zip(names, columns, strict=True))
        return TableReader.open(root, [by_name[name] for name in wanted], mark["n_rows"])

    X = reader([name for name in names if name not in targets]).lazy_frame()
    return X, reader(targets).lazy_array() if targets and y is not None else None


def write_arrays(
    engine: Engine, draft: Location, given: dict[str, Data | None], names: Json
) -> None:
    """Write the arrays `given` into `draft` as a dataset, with their column `names`, if any."""
    names = {name: encode(each, name, _no_array) for name, each in names.items() if each}
    columns = open_columns({k: storable(v) for k, v in given.items()}, engine.column).columns
    named = {"names": names} if names else {}
    create_root(draft.store(), "dataset", arrays=list(columns), **named)
    for name, column in columns.items():
        write_column(engine, column, draft, name)


@hiding_secrets()
def write_array(
    path: Path,
    array: Data,
    *,
    overwrite: bool = False,
    checkpoint: Path | None = None,
    storage_options: StorageOptions = None,
    verbose: Verbosity = "auto",
) -> None:
    """Stream an array, such as lazy features or predictions, into a zarr array.

    The array appears at `path` only when complete, and a failure leaves an older array intact.

    Parameters
    ----------
    path : path or URL
    array : NumPy, zarr or Dask array of shape (n_rows, ...)
    overwrite : bool, default=False
        Whether to replace an array that delm wrote. Nothing else is ever replaced.
    checkpoint : path or URL, optional
        A folder that lets the same call resume at the chunks not yet written. `array` must be the
        unchanged output of `transform` or `predict`. Fingerprinting their input takes one pass.
    storage_options : dict, optional
        Passed to fsspec.
    verbose : bool or "auto", default="auto"
        Whether to show progress.
    """
    array = require_known_order(array) if is_dask_frame(array) else array
    with Engine(verbose) as engine, ExitStack() as stack:
        name = ""
        if checkpoint is not None:
            check_destination(path, "array", overwrite, storage_options)
            journal = stack.enter_context(checkpointing(checkpoint))
            name = journal.bind(engine, identity_of(engine, array), draft=uuid.uuid4().hex)["draft"]
        draft = stack.enter_context(writing(path, "array", overwrite, storage_options, name))
        column = open_columns({"X": storable(array)}, engine.column).columns["X"]
        write_column(engine, column, draft, "", unfinished_mark("array"))


def identity_of(engine: Engine, array: Data) -> Json:
    """Fingerprint the model and input behind a lazy prediction, for a checkpoint to compare."""
    if (parts := parts_of(array)) is None:
        raise ValueError(
            "A checkpoint can only recognise the lazy output of transform or predict, as it is. "
            "Pass that, or leave checkpoint out."
        )
    function, X = parts
    sample = function.empty(0)
    return {
        "model": digest_of_layers(function.layers),
        "output": f"{sample.shape[1:]} {sample.dtype} {tokenize(function.finish)}",
        "data": fingerprint(engine, Dataset(open_columns({"X": X}, engine.column))),
    }


def storable(data: Any) -> Any:
    """Convert data to an array for storing. In-memory objects become numbers if that is exact."""
    if data is None:
        return None
    dtypes = list(data.dtypes) if is_frame(data) and data.ndim == 2 else []
    if any(not isinstance(d, np.dtype) for d in dtypes) and all(d.kind in "biuf" for d in dtypes):
        data = data.astype(np.float64)  # which turns pandas' NA into NaN
    array = as_array(data)
    if isinstance(array, np.ndarray) and array.dtype.kind == "O":
        inferred = np.array(array.tolist())
        is_exact = inferred.dtype.kind != "f" or all(
            a == b or a != a for a, b in zip(inferred.ravel().tolist(), array.flat, strict=True)
        )
        return inferred if inferred.dtype.kind in "biufS" and is_exact else array
    return array


def write_column(
    engine: Engine, column: Column, draft: Location, name: str, mark: Json | None = None
) -> None:
    """Write `column` to the zarr array `name` in `draft`, skipping chunks already written."""
    store = draft.store()
    try:
        target = for_writing(zarr.open_array(store, path=name, mode="r+", zarr_format=3))
    except FileNotFoundError:
        target = create_array(store, name, column.shape, column.dtype)
    target.attrs.update(mark or {})
    if not prod(column.shape):
        return
    if not all(engine.executor.everywhere(partial(is_reachable, target))):
        raise OSError(
            "Not every worker can reach the folder being written. Use a shared folder or a URL."
        )
    dataset = Dataset(Columns({"X": column}))
    label = f"Writing {name}".strip()
    for rows in _unwritten_rows(target, draft):
        engine.reduce(dataset, Write(target), label, exact_tiles=True, rows=rows)
    if isinstance(store, LocalStore):  # remove the temporary files of killed writers
        for leftover in (store.root / name).rglob("*.partial"):
            leftover.unlink(missing_ok=True)


def _unwritten_rows(array: zarr.Array, place: Location) -> list[range]:
    """Return the ranges of rows that have no stored chunk. A chunk is never partly written."""
    keys = place.filesystem.find(f"{place.path}/{array.path}".rstrip("/") + "/c")
    found = (re.search(r"/c/(\d+)(/0)*$", key) for key in keys)
    height, (n_rows, *_) = array.chunks[0], array.shape
    written = sorted(int(match[1]) * height for match in found if match)
    starts = [0, *(start + height for start in written)]
    stops = [*written, n_rows]
    return list(filter(None, map(range, starts, stops)))


class Write(Reduction[None]):
    """A pass that writes rows to a zarr array, in whole chunks so that tasks never conflict.

    For the same reason, a repeated task is harmless.
    """

    def __init__(self, target: zarr.Array) -> None:
        self._target = target

    def cost(self, width: int, itemsize: int) -> Cost:
        # The cost of computing a lazy array is unknown, so assume enough to use every worker.
        return Cost(row_flops=1000 * width, tile_rows=self._target.chunks[0])

    def start(self) -> None:
        pass

    def accumulate(self, state: None, block: Block) -> None:
        rows, dtype = block.X, self._target.dtype
        if dtype.kind == "T":
            rows = _text(rows, block.start)
        elif not np.can_cast(rows.dtype, dtype, "safe" if dtype.kind == "S" else "same_kind"):
            raise TypeError(
                f"The array declares {dtype} but holds {rows.dtype}, so values would be lost. "
                "Give it the right dtype."
            )
        self._target[block.start : block.start + len(rows)] = rows

    def merge(self, state: None, other: None) -> None:
        pass


def _text(rows: np.ndarray, start: int) -> np.ndarray:
    """Convert strings, and labels such as dates or intervals, to NumPy's StringDType."""
    if rows.dtype.kind != "U":
        import pandas as pd

        printable = str, date, time, timedelta, Decimal, pd.Interval, pd.Period
        for index, value in np.ndenumerate(rows):
            if not isinstance(value, printable) or value is pd.NaT:
                raise TypeError(
                    f"An array of objects is stored as text, but row {start + index[0]} holds "
                    f"{value!r}. Fill it in, or convert the array to one type with astype."
                )
    return rows.astype(np.dtypes.StringDType())
