"""Lazy polars frames and Arrow datasets, run once into Parquet and then read as Dask frames.

polars tells how it makes a query's rows only in the text of its plan. As for Dask, the lists here
name what is known to be safe.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any

import fsspec
from dask.task_spec import Task

from delm.data.axis_names import is_arrow_dataset

_PART_VALUES = 2**21
_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"')
_ROW_BY_ROW = re.compile(r"SELECT|WITH_COLUMNS|RENAME|simple π|\[|FROM$|SINK|PLAN \d+:")
_REPEATABLE = re.compile(r"FILTER|SLICE|ROW[_ ]INDEX|(END )?UNION|PROJECT|ESTIMATED|SELECTION")
_SOURCE = re.compile(r"DF \[|(Parquet|Csv|Ipc|NDJson) SCAN")
_FUNCTION = re.compile(r"\b(?<!str\.)(?<!dt\.)([a-z_][a-z_0-9]*)\(")
_REPEATABLE_FUNCTIONS = frozenset(
    "col cols len exclude alias cast strict_cast abs log log1p exp sqrt pow sin cos tanh round "  # noqa: SIM905
    "floor ceil clip sign when then otherwise fill_null is_null is_not_null is_nan is_finite is_in "
    "is_between not negate replace coalesce all_horizontal any_horizontal sum_horizontal mean std "
    "var sum min max count median over shift diff cum_sum to_physical int_range".split()
)


@dataclass(eq=False)
class RowGroups:
    """Reads a Parquet file's row groups. The file lasts as long as its `owner`.

    The `nullable` columns have that one of pandas' types in every group, with a gap or without.
    """

    url: str
    owner: Any = field(default=None, repr=False)
    nullable: dict[str, str] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroups, (self.url, None, self.nullable)

    def __call__(self, index: int) -> Any:
        import pyarrow.parquet

        from delm.tables.frames import to_pandas

        with fsspec.open(self.url) as file:
            rows = pyarrow.parquet.ParquetFile(file).read_row_group(index)
        return to_pandas(rows).astype(self.nullable)

    def frame(self) -> Any:
        import pyarrow.parquet

        from delm.data.subsets import as_table
        from delm.tables.frames import to_pandas

        with fsspec.open(self.url) as file:
            parquet = pyarrow.parquet.ParquetFile(file)
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
            schema = parquet.schema_arrow
        meta = to_pandas(schema.empty_table())
        if not groups:
            return meta
        chunks = (group.column(j) for group in groups for j in range(group.num_columns))
        gappy = {
            each.path_in_schema for each in chunks if each.statistics and each.statistics.null_count
        }
        whole = (name for name in meta.select_dtypes("integer") if name in gappy)
        self.nullable = {name: str(meta[name].convert_dtypes().dtype) for name in whole}
        meta = meta.astype(self.nullable)
        name = f"delm-rows-{self.url.rpartition('/')[2]}"
        graph = {(name, i): Task((name, i), self, i) for i in range(len(groups))}
        return as_table(graph, name, meta, [group.num_rows for group in groups])


def collected(
    queries: dict[str, Any], keeps_order: bool, new_file: Callable[[], RowGroups]
) -> dict[str, Any]:
    """Run the queries together, in bounded memory. Raises unless their rows are sure to pair.

    If it `keeps_order`, the rows must also come in an order that the user can know.
    """
    plans = [
        None if is_arrow_dataset(q) else _lines(q.explain(optimized=False))
        for q in queries.values()
    ]
    are_plain = all(plan is None or all(map(_is_repeatable, plan)) for plan in plans)
    if keeps_order and not are_plain:
        raise ValueError(
            f"polars may give the rows of {' and '.join(queries)} in another order each time, so "
            "they could not be matched with anything outside the query. Take all the inputs from "
            "one query, or first call .collect() or sink_parquet on it."
        )
    files = {name: new_file() for name in queries}
    with ExitStack() as stack:
        streams = [stack.enter_context(fsspec.open(file.url, "wb")) for file in files.values()]
        if len(queries) == 1 or (are_plain and _read_the_same_rows(plans)):
            for query, stream in zip(queries.values(), streams, strict=True):
                _run(query, stream)
        elif None in plans or not _run_together(list(queries.values()), streams):
            raise ValueError(
                f"Nothing proves that the rows of {' and '.join(queries)} are in the same order. "
                "Select them all from one query, after its last join, sort or filter; if any "
                "step is random, first call .collect() or sink_parquet on that query."
            )
    frames = {name: file.frame() for name, file in files.items()}
    return {
        name: frame[frame.columns[0]] if name != "X" and len(frame.columns) == 1 else frame
        for name, frame in frames.items()
    }


def _lines(plan: str) -> list[str]:
    return [line.strip() for line in plan.splitlines() if line.strip()]


def _calls_known_functions(line: str) -> bool:
    return _REPEATABLE_FUNCTIONS.issuperset(_FUNCTION.findall(_TEXT.sub("", line)))


def _is_row_by_row(line: str) -> bool:
    return bool(_ROW_BY_ROW.match(line)) and _calls_known_functions(line)


def _is_repeatable(line: str) -> bool:
    is_known = _REPEATABLE.match(line) and _calls_known_functions(line)
    return bool(is_known or _SOURCE.match(line) or _is_row_by_row(line))


def _read_the_same_rows(plans: list[Any]) -> bool:
    """Whether plain queries differ only in their columns, or pair by position as memory does."""
    if None in plans:
        return False
    origins = {tuple(dropwhile(_is_row_by_row, plan)) for plan in plans}
    return len(origins) == 1 or all(origin[0].startswith("DF [") for origin in origins)


def _height(n_columns: int) -> int:
    return max(1, _PART_VALUES // n_columns)


def _run(query: Any, stream: Any) -> None:
    if not is_arrow_dataset(query):
        query.sink_parquet(stream, row_group_size=_height(len(query.collect_schema())))
        return
    import pyarrow.parquet

    height = _height(len(query.schema))
    with pyarrow.parquet.ParquetWriter(stream, query.schema) as writer:
        for batch in query.to_batches(batch_size=height, batch_readahead=1, fragment_readahead=1):
            writer.write_batch(batch)


def _run_together(queries: list[Any], streams: list[Any]) -> bool:
    """Run the queries as one plan, if that shows each to be columns of one shared result."""
    import polars as pl

    # A filter that was pushed down would run once for each query.
    flags = pl.QueryOptFlags(predicate_pushdown=False, slice_pushdown=False)
    plans = re.split(r"(?m)^  PLAN \d+:$", pl.explain_all(queries, optimizations=flags))[1:]
    origins = {next(dropwhile(_is_row_by_row, _lines(plan)), "") for plan in plans}
    if len(plans) != len(queries) or len(origins) > 1 or not min(origins).startswith("CACHE["):
        return False
    height = _height(max(len(query.collect_schema()) for query in queries))
    sinks = [
        query.sink_parquet(stream, row_group_size=height, lazy=True)
        for query, stream in zip(queries, streams, strict=True)
    ]
    pl.collect_all(sinks, optimizations=flags)
    return True
