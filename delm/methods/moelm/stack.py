"""The trainer of MLMO-ELM, a stack of MO-ELMAEs that train jointly if only labels count."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, repeat
from operator import mul
from typing import Any

import numpy as np

from delm.engine.shuffling import Shuffled
from delm.fitting.forecast import Work, moments, reading
from delm.fitting.newton import constant_readout
from delm.fitting.recipe import Job, Outline, Trainer
from delm.fitting.results import Trained, TrainedOutput
from delm.fitting.scaling import checkpointed_inputs, is_table, scaling_works
from delm.fitting.targets import ClassTargets, LabelSets, Logits
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, Dense, LogitReadout, Readout
from delm.losses import SquaredError
from delm.maths.lbfgs import LBFGS
from delm.methods.moelm.descent import STEPS_PER_ROUND, Descent, encoder_and_head
from delm.methods.moelm.ensemble import Ensemble
from delm.methods.moelm.inputs import stack_inputs
from delm.methods.moelm.joining import joined, widened
from delm.methods.moelm.joint import JointObjective
from delm.methods.moelm.members import MemberTrainer
from delm.methods.moelm.plans import Ladder, MemberPlan
from delm.methods.moelm.terms import LabelWeights
from delm.methods.moelm.trainer import (
    LBFGS_MEMORY,
    MultiObjective,
    apart_from_minibatches,
)
from delm.training.loop import History, Progress, train
from delm.training.perceptron import Perceptron, flat, layers_at

# Layers that train one by one have these sizes, unless others are given.
USUAL_SIZES = 100, 500
# With fewer initial rows than this, `partial_fit` and `keep_moments` start at random, because
# layers fitted to few rows serve later rows better if they stay nearly random.
_FEWEST_STREAM_ROWS = 2000
# Near a minimum, L-BFGS has little to remove, so its first step aims at this share of the loss.
_FIRST_GAIN = 0.003
_MONOTONE_ACTIVATIONS = "relu", "sigmoid", "tanh", "identity"


@dataclass(frozen=True)
class Stack(Trainer):
    """Trains an MLMO-ELM's layers jointly by minibatches, unless `for_job` splits them up.

    Attributes
    ----------
    chooses_sizes
        Whether the plans choose the widths. The sizes in `layers` then serve layer-wise training
        only.
    given
        The user's `n_members`, and any fields of `MemberPlan` that the user set for every member.
    averages
        Whether the model averages the members' own outputs, so that no ridge readout is solved.
    """

    layers: Sequence[MultiObjective]
    start: str
    chooses_sizes: bool = False
    given: dict[str, Any] = field(default_factory=dict)
    averages: bool = False

    uses_labels = True
    is_checkpointed = False

    def for_job(self, job: Job) -> Sequence[Trainer]:
        """Resolve "auto" settings. Return one joint trainer if possible, else one per layer."""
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
        if not is_joint:
            return layers
        head, is_early = job.recipe.head, top.stopping.is_early
        if "n_members" in self.given and (job.previous or not is_early):
            raise ValueError(
                "n_members needs early_stopping=True and a fresh fit, since L-BFGS refines one "
                "network. Leave it at 'auto'."
            )
        # A ridge readout would undo the signs that keep a network monotone.
        is_ensemble = self.chooses_sizes or self.given.get("n_members", 1) > 1 or bool(job.signs)
        is_automatic = bool(head and head.is_automatic)
        averages = is_ensemble and is_early and not job.previous and is_automatic
        return [replace(self, layers=layers, start=start, averages=averages)]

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
        if job.resumed_start:
            return job.resumed_start
        if self.given or job.signs:
            return "minibatch"
        is_usual = self.layers[-1].stopping.is_early and job.recipe.standardize
        goes_on = getattr(job.recipe.head, "keeps_moments", False)
        is_short_stream = goes_on and job.rows.n_rows < _FEWEST_STREAM_ROWS
        suits = is_usual and not is_short_stream and self._has_label_term_alone(job)
        return "minibatch" if suits else "random"

    @property
    def has_own_readout(self) -> bool:
        return self.averages

    @property
    def can_be_monotone(self) -> bool:
        return self.averages and self.layers[-1].activation in _MONOTONE_ACTIVATIONS

    @property
    def n_layers(self) -> int:
        return len(self.layers)

    @property
    def _uses_folds(self) -> bool:
        """Whether each fold gets its own member. User-given sizes imply a single network."""
        return self.averages and (self.chooses_sizes or "n_members" in self.given)

    @property
    def _max_iter(self) -> int:
        return max(layer.stopping.max_iter for layer in self.layers)

    @property
    def _sizes(self) -> list[int] | None:
        return None if self.chooses_sizes else [layer.n_units for layer in self.layers]

    def _plans(self, job: Job, n_rows: int, is_table: bool, stops_early: bool) -> list[MemberPlan]:
        is_pixels = job.recipe.standardize and not (is_table or job.is_preprocessed)
        n_columns = job.width - job.n_extracted
        ladder = Ladder(n_rows, n_columns, job.n_targets, self._sizes, self._max_iter)
        given = {name: value for name, value in self.given.items() if name != "n_members"}
        return [replace(plan, **given) for plan in ladder.plans(is_pixels, stops_early)]

    def _expected_plans(self, job: Job) -> list[MemberPlan]:
        """Predict the plans before the survey, which alone can tell flat pixels from a table."""
        return self._plans(job, job.n_augmented_rows, job.may_be_table, self.needs_validation(job))

    def _widths(self, job: Job) -> tuple[int, ...]:
        return job.width, *(self._sizes or self._expected_plans(job)[:2][-1].widths)

    def outline(self, job: Job) -> Outline:
        widths = self._widths(job)
        return Outline(widths[-1], widths[-2], sum(2 * (a + 1) * b for a, b in pairwise(widths)))

    def needs_validation(self, job: Job) -> bool:
        return self.layers[-1].stopping.is_early

    def works(self, job: Job) -> list[Work]:
        widths, plans = self._widths(job), self._expected_plans(job)
        for depth, width in enumerate(widths[:-1]):
            self.layers[depth].check(replace(job, below=Outline(width), depth=depth), self._sizes)
        n_folds = job.n_folds if self._uses_folds and len(plans) > 1 else 1
        works = [reading("Shuffling", n_folds, job.width)]
        if job.previous is None:
            runs = [plan.work(job, self.given.get("n_members", n_folds)) for plan in plans]
            further = [replace(work, is_upper_bound=True) for work in runs[2:]]
            works = [*scaling_works(job), *works, *runs[:2], *further]
            if self.needs_validation(job):
                return works
        size = sum((a + 1) * b for a, b in pairwise((*widths, job.n_targets)))
        heads = moments("β_T", self._max_iter, widths[-2], widths[-1], job.n_targets)
        n_passes = (STEPS_PER_ROUND + 1) * self._max_iter
        steps = Work("L-BFGS", n_passes, 6 * size, 4 * size, 4 * size, 400 * size)
        return [*works, *(replace(work, is_upper_bound=True) for work in (heads, steps))]

    def train(self, job: Job, data: TrainingData) -> Trained:
        data = _with_default_loss(job, data)
        if job.previous:
            inputs = job.previous.network.hidden[0][:-1]
            with closing(data.shuffled(job.engine, job.seed, inputs)) as rows:
                return self._continued(job, data, rows)
        stops_early = self.needs_validation(job) and bool(data.folds)
        n_rows = round(data.n_distinct) * job.n_augmented_rows // job.rows.n_rows
        plans = self._plans(job, n_rows, is_table(job, data), stops_early)
        n_folds = len(data.folds) if self._uses_folds and len(plans) > 1 else 1
        n_members = self.given.get("n_members", n_folds)
        folds = data.folds[: n_members if self.averages else 1] if stops_early else ()
        inputs = checkpointed_inputs(job, partial(stack_inputs, job, data))
        with ExitStack() as stack:
            parts = [data.on([fold]) for fold in folds] or [data]
            parts = parts if job.recipe.augment else [each.from_memory() for each in parts]
            shuffled = [each.shuffled(job.engine, job.seed, inputs, _dtype(job)) for each in parts]
            for each in shuffled:
                stack.callback(each.close)
            trainer = self._member_trainer(job, replace(data, folds=folds), shuffled)
            mixes = self.chooses_sizes and "n_members" not in self.given
            ensemble = Ensemble.trained(trainer, plans, n_members, mixes)
            return self._of_members(job, data, trainer, ensemble)

    def _member_trainer(self, job: Job, data: TrainingData, rows: list[Shuffled]) -> MemberTrainer:
        top = self.layers[-1]
        gain = 1.0 if top.weight_scale == "auto" else float(top.weight_scale)
        # For the mean over the rows, the objective's own penalty is divided by their weight.
        penalty = max(self._encoder_alphas(data)) / (top.weights(job).label * data.columns.weight)
        return MemberTrainer(job, data, rows, top.activation, gain, float(penalty), _dtype(job))

    def _of_members(
        self, job: Job, data: TrainingData, trainer: MemberTrainer, ensemble: Ensemble
    ) -> Trained:
        """Merge the members into one network. Without early stopping, refine it by L-BFGS."""
        members, sizes = ensemble.members, self._sizes
        networks = [each.network for each in members]
        if sizes:
            networks = [widened(each, sizes[-1], job.seed)[0] for each in members]
        network = joined(networks, ensemble.member_weights)
        done = Progress(None, n_rounds=max(each.n_rounds for each in members), is_finished=True)
        if not self.needs_validation(job):
            _, scales = widened(members[0], network.layers[-1].shape[0], job.seed)
            descent = self._descent(job, data, trainer.rows[0], network, scales)
            done, network = self._refined(job, descent, network, True, {})
        scores = None
        if self.averages and (data.folds or job.signs):
            scores = ensemble.scores if data.folds else []
        return self._result(job, data, trainer.inputs, network, done, trainer.history, scores)

    def _continued(self, job: Job, data: TrainingData, rows: Shuffled) -> Trained:
        """Warm-start: refine the previously fitted network by L-BFGS."""
        assert job.previous is not None
        histories = job.previous.attributes["history_"]
        own, earlier = apart_from_minibatches(histories[-1] if job.recipe.is_stack else histories)
        network, has_head = _fitted_network(job, data)
        descent = self._descent(job, data, rows, network, None)
        done, network = self._refined(job, descent, network, has_head, own)
        return self._result(job, data, rows.encoding, network, done, earlier)

    def _encoder_alphas(self, data: TrainingData) -> list[float]:
        return [data.penalty_scale * float(layer.encoder_alpha) for layer in self.layers]

    def _descent(
        self,
        job: Job,
        data: TrainingData,
        rows: Shuffled,
        network: Perceptron,
        scales: np.ndarray | None,
    ) -> Descent:
        """Set up L-BFGS on all the layers, with any `scales` as a diagonal preconditioner."""
        top, is_early = self.layers[-1], self.needs_validation(job) and bool(data.folds)
        alphas = self._encoder_alphas(data)  # any extra layers use the first's
        objective = JointObjective(
            job.engine,
            rows.sample(0, rows.n_all),
            data.labelled,
            top.weights(job).in_unit(data.penalty_scale),
            has_bias=True,
            constant=constant_readout(
                data.labelled, data.sample_targets, network.layers[-1].shape[0]
            ),
            network=network,
            encoder_alphas=[*repeat(alphas[0], len(network.layers) - 1 - len(alphas)), *alphas],
        )
        patience = 1 if is_early else top.stopping.patience
        put = job.engine.driver_device.put
        precondition = None if scales is None else partial(mul, put(scales))
        return Descent(
            objective,
            LBFGS(LBFGS_MEMORY, precondition, _FIRST_GAIN),
            data.validation and data.validation.then(*rows.encoding),
            replace(top.stopping, max_iter=self._max_iter, is_early=is_early, patience=patience),
            "progress-0",
        )

    def _refined(
        self, job: Job, descent: Descent, network: Perceptron, has_head: bool, history: History
    ) -> tuple[Progress, Perceptron]:
        *hidden, last = network.layers
        head = None
        if has_head and network.loss != SquaredError():  # otherwise one solve finds the head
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
        scores: list[np.ndarray] | None = None,
    ) -> Trained:
        top = self.layers[-1]
        lowest, *upper, head = layers_at(network.layers, flat(network.layers, job.dtype))
        chains: list[Chain] = [(*inputs, lowest), *((layer,) for layer in upper)]
        trained = top.result(chains, 0, done, bool(data.validation), minibatch_history)
        # With a smaller alpha, a unit that hardly ever fires could get a huge readout weight.
        least_alpha = top.weights(job).in_unit(data.penalty_scale).label_alpha
        output = TrainedOutput(Readout(*head.parameters), data.labelled, least_alpha, scores)
        return replace(trained, output=output)


def _dtype(job: Job) -> np.dtype:
    """Return float32 unless the user set a dtype, as trained weights have few correct digits."""
    return job.dtype if job.recipe.dtype is not None else np.dtype(np.float32)


def _with_default_loss(job: Job, data: TrainingData) -> TrainingData:
    """Switch classification to the log loss, unless the user or a warm start chose another."""
    is_open = job.recipe.loss is None
    if job.previous and not isinstance(job.previous.network.readout, LogitReadout):
        is_open = False
    plain = data.targets
    if is_open and isinstance(plain, ClassTargets | LabelSets) and len(plain.classes) > 1:
        return replace(data, targets=Logits.of(plain))
    return data


def _fitted_network(job: Job, data: TrainingData) -> tuple[Perceptron, bool]:
    """Return a warm start's network, and whether its old readout suits the current targets."""
    assert job.previous is not None
    targets, readout = data.labelled, job.previous.network.readout
    hidden: Any = [chain[-1] for chain in job.previous.network.hidden]
    coef, intercept = np.zeros((hidden[-1].shape[1], targets.width)), np.zeros(targets.width)
    like = targets.readout(coef, intercept, job.dtype)
    has_head = type(readout) is type(like) and readout.shape == like.shape
    if has_head:
        intercept = targets.of_outputs(readout.intercept[None])[0]
        coef = targets.of_outputs(readout.weights + readout.intercept) - intercept
    return Perceptron((*hidden, Dense(coef, intercept, "identity")), targets.loss), has_head
