"""The `delm info` command, which describes a saved model or a dataset."""

import json
import reprlib
from typing import TYPE_CHECKING

import click

import delm
from delm.cli import options
from delm.input_types import Json

if TYPE_CHECKING:
    import zarr

    from delm.estimators.base import Estimator


@click.command(epilog="Example: delm info model.zarr")
@click.argument("path")
@options.as_json
def info(path: str, as_json: bool) -> None:
    """Describe the saved model, dataset or zarr array at PATH."""
    import zarr

    from delm.storage.stores import mark_of, open_root

    root = open_root(path, None)
    if isinstance(root, zarr.Array):
        facts = {"kind": "array", **_array_facts(root)}
    elif mark_of(root).get("kind") == "model":
        facts = {"kind": "model", **_model_facts(delm.load(path))}
    elif table := mark_of(root).get("table"):
        facts = {
            "kind": "dataset",
            "rows": mark_of(root)["n_rows"],
            "targets": table["targets"],
            "columns": {column["name"]: column["type"] for column in table["columns"]},
        }
    else:
        arrays = {name: _array_facts(array) for name, array in sorted(root.arrays())}
        facts = {"kind": "dataset", "arrays": arrays}
    click.echo(json.dumps(facts, default=str) if as_json else "\n".join(_lines(facts)))


def _array_facts(array: "zarr.Array") -> Json:
    dtype = "text" if array.dtype.kind in "OTU" else str(array.dtype)
    return {"shape": array.shape, "dtype": dtype, "chunks": array.chunks}


def _model_facts(model: "Estimator") -> Json:
    network = model._network
    layers = [chain[-1] for chain in network.hidden] + [network.readout] * bool(network.readout)
    facts = {
        "estimator": type(model).__name__,
        "network": "-".join(map(str, [layers[0].shape[0], *(x.shape[1] for x in layers)])),
        "weights": sum(array.size for layer in layers for array in layer.arrays().values()),
        "dtype": network.dtype,
    }
    if network.input_spec.encoding is not None and hasattr(model, "feature_names_in_"):
        facts["features"] = {
            feature.name: f"{feature.width} categories" if feature.categories else feature.kind
            for feature in network.input_spec.encoding.features
        }
    for name in ("classes_", "alpha_", "solver_", "n_iter_"):
        if hasattr(model, name):
            value = getattr(model, name)
            facts[name.rstrip("_")] = value.tolist() if name == "classes_" else value
    return {**facts, "parameters": model._settings()["parameters"]}


def _lines(facts: Json, indent: str = "") -> list[str]:
    lines = []
    for name, value in facts.items():
        if isinstance(value, dict):
            lines += [f"{indent}{name}:", *_lines(value, indent + "  ")]
        elif isinstance(value, list) and len(value) > 6:
            lines.append(f"{indent}{name}: {reprlib.repr(value)} ({len(value)} in all)")
        else:
            lines.append(f"{indent}{name}: {value}")
    return lines
