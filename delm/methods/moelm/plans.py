"""Training plans: the size, length and regularisation of each MLMO-ELM member.

The best plan differs between datasets. So the plans form a *ladder*, from a small network with a
short run to large networks with long runs, and a fit tries them in order while validation improves.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from delm.engine.plan import power_of_two
from delm.fitting.forecast import Work, minibatches
from delm.fitting.recipe import Job
from delm.training.minibatches import (
    AVERAGING_INTERVAL,
    MAX_ROUNDS,
    count_replicas,
    round_step_count,
)

STEPS_PER_ITERATION = 100  # the minibatch steps allowed for each unit of `max_iter`


@dataclass(frozen=True)
class MemberPlan:
    """The hyperparameters for training one member of the ensemble.

    Attributes
    ----------
    widths
        The number of units in each hidden layer.
    decay, shrinkage
        AdamW's weight decay, and the strength of the group lasso that fades out useless columns.
    height
        The scale of each piecewise-linear basis function, relative to a standardised column.
    noise, dropout
        Input noise, in standard deviations of each column; and the first layer's dropout rate.
    n_replicas
        The copies of the network that each take `n_steps`, and are averaged now and then.
    n_rounds
        The number of times that the run reports its losses.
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
    n_rounds: int = MAX_ROUNDS

    @property
    def n_rows(self) -> int:
        """The number of training rows that the run processes, counting repeats."""
        return self.n_replicas * self.n_steps * self.batch_rows

    def seeing(self, n_rows: float, most_steps: int) -> "MemberPlan":
        """Return a copy resized to process `n_rows`, with at most `most_steps` on each replica."""
        n_batches = n_rows / self.batch_rows
        n_replicas = count_replicas(n_batches)
        n_steps = round_step_count(min(n_batches / n_replicas, most_steps))
        return replace(self, n_steps=n_steps, n_replicas=n_replicas)

    def work(self, job: Job, n_members: int) -> Work:
        """Estimate the cost of training `n_members` members. Raise if they exceed memory."""
        n_inputs = job.width * (6 if job.may_be_table else 1)  # a lookup costs about six weights
        size = sum((a + 1) * b for a, b in pairwise((n_inputs, *self.widths, job.n_targets)))
        job.engine.require(40 * size * n_members, f"Starting {size:,} weights")
        name = f"Minibatches: {'-'.join(map(str, self.widths))} units"
        shape = self.n_steps, n_members * self.n_replicas, self.batch_rows
        return minibatches(name, job.n_augmented_rows, *shape, size)

    def __str__(self) -> str:
        steps = f"{self.n_steps:,} steps of {self.batch_rows:,} rows"
        return f"{'-'.join(map(str, self.widths))} units, {steps}, {self.n_replicas} replica(s)"


# Each is (a plan with its fewest steps, the epochs wanted, the most steps).
_SHORT = MemberPlan((32, 32), 40, learning_rate=0.015, shrinkage=2, height=0.1), 2, 300
_USUAL = MemberPlan((32, 32), 120), 6, 1200
# Input noise keeps images from being overfitted, so they gain from one long, slow-learning run.
_FOR_PIXELS = (
    MemberPlan((128, 512), 400, learning_rate=0.005, decay=0.35, shrinkage=0, noise=0.4),
    50,
    7000,
)
# For longer runs: (the fewest rows processed, hidden widths, batch size).
_LONGER = (
    (0, (64, 64, 32), 512),
    (2**21, (96, 96, 96), 1024),
    (2**23, (128, 128, 128), 1024),
    (2**25, (192, 192, 192), 1024),
    (2**27, (256, 256, 256), 2048),
)
# Longer runs get a lower learning rate and weight decay, and larger datasets less shrinkage.
_FULL_RATE_STEPS, _FEW_ROWS = 1200, 30_000
# A run processes at most this many epochs, and at most this many times √n_rows rows, though these
# limits always allow one epoch.
_MOST_EPOCHS, _ROWS_PER_ROOT = 40, 12_000


@dataclass(frozen=True)
class Ladder:
    """Generates ever larger training plans for a dataset. `sizes` are any user-given widths."""

    n_rows: int
    n_columns: int
    n_targets: int
    sizes: Sequence[int] | None
    max_iter: int

    def plans(self, is_pixels: bool, stops_early: bool) -> list[MemberPlan]:
        """List the plans, shortest first. For pixels, or without validation, there is only one."""
        if is_pixels or not stops_early:
            only = self._first(*(_FOR_PIXELS if is_pixels else _USUAL))
            sees_all = only.n_rows >= self.n_rows
            return [only if sees_all else only.seeing(self.n_rows, self._most_steps)]
        usual = self._first(*_USUAL)
        plans = [self._first(*_SHORT), usual, *self._longer(usual)]
        if self.sizes is not None:
            return plans
        # Small members step so quickly that reporting `MAX_ROUNDS` times would slow them down.
        counts = (
            min(power_of_two(2 * each.n_steps / AVERAGING_INTERVAL), MAX_ROUNDS) for each in plans
        )
        return [replace(each, n_rounds=n) for each, n in zip(plans, counts, strict=True)]

    @property
    def _most_steps(self) -> int:
        return STEPS_PER_ITERATION * self.max_iter

    def _widths(self, wanted: tuple[int, ...], units_per_input: int = 2) -> tuple[int, ...]:
        """Return the widths to train: at least 2 units a target, or `sizes` with a capped top."""
        if self.sizes is None:
            return tuple(max(n, min(2 * self.n_targets, 512)) for n in wanted)
        *lower, top = self.sizes
        enough = max(256, units_per_input * lower[-1] if lower else 0, 8 * self.n_targets)
        return *lower, min(top, enough)

    def _first(self, plan: MemberPlan, n_epochs: int, most_steps: int) -> MemberPlan:
        for_table = min(max(power_of_two(self.n_rows / 16), 64), 256)
        batch_rows = plan.batch_rows if plan.noise else for_table
        n_steps = max(n_epochs * self.n_rows // batch_rows, plan.n_steps)
        # The fewer rows there are for each column, the more columns fit them by chance.
        crowding = min(1 + 8 * self.n_columns / self.n_rows, 15)
        return replace(
            plan,
            widths=self._widths(plan.widths, 4 if plan.noise else 2),
            n_steps=round_step_count(min(n_steps, most_steps, self._most_steps)),
            batch_rows=batch_rows,
            shrinkage=crowding * plan.shrinkage,
        )

    def _longer(self, first: MemberPlan) -> Iterator[MemberPlan]:
        """Yield up to four plans after `first`, each about four or more times the last's length."""
        n_rows, last = self.n_rows, first
        most_seen = max(n_rows, min(_MOST_EPOCHS * n_rows, _ROWS_PER_ROOT * n_rows**0.5))
        growth = max(4, (most_seen / first.n_rows) ** (1 / 4))
        shrinkage = (first.shrinkage - 0.5) * min(1, _FEW_ROWS / n_rows)
        while True:
            n_seen = growth * last.n_rows
            if 2 * n_seen > most_seen:  # the last run
                n_seen = most_seen if last is not first else 3 * last.n_rows
            _, widths, batch_rows = max(rung for rung in _LONGER if rung[0] <= n_seen)
            if n_rows <= 20 * batch_rows:
                batch_rows = first.batch_rows
            plan = replace(first, widths=self._widths(widths), batch_rows=batch_rows)
            plan = plan.seeing(n_seen, self._most_steps)
            if plan.n_rows < 1.9 * last.n_rows:
                return
            slowdown = min(1, _FULL_RATE_STEPS / plan.n_steps) ** 0.5
            rate, decay = slowdown * plan.learning_rate, slowdown * plan.decay
            last = replace(plan, learning_rate=rate, decay=decay, shrinkage=shrinkage)
            yield last
