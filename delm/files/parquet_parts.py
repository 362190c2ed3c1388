"""Writing a folder of Parquet files (parts), which pandas reads as one table.

A part is named `part-N-ROW.parquet`, where N numbers the append that wrote it (0 for the first
write) and ROW is the part's first row within that append.
"""

import json
import uuid
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from delm.data.columns import bytes_per_row
from delm.data.dataset import Block, Dataset
from delm.data.inputs import open_columns
from delm.data.zarr_arrays import is_local
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.storage.appending import Appendable
from delm.storage.stores import PARQUET_PART, PARQUET_RECORD, Location

_PART_BYTES = 32 * 2**20


def record_of(folder: Location) -> Any:
    """Return the JSON metadata that delm stored in the folder, or None if there is none."""
    files, path = folder.filesystem, f"{folder.path}/{PARQUET_RECORD}"
    return json.loads(files.cat_file(path)) if files.isfile(path) else None


def _parts(folder: Location) -> dict[tuple[int, int], str]:
    """Return each part's path, keyed by its append number and its first row in that append."""
    folder.filesystem.invalidate_cache()
    paths = sorted(folder.filesystem.ls(folder.path, detail=False))
    found = ((PARQUET_PART.fullmatch(path.rpartition("/")[2]), path) for path in paths)
    return {(int(match[1]), int(match[2])): path for match, path in found if match}


def _part_name(number: int, start: int) -> str:
    return f"part-{number:05}-{start:012}.parquet"


class ParquetParts(Appendable):
    def __init__(self, place: Location) -> None:
        self._place, self.record = place, record_of(place)

    @property
    def schema(self) -> pa.Schema | None:
        """The schema of the stored rows, or None if there are none, so that new rows set it."""
        for path in _parts(self._place).values():
            with self._place.filesystem.open(path) as file:
                if (parquet := pyarrow.parquet.ParquetFile(file)).metadata.num_rows:
                    return parquet.schema_arrow
        return None

    def take(self, draft: Location, number: int) -> None:
        """Move a draft's parts into this folder, as append `number`.

        First delete any parts that a killed append left, or all parts if the folder has no rows.
        """
        files, has_rows = self._place.filesystem, self.schema is not None
        for (append, _), path in _parts(self._place).items():
            if append >= number or not has_rows:
                files.rm_file(path)
        for (_, start), path in _parts(draft).items():
            files.mv(path, f"{self._place.path}/{_part_name(number, start)}")

    def commit(self) -> None:
        path = f"{self._place.path}/{PARQUET_RECORD}"
        self._place.filesystem.pipe_file(f"{path}.new", json.dumps(self.record).encode())
        self._place.filesystem.mv(f"{path}.new", path)


def write_parts(
    engine: Engine,
    draft: Location,
    values: da.Array | np.ndarray,
    kept: dict[str, da.Array | np.ndarray],
    schema: pa.Schema,
) -> None:
    """Write the parts that `draft` still lacks, each with the `kept` columns and then `values`."""
    files = draft.filesystem
    if is_local(files):
        files.makedirs(draft.path, exist_ok=True)
    probe = f"{draft.path}/_probe"
    files.touch(probe)
    if not all(engine.executor.everywhere(partial(files.exists, probe))):
        raise OSError(
            "Not every worker can reach the folder being written. Use a shared folder or a URL."
        )
    height = max(1, _PART_BYTES // bytes_per_row(values.shape, values.dtype))
    writer = _WriteParts(draft, height, schema)
    n_rows = values.shape[0]
    if not n_rows:
        writer.write(schema.empty_table(), 0)
    else:
        rows = Dataset(open_columns({"X": values, "y": _as_records(kept)}, engine.column))
        edges = sorted({start for _, start in _parts(draft)} | {n_rows})
        for start, stop in zip([0, *(edge + height for edge in edges)], edges, strict=False):
            if start < stop:
                engine.reduce(rows, writer, "Writing", exact_tiles=True, rows=range(start, stop))
    parts = _parts(draft).values()
    files.rm([path for path in files.ls(draft.path, detail=False) if path not in parts])


def _as_records(columns: dict[str, da.Array | np.ndarray]) -> da.Array | None:
    """Join columns into one structured Dask array, in which each keeps its own dtype."""
    if not columns:
        return None
    arrays = [
        da.from_array(each, 2**16, name=False) if not isinstance(each, da.Array) else each
        for each in columns.values()
    ]
    dtype = np.dtype([(f"f{i}", array.dtype) for i, array in enumerate(arrays)])
    alike = (array.rechunk(arrays[0].chunks, method="tasks") for array in arrays)
    return da.map_blocks(partial(_records, dtype), *alike, meta=np.empty(0, dtype))


def _records(dtype: np.dtype, *columns: np.ndarray) -> np.ndarray:
    return np.asarray(np.rec.fromarrays(columns, dtype=dtype))


@dataclass(frozen=True)
class _WriteParts(Reduction[None]):
    """Writes each tile of `height` rows as one Parquet file, which appears only when complete."""

    folder: Location
    height: int
    schema: pa.Schema

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(row_bytes=2 * width * itemsize, row_flops=2000 * width, tile_rows=self.height)

    def start(self) -> None:
        pass

    def accumulate(self, state: None, block: Block) -> None:
        ids = [] if block.y is None else [block.y[name].copy() for name in block.y.dtype.names]
        columns = map(_cast_exactly, [*ids, *np.ascontiguousarray(block.X.T)], self.schema)
        self.write(pa.Table.from_arrays(list(columns), schema=self.schema), block.start)

    def write(self, table: pa.Table, start: int) -> None:
        files = self.folder.filesystem
        draft = f"{self.folder.path}/_{uuid.uuid4().hex}"
        with files.open(draft, "wb") as file:
            pyarrow.parquet.write_table(table, file, use_dictionary=False, write_page_checksum=True)
        files.mv(draft, f"{self.folder.path}/{_part_name(0, start)}")

    def merge(self, state: None, other: None) -> None:
        pass


def _cast_exactly(values: np.ndarray, field: pa.Field) -> pa.Array:
    """Convert values to the Arrow type of `field`, and raise if that would change any value."""
    column = pa.array(values, from_pandas=True)
    if column.type == field.type:
        return column
    if pa.types.is_string(column.type):
        column = pc.if_else(pc.equal(column, ""), None, column)
    is_time = [pa.types.is_temporal(each) for each in (column.type, field.type)]
    try:
        cast = column.cast(field.type)
        if is_time[0] == is_time[1] and cast.cast(column.type).equals(column):
            return cast
    except pa.ArrowException:
        pass
    raise ValueError(
        f"The column {field.name!r} held {field.type}, and now holds {column.type}, which it "
        "cannot keep exactly. Give it one type in all the files."
    )
