"""Turning any format's raw columns into typed pieces: infer the column types, then cast.

A column's spelling is its decimal mark if it is numeric, or its day and month order if it has
dates.
"""

import base64
import json
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, pairwise
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from delm.engine.executors import driver
from delm.files.readers.base import File, OpenFile, Options, Piece, Selection
from delm.files.readers.totals import Totals
from delm.input_types import Json
from delm.storage.tables import FIELD
from delm.tables.parsing import ParseError
from delm.tables.schema import Field, Kind, is_text, kind_of
from delm.tables.type_inference import AMBIGUITIES, SPELLINGS, TypeEvidence

_EVIDENCE_VALUES = 500_000
_MOST_THREADS = 4
_In = TypeVar("_In")
_Out = TypeVar("_Out")


@dataclass(frozen=True)
class RawRows:
    """A batch of a table's rows, as the file stores them.

    `place(i)` locates row i for messages, as in "Line 7". `ends_table` marks the last batch of a
    table in a file that has several, such as a workbook.
    """

    columns: dict[str, pa.Array]
    place: Callable[[int], str]
    ends_table: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def cells(self, rows: slice) -> dict[str, pa.Array]:
        return {name: column[rows] for name, column in self.columns.items()}

    @classmethod
    def counted(cls, table: pa.Table, n_before: int) -> "RawRows":
        """Wrap an Arrow table whose first row comes after `n_before` rows of its file."""
        columns = zip(table.column_names, pa.table(table).columns, strict=True)
        return cls(
            {k: v.combine_chunks() for k, v in columns}, lambda i: f"Row {n_before + i + 1:,}"
        )


@dataclass(frozen=True)
class RawTable:
    """A table in a file of any format, before its column types are inferred.

    Attributes
    ----------
    batches
        Given column names, yields one function per batch that loads its rows, on any thread.
    is_typed
        Whether the format stores types, in which case digits stored as text are meant as text.
    marks
        The characters that, in this file, could be either decimal marks or thousands separators.
    has_lines
        Whether the format is edited by hand (CSV, spreadsheets), so a line may not be data.
    """

    file: File
    columns: Sequence[str]
    batches: Callable[[list[str]], Iterator[Callable[[], RawRows]]]
    is_typed: bool = True
    marks: str = ","
    has_lines: bool = False

    def opened(self, options: Options) -> OpenFile:
        """Select the columns, and return a stream that infers their types and casts the rows."""
        selection = Selection.of(self.columns, options, self.file)
        na_words = frozenset({*options.na, *options.expected.spelling.get("na", ())})
        spelling: Json = {"na": sorted(na_words)}

        def pieces() -> Iterator[Piece]:
            fields = _TypeInference(self, selection, options, na_words).fields(spelling)
            caster = _Caster(self, selection, fields, na_words)
            batches = _threaded_map(
                caster.cast, self.batches(list(selection.names | selection.kept))
            )
            if self.has_lines and not options.ignores_targets:  # predicting must keep every line
                yield from caster.without_totals(batches)
                return
            for batch in batches:
                yield batch.whole()
                caster.report_empty_rows(batch)

        return OpenFile(pieces(), self.columns, selection.targets, spelling)


def _threaded_map(function: Callable[[_In], _Out], items: Iterator[_In]) -> Iterator[_Out]:
    """Map `function` over `items` on a few threads, in order, without reading far ahead."""
    n_threads = min(driver().threads, _MOST_THREADS)
    with ThreadPoolExecutor(n_threads) as pool:
        running: deque[Future[_Out]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > n_threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)


@dataclass(frozen=True)
class _Batch:
    """Raw rows and their typed `table`, which lacks the last row if casting that raised `error`."""

    rows: RawRows
    table: pa.Table
    error: ValueError | None = None

    def whole(self) -> Piece:
        if self.error:
            raise self.error
        return Piece(self.table)


@dataclass(frozen=True)
class _Caster:
    """Casts a table's batches to the inferred column types in `fields`."""

    table: RawTable
    selection: Selection
    fields: dict[str, Field | None]
    na_words: frozenset[str]

    def cast(self, batch: Callable[[], RawRows]) -> _Batch:
        rows = batch()
        try:
            return _Batch(rows, self._typed(rows, slice(None)))
        except ValueError as error:  # ignored later if the last line turns out to hold totals
            return _Batch(rows, self._typed(rows, slice(-1)), error)

    def without_totals(self, batches: Iterator[_Batch]) -> Iterator[Piece]:
        """Yield the batches as pieces, dropping a table's last line if it holds column totals."""
        numeric = {k: v for k, v in self.fields.items() if v and v.kind == "number"}
        totals = Totals(numeric)

        def add(table: pa.Table) -> None:
            totals.add({k: table[self.selection.names[k]] for k in numeric}, len(table))

        for batch, following in pairwise(chain((b for b in batches if len(b.rows)), [None])):
            assert batch is not None
            n_above = len(batch.rows) - 1
            add(batch.table[:n_above])
            ends_table = following is None or batch.rows.ends_table
            are_totals = ends_table and totals.matches(batch.rows.cells(slice(-1, None)))
            if are_totals is False:
                yield batch.whole()
            else:
                self._report_totals(batch.rows.place(n_above), is_sure=bool(are_totals))
                yield Piece(batch.table[:n_above])
            add(batch.table[n_above:])
            totals = Totals(numeric) if ends_table else totals

    def report_empty_rows(self, batch: _Batch) -> None:
        columns = batch.table.select(list(self.selection.names.values())).columns
        if self.table.has_lines and columns[1:] and all(column.null_count for column in columns):
            is_empty = reduce(pc.and_, (column.is_null() for column in columns))
            index = pc.index(is_empty, True).as_py()
            if index >= 0:
                warnings.warn(
                    f"{self.table.file} has rows in which every value that is needed is missing, "
                    f"such as {batch.rows.place(index).lower()}. Each still gets its output.",
                    stacklevel=2,
                )

    def _report_totals(self, place: str, is_sure: bool) -> None:
        line = f"{place} of {self.table.file}"
        if not is_sure:
            raise ValueError(
                f"{line} could be a row or the totals. Move it up if it is a row, and otherwise "
                f"pass --skip-line {place.split()[1]}."
            )
        warnings.warn(f"Skipped {line[0].lower()}{line[1:]}, which holds totals.", stacklevel=2)

    def _typed(self, rows: RawRows, at: slice) -> pa.Table:
        columns, arrays, schema = rows.cells(at), [], []
        for source, name in self.selection.names.items():
            field = self.fields[source]
            column = _decoded_if_categorical(columns[source], field)
            try:
                with _naming_column(source, column):
                    arrays.append(self._values(column, field) if field else pa.nulls(len(column)))
            except ParseError as stray:
                raise self._bad_value_error(stray, rows, source) from None
            note = field and {FIELD: json.dumps(replace(field, spelling="").stored())}
            schema.append(pa.field(name, arrays[-1].type, metadata=note))
        for source, name in self.selection.kept.items():
            arrays.append(_as_written(columns[source]))
            schema.append(pa.field(name, arrays[-1].type))
        return pa.Table.from_arrays(arrays, schema=pa.schema(schema))

    def _values(self, column: pa.Array, field: Field) -> pa.Array:
        if field.kind != "category" or not self.table.is_typed or column.type == pa.bool_():
            return field.cast(column, self.na_words)
        text = column.cast(pa.string())  # typed formats have real nulls, so "NA" is just text
        return pc.if_else(pc.is_in(text, pa.array(self.na_words, text.type)), None, text)

    def _bad_value_error(self, stray: ParseError, rows: RawRows, source: str) -> ValueError:
        """Return the error for a value that does not fit its column's type, with remedies."""
        place, value = rows.place(stray.index), str(rows.columns[source][stray.index]).strip()[:60]
        remedies = [f"--na {value!r} if it marks a missing value"]
        if source not in self.selection.fields:
            remedies.append(f"--text {source!r} if the column holds categories")
        if self.table.has_lines:
            remedies.append(f"--skip-line {place.split()[1]} if the line is not data")
        kind = getattr(self.fields[source], "kind", "value")
        reason = stray.reason or f"is not a {kind}. Correct it; or pass {', or '.join(remedies)}"
        return ValueError(
            f"{place} of {self.table.file} has {value!r} in column {source!r}, which {reason}."
        )


@contextmanager
def _naming_column(name: str, column: pa.Array) -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise ValueError(
            f"Column {name!r} has the type {column.type}, which delm cannot use ({error}). "
            "Leave it out with --drop."
        ) from None


def _as_written(column: pa.Array) -> pa.Array:
    """Convert a column that is only copied: to a stored type that is exact, or else to text."""
    types, given = pa.types, column.type
    if types.is_timestamp(given):
        return column
    if kind_of(given) in (None, "category") or given == pa.uint64() or types.is_decimal(given):
        return pc.utf8_trim_whitespace(column.cast(pa.string()))
    return Field(kind_of(given) or "number").cast(column)


class _TypeInference:
    """Infers each column's kind, spelling and time zone, reading only as many batches as needed."""

    def __init__(
        self, table: RawTable, selection: Selection, options: Options, na_words: frozenset[str]
    ) -> None:
        self._table, self._selection, self._options = table, selection, options
        self._evidence = {name: TypeEvidence() for name in selection.names}
        self._votes = defaultdict[str, set[str]](set)
        undecided = list(selection.names)
        for batch in table.batches(undecided):
            columns = batch().columns
            for name in undecided:
                column = _decoded_if_categorical(columns[name], selection.fields.get(name))
                own = self._evidence[name]
                step = -(-len(column) * len(undecided) // _EVIDENCE_VALUES)
                with _naming_column(name, column):
                    own.add(column[:: step or 1] if is_text(column.type) else column, na_words)
                # One value can decide these cases, so a sample is not enough.
                if step > 1 and self._kind(name) in (None, "date"):
                    own.add(column, na_words)
                kind = self._kind(name)
                if kind in SPELLINGS and (vote := own.vote(kind)):
                    self._votes[kind].add(vote)
            undecided = list(filter(self._is_undecided, undecided))
            if not undecided:
                break

    def _kind(self, name: str) -> Any:
        known = self._selection.fields.get(name)
        return known.kind if known else self._evidence[name].kind(self._table.is_typed)

    def _spelling(self, name: str, kind: Kind) -> str | None:
        """Return a column's spelling from the options, its values or other columns, or None."""
        found = getattr(self._options, SPELLINGS[kind][0]) or self._evidence[name].vote(kind)
        return found or (min(self._votes[kind]) if len(self._votes[kind]) == 1 else None)

    def _is_undecided(self, name: str) -> bool:
        """Return whether more rows must be read to decide a column's type."""
        kind, own = self._kind(name), self._evidence[name]
        if kind not in SPELLINGS or own.counts[f"typed {kind}"]:
            has_values = any(own.counts[sort] for sort in ("number", "date", "word", "category"))
            return not (name in self._selection.fields or has_values)
        if own.offsets and own.zone and name not in self._selection.fields:
            return True
        if kind == "date":
            is_plain = own.counts["date"] > 0 and not own.counts["ordered"]
        else:
            is_plain = not (self._table.marks or self._votes[kind] or "," in own.doubts)
        return not (is_plain or self._spelling(name, kind))

    def fields(self, spelling: Json) -> dict[str, Field | None]:
        """Return each column's type (None if it is empty), and record spellings in `spelling`."""
        fields: dict[str, Field | None] = {}
        kinds = {name: self._kind(name) for name in self._evidence}
        na_means_missing = any(
            kinds[k] in SPELLINGS and v.counts["NA"] for k, v in self._evidence.items()
        )
        for name, own in self._evidence.items():
            kind, is_target = kinds[name], self._selection.names[name] in self._selection.targets
            if is_target and own.counts["truth"] and name not in self._selection.fields:
                kind = "category"  # so that predictions spell true and false as the labels do
            if is_target and own.has_words_among_amounts and name not in self._selection.fields:
                kind = "number"  # reject the stray word, rather than make each number a class
            field = self._selection.fields.get(name) or (kind and own.field(kind))
            if kind in SPELLINGS:
                if found := self._spelling(name, kind):
                    spelling[SPELLINGS[kind][0]] = found
                field = replace(field, spelling=found or self._fallback_spelling(name, kind))
            elif field and is_target and field.na == "gap" and name not in self._selection.fields:
                is_clear = na_means_missing or self._table.is_typed  # or "NA" could be a class
                field = field if is_clear else replace(field, na="refused")
            fields[name] = field
        return fields

    def _fallback_spelling(self, name: str, kind: Kind) -> str:
        """Return a default spelling. If a value is ambiguous, follow earlier files or raise."""
        flag, *choices = SPELLINGS[kind]
        known = self._selection.fields.get(name)
        earlier = self._options.expected.spelling.get(flag) or (known and known.spelling)
        doubted = ["order"] if kind == "date" else ",." if earlier == "," else self._table.marks
        doubt = next(filter(None, map(self._evidence[name].doubts.get, doubted)), None)
        if not doubt:
            return choices[0]
        problem = (
            f"In column {name!r} of {self._table.file}, {doubt!r} could have {AMBIGUITIES[kind]}."
        )
        flags = [f"--{flag.replace('_', '-')} {choice}" for choice in choices]
        if not earlier:
            raise ValueError(f"{problem} Pass {flags[0]} or {flags[1]} to say which.")
        warnings.warn(
            f"{problem} It is read as the earlier rows were: {flags[choices.index(earlier)]}.",
            stacklevel=2,
        )
        return str(earlier)


def _decoded_if_categorical(column: pa.Array, field: Field | None) -> pa.Array:
    """Convert a binary column to text if it was declared categorical. Leave others unchanged."""
    if field and field.is_declared and column.type in (pa.binary(), pa.large_binary()):
        return pa.array(map(_as_text, column.to_pylist()), pa.string())
    return column


def _as_text(value: bytes | None) -> str | None:
    """Decode UTF-8 bytes. Return other bytes, such as an image's, as a base64 data URL."""
    try:
        return None if value is None else value.decode()
    except UnicodeDecodeError:
        return f"data:;base64,{base64.b64encode(value or b'').decode()}"
