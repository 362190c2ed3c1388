"""Choosing, weighing and joining the small networks that start an MLMO-ELM.

The best size, length and regularisation differ from table to table. A short pilot shows whether
the rows are soon overfitted. If they are, several short members with different regularisers
follow. If not, longer and wider ones do, for as long as the held-out loss gains.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from delm.layers import Dense
from delm.losses import Loss
from delm.training.minibatches import whole_rounds
from delm.training.perceptron import Perceptron

# A run whose best round came before this share of it has overfitted.
_OVERFITTED = 0.8
_FEWEST_STEPS, _SHORT = 120, 2
_NARROW, _WIDE, _LONG_BATCH = (32, 64), ((96, 96), (128, 128)), 512
_LEAST_WEIGHT = 0.04
_WEIGHING_STEPS = 12
_LEAST_JOINT_GAIN = 0.015
_GROWTH, _LEAST_GAIN, _MOST_EPOCHS = 3, 0.1, 40
_VARIANTS: tuple[dict[str, float], ...] = (
    {"shrinkage": 3},
    {"dropout": 0.15},
    {"noise": 0.2},
    {"height": 0.4, "shrinkage": 2},
    {"height": 0.1, "dropout": 0.1},
)


@dataclass(frozen=True)
class Plan:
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
    """

    widths: tuple[int, ...]
    n_steps: int
    batch_rows: int = 256
    rate: float = 0.025
    decay: float = 0.1
    shrinkage: float = 1.0
    height: float = 0.2
    noise: float = 0.0
    dropout: float = 0.0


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

    plan: Plan
    network: Perceptron
    scores: np.ndarray
    loss: float
    best_steps: int
    squares: np.ndarray

    @property
    def has_overfitted(self) -> bool:
        return self.best_steps < _OVERFITTED * self.plan.n_steps


@dataclass(frozen=True)
class Search:
    """Trains members, each planned from how the earlier ones did.

    Attributes
    ----------
    judge
        Gives the held-out loss of members whose scores are weighed together.
    fewest_units
        What the problem needs in each layer, or None if the widths are fixed.
    """

    train: Callable[[Plan], Member]
    judge: Callable[[list[Member]], float]
    must_stop: Callable[[], bool]
    n_rows: int
    most_steps: int
    fewest_units: int | None

    def members(self, pilot: Plan) -> list[Member]:
        found = [self.train(pilot)]
        if not found[0].has_overfitted:
            while not self.must_stop() and (longer := self._longer(found)):
                found.append(self.train(longer))
            return found
        losses = [found[0].loss]
        for plan in self._regularised(found[0]):
            if self.must_stop():
                break
            found.append(self.train(plan))
            losses.append(self.judge(found))
            if len(losses) > 2 and losses[-1] > (1 - _LEAST_JOINT_GAIN) * losses[-3]:
                break
        return found

    def _regularised(self, pilot: Member) -> list[Plan]:
        plan = pilot.plan
        n_steps = whole_rounds(min(plan.n_steps, max(_FEWEST_STEPS, _SHORT * pilot.best_steps)))
        short = replace(plan, widths=self._widths(plan, _NARROW), n_steps=n_steps)
        variants: Any = _VARIANTS if short.widths == _NARROW else _VARIANTS[:1]
        return [
            replace(short, **each | {"shrinkage": each.get("shrinkage", 1) * plan.shrinkage})
            for each in variants
        ]

    def _longer(self, found: list[Member]) -> Plan | None:
        last, n_longer = found[-1].plan, len(found) - 1
        if n_longer and not found[-1].loss < (1 - _LEAST_GAIN) * found[-2].loss:
            return None
        batch_rows = _LONG_BATCH if self.n_rows > 20 * _LONG_BATCH else last.batch_rows
        n_seen = _GROWTH * last.n_steps * last.batch_rows
        n_steps = whole_rounds(min(n_seen / batch_rows, self.most_steps))
        is_enough = n_longer and n_steps * batch_rows > _MOST_EPOCHS * self.n_rows
        if is_enough or found[-1].has_overfitted or n_steps * batch_rows < n_seen / 2:
            return None
        widths = self._widths(last, _WIDE[min(n_longer, len(_WIDE) - 1)])
        shrinkage = last.shrinkage - 0.5 * (not n_longer)
        return replace(
            last, widths=widths, n_steps=n_steps, batch_rows=batch_rows, shrinkage=shrinkage
        )

    def _widths(self, plan: Plan, wanted: tuple[int, ...]) -> tuple[int, ...]:
        fewest = self.fewest_units
        return plan.widths if fewest is None else tuple(max(n, fewest) for n in wanted)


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
    by_depth: Any = list(zip(*(network.layers for network in networks), strict=True))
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
