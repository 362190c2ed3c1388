"""Finding the samples and the features in xarray's objects.

The dimensions that y shares with X are the samples. X's other dimensions and its variables are the
features.
"""

import re
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import product
from math import prod
from typing import Any, Self

import numpy as np

from delm.compat import is_in_memory
from delm.data.axis_names import in_feature_order
from delm.data.columns import READ_BYTES
from delm.data.coordinates import along, as_layer, bounds_of, declared_gaps, with_gaps
from delm.data.kinds import is_data_array, is_dataset, is_lazy

_BLOCK_BYTES = 8 * READ_BYTES
# xarray's names for dimensions that were given none, which two arrays share by accident.
_UNNAMED = re.compile(r"dim_[1-9]\d*")


@dataclass(frozen=True)
class Grid:
    """Which parts of an xarray object are a model's features.

    Attributes
    ----------
    variables
        For each, or under None for a DataArray: its feature dimensions, each with its coordinate or
        else its size.
    skips_gaps
        Whether a sample with a NaN feature is left out, where there are several sample dimensions.
    """

    variables: dict[Any, dict[Any, list[Any] | int]]
    skips_gaps: bool = True

    @classmethod
    def of(cls, X: Any, y: Any, skips_gaps: bool) -> Self | None:
        """None unless X is one of xarray's, and it is clear which dimensions are samples."""
        if not (is_dataset(X) or (is_data_array(X) and X.ndim > 1)):
            return None
        arrays = (
            dict(X.drop_vars(bounds_of(X), errors="ignore").data_vars)
            if is_dataset(X)
            else {None: X}
        )
        if is_data_array(y):
            y = as_layer(y)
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

    def stored(self) -> dict[str, Any]:
        return {"variables": self.variables, "skips_gaps": self.skips_gaps}

    @property
    def columns(self) -> list[Any]:
        """Name each feature by its variable and its coordinates."""
        names = []
        for name, axes in self.variables.items():
            entries = (range(each) if isinstance(each, int) else each for each in axes.values())
            for place in product(*entries):
                inside = ", ".join(map(str, place))
                names.append(
                    f"{name}[{inside}]" if place and name is not None else inside or str(name)
                )
        return names

    def arranged(self, X: Any) -> "Samples | None":
        """Find these features in X. None if it is to be read as a plain array."""
        if None in self.variables and is_dataset(X) and len(X.data_vars) == 1:
            (X,) = X.data_vars.values()
        if None in self.variables and not is_dataset(X):
            if not is_data_array(X) or not self.variables[None].keys() < set(X.dims):
                return None
            arrays = {None: X}
        elif not is_dataset(X):
            return None
        elif lacking := [name for name in self.variables if name not in X.data_vars]:
            what = "one DataArray" if lacking == [None] else f"the variables {lacking}"
            raise ValueError(
                f"The model takes {what}, but X has {list(X.data_vars)}. Select or rename."
            )
        else:
            arrays = {name: X[name] for name in self.variables}
        sizes: dict[Any, int] = {}
        for name, array in sorted(arrays.items(), key=lambda item: -item[1].ndim):
            sizes |= {d: n for d, n in array.sizes.items() if d not in self.variables[name]}
        return Samples(self, arrays, sizes)


def coordinate_of(array: Any, dimension: Any) -> list[Any] | int:
    index = array.indexes.get(dimension)
    is_usable = index is not None and index.is_unique and index.dtype.kind in "iufOUMm"
    values = index.tolist() if is_usable else []
    is_plain = values and all(
        isinstance(value, str | int | float | date | timedelta) for value in values
    )
    return values if is_plain else int(array.sizes[dimension])


def _matched(array: Any, dimension: Any, wanted: list[Any] | int) -> Any:
    """Put a feature dimension in the order of `fit`."""
    if dimension not in array.dims:
        raise ValueError(f"{array.name} lacks the dimension {dimension!r}, which it had at fit.")
    found = coordinate_of(array, dimension)
    if isinstance(wanted, list) and isinstance(found, list):
        array = in_feature_order(array, dimension, wanted)
    if array.sizes[dimension] != (size := wanted if isinstance(wanted, int) else len(wanted)):
        raise ValueError(
            f"X has {array.sizes[dimension]} features along {dimension!r}, but the model is "
            f"expecting {size}. Select those that it was fitted on."
        )
    return array


@dataclass(frozen=True)
class Samples:
    """A grid's variables, and the `sizes` of their sample dimensions."""

    grid: Grid
    arrays: dict[Any, Any]
    sizes: dict[Any, int]

    @property
    def is_plain(self) -> bool:
        """Whether it is an array along one dimension, whose output is a plain array too."""
        return None in self.arrays and len(self.sizes) == 1

    @property
    def features(self) -> list[Any]:
        return [self._spread(self._in_order(name)) for name in self.arrays]

    def _in_order(self, name: Any) -> Any:
        array = with_gaps(self.arrays[name])
        for dimension, wanted in self.grid.variables[name].items():
            array = _matched(array, dimension, wanted)
        return array.transpose(..., *self.grid.variables[name])

    def _spread(self, array: Any) -> Any:
        """Give an array every sample dimension, first."""
        lacking = {d: n for d, n in self.sizes.items() if d not in array.dims}
        if lacking and not is_in_memory(array):
            array = array.chunk()
        return (array.expand_dims(lacking) if lacking else array).transpose(*self.sizes, ...)

    @property
    def coordinates(self) -> dict[Any, Any]:
        every = (item for array in self.arrays.values() for item in array.coords.items())
        return {name: each.variable for name, each in every if set(each.dims) <= self.sizes.keys()}

    @classmethod
    def along_rows(cls, X: Any) -> Self:
        """Take a DataArray's first dimension as its samples."""
        return cls(
            Grid({None: {d: X.sizes[d] for d in X.dims[1:]}}), {None: X}, {X.dims[0]: len(X)}
        )

    def beside(self, parts: dict[str, Any]) -> dict[str, Any]:
        """Line up y, the weights and the like with the samples. Only y may lack some of them."""
        first = next(iter(self.arrays.values()))
        every = (item for array in self.arrays.values() for item in array.indexes.items())
        indexes = {name: index for name, index in every if name in self.sizes}
        results = {}
        unlabelled: dict[Any, Any] = {}
        for name, data in parts.items():
            if not is_data_array(data):
                results[name] = self._by_position(type(first), data, name)
                continue
            data = with_gaps(data if "band" in self.sizes else as_layer(data))
            data, lacking = along(data, indexes, name)
            unlabelled = lacking if name == "y" else unlabelled
            for dimension, is_lacking in lacking.items():
                if (is_lacking > unlabelled.get(dimension, False)).any():
                    raise ValueError(
                        f"{name} lacks some of the coordinates of X along {dimension!r}. Give it "
                        "the same, as with .reindex_like(X, fill_value=0)."
                    )
            if not self.sizes.keys() & data.dims:
                data = self._by_position(type(first), data, name)
            has_gaps = name == "sample_weight" and (lacking or declared_gaps(parts[name]))
            results[name] = data.fillna(0) if has_gaps else data
        for name, data in results.items():
            if any(data.sizes.get(d, n) != n for d, n in self.sizes.items()):
                raise ValueError(
                    f"Found inconsistent numbers of samples: X has {self.sizes}, and {name} has "
                    f"{dict(data.sizes)}."
                )
        return {name: self._spread(data) for name, data in results.items()}

    def _by_position(self, data_array: Any, data: Any, name: str) -> Any:
        if len(self.sizes) > 1:
            raise ValueError(
                f"X has the sample dimensions {list(self.sizes)}. Give {name} as a DataArray "
                "along them."
            )
        if not is_data_array(data):
            data = data_array(data if is_lazy(data) else np.asarray(data))
        return data.rename({data.dims[0]: next(iter(self.sizes))})

    def blocked(self, arrays: list[Any], row_bytes: int = 0) -> list[Any]:
        """Give the arrays' values, in the same blocks of whole samples if any is lazy."""
        if all(map(is_in_memory, arrays)):
            return [array.data for array in arrays]
        largest = max(arrays, key=lambda array: (array.chunks is not None, array.size))
        row_bytes = max(
            row_bytes, sum(array.nbytes for array in arrays) // prod(self.sizes.values())
        )
        chunks = {
            d: max(largest.chunksizes[d]) if largest.chunks else n for d, n in self.sizes.items()
        }
        for d in chunks:  # by whole fractions, so that each block reads one chunk where it can
            n_pieces = -(-prod(chunks.values()) * row_bytes // _BLOCK_BYTES)
            chunks[d] = -(-chunks[d] // (1 << (n_pieces - 1).bit_length()))
        return [array.chunk(dict.fromkeys(array.dims, -1) | chunks).data for array in arrays]
