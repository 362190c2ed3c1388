"""Preparing a call's X, y, weights and groups: aligning their rows, and taking named columns."""

from collections.abc import Collection
from dataclasses import replace

from delm.data.batch import Batch
from delm.data.xarray_layout import Grid
from delm.data.xarray_rows import along_rows, flattened
from delm.engine.pairing import paired
from delm.engine.passes import Engine


def admitted(
    engine: Engine | None,
    batch: Batch,
    grid: Grid | None = None,
    features: Collection[str] = (),
    keeps_groups: bool = True,
    as_given: bool = False,
) -> Batch:
    """Give X, y, the weights and the groups as separate inputs, with their rows in one fixed order.

    A column that y or the weights name leaves X, unless it is one of a fitted model's `features`.
    xarray's samples become rows, unless they are to stay `as_given`. Rows in memory need no engine.
    """
    batch = along_rows(batch) if as_given else flattened(grid, batch)
    if engine and batch.is_lazy:
        batch = replace(batch, **paired(engine.scratch, batch.parts))
    return batch.with_columns_taken(features, keeps_groups)
