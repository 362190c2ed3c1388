"""The DATA of a command: a dataset as it is, or files that are converted for the occasion."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import click

import delm
from delm.cli.options import Command, with_options


def _sizes(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    parts = text.replace("x", ",").split(",")
    if len(parts) > 2 or not all(part.isdecimal() and int(part) for part in parts):
        raise click.BadParameter(f"it takes HEIGHT,WIDTH, such as 32,32, not {text!r}.")
    return int(parts[0]), int(parts[-1])


_READING = {
    "x": click.option("--x", metavar="NAME", help="The array of features, in a file of several."),
    "na": click.option("--na", metavar="WORD", multiple=True, help="Also marks a missing value."),
    "delimiter": click.option("--delimiter", metavar="CHAR", help="Or 'tab' or 'space'."),
    "decimal": click.option("--decimal", type=click.Choice(".,"), help="The decimal mark."),
    "date_order": click.option("--date-order", type=click.Choice(["day-first", "month-first"])),
    "header": click.option("--header/--no-header", default=None, help="Whether there is a header."),
    "skip_lines": click.option(
        "--skip-line",
        "skip_lines",
        type=click.IntRange(1),
        metavar="N",
        multiple=True,
        help="Leave out this line of a text file, or row of a sheet.",
    ),
    "encoding": click.option("--encoding", metavar="NAME", help="Such as shift-jis."),
}
_TARGETS = {
    "target": click.option("--target", metavar="NAME", help="The column or array of targets."),
    "labels": click.option("--labels", metavar="FILE", help="The targets, in a file of their own."),
}
_SHAPING = {
    "drop": click.option("--drop", metavar="COLUMN", multiple=True, help="Leave this column out."),
    "text": click.option("--text", metavar="COLUMN", multiple=True, help="It holds categories."),
    "image_size": click.option(
        "--image-size", metavar="H,W", callback=_sizes, help="Resize to this."
    ),
}


def reading(targets: bool = False, shaping: bool = False) -> Callable[[Command], Command]:
    """Add the options for reading files. The command gets them as one dict, `reading`."""
    chosen = (_TARGETS if targets else {}) | (_SHAPING if shaping else {}) | _READING

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_reading(**arguments: Any) -> Any:
            given = {name: arguments.pop(name) for name in chosen}
            return command(
                reading={k: v for k, v in given.items() if v not in (None, ())}, **arguments
            )

        return with_options(with_reading, list(chosen.values()))

    return decorate


@dataclass(frozen=True)
class Data:
    """`origin` describes a table, and `kept` has the columns to copy through."""

    X: Any
    y: Any
    n_rows: int
    origin: dict[str, Any] | None = None
    kept: dict[str, Any] = field(default_factory=dict)


@contextmanager
def opened(
    inputs: Sequence[str],
    reading: dict[str, Any],
    model: Any = None,
    with_targets: bool = True,
    keep: Sequence[str] = (),
    weight: str | None = None,
) -> Iterator[Data]:
    """With a `model`, only its columns and any `weight` are read, as the kinds that it knows."""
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
                yield _stored(inputs[0], reading.get("x", "X"), name)
                return
    with Scratch.for_driver() as url:
        _convert(inputs, url, reading, model, with_targets, keep, weight)
        yield _stored(url, "X", "" if with_targets else None, is_converted=True)


def remembered(rows: Data, reading: dict[str, Any]) -> dict[str, Any] | None:
    """Give what a model keeps of its training file, and of how that was read."""
    names = reading.keys() & {"x", "target", "drop", "delimiter", "encoding"}
    kept = {
        name: list(reading[name]) if name == "drop" else [reading[name]] for name in sorted(names)
    }
    return (rows.origin or {}) | {"reading": kept} if kept else rows.origin


def _stored(path: str, x: str, y: str | None, is_converted: bool = False) -> Data:
    """Open a dataset. A `y` of "" stands for the targets that it was stored with."""
    from delm.storage.stores import mark_of, open_root
    from delm.storage.tables import KEPT, TableReader

    X, targets = delm.open_dataset(path, x, *([y] if y != "" else []))
    root = open_root(path, None)
    if not (table := (mark := mark_of(root)).get("table")):
        return Data(X, targets, len(X))
    kept = {
        column["name"].removesuffix(KEPT): TableReader.open(
            root, [column], mark["n_rows"]
        ).lazy_array()
        for column in table["columns"]
        if is_converted and column["name"].endswith(KEPT)
    }
    origin = {
        "targets": table["targets"],
        "columns": table["source_columns"],
        "spelling": table.get("spelling", {}),
    }
    return Data(X, targets, mark["n_rows"], origin, kept)


def _convert(
    inputs: Sequence[str],
    url: str,
    reading: dict[str, Any],
    model: Any,
    with_targets: bool,
    keep: Sequence[str],
    weight: str | None,
) -> None:
    from delm.files.conversion import as_names, write_files
    from delm.files.growing import growing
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
    with growing(url, False, False, None) as output:
        write_files(list_files(inputs, None), options, [output], "auto")


def _expected(model: Any, weight: str | None) -> Any:
    from delm.files.readers.base import Expected
    from delm.tables.parsing import TRUTHS
    from delm.tables.schema import Field

    input_spec, origin = model._network.input_spec, model._network.origin or {}
    shape = (
        getattr(input_spec.extractor, "row_shape", None)
        if input_spec.extractor
        else input_spec.shape
    )
    known: dict[str, Any] = {"row_shape": shape or None, "reading": origin.get("reading", {})}
    classes = list(getattr(model, "classes_", ()))
    if classes and isinstance(classes[0], str):
        truths = tuple(label for label in classes if label.lower() in TRUTHS)
        known["target"] = Field("category", na="value" if "NA" in classes else "gap", truths=truths)
    elif classes and model.classes_.dtype == bool:
        known["target"] = Field("number")  # which reads the words true and false as booleans
    known["n_labels"] = sum(model._network.target_shape) if classes else 0
    if input_spec.names is None:
        return Expected(**known)
    columns = input_spec.names.tolist()
    source = origin.get("columns", [*columns, *origin.get("targets", ())])
    unlabelled = [name for name in source if name not in origin.get("targets", ())]
    is_text = input_spec.extractor and input_spec.extractor.takes in ("text", "files")
    text = Field("category", na="value", is_declared=True)
    fields = dict.fromkeys(columns, text if is_text else Field("number"))
    if input_spec.encoding:  # which knows best which of a category's words are gaps
        fields = {
            feature.name: replace(feature.field, is_declared=feature.field.kind == "category")
            for feature in input_spec.encoding.features
        }
    if weight:
        fields.setdefault(weight, Field("number"))
    spelling = origin.get("spelling", {})
    return Expected(fields, [source, unlabelled, columns], spelling=spelling, **known)
