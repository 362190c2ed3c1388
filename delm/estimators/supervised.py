"""Any hidden layers under a ridge readout: its parameters, and fitting it."""

from collections.abc import Sequence
from dataclasses import field, replace
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from delm.compat import Interval, StrOptions
from delm.engine.dataset import Dataset
from delm.engine.passes import Engine
from delm.estimators.job import Fitted, Job
from delm.estimators.parameters import AUTO, FRACTION, NOT_NEGATIVE, parameter, with_parameters
from delm.estimators.predictors import Predictor
from delm.training.calibration import CALIBRATION_ROWS
from delm.training.forecast import Work
from delm.training.learner import Learner
from delm.training.penalty import Penalty
from delm.training.readout import FittedReadout, calibration_of, fit_readout
from delm.training.readout_settings import (
    ReadoutSettings,
    check_readout_fits,
    in_tiles,
    readout_works,
)
from delm.training.stack import Trainer, trained_stack
from delm.training.stream import Stream
from delm.training.survey import FEWEST_TO_HOLD_OUT, HoldOut, Needs, Task, TrainingData
from delm.training.targets import RealTargets
from delm.training.weighting import ByAge


@with_parameters
class Supervised(Predictor):
    alpha: float | str | Sequence[float] = parameter(
        AUTO, NOT_NEGATIVE, "array-like", default="auto"
    )
    l1_ratio: float = parameter(Interval(Real, 0, 1, closed="both"), default=0.0)
    loss: str = parameter(StrOptions({"squared_error", "huber"}), default="squared_error")
    solver: str = parameter(StrOptions({"auto", "direct", "dual", "cg"}), default="auto")
    keep_moments: bool = parameter("boolean", default=False)
    forgetting_factor: float = parameter(Interval(Real, 0, 1, closed="right"), default=1.0)
    validation_fraction: float = parameter(FRACTION, default=0.1)

    solver_: str = field(init=False)

    _has_supervised_layers: ClassVar[bool] = False

    def _penalty(self) -> Penalty:
        if isinstance(self.alpha, str):
            return Penalty(self.alpha, self.l1_ratio)
        alphas = np.asarray(self.alpha)
        if not alphas.ndim:
            return Penalty(float(alphas), self.l1_ratio)
        is_valid = alphas.dtype.kind in "iuf" and ((alphas > 0) & (alphas < np.inf)).all()
        if not is_valid or alphas.ndim > 1 or not alphas.size:
            raise ValueError(f"A list for alpha must hold positive numbers, not {self.alpha!r}.")
        return Penalty(tuple(map(float, alphas)), self.l1_ratio)

    def _readout_settings(self) -> ReadoutSettings:
        return ReadoutSettings(
            self._penalty(),
            self.solver,
            self.loss == "huber",
            self.keep_moments,
            self._picks_width,
            self._readout_tol,
        )

    @property
    def _readout_tol(self) -> float:
        """In a model whose layers iterate, `tol` is theirs."""
        return ReadoutSettings.tol if hasattr(self, "max_iter") else getattr(self, "tol", 1e-4)

    @property
    def _picks_width(self) -> bool:
        return False

    def _weighted(self, engine: Engine | None, rows: Dataset, task: Task) -> Dataset:
        if self.forgetting_factor == 1:
            return rows
        return replace(rows, steps=(ByAge(self.forgetting_factor, rows.n_rows), *rows.steps))

    def _survey(
        self, job: Job, hold_out: HoldOut | None = None, sample_rows: int = 0
    ) -> TrainingData:
        """Refuses, before any work, a readout that memory cannot hold."""
        settings = self._readout_settings()
        self._works(job)
        if self.augment:  # a row's copies would flatter any cross-validation
            hold_out = HoldOut(self.validation_fraction, FEWEST_TO_HOLD_OUT)
        needs = Needs(
            hold_out=hold_out or settings.hold_out(self.validation_fraction),
            sample_rows=sample_rows or CALIBRATION_ROWS * settings.is_robust,
            probe_rows=CALIBRATION_ROWS,
            layers_are_supervised=self._has_supervised_layers or bool(self.augment),
        )
        return job.survey(needs)

    def _settings_on_seen_rows(self, data: TrainingData, fallback: float) -> ReadoutSettings:
        """With no rows held out, cross-validation would flatter the supervised layers."""
        settings = self._readout_settings()
        if (penalty := settings.penalty).is_fixed or data.held_out is not None:
            return settings
        listed = penalty.alpha if isinstance(penalty.alpha, tuple) else [fallback]
        alpha = min(listed, key=lambda value: abs(value - fallback))
        return replace(settings, penalty=replace(penalty, alpha=alpha))

    def _readout_works(self, job: Job, sizes: list[int], fan_in: int | None = None) -> list[Work]:
        settings, shape = self._readout_settings(), (fan_in or [job.width, *sizes][-2], sizes[-1])
        tiling = check_readout_fits(job.engine, job.rows, shape, job.n_targets, settings)
        first, *rest = readout_works(settings, job.rows.n_rows, shape, job.n_targets)
        return [in_tiles(first, tiling, job.rows.n_rows, shape[0]) if tiling else first, *rest]

    def _train_stack(
        self,
        job: Job,
        data: TrainingData,
        trainers: Sequence[Trainer],
        settings: ReadoutSettings | None = None,
        **caching: bool,
    ) -> Fitted:
        settings = settings or self._readout_settings()
        with trained_stack(job.engine, data, trainers, **caching) as (chains, last_input):
            fit = fit_readout(job.engine, last_input, chains[-1], settings)
            calibration = calibration_of(fit, last_input, self.l1_ratio)
        attributes: dict[str, Any] = {"alpha_": fit.alpha, "solver_": fit.solver}
        if fit.alpha_curve:
            attributes["alpha_curve_"] = fit.alpha_curve.as_dict("alpha")
        if fit.width_curve:
            attributes["width_curve_"] = fit.width_curve.as_dict("n_hidden")
        targets = data.labelled
        if not isinstance(targets, RealTargets):
            attributes["classes_"] = targets.classes
        return Fitted(
            data.preprocessing,
            [*chains[:-1], fit.hidden],
            attributes,
            targets.readout(fit.coef, fit.intercept, fit.hidden[-1].dtype),
            calibration=calibration,
            learner=self._learner_after(job, data, fit) if self.keep_moments else None,
        )

    def _learner_after(self, job: Job, data: TrainingData, fit: FittedReadout) -> Learner:
        ageing = ByAge(self.forgetting_factor, job.rows.n_rows)
        stream = Stream.after_fit(job.task, data, fit.moments, ageing)
        now = stream.n_changes
        return Learner(stream, fit.alpha, tuned_at=now, solved_at=now, calibrated_at=now)

    @property
    def n_hidden_(self) -> int:
        return self._layers()[-1].shape[1]

    @property
    def alpha_(self) -> float:
        return float(self._solved("alpha_"))

    @property
    def alpha_curve_(self) -> dict[str, np.ndarray]:
        return dict(self._solved("alpha_curve_"))

    def _solved(self, name: str) -> Any:
        _ = self._readout
        if name not in self.__dict__:
            raise AttributeError(f"There is no {name}, because alpha was not chosen or used.")
        return self.__dict__[name]
