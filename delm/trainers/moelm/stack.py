"""A stack of MO-ELMAEs. With the label term alone, its layers start and are refined together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from operator import mul
from typing import Any

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.data.inputs import rows_in_memory
from delm.fitting.forecast import Work, moments
from delm.fitting.recipe import Job, Outline, Trained, Trainer
from delm.fitting.sampling import Thin, tempered
from delm.fitting.scaling import input_scaling, is_table, scaling_works
from delm.fitting.survey import Needs, TrainingData
from delm.fitting.validation import held_out_losses
from delm.layers import Chain, Dense, Ramps, apply
from delm.maths.devices import HOST, Array, cast
from delm.maths.feedback import draw_net
from delm.maths.lbfgs import LBFGS
from delm.maths.objective import TERMS
from delm.trainers.moelm.descent import STEPS_PER_ROUND, Descent, History, Progress
from delm.trainers.moelm.joint import JointObjective
from delm.trainers.moelm.start import (
    BATCH_ROWS,
    Start,
    count_steps,
    draw_sample,
    sampled_share,
    start_works,
)
from delm.trainers.moelm.trainer import LBFGS_MEMORY, MultiObjective, findings_of
from delm.trainers.table_units import quantile_knots

_FEWEST_ROWS = 2000
_RATE, _DECAY = 0.013, 0.15
_RAMP_HEIGHT, _RAMPS_PER_COLUMN, _MOST_RAMPS = 0.3, 16, 600
_TABLE_VARIANCE, _IMAGE_VARIANCE = 200, 30
# Noise keeps images from being overfitted, so they gain from a longer, gentler start.
_IMAGE_NOISE, _IMAGE_RATE, _IMAGE_EPOCHS = 0.5, 0.006, 30
# Near a minimum, L-BFGS has little to remove, and two steps show whether it will.
_FIRST_GAIN, _TRIAL_STEPS = 0.003, 2


@dataclass(frozen=True)
class Stack(Trainer):
    """The layers of an MLMO-ELM. It trains them itself only after a minibatch start."""

    layers: Sequence[MultiObjective]
    start: str

    uses_labels = True
    is_remembered = False

    def for_job(self, job: Job) -> Sequence[Trainer]:
        """Settle what is "auto". The layers train one by one unless they can start together."""
        top, start = self.layers[-1], self._start_for(job)
        is_joint = start == "minibatch" and self._has_label_term_alone(job)
        activation = top.activation
        if activation == "auto":
            fitted: Any = job.previous and job.previous.network.hidden[0][-1]
            was_joint = fitted and start == "minibatch" and fitted.activation == "relu"
            activation = "relu" if is_joint or was_joint else "sigmoid"
        layers = [replace(layer, activation=activation, start=start) for layer in self.layers]
        return [replace(self, layers=layers, start=start)] if is_joint else layers

    def _has_label_term_alone(self, job: Job) -> bool:
        weights = (layer.weights(job) for layer in self.layers)
        return self.layers[-1].has_bias and all(
            each.label and not (each.reconstruction or each.distance) for each in weights
        )

    def _start_for(self, job: Job) -> str:
        if job.previous is not None:
            return str(job.previous.attributes.get("start_", "random"))
        if self.start != "auto":
            return self.start
        stopping, recipe = self.layers[-1].stopping, job.recipe
        # Penalties and budgets that were tuned layer by layer belong to that schedule.
        is_untuned = all(
            each.stopping == stopping and each.has_usual_penalties for each in self.layers
        )
        is_usual = is_untuned and stopping.is_early and recipe.standardize and recipe.edition > 1
        suits = is_usual and job.rows.n_rows >= _FEWEST_ROWS and self._has_label_term_alone(job)
        return "minibatch" if suits else "random"

    @property
    def n_layers(self) -> int:
        return len(self.layers)

    @property
    def _max_iter(self) -> int:
        return max(layer.stopping.max_iter for layer in self.layers)

    def _widths(self, n_inputs: int) -> tuple[int, ...]:
        return n_inputs, *(layer.n_units for layer in self.layers)

    def outline(self, job: Job) -> Outline:
        widths = self._widths(job.width)
        return Outline(widths[-1], widths[-2], sum(2 * (a + 1) * b for a, b in pairwise(widths)))

    def needs(self, job: Job) -> Needs:
        return self.layers[-1].needs(job).joined(Needs(sample_rows=2000))

    def works(self, job: Job) -> list[Work]:
        for depth, (layer, width) in enumerate(
            zip(self.layers, self._widths(job.width), strict=False)
        ):
            layer.check(replace(job, below=Outline(width), depth=depth), self.layers)
        top, share = (
            self.outline(job),
            sampled_share(job) if self.layers[-1].stopping.is_early else 1,
        )
        size = top.row_flops // 2 + top.width * job.n_targets
        # Early stopping usually ends it after one round, on the start's sample.
        n_rounds = 1 if self.layers[-1].stopping.is_early else self._max_iter
        heads = moments("β_T", n_rounds, top.fan_in, top.width, job.n_targets)
        steps = Work(
            "L-BFGS", (STEPS_PER_ROUND + 1) * n_rounds, 6 * size, 4 * size, 4 * size, 400 * size
        )
        rounds = [replace(work, n_passes=work.n_passes * share) for work in (heads, steps)]
        if job.previous is not None:
            return rounds
        return [*scaling_works(job), *start_works(job, "Layers", size, self._max_iter), *rounds]

    def train(self, job: Job, data: TrainingData) -> Trained:
        inputs = job.previous.network.hidden[0][:-1] if job.previous else _inputs(job, data)
        sample, held_out = draw_sample(job, data), data.held_out and data.held_out.then(*inputs)
        stopping = replace(self.layers[-1].stopping, max_iter=self._max_iter)
        stops_early = stopping.is_early and held_out is not None
        if stops_early:
            stopping = replace(stopping, patience=1, trial_steps=_TRIAL_STEPS)
        objective, state = self._drawn(job, data, inputs, sample if stops_early else None)
        if job.previous is None:
            first, scales = self._started(job, data, sample, objective, state, held_out)
            optimiser = LBFGS(LBFGS_MEMORY, partial(mul, scales), _FIRST_GAIN)
        else:
            first, optimiser = _resumed(job, state.dtype), LBFGS(LBFGS_MEMORY, None, _FIRST_GAIN)
        with objective.caches:
            done = Descent(objective, optimiser, held_out, stopping, 0, "Layers", first).run()
        lowest, *upper = objective.layers(
            cast(done.best if stops_early else done.encoder, job.dtype)
        )
        # With less, a unit that hardly ever fires could get a wild weight in the readout.
        least = {"least_alpha": float(self.layers[-1].label_alpha)}
        chains = [(*inputs, lowest), *((layer,) for layer in upper)]
        return Trained(chains, findings_of(done, held_out, stopping) | least)

    def _drawn(
        self, job: Job, data: TrainingData, inputs: Chain, sample: Block | None
    ) -> tuple[JointObjective, np.ndarray]:
        """Draw the first weights, as Adam's state, and state their objective."""
        top, rng = self.layers[-1], np.random.default_rng([job.seed, 0])
        # These weights are only ever a few digits right, so float64 must be asked for by name.
        dtype = job.dtype if job.recipe.dtype is not None else np.dtype(np.float32)
        widths = *self._widths(inputs[-1].shape[1] if inputs else job.width), job.n_targets
        gain = 1.0 if top.weight_scale == "auto" else float(top.weight_scale)
        net, state = draw_net(rng, widths, top.activation, "regression", "backprop", gain, dtype)
        unused = Dense(np.zeros((0, 0), dtype), np.zeros(0, dtype), top.activation)
        objective = JointObjective(
            job.engine,
            data.train,
            data.labelled,
            unused,
            top.weights(job),
            has_bias=True,
            net=net,
            n_rows=data.train.n_rows,
            inputs=inputs,
            encoder_alphas=[float(layer.encoder_alpha) for layer in self.layers],
            rows_of_round=partial(_rows_of_round, job, data, sample),
        )
        return objective, state

    def _started(
        self,
        job: Job,
        data: TrainingData,
        sample: Block,
        objective: JointObjective,
        state: np.ndarray,
        held_out: Dataset | None,
    ) -> tuple[Progress, Array]:
        """Run Adam. Also give the scale that it has measured for each weight's steps."""
        device, inputs = job.engine.driver_device, objective.inputs
        net, shares = device.put(objective.net), device.ones(BATCH_ROWS, state.dtype) / BATCH_ROWS
        # For the mean over the rows, the objective's own penalty is divided by their weight.
        penalty = max(objective.encoder_alphas) / (
            objective.weights.label * float(sample.weights.sum())
        )

        def gradient(parameters: Array, X: Array, T: Array, out: Array) -> None:
            net.gradient(net.layers(parameters), X, T, shares, net.layers(out))
            if penalty > 1e-5:  # below which the weight decay outweighs it
                out += penalty * parameters

        def judge(parameters: Array) -> float:
            if held_out is None:
                return 0.0
            head = objective.net.layers(parameters := HOST.put(parameters))[-1]
            rows = held_out.then(*objective.layers(parameters[: -head.size]))
            return float(
                held_out_losses(job.engine, rows, head[None, :-1], head[None, -1], data.labelled)[0]
            )

        noise, rate, n_steps = None, _RATE, count_steps(data.train.n_rows, self._max_iter)
        if inputs and not is_table(job, data) and not job.is_preprocessed:
            noise = _IMAGE_NOISE * apply(inputs, (data.reference or sample).X).std(axis=0)
            rate = _IMAGE_RATE
            n_steps = count_steps(data.train.n_rows, self._max_iter, _IMAGE_EPOCHS)
        done = Start(job, data, sample, inputs, n_steps, rate, _DECAY, noise).run(
            state, gradient, judge
        )
        hidden = slice(net.size - (net.widths[-2] + 1) * net.widths[-1])
        squares, history = (
            done["state"][2, hidden],
            {name: list[float]() for name in (*TERMS, "objective", "validation")},
        )
        scales = 1 / device.xp.sqrt(squares + 0.1 * device.xp.mean(squares))
        return Progress(done["best"][hidden], history), scales

    def report(self, job: Job, findings: dict[str, Any]) -> Any:
        report = self.layers[-1].report(replace(job, depth=self.n_layers - 1), findings)
        return [
            report | {"history_": {k: list(v) for k, v in findings["history"].items()}}
            for _ in self.layers
        ]


def _resumed(job: Job, dtype: np.dtype) -> Progress:
    """Go on from the fitted model of a warm start."""
    assert job.previous is not None
    layers, histories = job.previous.network.hidden, job.previous.attributes["history_"]
    weights = [np.vstack(list(chain[-1].arrays().values())).ravel() for chain in layers]
    history: History = histories[-1] if job.recipe.is_stack else histories
    return Progress(job.engine.driver_device.put(np.concatenate(weights, dtype=dtype)), history)


def _inputs(job: Job, data: TrainingData) -> Chain:
    """Scale the columns. Each of a table's quantities also gives ramps between its quantiles."""
    if data.reference is None or not is_table(job, data):
        return input_scaling(job, data, min(job.width, _IMAGE_VARIANCE))
    scaling = input_scaling(job, data, None if job.width <= _TABLE_VARIANCE else _TABLE_VARIANCE)
    X, weights = (
        apply(scaling, data.reference.X).astype(np.float64),
        tempered(data.reference.weights),
    )
    shares, identity = weights / weights.sum(), np.eye(job.width)
    is_graded = np.count_nonzero(np.diff(np.sort(X, axis=0), axis=0), axis=0) > 1
    count = min(_RAMPS_PER_COLUMN, _MOST_RAMPS // max(1, is_graded.sum()))
    if count < 2 or not is_graded.any():
        return scaling
    ends = [
        (j, *pair)
        for j in np.flatnonzero(is_graded)
        for pair in pairwise(quantile_knots(X[:, j], shares, (count,))[0])
    ]
    columns, starts, stops = map(np.array, zip(*ends, strict=True))
    slopes = _RAMP_HEIGHT / (stops - starts)
    means = shares @ ((X[:, columns] - starts) * slopes).clip(0, _RAMP_HEIGHT)
    arrays = (
        np.hstack([identity, identity[:, columns] * slopes]),
        np.r_[np.zeros(job.width), -starts * slopes - means],
        np.r_[np.full(job.width, -np.inf), -means],
        np.r_[np.full(job.width, np.inf), _RAMP_HEIGHT - means],
    )
    return (*scaling, Ramps(*(array.astype(job.dtype) for array in arrays)))


def _rows_of_round(
    job: Job, data: TrainingData, sample: Block | None, index: int
) -> tuple[Dataset, float]:
    """The rows of a round, and the share of their source that they are. It doubles each round."""
    share = 1 if sample is None else min(1, sampled_share(job) * 2 ** min(index, 64))
    if sample is not None and share == sampled_share(job):
        return rows_in_memory(sample), share
    return data.train if share == 1 else data.train.then(
        Thin(share, data.mean_row_weight, 1 / share)
    ), share
