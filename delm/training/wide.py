"""The moments of a layer so wide that HᵀH must stay on the workers, in tiles."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from delm.engine.calls import Call
from delm.engine.dataset import Block, Dataset
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.engine.tiles import TiledSymmetric, Tiling
from delm.layers import Chain, Layer
from delm.layers.base import NumPyLayer
from delm.maths.moments import Moments
from delm.maths.workspace import product
from delm.training.reductions import Gram
from delm.training.targets import Targets


@dataclass(frozen=True, eq=False)
class _Columns(NumPyLayer):
    """Part of the output of a layer that can only compute all of it."""

    layer: Layer
    band: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.layer.shape[0], self.band.stop - self.band.start

    @property
    def dtype(self) -> np.dtype:
        return self.layer.dtype

    @property
    def flops(self) -> int:
        return self.layer.flops

    def __call__(self, X: np.ndarray) -> np.ndarray:
        pieces = np.array_split(X, -(-self.layer.shape[1] // self.shape[1]))
        return np.concatenate([self.layer(rows)[:, self.band].copy() for rows in pieces])


def _part(layer: Layer, band: slice) -> Layer:
    try:
        return layer.of_units(np.arange(band.start, band.stop))
    except ValueError:
        return _Columns(layer, band)


@dataclass(frozen=True, eq=False)
class Cross(Reduction[np.ndarray]):
    """The product of two layers' outputs, each centred on its known mean."""

    layers: tuple[Layer, Layer]
    means: tuple[np.ndarray, np.ndarray]

    def cost(self, width: int, itemsize: int) -> Cost:
        height, length = map(len, self.means)
        flops, itemsize = sum(layer.flops for layer in self.layers), self.layers[0].dtype.itemsize
        return Cost(
            state_bytes=8 * height * length,
            work_bytes=itemsize * (height * length + width * (height + length)),
            row_bytes=itemsize * (height + length),
            row_flops=flops + 2 * height * length,
            tile_rows=4096,
        )

    def start(self) -> np.ndarray:
        return np.zeros(tuple(map(len, self.means)))

    def fold(self, state: np.ndarray, block: Block) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # the solver notices, and says why
            left, right = (layer(block.X) for layer in self.layers)
            left -= self.means[0].astype(left.dtype)
            right -= self.means[1].astype(right.dtype)
            if block.weights is not None:
                left *= block.weights.astype(left.dtype)[:, None]
            state += product("sum", left.T, right)

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        state += other


def tiled_moments_of(
    engine: Engine, rows: Dataset, layers: Chain, targets: Targets, label: str | None
) -> Moments:
    """A pass for each tile. Those on the diagonal come first, since they also give the means."""
    rows, tiling = rows.then(*layers[:-1]), Tiling(engine, layers[-1].shape[1])
    parts = [_part(layers[-1], band) for band in tiling.bands]

    def passes(reductions: dict[tuple[int, int], Any], what: str) -> dict[tuple[int, int], Call]:
        placed = [(reduction, tiling.owners[place]) for place, reduction in reductions.items()]
        kept = engine.reduce_each(rows, placed, label and f"{label} ({what})")
        return dict(zip(reductions, kept, strict=True))

    grams = {(i, i): Gram(rows.width, part, targets) for i, part in enumerate(parts)}
    corners = passes(grams, "diagonal tiles")
    sums = engine.executor.run([_after(c, _all_but_hh) for c in corners.values()])
    tiles = {place: _after(corner, _dense_hh) for place, corner in corners.items()}
    engine.executor.keep(list(tiles.values()))
    for corner in corners.values():
        corner.kept = None

    means = [each["h_mean"] for each in sums]
    pairs = [(i, j) for i, j in tiling.owners if i < j]
    crosses = {(i, j): Cross((parts[i], parts[j]), (means[i], means[j])) for i, j in pairs}
    tiles |= passes(crosses, "other tiles")

    moments = Moments(0, targets.width)
    vars(moments).update(
        sums[0],
        h_mean=np.concatenate(means),
        ht=np.concatenate([each["ht"] for each in sums]),
        hh=TiledSymmetric(engine, tiling.bands, tiles),
    )
    return moments


def _after(call: Call, function: Any) -> Call:
    return Call(function, [call], "tile", call.lane)


def _all_but_hh(moments: Moments) -> dict[str, Any]:
    return {name: value for name, value in vars(moments).items() if name != "hh"}


def _dense_hh(moments: Moments) -> np.ndarray:
    return moments.hh.dense()
