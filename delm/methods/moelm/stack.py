"""A stack of MO-ELMAEs. With the label term alone, its layers start and are refined together."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, repeat
from operator import mul
from typing import Any, Self

import numpy as np

from delm.data.dataset import Block
from delm.engine.shuffling import Shuffled
from delm.fitting.forecast import Work, moments, reading
from delm.fitting.newton import constant_readout
from delm.fitting.recipe import Job, Outline, Trained, Trainer
from delm.fitting.scaling import kept_inputs, scaling_works
from delm.fitting.survey import Needs
from delm.fitting.targets import ClassTargets, LabelSets, Logits
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, Dense, LogitReadout
from delm.losses import LogLoss, Quantile, SquaredError, Tweedie
from delm.maths.lbfgs import LBFGS
from delm.methods.moelm.descent import STEPS_PER_ROUND, Descent, encoder_and_head
from delm.methods.moelm.inputs import stack_inputs
from delm.methods.moelm.joint import JointObjective
from delm.methods.moelm.members import joined
from delm.methods.moelm.regimes import FOR_PIXELS, USUAL, Regime
from delm.methods.moelm.sample import draw_sample
from delm.methods.moelm.start import Start, widened
from delm.methods.moelm.terms import LabelWeights
from delm.methods.moelm.trainer import (
    LBFGS_MEMORY,
    MultiObjective,
    apart_from_minibatches,
    findings_of,
)
from delm.training.loop import History, Progress, train
from delm.training.perceptron import Perceptron, flat, layers_at

# Layers that train one by one have these sizes, unless others are given.
USUAL_SIZES = 100, 500
# Layers that go on to meet new rows gain from staying nearly random, if they begin with few.
_FEWEST_ROWS, _FEWEST_OF_A_STREAM = 200, 2000
# Near a minimum, L-BFGS has little to remove, and two steps show whether it will.
_FIRST_GAIN, _TRIAL_STEPS = 0.003, 2
# Its sample begins so large. It may grow until this many passes would take as long as the start.
_FIRST_SAMPLE, _PASSES_PER_RUN = 2**15, 8
# Under early stopping, L-BFGS is planned for this many rounds.
_USUAL_ROUNDS = 3
# Units that only fill the width are so faint that the readout cannot overfit by them.
_FAINT = 0.02


class LeftAsDrawn(MultiObjective):
    """A layer that takes no round. It sees no labels, so the readout is tuned as an ELM's is."""

    uses_labels = False

    @classmethod
    def of(cls, layer: MultiObjective) -> Self:
        stopping = replace(layer.stopping, max_iter=0, is_early=False)
        return replace(cls(**vars(layer)), stopping=stopping)


@dataclass(frozen=True)
class Stack(Trainer):
    """The layers of an MLMO-ELM. It trains them itself only after a minibatch start.

    If it `chooses_sizes`, those of its `layers` are only what a fit is planned with. `given` has
    the settings of `MemberPlan` that the user chose for every member.
    """

    layers: Sequence[MultiObjective]
    start: str
    chooses_sizes: bool = False
    given: dict[str, Any] = field(default_factory=dict)

    uses_labels = True
    is_remembered = False

    def for_job(self, job: Job) -> Sequence[Trainer]:
        """Settle what is "auto". The layers train one by one unless they can start together."""
        top, start = self.layers[-1], self._start_for(job)
        is_joint = start == "minibatch" and self._has_label_term_alone(job)
        if self.given and not is_joint:
            raise ValueError(
                f"{next(iter(self.given))} applies only to layers that train together by "
                "minibatches, which needs start='auto' or 'minibatch', encoder_bias=True and no "
                "reconstruction or distance term. Leave it at 'auto'."
            )
        activation = top.activation
        if activation == "auto":
            fitted: Any = job.previous and job.previous.network.hidden[0][-1]
            was_joint = fitted and start == "minibatch" and fitted.activation == "relu"
            activation = "relu" if is_joint or was_joint else "sigmoid"
        layers = [replace(layer, activation=activation, start=start) for layer in self.layers]
        if not self.given and self._would_overfit(job):
            layers = [LeftAsDrawn.of(layer) for layer in layers]
        chooses = self.chooses_sizes and "sizes" not in job.chosen
        stack = replace(self, layers=layers, start=start, chooses_sizes=chooses)
        return [stack] if is_joint else layers

    def _would_overfit(self, job: Job) -> bool:
        """Whether the rows are too few to show when such a loss has begun to overfit them."""
        is_open = self.start == "auto" and self.layers[-1].stopping.is_early and not job.previous
        is_fragile = isinstance(job.recipe.loss, Tweedie | LogLoss | Quantile)
        return is_open and is_fragile and job.rows.n_rows < _FEWEST_ROWS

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
        if self.given:
            return "minibatch"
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

    def _regime(self, job: Job) -> Regime:
        """Foresee it. Only the survey can tell flat pixels from a table's columns."""
        may_be_pixels = job.recipe.standardize and not (job.may_be_table or job.is_preprocessed)
        regime = FOR_PIXELS if may_be_pixels else USUAL
        return regime if self.layers[-1].stopping.is_early else replace(regime, searches=False)

    def _widths(self, job: Job) -> tuple[int, ...]:
        *lower, _ = (layer.n_units for layer in self.layers)
        return job.width, *lower, self._regime(job).n_top_units(self._sizes, job.n_targets)

    def outline(self, job: Job) -> Outline:
        widths = self._widths(job)
        return Outline(widths[-1], widths[-2], sum(2 * (a + 1) * b for a, b in pairwise(widths)))

    def needs(self, job: Job) -> Needs:
        return self.layers[-1].needs(job).joined(Needs(sample_rows=2000))

    @property
    def _sizes(self) -> list[int] | None:
        return None if self.chooses_sizes else [layer.n_units for layer in self.layers]

    def works(self, job: Job) -> list[Work]:
        widths, is_early = self._widths(job), self.layers[-1].stopping.is_early
        for depth, width in enumerate(widths[:-1]):
            self.layers[depth].check(replace(job, below=Outline(width), depth=depth), self._sizes)
        size = sum((a + 1) * b for a, b in pairwise((*widths, job.n_targets)))
        n_rounds, share = self._max_iter, 1.0
        if job.previous is None:
            start = [*scaling_works(job), *self._regime(job).works(job, self._sizes, n_rounds)]
        else:
            start = [reading("Shuffling", 1, job.width)]
        if is_early and job.previous is None:
            if self.chooses_sizes:
                return start
            n_rounds, share = min(n_rounds, _USUAL_ROUNDS), min(1, _FIRST_SAMPLE / job.rows.n_rows)
        heads = moments("β_T", n_rounds * share, widths[-2], widths[-1], job.n_targets)
        n_passes = (STEPS_PER_ROUND + 1) * n_rounds * share
        steps = Work("L-BFGS", n_passes, 6 * size, 4 * size, 4 * size, 400 * size)
        return [*start, *(replace(work, is_upper_bound=True) for work in (heads, steps))]

    def train(self, job: Job, data: TrainingData) -> Trained:
        data = _under_own_loss(job, data)
        if job.previous:
            with closing(
                data.shuffled(job.engine, job.seed, job.previous.network.hidden[0][:-1])
            ) as rows:
                return self._continued(job, data, rows)
        sample = draw_sample(job, data)
        inputs = kept_inputs(job, partial(stack_inputs, job, data, sample))
        with closing(data.shuffled(job.engine, job.seed, inputs, _dtype(job))) as rows:
            return self._started(job, data, sample, rows)

    def _started(self, job: Job, data: TrainingData, sample: Block, rows: Shuffled) -> Trained:
        """Train the members by minibatches, refine the heaviest, and join them."""
        top = self.layers[-1]
        gain = 1.0 if top.weight_scale == "auto" else float(top.weight_scale)
        # For the mean over the rows, the objective's own penalty is divided by their weight.
        penalty = max(self._encoder_alphas(data)) / (top.weights(job).label * sample.weights.sum())
        settings = self._sizes, top.activation, gain, float(penalty), self._max_iter
        start = Start(
            job, data, sample, rows, *settings, self._stops_early(data), _dtype(job), self.given
        )
        (first, *others), weights = start.run()
        if self.chooses_sizes and self._stops_early(data):
            # L-BFGS would gain next to nothing here.
            leader = first.network
            done = Progress(None, n_rounds=first.n_rounds, is_finished=True)
        else:
            n_units = first.plan.widths[-1] if self.chooses_sizes else top.n_units
            leader, scales = widened(first, n_units, job.seed)
            most_rows = max(_FIRST_SAMPLE, int(first.plan.n_rows / _PASSES_PER_RUN))
            descent = self._descent(job, data, rows, leader, most_rows, scales, start.price)
            done, leader = self._refined(job, descent, leader, True, {})
        if self.chooses_sizes:  # only now, since it costs L-BFGS time
            n_units = start.n_top_units - sum(each.plan.widths[-1] for each in others)
            leader, _ = widened(replace(first, network=leader), n_units, job.seed, _FAINT)
        network = joined([leader, *(each.network for each in others)], weights.tolist())
        return self._result(job, data, rows.encoding, network, done, start.history)

    def _continued(self, job: Job, data: TrainingData, rows: Shuffled) -> Trained:
        """Refine the network of a warm start."""
        assert job.previous is not None
        histories = job.previous.attributes["history_"]
        own, earlier = apart_from_minibatches(histories[-1] if job.recipe.is_stack else histories)
        network, has_head = _fitted_network(job, data)
        descent = self._descent(job, data, rows, network, None)
        done, network = self._refined(job, descent, network, has_head, own)
        return self._result(job, data, rows.encoding, network, done, earlier)

    def _stops_early(self, data: TrainingData) -> bool:
        return self.layers[-1].stopping.is_early and data.held_out is not None

    def _encoder_alphas(self, data: TrainingData) -> list[float]:
        return [data.penalty_unit * float(layer.encoder_alpha) for layer in self.layers]

    def _descent(
        self,
        job: Job,
        data: TrainingData,
        rows: Shuffled,
        network: Perceptron,
        most_rows: int | None,
        scales: np.ndarray | None = None,
        price: float = 0.0,
    ) -> Descent:
        """Set up L-BFGS. Under early stopping, its sample may grow to `most_rows`, if given."""
        assert data.sample is not None
        top, is_early, n_rows = self.layers[-1], self._stops_early(data), rows.n_all
        alphas = self._encoder_alphas(data)  # further layers, if it chose more, count as the first
        objective = JointObjective(
            job.engine,
            data.train,
            data.labelled,
            top.weights(job).in_unit(data.penalty_unit),
            has_bias=True,
            constant=constant_readout(data.labelled, data.sample, network.layers[-1].shape[0]),
            network=network,
            encoder_alphas=[*repeat(alphas[0], len(network.layers) - 1 - len(alphas)), *alphas],
            shuffled=rows,
            most_rows=most_rows or n_rows,
        )
        objective.take_rows(min(n_rows, _FIRST_SAMPLE) if is_early and most_rows else n_rows)
        patience = 1 if is_early else top.stopping.patience
        precondition = (
            None if scales is None else partial(mul, job.engine.driver_device.put(scales))
        )
        return Descent(
            objective,
            LBFGS(LBFGS_MEMORY, precondition, _FIRST_GAIN),
            data.held_out and data.held_out.then(*rows.encoding),
            replace(top.stopping, max_iter=self._max_iter, is_early=is_early, patience=patience),
            "progress-0",
            _TRIAL_STEPS if is_early else None,
            price,
        )

    def _refined(
        self, job: Job, descent: Descent, network: Perceptron, has_head: bool, history: History
    ) -> tuple[Progress, Perceptron]:
        *hidden, last = network.layers
        head = None
        if has_head and network.loss != SquaredError():  # for which one solve gives the best
            head = LabelWeights(*(array.astype(_dtype(job)) for array in last.parameters))
        first = descent.start(flat(hidden, _dtype(job)), head, history)
        done = train(job.engine, descent.entry, "Layers", descent, first, descent.stopping)
        encoder, head = encoder_and_head(done.result(descent.stopping))
        last = Dense(head.coef, head.intercept, "identity") if head else last
        return done, replace(network, layers=(*layers_at(hidden, encoder), last))

    def _result(
        self,
        job: Job,
        data: TrainingData,
        inputs: Chain,
        network: Perceptron,
        done: Progress,
        minibatch_history: History,
    ) -> Trained:
        top = self.layers[-1]
        lowest, *upper, head = layers_at(network.layers, flat(network.layers, job.dtype))
        findings: dict[str, Any] = findings_of(
            done, data.held_out, top.stopping, minibatch_history
        ) | {
            # With less, a unit that hardly ever fires could get a wild weight in the readout.
            "least_alpha": top.weights(job).in_unit(data.penalty_unit).label_alpha,
            "head": tuple(head.parameters),
            "targets": data.targets,
            "n_layers": 1 + len(upper),
        }
        return Trained([(*inputs, lowest), *((layer,) for layer in upper)], findings)

    def report(self, job: Job, findings: dict[str, Any]) -> Any:
        report = self.layers[-1].report(replace(job, depth=self.n_layers - 1), findings)
        return [
            report | {"history_": {k: list(v) for k, v in findings["history"].items()}}
            for _ in range(findings["n_layers"])
        ]


def _dtype(job: Job) -> np.dtype:
    """These weights are only ever a few digits right, so float64 must be asked for by name."""
    return job.dtype if job.recipe.dtype is not None else np.dtype(np.float32)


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
