"""JSON, JSON Lines and Excel, as text tables, so that their values are read as a CSV's are."""

import json
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

import pandas as pd

from delm.compat import needing
from delm.files.readers.base import File, require_room

_LINES_AT_ONCE = 20_000
# Parsed, a document takes about this many times its size, and a compressed workbook more.
_GROWTH_OF_JSON, _GROWTH_OF_EXCEL = 20, 200

Frames = Callable[[], Iterator[pd.DataFrame]]


@dataclass(frozen=True)
class _Rewritten(File):
    original: str = ""

    def __str__(self) -> str:
        return self.original


@contextmanager
def as_csv(file: File, frames: Frames, has_header: bool) -> Iterator[File]:
    """Write the frames out, under all the columns that any of them has."""
    columns = list({name: None for frame in frames() for name in frame.columns})
    with tempfile.TemporaryDirectory() as folder:
        with open(path := f"{folder}/table.csv", "w", encoding="utf-8", newline="") as text:
            for i, frame in enumerate(frames()):
                frame.reindex(columns=columns).to_csv(
                    text, index=False, header=has_header and not i
                )
        yield _Rewritten(path, original=str(file))


def excel_frames(file: File, stream: IO[bytes]) -> Frames:
    """Read the sheet with the most cells, since a cover or notes may come before it."""
    require_room(_GROWTH_OF_EXCEL * stream.seek(0, 2), file, "CSV or Parquet")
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
    name = max(sheets, key=lambda name: sheets[name].size)
    if others := [other for other in sheets if other != name and sheets[other].size]:
        warnings.warn(
            f"Of {file}, only the largest sheet is read: {name!r}, and not {others}. To read "
            "another, save it on its own.",
            stacklevel=2,
        )
    sheet = sheets[name]
    is_past_margin = (sheet != "").any().cummax()
    return lambda: iter([sheet.loc[:, is_past_margin]])


def json_frames(file: File) -> Frames:
    """Stream JSON Lines. Any other JSON is read whole."""
    with file.open() as stream:
        first = stream.readline(2**21)
        is_only = not stream.read(4096).strip()
    try:
        record = json.loads(first)
    except ValueError:
        record = None
    if record is not None and not is_only:
        return lambda: _lines(file)
    with file.open() as stream:
        require_room(_GROWTH_OF_JSON * stream.seek(0, 2), file, "JSON Lines")
        stream.seek(0)
        frame = _flat(_records(_parsed(file, stream.read(), 0)))
    return lambda: iter([frame])


def _lines(file: File) -> Iterator[pd.DataFrame]:
    with file.open() as stream:
        lines = ((i, line) for i, line in enumerate(stream) if line.strip())
        while some := list(islice(lines, _LINES_AT_ONCE)):
            yield _flat([_parsed(file, line, i) for i, line in some])


def _parsed(file: File, content: bytes, n_lines_before: int) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        line = n_lines_before + getattr(error, "lineno", 1)
        raise ValueError(f"Line {line:,} of {file} is not JSON ({error}). Correct it.") from None


def _records(document: Any) -> list[Any]:
    """Find the rows in any of the layouts that pandas writes, or inside a service's answer."""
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


def _flat(records: list[Any]) -> pd.DataFrame:
    """Give each part of a nested object, and each entry of a list, its own column."""

    def cells(value: Any, name: str) -> Iterator[tuple[str, Any]]:
        if not isinstance(value, dict | list):
            yield name, value
            return
        mark = "" if not name else "." if isinstance(value, dict) else "_"
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from cells(item, f"{name}{mark}{key}")

    return pd.DataFrame([dict(cells(record, "")) for record in records], dtype=object)
