"""Constraints on parameters, and parameters that take one value per layer."""

from numbers import Integral, Real
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import (
    Interval,
    StrOptions,
    validate_parameter_constraints,
)

AUTO = StrOptions({"auto"})
COUNT = Interval(Integral, 1, None, closed="left")
POSITIVE = Interval(Real, 0, None, closed="neither")
NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
FRACTION = Interval(Real, 0, 1, closed="neither")


def per_layer(
    model: BaseEstimator, name: str, allowed: list[Any], n_layers: int | None
) -> list[Any]:
    """A parameter that is one value or one per layer, as a checked list."""
    value = getattr(model, name)
    values = [value] * (n_layers or 1) if isinstance(value, str | Real) else list(value)
    if not values or len(values) != (n_layers or len(values)):
        raise ValueError(f"{name} must have one value, or one for each layer, but is {value!r}.")
    for item in values:
        validate_parameter_constraints({name: allowed}, {name: item}, type(model).__name__)
    return values


def layer_sizes(model: BaseEstimator) -> list[int]:
    return [int(size) for size in per_layer(model, "hidden_layer_sizes", [COUNT], None)]
