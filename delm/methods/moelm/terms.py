"""The MO-ELMAE objective and its gradient.

With H = g(XA + b) and S = g(Xβ_Xᵀ + c):

    E = w_r/2 ‖Hβ_X − X‖² + w_d/2 ‖S − XA‖² + w_l/2 ‖Sβ_T + t − T‖² + C_X/2 ‖β_X‖² + C_T/2 ‖β_T‖²

The first three terms are *reconstruction*, *distance* and *label*. Another loss may replace the
label term's squared error.

The encoder is one (d + 1) × L matrix: β_Xᵀ with the bias c as its last row. X comes with a last
column of ones to match, or of zeros to freeze the bias.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from delm.losses import Loss, SquaredError
from delm.maths.activations import ACTIVATIONS
from delm.maths.devices import Array, Portable, cast, namespace, overwrite
from delm.maths.moments import Moments
from delm.maths.symmetric import dot, row_dots
from delm.maths.workspace import product

TERMS = ("reconstruction", "distance", "label", "penalty")


@dataclass
class Evaluation(Portable):
    """The objective's weighted terms by name, and the gradient of their sum in the encoder."""

    gradient: Array | None
    terms: dict[str, float] = field(default_factory=lambda: dict.fromkeys(TERMS, 0.0))

    @property
    def total(self) -> float:
        return sum(self.terms.values())

    def merge(self, other: Self) -> None:
        if self.gradient is not None and other.gradient is not None:
            self.gradient += other.gradient
        for name, value in other.terms.items():
            self.terms[name] += value


@dataclass(frozen=True, eq=False)
class LabelWeights(Portable):
    """The head, which predicts the targets from the encoder's output: β_T and its intercept."""

    coef: Array
    intercept: Array


@dataclass(frozen=True, eq=False)
class RowTerms(Portable):
    """Computes the distance and label terms on rows. A `projection` or `head` of None skips one."""

    encoder: Array
    activation: str
    projection: Array | None  # A
    distance_weight: float
    head: LabelWeights | None
    label_weight: float
    loss: Loss = SquaredError()  # noqa: RUF009

    def add(self, total: Evaluation, X: Array, T: Array | None, weights: Array | None) -> None:
        g = ACTIVATIONS[self.activation]
        w = self.device.ones(X.shape[0]) if weights is None else weights
        S = product("units", X, self.encoder)
        slope_input = cast(S, S.dtype, copy=True) if g.slope_needs_input else S
        g.apply(S)

        # Each term's residual becomes its share of ∂E/∂S.
        dS = None
        if self.projection is not None:
            dS = product("distance", X[:, :-1], self.projection)
            overwrite(dS, "subtract", S, dS)
            total.terms["distance"] += _half_square(dS, self.distance_weight * w)
        if self.head is not None and T is not None:
            scores, shares = S @ self.head.coef + self.head.intercept, self.label_weight * w
            total.terms["label"] += float(shares @ cast(self.loss.values(scores, T), w.dtype))
            residual = self.loss.gradient(scores, T) * cast(shares, S.dtype)[:, None]
            from_labels = product("label", residual, self.head.coef.T)
            dS = from_labels if dS is None else overwrite(dS, "add", dS, from_labels)
        if dS is not None and total.gradient is not None:
            g.backpropagate(dS, slope_input)
            total.gradient += product("sum", X.T, dS)


def _half_square(residual: Array, weights: Array) -> float:
    """Return ½ Σᵢ wᵢ‖rᵢ‖², and overwrite `residual` with the gradient wᵢrᵢ."""
    value = 0.5 * float(weights @ cast(row_dots(residual, residual), weights.dtype))
    residual *= cast(weights, residual.dtype)[:, None]
    return value


def add_reconstruction(total: Evaluation, encoder: Array, raw: Moments, weight: float) -> None:
    """Add w_r/2 ‖Hβ_X − X‖², given the uncentred moments of (H, X)."""
    beta = cast(encoder[:-1, :].T, raw.ht.dtype)
    slope = raw.hh @ beta - raw.ht
    squares = dot(beta, slope - raw.ht) + float(raw.device.xp.sum(raw.tt))
    total.terms["reconstruction"] += weight / 2 * squares
    if total.gradient is not None:
        gradient = total.gradient[:-1, :]
        overwrite(gradient, "add", gradient, weight * slope.T)


def add_penalties(
    total: Evaluation,
    encoder: Array,
    encoder_alpha: float,
    head: LabelWeights | None,
    label_alpha: float,
) -> None:
    beta = encoder[:-1, :]
    total.terms["penalty"] += encoder_alpha / 2 * _square(beta)
    if head is not None:
        total.terms["penalty"] += label_alpha / 2 * _square(head.coef)
    if total.gradient is not None:
        total.gradient[:-1, :] += encoder_alpha * beta


def _square(matrix: Array) -> float:
    return float(namespace(matrix).sum(cast(row_dots(matrix, matrix), np.dtype(np.float64))))
