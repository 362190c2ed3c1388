"""From any format's raw columns to typed pieces: settle the schema, and then cast to it."""

import json
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from delm.engine.executors import driver
from delm.files.readers.base import OpenFile, Options, Piece, Selection
from delm.storage.tables import FIELD
from delm.tables.evidence import AMBIGUITIES, SPELLINGS, TypeEvidence
from delm.tables.parsing import Stray
from delm.tables.schema import Field, Kind, is_text, kind_of

_EVIDENCE_VALUES = 500_000
_MOST_THREADS = 4


@dataclass(frozen=True)
class RawRows:
    """Some rows as their format gives them. `place` names the one at an index, as "Line 7"."""

    columns: dict[str, pa.Array]
    place: Callable[[int], str]

    @classmethod
    def counted(cls, table: Any, n_before: int) -> "RawRows":
        columns = zip(table.column_names, pa.table(table).columns, strict=True)
        return cls(
            {k: v.combine_chunks() for k, v in columns}, lambda i: f"Row {n_before + i + 1:,}"
        )


@dataclass(frozen=True)
class RawTable:
    """A table in a file.

    Attributes
    ----------
    batches
        Given some columns, it yields a function for each batch of rows, which any thread may call.
    is_typed
        Whether the format has types, so that numerals which are text are so on purpose.
    marks
        The marks that could be decimal marks as well as separate thousands.
    """

    file: Any
    columns: Sequence[str]
    batches: Callable[[list[str]], Iterator[Callable[[], RawRows]]]
    is_typed: bool = True
    marks: str = ","

    def opened(self, options: Options) -> OpenFile:
        selection = Selection.of(self.columns, options, self.file)
        gaps = frozenset({*options.na, *options.expected.spelling.get("na", ())})
        spelling: dict[str, Any] = {"na": sorted(gaps)}

        def pieces() -> Iterator[Piece]:
            fields = _Settling(self, selection, options, gaps).fields(spelling)
            n_threads = min(driver().threads, _MOST_THREADS)
            with ThreadPoolExecutor(n_threads) as pool:
                running: deque[Future[Piece]] = deque()
                for batch in self.batches(list({**selection.names, **selection.kept})):
                    running.append(pool.submit(self._cast, batch, selection, fields, gaps))
                    if len(running) > n_threads:
                        yield running.popleft().result()
                yield from (future.result() for future in running)

        return OpenFile(pieces(), self.columns, selection.targets, spelling)

    def _cast(
        self,
        batch: Callable[[], RawRows],
        selection: Selection,
        fields: dict[str, Field | None],
        gaps: frozenset[str],
    ) -> Piece:
        rows, arrays, schema = batch(), [], []
        for source, name in selection.names.items():
            column, field = rows.columns[source], fields[source]
            try:
                if field and field.kind == "category" and self.is_typed:  # which has true nulls
                    text = column.cast(pa.string())
                    arrays.append(pc.if_else(pc.is_in(text, pa.array(gaps, text.type)), None, text))
                else:
                    arrays.append(field.cast(column, gaps) if field else pa.nulls(len(column)))
            except Stray as stray:
                value = str(column[stray.index]).strip()[:60]
                reason = stray.reason or (
                    f"is no {field and field.kind}. Correct it; or pass --na {value!r} if it marks "
                    f"a missing value, or --text {source!r} if the column holds categories"
                )
                raise ValueError(
                    f"{rows.place(stray.index)} of {self.file} has {value!r} in column {source!r}, "
                    f"which {reason}."
                ) from None
            except pa.ArrowException as error:
                raise ValueError(
                    f"Column {source!r} has the type {column.type}, which delm cannot use "
                    f"({error}). Leave it out with --drop."
                ) from None
            note = field and {FIELD: json.dumps(replace(field, spelling="").stored())}
            schema.append(pa.field(name, arrays[-1].type, metadata=note))
        for source, name in selection.kept.items():
            arrays.append(_as_written(rows.columns[source]))
            schema.append(pa.field(name, arrays[-1].type))
        return Piece(pa.Table.from_arrays(arrays, schema=pa.schema(schema)))


def _as_written(column: pa.Array) -> pa.Array:
    """Give a column that is only copied: as text, unless a stored type holds it exactly."""
    types, given = pa.types, column.type
    if types.is_timestamp(given):
        return column
    if kind_of(given) in (None, "category") or given == pa.uint64() or types.is_decimal(given):
        return pc.utf8_trim_whitespace(column.cast(pa.string()))
    return Field(kind_of(given) or "number").cast(column)


class _Settling:
    """Reads on until each column's kind, spelling and clock are settled: usually one batch."""

    def __init__(
        self, table: RawTable, selection: Selection, options: Options, gaps: frozenset[str]
    ) -> None:
        self._table, self._selection, self._options = table, selection, options
        self._evidence = {name: TypeEvidence() for name in selection.names}
        self._votes = defaultdict[Any, set[str]](set)
        unsettled = list(selection.names)
        for batch in table.batches(unsettled):
            columns = batch().columns
            for name in unsettled:
                column, own = columns[name], self._evidence[name]
                step = -(-len(column) * len(unsettled) // _EVIDENCE_VALUES)
                own.add(column[:: step or 1] if is_text(column.type) else column, gaps)
                if step > 1 and self._kind(name) in (None, "date"):  # which one value may decide
                    own.add(column, gaps)
                if (kind := self._kind(name)) in SPELLINGS and (vote := own.vote(kind)):
                    self._votes[kind].add(vote)
            if not (unsettled := list(filter(self._is_open, unsettled))):
                break

    def _kind(self, name: str) -> Any:
        known = self._selection.fields.get(name)
        return known.kind if known else self._evidence[name].kind(self._table.is_typed)

    def _spelling(self, name: str, kind: Kind) -> str | None:
        """Give what the options, the column or else the file's other columns say."""
        found = getattr(self._options, SPELLINGS[kind][0]) or self._evidence[name].vote(kind)
        return found or (min(self._votes[kind]) if len(self._votes[kind]) == 1 else None)

    def _is_open(self, name: str) -> bool:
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

    def fields(self, spelling: dict[str, Any]) -> dict[str, Field | None]:
        """Give each column's type, or None if it is empty. `spelling` gets what the file showed."""
        fields: dict[str, Field | None] = {}
        kinds = {name: self._kind(name) for name in self._evidence}
        has_na_for_gaps = any(
            kinds[k] in SPELLINGS and v.counts["NA"] for k, v in self._evidence.items()
        )
        for name, own in self._evidence.items():
            kind, is_target = kinds[name], self._selection.names[name] in self._selection.targets
            if is_target and own.counts["truth"] and name not in self._selection.fields:
                kind = "category"  # so that predictions are spelt as the labels are
            field = self._selection.fields.get(name) or (kind and own.field(kind))
            if kind in SPELLINGS:
                if found := self._spelling(name, kind):
                    spelling[SPELLINGS[kind][0]] = found
                field = replace(field, spelling=found or self._by_default(name, kind))
            elif field and is_target and field.na == "gap" and name not in self._selection.fields:
                field = (
                    field
                    if has_na_for_gaps or self._table.is_typed
                    else replace(field, na="refused")
                )
            fields[name] = field
        return fields

    def _by_default(self, name: str, kind: Kind) -> str:
        """Give the spelling of a column that the whole file left open."""
        flag, *choices = SPELLINGS[kind]
        known = self._selection.fields.get(name)
        earlier = self._options.expected.spelling.get(flag) or (known and known.spelling)
        doubted = ["order"] if kind == "date" else ",." if earlier == "," else self._table.marks
        if not (doubt := next(filter(None, map(self._evidence[name].doubts.get, doubted)), None)):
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
