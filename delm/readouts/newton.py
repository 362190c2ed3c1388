"""The readout under any loss but the squared error: a series of weighted ridge problems."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

import numpy as np

from delm.engine.passes import Engine
from delm.fitting.newton import Backpropagate, Linearised, constant_readout
from delm.fitting.sampling import n_events
from delm.fitting.training_data import TrainingData
from delm.fitting.validation import warn_unconverged
from delm.layers import Chain, Dense, Readout
from delm.losses import ExpectedQuantile, Huber, LogLoss, Quantile, Tweedie
from delm.maths.lbfgs import LBFGS, Point
from delm.maths.ridge import DirectSystem
from delm.readouts.base import RidgeSettings, Solution
from delm.training.perceptron import Perceptron, flat

# For tuning and for fitting: how far the scores may still move, and the most solves.
_TUNING, _FITTING = (0.05, 8), (1e-3, 50)
# The share of the objective that a step of L-BFGS must gain, and the most steps.
_LEAST_GAIN, _MOST_STEPS = 1e-8, 300

_FEWEST_EVENTS = 50

LeastSquares = Callable[[RidgeSettings, TrainingData, Chain], Solution]


@dataclass(frozen=True)
class Newton:
    """Minimises the loss of `data.targets`, plus half the penalty, by Newton's method."""

    engine: Engine
    settings: RidgeSettings
    data: TrainingData
    least_squares: LeastSquares

    def solve(
        self, hidden: Chain, head: Readout | None, is_automatic: bool
    ) -> tuple[Solution, TrainingData]:
        """Give the solution, and the rows as its last least-squares problem had them.

        A `head` that was trained with the layers is near the minimum already. If alpha
        `is_automatic`, one step from it brings in all the rows, and more would only overfit.
        """
        settings, targets, sample = self.settings, self.data.labelled, self.data.sample
        assert sample is not None
        start = head or constant_readout(targets, sample, hidden[-1].shape[1])
        step = Linearised(targets, targets.loss, (*hidden, start)).suited_to(sample)
        if head and is_automatic:
            fit = self.least_squares(settings, rows := self._rows(step), hidden)
            if self.data.is_grouped:  # a few groups may choose alpha badly, so go half the way
                coef, intercept = (
                    (fit.coef + head.weights) / 2,
                    (fit.intercept + head.intercept) / 2,
                )
                fit = fit.moved_to(coef, intercept)
            return fit, rows
        curves: dict[str, Any] = {}
        if settings.tunes:
            fit, layers = self._tuned(hidden, step)
            step = replace(step, layers=layers).suited_to(sample)
            curves = {"alpha_curve": fit.alpha_curve, "width_curve": fit.width_curve}
            penalty = replace(settings.penalty, alpha=fit.alpha)
            settings, hidden = replace(settings, penalty=penalty, chooses_width=False), fit.hidden
        # One curvature for all a row's classes, or that of a corner, makes Newton's steps short.
        is_slow = isinstance(step.loss, Quantile) or (
            isinstance(step.loss, LogLoss) and targets.width > 1
        )
        by_lbfgs = is_slow and not settings.penalty.l1_ratio
        limits = (_TUNING[0], 2 if curves else _TUNING[1]) if by_lbfgs else _FITTING
        fit, step, has_settled = self._settled(settings, hidden, step, *limits)
        if by_lbfgs:
            fit, has_settled = self._descended(fit, step)
            step = replace(step, layers=(*fit.hidden, Readout(fit.coef, fit.intercept)))
        if not has_settled:
            warn_unconverged(
                f"loss={step.loss.name!r} did not settle. Raise alpha, or use fewer units."
            )
        return replace(fit, **curves), self._rows(step)

    def _tuned(self, hidden: Chain, step: Linearised) -> tuple[Solution, Chain]:
        """Choose alpha again and again, since the weights change which is best."""
        data: Any = self.data
        tol, max_iter = _TUNING
        if data.held_out is None and isinstance(step.loss, LogLoss | Tweedie):
            # Leaving out is exact for the first step. Later, it misses how far few events are
            # overfitted, and so it does where several classes share one curvature.
            if step.width > 1 or n_events(data.sample) < min(_FEWEST_EVENTS, data.n_rows / 2):
                max_iter = 1
        elif isinstance(step.loss, Huber) and data.held_out is None:
            # Under cross-validation, no row may add more than the threshold's square to the error.
            step = replace(step, power=2)
        elif isinstance(step.loss, Quantile):
            level = step.loss.level
            step = replace(step, loss=ExpectedQuantile(level)).suited_to(data.sample)
            # Few rows lie beyond an outer quantile, so the rows support fewer parameters.
            data = replace(data, n_independent=data.n_independent * 2 * sqrt(level * (1 - level)))
        fit, step, _ = replace(self, data=data)._settled(self.settings, hidden, step, tol, max_iter)
        return fit, step.layers

    def _rows(self, step: Linearised) -> TrainingData:
        data = self.data
        targets: Any = step
        rejoining = data.rejoining and data.rejoining.then(step)
        return replace(data, train=data.train.then(step), rejoining=rejoining, targets=targets)

    def _settled(
        self, settings: RidgeSettings, hidden: Chain, step: Linearised, tol: float, max_iter: int
    ) -> tuple[Solution, Linearised, bool]:
        """Solve again until the sample's scores move by less than `tol`."""
        sample: Any = self.data.sample
        for _ in range(max_iter):
            fit, last = self.least_squares(settings, self._rows(step), hidden), step
            layers = *fit.hidden, Readout(fit.coef, fit.intercept)
            step = replace(step, layers=layers).suited_to(sample)
            if has_settled := step.distance(last, sample) < tol:
                break
            fit.system.forget_factor()
        return fit, step, has_settled

    def _descended(self, fit: Solution, step: Linearised) -> tuple[Solution, bool]:
        """Go on to the minimum by L-BFGS, with the last system as its preconditioner."""
        system, data, shape = fit.system, self.data, (len(fit.coef) + 1, fit.coef.shape[1])
        network = Perceptron((Dense(fit.coef, fit.intercept, "identity"),), step.loss)
        parts = [rows.then(*fit.hidden) for rows in (data.train, data.rejoining) if rows]

        def evaluate(x: np.ndarray) -> Point:
            reduction, coef = Backpropagate(network.at(x), data.labelled), x[: fit.coef.size]
            slopes = [self.engine.reduce(rows, reduction, None) for rows in parts]
            gradient = (
                sum(slope.gradient for slope in slopes)
                + fit.alpha * np.r_[coef, 0 * x[len(coef) :]]
            )
            return Point(
                x, sum(slope.loss for slope in slopes) + fit.alpha / 2 * coef @ coef, gradient
            )

        def precondition(gradient: np.ndarray) -> np.ndarray:
            slopes, last = gradient.reshape(shape)[:-1], gradient.reshape(shape)[-1]
            move = system.safe_factor(fit.alpha).solve(slopes - np.outer(system.h_mean, last))
            return np.vstack([move, last / system.weight - system.h_mean @ move]).ravel()

        optimiser = LBFGS(20, precondition if isinstance(system, DirectSystem) else None, 0.01)
        point, has_settled = evaluate(flat(network.layers, np.dtype(np.float64))), False
        for _ in range(_MOST_STEPS):
            last, point = point, optimiser.step(evaluate, point) or point
            if has_settled := last.loss - point.loss <= _LEAST_GAIN * last.loss:
                break
        coef, intercept = point.x.reshape(shape)[:-1], point.x.reshape(shape)[-1]
        return fit.moved_to(coef, intercept), has_settled
