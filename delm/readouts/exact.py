"""The solvers that form their whole matrix in one process: direct, and dual."""

import warnings
from abc import abstractmethod
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar, cast

import numpy as np

from delm.data.dataset import Dataset
from delm.engine.passes import Engine
from delm.engine.plan import Cost
from delm.fitting.forecast import Work, mapping, moments
from delm.fitting.newton import Linearised
from delm.fitting.reductions import Collect, moments_of
from delm.fitting.sampling import most_sampled_rows, tempered_inputs
from delm.fitting.targets import ClassTargets, Targets
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, Dense, Ramps, apply
from delm.losses import LogLoss, Tweedie
from delm.maths.alpha import Curve, by_gcv, by_leave_one_out, by_left_out_loss
from delm.maths.calibration import equivalent_rows
from delm.maths.hashing import row_keys
from delm.maths.ridge import DirectSystem, DualSystem
from delm.maths.symmetric import Symmetric, solving_bytes
from delm.maths.units import choose_width
from delm.readouts.base import Solution, Solver, held_out_error
from delm.readouts.calibration import calibration_of, weights_to_leave_out
from delm.readouts.penalty import LeavingOut

_EVEN_ENOUGH = 0.5
_CANDIDATES = 6  # that are scored together
# Units that are so faint have a penalty that leaves them no part, and the layer keeps its width.
_FAINT = 2.0**-13
# GCV takes all the eigenpairs, which for a larger matrix cost more than the rest of the solve.
_LARGEST_FOR_GCV = 1200


class Exact(Solver):
    """Gathers the rows in one pass, then tunes and solves without another."""

    holds_its_matrix: ClassVar = True

    @abstractmethod
    def gather(
        self, engine: Engine, rows: Dataset, hidden: Chain, targets: Targets, label: str | None
    ) -> Any:
        """Reduce the rows to something that merges, and that `system` takes."""

    @abstractmethod
    def system(self, engine: Engine, gathered: Any, hidden: Chain, targets: Targets) -> Any: ...

    def tuned(self, engine: Engine, data: TrainingData, system: Any, hidden: Chain) -> Curve:
        """Choose alpha."""
        judges = held_out_error(engine, data, hidden), _leaving_out(data, system, hidden)
        penalty = self.problem.settings.penalty
        curve = penalty.choose(system, data.labelled.scale, data.n_independent, *judges)
        if penalty.alpha == "auto" and not penalty.l1_ratio and _wants_second_opinion(data, system):
            return curve.at_least(by_gcv(system, data.n_independent).best)
        return curve

    def solve(self, engine: Engine, data: TrainingData, hidden: Chain) -> Solution:
        settings, targets = self.problem.settings, data.labelled
        penalty = settings.penalty
        gathered = self.gather(engine, data.train, hidden, targets, "Fitting the readout")

        @cache
        def system() -> Any:
            return self.system(engine, gathered, hidden, targets)

        def solved() -> Solution:
            coef = penalty.solve(system(), alpha, targets.scale)
            return Solution(hidden, system(), coef, alpha, self.name, alpha_curve, width_curve)

        alpha_curve = None if penalty.is_fixed else self.tuned(engine, data, system(), hidden)
        if alpha_curve and settings.n_links and self.holds_its_matrix:
            linear = self._tuned_on_links(engine, data, gathered, hidden)
            if linear.errors.min() < alpha_curve.errors.min():
                last, factors = cast(Ramps, hidden[-1]), np.full(hidden[-1].shape[1], _FAINT)
                factors[: settings.n_links] = 1
                gathered.scale_units(factors)
                alpha_curve, hidden = linear, (*hidden[:-1], last.scaled(factors))
                system.cache_clear()
        alpha = penalty.chosen(alpha_curve)
        judge = data.n_independent, held_out_error(engine, data, hidden)
        if width_curve := choose_width(system(), alpha, *judge) if settings.chooses_width else None:
            units = np.arange(width_curve.best)
            gathered = gathered.of_units(units)
            hidden = (*hidden[:-1], hidden[-1].of_units(units))
            system.cache_clear()
        calibration = None
        if data.probe_is_about_to_rejoin:
            calibration = calibration_of(solved(), replace(data, rejoining=None), penalty.l1_ratio)
        if data.rejoining is not None:
            system.cache_clear()
            gathered.merge(self.gather(engine, data.rejoining, hidden, targets, None))
        return replace(solved(), calibration=calibration)

    def _tuned_on_links(
        self, engine: Engine, data: TrainingData, gathered: Any, hidden: Chain
    ) -> Curve:
        links = np.arange(self.problem.settings.n_links)
        hidden = *hidden[:-1], hidden[-1].of_units(links)
        system = self.system(engine, gathered.of_units(links), hidden, data.labelled)
        with warnings.catch_warnings(action="ignore"):  # of a list of alphas that is too short
            return self.tuned(engine, data, system, hidden)

    def _require(self, engine: Engine, size: int, gathered_bytes: int, remedy: str) -> None:
        problem = self.problem
        solving = Symmetric.nbytes(size) + solving_bytes(
            size, problem.settings.penalty.may_be_zero or size <= 600
        )
        needed = problem.side_bytes + gathered_bytes + max(gathered_bytes, solving)
        engine.require(
            needed, f"The {self.name} solve for {problem.n_units:,} hidden units", remedy
        )


def _wants_second_opinion(data: TrainingData, system: Any) -> bool:
    """Whether GCV should check alpha, since a held-out row of two classes says only one bit."""
    is_binary = isinstance(data.targets, ClassTargets) and data.targets.width == 2
    is_cheap = system.matrix.size <= _LARGEST_FOR_GCV and not system.is_constant
    return is_binary and is_cheap and data.rejoining is not None


def _leaving_out(data: TrainingData, system: Any, hidden: Chain) -> LeavingOut | None:
    """Judge alpha by leaving out each row, where none are held out and GCV would mislead."""
    rows, step = data.probe, data.targets
    if rows is None or data.held_out is not None:
        return None
    if isinstance(step, Linearised):
        # Under these, overfitted rows lose their weight, and so hide from squared errors.
        if not isinstance(step.loss, Tweedie | LogLoss):
            return None

        def loss_of(scores: np.ndarray) -> float:
            losses = step.losses(scores[:, None], rows.y)[:, 0]
            return float(np.average(losses, axis=0, weights=rows.weights).min())

        own = step(replace(rows, weights=weights_to_leave_out(rows.weights, data.typical_weight)))
        H = apply(hidden, rows.X)
        return partial(by_left_out_loss, system, H, own.y, own.weights, loss_of)
    if len(rows) < data.n_independent or equivalent_rows(rows.weights) > _EVEN_ENOUGH * len(rows):
        return None
    H, T = apply(hidden, rows.X), data.labelled.matrix(rows.y, np.dtype(np.float64))
    return partial(by_leave_one_out, H, T, rows.weights, tempered_inputs(rows))


class Direct(Exact):
    """Solves a system as large as the last hidden layer, from the moments."""

    name = "direct"

    def objection(self) -> str | None:
        return None

    def effort(self) -> float:
        return self.problem.n_units**2 + self.problem.row_flops

    def check(self, engine: Engine, rows: Dataset) -> None:
        problem = self.problem
        n_bytes = Symmetric.nbytes(self.problem.n_units)
        self._require(engine, problem.n_units, n_bytes, "Use fewer units, or more memory.")
        state_bytes = n_bytes + 8 * problem.n_units * problem.n_targets
        engine.plan(rows, Cost(state_bytes, 4 * problem.fan_in * problem.n_units))

    def works(self) -> list[Work]:
        p = self.problem
        work = moments("Readout", 1, p.fan_in, p.n_units, p.n_targets, p.n_solves)
        return [replace(work, row_flops=work.row_flops + p.row_flops - 2 * p.fan_in * p.n_units)]

    def gather(
        self, engine: Engine, rows: Dataset, hidden: Chain, targets: Targets, label: str | None
    ) -> Any:
        return moments_of(engine, rows, hidden, targets, label)

    def system(self, engine: Engine, gathered: Any, hidden: Chain, targets: Targets) -> Any:
        return DirectSystem(gathered, hidden[-1].dtype)


class Dual(Exact):
    """Solves a system as large as the number of rows, from H itself."""

    name = "dual"

    def effort(self) -> float:
        return self.problem.n_rows * self.problem.n_units + self.problem.row_flops

    def check(self, engine: Engine, rows: Dataset) -> None:
        n_rows, n_units = self.problem.n_rows, self.problem.n_units
        is_smaller = n_rows <= n_units and engine.is_local
        remedy = "Use fewer units, or more memory." if is_smaller else "Use solver='direct'."
        self._require(engine, n_rows, 8 * n_rows * (n_units + 3 * self.problem.n_targets), remedy)

    def works(self) -> list[Work]:
        p = self.problem
        work = mapping("Readout (dual)", 1, p.fan_in, p.n_units)
        solving = p.n_solves * p.n_rows / 3
        state_bytes, driver_flops = 2 * p.n_rows * p.n_units, p.n_rows**2 * (p.n_units + solving)
        return [replace(work, state_bytes=state_bytes, driver_flops=driver_flops)]

    def gather(
        self, engine: Engine, rows: Dataset, hidden: Chain, targets: Targets, label: str | None
    ) -> Any:
        return engine.reduce(rows.then(*hidden), Collect(rows.n_rows), label)

    def system(self, engine: Engine, gathered: Any, hidden: Chain, targets: Targets) -> Any:
        T = targets.matrix((rows := gathered.joined()).y, np.dtype(np.float64))
        return DualSystem(rows.X, T, rows.weights, engine.driver_device)

    def tuned(self, engine: Engine, data: TrainingData, system: Any, hidden: Chain) -> Curve:
        targets = data.labelled
        if data.held_out is None:
            # The survey may only estimate this. If it is too high, an exact fit seems flawless.
            n_distinct = len(np.unique(row_keys(system.H)))
            if most_sampled_rows(data.input_width) <= n_distinct < data.n_independent:
                data = replace(data, n_independent=n_distinct)
        elif data.held_out.n_rows < _CANDIDATES * targets.width:
            # Their products with the rows then cost less than each candidate's coefficients.
            system, weights = system.by_kernel()
            hidden = *hidden, Dense(weights, -system.h_mean @ weights, "identity")
        return super().tuned(engine, data, system, hidden)
