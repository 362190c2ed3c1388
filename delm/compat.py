"""All uses of other libraries' private APIs, gathered so that their changes affect one file.

Each name is imported on first use, because workers and `delm --help` must not load scikit-learn.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

_HOMES = {
    "HasMethods": "sklearn.utils._param_validation",
    "Interval": "sklearn.utils._param_validation",
    "Options": "sklearn.utils._param_validation",
    "StrOptions": "sklearn.utils._param_validation",
    "validate_parameter_constraints": "sklearn.utils._param_validation",
    "_get_output_config": "sklearn.utils._set_output",
    "are_co_aligned": "dask.dataframe.dask_expr._expr",
    "convert_legacy_graph": "dask._task_spec",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    try:
        return getattr(import_module(_HOMES[name]), name)
    except (ImportError, AttributeError) as error:
        library = _HOMES[name].partition(".")[0]
        raise ImportError(
            f"This version of {library} has no {_HOMES[name]}.{name}, which delm uses. "
            f"Upgrade delm, or install an earlier {library}."
        ) from error


@contextmanager
def needing(package: str, action: str) -> Iterator[None]:
    """Turn an `ImportError` in the block into one that says which package to install."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f"{action} needs {package}. Install it: pip install {package}") from error


def _bases_of(expression: object) -> set[str]:
    return {cls.__name__ for cls in type(expression).__mro__}


def is_partitionwise(expression: object) -> bool:
    """Return whether a Dask expression handles each partition alone (perhaps reordering rows)."""
    return "Blockwise" in _bases_of(expression)


def name_of_expression(expression: Any) -> str:
    """Return the name of a Dask expression, which is the same for equal expressions."""
    return str(expression._name)


def meta_of(frame: Any) -> Any:
    """Return an empty pandas object with the columns and dtypes of a Dask frame or series."""
    return frame._meta


def partitions_of(frame: Any) -> tuple[dict[Any, Any], list[Any]]:
    """Return a Dask frame's task graph, and one key for each of its `npartitions` partitions.

    Dask's own optimiser is avoided, as it merges partitions when few Parquet columns are selected.
    """
    expression = frame.expr.simplify().lower_completely().simplify().fuse()
    graph = dict(expression.__dask_graph__())
    for key, node in graph.items():
        if type(node).__name__ == "Alias":  # to which Dask's `.loc` gives a wrong key
            node.key = key
    return graph, list(expression.__dask_keys__())


def row_sources(expression: Any) -> list[Any]:
    """Return the operands that a Dask expression takes its rows from, not broadcast ones."""
    kinds = _bases_of(expression)
    operands = list(expression.dependencies())
    if "Map" in kinds or "Blockwise" not in kinds:
        return operands[:1]
    if expression.npartitions > 1:
        return [each for each in operands if not expression._broadcast_dep(each)]
    # In a frame of one partition, Dask would count every series as broadcast.
    return [each for each in operands if not _is_summary(each)] or operands


def _is_summary(expression: Any) -> bool:
    """Return whether a Dask expression is built only from reductions and constants."""
    if _bases_of(expression) & {"Reduction", "_DelayedExpr"}:
        return True
    operands = list(expression.dependencies())
    return bool(operands) and all(map(_is_summary, operands))


def is_in_memory(data_array: Any) -> bool:
    """Return whether an xarray DataArray's values are loaded, not in a file or Dask graph."""
    return bool(data_array.variable._in_memory)


def plan_of(query: Any, optimizations: Any) -> Any:
    """Return polars's visitor object for walking the optimised plan of a lazy query."""
    return query._ldf.with_optimizations(optimizations._pyoptflags).visit()
