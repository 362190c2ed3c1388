"""xarray's samples as rows, and outputs back on the samples' dimensions."""

import uuid
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from operator import call
from typing import Any, Self, cast

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

from delm.data.batch import Batch
from delm.data.kinds import NamedArray, is_data_array
from delm.data.xarray_layout import Grid, Samples, coordinate_of


@dataclass(frozen=True)
class _Rows:
    """Turns the blocks of some samples into rows: a frame if there are `columns`, or an array."""

    n_dimensions: int
    columns: list[Any] | None
    skips_gaps: bool

    @classmethod
    def of(cls, samples: Samples) -> Self:
        grid, n = samples.grid, len(samples.sizes)
        return cls(n, None if None in samples.arrays else grid.columns, grid.skips_gaps and n > 1)

    def flat(self, block: Any) -> np.ndarray:
        sizes, rest = block.shape[: self.n_dimensions], block.shape[self.n_dimensions :]
        return np.asarray(block).reshape(prod(sizes), *rest)

    def are_usable(self, blocks: list[Any]) -> np.ndarray:
        flags = (_are_whole(self.flat(block)) | (not self.skips_gaps) for block in blocks)
        return np.asarray(np.logical_and.reduce(list(flags)))

    def features(self, blocks: list[Any], kept: np.ndarray) -> Any:
        rows = [self.flat(block)[kept] for block in blocks]
        if self.columns is None:
            return rows[0] if rows[0].ndim > 1 else rows[0][:, None]
        import pandas as pd

        columns = (
            column for each in rows for column in each.reshape(len(each), prod(each.shape[1:])).T
        )
        return pd.DataFrame(dict(zip(self.columns, columns, strict=True)))

    def kept(self, features: list[Any], y: Any) -> np.ndarray:
        return self.are_usable(features) & (True if y is None else _are_whole(self.flat(y)))

    def counts(self, features: list[Any], y: Any) -> np.ndarray:
        """Count the samples that have a target, and those that are kept."""
        kept = self.kept(features, y)
        return np.array([len(kept) if y is None else _are_whole(self.flat(y)).sum(), kept.sum()])

    def part(self, features: list[Any], y: Any, other: Any = None) -> Any:
        """Give the kept samples' features, or their values of `other`."""
        kept = self.kept(features, y)
        return self.features(features, kept) if other is None else self.flat(other)[kept]


def _are_whole(rows: np.ndarray) -> np.ndarray:
    import pandas as pd

    return np.asarray(pd.notna(rows).all(axis=tuple(range(1, rows.ndim))))


def lined_up(samples: Samples, batch: Batch) -> dict[str, Any]:
    """Give the batch's other parts on the samples, unless all are plain rows already."""
    given = {name: part for name, part in batch.parts.items() if name != "X"}
    if samples.is_plain and not any(map(is_data_array, given.values())):
        return {}
    return samples.beside(given)


def along_rows(batch: Batch) -> Batch:
    """Line a batch's parts up with the first dimension of X, if that is a DataArray."""
    if not (is_data_array(batch.X) and batch.X.ndim):
        return batch
    return replace(batch, **lined_up(Samples.along_rows(batch.X), batch))


def flattened(grid: Grid | None, batch: Batch) -> Batch:
    """Give the samples as rows, without those that lack a target or a feature."""
    samples = grid and grid.arranged(batch.X)
    if not samples and is_data_array(batch.X) and batch.X.ndim > 1:
        samples = Samples.along_rows(batch.X)
    if not samples:
        return batch
    others = lined_up(samples, batch)
    if samples.is_plain and not (is_data_array(batch.y) and others["y"].isnull().any()):
        return replace(batch, X=samples.features[0], **others)
    blocked = samples.blocked([*samples.features, *others.values()])
    features = blocked[: len(samples.arrays)]
    values = dict(zip(others, blocked[len(samples.arrays) :], strict=True))
    rows = _Rows.of(samples)
    if isinstance(features[0], da.Array):
        counts, parts = _lazy_rows(rows, features, values)
    else:
        counts = rows.counts(features, values.get("y"))
        parts = {
            name: rows.part(features, values.get("y"), part)
            for name, part in ({"X": None} | values).items()
        }
    _report(prod(samples.sizes.values()), *counts)
    if is_data_array(batch.y) and batch.y.dtype.kind in "biu":  # which its gaps made floats
        parts["y"] = parts["y"].astype(batch.y.dtype)
    has_targets = "y" in others and others["y"].ndim == len(samples.sizes) + 1
    if has_targets and isinstance(names := coordinate_of(others["y"], others["y"].dims[-1]), list):
        parts["y"] = NamedArray.of(da.asarray(parts["y"]), names)
    return replace(batch, **parts)


def _report(n_samples: int, n_labelled: int, n_kept: int) -> None:
    reasons = {"have no target": n_samples - n_labelled, "have a NaN feature": n_labelled - n_kept}
    text = ", and ".join(f"{count:,} that {reason}" for reason, count in reasons.items() if count)
    remedy = " To keep those with a NaN feature, set missing='impute'." * bool(n_labelled - n_kept)
    if not n_kept:
        raise ValueError(f"No sample is left: there are {text}.{remedy}")
    if text:
        warnings.warn(
            f"Of {n_samples:,} samples, these are left out: {text}.{remedy}", stacklevel=2
        )


def _places(
    arrays: list[da.Array], n_dimensions: int
) -> Iterator[tuple[tuple[int, ...], list[Any]]]:
    """Yield each block's place among the samples, and a reference to it in each array."""
    for place in np.ndindex(arrays[0].numblocks[:n_dimensions]):
        yield place, [TaskRef((a.name, *place, *[0] * (a.ndim - n_dimensions))) for a in arrays]


def _lazy_rows(
    rows: _Rows, features: list[da.Array], others: dict[str, da.Array]
) -> tuple[Any, dict[str, Any]]:
    """Count each block's samples in one pass. Blocks that have none are never read again."""
    arrays = [*features, *others.values()]
    token = uuid.uuid4().hex
    n = rows.n_dimensions
    blocks = [
        (List(*refs[: len(features)]), dict(zip(others, refs[len(features) :], strict=True)))
        for _, refs in _places(arrays, n)
    ]

    def graph(name: str, tasks: list[tuple[Any, ...]], n_more_axes: int) -> HighLevelGraph:
        keys = [(name, i, *[0] * n_more_axes) for i in range(len(tasks))]
        layer: Any = {key: Task(key, *task) for key, task in zip(keys, tasks, strict=True)}
        return HighLevelGraph.from_collections(name, layer, cast(Any, arrays))

    tasks: list[Any]
    name = f"delm-count-{token}"
    tasks = [(rows.counts, own, refs.get("y")) for own, refs in blocks]
    counts = (
        da.Array(graph(name, tasks, 0), name, ((2,) * len(tasks),), int).compute().reshape(-1, 2)
    )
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
    function: Callable[[Any], np.ndarray],
    empty: np.ndarray,
    axes: dict[str, Any],
    name: str,
) -> Any:
    """Map the samples' rows, lazily if they are lazy. `empty` and `axes` describe the output's."""
    import xarray as xr

    rows, n = _Rows.of(samples), len(samples.sizes)
    features = samples.blocked(samples.features, empty.dtype.itemsize * prod(empty.shape[1:]))
    if (
        rows.skips_gaps
        and empty.dtype.kind in "biu"
        and any(a.dtype.kind in "fOM" for a in features)
    ):
        empty = empty.astype(np.float64)  # which has NaN
    mapped = partial(_mapped_block, rows, function, empty)
    if isinstance(first := features[0], da.Array):
        key = f"delm-{name}-{uuid.uuid4().hex}"
        rest = (0,) * (empty.ndim - 1)
        tasks: list[Any] = [DataNode(shared := f"model-{key}", mapped)]
        tasks += [
            Task((key, *place, *rest), call, TaskRef(shared), List(*refs))
            for place, refs in _places(features, n)
        ]
        graph = HighLevelGraph.from_collections(key, {task.key: task for task in tasks}, features)
        values: Any = da.Array(
            graph, key, (*first.chunks[:n], *((size,) for size in empty.shape[1:])), empty.dtype
        )
    else:
        values = mapped(features)
    axes = dict(list(axes.items())[: empty.ndim - 1])
    coordinates = samples.coordinates | {
        axis: list(each) for axis, each in axes.items() if each is not None
    }
    return xr.DataArray(values, coordinates, [*samples.sizes, *axes], name)


def _mapped_block(
    rows: _Rows, function: Callable[[Any], np.ndarray], empty: np.ndarray, blocks: list[Any]
) -> np.ndarray:
    kept = rows.are_usable(blocks)
    output = np.empty((len(kept), *empty.shape[1:]), empty.dtype)
    if not kept.all():
        output[~kept] = {"f": np.nan, "M": "NaT", "m": "NaT"}.get(empty.dtype.kind, "")
    if kept.any():
        output[kept] = function(rows.features(blocks, kept))
    return output.reshape(*blocks[0].shape[: rows.n_dimensions], *empty.shape[1:])
