"""Opening a command's DATA: a zarr dataset directly, or files through a temporary dataset."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import click

import delm
from delm.cli.options import Command, column, with_options
from delm.input_types import Json

if TYPE_CHECKING:
    import dask.array as da

    from delm.estimators.base import Estimator
    from delm.files.readers.base import Expected


def _image_size(
    context: click.Context, option: click.Parameter, text: str | None
) -> tuple[int, int] | None:
    if text is None:
        return None
    parts = text.replace("x", ",").split(",")
    if len(parts) > 2 or not all(part.isdecimal() and int(part) for part in parts):
        raise click.BadParameter(f"it takes HEIGHT,WIDTH, such as 32,32, not {text!r}.")
    return int(parts[0]), int(parts[-1])


_READING = {
    "x": click.option("--x", metavar="NAME", help="The features' array, if a file has several."),
    "na": click.option("--na", metavar="WORD", multiple=True, help="Treat WORD as missing too."),
    "delimiter": click.option(
        "--delimiter", metavar="CHAR", help="Field separator: a character, 'tab' or 'space'."
    ),
    "decimal": click.option("--decimal", type=click.Choice(".,"), help="The decimal mark."),
    "date_order": click.option(
        "--date-order",
        type=click.Choice(["day-first", "month-first"]),
        help="How to read dates such as 01/02/2030.",
    ),
    "header": click.option(
        "--header/--no-header", default=None, help="Whether the first row names the columns."
    ),
    "skip_lines": click.option(
        "--skip-line",
        "skip_lines",
        type=click.IntRange(1),
        metavar="N",
        multiple=True,
        help="Ignore line N of a text file or spreadsheet, counting from 1. Repeatable.",
    ),
    "encoding": click.option("--encoding", metavar="NAME", help="Text encoding, e.g. shift-jis."),
}
_TARGETS = {
    "target": click.option("--target", metavar="NAME", help="The column or array to predict."),
    "labels": click.option("--labels", metavar="FILE", help="Read the targets from this file."),
}
_SHAPING = {
    "drop": column("--drop", multiple=True, help="Ignore this column."),
    "text": column("--text", multiple=True, help="Read this column as categories, not numbers."),
    "image_size": click.option(
        "--image-size", metavar="H,W", callback=_image_size, help="Resize images to this size."
    ),
}


def reading(targets: bool = False, shaping: bool = False) -> Callable[[Command], Command]:
    """Add the options for reading files to a command, which gets them as one dict, `reading`."""
    chosen = (_TARGETS if targets else {}) | (_SHAPING if shaping else {}) | _READING

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_reading(**arguments: object) -> object:
            given = {name: arguments.pop(name) for name in chosen}
            return command(
                reading={k: v for k, v in given.items() if v not in (None, ())}, **arguments
            )

        return with_options(with_reading, list(chosen.values()))

    return decorate


@dataclass(frozen=True)
class OpenedData:
    """A command's lazy X and y, with a table's column metadata (`origin`) and --keep columns."""

    X: Any
    y: Any
    n_rows: int
    origin: Json | None = None
    kept: dict[str, "da.Array"] = field(default_factory=dict)


@contextmanager
def opened(
    inputs: Sequence[str],
    reading: dict[str, Any],
    model: "Estimator | None" = None,
    with_targets: bool = True,
    keep: Sequence[str] = (),
    weight: str | None = None,
) -> Iterator[OpenedData]:
    """Open a command's input, converting it to a temporary dataset unless it is usable as it is.

    Given a `model`, conversion reads only the model's columns and any `weight` column, and parses
    them as the types that the model was trained on.
    """
    from delm.engine.scratch import Scratch
    from delm.storage.stores import is_store, mark_of, open_root

    if len(inputs) == 1 and is_store(inputs[0], None):
        root: Any = open_root(inputs[0], None)
        table = mark_of(root).get("table")
        has_variables = hasattr(root, "members") and not mark_of(root) and "X" not in root
        is_ready = (
            not keep
            and not (has_variables and "x" not in reading)
            and set(reading) <= {"x", "target"}
        )
        if is_ready and not (table and model is not None and with_targets and not table["targets"]):
            name = reading.get("target", "") if with_targets else None
            if not table or name is None or table["targets"] == [name] or "target" not in reading:
                yield _open_stored(inputs[0], reading.get("x", "X"), name)
                return
    with Scratch.for_driver() as url:
        _convert(inputs, url, reading, model, with_targets, keep, weight)
        rows = _open_stored(url, "X", "" if with_targets else None, is_converted=True)
        if keep and not rows.kept:
            raise ValueError(f"--keep copies a column of a table, and {inputs[0]} is not one.")
        yield rows


def origin_of(rows: OpenedData, reading: dict[str, Any]) -> Json | None:
    """Return what a model stores about its training file, so that later files are read alike."""
    names = reading.keys() & {"x", "target", "drop", "delimiter", "encoding"}
    kept = {
        name: list(reading[name]) if name == "drop" else [reading[name]] for name in sorted(names)
    }
    return (rows.origin or {}) | {"reading": kept} if kept else rows.origin


def _open_stored(path: str, x: str, y: str | None, is_converted: bool = False) -> OpenedData:
    """Open a zarr dataset. `y` names the targets: "" for the stored ones, or None for none."""
    from delm.storage.stores import mark_of, open_root
    from delm.storage.tables import KEPT, TableReader

    X, targets = delm.open_dataset(path, x, *([y] if y != "" else []))
    root = open_root(path, None)
    mark = mark_of(root)
    table = mark.get("table")
    if not table:
        return OpenedData(X, targets, len(X))
    kept = {
        c["name"].removesuffix(KEPT): TableReader.open(root, [c], mark["n_rows"]).lazy_array()
        for c in table["columns"]
        if is_converted and c["name"].endswith(KEPT)
    }
    origin = {
        "targets": table["targets"],
        "columns": table["source_columns"],
        "spelling": table.get("spelling", {}),
    }
    return OpenedData(X, targets, mark["n_rows"], origin, kept)


def _convert(
    inputs: Sequence[str],
    url: str,
    reading: dict[str, Any],
    model: "Estimator | None",
    with_targets: bool,
    keep: Sequence[str],
    weight: str | None,
) -> None:
    from delm.files.conversion import as_names, write_files
    from delm.files.growing import growing_dataset
    from delm.files.readers.base import Options
    from delm.files.readers.detect import list_files

    settings = dict(reading)
    options = Options(
        as_names(settings.pop("target", None)),
        keep=keep,
        ignores_targets=not with_targets,
        **settings,
    )
    if model is not None:
        origin = model._network.origin or {}
        if with_targets and not (options.targets or options.labels):
            options = replace(options, targets=origin.get("targets", ()))
        options = replace(options, expected=_expected(model, weight))
    with growing_dataset(url, False, False, None) as output:
        write_files(list_files(inputs, None), options, [output], "auto")


def _expected(model: Any, weight: str | None) -> "Expected":
    """Return the columns, types and shapes that a file must have to be input to `model`."""
    from delm.files.readers.base import Expected
    from delm.tables.parsing import TRUTHS
    from delm.tables.schema import Field

    input_spec, origin = model._network.input_spec, model._network.origin or {}
    extractor = input_spec.extractor
    shape = getattr(extractor, "row_shape", None) if extractor else input_spec.shape
    known: dict[str, Any] = {"row_shape": shape or None, "reading": origin.get("reading", {})}
    classes = list(getattr(model, "classes_", ()))
    if classes and isinstance(classes[0], str):
        truths = tuple(label for label in classes if label.lower() in TRUTHS)
        known["target"] = Field("category", na="value" if "NA" in classes else "gap", truths=truths)
    elif classes and model.classes_.dtype == bool:
        known["target"] = Field("number")  # a numeric field reads true and false as booleans
    known["n_labels"] = sum(model._network.target_shape) if classes else 0
    if input_spec.names is None:
        return Expected(**known)
    columns = input_spec.names.tolist()
    source = origin.get("columns", [*columns, *origin.get("targets", ())])
    unlabelled = [name for name in source if name not in origin.get("targets", ())]
    is_text = extractor and extractor.takes in ("text", "files")
    text = Field("category", na="value", is_declared=True)
    fields = dict.fromkeys(columns, text if is_text else Field("number"))
    if input_spec.encoding:  # the encoding records which words meant a missing value
        fields = {
            feature.name: replace(feature.field, is_declared=feature.field.kind == "category")
            for feature in input_spec.encoding.features
        }
    if weight:
        fields.setdefault(weight, Field("number"))
    spelling = origin.get("spelling", {})
    return Expected(fields, [source, unlabelled, columns], spelling=spelling, **known)
