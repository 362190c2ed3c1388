"""Helpers to declare an estimator's parameters, each with its default and its allowed values."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, TypeVar, dataclass_transform

import numpy as np
from sklearn.base import BaseEstimator

from delm.compat import (
    Interval,
    StrOptions,
    validate_parameter_constraints,
)
from delm.estimators.docs import documented
from delm.input_types import ColumnName
from delm.maths.activations import ACTIVATIONS

Class = TypeVar("Class", bound=type)
# The public estimators by name. `delm.load` builds only these, so a file cannot run other code.
ESTIMATORS: dict[str, Any] = {}

ACTIVATION = StrOptions(set(ACTIVATIONS))
AUTO = StrOptions({"auto"})
COUNT = Interval(Integral, 1, None, closed="left")
WHOLE = Interval(Integral, 0, None, closed="left")
POSITIVE = Interval(Real, 0, None, closed="neither")
NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
FRACTION = Interval(Real, 0, 1, closed="neither")


def parameter(*allowed: object, default: object, kw_only: bool = True) -> Any:
    """Declare a parameter as a dataclass field. `allowed` are scikit-learn's constraints.

    If "array-like" is among them, `per_layer` checks each item against the other constraints.
    """
    return field(default=default, kw_only=kw_only, metadata={"allowed": list(allowed)})


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(parameter, field))
def with_parameters(cls: Class) -> Class:
    """Generate a class's `__init__` and parameter constraints from its fields and its bases'."""
    made: Any = dataclass(cls, eq=False, repr=False, kw_only=True)
    made._parameter_constraints = {f.name: f.metadata["allowed"] for f in fields(made) if f.init}
    return cls


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(parameter, field))
def estimator(cls: Class) -> Class:
    """Decorate a public estimator: generate its `__init__` and docs, and register it for `load`."""
    ESTIMATORS[cls.__name__] = documented(with_parameters(cls))
    return cls


def per_layer(model: BaseEstimator, name: str, n_layers: int | None) -> list[Any]:
    """Return a parameter as a validated list with a value for each layer.

    A single value is repeated. If `n_layers` is None, the parameter decides the length.
    """
    value = getattr(model, name)
    values = [value] * (n_layers or 1) if isinstance(value, str | Real) else list(value)
    if not values or len(values) != (n_layers or len(values)):
        raise ValueError(f"{name} must have one value, or one for each layer, but is {value!r}.")
    allowed = [kind for kind in model._parameter_constraints[name] if kind != "array-like"]
    for item in values:
        validate_parameter_constraints({name: allowed}, {name: item}, type(model).__name__)
    return values


def layer_sizes(model: BaseEstimator) -> list[int]:
    return [int(size) for size in per_layer(model, "hidden_layer_sizes", None)]


def combinations(interactions: object) -> str | tuple[tuple[ColumnName, ...], ...]:
    """Normalise the `interactions` parameter to "auto" or to tuples of columns without repeats."""
    if not isinstance(interactions, list | tuple):
        return "auto" if interactions == "auto" else ()
    if not all(isinstance(each, list | tuple) and len(each) for each in interactions):
        raise ValueError(
            "interactions must be 'auto', 0, or a list of tuples of columns, such as "
            f"[('store', 'item')], but is {interactions!r}."
        )
    return tuple(dict.fromkeys(tuple(dict.fromkeys(each)) for each in interactions))


def per_stage(model: BaseEstimator, name: str, n_stages: int) -> list[tuple[int, int] | None]:
    """Return a size parameter as a (height, width) for each convolution stage. "auto" is None."""
    value = getattr(model, name)
    is_one = isinstance(value, str | Integral) or (n_stages == 1 and len(value) == 2)
    values = [value] * n_stages if is_one else list(value)
    pairs: list[Any] = [(item, item) if isinstance(item, Integral) else item for item in values]
    least = 0 if "padding" in name else 1

    def is_valid(pair: Sequence[object]) -> bool:
        if isinstance(pair, str):
            return pair == "auto" and name not in ("filter_size", "pool_padding")
        is_pair = np.asarray(pair).shape == (2,)
        return is_pair and all(isinstance(n, Integral) and int(n) >= least for n in pair)

    if len(pairs) != n_stages or not all(map(is_valid, pairs)):
        raise ValueError(
            f"{name} must be a whole number from {least} or a (height, width), or one of those "
            f"for each of the {n_stages} stages, but is {value!r}."
        )
    return [None if isinstance(pair, str) else (int(pair[0]), int(pair[1])) for pair in pairs]
