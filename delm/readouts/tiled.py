"""The direct solver for a layer so wide that HᵀH must stay on the workers.

The hidden units are cut into bands, and a tile is the square block of HᵀH for one pair of bands.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from delm.data.dataset import Dataset
from delm.engine.calls import Call
from delm.engine.passes import Engine
from delm.engine.plan import Cost
from delm.engine.tiles import Place, TiledSymmetric, Tiles, Tiling
from delm.fitting.forecast import Work
from delm.fitting.reductions import Gram
from delm.fitting.targets import Targets
from delm.input_types import Json
from delm.layers import Chain, Layer
from delm.maths.devices import HOST, Array, Device, Portable
from delm.maths.moments import Moments
from delm.maths.symmetric import MOST_SUMMED_ROWS
from delm.maths.workspace import product, slices
from delm.readouts.base import RidgeSettings
from delm.readouts.exact import Direct

_WHOLE_VALUES = 2**22  # the most values of a layer's full output that `_Columns` computes at once


@dataclass(frozen=True, eq=False)
class _Columns(Layer):
    """A layer that selects `units` from the output of a layer that cannot compute only a part."""

    layer: Layer
    units: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.layer.shape[0], self.units.shape[0]

    @property
    def dtype(self) -> np.dtype:
        return self.layer.dtype

    @property
    def flops(self) -> int:
        return self.layer.flops

    def __call__(self, X: Array) -> Array:
        out = self.device.empty((X.shape[0], self.shape[1]), self.dtype)
        for rows in slices(X.shape[0], max(1, _WHOLE_VALUES // self.layer.shape[1])):
            whole = self.device.put(self.layer(self.layer.device.put(X[rows, :])))
            out[rows, :] = self.device.xp.take(whole, self.units, axis=1)
        return out


class _SomeTiles(Portable):
    """A stand-in for the HᵀH in `Moments` that accumulates only the tiles for `pairs` of bands."""

    def __init__(self, pairs: list[tuple[slice, slice]], device: Device) -> None:
        self.pairs, self.device = pairs, device
        self.tiles = [device.zeros((a.stop - a.start, b.stop - b.start)) for a, b in pairs]

    def add_product(self, H: Array) -> None:
        for rows in slices(H.shape[0], MOST_SUMMED_ROWS):
            for (a, b), tile in zip(self.pairs, self.tiles, strict=True):
                self.device.into(tile, "add", tile, product("sum", H[rows, a].T, H[rows, b]))

    def __iadd__(self, other: Self) -> Self:
        for tile, more in zip(self.tiles, other.tiles, strict=True):
            tile += more
        return self


@dataclass(frozen=True)
class GramTiles(Gram):
    """A `Gram` reduction that accumulates only the tiles of HᵀH for `pairs` of unit ranges."""

    pairs: list[tuple[slice, slice]]

    def cost(self, width: int, itemsize: int) -> Cost:
        (n_units, n_targets), itemsize = self._shape, self.layer.dtype.itemsize
        sizes = [(a.stop - a.start) * (b.stop - b.start) for a, b in self.pairs]
        return Cost(
            state_bytes=8 * (sum(sizes) + n_units * n_targets),
            work_bytes=itemsize * (max(sizes) + width * n_units),
            row_bytes=itemsize * (n_units + width) + 24 * n_targets,
            row_flops=self.layer.flops + 2 * sum(sizes),
            tile_rows=4096,
        )

    def start(self) -> Moments:
        return Moments(*self._shape, self.device, hh=_SomeTiles(self.pairs, self.device))

    def stored(self, state: Any) -> Json:
        return state.sums() | {"tiles": state.hh.tiles}

    def restored(self, stored: Json) -> Moments:
        hh = _SomeTiles([], HOST)
        hh.pairs, hh.tiles = self.pairs, stored["tiles"]
        return Moments.restored(stored, hh)


def _group(layer: Layer, targets: Targets, bands: list[slice], places: list[Place]) -> GramTiles:
    """Return the reduction for the tiles at `places`, computing only the units that they need."""
    used = _bands_of(places)
    units = np.r_[*(bands[i] for i in used)]
    try:
        part = layer.select_units(units)
    except ValueError:
        part = _Columns(layer, units)
    own = dict(zip(used, _side_by_side(bands, used), strict=True))
    return GramTiles(layer.shape[0], part, targets, [(own[i], own[j]) for i, j in places])


def _bands_of(places: list[Place]) -> list[int]:
    return sorted({band for place in places for band in place})


def _side_by_side(bands: list[slice], used: list[int]) -> list[slice]:
    edges = accumulate((bands[i].stop - bands[i].start for i in used), initial=0)
    return [slice(*ends) for ends in pairwise(edges)]


@dataclass(frozen=True)
class Tiled(Direct):
    """The direct solver that accumulates and factorises HᵀH in tiles on the workers."""

    tiling: Tiling

    @staticmethod
    def suits(settings: RidgeSettings) -> bool:
        """Return whether the settings can be met without the whole matrix in one process."""
        return not (settings.needs_moments or settings.penalty.may_be_zero)

    def check(self, engine: Engine, rows: Dataset) -> None:
        what = f"The direct solve for {self.problem.n_units:,} hidden units"
        engine.require(self.problem.side_bytes, what)
        engine.plan(rows, Cost())  # raises if the data's chunks are what is too large

    def works(self) -> list[Work]:
        (work,) = super().works()
        bands = self.tiling.bands
        n_inputs = self.problem.fan_in
        side = bands[0].stop
        groups = [group for wave in self.tiling.waves for group in wave]
        n_bands = sum(len(_bands_of(group)) for group in groups)
        repeated = 2 * n_inputs * side * (n_bands - len(bands))
        row_flops = work.row_flops + repeated + 2 * work.driver_flops / self.problem.n_rows
        sizes = 8 * side**2 * len(groups[0]), 4 * n_inputs * side * n_bands // len(groups)
        return [Work("Readout, in tiles", len(groups), int(row_flops / len(groups)), *sizes)]

    def gather(
        self, engine: Engine, rows: Dataset, hidden: Chain, targets: Targets, label: str | None
    ) -> Moments:
        """Accumulate the moments with one pass per group of tiles. HᵀH stays on the workers."""
        rows, n_units = rows.then(*hidden[:-1]), hidden[-1].shape[1]
        tiling, tiles = self.tiling, Tiles()
        h_mean = np.zeros(n_units)
        ht = np.zeros((n_units, targets.width))
        for k, wave in enumerate(tiling.waves, 1):
            groups: Any = [
                (_group(hidden[-1], targets, tiling.bands, places), tiling.owners[places[0]])
                for places in wave
            ]
            states = engine.reduce_each(
                rows, groups, label and f"{label} ({k} of {len(tiling.waves)})"
            )
            found = engine.executor.run([_after(state, Moments.sums) for state in states])
            for places, state, sums in zip(wave, states, found, strict=True):
                units = np.r_[*(tiling.bands[i] for i in _bands_of(places))]
                h_mean[units], ht[units] = sums["h_mean"], sums["ht"]
                tiles |= {place: _after(state, partial(_tile, i)) for i, place in enumerate(places)}
            engine.executor.keep([tiles[place] for places in wave for place in places])
            for state in states:
                state.kept = None
        hh = TiledSymmetric(engine, tiling.bands, tiles)
        return Moments.restored(sums | {"h_mean": h_mean, "ht": ht}, hh)


def _after(call: Call, function: Callable[[Moments], object]) -> Call:
    return Call(function, [call], "tile", call.lane)


def _tile(index: int, moments: Any) -> Array:
    return moments.hh.tiles[index]
