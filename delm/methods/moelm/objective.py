"""Evaluating the MO-ELMAE objective: per-row terms on the workers, the rest on the driver."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.fitting.newton import Linearised
from delm.fitting.reductions import Gram, moments_of, with_float64_retry
from delm.fitting.targets import Targets
from delm.layers import Chain, Dense, Readout
from delm.losses import SquaredError
from delm.maths.devices import HOST, Array, Portable, cast, dtype_of, namespace
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem
from delm.maths.workspace import temporary
from delm.methods.moelm.terms import (
    Evaluation,
    LabelWeights,
    RowTerms,
    add_penalties,
    add_reconstruction,
)
from delm.training.perceptron import Differentiator

_TILE_VALUES = 2**20
# β_T only guides the encoder, so it tolerates more float32 rounding than a readout does.
_HEAD_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Weights:
    """The coefficients of the MO-ELMAE objective's three terms and two L2 penalties."""

    reconstruction: float
    distance: float
    label: float
    encoder_alpha: float
    label_alpha: float

    def in_unit(self, unit: float) -> "Weights":
        """Return a copy with both L2 penalties multiplied by `unit`, the row weights' scale."""
        return replace(
            self, encoder_alpha=unit * self.encoder_alpha, label_alpha=unit * self.label_alpha
        )


@dataclass(frozen=True)
class Evaluate(Reduction[Evaluation], Portable):
    """A reduction that sums the distance and label terms, and their gradient, over rows."""

    terms: RowTerms
    targets: Targets | None
    has_bias: bool
    with_gradient: bool

    def cost(self, width: int, itemsize: int) -> Cost:
        encoder = self.terms.encoder
        n_units = encoder.shape[1]
        n_targets = 0 if self.targets is None else self.targets.width
        size, itemsize = prod(encoder.shape), dtype_of(encoder).itemsize
        products = 2 + (self.terms.projection is not None)
        return Cost(
            state_bytes=size * itemsize,
            work_bytes=3 * size * itemsize,
            row_bytes=itemsize * (4 * n_units + 3 * width + 3 * n_targets),
            row_flops=2 * products * size + n_units * (4 * n_targets + 100),
            # Small enough to stay in cache, but long enough to pay for adding up the gradient.
            tile_rows=int(np.clip(_TILE_VALUES // (n_units + width), min(width + 128, 1024), 2048)),
        )

    def start(self) -> Evaluation:
        encoder = self.terms.encoder
        return Evaluation(namespace(encoder).zeros_like(encoder) if self.with_gradient else None)

    def accumulate(self, state: Evaluation, block: Block) -> None:
        dtype = dtype_of(self.terms.encoder)
        T = None if self.targets is None else self.targets.matrix(block.y, dtype)
        self.add(state, block.X, T, block.weights)

    def add(self, state: Evaluation, rows: Array, T: Array, weights: Array) -> None:
        dtype = dtype_of(self.terms.encoder)
        X = temporary("input", (rows.shape[0], self.terms.encoder.shape[0]), dtype, self.device)
        X[:, :-1], X[:, -1] = cast(rows, dtype), float(self.has_bias)
        with np.errstate(over="ignore", invalid="ignore"):  # the line search handles overflow
            self.terms.add(state, X, T, weights)


def as_layer(encoder: Array, activation: str) -> Dense:
    encoder = HOST.put(encoder)
    return Dense(encoder[:-1], encoder[-1], activation)


@dataclass
class Objective(ABC):
    """A training objective over `rows`, as a function of an encoder β_X and a head β_T.

    Encoders and their gradients are on the driver's device. `constant` is the constant model's
    readout, from which Newton's method for the head starts.
    """

    engine: Engine
    rows: Dataset
    targets: Targets | None
    weights: Weights
    has_bias: bool
    constant: Any = field(default=None, kw_only=True)
    needs_float64: bool = field(default=False, kw_only=True)

    @abstractmethod
    def evaluate(
        self, encoder: Array, head: LabelWeights | None, with_gradient: bool = True
    ) -> Evaluation:
        """Compute the objective's terms and its gradient in the encoder, in one pass."""

    @abstractmethod
    def layers(self, encoder: Array) -> Chain: ...

    def best_head(self, encoder: Array, last: LabelWeights | None = None) -> LabelWeights | None:
        """Solve for the head β_T by ridge, in one pass. Return None if there is no label term.

        For any loss but the squared error, take one Newton step from the `last` head instead.
        """
        if self.targets is None or not self.weights.label:
            return None
        dtype = dtype_of(encoder)
        alpha = self.weights.label_alpha / self.weights.label

        def solve(layers: Chain) -> LabelWeights:
            self.needs_float64 = layers[0].dtype != dtype  # so later rounds skip float32
            rows = self.rows
            targets: Any = self.targets
            if targets.loss != SquaredError():
                start = Readout(last.coef, last.intercept) if last else self.constant
                targets = Linearised(targets, targets.loss, (*layers, start))
                rows = rows.then(targets)
            moments = moments_of(self.engine, rows, layers, targets, None)
            if not self.has_bias:
                moments.uncentre()
            system = DirectSystem(moments, layers[0].dtype)
            coef = system.solve(alpha, _HEAD_TOLERANCE)
            return LabelWeights(coef.astype(dtype), system.intercept(coef).astype(dtype))

        return with_float64_retry(solve, self.layers(encoder), self.needs_float64)


@dataclass
class LayerObjective(Objective):
    """The loss of one multi-objective auto-encoder layer, as a function of its encoder weights.

    It adds up the reconstruction, distance and label terms of `terms.py`. The first two compare
    the encoder with the fixed `random` layer, H = g(XA + b).
    """

    random: Dense

    def evaluate(
        self, encoder: Array, head: LabelWeights | None, with_gradient: bool = True
    ) -> Evaluation:
        reduction = self._reduction(encoder, head, with_gradient)
        row_free_terms = self._row_free_terms
        if not self.weights.distance and head is None:
            return row_free_terms.add(reduction.start(), encoder, head)
        total = self.engine.reduce(self.rows, reduction, None, stays=True)
        return row_free_terms.add(total, encoder, head)

    def on_batches(self, encoder: Array, head: LabelWeights | None, weight: float) -> "OnBatches":
        """Return the objective for minibatch training, divided by the total row `weight`."""
        return OnBatches(self._reduction(encoder, head, True), self._row_free_terms, weight)

    def _reduction(
        self, encoder: Array, head: LabelWeights | None, with_gradient: bool
    ) -> Evaluate:
        w = self.weights
        projection = self._projection if w.distance else None
        loss = self.targets.loss if self.targets else SquaredError()
        terms = RowTerms(
            encoder, self.random.activation, projection, w.distance, head, w.label, loss
        )
        return Evaluate(terms, self.targets, self.has_bias, with_gradient)

    @property
    def _row_free_terms(self) -> "RowFreeTerms":
        moments = self._random_moments if self.weights.reconstruction else None
        return RowFreeTerms(self.weights, moments)

    @cached_property
    def _projection(self) -> Array:
        return self.engine.driver_device.put(self.random.weights)

    @cached_property
    def _random_moments(self) -> Moments:
        # In float64, because the term is a small difference of these large sums.
        gram = Gram(self.rows.width, self.random.in_float64(), None)
        moments = self.engine.reduce(self.rows, gram, None, saves=False, stays=True)
        moments.uncentre()
        return moments

    def layers(self, encoder: Array) -> Chain:
        return (as_layer(encoder, self.random.activation),)


@dataclass(frozen=True, eq=False)
class RowFreeTerms(Portable):
    """The terms that need no pass: the L2 penalties, and the reconstruction from `moments`."""

    weights: Weights
    moments: Moments | None

    def add(self, total: Evaluation, encoder: Array, head: LabelWeights | None) -> Evaluation:
        w = self.weights
        if self.moments is not None:
            add_reconstruction(total, encoder, self.moments, w.reconstruction)
        add_penalties(total, encoder, w.encoder_alpha, head, w.label_alpha)
        return total


@dataclass(frozen=True, eq=False)
class OnBatches(Portable):
    """A `LayerObjective` on one minibatch, per unit of row `weight`, with a fixed output layer."""

    evaluate: Evaluate
    row_free_terms: RowFreeTerms
    weight: float

    @property
    def flops(self) -> int:
        return 6 * prod(self.evaluate.terms.encoder.shape)

    @property
    def row_values(self) -> int:
        return int(sum(self.evaluate.terms.encoder.shape))

    def differentiator(self, parameters: Array, gradient: Array) -> Differentiator:
        xp, terms = self.device.xp, self.evaluate.terms
        encoder = xp.reshape(parameters, terms.encoder.shape)
        evaluate = self.evaluate.but(terms=terms.but(encoder=encoder))

        def differentiate(X: Array, T: Array, shares: Array) -> Array:
            total = evaluate.start()
            evaluate.add(total, X, T, shares * self.weight)
            self.row_free_terms.add(total, encoder, terms.head)
            gradient[:] = xp.reshape(total.gradient, (-1,)) / self.weight
            return xp.sum(shares) * (total.total / self.weight)

        return differentiate
