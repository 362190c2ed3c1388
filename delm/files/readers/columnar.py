"""Tables that have types already: Parquet, Arrow, ORC, ARFF and data frames."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pyarrow.parquet

from delm.data.labels import find_columns
from delm.data.values import Kind, as_numbers, as_text, kind_of, zone_of
from delm.files.readers.base import PIECE_BYTES, File, Options, Piece, Selection, require_room


@dataclass(frozen=True)
class Typed:
    """An open table. `batches(columns, n_rows)` streams those columns, about n rows at a time."""

    file: File
    schema: pa.Schema
    batches: Callable[[list[str], int], Iterator[Any]]

    def tables(self, columns: list[str], width: int) -> Iterator[pa.Table]:
        with _as_damage(self.file):
            for batch in self.batches(columns, max(1, PIECE_BYTES // (16 * width))):
                yield pa.table(batch).select(columns)

    def opened(self, options: Options) -> tuple[Iterator[Piece], list[str], list[str]]:
        """Give the pieces, the names of all the columns, and those of the targets."""
        # Without an index that pandas did not name.
        own = [name for name in self.schema.names if not name.startswith("__index_level_")]
        dropped = {own[i] for i in find_columns(options.drop, own) if i is not None}
        needed = options.expected.kinds
        parts = {name: [name] for name in own}
        for name in own:
            is_needed = not needed or any(each.startswith(name) for each in needed)
            if (
                pa.types.is_nested(self.schema.field(name).type)
                and name not in dropped
                and is_needed
            ):
                samples = (table.drop_null() for table in self.tables([name], 2**10))
                if (sample := next(filter(len, samples), None)) is not None:
                    parts[name] = _flat(sample).column_names
        columns = [part for names in parts.values() for part in names]
        selection = Selection.of(columns, options, self.file)
        used = {**selection.names, **selection.kept}
        sources = [name for name in own if used.keys() & parts[name]]
        nested = {name: parts[name] for name in sources if parts[name] != [name]}
        pieces = (
            selected(_spread(table, nested), selection) for table in self.tables(sources, len(used))
        )
        return pieces, columns, selection.targets


def _flat(table: pa.Table, width: int | None = None) -> pa.Table:
    """Give each field of a struct, and each entry of a list, its own column."""
    (name,), (column,) = table.column_names, table.columns
    if pa.types.is_struct(column.type):
        return table.flatten()
    lengths = pc.unique(pc.list_value_length(column).drop_null()).to_pylist()
    if len({*lengths, width or lengths[0]}) > 1 or 0 in lengths:
        raise ValueError(
            f"The lists in column {name!r} differ in length. Leave it out with --drop."
        )
    return pa.table({f"{name}_{i}": pc.list_element(column, i) for i in range(width or lengths[0])})


def _spread(table: pa.Table, nested: dict[str, list[str]]) -> pa.Table:
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, parts in nested.items():
        columns |= dict(zip(parts, _flat(table.select([name]), len(parts)).columns, strict=True))
    return pa.table(columns)


@contextmanager
def _as_damage(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise file.damaged(error) from error


def open_parquet(file: File, stream: IO[bytes]) -> Typed:
    with _as_damage(file):
        parquet = pyarrow.parquet.ParquetFile(
            stream,
            buffer_size=2**16,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",
        )
    return Typed(
        file,
        parquet.schema_arrow,
        lambda columns, n: parquet.iter_batches(n, columns=columns, use_threads=False),
    )


def open_partitioned(folder: File, paths: list[str]) -> Typed:
    """Open Parquet files whose folders' names, such as `year=2030`, hold further columns."""
    filesystem, root = fsspec.url_to_fs(folder.url, **(folder.storage_options or {}))
    form = pyarrow.dataset.ParquetFileFormat(
        coerce_int96_timestamp_unit="us", page_checksum_verification=True
    )
    options = {
        "format": form,
        "filesystem": filesystem,
        "partitioning": "hive",
        "partition_base_dir": root,
    }
    with _as_damage(folder):
        parts = pyarrow.dataset.dataset(paths, **options)
        schemas = [parts.schema, *(part.physical_schema for part in parts.get_fragments())]
        whole = pyarrow.dataset.dataset(
            paths, pa.unify_schemas(schemas, promote_options="permissive"), **options
        )

    def batches(columns: list[str], n_rows: int) -> Iterator[Any]:
        for part in whole.get_fragments():
            yield from part.to_batches(
                whole.schema, columns, batch_size=n_rows, batch_readahead=1, use_threads=False
            )

    return Typed(folder, whole.schema, batches)


def open_arrow(file: File, stream: IO[bytes], is_stream: bool) -> Typed:
    """Open Feather, or an Arrow stream."""

    def reader() -> Any:
        stream.seek(0)
        return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(stream)

    def batches(columns: list[str], n_rows: int) -> Iterator[Any]:
        opened = reader()
        for batch in (
            opened if is_stream else map(opened.get_batch, range(opened.num_record_batches))
        ):
            yield from pa.table(batch).to_batches(n_rows)

    with _as_damage(file):
        return Typed(file, reader().schema, batches)


def open_orc(file: File, stream: IO[bytes]) -> Typed:
    from pyarrow import orc

    with _as_damage(file):
        opened = orc.ORCFile(stream)
    return Typed(
        file,
        opened.schema,
        lambda columns, _: (opened.read_stripe(i, columns) for i in range(opened.nstripes)),
    )


def open_arff(file: File, stream: IO[bytes]) -> Typed:
    from scipy.io import arff

    require_room(20 * stream.seek(0, io.SEEK_END), file, "CSV")
    stream.seek(0)
    try:
        records, _ = arff.loadarff(io.StringIO(stream.read().decode("utf-8-sig"), newline=None))
    except Exception as error:  # SciPy raises many kinds
        raise ValueError(
            f"{file} cannot be read as ARFF of numbers, categories and dates ({error!r}). "
            "Save it as CSV."
        ) from error
    frame = pd.DataFrame(records)
    for name in frame.select_dtypes(object):
        frame[name] = frame[name].map(
            lambda value: None if value == b"?" else value.decode().strip("'")
        )
    return Typed(file, (table := from_frame(frame)).schema, lambda _, n: iter(table.to_batches(n)))


def from_frame(frame: pd.DataFrame) -> pa.Table:
    def converted(column: pd.Series) -> Any:
        kind, dtype = kind_of(column), column.dtype
        if kind is None or (kind == "category" and not isinstance(dtype, pd.StringDtype)):
            return pa.array(as_text(column), pa.string())
        if isinstance(dtype, pd.SparseDtype):
            return converted(column.sparse.to_dense())
        if kind == "date" and dtype.kind != "M":
            return pa.array(pd.to_datetime(column, utc=bool(zone_of(column))), from_pandas=True)
        inferred = pd.api.types.infer_dtype(column)
        if (
            kind == "number"
            and inferred == "integer"
            and column.notna().any()
            and int(column.max()) >= 2**63
        ):
            raise ValueError(
                f"Column {column.name!r} holds integers of 2**63 or more, which a table cannot "
                "store exactly. Convert it to text or to float."
            )
        if kind == "number" and inferred in ("decimal", "mixed-integer-float"):
            return pa.array(as_numbers(column, kind), from_pandas=True)
        return pa.array(column, from_pandas=True)

    return pa.Table.from_arrays(
        [converted(column) for _, column in frame.items()], list(map(str, frame.columns))
    )


def selected(table: pa.Table, selection: Selection) -> Piece:
    columns = {
        name: storable(table[source], source, selection.kinds.get(source))
        for source, name in selection.names.items()
    }
    columns |= {name: _as_written(table[source], source) for source, name in selection.kept.items()}
    return Piece(pa.table(columns))


def _as_written(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Give a column that is only copied: as text, unless a stored type holds it exactly."""
    types, given = pa.types, column.type
    if types.is_timestamp(given):
        return column
    is_inexact = given == pa.uint64() or types.is_decimal(given) or types.is_time(given)
    return storable(column, name, "category" if is_inexact else None)


def storable(column: pa.ChunkedArray, name: str, kind: Kind | None) -> pa.ChunkedArray:
    """As one of the few types that a dataset stores."""
    types, given = pa.types, column.type
    is_text = types.is_string(given) or types.is_large_string(given) or types.is_string_view(given)
    try:
        if is_text or types.is_dictionary(given) or types.is_binary(given) or kind == "category":
            return pc.cast(column, pa.string())
        if (
            types.is_timestamp(given)
            or types.is_date(given)
            or (types.is_null(given) and kind == "date")
        ):
            return pc.cast(column, pa.timestamp("us", getattr(given, "tz", None)), safe=False)
        if (
            types.is_boolean(given)
            or types.is_float32(given)
            or (types.is_null(given) and not kind)
        ):
            return column
        if types.is_duration(given):
            return pc.divide(
                pc.cast(pc.cast(column, pa.duration("us"), safe=False), pa.int64()).cast(
                    pa.float64(), safe=False
                ),
                864e8,
            )
        return pc.cast(column, pa.int64() if types.is_integer(given) else pa.float64())
    except pa.ArrowException as error:
        raise ValueError(
            f"Column {name!r} has the type {given}, which delm cannot use ({error}). "
            "Leave it out with --drop."
        ) from None
