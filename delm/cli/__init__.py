"""The `delm` command. The numeric stack is imported only when a command runs."""

import io
import signal
import sys
import warnings
from functools import partial
from typing import Any

import click

import delm
from delm.cli import apply, certificates, convert, demo, export, fit, info, merge, options
from delm.data.secrets import without_secrets

# What bad input raises. Anything else is a bug, and keeps its traceback.
_USER_ERRORS = (ValueError, TypeError, OSError, MemoryError, OverflowError, ImportError)


class _Commands(click.Group):
    def main(self, *arguments: Any, **settings: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack a character
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **settings)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning, set())
            try:
                return super().invoke(ctx)
            except _USER_ERRORS as error:
                if ctx.params["traceback"]:
                    raise
                words = " ".join([str(error), *getattr(error, "__notes__", ())]).split()
                raise click.ClickException(without_secrets(" ".join(words))) from error


def _show_warning(shown: set[str], message: Warning | str, *_: Any, **__: Any) -> None:
    # Each task of a pass may report the same thing, with other examples.
    if (gist := str(message).partition("such as")[0]) not in shown:
        shown.add(gist)
        options.note(f"Warning: {message}")


@click.group(
    cls=_Commands,
    commands=[
        demo.demo,
        convert.convert,
        fit.fit,
        merge.merge,
        apply.score,
        apply.predict,
        apply.transform,
        export.export,
        info.info,
        certificates.certificates,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(delm.__version__, prog_name="delm")
@click.option("--traceback", is_flag=True, help="Show where an error was raised.")
def commands(traceback: bool) -> None:
    """Train Extreme Learning Machines on files or zarr datasets of any size.

    Start with `delm demo`.
    """


def main() -> None:
    # As an exception, so that drafts and caches are removed on the way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    commands(prog_name="delm")
