"""The direct and dual ridge solvers, which hold their whole matrix in one process."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from delm.data.dataset import Dataset
from delm.engine.passes import Engine
from delm.engine.plan import Cost
from delm.fitting.forecast import Work, mapping, moments
from delm.fitting.reductions import Blocks, Collect, moments_of
from delm.fitting.targets import Targets
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, Readout
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem, DualSystem, RidgeSystem
from delm.maths.symmetric import Symmetric, solving_bytes
from delm.maths.units import choose_width
from delm.readouts.base import Solution, Solver, error_on_folds


class Exact(Solver):
    """A ridge solver that forms its whole matrix in one pass, and then tries alphas in memory."""

    @abstractmethod
    def gather(
        self, engine: Engine, rows: Dataset, hidden: Chain, targets: Targets, label: str | None
    ) -> Any:
        """Reduce the rows, in one pass, to the mergeable statistics that `system` needs."""

    @abstractmethod
    def system(self, engine: Engine, gathered: Any, hidden: Chain, targets: Targets) -> Any: ...

    def solve(self, engine: Engine, data: TrainingData, hidden: Chain) -> Solution:
        settings, targets = self.problem.settings, data.labelled
        penalty, error = settings.penalty, error_on_folds(data, hidden)
        gathered = [self.gather(engine, data.train, hidden, targets, "Fitting the readout")]
        gathered += [self.gather(engine, f.train, hidden, targets, None) for f in data.folds[1:]]
        systems = [self.system(engine, each, hidden, targets) for each in gathered]
        alpha_curve = width_curve = None
        if not penalty.is_fixed:
            alpha_curve = penalty.choose(systems, targets.scale, data.n_distinct, error)
        alpha = penalty.chosen(alpha_curve)
        if settings.chooses_width:
            width_curve = choose_width(systems, alpha, error)
            units = np.arange(width_curve.best)
            gathered = [each.select_units(units) for each in gathered]
            hidden = (*hidden[:-1], hidden[-1].select_units(units))
            systems = [self.system(engine, each, hidden, targets) for each in gathered]
        by_fold = [self._readout(each, alpha, targets) for each in systems[: len(data.folds)]]
        if data.held_out is not None:
            del systems[:], gathered[1:]  # free the memory before the next pass
            gathered[0].merge(self.gather(engine, data.held_out, hidden, targets, None))
            systems = [self.system(engine, gathered[0], hidden, targets)]
        is_solved = by_fold and data.held_out is None
        coef = (by_fold[0] if is_solved else self._readout(systems[0], alpha, targets)).weights
        curves = alpha_curve, width_curve
        return Solution(hidden, systems[0], coef, alpha, self.name, *curves, by_fold)

    def _readout(self, system: RidgeSystem, alpha: float, targets: Targets) -> Readout:
        coef = self.problem.settings.penalty.solve(system, alpha, targets.scale)
        return Readout(coef, system.intercept(coef))

    def _require(self, engine: Engine, size: int, gathered_bytes: int, remedy: str) -> None:
        problem = self.problem
        solving = Symmetric.nbytes(size) + solving_bytes(
            size, problem.settings.penalty.may_be_zero or size <= 600
        )
        of_a_fold = gathered_bytes + max(gathered_bytes, solving)
        needed = problem.side_bytes + max(1, problem.n_folds) * of_a_fold
        engine.require(
            needed, f"The {self.name} solve for {problem.n_units:,} hidden units", remedy
        )


class Direct(Exact):
    """The primal solver, which factorises the n_units × n_units matrix HᵀH + αI."""

    name = "direct"

    def unsupported_reason(self) -> str | None:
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
        row_flops = work.row_flops + p.row_flops - 2 * p.fan_in * p.n_units
        return [replace(work, row_flops=max(1, p.n_folds) * row_flops)]

    def gather(
        self, engine: Engine, rows: Dataset, hidden: Chain, targets: Targets, label: str | None
    ) -> Moments:
        return moments_of(engine, rows, hidden, targets, label)

    def system(self, engine: Engine, gathered: Any, hidden: Chain, targets: Targets) -> Any:
        return DirectSystem(gathered, hidden[-1].dtype)


class Dual(Exact):
    """The dual solver, which factorises the n_rows × n_rows matrix HHᵀ + αI."""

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
    ) -> Blocks:
        return engine.reduce(rows.then(*hidden), Collect(rows.n_rows), label)

    def system(self, engine: Engine, gathered: Any, hidden: Chain, targets: Targets) -> Any:
        rows = gathered.joined()
        T = targets.matrix(rows.y, np.dtype(np.float64))
        return DualSystem(rows.X, T, rows.weights, engine.driver_device)
