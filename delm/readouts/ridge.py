"""The ridge readout that ends every supervised model."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from delm.data.batch import Batch
from delm.fitting.forecast import Work
from delm.fitting.recipe import Finished, Fitted, Head, Job, Recipe
from delm.fitting.reductions import with_float64_retry
from delm.fitting.survey import CALIBRATION_ROWS, FEWEST_TO_HOLD_OUT, Needs
from delm.fitting.training_data import TrainingData
from delm.fitting.weighting import ByAge
from delm.layers import Chain, Dense, Ramps, Readout
from delm.losses import SquaredError
from delm.maths.ridge import DirectSystem, LostPrecision
from delm.readouts.base import Problem, RidgeSettings, Solution
from delm.readouts.calibration import calibration_bytes, calibration_of
from delm.readouts.choice import fitting_solver
from delm.readouts.learner import Learner
from delm.readouts.newton import Newton
from delm.readouts.online import learn_from
from delm.readouts.stream import Stream

# With fewer rows, generalised cross-validation is a steadier guide than held-out rows are.
_FEWEST_TO_TUNE_ON = 2000
_USUAL_REWEIGHTINGS = 12
_FEWEST_ROWS_IN_FLOAT32 = 4096  # below which it would save no time worth having
_MOST_ROUNDING = 0.01  # of a unit, whose values spread by about 1
# A small alpha lets units that nearly cancel carry large weights. They gain little on held-out
# rows, and fly apart on a combination of columns that never occurred, as in a new date or group.
_LEAST_SHARE = 3e-3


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
        if self._may_round(job, hidden):
            rounded = *hidden[:-1], hidden[-1].in_precision(np.float32)
            # A retry needs the layer as it was: rounding makes dependent units differ by noise.
            with suppress(LostPrecision):
                return self._fit(job, data, rounded, findings, is_rounded=True)
        return self._fit(job, data, hidden, findings, is_rounded=False)

    def _fit(
        self, job: Job, data: TrainingData, hidden: Chain, findings: Any, is_rounded: bool
    ) -> Finished:
        ridge, penalty, findings = self, self.penalty, findings or {}
        if job.recipe.uses_labels and data.held_out is None and not penalty.is_fixed:
            # Cross-validation would flatter the layers, which have learned from every row.
            ridge = replace(self, penalty=penalty.nearest(self.untuned_alpha * data.penalty_unit))
        elif "least_alpha" in findings:
            share = _LEAST_SHARE * data.is_grouped
            least = replace(penalty, least=findings["least_alpha"], least_share=share)
            ridge = replace(self, penalty=least)
        elif _may_meet_new_times(job):
            ridge = replace(self, penalty=replace(penalty, least_share=_LEAST_SHARE))
        if not self.needs_moments:  # which would be kept for rows that may show otherwise
            ridge = replace(ridge, n_links=findings.get("n_links", 0))
        if self.loss is None and not self.keeps_moments:  # sums serve only the squared error
            data = replace(data, targets=findings.get("targets", data.targets))
        least_squares = partial(self._least_squares, job, is_rounded)
        if data.labelled.loss == SquaredError():
            fit = least_squares(ridge, data, hidden)
        else:
            head = findings.get("head")
            newton = Newton(job.engine, ridge, data, least_squares)
            fit, data = newton.solve(hidden, head and Readout(*head), self.penalty.alpha == "auto")
        attributes: dict[str, Any] = {"alpha_": fit.alpha, "solver_": fit.solver}
        if fit.alpha_curve:
            attributes["alpha_curve_"] = fit.alpha_curve.as_dict("alpha")
        if fit.width_curve:
            attributes["width_curve_"] = fit.width_curve.as_dict("n_hidden")
        calibration = calibration_of(fit, data, penalty.l1_ratio)
        if calibration is None and data.is_grouped:  # CG has no solution without those rows
            calibration = calibration_of(fit, replace(data, probe_is_trained_on=True), 0)
        learner = None
        if self.keeps_moments:
            assert isinstance(fit.system, DirectSystem)
            ageing = ByAge(job.recipe.forgetting_factor, job.rows.n_rows)
            stream = Stream.after_fit(job.task, data, fit.system.moments, ageing)
            now = stream.n_changes
            learner = Learner(stream, fit.alpha, tuned_at=now, solved_at=now, calibrated_at=now)
        hidden = (*fit.hidden[:-1], fit.hidden[-1].in_float64()) if is_rounded else fit.hidden
        readout = data.labelled.readout(fit.coef, fit.intercept, hidden[-1].dtype)
        return Finished(hidden, readout, attributes, calibration, learner)

    def _may_round(self, job: Job, hidden: Chain) -> bool:
        """Whether to try solving a float64 model's readout from float32 hidden activations.

        A data frame is encoded in float64 however few digits it has. With `keep_moments`, the sums
        must be exact, so that `forget` can subtract rows from them.
        """
        is_open = job.recipe.dtype is None and job.recipe.standardize and not self.keeps_moments
        is_long_table = job.encoding is not None and job.rows.n_rows >= _FEWEST_ROWS_IN_FLOAT32
        last = hidden[-1]
        if not (is_open and is_long_table and isinstance(last, Dense | Ramps)):
            return False
        # A steep unit is the difference of two numbers as large as its bias.
        rounding = np.abs(last.bias).max(initial=0) * np.finfo(np.float32).eps
        return bool(last.dtype == np.float64 and rounding <= _MOST_ROUNDING)

    def updated(self, recipe: Recipe, fitted: Fitted | None, batch: Batch, classes: Any) -> Fitted:
        return learn_from(recipe, fitted, batch, classes)

    def _least_squares(
        self, job: Job, is_rounded: bool, settings: RidgeSettings, data: TrainingData, hidden: Chain
    ) -> Solution:
        row_flops = sum(layer.flops for layer in (*data.train.layers, *hidden))
        problem = self._problem(job, data.train.n_rows, row_flops, data.probe_is_about_to_rejoin)
        problem = replace(problem, settings=settings, n_units=hidden[-1].shape[1])
        solver = fitting_solver(job.engine, data.train, problem)
        solve = partial(solver.solve, job.engine, data)
        if not is_rounded:
            return with_float64_retry(solve, hidden, settings.needs_float64)
        if settings.needs_float64 or (fit := solve(hidden)).hidden[-1].dtype != np.float32:
            raise LostPrecision
        return fit


def _may_meet_new_times(job: Job) -> bool:
    return bool(job.encoding) and any(feature.span for feature in job.encoding.features)
