"""The `delm export` command, which writes a saved model as an ONNX file."""

import click

import delm
from delm.cli import options


@click.command(epilog="Example: delm export model.zarr -o model.onnx")
@click.argument("model")
@options.output
def export(model: str, output: str, overwrite: bool) -> None:
    """Export a saved MODEL as an ONNX file, to run without delm."""
    delm.load(model).to_onnx(output, overwrite=overwrite)
    options.note(f"Wrote {output}.")
