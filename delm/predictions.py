"""`delm.with_predictions`, and the naming of prediction columns that `delm predict` shares."""

import copy
from collections.abc import Container
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import dask
import dask.array as da
import narwhals as nw
import numpy as np

from delm.compat import meta_of
from delm.data.input_spec import InputSpec
from delm.data.kinds import as_dask_column, column_names, is_dask_frame, is_lazy, is_pandas
from delm.input_types import ColumnName, Data

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


def with_predictions(model: "BaseEstimator", frame: Any, proba: bool = False) -> Any:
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
    frame : the same kind of frame, lazy if the input is
        It has the input's columns, and then "prediction", or "prediction_<target>" for each of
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
    # Copy the model, because a lazy frame may be computed after the model has been refitted.
    model = copy.deepcopy(model) if is_lazy(frame) else model
    if is_dask_frame(frame) and frame.ndim == 2:
        predict = partial(_add_predictions, is_partition=True)
        meta = predict(meta_of(frame), model, proba)
        shared = dask.delayed(model, pure=False, traverse=False)  # sent once to each worker
        return frame.map_partitions(predict, shared, proba, meta=meta, enforce_metadata=False)
    if nw.dependencies.is_polars_lazyframe(frame):
        predict = partial(_add_predictions, model=model, proba=proba)
        schema = predict(frame.collect_schema().to_frame()).schema
        pushdowns = dict.fromkeys(["predicate_pushdown", "projection_pushdown"], False)
        return frame.map_batches(predict, schema=schema, streamable=True, **pushdowns)
    if not nw.dependencies.is_into_dataframe(frame):
        raise TypeError(
            f"frame must be a data frame, not a {type(frame).__name__}. For an array, call predict."
        )
    return _add_predictions(frame, model, proba)


def _add_predictions(
    frame: Any, model: "BaseEstimator", proba: bool, is_partition: bool = False
) -> Any:
    """Return an in-memory frame with the model's predictions added as columns."""
    columns = predicted_columns(*with_features_extracted(model, frame), proba)
    columns = with_free_names(columns, column_names(frame) or ())
    if is_partition:
        classes = getattr(model, "classes_", ())
        return frame.assign(
            **{k: as_dask_column(np.asarray(v), classes) for k, v in columns.items()}
        )
    if is_pandas(frame):
        return frame.assign(**columns)
    table = nw.from_native(frame, eager_only=True)
    series = [_series(name, values, table.implementation) for name, values in columns.items()]
    return table.with_columns(*series).to_native()


def _series(name: str, values: Any, library: Any) -> nw.Series:
    if values.dtype.kind in "OU":  # name the type, which cannot be inferred from an empty array
        return nw.new_series(name, list(map(str, values)), nw.String, backend=library)
    return nw.new_series(name, values, backend=library)


def with_features_extracted(model: Any, X: Data) -> tuple[Any, Any]:
    """Return the model without its extractors, and X after them, so that they run only once."""
    input_spec = model._network.input_spec if hasattr(model, "_network") else None
    if input_spec is None or not input_spec.extractors:
        return model, X
    features, model = input_spec.open(X, counts_first=True), copy.copy(model)
    model._fitted.network = replace(
        model._network, input_spec=InputSpec(input_spec.owner, features.shape[1:], None)
    )
    return model, features if is_lazy(features) else features.toarray()


def predicted_columns(
    model: Any, X: Data, proba: bool, interval: float | None = None
) -> dict[str, da.Array | np.ndarray]:
    """Return a model's predictions, and any probabilities or interval bounds, by column name."""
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


def _target_names(model: "BaseEstimator") -> list[ColumnName]:
    """Return the names of a model's output columns: its quantiles or its targets, if known."""
    if not hasattr(model, "_network"):  # such as a pipeline or a search
        return []
    labels, origin = model._network.target_labels, model._network.origin or {}
    if model._network.levels:
        return list(model._network.levels)
    return list(origin.get("targets") or (labels and labels.columns) or ())


def with_free_names(
    columns: dict[str, da.Array | np.ndarray], taken: Container[ColumnName]
) -> dict[str, da.Array | np.ndarray]:
    """Rename the columns whose names are `taken`, by appending underscores."""
    renamed = {}
    for name, values in columns.items():
        while name in taken or name in renamed:
            name += "_"
        renamed[name] = values
    return renamed
