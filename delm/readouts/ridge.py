"""The ridge readout: the recipe step that fits a supervised model's linear output layer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from delm.data.batch import Batch
from delm.engine.passes import Engine
from delm.fitting.forecast import Work
from delm.fitting.recipe import Head, Job, Recipe
from delm.fitting.reductions import with_float64_retry
from delm.fitting.results import Fitted, HeadResult, LinearModel, TrainedOutput
from delm.fitting.selection import ValidationSet
from delm.fitting.training_data import TrainingData, computed
from delm.input_types import Data
from delm.layers import Chain, Dense, Ramps, Readout
from delm.maths.ridge import DirectSystem, LostPrecision
from delm.readouts.base import Problem, RidgeSettings, Solution
from delm.readouts.choice import choose_solver, preferred
from delm.readouts.conjugate import Conjugate
from delm.readouts.learner import Learner
from delm.readouts.leave_one_out import left_out_scores
from delm.readouts.linear import linear_model, weight_signs
from delm.readouts.newton import Newton
from delm.readouts.online import learn_from
from delm.readouts.penalty import Penalty
from delm.readouts.stream import Stream

_USUAL_REWEIGHTINGS = 12  # the Newton steps that the forecast assumes: a fit usually takes 5 to 15
# The readout is solved on more than one fold only while the total flops stay below this.
_FLOPS_FOR_FOLDS = 1e10
_FEWEST_ROWS_IN_FLOAT32 = 4096  # with fewer rows, float32 would save too little time
_MOST_ROUNDING = 0.01  # the float32 error allowed in a unit, whose standard deviation is about 1
# The minimum alpha for tables with dates, relative to the mean of diag(HᵀH). A small alpha lets
# nearly cancelling units carry large weights. They gain little in validation, and diverge on unseen
# combinations of columns, such as a later date.
_LEAST_SHARE = 3e-3


@dataclass(frozen=True)
class Ridge(RidgeSettings, Head):
    """The head that tunes and solves a ridge regression on the last hidden layer."""

    @property
    def is_automatic(self) -> bool:
        return self.penalty.alpha == self.solver == "auto" and not self.needs_moments

    def needs_validation(self, job: Job) -> bool:
        """Return whether to hold out rows for tuning, interaction effects or calibration.

        A fixed ridge needs none if that would cost supervised layers training rows, or if
        `partial_fit` can calibrate it later.
        """
        if job.recipe.has_effects:
            return True
        return self.tunes or not (job.recipe.uses_labels or (job.is_partial and not job.codes))

    def linear_model(
        self, job: Job, data: TrainingData, itself: LinearModel | None
    ) -> LinearModel | None:
        if job.is_partial or not self.tunes:
            return None
        return itself or linear_model(job, data)

    def works(self, job: Job) -> list[Work]:
        if job.recipe.trainers[-1].has_own_readout:
            return []
        problem = self._problem(job, job.n_augmented_rows, job.width, job.below.row_flops)
        n_folds = job.n_folds * (job.needs_validation and not self._leaves_one_out(job))
        problem = replace(problem, n_folds=min(n_folds, self._most_folds(job.recipe, problem)))
        works = choose_solver(job.engine, job.rows, problem).works()
        n_solves = _USUAL_REWEIGHTINGS if self.reweights else 1
        return [replace(work, n_passes=n_solves * work.n_passes) for work in works]

    def _problem(self, job: Job, n_rows: int, n_units: int, row_flops: int) -> Problem:
        return Problem(self, n_rows, n_units, job.n_targets, job.below.fan_in, row_flops)

    def _leaves_one_out(self, job: Job) -> bool:
        """Return whether exact leave-one-out scores from a single solve can replace the folds."""
        recipe = job.recipe
        would_be_optimistic = (
            recipe.uses_labels or recipe.augment or job.codes or recipe.has_effects
        )
        is_plain = not (self.tunes or self.reweights or job.signs)
        return is_plain and not (would_be_optimistic or job.validation)

    def _most_folds(self, recipe: Recipe, problem: Problem) -> int:
        """Limit the folds by cost. Supervised layers allow one, having seen the others' rows."""
        if recipe.uses_labels:
            return 1
        solver = preferred(problem)
        if isinstance(solver, Conjugate):
            return 1
        return max(1, int(_FLOPS_FOR_FOLDS / (problem.n_rows * solver.effort())))

    def fit(
        self, job: Job, data: TrainingData, hidden: Chain, output: TrainedOutput | None
    ) -> HeadResult:
        if output and output.scores is not None:  # an ensemble averages its members' own outputs
            attributes = {"alpha_": output.least_alpha, "solver_": "minibatch"}
            return HeadResult(hidden, output.readout, attributes, output.targets, output.scores)
        if output and self.loss is None and not self.keeps_moments:  # moments need squared errors
            data = replace(data, targets=output.targets)
        row_flops = sum(layer.flops for layer in (*data.train.layers, *hidden))
        problem = self._problem(job, data.train.n_rows, hidden[-1].shape[1], row_flops)
        left_out = data.folds if self._leaves_one_out(job) and not data.is_grouped else ()
        if left_out:
            data = replace(data, folds=())
        else:
            data = data.on(data.folds[: self._most_folds(job.recipe, problem)])
        settings = replace(
            self, penalty=self._penalty(job, data, output.least_alpha if output else 0)
        )
        solve = partial(
            self._solve, job.engine, problem, settings, data, output.readout if output else None
        )
        fit = self._in_float32(job, hidden, solve) or solve(hidden, is_rounded=False)
        attributes = {"alpha_": fit.alpha, "solver_": fit.solver}
        if fit.alpha_curve:
            attributes["alpha_curve_"] = fit.alpha_curve.as_dict("alpha")
        if fit.width_curve:
            attributes["width_curve_"] = fit.width_curve.as_dict("n_hidden")
        pairs = zip(data.folds, fit.by_fold, strict=True)
        scores = [computed(fold.validation.then(*fit.hidden, own)).X for fold, own in pairs]
        for fold in left_out:
            rows, row_weight = computed(fold.validation), data.columns.weight / data.n_distinct
            scores.append(
                left_out_scores(fit, data.labelled, rows, row_weight, self.penalty.l1_ratio)
            )
        learner = None
        if self.keeps_moments:
            assert isinstance(fit.system, DirectSystem)
            stream = Stream.after_fit(job, data, fit.system.moments)
            now = stream.n_changes
            learner = Learner(stream, fit.alpha, tuned_at=now, solved_at=now, calibrated_at=now)
        return HeadResult(fit.hidden, fit.readout, attributes, data.targets, scores, learner)

    def _penalty(self, job: Job, data: TrainingData, least: float) -> Penalty:
        if job.recipe.uses_labels and not data.folds and not self.penalty.is_fixed:
            # Cross-validation would be optimistic, because the layers have trained on every row.
            return self.penalty.nearest(self.untuned_alpha * data.penalty_scale)
        features = job.encoding.features if job.encoding else ()
        meets_new_dates = any(each.span for each in features) and not job.recipe.uses_labels
        is_linear = job.recipe.trainers[-1].is_linear
        share = _LEAST_SHARE * (meets_new_dates and not is_linear)
        # With few groups, close errors cannot be told apart, and the larger alpha is safer.
        slack = 0.0
        if data.is_grouped and data.folds:
            slack = 0.5 / len(np.unique(ValidationSet.of(data.folds, data.labelled).rows.groups))
        signs = weight_signs(job, data)
        return replace(self.penalty, least=least, least_share=share, slack=slack, signs=signs)

    def _solve(
        self,
        engine: Engine,
        problem: Problem,
        settings: RidgeSettings,
        data: TrainingData,
        start: Readout | None,
        hidden: Chain,
        is_rounded: bool,
    ) -> Solution:
        least_squares = partial(_least_squares, engine, problem, is_rounded)
        if not data.labelled.loss.needs_newton:
            return least_squares(settings, data, hidden)
        newton = Newton(engine, settings, data, least_squares)
        return newton.solve(hidden, start, self.penalty.alpha == "auto")

    def _in_float32(
        self, job: Job, hidden: Chain, solve: Callable[..., Solution]
    ) -> Solution | None:
        """Solve with the last hidden layer in float32, or return None if that is too inaccurate."""
        if self._may_round(job, hidden):
            # Retry from the original layer, as rounding makes collinear units differ by noise.
            with suppress(LostPrecision):
                fit = solve((*hidden[:-1], hidden[-1].in_precision(np.float32)), is_rounded=True)
                return replace(fit, hidden=(*fit.hidden[:-1], fit.hidden[-1].in_float64()))
        return None

    def _may_round(self, job: Job, hidden: Chain) -> bool:
        """Return whether to try solving a float64 model's readout from float32 activations.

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

    def updated(
        self, recipe: Recipe, fitted: Fitted | None, batch: Batch, classes: Data | None
    ) -> Fitted:
        return learn_from(recipe, fitted, batch, classes)


def _least_squares(
    engine: Engine,
    problem: Problem,
    is_rounded: bool,
    settings: RidgeSettings,
    data: TrainingData,
    hidden: Chain,
) -> Solution:
    shape = {"n_units": hidden[-1].shape[1], "n_folds": len(data.folds)}
    solver = choose_solver(engine, data.train, replace(problem, settings=settings, **shape))
    solve = partial(solver.solve, engine, data)
    if not is_rounded:
        return with_float64_retry(solve, hidden, settings.needs_float64)
    fit = None if settings.needs_float64 else solve(hidden)
    if fit is None or fit.hidden[-1].dtype != np.float32:
        raise LostPrecision
    return fit
