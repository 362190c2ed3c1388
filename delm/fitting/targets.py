"""The matrix T that stands for the user's labels or targets while training."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from delm.data.dataset import Block
from delm.data.inputs import numeric_targets
from delm.fitting.labels import class_codes
from delm.layers import LogitReadout, LogReadout, Readout
from delm.losses import BinaryLogLoss, LogLoss, Loss, SquaredError
from delm.maths.calibration import (
    RARE,
    USUAL_CURVE,
    Calibration,
    best_curve,
    both_sides,
    equivalent_rows,
    logit_curve,
)
from delm.maths.devices import Array, cast, device_of, dtype_of, namespace
from delm.maths.intervals import interval_calibration

# Multipliers for one-hot scores before a softmax. The best for ridge is usually near 10.
_SHARPNESS = (2 ** np.arange(0, 5.1, 0.25)).tolist()
# The same for log odds, which training for long makes too bold.
_TEMPERINGS = (0.35, 0.5, 0.7, 1.0, 1.4)


@dataclass(frozen=True, eq=False)
class _UnderLoss:
    loss: Loss = field(default=SquaredError(), kw_only=True)

    def _values(self, scores: Array, T: Array, factors: tuple[float, ...] = (1,)) -> Array:
        """Give the loss of (n_rows, k, width) scores, times each of the factors."""
        stack = namespace(scores).stack
        each = [scores[:, i, :] for i in range(scores.shape[1])]
        return stack(
            [stack([self.loss.values(f * s, T) for f in factors], axis=1) for s in each], axis=1
        )


@dataclass(frozen=True, eq=False)
class ClassTargets(_UnderLoss):
    """One-hot rows. As a step, it turns labels into codes, which are cheap to cache."""

    classes: np.ndarray
    has_rare_class: bool = False
    row_bytes = 4

    def as_in(self, sample: Block) -> Self:
        """Note whether one of two classes is rare among these rows."""
        share = np.average(sample.y == self.classes[0], weights=sample.weights)
        return replace(self, has_rare_class=self.width == 2 and min(share, 1 - share) < RARE)

    @property
    def n_losses(self) -> int:
        return 1 if self.has_rare_class else len(_SHARPNESS)

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def scale(self) -> np.ndarray:
        return np.full(self.width, 2.0)

    def __call__(self, block: Block) -> Block:
        codes = class_codes(self.classes, block.y)
        return replace(block, y=codes).where(codes >= 0)  # only y_val can hold other labels

    def matrix(self, codes: Array, dtype: np.dtype) -> Array:
        return cast(codes[:, None] == device_of(codes).arange(self.width), dtype)

    def losses(self, scores: Array, codes: Array) -> Array:
        """The log loss of (n_rows, k, width) scores at each sharpness. Its best mean is the loss.

        This follows accuracy. Squared error does not: it also punishes rows that are safely right.
        It serves for a rare class, though, whose scores no softmax could make sharp.
        """
        if self.has_rare_class:
            return self._values(scores, self.matrix(codes, dtype_of(scores)))
        xp = namespace(scores)
        scores = scores - xp.max(scores, axis=2, keepdims=True)
        own = xp.sum(scores * self.matrix(codes, dtype_of(scores))[:, None, :], axis=2)
        # The more classes there are, the less of a row's score its own can get.
        power = max(1, np.log(self.width) / np.log(_SHARPNESS[-1]))
        sharpness = [float(each**power) for each in _SHARPNESS]
        if power > 1:  # these exponentials then take much of a fit's time
            scores = cast(scores, np.dtype(np.float32))
        losses = [xp.log(xp.sum(xp.exp(s * scores), axis=2)) - s * own for s in sharpness]
        return xp.stack(losses, axis=2)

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
    n_losses = len(_SHARPNESS)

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

    def matrix(self, values: Array, dtype: np.dtype) -> Array:
        return cast(values, dtype)

    def losses(self, scores: Array, values: Array) -> Array:
        xp = namespace(scores)
        margins = (2 * scores - 1) * (2 * values - 1)[:, None, :]
        zeros = xp.zeros_like(margins)
        losses = [xp.mean(xp.logaddexp(zeros, -s * margins), axis=2) for s in _SHARPNESS]
        return xp.stack(losses, axis=2)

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
    """The labels of `plain`, for scores that are log odds. Two classes may share one score.

    If they are not `tempered`, the scores are judged and used as they are. That suits held-out
    groups, which may be too few to tell a temperature from chance.
    """

    plain: ClassTargets | LabelSets
    tempered: bool = True

    @property
    def n_losses(self) -> int:
        return len(_TEMPERINGS) if self.tempered else 1

    @classmethod
    def of(cls, plain: ClassTargets | LabelSets, tempered: bool = True) -> Self:
        is_binary = isinstance(plain, LabelSets) or plain.width == 2
        return cls(plain, tempered, loss=BinaryLogLoss() if is_binary else LogLoss())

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

    def __call__(self, block: Block) -> Block:
        return self.plain(block)

    def matrix(self, y: Array, dtype: np.dtype) -> Array:
        return self.plain.matrix(y, dtype)[:, -self.width :]

    def losses(self, scores: Array, y: Array) -> Array:
        return self._values(
            scores, self.matrix(y, dtype_of(scores)), _TEMPERINGS if self.tempered else (1,)
        )

    def _outputs(self, scores: np.ndarray) -> np.ndarray:
        return np.diff(scores) if self._are_two_classes and self.width == 2 else scores

    def readout(self, coef: np.ndarray, intercept: np.ndarray, dtype: np.dtype) -> Readout:
        weights = np.ascontiguousarray(self._outputs(coef), dtype)
        return LogitReadout(weights, self._outputs(intercept))

    def of_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def calibration(self, rows: Block, units: np.ndarray, H: np.ndarray) -> Calibration:
        if not self.tempered:
            n_curves = self.width if isinstance(self.plain, LabelSets) else 1
            curves = np.tile(np.r_[self.usual_curve, 0], (n_curves, 1))
            return {"values": curves, "n_rows": equivalent_rows(rows.weights)}
        rows = replace(rows, X=self.plain.of_outputs(self._outputs(rows.X)))
        return self.plain.calibration(rows, units, H, self.usual_curve)


@dataclass(frozen=True, eq=False)
class RealTargets(_UnderLoss):
    """Standardised columns, so that no target outweighs another by its units."""

    mean: np.ndarray
    scale: np.ndarray
    n_losses = 1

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

    def matrix(self, values: Array, dtype: np.dtype) -> Array:
        return cast(values, dtype)

    def losses(self, scores: Array, values: Array) -> Array:
        """Twice the loss of (n_rows, k, width) scores, for each target: a mean squared error."""
        return self._values(scores, cast(values, dtype_of(scores))) * (2 / self.width)

    def readout(self, coef: np.ndarray, intercept: np.ndarray, dtype: np.dtype) -> Readout:
        if np.abs(np.log10(self.scale)).max() > 20:  # float32 would overflow or underflow
            dtype = self.scale.dtype
        return Readout(
            np.ascontiguousarray(coef * self.scale, dtype), intercept * self.scale + self.mean
        )

    def of_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs - self.mean) / self.scale

    def calibration(self, rows: Block, units: np.ndarray, H: np.ndarray) -> Calibration:
        predicted, actual = (T * self.scale + self.mean for T in (rows.X, rows.y))
        return interval_calibration(predicted, actual, rows.weights, units, H)


@dataclass(frozen=True, eq=False)
class LogTargets(RealTargets):
    """Amounts, for scores that are logarithms of their means. None exceeds `highest`."""

    highest: float

    def readout(self, coef: np.ndarray, intercept: np.ndarray, dtype: np.dtype) -> Readout:
        return LogReadout(np.ascontiguousarray(coef, dtype), intercept, (-700.0, self.highest))

    def calibration(self, rows: Block, units: np.ndarray, H: np.ndarray) -> Calibration:
        predicted = np.exp(np.minimum(rows.X, self.highest))
        return super().calibration(replace(rows, X=predicted), units, H)


Targets = ClassTargets | LabelSets | Logits | RealTargets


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
