"""Sum the loss's gradients and curvatures by interaction cell, in one pass and bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from delm.data.dataset import Block
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.fitting.newton import MIN_CURVATURE
from delm.fitting.targets import RealTargets, Targets
from delm.layers import Effect, Layer
from delm.losses import Loss, Tweedie
from delm.maths.hashing import row_keys
from delm.maths.workspace import slices

_FLOAT64 = np.dtype(np.float64)
# Regression residuals are clipped at this many standard deviations. Those of counts are not
# clipped, since a single event may lie further out.
_WIDEST_RESIDUAL = 4
# To bound memory, an effect keeps only its most frequent cells: this many times the number in the
# sample, within this many stored values.
_CELLS_PER_SAMPLED, _MOST_VALUES = 16, 2**20
_TILE_ROWS, _TILE_VALUES, _MOST_PIECES = 8192, 2**18, 16


@dataclass(frozen=True, eq=False)
class Residuals:
    """Computes the gradient and curvature of the loss at a model's scores, row by row.

    Attributes
    ----------
    keys, scores
        The sorted hashes of rows whose scores are known already, and those scores, which are used
        instead of calling `model`. For validation rows they are the out-of-fold scores.
    limit, mean
        The bound on |gradient| / √curvature, and the global Σg / Σh, which is subtracted.
    """

    targets: Targets
    loss: Loss
    model: Layer
    keys: np.ndarray
    scores: np.ndarray
    limit: float = np.inf
    mean: np.ndarray | float = 0.0

    def with_known_scores(self, raw: np.ndarray, scores: np.ndarray) -> Self:
        """Return a copy that also knows the `scores` of the encoded rows `raw`. Known ones stay."""
        keys, firsts = np.unique(np.r_[self.keys, row_keys(raw)], return_index=True)
        return replace(self, keys=keys, scores=np.vstack([self.scores, scores])[firsts])

    def suited_to(self, sample: Block) -> Self:
        """Fit the loss's scale, `limit` and `mean` to a sample whose X holds its scores."""
        errors = sample.X - self.targets.matrix(sample.y, _FLOAT64)
        loss = self.loss.suited_to(errors, sample.weights)
        suited = replace(self.with_known_scores(sample.raw, sample.X), loss=loss)
        if isinstance(self.targets, RealTargets) and not isinstance(loss, Tweedie):
            g, h = suited.of(replace(sample, weights=None))
            squares = np.average(np.square(g).mean(axis=1) / h, weights=sample.weights)
            suited = replace(suited, limit=_WIDEST_RESIDUAL * np.sqrt(squares))
        g, h = suited.of(sample)
        return replace(suited, mean=g.sum(axis=0) / h.sum())

    def __call__(self, block: Block) -> Block:
        """Replace the block's X by its scores, looked up if known and otherwise from `model`."""
        keys = row_keys(block.raw)
        places = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        scores, unknown = self.scores[places], np.flatnonzero(self.keys[places] != keys)
        for rows in slices(len(unknown), max(128, _TILE_VALUES // self.model.widest)):
            scores[unknown[rows]] = self.model(block.X[unknown[rows]])
        return replace(block, X=scores)

    def of(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted gradients and curvatures of a block whose X holds its scores."""
        scores, T = block.X, self.targets.matrix(block.y, _FLOAT64)
        h = np.maximum(self.loss.curvature(scores, T), MIN_CURVATURE)[:, None]
        g = self.loss.gradient(scores, T).clip(-self.limit * np.sqrt(h), self.limit * np.sqrt(h))
        weights = block.weights_or_ones()
        return (g - h * self.mean) * weights[:, None], h[:, 0] * weights


@dataclass
class CellSums:
    """A table with one line per cell: its `n_columns` values, then its row count, Σh and Σg.

    The table is accumulated in `pieces`, and keeps only the `most` most frequent cells.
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
        keys = row_keys(lines[:, :n])
        order = np.argsort(keys, kind="stable")
        lines, firsts = lines[order], np.unique(keys[order], return_index=True)[1]
        lines = np.hstack([lines[firsts, :n], np.add.reduceat(lines[:, n:], firsts)])
        self.pieces = [lines[np.argsort(-lines[:, n], kind="stable")[: self.most]]]
        return self.pieces[0]


@dataclass(frozen=True, eq=False)
class SumByCell(Reduction[list[CellSums]]):
    """The reduction for each effect's `CellSums`. `n_sampled` counts its cells in the sample."""

    residuals: Residuals
    effects: Sequence[Effect]
    n_sampled: Sequence[int]

    def _sizes(self) -> list[tuple[int, int]]:
        """Return the maximum number of lines, and the width, of each effect's table."""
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

    def accumulate(self, state: list[CellSums], block: Block) -> None:
        g, h = self.residuals.of(self.residuals(block))
        for sums, effect in zip(state, self.effects, strict=True):
            sums.add(np.column_stack([effect.cells_of(block.raw), np.ones(len(h)), h, g]))

    def merge(self, state: list[CellSums], other: list[CellSums]) -> None:
        for sums, more in zip(state, other, strict=True):
            sums.add(*more.pieces)
