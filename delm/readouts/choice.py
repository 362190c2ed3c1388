"""Choosing a solver, by what each says that it supports and costs."""

from delm.data.dataset import Dataset
from delm.engine.passes import Engine
from delm.engine.tiles import Tiling
from delm.readouts.base import Problem, Solver
from delm.readouts.conjugate import Conjugate
from delm.readouts.exact import Direct, Dual
from delm.readouts.tiled import Tiled


def preferred(problem: Problem) -> Solver:
    """The solver that was asked for, or else the cheapest. It never depends on the machines."""
    solvers = Direct(problem), Dual(problem), Conjugate(problem, Direct(problem))
    if (name := problem.settings.solver) == "auto":
        return min((each for each in solvers if not each.objection()), key=lambda s: s.effort())
    solver = next(each for each in solvers if each.name == name)
    if objection := solver.objection():
        raise ValueError(f"solver={name!r} {objection}. Use solver='auto'.")
    return solver


def fitting_solver(engine: Engine, rows: Dataset, problem: Problem) -> Solver:
    """The preferred solver, with its matrix spread over the workers if no process can hold it."""
    try:
        (solver := preferred(problem)).check(engine, rows)
        return solver
    except MemoryError as error:
        if isinstance(solver, Dual) or not Tiled.suits(problem.settings):
            raise
        if engine.is_local:
            raise MemoryError(f"{error} A cluster can spread it over its workers.") from None
    (tiled := Tiled(problem, Tiling(engine, problem.n_units))).check(engine, rows)
    return Conjugate(problem, tiled) if isinstance(solver, Conjugate) else tiled
