"""From a readout's output to predictions, and from predictions to streaming scores."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy.special import expit, softmax

from delm.data.dataset import Block
from delm.data.inputs import require_weight
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.fitting.targets import ClassTargets, LabelSets, Targets, class_codes
from delm.maths.calibration import logits
from delm.maths.moments import ColumnStatistics

_MOST_UNKNOWN_LABELS = 100


def as_scores(outputs: np.ndarray, flat: bool) -> np.ndarray:
    return outputs[:, 0] if flat else outputs


def as_winners(outputs: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return classes[_winning_codes(outputs)]


def as_label_sets(outputs: np.ndarray) -> np.ndarray:
    return (outputs > 0).astype(np.int64)


def as_probabilities(outputs: np.ndarray, curves: np.ndarray, targets: Targets) -> np.ndarray:
    if isinstance(targets, LabelSets):
        return expit(2 * logits(outputs, *curves.T)).clip(1e-15, 1 - 1e-15)
    scores = 2 * targets.of_outputs(outputs)
    Z = logits(scores - scores.mean(axis=1, keepdims=True), *curves.T)
    return softmax(Z, axis=1) if len(Z) else Z


def as_bound(outputs: np.ndarray, widths: np.ndarray) -> np.ndarray:
    return np.stack([outputs - widths, outputs + widths], axis=1)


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

    targets: Targets

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost()

    def start(self) -> Tally:
        return Tally()

    def fold(self, state: Tally, block: Block) -> None:
        w, unknown = block.weights_or_ones(), set()
        if isinstance(self.targets, ClassTargets):
            codes = class_codes(self.targets.classes, block.y)
            is_right, unknown = _winning_codes(block.X) == codes, set(block.y[codes < 0].tolist())
        else:
            is_right = (as_label_sets(block.X) == block.y).all(axis=1)
        state.merge(Tally(w.sum(), w[is_right].sum(), unknown))


@dataclass(frozen=True)
class Confusions(Reduction[Counter[tuple[int, int]]]):
    """Counts each pair of an actual and a predicted class's code. Unknown labels are left out."""

    classes: np.ndarray

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost()

    def start(self) -> Counter[tuple[int, int]]:
        return Counter()

    def fold(self, state: Counter[tuple[int, int]], block: Block) -> None:
        actual = class_codes(self.classes, block.y)
        predicted = _winning_codes(block.X)[actual >= 0]
        state.update(zip(actual[actual >= 0].tolist(), predicted.tolist(), strict=True))

    def merge(self, state: Counter[tuple[int, int]], other: Counter[tuple[int, int]]) -> None:
        state.update(other)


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
    return {"r2": mean_r2(mse, variance), "rmse": float(np.sqrt(mse).mean())}


def mean_r2(errors: np.ndarray, variances: np.ndarray) -> float:
    return float(1 - np.divide(errors, variances, out=np.sign(errors), where=variances > 0).mean())
