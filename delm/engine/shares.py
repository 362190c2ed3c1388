"""Dividing the lanes (row ranges) of a pass among workers. This affects only the speed."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil
from typing import Any

from delm.engine.plan import power_of_two

# Shares are sized to the nearest eighth, since each finer division costs one more accumulator.
_UNITS_PER_WORKER = 8


def divide_lanes(
    lanes: range, speeds: dict[str, float], most_runs: float = float("inf")
) -> dict[str, range]:
    """Share a pass's `lanes` (ranges of rows) among the workers, in proportion to their `speeds`.

    At most `most_runs` workers get any.
    """
    n_units = power_of_two(min(len(lanes), 2 * _UNITS_PER_WORKER * len(speeds) - 1, most_runs))
    unit, total = len(lanes) / n_units, sum(speeds.values())
    edges = [
        lanes.start + round(unit * round(n_units * speed / total))
        for speed in accumulate(speeds.values(), initial=0)
    ]
    return {address: range(*ends) for address, ends in zip(speeds, pairwise(edges), strict=True)}


@dataclass(eq=False)
class Share:
    """Consecutive lanes (row ranges) assigned to one worker, which processes them in order."""

    address: str | None  # None while the share has no worker
    rest: range  # the lanes not yet begun
    done: range = range(0)  # the lanes summed in the future `result`
    run: range = range(0)  # the lanes that the future `task` is adding to `result`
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
        """Remove the unfinished lanes, and return them as a new share that has no worker."""
        left = Share(None, range((self.run or self.rest).start, self.rest.stop))
        self.task, self.run, self.rest = None, range(0), range(0)
        return left

    def seconds_left(self, speed: float, now: float) -> float:
        """Estimate the time to finish this share, at `speed` lanes per second."""
        return len(self.rest) / speed + max(0, len(self.run) / speed - (now - self.started))

    def split(self, speed: float, other_speed: float, now: float, least_gain: float) -> range:
        """Remove and return the last lanes, so that a second worker finishes at the same time."""
        left = self.seconds_left(speed, now)
        count = min(len(self.rest), round(left * speed * other_speed / (speed + other_speed)))
        unit = power_of_two(count / 4)
        cut = max(self.rest.start, unit * ceil((self.rest.stop - count) / unit))
        taken = range(cut, self.rest.stop)
        if min(len(taken) / speed, left - len(taken) / other_speed) < least_gain:
            return range(0)
        self.rest = range(self.rest.start, cut)
        return taken
