"""Flatten xarray samples into rows, and reshape a model's outputs back to the samples."""

import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from operator import call
from typing import TYPE_CHECKING, Any, Self, cast

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

from delm.data.batch import Batch
from delm.data.kinds import NamedArray, is_data_array
from delm.data.xarray_layout import Grid, Samples, coordinate_of
from delm.input_types import Data

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


@dataclass(frozen=True)
class _Rows:
    """Flattens blocks of xarray samples into rows: a frame if `columns` is set, else an array."""

    n_dimensions: int
    columns: list[str] | None
    skips_gaps: bool

    @classmethod
    def of(cls, samples: Samples) -> Self:
        grid, n = samples.grid, len(samples.sizes)
        return cls(n, None if None in samples.arrays else grid.columns, grid.skips_gaps and n > 1)

    def flat(self, block: np.ndarray) -> np.ndarray:
        sizes, rest = block.shape[: self.n_dimensions], block.shape[self.n_dimensions :]
        return np.asarray(block).reshape(prod(sizes), *rest)

    def are_usable(self, blocks: list[np.ndarray]) -> np.ndarray:
        flags = (_are_complete(self.flat(block)) | (not self.skips_gaps) for block in blocks)
        return np.asarray(np.logical_and.reduce(list(flags)))

    def features(self, blocks: list[np.ndarray], kept: np.ndarray) -> "np.ndarray | pd.DataFrame":
        rows = [self.flat(block)[kept] for block in blocks]
        if self.columns is None:
            return rows[0] if rows[0].ndim > 1 else rows[0][:, None]
        import pandas as pd

        columns = (
            column for each in rows for column in each.reshape(len(each), prod(each.shape[1:])).T
        )
        return pd.DataFrame(dict(zip(self.columns, columns, strict=True)))

    def kept(self, features: list[np.ndarray], y: np.ndarray | None) -> np.ndarray:
        return self.are_usable(features) & (True if y is None else _are_complete(self.flat(y)))

    def counts(self, features: list[np.ndarray], y: np.ndarray | None) -> np.ndarray:
        """Count the samples that have a target, and those that also have usable features."""
        kept = self.kept(features, y)
        return np.array([len(kept) if y is None else _are_complete(self.flat(y)).sum(), kept.sum()])

    def part(self, features: list, y: np.ndarray | None, other: np.ndarray | None = None) -> Any:
        """Return the usable samples' features or, if `other` is given, their values of `other`."""
        kept = self.kept(features, y)
        return self.features(features, kept) if other is None else self.flat(other)[kept]


def _are_complete(rows: np.ndarray) -> np.ndarray:
    import pandas as pd

    return np.asarray(pd.notna(rows).all(axis=tuple(range(1, rows.ndim))))


def aligned_parts(samples: Samples, batch: Batch) -> dict[str, Any]:
    """Align a batch's y, weights and groups with `samples`. Return {} if they need no aligning."""
    given = {name: part for name, part in batch.parts.items() if name != "X"}
    if samples.is_plain and not any(map(is_data_array, given.values())):
        return {}
    return samples.aligned(given)


def along_rows(batch: Batch) -> Batch:
    """If X is a DataArray, align the batch's other arguments with X's first dimension."""
    if not (is_data_array(batch.X) and batch.X.ndim):
        return batch
    return replace(batch, **aligned_parts(Samples.along_rows(batch.X), batch))


def flattened(grid: Grid | None, batch: Batch) -> Batch:
    """Flatten a batch's xarray samples into rows, dropping those with a NaN target or feature."""
    samples = grid and grid.arranged(batch.X)
    if not samples and is_data_array(batch.X) and batch.X.ndim > 1:
        samples = Samples.along_rows(batch.X)
    if not samples:
        return batch
    others = aligned_parts(samples, batch)
    if samples.is_plain and not (is_data_array(batch.y) and others["y"].isnull().any()):
        return replace(batch, X=samples.features[0], **others)
    chunked_values = samples.chunked_values([*samples.features, *others.values()])
    features = chunked_values[: len(samples.arrays)]
    values = dict(zip(others, chunked_values[len(samples.arrays) :], strict=True))
    rows = _Rows.of(samples)
    if isinstance(features[0], da.Array):
        counts, parts = _lazy_rows(rows, features, values)
    else:
        counts = rows.counts(features, values.get("y"))
        parts = {
            name: rows.part(features, values.get("y"), part)
            for name, part in ({"X": None} | values).items()
        }
    _warn_of_dropped_samples(prod(samples.sizes.values()), *counts)
    if is_data_array(batch.y) and batch.y.dtype.kind in "biu":  # masking had made y floats
        parts["y"] = parts["y"].astype(batch.y.dtype)
    if "y" in others and others["y"].ndim == len(samples.sizes) + 1:  # several targets
        names = coordinate_of(others["y"], others["y"].dims[-1])
        if isinstance(names, list):
            parts["y"] = NamedArray.of(da.asarray(parts["y"]), names)
    return replace(batch, **parts)


def _warn_of_dropped_samples(n_samples: int, n_labelled: int, n_kept: int) -> None:
    reasons = {"have no target": n_samples - n_labelled, "have a NaN feature": n_labelled - n_kept}
    text = ", and ".join(f"{count:,} that {reason}" for reason, count in reasons.items() if count)
    remedy = " To keep those with a NaN feature, set missing='impute'." * bool(n_labelled - n_kept)
    if not n_kept:
        raise ValueError(f"No sample is left: there are {text}.{remedy}")
    if text:
        warnings.warn(
            f"Of {n_samples:,} samples, these are left out: {text}.{remedy}", stacklevel=2
        )


def _block_references(
    arrays: list[da.Array], n_dimensions: int
) -> Iterator[tuple[tuple[int, ...], list[TaskRef]]]:
    """Yield each block's index along the sample dimensions, and its `TaskRef` in each array."""
    for place in np.ndindex(arrays[0].numblocks[:n_dimensions]):
        yield place, [TaskRef((a.name, *place, *[0] * (a.ndim - n_dimensions))) for a in arrays]


def _lazy_rows(
    rows: _Rows, features: list[da.Array], others: dict[str, da.Array]
) -> tuple[np.ndarray, dict[str, Any]]:
    """Flatten Dask-backed samples into lazy rows. Return `_Rows.counts` in total, and the rows.

    Counting takes one pass. Blocks with no usable sample are never read again.
    """
    arrays = [*features, *others.values()]
    token = uuid.uuid4().hex
    n = rows.n_dimensions
    blocks = [
        (List(*refs[: len(features)]), dict(zip(others, refs[len(features) :], strict=True)))
        for _, refs in _block_references(arrays, n)
    ]

    def graph(name: str, tasks: list[tuple], n_more_axes: int) -> HighLevelGraph:
        keys = [(name, i, *[0] * n_more_axes) for i in range(len(tasks))]
        layer: dict = {key: Task(key, *task) for key, task in zip(keys, tasks, strict=True)}
        return HighLevelGraph.from_collections(name, layer, cast(Any, arrays))

    tasks: list[Any]
    name = f"delm-count-{token}"
    tasks = [(rows.counts, own, refs.get("y")) for own, refs in blocks]
    counts = da.Array(graph(name, tasks, 0), name, ((2,) * len(tasks),), int).compute()
    counts = counts.reshape(-1, 2)
    used = [block for block, count in zip(blocks, counts[:, 1], strict=True) if count]
    lengths, parts = counts[counts[:, 1] > 0, 1].tolist(), {}
    for field, source in ({"X": None} | others).items() if used else ():
        name = f"delm-{field}-{token}"
        tasks = [(rows.part, own, refs.get("y"), refs.get(field)) for own, refs in used]
        *empty, other = (
            a if a is None else np.empty((0,) * n + a.shape[n:], a.dtype)
            for a in (*features, source)
        )
        meta = rows.part(empty, None, other)
        if isinstance(meta, np.ndarray):
            chunks = tuple(lengths), *((size,) for size in meta.shape[1:])
            parts[field] = da.Array(graph(name, tasks, meta.ndim - 1), name, chunks, meta=meta)
        else:
            from delm.data.subsets import as_table

            parts[field] = as_table(dict(graph(name, tasks, 0)), name, meta, lengths)
    return counts.sum(axis=0), parts


def on_samples(
    samples: Samples,
    function: Callable[[Data], np.ndarray],
    empty: np.ndarray,
    axes: Mapping[str, Iterable | None],
    name: str,
) -> "xr.DataArray":
    """Apply a function of rows to xarray samples, and return a DataArray (lazy if they are).

    `empty` is an output of zero rows, and `axes` names and labels the output's other dimensions.
    """
    import xarray as xr

    rows, n = _Rows.of(samples), len(samples.sizes)
    features = samples.chunked_values(
        samples.features, empty.dtype.itemsize * prod(empty.shape[1:])
    )
    may_skip = rows.skips_gaps and any(a.dtype.kind in "fOM" for a in features)
    if may_skip and empty.dtype.kind in "biu":
        empty = empty.astype(np.float64)  # so that skipped samples can be NaN
    mapped = partial(_mapped_block, rows, function, empty)
    first = features[0]
    if isinstance(first, da.Array):
        key = f"delm-{name}-{uuid.uuid4().hex}"
        rest = (0,) * (empty.ndim - 1)
        shared = f"model-{key}"
        tasks: list[DataNode | Task] = [DataNode(shared, mapped)]
        tasks += [
            Task((key, *place, *rest), call, TaskRef(shared), List(*refs))
            for place, refs in _block_references(features, n)
        ]
        graph = HighLevelGraph.from_collections(key, {task.key: task for task in tasks}, features)
        chunks = *first.chunks[:n], *((size,) for size in empty.shape[1:])
        values: np.ndarray | da.Array = da.Array(graph, key, chunks, empty.dtype)
    else:
        values = mapped(features)
    axes = dict(list(axes.items())[: empty.ndim - 1])
    coordinates = samples.coordinates | {
        axis: list(each) for axis, each in axes.items() if each is not None
    }
    return xr.DataArray(values, coordinates, [*samples.sizes, *axes], name)


def _mapped_block(
    rows: _Rows, function: Callable[[Data], np.ndarray], empty: np.ndarray, blocks: list[np.ndarray]
) -> np.ndarray:
    kept = rows.are_usable(blocks)
    output = np.empty((len(kept), *empty.shape[1:]), empty.dtype)
    if not kept.all():
        output[~kept] = {"f": np.nan, "M": "NaT", "m": "NaT"}.get(empty.dtype.kind, "")
    if kept.any():
        output[kept] = function(rows.features(blocks, kept))
    return output.reshape(*blocks[0].shape[: rows.n_dimensions], *empty.shape[1:])
