"""Searching a sample's residuals for combinations of columns whose cells have effects of their own.

With g and h the gradient and the curvature of each row's loss, a cell's effect is
−Σg / (Σh + prior), which is one Newton step of a ridge on indicator columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from delm.maths.weights import orthonormal

# A cell with fewer rows has no effect, since it could name one person.
FEWEST_ROWS = 2
_MOST_COLUMNS, _LONGEST, _MOST_EFFECTS = 24, 6, 16
# The z-score that a combination needs.
_LEAST_SCORE = 2.5
# The candidates for the shrinkage, as numbers of rows with no residual. Scoring uses one value.
_PRIOR_ROWS, _USUAL_PRIOR_ROWS = 4.0 ** np.arange(-0.5, 4), 4
# Scoring hashes the cells into this many slots, and projects the scores on so many directions.
_N_SLOTS, _MOST_DIRECTIONS = 65_521, 4


@dataclass(frozen=True)
class Combination:
    """The places of some columns, the prior of their effect, and their cells in the sample."""

    columns: tuple[int, ...]
    prior: float
    n_cells: int


def ranks_of(values: np.ndarray) -> np.ndarray:
    """Number the distinct values among whole numbers, from 0."""
    if np.ptp(values) > 4 * len(values):
        return np.unique(values, return_inverse=True)[1]
    places = (values - values.min()).astype(np.intp)  # which spares a sort
    return np.asarray((np.cumsum(np.bincount(places) > 0) - 1)[places])


def _joined(*columns: np.ndarray) -> np.ndarray:
    cells, *others = columns
    for other in others:
        cells = ranks_of(cells * (other.max() + 1) + other)
    return cells


def _sums(cells: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Give each row the column sums of its cell."""
    return np.stack([np.bincount(cells, column) for column in values.T], axis=1)[cells]


class Search:
    """Finds effects one after another, each in the residuals that the earlier ones leave.

    A row's effect is always estimated from the other groups' rows, so a combination that only
    singles out a group gains nothing.

    Parameters
    ----------
    columns
        The ranks of each column's values.
    gradients, curvatures
        Of shape (n_rows, n_scores) and (n_rows,), times the rows' weights.
    """

    def __init__(
        self,
        columns: Sequence[np.ndarray],
        gradients: np.ndarray,
        curvatures: np.ndarray,
        groups: np.ndarray,
    ) -> None:
        if (n_scores := gradients.shape[1]) > _MOST_DIRECTIONS:
            rng = np.random.default_rng(0)
            gradients = gradients @ orthonormal(rng, n_scores, _MOST_DIRECTIONS)
        self._columns, self._curvatures = columns, curvatures
        self._sizes = [int(column.max()) + 1 for column in columns]
        self._gradients = np.asfortranarray(gradients.copy())
        self._squares = np.square(gradients).sum(axis=1)
        self._groups = np.unique(groups, return_inverse=True)[1]

    def found(self) -> Iterator[Combination]:
        """Score the columns and their pairs, and grow the best one by further columns, in turn."""
        repeat = (j for j, size in enumerate(self._sizes) if 1 < size <= len(self._groups) / 3)
        scores: dict[tuple[int, ...], float] = {(j,): self._score(self._columns[j]) for j in repeat}
        usable = sorted(j for (j,) in sorted(scores, key=scores.__getitem__)[-_MOST_COLUMNS:])
        for i, j in combinations(usable, 2):
            scores[i, j] = self._score(self._with(self._columns[i], j))
        taken = set[tuple[int, ...]]()
        while scores and len(taken) < _MOST_EFFECTS:
            best = max(scores, key=scores.__getitem__)
            if scores.pop(best) < _LEAST_SCORE:
                return
            # Effects so far have mostly lowered the scores, so only the best is scored anew.
            score = self._score(self._cells(best))
            if score < max([_LEAST_SCORE, *scores.values()]):
                scores[best] = score
            elif (grown := self._grown(best, score, usable)) not in taken:
                taken.add(grown)
                yield self.added(grown)
                scores[best] = score

    def added(self, columns: tuple[int, ...]) -> Combination:
        """Choose a combination's prior, and take its effect off the residuals."""
        cells, g, h = self._cells(columns), self._gradients, self._curvatures
        rows = np.column_stack([np.ones(len(h)), h, g])
        others = _sums(cells, rows) - _sums(_joined(cells, self._groups), rows)
        pulls = -others[:, 2:] * (others[:, :1] >= FEWEST_ROWS)
        trials = []
        for prior in _PRIOR_ROWS * h.mean():
            effects = pulls / (others[:, 1:2] + prior)
            slope, bend = -np.vdot(g, effects), h @ np.square(effects).sum(axis=1)
            step = max(0, slope) / bend if bend else 0
            trials.append((slope * step, prior, step * effects))
        _, prior, effects = max(trials, key=lambda trial: trial[:2])
        g += h[:, None] * effects
        self._squares = np.square(g).sum(axis=1)
        return Combination(columns, float(prior), int(cells.max()) + 1)

    def _grown(self, columns: tuple[int, ...], score: float, usable: list[int]) -> tuple[int, ...]:
        while len(columns) < _LONGEST and (others := [j for j in usable if j not in columns]):
            cells = self._cells(columns)
            longer, j = max((self._score(self._with(cells, j)), j) for j in others)
            if longer <= score:
                break
            columns, score = tuple(sorted([*columns, j])), longer
        return columns

    def _cells(self, columns: tuple[int, ...]) -> np.ndarray:
        return _joined(*(self._columns[j] for j in columns))

    def _with(self, cells: np.ndarray, column: int) -> np.ndarray:
        """Give the slots of the cells, when one more column divides them."""
        slots = cells * self._sizes[column] + self._columns[column]
        return np.asarray(slots if slots.max() < _N_SLOTS else slots % _N_SLOTS)

    def _score(self, cells: np.ndarray) -> float:
        """Give the z-score of the products of residuals that share a cell, but not a group."""
        counts = np.bincount(cells)
        shared = np.flatnonzero(counts > FEWEST_ROWS)
        counts, own = counts[shared], self._squares
        if 1.1 * self._groups.max() < len(cells):
            slots = (cells * (self._groups.max() + 1) + self._groups) % _N_SLOTS
            own = (self._gradients * _sums(slots, self._gradients)).sum(axis=1)
        within = np.bincount(cells, own)[shared].clip(0)
        whole = sum(np.square(np.bincount(cells, g)[shared]) for g in self._gradients.T)
        factors = 1 / (counts + _USUAL_PRIOR_ROWS)
        variance = np.square(factors) @ (within * (whole + within) * (1 - 1 / counts))
        return float(factors @ (whole - within) / np.sqrt(variance)) if variance else 0.0
