"""The commands that apply a saved model to data: `delm score`, `predict` and `transform`."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import click

import delm
from delm.cli import data as files
from delm.cli import options
from delm.cli.report import page
from delm.data.secrets import without_secrets
from delm.input_types import Data, Json

if TYPE_CHECKING:
    import dask.array as da
    import numpy as np
    import pandas as pd

_BLOCKS_AT_ONCE = 16


@click.command(epilog="Example: delm score model.zarr test.csv --json")
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@options.as_json
@click.option("--report", metavar="FILE.html", help="Also write an HTML report with plots.")
@options.overwrite
@options.column("--weight", help="Weight each row by this column.")
@files.reading(targets=True)
@options.resources
def score(
    model: str,
    data: tuple[str, ...],
    as_json: bool,
    report: str | None,
    overwrite: bool,
    weight: str | None,
    reading: dict[str, object],
    cluster: AbstractContextManager[object],
) -> None:
    """Evaluate a saved MODEL on DATA, and print its metrics.

    DATA is a zarr dataset, or any files that `delm convert` reads, and must include the targets.
    The metrics are compared with a baseline that always predicts the commonest class or the mean.
    """
    if report and not report.lower().endswith((".html", ".htm")):
        raise click.UsageError(f"The report is an HTML page, so end {report} in .html.")
    predictor = options.load_predictor(model)
    with files.opened(data, reading, predictor, weight=weight) as rows:
        if rows.y is None:
            raise ValueError(f"{data[0]} has no targets to score against. Name them with --target.")
        batch = predictor._labelled(rows.X, rows.y, weight)
        with cluster:
            with warnings.catch_warnings(record=True) as caught:
                totals = predictor._calibrated_scorer.evaluate(batch, True)
            metrics, baseline = totals.metrics(), totals.baseline()
            if own := predictor._scorer.own_losses(batch):
                metrics["loss"], baseline["loss"] = own["loss"], own["baseline_loss"]
            figures = _with_baselines(metrics, baseline)
            notes = list(dict.fromkeys(str(warning.message) for warning in caught))
            for note in notes:
                warnings.warn(note, stacklevel=1)
            if report:
                from delm.files.exports import writing_file

                if weight:
                    notes.append("The confusion matrix and the scatter plot are not weighted.")
                facts = {"data": without_secrets(", ".join(data)), "rows": rows.n_rows}
                with writing_file(report, overwrite) as file:
                    file.write(page(predictor, batch, totals, facts | figures, notes).encode())
    lines = "\n".join(f"{name}: {value:.6g}" for name, value in figures.items())
    click.echo(json.dumps(_for_json(metrics | {"baseline": baseline})) if as_json else lines)


def _with_baselines(metrics: Json, baseline: dict[str, float]) -> dict[str, float]:
    """Return the overall metrics in order, each followed by the baseline's value if it has one."""
    figures = {}
    for name in (name for name in metrics if name != "per_class"):
        figures[name] = metrics[name]
        if name in baseline:
            figures[f"  baseline {name}"] = baseline[name]
    return figures


def _for_json(value: object) -> object:
    """Make nested dicts fit for JSON, with string keys and None in place of NaN."""
    if isinstance(value, dict):
        return {str(key): _for_json(item) for key, item in value.items()}
    return value if value == value else None


@click.command(epilog="Example: delm predict model.zarr new.csv -o predictions.csv --keep id")
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@options.output
@options.keep
@click.option("--proba", is_flag=True, help="Add a column for each class's probability.")
@click.option("--top", type=click.IntRange(1), metavar="K", help="Add the K most probable classes.")
@click.option(
    "--interval",
    type=float,
    metavar="COVERAGE",
    help="Add a prediction interval with this coverage, such as 0.9.",
)
@click.option("--explain", is_flag=True, help="Add each feature's contribution to the prediction.")
@click.option(
    "--raw", is_flag=True, help="Do not escape CSV text that a spreadsheet would run as a formula."
)
@files.reading()
@options.resources
def predict(
    model: str,
    data: tuple[str, ...],
    output: str,
    overwrite: bool,
    keep: tuple[str, ...],
    proba: bool,
    top: int | None,
    interval: float | None,
    explain: bool,
    raw: bool,
    reading: dict[str, object],
    cluster: AbstractContextManager[object],
) -> None:
    """Write a saved MODEL's prediction for each row of DATA.

    DATA is a zarr dataset, or any files that `delm convert` reads. Rows keep their order. The
    output's suffix sets its format: .csv, .tsv, .parquet, or .zarr for the predictions alone.
    """
    from delm.files.exports import SUFFIXES, check_file_destination, write_table

    predictor = options.load_predictor(model)
    if ((proba or top) and not hasattr(predictor, "predict_proba")) or (
        interval is not None and not hasattr(predictor, "predict_interval")
    ):
        raise click.UsageError(
            "--proba and --top are for classifiers, and --interval for regressors."
        )
    is_table = output.lower().endswith(SUFFIXES)
    if is_table:
        check_file_destination(output, overwrite)
        if os.path.realpath(output) in map(os.path.realpath, data):
            raise click.UsageError(f"{output} is also an input. Choose another output.")
    elif keep or proba or top or explain or interval is not None:
        raise click.UsageError(
            "--keep, --proba, --top, --explain and --interval need a .csv or .parquet output."
        )
    else:
        _check_array_destination(output, overwrite, "End it in .zarr, .csv, .tsv or .parquet.")
    with files.opened(data, reading, predictor, with_targets=False, keep=keep) as rows, cluster:
        if is_table:
            columns = _image_names(data) | rows.kept
            columns |= _predictions(predictor, rows.X, proba, top, interval, explain, set(columns))
            write_table(output, _frames(columns, rows.n_rows), overwrite, raw)
        else:
            delm.write_array(output, predictor.predict(rows.X), overwrite=overwrite)
    options.note(f"Wrote {rows.n_rows:,} rows to {output}.")


def _image_names(inputs: tuple[str, ...]) -> dict[str, "np.ndarray"]:
    import numpy as np

    from delm.files.readers.detect import list_files, names_of_images

    names = [name for file in list_files(inputs, None) for name in names_of_images(file)]
    return {"file": np.array(names, object)} if names else {}


def _predictions(
    model: Any,
    X: Data,
    proba: bool,
    top: int | None,
    interval: float | None,
    explain: bool,
    taken: set[str],
) -> dict[str, "da.Array | np.ndarray"]:
    """Return the output columns that the options ask for, under names that are not `taken`."""
    import numpy as np

    from delm.predictions import predicted_columns, with_features_extracted, with_free_names

    if not explain:
        model, X = with_features_extracted(model, X)
    columns = predicted_columns(model, X, proba, interval)
    if top:
        labels, probas = model.predict_top(X, top)
        for j in range(labels.shape[1]):
            columns |= {f"top_{j + 1}": labels[:, j], f"top_{j + 1}_probability": probas[:, j]}
    if explain:
        from delm.engine.mapping import RowMap
        from delm.evaluation.explanation import explaining
        from delm.evaluation.outputs import mapped

        if model._network.output_shape not in ((), (1,)):
            raise click.UsageError("--explain is for one target or quantile. Use model.explain.")
        layers, names = explaining(model._network, None)
        parts = mapped(model._network, X, RowMap(layers, np.asarray))
        columns |= {f"contribution_{name}": parts[:, j] for j, name in enumerate(names[:-1])}
        columns["baseline"] = parts[:, -1]
    return with_free_names(columns, taken)


def _frames(columns: dict[str, Any], n_rows: int) -> Iterator["pd.DataFrame"]:
    """Compute lazy columns in order, a few blocks in parallel at a time, and yield data frames."""
    import dask
    import pandas as pd

    from delm.engine.progress import progress_bar

    ends = list(accumulate(list(columns.values())[-1].chunks[0]))
    cuts = ends[:-1][_BLOCKS_AT_ONCE - 1 :: _BLOCKS_AT_ONCE]
    with progress_bar("auto", "Predicting", n_rows) as bar:
        for start, stop in pairwise([0, *cuts, n_rows]):
            values = dask.compute(*(column[start:stop] for column in columns.values()))
            yield pd.DataFrame(dict(zip(columns, values, strict=True)))
            bar.update(stop - start)


@click.command(epilog="Example: delm transform model.zarr train.zarr -o features.zarr")
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@options.output
@click.option(
    "--layer", default=-1, metavar="N", help="The hidden layer, from 0.  [default: the last]"
)
@options.keep
@click.option(
    "--dtype", type=click.Choice(["float16", "float32", "float64"]), help="The output's dtype."
)
@click.option("--append", is_flag=True, help="Append to an output that the same model wrote.")
@options.checkpoint
@files.reading()
@options.resources
def transform(
    model: str,
    data: tuple[str, ...],
    output: str,
    overwrite: bool,
    layer: int,
    keep: tuple[str, ...],
    dtype: str | None,
    append: bool,
    checkpoint: str | None,
    reading: dict[str, object],
    cluster: AbstractContextManager[object],
) -> None:
    """Write MODEL's hidden-layer features for each row of DATA.

    An output that ends in .parquet is a folder of Parquet files. Any other is a zarr array or, with
    --keep, a zarr dataset that holds the features as "X" and each kept column.
    """
    from delm.engine.passes import Engine
    from delm.extraction import features_of
    from delm.files.features import write
    from delm.storage.stores import Location

    if not (append or output.lower().endswith(".parquet")):
        _check_array_destination(
            output, overwrite, "End it in .zarr or .parquet.", "dataset" if keep else "array"
        )
    extractor = delm.load(model)
    with (
        files.opened(data, reading, extractor, with_targets=False, keep=keep) as rows,
        cluster,
        Engine() as engine,
    ):
        kept = {name: _as_integers_if_exact(column) for name, column in rows.kept.items()}
        write(
            engine,
            features_of(engine, extractor, rows.X, kept, layer, dtype),
            Location(output, None),
            as_array=not keep,
            append=append,
            overwrite=overwrite,
            checkpoint=checkpoint,
            storage_options=None,
        )
    options.note(f"Wrote {rows.n_rows:,} rows to {output}.")


def _as_integers_if_exact(column: "da.Array") -> "da.Array":
    """Convert a text column to int64 if no value changes, so ids match those that pandas reads."""
    import numpy as np
    import pandas as pd

    def are_whole(texts: np.ndarray) -> np.ndarray:
        matches = pd.Series(texts, dtype="string").str.fullmatch(r"0|-?[1-9][0-9]{0,17}")
        return matches.to_numpy(bool, na_value=False)

    is_whole = (
        column.dtype == object
        and column.map_blocks(are_whole, meta=np.empty(0, bool)).all().compute()
    )
    return column.astype(np.int64) if is_whole else column


def _check_array_destination(
    output: str, overwrite: bool, remedy: str, kind: str = "array"
) -> None:
    from delm.files.exports import SUFFIXES
    from delm.storage.stores import check_destination

    if output.lower().endswith((*SUFFIXES, ".npy", ".txt", ".json", ".xlsx")):
        raise ValueError(f"The output would be a zarr array, so {output} would mislead. {remedy}")
    check_destination(output, kind, overwrite, None)
