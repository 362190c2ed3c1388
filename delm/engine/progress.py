"""Progress bars that by default appear only for long work, in a terminal or a notebook."""

import sys

from tqdm import tqdm

Verbosity = bool | int | str

_QUIET_SECONDS = 2


def progress_bar(
    verbose: Verbosity, label: str | None, total: int | None, unit: str = "rows"
) -> tqdm:
    """Return a tqdm progress bar on standard error, which is hidden if `label` is None."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    automatic = verbose == "auto"
    return tqdm(
        desc=label,
        total=total,
        unit=f" {unit}",
        unit_scale=unit == "rows",
        disable=label is None or not (watched if automatic else verbose),
        delay=_QUIET_SECONDS if automatic else 0,
        mininterval=0.2 if watched else 30,
        maxinterval=60,
        dynamic_ncols=True,
    )
