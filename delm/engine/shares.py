"""Who folds which lanes of a pass. Nothing here changes the result."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil
from typing import Any

from delm.engine.plan import power_of_two

# A share is cut to within an eighth, since each finer cut costs one more state.
_UNITS_PER_WORKER = 8


def divided(
    lanes: range, speeds: dict[str, float], most_runs: float = float("inf")
) -> dict[str, range]:
    """Cut the lanes into a run for each worker, as long as it is fast. Some may be empty."""
    n_units = power_of_two(min(len(lanes), 2 * _UNITS_PER_WORKER * len(speeds) - 1, most_runs))
    unit, total = len(lanes) / n_units, sum(speeds.values())
    edges = [
        lanes.start + round(unit * round(n_units * speed / total))
        for speed in accumulate(speeds.values(), initial=0)
    ]
    return {address: range(*ends) for address, ends in zip(speeds, pairwise(edges), strict=True)}


@dataclass(eq=False)
class Share:
    """Consecutive lanes that one worker folds from the front, a run at a time.

    Attributes
    ----------
    address
        None while it has no worker.
    done, run, rest
        The lanes that are in `result`, those that `task` is adding to it, and those not yet begun.
    """

    address: str | None
    rest: range
    done: range = range(0)
    run: range = range(0)
    result: Any = None
    task: Any = None
    started: float = 0

    def begin(self, n_lanes: int) -> range:
        self.run, self.rest = self.rest[:n_lanes], self.rest[n_lanes:]
        return self.run

    def finish(self) -> None:
        self.done = range((self.done or self.run).start, self.run.stop)
        self.result, self.task, self.run = self.task, None, range(0)

    def abandon(self) -> "Share":
        """Give up the lanes that are not done, as a share without a worker."""
        left = Share(None, range((self.run or self.rest).start, self.rest.stop))
        self.task, self.run, self.rest = None, range(0), range(0)
        return left

    def seconds_left(self, speed: float, now: float) -> float:
        """Estimate them, for a worker that folds `speed` lanes a second."""
        return len(self.rest) / speed + max(0, len(self.run) / speed - (now - self.started))

    def split(self, speed: float, other_speed: float, now: float, least_gain: float) -> range:
        """Give up the last lanes, so that another worker ends when this one does."""
        left = self.seconds_left(speed, now)
        count = min(len(self.rest), round(left * speed * other_speed / (speed + other_speed)))
        unit = power_of_two(count / 4)
        cut = max(self.rest.start, unit * ceil((self.rest.stop - count) / unit))
        taken = range(cut, self.rest.stop)
        if min(len(taken) / speed, left - len(taken) / other_speed) < least_gain:
            return range(0)
        self.rest = range(self.rest.start, cut)
        return taken
