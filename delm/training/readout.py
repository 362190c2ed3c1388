"""The ridge readout that ends every supervised model."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from delm.engine.dataset import Dataset
from delm.engine.passes import Engine
from delm.engine.plan import Cost, require_memory
from delm.engine.tiles import Tiling
from delm.layers import Chain, Readout
from delm.maths.alpha import Curve, HeldOutError
from delm.maths.calibration import Calibration
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem, DualSystem, LostPrecision, RidgeSystem
from delm.maths.symmetric import CHOLESKY_TILE, Symmetric
from delm.maths.units import choose_width
from delm.training import conjugate
from delm.training.calibration import calibrate, weights_to_leave_out
from delm.training.forecast import Work, mapping, moments
from delm.training.penalty import Penalty
from delm.training.reductions import Collect, moments_of
from delm.training.scores import held_out_losses
from delm.training.survey import HoldOut, TrainingData
from delm.training.targets import Targets
from delm.training.weighting import ByError
from delm.training.wide import tiled_moments_of

_LEAST_CG_GAIN, _MOST_CG_PASSES = 2.5, 200
_USUAL_HUBER_PASSES = 12
_HUBER_TUNING: dict[str, Any] = {"power": 2, "tol": 0.05, "max_iter": 10}
_HUBER_FITTING: dict[str, Any] = {"power": 1, "tol": 1e-3, "max_iter": 50}


@dataclass(frozen=True)
class ReadoutSettings:
    penalty: Penalty
    solver: str = "auto"
    is_robust: bool = False
    keeps_moments: bool = False
    chooses_width: bool = False
    tol: float = 1e-4
    is_tiled: bool = False

    def __post_init__(self) -> None:
        if self.solver not in ("auto", "direct") and self.needs_moments:
            raise ValueError(
                f"solver={self.solver!r} does not form the moments that keep_moments, l1_ratio "
                "and an automatic width need. Use solver='auto'."
            )

    @property
    def needs_moments(self) -> bool:
        return self.keeps_moments or self.chooses_width or self.penalty.l1_ratio > 0

    @property
    def needs_float64(self) -> bool:
        """Whether float32's rounding could not be caught, and undone, within this fit."""
        return self.penalty.alpha == 0 or self.keeps_moments or self.penalty.l1_ratio > 0

    @property
    def moments_of(self) -> Callable[[Engine, Dataset, Chain, Targets, str | None], Moments]:
        return tiled_moments_of if self.is_tiled else moments_of

    def hold_out(self, fraction: float) -> HoldOut | None:
        """What it needs on unsupervised features. With few rows, GCV is the steadier guide."""
        tunes = self.chooses_width or not self.penalty.is_fixed
        return HoldOut(fraction, fewest_rows=2000) if tunes else None

    def solver_for(
        self, n_rows: int, n_units: int, layer_flops: int = 0, n_targets: int = 0
    ) -> str:
        """`layer_flops` gives one row of H. Without it, "auto" chooses among the exact solvers."""
        if self.solver != "auto":
            return self.solver
        if self.needs_moments:
            return "direct"
        if n_rows < n_units:
            return "dual"
        passes = conjugate.USUAL_PASSES * conjugate.pass_flops(layer_flops, n_units, n_targets)
        sample = 2 * conjugate.ROWS_PER_UNIT * n_units**3 / n_rows  # in float64
        pays = n_units**2 + layer_flops >= _LEAST_CG_GAIN * (passes + sample)
        return (
            "cg"
            if layer_flops and pays and not (self.is_robust or self.needs_float64)
            else "direct"
        )


@dataclass(frozen=True)
class FittedReadout:
    """`hidden` is the chain that was given: narrower or in float64, if the fit made it so."""

    hidden: Chain
    system: RidgeSystem
    coef: np.ndarray
    alpha: float
    solver: str
    alpha_curve: Curve | None = None
    width_curve: Curve | None = None
    calibration: Calibration | None = None
    robust_weights: ByError | None = None

    @property
    def intercept(self) -> np.ndarray:
        return self.system.intercept(self.coef)

    @property
    def moments(self) -> Moments:
        assert isinstance(self.system, DirectSystem)
        return self.system.moments


def check_readout_fits(
    engine: Engine, rows: Dataset, shape: tuple[int, int], n_targets: int, settings: ReadoutSettings
) -> Tiling | None:
    """Refuse a readout, on a last hidden layer of this shape, that memory cannot hold.

    Gives a tiling if its matrix must be spread over the workers.
    """
    n_inputs, n_units = shape
    dual = settings.solver_for(rows.n_rows, n_units) == "dual"
    size = rows.n_rows if dual else n_units
    per_coefficient = 1200 if settings.chooses_width else 32 if settings.penalty.is_fixed else 150
    besides = 16 * n_inputs * n_units + per_coefficient * n_units * n_targets
    gathered = 8 * size * n_units if dual else Symmetric.nbytes(size)
    solving = Symmetric.nbytes(size) + _solving_bytes(size, settings.penalty.alpha == 0)
    may_tile = not (settings.needs_moments or settings.penalty.alpha == 0)
    remedy = "Use fewer units, or more memory" + may_tile * ", or a cluster" + "."
    if dual and (size > n_units or (may_tile and not engine.is_local)):
        remedy = "Use solver='direct'."
    what = f"The {'dual' if dual else 'direct'} solve for {n_units:,} hidden units"
    try:
        needed = besides + gathered + max(gathered, solving)
        require_memory(needed, engine.driver.memory, what, remedy)
        if not dual:
            engine.plan(rows, Cost(Symmetric.nbytes(size), work_bytes=4 * n_inputs * n_units))
    except MemoryError:
        if dual or engine.is_local or not may_tile:
            raise
        require_memory(besides, engine.driver.memory, what, "Use fewer units, or more memory.")
        engine.plan(rows, Cost())  # which fails if it is the chunks that are too large
        return Tiling(engine, n_units)
    return None


def readout_works(
    settings: ReadoutSettings, n_rows: int, shape: tuple[int, int], n_targets: int
) -> list[Work]:
    n_passes = _USUAL_HUBER_PASSES if settings.is_robust else 1
    n_solves = 2 + 2 * (not settings.penalty.is_fixed)  # calibrating costs about one
    solver = settings.solver_for(n_rows, shape[1], 2 * shape[0] * shape[1], n_targets)
    if solver == "cg":
        sample = moments("Readout: a sample", n_passes, *shape, n_targets, n_solves)
        share = min(1, 2 * conjugate.ROWS_PER_UNIT * shape[1] / n_rows)
        flops = conjugate.pass_flops(2 * shape[0] * shape[1], shape[1], n_targets)
        steps = mapping("Readout: conjugate gradients", n_passes * conjugate.USUAL_PASSES, *shape)
        return [
            replace(sample, row_flops=int(share * sample.row_flops)),
            replace(steps, row_flops=flops),
        ]
    if solver == "direct":
        return [moments("Readout", n_passes, *shape, n_targets, n_solves)]
    driver_flops = n_rows**2 * (shape[1] + n_solves * n_rows / 3)
    work = mapping("Readout (dual)", n_passes, *shape)
    return [replace(work, state_bytes=2 * n_rows * shape[1], driver_flops=driver_flops)]


def _solving_bytes(size: int, by_eigenvectors: bool) -> int:
    return 24 * size**2 if by_eigenvectors else 8 * size * (size + min(size, CHOLESKY_TILE))


def fit_readout(
    engine: Engine, data: TrainingData, hidden: Chain, settings: ReadoutSettings
) -> FittedReadout:
    n_units = hidden[-1].shape[1]
    shape = sum(array.size for array in hidden[-1].arrays().values()) // n_units, n_units
    tiling = check_readout_fits(engine, data.train, shape, data.labelled.width, settings)
    settings = replace(settings, is_tiled=tiling is not None)
    return (_huber if settings.is_robust else _least_squares)(engine, data, hidden, settings)


def calibration_of(fit: FittedReadout, data: TrainingData, l1_ratio: float) -> Calibration | None:
    if (rows := data.probe) is None or data.probe_is_about_to_rejoin:
        return fit.calibration
    left_out = weights_to_leave_out(rows.weights, data.mean_row_weight) * data.probe_is_trained_on
    if fit.robust_weights is not None:
        left_out *= fit.robust_weights.factors(rows)
    ridge_alpha = fit.alpha * (1 - l1_ratio)
    return calibrate(
        fit.system, ridge_alpha, fit.coef, fit.hidden, data.labelled, rows, left_out, l1_ratio > 0
    )


def _huber(
    engine: Engine, data: TrainingData, hidden: Chain, settings: ReadoutSettings
) -> FittedReadout:
    """Outliers mislead the tuning too, so it is repeated while they are weighed down."""
    fit = _least_squares(engine, data, hidden, settings)
    if settings.chooses_width or not settings.penalty.is_fixed:
        fit, _ = _reweighted(engine, data, hidden, settings, fit, **_HUBER_TUNING)
    curves: dict[str, Any] = {"alpha_curve": fit.alpha_curve, "width_curve": fit.width_curve}
    penalty = replace(settings.penalty, alpha=fit.alpha)
    settings = replace(settings, penalty=penalty, chooses_width=False)
    fit, has_converged = _reweighted(engine, data, fit.hidden, settings, fit, **_HUBER_FITTING)
    if not has_converged:
        warnings.warn(
            "loss='huber' did not settle. Raise alpha, or use fewer units.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return replace(fit, **curves)


def _reweighted(
    engine: Engine,
    data: TrainingData,
    hidden: Chain,
    settings: ReadoutSettings,
    fit: FittedReadout,
    power: int,
    tol: float,
    max_iter: int,
) -> tuple[FittedReadout, bool]:
    """A pass a step, until the sample's predictions move by less than `tol` of the threshold."""
    sample = data.sample
    assert sample is not None

    def by_errors_of(fit: FittedReadout) -> ByError:
        layers = (*fit.hidden, Readout(fit.coef, fit.intercept))
        return ByError(layers, data.labelled, power).suited_to(sample)

    weights = by_errors_of(fit)
    for _ in range(max_iter):
        fit.system.forget_factor()
        fit = _least_squares(engine, data.reweighted(weights), hidden, settings)
        fit = replace(fit, robust_weights=weights)
        previous, weights = weights, by_errors_of(fit)
        moves = np.linalg.norm(weights.errors(sample) - previous.errors(sample), axis=1)
        if np.average(moves, weights=sample.weights) < tol * weights.threshold:
            return fit, True
    return fit, False


def _least_squares(
    engine: Engine, data: TrainingData, hidden: Chain, settings: ReadoutSettings
) -> FittedReadout:
    """Once; and again in float64, if float32's rounding would show in the model."""
    if not settings.needs_float64:
        try:
            return _solved(engine, data, hidden, settings)
        except LostPrecision:
            pass
    return _solved(engine, data, tuple(layer.in_float64() for layer in hidden), settings)


def _solved(
    engine: Engine, data: TrainingData, hidden: Chain, settings: ReadoutSettings
) -> FittedReadout:
    targets, penalty = data.labelled, settings.penalty
    flops = sum(layer.flops for layer in (*data.train.layers, *hidden))
    flops *= not data.probe_is_about_to_rejoin  # only an exact solve can calibrate before then
    solver = settings.solver_for(data.train.n_rows, hidden[-1].shape[1], flops, targets.width)
    if solver == "cg" and (fit := _by_conjugate_gradients(engine, data, hidden, settings)):
        return fit
    solver = "direct" if solver == "cg" else solver

    def gather(rows: Dataset, label: str | None) -> Any:
        if solver == "dual":
            return engine.reduce(rows.then(*hidden), Collect(rows.n_rows), label)
        return settings.moments_of(engine, rows, hidden, targets, label)

    def equations(gathered: Any) -> Any:
        if solver == "direct":
            return DirectSystem(gathered, hidden[-1].dtype)
        rows = gathered.joined()
        return DualSystem(rows.X, targets.matrix(rows.y, np.dtype(np.float64)), rows.weights)

    gathered = gather(data.train, "Fitting the readout")
    judge = data.n_effective, _held_out_error(engine, data, hidden)
    alpha_curve = width_curve = None
    if not penalty.is_fixed:
        alpha_curve = penalty.choose(equations(gathered), targets.scale, *judge)
    alpha = float(alpha_curve.best if alpha_curve else penalty.alpha)  # type: ignore[arg-type]
    if settings.chooses_width:
        width_curve = choose_width(equations(gathered), alpha, *judge)
    if width_curve:
        units = np.arange(width_curve.best)
        gathered, hidden = gathered.of_units(units), (*hidden[:-1], hidden[-1].of_units(units))
    calibration = None
    if data.probe_is_about_to_rejoin:
        system = equations(gathered)
        coef = penalty.solve(system, alpha, targets.scale)
        early = FittedReadout(hidden, system, coef, alpha, solver)
        calibration = calibration_of(early, replace(data, rejoining=None), penalty.l1_ratio)
        del system, early
    if data.rejoining is not None:
        gathered.merge(gather(data.rejoining, None))
    system = equations(gathered)
    coef = penalty.solve(system, alpha, targets.scale)
    return FittedReadout(hidden, system, coef, alpha, solver, alpha_curve, width_curve, calibration)


def _held_out_error(engine: Engine, data: TrainingData, hidden: Chain) -> HeldOutError | None:
    if data.held_out is None:
        return None
    return partial(held_out_losses, engine, data.held_out.then(*hidden), targets=data.labelled)


def _by_conjugate_gradients(
    engine: Engine, data: TrainingData, hidden: Chain, settings: ReadoutSettings
) -> FittedReadout | None:
    """Alpha is chosen on the sample. None if "auto" would now do better to form the moments."""
    targets, penalty, n_units = data.labelled, settings.penalty, hidden[-1].shape[1]
    share = min(1, conjugate.sample_size(n_units) / min(data.n_effective, data.train.n_rows))
    rows = conjugate.thinned(engine, data.train, share, data.mean_row_weight)
    precise = tuple(layer.in_float64() for layer in hidden)
    sample, curve = settings.moments_of(engine, rows, precise, targets, "Preconditioning"), None
    if (system := DirectSystem(sample, precise[-1].dtype)).is_constant:
        return None
    if not penalty.is_fixed:
        judge = share * data.n_effective, _held_out_error(engine, data, precise)
        curve = penalty.choose(system, targets.scale, *judge)
    alpha = float(curve.best if curve else penalty.alpha)  # type: ignore[arg-type]
    sample.decay(1 / share)
    system = DirectSystem(sample, precise[-1].dtype)

    is_optional = settings.solver == "auto"
    budget = 3 * conjugate.USUAL_PASSES if is_optional else _MOST_CG_PASSES
    problem = (
        [data.train, *filter(None, [data.rejoining])],
        targets,
        system,
        alpha,
        settings.tol,
        budget,
    )
    try:
        coef, intercept, shortfall = conjugate.solve(engine, hidden, *problem)
    except LostPrecision:
        coef, intercept, shortfall = conjugate.solve(engine, hidden := precise, *problem)
    if not shortfall <= settings.tol:
        if is_optional:
            return None
        warnings.warn(
            f"Conjugate gradients stopped short of tol={settings.tol:g}, up to {shortfall:.1e} of "
            "the objective above its minimum. Raise alpha or tol, or use solver='direct'.",
            ConvergenceWarning,
            stacklevel=2,
        )
    system.t_mean = intercept + system.h_mean @ coef  # so that it gives this intercept
    return FittedReadout(hidden, system, coef, alpha, "cg", curve)
