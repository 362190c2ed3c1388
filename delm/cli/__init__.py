"""The `delm` command. NumPy and Dask are imported only when a command runs, so --help is fast."""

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

# The exceptions that bad input raises. Any other is a bug, and keeps its traceback.
_USER_ERRORS = (ValueError, TypeError, OSError, MemoryError, OverflowError, ImportError)


class _Commands(click.Group):
    """A command group that prints each warning, and each error from bad input, as one line."""

    def main(self, *arguments: Any, **settings: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack characters such as ×
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **settings)

    def invoke(self, ctx: click.Context) -> object:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning, set())
            try:
                return super().invoke(ctx)
            except _USER_ERRORS as error:
                if ctx.params["traceback"]:
                    raise
                words = " ".join([str(error), *getattr(error, "__notes__", ())]).split()
                raise click.ClickException(without_secrets(" ".join(words))) from error


def _show_warning(shown: set[str], message: Warning | str, *_: object, **__: object) -> None:
    # Several tasks may give the same warning with different examples, so show only the first.
    gist = str(message).partition("such as")[0]
    if gist not in shown:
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
@click.option("--traceback", is_flag=True, help="Show the Python traceback of any error.")
def commands(traceback: bool) -> None:
    """Train Extreme Learning Machines on files or zarr datasets of any size.

    Run `delm demo` to check the installation. Then train a model with `delm fit`, evaluate it with
    `delm score`, and apply it with `delm predict`.
    """


def main() -> None:
    # Turn SIGTERM into an exception, so that temporary files and caches are removed on exit.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    commands(prog_name="delm")
