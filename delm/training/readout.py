"""The ridge readout that ends every supervised model."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from delm.engine.dataset import Dataset
from delm.engine.passes import Engine
from delm.layers import Chain, Readout
from delm.maths.alpha import Curve, HeldOutError
from delm.maths.calibration import Calibration
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem, DualSystem, LostPrecision, RidgeSystem
from delm.maths.units import choose_width
from delm.training import conjugate
from delm.training.calibration import calibrate, weights_to_leave_out
from delm.training.readout_settings import ReadoutSettings, check_readout_fits
from delm.training.reductions import Collect
from delm.training.scores import held_out_losses
from delm.training.survey import TrainingData
from delm.training.weighting import ByError

_MOST_CG_PASSES = 200
_HUBER_TUNING: dict[str, Any] = {"power": 2, "tol": 0.05, "max_iter": 10}
_HUBER_FITTING: dict[str, Any] = {"power": 1, "tol": 1e-3, "max_iter": 50}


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
        T = targets.matrix(rows.y, np.dtype(np.float64))
        return DualSystem(rows.X, T, rows.weights, engine.driver_device)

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


def _tuned_sample(
    engine: Engine, data: TrainingData, hidden: Chain, settings: ReadoutSettings, share: float
) -> tuple[Moments, Curve | None] | None:
    """Sum the moments of a share of the rows, and choose alpha on them. None if they are no use."""
    targets, penalty, journal = data.labelled, settings.penalty, engine.journal
    with journal.part() as name:
        if saved := journal.load(name):
            sample = Moments.restored(saved["moments"]).to(engine.driver_device).for_solving()
            return sample, saved["curve"] and Curve(**saved["curve"])
        if (rows := conjugate.thinned(engine, data.train, share, data.mean_row_weight)) is None:
            return None
        sample, curve = settings.moments_of(engine, rows, hidden, targets, "Preconditioning"), None
        if (system := DirectSystem(sample, hidden[-1].dtype)).is_constant:
            return None
        if not penalty.is_fixed:
            judge = share * data.n_effective, _held_out_error(engine, data, hidden)
            curve = penalty.choose(system, targets.scale, *judge)
        if journal.is_kept and sample.hh.is_whole:  # tiles are saved as they are summed
            journal.save(name, {"moments": sample.stored(), "curve": curve and vars(curve)})
        return sample, curve


def _by_conjugate_gradients(
    engine: Engine, data: TrainingData, hidden: Chain, settings: ReadoutSettings
) -> FittedReadout | None:
    """Alpha is chosen on the sample. None if it turns out better to form the moments."""
    targets, penalty, n_units = data.labelled, settings.penalty, hidden[-1].shape[1]
    share = min(1, conjugate.sample_size(n_units) / min(data.n_effective, data.train.n_rows))
    precise = tuple(layer.in_float64() for layer in hidden)
    if (found := _tuned_sample(engine, data, precise, settings, share)) is None:
        return None
    sample, curve = found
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
