"""Factors: the discrete columns (categories, integers, parts of dates) that interactions use.

Fractional columns are excluded, so that a tiny change in a number never makes a prediction jump.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from delm.data.input_spec import InputSpec
from delm.input_types import ColumnName
from delm.layers import Effect

# Added to a missing number's fill value, so that it shares a cell with no real value.
_MISSING = 2.0**40
_LARGEST_WHOLE = 2.0**53  # beyond this, float64 cannot hold every integer
# The shifts before floor(): numbers round to the nearest integer, and times round down.
_NEAREST, _DOWN = 0.5, 1e-6


@dataclass(frozen=True, eq=False)
class Factor:
    """A discrete column, read from encoded rows as floor(X[:, places]·weights + shift)."""

    name: ColumnName
    places: np.ndarray
    weights: np.ndarray
    shift: float = _NEAREST

    def of(self, X: np.ndarray) -> np.ndarray:
        return np.asarray(np.floor(X[:, self.places] @ self.weights + self.shift))

    def is_discrete(self, X: np.ndarray) -> bool:
        """Return whether the factor is a date, or has only integer or missing values in X."""
        values = X[:, self.places] @ self.weights
        is_whole = (values == np.rint(values)) | (values > _MISSING / 2)
        return self.shift == _DOWN or bool(is_whole.all() and abs(values).max() < _LARGEST_WHOLE)


def factors_of(input_spec: InputSpec, width: int) -> Iterator[Factor]:
    """Yield a factor for each column of a table, and for each date's weekday and hour."""
    one = np.ones(1)
    if (encoding := input_spec.encoding) is None:
        names = range(width) if input_spec.names is None else input_spec.names
        yield from (Factor(name, np.array([i]), one) for i, name in enumerate(names))
        return
    start, code = 0, width - sum(feature.is_coded for feature in encoding.features)
    for feature in encoding.features:
        parts = {part: start + i for i, part in enumerate(feature.parts, 1)}
        if feature.is_coded:
            yield Factor(feature.name, np.array([code]), one)
        elif feature.kind == "category":
            numbers = np.arange(len(feature.categories))
            yield Factor(feature.name, start + numbers, 1.0 + numbers)
        elif feature.kind in ("number", "date"):
            missing = [parts["gap"]] if "gap" in parts else []
            weights = np.array([1, *[_MISSING] * len(missing)])
            shift = _DOWN if feature.kind == "date" else _NEAREST
            yield Factor(feature.name, np.array([start, *missing]), weights, shift)
            for part in sorted(parts.keys() & {"weekday", "hour"}):
                yield Factor(
                    f"{feature.name}.{part}", np.array([parts[part], *missing]), weights, _DOWN
                )
        start, code = start + feature.width, code + feature.is_coded


def named_factors(
    names: Sequence[ColumnName], factors: Sequence[Factor], X: np.ndarray
) -> list[Factor]:
    """Look up and validate the factors of one user-given interaction, on encoded sample rows X."""
    by_name = {factor.name: factor for factor in factors}
    for name in names:
        if name not in by_name:
            raise ValueError(
                f"interactions names {name!r}, which is no feature, or is monotone or extracted. "
                f"Choose among {list(by_name)[:50]}."
            )
        if not by_name[name].is_discrete(X):
            raise ValueError(
                f"interactions names {name!r}, which holds fractions or numbers beyond 2⁵³. An "
                "interaction combines exact values, so round that column or make it categories."
            )
    return [by_name[name] for name in names]


def empty_effect(factors: Sequence[Factor], width: int, n_scores: int) -> Effect:
    """Return an `Effect` layer that combines these factors, with an empty lookup table."""
    readers = np.zeros((width, len(factors)))
    for i, factor in enumerate(factors):
        readers[factor.places, i] = factor.weights
    shifts = np.array([factor.shift for factor in factors])
    return Effect(readers, shifts, np.empty((0, len(factors))), np.empty((0, n_scores)))
