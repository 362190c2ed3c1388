"""Converting a fitted estimator to and from the plain values that `save` and `pickle` store."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from delm.data.batch import Batch
from delm.engine.fingerprints import digest, digest_of_layers
from delm.fitting.results import Fitted
from delm.input_types import Json
from delm.layers import Pretrained
from delm.maths.intervals import Spread
from delm.model import Network
from delm.readouts.growth import column_scaler
from delm.readouts.learner import Learner
from delm.readouts.warm_up import WarmUp
from delm.storage.migrations import upgraded_fit
from delm.tables.names import find_columns

# These parameters may change when a fit resumes from a checkpoint.
_MAY_CHANGE_ON_RESUME = "checkpoint", "verbose", "max_time", "callback"


def stored_fit(fitted: Fitted, attributes: Json) -> Json:
    """Return a fit as plain values. Training rows kept by `partial_fit` are never included."""
    stored = {"network": fitted.network.stored(), "attributes": attributes}
    if (curves := fitted.network.calibration) and "classes_" in fitted.attributes:
        values = curves["values"]  # the last column is stored apart, as older files lack it
        stored["network"]["calibration"] = {
            **curves,
            "values": values[:, :2],
            "knees": values[:, 2],
        }
    return stored | ({"learner": fitted.learner.stored()} if fitted.learner else {})


def restored_fit(stored: Json, owner: str) -> Fitted:
    """Rebuild a fit from `stored_fit`'s values. Raise `ValueError` if they are inconsistent.

    `owner` is the estimator's name, for error messages.
    """
    stored = upgraded_fit(stored)
    network = Network.restored(stored["network"], owner)
    attributes = {k: v for k, v in stored["attributes"].items() if is_fitted_attribute(k)}
    fitted = Fitted(network, attributes)
    if "learner" in stored:
        fitted.learner = Learner.restored(stored["learner"], prod(network.input_spec.shape))
        if stored["constant_columns"] and (scaling := column_scaler(network)):
            scaling.factor[stored["constant_columns"]] = 0  # which marks a column as constant
        _check_equal("units", len(fitted.learner.stream.sums.ht), network.widths[-1])
        if (classes := fitted.learner.stream.classes) is not None:
            _check_equal("classes", len(classes), len(fitted.learner.stream.sums.tt))
    if "warm_up" in stored:  # only earlier releases saved the warm-up rows
        rows = Batch(**stored["warm_up"]["rows"])
        fitted.warm_up = WarmUp([rows], len(rows), stored["warm_up"]["n_trained"])
    has_step_outputs = getattr(network.layers()[-1], "output", None) == "states"
    if network.readout is not None and not has_step_outputs:
        n_outputs = prod(network.output_shape)
        if "classes_" in attributes:
            n_classes = len(attributes["classes_"])
            n_outputs = n_classes if n_classes > 2 or network.target_shape else 1
        _check_equal("outputs", network.readout.shape[1], n_outputs)
        if network.calibration:
            _restore_calibration(network, attributes, n_outputs)
    return fitted


def _restore_calibration(network: Network, attributes: Json, n_outputs: int) -> None:
    """Check a loaded calibration's shapes, and rejoin the "knees" that `stored_fit` split off."""
    calibration: Any = network.calibration
    values = calibration["values"]
    if "offsets" in calibration:
        _check_equal("offsets", calibration["offsets"].shape, attributes["classes_"].shape)
    if "classes_" in attributes:
        _check_equal("calibration values", values.shape, (prod(network.target_shape), 2))
        knees = calibration.pop("knees", 0 * values[:, 0])
        _check_equal("knees", knees.shape, (len(values),))
        calibration["values"] = np.c_[values, knees]
    else:
        _check_equal("calibration values", values.shape, (len(values), n_outputs))
    if "spread" in calibration:
        spread, n_units = Spread(**calibration["spread"]), network.widths[-1]
        _check_equal("intervals", len(spread.intercept), n_outputs)
        _check_equal("units", max(n_units, spread.units.max(initial=0) + 1), n_units)


def map_features(features: object, function: Callable[[Any], object]) -> Any:
    """Apply a function to each estimator in `features`, which is None, one or a dict of them."""
    if isinstance(features, dict):
        return {column: function(each) for column, each in features.items()}
    return None if features is None else function(features)


def with_pretrained_paths(model: Any, network: Network) -> Network:
    """Return `network` with its pretrained layers pointed at the model's current `model` paths."""
    while not (model.features is None or isinstance(model.features, dict)):
        model = model.features
    input_spec, by_column = network.input_spec, model.features or {None: model}
    for column, layer in input_spec.extractors.items():
        (place,) = find_columns([column], list(by_column))
        own: Any = None if place is None else list(by_column.values())[place]
        if isinstance(layer, Pretrained) and hasattr(own, "revision"):
            input_spec = input_spec.with_extractor(column, layer.moved_to(own.model, own.revision))
    return replace(network, input_spec=input_spec)


def _check_equal(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise ValueError(f"it has {found} {what} in one place, and {expected} in another")


def is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def comparable_settings(model: BaseEstimator) -> dict[str, str]:
    """Return, as text, the parameters that must be unchanged for a fit to resume a checkpoint."""
    settings = model.get_params(deep=False).items()
    return {k: _comparable(v) for k, v in settings if k not in _MAY_CHANGE_ON_RESUME}


def _comparable(value: Any) -> str:
    """Return text that is the same for equal settings, such as 1 and 1.0, or a list and a tuple."""
    if isinstance(value, np.random.RandomState):
        return "a RandomState"
    if isinstance(value, BaseEstimator):
        settings = comparable_settings(value)
        layers = value._network.all_layers() if value.__sklearn_is_fitted__() else ()
        return f"{type(value).__name__}({settings}) {digest_of_layers(layers)}"
    if isinstance(value, dict) and any(isinstance(v, BaseEstimator) for v in value.values()):
        return str(map_features(value, _comparable))
    if hasattr(value, "__array__") and np.ndim(value) > 1:
        return digest(np.asarray(value))
    if isinstance(value, list | tuple | np.ndarray):
        return f"({', '.join(map(_comparable, value))})"
    return (
        f"{value:.17g}" if isinstance(value, Real) and not isinstance(value, bool) else str(value)
    )
