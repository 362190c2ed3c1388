"""Extend a fitted network to a new category, or to a constant column that starts to vary.

Such an input was zero in every earlier row. It can therefore be given weights at any time: no
earlier activation changes, and the accumulated moments (HᵀH and HᵀT) stay exact.
"""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from delm.data.inputs import as_frame
from delm.data.kinds import column_names
from delm.engine.fingerprints import digest
from delm.engine.passes import Engine
from delm.engine.summaries import summarised
from delm.input_types import ColumnName, Data
from delm.layers import (
    Bins,
    Clip,
    Compress,
    Dense,
    Effect,
    Layer,
    LinearPart,
    Lookup,
    Offset,
    Ramps,
    Scale,
    TargetMeans,
)
from delm.model import Network

# If a column already pools rare categories, a new one needs this many rows to get its own input.
_COMMON_ROWS = 20
_WIDEST_UNNAMED_TABLE = 36  # narrower arrays count as tables, as in `looks_like_a_table`

Category = tuple[ColumnName, str]  # a column's name, and a category's text


def unknown_categories(engine: Engine | None, network: Network, X: Data) -> Counter[Category]:
    """Count the rows of each category in X that the network does not know, in one pass."""
    encoding = network.input_spec.encoding
    if not encoding or not any(feature.kind == "category" for feature in encoding.features):
        return Counter()
    from delm.tables.parsing import MISSING_NUMBERS
    from delm.tables.statistics import tallied

    frame = as_frame(X)
    X = X if frame is None else frame
    places = zip(encoding.positions_in(column_names(X)), encoding.features, strict=True)
    features = {i: feature for i, feature in places if feature.kind == "category"}
    names: Any = {i: feature.name for i, feature in features.items()}
    rows = partial(summarised, engine, X if frame is not None else np.asarray(X, object))
    tallies = tallied(rows, {i: feature.field for i, feature in features.items()}, names)
    return Counter(
        {
            (feature.name, key): count
            for i, feature in features.items()
            for key, count in (+tallies[i].counts).items()
            if not (key in feature.ranks or key in feature.places or key in MISSING_NUMBERS)
        }
    )


def common_categories(network: Network, counts: Counter[Category]) -> list[Category]:
    """Return the new categories that have enough rows to get their own input, as room allows."""
    from delm.tables.statistics import FEWEST_ROWS, MOST_CATEGORIES

    chosen = []
    for feature in network.input_spec.encoding.features if network.input_spec.encoding else ():
        fewest = _COMMON_ROWS if feature.is_open else FEWEST_ROWS
        own = [item for item, n in counts.most_common() if item[0] == feature.name and n >= fewest]
        room = MOST_CATEGORIES - len(feature.categories)
        if own and not feature.is_open and (len(own) > room or not _can_grow(network)):
            raise ValueError(
                f"Column {feature.name!r} has new categories, such as {own[0][1]!r}, which these "
                "layers cannot learn. Fit again, beginning with rows that have them all."
            )
        chosen += own[:room] * _can_grow(network)
    return chosen


def _input_layers(network: Network) -> tuple[list[Any], Any]:
    """Return the leading column-wise layers, and the first layer that mixes columns (or None)."""
    layers = *network.layers(1), None
    count = next(i for i, each in enumerate(layers) if not isinstance(each, _BY_COLUMN))
    return list(layers[:count]), layers[count]


_BY_COLUMN = TargetMeans | Compress | Scale | Bins


def _can_grow(network: Network) -> bool:
    return isinstance(_input_layers(network)[1], Dense | Ramps)


def _with_input_layers(network: Network, lowest: list[Layer]) -> Network:
    layers, count = (*lowest, *network.layers(1)[len(lowest) :]), len(network.preprocessing)
    return replace(
        network, preprocessing=layers[:count], hidden=[layers[count:], *network.hidden[1:]]
    )


def _weights_for(network: Network, layer: Any, name: object) -> np.ndarray:
    """Draw a new input's weights, seeded by its name so that separately trained models agree."""
    rng = np.random.default_rng([network.seed, int(digest(name), 16)])
    # Among `Ramps`, only ReLUs get a weight: ramps and skip connections read a single column.
    is_free = np.isinf(layer.high) & np.isfinite(layer.low) if isinstance(layer, Ramps) else True
    return rng.standard_normal(layer.shape[1]) * (rng.random(layer.shape[1]) < 0.5) * is_free


def with_categories(
    network: Network, categories: list[Category], draws_weights: bool = True
) -> Network:
    """Add a one-hot input for each category, with random weights if `draws_weights`, else zeros."""
    for name, key in categories:
        encoding: Any = network.input_spec.encoding
        features = list(encoding.features)
        i = [feature.name for feature in features].index(name)
        features[i] = replace(features[i], categories=tuple(sorted([*features[i].categories, key])))
        place = sum(feature.width for feature in features[:i]) + features[i].categories.index(key)
        lower, first = _input_layers(network)
        drawn = _weights_for(network, first, (name, key)) if draws_weights else 0
        weights = np.insert(first.weights, place, drawn, axis=0)
        lowest = [*(_with_column(layer, place) for layer in lower), replace(first, weights=weights)]
        input_spec = replace(network.input_spec, encoding=replace(encoding, features=features))
        network = replace(
            _with_input_layers(network, lowest),
            input_spec=input_spec,
            clip=network.clip and _with_column(network.clip, place),
            linear=network.linear and _with_column(network.linear, place),
            added=tuple(_with_column(layer, place) for layer in network.added),
            offsets=tuple(_with_column(layer, place) for layer in network.offsets),
        )
    return network


def _with_column(layer: Any, place: int) -> Any:
    """Return a copy of `layer` with a new 0/1 input column inserted at index `place`."""
    if isinstance(layer, TargetMeans):
        return replace(layer, width=layer.width + 1)
    if isinstance(layer, Clip):
        lowest, highest = np.insert(layer.lowest, place, 0), np.insert(layer.highest, place, 1)
        return replace(layer, lowest=lowest, highest=highest)
    if isinstance(layer, LinearPart | Effect):
        names = ["readers"] if isinstance(layer, Effect) else layer.arrays()
        values = {name: name in ("highest", "ceiling") for name in names}
        arrays = {k: np.insert(getattr(layer, k), place, v, axis=0) for k, v in values.items()}
        return replace(layer, **arrays)
    if isinstance(layer, Offset):
        return replace(layer, width=layer.width + 1, column=layer.column + (layer.column >= place))
    if isinstance(layer, Bins):
        columns = tuple(j + (j >= place) for j in layer.columns)
        return replace(layer, width=layer.width + 1, columns=columns)
    factor = np.insert(layer.factor, place, float(isinstance(layer, Scale)))
    grown: Layer = replace(layer, shift=np.insert(layer.shift, place, 0), factor=factor)
    return grown


def column_scaler(network: Network) -> Scale | None:
    """Return the layer that scales a table's columns, or None. Constant columns have factor 0."""
    lower, first = _input_layers(network)
    lower = [layer for layer in lower if not isinstance(layer, Bins)]
    is_table = (
        network.input_spec.encoding
        or isinstance(first, Lookup)
        or (isinstance(first, Ramps) and np.isfinite(first.high).any())
        or (first or lower[-1]).shape[0] < _WIDEST_UNNAMED_TABLE
    )
    is_scaled = lower and isinstance(lower[-1], Scale) and len(network.input_spec.shape) == 1
    return lower[-1] if is_table and is_scaled else None


def factors_for(scaling: Scale, lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """Return a scale factor for each formerly constant column that now varies, and 0 for others."""
    shift, factors = scaling.shift[: len(lowest)], np.zeros(len(scaling.shift))
    reach = np.maximum(highest - shift, shift - lowest)
    varies = np.flatnonzero((scaling.factor[: len(lowest)] == 0) & (reach > 1e-6 * abs(shift)))
    # Rounded, so that separately trained models agree.
    factors[varies] = 4.0 ** -np.rint(np.log2(reach[varies]) / 2)
    return factors


def with_factors(network: Network, factors: np.ndarray) -> Network:
    """Activate each constant column that has a non-zero entry in `factors`, with new weights."""
    lower, first = _input_layers(network)
    scaling: Any = column_scaler(network)
    places = np.flatnonzero((scaling.factor == 0) & (factors != 0)).tolist()
    if not places:
        return network
    encoding = network.input_spec.encoding
    names: Any = encoding.output_names if encoding else range(len(factors))
    if not _can_grow(network):
        raise ValueError(
            f"Column {names[places[0]]!r} was constant when the layers were made, and now varies. "
            "Fit again, beginning with rows in which it does."
        )
    factor, weights = scaling.factor.copy(), first.weights.copy()
    is_skip_connection = np.isinf(first.low) if isinstance(first, Ramps) else False
    for place in places:
        drawn = _weights_for(network, first, names[place])
        factor[place] = factors[place]
        weights[place] = np.where(is_skip_connection, weights[place], drawn)
    lower = [replace(each, factor=factor) if each is scaling else each for each in lower]
    return _with_input_layers(network, [*lower, replace(first, weights=weights)])


def align_inputs(mine: Network, theirs: Network) -> tuple[Network, Network]:
    """Give two networks the same inputs, so that they can merge.

    Each gains the categories and varying columns that only the other has met.
    """
    pair = [mine, theirs]
    if not all(map(_can_grow, pair)) or mine.seed != theirs.seed:
        return mine, theirs
    features = [
        each.input_spec.encoding.features if each.input_spec.encoding else [] for each in pair
    ]
    if [f.name for f in features[0]] == [f.name for f in features[1]]:
        keys = [{(f.name, key) for f in each for key in f.categories} for each in features]
        pair = [with_categories(pair[i], list(keys[1 - i] - keys[i])) for i in (0, 1)]
    scalings: Any = list(map(column_scaler, pair))
    if all(scalings) and scalings[0].shape == scalings[1].shape:
        pair = [with_factors(pair[i], scalings[1 - i].factor) for i in (0, 1)]
    return pair[0], pair[1]
