"""CSV, TSV and their kin, parsed by Arrow in blocks whose line numbers are known."""

import codecs
import csv
import re
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from delm.data.values import Kind, is_named_id
from delm.engine.executors import driver
from delm.files.readers.base import PIECE_BYTES, SPELLINGS, File, Options, Piece, Selection, peek
from delm.files.readers.dialect import LONGEST_LINE, decode, detect_encoding, sniff
from delm.files.readers.values import (
    MISSING_NUMBERS,
    MISSING_TEXT,
    Evidence,
    NumberParser,
    Stray,
    parse_dates,
    parse_text,
    trimmed,
)

_EVIDENCE_VALUES = 100_000
_MOST_THREADS = 4
_LINE_END = re.compile(rb"\r\n?|\n")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)

_AMBIGUITIES = {
    "number": "a decimal mark or a thousands separator",
    "date": "the day or the month first",
}

Parser = Callable[[pa.Array], pa.Array]
# A column's kind, and its decimal mark or date order. None for what is still open.
Reading = tuple[Kind | None, str | None]


@dataclass(frozen=True)
class _Block:
    """Whole rows, in UTF-8, after `n_lines_before` lines."""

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
        self._dialect = sniff(decode(start), options, file)
        self.columns = self._dialect.columns
        self.selection = Selection.of(self.columns, options, file)
        words = {*options.na, *options.expected.spelling.get("na", ())}
        self.spelling: dict[str, Any] = {"na": sorted(words)}  # which `pieces` completes

    def pieces(self) -> Iterator[Piece]:
        parsers = self._parsers()
        n_threads = min(driver().threads, _MOST_THREADS)
        with ThreadPoolExecutor(n_threads) as pool:
            running: deque[Future[Piece]] = deque()
            for block in self._blocks():
                running.append(pool.submit(self._parse, block, parsers))
                if len(running) > n_threads:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def _chunks(self) -> Generator[bytes, None, None]:
        with self._file.open() as stream:
            encoding = self._options.encoding or detect_encoding(peek(stream, 2000))
            earlier = self._options.expected.reading.get("encoding")
            if (
                earlier
                and not encoding
                and "\ufffd" in peek(stream, LONGEST_LINE).decode(errors="replace")[:-1]
            ):
                (encoding,) = earlier
            chunks = iter(partial(stream.read, PIECE_BYTES), b"")
            if encoding is None:
                yield from chunks
                return
            try:
                yield from (text.encode() for text in codecs.iterdecode(chunks, encoding))
            except (UnicodeError, LookupError) as error:
                raise ValueError(
                    f"{self._file} cannot be read as {encoding} ({error}). Name its encoding with "
                    "--encoding, or copy it again."
                ) from error

    def _blocks(self) -> Generator[_Block, None, None]:
        rest, n_lines, to_skip = b"", 0, self._dialect.n_skipped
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
        end = self._last_line_end(content, n_lines)
        if b'"' not in content or content.count(b'"', 0, end) % 2 == 0:
            return end
        # A quoted value runs over the end, or a quote stands inside a value.
        try:
            lines = [0, *(line for line, _ in self._dialect.rows(decode(content[:end])))][-2]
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

    def _split(self, block: _Block) -> list[pa.Array]:
        """Each column as text."""
        content = block.content if block.content.isascii() else decode(block.content).encode()
        if not self._dialect.is_irregular and not (b'"' in content and content.count(b'"') % 2):
            names = [str(i) for i in range(len(self.columns))]
            try:
                table = pyarrow.csv.read_csv(
                    pa.BufferReader(content),
                    pyarrow.csv.ReadOptions(
                        column_names=names, use_threads=False, block_size=len(content) + 1
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=self._dialect.delimiter, newlines_in_values=b'"' in content
                    ),
                    pyarrow.csv.ConvertOptions(
                        column_types=dict.fromkeys(names, pa.string()), check_utf8=False
                    ),
                )
            except pa.ArrowInvalid:
                pass
            else:
                if not self._has_odd_rows(table, block):
                    return [column.combine_chunks() for column in table.columns]
        rows = [fields for _, fields in self._rows(block)]
        return [pa.array([row[i] for row in rows], pa.string()) for i in range(len(self.columns))]

    def _has_odd_rows(self, table: pa.Table, block: _Block) -> bool:
        """Whether a row is blank, or the last may be a total."""
        if block.is_last and len(table) and _TOTAL.fullmatch(table[0][-1].as_py().strip()):
            return True
        rows = None
        for column in table.columns:
            is_blank = pc.equal(
                pc.ascii_trim_whitespace(column if rows is None else column.take(rows)), ""
            )
            found = pc.indices_nonzero(is_blank)
            rows = found if rows is None else rows.take(found)
            if not len(rows):
                return False
        return True

    def _rows(self, block: _Block) -> Iterator[tuple[int, list[str]]]:
        """The slow way, which forgives what is harmless and knows each row's line."""
        width = len(self.columns)
        text = decode(block.content)
        empty = list[int]()
        try:
            # A line after the end is swallowed if, and only if, a quote is still open.
            *rows, (_, last) = self._dialect.rows(text + "\nend", empty=empty)
            if last != ["end"]:
                raise csv.Error
        except csv.Error:
            raise ValueError(
                f"{self._file} has a quote that is never closed, after line "
                f"{block.n_lines_before + 1:,}. Close it, or export the file again."
            ) from None
        if self._options.ignores_targets and empty and rows and empty[0] < rows[-1][0]:
            warnings.warn(
                f"Line {block.n_lines_before + empty[0]:,} of {self._file} has only empty cells. "
                "Such lines are skipped, and get no output. Write NA in a row that should.",
                stacklevel=2,
            )
        for i, (line, fields) in enumerate(rows):
            line += block.n_lines_before
            is_final = block.is_last and i == len(rows) - 1
            if is_final and _TOTAL.fullmatch(fields[0].strip()) and i:
                warnings.warn(
                    f"Skipped line {line:,} of {self._file}, which holds totals.", stacklevel=2
                )
            elif len(fields) >= width and not "".join(fields[width:]).strip():
                yield line, fields
            elif not fields[0].startswith("#"):
                raise ValueError(
                    f"Line {line:,} of {self._file} has {len(fields)} fields, not {width}: "
                    f"{self._dialect.delimiter.join(fields)[:80]!r}. Correct or remove it. If the "
                    "file was cut short, copy it again."
                )

    def _parse(self, block: _Block, parsers: dict[str, Parser]) -> Piece:
        columns = dict(zip(self.columns, self._split(block), strict=True))
        parsed = {}
        for source, name in self.selection.names.items():
            try:
                parsed[name] = parsers[source](columns[source])
            except Stray as stray:
                line, _ = next(islice(self._rows(block), stray.index, None))
                value = columns[source][stray.index].as_py().strip()
                kind = "numbers" if isinstance(parsers[source], NumberParser) else "dates"
                raise ValueError(
                    f"Line {line:,} of {self._file} has {value[:60]!r} in column {source!r}, which "
                    f"holds {kind}. Correct it; or pass --na {value[:60]!r} if it marks a missing "
                    f"value, or --text {source!r} if the column holds categories."
                ) from None
        for source, name in self.selection.kept.items():
            parsed[name] = pc.utf8_trim_whitespace(columns[source])
        return Piece(pa.table(parsed))

    def _parsers(self) -> dict[str, Parser]:
        extra = frozenset(self.spelling["na"])
        parsers = dict[str, Parser]()
        evidence, readings = self._settle(MISSING_NUMBERS | extra)
        for name, (kind, spelling) in readings.items():
            spelling = spelling or self._by_default(name, kind, evidence[name])
            if kind == "category" and name not in self.selection.kinds and evidence[name].has_codes:
                warnings.warn(
                    f"Column {name!r} of {self._file} mixes whole numbers with codes such as "
                    f"{evidence[name].doubts['code']!r}, so it is read as categories.",
                    stacklevel=2,
                )
            if kind == "category":
                parsers[name] = partial(parse_text, missing=MISSING_TEXT | extra)
            elif kind == "date":
                parsers[name] = partial(
                    parse_dates, order=spelling, missing=MISSING_NUMBERS | extra
                )
            else:
                parsers[name] = NumberParser(spelling, MISSING_NUMBERS | extra)
            if kind in SPELLINGS:
                flag, *choices = SPELLINGS[kind]
                if getattr(self._options, flag) or evidence[name].vote(*choices):
                    self.spelling[flag] = spelling
        return parsers

    def _settle(self, missing: frozenset[str]) -> tuple[dict[str, Evidence], dict[str, Reading]]:
        """Read on until the kind and spelling of every column are settled: usually one block."""
        evidence = {name: Evidence() for name in self.selection.names}
        readings: dict[str, Reading] = dict.fromkeys(evidence, (None, None))
        with closing(self._blocks()) as blocks:
            for block in blocks:
                unsettled = {name: r[0] for name, r in readings.items() if None in r}
                has_marks = b"." in block.content or b"," in block.content
                if set(unsettled.values()) == {"number"} and not has_marks:
                    continue
                columns = dict(zip(self.columns, self._split(block), strict=True))
                for name in unsettled:
                    values = trimmed(columns[name], missing).drop_null()
                    step = -(-len(values) * len(unsettled) // _EVIDENCE_VALUES)
                    is_dated = len(values) and "/" in values[0].as_py()
                    sample = values.unique() if is_dated else values[:: step or 1]
                    evidence[name].add(sample.to_pylist())
                votes = defaultdict[Any, set[str]](set)
                for each in evidence.values():
                    if each.kind in SPELLINGS and (vote := each.vote(*SPELLINGS[each.kind][1:])):
                        votes[each.kind].add(vote)
                readings = {name: self._reading(name, evidence[name], votes) for name in evidence}
                if not any(None in reading for reading in readings.values()):
                    break
        return evidence, readings

    def _reading(self, name: str, own: Evidence, votes: dict[Any, set[str]]) -> Reading:
        """`votes` has the spellings that the columns of each kind have shown."""
        is_long_id = own.has_inexact_integers and is_named_id(name)
        kind = self.selection.kinds.get(name) or ("category" if is_long_id else own.kind)
        if kind not in SPELLINGS:
            return kind, ""
        flag, *choices = SPELLINGS[kind]
        if found := getattr(self._options, flag) or own.vote(*choices):
            return kind, found
        if len(votes[kind]) == 1:
            return kind, next(iter(votes[kind]))
        if kind == "date":
            is_plain = bool(own.counts["date"]) and "order" not in own.doubts
        else:
            is_plain = self._dialect.delimiter == "," and not votes[kind] and "," not in own.doubts
        return kind, choices[0] if is_plain else None

    def _by_default(self, name: str, kind: Kind | None, evidence: Evidence) -> str:
        """The whole file left it open."""
        if kind not in SPELLINGS:
            return "."
        flag, *choices = SPELLINGS[kind]
        marks = {",": "", ";": ",."}.get(self._dialect.delimiter, ",")
        earlier = self._options.expected.spelling.get(flag)
        doubted = ["order"] if kind == "date" else ",." if earlier == "," else marks
        if not (doubt := next(filter(None, map(evidence.doubts.get, doubted)), None)):
            return choices[0]
        problem = f"In column {name!r} of {self._file}, {doubt!r} could have {_AMBIGUITIES[kind]}."
        flags = [f"--{flag.replace('_', '-')} {choice}" for choice in choices]
        if earlier is None:
            raise ValueError(f"{problem} Pass {flags[0]} or {flags[1]} to say which.")
        warnings.warn(
            f"{problem} It is read as the earlier rows were: {flags[choices.index(earlier)]}.",
            stacklevel=2,
        )
        return str(earlier)
