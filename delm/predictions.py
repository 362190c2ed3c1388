"""Predictions as named columns, beside the rows that they are for."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import narwhals as nw

from delm.compat import meta_of
from delm.data.input_spec import InputSpec
from delm.data.kinds import column_names, is_dask_frame, is_lazy, is_pandas


def with_predictions(model: Any, frame: Any, proba: bool = False) -> Any:
    """Add a model's predictions to a data frame, as further columns.

    A lazy frame is predicted inside each partition, so every prediction stays with its row, even
    after a merge, a sort or a groupby.

    Parameters
    ----------
    model : a fitted classifier or regressor
    frame : data frame of pandas, Dask or polars, or an Arrow table
        It needs the columns that the model was fitted on, and may have others.
    proba : bool, default=False
        Whether to add a classifier's probabilities too.

    Returns
    -------
    frame : the same kind of frame, lazy if the given one is
        It has all its own columns, and then "prediction", or "prediction_<target>" for each of
        several targets. With `proba`, it also has "probability_<class>" for each class. A name
        that the frame already has gets a trailing underscore.

    Examples
    --------
    >>> import delm, pandas as pd
    >>> homes = pd.DataFrame({"area": range(50, 150), "kind": ["flat"] * 50 + ["house"] * 50})
    >>> model = delm.ELMClassifier(random_state=0).fit(homes, "kind")
    >>> list(delm.with_predictions(model, homes, proba=True))
    ['area', 'kind', 'prediction', 'probability_flat', 'probability_house']
    """
    needed = "predict_proba" if proba else "predict"
    if not hasattr(model, needed):
        raise TypeError(
            f"This needs a model that has {needed}, which {type(model).__name__} lacks."
        )
    # A lazy frame may be computed after the model has been fitted again.
    model = copy.deepcopy(model) if is_lazy(frame) else model
    if is_dask_frame(frame) and frame.ndim == 2:
        meta = _beside(meta_of(frame), model, proba)
        shared = dask.delayed(model, pure=False, traverse=False)  # sent once to each worker
        return frame.map_partitions(_beside, shared, proba, meta=meta, enforce_metadata=False)
    if nw.dependencies.is_polars_lazyframe(frame):
        predict = partial(_beside, model=model, proba=proba)
        schema = predict(frame.collect_schema().to_frame()).schema
        pushdowns = dict.fromkeys(["predicate_pushdown", "projection_pushdown"], False)
        return frame.map_batches(predict, schema=schema, streamable=True, **pushdowns)
    if not nw.dependencies.is_into_dataframe(frame):
        raise TypeError(
            f"frame must be a data frame, not a {type(frame).__name__}. For an array, call predict."
        )
    return _beside(frame, model, proba)


def _beside(frame: Any, model: Any, proba: bool) -> Any:
    """Give a frame in memory with the predicted columns."""
    columns = predicted_columns(*with_features_extracted(model, frame), proba)
    columns = with_free_names(columns, column_names(frame) or ())
    if is_pandas(frame):
        return frame.assign(**columns)
    table = nw.from_native(frame, eager_only=True)
    series = [_series(name, values, table.implementation) for name, values in columns.items()]
    return table.with_columns(*series).to_native()


def _series(name: str, values: Any, library: Any) -> Any:
    if values.dtype.kind in "OU":  # whose type an empty array would not show
        return nw.new_series(name, list(map(str, values)), nw.String, backend=library)
    return nw.new_series(name, values, backend=library)


def with_features_extracted(model: Any, X: Any) -> tuple[Any, Any]:
    """Open X through any extractors of a model, and give the model for those features."""
    input_spec = model._network.input_spec if hasattr(model, "_network") else None
    if input_spec is None or not input_spec.extractors:
        return model, X
    features, model = input_spec.open(X, is_counted=True), copy.copy(model)
    model._fitted.network = replace(
        model._network, input_spec=InputSpec(input_spec.owner, features.shape[1:], None)
    )
    return model, features if is_lazy(features) else features.toarray()


def predicted_columns(
    model: Any, X: Any, proba: bool, interval: float | None = None
) -> dict[str, Any]:
    """Name each column of a model's predictions, with any probabilities or bounds."""
    arrays = {"prediction": model.predict(X)}
    if interval is not None:
        arrays["lower"], arrays["upper"] = model.predict_interval(X, interval)
    if proba:
        arrays["probability"] = model.predict_proba(X)
    columns, targets = {}, _target_names(model)
    for stem, array in arrays.items():
        if array.ndim == 1:
            columns[stem] = array
            continue
        names = model.classes_ if stem == "probability" else range(array.shape[1])
        names = targets if len(targets) == array.shape[1] > 1 else names
        columns |= {f"{stem}_{name}": array[:, j] for j, name in enumerate(names)}
    return columns


def _target_names(model: Any) -> list[Any]:
    if not hasattr(model, "_network"):  # such as a pipeline or a search
        return []
    labels, origin = model._network.target_labels, model._network.origin or {}
    if model._network.levels:
        return list(model._network.levels)
    return list(origin.get("targets") or (labels and labels.columns) or ())


def with_free_names(columns: dict[str, Any], taken: Any) -> dict[str, Any]:
    """Add underscores to the names that are taken."""
    renamed = {}
    for name, values in columns.items():
        while name in taken or name in renamed:
            name += "_"
        renamed[name] = values
    return renamed
