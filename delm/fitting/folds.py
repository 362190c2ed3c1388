"""Dealing the groups of a sample into cross-validation folds."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from delm.data.dataset import Block
from delm.fitting.grouping import InStretches
from delm.fitting.labels import factorised

# A fit uses as many folds as it takes to validate on this many rows.
_VALIDATION_ROWS = 3000
# Times and places are cut into stretches of about this many rows, within these counts.
_STRETCH_ROWS, _FEWEST_STRETCHES, _MOST_STRETCHES = 16, 10, 250


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The rows of some `groups`, which are sorted, except for those with a `spared` label."""

    groups: np.ndarray
    spared: tuple[Any, ...] = ()

    def has(self, block: Block) -> np.ndarray:
        places = self.groups.searchsorted(block.groups).clip(max=len(self.groups) - 1)
        is_held = self.groups[places] == block.groups
        return np.asarray(is_held & ~np.isin(block.y, self.spared) if self.spared else is_held)

    def only(self, block: Block) -> Block:
        """As a step, keep the held-out rows."""
        return block.where(self.has(block))

    def without(self, block: Block) -> Block:
        """As a step, drop the held-out rows."""
        return block.where(~self.has(block))


def count_folds(n_sampled: int, n_rows: float, fraction: float) -> int:
    """Give the number of folds to use. One serves if the sample is a small part of the rows."""
    if n_rows > 3 * n_sampled:
        return 1
    return max(1, min(ceil(_VALIDATION_ROWS / (fraction * n_sampled)), int(1 / fraction + 1e-9)))


def stretches_of(sample: Block, n_rows: int, overlap: int) -> InStretches:
    """Cut the sample's times or places into stretches that hold equally many rows."""
    count = n_rows // max(_STRETCH_ROWS, 8 * overlap)
    count = min(max(count, _FEWEST_STRETCHES), _MOST_STRETCHES)
    ordered = np.sort(sample.groups)
    edges = np.unique(ordered[np.arange(1, count) * len(ordered) // count])
    return InStretches(edges[edges > ordered[0]] if edges[-1] > ordered[0] else ordered[-1:])


def latest_fold(sample: Block, fraction: float) -> list[HeldOut]:
    """Hold out about that share of the rows, from the last stretch backwards."""
    groups, sizes = np.unique(sample.groups, return_counts=True)
    shares_from = np.cumsum(sizes[::-1])[::-1] / len(sample)
    first = 1 + int(np.abs(shares_from[1:] - fraction).argmin())
    return list(_usable(sample, _class_codes(sample), [groups[first:]], fraction))


def dealt_folds(sample: Block, fraction: float) -> Iterator[HeldOut]:
    """Deal the groups in a fixed random order, each fold about that share of every class."""
    groups, owners, sizes = np.unique(sample.groups, return_inverse=True, return_counts=True)
    rng = np.random.default_rng(0)  # so that models with other seeds are judged on the same folds
    # Hashes would change with the units of X, but the order along a scaled direction does not.
    order = np.argsort(np.bincount(owners, _projections(sample.X)) / sizes, kind="stable")
    order = order[rng.permutation(len(groups))]
    codes = _class_codes(sample)
    strata, offsets = _strata(codes, owners, len(groups))[order], 1 - rng.random(len(groups))
    numbers = np.empty(len(groups), int)
    by_stratum = np.argsort(strata, kind="stable")
    for turns in np.split(by_stratum, 1 + np.flatnonzero(np.diff(strata[by_stratum]))):
        own = sizes[order[turns]]
        shares = (np.cumsum(own) - offsets[turns[0]] * own) / own.sum()
        numbers[order[turns]] = shares / fraction
    return _usable(sample, codes, [groups[numbers == k] for k in np.unique(numbers)], fraction)


def _projections(X: np.ndarray) -> np.ndarray:
    """Project rows on one direction, after scaling each column to its range."""
    lowest, highest = X.min(axis=0).astype(np.float64), X.max(axis=0).astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        spans = np.where(highest > lowest, highest - lowest, np.inf)
        direction = np.sqrt(np.arange(X.shape[1]) + np.pi) / spans
        return np.einsum("ij,j->i", X, direction, dtype=np.float64, casting="same_kind")


def _class_codes(sample: Block) -> np.ndarray | None:
    is_labelled = sample.y is not None and sample.y.ndim == 1
    return factorised(sample.y) if is_labelled else None


def _strata(codes: np.ndarray | None, owners: np.ndarray, n_groups: int) -> np.ndarray:
    """Give each group's class, or −1 if it has several or there are none."""
    strata = np.full(n_groups, -1)
    if codes is not None:
        strata[owners] = codes
        strata[owners[strata[owners] != codes]] = -1
    return strata


def _usable(
    sample: Block, codes: np.ndarray | None, folds: list[np.ndarray], fraction: float
) -> Iterator[HeldOut]:
    """Spare each class that a fold would hide most of, and drop folds that hold no or all rows."""
    for groups in folds:
        is_held, spared = HeldOut(groups).has(sample), set[Any]()
        if codes is not None:
            shares = np.bincount(codes, is_held) / np.bincount(codes)
            is_spared = shares[codes] > (1 + fraction) / 2
            is_held, spared = is_held & ~is_spared, set(sample.y[is_spared].tolist())
        if 0 < is_held.sum() < len(sample):
            yield HeldOut(groups, tuple(sorted(spared)))
