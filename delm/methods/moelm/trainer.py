"""Training a single MO-ELMAE layer: initialisation, preconditioning, L-BFGS and reporting."""

import operator
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from delm.data.dataset import Dataset
from delm.engine.passes import Engine
from delm.engine.plan import Cost
from delm.fitting.forecast import Work, minibatches, moments, rounds
from delm.fitting.newton import constant_readout
from delm.fitting.recipe import Job, Outline, Trainer
from delm.fitting.reductions import Measure, Scatter
from delm.fitting.results import Trained
from delm.fitting.scaling import checkpointed_inputs, input_scaling, scaling_works
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, Dense
from delm.maths.devices import Array
from delm.maths.lbfgs import LBFGS
from delm.maths.moments import Moments
from delm.maths.symmetric import Symmetric
from delm.methods.moelm.descent import PATIENCE, Descent
from delm.methods.moelm.objective import LayerObjective, Weights, as_layer
from delm.methods.moelm.plans import STEPS_PER_ITERATION
from delm.methods.moelm.terms import TERMS
from delm.methods.random_layer import orthonormal_layer
from delm.training.loop import History, Progress, Stopping, train
from delm.training.minibatches import Minibatches, round_step_count
from delm.training.optimisers import Annealed
from delm.training.steps import Steps

LBFGS_MEMORY, BATCH_ROWS = 10, 256
_WIDEST_WHITENING = 5000
_WHITENING_DAMPING = 0.3
USUAL_ENCODER_ALPHA, USUAL_LABEL_ALPHA = 0.01, 0.1
_START_RATE = 0.02
_START_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 10, 400, 4000
_STEPS_PER_HEAD, _HEAD_ROWS = 20, 2**16
_GAINS = {"sigmoid": 2.0, "relu": 2.0}


@dataclass(frozen=True)
class MultiObjective(Trainer):
    """Trains one MO-ELMAE layer. With labels, "auto" reconstruction and distance weights are 0.

    Otherwise the distance term swamps the label term, and the reconstruction term keeps the encoder
    nearly linear. Without labels, both weights are 1.
    """

    n_units: int
    activation: str
    weight_scale: float | str
    has_bias: bool
    stopping: Stopping
    reconstruction_weight: float | str
    distance_weight: float | str
    label_weight: float
    encoder_alpha: float
    label_alpha: float
    start: str = "random"

    uses_labels = True
    iterates = True

    def outline(self, job: Job) -> Outline:
        return Outline.dense(job.width, self.n_units)

    def needs_validation(self, job: Job) -> bool:
        return self.stopping.is_early

    def check(self, job: Job, sizes: list[int] | None) -> None:
        """Raise an error if the layer exceeds memory, or a warm start changes the architecture."""
        shape = job.width, self.n_units
        if job.previous is not None:
            self._check_warm_start(job, job.previous.network, sizes)
        encoder_bytes = (job.width + 1) * self.n_units * job.dtype.itemsize
        gram_bytes = Symmetric.nbytes(self.n_units)
        needed = (2 * LBFGS_MEMORY + 14) * encoder_bytes + 4 * gram_bytes + 12 * self.n_units**2
        needed += 48 * min(job.width, _WIDEST_WHITENING) ** 2
        job.engine.require(needed, "Training a layer of {:,} × {:,} weights".format(*shape))
        job.engine.plan(job.rows, Cost(max(gram_bytes, encoder_bytes), 3 * encoder_bytes))

    def works(self, job: Job) -> list[Work]:
        self.check(job, [each.outline(job).width for each in job.recipe.trainers])
        weights, shape = self.weights(job), (job.width, self.n_units)
        name = f"Layer {job.depth + 1}"
        works = [] if job.previous else scaling_works(job)
        if self.start == "minibatch" and job.previous is None:
            n_steps = self._n_start_steps(job.rows.n_rows)
            run = n_steps, 1, BATCH_ROWS, job.width * self.n_units
            works.append(minibatches(f"{name}: minibatch start", job.rows.n_rows, *run))
        return [
            *works,
            moments(f"{name}: covariance", 1, 0, min(job.width, _WIDEST_WHITENING), 0),
            moments(f"{name}: reconstruction", bool(weights.reconstruction), *shape, job.width, 0),
            *rounds(name, self.stopping.max_iter, *shape, job.n_targets * bool(weights.label)),
        ]

    def weights(self, job: Job) -> Weights:
        label = float(self.label_weight) if job.task is not None else 0.0
        reconstruction, distance = (
            float(not label) if weight == "auto" else float(weight)
            for weight in (self.reconstruction_weight, self.distance_weight)
        )
        if not (reconstruction or distance or label):
            raise ValueError(
                "The objective has no term. Make reconstruction_weight or distance_weight "
                "positive, or pass y with a positive label_weight."
            )
        return Weights(
            reconstruction, distance, label, float(self.encoder_alpha), float(self.label_alpha)
        )

    def _check_warm_start(self, job: Job, network: Any, sizes: list[int] | None) -> None:
        recipe, first = job.recipe, network.hidden[0]
        fitted = {
            "layer sizes": (network.widths, sizes or network.widths),
            "activation": (first[-1].activation, self.activation),
            "standardize": (len(first) > 1, recipe.standardize),
        }
        if job.depth == 0:
            fitted = {"input width": (first[0].shape[0], job.width)} | fitted
        if recipe.features is None:  # else its layers would be mixed with these
            kinds = {layer.kind for layer in network.preprocessing}
            fitted["normalize_rows"] = "normalize_rows" in kinds, recipe.normalize_rows
            fitted["whiten"] = "dense" in kinds, recipe.whiten
        for name, (before, now) in fitted.items():
            if before != now:
                raise ValueError(
                    f"warm_start cannot change the {name}, from {before} to {now}. "
                    "Set warm_start=False to start afresh."
                )

    def train(self, job: Job, data: TrainingData) -> Trained:
        earlier: Any = job.previous and job.previous.network.hidden[job.depth]
        scaling = (
            earlier[:-1] if earlier else checkpointed_inputs(job, partial(input_scaling, job, data))
        )
        data = data.then(*scaling)
        engine = job.engine
        rng = np.random.default_rng([job.seed, job.depth])
        random = orthonormal_layer(rng, job.width, self.n_units, self.activation, job.dtype)
        inputs = _InputStatistics(engine, data.train, job.dtype)
        history: History = {}
        early: History = {}
        if job.previous is None:
            encoder = self._first_encoder(rng, random, inputs.rms_norm, job.depth)
        else:
            encoder = np.vstack([earlier[-1].weights, earlier[-1].bias], dtype=job.dtype)
            histories = job.previous.attributes["history_"]
            history = histories[job.depth] if job.recipe.is_stack else histories
            history, early = apart_from_minibatches(history)

        weights = self.weights(job).in_unit(data.penalty_scale)
        objective = LayerObjective(engine, data.train, data.targets, weights, self.has_bias, random)
        if data.targets:
            objective.constant = constant_readout(data.targets, data.sample_targets, self.n_units)
        if self.start == "minibatch" and job.previous is None:
            encoder, early = self._minibatch_start(job, data, objective, encoder)
        optimiser = LBFGS(LBFGS_MEMORY, inputs.whitening(self.has_bias))
        entry = f"progress-{job.depth}"
        stopping = replace(self.stopping, is_early=self.stopping.is_early and bool(data.validation))
        descent = Descent(objective, optimiser, data.validation, stopping, entry)
        label = f"Layer {job.depth + 1} ({self.n_units} units)"
        done = train(engine, entry, label, descent, descent.start(encoder, None, history), stopping)
        layer = as_layer(done.result(stopping)["encoder"], self.activation)
        return self.result([(*scaling, layer)], job.depth, done, bool(data.validation), early)

    def _n_start_steps(self, n_rows: int) -> int:
        wanted = max(_START_EPOCHS * n_rows // BATCH_ROWS, _FEWEST_STEPS)
        return round_step_count(
            min(wanted, _MOST_STEPS, STEPS_PER_ITERATION * self.stopping.max_iter)
        )

    def _minibatch_start(
        self, job: Job, data: TrainingData, objective: LayerObjective, encoder: np.ndarray
    ) -> tuple[np.ndarray, History]:
        """Pre-train the encoder with Adam, re-solving the head on a sample every few steps."""
        n_steps, weight = self._n_start_steps(data.train.n_rows), data.columns.weight
        optimiser = Annealed(_START_RATE * float(encoder.std()), n_steps)
        with closing(data.shuffled(job.engine, job.seed)) as rows:
            rows.reserve(n_steps * BATCH_ROWS, is_exact=True)
            on_sample = replace(objective, rows=rows.sample(0, _HEAD_ROWS))

            def steps_from(progress: Progress) -> Steps:
                now = job.engine.driver_device.put(progress.parameters.reshape(encoder.shape))
                model = objective.on_batches(now, on_sample.best_head(now), weight)
                return Steps(model, optimiser, data.targets, BATCH_ROWS, (job.seed, job.depth))

            method = Minibatches(rows, steps_from, lambda _: np.nan, n_steps, 1, _STEPS_PER_HEAD)
            first = Progress(encoder.ravel())
            stopping = Stopping(method.n_rounds, 0, False, method.n_rounds)
            entry = f"minibatches-{job.depth}"
            done = train(job.engine, entry, "Minibatch start", method, first, stopping)
        history = {f"minibatch_{name}": values for name, values in done.history.items()}
        return np.reshape(done.parameters, encoder.shape), history

    def result(
        self, chains: list[Chain], depth: int, done: Progress, is_validated: bool, early: History
    ) -> Trained:
        """Describe layers that start at `depth`, after the `early` minibatches and L-BFGS."""
        history: History = {name: [] for name in (*TERMS, "objective", "validation")} | done.history
        losses, warning = history["validation" if is_validated else "objective"], ""
        if not done.is_finished and _is_falling(losses, self.stopping.tol):
            warning = (
                f"Hidden layer {depth + len(chains)} was still improving after max_iter="
                f"{self.stopping.max_iter} rounds. Raise max_iter, or fit again with "
                "warm_start=True."
            )
        attributes = {"n_iter_": done.n_rounds, "history_": history | early, "start_": self.start}
        return Trained(chains, attributes, warning=warning)

    def _first_encoder(
        self, rng: np.random.Generator, random: Dense, rms_norm: float, depth: int
    ) -> np.ndarray:
        """Initialise the encoder from `random`, for pre-activations of about `weight_scale`."""
        scale = self.weight_scale
        gain = _GAINS.get(self.activation, 1.0) if scale == "auto" else float(scale)
        weights = random.weights * (gain * max(random.shape) ** 0.5 / rms_norm)
        bias = gain * rng.standard_normal(self.n_units) / random.shape[0] ** 0.5
        if depth and self.activation in ("sigmoid", "relu"):
            bias -= 1  # start upper units mostly off, where they are selective
        return np.vstack([weights, bias * self.has_bias], dtype=random.dtype)


def apart_from_minibatches(history: History) -> tuple[History, History]:
    """Split a `history_` into two dicts: the L-BFGS entries, and the minibatch entries."""
    early = {name: values for name, values in history.items() if "minibatch" in name}
    return {name: values for name, values in history.items() if name not in early}, early


def _is_falling(losses: list[float], tol: float) -> bool:
    """Return whether the last loss is a new low, by enough that training would have continued."""
    before = losses[:-1]
    return len(losses) == 1 or (bool(before) and losses[-1] < (1 - tol / PATIENCE) * min(before))


class _InputStatistics:
    """Measures a layer's input in one pass: its scale and, if not too wide, its covariance."""

    def __init__(self, engine: Engine, rows: Dataset, dtype: np.dtype) -> None:
        self._dtype, self._device = dtype, engine.driver_device
        self._moments: Moments | None = None
        if rows.width <= _WIDEST_WHITENING:
            self._moments = m = engine.reduce(rows, Scatter(rows.width), None)
            mean, variance = m.h_mean, m.hh.diagonal() / m.weight
        else:
            columns = engine.reduce(rows, Measure(rows.width), None)
            mean, variance = columns.mean, columns.variance
        self.deviation = float(np.sqrt(variance.mean()))
        self.rms_norm = float(np.sqrt(variance.sum() + mean @ mean)) or 1.0

    def whitening(self, has_bias: bool) -> Callable[[Array], Array] | None:
        """Return the L-BFGS preconditioner: the damped inverse of E[xxᵀ], for x = (input, 1)."""
        m = self._moments
        if m is None or not self.deviation:
            return None
        identity = np.eye(m.hh.size)
        covariance = m.hh.dense() / m.weight + _WHITENING_DAMPING * self.deviation**2 * identity
        if not has_bias:
            covariance += np.outer(m.h_mean, m.h_mean)
        # Invert by blocks, because the whole matrix is nearly singular when the mean is large.
        centre = np.vstack([identity, -m.h_mean * has_bias])
        inverse = centre @ np.linalg.solve(covariance, centre.T)
        inverse[-1, -1] += has_bias
        return partial(operator.matmul, self._device.put(inverse.astype(self._dtype)))
