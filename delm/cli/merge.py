"""The `delm merge` command, which combines models that were trained on different rows."""

import click

from delm.cli import options


@click.command(epilog="Example: delm merge north.zarr south.zarr -o both.zarr")
@click.argument("models", nargs=-1, required=True)
@options.output
def merge(models: tuple[str, ...], output: str, overwrite: bool) -> None:
    """Merge MODELS trained on different rows into one model.

    The models must share their hidden layers. Train the first with --set keep_moments=true, and
    each of the others with --layers-from FIRST.
    """
    from delm.storage.stores import Location, check_destination

    if len({Location(path, None).path for path in models}) < max(2, len(models)):
        raise click.UsageError("Name two or more models, each once.")
    check_destination(output, "model", overwrite, None)
    merged = options.load_predictor(models[0])
    for path in models[1:]:
        merged.merge(options.load_predictor(path))
    merged.save(output, overwrite=overwrite)
    options.note(f"Merged {len(models)} models into {output}.")
