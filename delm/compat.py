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


def kinds_of_expression(expression: Any) -> set[str]:
    """The class names of a Dask data frame's expression, such as {"SortValues", "Expr"}."""
    return {cls.__name__ for cls in type(expression).__mro__}


def name_of_expression(expression: Any) -> str:
    """The name that equal expressions share."""
    return str(expression._name)


def meta_of(frame: Any) -> Any:
    """An empty pandas object like a partition of a Dask data frame or series."""
    return frame._meta


def delayed_partitions(frame: Any) -> list[Any]:
    """A frame's partitions, mending the aliases to which Dask's `.loc` gives a wrong key."""
    parts = list(frame.to_delayed())
    for key, node in parts[0].dask.items():
        if type(node).__name__ == "Alias":
            node.key = key
    return parts


def row_sources(expression: Any) -> list[Any]:
    """The operands that an expression takes its rows from, without those that it broadcasts."""
    kinds = kinds_of_expression(expression)
    operands = list(expression.dependencies())
    if "Map" in kinds or "Blockwise" not in kinds:
        return operands[:1]
    if expression.npartitions > 1:
        return [each for each in operands if not expression._broadcast_dep(each)]
    # In a frame of one partition, Dask would count every series as broadcast.
    return [each for each in operands if not _is_summary(each)] or operands


def _is_summary(expression: Any) -> bool:
    """Whether it is a reduction or a constant, or is made of those alone."""
    if kinds_of_expression(expression) & {"Reduction", "_DelayedExpr"}:
        return True
    operands = list(expression.dependencies())
    return bool(operands) and all(map(_is_summary, operands))


def is_in_memory(data_array: Any) -> bool:
    """Whether an xarray DataArray holds its values, and not a file or a graph."""
    return bool(data_array.variable._in_memory)
