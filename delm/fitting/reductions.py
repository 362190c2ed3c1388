"""The reductions (mergeable sums over the rows) that closed-form fits use."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.engine.passes import Engine, Reduction, Resumable
from delm.engine.plan import Cost
from delm.fitting.targets import Targets
from delm.input_types import Json
from delm.layers import Chain, Layer
from delm.maths.devices import Portable, cast
from delm.maths.moments import ColumnStatistics, Moments
from delm.maths.ridge import LostPrecision
from delm.maths.symmetric import PANEL_ROWS, Symmetric
from delm.maths.workspace import temporary

Result = TypeVar("Result")
_FLOAT64 = np.dtype(np.float64)


class MomentsReduction(Resumable[Moments], Portable):
    """The base class of reductions that accumulate `Moments`: means, HᵀH and HᵀT."""

    @property
    @abstractmethod
    def _shape(self) -> tuple[int, int]:
        """The numbers of columns of the hidden activations H and of the targets T."""

    def start(self) -> Moments:
        return Moments(*self._shape, self.device)

    def stored(self, state: Moments) -> Json:
        return state.stored()

    def restored(self, stored: Json) -> Moments:
        return Moments.restored(stored)


@dataclass(frozen=True)
class Gram(MomentsReduction):
    """The reduction for HᵀH and HᵀT, where H is `layer`'s output and T the targets, or else X."""

    n_inputs: int
    layer: Layer
    targets: Targets | None

    @property
    def _shape(self) -> tuple[int, int]:
        n_units = self.layer.shape[1]
        return n_units, self.n_inputs if self.targets is None else self.targets.width

    def cost(self, width: int, itemsize: int) -> Cost:
        n_units, n_targets = self._shape
        flops = self.layer.flops
        itemsize = self.layer.dtype.itemsize
        return Cost(
            state_bytes=Symmetric.nbytes(n_units) + 8 * n_units * n_targets,
            work_bytes=itemsize * (flops // 2 + n_units * (min(n_units, PANEL_ROWS) + n_targets)),
            row_bytes=itemsize * (n_units + width) + 24 * n_targets,
            row_flops=flops + n_units * (n_units + 2 * n_targets + 100),
            tile_rows=4096,
        )

    def accumulate(self, state: Moments, block: Block) -> None:
        T = block.X if self.targets is None else self.targets.matrix(block.y, _FLOAT64)
        with np.errstate(over="ignore", invalid="ignore"):  # the solver reports any overflow
            shape = len(block), self.layer.shape[1]
            out = temporary("units", shape, self.layer.dtype, self.layer.device)
            H = self.layer.into(self.layer.device.put(block.X), out)
            state.add(self.device.put(H), T, block.weights)


@dataclass(frozen=True)
class Scatter(MomentsReduction):
    """The reduction for the mean and the scatter matrix (centred XᵀX) of X, in float64."""

    width: int

    @property
    def _shape(self) -> tuple[int, int]:
        return self.width, 0

    def cost(self, width: int, itemsize: int) -> Cost:
        work_bytes = 8 * width * min(width, PANEL_ROWS)
        return Cost(Symmetric.nbytes(width), work_bytes, 8 * width, width * (width + 100), 4096)

    def accumulate(self, state: Moments, block: Block) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            state.add(cast(block.X, _FLOAT64, copy=True), block.X[:, :0], block.weights)


def moments_of(
    engine: Engine, rows: Dataset, layers: Chain, targets: Targets | None, label: str | None
) -> Moments:
    """Accumulate HᵀH and HᵀT in one pass, where H is the output of `layers` and T the targets."""
    gram = Gram(layers[-1].shape[0], layers[-1], targets)
    return engine.reduce(rows.then(*layers[:-1]), gram, label, stays=True).for_solving()


def with_float64_retry(
    solve: Callable[[Chain], Result], layers: Chain, skips_float32: bool = False
) -> Result:
    """Call `solve(layers)`, and retry with the layers in float64 if it raises `LostPrecision`."""
    if not skips_float32:
        try:
            return solve(layers)
        except LostPrecision:
            pass  # retry outside the handler, whose traceback keeps the first matrix alive
    return solve(tuple(layer.in_float64() for layer in layers))


class Blocks(list[Block]):
    def merge(self, other: Self) -> None:
        self.extend(other)

    def joined(self) -> Block:
        """Concatenate the blocks, freeing each once it is copied, as two copies may not fit."""
        if len(self) == 1:
            return self[0]
        rest = Block.concatenate([replace(block, X=block.X[:, :0]) for block in self])
        X = np.empty((len(rest), self[0].X.shape[1]), self[0].X.dtype)
        stop = len(rest)
        while self:
            X[stop - len(self[-1]) : stop] = self[-1].X
            stop -= len(self.pop())
        self.append(replace(rest, X=X))
        return self[0]


@dataclass(frozen=True)
class Collect(Reduction[Blocks]):
    """The reduction that gathers the rows themselves on the driver, as the dual solver needs."""

    n_rows: int

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(state_bytes=self.n_rows * width * itemsize // 2)

    def start(self) -> Blocks:
        return Blocks()

    def accumulate(self, state: Blocks, block: Block) -> None:
        state.append(Block(block.X, block.y, block.weights_or_ones()))


@dataclass(frozen=True)
class Measure(Reduction[ColumnStatistics], Portable):
    """The reduction for the mean, variance, minimum and maximum of each column of X."""

    width: int

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(state_bytes=32 * width, row_bytes=8 * width, row_flops=100 * width)

    def start(self) -> ColumnStatistics:
        return ColumnStatistics(self.width, self.device)

    def accumulate(self, state: ColumnStatistics, block: Block) -> None:
        state.add(block.X, block.weights)


class PerKey(dict[int, Any]):
    def merge(self, other: dict[int, Any]) -> None:
        for key, state in other.items():
            if self.setdefault(key, state) is not state:
                self[key].merge(state)


@dataclass(frozen=True)
class ByKey(Resumable[PerKey], Portable):
    """A reduction that runs `inner` separately for each value of `Block.keys`."""

    inner: Any  # a `Portable` reduction, also `Resumable` if there is a checkpoint
    n_keys: int

    def cost(self, width: int, itemsize: int) -> Cost:
        cost: Cost = self.inner.cost(width, itemsize)
        return replace(
            cost,
            state_bytes=self.n_keys * cost.state_bytes,
            tile_rows=self.n_keys * cost.tile_rows,
        )

    def start(self) -> PerKey:
        return PerKey()

    def stored(self, state: PerKey) -> dict[int, Json]:
        return {key: self.inner.stored(each) for key, each in state.items()}

    def restored(self, stored: dict[int, Json]) -> PerKey:
        return PerKey({key: self.inner.restored(each) for key, each in stored.items()})

    def accumulate(self, state: PerKey, block: Block) -> None:
        for key in np.unique(block.keys).tolist():
            if key not in state:
                state[key] = self.inner.start()
            self.inner.accumulate(state[key], block.where(block.keys == key))
