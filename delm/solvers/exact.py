"""The solvers that form their whole matrix in one process: direct, and dual."""

import warnings
from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, cast

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.engine.passes import Engine
from delm.engine.plan import Cost
from delm.fitting.forecast import Work, mapping, moments
from delm.fitting.newton import Linearised
from delm.fitting.reductions import Collect, moments_of
from delm.fitting.survey import TrainingData
from delm.fitting.targets import Targets
from delm.layers import Chain, Ramps, apply
from delm.maths.alpha import Curve
from delm.maths.calibration import equivalent_rows
from delm.maths.ridge import DirectSystem, DualSystem
from delm.maths.symmetric import Symmetric, solving_bytes
from delm.maths.units import choose_width
from delm.solvers.base import Solution, Solver, held_out_error
from delm.solvers.calibration import calibration_of

_EVEN_ENOUGH = 0.5
# Units that are so faint have a penalty that leaves them no part, and the layer keeps its width.
_FAINT = 2.0**-13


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

    def solve(self, engine: Engine, data: TrainingData, hidden: Chain) -> Solution:
        settings, targets = self.problem.settings, data.labelled
        penalty = settings.penalty
        gathered = self.gather(engine, data.train, hidden, targets, "Fitting the readout")

        def system() -> Any:
            return self.system(engine, gathered, hidden, targets)

        def solved() -> Solution:
            coef = penalty.solve(equations := system(), alpha, targets.scale)
            return Solution(hidden, equations, coef, alpha, self.name, alpha_curve, width_curve)

        def tuned(found: Any, layers: Chain) -> Curve:
            equations = self.system(engine, found, layers, targets)
            judge = data.n_independent, held_out_error(engine, data, layers)
            return penalty.choose(equations, targets.scale, *judge, _uneven_rows(data, layers))

        alpha_curve = None if penalty.is_fixed else tuned(gathered, hidden)
        if alpha_curve and settings.n_links and self.holds_its_matrix:
            units, last = np.arange(hidden[-1].shape[1]), cast(Ramps, hidden[-1])
            links = units[: settings.n_links]
            with warnings.catch_warnings(action="ignore"):
                linear = tuned(gathered.of_units(links), (*hidden[:-1], last.of_units(links)))
            if linear.errors.min() < alpha_curve.errors.min():
                gathered.scale_units(factors := np.where(units < len(links), 1, _FAINT))
                alpha_curve, hidden = linear, (*hidden[:-1], last.scaled(factors))
        alpha = penalty.chosen(alpha_curve)
        judge = data.n_independent, held_out_error(engine, data, hidden)
        if width_curve := choose_width(system(), alpha, *judge) if settings.chooses_width else None:
            units = np.arange(width_curve.best)
            gathered = gathered.of_units(units)
            hidden = (*hidden[:-1], hidden[-1].of_units(units))
        calibration = None
        if data.probe_is_about_to_rejoin:
            calibration = calibration_of(solved(), replace(data, rejoining=None), penalty.l1_ratio)
        if data.rejoining is not None:
            gathered.merge(self.gather(engine, data.rejoining, hidden, targets, None))
        return replace(solved(), calibration=calibration)

    def _require(self, engine: Engine, size: int, gathered_bytes: int, remedy: str) -> None:
        problem = self.problem
        solving = Symmetric.nbytes(size) + solving_bytes(
            size, problem.settings.penalty.may_be_zero or size <= 600
        )
        needed = problem.side_bytes + gathered_bytes + max(gathered_bytes, solving)
        engine.require(
            needed, f"The {self.name} solve for {problem.n_units:,} hidden units", remedy
        )


def _uneven_rows(data: TrainingData, hidden: Chain) -> Block | None:
    """All the distinct rows' H, T and weights, if they are few and weigh too unevenly for GCV."""
    rows = data.probe
    if rows is None or data.held_out is not None or len(rows) < data.n_independent:
        return None
    if isinstance(data.targets, Linearised):  # whose T changes from step to step
        return None
    if equivalent_rows(rows.weights) > _EVEN_ENOUGH * len(rows):
        return None
    T = data.labelled.matrix(rows.y, np.dtype(np.float64))
    return Block(apply(hidden, rows.X), T, rows.weights)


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
