"""The `delm convert` command, which turns users' files into a zarr dataset."""

from typing import Any

import click

import delm
from delm.cli import data, options


@click.command(
    epilog="Example: delm convert sales.csv -o train.zarr --target price --test-output test.zarr"
)
@click.argument("inputs", nargs=-1, required=True)
@options.output
@click.option("--append", is_flag=True, help="Add the rows to an existing dataset.")
@click.option("--test-output", metavar="PATH", help="Split off a test set, and write it here.")
@click.option(
    "--test-fraction",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="The fraction of the rows that go to the test set.  [default: 0.2]",
)
@options.column("--groups", help="Split by this column's values, keeping each group whole.")
@options.column("--order-by", help="Use the latest rows, by this column, as the test set.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Seed the split.")
@data.reading(targets=True, shaping=True)
@options.as_json
def convert(
    inputs: tuple[str, ...],
    output: str,
    overwrite: bool,
    append: bool,
    test_output: str | None,
    test_fraction: float | None,
    groups: str | None,
    order_by: str | None,
    seed: int,
    reading: dict[str, Any],
    as_json: bool,
) -> None:
    """Convert files to a zarr dataset, which is faster to reuse.

    INPUTS are files, glob patterns or folders: CSV and TSV, Excel, JSON, Parquet, Arrow, ORC, ARFF,
    .npy, .npz, HDF5, NetCDF, MATLAB, idx, svmlight, zarr, or images in one subfolder per class. The
    format, and details such as the delimiter, are detected from the content.
    """
    if test_fraction and not test_output:
        raise click.UsageError("--test-fraction needs --test-output, for the test rows.")
    counts = delm.convert(
        inputs,
        output,
        test_path=test_output,
        test_fraction=test_fraction or 0.2,
        groups=groups,
        order_by=order_by,
        random_state=seed,
        append=append,
        overwrite=overwrite,
        **reading,
    )
    tested = f", and {counts['test_rows']:,} to {test_output}" if test_output else ""
    options.report(as_json, counts, f"Wrote {counts['rows']:,} rows to {output}{tested}.")
