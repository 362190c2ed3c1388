"""Writing single files atomically, and writing predictions as CSV, TSV or Parquet."""

import csv
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from delm.data.zarr_arrays import is_local
from delm.storage.stores import Location, Path

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
_FORMULA = re.compile(r"[\t\r]|\s*([=@＝＠]|[-+＋－](?![-+]*$))")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


def check_file_destination(path: Path, overwrite: bool) -> None:
    location = Location(path, None)
    if location.exists() and location.filesystem.isdir(location.path):
        raise FileExistsError(f"{path} is a folder, so it is never replaced. Choose another path.")
    if location.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another path, or pass --overwrite.")


@contextmanager
def writing_file(path: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    """Open a temporary file that is moved to `path` on success, gzipped if `path` ends in .gz."""
    check_file_destination(path, overwrite)
    final = Location(path, None)
    draft = final.draft()
    if is_local(final.filesystem):
        os.makedirs(os.path.dirname(final.path), exist_ok=True)
    try:
        compression = "gzip" if os.fspath(path).lower().endswith(".gz") else None
        with draft.filesystem.open(draft.path, "wb", compression=compression) as stream:
            yield stream
        draft.filesystem.mv(draft.path, final.path)
    finally:
        with suppress(OSError):
            draft.remove()


def write_table(path: Path, frames: Iterator[pd.DataFrame], overwrite: bool, raw: bool) -> None:
    """Write the frames as one table, in the format of the path's suffix.

    Unless `raw` is true, CSV and TSV text that a spreadsheet would run as a formula is escaped.
    """
    name = os.fspath(path).lower()
    with writing_file(path, overwrite) as stream:
        if name.endswith(".parquet"):
            _write_parquet(stream, frames)
        else:
            _write_delimited(stream, frames, "\t" if ".tsv" in name[-7:] else ",", raw)


def _write_parquet(stream: IO[bytes], frames: Iterator[pd.DataFrame]) -> None:
    tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(stream, first.schema, write_page_checksum=True) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_delimited(
    stream: IO[bytes], frames: Iterator[pd.DataFrame], delimiter: str, raw: bool
) -> None:
    cell = (lambda value: value) if raw else _escape_formulas
    for i, frame in enumerate(frames):
        text = io.StringIO()
        writer = csv.writer(text, delimiter=delimiter)
        if not i:
            writer.writerow(map(cell, frame.columns))
        columns = []
        for _, column in frame.items():
            values = column.astype(object).where(column.notna(), None).tolist()
            columns.append(values if column.dtype.kind in "biuf" else map(cell, values))
        writer.writerows(zip(*columns, strict=True))
        stream.write(text.getvalue().encode())


def _escape_formulas(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    Each part after a semicolon, a tab or a line break is escaped too, because some spreadsheets
    split cells there. Values other than text and bytes are returned unchanged.
    """
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(value, str):
        return value
    parts = re.split(r"(?<=.[;\t\r\n])|(?<=^;)", value, flags=re.DOTALL)
    return "".join("'" * _is_formula(part) + part for part in parts)


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text.lstrip('"'))) and not _NUMBER.fullmatch(text.rstrip(";"))
