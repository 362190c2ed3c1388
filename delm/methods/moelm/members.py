"""Training the members of an MLMO-ELM by minibatches, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import starmap
from typing import Any

import numpy as np

from delm.data.dataset import Block
from delm.engine.shuffling import Shuffled
from delm.engine.watching import log
from delm.fitting.recipe import Job
from delm.fitting.targets import Targets, score_directions
from delm.fitting.training_data import TrainingData, computed, targets_of
from delm.layers import Bins, Chain, Lookup, apply
from delm.losses import BinaryLogLoss, LogLoss
from delm.maths.devices import Array, Portable
from delm.maths.workspace import slices
from delm.methods.moelm.monotone import monotone
from delm.methods.moelm.plans import MemberPlan
from delm.training.loop import Progress, Run, Stopping, train_side_by_side
from delm.training.minibatches import Minibatches
from delm.training.optimisers import Annealed, ColumnShrinkage
from delm.training.perceptron import Perceptron, dense_stack, flat, layers_at
from delm.training.steps import Steps

# Beyond this, orthogonalising a layer's step takes longer than its gradient.
_WIDEST_MUON = 128
# Below this, the weight decay outweighs the objective's own penalty.
_LEAST_PENALTY = 1e-5
_LABEL_SMOOTHING = 0.02
# Going by its own variance, a rare flag would be faded out faster than any effect could grow.
_LEAST_VARIANCE = 0.01


@dataclass(frozen=True)
class Member:
    """A trained network.

    Attributes
    ----------
    scores
        Its scores for the validation rows of its fold.
    training_loss
        The mean over the minibatches of its last round.
    squares
        Adam's sums of the gradient's squares.
    """

    network: Perceptron
    scores: np.ndarray
    training_loss: float
    squares: np.ndarray
    n_rounds: int


@dataclass
class MemberTrainer:
    """Trains networks on the label term, each on the training rows of one fold.

    Attributes
    ----------
    rows
        The shuffled training rows of each of the data's folds, or all the rows if it has none.
    gain
        The spread of the first pre-activations.
    penalty
        The objective's own penalty on the weights, for each unit of the rows' weight.
    """

    job: Job
    data: TrainingData
    rows: Sequence[Shuffled]
    activation: str
    gain: float
    penalty: float
    dtype: np.dtype
    history: dict[str, list[Any]] = field(default_factory=dict)
    _n_trained: int = 0

    def trained(self, wanted: Sequence[tuple[MemberPlan, int]]) -> list[Member]:
        """Train a member for each pair of a plan and a fold's number, side by side."""
        for rows in self.rows:
            rows.reserve(max(plan.n_rows for plan, _ in wanted))
        networks, runs = zip(*starmap(self._run, wanted), strict=True)
        train_side_by_side(self.job.engine, runs)
        return list(map(self._member, (fold for _, fold in wanted), networks, runs))

    def can_join(self, plan: MemberPlan, other: MemberPlan) -> bool:
        """Whether their top layers are equally wide, and their depths can be made equal."""
        is_deep_enough = self.activation == "relu" or len(plan.widths) == len(other.widths)
        return is_deep_enough and plan.widths[-1] == other.widths[-1]

    @property
    def inputs(self) -> Chain:
        """The layers from the rows to a network's input."""
        return self.rows[0].encoding

    @cached_property
    def _measured(self) -> np.ndarray:
        """Some of the rows, as a network takes them."""
        return np.asarray(apply(self.inputs, self.data.sample.X[:2048]))

    @cached_property
    def _validation(self) -> list[Block]:
        """Each fold's validation rows as a network takes them, with T and their shares."""
        found = []
        for fold in self.data.folds:
            rows = computed(fold.validation.then(*self.inputs))
            T, shares = (
                self.data.labelled.matrix(rows.y, self.dtype),
                rows.weights / rows.weights.sum(),
            )
            found.append(Block(rows.X.astype(self.dtype), T, shares))
        return found

    @cached_property
    def constant(self) -> np.ndarray:
        """The scores that a network begins with."""
        targets = self.data.labelled
        rows = targets_of(self.data.sampled)[: max(1000, 2**22 // targets.width)]
        return targets.loss.best_constant(targets.matrix(rows.y, self.dtype), rows.weights)

    @property
    def _bins(self) -> Bins | None:
        return self.inputs[-1] if self.inputs and isinstance(self.inputs[-1], Bins) else None

    @cached_property
    def _variances(self) -> np.ndarray:
        """Give those of the columns that a network takes as they are."""
        plain = self._measured[:, : self._bins.width] if self._bins else self._measured
        return np.asarray(plain.var(axis=0, dtype=np.float64))

    @cached_property
    def _centres(self) -> np.ndarray:
        """Give the mean of each ramp."""
        assert self._bins is not None
        means = []
        for positions, n in zip(
            self._measured[:, self._bins.width :].T, self._bins.counts, strict=True
        ):
            # A ramp is 1 for the rows beyond it, and partly up for those within it.
            wholes = positions.astype(np.intp)
            beyond = len(positions) - np.bincount(wholes, minlength=n).cumsum()
            means.append((beyond + np.bincount(wholes, positions - wholes, n)) / len(positions))
        return np.concatenate(means, dtype=self.dtype)

    def _drawn(self, plan: MemberPlan, rng: np.random.Generator) -> Perceptron:
        targets, dtype = self.data.labelled, self.dtype
        widths = len(self._variances), *plan.widths, targets.width
        first, *upper = dense_stack(rng, widths, self.activation, self.gain, dtype)
        upper[-1].bias[:] = self.constant
        if bins := self._bins:
            rises = np.zeros((len(bins.knots), plan.widths[0]), dtype)
            plain = first.weights, first.bias, self.activation
            first = Lookup(*plain, rises, self._centres, plan.height, bins.counts)
        return Perceptron((first, *upper), targets.loss)

    def _constrained(self, network: Perceptron) -> tuple[Perceptron, Array]:
        """Give the network within the bounds that keep it monotone, and those bounds, if any."""
        if not self.job.signs:
            return network, None
        plain = self.job.directions(len(self._variances))
        inputs = np.r_[plain, plain[list(self._bins.columns if self._bins else ())]]
        X = self._measured[:256].astype(self.dtype)
        return monotone(network, inputs, score_directions(self.data.labelled), X)

    def _optimiser(self, plan: MemberPlan, network: Perceptron, bounds: Array) -> Annealed:
        lowest: Any = network.layers[0]
        upper = zip(network.places[1:-1], network.layers[1:-1], strict=True)
        matrices = [
            (at.start, *each.shape)
            for at, each in upper
            if min(each.shape) <= max(_WIDEST_MUON, plan.batch_rows // 4)
        ]
        binned = self._bins.columns if self._bins else ()
        variances = np.maximum(self._variances, _LEAST_VARIANCE)
        shrinkage = ColumnShrinkage(lowest, variances, binned, plan.shrinkage)
        return Annealed(
            plan.learning_rate,
            plan.n_steps,
            plan.decay,
            self.penalty * (self.penalty > _LEAST_PENALTY),
            tuple(matrices),
            shrinkage if plan.shrinkage else None,
            bounds,
        )

    @cached_property
    def _targets(self) -> "Targets | _Smoothed":
        targets = self.data.labelled
        if not isinstance(targets.loss, LogLoss):
            return targets
        return _Smoothed(targets, targets.loss.predictions(self.constant[None].astype(self.dtype)))

    @property
    def least_loss(self) -> float:
        """About the validation loss of predicting the smoothed labels exactly."""
        if not isinstance(smoothed := self._targets, _Smoothed):
            return 0.0
        n_sides = 1 + isinstance(self.data.labelled.loss, BinaryLogLoss)
        return _LABEL_SMOOTHING * n_sides * float(np.sum(smoothed.usual * (1 - smoothed.usual)))

    def _steps(
        self, plan: MemberPlan, network: Perceptron, bounds: Array, seed: tuple[int, ...]
    ) -> Steps:
        if plan.dropout:
            draws = np.random.default_rng([*seed, 1]).random((plan.batch_rows, plan.widths[0]))
            factors = (draws >= plan.dropout) / (1 - plan.dropout)
            network = replace(network, dropout=factors.astype(self.dtype))
        noise = None
        if plan.noise:
            n_binned = self._measured.shape[1] - len(self._variances)
            noise = np.r_[plan.noise * np.sqrt(self._variances), np.zeros(n_binned)]
        optimiser = self._optimiser(plan, network, bounds)
        return Steps(network, optimiser, self._targets, plan.batch_rows, seed, noise)

    def _scores(self, network: Perceptron, fold: int) -> np.ndarray:
        X = self._validation[fold].X if self._validation else self._measured[:1].astype(self.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.concatenate([network.scores(X[at]).copy() for at in slices(len(X), 1024)])

    def _validation_loss(self, network: Perceptron, fold: int) -> float:
        if not self._validation:
            return np.nan
        rows = self._validation[fold]
        return float(rows.weights @ network.loss.values(self._scores(network, fold), rows.y))

    def _run(self, plan: MemberPlan, fold: int) -> tuple[Perceptron, Run]:
        index, self._n_trained = self._n_trained, self._n_trained + 1
        network = self._drawn(plan, np.random.default_rng(seed := (self.job.seed, 0, index)))
        network, bounds = self._constrained(network)
        steps = self._steps(plan, network, bounds, seed)
        method = Minibatches(
            self.rows[fold],
            lambda _: steps,
            lambda parameters: self._validation_loss(network.at(parameters), fold),
            plan.n_steps,
            plan.n_replicas,
            n_rounds=plan.n_rounds,
        )
        # A run goes on to its end. Picking its best round would flatter the out-of-fold scores.
        stopping = Stopping(method.n_rounds, 0, False, method.n_rounds)
        names = f"member-{index}", f"Minibatch start {index + 1}"
        log.info("%s: %s", names[1], plan)
        first = Progress(flat(network.layers, self.dtype))
        return network, Run(self.job.engine, *names, method, first, stopping)

    def _member(self, fold: int, network: Perceptron, run: Run) -> Member:
        done = run.now
        for name, values in done.history.items():
            self.history.setdefault(f"minibatch_{name}", []).extend(values)
        network = replace(network, layers=layers_at(network.layers, done.result(run.stopping)))
        scores, loss = self._scores(network, fold), done.history["loss"][-1]
        return Member(network, scores, loss, done.state["state"][2], done.n_rounds)


@dataclass(frozen=True, eq=False)
class _Smoothed(Portable):
    """Labels moved a little towards their `usual` chances, so that no score grows without end."""

    targets: Targets
    usual: Array

    @property
    def width(self) -> int:
        return self.targets.width

    def matrix(self, y: Array, dtype: np.dtype) -> Array:
        return (1 - _LABEL_SMOOTHING) * self.targets.matrix(
            y, dtype
        ) + _LABEL_SMOOTHING * self.usual
