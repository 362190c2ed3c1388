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
from delm.fitting.newton import constant_readout
from delm.fitting.recipe import Job, Outline, Trained, Trainer
from delm.fitting.scaling import kept_inputs, scaling_works
from delm.fitting.survey import Needs, TrainingData
from delm.fitting.targets import ClassTargets, LabelSets, Logits
from delm.layers import Chain, Dense, LogitReadout
from delm.losses import SquaredError
from delm.maths.lbfgs import LBFGS
from delm.trainers.moelm.descent import STEPS_PER_ROUND, Descent, encoder_and_head
from delm.trainers.moelm.inputs import stack_inputs
from delm.trainers.moelm.joint import JointObjective
from delm.trainers.moelm.members import joined
from delm.trainers.moelm.sample import draw_sample, sampled_share, start_works, thinned
from delm.trainers.moelm.start import FOR_PIXELS, USUAL, Start, widened
from delm.trainers.moelm.terms import Head
from delm.trainers.moelm.trainer import LBFGS_MEMORY, MultiObjective, findings_of
from delm.training.loop import History, Progress, train
from delm.training.perceptron import Perceptron, flat, layers_at

# Layers that train one by one have these sizes, unless others are given.
USUAL_SIZES = 100, 500
# Layers that go on to meet new rows gain from staying nearly random, if they begin with few.
_FEWEST_ROWS, _FEWEST_OF_A_STREAM = 200, 2000
# Near a minimum, L-BFGS has little to remove, and two steps show whether it will.
_FIRST_GAIN, _TRIAL_STEPS = 0.003, 2
# The members usually take this many times the pilot's work.
_SEARCH_WORK = 4
# Units that only fill the width are so faint that the readout cannot overfit by them.
_FAINT = 0.02


@dataclass(frozen=True)
class Stack(Trainer):
    """The layers of an MLMO-ELM. It trains them itself only after a minibatch start.

    If it `chooses_sizes`, those of its `layers` are only what a fit is planned with.
    """

    layers: Sequence[MultiObjective]
    start: str
    chooses_sizes: bool = False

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
        chooses = self.chooses_sizes and "sizes" not in job.chosen
        stack = replace(self, layers=layers, start=start, chooses_sizes=chooses)
        return [stack] if is_joint else layers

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
        goes_on = getattr(job.recipe.head, "keeps_moments", False)
        fewest = _FEWEST_OF_A_STREAM if goes_on else _FEWEST_ROWS
        suits = is_usual and job.rows.n_rows >= fewest and self._has_label_term_alone(job)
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

    @property
    def _sizes(self) -> list[int] | None:
        return None if self.chooses_sizes else [layer.n_units for layer in self.layers]

    def works(self, job: Job) -> list[Work]:
        widths = self._widths(job.width)
        for depth, width in enumerate(widths[:-1]):
            self.layers[depth].check(replace(job, below=Outline(width), depth=depth), self._sizes)
        # Only the survey can tell flat pixels from a table's columns.
        may_be_pixels = job.recipe.standardize and not (job.may_be_table or job.is_preprocessed)
        regime, is_early = FOR_PIXELS if may_be_pixels else USUAL, self.layers[-1].stopping.is_early
        pilot = regime.pilot(self._sizes, job.n_targets, job.n_augmented_rows, self._max_iter)
        n_started, size = (
            sum((a + 1) * b for a, b in pairwise((job.width, *sizes, job.n_targets)))
            for sizes in (pilot.widths, self._sizes or pilot.widths)
        )
        # Early stopping usually ends it after one trial, on the start's sample.
        n_rounds, n_steps = (1, _TRIAL_STEPS) if is_early else (self._max_iter, STEPS_PER_ROUND)
        share = sampled_share(job) if is_early else 1
        is_squared = job.recipe.loss == SquaredError() or (
            job.recipe.loss is None and job.task == "regression"
        )
        n_heads = n_rounds - (not is_squared)  # whose first is the start's own
        heads = moments("β_T", n_heads * share, widths[-2], widths[-1], job.n_targets)
        steps = Work(
            "L-BFGS",
            n_passes=(n_steps + 1) * n_rounds * share,
            row_flops=6 * size,
            state_bytes=4 * size,
            sent_bytes=4 * size,
            driver_flops=400 * size,
        )
        rounds = [replace(reading("Layers: cache", 1, job.width), n_passes=share), heads, steps]
        if job.previous is not None:
            return [reading("Sampling", int(is_early), job.width), *rounds]
        n_steps = pilot.n_steps * (_SEARCH_WORK if regime.searches and is_early else 1)
        return [*scaling_works(job), *start_works(job, "Layers", n_started, n_steps), *rounds]

    def train(self, job: Job, data: TrainingData) -> Trained:
        top, data = self.layers[-1], _under_own_loss(job, data)
        is_early = top.stopping.is_early and data.held_out is not None
        # These weights are only ever a few digits right, so float64 must be asked for by name.
        dtype = job.dtype if job.recipe.dtype is not None else np.dtype(np.float32)
        sample: Any = draw_sample(job, data) if is_early or not job.previous else None
        if job.previous:
            inputs, histories = (
                job.previous.network.hidden[0][:-1],
                job.previous.attributes["history_"],
            )
            history = histories[-1] if job.recipe.is_stack else histories
            leader, has_head = _fitted_network(job, data)
            others, weights, scales = [], np.ones(1), None
        else:
            inputs = kept_inputs(job, partial(stack_inputs, job, data, sample))
            start = self._start(job, data, sample, inputs, is_early, dtype)
            (first, *rest), weights = start.run()
            n_units = first.plan.widths[-1] if self.chooses_sizes else top.n_units
            (leader, scales), has_head = widened(first, n_units, job.seed), True
            others, history = [member.network for member in rest], {}
        objective = self._objective(job, data, leader, inputs, sample if is_early else None)
        done, leader = self._refined(job, data, objective, dtype, scales, has_head, history)
        if self.chooses_sizes and not job.previous:  # only now, since it costs L-BFGS time
            n_units = start.n_top_units - sum(each.layers[-1].shape[0] for each in others)
            leader, _ = widened(replace(first, network=leader), n_units, job.seed, _FAINT)
        network = joined([leader, *others], weights.tolist())
        lowest, *upper, head = layers_at(network.layers, flat(network.layers, job.dtype))
        findings: dict[str, Any] = findings_of(done, data.held_out, top.stopping) | {
            # With less, a unit that hardly ever fires could get a wild weight in the readout.
            "least_alpha": objective.weights.label_alpha,
            "head": tuple(head.parameters),
            "targets": data.targets,
        }
        findings["history"] = findings["history"] | _minibatch_history(history or start.history)
        return Trained([(*inputs, lowest), *((layer,) for layer in upper)], findings)

    def _start(
        self,
        job: Job,
        data: TrainingData,
        sample: Block,
        inputs: Chain,
        is_early: bool,
        dtype: np.dtype,
    ) -> Start:
        top = self.layers[-1]
        gain = 1.0 if top.weight_scale == "auto" else float(top.weight_scale)
        # For the mean over the rows, the objective's own penalty is divided by their weight.
        penalty = max(self._encoder_alphas(data)) / (top.weights(job).label * sample.weights.sum())
        settings = self._sizes, top.activation, gain, float(penalty), self._max_iter
        return Start(job, data, sample, inputs, *settings, is_early, dtype)

    def _encoder_alphas(self, data: TrainingData) -> list[float]:
        return [data.penalty_unit * float(layer.encoder_alpha) for layer in self.layers]

    def _objective(
        self, job: Job, data: TrainingData, network: Perceptron, inputs: Chain, sample: Block | None
    ) -> JointObjective:
        """State the objective. Its rounds begin on the `sample`, if there is one."""
        assert data.sample is not None
        return JointObjective(
            job.engine,
            data.train,
            data.labelled,
            self.layers[-1].weights(job).in_unit(data.penalty_unit),
            has_bias=True,
            constant=constant_readout(data.labelled, data.sample, network.layers[-1].shape[0]),
            network=network,
            n_rows=data.train.n_rows,
            inputs=inputs,
            encoder_alphas=self._encoder_alphas(data),
            rows_of_round=partial(_rows_of_round, job, data, sample),
        )

    def _refined(
        self,
        job: Job,
        data: TrainingData,
        objective: JointObjective,
        dtype: np.dtype,
        scales: np.ndarray | None,
        has_head: bool,
        history: History,
    ) -> tuple[Progress, Perceptron]:
        """Go on from the objective's network by L-BFGS."""
        engine, network, stopping = job.engine, objective.network, self.layers[-1].stopping
        is_early = stopping.is_early and data.held_out is not None
        patience = 1 if is_early else stopping.patience
        stopping = replace(stopping, max_iter=self._max_iter, is_early=is_early, patience=patience)
        precondition = None if scales is None else partial(mul, engine.driver_device.put(scales))
        descent = Descent(
            objective,
            LBFGS(LBFGS_MEMORY, precondition, _FIRST_GAIN),
            data.held_out and data.held_out.then(*objective.inputs),
            stopping,
            "progress-0",
            _TRIAL_STEPS if is_early else None,
        )
        *hidden, last = network.layers
        head = None
        if has_head and network.loss != SquaredError():  # for which one solve gives the best
            head = Head(*(array.astype(dtype) for array in last.parameters))
        history = {name: history[name] for name in history.keys() - _minibatch_history(history)}
        first = descent.start(flat(hidden, dtype), head, history)
        with objective.caches:
            done = train(engine, descent.entry, "Layers", descent, first, stopping)
        encoder, head = encoder_and_head(done.result(stopping))
        last = Dense(head.coef, head.intercept, "identity") if head else last
        return done, replace(network, layers=(*layers_at(hidden, encoder), last))

    def report(self, job: Job, findings: dict[str, Any]) -> Any:
        report = self.layers[-1].report(replace(job, depth=self.n_layers - 1), findings)
        return [
            report | {"history_": {k: list(v) for k, v in findings["history"].items()}}
            for _ in self.layers
        ]


def _minibatch_history(history: History) -> History:
    return {name: values for name, values in history.items() if name.startswith("minibatch")}


def _under_own_loss(job: Job, data: TrainingData) -> TrainingData:
    """Learn labels by the log loss, if the choice is open and no earlier fit chose otherwise."""
    is_open = job.recipe.loss is None and "loss" not in job.chosen
    if job.previous and not isinstance(job.previous.network.readout, LogitReadout):
        is_open = False
    plain = data.targets
    if is_open and isinstance(plain, ClassTargets | LabelSets) and len(plain.classes) > 1:
        return replace(data, targets=Logits.of(plain, not data.is_grouped))
    return data


def _fitted_network(job: Job, data: TrainingData) -> tuple[Perceptron, bool]:
    """Give the network of a warm start, and whether its readout scores these targets."""
    assert job.previous is not None
    targets, readout = data.labelled, job.previous.network.readout
    hidden: Any = [chain[-1] for chain in job.previous.network.hidden]
    coef, intercept = np.zeros((hidden[-1].shape[1], targets.width)), np.zeros(targets.width)
    like = targets.readout(coef, intercept, job.dtype)
    if has_head := type(readout) is type(like) and readout.shape == like.shape:
        intercept = targets.of_outputs(readout.intercept[None])[0]
        coef = targets.of_outputs(readout.weights + readout.intercept) - intercept
    return Perceptron((*hidden, Dense(coef, intercept, "identity")), targets.loss), has_head


def _rows_of_round(
    job: Job, data: TrainingData, sample: Block | None, index: int
) -> tuple[Dataset, float]:
    """The rows of a round, and the share of their source that they are. It doubles each round."""
    share = 1 if sample is None else min(1, sampled_share(job) * 2 ** min(index, 64))
    if sample is not None and share == sampled_share(job):
        return rows_in_memory(sample), share
    return thinned(data, share), share
