"""The `delm demo` command, which trains and scores three models on scikit-learn's digits."""

import tempfile
import time

import click

import delm
from delm.cli import options


@click.command(epilog="Example: delm demo")
def demo() -> None:
    """Train three example models on digits, on a local cluster."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    X, X_test, y, y_test = train_test_split(
        digits.images.astype("uint8"), digits.target, stratify=digits.target, random_state=0
    )
    models = {
        "ELM 64-1000-10": delm.ELMClassifier(1000, random_state=0),
        "MLMO-ELM, by default": delm.MLMOELMClassifier(random_state=0),
        "MLMO-ELM 64-50-200-10, by L-BFGS": delm.MLMOELMClassifier(
            (50, 200), start="random", random_state=0
        ),
    }
    with tempfile.TemporaryDirectory(prefix="delm-demo-") as folder:
        click.echo(
            f"Writing scikit-learn's digits to zarr: {len(X):,} to train, {len(X_test)} to test."
        )
        delm.write_dataset(f"{folder}/train.zarr", X, y)
        delm.write_dataset(f"{folder}/test.zarr", X_test, y_test)
        click.echo("Starting a local cluster of two workers.\n")
        with options.local_cluster(2):
            for name, model in models.items():
                started = time.perf_counter()
                model.fit(*delm.open_dataset(f"{folder}/train.zarr"))
                seconds = time.perf_counter() - started
                model.save(f"{folder}/model.zarr", overwrite=True)
                saved = delm.load(f"{folder}/model.zarr")
                accuracy = saved.score(*delm.open_dataset(f"{folder}/test.zarr"))
                click.echo(f"{name:<33} test accuracy {accuracy:.1%}, trained in {seconds:.1f} s")
    click.echo("\nFor your own data, see `delm fit --help`.")
