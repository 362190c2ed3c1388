"""The matrix T that stands for the user's labels or targets while training."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit, softmax

from delm.data.dataset import Block
from delm.data.inputs import numeric_targets
from delm.fitting.labels import class_codes
from delm.layers import LogitReadout, LogReadout, QuantileReadout, Readout
from delm.losses import BinaryLogLoss, LogLoss, Loss, Quantile, SquaredError
from delm.maths.calibration import (
    USUAL_CURVE,
    Calibration,
    best_curve,
    both_sides,
    equivalent_rows,
    logit_curve,
    logits,
)
from delm.maths.devices import Array, cast, device_of, namespace
from delm.maths.intervals import interval_calibration

# Multipliers for one-hot scores before a softmax. The best for ridge is usually near 10.
_SHARPNESS = 2 ** np.arange(0, 5.1, 0.25)


@dataclass(frozen=True, eq=False)
class _UnderLoss:
    loss: Loss = field(default=SquaredError(), kw_only=True)

    def losses(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Give the losses of (n_rows, k, width) scores, in the shape (n_rows, k, n_variants).

        Of the variants, the one with the lowest mean counts.
        """
        n_rows, k, width = scores.shape
        T = self.matrix(y, scores.dtype).repeat(k, axis=0)
        return np.reshape(self.loss.values(scores.reshape(-1, width), T), (n_rows, k, 1))

    def matrix(self, y: Array, dtype: np.dtype) -> Array:
        """Give the rows of T for some encoded y."""
        return cast(y, dtype)


@dataclass(frozen=True, eq=False)
class ClassTargets(_UnderLoss):
    """One-hot rows. As a step, it turns labels into codes, which are cheap to cache."""

    classes: np.ndarray
    row_bytes = 4

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def scale(self) -> np.ndarray:
        return np.full(self.width, 2.0)

    @property
    def sharpness(self) -> np.ndarray:
        """The factors from scores to logits to try. Many classes leave each a small score."""
        return np.asarray(_SHARPNESS ** max(1, np.log(self.width) / np.log(_SHARPNESS[-1])))

    def __call__(self, block: Block) -> Block:
        codes = class_codes(self.classes, block.y)
        return replace(block, y=codes).where(codes >= 0)  # only y_val can hold other labels

    def matrix(self, codes: Array, dtype: np.dtype) -> Array:
        return cast(codes[:, None] == device_of(codes).arange(self.width), dtype)

    def losses(self, scores: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """With more than two classes, give the log loss at each sharpness of a softmax.

        That follows accuracy better than the squared error, which punishes rows that are safely
        right.
        """
        if self.width <= 2:
            return super().losses(scores, codes)
        scores = (scores - scores.max(axis=2, keepdims=True)).astype(np.float32)
        own = scores[np.arange(len(codes)), :, codes]
        losses = [np.log(np.exp(s * scores).sum(axis=2)) - s * own for s in self.sharpness.tolist()]
        return np.stack(losses, axis=2)

    def readout(self, coef: np.ndarray, intercept: np.ndarray, dtype: np.dtype) -> Readout:
        """The scores of scikit-learn's RidgeClassifier: ±1 targets, one column for two classes."""
        if self.width == 1:  # a stream whose second class has yet to come
            return Readout(np.zeros_like(coef, dtype), -np.ones(1))
        columns = slice(1, None) if self.width == 2 else slice(None)
        return Readout(
            np.ascontiguousarray(2 * coef[:, columns], dtype), 2 * intercept[columns] - 1
        )

    def of_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """The T that the readout's outputs stand for."""
        return ((both_sides(outputs[:, 0]) if self.width == 2 else outputs) + 1) / 2

    def calibration(
        self, rows: Block, units: np.ndarray, H: np.ndarray, usual: np.ndarray = USUAL_CURVE
    ) -> Calibration:
        """Calibrate on rows whose X predicts their T. Intervals also use H, of some `units`."""
        truth = self.matrix(rows.y, rows.X.dtype)
        curve = best_curve(2 * rows.X - 1, truth, rows.weights, usual)
        return {"values": curve[None], "n_rows": equivalent_rows(rows.weights)}


@dataclass(frozen=True, eq=False)
class LabelSets(_UnderLoss):
    """A column of 0 and 1 for each label, of which a row may have any number."""

    width: int

    @property
    def row_bytes(self) -> int:
        return 8 * self.width

    @property
    def classes(self) -> np.ndarray:
        return np.arange(self.width)

    @property
    def scale(self) -> np.ndarray:
        return np.full(self.width, 2.0)

    def __call__(self, block: Block) -> Block:
        return block

    def readout(self, coef: np.ndarray, intercept: np.ndarray, dtype: np.dtype) -> Readout:
        return Readout(np.ascontiguousarray(2 * coef, dtype), 2 * intercept - 1)

    def of_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs + 1) / 2

    def calibration(
        self, rows: Block, units: np.ndarray, H: np.ndarray, usual: np.ndarray = USUAL_CURVE
    ) -> Calibration:
        scores = both_sides(2 * rows.X.T - 1)
        truth = np.stack([1 - rows.y.T, rows.y.T], axis=-1)
        values = [
            best_curve(*pair, rows.weights, usual) for pair in zip(scores, truth, strict=True)
        ]
        return {"values": np.array(values), "n_rows": equivalent_rows(rows.weights)}


@dataclass(frozen=True, eq=False)
class Logits(_UnderLoss):
    """The labels of `plain`, for scores that are log odds. Two classes may share one score."""

    plain: ClassTargets | LabelSets

    @classmethod
    def of(cls, plain: ClassTargets | LabelSets) -> Self:
        is_binary = isinstance(plain, LabelSets) or plain.width == 2
        return cls(plain, loss=BinaryLogLoss() if is_binary else LogLoss())

    @property
    def classes(self) -> np.ndarray:
        return self.plain.classes

    @property
    def row_bytes(self) -> int:
        return self.plain.row_bytes

    @property
    def _are_two_classes(self) -> bool:
        return isinstance(self.plain, ClassTargets) and self.plain.width == 2

    @property
    def width(self) -> int:
        shares_one = self._are_two_classes and isinstance(self.loss, BinaryLogLoss)
        return 1 if shares_one else self.plain.width

    @property
    def scale(self) -> np.ndarray:
        return np.ones(self.width)

    @property
    def usual_curve(self) -> np.ndarray:
        return logit_curve(self._are_two_classes or isinstance(self.plain, LabelSets))

    @property
    def plain_curves(self) -> np.ndarray:
        """The calibration curves that leave the log odds as they are."""
        n_curves = self.width if isinstance(self.plain, LabelSets) else 1
        return np.tile(np.r_[self.usual_curve, 0], (n_curves, 1))

    def __call__(self, block: Block) -> Block:
        return self.plain(block)

    def matrix(self, y: Array, dtype: np.dtype) -> Array:
        return self.plain.matrix(y, dtype)[:, -self.width :]

    def _outputs(self, scores: np.ndarray) -> np.ndarray:
        return np.diff(scores) if self._are_two_classes and self.width == 2 else scores

    def readout(self, coef: np.ndarray, intercept: np.ndarray, dtype: np.dtype) -> Readout:
        weights = np.ascontiguousarray(self._outputs(coef), dtype)
        return LogitReadout(weights, self._outputs(intercept))

    def of_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def calibration(self, rows: Block, units: np.ndarray, H: np.ndarray) -> Calibration:
        rows = replace(rows, X=self.plain.of_outputs(self._outputs(rows.X)))
        return self.plain.calibration(rows, units, H, self.usual_curve)


@dataclass(frozen=True, eq=False)
class RealTargets(_UnderLoss):
    """Standardised columns, so that no target outweighs another by its units."""

    mean: np.ndarray
    scale: np.ndarray
    is_never_negative: bool = field(default=False, kw_only=True)

    @classmethod
    def standardising(cls, mean: np.ndarray, variance: np.ndarray) -> Self:
        if not np.isfinite(variance).all():
            raise OverflowError("The values of y are too large to square. Rescale y.")
        return cls(mean, np.sqrt(np.where(variance > 0, variance, 1)))

    @classmethod
    def unscaled(cls, width: int) -> Self:
        return cls(np.zeros(width), np.ones(width))

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def row_bytes(self) -> int:
        return 8 * self.width

    def __call__(self, block: Block) -> Block:
        return replace(block, y=(block.y - self.mean) / self.scale)

    def matrix(self, y: Array, dtype: np.dtype) -> Array:
        """Give the rows of T. Several quantiles each get the one target."""
        T = cast(y, dtype)
        return T if T.shape[1] == self.width else namespace(T).concat([T] * self.width, axis=1)

    def losses(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Give twice the loss for each target, so that its mean is a mean squared error."""
        return super().losses(scores, y) * (2 / self.width)

    def reported_losses(self, scores: np.ndarray, T: np.ndarray) -> np.ndarray:
        """Give each row's squared error or pinball loss, in the units of y."""
        if isinstance(self.loss, Quantile):
            losses = replace(self.loss, smoothing=0).values(scores, T)
            return np.asarray(losses * self.scale[0] / self.width)
        with np.errstate(over="ignore"):
            return np.asarray(np.square((scores - T) * self.scale).mean(axis=1))

    def readout(self, coef: np.ndarray, intercept: np.ndarray, dtype: np.dtype) -> Readout:
        if np.abs(np.log10(self.scale)).max() > 20:  # float32 would overflow or underflow
            dtype = self.scale.dtype
        arrays = np.ascontiguousarray(coef * self.scale, dtype), intercept * self.scale + self.mean
        if not isinstance(self.loss, Quantile):
            return Readout(*arrays)
        levels = self.loss.level if isinstance(self.loss.level, tuple) else None
        return QuantileReadout(*arrays, 0.0 if self.is_never_negative else -np.inf, levels)

    def of_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs - self.mean) / self.scale

    def calibration(self, rows: Block, units: np.ndarray, H: np.ndarray) -> Calibration:
        predicted, actual = (T * self.scale + self.mean for T in (rows.X, rows.y))
        return interval_calibration(predicted, actual, rows.weights, units, H)


@dataclass(frozen=True, eq=False)
class LogTargets(RealTargets):
    """Amounts, for scores that are logarithms of their means. None exceeds `highest`."""

    highest: float

    def reported_losses(self, scores: np.ndarray, T: np.ndarray) -> np.ndarray:
        """Give each row's deviance."""
        return np.asarray(2 * self.loss.values(np.minimum(scores, self.highest), T))

    def readout(self, coef: np.ndarray, intercept: np.ndarray, dtype: np.dtype) -> Readout:
        return LogReadout(np.ascontiguousarray(coef, dtype), intercept, (-700.0, self.highest))


Targets = ClassTargets | LabelSets | Logits | RealTargets


def score_directions(targets: Targets) -> np.ndarray:
    """Give the way that each score moves as the prediction rises: the first class's falls."""
    is_two_sided = targets.width == 2 and not isinstance(targets, RealTargets)
    return np.array([-1, 1]) if is_two_sided else np.ones(targets.width, int)


def as_probabilities(
    outputs: np.ndarray, curves: np.ndarray, targets: Targets, offsets: Any = 0.0
) -> np.ndarray:
    """Turn a readout's outputs into the probabilities of the classes or labels."""
    if isinstance(targets, LabelSets):
        return expit(logits(outputs, *curves.T) - logits(-outputs, *curves.T)).clip(
            1e-15, 1 - 1e-15
        )
    scores = 2 * targets.of_outputs(outputs)
    Z = logits(scores - scores.mean(axis=1, keepdims=True), *curves.T)
    return softmax(Z + offsets, axis=1) if len(Z) else Z


def log_losses(P: np.ndarray, actual: np.ndarray, is_multilabel: bool) -> np.ndarray:
    """Give each row's log loss, from its probabilities and its true classes as a mask."""
    if is_multilabel:
        return -np.log(np.where(actual, P, 1 - P).clip(np.finfo(np.float64).eps)).mean(axis=1)
    return -(actual * np.log(P.clip(np.finfo(np.float64).eps))).sum(axis=1)


def probabilities_of(targets: Targets, scores: np.ndarray, calibration: Calibration) -> np.ndarray:
    """Turn the scores of a classifier's targets into calibrated probabilities."""
    readout = targets.readout(np.eye(targets.width), np.zeros(targets.width), np.dtype(np.float64))
    plain = targets.plain if isinstance(targets, Logits) else targets
    return as_probabilities(readout(scores), calibration["values"], plain)


def row_log_losses(targets: Targets, rows: Block, calibration: Calibration) -> np.ndarray:
    """Give the log loss of each row, whose X is its scores, after a calibration."""
    plain = targets.plain if isinstance(targets, Logits) else targets
    is_true = plain.matrix(rows.y, np.dtype(np.float32)) > 0
    chances = probabilities_of(targets, rows.X, calibration)
    return log_losses(chances, is_true, isinstance(plain, LabelSets))


def label_sets(block: Block) -> Block:
    """y as a float64 matrix of 0 and 1."""
    others = block.y[(block.y != 0) & (block.y != 1)]
    if len(others):
        raise ValueError(
            f"A y with several columns is multilabel and must hold only 0 and 1, not "
            f"{others.tolist()[0]!r}. For one label a row, pass a flat y; for quantities, use a "
            "regressor."
        )
    return numeric_targets(block)
