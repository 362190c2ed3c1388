"""The ridge readout that ends every supervised model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from delm.engine.dataset import Block, Dataset
from delm.engine.passes import Engine
from delm.engine.plan import Cost, require_memory
from delm.layers import Chain, Readout
from delm.maths.alpha import by_gcv, by_held_out_error
from delm.maths.ridge import DirectSystem, DualSystem, LostPrecision, RidgeSystem
from delm.maths.symmetric import CHOLESKY_TILE, Symmetric
from delm.training.reductions import Collect, Gram
from delm.training.scores import held_out_losses
from delm.training.survey import HoldOut, TrainingData
from delm.training.targets import Targets


@dataclass(frozen=True)
class FittedReadout:
    """`hidden` is the chain that was given, in float64 if the fit needed that."""

    hidden: Chain
    readout: Readout
    alpha: float
    solver: str


def hold_out_for_alpha(alpha: float | str, fraction: float) -> HoldOut | None:
    """What a readout on unsupervised features needs. With few rows, GCV is the steadier guide."""
    return HoldOut(fraction, fewest_rows=2000) if alpha == "auto" else None


def choose_solver(solver: str, n_rows: int, n_units: int) -> str:
    return solver if solver != "auto" else "dual" if n_rows < n_units else "direct"


def check_readout_fits(
    engine: Engine,
    rows: Dataset,
    shape: tuple[int, int],
    n_targets: int,
    solver: str,
    alpha: float | str,
) -> None:
    """Refuse a readout, on a last hidden layer of this shape, that memory cannot hold."""
    n_inputs, n_units = shape
    dual = choose_solver(solver, rows.n_rows, n_units) == "dual"
    size = rows.n_rows if dual else n_units
    needed = 16 * n_inputs * n_units + (150 if alpha == "auto" else 32) * n_units * n_targets
    needed += 16 * size * n_units if dual else Symmetric.nbytes(size)
    needed += Symmetric.nbytes(size) + _solving_bytes(size, by_eigenvectors=alpha == 0)
    require_memory(
        needed,
        engine.driver.memory,
        f"The {'dual' if dual else 'direct'} solve for {n_units:,} hidden units",
        "Use solver='direct'." if size > n_units else "Use fewer units, or more memory.",
    )
    if not dual:
        engine.plan(rows, Cost(Symmetric.nbytes(size), work_bytes=4 * n_inputs * n_units))


def _solving_bytes(size: int, by_eigenvectors: bool) -> int:
    return 24 * size**2 if by_eigenvectors else 8 * size * (size + min(size, CHOLESKY_TILE))


def fit_readout(
    engine: Engine, data: TrainingData, hidden: Chain, alpha: float | str, solver: str
) -> FittedReadout:
    """One pass; and a second, in float64, if float32's rounding would show in the model."""
    assert data.targets is not None
    check_readout_fits(engine, data.train, hidden[-1].shape, data.targets.width, solver, alpha)
    solver = choose_solver(solver, data.train.n_rows, hidden[-1].shape[1])
    if alpha != 0:  # a pseudoinverse always needs float64
        try:
            return _fit(engine, data, data.targets, hidden, alpha, solver)
        except LostPrecision:
            pass
    hidden = tuple(layer.in_float64() for layer in hidden)
    return _fit(engine, data, data.targets, hidden, alpha, solver)


def _fit(
    engine: Engine,
    data: TrainingData,
    targets: Targets,
    hidden: Chain,
    alpha: float | str,
    solver: str,
) -> FittedReadout:
    dtype = hidden[-1].dtype

    def gather(rows: Dataset, label: str | None) -> Any:
        if solver == "dual":
            return engine.reduce(rows.then(*hidden), Collect(rows.n_rows), label)
        gram = Gram(hidden[-1].shape[0], hidden[-1], targets)
        return engine.reduce(rows.then(*hidden[:-1]), gram, label)

    def equations(gathered: Any) -> RidgeSystem:
        if solver == "direct":
            return DirectSystem(gathered, dtype)
        rows = Block.concatenate(gathered)
        return DualSystem(rows.X, targets.matrix(rows.y, np.dtype(np.float64)), rows.weights)

    def held_out_error(coefs: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
        assert data.held_out is not None
        return held_out_losses(engine, data.held_out.then(*hidden), coefs, intercepts, targets)

    gathered = gather(data.train, "Fitting the readout")
    if alpha == "auto" and data.held_out is None:
        alpha = by_gcv(equations(gathered), data.n_effective)
    elif alpha == "auto":
        alpha = by_held_out_error(equations(gathered), held_out_error)
    if data.held_out is not None and data.rejoins:
        gathered.merge(gather(data.held_out, None))
    system = equations(gathered)
    coef = system.solve(float(alpha))
    readout = targets.readout(coef, system.intercept(coef), dtype)
    return FittedReadout(hidden, readout, float(alpha), solver)
