"""The reader of CSV and other delimited text. It tracks line numbers for error messages."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from delm.files.readers.base import PIECE_BYTES, File, Options, peek
from delm.files.readers.dialect import LONGEST_LINE, sniff
from delm.files.readers.layout import Row, rows_of_data
from delm.files.readers.tables import RawRows, RawTable

_LINE_END = re.compile(rb"\r\n?|\n")
_has_line_end = partial(pc.match_substring_regex, pattern="[\r\n]")


@dataclass(frozen=True)
class _Block:
    """Complete rows of a file, as UTF-8, and the number of lines that come before them."""

    content: bytes
    n_lines_before: int
    is_last: bool


class DelimitedFile:
    def __init__(self, file: File, options: Options) -> None:
        self._file, self._options = file, options
        with closing(self._chunks()) as chunks:
            start = next(chunks, b"")
        if len(start) > LONGEST_LINE:
            start = start[: self._last_line_end(start[:LONGEST_LINE], 0)]
        self._dialect, self._n_skipped, self._columns = sniff(start.decode(), options, file)

    @property
    def table(self) -> RawTable:
        marks = {",": "", ";": ",."}.get(self._dialect.delimiter, ",")
        return RawTable(
            self._file, self._columns, self._batches, is_typed=False, marks=marks, has_lines=True
        )

    def _batches(self, _: list[str]) -> Iterator[Callable[[], RawRows]]:
        return (partial(self._split, block) for block in self._blocks())

    def _chunks(self) -> Generator[bytes, None, None]:
        """Stream the file's content, re-encoded as UTF-8."""
        with self._file.open() as stream:
            encoding = self._options.encoding or json.detect_encoding(peek(stream, 4))
            earlier = self._options.expected.reading.get("encoding")
            if earlier and "\ufffd" in peek(stream, LONGEST_LINE).decode(encoding, "replace")[:-1]:
                encoding = self._options.encoding or earlier[0]
            chunks = iter(partial(stream.read, PIECE_BYTES), b"")
            try:
                yield from (text.encode() for text in codecs.iterdecode(chunks, encoding))
            except (UnicodeError, LookupError) as error:
                usual = "Name its encoding, as in --encoding windows-1252."
                remedy = "Try another, or save it as UTF-8." if self._options.encoding else usual
                raise ValueError(
                    f"{self._file} is in no format that delm reads, or is text that is not "
                    f"{encoding} ({error}). {remedy}"
                ) from error

    def _blocks(self) -> Generator[_Block, None, None]:
        """Stream the content below the header in blocks that end at the end of a row."""
        rest, n_lines, to_skip = b"", 0, self._n_skipped
        chunks = self._chunks()
        following = next(chunks, b"")
        for chunk in chain(chunks, [None]):
            content, following = rest + following, chunk or b""
            if to_skip:
                ends = [match.end() for match in islice(_LINE_END.finditer(content), to_skip)]
                content = content[ends[-1] :] if len(ends) == to_skip else b""
                n_lines, to_skip = to_skip, 0
            end = len(content) if chunk is None else self._last_row_end(content, n_lines)
            content, rest = content[:end], content[end:]
            yield _Block(content, n_lines, chunk is None)
            n_lines += content.count(b"\n") or content.count(b"\r")

    def _last_line_end(self, content: bytes, n_lines: int) -> int:
        end = content.rfind(b"\n") + 1 or content.rfind(b"\r", 0, -1) + 1
        if len(content) - end >= LONGEST_LINE:
            raise self._too_long(n_lines + content.count(b"\n") + 1)
        return end

    def _last_row_end(self, content: bytes, n_lines: int) -> int:
        """Return the offset just past the last complete row, allowing for quoted line breaks."""
        end = self._last_line_end(content, n_lines)
        if b'"' not in content or content.count(b'"', 0, end) % 2 == 0:
            return end
        # An odd number of quotes: a quoted value continues past the end, or a value has a quote.
        try:
            lines = [0, *(line for line, _ in self._dialect.rows(content[:end].decode()))][-2]
        except csv.Error:
            lines = 0
        end = sum(map(len, content.splitlines(keepends=True)[:lines]))
        if len(content) - end >= LONGEST_LINE:
            raise self._too_long(n_lines + lines + 1)
        return end

    def _too_long(self, line: int) -> ValueError:
        return ValueError(
            f"A row of {self._file}, near line {line:,}, is longer than the limit of "
            f"{LONGEST_LINE // 2**20} MiB. Check that every quote is closed."
        )

    def _split(self, block: _Block) -> RawRows:
        """Split a block into columns of strings."""
        columns = self._split_by_arrow(block)
        if columns is None:
            rows = [fields for _, fields in self._rows(block)]
            columns = [
                pa.array([row[i] for row in rows], pa.string()) for i in range(len(self._columns))
            ]
        return RawRows(
            dict(zip(self._columns, columns, strict=True)),
            lambda index: f"Line {self._rows(block)[index][0]}",
        )

    def _split_by_arrow(self, block: _Block) -> list[pa.Array] | None:
        """Split a block with Arrow's fast parser, or return None if any row is irregular."""
        content, names = block.content, [str(i) for i in range(len(self._columns))]
        skips = max(self._options.skip_lines, default=0) > block.n_lines_before
        if self._dialect.is_irregular or skips or content.count(b'"') % 2:
            return None
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(
                    column_names=names, use_threads=False, block_size=len(content) + 1
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._dialect.delimiter,
                    newlines_in_values=b'"' in content,
                    ignore_empty_lines=len(names) > 1,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()), check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        if b'"' in content and any(pc.any(_has_line_end(each)).as_py() for each in table.columns):
            return None
        blank = table  # rows that are blank in every column need the lenient parser
        for name in names:
            blank = blank.filter(pc.equal(pc.ascii_trim_whitespace(blank[name]), ""))
            if not len(blank):
                return [column.combine_chunks() for column in table.columns]
        return None

    def _rows(self, block: _Block) -> list[Row]:
        """Split a block with Python's slower, lenient parser, which gives each row's line."""
        text = block.content.decode()
        if block.is_last:  # blank lines at the end of a file are not rows
            text = text.rstrip("\r\n")
            text += "\n" if text else ""
        try:
            # Append a sentinel line, which joins the last row only if a quote is still open.
            *rows, (_, last) = self._dialect.rows(text + "end")
            if last != ["end"]:
                raise csv.Error
        except csv.Error:
            raise ValueError(
                f"{self._file} has a quote that is never closed, after line "
                f"{block.n_lines_before + 1:,}. Close it, or export the file again."
            ) from None
        lines, numbered = io.StringIO(text, newline="").readlines(), list[Row]()
        for (before, _), (line, fields) in pairwise([(0, []), *rows]):
            first = block.n_lines_before + before + 1
            if line - before == 1 or self._is_one_row(lines[before:line], first):
                numbered.append((first, fields))
            else:
                split = (
                    each.rstrip("\r\n").split(self._dialect.delimiter)
                    for each in lines[before:line]
                )
                numbered += enumerate(split, first)
        return rows_of_data(numbered, len(self._columns), self._options, self._file)

    def _is_one_row(self, lines: list[str], first: int) -> bool:
        """Return whether lines joined by quotes are one row, not rows with two stray quotes."""
        delimiter = self._dialect.delimiter
        are_rows = all(line.count(delimiter) == len(self._columns) - 1 > 0 for line in lines)
        try:
            list(self._dialect.rows("".join(lines), is_strict=True))
        except csv.Error:
            if not are_rows:
                raise ValueError(
                    f"A quote on line {first:,} of {self._file} is not closed before another opens "
                    f"on line {first + len(lines) - 1:,}. Close it, or export the file again."
                ) from None
            return False
        return not (are_rows and delimiter == "\t")  # quoted text rarely contains tabs
