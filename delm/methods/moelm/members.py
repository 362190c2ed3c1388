"""Choosing, weighing and joining the small networks that start an MLMO-ELM.

The best size, length and regularisation differ from table to table. A short pilot shows whether
the rows are soon overfitted. If they are, several short members with different regularisers
follow. If not, longer and larger ones do, for as long as the held-out loss gains.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from delm.layers import Dense, Learnable
from delm.losses import Loss
from delm.training.minibatches import count_replicas, whole_rounds
from delm.training.perceptron import Perceptron

# A run whose best round came before this share of it has overfitted.
_OVERFITTED = 0.8
_FEWEST_STEPS, _SHORT = 120, 2
_NARROW = 32, 64
# A run that sees at least so many rows has three layers of so many units, and such batches.
_LADDER = (
    (0, 64, 512),
    (2**21, 96, 1024),
    (2**23, 128, 1024),
    (2**25, 192, 1024),
    (2**27, 256, 2048),
)
_DEPTH, _FEWEST_BATCHES = 3, 20
# Beyond so many steps the rate and the decay are lowered, and beyond so many rows the shrinkage.
_BRISK_STEPS, _FEW_ROWS = 1200, 30_000
_LEAST_WEIGHT = 0.04
_WEIGHING_STEPS = 12
# So many variants train at once, whatever the threads. More follow if together they gained this.
_SIDE_BY_SIDE, _LEAST_JOINT_GAIN = 2, 0.015
_GROWTH, _LEAST_GAIN = 4, 0.1
# Runs follow each other however many workers wait, so on very long data they grow faster.
_MOST_LONGER_RUNS = 4
# A run sees the rows at most so often, and long data less often: this many times √n_rows, or once.
_MOST_EPOCHS, _ROWS_PER_ROOT = 40, 12_000
_VARIANTS: tuple[dict[str, float], ...] = (
    {"shrinkage": 3},
    {"dropout": 0.15},
    {"noise": 0.2},
    {"height": 0.4, "shrinkage": 2},
    {"height": 0.1, "dropout": 0.1},
)
N_VARIANTS = len(_VARIANTS)


@dataclass(frozen=True)
class MemberPlan:
    """How one member is trained.

    Attributes
    ----------
    widths
        The units of each hidden layer.
    shrinkage
        The strength with which columns that matter little are faded out.
    height
        That of the ramp between two knots, beside a column's spread of 1.
    noise, dropout
        Noise on the inputs, as a share of each one's spread; and the first units' chance to be off.
    n_replicas
        The copies of the network that each take `n_steps`, and are averaged now and then.
    """

    widths: tuple[int, ...]
    n_steps: int
    batch_rows: int = 256
    learning_rate: float = 0.025
    decay: float = 0.1
    shrinkage: float = 1.0
    height: float = 0.2
    noise: float = 0.0
    dropout: float = 0.0
    n_replicas: int = 1

    @property
    def n_rows(self) -> int:
        """The rows that it sees, with repeats."""
        return self.n_replicas * self.n_steps * self.batch_rows

    def seeing(self, n_rows: float, most_steps: int) -> "MemberPlan":
        """Give the plan that sees so many rows, if `most_steps` on each replica allow."""
        n_replicas = count_replicas(n_batches := n_rows / self.batch_rows)
        n_steps = whole_rounds(min(n_batches / n_replicas, most_steps))
        return replace(self, n_steps=n_steps, n_replicas=n_replicas)

    def __str__(self) -> str:
        steps = f"{self.n_steps:,} steps of {self.batch_rows:,} rows"
        return f"{'-'.join(map(str, self.widths))} units, {steps}, {self.n_replicas} replica(s)"


@dataclass(frozen=True)
class Member:
    """A trained network.

    Attributes
    ----------
    scores, loss
        Those of the held-out rows.
    best_steps
        The steps after which it was at its best.
    squares
        Adam's sums of the gradient's squares.
    """

    plan: MemberPlan
    network: Perceptron
    scores: np.ndarray
    loss: float
    best_steps: int
    squares: np.ndarray
    n_rounds: int

    @property
    def has_overfitted(self) -> bool:
        return self.best_steps < _OVERFITTED * self.plan.n_steps


@dataclass(frozen=True)
class Search:
    """Trains members, each planned from how the earlier ones did.

    Attributes
    ----------
    train
        Trains a member for each of some plans, side by side.
    judge
        Gives the held-out loss of members whose scores are weighed together.
    fewest_units
        What the problem needs in each layer, or None if the widths are fixed.
    least_loss
        The held-out loss of a network that has learned its targets perfectly.
    """

    train: Callable[..., list[Member]]
    judge: Callable[[list[Member]], float]
    must_stop: Callable[[], bool]
    n_rows: int
    most_steps: int
    fewest_units: int | None
    least_loss: float

    def members(self, pilot: MemberPlan) -> list[Member]:
        found = self.train(pilot)
        if not found[0].has_overfitted:
            for plan in longer_runs(pilot, self.n_rows, self.most_steps, self.fewest_units):
                if self.must_stop() or not self._may_gain(found):
                    break
                found += self.train(plan)
            return found
        loss, plans = found[0].loss, self._regularised(found[0])
        for first in range(0, len(plans), _SIDE_BY_SIDE):
            if self.must_stop():
                break
            found += self.train(*plans[first : first + _SIDE_BY_SIDE])
            before, loss = loss, self.judge(found)
            if loss > (1 - _LEAST_JOINT_GAIN) * before:
                break
        return found

    def _regularised(self, pilot: Member) -> list[MemberPlan]:
        plan = pilot.plan
        n_steps = whole_rounds(min(plan.n_steps, max(_FEWEST_STEPS, _SHORT * pilot.best_steps)))
        short = replace(plan, widths=_widths(plan, _NARROW, self.fewest_units), n_steps=n_steps)
        variants: Any = _VARIANTS if short.widths == _NARROW else _VARIANTS[:1]
        return [
            replace(short, **each | {"shrinkage": each.get("shrinkage", 1) * plan.shrinkage})
            for each in variants
        ]

    def _may_gain(self, found: list[Member]) -> bool:
        """Whether the last run gained enough, and left enough to gain, to pay for a longer one."""
        *earlier, last = found
        has_gained = not earlier or last.loss < (1 - _LEAST_GAIN) * earlier[-1].loss
        return has_gained and not last.has_overfitted and last.loss > 1.5 * self.least_loss


def longer_runs(
    pilot: MemberPlan, n_rows: int, most_steps: int, fewest_units: int | None
) -> Iterator[MemberPlan]:
    """Plan the runs that may follow a pilot, each several times as long as the last."""
    most_seen = max(n_rows, min(_MOST_EPOCHS * n_rows, _ROWS_PER_ROOT * n_rows**0.5))
    last, growth = pilot, max(_GROWTH, (most_seen / pilot.n_rows) ** (1 / _MOST_LONGER_RUNS))
    shrinkage = (pilot.shrinkage - 0.5) * min(1, _FEW_ROWS / n_rows)
    while True:
        n_seen = growth * last.n_rows
        if 2 * n_seen > most_seen:  # the last run
            n_seen = most_seen if last is not pilot else (_GROWTH - 1) * last.n_rows
        _, n_units, batch_rows = max(rung for rung in _LADDER if rung[0] <= n_seen)
        if n_rows <= _FEWEST_BATCHES * batch_rows:
            batch_rows = pilot.batch_rows
        widths = _widths(pilot, (n_units,) * _DEPTH, fewest_units)
        plan = replace(pilot, widths=widths, batch_rows=batch_rows).seeing(n_seen, most_steps)
        if plan.n_rows < 1.9 * last.n_rows:
            return
        calm = min(1, _BRISK_STEPS / plan.n_steps) ** 0.5
        yield (
            last := replace(
                plan,
                learning_rate=calm * plan.learning_rate,
                decay=calm * plan.decay,
                shrinkage=shrinkage,
            )
        )


def _widths(plan: MemberPlan, wanted: tuple[int, ...], fewest: int | None) -> tuple[int, ...]:
    return plan.widths if fewest is None else tuple(max(n, fewest) for n in wanted)


def price_of_rows(members: Sequence[Member]) -> float:
    """Give the share of the held-out loss that the longest run gained, for each row that it saw."""
    *shorter, last = sorted(members, key=lambda member: member.plan.n_rows)
    if not shorter or not 0 < last.loss < shorter[-1].loss < np.inf:
        return 0.0
    return float(np.log(shorter[-1].loss / last.loss)) / last.plan.n_rows


def member_weights(
    members: Sequence[Member], loss: Loss, T: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, float]:
    """Weigh the members' scores, and give their held-out loss. Few steps keep the weights even."""
    scores = np.array([member.scores for member in members], np.float64)
    weights = np.isfinite([member.loss for member in members]) * 1.0
    if not weights.any():
        return np.eye(len(members))[0], np.inf
    scores[weights == 0] = 0
    for _ in range(_WEIGHING_STEPS):
        mixed = np.tensordot(weights := weights / weights.sum(), scores, 1)
        slopes = np.tensordot(scores, loss.gradient(mixed, T) * shares[:, None])
        slopes /= max(shares @ loss.values(mixed, T), 1e-30)
        weights *= np.exp(-2 * np.clip(slopes - slopes @ weights, -0.5, 0.5))
    weights *= weights >= _LEAST_WEIGHT * weights.sum()
    weights /= weights.sum()
    return weights, float(shares @ loss.values(np.tensordot(weights, scores, 1), T))


def joined(networks: Sequence[Perceptron], weights: Sequence[float]) -> Perceptron:
    """Set networks side by side as one, whose scores are the weighted mean of theirs."""
    if len(networks) == 1:
        return networks[0]
    depth = max(len(network.layers) for network in networks)
    by_depth: Any = list(zip(*(_deepened(each.layers, depth) for each in networks), strict=True))
    lowest, *middles, heads = by_depth
    arrays = {
        name: np.hstack([getattr(each, name) for each in lowest]) for name in ("weights", "bias")
    }
    if "rises" in lowest[0].learned:
        arrays["rises"] = np.hstack(
            [each.rises * (each.height / lowest[0].height) for each in lowest]
        )
    upper = [
        Dense(
            block_diag(*(each.weights for each in layers)),
            np.hstack([each.bias for each in layers]),
            layers[0].activation,
        )
        for layers in middles
    ]
    shared = [(float(weight), each) for weight, each in zip(weights, heads, strict=True)]
    head = Dense(
        np.vstack([weight * each.weights for weight, each in shared]),
        sum(weight * each.bias for weight, each in shared),
        "identity",
    )
    return replace(networks[0], layers=(replace(lowest[0], **arrays), *upper, head))


def _deepened(layers: tuple[Learnable, ...], depth: int) -> tuple[Learnable, ...]:
    """Add layers that change nothing, above a first layer of rectifiers."""
    lowest, *upper = layers
    n_units, dtype = lowest.shape[1], lowest.dtype
    same = Dense(np.eye(n_units, dtype=dtype), np.zeros(n_units, dtype), "relu")
    return lowest, *[same] * (depth - len(layers)), *upper
