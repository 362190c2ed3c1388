"""Stream lazy queries (polars LazyFrames and Arrow datasets) as pandas frames.

The sets here list the steps of a polars plan that are known to have a reproducible row order.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from delm.compat import plan_of
from delm.data.kinds import column_names, is_arrow_dataset, lengths_of, with_lengths
from delm.input_types import Frame, Query

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

_PART_VALUES = 2**21
_ROW_BY_ROW = {"Select", "HStack", "SimpleProjection"}
_REPEATABLE = _ROW_BY_ROW | {"Scan", "DataFrameScan", "Cache", "Filter", "Slice"}
_FAMILIES_OF_FUNCTIONS = {"BooleanFunction", "StringFunction", "TemporalFunction"}
_FUNCTIONS = {
    *("abs", "log", "log1p", "exp", "sqrt", "pow", "sin", "cos", "tanh", "round", "floor", "ceil"),
    *("clip", "sign", "negate", "fill_null", "replace", "coalesce", "sum_horizontal", "fused"),
    *("shift", "diff", "cum_sum", "to_physical", "mean", "std", "var", "sum", "min", "max"),
    *("count", "median"),
}
_OPERANDS = {
    **dict.fromkeys(["Column", "Literal", "Len"], ()),
    "BinaryExpr": ("left", "right"),
    "Cast": ("expr",),
    "Ternary": ("predicate", "truthy", "falsy"),
    "Window": ("function", "partition_by"),
    "Function": ("input",),
    "Agg": ("arguments",),
}


def parts_of(query: Query) -> "Iterator[pd.DataFrame]":
    """Run a query in bounded memory, yielding pandas frames: first an empty one, for the dtypes."""
    import pyarrow as pa

    from delm.tables.frames import to_pandas

    height = max(1, _PART_VALUES // max(1, len(column_names(query) or ())))
    if is_arrow_dataset(query):
        yield to_pandas(query.schema.empty_table())
        found = query.to_batches(batch_size=height, batch_readahead=1, fragment_readahead=1)
        yield from (to_pandas(pa.table(batch)) for batch in found)
    else:
        yield to_pandas(query.collect_schema().to_frame().to_arrow())
        found = query.collect_batches(chunk_size=height, optimizations=_optimizations())
        yield from (to_pandas(batch.to_arrow()) for batch in found)


def is_plain(query: Query, sources: tuple[str, ...] = ("Scan", "DataFrameScan")) -> bool:
    """Check that a query reads only `sources`, and gives the same ordered rows on every run."""
    if is_arrow_dataset(query):
        return "Scan" in sources
    plan = plan_of(query, _optimizations())
    pending = [plan.get_node()]
    while pending:
        name, step, inputs = _inspect_node(plan, pending.pop())
        is_ordered_union = name == "Union" and getattr(step, "maintain_order", False)
        is_row_index = name == "MapFunction" and step.function[0] == "row_index"
        is_listed = name in _REPEATABLE or is_ordered_union or is_row_index
        if not (is_listed and (inputs or name in sources)):
            return False
        pending += inputs
    return True


def side_by_side(queries: "list[pl.LazyFrame]") -> "pl.LazyFrame | None":
    """Join polars queries column-wise, if all select from one shared result. Else return None.

    The column names of the i-th query get the prefix "i ".
    """
    if any(map(is_arrow_dataset, queries)):
        return None
    import polars as pl

    renamed = [query.select(pl.all().name.prefix(f"{i} ")) for i, query in enumerate(queries)]
    joint = pl.concat(renamed, how="horizontal")
    plan, shared = plan_of(joint, _optimizations()), set()
    name, _, branches = _inspect_node(plan, plan.get_node())
    for branch in branches if name == "HConcat" else ():
        name, step, inputs = _inspect_node(plan, branch)
        while name in _ROW_BY_ROW:
            name, step, inputs = _inspect_node(plan, inputs[0])
        shared.add(step.id_ if name == "Cache" else None)
    return joint if len(shared) == 1 and None not in shared else None


def apart(frame: Frame, count: int) -> list[Frame]:
    """Split the Dask frame computed from `side_by_side` into one frame per original query."""
    frames = []
    for prefix in (f"{i} " for i in range(count)):
        names = {name: name.removeprefix(prefix) for name in frame if name.startswith(prefix)}
        frames.append(with_lengths(frame[list(names)].rename(columns=names), lengths_of(frame)))
    return frames


def _optimizations() -> "pl.QueryOptFlags":
    import polars as pl

    # A pushed-down filter would run once for each of the queries that share it. And
    # check_order_observe makes polars 1.35 panic on some shared results.
    return pl.QueryOptFlags(
        predicate_pushdown=False, slice_pushdown=False, check_order_observe=False
    )


def _inspect_node(plan: Any, node: int) -> tuple[str, Any, list[int]]:
    """Return a polars plan node's class name, node and inputs. The name is "" if it is unsafe."""
    plan.set_node(node)
    try:
        step = plan.view_current_node()
        is_known = all(_is_repeatable(plan, each.node) for each in plan.get_exprs())
    except NotImplementedError:  # polars raises this for user-defined functions
        return "", None, []
    return type(step).__name__ if is_known else "", step, plan.get_inputs()


def _is_repeatable(plan: Any, node: int) -> bool:
    expression = plan.view_expression(node)
    kind = type(expression).__name__
    if kind in ("Function", "Agg"):
        function = expression.name if kind == "Agg" else expression.function_data[0]
        is_named = isinstance(function, str) and function in _FUNCTIONS
        if not (is_named or type(function).__name__ in _FAMILIES_OF_FUNCTIONS):
            return False
    if kind == "Window" and expression.options.kind != "groups_to_rows":
        return False
    operands = [getattr(expression, name) for name in _OPERANDS.get(kind, ())]
    nodes = [node for each in operands for node in (each if isinstance(each, list) else [each])]
    return kind in _OPERANDS and all(_is_repeatable(plan, node) for node in nodes)
