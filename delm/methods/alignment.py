"""Feedback alignment: minibatch training that sends gradients back through random weights."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count, pairwise, repeat
from math import prod

import numpy as np

from delm.engine.plan import power_of_two
from delm.engine.shuffling import Shuffled
from delm.fitting.forecast import Work, reading
from delm.fitting.recipe import Head, Job, Outline, Trainer
from delm.fitting.results import HeadResult, Trained, TrainedOutput
from delm.fitting.scaling import checkpointed_inputs, input_scaling, scaling_works
from delm.fitting.targets import ClassTargets, LabelSets, Logits, Targets
from delm.fitting.training_data import TrainingData, computed
from delm.fitting.validation import validation_loss
from delm.layers import Chain, Convolution, Readout, Scale
from delm.losses import BinaryLogLoss, LogLoss, SquaredError
from delm.maths.convolution_block import ConvolutionBlock
from delm.training.loop import Figures, Progress, Stopping, train
from delm.training.minibatches import Minibatches
from delm.training.optimisers import Adam
from delm.training.perceptron import Perceptron, dense_stack, flat, layers_at
from delm.training.steps import Steps

_MEASURED_ROWS = 500
# A replica takes at least this many steps in an epoch.
_FEWEST_STEPS = 1000
# A small dataset is repeated up to this many steps in an epoch, so that every epoch makes progress.
_LEAST_STEPS = 30
_PATIENCE = 6
_DIVERGED = 20  # times the initial loss


@dataclass(frozen=True)
class Schedule:
    learning_rate: float
    batch_size: int
    max_iter: int
    tol: float
    early_stopping: bool

    def rate(self, now: Progress) -> float:
        """Return the next epoch's learning rate, which halves after two epochs without progress."""
        last = now.history["learning_rate"][-1] if now.n_rounds else self.learning_rate
        n_stalled = next(n for n in count() if now.has_improved(self.tol, 1, n))
        return float(last / 2 if n_stalled and n_stalled % 2 == 0 else last)


@dataclass(frozen=True)
class _Monitor:
    """Measures a network in training on `data`, which holds its input after scaling."""

    network: Perceptron
    data: TrainingData

    def validation_loss(self, parameters: np.ndarray) -> float:
        if self.data.validation is None:
            return np.nan
        *hidden, head = self.network.at(parameters).layers
        coef, intercept = head.parameters
        features = self.data.validation.then(*hidden)
        return validation_loss(features, coef, intercept, self.data.labelled)

    @cached_property
    def first_loss(self) -> float:
        return self._sample_errors(self.network)[0]

    def _sample_errors(self, network: Perceptron) -> tuple[float, list[np.ndarray]]:
        """Return the loss on a sample of rows, and the gradient that reaches each hidden layer."""
        sample, dtype = self.data.sample[:_MEASURED_ROWS], network.layers[0].dtype
        errors: list[np.ndarray] = []
        X, T = sample.X.astype(dtype), self.data.labelled.matrix(sample.y, dtype)
        shares = (sample.weights / sample.weights.sum()).astype(dtype)
        gradient = network.at(np.empty(network.size, dtype))
        loss = network.backpropagate(X, T, shares, gradient, errors)
        return float(loss), [error.astype(np.float64) for error in errors[:0:-1]]

    def angles(self, parameters: np.ndarray) -> list[float]:
        """Return each hidden layer's angle, in degrees, between its feedback and true gradient."""
        network = self.network.at(parameters)
        networks = network, replace(network, feedback="backprop")
        angles = []
        for sent, true in zip(*(self._sample_errors(each)[1] for each in networks), strict=True):
            cosine = np.vdot(sent, true) / (np.linalg.norm(sent) * np.linalg.norm(true) or 1)
            angles.append(float(np.degrees(np.arccos(np.clip(cosine, -1, 1)))))
        return angles


@dataclass(kw_only=True)
class _Watched(Minibatches):
    """Minibatch training whose rounds are epochs, and also report the feedback's alignment."""

    monitor: _Monitor
    schedule: Schedule

    unit = "epochs"
    momentum = 0.0  # it would make the replicas diverge at learning rates that suit one network

    def end_round(self, now: Progress) -> tuple[Progress, Figures]:
        loss = np.mean(now.state["losses"])
        is_bounded = loss <= _DIVERGED * max(self.monitor.first_loss, 0.5)
        if not (is_bounded and np.isfinite(now.state["state"][0]).all()):
            raise ValueError(
                f"Training diverged in epoch {now.n_rounds + 1}, with a loss of {loss:.3g}. "
                f"Lower learning_rate from {self.schedule.learning_rate:g}, or standardise X."
            )
        now, figures = super().end_round(now)
        angles = self.monitor.angles(now.parameters)
        return now, figures | {"learning_rate": self.schedule.rate(now), "alignment": angles}


def _with_log_loss(targets: Targets) -> Targets:
    """Switch class labels from the default squared error to the log loss. Keep other targets."""
    if not isinstance(targets, ClassTargets | LabelSets) or targets.loss != SquaredError():
        return targets
    return Logits(targets, loss=BinaryLogLoss() if isinstance(targets, LabelSets) else LogLoss())


def _channel_scaling(job: Job, data: TrainingData) -> Chain:
    """Return a layer that standardises images by channel, since filters span all positions."""
    layout = job.layout
    means = layout.images(data.columns.mean[None])
    variances = layout.images(data.columns.variance[None])
    mean = means.mean(axis=(0, 1, 2))
    std = np.sqrt((variances + (means - mean) ** 2).mean(axis=(0, 1, 2)))
    shift, factor = (
        layout.rows(np.broadcast_to(each, means.shape))[0]
        for each in (mean, 1 / np.where(std > 0, std, 1))
    )
    shift = shift.astype(np.result_type(job.rows.dtype, job.dtype))
    return (Scale(shift, factor.astype(job.dtype)),)


@dataclass(frozen=True)
class FeedbackAlignment(Trainer):
    """Trains a whole network by feedback alignment, passing its output layer to `TrainedHead`."""

    sizes: tuple[int, ...]
    activation: str
    feedback: str
    weight_scale: float | str
    schedule: Schedule
    convolutions: tuple[tuple[int, int], ...] = ()

    uses_labels = True
    is_checkpointed = False

    @property
    def n_layers(self) -> int:
        return len(self.convolutions) + len(self.sizes)

    def outline(self, job: Job) -> Outline:
        return Outline.dense(*self._architecture(job)[1][-3:-1])

    def _architecture(self, job: Job) -> tuple[list[ConvolutionBlock], tuple[int, ...]]:
        """Return the network's convolution blocks and the widths of its dense layers.

        Raise an error if there are convolutions and the input is not an image, or is too small.
        """
        blocks: list[ConvolutionBlock] = []
        for n_filters, size in self.convolutions:
            if job.recipe.features is not None or job.encoding:
                raise ValueError(
                    "convolutions take images, not features or a table. Drop one of the two."
                )
            image = blocks[-1].output if blocks else job.layout
            blocks.append(ConvolutionBlock(image, n_filters, size))
            if min(blocks[-1].maps) < 1:
                raise ValueError(
                    f"The images are too small for {len(blocks)} such convolutions. Use fewer."
                )
        return blocks, (blocks[-1].output.size if blocks else job.width, *self.sizes, job.n_targets)

    def _initial_network(self, job: Job, targets: Targets) -> Perceptron:
        """Initialise the network and its feedback weights. Zero output weights align at once."""
        (blocks, widths), dtype = self._architecture(job), job.dtype
        forward, backward = np.random.default_rng(job.seed).spawn(2)
        gain = 1.0 if self.weight_scale == "auto" else float(self.weight_scale)
        filters = [gain * forward.standard_normal(s.shape) / s.shape[0] ** 0.5 for s in blocks]
        filters = [each.astype(dtype) for each in filters]
        layers = (
            *map(Convolution.from_block, blocks, filters, repeat(self.activation)),
            *dense_stack(forward, (*widths[:-1], targets.width), self.activation, gain, dtype),
        )
        shapes = [layer.matrix.T.shape for layer in layers[1:]]
        if self.feedback == "direct":
            shapes = [(targets.width, layer.shape[0]) for layer in layers[1:]]
        fixed = [
            (backward.standard_normal(shape) / shape[1] ** 0.5).astype(dtype) for shape in shapes
        ]
        return Perceptron(layers, targets.loss, self.feedback, tuple(fixed))

    def needs_validation(self, job: Job) -> bool:
        return self.schedule.early_stopping

    def works(self, job: Job) -> list[Work]:
        blocks, widths = self._architecture(job)
        size = sum(prod(block.shape) for block in blocks)
        size += sum((n_inputs + 1) * n_units for n_inputs, n_units in pairwise(widths))
        job.engine.require(16 * size * job.dtype.itemsize, f"Training {size:,} weights")
        flops = 6 * size + 200 * size // self.schedule.batch_size
        flops += sum(prod(s.maps) * (6 * prod(s.shape) + 600 * s.n_filters) for s in blocks)
        epochs = Work(
            "Epochs", self.schedule.max_iter, flops, 12 * size, 12 * size, is_upper_bound=True
        )
        return [*scaling_works(job), reading("Shuffling", 1, job.width), epochs]

    def train(self, job: Job, data: TrainingData) -> Trained:
        if self.convolutions and job.recipe.standardize and not job.is_preprocessed:
            scaling = _channel_scaling(job, data)
        else:
            scaling = checkpointed_inputs(
                job, partial(input_scaling, job, data, min(job.width, 100))
            )
        schedule, data = self.schedule, replace(data, targets=_with_log_loss(data.labelled))
        network = self._initial_network(job, data.labelled)
        rows = data.shuffled(job.engine, job.seed, scaling)
        rows.reserve(data.train.n_rows)
        epochs = self._epochs(rows, _Monitor(network, data.then(*scaling)), job.seed)
        is_early = schedule.early_stopping and bool(data.folds)
        stopping = Stopping(schedule.max_iter, schedule.tol, is_early, _PATIENCE)
        with closing(rows):
            start = Progress(flat(network.layers, job.dtype))
            done = train(job.engine, "epochs", "Training", epochs, start, stopping)
        first, *upper, head = layers_at(network.layers, done.result(stopping))
        readout = Readout(*(array.astype(np.float64) for array in head.parameters))
        warning = f"The network was still improving after max_iter={schedule.max_iter} epochs."
        return Trained(
            [(*scaling, first), *((layer,) for layer in upper)],
            {"history_": done.history, "n_iter_": done.n_rounds},
            warning=f"{warning} Raise it." if done.has_improved(schedule.tol, 1) else "",
            output=TrainedOutput(readout, data.labelled),
        )

    def _epochs(self, rows: Shuffled, monitor: _Monitor, seed: int) -> Minibatches:
        schedule, data = self.schedule, monitor.data
        batch_rows = min(schedule.batch_size, data.train.n_rows)
        n_batches = max(_LEAST_STEPS, -(-data.train.n_rows // batch_rows))
        n_replicas = power_of_two(n_batches / _FEWEST_STEPS)

        def steps_from(now: Progress) -> Steps:
            optimiser = Adam(schedule.rate(now))
            return Steps(monitor.network, optimiser, data.labelled, batch_rows, (seed,))

        return _Watched(
            rows,
            steps_from,
            monitor.validation_loss,
            n_steps=n_batches // n_replicas * schedule.max_iter,
            n_replicas=n_replicas,
            n_rounds=schedule.max_iter,
            monitor=monitor,
            schedule=schedule,
        )


@dataclass(frozen=True)
class TrainedHead(Head):
    """A head that solves no ridge, and keeps the output layer that feedback alignment trained."""

    def works(self, job: Job) -> list[Work]:
        return []

    def fit(
        self, job: Job, data: TrainingData, hidden: Chain, output: TrainedOutput | None
    ) -> HeadResult:
        assert output is not None
        folds, readout = data.folds[:1], output.readout
        scores = [computed(fold.validation.then(*hidden, readout)).X for fold in folds]
        return HeadResult(hidden, readout, {}, output.targets, scores)
