"""`delm fit`."""

import time
from contextlib import AbstractContextManager
from typing import Any

import click

import delm
from delm.cli import options

# A family of two is named by the stem of its Classifier and Regressor.
_MODELS = {
    "elm": "ELM",
    "ml-elm": "MLELM",
    "h-elm": "HELM",
    "mlmo-elm": "MLMOELM",
    "elm-ae": "ELMAutoencoder",
    "sparse-elm-ae": "SparseELMAutoencoder",
    "stacked-elm-ae": "StackedELMAutoencoder",
    "mo-elmae": "MOELMAutoencoder",
    "random-features": "RandomFeatures",
}
_ROLES = {"classification": "Classifier", "regression": "Regressor"}
_SAMPLED_BLOCKS = 5


@click.command(
    epilog="Example: delm fit train.zarr -o model.zarr --model mlmo-elm --hidden 200,3000"
)
@click.argument("data")
@options.output
@click.option(
    "--model", "family", type=click.Choice(list(_MODELS)), default="elm", show_default=True
)
@click.option("--hidden", metavar="N[,N...]", help="The units in each hidden layer.")
@click.option(
    "--task", type=click.Choice(list(_ROLES)), help="By default, inferred from the targets."
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Seed the random weights.")
@click.option(
    "--set",
    "settings",
    metavar="NAME=VALUE",
    multiple=True,
    help="Any parameter of the estimator, such as alpha=0.1 or max_iter=50,10.",
)
@options.features
@options.target
@options.resources
def fit(
    data: str,
    output: str,
    overwrite: bool,
    family: str,
    hidden: str | None,
    task: str | None,
    seed: int | None,
    settings: tuple[str, ...],
    x: str,
    target: str,
    running: AbstractContextManager[Any],
) -> None:
    """Train a model on the zarr dataset DATA, and save it."""
    from delm.storage.stores import check_destination

    check_destination(output, "model", overwrite, None)
    X, y = delm.open_dataset(data, x, target)
    name = _MODELS[family]
    if name not in delm.__all__:
        if y is None:
            raise ValueError(
                f"{data} has no targets, which {family} needs. Name them with --target."
            )
        if task is None:
            task = _guess_task(y)
            options.note(f"Task: {task}, going by the targets. --task overrides this.")
        name += _ROLES[task]
    elif task is not None:
        raise click.UsageError(f"--task does not apply to {family}.")
    model = getattr(delm, name)(random_state=seed)
    model.set_params(**_size(model, hidden) | dict(map(_setting, settings)))

    with running:
        started = time.perf_counter()
        model.fit(X, y)
        seconds = time.perf_counter() - started
        model.save(output, overwrite=overwrite)
    options.note(f"Trained {name} on {len(X):,} rows in {seconds:.1f} s, and saved it to {output}.")


def _guess_task(y: Any) -> str:
    """Integers are labels, unless so many of them differ that they look like a quantity."""
    import numpy as np

    from delm.training.survey import infer_task

    if y.dtype.kind in "iu":
        blocks = np.unique(np.linspace(0, y.numblocks[0] - 1, _SAMPLED_BLOCKS).astype(int))
        sample = y.blocks[blocks].compute()
        if len(np.unique(sample)) > np.clip(len(sample) / 20, 30, 1000):
            return "regression"
    return str(infer_task(y))


def _size(model: Any, hidden: str | None) -> dict[str, Any]:
    if hidden is None:
        return {}
    try:
        sizes = tuple(int(size) for size in hidden.split(","))
    except ValueError:
        raise click.UsageError(f"--hidden takes sizes such as 200,3000, not {hidden!r}.") from None
    if "hidden_layer_sizes" in model.get_params():
        return {"hidden_layer_sizes": sizes}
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
    items = [_value(item.strip()) for item in value.strip("[]() ").split(",") if item.strip()]
    return name.strip().replace("-", "_"), items[0] if len(items) == 1 else tuple(items)


def _value(text: str) -> Any:
    words = {"true": True, "false": False, "none": None}
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return words.get(text.lower(), text)
