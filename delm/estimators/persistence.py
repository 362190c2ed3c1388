"""An estimator as the plain values that `save` and `pickle` both store."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from delm.data.axis_names import AxisNames
from delm.engine.fingerprints import digest, digest_of_layers
from delm.fitting.recipe import Fitted
from delm.layers import Pretrained
from delm.maths.intervals import Spread
from delm.model import Network
from delm.readouts.growth import scaling_of
from delm.readouts.learner import Learner
from delm.readouts.warm_up import WarmUp
from delm.tables.names import find_columns

_OF_ONE_RUN = "checkpoint", "verbose", "max_time", "callback"


def stored_fit(fitted: Fitted, attributes: dict[str, Any]) -> dict[str, Any]:
    """Give a fit as plain values. The rows that a stream holds in memory are never among them."""
    stored = {"network": fitted.network.stored(), "attributes": attributes}
    if (curves := fitted.network.calibration) and "classes_" in fitted.attributes:
        values = curves["values"]  # of which earlier releases had no last column
        stored["network"]["calibration"] = {
            **curves,
            "values": values[:, :2],
            "knees": values[:, 2],
        }
    return stored | ({"learner": fitted.learner.stored()} if fitted.learner else {})


def restored_fit(stored: dict[str, Any], owner: str) -> Fitted:
    """Rebuild a fit. Raises `ValueError` if its parts do not agree."""
    network = Network.restored(stored["network"], owner)
    attributes = {k: v for k, v in stored["attributes"].items() if is_fitted_attribute(k)}
    if network.input_spec.names is None and "feature_names_in_" in attributes:  # as in format 1
        labels = AxisNames([None], [attributes["feature_names_in_"].tolist()])
        network = replace(network, input_spec=replace(network.input_spec, labels=labels))
    fitted = Fitted(network, attributes)
    if "learner" in stored:
        fitted.learner = Learner.restored(stored["learner"], prod(network.input_spec.shape))
        if constants := stored["learner"].get("constants"):  # which store format 2 gave a factor
            scaling = scaling_of(network)
            for column in constants if scaling else ():
                scaling.factor[column] = 0  # type: ignore[union-attr]
        _agree("units", len(fitted.learner.stream.sums.ht), network.widths[-1])
        if (classes := fitted.learner.stream.classes) is not None:
            _agree("classes", len(classes), len(fitted.learner.stream.sums.tt))
    if "warm_up" in stored:  # as earlier releases saved it
        fitted.warm_up = WarmUp.restored(stored["warm_up"], network.input_spec.encoding)
    has_step_outputs = getattr(network.layers()[-1], "output", None) == "states"
    if network.readout is not None and not has_step_outputs:
        n_outputs = prod(network.output_shape)
        if "classes_" in attributes:
            n_classes = len(attributes["classes_"])
            n_outputs = n_classes if n_classes > 2 or network.target_shape else 1
        _agree("outputs", network.readout.shape[1], n_outputs)
        if network.calibration:
            values = network.calibration["values"]
            if "offsets" in network.calibration:
                _agree(
                    "offsets", network.calibration["offsets"].shape, attributes["classes_"].shape
                )
            expected = (
                (prod(network.target_shape), 2)
                if "classes_" in attributes
                else (len(values), n_outputs)
            )
            _agree("calibration values", values.shape, expected)
            if "classes_" in attributes:
                curves: Any = network.calibration
                _agree(
                    "knees", (knees := curves.pop("knees", 0 * values[:, 0])).shape, (len(values),)
                )
                curves["values"] = np.c_[values, knees]
            if "spread" in network.calibration:
                spread = Spread(**network.calibration["spread"])
                _agree("intervals", len(spread.intercept), n_outputs)
                _agree(
                    "units",
                    max(network.widths[-1], spread.units.max(initial=0) + 1),
                    network.widths[-1],
                )
    return fitted


def for_each_feature(features: Any, function: Callable[[Any], Any]) -> Any:
    """Apply a function to the parameter `features`: to None, one estimator, or a dict of them."""
    if isinstance(features, dict):
        return {column: function(each) for column, each in features.items()}
    return None if features is None else function(features)


def with_networks_of(model: Any, network: Network) -> Network:
    """Give the network whose pretrained layers look for their files where the parameters say."""
    while not (model.features is None or isinstance(model.features, dict)):
        model = model.features
    input_spec, by_column = network.input_spec, model.features or {None: model}
    for column, layer in input_spec.extractors.items():
        (place,) = find_columns([column], list(by_column))
        own: Any = None if place is None else list(by_column.values())[place]
        if isinstance(layer, Pretrained) and hasattr(own, "revision"):
            input_spec = input_spec.with_extractor(column, layer.moved_to(own.model, own.revision))
    return replace(network, input_spec=input_spec)


def _agree(what: str, found: Any, expected: Any) -> None:
    if found != expected:
        raise ValueError(f"it has {found} {what} in one place, and {expected} in another")


def is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def comparable_settings(model: BaseEstimator) -> dict[str, str]:
    """Describe the parameters that a checkpoint must find unchanged."""
    settings = model.get_params(deep=False).items()
    return {k: _comparable(v) for k, v in settings if k not in _OF_ONE_RUN}


def _comparable(value: Any) -> str:
    """Give text that is the same for equal settings, however they were spelt."""
    if isinstance(value, np.random.RandomState):
        return "a RandomState"
    if isinstance(value, BaseEstimator):
        settings = comparable_settings(value)
        layers = value._network.all_layers() if value.__sklearn_is_fitted__() else ()
        return f"{type(value).__name__}({settings}) {digest_of_layers(layers)}"
    if isinstance(value, dict) and any(isinstance(v, BaseEstimator) for v in value.values()):
        return str(for_each_feature(value, _comparable))
    if hasattr(value, "__array__") and np.ndim(value) > 1:
        return digest(np.asarray(value))
    if isinstance(value, list | tuple | np.ndarray):
        return f"({', '.join(map(_comparable, value))})"
    return (
        f"{value:.17g}" if isinstance(value, Real) and not isinstance(value, bool) else str(value)
    )
