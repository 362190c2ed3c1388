"""Search a sample's residuals for combinations of columns that have an interaction effect.

A cell is one combination of values. With g and h the gradient and curvature of each row's loss, its
effect is −Σg / (Σh + prior), which is one Newton step of a ridge on indicator columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from delm.maths.weights import orthonormal

FEWEST_ROWS = 2  # a cell with fewer rows gets no effect, since storing it could identify one person
# The limits on the columns searched, the columns in one interaction, and the interactions found.
_MOST_COLUMNS, _MAX_ORDER, _MOST_EFFECTS = 24, 6, 16
_LEAST_SCORE = 2.5  # the search stops when no combination reaches this z-score
# The smoothing strengths to try, as pseudo-rows with zero residual, and the one used in z-scores.
_PRIOR_ROWS, _USUAL_PRIOR_ROWS = 4.0 ** np.arange(-0.5, 4), 4
# For z-scores, cells are hashed into this many slots, and outputs projected to this many at most.
_N_SLOTS, _MOST_DIRECTIONS = 65_521, 4


@dataclass(frozen=True)
class Combination:
    """An interaction found: its column indices, smoothing prior, and number of sampled cells."""

    columns: tuple[int, ...]
    prior: float
    n_cells: int


def ranks_of(values: np.ndarray) -> np.ndarray:
    """Replace integer `values` by their dense ranks: 0, 1, 2 and so on."""
    if np.ptp(values) > 4 * len(values):
        return np.unique(values, return_inverse=True)[1]
    places = (values - values.min()).astype(np.intp)  # counting avoids a sort
    return np.asarray((np.cumsum(np.bincount(places) > 0) - 1)[places])


def _cell_indices(*columns: np.ndarray) -> np.ndarray:
    """Return a dense cell index for each row's combination of the given columns of ranks."""
    cells, *others = columns
    for other in others:
        cells = ranks_of(cells * (other.max() + 1) + other)
    return cells


def _sums(cells: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each row, the sums of `values` over all the rows in its cell."""
    return np.stack([np.bincount(cells, column) for column in values.T], axis=1)[cells]


class Search:
    """A greedy search for interactions, each on the residuals that the earlier ones leave.

    A row's effect is always estimated from other groups, so a combination that merely identifies a
    group gains nothing.

    Parameters
    ----------
    columns
        The dense ranks of each factor's values.
    gradients, curvatures
        The loss's weighted derivatives, of shape (n_rows, n_scores) and (n_rows,).
    """

    def __init__(
        self,
        columns: Sequence[np.ndarray],
        gradients: np.ndarray,
        curvatures: np.ndarray,
        groups: np.ndarray,
    ) -> None:
        n_scores = gradients.shape[1]
        if n_scores > _MOST_DIRECTIONS:
            rng = np.random.default_rng(0)
            gradients = gradients @ orthonormal(rng, n_scores, _MOST_DIRECTIONS)
        self._columns, self._curvatures = columns, curvatures
        self._sizes = [int(column.max()) + 1 for column in columns]
        self._gradients = np.asfortranarray(gradients.copy())
        self._squares = np.square(gradients).sum(axis=1)
        self._groups = np.unique(groups, return_inverse=True)[1]

    def found(self) -> Iterator[Combination]:
        """Yield interactions by repeatedly taking the best column or pair and extending it."""
        repeat = (j for j, size in enumerate(self._sizes) if 1 < size <= len(self._groups) / 3)
        scores: dict[tuple[int, ...], float] = {(j,): self._score(self._columns[j]) for j in repeat}
        usable = sorted(j for (j,) in sorted(scores, key=scores.__getitem__)[-_MOST_COLUMNS:])
        for i, j in combinations(usable, 2):
            scores[i, j] = self._score(self._subdivide(self._columns[i], j))
        taken = set[tuple[int, ...]]()
        while scores and len(taken) < _MOST_EFFECTS:
            best = max(scores, key=scores.__getitem__)
            if scores.pop(best) < _LEAST_SCORE:
                return
            # Earlier effects mostly lower the scores, so only the best candidate needs rescoring.
            score = self._score(self._cells(best))
            if score < max([_LEAST_SCORE, *scores.values()]):
                scores[best] = score
                continue
            grown = self._extend(best, score, usable)
            if grown not in taken:
                taken.add(grown)
                yield self.added(grown)
                scores[best] = score

    def added(self, columns: tuple[int, ...]) -> Combination:
        """Choose the smoothing for `columns`, and subtract their effect from the residuals."""
        cells, g, h = self._cells(columns), self._gradients, self._curvatures
        rows = np.column_stack([np.ones(len(h)), h, g])
        others = _sums(cells, rows) - _sums(_cell_indices(cells, self._groups), rows)
        pulls = -others[:, 2:] * (others[:, :1] >= FEWEST_ROWS)
        trials = []
        for prior in _PRIOR_ROWS * h.mean():
            effects = pulls / (others[:, 1:2] + prior)
            slope, curvature = -np.vdot(g, effects), h @ np.square(effects).sum(axis=1)
            step = max(0, slope) / curvature if curvature else 0
            trials.append((slope * step, prior, step * effects))
        _, prior, effects = max(trials, key=lambda trial: trial[:2])
        g += h[:, None] * effects
        self._squares = np.square(g).sum(axis=1)
        return Combination(columns, float(prior), int(cells.max()) + 1)

    def _extend(self, columns: tuple[int, ...], score: float, usable: list[int]) -> tuple[int, ...]:
        while len(columns) < min(_MAX_ORDER, len(usable)):
            others = [j for j in usable if j not in columns]
            cells = self._cells(columns)
            longer, j = max((self._score(self._subdivide(cells, j)), j) for j in others)
            if longer <= score:
                break
            columns, score = tuple(sorted([*columns, j])), longer
        return columns

    def _cells(self, columns: tuple[int, ...]) -> np.ndarray:
        return _cell_indices(*(self._columns[j] for j in columns))

    def _subdivide(self, cells: np.ndarray, column: int) -> np.ndarray:
        """Return hashed cell indices after subdividing `cells` by one more column."""
        slots = cells * self._sizes[column] + self._columns[column]
        return np.asarray(slots if slots.max() < _N_SLOTS else slots % _N_SLOTS)

    def _score(self, cells: np.ndarray) -> float:
        """Return a z-score for how much residuals of different groups agree within `cells`."""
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
