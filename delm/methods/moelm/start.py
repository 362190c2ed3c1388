"""The minibatch start of a whole stack: its members, trained on a sample of the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from delm.data.dataset import Block, prepare
from delm.engine.shuffling import Shuffled
from delm.engine.watching import log
from delm.fitting.recipe import Job
from delm.fitting.scaling import is_table
from delm.fitting.targets import Targets
from delm.fitting.training_data import TrainingData
from delm.layers import Bins, Chain, Dense, Lookup, apply
from delm.losses import BinaryLogLoss, LogLoss
from delm.maths.devices import Array, Portable
from delm.maths.workspace import slices
from delm.methods.moelm.members import Member, MemberPlan, Search, member_weights, price_of_rows
from delm.methods.moelm.regimes import FOR_PIXELS, USUAL, Regime
from delm.methods.moelm.sample import STEPS_PER_ITERATION, held_out_sample
from delm.training.loop import Progress, Run, Stopping, train_side_by_side
from delm.training.minibatches import N_ROUNDS, Minibatches
from delm.training.optimisers import Annealed, ColumnShrinkage
from delm.training.perceptron import Perceptron, dense_stack, flat, layers_at
from delm.training.steps import Steps

# Beyond this, orthogonalising a layer's step takes longer than its gradient.
_WIDEST_MUON = 128
# Below this, the weight decay outweighs the objective's own penalty.
_LEAST_PENALTY = 1e-5
_LABEL_SMOOTHING = 0.02
_CROWDING, _MOST_CROWDING = 8, 15
# Going by its own variance, a rare flag would be faded out faster than any effect could grow.
_LEAST_VARIANCE = 0.01
_PATIENCE = 3
_MEASURED_ROWS = 2048


@dataclass
class Start:
    """Trains networks on the label term.

    Attributes
    ----------
    sample, rows
        A few rows on the driver, and all of them for the workers.
    sizes
        The hidden layers' widths, or None to let the held-out rows choose.
    gain
        The spread of the first pre-activations.
    penalty
        The objective's own on the weights, for each unit of the rows' weight.
    given
        The settings that replace those of every member's plan.
    price
        After the run, the share of the held-out loss that it last gained for each row seen.
    """

    job: Job
    data: TrainingData
    sample: Block
    rows: Shuffled
    sizes: Sequence[int] | None
    activation: str
    gain: float
    penalty: float
    max_iter: int
    stops_early: bool
    dtype: np.dtype
    given: dict[str, Any]
    history: dict[str, list[Any]] = field(default_factory=dict)
    price: float = 0.0
    _n_trained: int = 0

    def run(self) -> tuple[list[Member], np.ndarray]:
        """Give the members that are to be kept, and their weights, the heaviest first."""
        job, targets, n_rows = self.job, self.data.labelled, self.data.n_rows
        regime = self._regime if self.stops_early else replace(self._regime, searches=False)
        pilot = regime.pilot(self.sizes, targets.width, job.n_augmented_rows, self.max_iter)
        # The fewer rows there are for each column, the more columns fit them by chance.
        crowding = min(1 + _CROWDING * len(self._variances) / n_rows, _MOST_CROWDING)
        pilot = replace(pilot, shrinkage=crowding * pilot.shrinkage)
        if not regime.searches:
            return self._trained(pilot), np.ones(1)
        fewest = regime.fewest_units(targets.width) if self.sizes is None else None
        most_steps = STEPS_PER_ITERATION * self.max_iter
        assert self._held_out is not None
        _, T, shares = self._held_out
        weigh = partial(member_weights, loss=targets.loss, T=T, shares=shares)
        search = Search(
            self._trained,
            lambda found: weigh(found)[1],
            lambda: job.engine.watch.has_stopped,
            n_rows,
            most_steps,
            fewest,
            self._least_loss,
        )
        members = search.members(pilot)
        self.price, best = price_of_rows(members), min(members, key=lambda member: member.loss)
        if self.sizes is not None:
            return [best], np.ones(1)
        if self.activation != "relu":  # so that no layer can be made to change nothing
            members = [each for each in members if len(each.plan.widths) == len(best.plan.widths)]
        weights, _ = weigh(members)
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        totals = np.cumsum([members[i].plan.widths[-1] for i in order])
        order = order[totals <= self.n_top_units]
        return [members[i] for i in order], weights[order] / weights[order].sum()

    @property
    def n_top_units(self) -> int:
        """The last hidden layer's width, which does not depend on how the members do."""
        return self._regime.n_top_units(self.sizes, self.data.labelled.width)

    @cached_property
    def _regime(self) -> Regime:
        is_other = is_table(self.job, self.data) or self.job.is_preprocessed
        return FOR_PIXELS if self.inputs and not is_other else USUAL

    @property
    def inputs(self) -> Chain:
        """The layers from the rows to a network's input."""
        return self.rows.encoding

    @cached_property
    def _measured(self) -> np.ndarray:
        """Give some rows from all over the sample, as a network takes them."""
        return np.asarray(
            apply(self.inputs, self.sample.X[:: 1 + len(self.sample) // _MEASURED_ROWS])
        )

    @cached_property
    def _held_out(self) -> tuple[Array, Array, Array] | None:
        """Give the X, the T and the shares of the rows that judge."""
        if not self.stops_early:
            return None
        rows = prepare(held_out_sample(self.job, self.data), self.inputs)
        T, shares = self.data.labelled.matrix(rows.y, self.dtype), rows.weights / rows.weights.sum()
        return rows.X.astype(self.dtype), T, shares.astype(self.dtype)

    @cached_property
    def _constant(self) -> np.ndarray:
        """Give the scores that a network begins with."""
        targets = self.data.labelled
        rows = self.sample[:: 1 + len(self.sample) * (targets.width + 64) // 2**22]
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
        positions = zip(self._measured[:, self._bins.width :].T, self._bins.counts, strict=True)
        means = [(each[:, None] - np.arange(n)).clip(0, 1).mean(axis=0) for each, n in positions]
        return np.concatenate(means, dtype=self.dtype)

    def _drawn(self, plan: MemberPlan, rng: np.random.Generator) -> Perceptron:
        targets, dtype = self.data.labelled, self.dtype
        widths = len(self._variances), *plan.widths, targets.width
        first, *upper = dense_stack(rng, widths, self.activation, self.gain, dtype)
        upper[-1].bias[:] = self._constant
        if bins := self._bins:
            rises = np.zeros((len(bins.knots), plan.widths[0]), dtype)
            plain = first.weights, first.bias, self.activation
            first = Lookup(*plain, rises, self._centres, plan.height, bins.counts)
        return Perceptron((first, *upper), targets.loss)

    def _optimiser(self, plan: MemberPlan, network: Perceptron) -> Annealed:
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
        )

    @cached_property
    def _targets(self) -> "Targets | _Smoothed":
        targets = self.data.labelled
        if not isinstance(targets.loss, LogLoss):
            return targets
        return _Smoothed(targets, targets.loss.predictions(self._constant[None].astype(self.dtype)))

    @property
    def _least_loss(self) -> float:
        """Give about the held-out loss of predicting the smoothed labels exactly."""
        if not isinstance(smoothed := self._targets, _Smoothed):
            return 0.0
        n_sides = 1 + isinstance(self.data.labelled.loss, BinaryLogLoss)
        return _LABEL_SMOOTHING * n_sides * float(np.sum(smoothed.usual * (1 - smoothed.usual)))

    def _steps(self, plan: MemberPlan, network: Perceptron, seed: tuple[int, ...]) -> Steps:
        if plan.dropout:
            draws = np.random.default_rng([*seed, 1]).random((plan.batch_rows, plan.widths[0]))
            factors = (draws >= plan.dropout) / (1 - plan.dropout)
            network = replace(network, dropout=factors.astype(self.dtype))
        noise = None
        if plan.noise:
            n_binned = self._measured.shape[1] - len(self._variances)
            noise = np.r_[plan.noise * np.sqrt(self._variances), np.zeros(n_binned)]
        optimiser = self._optimiser(plan, network)
        return Steps(network, optimiser, self._targets, plan.batch_rows, seed, noise)

    def _scores(self, network: Perceptron) -> np.ndarray:
        X, *_ = self._held_out or (self._measured[:1].astype(self.dtype),)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.concatenate([network.scores(X[at]).copy() for at in slices(len(X), 1024)])

    def _held_out_loss(self, network: Perceptron) -> float:
        if self._held_out is None:
            return np.nan
        _, T, shares = self._held_out
        return float(shares @ network.loss.values(self._scores(network), T))

    def _trained(self, *plans: MemberPlan) -> list[Member]:
        """Train independent members, side by side."""
        plans = tuple(replace(plan, **self.given) for plan in plans)
        networks, runs = zip(*map(self._run, plans), strict=True)
        train_side_by_side(self.job.engine, runs)
        return list(map(self._member, plans, networks, runs))

    def _run(self, plan: MemberPlan) -> tuple[Perceptron, Run]:
        index, self._n_trained = self._n_trained, self._n_trained + 1
        network = self._drawn(plan, np.random.default_rng(seed := (self.job.seed, 0, index)))
        steps = self._steps(plan, network, seed)
        self.rows.reserve(plan.n_rows)
        method = Minibatches(
            self.rows,
            lambda _: steps,
            lambda parameters: self._held_out_loss(network.at(parameters)),
            plan.n_steps,
            plan.n_replicas,
        )
        patience = _PATIENCE if self.stops_early else N_ROUNDS
        stopping = Stopping(N_ROUNDS, 0, self.stops_early, patience)
        names = f"member-{index}", f"Minibatch start {index + 1}"
        log.info("%s: %s", names[1], plan)
        first = Progress(flat(network.layers, self.dtype))
        return network, Run(self.job.engine, *names, method, first, stopping)

    def _member(self, plan: MemberPlan, network: Perceptron, run: Run) -> Member:
        done = run.now
        for name, values in done.history.items():
            self.history.setdefault(f"minibatch_{name}", []).extend(values)
        network = replace(network, layers=layers_at(network.layers, done.result(run.stopping)))
        return Member(
            plan,
            network,
            self._scores(network),
            done.lowest[-1],
            plan.n_steps * (1 + done.lowest.index(done.lowest[-1])) // N_ROUNDS,
            done.state["state"][2],
            done.n_rounds,
        )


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


def widened(
    member: Member, n_units: int, seed: int, gain: float = 1
) -> tuple[Perceptron, np.ndarray]:
    """Give the member with that many top units, and a scale for each hidden parameter's steps.

    Each further unit is the sum of two that were trained, times `gain`, so it sees what matters.
    """
    *lower, top, head = member.network.layers
    *below, squares, _ = member.network.at(member.squares).layers
    n_further = n_units - top.shape[1]
    parents = np.random.default_rng([seed, 0]).integers(top.shape[1], size=(2, n_further))

    def wider(layer: Any, factor: float) -> Any:
        named = zip(layer.learned, layer.parameters, strict=True)
        return layer.but(
            **{k: np.hstack([v, v[..., parents].sum(axis=-2) * factor]) for k, v in named}
        )

    head = Dense(
        np.pad(head.parameters[0], ((0, n_further), (0, 0))), head.parameters[1], "identity"
    )
    square = flat([*below, wider(squares, 0.5)], member.squares.dtype)
    network = replace(member.network, layers=(*lower, wider(top, gain * 0.5**0.5), head))
    return network, 1 / np.sqrt(square + 0.1 * square.mean())
