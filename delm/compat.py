"""The private names of other libraries that delm needs, gathered so that one file follows them.

Each is imported on first use, because workers and `delm --help` must not load scikit-learn.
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
    """Name the optional package to install, if an import in the block fails."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f"{action} needs {package}. Install it: pip install {package}") from error


def _bases_of(expression: Any) -> set[str]:
    return {cls.__name__ for cls in type(expression).__mro__}


def is_partitionwise(expression: Any) -> bool:
    """Whether Dask runs a step on each partition alone. That says nothing of its rows' order."""
    return "Blockwise" in _bases_of(expression)


def name_of_expression(expression: Any) -> str:
    """The name that equal expressions share."""
    return str(expression._name)


def meta_of(frame: Any) -> Any:
    """An empty pandas object like a partition of a Dask data frame or series."""
    return frame._meta


def partitions_of(frame: Any) -> tuple[dict[Any, Any], list[Any]]:
    """Give a Dask frame's graph, and a key for each of the `npartitions` that the frame declares.

    Dask's own optimiser would merge the partitions of a narrow selection of Parquet columns.
    """
    expression = frame.expr.simplify().lower_completely().simplify().fuse()
    graph = dict(expression.__dask_graph__())
    for key, node in graph.items():
        if type(node).__name__ == "Alias":  # to which Dask's `.loc` gives a wrong key
            node.key = key
    return graph, list(expression.__dask_keys__())


def row_sources(expression: Any) -> list[Any]:
    """The operands that an expression takes its rows from, without those that it broadcasts."""
    kinds = _bases_of(expression)
    operands = list(expression.dependencies())
    if "Map" in kinds or "Blockwise" not in kinds:
        return operands[:1]
    if expression.npartitions > 1:
        return [each for each in operands if not expression._broadcast_dep(each)]
    # In a frame of one partition, Dask would count every series as broadcast.
    return [each for each in operands if not _is_summary(each)] or operands


def _is_summary(expression: Any) -> bool:
    """Whether it is a reduction or a constant, or is made of those alone."""
    if _bases_of(expression) & {"Reduction", "_DelayedExpr"}:
        return True
    operands = list(expression.dependencies())
    return bool(operands) and all(map(_is_summary, operands))


def is_in_memory(data_array: Any) -> bool:
    """Whether an xarray DataArray holds its values, and not a file or a graph."""
    return bool(data_array.variable._in_memory)


def plan_of(query: Any, optimizations: Any) -> Any:
    """Give the visitor of a polars query's optimised plan, as polars gives it to other engines."""
    return query._ldf.with_optimizations(optimizations._pyoptflags).visit()
