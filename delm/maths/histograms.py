"""A mergeable weighted histogram of bounded size, which does not depend on the rows' order."""

from typing import Self

import numpy as np

_FINEST_EXPONENT = -60


class Histogram:
    """Sums weights by distinct value, and by bin once there are more than `size` values.

    The bin width is the smallest power of two that leaves at most `size` non-empty bins. Empty bins
    cost nothing, so an outlier does not make the other bins coarser.
    """

    def __init__(self, size: int, n_columns: int = 1) -> None:
        self.size, self._exponent = size, _FINEST_EXPONENT
        self._parts = [(np.empty(0), np.empty((0, n_columns)))]

    def add(self, values: np.ndarray, weights: np.ndarray) -> None:
        """Add n values, with `weights` of shape (n, n_columns)."""
        self._parts.append((values, weights))
        if sum(len(values) for values, _ in self._parts) > 2 * self.size:
            self.bins()

    def merge(self, other: Self) -> None:
        self._exponent = max(self._exponent, other._exponent)
        for part in other._parts:
            self.add(*part)

    def bins(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending lower edges of the non-empty bins, and their summed weights."""
        edges, weights = map(np.concatenate, zip(*self._parts, strict=True))
        order = edges.argsort()
        edges, weights = edges[order], weights[order]
        while len(edges):
            edges = np.ldexp(np.floor(np.ldexp(edges, -self._exponent)), self._exponent)
            firsts = np.flatnonzero(np.diff(edges, prepend=-np.inf))
            edges, weights = edges[firsts], np.add.reduceat(weights, firsts)
            if len(edges) <= self.size:
                break
            # Bins no wider than the `size`-th widest gap would still be too many.
            gap = np.partition(np.diff(edges), -self.size)[-self.size]
            self._exponent = max(self._exponent + 1, int(np.log2(gap)) - 1)
        self._parts = [(edges, weights)]
        return edges, weights
