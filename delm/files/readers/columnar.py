"""Tables that have types already: Parquet, data frames and structured arrays."""

from collections.abc import Iterator
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from delm.data.tables import Kind, as_numbers, as_text, kind_of, zone_of
from delm.files.readers.base import PIECE_BYTES, File, Piece, Selection


def open_parquet(file: File, stream: IO[bytes]) -> tuple[list[str], pyarrow.parquet.ParquetFile]:
    """Its columns, without an index that pandas did not name."""
    try:
        parquet = pyarrow.parquet.ParquetFile(
            stream, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
        )
    except (pa.ArrowException, OSError) as error:
        raise file.damaged(error) from error
    return [
        name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")
    ], parquet


def parquet_pieces(
    file: File, parquet: pyarrow.parquet.ParquetFile, selection: Selection
) -> Iterator[Piece]:
    columns = list({**selection.names, **selection.kept})
    batches = parquet.iter_batches(
        max(1, PIECE_BYTES // (16 * len(columns))), columns=columns, use_threads=False
    )
    try:
        for batch in batches:
            yield selected(pa.table(batch), selection)
    except (pa.ArrowException, OSError) as error:
        raise file.damaged(error) from error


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
    columns |= {
        name: storable(table[source], source, None) for source, name in selection.kept.items()
    }
    return Piece(pa.table(columns))


def storable(column: pa.ChunkedArray, name: str, kind: Kind | None) -> pa.ChunkedArray:
    """As one of the few types that a dataset stores."""
    types, given = pa.types, column.type
    is_text = types.is_string(given) or types.is_large_string(given) or types.is_string_view(given)
    try:
        if is_text or types.is_dictionary(given) or types.is_binary(given) or kind == "category":
            return pc.cast(column, pa.string())
        if types.is_timestamp(given) or types.is_date(given):
            return pc.cast(column, pa.timestamp("us", getattr(given, "tz", None)), safe=False)
        if types.is_boolean(given) or types.is_float32(given):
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
