"""Readers of JSON, JSON Lines and spreadsheets, where each value has its own type."""

import json
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import IO

import pandas as pd
import pyarrow as pa

from delm.compat import needing
from delm.files.readers.base import File, Options, require_fits_in_memory
from delm.files.readers.layout import layout_of, rows_of_data
from delm.files.readers.tables import RawRows, RawTable
from delm.input_types import Json
from delm.tables.frames import to_arrow
from delm.tables.names import find_columns

_LINES_AT_ONCE = 20_000
# The memory that a parsed file takes, as a rough multiple of its size on disk.
_GROWTH_OF_JSON, _GROWTH_OF_EXCEL = 20, 200

Record = tuple[str, Json]  # a row's place for messages, such as "Line 7", and its values


def _table(file: File, records: Callable[[], Iterator[Record]]) -> RawTable:
    columns = list({name: None for _, cells in records() for name in cells})

    def batches(wanted: list[str]) -> Iterator[Callable[[], RawRows]]:
        remaining = records()
        while some := list(islice(remaining, _LINES_AT_ONCE)):
            yield partial(_rows, some, wanted)

    return RawTable(file, columns, batches, is_typed=False)


def _rows(records: list[Record], names: list[str], ends_table: bool = False) -> RawRows:
    """Convert records to Arrow columns. Integers become floats, or text if any exceeds 2**53."""

    def column(name: str) -> pa.Array:
        values = [cells.get(name) for _, cells in records]
        if any(isinstance(value, int) and abs(value) > 2**53 for value in values):
            values = [value if value is None else str(value) for value in values]
        array = to_arrow(pd.Series(values, dtype=object, name=name))
        return array.cast(pa.float64()) if pa.types.is_integer(array.type) else array

    return RawRows(
        {name: column(name) for name in names}, lambda index: records[index][0], ends_table
    )


def open_workbook(file: File, stream: IO[bytes], options: Options) -> RawTable:
    """Read the sheet with the most cells, and every other sheet that has the same columns."""
    require_fits_in_memory(_GROWTH_OF_EXCEL * stream.seek(0, 2), file, "CSV or Parquet")
    stream.seek(0)
    with needing("python-calamine", f"Reading {file}"):
        from python_calamine import CalamineError
    try:
        sheets = pd.read_excel(
            stream, None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
    except CalamineError as error:
        raise ValueError(
            f"{file} is an archive of several files, or a damaged workbook ({error}). Unpack it, "
            "or export it as CSV."
        ) from error
    main = max(sheets, key=lambda name: sheets[name].size)
    columns, records = _sheet(file, main, sheets[main], options)
    tables, others = {main: records}, []
    for name, sheet in sheets.items():
        if name == main or not sheet.size:
            continue
        places = find_columns(columns, list(dict.fromkeys(map(str, sheet[:30].to_numpy().flat))))
        if 2 * sum(place is not None for place in places) <= len(columns):
            others.append(name)
            continue
        own, records = _sheet(file, name, sheet, options)
        places = find_columns(own, columns)
        if None in places or len(own) != len(columns):
            raise ValueError(
                f"The sheets {main!r} and {name!r} of {file} share only some of their columns. "
                "Give them the same, or save the one to read on its own."
            )
        renamed = [columns[i] for i in places if i is not None]
        tables[name] = [(at, dict(zip(renamed, row.values(), strict=True))) for at, row in records]
    if others:
        warnings.warn(
            f"Of {file}, the sheets {others} have other columns than {main!r}, and are not read. "
            "To read one, save it on its own.",
            stacklevel=2,
        )

    def batches(wanted: list[str]) -> Iterator[Callable[[], RawRows]]:
        for name in filter(tables.__contains__, sheets):
            yield partial(_rows, tables[name], wanted, ends_table=True)

    return RawTable(file, columns, batches, is_typed=False, has_lines=True)


def _sheet(
    file: File, name: str, sheet: pd.DataFrame, options: Options
) -> tuple[tuple[str, ...], list[Record]]:
    cells = sheet.loc[:, (sheet != "").any().cummax()].to_numpy().tolist()
    rows = [(i, list(map(str, row))) for i, row in enumerate(cells, 1)]
    n_skipped, columns = layout_of(rows[:300], len(cells[0]) if cells else 0, options, file)
    data = rows_of_data(rows[n_skipped:], len(columns), options, file)
    values = ((i, [None if cell == "" else cell for cell in cells[i - 1]]) for i, _ in data)
    return columns, [
        (f"Row {i} in the sheet {name!r}", dict(zip(columns, row, strict=False)))
        for i, row in values
    ]


def open_json(file: File, options: Options) -> RawTable:
    """Open a JSON file as a table. JSON Lines is streamed, and any other JSON is loaded whole."""
    with file.open() as stream:
        first = stream.readline(2**21)
        is_only = not stream.read(4096).strip()
    try:
        record = json.loads(first)
    except ValueError:
        record = None
    if record is not None and not is_only:
        return _table(file, lambda: _rejecting_misspelt_keys(_lines(file), options, file))
    with file.open() as stream:
        require_fits_in_memory(_GROWTH_OF_JSON * stream.seek(0, 2), file, "JSON Lines")
        stream.seek(0)
        found = enumerate(_records(_parsed(file, stream.read(), 0)), 1)
    records = [(f"Record {i:,}", dict(_cells(record))) for i, record in found]
    return _table(file, lambda: _rejecting_misspelt_keys(iter(records), options, file))


def _lines(file: File) -> Iterator[Record]:
    with file.open() as stream:
        for i, line in enumerate(stream):
            if line.strip():
                yield f"Line {i + 1:,}", dict(_cells(_parsed(file, line, i)))


def _rejecting_misspelt_keys(
    records: Iterator[Record], options: Options, file: File
) -> Iterator[Record]:
    """Yield records, raising if one has a new key in place of a needed one.

    A record that only omits a key has a missing value there.
    """
    needed = list(options.expected.fields)
    known = set(options.expected.layouts[0] if options.expected.layouts else ())
    for place, cells in records:
        if needed and (new := cells.keys() - known):
            positions = find_columns(needed, list(cells))
            lacking = [key for key, i in zip(needed, positions, strict=True) if i is None]
            if lacking and any(cells[name] is not None for name in new):
                raise ValueError(
                    f"{place} of {file} lacks {lacking[0]!r}, and has {min(new)!r}. Correct the "
                    "key, or give the missing one as null."
                )
            if not lacking:
                known |= new
        yield place, cells


def _parsed(file: File, content: bytes, n_lines_before: int) -> Json | list[object]:
    try:
        return json.loads(content)
    except ValueError as error:
        line = n_lines_before + getattr(error, "lineno", 1)
        raise ValueError(f"Line {line:,} of {file} is not JSON ({error}). Correct it.") from None


def _records(document: Json | list[object]) -> list[object]:
    """Return the rows of a JSON document, in any layout of pandas or wrapped in an API response."""
    if not isinstance(document, dict):
        return list(document)
    if {"columns", "data"} <= document.keys():
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    tables = [v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(tables) == 1:
        return tables[0]
    if not all(isinstance(value, list | dict) for value in document.values()):
        return [document]
    frame = pd.DataFrame(document, dtype=object)
    is_by_rows = all(map(str.isdecimal, document)) and not all(
        str(i).isdecimal() for i in frame.index
    )
    return list((frame.T if is_by_rows else frame).to_dict("records"))


def _cells(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    """Flatten nested JSON into (column, value) pairs, with names such as "a.b" and "list_0"."""
    if not isinstance(value, dict | list):
        yield name, value
        return
    mark = "" if not name else "." if isinstance(value, dict) else "_"
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _cells(item, f"{name}{mark}{' '.join(str(key).split())}")
