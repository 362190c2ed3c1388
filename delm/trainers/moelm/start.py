"""The minibatch start of a whole stack: its members, trained on a sample of the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from delm.data.dataset import Block, prepare
from delm.fitting.recipe import Job
from delm.fitting.scaling import is_table
from delm.fitting.survey import TrainingData
from delm.layers import Bins, Chain, Dense, Lookup, apply
from delm.losses import LogLoss
from delm.maths.devices import HOST, Array, cast
from delm.trainers.moelm.members import Member, Plan, Search, member_weights
from delm.trainers.moelm.sample import STEPS_PER_ITERATION, held_out_sample, sample_bytes
from delm.training.loop import Stopping, train
from delm.training.minibatches import N_ROUNDS, Minibatches, whole_rounds
from delm.training.optimisers import Annealed, ColumnShrinkage
from delm.training.perceptron import Perceptron, dense_stack, flat, layers_at

# However few their inputs, so many top units are trained, or so many for each target.
_FEWEST_TOP_UNITS, _TOP_UNITS_PER_TARGET = 256, 8
_UNITS_PER_TARGET, _MOST_UNITS = 2, 512
# Beyond this, orthogonalising a layer's step takes longer than its gradient.
_WIDEST_MUON = 128
# Below this, the weight decay outweighs the objective's own penalty.
_LEAST_PENALTY = 1e-5
_LABEL_SMOOTHING = 0.02
_CROWDING, _MOST_CROWDING = 8, 15
_PATIENCE = 3
_MEASURED_ROWS = 2048


@dataclass(frozen=True)
class Regime:
    """The pilot's settings, for one kind of input.

    Attributes
    ----------
    units_per_input
        How many units of a wide top layer are trained, for each of that layer's inputs.
    """

    plan: Plan
    n_epochs: int
    most_steps: int
    units_per_input: int
    searches: bool

    def fewest_units(self, n_targets: int) -> int:
        return min(_UNITS_PER_TARGET * n_targets, _MOST_UNITS)

    def pilot(
        self, sizes: Sequence[int] | None, n_targets: int, n_rows: int, max_iter: int
    ) -> Plan:
        """Plan the first member. A top layer that is given very wide starts narrower."""
        widths = [max(n, self.fewest_units(n_targets)) for n in self.plan.widths]
        if sizes is not None:
            below = self.units_per_input * sizes[-2] if sizes[1:] else 0
            enough = max(_FEWEST_TOP_UNITS, below, _TOP_UNITS_PER_TARGET * n_targets)
            widths = [*sizes[:-1], min(sizes[-1], enough)]
        wanted = max(self.n_epochs * n_rows // self.plan.batch_rows, self.plan.n_steps)
        n_steps = whole_rounds(min(wanted, self.most_steps, STEPS_PER_ITERATION * max_iter))
        return replace(self.plan, widths=tuple(widths), n_steps=n_steps)


USUAL = Regime(Plan((32, 64), 320), 8, 2400, units_per_input=2, searches=True)
# Noise keeps images from being overfitted, so they gain from one long and gentle run.
FOR_PIXELS = Regime(
    Plan((128, 512), 400, rate=0.005, decay=0.35, shrinkage=0, noise=0.4), 50, 7000, 4, False
)


@dataclass
class Start:
    """Trains networks on the label term.

    Attributes
    ----------
    inputs
        The layers from the sample's rows to a network's input.
    sizes
        The hidden layers' widths, or None to let the held-out rows choose.
    gain
        The spread of the first pre-activations.
    penalty
        The objective's own on the weights, for each unit of the rows' weight.
    """

    job: Job
    data: TrainingData
    sample: Block
    inputs: Chain
    sizes: Sequence[int] | None
    activation: str
    gain: float
    penalty: float
    max_iter: int
    stops_early: bool
    dtype: np.dtype
    history: dict[str, list[Any]] = field(default_factory=dict)
    _n_trained: int = 0

    def run(self) -> tuple[list[Member], np.ndarray]:
        """Give the members that are to be kept, and their weights, the heaviest first."""
        job, targets, n_rows = self.job, self.data.labelled, self.data.n_rows
        regime = self._regime
        pilot = regime.pilot(self.sizes, targets.width, job.n_augmented_rows, self.max_iter)
        # The fewer rows there are for each column, the more columns fit them by chance.
        crowding = min(1 + _CROWDING * len(self._variances) / n_rows, _MOST_CROWDING)
        pilot = replace(pilot, shrinkage=crowding * pilot.shrinkage)
        if not (regime.searches and self._held_out):
            return [self._trained(pilot)], np.ones(1)
        fewest = regime.fewest_units(targets.width) if self.sizes is None else None
        most_steps = STEPS_PER_ITERATION * self.max_iter
        T, shares = HOST.put(self._held_out[1:])
        weigh = partial(member_weights, loss=targets.loss, T=T, shares=shares)
        search = Search(
            self._trained,
            lambda found: weigh(found)[1],
            lambda: job.engine.watch.has_stopped,
            n_rows,
            most_steps,
            fewest,
        )
        members = search.members(pilot)
        if self.sizes is not None:
            return [min(members, key=lambda member: member.loss)], np.ones(1)
        weights, _ = weigh(members)
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        totals = np.cumsum([members[i].plan.widths[-1] for i in order])
        order = order[totals <= self.n_top_units]
        return [members[i] for i in order], weights[order] / weights[order].sum()

    @property
    def n_top_units(self) -> int:
        """The last hidden layer's width, which does not depend on how the members do."""
        if self.sizes is not None:
            return self.sizes[-1]
        fewest = self._regime.fewest_units(self.data.labelled.width)
        return max(_FEWEST_TOP_UNITS, self._regime.plan.widths[-1], 2 * fewest)

    @cached_property
    def _regime(self) -> Regime:
        is_other = is_table(self.job, self.data) or self.job.is_preprocessed
        return FOR_PIXELS if self.inputs and not is_other else USUAL

    @cached_property
    def _rows(self) -> tuple[Block, Chain]:
        """Give the sample, and the layers that it has yet to go through: none, if there is room."""
        n_bytes = len(self.sample) * self._measured.shape[1] * self.job.dtype.itemsize
        if n_bytes > sample_bytes(self.job):
            return self.sample, self.job.engine.driver_device.put(self.inputs)
        rows = prepare(self.sample, self.inputs)
        return replace(rows, X=rows.X.astype(self.dtype, copy=False)), ()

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
        arrays = rows.X.astype(self.dtype), T, shares.astype(self.dtype)
        return tuple(self.job.engine.driver_device.put(arrays))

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

    def _drawn(self, plan: Plan, rng: np.random.Generator) -> Perceptron:
        targets, dtype = self.data.labelled, self.dtype
        widths = len(self._variances), *plan.widths, targets.width
        first, *upper = dense_stack(rng, widths, self.activation, self.gain, dtype)
        upper[-1].bias[:] = self._constant
        if bins := self._bins:
            rises = np.zeros((len(bins.knots), plan.widths[0]), dtype)
            plain = first.weights, first.bias, self.activation
            first = Lookup(*plain, rises, self._centres, plan.height, bins.counts)
        return Perceptron((first, *upper), targets.loss)

    def _optimiser(self, plan: Plan, network: Perceptron) -> Annealed:
        lowest: Any = network.layers[0]
        upper = zip(network.places[1:-1], network.layers[1:-1], strict=True)
        matrices = [
            (at.start, *each.shape) for at, each in upper if min(each.shape) <= _WIDEST_MUON
        ]
        binned = self._bins.columns if self._bins else ()
        shrinkage = ColumnShrinkage(lowest, self._variances, binned, plan.shrinkage)
        return Annealed(
            plan.rate,
            plan.n_steps,
            plan.decay,
            self.penalty * (self.penalty > _LEAST_PENALTY),
            tuple(matrices),
            shrinkage if plan.shrinkage else None,
        )

    def _matrix(self, y: Array, dtype: np.dtype) -> Array:
        """Give T. Labels are smoothed, so that no row pushes its scores out without end."""
        targets = self.data.labelled
        T = targets.matrix(y, dtype)
        if not isinstance(targets.loss, LogLoss):
            return T
        usual = _LABEL_SMOOTHING * targets.loss.predictions(self._constant[None].astype(dtype))
        return (1 - _LABEL_SMOOTHING) * T + self.job.engine.driver_device.put(usual)

    def _trained(self, plan: Plan) -> Member:
        engine, index = self.job.engine, self._n_trained
        device, seed, self._n_trained = engine.driver_device, [self.job.seed, 0, index], index + 1
        network = self._drawn(plan, rng := np.random.default_rng(seed))
        placed = training = device.put(network)
        if plan.dropout:
            is_on = rng.random((plan.batch_rows, plan.widths[0])) >= plan.dropout
            training = placed.but(
                dropout=device.put((is_on / (1 - plan.dropout)).astype(self.dtype))
            )
        noise = None
        if plan.noise:
            n_binned = self._measured.shape[1] - len(self._variances)
            noise = np.r_[plan.noise * np.sqrt(self._variances), np.zeros(n_binned)]

        def scores(parameters: Array) -> Array:
            X, *_ = self._held_out or (device.put(self._measured[:1].astype(self.dtype)),)
            with np.errstate(over="ignore", invalid="ignore"):
                return cast(placed.at(parameters).scores(X), self.dtype, copy=True)

        def judge(parameters: Array) -> float:
            if self._held_out is None:
                return np.nan
            _, T, shares = self._held_out
            return float(shares @ network.loss.values(scores(parameters), T))

        optimiser = self._optimiser(plan, network)
        method = Minibatches(
            training,
            optimiser,
            device,
            *self._rows,
            self._matrix,
            judge,
            plan.batch_rows,
            seed,
            noise,
        )
        stopping = Stopping(
            N_ROUNDS, 0, self.stops_early, _PATIENCE if self.stops_early else N_ROUNDS
        )
        first = method.start(flat(network.layers, self.dtype))
        done = train(
            engine, f"member-{index}", f"Minibatch start {index + 1}", method, first, stopping
        )
        for name, values in done.history.items():
            self.history.setdefault(f"minibatch_{name}", []).extend(values)
        best = done.result(stopping)
        return Member(
            plan,
            replace(network, layers=layers_at(network.layers, best)),
            HOST.put(scores(best)),
            done.lowest[-1],
            plan.n_steps * (1 + done.lowest.index(done.lowest[-1])) // N_ROUNDS,
            HOST.put(done.state["state"][2, :]),
        )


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
