"""Preparing the X, y, weights and groups that a user passes, before any pass reads them."""

from collections.abc import Collection
from dataclasses import replace

from delm.data.batch import Batch
from delm.data.xarray_layout import Grid
from delm.data.xarray_rows import along_rows, flattened
from delm.engine.pairing import paired
from delm.engine.passes import Engine


def prepare_inputs(
    engine: Engine | None,
    batch: Batch,
    grid: Grid | None = None,
    features: Collection[str] = (),
    keeps_groups: bool = True,
    as_given: bool = False,
) -> Batch:
    """Return X, y, the weights and the groups as separate inputs whose rows are aligned.

    A column of X that is named as y or the weights is removed from X, unless it is among a fitted
    model's `features` (or holds the groups, with `keeps_groups`). xarray inputs are flattened to
    one row per sample, unless `as_given`. `engine` may be None for data that is in memory.
    """
    batch = along_rows(batch) if as_given else flattened(grid, batch)
    if engine and batch.is_lazy:
        batch = replace(batch, **paired(engine.scratch, batch.parts))
    return batch.with_columns_taken(features, keeps_groups)
