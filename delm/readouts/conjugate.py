"""Solve the readout by conjugate gradients, preconditioned by the HᵀH of a sample.

For N rows and L hidden units, each pass costs O(N·L), where the direct solver's costs O(N·L²).
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Self

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.data.inputs import rows_in_memory
from delm.engine.cache import cached
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.engine.progress import progress_bar
from delm.fitting.forecast import Work, mapping
from delm.fitting.newton import Linearised
from delm.fitting.reductions import Collect, with_float64_retry
from delm.fitting.sampling import Thin, with_keys
from delm.fitting.targets import Targets
from delm.fitting.training_data import TrainingData
from delm.fitting.validation import warn_unconverged
from delm.layers import Chain, Dense, Layer, Readout
from delm.maths.activations import ACTIVATIONS
from delm.maths.alpha import Curve
from delm.maths.conjugate import Iterate, conjugate_gradients
from delm.maths.devices import Portable, cast
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem, LostPrecision, noise_power
from delm.maths.symmetric import column_dots
from delm.maths.workspace import product, slices, temporary
from delm.readouts.base import Solution, Solver, error_on_folds
from delm.readouts.exact import Direct

_ROWS_PER_UNIT = 8  # the size of the preconditioner's sample, per hidden unit
_USUAL_PASSES, _MOST_PASSES = 15, 200  # the passes that the cost estimate assumes, and the limit
# A fold's readout only scores validation rows, so its tolerance is this much looser.
_ROUGHNESS = 30
# The direct solver is exact, so it is preferred unless it costs this many times as much.
_LEAST_GAIN = 2.5
# A block of H this large stays in the CPU cache between its two products. Smaller blocks lose more
# to Python overhead than they gain.
_CACHED_BYTES = 2_600_000


def pass_flops(layer_flops: int, n_units: int, n_targets: int) -> int:
    """Estimate one iteration's time per row, as the equivalent flops of a large matrix product."""
    return 3 * layer_flops // 2 + n_units * (40 + 8 * n_targets)


def thinned(engine: Engine, rows: Dataset, share: float, mean_weight: float) -> Dataset | None:
    """Load about `share` of the rows into memory, as HᵀH is slow to sum a few rows at a time.

    Return None if the sample would not fit, or if duplicates leave it with few distinct rows.
    """
    rows, n_expected = rows.then(Thin(share, mean_weight)), int(share * rows.n_rows)
    memory = min(process.memory for process in (engine.driver, *engine.processes))
    if 4 * n_expected * rows.width * rows.dtype.itemsize > memory:
        return None
    blocks = engine.reduce(rows, Collect(n_expected), "Sampling")
    if not blocks:
        return None
    sample = blocks.joined()
    keys = with_keys(sample).keys
    _, places, copies = np.unique(keys, return_inverse=True, return_counts=True)
    if share < 1 and len(copies) < n_expected / 20:
        return None
    # Duplicates are drawn all together, so they must not also be upweighted for unsampled rows.
    weights = sample.weights * np.maximum(share, 1 / copies[places])
    return rows_in_memory(replace(sample, weights=weights))


@dataclass
class Sums(Portable):
    """The weighted sums Hᵀe, Σe and Σe² of the errors e, where H holds the hidden activations."""

    products: np.ndarray
    total: np.ndarray
    squares: np.ndarray

    def merge(self, other: Self) -> None:
        self.products += other.products
        self.total += other.total
        self.squares += other.squares


@dataclass(frozen=True, eq=False)
class ErrorSums(Reduction[Sums], Portable):
    """The reduction for the `Sums` of e = H·coef + intercept − targets, with H built in blocks."""

    layer: Layer
    coef: np.ndarray
    intercept: np.ndarray
    targets: Targets | None

    def cost(self, width: int, itemsize: int) -> Cost:
        flops = pass_flops(self.layer.flops, *self.coef.shape)
        return Cost(2 * self.coef.nbytes, 4 * self.layer.flops + 2**23, 16 * width, flops, 8192)

    def start(self) -> Sums:
        zeros, (n_units, n_targets) = self.device.zeros, self.coef.shape
        return Sums(zeros((n_units, n_targets)), zeros(n_targets), zeros(n_targets))

    def accumulate(self, state: Sums, block: Block) -> None:
        device, layer, dtype = self.device, self.layer, self.layer.dtype
        xp, X, n_units = device.xp, block.X, self.coef.shape[0]
        weights = block.weights_or_ones()[:, None]
        errors = xp.tile(self.intercept, (len(block), 1))
        if self.targets is not None:
            errors -= self.targets.matrix(block.y, np.dtype(np.float64))
        if isinstance(layer, Dense):  # put the bias in the product, to save a sweep over H
            X = xp.concat([cast(X, dtype), device.ones((len(block), 1), dtype)], axis=1)
            matrix = xp.concat([layer.weights, layer.bias[None, :]])
        # Wide inputs need more rows at a time, or loading the weights would dominate the product.
        cached_rows = device.block_size(_CACHED_BYTES) // (n_units * dtype.itemsize)
        for rows in slices(len(block), max(16, min(X.shape[1], 512), cached_rows)):
            if isinstance(layer, Dense):
                H = product("units", X[rows, :], matrix)
                ACTIVATIONS[layer.activation].apply(H)
            else:
                out = temporary("units", (rows.stop - rows.start, n_units), dtype, layer.device)
                H = device.put(layer.into(layer.device.put(X[rows, :]), out))
            errors[rows, :] += H @ self.coef
            state.products += (cast(errors[rows, :] * weights[rows, :], dtype).T @ H).T
        state.total += xp.sum(errors * weights, axis=0)
        state.squares += column_dots(errors * weights, errors)


def _iterate(
    engine: Engine,
    layers: Chain,
    targets: Targets,
    sample: DirectSystem,
    alpha: float,
    max_iter: int,
    parts: list[Dataset],
    tol: float,
    guess: Readout | None,
) -> tuple[Readout, float]:
    """Run conjugate gradients. Return the readout and its objective's estimated relative excess.

    `sample` is the preconditioner, scaled up to the weight of all the rows. The unknowns are the
    coefficients and the prediction at the sample's mean.
    """
    last = layers[-1]
    factor = sample.safe_factor(alpha or sample.cutoff)
    centre = sample.h_mean

    def gradient(x: np.ndarray, against: Targets | None) -> tuple[np.ndarray, np.ndarray]:
        """Return half the objective's gradient, and the objective, for each target."""
        coef = np.ascontiguousarray(x[:-1], last.dtype)
        errors = ErrorSums(last, coef, x[-1] - centre @ coef, against)
        sums, *others = (engine.reduce(rows, errors, None) for rows in parts)
        for other in others:
            sums.merge(other)
        slopes = sums.products - np.outer(centre, sums.total) + alpha * x[:-1]
        return np.vstack([slopes, sums.total]), sums.squares + alpha * column_dots(x[:-1], x[:-1])

    def precondition(residual: np.ndarray) -> np.ndarray:
        return np.vstack([factor.solve(residual[:-1]), residual[-1] / sample.weight])

    start = np.vstack([factor.solve(sample.rhs), sample.t_mean])
    if guess is not None:
        start = np.vstack([guess.weights, guess(centre[None])])
    power = sample.matrix.diagonal() + sample.weight * centre**2
    with ExitStack() as stack:
        parts = [rows.then(*layers[:-1]) for rows in parts]
        if engine.device.is_accelerator:  # where reading the rows again would dominate the time
            cache = cached(engine, parts[0], targets.row_bytes, "Caching", to_disk=False)
            parts[0] = stack.enter_context(cache)
        name = stack.enter_context(engine.journal.part())
        bar = stack.enter_context(
            progress_bar(engine.verbose, "Conjugate gradients", None, "passes")
        )
        saved = engine.journal.load(name)
        if saved is None:
            slopes, first = gradient(start, targets)
            now = Iterate.first(precondition, start, -slopes)
            saved = {"slopes": slopes, "first": first, "n_steps": 0, "iterate": now._asdict()}
        slopes, first, n_done = saved["slopes"], saved["first"], saved["n_steps"]
        bar.update(n_done)
        steps = conjugate_gradients(
            lambda v: gradient(v, None)[0], precondition, Iterate(**saved["iterate"])
        )
        for n_steps, now in enumerate(islice(steps, max(1, max_iter - n_done)), n_done):
            engine.journal.offer(name, saved | {"n_steps": n_steps, "iterate": now._asdict()})
            x, excess = now.x, now.excess
            objective = np.maximum(first + column_dots(x - start, slopes), 1e-14 * sample.weight)
            tolerated_noise = 0.1 * tol * objective.sum()
            if last.dtype != np.float64 and not noise_power(power, x[:-1]) <= tolerated_noise:
                raise LostPrecision
            # The sample overestimates the curvature in some directions, by up to about twofold.
            shortfall = float((2 * excess / objective).max())
            if shortfall <= tol:
                break
            bar.update()
    return Readout(x[:-1], x[-1] - centre @ x[:-1]), shortfall


@dataclass(frozen=True)
class Conjugate(Solver):
    """The conjugate-gradient solver. `exact` builds its preconditioner, and is the fallback."""

    name = "cg"
    exact: Direct

    def effort(self) -> float:
        p, settings = self.problem, self.problem.settings
        if settings.reweights or settings.needs_float64:
            return np.inf  # it would take many solves
        sample = 2 * _ROWS_PER_UNIT * p.n_units**3 / p.n_rows  # in float64
        passes = _USUAL_PASSES * pass_flops(p.row_flops, p.n_units, p.n_targets)
        return _LEAST_GAIN * (passes + sample)

    def check(self, engine: Engine, rows: Dataset) -> None:
        self.exact.check(engine, rows)

    def works(self) -> list[Work]:
        p, (whole,) = self.problem, self.exact.works()
        share = min(1, 2 * _ROWS_PER_UNIT * p.n_units / p.n_rows)
        steps = mapping("Readout: conjugate gradients", _USUAL_PASSES, p.fan_in, p.n_units)
        return [
            replace(
                whole,
                name="Readout: a sample",
                n_passes=1,
                row_flops=int(share * whole.n_passes * whole.row_flops),
            ),
            replace(steps, row_flops=pass_flops(p.row_flops, p.n_units, p.n_targets)),
        ]

    def solve(self, engine: Engine, data: TrainingData, hidden: Chain) -> Solution:
        settings = self.problem.settings
        n_sampled = max(100, _ROWS_PER_UNIT * self.problem.n_units)
        share = min(1, n_sampled / min(data.n_distinct, data.train.n_rows))
        precise = tuple(layer.in_float64() for layer in hidden)
        found = self._tuned_sample(engine, data, precise, share)
        if found is None:
            return self.exact.solve(engine, data, hidden)
        (sample, curve), is_optional = found, settings.solver == "auto"
        sample.decay(1 / share)
        system = DirectSystem(sample, precise[-1].dtype)
        alpha = settings.penalty.chosen(curve)
        budget = 3 * _USUAL_PASSES if is_optional else _MOST_PASSES

        def solved(layers: Chain) -> tuple[Chain, list[Readout], Readout, float]:
            iterate = partial(_iterate, engine, layers, data.labelled, system, alpha, budget)
            by_fold = []
            if data.folds and data.held_out:
                by_fold = [iterate([data.train], _ROUGHNESS * settings.tol, None)[0]]
            parts = [data.train, *filter(None, [data.held_out])]
            readout, shortfall = iterate(parts, settings.tol, next(iter(by_fold), None))
            return layers, by_fold or [readout] * len(data.folds), readout, shortfall

        layers, by_fold, readout, shortfall = with_float64_retry(solved, hidden)
        if not shortfall <= settings.tol:
            if is_optional:
                found = sample = system = None  # type: ignore[assignment]
                return self.exact.solve(engine, data, hidden)
            warn_unconverged(
                f"Conjugate gradients stopped short of tol={settings.tol:g}, up to {shortfall:.1e} "
                "of the objective above its minimum. Raise alpha or tol, or use solver='direct'."
            )
        fit = Solution(layers, system, readout.weights, alpha, self.name, curve, by_fold=by_fold)
        return fit.moved_to(readout.weights, readout.intercept)

    def _tuned_sample(
        self, engine: Engine, data: TrainingData, hidden: Chain, share: float
    ) -> tuple[Moments, Curve | None] | None:
        """Return a sample's moments and the alpha curve tuned on it, or None if it is unusable."""
        targets, penalty, journal = data.labelled, self.problem.settings.penalty, engine.journal
        with journal.part() as name:
            if saved := journal.load(name):
                sample = Moments.restored(saved["moments"]).to(engine.driver_device).for_solving()
                return sample, saved["curve"] and Curve(*saved["curve"])
            usual = data.mean_row_weight
            if isinstance(targets, Linearised):  # IRLS rescales the weights
                usual *= targets(data.sample).weights.sum() / data.sample.weights.sum()
            rows = thinned(engine, data.train, share, usual)
            if rows is None:
                return None
            sample = self.exact.gather(engine, rows, hidden, targets, "Preconditioning")
            curve = None
            system = DirectSystem(sample, hidden[-1].dtype)
            if system.is_constant:
                return None
            if not penalty.is_fixed:
                error = error_on_folds(data, hidden)
                curve = penalty.choose([system], targets.scale, share * data.n_distinct, error)
            if journal.is_kept and sample.hh.is_whole:  # tiles are saved as they are summed
                points = curve and (curve.values, curve.errors, curve.best)
                journal.save(name, {"moments": sample.stored(), "curve": points})
            return sample, curve
