"""The `coef_` of a linear model, in terms of the user's original columns, categories and units."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from delm.input_types import ColumnName
from delm.layers import Scale, TargetMeans
from delm.model import Network

if TYPE_CHECKING:
    from delm.tables.encoding import Feature


def is_linear(network: Network) -> bool:
    """Return whether only scaling and target encoding lie between the columns and the readout."""
    *means, last = network.layers()
    is_plain = all(isinstance(layer, TargetMeans) for layer in means) and isinstance(last, Scale)
    return is_plain and network.input_spec.has_columns


def unscaled(network: Network) -> tuple[np.ndarray, np.ndarray]:
    """Return a linear model's weights and intercept, with the input scaling absorbed into them."""
    scaling: Any = network.layers()[-1]
    slopes = scaling.factor[:, None].astype(np.float64) * network.readout.weights
    return slopes, network.readout.intercept - scaling.shift @ slopes


def coefficients(network: Network) -> Any:
    """Return a linear model's coefficients, as an array of shape (n_columns, n_scores).

    For a table, return a data frame with a row for each term, such as "region=north".
    """
    import pandas as pd

    slopes, encoding = unscaled(network)[0], network.input_spec.encoding
    if encoding is None or (
        network.input_spec.names is None and encoding.width == len(encoding.columns)
    ):
        return slopes
    terms: dict[Any, np.ndarray] = {}
    start, by_code = 0, _target_mean_terms(network, slopes)
    for feature in encoding.features:
        own, start = slopes[start : start + feature.width], start + feature.width
        if feature.kind == "category":
            terms |= _category_terms(feature, own, next(by_code) if feature.is_coded else None)
        elif feature.extractor:
            terms |= {f"{feature.name}.{i}": each for i, each in enumerate(own)}
        elif np.isfinite(feature.fill):  # an offset column, whose fill is NaN, has no term
            terms |= _numeric_terms(feature, own)
    return pd.DataFrame(list(terms.values()), list(terms))


def _target_mean_terms(network: Network, slopes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield, for each target-encoded column, what each category's means add to the scores."""
    means, encoding = network.layers()[0], network.input_spec.encoding
    if isinstance(means, TargetMeans) and encoding:
        own = np.split(slopes[means.width - means.n_coded :], means.n_coded)
        yield from map(np.matmul, np.split(means.table, encoding.code_starts[1:-1]), own)


def _numeric_terms(feature: "Feature", slopes: np.ndarray) -> dict[ColumnName, np.ndarray]:
    """Return the terms of a numeric or date column: its slope, its missing value and date parts."""
    terms = {feature.name: slopes[0]}
    for part, slope in zip(feature.parts, slopes[1:], strict=True):
        if part == "gap":
            terms[f"{feature.name}=(missing)"] = slope + feature.fill * slopes[0]
        else:
            terms[f"{feature.name}.{part}"] = slope
    return terms


def _category_terms(
    feature: "Feature", slopes: np.ndarray, by_rank: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return each category's total effect on the scores, and last that of any other category.

    The total adds up the category's one-hot, log-count, numeric-value and target-mean features.
    """
    from delm.tables.encoding import numeral_values

    keys = list(dict.fromkeys([*(feature.counts or ()), *feature.categories]))
    ranks = np.array([*(feature.ranks.get(key, 0) for key in keys), 0])
    places = [*(feature.places.get(key, -1) for key in keys), -1]
    n_flags = len(feature.categories)
    terms = np.pad(slopes[:n_flags], ((0, 1), (0, 0)))[places]
    if feature.counts:
        terms += np.outer(feature.log_counts[ranks], slopes[n_flags])
    if feature.parts:
        terms += np.outer(np.nan_to_num(numeral_values([*keys, ""]), nan=feature.fill), slopes[-1])
    if by_rank is not None:
        terms += by_rank[ranks]
    names = [f"{feature.name}={key or '(missing)'}" for key in [*keys, "(other)"]]
    return dict(zip(names, terms, strict=True))
