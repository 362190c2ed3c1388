"""The online readout, which is solved lazily from a stream's accumulated moments."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from delm.data.dataset import prepare
from delm.data.inputs import rows_in_memory
from delm.fitting.sampling import capped_input_weights, split_into_copies
from delm.fitting.targets import RealTargets
from delm.fitting.training_data import tiles
from delm.input_types import Json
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
from delm.readouts.growth import Category
from delm.readouts.leave_one_out import left_out_scores
from delm.readouts.penalty import Penalty
from delm.readouts.stream import Stream

_FLOAT64 = np.dtype(np.float64)
# Tuning alpha and calibrating cost O(L³) for L units, so each waits for this fraction of new rows.
_RETUNING_SHARE, _RECALIBRATING_SHARE = 0.5, 0.1
_ENOUGH_TO_CALIBRATE = 500  # a sample this large may always replace an earlier calibration


@dataclass
class Learner:
    """Tunes, solves and calibrates the readout from a `Stream` of rows, only when out of date.

    Attributes
    ----------
    tuned_at, solved_at, calibrated_at
        The value of `stream.n_changes` when each was last done.
    rare
        Counts of the new categories that have too few rows to get an input. It is never saved.
    has_regrouped
        Whether a category got its own input after some of its rows were learned as unknown.
    """

    stream: Stream
    alpha: float
    tuned_at: int = 0
    solved_at: int = 0
    calibrated_at: int = 0
    has_declared_classes: bool = False
    has_regrouped: bool = False
    rare: Counter[Category] = field(default_factory=Counter, repr=False)
    _tracker: RecursiveRidge | None = field(default=None, repr=False)

    @property
    def is_solved(self) -> bool:
        return self.solved_at == self.stream.n_changes

    def _is_stale(self, since: int, share: float) -> bool:
        # With forgetting, the count stops growing, so the width limits how often this is true.
        horizon = min(since, max(self.stream.count, 4 * len(self.stream.sums.ht)))
        return self.stream.n_changes - since > share * horizon

    def tune(self, penalty: Penalty) -> Curve | None:
        """Update `alpha`. If it was retuned (by generalised cross-validation), return the curve."""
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
        """Return the coefficients and intercepts, by a recursive update if few rows are new."""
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
        """Recalibrate by leave-one-out on the stream's sample if due, or else return `previous`."""
        stream, targets = self.stream, self.stream.targets
        is_due = previous is None or self._is_stale(self.calibrated_at, _RECALIBRATING_SHARE)
        if not is_due or not stream.sample:
            return previous
        rows = stream.sample.rows()
        rows = prepare(rows[rows.weights > 0], (targets,))
        n_needed = 2 if previous is None else min(_ENOUGH_TO_CALIBRATE, previous["n_rows"] / 2)
        if len(rows) < n_needed:
            return previous
        system = DirectSystem(stream.moments, _FLOAT64)
        coef = Penalty(self.alpha, l1_ratio).solve(system, self.alpha, targets.scale)
        self.calibrated_at = stream.n_changes
        fit = Solution(layers, system, coef, self.alpha, "direct")
        row_weight = system.weight / stream.count
        scores = left_out_scores(fit, targets, rows, row_weight, l1_ratio)
        units = interval_units(len(coef), len(rows) * isinstance(targets, RealTargets))
        H = np.empty((len(rows), 0))
        if len(units):
            hidden = tiles(rows_in_memory(rows).then(*layers))
            H = np.vstack([HOST.put(tile.X)[:, units] for tile in hidden])
        rows, places = split_into_copies(
            replace(rows, X=scores, weights=capped_input_weights(rows)), row_weight
        )
        return targets.calibration(rows, units, H[places])

    def pruned(self, count: int) -> tuple[Self, np.ndarray]:
        """Return a learner for only the `count` most useful hidden units, and their indices."""
        units = most_useful_units(self._standardised()[0], self.alpha, count)
        stream = replace(self.stream, sums=self.stream.moments.select_units(units), increments=None)
        return replace(self, stream=stream, solved_at=-1, _tracker=None), units

    def _standardised(self) -> tuple[Moments, np.ndarray]:
        """Return the moments with regression targets standardised, and the scale to undo that."""
        moments = self.stream.moments
        if self.stream.task != "regression":
            return moments, self.stream.targets.scale
        scale = RealTargets.standardising(moments.t_mean, moments.tt / moments.weight).scale
        return moments.rescaled(1 / scale), scale

    def stored(self) -> Json:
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
    def restored(cls, stored: Json, n_inputs: int) -> Self:
        rebuilt: Json = {"stream": Stream.restored(stored["stream"], n_inputs)}
        return cls(**stored | rebuilt)
