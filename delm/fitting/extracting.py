"""Running a frozen extractor once, so that the rest of a fit sees only its features."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from delm.data.axis_names import AxisNames
from delm.data.batch import Batch
from delm.data.frames import Encoded
from delm.data.input_spec import InputSpec
from delm.data.inputs import as_frame
from delm.data.kinds import column_names, columns_at, is_frame
from delm.engine.arguments import admitted
from delm.engine.passes import Engine
from delm.fitting.recipe import Extraction, Fitted, Recipe, seed_of
from delm.layers import Extractor, Scale
from delm.model import Network
from delm.tables.names import find_columns

# Features that are cheap to compute again are kept only if they take this share of the memory.
_SHARE_OF_MEMORY = 1 / 4


def extractor_intake(
    engine: Engine, recipe: Recipe, X: Any, previous: Fitted | None, seed: int
) -> InputSpec | None:
    """Give the `InputSpec` that runs the recipe's extractor, if any. Fit a new extractor."""
    known = previous.network.input_spec if previous else recipe.extractor
    if isinstance(known, InputSpec):
        return replace(known, owner=recipe.name) if known.extractor else None
    if known is None:
        return None
    layer = _layer(engine, known, X, seed)
    name = X.name if is_frame(X) and X.ndim == 1 else None
    names = [name] if isinstance(name, str) else column_names(X)
    labels = AxisNames([None], [names]) if names else _channel_labels(layer, X)
    return InputSpec(recipe.name, layer.shape[1:], None, labels, extractor=layer)


def column_extractors(engine: Engine, recipe: Recipe, X: Any, seed: int) -> dict[Any, Extractor]:
    """Fit the extractor of each column that has one, and give them by the columns' own names."""
    if not recipe.column_extractors:
        return {}
    if (frame := as_frame(X)) is None:
        raise ValueError("features is a dict of columns, so X must be a data frame.")
    layers, columns = {}, list(frame.columns)
    for (name, known), place in zip(
        recipe.column_extractors.items(),
        find_columns(list(recipe.column_extractors), columns),
        strict=True,
    ):
        if place is None:
            raise ValueError(f"features names {name!r}, and X has only {columns[:50]}.")
        layer = layers[columns[place]] = _layer(engine, known, columns_at(frame, place), seed)
        if layer.takes not in ("text", "files"):
            raise ValueError(
                f"The extractor of column {name!r} must read one text or one image a row. Use "
                "TextFeatures or PretrainedFeatures."
            )
    return layers


def _layer(engine: Engine, known: Extraction | InputSpec, X: Any, seed: int) -> Extractor:
    if isinstance(known, InputSpec):
        return cast(Extractor, known.extractor)
    engine.require(known.n_bytes, "Drawing the features", "Use fewer features, or more memory.")
    own = getattr(known, "random_state", None)
    return known.fitted(X, seed if own is None else seed_of(own))


def _channel_labels(layer: Any, X: Any) -> AxisNames | None:
    """Name a DataArray's dimensions and channels. Its steps or pixels may differ in new rows."""
    if (labels := AxisNames.of(X)) is None:
        return None
    n_axes = 2 if layer.takes == "series" else 3
    kept = (0 if layer.channels_first else n_axes - 1) if len(labels.names) == n_axes else None
    return replace(
        labels, names=[each if i == kept else None for i, each in enumerate(labels.names)]
    )


def computed_once(engine: Engine, input_spec: InputSpec, features: Any) -> Any:
    """Cache the extracted features for all passes, unless they are both large and cheap."""
    n_bytes = features.shape[0] * features.shape[1] * features.dtype.itemsize
    is_small = n_bytes <= _SHARE_OF_MEMORY * engine.partitioning.memory
    if isinstance(features, Encoded) and is_small and engine.is_local:
        engine.hold(n_bytes)
        return features.toarray()
    if not (is_small or any(each.is_costly for each in input_spec.extractors.values())):
        return features
    return engine.computed(features.to_dask() if isinstance(features, Encoded) else features)


def fit_extractor(recipe: Recipe, batch: Batch) -> Fitted:
    """Fit an extractor that stands alone. No pass is needed, since nothing lies above it."""
    with Engine(recipe.verbose) as engine:
        seed, X = seed_of(recipe.random_state), admitted(engine, batch).X
        input_spec: Any = extractor_intake(engine, recipe, X, None, seed)
    dtype = np.dtype(recipe.dtype or np.float32)
    same = Scale(np.zeros(input_spec.shape, dtype), np.ones(input_spec.shape, dtype))
    network = Network(
        input_spec, (), [(same,)], None, (), (), None, dtype.name, seed, uses_labels=False
    )
    return Fitted(network, {})
