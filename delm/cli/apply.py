"""`delm score`, `delm predict` and `delm transform`."""

import json
from contextlib import AbstractContextManager
from typing import Any

import click

import delm
from delm.cli import options


def _load_predictor(path: str) -> Any:
    model = delm.load(path)
    if not hasattr(model, "predict"):
        raise ValueError(
            f"{path} is a {type(model).__name__}, which only extracts features. Use delm transform."
        )
    return model


def _write(rows: Any, output: str, overwrite: bool, running: AbstractContextManager[Any]) -> None:
    from delm.storage.stores import check_destination

    if output.lower().endswith((".csv", ".tsv", ".parquet", ".npy")):
        raise ValueError(f"The output is a zarr array, so {output} would mislead. End it in .zarr.")
    check_destination(output, "array", overwrite, None)
    with running:
        delm.write_array(output, rows, overwrite=overwrite)
    options.note(f"Wrote {len(rows):,} rows to {output}.")


@click.command(epilog="Example: delm score model.zarr test.zarr --json")
@click.argument("model")
@click.argument("data")
@options.as_json
@options.features
@options.target
@options.resources
def score(
    model: str, data: str, as_json: bool, x: str, target: str, running: AbstractContextManager[Any]
) -> None:
    """Report MODEL's accuracy on DATA, or its R² and RMSE."""
    predictor = _load_predictor(model)
    X, y = delm.open_dataset(data, x, target)
    if y is None:
        raise ValueError(f"{data} has no targets to score against. Name them with --target.")
    with running:
        metrics = predictor._metrics(X, y)
    lines = "\n".join(f"{name}: {value:.6g}" for name, value in metrics.items())
    click.echo(json.dumps(metrics) if as_json else lines)


@click.command(epilog="Example: delm predict model.zarr new.zarr -o predictions.zarr")
@click.argument("model")
@click.argument("data")
@options.output
@options.features
@options.resources
def predict(
    model: str,
    data: str,
    output: str,
    overwrite: bool,
    x: str,
    running: AbstractContextManager[Any],
) -> None:
    """Write MODEL's prediction for each row of DATA."""
    predictor = _load_predictor(model)
    _write(predictor.predict(delm.open_dataset(data, x, None)[0]), output, overwrite, running)


@click.command(epilog="Example: delm transform model.zarr train.zarr -o features.zarr")
@click.argument("model")
@click.argument("data")
@options.output
@click.option(
    "--layer", default=-1, metavar="N", help="The hidden layer, from 0. By default the last."
)
@options.features
@options.resources
def transform(
    model: str,
    data: str,
    output: str,
    overwrite: bool,
    layer: int,
    x: str,
    running: AbstractContextManager[Any],
) -> None:
    """Write MODEL's hidden activations for each row of DATA."""
    X, _ = delm.open_dataset(data, x, None)
    _write(delm.load(model).transform(X, layer=layer), output, overwrite, running)
