"""Build extractors (fixed maps from text, images or series to features) and cache their output."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from delm.data.axis_names import AxisNames
from delm.data.batch import Batch
from delm.data.frames import Encoded
from delm.data.input_spec import InputSpec
from delm.data.inputs import as_frame
from delm.data.kinds import column_names, columns_at, is_frame
from delm.engine.arguments import prepare_inputs
from delm.engine.passes import Engine
from delm.fitting.recipe import ExtractorSpec, Recipe, seed_of
from delm.fitting.results import Fitted
from delm.input_types import ColumnName, Data
from delm.layers import Extractor, Scale
from delm.model import Network
from delm.tables.names import find_columns

# Features that are cheap to recompute are cached only if they fit in this fraction of memory.
_SHARE_OF_MEMORY = 1 / 4


def extractor_input_spec(
    engine: Engine, recipe: Recipe, X: Any, previous: Fitted | None, seed: int
) -> InputSpec | None:
    """Return an `InputSpec` that runs the recipe's extractor, built if need be, or else None."""
    known = previous.network.input_spec if previous else recipe.extractor
    if isinstance(known, InputSpec):
        return replace(known, owner=recipe.name) if known.extractor else None
    if known is None:
        return None
    layer = _build_extractor(engine, known, X, seed)
    name = X.name if is_frame(X) and X.ndim == 1 else None
    names = [name] if isinstance(name, str) else column_names(X)
    labels = AxisNames([None], [names]) if names else _channel_labels(layer, X)
    return InputSpec(recipe.name, layer.shape[1:], None, labels, extractor=layer)


def column_extractors(
    engine: Engine, recipe: Recipe, X: Data, seed: int
) -> dict[ColumnName, Extractor]:
    """Build the extractor of each column that has one, keyed by the column's name in X."""
    if not recipe.column_extractors:
        return {}
    frame = as_frame(X)
    if frame is None:
        raise ValueError("features is a dict of columns, so X must be a data frame.")
    layers, columns = {}, list(frame.columns)
    places = find_columns(list(recipe.column_extractors), columns)
    for (name, known), place in zip(recipe.column_extractors.items(), places, strict=True):
        if place is None:
            raise ValueError(f"features names {name!r}, and X has only {columns[:50]}.")
        layer = layers[columns[place]] = _build_extractor(
            engine, known, columns_at(frame, place), seed
        )
        if layer.takes not in ("text", "files"):
            raise ValueError(
                f"The extractor of column {name!r} must read one text or one image per row. Use "
                "TextFeatures or PretrainedFeatures."
            )
    return layers


def _build_extractor(
    engine: Engine, known: ExtractorSpec | InputSpec, X: Data, seed: int
) -> Extractor:
    if isinstance(known, InputSpec):
        return cast(Extractor, known.extractor)
    engine.require(known.n_bytes, "Drawing the features", "Use fewer features, or more memory.")
    own = getattr(known, "random_state", None)
    return known.fitted(X, seed if own is None else seed_of(own))


def _channel_labels(layer: Any, X: Data) -> AxisNames | None:
    """Return a DataArray's dimension and channel names. Steps and pixels may vary, so get none."""
    if (labels := AxisNames.of(X)) is None:
        return None
    n_axes = 2 if layer.takes == "series" else 3
    kept = (0 if layer.channels_first else n_axes - 1) if len(labels.names) == n_axes else None
    names = [each if i == kept else None for i, each in enumerate(labels.names)]
    return replace(labels, names=names)


def cache_features(engine: Engine, input_spec: InputSpec, features: Any) -> Any:
    """Cache extracted features for all later passes, unless they are large and cheap to redo."""
    n_bytes = features.shape[0] * features.shape[1] * features.dtype.itemsize
    is_small = n_bytes <= _SHARE_OF_MEMORY * engine.partitioning.memory
    if isinstance(features, Encoded) and is_small and engine.is_local:
        engine.hold(n_bytes)
        return features.toarray()
    if not (is_small or any(each.is_costly for each in input_spec.extractors.values())):
        return features
    return engine.computed(features.to_dask() if isinstance(features, Encoded) else features)


def fit_extractor(recipe: Recipe, batch: Batch) -> Fitted:
    """Fit a model that consists only of an extractor, which needs no pass over the data."""
    with Engine(recipe.verbose) as engine:
        seed, X = seed_of(recipe.random_state), prepare_inputs(engine, batch).X
        input_spec: Any = extractor_input_spec(engine, recipe, X, None, seed)
    dtype = np.dtype(recipe.dtype or np.float32)
    same = Scale(np.zeros(input_spec.shape, dtype), np.ones(input_spec.shape, dtype))
    network = Network(
        input_spec, (), [(same,)], None, (), (), None, dtype.name, seed, uses_labels=False
    )
    return Fitted(network, {})
