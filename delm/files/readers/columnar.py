"""Readers of tables whose columns are already typed: Parquet, Arrow, ORC, ARFF and data frames."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pyarrow.parquet

from delm.data.kinds import is_pandas
from delm.files.readers.base import PIECE_BYTES, File, Options, require_fits_in_memory
from delm.files.readers.tables import RawRows, RawTable
from delm.tables.frames import to_arrow
from delm.tables.names import find_columns

# Given column names and n, yields those columns of a table, about n rows at a time.
Batches = Callable[[list[str], int], Iterator[pa.RecordBatch]]
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def _table(file: File, schema: pa.Schema, batches: Batches, options: Options) -> RawTable:
    """Wrap Arrow batches as a `RawTable`, flattening any list or struct column that is needed."""

    def tables(columns: list[str], width: int) -> Iterator[pa.Table]:
        with _reporting_damage(file):
            for batch in batches(columns, max(1, PIECE_BYTES // (16 * width))):
                yield pa.table(batch).select(columns)

    own = [name for name in schema.names if not _UNNAMED_INDEX.fullmatch(name)]
    dropped = {own[i] for i in find_columns(options.drop, own) if i is not None}
    needed = options.expected.fields
    parts = {name: [name] for name in own}
    for name in own:
        is_needed = not needed or any(each.startswith(name) for each in needed)
        if pa.types.is_nested(schema.field(name).type) and name not in dropped and is_needed:
            samples = (table.drop_null() for table in tables([name], 2**10))
            sample = next(filter(len, samples), None)
            if sample is not None:
                parts[name] = _flatten_column(sample).column_names

    def flattened(wanted: list[str]) -> Iterator[pa.Table]:
        used = set(wanted)
        sources = [name for name in own if used.intersection(parts[name])]
        nested = {name: parts[name] for name in sources if parts[name] != [name]}
        return (_with_flattened(table, nested) for table in tables(sources, len(wanted)))

    return of_tables(file, [part for names in parts.values() for part in names], flattened)


def of_tables(
    file: File,
    names: Sequence[str],
    tables: Callable[[list[str]], Iterator[pa.Table | pd.DataFrame]],
) -> RawTable:
    """Make a `RawTable` from a function that yields given columns as Arrow or pandas tables."""

    def rows(wanted: list[str]) -> Iterator[Callable[[], RawRows]]:
        n_before = 0
        for table in tables(wanted):
            arrow = from_frame(table) if is_pandas(table) else table
            yield partial(RawRows.counted, arrow, n_before)
            n_before += len(table)

    return RawTable(file, list(names), rows)


def _flatten_column(table: pa.Table, width: int | None = None) -> pa.Table:
    """Flatten a table of one struct or list column into one column per field or list entry."""
    (name,), (column,) = table.column_names, table.columns
    if pa.types.is_struct(column.type):
        return table.flatten()
    if pa.types.is_map(column.type) or pa.types.is_union(column.type):
        raise ValueError(f"Column {name!r} holds {column.type}. Leave it out with --drop.")
    lengths = pc.unique(pc.list_value_length(column).drop_null()).to_pylist()
    if len({*lengths, width or lengths[0]}) > 1 or 0 in lengths:
        raise ValueError(
            f"The lists in column {name!r} differ in length. Leave it out with --drop."
        )
    return pa.table({f"{name}_{i}": pc.list_element(column, i) for i in range(width or lengths[0])})


def _with_flattened(table: pa.Table, nested: dict[str, list[str]]) -> pa.Table:
    """Return the table with a plain column added for each element of its list or struct columns.

    `nested` maps the name of each such column to the names of the new columns.
    """
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, parts in nested.items():
        columns |= dict(
            zip(parts, _flatten_column(table.select([name]), len(parts)).columns, strict=True)
        )
    return pa.table(columns)


@contextmanager
def _reporting_damage(file: File) -> Iterator[None]:
    """Report Arrow and I/O errors as a damaged file."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise file.damaged(error) from error


def open_parquet(file: File, stream: IO[bytes], options: Options) -> RawTable:
    with _reporting_damage(file):
        parquet = pyarrow.parquet.ParquetFile(
            stream,
            buffer_size=2**16,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",
        )
    return _table(
        file,
        parquet.schema_arrow,
        lambda columns, n: parquet.iter_batches(n, columns=columns, use_threads=False),
        options,
    )


def open_partitioned(folder: File, paths: list[str], options: Options) -> RawTable:
    """Open Hive-partitioned Parquet, where folder names such as `year=2030` add columns."""
    filesystem, root = folder.locate()
    form = pyarrow.dataset.ParquetFileFormat(
        coerce_int96_timestamp_unit="us", page_checksum_verification=True
    )
    with _reporting_damage(folder):
        parts = pyarrow.dataset.dataset(paths, format=form, filesystem=filesystem).get_fragments()
        schema = pa.unify_schemas(
            [part.physical_schema for part in parts], promote_options="permissive"
        )
        # polars also writes a partition column inside the files. If so, keep its type from there.
        keys = dict.fromkeys(re.findall(r"([^/]+)=[^/]*/", "/".join(p[len(root) :] for p in paths)))
        fields = [
            schema.field(k) if k in schema.names else pa.field(k, _partition_type(k, paths))
            for k in keys
        ]
        whole = pyarrow.dataset.dataset(
            paths,
            pa.unify_schemas([schema, pa.schema(fields)]),
            partitioning=pyarrow.dataset.partitioning(pa.schema(fields), flavor="hive"),
            format=form,
            filesystem=filesystem,
            partition_base_dir=root,
        )

    def batches(columns: list[str], n_rows: int) -> Iterator[pa.RecordBatch]:
        for part in whole.get_fragments():
            yield from part.to_batches(
                whole.schema, columns, batch_size=n_rows, batch_readahead=1, use_threads=False
            )

    return _table(folder, whole.schema, batches, options)


def _partition_type(key: str, paths: list[str]) -> pa.DataType:
    """Return a partition key's type: int64, unless that would alter a value such as "007"."""
    values = {value for path in paths for value in re.findall(rf"/{re.escape(key)}=([^/]*)/", path)}
    is_whole = re.compile(r"0|-?[1-9]\d{0,17}|__HIVE_DEFAULT_PARTITION__").fullmatch
    return pa.int64() if all(map(is_whole, values)) else pa.string()


def open_arrow(file: File, stream: IO[bytes], options: Options, is_stream: bool) -> RawTable:
    """Open an Arrow IPC file (Feather) or an Arrow IPC stream."""

    def reader() -> pa.ipc.RecordBatchStreamReader | pa.ipc.RecordBatchFileReader:
        stream.seek(0)
        return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(stream)

    def batches(columns: list[str], n_rows: int) -> Iterator[pa.RecordBatch]:
        opened = reader()
        for batch in (
            opened if is_stream else map(opened.get_batch, range(opened.num_record_batches))
        ):
            yield from pa.table(batch).to_batches(n_rows)

    with _reporting_damage(file):
        return _table(file, reader().schema, batches, options)


def open_orc(file: File, stream: IO[bytes], options: Options) -> RawTable:
    from pyarrow import orc

    with _reporting_damage(file):
        opened = orc.ORCFile(stream)
    return _table(
        file,
        opened.schema,
        lambda columns, _: (opened.read_stripe(i, columns) for i in range(opened.nstripes)),
        options,
    )


def open_arff(file: File, stream: IO[bytes], options: Options) -> RawTable:
    from scipy.io import arff

    require_fits_in_memory(20 * stream.seek(0, io.SEEK_END), file, "CSV")
    stream.seek(0)
    try:
        records, _ = arff.loadarff(io.StringIO(stream.read().decode("utf-8-sig"), newline=None))
    except Exception as error:  # SciPy raises many types of exception
        raise ValueError(
            f"{file} cannot be read as ARFF of numbers, categories and dates ({error!r}). "
            "Save it as CSV."
        ) from error
    frame = pd.DataFrame(records)
    for name in frame.select_dtypes(object):
        texts = frame[name].map(lambda value: None if value == b"?" else value.decode().strip("'"))
        frame[name] = texts.astype("category")
    return of_tables(file, list(frame), lambda _: iter([frame]))


def from_frame(frame: pd.DataFrame) -> pa.Table:
    columns = [to_arrow(column) for _, column in frame.items()]
    return pa.Table.from_arrays(columns, list(map(str, frame.columns)))
