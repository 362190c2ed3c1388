"""The ridge readout that ends every supervised model."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from delm.data.batch import Batch
from delm.fitting.forecast import Work
from delm.fitting.recipe import Finished, Fitted, Head, Job, Recipe
from delm.fitting.reductions import with_float64_retry
from delm.fitting.scaling import constant_columns
from delm.fitting.survey import CALIBRATION_ROWS, FEWEST_TO_HOLD_OUT, Needs, TrainingData
from delm.fitting.validation import warn_unconverged
from delm.fitting.weighting import ByAge, ByError
from delm.layers import Chain, Readout
from delm.maths.ridge import DirectSystem
from delm.solvers.base import Problem, RidgeSettings, Solution
from delm.solvers.calibration import calibration_bytes, calibration_of
from delm.solvers.choice import fitting_solver
from delm.solvers.learner import Learner
from delm.solvers.online import learn_from
from delm.solvers.stream import Stream

# With fewer rows, generalised cross-validation is a steadier guide than held-out rows are.
_FEWEST_TO_TUNE_ON = 2000
_HUBER_TUNING: dict[str, Any] = {"power": 2, "tol": 0.05, "max_iter": 10}
_HUBER_FITTING: dict[str, Any] = {"power": 1, "tol": 1e-3, "max_iter": 50}
_USUAL_HUBER_PASSES = 12


@dataclass(frozen=True)
class Ridge(RidgeSettings, Head):
    """Tunes, solves and calibrates a linear map from the last hidden layer."""

    def needs(self, job: Job) -> Needs:
        fewest = FEWEST_TO_HOLD_OUT if job.recipe.uses_labels else _FEWEST_TO_TUNE_ON
        return Needs(
            fewest if self.tunes else None,
            sample_rows=CALIBRATION_ROWS * self.is_robust,
            probe_rows=CALIBRATION_ROWS,
        )

    def works(self, job: Job) -> list[Work]:
        n_rows = job.rows.n_rows * (
            1 + (job.recipe.augment or {}).get("copies", 1) * bool(job.recipe.augment)
        )
        problem = self._problem(job, n_rows, job.below.row_flops, bool(job.recipe.augment))
        works = fitting_solver(job.engine, job.rows, problem).works()
        job.engine.require(
            calibration_bytes(problem, job.task),
            f"Calibrating {job.n_targets:,} outputs on {job.width:,} hidden units",
            "Use more memory, or fit fewer targets at a time.",
        )
        n_solves = _USUAL_HUBER_PASSES if self.is_robust else 1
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
        fit = (ridge._huber if self.is_robust else ridge._least_squares)(job, data, hidden)
        attributes: dict[str, Any] = {"alpha_": fit.alpha, "solver_": fit.solver}
        if fit.alpha_curve:
            attributes["alpha_curve_"] = fit.alpha_curve.as_dict("alpha")
        if fit.width_curve:
            attributes["width_curve_"] = fit.width_curve.as_dict("n_hidden")
        calibration, learner = calibration_of(fit, data, penalty.l1_ratio), None
        if self.keeps_moments:
            assert isinstance(fit.system, DirectSystem)
            ageing = ByAge(job.recipe.forgetting_factor, job.rows.n_rows)
            stream = Stream.after_fit(job.task, data, fit.system.moments, ageing)
            now = stream.n_changes
            learner = Learner(stream, fit.alpha, tuned_at=now, solved_at=now, calibrated_at=now)
            learner.constants = constant_columns(job, data)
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

    def _huber(self, job: Job, data: TrainingData, hidden: Chain) -> Solution:
        """Fit with Huber's loss by reweighting.

        Outliers mislead the tuning too, so it is repeated while they are weighed down.
        """
        fit = self._least_squares(job, data, hidden)
        if self.tunes:
            fit, _ = self._reweighted(job, data, hidden, fit, **_HUBER_TUNING)
        curves: dict[str, Any] = {"alpha_curve": fit.alpha_curve, "width_curve": fit.width_curve}
        tuned = replace(self, penalty=replace(self.penalty, alpha=fit.alpha), chooses_width=False)
        fit, has_converged = tuned._reweighted(job, data, fit.hidden, fit, **_HUBER_FITTING)
        if not has_converged:
            warn_unconverged("loss='huber' did not settle. Raise alpha, or use fewer units.")
        return replace(fit, **curves)

    def _reweighted(
        self,
        job: Job,
        data: TrainingData,
        hidden: Chain,
        fit: Solution,
        power: int,
        tol: float,
        max_iter: int,
    ) -> tuple[Solution, bool]:
        """Solve again until the sample's predictions move by less than `tol` of the threshold."""
        sample = data.sample
        assert sample is not None

        def by_errors_of(fit: Solution) -> ByError:
            layers = (*fit.hidden, Readout(fit.coef, fit.intercept))
            return ByError(layers, data.labelled, power).suited_to(sample)

        weights = by_errors_of(fit)
        for _ in range(max_iter):
            fit.system.forget_factor()
            fit = self._least_squares(job, data.reweighted(weights), hidden)
            fit = replace(fit, robust_weights=weights)
            previous, weights = weights, by_errors_of(fit)
            moves = np.linalg.norm(weights.errors(sample) - previous.errors(sample), axis=1)
            if np.average(moves, weights=sample.weights) < tol * weights.threshold:
                return fit, True
        return fit, False
