"""Tell from the functions in a Dask array's graph whether its row order is reproducible."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import dask.array as da
import numpy as np
from dask.blockwise import Blockwise
from dask.task_spec import DataNode, Task

_READERS = ("dask.dataframe.io", "dask.dataframe.dask_expr.io", "pandas.io.par", "pandas.io.json")
_READERS_OF_PANDAS = {"read_csv", "read_table", "read_fwf", "read_json"}
_ARRAY_LIBRARIES = (
    *("dask.array", "dask._task_spec", "dask.utils", "dask.blockwise", "dask.layers", "dask.bytes"),
    *("numpy._core", "numpy.lib", "numpy.ma", "_operator", "builtins", "toolz", "cytoolz"),
    *("xarray", "zarr", "delm"),
)
# The data frame functions that are known to return their rows in a reproducible order.
_FRAME_FUNCTIONS = {
    *("values", "apply_and_enforce", "assign", "astype", "fillna", "drop_by_shallow_copy", "copy"),
    *("concat", "_concat", "boundary_slice", "_to_string_dtype", "to_pyarrow_string", "dropna"),
    *("to_frame", "isna", "notnull", "isin", "clip", "round", "where", "mask", "check_meta"),
}
# delm uses these prefixes only for graph layers whose row order it has already checked.
_TRUSTED_PREFIXES = (
    "delm-encode-",
    "delm-rows-",
    "delm-X-",
    "delm-y-",
    "delm-sample_weight-",
    "delm-cv-",
)


def has_known_order(array: da.Array) -> bool:
    """Check that a Dask array was not made by a data frame operation that may reorder rows."""
    seen, pending = set(), [array.name]
    while pending:
        if (name := pending.pop()) not in seen and not name.startswith(_TRUSTED_PREFIXES):
            seen.add(name)
            functions = list(_functions_of(array.dask.layers[name]))
            is_of_frame = any(_module_of(each).startswith("dask.dataframe") for each in functions)
            if is_of_frame and not all(map(_keeps_order, functions)):
                return False
            pending += array.dask.dependencies[name]
    return True


def shared_unknown_layers(arrays: list[da.Array]) -> set[str]:
    """Return the names of the graph layers that several arrays share and that run user code.

    Such code may reorder rows, so it must run only once for X and y to stay aligned.
    """
    seen: set[str] = set()
    shared: dict[str, Mapping] = {}
    for array in arrays:
        shared |= {name: array.dask.layers[name] for name in seen & array.dask.layers.keys()}
        seen |= array.dask.layers.keys()
    return {name for name, layer in shared.items() if not calls_only_known_functions(layer)}


def calls_only_known_functions(graph: Mapping) -> bool:
    """Check that every function in a Dask graph or layer has a reproducible row order."""
    return all(map(_keeps_order, _functions_of(graph)))


def _keeps_order(function: object) -> bool:
    module = _module_of(function)
    name = getattr(function, "method", None) or getattr(function, "__name__", "")
    if hasattr(function, "method"):  # Dask's methodcaller, which calls a partition's method
        return name in _FRAME_FUNCTIONS
    if module.startswith(_READERS) or (module == "pandas" and name in _READERS_OF_PANDAS):
        return not module.endswith("sql")
    if module.startswith("dask.dataframe"):
        return name in _FRAME_FUNCTIONS
    return (
        isinstance(function, np.ufunc) or module == "numpy" or module.startswith(_ARRAY_LIBRARIES)
    )


def _module_of(function: object) -> str:
    return getattr(function, "__module__", None) or ""


def _functions_of(layer: Mapping) -> Iterator[object]:
    """Yield the functions that a Dask graph or layer calls, sampling one task per array."""
    if isinstance(layer, Blockwise):
        return _functions_in([layer.task, *(value for value, axes in layer.indices if not axes)])
    keys = {key[0] if isinstance(key, tuple) else key: key for key in layer}
    return _functions_in([layer[key] for key in keys.values()])


def _functions_in(node: object) -> Iterator[object]:
    parts: Iterable[object] = ()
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
