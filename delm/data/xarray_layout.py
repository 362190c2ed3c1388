"""Work out which dimensions of an xarray object are samples, and which are features.

The dimensions that y shares with X are the samples. X's other dimensions and its variables are the
features.
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from delm.compat import is_in_memory
from delm.data.axis_names import in_feature_order
from delm.data.columns import READ_BYTES
from delm.data.coordinates import (
    cell_bounds_variables,
    declared_fill_values,
    mask_fill_values,
    reindexed,
    without_single_band,
)
from delm.data.kinds import is_data_array, is_dataset, is_lazy
from delm.input_types import ColumnName, Data, Json

if TYPE_CHECKING:
    import xarray as xr

_BLOCK_BYTES = 8 * READ_BYTES
# xarray's default dimension names, which two arrays may share by accident.
_UNNAMED = re.compile(r"dim_[1-9]\d*")


@dataclass(frozen=True)
class Grid:
    """The variables and dimensions of an xarray input that a model uses as features.

    Attributes
    ----------
    variables
        Maps each variable (None for a DataArray) to its feature dimensions, and each of those to
        its coordinate labels, or to its size if it has none.
    skips_gaps
        Whether to drop samples with a NaN feature, when there are several sample dimensions.
    """

    variables: dict[Hashable, dict[Hashable, list[ColumnName] | int]]
    skips_gaps: bool = True

    @classmethod
    def of(cls, X: Any, y: object, skips_gaps: bool) -> Self | None:
        """Infer the grid from X and y. Return None unless X is a Dataset or a 2D+ DataArray."""
        if not (is_dataset(X) or (is_data_array(X) and X.ndim > 1)):
            return None
        arrays: dict = {None: X}
        if is_dataset(X):
            arrays = dict(X.drop_vars(cell_bounds_variables(X), errors="ignore").data_vars)
        if is_data_array(y):
            y = without_single_band(y)
            arrays = {k: v for k, v in arrays.items() if k is None or k != y.name}
            samples = [d for d in y.dims if d in X.dims and not _UNNAMED.fullmatch(str(d))]
            samples += [
                d
                for d in X.dims
                if d in X.indexes and {d} < {d, *X.indexes[d].names} <= {d, *y.dims}
            ]
        elif is_dataset(X):
            spanning = [array.dims for array in arrays.values() if array.ndim]
            samples = [d for d in X.dims if all(d in dims for dims in spanning)]
        else:
            samples = []
        if None in arrays and not samples:
            samples = X.dims[:1]
        variables = {
            name: {d: coordinate_of(array, d) for d in array.dims if d not in samples}
            for name, array in arrays.items()
            if set(array.dims) & set(samples)
        }
        if not variables:
            raise ValueError(
                "No variable of X lies along the samples. Give y as a DataArray that shares its "
                f"dimensions with X, which has {list(X.dims)}."
            )
        return cls(variables, skips_gaps)

    def stored(self) -> Json:
        return {"variables": self.variables, "skips_gaps": self.skips_gaps}

    @property
    def columns(self) -> list[str]:
        """A name for each feature, made of its variable and coordinates, such as "wind[850]"."""
        names = []
        for name, axes in self.variables.items():
            entries = (range(each) if isinstance(each, int) else each for each in axes.values())
            for place in product(*entries):
                inside = ", ".join(map(str, place))
                names.append(
                    f"{name}[{inside}]" if place and name is not None else inside or str(name)
                )
        return names

    def arranged(self, X: object) -> "Samples | None":
        """Locate the grid's features in X. Return None if X must be read as a plain array."""
        if None in self.variables and is_dataset(X) and len(X.data_vars) == 1:
            (X,) = X.data_vars.values()
        if None in self.variables and not is_dataset(X):
            if not is_data_array(X) or not self.variables[None].keys() < set(X.dims):
                return None
            arrays: dict = {None: X}
        elif not is_dataset(X):
            return None
        elif lacking := [name for name in self.variables if name not in X.data_vars]:
            what = "one DataArray" if lacking == [None] else f"the variables {lacking}"
            raise ValueError(
                f"The model takes {what}, but X has {list(X.data_vars)}. Select or rename."
            )
        else:
            arrays = {name: X[name] for name in self.variables}
        sizes: dict[Hashable, int] = {}
        for name, array in sorted(arrays.items(), key=lambda item: -item[1].ndim):
            sizes |= {d: n for d, n in array.sizes.items() if d not in self.variables[name]}
        return Samples(self, arrays, sizes)


def coordinate_of(array: "xr.DataArray", dimension: Hashable) -> list[ColumnName] | int:
    """Return a dimension's labels if they are unique and can be stored, and else its size."""
    index = array.indexes.get(dimension)
    is_usable = index is not None and index.is_unique and index.dtype.kind in "iufOUMm"
    values = array.indexes[dimension].tolist() if is_usable else []
    is_plain = values and all(isinstance(v, str | int | float | date | timedelta) for v in values)
    return values if is_plain else int(array.sizes[dimension])


def _matched(
    array: "xr.DataArray", dimension: Hashable, wanted: list[ColumnName] | int
) -> "xr.DataArray":
    """Reorder a feature dimension to match the labels seen during fit, and check its size."""
    if dimension not in array.dims:
        raise ValueError(f"{array.name} lacks the dimension {dimension!r}, which it had at fit.")
    found = coordinate_of(array, dimension)
    if isinstance(wanted, list) and isinstance(found, list):
        array = in_feature_order(array, dimension, wanted)
    size = wanted if isinstance(wanted, int) else len(wanted)
    if array.sizes[dimension] != size:
        raise ValueError(
            f"X has {array.sizes[dimension]} features along {dimension!r}, but the model is "
            f"expecting {size}. Select those that it was fitted on."
        )
    return array


@dataclass(frozen=True)
class Samples:
    """An xarray input matched to a `Grid`: its variables, and its sample dimensions' sizes."""

    grid: Grid
    arrays: "dict[Hashable, xr.DataArray]"
    sizes: dict[Hashable, int]

    @property
    def is_plain(self) -> bool:
        """Whether X is a DataArray with one sample dimension, which is treated as a plain array."""
        return None in self.arrays and len(self.sizes) == 1

    @property
    def features(self) -> "list[xr.DataArray]":
        return [self._broadcast(self._in_order(name)) for name in self.arrays]

    def _in_order(self, name: Hashable) -> "xr.DataArray":
        array = mask_fill_values(self.arrays[name])
        for dimension, wanted in self.grid.variables[name].items():
            array = _matched(array, dimension, wanted)
        return array.transpose(..., *self.grid.variables[name])

    def _broadcast(self, array: "xr.DataArray") -> "xr.DataArray":
        """Broadcast an array over all the sample dimensions, and move those to the front."""
        lacking = {d: n for d, n in self.sizes.items() if d not in array.dims}
        if lacking and not is_in_memory(array):
            array = array.chunk()
        return (array.expand_dims(lacking) if lacking else array).transpose(*self.sizes, ...)

    @property
    def coordinates(self) -> "dict[Hashable, xr.Variable]":
        every = (item for array in self.arrays.values() for item in array.coords.items())
        return {name: each.variable for name, each in every if set(each.dims) <= self.sizes.keys()}

    @classmethod
    def along_rows(cls, X: "xr.DataArray") -> Self:
        """Treat a DataArray's first dimension as the samples, and the others as features."""
        return cls(
            Grid({None: {d: X.sizes[d] for d in X.dims[1:]}}), {None: X}, {X.dims[0]: len(X)}
        )

    def aligned(self, parts: dict[str, Any]) -> "dict[str, xr.DataArray]":
        """Align y, the weights and the groups with X's samples, by their coordinates.

        Only the samples that y lacks may be absent from the other arguments.
        """
        first = next(iter(self.arrays.values()))
        every = (item for array in self.arrays.values() for item in array.indexes.items())
        indexes = {name: index for name, index in every if name in self.sizes}
        results = {}
        unlabelled: dict[Hashable, np.ndarray] = {}
        for name, data in parts.items():
            if not is_data_array(data):
                results[name] = self._by_position(type(first), data, name)
                continue
            data = mask_fill_values(data if "band" in self.sizes else without_single_band(data))
            data, lacking = reindexed(data, indexes, name)
            unlabelled = lacking if name == "y" else unlabelled
            for dimension, is_lacking in lacking.items():
                if (is_lacking > unlabelled.get(dimension, False)).any():
                    raise ValueError(
                        f"{name} lacks some of the coordinates of X along {dimension!r}. Give it "
                        "the same, as with .reindex_like(X, fill_value=0)."
                    )
            if not self.sizes.keys() & data.dims:
                data = self._by_position(type(first), data, name)
            has_gaps = name == "sample_weight" and (lacking or declared_fill_values(parts[name]))
            results[name] = data.fillna(0) if has_gaps else data
        for name, data in results.items():
            if any(data.sizes.get(d, n) != n for d, n in self.sizes.items()):
                raise ValueError(
                    f"Found inconsistent numbers of samples: X has {self.sizes}, and {name} has "
                    f"{dict(data.sizes)}."
                )
        return {name: self._broadcast(data) for name, data in results.items()}

    def _by_position(
        self, data_array: "type[xr.DataArray]", data: Data, name: str
    ) -> "xr.DataArray":
        if len(self.sizes) > 1:
            raise ValueError(
                f"X has the sample dimensions {list(self.sizes)}. Give {name} as a DataArray "
                "along them."
            )
        if not is_data_array(data):
            data = data_array(data if is_lazy(data) else np.asarray(data))
        return data.rename({data.dims[0]: next(iter(self.sizes))})

    def chunked_values(self, arrays: "list[xr.DataArray]", row_bytes: int = 0) -> list[Any]:
        """Return the arrays' NumPy data or, if any is lazy, Dask arrays with matching chunks."""
        if all(map(is_in_memory, arrays)):
            return [array.data for array in arrays]
        largest = max(arrays, key=lambda array: (array.chunks is not None, array.size))
        n_samples = prod(self.sizes.values())
        row_bytes = max(row_bytes, sum(array.nbytes for array in arrays) // n_samples)
        chunks = {
            d: max(largest.chunksizes[d]) if largest.chunks else n for d, n in self.sizes.items()
        }
        for d in chunks:  # divide by powers of 2, so that a block usually reads one stored chunk
            n_pieces = -(-prod(chunks.values()) * row_bytes // _BLOCK_BYTES)
            chunks[d] = -(-chunks[d] // (1 << (n_pieces - 1).bit_length()))
        return [array.chunk(dict.fromkeys(array.dims, -1) | chunks).data for array in arrays]
