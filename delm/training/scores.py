"""From a readout's output to predictions, and from predictions to streaming scores."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from delm.engine.dataset import Block, Dataset
from delm.engine.inputs import require_weight
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.maths.moments import ColumnStatistics
from delm.training.targets import Targets, class_codes

_MOST_UNKNOWN_LABELS = 100


def as_scores(outputs: np.ndarray, flat: bool) -> np.ndarray:
    return outputs[:, 0] if flat else outputs


def as_winners(outputs: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return classes[_winning_codes(outputs)]


def _winning_codes(outputs: np.ndarray) -> np.ndarray:
    return outputs.argmax(axis=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).astype(np.intp)


@dataclass
class Tally:
    weight: float = 0.0
    correct: float = 0.0
    unknown_labels: set[Any] = field(default_factory=set)

    def merge(self, other: Self) -> None:
        self.weight += other.weight
        self.correct += other.correct
        if len(self.unknown_labels) < _MOST_UNKNOWN_LABELS:
            self.unknown_labels |= other.unknown_labels

    def accuracy(self) -> float:
        require_weight(self.weight)
        return float(self.correct / self.weight)


@dataclass(frozen=True)
class Accuracy(Reduction[Tally]):
    """For blocks whose X is a classifier's output."""

    classes: np.ndarray

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost()

    def start(self) -> Tally:
        return Tally()

    def fold(self, state: Tally, block: Block) -> None:
        codes, w = class_codes(self.classes, block.y), block.weights_or_ones()
        correct = w[_winning_codes(block.X) == codes].sum()
        state.merge(Tally(w.sum(), correct, set(block.y[codes < 0].tolist())))


@dataclass(frozen=True)
class Residuals(Reduction[ColumnStatistics]):
    """For blocks whose X is a regressor's output: statistics of y, then of the errors."""

    n_targets: int

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(row_bytes=48 * width)

    def start(self) -> ColumnStatistics:
        return ColumnStatistics(2 * self.n_targets)

    def fold(self, state: ColumnStatistics, block: Block) -> None:
        state.add(np.hstack([block.y, block.X - block.y]), block.weights)


def r2_and_rmse(residuals: ColumnStatistics) -> dict[str, float]:
    """Each averaged over the targets, as in scikit-learn."""
    require_weight(residuals.weight)
    variance, error_variance = np.split(residuals.variance, 2)
    mse = error_variance + np.split(residuals.mean, 2)[1] ** 2
    unexplained = np.divide(mse, variance, out=np.sign(mse), where=variance > 0)
    return {"r2": float(1 - unexplained.mean()), "rmse": float(np.sqrt(mse).mean())}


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
class Losses(Reduction[ColumnStatistics]):
    """Statistics of `targets.losses`, for readouts whose coefficients stand side by side."""

    coef: np.ndarray
    intercepts: np.ndarray
    targets: Targets

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(
            work_bytes=self.coef.nbytes,
            row_bytes=32 * self.intercepts.size,
            row_flops=2 * self.coef.size,
        )

    def start(self) -> ColumnStatistics:
        return ColumnStatistics(len(self.intercepts) * self.targets.n_losses)

    def fold(self, state: ColumnStatistics, block: Block) -> None:
        scores = (block.X @ self.coef).reshape(-1, *self.intercepts.shape) + self.intercepts
        state.add(self.targets.losses(scores, block.y).reshape(len(block), -1), block.weights)
