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
from delm.fitting.forecast import Work, moments, reading
from delm.fitting.recipe import Job, Outline, Trained, Trainer
from delm.fitting.scaling import kept_inputs, scaling_works
from delm.fitting.survey import Needs, TrainingData
from delm.layers import Chain
from delm.maths.devices import cast
from delm.maths.feedback import Net
from delm.maths.lbfgs import LBFGS
from delm.trainers.moelm.descent import STEPS_PER_ROUND, Descent, History, Progress, empty_history
from delm.trainers.moelm.inputs import stack_inputs
from delm.trainers.moelm.joint import JointObjective
from delm.trainers.moelm.joint_start import JointStart, joint_start_works
from delm.trainers.moelm.start import (
    draw_sample,
    sampled_share,
    thinned,
)
from delm.trainers.moelm.trainer import LBFGS_MEMORY, MultiObjective, findings_of

_FEWEST_ROWS = 2000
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
        if start := job.chosen.get("start"):
            return str(start)
        is_usual = self.layers[-1].stopping.is_early and job.recipe.standardize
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

    def _net(self, job: Job, n_inputs: int) -> Net:
        widths = *self._widths(n_inputs), job.n_targets
        return Net(widths, self.layers[-1].activation, "regression", "backprop", ())

    def works(self, job: Job) -> list[Work]:
        for depth, width in enumerate(self._widths(job.width)[:-1]):
            self.layers[depth].check(replace(job, below=Outline(width), depth=depth), self.layers)
        top, net = self.outline(job), self._net(job, job.width)
        is_early = self.layers[-1].stopping.is_early
        # Early stopping usually ends it after one trial, on the start's sample.
        n_rounds, n_steps = (1, _TRIAL_STEPS) if is_early else (self._max_iter, STEPS_PER_ROUND)
        share = sampled_share(job) if is_early else 1
        heads = moments("β_T", n_rounds * share, top.fan_in, top.width, job.n_targets)
        steps = Work(
            "L-BFGS",
            n_passes=(n_steps + 1) * n_rounds * share,
            row_flops=6 * net.size,
            state_bytes=4 * net.size,
            sent_bytes=4 * net.size,
            driver_flops=400 * net.size,
        )
        if job.previous is not None:
            return [reading("Sampling", int(is_early), job.width), heads, steps]
        return [*scaling_works(job), *joint_start_works(job, net, self._max_iter), heads, steps]

    def train(self, job: Job, data: TrainingData) -> Trained:
        top = self.layers[-1]
        stopping = replace(top.stopping, max_iter=self._max_iter)
        stops_early = stopping.is_early and data.held_out is not None
        if stops_early:
            stopping = replace(stopping, patience=1, trial_steps=_TRIAL_STEPS)
        # These weights are only ever a few digits right, so float64 must be asked for by name.
        dtype = job.dtype if job.recipe.dtype is not None else np.dtype(np.float32)
        sample: Any = draw_sample(job, data) if stops_early or not job.previous else None
        inputs = (
            job.previous.network.hidden[0][:-1]
            if job.previous
            else kept_inputs(job, partial(stack_inputs, job, data, sample))
        )
        held_out = data.held_out and data.held_out.then(*inputs)
        objective = self._objective(job, data, inputs, sample if stops_early else None)
        if job.previous is None:
            gain = 1.0 if top.weight_scale == "auto" else float(top.weight_scale)
            start = JointStart(job, data, objective, gain, self._max_iter)
            encoder, scales = start.run(sample, held_out, dtype)
            first = Progress(encoder, empty_history())
            optimiser = LBFGS(LBFGS_MEMORY, partial(mul, scales), _FIRST_GAIN)
        else:
            first = _resumed(job, dtype)
            optimiser = LBFGS(LBFGS_MEMORY, None, _FIRST_GAIN)
        with objective.caches:
            done = Descent(objective, optimiser, held_out, stopping, 0, "Layers", first).run()
        encoder = cast(done.best if stops_early else done.encoder, job.dtype)
        lowest, *upper = objective.layers(encoder)
        chains = [(*inputs, lowest), *((layer,) for layer in upper)]
        # With less, a unit that hardly ever fires could get a wild weight in the readout.
        least = {"least_alpha": float(top.label_alpha)}
        return Trained(chains, findings_of(done, held_out, stopping) | least)

    def _objective(
        self, job: Job, data: TrainingData, inputs: Chain, sample: Block | None
    ) -> JointObjective:
        """State the objective. Its rounds begin on the `sample`, if there is one."""
        return JointObjective(
            job.engine,
            data.train,
            data.labelled,
            self.layers[-1].weights(job),
            has_bias=True,
            net=self._net(job, inputs[-1].shape[1] if inputs else job.width),
            n_rows=data.train.n_rows,
            inputs=inputs,
            encoder_alphas=[float(layer.encoder_alpha) for layer in self.layers],
            rows_of_round=partial(_rows_of_round, job, data, sample),
        )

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


def _rows_of_round(
    job: Job, data: TrainingData, sample: Block | None, index: int
) -> tuple[Dataset, float]:
    """The rows of a round, and the share of their source that they are. It doubles each round."""
    share = 1 if sample is None else min(1, sampled_share(job) * 2 ** min(index, 64))
    if sample is not None and share == sampled_share(job):
        return rows_in_memory(sample), share
    return thinned(data, share), share
