"""The `delm fit` command, which trains an estimator on files or a dataset and saves the model."""

import ast
import inspect
import json
import re
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

import delm
from delm.cli import data as files
from delm.cli import options

if TYPE_CHECKING:
    import dask.array as da

    from delm.estimators.base import Estimator

# Each --model choice names a class, or the prefix of a Classifier and a Regressor class.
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
# Limits on the number of distinct integer targets, for telling class labels from measurements.
_MOST_NUMBERED_CLASSES, _FEW_VALUES, _MOST_CODES = 30, 20, 1000
# More values than this in regular steps, such as prices in thousands, mean regression.
_FEWEST_AMOUNTS = 100
_SAMPLED_BLOCKS = 5


class _ForColumn(click.Choice):
    """A choice written as KIND or COLUMN=KIND, which is parsed to (column, kind)."""

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, str]:
        column, _, kind = value.rpartition("=")
        return column, super().convert(kind, param, ctx)


@click.command(epilog="Example: delm fit housing.csv --target price -o model.zarr")
@click.argument("data", nargs=-1, required=True)
@click.option(
    "-o", "--output", metavar="PATH", help="Where to save the model. Optional with --update."
)
@options.overwrite
@click.option(
    "--model", "family", type=click.Choice(list(_MODELS)), help="The type of model.  [default: elm]"
)
@click.option("--hidden", metavar="N[,N...]", help="The size of each hidden layer, or 'auto'.")
@click.option(
    "--task", type=click.Choice(list(_ROLES)), help="Inferred from the targets by default."
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="The random seed.")
@click.option(
    "--set",
    "settings",
    metavar="NAME=VALUE",
    multiple=True,
    help="Set any parameter of the estimator. Repeatable. Examples: alpha=0.1, quantile=0.1,0.9, "
    "monotonic_cst=income:-1,late:1 or interactions='store*item,day*month'.",
)
@click.option(
    "--features",
    type=_ForColumn(["lrf-features", "lrf-ae", "rocket", "text", "pretrained"]),
    multiple=True,
    help="Apply a feature extractor to the input or, as in remark=text, to one column. Set its "
    "parameters as in --set features__n_filters=32, or --set features__COLUMN__model=NAME.",
)
@click.option(
    "--update", metavar="MODEL", help="Add DATA to a model trained with --set keep_moments=true."
)
@click.option(
    "--layers-from",
    metavar="MODEL",
    help="Reuse MODEL's hidden layers; train only the output layer.",
)
@options.column(
    "--groups",
    help="Validate on whole groups by this column, such as a customer id. "
    "It remains a feature unless you --drop it.",
)
@options.column("--order-by", help="Validate on the latest rows by this column, such as a date.")
@options.column("--weight", help="Weight each row by this column, which is not used as a feature.")
@options.column(
    "--exposure", help="The column, such as years insured, that the target accrues over."
)
@options.column("--offset", help="Add this column to the raw score. It is not used as a feature.")
@options.checkpoint
@click.option("--dry-run", is_flag=True, help="Print the estimated cost, without training.")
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
    cluster: AbstractContextManager[object],
) -> None:
    """Train a model on DATA, and save it.

    DATA is a zarr dataset, or any files that `delm convert` reads. For a file, name the column to
    predict with --target.
    """
    from delm.data.batch import Batch
    from delm.storage.stores import check_destination

    if output is None and update is None and not dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.")
    output, overwrite = (output, overwrite) if output else (update or "", True)
    if output:
        check_destination(output, "model", overwrite, None)
    parameters, model = dict(map(_parse_setting, settings)), None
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
    held_out_by = "groups" if groups else "order_by"
    needed = _without_dropping(reading, named.get(held_out_by))
    with files.opened(data, needed, model, with_targets, weight=weight) as rows:
        if needed != reading:  # the column decides the folds, and is no feature
            taken = Batch(rows.X, cv=named[held_out_by], held_out_by=held_out_by)
            taken = taken.with_columns_taken((), keeps_groups=False)
            rows, named[held_out_by] = replace(rows, X=taken.X), taken.cv
        if model is None:
            model = _estimator_class(family or "elm", task, rows, data[0])(random_state=seed)
            train = model.set_params(**_size_parameter(model, hidden) | parameters).fit
        weights = model.get_params().get("class_weight")
        if isinstance(weights, dict) and rows.y is not None and rows.y.dtype == object:
            model.class_weight = _keyed_by_labels(weights, rows.y)
        with cluster:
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
        model._network, origin=model._network.origin or files.origin_of(rows, reading)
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


def _without_dropping(reading: dict[str, Any], column: str | None) -> dict[str, Any]:
    """Return the reading options, changed so that `column` is read even if --drop names it."""
    from delm.tables.names import find_columns

    if column is None or "drop" not in reading:
        return reading
    others = (
        ",".join(name for name in names.split(",") if find_columns([column], [name]) == [None])
        for names in reading["drop"]
    )
    return reading | {"drop": tuple(filter(None, others))}


def _features(given: tuple[tuple[str, str], ...]) -> "Estimator | dict[str, Estimator]":
    """Build the `features` parameter from the (column, kind) pairs given to --features."""
    made = {column: getattr(delm, _MODELS[kind])() for column, kind in given}
    if "" in made and len(given) > 1:
        raise click.UsageError("Give --features once, or once for each column as COLUMN=KIND.")
    return made.get("", made)


def _estimator_class(family: str, task: str | None, rows: files.OpenedData, source: str) -> Any:
    """Return the estimator class for --model and --task, inferring the task if it is None."""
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
        task = _infer_task(rows.y, is_table=rows.origin is not None)
        options.note(f"Task: {task}, going by the targets. --task overrides this.")
    return getattr(delm, name + _ROLES[task])


def _infer_task(y: "da.Array", is_table: bool) -> str:
    """Infer classification or regression from the targets. Raise if integers could be either."""
    import numpy as np

    from delm.data.inputs import infer_task

    if y.dtype.kind not in "iu":
        return str(infer_task(y))
    blocks = np.unique(np.linspace(0, y.numblocks[0] - 1, _SAMPLED_BLOCKS).astype(int))
    sample = y.blocks[blocks].compute()
    values, counts = np.unique(sample, return_counts=True)
    span = int(values[-1]) - int(values[0]) + 1
    if y.ndim > 1:
        return "classification" if set(values.tolist()) <= {0, 1} else "regression"
    is_numbering = values[0] in (0, 1) and span == len(values)
    is_balanced = np.ptp(np.sqrt(counts)) <= 2.5 + np.sqrt(counts.mean()) / 4  # allowing for noise
    may_be_classes = not is_table or (is_balanced and span <= _MOST_NUMBERED_CLASSES)
    if len(values) <= 2 or (is_numbering and may_be_classes):
        return "classification"
    fills_range = len(values) > _FEW_VALUES and span <= 1.5 * len(values)
    is_dense = fills_range and not (is_numbering and is_balanced)
    is_round = len(values) > _FEWEST_AMOUNTS and np.gcd.reduce(np.diff(values)) > 1
    if is_dense or is_round or len(values) > np.clip(len(sample) / 5, _FEW_VALUES, _MOST_CODES):
        return "regression"
    raise ValueError(
        f"The targets are {len(values)} whole numbers from {values[0]} to {values[-1]}, which "
        "could be labels or numeric values. Pass --task classification or --task regression."
    )


def _keyed_by_labels(weights: dict[object, float], y: "da.Array") -> dict[str, float]:
    """Re-key class weights by the text labels of y, which --set may have parsed as numbers."""
    import dask.array as da

    labels = {_parse_value(label): label for label in da.unique(y).compute()}
    return {labels.get(key, str(key)): weight for key, weight in weights.items()}


def _size_parameter(model: "Estimator", hidden: str | None) -> dict[str, object]:
    """Translate --hidden into the parameter that sets the size of this model."""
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


def _parse_setting(text: str) -> tuple[str, object]:
    """Parse one NAME=VALUE of --set into a parameter's name and its Python value."""
    name, equals, value = text.partition("=")
    if not equals:
        raise click.UsageError(f"--set takes NAME=VALUE, not {text!r}.")
    owner, joint, name = name.strip().rpartition("__")  # a column's name keeps its hyphens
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
        return name, {_parse_value(k.strip()): _parse_value(v) for k, _, v in pairs}
    items = [_parse_value(item.strip()) for item in value.strip("[]() ").split(",") if item.strip()]
    return name, items[0] if len(items) == 1 else tuple(items)


def _parse_value(text: str) -> object:
    """Parse text as an int, a float, true, false or none, and otherwise return it unchanged."""
    words = {"true": True, "false": False, "none": None}
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return words.get(text.lower(), text)
