"""`delm fit`."""

import ast
import inspect
import json
import re
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import click

import delm
from delm.cli import data as files
from delm.cli import options

# A family of two is named by the stem of its Classifier and Regressor.
_MODELS = {
    "elm": "ELM",
    "ml-elm": "MLELM",
    "h-elm": "HELM",
    "mlmo-elm": "MLMOELM",
    "feedback-alignment": "FeedbackAlignment",
    "conceptor": "Conceptor",
    "lrf-elm": "LRFELM",
    "lrf-features": "LRFFeatures",
    "lrf-ae": "LRFAutoencoder",
    "elm-ae": "ELMAutoencoder",
    "sparse-elm-ae": "SparseELMAutoencoder",
    "stacked-elm-ae": "StackedELMAutoencoder",
    "mo-elmae": "MOELMAutoencoder",
    "random-features": "RandomFeatures",
    "text": "TextFeatures",
    "rocket": "RocketFeatures",
    "pretrained": "PretrainedFeatures",
}
_ROLES = {"classification": "Classifier", "regression": "Regressor"}
_MOST_DIGITS, _FEW_VALUES, _MOST_CODES = 30, 20, 1000
# So many values in even steps, such as prices in thousands, are not codes.
_FEWEST_AMOUNTS = 100
_SAMPLED_BLOCKS = 5


class _ForColumn(click.Choice):
    """A choice that may follow a column's name and an equals sign."""

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[str, str]:
        column, _, kind = value.rpartition("=")
        return column, super().convert(kind, param, ctx)


@click.command(epilog="Example: delm fit housing.csv --target price -o model.zarr")
@click.argument("data", nargs=-1, required=True)
@click.option(
    "-o", "--output", metavar="PATH", help="Where to save. With --update, by default there."
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier output.")
@click.option("--model", "family", type=click.Choice(list(_MODELS)), help="[default: elm]")
@click.option("--hidden", metavar="N[,N...]", help="The units in each hidden layer, or auto.")
@click.option(
    "--task", type=click.Choice(list(_ROLES)), help="By default, inferred from the targets."
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Seed the random weights.")
@click.option(
    "--set",
    "settings",
    metavar="NAME=VALUE",
    multiple=True,
    help="Any parameter of the estimator, such as alpha=0.1, quantile=0.1,0.9, "
    "monotonic_cst=income:-1,late:1 or interactions='store*item,day*month'.",
)
@click.option(
    "--features",
    type=_ForColumn(["lrf-features", "lrf-ae", "rocket", "text", "pretrained"]),
    multiple=True,
    help="Put these ahead of the model, or give a column its own, as in remark=text. Set them as "
    "in --set features__n_filters=32, or --set features__COLUMN__model=NAME.",
)
@click.option("--update", metavar="MODEL", help="Add the rows to a model that kept its moments.")
@click.option(
    "--layers-from", metavar="MODEL", help="Train only a readout, on this model's layers."
)
@click.option("--groups", metavar="COLUMN", help="Hold out whole groups, such as customers.")
@click.option("--order-by", metavar="COLUMN", help="Hold out the latest rows.")
@click.option("--weight", metavar="COLUMN", help="Each row's weight. It is no feature.")
@click.option("--exposure", metavar="COLUMN", help="What the target is a total over, as of years.")
@click.option("--offset", metavar="COLUMN", help="Add this column to the score.")
@options.checkpoint
@click.option("--dry-run", is_flag=True, help="Check and print the plan, without training.")
@files.reading(targets=True, shaping=True)
@options.as_json
@options.resources
def fit(
    data: tuple[str, ...],
    output: str | None,
    overwrite: bool,
    family: str | None,
    hidden: str | None,
    task: str | None,
    seed: int | None,
    settings: tuple[str, ...],
    features: tuple[tuple[str, str], ...],
    update: str | None,
    layers_from: str | None,
    groups: str | None,
    order_by: str | None,
    weight: str | None,
    exposure: str | None,
    offset: str | None,
    checkpoint: str | None,
    dry_run: bool,
    reading: dict[str, Any],
    as_json: bool,
    running: AbstractContextManager[Any],
) -> None:
    """Train a model on DATA, and save it.

    DATA is a zarr dataset, or any files that `delm convert` reads.
    """
    from delm.storage.stores import check_destination

    if output is None and update is None and not dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.")
    output, overwrite = (output, overwrite) if output else (update or "", True)
    if output:
        check_destination(output, "model", overwrite, None)
    parameters, model = dict(map(_setting, settings)), None
    if features:
        parameters["features"] = _features(features)
        if isinstance(parameters["features"], dict):
            reading = reading | {"text": (*reading.get("text", ()), *parameters["features"])}
    flags = {"checkpoint": checkpoint, "exposure": exposure, "offset": offset}
    parameters |= {name: value for name, value in flags.items() if value}
    if earlier := update or layers_from:
        shaping = family, hidden, task, seed, checkpoint, features or None, groups, order_by
        if (update and layers_from) or any(each is not None for each in shaping):
            raise click.UsageError(
                "--update and --layers-from keep a model's layers, so they go with neither each "
                "other nor --model, --hidden, --task, --seed, --features, --groups, "
                "--order-by or --checkpoint."
            )
        model = options.load_predictor(earlier)
        model = model if update else model.empty_copy()
        train = model.set_params(**parameters).partial_fit

    is_unsupervised = _MODELS[family or "elm"] in dir(delm) and family != "mo-elmae"
    with_targets = not is_unsupervised or "target" in reading
    named = {"groups": groups, "order_by": order_by, "sample_weight": weight}
    named = {argument: name for argument, name in named.items() if name}
    with files.opened(data, reading, model, with_targets, weight=weight) as rows:
        if model is None:
            model = _estimator(family or "elm", task, rows, data[0])(random_state=seed)
            train = model.set_params(**_size(model, hidden) | parameters).fit
        if (
            isinstance(weights := model.get_params().get("class_weight"), dict)
            and rows.y.dtype == object
        ):
            model.class_weight = _as_spelt(weights, rows.y)
        with running:
            if dry_run:
                plan = model.plan(rows.X, rows.y, weight)
                click.echo(json.dumps(plan.totals | {"stages": plan.stages}) if as_json else plan)
                return
            started = time.perf_counter()
            if named.keys() - inspect.signature(train).parameters.keys():
                raise click.UsageError(
                    "--groups and --order-by are for classifiers and regressors."
                )
            train(rows.X, rows.y, **named)
            seconds = time.perf_counter() - started
    model._fitted.network = replace(
        model._network, origin=model._network.origin or files.remembered(rows, reading)
    )
    model.save(output, overwrite=overwrite)
    name = type(model).__name__
    record = {"estimator": name, "rows": rows.n_rows, "seconds": seconds}
    text = f"Trained {name} on {rows.n_rows:,} rows in {seconds:.1f} s, and saved it to {output}."
    if losses := getattr(model, "validation_losses_", None):
        record["validation_losses"] = losses
        text += f"\nValidation loss: {', '.join(f'{k} {v:.4g}' for k, v in losses.items())}."
    if found := getattr(model, "interactions_", None):
        record["interactions"] = found
        text += f"\nInteractions: {'; '.join(' × '.join(map(str, each)) for each in found)}."
    options.report(as_json, record, text)


def _features(given: tuple[tuple[str, str], ...]) -> Any:
    """Make the parameter `features` from the columns and kinds of --features."""
    made = {column: getattr(delm, _MODELS[kind])() for column, kind in given}
    if "" in made and len(given) > 1:
        raise click.UsageError("Give --features once, or once for each column as COLUMN=KIND.")
    return made.get("", made)


def _estimator(family: str, task: str | None, rows: files.Data, source: str) -> Any:
    name = _MODELS[family]
    if name in dir(delm):
        if task is not None:
            raise click.UsageError(f"--task does not apply to {family}.")
        return getattr(delm, name)
    if rows.y is None:
        among = f": one of {', '.join(rows.X.columns[:50])}" if rows.origin else ""
        raise ValueError(
            f"{source} has no targets, which {family} needs. Name them with --target{among}."
        )
    if family == "conceptor" and task != "regression":
        return delm.ConceptorClassifier
    if family == "conceptor":
        raise click.UsageError("Conceptors only classify.")
    if task is None:
        task = _task_of(rows.y, is_table=rows.origin is not None)
        options.note(f"Task: {task}, going by the targets. --task overrides this.")
    return getattr(delm, name + _ROLES[task])


def _task_of(y: Any, is_table: bool) -> str:
    """Tell labels from quantities. Raises for whole numbers that could be either."""
    import numpy as np

    from delm.data.inputs import infer_task

    if y.dtype.kind not in "iu":
        return str(infer_task(y))
    blocks = np.unique(np.linspace(0, y.numblocks[0] - 1, _SAMPLED_BLOCKS).astype(int))
    values, counts = np.unique(sample := y.blocks[blocks].compute(), return_counts=True)
    span = int(values[-1]) - int(values[0]) + 1
    if y.ndim > 1:
        return "classification" if set(values.tolist()) <= {0, 1} else "regression"
    is_numbering = values[0] in (0, 1) and span == len(values)
    is_even = np.ptp(np.sqrt(counts)) <= 2.5 + np.sqrt(counts.mean()) / 4  # but for chance
    if len(values) <= 2 or (is_numbering and (not is_table or (is_even and span <= _MOST_DIGITS))):
        return "classification"
    is_dense = (
        len(values) > _FEW_VALUES and span <= 1.5 * len(values) and not (is_numbering and is_even)
    )
    is_round = len(values) > _FEWEST_AMOUNTS and np.gcd.reduce(np.diff(values)) > 1
    if is_dense or is_round or len(values) > np.clip(len(sample) / 5, _FEW_VALUES, _MOST_CODES):
        return "regression"
    raise ValueError(
        f"The targets are {len(values)} whole numbers from {values[0]} to {values[-1]}, which "
        "could be labels or quantities. Pass --task classification or --task regression."
    )


def _as_spelt(weights: dict[Any, float], y: Any) -> dict[str, float]:
    """Key class weights by text labels, which --set may have read as numbers or truth values."""
    import dask.array as da

    labels = {_value(label): label for label in da.unique(y).compute()}
    return {labels.get(key, str(key)): weight for key, weight in weights.items()}


def _size(model: Any, hidden: str | None) -> dict[str, Any]:
    if hidden is None:
        return {}
    try:
        sizes = tuple(size if size == "auto" else int(size) for size in hidden.split(","))
    except ValueError:
        raise click.UsageError(f"--hidden takes sizes such as 200,3000, not {hidden!r}.") from None
    if "hidden_layer_sizes" in model.get_params():
        return {"hidden_layer_sizes": sizes}
    if not {"n_hidden", "n_filters"} & set(model.get_params()):
        raise click.UsageError(f"{type(model).__name__} has no hidden layer. Leave --hidden out.")
    if "n_hidden" not in model.get_params():
        return {"n_filters": sizes if sizes[1:] else sizes[0]}
    if len(sizes) > 1:
        raise click.UsageError(
            f"{type(model).__name__} has one hidden layer. Give --hidden one size, "
            "or choose a stack with --model."
        )
    return {"n_hidden": sizes[0]}


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise click.UsageError(f"--set takes NAME=VALUE, not {text!r}.")
    owner, joint, name = name.strip().rpartition("__")  # of which the first may name a column
    name = owner + joint + name.replace("-", "_")
    if name == "interactions" and value.strip() not in ("auto", "0") and "[" not in value:
        return name, [tuple(map(str.strip, each.split("*"))) for each in value.split(",")]
    if re.match(r"\s*[(\[]\s*[(\[]", value):
        try:
            return name, ast.literal_eval(value.strip())
        except (SyntaxError, ValueError):
            raise click.UsageError(f"--set {name} takes lists such as [[32,3],[64,3]].") from None
    if ":" in value and "://" not in value:
        pairs = (item.rpartition(":") for item in value.strip("{} ").split(","))
        return name, {_value(k.strip()): _value(v) for k, _, v in pairs}
    items = [_value(item.strip()) for item in value.strip("[]() ").split(",") if item.strip()]
    return name, items[0] if len(items) == 1 else tuple(items)


def _value(text: str) -> Any:
    words = {"true": True, "false": False, "none": None}
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return words.get(text.lower(), text)
