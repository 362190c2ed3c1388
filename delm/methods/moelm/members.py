"""Training the members of an MLMO-ELM (the networks of its ensemble) by minibatches.

Far from a minimum, a few hundred rows give as good a direction as all of them.
"""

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
from delm.fitting.training_data import TrainingData, computed, targets_only
from delm.layers import Bins, Chain, Lookup, apply
from delm.losses import BinaryLogLoss, LogLoss
from delm.maths.devices import Array, Portable
from delm.maths.workspace import slices
from delm.methods.moelm.monotone import monotone
from delm.methods.moelm.plans import MemberPlan
from delm.training.loop import History, Progress, Run, Stopping, train_side_by_side
from delm.training.minibatches import Minibatches
from delm.training.optimisers import Annealed, ColumnShrinkage
from delm.training.perceptron import Perceptron, dense_stack, flat, layers_at
from delm.training.steps import Steps

# Muon updates layers up to this wide. Beyond it, orthogonalising costs more than the gradient.
_WIDEST_MUON = 128
# Below this, the weight decay outweighs the objective's own penalty.
_LEAST_PENALTY = 1e-5
_LABEL_SMOOTHING = 0.02
# A floor on a column's variance. Without it, the group lasso would shrink the weights of a rare
# one-hot column faster than any effect could grow.
_LEAST_VARIANCE = 0.01


@dataclass(frozen=True)
class Member:
    """One trained network of the ensemble, with the results of its training run.

    Attributes
    ----------
    scores
        Its raw scores for the validation rows of its cross-validation fold.
    training_loss
        Its mean minibatch loss in the last round.
    squares
        Adam's running sums of squared gradients, for each parameter.
    """

    network: Perceptron
    scores: np.ndarray
    training_loss: float
    squares: np.ndarray
    n_rounds: int


@dataclass
class MemberTrainer:
    """Trains ensemble members on the supervised loss, each on the training rows of one fold.

    Attributes
    ----------
    rows
        The shuffled training rows of each cross-validation fold, or all the rows if there are none.
    gain
        The standard deviation of the pre-activations at initialisation.
    penalty
        The objective's L2 penalty on the weights, divided by the total weight of the rows.
    """

    job: Job
    data: TrainingData
    rows: Sequence[Shuffled]
    activation: str
    gain: float
    penalty: float
    dtype: np.dtype
    history: History = field(default_factory=dict)
    _n_trained: int = 0

    def trained(self, wanted: Sequence[tuple[MemberPlan, int]]) -> list[Member]:
        """Train one member for each (plan, fold index) pair, in parallel."""
        for rows in self.rows:
            rows.reserve(max(plan.n_rows for plan, _ in wanted))
        networks, runs = zip(*starmap(self._run, wanted), strict=True)
        train_side_by_side(self.job.engine, runs)
        return list(map(self._member, (fold for _, fold in wanted), networks, runs))

    def can_join(self, plan: MemberPlan, other: MemberPlan) -> bool:
        """Return whether two plans can be merged: same top width, and depths can be equalised."""
        is_deep_enough = self.activation == "relu" or len(plan.widths) == len(other.widths)
        return is_deep_enough and plan.widths[-1] == other.widths[-1]

    @property
    def inputs(self) -> Chain:
        """The scaling and binning layers that turn the rows into a member's input."""
        return self.rows[0].encoding

    @cached_property
    def _sample_inputs(self) -> np.ndarray:
        """A sample of up to 2,048 rows, after the scaling and binning layers."""
        return np.asarray(apply(self.inputs, self.data.sample.X[:2048]))

    @cached_property
    def _validation(self) -> list[Block]:
        """Each fold's validation set: network inputs, target matrix and normalised weights."""
        found = []
        for fold in self.data.folds:
            rows = computed(fold.validation.then(*self.inputs))
            T = self.data.labelled.matrix(rows.y, self.dtype)
            shares = rows.weights / rows.weights.sum()
            found.append(Block(rows.X.astype(self.dtype), T, shares))
        return found

    @cached_property
    def constant(self) -> np.ndarray:
        """The raw scores of the best constant model, which initialise the output bias."""
        targets = self.data.labelled
        rows = targets_only(self.data.sampled)[: max(1000, 2**22 // targets.width)]
        return targets.loss.best_constant(targets.matrix(rows.y, self.dtype), rows.weights)

    @property
    def _bins(self) -> Bins | None:
        return self.inputs[-1] if self.inputs and isinstance(self.inputs[-1], Bins) else None

    @cached_property
    def _variances(self) -> np.ndarray:
        """The variances of the scaled input columns, without the appended bin positions."""
        plain = self._sample_inputs[:, : self._bins.width] if self._bins else self._sample_inputs
        return np.asarray(plain.var(axis=0, dtype=np.float64))

    @cached_property
    def _centres(self) -> np.ndarray:
        """The sample mean of each of the lookup layer's ramps (piecewise-linear features)."""
        assert self._bins is not None
        means = []
        binned = self._sample_inputs[:, self._bins.width :]
        for positions, n in zip(binned.T, self._bins.counts, strict=True):
            # A ramp is 1 for the rows beyond it, and partly up for those within it.
            wholes = positions.astype(np.intp)
            beyond = len(positions) - np.bincount(wholes, minlength=n).cumsum()
            means.append((beyond + np.bincount(wholes, positions - wholes, n)) / len(positions))
        return np.concatenate(means, dtype=self.dtype)

    def _initial_network(self, plan: MemberPlan, rng: np.random.Generator) -> Perceptron:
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
        """Apply any monotonic constraints. Return the network, and its weight bounds or None."""
        if not self.job.signs:
            return network, None
        plain = self.job.directions(len(self._variances))
        inputs = np.r_[plain, plain[list(self._bins.columns if self._bins else ())]]
        X = self._sample_inputs[:256].astype(self.dtype)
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
        """The approximate floor that label smoothing puts under the validation loss."""
        smoothed = self._targets
        if not isinstance(smoothed, _Smoothed):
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
            n_binned = self._sample_inputs.shape[1] - len(self._variances)
            noise = np.r_[plan.noise * np.sqrt(self._variances), np.zeros(n_binned)]
        optimiser = self._optimiser(plan, network, bounds)
        return Steps(network, optimiser, self._targets, plan.batch_rows, seed, noise)

    def _scores(self, network: Perceptron, fold: int) -> np.ndarray:
        if self._validation:
            X = self._validation[fold].X
        else:
            X = self._sample_inputs[:1].astype(self.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.concatenate([network.scores(X[at]).copy() for at in slices(len(X), 1024)])

    def _validation_loss(self, network: Perceptron, fold: int) -> float:
        if not self._validation:
            return np.nan
        rows = self._validation[fold]
        return float(rows.weights @ network.loss.values(self._scores(network, fold), rows.y))

    def _run(self, plan: MemberPlan, fold: int) -> tuple[Perceptron, Run]:
        index, self._n_trained = self._n_trained, self._n_trained + 1
        seed = self.job.seed, 0, index
        network = self._initial_network(plan, np.random.default_rng(seed))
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
        # No early stopping: picking the best round would make the out-of-fold scores optimistic.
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
    """Label smoothing towards the class frequencies `usual`, so that the logits stay bounded."""

    targets: Targets
    usual: Array

    @property
    def width(self) -> int:
        return self.targets.width

    def matrix(self, y: Array, dtype: np.dtype) -> Array:
        labels = self.targets.matrix(y, dtype)
        return (1 - _LABEL_SMOOTHING) * labels + _LABEL_SMOOTHING * self.usual
