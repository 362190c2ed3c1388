"""Random hidden units for tables, which mostly see few columns and bend where the data lies.

A *ramp* rises from 0 to 1 between two quantiles of one column. The other units are ReLUs with their
kink at a random row. A small *pilot* model decides which columns and kinds get more units.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from delm.data.dataset import Block
from delm.fitting.sampling import capped_weights
from delm.layers import Ramps
from delm.maths.moments import Moments
from delm.maths.quantiles import weighted_quantiles
from delm.maths.ridge import DirectSystem
from delm.maths.workspace import slices

# The kinds of unit, by how many columns each sees. One column makes a ramp, and more a ReLU.
_FAN_INS = np.array([1, 2, 3, 5, 10**6])
_USUAL_MIX = np.array([0.2, 0.15, 0.15, 0.15, 0.35])
_RAMP_COUNTS = (4, 16, 64)
# The pilot reads the labels. With this many rows for each column (and 900 in all), it learns too
# little of any one row to make `loo_score` or `kfold_scores` optimistic.
_PILOT_UNITS, _PILOT_ROWS_PER_COLUMN = 150, 30
_PILOT_ALPHA, _MARGIN = 1e-4, 1e-4
# The pilot is noisy, so about this share of the units is allocated without regard to it.
_EVEN_SHARE = 0.12
# Ramps model only additive effects, and more than this many for each ReLU gain nothing.
_MOST_RAMPS = 0.4


@dataclass(frozen=True)
class ColumnSample:
    """Draws hidden units for a table, from a sample of its scaled rows.

    Attributes
    ----------
    shares
        The row weights, normalised to sum to 1.
    groups
        A group number for each column. The one-hot columns of one feature are drawn as a group.
    importance
        For each column, how much the targets depend on it.
    mix
        The share of the units that each kind in `_FAN_INS` gets.
    knots
        For each column that is alone in its group, its quantiles for each of `_RAMP_COUNTS`.
    """

    rows: Block
    X: np.ndarray
    shares: np.ndarray
    groups: np.ndarray
    importance: np.ndarray
    mix: np.ndarray
    knots: dict[int, list[np.ndarray]]

    @classmethod
    def of(cls, rows: Block, groups: list[int], ends: np.ndarray) -> "ColumnSample":
        """Prepare a sample. `ends` has each column's minimum and maximum over all the data."""
        width = rows.X.shape[1]
        # The sample is ordered by a hash, which rounding would change, so sort by a projection.
        rows = rows[np.argsort(rows.X @ np.sqrt(np.arange(2, width + 2)), kind="stable")]
        weights = capped_weights(rows.weights)
        further = max(groups, default=-1) + 1 + np.arange(width - len(groups))
        numbered = np.r_[groups, further].astype(int)
        X, shares = rows.X.astype(np.float64), weights / weights.sum()
        is_sampled, varies = np.ptp(X, axis=0) > 0, np.ptp(np.vstack([X, ends]), axis=0) > 0
        is_alone = np.bincount(numbered)[numbered] == 1
        knots = {
            j: quantile_knots(X[:, j], shares, _RAMP_COUNTS)
            if is_sampled[j]
            else [ends[:, j]] * len(_RAMP_COUNTS)
            for j in np.flatnonzero(varies & is_alone).tolist()
        }
        importance = (varies | ~varies.any()).astype(float)
        return cls(rows, X, shares, numbered, importance, _USUAL_MIX, knots)

    def guided(self, rng: np.random.Generator, T: np.ndarray) -> "ColumnSample":
        """Return a copy with `importance` and `mix` learned from a small pilot ELM on T.

        A column's importance comes from the pilot's gradient, as in recursive feature machines.
        This reads the labels, so it is skipped unless the rows far outnumber the columns.
        """
        if len(self.X) < _PILOT_ROWS_PER_COLUMN * max(30, self.groups[-1] + 1):
            return self
        pilot, kinds = self._draw(rng, _PILOT_UNITS)
        n_units, T = pilot.shape[1], self._without_outliers(T)
        moments, is_sloped = Moments(n_units, T.shape[1]), np.empty((len(T), n_units), bool)
        for rows in slices(len(T), 1024):
            H = pilot(self.X[rows])
            # Some rows lie exactly on a kink, and rounding must not decide on which side.
            is_sloped[rows] = (H > _MARGIN) & (pilot.high - _MARGIN > H)
            moments.add(H, T[rows], self.shares[rows])
        system = DirectSystem(moments, self.X.dtype)
        coef = system.solve(_PILOT_ALPHA * system.trace)
        left, strengths, _ = np.linalg.svd(coef, full_matrices=False)
        # A ramp over a few close values is so steep that its slope would say little.
        slopes = pilot.weights / np.maximum(1, np.abs(pilot.weights).max(axis=0) * (kinds == 0) / 4)
        gradients = (is_sloped @ (beta[:, None] * slopes.T) for beta in (left * strengths).T[:4])
        squares = sum(self.shares @ np.square(gradient) for gradient in gradients)
        variances = self.shares @ np.square(self.X - self.shares @ self.X)
        importance = np.sqrt(squares * variances) ** 1.5
        if not importance.any():
            return self
        # How much the objective would rise without each kind of unit, per unit of that kind.
        inverse = system.safe_factor(_PILOT_ALPHA * system.trace).solve(np.eye(len(coef)))
        worth = np.zeros(len(_FAN_INS))
        for kind in np.unique(kinds):
            own = np.flatnonzero(kinds == kind)
            solved = np.linalg.solve(inverse[np.ix_(own, own)], coef[own])
            worth[kind] = np.vdot(coef[own], solved) / len(own)
        mix = _USUAL_MIX * (worth / worth.max()) ** 2
        mix[0] = min(mix[0], _MOST_RAMPS * mix[1:].sum())
        even = _EVEN_SHARE * importance.mean() * (self.importance > 0)
        return replace(
            self,
            importance=importance + even,
            mix=(1 - _EVEN_SHARE) * mix / mix.sum() + _EVEN_SHARE * _USUAL_MIX,
        )

    def _without_outliers(self, T: np.ndarray) -> np.ndarray:
        low, high = np.transpose([weighted_quantiles(t, self.shares, [0.1, 0.9]) for t in T.T])
        reach = np.where(high > low, high - low, np.inf)
        return np.clip(T, low - reach, high + reach)

    def units(self, rng: np.random.Generator, n_units: int) -> Ramps:
        """Draw a hidden layer, shuffled so that its first k units are a random subset too."""
        return self._draw(rng, n_units)[0].select_units(rng.permutation(n_units))

    def _draw(self, rng: np.random.Generator, n_units: int) -> tuple[Ramps, np.ndarray]:
        """Draw a random hidden layer, and return it with each unit's kind (index in `_FAN_INS`).

        A unit is either a ReLU of several columns, or a ramp that rises from 0 to 1 between two
        quantiles of one column.
        """
        places, starts, stops = self._ramps(int(n_units * self.mix[0]))
        n_mixed, slopes = n_units - len(places), 1 / (stops - starts)
        levels = np.cumsum(self.mix[1:]) / self.mix[1:].sum()
        kinds = 1 + np.searchsorted(levels, (np.arange(n_mixed) + 0.5) / n_mixed)
        weights = self._directions(rng, _FAN_INS[kinds])
        drawn = np.searchsorted(np.cumsum(self.shares), rng.random(n_mixed))
        rows = np.minimum(drawn, len(self.X) - 1)
        layer = Ramps(
            np.hstack([weights, np.equal.outer(np.arange(len(weights)), places) * slopes]),
            np.r_[-np.einsum("uj,ju->u", self.X[rows], weights), -starts * slopes],
            np.zeros(n_units),
            np.r_[np.full(n_mixed, np.inf), np.ones(len(places))],
        )
        return layer, np.r_[kinds, np.zeros(len(places), int)]

    def _ramps(self, budget: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return (columns, starts, stops) of `budget` ramps, coarse and important ones first."""
        wanted: list[tuple[float, ...]] = []
        for j, scales in self.knots.items():
            seen: set[tuple[float, float]] = set()
            for count, knots in zip(_RAMP_COUNTS, scales, strict=True):
                new = set(pairwise(knots.tolist())) - seen
                seen |= new
                wanted += [(count / self.importance[j] ** 1.5, j, *ends) for ends in sorted(new)]
        wanted.sort(key=lambda ramp: ramp[0])
        _, places, starts, stops = np.array(wanted[:budget]).reshape(-1, 4).T
        return places.astype(int), starts, stops

    def _directions(self, rng: np.random.Generator, fan_ins: np.ndarray) -> np.ndarray:
        """Draw weights on `fan_ins[u]` column groups for unit u, scaled to unit variance."""
        importance = np.sqrt(np.bincount(self.groups, self.importance**2))
        # The k largest of these keys are a draw of k groups without replacement.
        keys = importance[:, None] / rng.exponential(size=(len(importance), len(fan_ins)))
        ranks = np.argsort(np.argsort(-keys, axis=0), axis=0)
        is_seen = ((ranks < fan_ins) & (keys > 0))[self.groups]
        emphasis = (importance / importance.max())[self.groups, None] ** (fan_ins == _FAN_INS[-1])
        weights = rng.standard_normal(is_seen.shape) * is_seen * emphasis
        some = slice(None, None, 1 + len(self.X) // 600)
        X = self.X[some]
        shares = self.shares[some] / self.shares[some].sum()
        std = np.sqrt(shares @ np.square((X - shares @ X) @ weights))
        # A floor, for units that see only rare one-hot columns.
        least = 0.25 * np.sqrt(np.square(weights).sum(axis=0) / is_seen.sum(axis=0))
        return weights / np.maximum(std, least)


def quantile_knots(
    values: np.ndarray, shares: np.ndarray, counts: tuple[int, ...]
) -> list[np.ndarray]:
    """For each of `counts`, return knots that split a column into that many equal-weight bins."""
    distinct, places = np.unique(values, return_inverse=True)
    masses = np.bincount(places, shares)
    return [even_knots(distinct, masses, count) for count in counts]


def even_knots(values: np.ndarray, masses: np.ndarray, count: int) -> np.ndarray:
    """Choose knots from the ascending `values` that bound up to `count` bins of similar mass."""
    totals = np.cumsum(np.minimum(masses, 1 / count))  # so one common value takes one bin
    levels = (np.linspace(0, 1, count + 1) - 1e-9) * totals[-1]
    return np.unique(values[np.r_[np.searchsorted(totals, levels[:-1]), -1]])
