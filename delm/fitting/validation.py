"""Judging training by held-out rows, and warning when it stops short."""

import warnings
from dataclasses import dataclass

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.fitting.targets import Targets
from delm.maths.devices import Portable
from delm.maths.moments import ColumnStatistics


def warn_unconverged(message: str) -> None:
    from sklearn.exceptions import ConvergenceWarning  # which workers need not import

    warnings.warn(message, ConvergenceWarning, stacklevel=3)


def held_out_losses(
    engine: Engine, features: Dataset, coefs: np.ndarray, intercepts: np.ndarray, targets: Targets
) -> np.ndarray:
    """The mean loss of k readouts, given as (k, n_features, n_targets) and (k, n_targets)."""
    reduction = Losses(np.hstack(list(coefs), dtype=features.dtype), intercepts, targets)
    losses = engine.reduce(features, reduction, None)
    if losses.weight == 0:
        raise ValueError("No label of y_val occurs in y. Check that they are spelled alike.")
    return losses.mean.reshape(len(coefs), -1).min(axis=1)


@dataclass(frozen=True, eq=False)
class Losses(Reduction[ColumnStatistics], Portable):
    """Statistics of `targets.losses`, for readouts whose coefficients stand side by side."""

    coef: np.ndarray
    intercepts: np.ndarray
    targets: Targets

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(
            work_bytes=self.coef.nbytes,
            row_bytes=(48 * self.intercepts.shape[1] + 24 * self.targets.n_losses)
            * len(self.intercepts),
            row_flops=2 * self.coef.size,
        )

    def start(self) -> ColumnStatistics:
        return ColumnStatistics(self.intercepts.shape[0] * self.targets.n_losses, self.device)

    def fold(self, state: ColumnStatistics, block: Block) -> None:
        reshape = self.device.xp.reshape
        scores = reshape(block.X @ self.coef, (-1, *self.intercepts.shape)) + self.intercepts
        state.add(reshape(self.targets.losses(scores, block.y), (len(block), -1)), block.weights)
