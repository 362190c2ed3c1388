"""Store tables in zarr, with one 2D array (a block) for all the columns of each type.

A column's record names its "block", and its "index" within that block. Text is stored as in Arrow:
the block holds each value's end offset in a separate array of UTF-8 bytes. A missing text has the
bitwise complement of its offset.
"""

import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import zarr

from delm.data.columns import READ_BYTES
from delm.data.kinds import NamedArray
from delm.data.subsets import Table
from delm.data.zarr_arrays import for_reading, read
from delm.input_types import Json
from delm.storage.appending import Appender, ZarrRows
from delm.storage.migrations import stored_field
from delm.tables.names import find_columns
from delm.tables.schema import Field

ColumnRecord = Json
# The name suffix of a column that is not a feature, and is only copied into the predictions.
KEPT = " (as written)"
# The key in an Arrow field's metadata that holds the column's `Field`, as JSON.
FIELD = b"delm"

_MISSING_INTEGER = np.iinfo(np.int64).min  # which is also NumPy's NaT
_TYPES = {
    "float32": pa.float32(),
    "float64": pa.float64(),
    "integer": pa.int64(),
    "boolean": pa.bool_(),
    "time": pa.timestamp("us"),
    "text": pa.string(),
}
_CHUNKS_PER_PARTITION = 4


def fields_of(columns: list[ColumnRecord]) -> dict[str, Field]:
    """Return each stored column's type, by name."""
    return {column["name"]: Field.restored(stored_field(column)) for column in columns}


def _type_of(column: ColumnRecord) -> pa.DataType:
    if column["type"] == "time":
        return pa.timestamp(column.get("unit", "us"), column.get("zone"))
    return _TYPES[column["type"]]


def _bytes_name(column: ColumnRecord) -> str:
    return f"{column['block']}.{column['index']}"


class TableWriter:
    """Appends Arrow tables to a zarr dataset. The caller saves `columns` in the root's metadata."""

    def __init__(self, columns: list[ColumnRecord], appenders: dict[str, Appender]) -> None:
        self.columns, self._appenders = columns, appenders

    @classmethod
    def create(cls, output: ZarrRows, schema: pa.Schema, targets: list[str]) -> "TableWriter":
        columns, widths, store = [], dict[str, int](), output.store
        for column in schema:
            unzoned = _TYPES["time"] if pa.types.is_timestamp(column.type) else column.type
            type_name = next(name for name, known in _TYPES.items() if known == unzoned)
            block = "target." * (column.name in targets) + type_name
            widths[block] = widths.get(block, 0) + 1
            record = {"name": column.name, "type": type_name, "block": block}
            if FIELD in (column.metadata or {}):
                record["field"] = json.loads(column.metadata[FIELD])
            if zone := getattr(column.type, "tz", None):
                record["zone"] = zone
            if getattr(column.type, "unit", "us") != "us":  # only in a `KEPT` column
                record["unit"] = column.type.unit
            record |= {"index": widths[block] - 1, "is_whole": True, "has_gaps": False}
            columns.append(record)
        height = int(np.clip(READ_BYTES // (8 * max(widths.values())), 16, 2**16))
        appenders = {}
        for block, width in widths.items():
            type_name = block.split(".")[-1]
            dtype = np.dtype(type_name if type_name.startswith("float") else np.int64)
            appenders[block] = Appender.create(store, block, (width,), dtype, height)
        for record in columns:
            if record["type"] == "text":
                name = _bytes_name(record)
                appenders[name] = Appender.create(store, name, (), np.dtype(np.uint8), 2**18)
        output.appenders |= appenders
        return cls(columns, appenders)

    @classmethod
    def resume(cls, output: ZarrRows, columns: list[ColumnRecord]) -> "TableWriter":
        for column in columns:
            output.appender(column["block"])
            if column["type"] == "text":
                ends = zarr.open_array(output.store, path=column["block"], mode="r")
                end = int(ends[output.n_rows - 1, column["index"]])  # type: ignore[arg-type]
                output.appender(_bytes_name(column), max(end, ~end))
        return cls([dict(column) for column in columns], output.appenders)

    def append(self, table: pa.Table) -> None:
        blocks: dict[str, list[np.ndarray]] = {}
        places = find_columns([column["name"] for column in self.columns], table.column_names)
        for column, place in zip(self.columns, places, strict=True):
            chunks = table[column["name"] if place is None else place]
            values = _as_type(chunks.combine_chunks(), column)
            column["has_gaps"] |= values.null_count > 0
            blocks.setdefault(column["block"], []).append(self._as_numbers(values, column))
        for block, columns in blocks.items():
            self._appenders[block].append(np.array(columns).T)

    def _as_numbers(self, values: pa.Array, column: ColumnRecord) -> np.ndarray:
        if column["type"].startswith("float"):
            numbers = values.to_numpy(zero_copy_only=False)
            column["is_whole"] = column["is_whole"] and are_whole(numbers)
            return np.asarray(numbers)
        if column["type"] == "integer" and not are_whole(
            np.asarray(values.fill_null(0)).astype(float)
        ):
            column["is_long"] = True  # so that it is never read as floats
        if column["type"] != "text":
            return np.asarray(values.cast(pa.int64()).fill_null(_MISSING_INTEGER))
        filled = values.fill_null("")
        appender = self._appenders[_bytes_name(column)]
        _, offsets, content = filled.buffers()
        edges = np.frombuffer(offsets, np.int32, len(filled) + 1, 4 * filled.offset)
        edges = edges.astype(np.int64)
        ends = edges[1:] - edges[0] + appender.n_rows
        appender.append(np.frombuffer(content or b"", np.uint8)[edges[0] : edges[-1]])
        return np.where(np.asarray(values.is_null()), ~ends, ends) if values.null_count else ends


def are_whole(numbers: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(((numbers == np.rint(numbers)) & (np.abs(numbers) < 2**53)).all())


def _as_type(values: pa.Array, column: ColumnRecord) -> pa.Array:
    wanted = _type_of(column)
    if column["type"] == "time" and pa.types.is_timestamp(values.type):
        return values.cast(wanted)
    if values.type == wanted or values.null_count == len(values):
        return values if values.type == wanted else pa.nulls(len(values), wanted)
    try:
        converted = values.cast(wanted)
        if pc.all(pc.equal(converted.cast(values.type), values)).as_py() or wanted == pa.float32():
            return converted
    except pa.ArrowException:
        pass
    raise ValueError(
        f"Column {column['name']!r} held {column['type']} values, but now holds {values.type}. "
        "Give it one type in all the files, or convert them anew with --text or --drop."
    )


@dataclass(eq=False)
class TableReader:
    """Reads a stored table by partitions, as Arrow tables, pandas frames or Dask collections.

    Dask calls the reader with `columns`, to skip those that a graph does not use.
    """

    records: dict[str, ColumnRecord]
    arrays: dict[str, zarr.Array]
    n_rows: int
    height: int
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def open(cls, root: Any, columns: list[ColumnRecord], n_rows: int) -> "TableReader":
        names = {column["block"] for column in columns}
        names |= {_bytes_name(column) for column in columns if column["type"] == "text"}
        try:
            arrays = {name: for_reading(root[name]) for name in names}
        except KeyError as error:
            raise ValueError(f"The dataset has lost its array {error}. Convert it again.") from None
        height = _CHUNKS_PER_PARTITION * arrays[columns[0]["block"]].chunks[0]
        return cls({column["name"]: column for column in columns}, arrays, n_rows, height)

    def __dask_tokenize__(self) -> str:
        return self.token  # new each time, because the store may have been rewritten

    @property
    def partition_lengths(self) -> list[int]:
        return [min(self.height, self.n_rows - start) for start in self.starts]

    @property
    def fields(self) -> dict[str, Field]:
        """The stored column types. A frame's text columns have none, and are inferred at fit."""
        return fields_of([r for r in self.records.values() if "field" in r or r["type"] == "time"])

    @property
    def declared(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.is_declared]

    def tables(self, names: list[str]) -> Iterator[pa.Table]:
        return (self.table(i, min(i + self.height, self.n_rows), names) for i in self.starts)

    @property
    def starts(self) -> range:
        return range(0, self.n_rows, self.height)

    def __call__(self, start: int, columns: list[str] | None = None) -> pd.DataFrame:
        stop = min(start + self.height, self.n_rows)
        return self._frame(self.table(start, stop, columns), start, stop)

    def _frame(self, table: pa.Table, start: int, stop: int) -> pd.DataFrame:
        frame = table.to_pandas(types_mapper={pa.string(): pd.StringDtype("pyarrow")}.get)
        for name in table.column_names:
            record = self.records[name]
            if record.get("is_long") and record["has_gaps"] and not name.endswith(KEPT):
                frame[name] = table[name].to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
        index = pd.RangeIndex(start, stop)
        return frame.set_axis(index) if table.num_columns else pd.DataFrame(index=index)

    def table(self, start: int, stop: int, names: list[str] | None = None) -> pa.Table:
        records = [self.records[name] for name in (self.records if names is None else names)]
        before = max(0, start - 1)  # text begins where the row before ends
        blocks = {
            block: np.ascontiguousarray(read(self.arrays[block], slice(before, stop)).T)
            for block in {record["block"] for record in records}
        }
        return pa.table(
            {r["name"]: self._column(r, blocks[r["block"]][r["index"]], start > 0) for r in records}
        )

    def _column(self, record: ColumnRecord, values: np.ndarray, has_row_before: bool) -> pa.Array:
        if record["type"] == "text":
            values = values if has_row_before else np.concatenate([[0], values])
            edges = np.maximum(values, ~values)
            content = read(self.arrays[_bytes_name(record)], slice(int(edges[0]), int(edges[-1])))
            present = np.packbits(values[1:] >= 0, bitorder="little")
            buffers = map(pa.py_buffer, (edges - edges[0], content, present))
            text = pa.LargeStringArray.from_buffers(len(edges) - 1, *buffers)
            text.validate(full=True)
            return text.cast(pa.string())
        values = values[int(has_row_before) :]
        if record["type"].startswith("float"):
            is_count = record["type"] == "float64" and record["is_whole"]
            return pa.array(values.astype(np.int64) if is_count else values)
        column = pa.array(values, mask=values == _MISSING_INTEGER)
        if record["has_gaps"] and record["type"] != "time":
            if record["name"].endswith(KEPT):
                return column.cast(pa.string())
            return column if record.get("is_long") else column.cast(pa.float64(), safe=False)
        return column.cast(_type_of(record))

    def lazy_frame(self) -> dd.DataFrame:
        meta = self._frame(self.table(0, 0), 0, 0)
        divisions = (*self.starts, self.n_rows - 1)
        frame = dd.from_map(
            self, self.starts, meta=meta, divisions=divisions, enforce_metadata=False
        )
        return Table.of(frame, self.partition_lengths)

    def lazy_array(self) -> da.Array:
        """Return the columns as a Dask array: 1D for one column, and 2D for several."""
        meta = self._values(self._frame(self.table(0, 0), 0, 0))
        chunks = (tuple(self.partition_lengths), *((size,) for size in meta.shape[1:]))
        name = f"delm-column-{self.token}"
        array = da.map_blocks(self._block, name=name, chunks=chunks, dtype=meta.dtype, meta=meta)
        return NamedArray.of(array, list(self.records)) if array.ndim == 2 else array

    def _block(self, block_id: tuple[int, ...]) -> np.ndarray:
        return self._values(self(block_id[0] * self.height))

    def _values(self, frame: pd.DataFrame) -> np.ndarray:
        values: np.ndarray = frame.to_numpy()
        return values[:, 0] if values.shape[1] == 1 else values
