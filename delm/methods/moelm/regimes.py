"""How a minibatch start begins for each kind of input, and what it may come to cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from delm.fitting.forecast import Work, minibatches, reading
from delm.fitting.recipe import Job
from delm.methods.moelm.members import N_VARIANTS, MemberPlan, longer_runs
from delm.methods.moelm.sample import STEPS_PER_ITERATION
from delm.training.minibatches import whole_rounds

# However few their inputs, so many top units are trained, or so many for each target.
_FEWEST_TOP_UNITS, _TOP_UNITS_PER_TARGET = 256, 8
_UNITS_PER_TARGET, _MOST_UNITS = 2, 512
# A lookup costs about as much as this many plain weights.
_WEIGHTS_PER_LOOKUP = 6


@dataclass(frozen=True)
class Regime:
    """The pilot's settings, for one kind of input.

    Attributes
    ----------
    units_per_input
        How many units of a wide top layer are trained, for each of that layer's inputs.
    """

    plan: MemberPlan
    n_epochs: int
    most_steps: int
    units_per_input: int
    searches: bool

    def fewest_units(self, n_targets: int) -> int:
        return min(_UNITS_PER_TARGET * n_targets, _MOST_UNITS)

    def n_top_units(self, sizes: Sequence[int] | None, n_targets: int) -> int:
        if sizes is not None:
            return sizes[-1]
        return max(_FEWEST_TOP_UNITS, self.plan.widths[-1], 2 * self.fewest_units(n_targets))

    def works(self, job: Job, sizes: Sequence[int] | None, max_iter: int) -> list[Work]:
        """List the runs. Each after the pilot is made only if the last one gained."""
        n_rows, n_targets = job.n_augmented_rows, job.n_targets
        n_inputs = job.width * (_WEIGHTS_PER_LOOKUP if job.may_be_table else 1)

        def run(name: str, plan: MemberPlan) -> Work:
            size = sum((a + 1) * b for a, b in pairwise((n_inputs, *plan.widths, n_targets)))
            job.engine.require(40 * size, f"Starting {size:,} weights")
            shape = plan.n_steps, plan.n_replicas, plan.batch_rows
            return minibatches(f"Minibatches: {name}", n_rows, *shape, size)

        pilot = self.pilot(sizes, n_targets, n_rows, max_iter)
        works = [reading("Sampling and shuffling", 2, job.width), first := run("pilot", pilot)]
        if not self.searches:
            return works
        fewest = self.fewest_units(n_targets) if sizes is None else None
        plans = longer_runs(pilot, n_rows, STEPS_PER_ITERATION * max_iter, fewest)
        further = [run(f"{'-'.join(map(str, plan.widths))} units", plan) for plan in plans] or [
            replace(first, name="Minibatches: variants", n_passes=N_VARIANTS * first.n_passes)
        ]
        return [*works, *(replace(work, is_upper_bound=True) for work in further)]

    def pilot(
        self, sizes: Sequence[int] | None, n_targets: int, n_rows: int, max_iter: int
    ) -> MemberPlan:
        """Plan the first member. A top layer that is given very wide starts narrower."""
        widths = [max(n, self.fewest_units(n_targets)) for n in self.plan.widths]
        if sizes is not None:
            below = self.units_per_input * sizes[-2] if sizes[1:] else 0
            enough = max(_FEWEST_TOP_UNITS, below, _TOP_UNITS_PER_TARGET * n_targets)
            widths = [*sizes[:-1], min(sizes[-1], enough)]
        wanted = max(self.n_epochs * n_rows // self.plan.batch_rows, self.plan.n_steps)
        n_steps = whole_rounds(min(wanted, self.most_steps, STEPS_PER_ITERATION * max_iter))
        plan = replace(self.plan, widths=tuple(widths), n_steps=n_steps)
        if not self.searches and n_rows > plan.n_rows:  # the only run, so it should see every row
            return plan.seeing(n_rows, STEPS_PER_ITERATION * max_iter)
        return plan


USUAL = Regime(MemberPlan((32, 64), 320), 8, 1200, units_per_input=2, searches=True)
# Noise keeps images from being overfitted, so they gain from one long and gentle run.
FOR_PIXELS = Regime(
    MemberPlan((128, 512), 400, learning_rate=0.005, decay=0.35, shrinkage=0, noise=0.4),
    50,
    7000,
    4,
    False,
)
