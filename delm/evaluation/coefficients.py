"""A linear model's coefficients, in the user's own columns, categories and units."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from delm.layers import Scale, TargetMeans
from delm.model import Network

if TYPE_CHECKING:
    from delm.tables.encoding import Feature


def is_linear(network: Network) -> bool:
    """Whether only a scaling, and any target means, lie between the columns and the readout."""
    *means, last = network.layers()
    is_plain = all(isinstance(layer, TargetMeans) for layer in means) and isinstance(last, Scale)
    return is_plain and network.input_spec.has_columns


def unscaled(network: Network) -> tuple[np.ndarray, np.ndarray]:
    """Give the readout's weights and intercept for the input of the scaling."""
    scaling: Any = network.layers()[-1]
    slopes = scaling.factor[:, None].astype(np.float64) * network.readout.weights
    return slopes, network.readout.intercept - scaling.shift @ slopes


def coefficients(network: Network) -> Any:
    """Give an array of shape (n_columns, n_scores), or for a table a frame with a row a term."""
    import pandas as pd

    slopes, encoding = unscaled(network)[0], network.input_spec.encoding
    if encoding is None or (
        network.input_spec.names is None and encoding.width == len(encoding.columns)
    ):
        return slopes
    start, terms, by_code = 0, dict[Any, np.ndarray](), iter(_of_codes(network, slopes))
    for feature in encoding.features:
        own, start = slopes[start : start + feature.width], start + feature.width
        if feature.kind == "category":
            terms |= _of_categories(feature, own, next(by_code) if feature.is_coded else None)
        elif feature.extractor:
            terms |= {f"{feature.name}.{i}": each for i, each in enumerate(own)}
        elif np.isfinite(feature.fill):  # which that of an offset is not
            terms |= _of_number(feature, own)
    return pd.DataFrame(list(terms.values()), list(terms))


def _of_codes(network: Network, slopes: np.ndarray) -> Iterator[np.ndarray]:
    """Give what each coded column's target means add to the scores, by the category's rank."""
    means, encoding = network.layers()[0], network.input_spec.encoding
    if isinstance(means, TargetMeans) and encoding:
        own = np.split(slopes[means.width - means.n_coded :], means.n_coded)
        yield from map(np.matmul, np.split(means.table, encoding.code_starts[1:-1]), own)


def _of_number(feature: "Feature", slopes: np.ndarray) -> dict[Any, np.ndarray]:
    terms = {feature.name: slopes[0]}
    for part, slope in zip(feature.parts, slopes[1:], strict=True):
        if part == "gap":
            terms[f"{feature.name}=(missing)"] = slope + feature.fill * slopes[0]
        else:
            terms[f"{feature.name}.{part}"] = slope
    return terms


def _of_categories(
    feature: "Feature", slopes: np.ndarray, by_rank: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Give each category's whole term, and last that of any other category."""
    from delm.tables.encoding import values_of

    keys = list(dict.fromkeys([*(feature.counts or ()), *feature.categories]))
    ranks = np.array([*(feature.ranks.get(key, 0) for key in keys), 0])
    places = [*(feature.places.get(key, -1) for key in keys), -1]
    n_flags = len(feature.categories)
    terms = np.pad(slopes[:n_flags], ((0, 1), (0, 0)))[places]
    if feature.counts:
        terms += np.outer(feature.log_counts[ranks], slopes[n_flags])
    if feature.parts:
        terms += np.outer(np.nan_to_num(values_of([*keys, ""]), nan=feature.fill), slopes[-1])
    if by_rank is not None:
        terms += by_rank[ranks]
    names = [f"{feature.name}={key or '(missing)'}" for key in [*keys, "(other)"]]
    return dict(zip(names, terms, strict=True))
