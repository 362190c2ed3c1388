"""Encoders from the user's y to the numeric target matrix T that training fits.

Each encoder is a dataset step that encodes y. Its `matrix` builds T from the encoded y, and its
`readout` turns coefficients for T into the output layer, whose outputs are `scale` times as large.
`of_outputs` converts those outputs back to scores, which are predictions of T.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import expit, softmax

from delm.data.dataset import Block
from delm.data.inputs import numeric_targets
from delm.fitting.labels import class_codes
from delm.layers import LogitReadout, LogReadout, QuantileReadout, Readout
from delm.losses import BinaryLogLoss, LogLoss, Loss, Quantile, SquaredError
from delm.maths.calibration import (
    DEFAULT_CALIBRATION_CURVE,
    Calibration,
    effective_sample_size,
    fit_calibration_curve,
    logits,
    near_identity_curve,
    no_and_yes_scores,
)
from delm.maths.devices import Array, cast, device_of, namespace
from delm.maths.intervals import interval_calibration

# Inverse temperatures to try in a softmax of one-hot scores. For ridge the best is usually near 10.
_SHARPNESS = 2 ** np.arange(0, 5.1, 0.25)


@dataclass(frozen=True, eq=False)
class _BaseTargets:
    """The base class of the target encoders, which holds the loss that training minimises."""

    loss: Loss = field(default=SquaredError(), kw_only=True)

    def losses(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the losses of k models' scores (n_rows, k, width) as (n_rows, k, n_variants).

        Variants are softmax temperatures, if any apply. Callers use the one with the lowest mean.
        """
        n_rows, k, width = scores.shape
        T = self.matrix(y, scores.dtype).repeat(k, axis=0)
        return np.reshape(self.loss.values(scores.reshape(-1, width), T), (n_rows, k, 1))

    def matrix(self, y: Array, dtype: np.dtype) -> Array:
        """Return the target matrix T for an encoded `y`."""
        return cast(y, dtype)


@dataclass(frozen=True, eq=False)
class ClassTargets(_BaseTargets):
    """One-hot targets. The dataset step stores only class indices, which are cheap to cache."""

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
        """The softmax inverse temperatures to try. They grow with the classes, as scores shrink."""
        return np.asarray(_SHARPNESS ** max(1, np.log(self.width) / np.log(_SHARPNESS[-1])))

    def __call__(self, block: Block) -> Block:
        codes = class_codes(self.classes, block.y)
        return replace(block, y=codes).where(codes >= 0)  # only y_val can hold other labels

    def matrix(self, codes: Array, dtype: np.dtype) -> Array:
        return cast(codes[:, None] == device_of(codes).arange(self.width), dtype)

    def losses(self, scores: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return each row's loss. Beyond two classes, use the log loss at each `sharpness`.

        That tracks accuracy better than squared error, which penalises confidently correct rows.
        """
        if self.width <= 2:
            return super().losses(scores, codes)
        scores = (scores - scores.max(axis=2, keepdims=True)).astype(np.float32)
        own = scores[np.arange(len(codes)), :, codes]
        losses = [np.log(np.exp(s * scores).sum(axis=2)) - s * own for s in self.sharpness.tolist()]
        return np.stack(losses, axis=2)

    def readout(self, coef: np.ndarray, intercept: np.ndarray, dtype: np.dtype) -> Readout:
        """Build the output layer like `RidgeClassifier`'s: ±1 targets, one column if binary."""
        if self.width == 1:  # partial_fit has seen only one class so far
            return Readout(np.zeros_like(coef, dtype), -np.ones(1))
        columns = slice(1, None) if self.width == 2 else slice(None)
        return Readout(
            np.ascontiguousarray(2 * coef[:, columns], dtype), 2 * intercept[columns] - 1
        )

    def of_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Convert the output layer's ±1 outputs back to predictions of the one-hot matrix T."""
        return ((no_and_yes_scores(outputs[:, 0]) if self.width == 2 else outputs) + 1) / 2

    def calibration(
        self,
        rows: Block,
        units: np.ndarray,
        H: np.ndarray,
        usual: np.ndarray = DEFAULT_CALIBRATION_CURVE,
    ) -> Calibration:
        """Fit a probability calibration to the scores in `rows.X`. `units` and H are unused."""
        truth = self.matrix(rows.y, rows.X.dtype)
        curve = fit_calibration_curve(2 * rows.X - 1, truth, rows.weights, usual)
        return {"values": curve[None], "n_rows": effective_sample_size(rows.weights)}


@dataclass(frozen=True, eq=False)
class LabelSets(_BaseTargets):
    """Multilabel targets: a column of 0 and 1 for each label."""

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
        self,
        rows: Block,
        units: np.ndarray,
        H: np.ndarray,
        usual: np.ndarray = DEFAULT_CALIBRATION_CURVE,
    ) -> Calibration:
        scores = no_and_yes_scores(2 * rows.X.T - 1)
        truth = np.stack([1 - rows.y.T, rows.y.T], axis=-1)
        values = [
            fit_calibration_curve(*pair, rows.weights, usual)
            for pair in zip(scores, truth, strict=True)
        ]
        return {"values": np.array(values), "n_rows": effective_sample_size(rows.weights)}


@dataclass(frozen=True, eq=False)
class Logits(_BaseTargets):
    """The labels of `plain` under the log loss, with log odds as scores (one for two classes)."""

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
        return near_identity_curve(self._are_two_classes or isinstance(self.plain, LabelSets))

    @property
    def identity_curves(self) -> np.ndarray:
        """The identity calibration curves, which leave the log odds unchanged."""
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
class RealTargets(_BaseTargets):
    """Regression targets, standardised so that no target outweighs another through its units."""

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
        """Return the target matrix T, repeating y for each quantile if several are fitted."""
        T = cast(y, dtype)
        return T if T.shape[1] == self.width else namespace(T).concat([T] * self.width, axis=1)

    def losses(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return twice the loss per target, which under squared loss is the mean squared error."""
        return super().losses(scores, y) * (2 / self.width)

    def reported_losses(self, scores: np.ndarray, T: np.ndarray) -> np.ndarray:
        """Return each row's squared error or pinball loss, in the units of y."""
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
    """Counts or amounts under a log link. The scores (log means) are capped at `highest`."""

    highest: float

    def reported_losses(self, scores: np.ndarray, T: np.ndarray) -> np.ndarray:
        """Return each row's deviance."""
        return np.asarray(2 * self.loss.values(np.minimum(scores, self.highest), T))

    def readout(self, coef: np.ndarray, intercept: np.ndarray, dtype: np.dtype) -> Readout:
        return LogReadout(np.ascontiguousarray(coef, dtype), intercept, (-700.0, self.highest))


Targets = ClassTargets | LabelSets | Logits | RealTargets


def score_directions(targets: Targets) -> np.ndarray:
    """Return the sign of each score's change as the prediction rises: (−1, 1) for two classes."""
    is_two_sided = targets.width == 2 and not isinstance(targets, RealTargets)
    return np.array([-1, 1]) if is_two_sided else np.ones(targets.width, int)


def as_probabilities(
    outputs: np.ndarray, curves: np.ndarray, targets: Targets, offsets: np.ndarray | float = 0.0
) -> np.ndarray:
    """Convert the output layer's outputs to probabilities, using the calibration `curves`."""
    if isinstance(targets, LabelSets):
        log_odds = logits(outputs, *curves.T) - logits(-outputs, *curves.T)
        return expit(log_odds).clip(1e-15, 1 - 1e-15)
    scores = 2 * targets.of_outputs(outputs)
    Z = logits(scores - scores.mean(axis=1, keepdims=True), *curves.T)
    return softmax(Z + offsets, axis=1) if len(Z) else Z


def log_losses(P: np.ndarray, actual: np.ndarray, is_multilabel: bool) -> np.ndarray:
    """Return each row's log loss, given probabilities `P` and a mask of the `actual` classes."""
    if is_multilabel:
        return -np.log(np.where(actual, P, 1 - P).clip(np.finfo(np.float64).eps)).mean(axis=1)
    return -(actual * np.log(P.clip(np.finfo(np.float64).eps))).sum(axis=1)


def probabilities_of(targets: Targets, scores: np.ndarray, calibration: Calibration) -> np.ndarray:
    """Convert a classifier's scores (its predictions of T) to calibrated probabilities."""
    readout = targets.readout(np.eye(targets.width), np.zeros(targets.width), np.dtype(np.float64))
    plain = targets.plain if isinstance(targets, Logits) else targets
    return as_probabilities(readout(scores), calibration["values"], plain)


def row_log_losses(targets: Targets, rows: Block, calibration: Calibration) -> np.ndarray:
    """Return each row's log loss after calibrating the scores that `rows.X` holds."""
    plain = targets.plain if isinstance(targets, Logits) else targets
    is_true = plain.matrix(rows.y, np.dtype(np.float32)) > 0
    chances = probabilities_of(targets, rows.X, calibration)
    return log_losses(chances, is_true, isinstance(plain, LabelSets))


def label_sets(block: Block) -> Block:
    """Check that a multilabel y holds only 0 and 1, and convert it to a float64 matrix."""
    others = block.y[(block.y != 0) & (block.y != 1)]
    if len(others):
        raise ValueError(
            f"A y with several columns is multilabel and must hold only 0 and 1, not "
            f"{others.tolist()[0]!r}. For one label per row, pass a flat y; for numeric targets, "
            "use a regressor."
        )
    return numeric_targets(block)
