"""Streaming classification and regression metrics, as reductions over a model's outputs."""

import reprlib
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.special import logit, xlogy

from delm.data.dataset import Block
from delm.data.inputs import require_weight
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.evaluation.scores import as_label_sets, mean_r2, predicted_codes
from delm.fitting.labels import class_codes
from delm.fitting.targets import ClassTargets, LabelSets, log_losses
from delm.input_types import Json
from delm.losses import Quantile, Tweedie
from delm.maths.histograms import Histogram
from delm.maths.intervals import Bounds
from delm.maths.moments import ColumnStatistics

_MOST_UNKNOWN_LABELS = 100
# The histogram bins for each class's probabilities, and the most for all the classes together.
_BINS, _ALL_BINS = 2**15, 2**21
# A class that is never predicted causes a warning only if it has at least this many rows.
_FEWEST_MISSED = 3
_EPSILON = np.finfo(np.float64).eps


@dataclass
class ClassificationTotals:
    """The weighted sums over the rows from which a classifier's metrics are computed.

    Attributes
    ----------
    counts
        Of shape (4, n_classes): the weights of the actual, the predicted and the correctly
        predicted rows of each class, and its number of actual rows.
    rankings
        For each class, histograms of its predicted log odds over its own rows and over the others.
    unknown
        The counts of labels that the model never saw.
    """

    classes: np.ndarray
    is_multilabel: bool
    counts: np.ndarray
    rankings: list[Histogram]
    weight: float = 0.0
    correct: float = 0.0
    log_loss: float = 0.0
    unknown: Counter[Any] = field(default_factory=Counter)

    def merge(self, other: Self) -> None:
        self.counts += other.counts
        self.weight += other.weight
        self.correct += other.correct
        self.log_loss += other.log_loss
        if len(self.unknown) < _MOST_UNKNOWN_LABELS:
            self.unknown.update(other.unknown)
        for ranking, more in zip(self.rankings, other.rankings, strict=True):
            ranking.merge(more)

    def warn(self) -> None:
        """Warn of labels that the model never saw, and of classes that it never predicts."""
        if self.unknown:
            warnings.warn(
                "y holds labels that the model never saw, which count as errors: "
                f"{reprlib.repr(sorted(self.unknown))}.",
                stacklevel=4,
            )
        _, predicted, _, n_rows = self.counts
        if missed := self.classes[(predicted == 0) & (n_rows >= _FEWEST_MISSED)].tolist():
            weights = "sample_weight" if self.is_multilabel else "class_weight='balanced'"
            warnings.warn(
                f"The model never predicts {reprlib.repr(missed)}, though y has such rows, so its "
                f"accuracy is misleading. Fit with {weights}, or put your own threshold on "
                "predict_proba.",
                stacklevel=4,
            )

    def metrics(self) -> Json:
        require_weight(self.weight)
        actual, predicted, hits, _ = self.counts
        figures = {
            "precision": _ratio(hits, predicted),
            "recall": _ratio(hits, actual),
            "f1": _ratio(2 * hits, actual + predicted),
            "support": actual,
        }
        if self.is_multilabel:
            specificity = _ratio(self.weight - actual - predicted + hits, self.weight - actual)
            balanced = np.mean(figures["recall"] + specificity) / 2
            f1 = figures["f1"].mean()
        else:  # over the labels that occur, as in scikit-learn
            balanced = figures["recall"].sum() / (np.count_nonzero(actual) + len(self.unknown))
            f1 = figures["f1"].sum() / (np.count_nonzero(actual + predicted) + len(self.unknown))
        found = {
            "accuracy": self.correct / self.weight,
            "balanced_accuracy": balanced,
            "f1_macro": f1,
        }
        if self.rankings:
            known = self.weight if self.is_multilabel else actual.sum()
            found["log_loss"] = self.log_loss / known if known else np.nan
            figures["roc_auc"], figures["average_precision"] = np.transpose(
                [_ranking_scores(*self.curve(i)) for i in range(len(self.classes))]
            )
            for name in ("roc_auc", "average_precision"):
                found[name] = self._over_classes(figures[name])
        per_class = {
            label: {name: float(values[i]) for name, values in figures.items()}
            for i, label in enumerate(self.classes.tolist())
        }
        return {name: float(value) for name, value in found.items()} | {"per_class": per_class}

    def baseline(self) -> dict[str, float]:
        """Return the metrics of a model that knows only the class frequencies of these rows."""
        shares = self.counts[0] / self.weight
        if self.is_multilabel:
            entropy = -np.mean(xlogy(shares, shares) + xlogy(1 - shares, 1 - shares))
            found = {"balanced_accuracy": 0.5, "log_loss": entropy}
        else:
            most = shares.max()
            n_classes = int(np.count_nonzero(shares)) or 1
            found = {
                "accuracy": most,
                "balanced_accuracy": 1 / n_classes,
                "f1_macro": 2 * most / (1 + most) / n_classes,
                "log_loss": -xlogy(shares, shares).sum(),
            }
        precision = self._over_classes(np.where(shares > 0, shares, np.nan))
        return {
            k: float(v)
            for k, v in (found | {"roc_auc": 0.5, "average_precision": precision}).items()
        }

    def curve(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a class's cumulative true and false positives, from the highest threshold down."""
        tps, fps = self.rankings[index].bins()[1][::-1].cumsum(axis=0).T
        return tps, fps

    @property
    def is_binary(self) -> bool:
        return len(self.classes) == 2 and not self.is_multilabel

    def _over_classes(self, values: np.ndarray) -> float:
        """Reduce a per-class metric to the second of two classes, or to the mean without NaN."""
        known = values[1:] if self.is_binary else values[~np.isnan(values)]
        return float(known.mean()) if len(known) else np.nan


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.zeros_like(above), where=below > 0)


def _ranking_scores(tps: np.ndarray, fps: np.ndarray) -> tuple[float, float]:
    """Return the ROC AUC and the average precision, from cumulative true and false positives."""
    if not tps[-1]:
        return np.nan, np.nan
    area = np.trapezoid(np.r_[0, tps], np.r_[0, fps]) / (tps[-1] * fps[-1] or np.nan)
    return float(area), np.diff(tps, prepend=0) @ (tps / (tps + fps)) / tps[-1]


@dataclass(frozen=True)
class ClassificationSums(Reduction[ClassificationTotals]):
    """Accumulates `ClassificationTotals` over blocks whose X is a classifier's raw scores.

    Without `probabilities`, it skips the log loss and the ranking metrics.
    """

    targets: ClassTargets | LabelSets
    probabilities: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def _n_bins(self) -> int:
        return min(_BINS, _ALL_BINS // self.targets.width) if self.probabilities else 0

    def cost(self, width: int, itemsize: int) -> Cost:
        n_classes = self.targets.width
        row_flops = 5000 * n_classes * bool(self.probabilities)
        tile_rows = max(64, min(4096, 2**20 // n_classes))
        return Cost(72 * self._n_bins * n_classes, 0, 64 * n_classes, row_flops, tile_rows)

    def start(self) -> ClassificationTotals:
        classes, size = self.targets.classes, self._n_bins
        rankings = [Histogram(size, 2) for _ in classes] if size else []
        return ClassificationTotals(
            classes, isinstance(self.targets, LabelSets), np.zeros((4, len(classes))), rankings
        )

    def accumulate(self, state: ClassificationTotals, block: Block) -> None:
        w, each = block.weights_or_ones(), np.arange(self.targets.width)
        if state.is_multilabel:
            actual, predicted = block.y > 0, as_label_sets(block.X) > 0
        else:
            codes = class_codes(state.classes, block.y)
            actual = codes[:, None] == each
            predicted = predicted_codes(block.X)[:, None] == each
            if len(state.unknown) < _MOST_UNKNOWN_LABELS:
                state.unknown.update(block.y[codes < 0].tolist())
        state.weight += w.sum()
        state.correct += w[(actual == predicted).all(axis=1)].sum()
        state.counts += [w @ actual, w @ predicted, w @ (actual & predicted), actual.sum(axis=0)]
        if self.probabilities is None:
            return
        P = self.probabilities(block.X)
        state.log_loss += w @ log_losses(P, actual, state.is_multilabel)
        scores = logit(P.clip(1e-300, 1 - _EPSILON / 2))
        for ranking, own, is_own in zip(state.rankings, scores.T, actual.T, strict=True):
            ranking.add(own.copy(), np.column_stack([w * is_own, w * ~is_own]))


class RegressionTotals(ColumnStatistics):
    """Means and variances of y, the errors, the absolute errors and any intervals' coverage."""

    def __init__(self, n_targets: int, has_bounds: bool) -> None:
        super().__init__((3 + has_bounds) * n_targets)
        self._n_targets = n_targets

    def metrics(self) -> Json:
        """Return the metrics, each averaged over the targets as in scikit-learn."""
        require_weight(self.weight)
        _, bias, size, *covered = self.mean.reshape(-1, self._n_targets)
        variance, error_variance, *_ = self.variance.reshape(-1, self._n_targets)
        mse = error_variance + bias**2
        found = {"r2": mean_r2(mse, variance), "rmse": np.sqrt(mse).mean(), "mae": size.mean()}
        found |= {"coverage": np.mean(covered)} if covered else {}
        return {name: float(value) for name, value in found.items()}

    def baseline(self) -> dict[str, float]:
        """Return the metrics of a model that always predicts the mean of these rows."""
        return {"r2": 0.0, "rmse": float(np.sqrt(self.variance[: self._n_targets]).mean())}


@dataclass(frozen=True)
class Residuals(Reduction[RegressionTotals]):
    """Accumulates `RegressionTotals` over blocks whose X is a regressor's predictions.

    With `bounds`, X has further columns: the hidden activations that set the intervals' widths.
    """

    n_targets: int
    bounds: Bounds | None = None

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(row_bytes=128 * width)

    def start(self) -> RegressionTotals:
        return RegressionTotals(self.n_targets, self.bounds is not None)

    def accumulate(self, state: RegressionTotals, block: Block) -> None:
        errors = block.X[:, : self.n_targets] - block.y
        columns = [block.y, errors, np.abs(errors)]
        if self.bounds is not None:
            lower, upper = self.bounds(block.X).swapaxes(0, 1)
            columns.append((lower <= block.y) & (block.y <= upper))
        state.add(np.hstack(columns), block.weights)


@dataclass(frozen=True, eq=False)
class OwnLosses(Reduction[ColumnStatistics]):
    """Averages the deviance or pinball loss of the predictions in X, and of a constant."""

    loss: Tweedie | Quantile
    constant: np.ndarray

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(row_bytes=100)

    def start(self) -> ColumnStatistics:
        return ColumnStatistics(2)

    def accumulate(self, state: ColumnStatistics, block: Block) -> None:
        both = block.X, np.full_like(block.X, self.constant)
        values = [own_loss_values(self.loss, each, block.y) for each in both]
        state.add(np.transpose(values), block.weights)


def own_loss_values(loss: Tweedie | Quantile, predicted: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return each row's Tweedie deviance or pinball loss."""
    if isinstance(loss, Quantile):
        return np.asarray(replace(loss, smoothing=0).values(predicted, y) / len(loss.levels))
    if (y < 0).any() or (loss.power >= 2 and not y.all()):
        raise ValueError(f"y holds {y.min():g}, which loss={loss.name!r} cannot score.")
    return np.asarray(2 * loss.values(np.log(predicted), y))
