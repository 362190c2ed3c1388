"""`delm.convert`, which streams users' files into a zarr dataset, and the same for data frames."""

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import reduce
from itertools import islice
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import zarr

from delm.data.columns import to_numpy
from delm.data.kinds import is_dask_frame
from delm.data.secrets import hiding_secrets
from delm.data.splits import ByColumn
from delm.engine.progress import Verbosity, progress_bar
from delm.files.growing import GrowingDataset, growing_dataset
from delm.files.readers.arrays import of_xarray
from delm.files.readers.base import PIECE_BYTES, File, OpenFile, Options, Piece
from delm.files.readers.columnar import from_frame, of_tables
from delm.files.readers.detect import (
    is_svmlight,
    list_files,
    of_named_arrays,
    open_source,
    refuse_columns,
)
from delm.files.readers.labels import by_position
from delm.files.readers.svmlight import svmlight_shapes
from delm.files.splitting import RowSplitter, at_random, by_column
from delm.input_types import ColumnName, Data, Frame
from delm.storage.datasets import open_dataset
from delm.storage.stores import Location, Path, StorageOptions, is_store, mark_of, open_root
from delm.storage.tables import FIELD, TableReader
from delm.tables.schema import Field, kind_of
from delm.tables.type_inference import SPELLINGS

Names = str | int | Sequence[str | int] | None


@hiding_secrets()
def convert(
    inputs: Path | Sequence[Path],
    path: Path,
    *,
    target: Names = None,
    x: str | None = None,
    labels: Path | None = None,
    drop: Names = None,
    text: Names = None,
    na: Names = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    header: bool | None = None,
    skip_lines: int | Sequence[int] = (),
    encoding: str | None = None,
    image_size: tuple[int, int] | None = None,
    test_path: Path | None = None,
    test_fraction: float = 0.2,
    groups: str | None = None,
    order_by: str | None = None,
    random_state: int = 0,
    append: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    verbose: Verbosity = "auto",
) -> dict[str, int]:
    """Stream files into a compressed, checksummed zarr dataset that `open_dataset` reads.

    The format is detected from the content: CSV and other delimited text, Excel, JSON, Parquet,
    Arrow, ORC, ARFF, .npy, .npz, HDF5, NetCDF, MATLAB, idx, svmlight, zarr, or a folder of images
    with a subfolder for each class. Files may be compressed. If the conversion fails, any dataset
    already at `path` is unchanged.

    Parameters
    ----------
    inputs : path, URL or glob pattern, or a list of them
    path : path or URL
        Where to write the dataset.
    target : str, int or list, optional
        The column or array that holds the targets. An integer is a column's position, from 0, or
        from the end if negative. Rows with a missing target are left out, with a warning.
    x : str, optional
        The name of the array of features, in a file that has several arrays.
    labels : path, optional
        A separate file that holds the targets.
    drop : str or list, optional
        Columns to leave out.
    text : str or list, optional
        Columns to read as categories, even if they look like numbers.
    na : str or list, optional
        Strings to read as missing values, in addition to the usual ones.
    delimiter, decimal, date_order, header, encoding : optional
        How a text file was saved. By default these are detected. `decimal` is "." or ",", and
        `date_order` is "day-first" or "month-first".
    skip_lines : int or list, optional
        The numbers, from 1, of the lines of a text file or rows of a sheet to leave out.
    image_size : (height, width), optional
        Resize every image to this size.
    test_path : path or URL, optional
        Write a random `test_fraction` of the rows, drawn with `random_state`, to a test set here.
    test_fraction : float, default=0.2
    groups, order_by : str, optional
        Split by this column, as in `train_test_split`, instead of at random. This takes one more
        pass over the files. An append reuses the split point of the first conversion.
    random_state : int, default=0
    append : bool, default=False
        Add the rows to the dataset at `path`, if one exists.
    overwrite : bool, default=False
        Whether to replace a dataset that delm wrote. Nothing else is ever replaced.
    storage_options : dict, optional
        Passed to fsspec, for the inputs and the outputs.
    verbose : bool or "auto", default="auto"
        Whether to show progress.

    Returns
    -------
    counts : dict
        The numbers of "rows" and "test_rows" written, and of "rows_without_target" left out.
    """
    options = Options(
        targets=as_names(target),
        x=x,
        labels=None if labels is None else os.fspath(labels),
        drop=as_names(drop),
        text=as_names(text),
        na=as_names(na),
        delimiter=delimiter,
        decimal=decimal,
        date_order=date_order,
        header=header,
        skip_lines=np.atleast_1d(skip_lines).tolist(),
        encoding=encoding,
        image_size=image_size,
        storage_options=storage_options,
    )
    if append and overwrite:
        raise ValueError("append and overwrite contradict each other. Pass one.")
    if not isinstance(test_fraction, Real) or not 0 < float(test_fraction) < 1:
        raise ValueError(f"test_fraction must be between 0 and 1, not {test_fraction!r}.")
    if (groups or order_by) and (test_path is None or (groups and order_by)):
        raise ValueError(
            "Give one of groups and order_by, together with test_path (--test-output)."
        )
    paths = [path] if test_path is None else [path, test_path]
    if len({Location(each, storage_options).path for each in paths}) < len(paths):
        raise ValueError("The test rows need a path of their own.")
    files = list_files(
        [inputs] if isinstance(inputs, str | os.PathLike) else inputs, storage_options
    )
    with ExitStack() as stack:
        outputs = [
            stack.enter_context(growing_dataset(p, append, overwrite, storage_options))
            for p in paths
        ]
        fraction = 0.0 if test_path is None else test_fraction
        is_test = at_random(fraction, seed=[random_state, outputs[0].n_rows])
        if column := groups or order_by:
            rule = ByColumn("groups" if groups else "order_by", random_state)
            pieces = _labelled_pieces(files, _validated(replace(options, drop=()), files))
            is_test = stack.enter_context(
                by_column(rule, column, pieces, test_fraction, outputs[0])
            )
        return write_files(files, options, outputs, verbose, is_test)


def _labelled_pieces(files: list[File], options: Options) -> Iterator[Piece]:
    """Stream the rows of all the files, leaving out rows whose target is missing."""
    for file in files:
        with warnings.catch_warnings(action="ignore"), _open_input(file, options) as source:
            for piece, targets in _with_targets(source):
                yield _select_rows(piece, _has_targets(piece, targets))


def as_names(names: Names) -> list[str]:
    """Return a list of strings, given None, one name or position, or several."""
    if names is None:
        return []
    return list(map(str, [names] if isinstance(names, str | int) else names))


def write_files(
    files: list[File],
    options: Options,
    outputs: list[GrowingDataset],
    verbose: Verbosity,
    is_test: RowSplitter = lambda n_rows: np.zeros(n_rows, bool),
) -> dict[str, int]:
    """Append the files' rows to `outputs`, and return the counts that `convert` documents.

    Rows whose target is missing are left out. A second output gets the rows that `is_test` marks.
    """
    options = _validated(options, files)
    if not (outputs[0].expected or options.expected.row_shape) and all(map(is_svmlight, files)):
        options = replace(options, expected=svmlight_shapes(files))
    n_unlabelled = 0
    given = options.expected
    with progress_bar(verbose, "Converting", None) as bar:
        for file in files:
            expected = None if options.keep else outputs[0].expected
            if expected:  # each file must match the rows that are already written
                expected = replace(
                    expected,
                    spelling={**given.spelling, **expected.spelling},
                    reading=given.reading,
                    target=given.target,
                )
                options = replace(
                    options, expected=expected, targets=outputs[0].targets or options.targets
                )
            with _open_input(file, options) as source:
                for piece, targets in _with_targets(source):
                    piece = _with_null_columns_typed(piece, files, options)
                    labelled = _select_rows(piece, _has_targets(piece, targets))
                    n_unlabelled += len(piece) - len(labelled)
                    tested = is_test(len(labelled))
                    for output, rows in zip(outputs, (~tested, tested), strict=False):
                        output.append(_select_rows(labelled, rows), source.columns, targets, file)
                    bar.update(len(piece))
            for output in outputs:
                output.note_spelling(source.spelling)
    written = [output.n_rows - output.n_rows_before for output in outputs]
    if not all(output.n_rows for output in outputs):
        problem = "too few rows" if any(written) else "no rows"
        problem = "no rows with a target" if n_unlabelled else problem
        raise ValueError(f"{files[0]} holds {problem}.")
    if n_unlabelled:
        warnings.warn(f"Left out {n_unlabelled:,} rows that have no target.", stacklevel=3)
    return {"rows": written[0], "test_rows": sum(written[1:]), "rows_without_target": n_unlabelled}


def _with_null_columns_typed(piece: Piece, files: list[File], options: Options) -> Piece:
    """Type each all-null column like the first later file that has its type, or else as float64."""
    table = piece.X
    for i, field in enumerate(table.schema if isinstance(table, pa.Table) else ()):
        if pa.types.is_null(field.type):
            firsts = (
                first.X
                for file in files[1:]
                for first in islice(_labelled_pieces([file], options), 1)
            )
            fields = (rows.field(field.name) for rows in firsts if field.name in rows.column_names)
            typed = (each for each in fields if not pa.types.is_null(each.type))
            found = next(typed, field.with_type(pa.float64()))
            table = table.set_column(i, found, table[i].cast(found.type))
    return replace(piece, X=table)


def write_frame(
    path: Path,
    X: Frame,
    y: Data | None,
    y_names: list[ColumnName] | None,
    overwrite: bool,
    storage_options: StorageOptions,
) -> None:
    """Write a pandas or Dask data frame, and any targets, as a dataset that is a table."""
    names = list(map(str, X.columns))
    if len(set(names)) < len(names):
        raise ValueError("Some columns of X share a name. Rename all but one of each.")
    step = max(1, PIECE_BYTES // (16 * len(names)))
    if is_dask_frame(X):
        frames = (part.compute() for part in X.to_delayed())
    else:
        frames = (X.iloc[start : start + step] for start in range(0, len(X), step))
    source = OpenFile((Piece(_storable(frame)) for frame in frames if len(frame)), names)
    if y is not None:
        source = by_position(source, _row_blocks(y), "X")
    with growing_dataset(path, False, overwrite, storage_options) as output:
        for piece, targets in _with_targets(source, y_names):
            output.append(piece, names, targets, "X")
        if not output.n_rows:
            raise ValueError("X has no rows.")


def _storable(frame: pd.DataFrame) -> pa.Table:
    """Convert a frame to the Arrow types that a dataset stores. Text is not parsed or trimmed."""
    table = from_frame(frame)
    for i, (name, given) in enumerate(zip(table.column_names, table.schema.types, strict=True)):
        column, kind, note = table[i].combine_chunks(), kind_of(given), None
        if kind in (None, "category"):
            column = column.cast(pa.string())
            note = kind and {FIELD: json.dumps(Field(kind, is_declared=True).stored())}
        elif given == pa.uint64() and (pc.max(column).as_py() or 0) >= 2**63:
            raise ValueError(
                f"Column {name!r} holds integers of 2**63 or more, which a table cannot store "
                "exactly. Convert it to text or to float."
            )
        else:
            field = Field(kind, getattr(given, "tz", None) or "")
            column, note = field.cast(column), {FIELD: json.dumps(field.stored())}
        table = table.set_column(i, pa.field(name, column.type, metadata=note), column)
    return table


def _validated(options: Options, files: list[File]) -> Options:
    """Validate the reading options, and turn the delimiters "tab" and "space" into characters."""
    for name, *choices in SPELLINGS.values():
        if (value := getattr(options, name)) not in (None, *choices):
            raise ValueError(f"{name} must be one of {tuple(choices)}, not {value!r}.")
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(
        options.delimiter or "", options.delimiter
    )
    if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be one character, 'tab' or 'space', not {delimiter!r}.")
    if options.labels and (files[1:] or options.targets):
        raise ValueError("A file of labels goes with one input, and without a target column.")
    if not files:
        raise ValueError("There are no inputs to convert.")
    return replace(options, delimiter=delimiter)


def _open_input(file: File, options: Options) -> AbstractContextManager[OpenFile]:
    """Open an input for streaming, whether it is an ordinary file or a zarr store."""
    if not is_store(file.url, file.storage_options):
        return open_source(file, options)
    root = open_root(file.url, file.storage_options)
    mark = mark_of(root)
    if table := mark.get("table"):
        reader = TableReader.open(root, table["columns"], mark["n_rows"])
        targets = options.targets or ([] if options.expected.fields else table["targets"])
        raw = of_tables(file, list(reader.records), reader.tables)
        options = replace(options, targets=targets, text=[*options.text, *reader.declared])
        return nullcontext(replace(raw.opened(options), columns=table["source_columns"]))
    if isinstance(root, zarr.Group) and not mark and not options.x and "X" not in root:
        import xarray as xr

        with suppress(KeyError):  # raised for a group that xarray did not write
            dataset = xr.open_zarr(
                root.store, root.path, chunks=None, consolidated=False, decode_timedelta=False
            )
            return nullcontext(of_named_arrays(file, of_xarray(dataset), options))
    refuse_columns(file, "a zarr array", options.drop)
    name = options.targets[0] if options.targets else None if options.ignores_targets else "y"
    X, y = open_dataset(file.url, options.x or "X", name, storage_options=file.storage_options)
    source = OpenFile(map(Piece, _row_blocks(X)))
    return nullcontext(source if y is None else by_position(source, _row_blocks(y), file))


def _row_blocks(array: Any) -> Iterator[np.ndarray]:
    if not isinstance(array, da.Array):
        return iter([to_numpy(array[:])])
    whole_rows = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
    return (to_numpy(block.compute()) for block in whole_rows.to_delayed().ravel())


def _with_targets(
    source: OpenFile, own_names: list[ColumnName] | None = None
) -> Iterator[tuple[Piece, Sequence[str]]]:
    """Yield each piece of a file's rows, with the names of its target columns.

    A table whose targets came separately gets them as further columns. Those are named by
    `own_names` if there are several and no column has such a name, and otherwise after "y".
    """
    for piece in source.pieces:
        if piece.y is None or not isinstance(piece.X, pa.Table):
            yield piece, source.targets
            continue
        labels = _storable(pd.DataFrame(piece.y).infer_objects())
        stem = "y"
        while stem in source.columns:
            stem += "_"
        names = [stem + suffix * (piece.y.ndim > 1) for suffix in labels.column_names]
        if own_names and piece.y.ndim > 1 and not set(map(str, own_names)) & set(source.columns):
            names = list(map(str, own_names))
        table = piece.X
        for name, column in zip(names, labels.columns, strict=True):
            table = table.append_column(name, column)
        yield Piece(table), names


def _has_targets(piece: Piece, targets: Sequence[str]) -> np.ndarray:
    if piece.y is not None:
        return np.asarray(pd.notna(piece.y).reshape(len(piece), -1).all(axis=1))
    are_missing = [np.asarray(pc.is_null(piece.X[name], nan_is_null=True)) for name in targets]
    return ~reduce(np.logical_or, are_missing, np.zeros(len(piece), bool))


def _select_rows(piece: Piece, rows: np.ndarray) -> Piece:
    if rows.all():
        return piece
    if isinstance(piece.X, pa.Table):
        return Piece(piece.X.filter(rows))
    return Piece(piece.X[rows], None if piece.y is None else piece.y[rows])
