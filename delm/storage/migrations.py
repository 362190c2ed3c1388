"""Convert what earlier releases stored to today's form. No other module knows the old forms.

Each function takes plain decoded values, and returns current ones unchanged.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from delm.data.inputs import as_frame
from delm.input_types import Json
from delm.layers import Dense, Layer, TargetMeans

# Parameters whose default has changed since checkpoint format 2, as (old default, new default).
_NEW_DEFAULTS = {
    "loss": ("squared_error", "auto"),
    "hidden_layer_sizes": ("(100, 500)", "auto"),
    "n_hidden": ("1000", "None"),
    "validation_fraction": (f"{0.1:.17g}", f"{0.2:.17g}"),
}
# The fitted attribute that each of a checkpointed layer's former "findings" became.
_ATTRIBUTES = {
    "alpha": "encoder_alpha_",
    "aperture_": "aperture_",
    "gain": "gain_",
    "history": "history_",
    "moments": "patch_moments_",
    "n_rounds": "n_iter_",
    "n_steps": "n_iter_",
}


def upgraded_fit(stored: Json) -> Json:
    """Convert a saved or pickled fit: its "network", "attributes", "learner" and "warm_up"."""
    network = _without(stored["network"], "edition")
    upgraded = stored | {"network": network}
    if network.get("encoding"):
        network["encoding"] = _upgraded_encoding(network["encoding"])
        network["preprocessing"] = tuple(
            _with_one_mean(layer, network["encoding"]) for layer in network["preprocessing"]
        )
    elif not network.get("input_labels") and "feature_names_in_" in stored["attributes"]:
        names = stored["attributes"]["feature_names_in_"].tolist()
        network["input_labels"] = {"dimensions": [None], "names": [names]}
    if "learner" in stored:
        upgraded["learner"] = _without(stored["learner"], "constants")
        upgraded["constant_columns"] = list(stored["learner"].get("constants") or ())
    if "warm_up" in stored:
        rows = stored["warm_up"]["rows"]
        X = _warm_up_rows(rows["X"], network.get("encoding"))
        upgraded["warm_up"] = stored["warm_up"] | {"rows": rows | {"X": X}}
    return upgraded


def _without(stored: Json, name: str) -> Json:
    return {key: value for key, value in stored.items() if key != name}


def _upgraded_encoding(encoding: Json) -> Json:
    return encoding | {"features": list(map(_with_field, encoding["features"]))}


def _with_field(feature: Json) -> Json:
    """Gather a column's kind and time zone in a "field". Naive times were taken to be UTC."""
    if "field" in feature:
        return feature
    feature = dict(feature)
    kind, zone = feature.pop("kind"), re.sub("^UTC(?=.)", "", feature.pop("zone", None) or "UTC")
    return feature | {"field": {"kind": kind, "zone": zone if kind == "date" else ""}}


def _with_one_mean(layer: Layer, encoding: Json) -> Layer:
    """Average target means that were stored as five rows for each category."""
    from delm.tables.encoding import Encoding  # pandas is slow to import

    count = Encoding.restored(encoding).code_starts[-1]
    if not isinstance(layer, TargetMeans) or len(layer.table) == count:
        return layer
    return replace(layer, table=layer.table.reshape(count, 5, layer.table.shape[1]).mean(axis=1))


def _warm_up_rows(X: Any, encoding: Json | None) -> Any:
    """Rebuild the rows of a stream's warm-up, whose times were stored in UTC without a zone."""
    if not isinstance(X, dict):
        return X
    frame: Any = as_frame(X)
    for feature in encoding["features"] if encoding else ():
        name, zone = feature["name"], feature["field"].get("zone", "")
        if zone not in ("", "UTC") and name in frame:
            frame[name] = frame[name].dt.tz_localize("UTC").dt.tz_convert(zone)
    return frame


def stored_field(column: Json) -> Json:
    """Return the "field" of a stored table's column. Without one, its times are in UTC."""
    kind = {"text": "category", "time": "date"}.get(column["type"], "number")
    implied = {"kind": kind, "zone": column.get("zone", "UTC") if kind == "date" else ""}
    return dict(column.get("field", implied))


def upgraded_manifest(manifest: Json, now: Json) -> Json:
    """Restate a checkpoint's manifest in today's terms. `now` identifies the work that resumes."""
    identity, chosen = dict(manifest["identity"]), _without(manifest["chosen"], "edition")
    if manifest["format"] == 1 and "encoder_alpha" in identity:  # an MLMO-ELM's settings
        start, is_automatic, _ = identity.get("start", "").partition(", with its own activation")
        if is_automatic:
            identity |= {"start": start, "activation": "auto"}
        elif not start:  # once the start was always random, and "auto" meant "sigmoid"
            chosen["start"] = "random"
            if identity["activation"] == "sigmoid":
                del identity["activation"]
    if manifest["format"] < 3:
        for name, (old, new) in _NEW_DEFAULTS.items():
            if (identity.get(name), now.get(name)) == (old, new):
                identity[name] = new
    if chosen.get("encoding"):
        chosen["encoding"] = _upgraded_encoding(chosen["encoding"])
    return manifest | {"identity": identity, "chosen": chosen}


def upgraded_layer(entry: Json) -> Json:
    """Convert a checkpoint's entry for a finished layer, which had one dict of "findings"."""
    if "findings" not in entry:
        return entry
    findings, chain = entry["findings"], tuple(entry["chain"])
    attributes = {new: findings[old] for old, new in _ATTRIBUTES.items() if old in findings}
    if "history" in findings:
        attributes["start_"] = "minibatch" if "minibatch_loss" in findings["history"] else "random"
    elif {"gain", "alpha"} & findings.keys() or _is_rotation(chain[-1]):  # an ELM auto-encoder
        attributes = {"gain_": 1.0, "encoder_alpha_": 0.0} | attributes
    decoder = tuple(findings[name] for name in ("decoder", "expander") if name in findings)
    return {"chains": [chain], "attributes": attributes, "decoder": decoder}


def _is_rotation(layer: Layer) -> bool:
    if not isinstance(layer, Dense) or layer.activation != "identity":
        return False
    return np.allclose(layer.weights.T @ layer.weights, np.eye(layer.shape[1]), atol=1e-3)
