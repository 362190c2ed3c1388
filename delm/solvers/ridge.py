"""The ridge readout that ends every supervised model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from delm.data.batch import Batch
from delm.fitting.forecast import Work
from delm.fitting.recipe import Finished, Fitted, Head, Job, Recipe
from delm.fitting.reductions import with_float64_retry
from delm.fitting.survey import CALIBRATION_ROWS, FEWEST_TO_HOLD_OUT, Needs, TrainingData
from delm.fitting.targets import LogTargets, RealTargets
from delm.fitting.validation import warn_unconverged
from delm.fitting.weighting import ByAge, ByError
from delm.layers import Chain, Readout
from delm.maths.ridge import DirectSystem
from delm.solvers.base import Problem, RidgeSettings, Solution
from delm.solvers.calibration import calibration_bytes, calibration_of
from delm.solvers.choice import fitting_solver
from delm.solvers.learner import Learner
from delm.solvers.online import learn_from
from delm.solvers.poisson import Linearised
from delm.solvers.stream import Stream

# With fewer rows, generalised cross-validation is a steadier guide than held-out rows are.
_FEWEST_TO_TUNE_ON = 2000
# For each loss and phase: how far the predictions may still move, and the most solves.
_TUNING = {"huber": (0.05, 10), "poisson": (0.03, 8)}
_FITTING = {"huber": (1e-3, 50), "poisson": (1e-4, 50)}
_USUAL_REWEIGHTINGS = 12

# Gives the step that reweights the rows for a fit, and how far it has moved from the last step.
Reweigh = Callable[[Solution, Any], tuple[Any, float]]


@dataclass(frozen=True)
class Ridge(RidgeSettings, Head):
    """Tunes, solves and calibrates a linear map from the last hidden layer."""

    def needs(self, job: Job) -> Needs:
        fewest = FEWEST_TO_HOLD_OUT if job.recipe.uses_labels else _FEWEST_TO_TUNE_ON
        return Needs(
            fewest if self.tunes else None,
            sample_rows=CALIBRATION_ROWS * self.reweights,
            probe_rows=CALIBRATION_ROWS,
        )

    def works(self, job: Job) -> list[Work]:
        if self.loss == "poisson" and (job.task != "regression" or job.n_targets > 1):
            raise ValueError(
                "loss='poisson' is for one target of counts or amounts. Use a regressor, and one "
                "for each target."
            )
        problem = self._problem(
            job, job.n_augmented_rows, job.below.row_flops, bool(job.recipe.augment)
        )
        works = fitting_solver(job.engine, job.rows, problem).works()
        job.engine.require(
            calibration_bytes(problem, job.task),
            f"Calibrating {job.n_targets:,} outputs on {job.width:,} hidden units",
            "Use more memory, or fit fewer targets at a time.",
        )
        n_solves = _USUAL_REWEIGHTINGS if self.reweights else 1
        return [replace(work, n_passes=n_solves * work.n_passes) for work in works]

    def _problem(self, job: Job, n_rows: int, row_flops: int, calibrates_early: bool) -> Problem:
        return Problem(
            self, n_rows, job.width, job.n_targets, job.below.fan_in, row_flops, calibrates_early
        )

    def fit(self, job: Job, data: TrainingData, hidden: Chain, findings: Any) -> Finished:
        ridge, penalty = self, self.penalty
        if job.recipe.uses_labels and data.held_out is None and not penalty.is_fixed:
            # Cross-validation would flatter the layers, which have learned from every row.
            ridge = replace(self, penalty=penalty.nearest(self.untuned_alpha))
        elif "least_alpha" in (findings or {}):
            ridge = replace(self, penalty=replace(penalty, least=findings["least_alpha"]))
        if self.loss == "poisson":
            data = _on_a_log_scale(data)
        fit = (ridge._by_reweighting if self.reweights else ridge._least_squares)(job, data, hidden)
        attributes: dict[str, Any] = {"alpha_": fit.alpha, "solver_": fit.solver}
        if fit.alpha_curve:
            attributes["alpha_curve_"] = fit.alpha_curve.as_dict("alpha")
        if fit.width_curve:
            attributes["width_curve_"] = fit.width_curve.as_dict("n_hidden")
        calibration = calibration_of(fit, data, penalty.l1_ratio)
        learner = None
        if self.keeps_moments:
            assert isinstance(fit.system, DirectSystem)
            ageing = ByAge(job.recipe.forgetting_factor, job.rows.n_rows)
            stream = Stream.after_fit(job.task, data, fit.system.moments, ageing)
            now = stream.n_changes
            learner = Learner(stream, fit.alpha, tuned_at=now, solved_at=now, calibrated_at=now)
        readout = data.labelled.readout(fit.coef, fit.intercept, fit.hidden[-1].dtype)
        return Finished(fit.hidden, readout, attributes, calibration, learner)

    def updated(self, recipe: Recipe, fitted: Fitted | None, batch: Batch, classes: Any) -> Fitted:
        return learn_from(recipe, fitted, batch, classes)

    def _least_squares(self, job: Job, data: TrainingData, hidden: Chain) -> Solution:
        row_flops = sum(layer.flops for layer in (*data.train.layers, *hidden))
        problem = self._problem(job, data.train.n_rows, row_flops, data.probe_is_about_to_rejoin)
        solver = fitting_solver(
            job.engine, data.train, replace(problem, n_units=hidden[-1].shape[1])
        )
        return with_float64_retry(
            partial(solver.solve, job.engine, data), hidden, self.needs_float64
        )

    def _by_reweighting(self, job: Job, data: TrainingData, hidden: Chain) -> Solution:
        """Minimise Huber's loss or Poisson's deviance, by a series of weighted problems.

        The weights change which alpha is best, so the tuning is repeated until they nearly settle.
        """
        tuning: Reweigh
        fitting: Reweigh
        if isinstance(data.targets, LogTargets):
            start = Linearised(data.targets)
            fit = self._least_squares(job, data.reweighted(start), hidden)
            tuning = fitting = partial(_poisson_step, start, data)
        else:
            fit = self._least_squares(job, data, hidden)
            tuning, fitting = (partial(_huber_step, power, data) for power in (2, 1))
        if self.tunes:
            fit, _ = self._settled(job, data, hidden, fit, tuning, *_TUNING[self.loss])
        curves: dict[str, Any] = {"alpha_curve": fit.alpha_curve, "width_curve": fit.width_curve}
        tuned = replace(self, penalty=replace(self.penalty, alpha=fit.alpha), chooses_width=False)
        fit, has_converged = tuned._settled(
            job, data, fit.hidden, fit, fitting, *_FITTING[self.loss]
        )
        if not has_converged:
            warn_unconverged(f"loss={self.loss!r} did not settle. Raise alpha, or use fewer units.")
        return replace(fit, **curves)

    def _settled(
        self,
        job: Job,
        data: TrainingData,
        hidden: Chain,
        fit: Solution,
        reweigh: Reweigh,
        tol: float,
        max_iter: int,
    ) -> tuple[Solution, bool]:
        """Solve again until the sample's predictions move by less than `tol`."""
        step, _ = reweigh(fit, None)
        for _ in range(max_iter):
            fit.system.forget_factor()
            fit = replace(self._least_squares(job, data.reweighted(step), hidden), reweighting=step)
            step, move = reweigh(fit, step)
            if move < tol:
                return fit, True
        return fit, False


def _layers_of(fit: Solution) -> Chain:
    return *fit.hidden, Readout(fit.coef, fit.intercept)


def _huber_step(power: int, data: TrainingData, fit: Solution, last: Any) -> tuple[ByError, float]:
    """Weigh rows by their errors. The move is in units of the threshold."""
    sample: Any = data.sample
    step = ByError(_layers_of(fit), data.labelled, power).suited_to(sample)
    moves = np.linalg.norm(step.errors(sample) - (last or step).errors(sample), axis=1)
    return step, np.average(moves, weights=sample.weights) / step.threshold


def _poisson_step(
    start: Linearised, data: TrainingData, fit: Solution, last: Any
) -> tuple[Linearised, float]:
    """Linearise at a fit. The move is that of the predictions, as a share of their sum."""
    sample: Any = data.sample
    step = start.at(_layers_of(fit))
    now, before = (np.exp(each.logarithms(sample))[:, 0] for each in (step, last or step))
    return step, sample.weights @ np.abs(now - before) / (sample.weights @ now)


def _on_a_log_scale(data: TrainingData) -> TrainingData:
    """Make the targets the logarithms of the means of y."""
    amounts = data.targets
    assert isinstance(amounts, RealTargets)
    if (mean := float(amounts.mean[0])) <= 0:
        raise ValueError("loss='poisson' needs counts or amounts: none negative, and not all zero.")
    # By Samuelson's inequality, no row of equal weight lies further out than this.
    highest = float(np.log(mean + amounts.scale[0] * data.n_rows**0.5))
    return replace(data, targets=LogTargets(np.zeros(1), np.ones(1), amounts, highest))
