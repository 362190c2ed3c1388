"""Fit the readout for losses other than squared error, by iteratively reweighted ridge solves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delm.engine.passes import Engine
from delm.fitting.newton import Backpropagate, Linearised, constant_readout, tuning_loss
from delm.fitting.training_data import Fold, TrainingData
from delm.fitting.validation import warn_unconverged
from delm.layers import Chain, Dense, Readout
from delm.losses import LogLoss, Quantile
from delm.maths.lbfgs import LBFGS, Point
from delm.maths.ridge import DirectSystem
from delm.readouts.base import RidgeSettings, Solution
from delm.training.perceptron import Perceptron, flat

# The tolerance on the change in scores, and the maximum solves, for tuning and for the final fit.
_TUNING, _FITTING = (0.05, 8), (1e-3, 50)
# L-BFGS stops when a step gains under this fraction of the objective, or after this many steps.
_LEAST_GAIN, _MOST_STEPS = 1e-8, 300
# No warning is given if the last step gained less, since more would not change the predictions.
_SLIGHT_GAIN = 1e-6

LeastSquares = Callable[[RidgeSettings, TrainingData, Chain], Solution]


@dataclass(frozen=True)
class Newton:
    """Minimises the loss of `data.targets` plus half the penalty, by Newton's method (IRLS)."""

    engine: Engine
    settings: RidgeSettings
    data: TrainingData
    least_squares: LeastSquares

    def solve(self, hidden: Chain, head: Readout | None, is_automatic: bool) -> Solution:
        """Choose alpha on the folds, and then fit the readout on all the rows.

        `head` is an output layer that was trained with the hidden layers, so it is near the
        optimum. If alpha `is_automatic`, one step from it takes in all the rows, and more would
        overfit.
        """
        settings, data, targets = self.settings, self.data, self.data.labelled
        start = head or constant_readout(targets, data.sample, hidden[-1].shape[1])
        step = Linearised(targets, targets.loss, (*hidden, start)).suited_to(data.sample)
        if head and is_automatic:
            return self.least_squares(settings, self._rows(step, data.folds, [step]), hidden)
        tuning = None
        if data.folds or settings.tunes:
            tuning = self._tune_on_folds(hidden, step)
            hidden = tuning.hidden
            step = self._relinearise(step, hidden, tuning.readout)
            penalty = replace(settings.penalty, alpha=tuning.alpha)
            settings = replace(settings, penalty=penalty, chooses_width=False)
        # Newton's steps are short when a row's classes share one curvature, and at the pinball
        # loss's kink, so L-BFGS finishes those fits.
        is_slow = isinstance(step.loss, Quantile) or (
            isinstance(step.loss, LogLoss) and targets.width > 1
        )
        by_lbfgs = is_slow and settings.penalty.is_plain_ridge
        limits = (_TUNING[0], 2 if tuning else _TUNING[1]) if by_lbfgs else _FITTING
        fit, step, has_converged = self._iterate(settings, hidden, step, *limits)
        if by_lbfgs:
            fit, has_converged = self._finish_by_lbfgs(fit, step)
        if not has_converged:
            warn_unconverged(
                f"loss={step.loss.name!r} did not converge. Raise alpha, or use fewer units."
            )
        if tuning is None:
            return fit
        return replace(tuning, hidden=fit.hidden, system=fit.system, coef=fit.coef)

    def _tune_on_folds(self, hidden: Chain, step: Linearised) -> Solution:
        """Take Newton steps on every fold, retuning alpha each time because the weights change."""
        tol, max_iter = _TUNING
        folds = [replace(fold, held_out=None) for fold in self.data.folds]
        steps = [step] * len(folds)
        for n_taken in range(max_iter):
            loss = tuning_loss(self.data.labelled.loss, n_taken)
            step, *steps = (
                replace(s, loss=loss).suited_to(self.data.sample) for s in (step, *steps)
            )
            fit = self.least_squares(self.settings, self._rows(step, folds, steps), hidden)
            steps = [self._relinearise(step, fit.hidden, readout) for readout in fit.by_fold]
            last, step = (
                step,
                steps[0] if steps else self._relinearise(step, fit.hidden, fit.readout),
            )
            if step.distance(last, self.data.sample) < tol:
                break
            fit.system.free_factor()
        return fit

    def _relinearise(self, step: Linearised, hidden: Chain, readout: Readout) -> Linearised:
        return replace(step, layers=(*hidden, readout)).suited_to(self.data.sample)

    def _rows(
        self, step: Linearised, folds: Sequence[Fold] = (), steps: Sequence[Linearised] = ()
    ) -> TrainingData:
        """Return the least-squares data for Newton `step`. Each fold uses its own of `steps`."""
        data = self.data
        own = [
            replace(
                fold, train=fold.train.then(s), held_out=fold.held_out and fold.held_out.then(s)
            )
            for fold, s in zip(folds, steps, strict=False)
        ]
        held_out = data.held_out and data.held_out.then(step)
        changes: dict[str, Any] = {"targets": step, "held_out": held_out, "folds": ()}
        return replace(data, train=data.train.then(step), **changes).on(own)

    def _iterate(
        self, settings: RidgeSettings, hidden: Chain, step: Linearised, tol: float, max_iter: int
    ) -> tuple[Solution, Linearised, bool]:
        """Take Newton steps on all the rows, until the sample's scores move by less than `tol`."""
        for _ in range(max_iter):
            fit, last = self.least_squares(settings, self._rows(step), hidden), step
            step = self._relinearise(step, fit.hidden, fit.readout)
            has_converged = step.distance(last, self.data.sample) < tol
            if has_converged:
                break
            fit.system.free_factor()
        return fit, step, has_converged

    def _finish_by_lbfgs(self, fit: Solution, step: Linearised) -> tuple[Solution, bool]:
        """Finish by L-BFGS, preconditioned by the last system. Also return whether it converged."""
        system, data, shape = fit.system, self.data, (len(fit.coef) + 1, fit.coef.shape[1])
        network = Perceptron((Dense(fit.coef, fit.intercept, "identity"),), step.loss)
        parts = [rows.then(*fit.hidden) for rows in (data.train, data.held_out) if rows]

        def evaluate(x: np.ndarray) -> Point:
            reduction, coef = Backpropagate(network.at(x), data.labelled), x[: fit.coef.size]
            slopes = [self.engine.reduce(rows, reduction, None) for rows in parts]
            penalty_gradient = fit.alpha * np.r_[coef, 0 * x[len(coef) :]]
            gradient = sum(slope.gradient for slope in slopes) + penalty_gradient
            loss = sum(slope.loss for slope in slopes) + fit.alpha / 2 * coef @ coef
            return Point(x, loss, gradient)

        def precondition(gradient: np.ndarray) -> np.ndarray:
            slopes, last = gradient.reshape(shape)[:-1], gradient.reshape(shape)[-1]
            move = system.safe_factor(fit.alpha).solve(slopes - np.outer(system.h_mean, last))
            return np.vstack([move, last / system.weight - system.h_mean @ move]).ravel()

        optimiser = LBFGS(20, precondition if isinstance(system, DirectSystem) else None, 0.01)
        point = evaluate(flat(network.layers, np.dtype(np.float64)))
        for _ in range(_MOST_STEPS):
            last, point = point, optimiser.step(evaluate, point) or point
            if last.loss - point.loss <= _LEAST_GAIN * last.loss:
                break
        coef, intercept = point.x.reshape(shape)[:-1], point.x.reshape(shape)[-1]
        return fit.moved_to(coef, intercept), last.loss - point.loss <= _SLIGHT_GAIN * last.loss
