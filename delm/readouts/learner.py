"""A readout that follows a stream: solved when needed, as cheaply as the change allows."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from delm.data.dataset import prepare
from delm.data.inputs import rows_in_memory
from delm.fitting.sampling import tempered_inputs, unmerged
from delm.fitting.targets import RealTargets
from delm.fitting.training_data import tiles
from delm.layers import Chain
from delm.maths.alpha import Curve
from delm.maths.calibration import Calibration
from delm.maths.devices import HOST
from delm.maths.intervals import interval_units
from delm.maths.moments import Moments
from delm.maths.recursive_ridge import RecursiveRidge
from delm.maths.ridge import DirectSystem
from delm.maths.units import most_useful_units
from delm.readouts.base import Solution
from delm.readouts.leave_one_out import left_out_scores
from delm.readouts.penalty import Penalty
from delm.readouts.stream import Stream

_FLOAT64 = np.dtype(np.float64)
# Alpha and the calibration cost O(L³), so each is renewed once this share of the rows is new.
_RETUNING_SHARE, _RECALIBRATING_SHARE = 0.5, 0.1
_ENOUGH_TO_CALIBRATE = 500


@dataclass
class Learner:
    """`tuned_at`, `solved_at` and `calibrated_at` are values of `stream.n_changes`.

    `rare` counts the new categories that have too few rows to be named, and so is never stored.
    Once one of them is named, it `has_regrouped`: its earlier rows count as of no category.
    """

    stream: Stream
    alpha: float
    tuned_at: int = 0
    solved_at: int = 0
    calibrated_at: int = 0
    has_declared_classes: bool = False
    has_regrouped: bool = False
    rare: Counter[Any] = field(default_factory=Counter, repr=False)
    _tracker: RecursiveRidge | None = field(default=None, repr=False)

    @property
    def is_solved(self) -> bool:
        return self.solved_at == self.stream.n_changes

    def _is_stale(self, since: int, share: float) -> bool:
        # Where rows fade, their count stops growing, and the width bounds how often this holds.
        horizon = min(since, max(self.stream.count, 4 * len(self.stream.sums.ht)))
        return self.stream.n_changes - since > share * horizon

    def tune(self, penalty: Penalty) -> Curve | None:
        """Set `alpha`. If it was chosen anew, by generalised cross-validation, give the curve."""
        if isinstance(penalty.alpha, float):
            self.alpha = penalty.alpha
        elif self._is_stale(self.tuned_at, _RETUNING_SHARE):
            moments, scale = self._standardised()
            curve = penalty.choose(
                [DirectSystem(moments, _FLOAT64)], scale, self.stream.count, None
            )
            self.alpha, self.tuned_at = curve.best, self.stream.n_changes
            return curve
        return None

    def solve(self, l1_ratio: float) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients and intercepts."""
        stream, moments = self.stream, self.stream.moments
        increments, stream.increments = stream.increments, []
        tracker, self._tracker = self._tracker, None
        coef, is_trickle = None, bool(increments) and not l1_ratio
        if increments and is_trickle and tracker and tracker.alpha == self.alpha:
            coef = tracker.follow(moments, increments)
            self._tracker = None if coef is None else tracker
        if coef is None:
            system = DirectSystem(moments, _FLOAT64)
            coef = Penalty(self.alpha, l1_ratio).solve(system, self.alpha, stream.targets.scale)
            if is_trickle and (factor := system.factorise(self.alpha)):
                self._tracker = RecursiveRidge(factor, self.alpha, coef)
        self.solved_at = stream.n_changes
        return coef, moments.t_mean - moments.h_mean @ coef

    def calibration(
        self, layers: Chain, l1_ratio: float, previous: Calibration | None
    ) -> Calibration | None:
        """`previous`, unless it is out of date and the sample can replace it."""
        stream, targets = self.stream, self.stream.targets
        is_due = previous is None or self._is_stale(self.calibrated_at, _RECALIBRATING_SHARE)
        if not is_due or not stream.sample:
            return previous
        rows = stream.sample.rows()
        rows = prepare(rows[rows.weights > 0], (targets,))
        if len(rows) < (
            2 if previous is None else min(_ENOUGH_TO_CALIBRATE, previous["n_rows"] / 2)
        ):
            return previous
        system = DirectSystem(stream.moments, _FLOAT64)
        coef = Penalty(self.alpha, l1_ratio).solve(system, self.alpha, targets.scale)
        self.calibrated_at = stream.n_changes
        fit, row_weight = (
            Solution(layers, system, coef, self.alpha, "direct"),
            system.weight / stream.count,
        )
        scores = left_out_scores(fit, targets, rows, row_weight, l1_ratio)
        units = interval_units(len(coef), len(rows) * isinstance(targets, RealTargets))
        H = np.empty((len(rows), 0))
        if len(units):
            H = np.vstack(
                [HOST.put(tile.X)[:, units] for tile in tiles(rows_in_memory(rows).then(*layers))]
            )
        rows, places = unmerged(replace(rows, X=scores, weights=tempered_inputs(rows)), row_weight)
        return targets.calibration(rows, units, H[places])

    def pruned(self, count: int) -> tuple[Self, np.ndarray]:
        """A learner on the most useful units, and which those are."""
        units = most_useful_units(self._standardised()[0], self.alpha, count)
        stream = replace(self.stream, sums=self.stream.moments.of_units(units), increments=None)
        return replace(self, stream=stream, solved_at=-1, _tracker=None), units

    def _standardised(self) -> tuple[Moments, np.ndarray]:
        """Moments in which no target outweighs another by its units, and the scale to undo that."""
        moments = self.stream.moments
        if self.stream.task != "regression":
            return moments, self.stream.targets.scale
        scale = RealTargets.standardising(moments.t_mean, moments.tt / moments.weight).scale
        return moments.rescaled(1 / scale), scale

    def stored(self) -> dict[str, Any]:
        return {
            "stream": self.stream.stored(),
            "alpha": self.alpha,
            "tuned_at": self.tuned_at,
            "solved_at": self.solved_at,
            "calibrated_at": self.calibrated_at,
            "has_declared_classes": self.has_declared_classes,
            "has_regrouped": self.has_regrouped,
        }

    @classmethod
    def restored(cls, stored: dict[str, Any], n_inputs: int) -> Self:
        rebuilt: dict[str, Any] = {"stream": Stream.restored(stored["stream"], n_inputs)}
        return cls(**{k: v for k, v in stored.items() if k != "constants"} | rebuilt)
