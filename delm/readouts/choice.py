"""Choose the readout's solver from the settings, the estimated cost and the memory available."""

from delm.data.dataset import Dataset
from delm.engine.passes import Engine
from delm.engine.tiles import Tiling
from delm.readouts.base import Problem, Solver
from delm.readouts.conjugate import Conjugate
from delm.readouts.exact import Direct, Dual
from delm.readouts.tiled import Tiled


def preferred(problem: Problem) -> Solver:
    """Return the requested solver, or else the cheapest. The hardware never affects the choice."""
    solvers = Direct(problem), Dual(problem), Conjugate(problem, Direct(problem))
    name = problem.settings.solver
    if name == "auto":
        return min(
            (each for each in solvers if not each.unsupported_reason()), key=lambda s: s.effort()
        )
    solver = next(each for each in solvers if each.name == name)
    if reason := solver.unsupported_reason():
        raise ValueError(f"solver={name!r} {reason}. Use solver='auto'.")
    return solver


def choose_solver(engine: Engine, rows: Dataset, problem: Problem) -> Solver:
    """Return the preferred solver, with its matrix tiled over the workers if memory requires it."""
    solver = preferred(problem)
    try:
        solver.check(engine, rows)
        return solver
    except MemoryError as error:
        if isinstance(solver, Dual) or not Tiled.suits(problem.settings):
            raise
        if engine.is_local:
            raise MemoryError(f"{error} A cluster can spread it over its workers.") from None
    tiled = Tiled(problem, Tiling(engine, problem.n_units))
    tiled.check(engine, rows)
    return Conjugate(problem, tiled) if isinstance(solver, Conjugate) else tiled
