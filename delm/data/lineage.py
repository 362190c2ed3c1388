"""What is known of how a Dask frame or array makes its rows.

Dask optimises each projection of a frame into a graph of its own, and many steps give their rows in
another order each time they run. So every list here names what is known to be safe, and a step that
is on none is trusted with nothing.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.blockwise import Blockwise
from dask.task_spec import DataNode, Task, TaskRef

from delm.compat import kinds_of_expression, name_of_expression, row_sources

Expression = Any  # a step of a Dask data frame

# They give one row for each row of their input, in its order.
_ROW_BY_ROW = {"Elemwise", "UFuncElemwise", "Categorize", "GetDummies", "CumulativeAggregations"}
_CALL_THE_USERS_CODE = {"Apply", "Map", "CombineSeries", "CombineFrame"}
# They give the same rows in the same order, whenever their input does.
_REPEATABLE = _ROW_BY_ROW | {
    *("Filter", "Query", "DropnaFrame", "DropnaSeries", "LocSlice", "Sample", "SplitTake"),
    *("Partitions", "Repartition", "Shift", "Diff", "Reduction"),
}
_SELECTING = {
    "Projection",
    "Drop",
    "Filter",
    "LT",
    "LE",
    "GT",
    "GE",
    "EQ",
    "NE",
    "ArrowStringConversion",
}
_READERS = ("dask.dataframe.io", "dask.dataframe.dask_expr.io", "pandas.io.par", "pandas.io.json")
_READERS_OF_PANDAS = {"read_csv", "read_table", "read_fwf", "read_json"}
_ARRAY_LIBRARIES = (
    *("dask.array", "dask._task_spec", "dask.utils", "dask.blockwise", "dask.layers", "dask.bytes"),
    *("numpy._core", "numpy.lib", "numpy.ma", "_operator", "builtins", "toolz", "cytoolz"),
    *("xarray", "zarr", "delm"),
)
# What repeatable steps leave in the graph of an array that was made from a frame.
_FRAME_FUNCTIONS = {
    *("values", "apply_and_enforce", "assign", "astype", "fillna", "drop_by_shallow_copy", "copy"),
    *("concat", "_concat", "boundary_slice", "_to_string_dtype", "to_pyarrow_string", "dropna"),
    *("to_frame", "isna", "notnull", "isin", "clip", "round", "where", "mask", "check_meta"),
}
# delm gives these names only to layers whose order of rows it has vouched for.
_VOUCHED = ("delm-encode-", "delm-rows-", "delm-X-", "delm-y-", "delm-sample_weight-", "delm-cv-")


def is_dask_frame(data: Any) -> bool:
    """Whether it is a Dask data frame or series."""
    return dask.is_dask_collection(data) and hasattr(data, "npartitions") and hasattr(data, "expr")


def is_plain(step: Expression) -> bool:
    """Whether a frame only reads memory or files, and works on them in known, repeatable ways."""
    return all(map(_is_repeatable, _steps_of(step)))


def is_positional(step: Expression) -> bool:
    """Whether a plain frame's rows lie in memory or in a store of delm's, as an array's do."""
    return all(_is_delms(each) or _is_in_memory(each) for each in _sources_of(step))


def is_stored_by_delm(step: Expression) -> bool:
    """Whether a frame reads only delm's stores, whose index counts the rows and names none."""
    return all(map(_is_delms, _sources_of(step)))


def is_held_by_workers(step: Expression) -> bool:
    """Whether a frame was persisted on a cluster, which may compute it again in another order."""
    return any(
        isinstance(value, TaskRef)
        for each in _sources_of(step)
        if "FromGraph" in kinds_of_expression(each) and not _is_delms(each)
        for value in each.operand("layer").values()
    )


def stored_fields(X: Any) -> dict[Any, Any]:
    """Give the schema that a dataset stored, if X only selects its columns and rows."""
    steps = list(_steps_of(X.expr)) if is_dask_frame(X) else []
    sources = [step for step in steps if _is_source(step)]
    kinds = (kinds_of_expression(step) for step in steps if not _is_source(step))
    if len(sources) != 1 or not all(each & _SELECTING for each in kinds):
        return {}
    return (
        getattr(sources[0].func, "fields", {})
        if "FromMap" in kinds_of_expression(sources[0])
        else {}
    )


def _steps_of(step: Expression) -> Iterator[Expression]:
    seen, pending = set(), [step]
    while pending:
        if (name := name_of_expression(step := pending.pop())) not in seen:
            seen.add(name)
            yield step
            pending += [] if _is_source(step) else step.dependencies()


def _sources_of(step: Expression) -> Iterator[Expression]:
    return filter(_is_source, _steps_of(step))


def _is_source(step: Expression) -> bool:
    return "IO" in kinds_of_expression(step) or not step.dependencies()


def _is_in_memory(step: Expression) -> bool:
    return bool(kinds_of_expression(step) & {"FromPandas", "FromArray"})


def _is_delms(step: Expression) -> bool:
    if "FromMap" in kinds_of_expression(step):
        return type(step.func).__module__.startswith("delm.")
    return "FromGraph" in kinds_of_expression(step) and step.name_prefix.startswith("delm-")


def _is_repeatable(step: Expression) -> bool:
    kinds = kinds_of_expression(step)
    if "FromPandas" in kinds:  # which sorts by the index, out of the order that the user knows
        return not step.sort or step.operand("frame").index.is_monotonic_increasing
    if kinds & {"ReadParquet", "FromArray"} or _is_delms(step):
        return True
    if "FromMap" in kinds:
        return all(map(_keeps_order, _functions_in(step.func)))
    if _is_source(step):
        return all(map(_keeps_order, _functions_of(step.lower_completely().__dask_graph__())))
    if "Concat" in kinds:
        return step.axis == 0 and not step.interleave_partitions
    return bool(kinds & _REPEATABLE) and not kinds & _CALL_THE_USERS_CODE


@dataclass(frozen=True)
class Origin:
    """A step from each of whose partitions some frames make one of their own.

    Attributes
    ----------
    is_row_by_row
        Whether they all have the step's rows, in its order. If not, only their index can tell.
    """

    step: Expression
    is_row_by_row: bool


def origin_of(frames: Iterable[Any], must_be_plain: bool = False) -> Origin | None:
    """Find the last step that the frames all come from, partition by partition."""
    frontier = {name_of_expression(frame.expr): frame.expr for frame in frames}
    depths: dict[str, int] = {}
    is_row_by_row = True
    while len(frontier) > 1 or (must_be_plain and not is_plain(*frontier.values())):
        step = frontier.pop(max(frontier, key=lambda name: _depth(frontier[name], depths)))
        kinds = kinds_of_expression(step)
        if _is_source(step) or not kinds & {"Blockwise", *_ROW_BY_ROW}:
            return None
        if any(each.npartitions != step.npartitions for each in row_sources(step)):  # as in .loc
            return None
        is_row_by_row &= bool(kinds & _ROW_BY_ROW)
        frontier |= {name_of_expression(each): each for each in row_sources(step)}
    return Origin(frontier.popitem()[1], is_row_by_row)


def _depth(step: Expression, known: dict[str, int]) -> int:
    if (name := name_of_expression(step)) not in known:
        below = [] if _is_source(step) else step.dependencies()
        known[name] = 1 + max((_depth(each, known) for each in below), default=0)
    return known[name]


def columns_used(step: Expression, frames: Iterable[Any]) -> list[Any] | None:
    """List the columns of a step that the frames take, if they take them all by name."""
    name, used = name_of_expression(step), set()
    for frame in frames:
        if name_of_expression(frame.expr) == name:
            return None
        for user in _steps_of(frame.expr):
            if name in map(name_of_expression, user.dependencies()):
                if "Projection" not in kinds_of_expression(user):
                    return None
                used.update(user.columns)
    return [column for column in step.columns if column in used] or None


def has_known_order(array: da.Array) -> bool:
    """Whether an array's rows are where they say. One made from a frame has only the frame's."""
    seen, pending = set(), [array.name]
    while pending:
        if (name := pending.pop()) not in seen and not name.startswith(_VOUCHED):
            seen.add(name)
            functions = list(_functions_of(array.dask.layers[name]))
            is_of_frame = any(_module_of(each).startswith("dask.dataframe") for each in functions)
            if is_of_frame and not all(map(_keeps_order, functions)):
                return False
            pending += array.dask.dependencies[name]
    return True


def shared_unknown_layers(arrays: list[da.Array]) -> set[str]:
    """Name the layers that run the user's own code for more than one of the arrays."""
    seen: set[str] = set()
    shared: dict[str, Any] = {}
    for array in arrays:
        shared |= {name: array.dask.layers[name] for name in seen & array.dask.layers.keys()}
        seen |= array.dask.layers.keys()
    return {
        name for name, layer in shared.items() if not all(map(_keeps_order, _functions_of(layer)))
    }


def _keeps_order(function: Any) -> bool:
    module = _module_of(function)
    name = getattr(function, "method", None) or getattr(function, "__name__", "")
    if hasattr(function, "method"):  # Dask's way to call any method of a partition
        return name in _FRAME_FUNCTIONS
    if module.startswith(_READERS) or (module == "pandas" and name in _READERS_OF_PANDAS):
        return not module.endswith("sql")
    if module.startswith("dask.dataframe"):
        return name in _FRAME_FUNCTIONS
    return (
        isinstance(function, np.ufunc) or module == "numpy" or module.startswith(_ARRAY_LIBRARIES)
    )


def _module_of(function: Any) -> str:
    return getattr(function, "__module__", None) or ""


def _functions_of(layer: Any) -> Iterator[Any]:
    """Yield the functions of a layer or a graph, from one task of each name."""
    if isinstance(layer, Blockwise):
        return _functions_in([layer.task, *(value for value, axes in layer.indices if not axes)])
    keys = {key[0] if isinstance(key, tuple) else key: key for key in layer}
    return _functions_in([layer[key] for key in keys.values()])


def _functions_in(node: Any) -> Iterator[Any]:
    parts: Any = ()
    if isinstance(node, Task):
        parts = node.func, node.args, node.kwargs
    elif isinstance(node, partial):
        parts = node.func, node.args, node.keywords
    elif isinstance(node, DataNode):
        parts = [node.value]
    elif isinstance(node, dict):
        parts = node.values()
    elif isinstance(node, list | tuple):
        parts = node
    elif callable(node) and not isinstance(node, type):
        yield node
    for part in parts:
        yield from _functions_in(part)
