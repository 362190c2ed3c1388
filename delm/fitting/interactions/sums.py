"""Summing the residuals of all the rows by cell, in one pass and in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from delm.data.dataset import Block
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.fitting.targets import RealTargets, Targets
from delm.layers import Effect, Layer
from delm.losses import Loss, Tweedie
from delm.maths.hashing import row_keys
from delm.maths.workspace import slices

_FLOAT64 = np.dtype(np.float64)
# A real target's residual counts for at most so many standard deviations. That of a count is not
# limited, since a single event may lie further out.
_WIDEST_RESIDUAL = 4
# An effect keeps its commonest cells: this many times those of the sample, within so many values.
_CELLS_PER_SAMPLED, _MOST_VALUES = 16, 2**20
_TILE_ROWS, _TILE_VALUES, _MOST_PIECES = 8192, 2**18, 16


@dataclass(frozen=True, eq=False)
class Residuals:
    """The gradient and the curvature of the loss, for rows whose X is the model's input.

    Attributes
    ----------
    keys, scores
        Some rows' hashes in ascending order, and their scores, which the model need not give.
        Those of the validation rows are out of fold.
    limit, mean
        The bound on a gradient over the root of its curvature, and the effect of a constant.
    """

    targets: Targets
    loss: Loss
    model: Layer
    keys: np.ndarray
    scores: np.ndarray
    limit: float = np.inf
    mean: np.ndarray | float = 0.0

    def knowing(self, raw: np.ndarray, scores: np.ndarray) -> Self:
        """Add the scores of some encoded rows, unless they are known already."""
        keys, firsts = np.unique(np.r_[self.keys, row_keys(raw)], return_index=True)
        return replace(self, keys=keys, scores=np.vstack([self.scores, scores])[firsts])

    def suited_to(self, sample: Block) -> Self:
        """Take the loss's scale, the limit and the mean from a sample, whose scores are its X."""
        errors = sample.X - self.targets.matrix(sample.y, _FLOAT64)
        loss = self.loss.suited_to(errors, sample.weights)
        suited = replace(self.knowing(sample.raw, sample.X), loss=loss)
        if isinstance(self.targets, RealTargets) and not isinstance(loss, Tweedie):
            g, h = suited.of(replace(sample, weights=None))
            squares = np.average(np.square(g).mean(axis=1) / h, weights=sample.weights)
            suited = replace(suited, limit=_WIDEST_RESIDUAL * np.sqrt(squares))
        g, h = suited.of(sample)
        return replace(suited, mean=g.sum(axis=0) / h.sum())

    def __call__(self, block: Block) -> Block:
        """As a step, replace X by the scores."""
        keys = row_keys(block.raw)
        places = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        scores, unknown = self.scores[places], np.flatnonzero(self.keys[places] != keys)
        for rows in slices(len(unknown), max(128, _TILE_VALUES // self.model.widest)):
            scores[unknown[rows]] = self.model(block.X[unknown[rows]])
        return replace(block, X=scores)

    def of(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Give the weighted gradients and curvatures of rows whose X is their scores."""
        scores, T = block.X, self.targets.matrix(block.y, _FLOAT64)
        h = np.maximum(self.loss.curvature(scores, T), 1e-30)[:, None]
        g = self.loss.gradient(scores, T).clip(-self.limit * np.sqrt(h), self.limit * np.sqrt(h))
        weights = block.weights_or_ones()
        return (g - h * self.mean) * weights[:, None], h[:, 0] * weights


@dataclass
class CellSums:
    """Pieces of a table with a line for each cell: its values, then its rows, Σh and Σg.

    Beyond `most` cells, only the commonest are kept.
    """

    n_columns: int
    most: int
    pieces: list[np.ndarray]

    def add(self, *pieces: np.ndarray) -> None:
        self.pieces += pieces
        if len(self.pieces) > _MOST_PIECES or sum(map(len, self.pieces)) > 2 * self.most:
            self.table()

    def table(self) -> np.ndarray:
        lines, n = np.concatenate(self.pieces), self.n_columns
        order = np.argsort(keys := row_keys(lines[:, :n]), kind="stable")
        lines, firsts = lines[order], np.unique(keys[order], return_index=True)[1]
        lines = np.hstack([lines[firsts, :n], np.add.reduceat(lines[:, n:], firsts)])
        self.pieces = [lines[np.argsort(-lines[:, n], kind="stable")[: self.most]]]
        return self.pieces[0]


@dataclass(frozen=True, eq=False)
class SumByCell(Reduction[list[CellSums]]):
    """Sums the residuals by the cells of each effect, of which the sample had `n_sampled`."""

    residuals: Residuals
    effects: Sequence[Effect]
    n_sampled: Sequence[int]

    def _sizes(self) -> list[tuple[int, int]]:
        """Give the most lines of each effect's table, and their width."""
        widths = [len(effect.shifts) + 2 + effect.shape[1] for effect in self.effects]
        pairs = zip(self.n_sampled, widths, strict=True)
        return [(min(_CELLS_PER_SAMPLED * n, max(1000, _MOST_VALUES // w)), w) for n, w in pairs]

    def cost(self, width: int, itemsize: int) -> Cost:
        sizes = self._sizes()
        tables = [16 * n_lines * n_values for n_lines, n_values in sizes]
        row_bytes = 8 * self.effects[0].shape[0] + sum(32 * n_values for _, n_values in sizes)
        work_bytes = 3 * max(tables) + 24 * _TILE_VALUES + self.residuals.scores.nbytes
        row_flops = self.residuals.model.flops + 2000 * len(sizes)
        return Cost(sum(tables), work_bytes, row_bytes, row_flops, _TILE_ROWS)

    def start(self) -> list[CellSums]:
        return [
            CellSums(len(effect.shifts), n_lines, [np.empty((0, n_values))])
            for effect, (n_lines, n_values) in zip(self.effects, self._sizes(), strict=True)
        ]

    def fold(self, state: list[CellSums], block: Block) -> None:
        g, h = self.residuals.of(self.residuals(block))
        for sums, effect in zip(state, self.effects, strict=True):
            sums.add(np.column_stack([effect.cells_of(block.raw), np.ones(len(h)), h, g]))

    def merge(self, state: list[CellSums], other: list[CellSums]) -> None:
        for sums, more in zip(state, other, strict=True):
            sums.add(*more.pieces)
