"""Feedback alignment by minibatches. An epoch is a reduction whose states merge by averaging."""

from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np

from delm.data.dataset import Block, Dataset, prepare
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.engine.progress import progress_bar
from delm.engine.shuffling import Shuffled
from delm.fitting.forecast import Work
from delm.fitting.recipe import Finished, Head, Job, Outline, Trained, Trainer
from delm.fitting.scaling import input_scaling, kept_inputs, scaling_works
from delm.fitting.survey import CALIBRATION_ROWS, FEWEST_TO_HOLD_OUT, Needs, TrainingData
from delm.fitting.targets import ClassTargets, RealTargets, Targets
from delm.fitting.validation import held_out_losses, warn_unconverged
from delm.layers import Chain, Convolution, Dense, Layer, Readout, Scale
from delm.maths.devices import HOST, Array, Portable, cast, dtype_of
from delm.maths.feedback import Net, adam_step, draw_net
from delm.maths.intervals import telling_units
from delm.maths.stages import Stage

SAMPLE_ROWS = 500
# A replica takes at least this many steps in an epoch, and at most this many between averagings.
_FEWEST_STEPS, _MOST_STEPS = 100, 500
# A small set is gone through several times in an epoch, so that an epoch is some progress.
_LEAST_STEPS = 30
_PATIENCE = 6
_DIVERGED = 20
# The held-out loss tries multiples of scores that span about 1, and logits span about this.
_LOGIT_SPAN = 8


@dataclass(frozen=True)
class Schedule:
    learning_rate: float
    batch_size: int
    max_iter: int
    tol: float
    early_stopping: bool


@dataclass
class Replica(Portable):
    """`state` is that of `adam_step`. `loss` is summed over rows of this `weight`."""

    state: Array
    n_steps: int
    weight: float = 0.0
    loss: float = 0.0

    def merge(self, other: Self) -> None:
        if other.weight:
            self.state += other.weight / (self.weight + other.weight) * (other.state - self.state)
            self.weight, self.loss = self.weight + other.weight, self.loss + other.loss
            self.n_steps = max(self.n_steps, other.n_steps)


@dataclass(frozen=True, eq=False)
class Steps(Reduction[Replica], Portable):
    net: Net
    origin: Replica
    targets: Targets
    rate: float
    batch_size: int
    row_weight: float
    repeats: int

    def cost(self, width: int, itemsize: int) -> Cost:
        n_bytes = self.origin.state.nbytes
        work_bytes = 2 * n_bytes + 4 * self.batch_size * self.net.row_values * itemsize
        return Cost(n_bytes, work_bytes, row_flops=self.net.flops)

    def start(self) -> Replica:
        return Replica(cast(self.origin.state, self.origin.state.dtype, True), self.origin.n_steps)

    def fold(self, state: Replica, block: Block) -> None:
        xp = self.device.xp
        dtype = dtype_of(state.state)
        parameters = state.state[0, :]
        gradient, losses = xp.empty_like(parameters), []
        layers = self.net.layers(parameters)
        gradients = self.net.layers(gradient)
        weights = block.weights_or_ones()
        total = float(self.row_weight * self.batch_size)
        shares = cast(weights / total, dtype)
        n_batches = -(-len(block) // self.batch_size)
        edges = [len(block) * i // n_batches for i in range(n_batches + 1)]
        for start, stop in list(pairwise(edges)) * self.repeats:
            batch = block[start:stop]
            X, T = cast(batch.X, dtype), self.targets.matrix(batch.y, dtype)
            with np.errstate(over="ignore", invalid="ignore"):  # the driver notices
                losses.append(self.net.gradient(layers, X, T, shares[start:stop], gradients))
                state.n_steps += 1
                adam_step(state.state, gradient, state.n_steps, self.rate)
        # Read once, since asking a GPU for a number waits for all that it has been given.
        state.loss += total * sum(HOST.put(xp.stack(losses)).tolist())
        state.weight += self.repeats * float(xp.sum(weights))


@dataclass
class Training:
    """`data` is the scaled input. Its history has one entry for each epoch."""

    engine: Engine
    data: TrainingData
    net: Net
    schedule: Schedule
    seed: int

    def run(self, state: np.ndarray) -> tuple[np.ndarray, dict[str, list[Any]], bool]:
        """Train. Give the parameters to keep, the history, and whether the loss levelled off."""
        schedule, journal = self.schedule, self.engine.journal
        stops_early = schedule.early_stopping and self.data.held_out is not None
        history: dict[str, list[Any]] = {
            name: [] for name in ("loss", "validation", "learning_rate", "alignment")
        }
        now = journal.load("epochs") or {
            "state": state,
            "n_steps": 0,
            "history": history,
            "rate": schedule.learning_rate,
            "best": state[0],
            "lowest": np.inf,
            "n_stalled": 0,
        }
        first_loss = self._sample_errors(self.net, state[0])[0]
        with progress_bar(self.engine.verbose, "Training", schedule.max_iter, "epochs") as bar:
            bar.update(len(now["history"]["loss"]))
            while (epoch := len(now["history"]["loss"])) < schedule.max_iter and now[
                "n_stalled"
            ] < _PATIENCE:
                replica = self._epoch(Replica(now["state"], now["n_steps"]), epoch, now["rate"])
                parameters, loss = replica.state[0], replica.loss / replica.weight
                if not (loss <= _DIVERGED * max(first_loss, 0.5) and np.isfinite(parameters).all()):
                    raise ValueError(
                        f"Training diverged in epoch {epoch + 1}, with a loss of {loss:.3g}. "
                        f"Lower learning_rate from {schedule.learning_rate:g}, or standardise X."
                    )
                figures = {"loss": loss, "validation": self._validate(parameters)}
                bar.set_postfix(figures, refresh=False)
                entry: dict[str, Any] = figures | {
                    "learning_rate": now["rate"],
                    "alignment": self._angles(parameters),
                }
                watched = figures["validation" if stops_early else "loss"]
                n_stalled = (
                    0 if watched < (1 - schedule.tol) * now["lowest"] else now["n_stalled"] + 1
                )
                now = {
                    "state": replica.state,
                    "n_steps": replica.n_steps,
                    "history": {
                        name: [*past, entry[name]] for name, past in now["history"].items()
                    },
                    "rate": now["rate"] / (2 if n_stalled in (2, 4) else 1),
                    "best": parameters
                    if watched < now["lowest"] or not stops_early
                    else now["best"],
                    "lowest": min(watched, now["lowest"]),
                    "n_stalled": n_stalled,
                }
                journal.offer("epochs", now)
                bar.update()
            bar.total = bar.n
        return np.asarray(now["best"]), now["history"], now["n_stalled"] > 0

    def _epoch(self, replica: Replica, epoch: int, rate: float) -> Replica:
        rows = Dataset(Shuffled(self.data.train, [self.seed, epoch]))
        batch_size = self.schedule.batch_size
        n_replicas = int(
            np.clip(rows.n_rows // (_FEWEST_STEPS * batch_size), 1, len(self.engine.processes))
        )
        repeats = max(1, _LEAST_STEPS // -(-rows.n_rows // batch_size))
        n_parts = -(-rows.n_rows // (n_replicas * _MOST_STEPS * batch_size))
        weight = loss = 0.0
        for start, stop in pairwise(rows.n_rows * i // n_parts for i in range(n_parts + 1)):
            steps = Steps(
                self.net,
                replica,
                self.data.labelled,
                rate,
                batch_size,
                self.data.mean_row_weight,
                repeats,
            )
            replica = self.engine.reduce(
                rows, steps, None, rows=range(start, stop), most_lanes=n_replicas
            )
            weight, loss = weight + replica.weight, loss + replica.loss
        return replace(replica, weight=weight, loss=loss)

    def hidden(self, parameters: np.ndarray) -> Chain:
        layers = self.net.layers(parameters)[:-1]
        g = self.net.activation
        lower = [
            _convolution(stage, w, g) for stage, w in zip(self.net.stages, layers, strict=False)
        ]
        return *lower, *(Dense(w[:-1].copy(), w[-1].copy(), g) for w in layers[len(lower) :])

    def head(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The output layer, as a map to something like T."""
        last = self.net.layers(parameters)[-1].astype(np.float64)
        targets = self.data.labelled
        if isinstance(targets, RealTargets):
            return last[:-1], last[-1]
        if isinstance(targets, ClassTargets):
            last -= last.mean(axis=1, keepdims=True)
        return last[:-1] / _LOGIT_SPAN, last[-1] / _LOGIT_SPAN + 0.5

    def _validate(self, parameters: np.ndarray) -> float:
        if self.data.held_out is None:
            return np.nan
        rows = self.data.held_out.then(*self.hidden(parameters))
        (coef, intercept) = self.head(parameters)
        return float(
            held_out_losses(self.engine, rows, coef[None], intercept[None], self.data.labelled)[0]
        )

    def _sample_errors(self, net: Net, parameters: np.ndarray) -> tuple[float, list[np.ndarray]]:
        sample, dtype = self.data.sample, parameters.dtype
        assert sample is not None
        X = sample.X.astype(dtype)
        T = self.data.labelled.matrix(sample.y, dtype)
        shares = (sample.weights / sample.weights.sum()).astype(dtype)
        found = [
            (loss, error.copy())
            for loss, _, error in net.errors(net.layers(parameters), X, T, shares)
        ]
        return float(found[0][0]), [error for _, error in found[:0:-1]]

    def _angles(self, parameters: np.ndarray) -> list[float]:
        """In degrees, between each hidden layer's error and what back-propagation would send it."""
        nets = self.net, replace(self.net, feedback="backprop")
        angles = []
        for sent, true in zip(
            *(self._sample_errors(net, parameters)[1] for net in nets), strict=True
        ):
            sent, true = sent.astype(np.float64), true.astype(np.float64)
            cosine = np.vdot(sent, true) / (np.linalg.norm(sent) * np.linalg.norm(true) or 1)
            angles.append(float(np.degrees(np.arccos(np.clip(cosine, -1, 1)))))
        return angles


def _convolution(stage: Stage, weights: np.ndarray, activation: str) -> Layer:
    filters = weights[:-1].reshape(stage.size, stage.size, -1, stage.n_filters).copy()
    padding, window = (stage.padding,) * 2, stage.window
    return Convolution(
        filters,
        weights[-1].copy(),
        astuple(stage.image),
        padding,
        activation,
        "max",
        window,
        window,
        (0, 0),
        1.0,
    )


def _by_channel(job: Job, data: TrainingData) -> Chain:
    """Standardise each channel as a whole, since a filter must find the same at every place."""
    layout = job.layout
    means, variances = (
        layout.images(each[None]) for each in (data.columns.mean, data.columns.variance)
    )
    mean = means.mean(axis=(0, 1, 2))
    spread = np.sqrt((variances + (means - mean) ** 2).mean(axis=(0, 1, 2)))
    shift, factor = (
        layout.rows(np.broadcast_to(each, means.shape))[0]
        for each in (mean, 1 / np.where(spread > 0, spread, 1))
    )
    return (
        Scale(shift.astype(np.result_type(job.rows.dtype, job.dtype)), factor.astype(job.dtype)),
    )


@dataclass(frozen=True)
class FeedbackAlignment(Trainer):
    """Trains all the hidden layers together. Its findings hold the output layer, for `OwnHead`."""

    sizes: tuple[int, ...]
    activation: str
    feedback: str
    weight_scale: float | str
    schedule: Schedule
    convolutions: tuple[tuple[int, int], ...] = ()

    uses_labels = True
    is_remembered = False

    @property
    def n_layers(self) -> int:
        return len(self.convolutions) + len(self.sizes)

    def outline(self, job: Job) -> Outline:
        return Outline.dense(*self._blank(job).widths[-3:-1])

    def _blank(self, job: Job) -> Net:
        """Give the network's shape. Raises if the input does not suit its convolutions."""
        stages: list[Stage] = []
        for n_filters, size in self.convolutions:
            if job.recipe.features is not None or job.encoding:
                raise ValueError(
                    "convolutions take images, not features or a table. Set one of them off."
                )
            stages.append(Stage(stages[-1].output if stages else job.layout, n_filters, size))
            if min(stages[-1].maps) < 1:
                raise ValueError(
                    f"The images are too small for {len(stages)} such convolutions. Use fewer."
                )
        widths = stages[-1].output.size if stages else job.width, *self.sizes, job.n_targets
        return Net(widths, self.activation, str(job.task), self.feedback, (), tuple(stages))

    def needs(self, job: Job) -> Needs:
        fewest = FEWEST_TO_HOLD_OUT if self.schedule.early_stopping else np.inf
        return Needs(fewest, sample_rows=SAMPLE_ROWS)

    def works(self, job: Job) -> list[Work]:
        size = (net := self._blank(job)).size
        job.engine.require(16 * size * job.dtype.itemsize, f"Training {size:,} weights")
        flops = net.flops + 200 * size // self.schedule.batch_size
        epochs = Work(
            "Epochs", self.schedule.max_iter, flops, 12 * size, 12 * size, is_upper_bound=True
        )
        return [*scaling_works(job), epochs]

    def train(self, job: Job, data: TrainingData) -> Trained:
        if self.convolutions and job.recipe.standardize and not job.is_preprocessed:
            scaling = _by_channel(job, data)
        else:
            scaling = kept_inputs(job, partial(input_scaling, job, data, min(job.width, 100)))
        blank, rng = self._blank(job), np.random.default_rng(job.seed)
        gain = 1.0 if self.weight_scale == "auto" else float(self.weight_scale)
        net, state = draw_net(
            rng,
            blank.widths,
            self.activation,
            blank.task,
            self.feedback,
            gain,
            job.dtype,
            blank.stages,
        )
        training = Training(job.engine, data.then(*scaling), net, self.schedule, job.seed)
        parameters, history, has_converged = training.run(state)
        first, *upper = training.hidden(parameters)
        findings = {
            "history": history,
            "has_converged": has_converged,
            "head": training.head(parameters),
        }
        return Trained([(*scaling, first), *((layer,) for layer in upper)], findings)

    def report(self, job: Job, findings: dict[str, Any]) -> dict[str, Any]:
        if not findings["has_converged"]:
            warn_unconverged(
                f"The network was still improving after max_iter={self.schedule.max_iter} "
                "epochs. Raise it."
            )
        return {"history_": findings["history"], "n_iter_": len(findings["history"]["loss"])}


@dataclass(frozen=True)
class OwnHead(Head):
    """Keeps the output layer that feedback alignment trained, and calibrates it."""

    def needs(self, job: Job) -> Needs:
        return Needs(probe_rows=CALIBRATION_ROWS)

    def works(self, job: Job) -> list[Work]:
        return []

    def fit(self, job: Job, data: TrainingData, hidden: Chain, findings: Any) -> Finished:
        targets, (coef, intercept) = data.labelled, findings["head"]
        calibration = None
        if rows := data.probe and prepare(data.probe, hidden):
            units = telling_units(len(coef), len(rows))
            predicted = prepare(rows, (Readout(coef, intercept),))
            calibration = targets.calibration(predicted, units, rows.X[:, units])
        return Finished(hidden, targets.readout(coef, intercept, hidden[-1].dtype), {}, calibration)
