"""Assign the groups of a sample to cross-validation folds."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np

from delm.data.dataset import Block
from delm.fitting.grouping import InStretches
from delm.fitting.labels import Label, factorised

# A fit uses as many folds as it takes to validate on this many rows. With folds of a fifth, small
# data is therefore validated on every row, and from 15,000 rows one fold is enough.
_VALIDATION_ROWS = 3000
# Ordered rows are held out in stretches of about this many rows, within limits on their number.
_STRETCH_ROWS, _FEWEST_STRETCHES, _MOST_STRETCHES = 16, 10, 250


@dataclass(frozen=True, eq=False)
class HeldOut:
    """A fold's held-out rows: those in the sorted `groups`, unless their label is in `spared`."""

    groups: np.ndarray
    spared: tuple[Label, ...] = ()

    def has(self, block: Block) -> np.ndarray:
        """Return a mask of the rows of `block` that are held out."""
        places = self.groups.searchsorted(block.groups).clip(max=len(self.groups) - 1)
        is_held = self.groups[places] == block.groups
        return np.asarray(is_held & ~np.isin(block.y, self.spared) if self.spared else is_held)

    def only(self, block: Block) -> Block:
        """Keep only the held-out rows of `block`."""
        return block.where(self.has(block))

    def without(self, block: Block) -> Block:
        """Drop the held-out rows from `block`."""
        return block.where(~self.has(block))


def count_folds(n_sampled: int, n_rows: float, fraction: float) -> int:
    """Return how many folds to use. One is enough if the sample is a small part of the data."""
    if n_rows > 3 * n_sampled:
        return 1
    return max(1, min(ceil(_VALIDATION_ROWS / (fraction * n_sampled)), int(1 / fraction + 1e-9)))


def stretches_of(sample: Block, n_rows: int, overlap: int) -> InStretches:
    """Cut the sample's times or row positions into contiguous ranges with equal numbers of rows."""
    count = n_rows // max(_STRETCH_ROWS, 8 * overlap)
    count = min(max(count, _FEWEST_STRETCHES), _MOST_STRETCHES)
    ordered = np.sort(sample.groups)
    edges = np.unique(ordered[np.arange(1, count) * len(ordered) // count])
    return InStretches(edges[edges > ordered[0]] if edges[-1] > ordered[0] else ordered[-1:])


def latest_fold(sample: Block, fraction: float) -> list[HeldOut]:
    """Return a fold that holds out about the latest `fraction` of the rows, if one is usable."""
    groups, sizes = np.unique(sample.groups, return_counts=True)
    shares_from = np.cumsum(sizes[::-1])[::-1] / len(sample)
    first = 1 + int(np.abs(shares_from[1:] - fraction).argmin())
    return list(_usable(sample, _class_codes(sample), [groups[first:]], fraction))


def stratified_folds(sample: Block, fraction: float) -> Iterator[HeldOut]:
    """Yield stratified folds of whole groups, each with about `fraction` of every class."""
    groups, owners, sizes = np.unique(sample.groups, return_inverse=True, return_counts=True)
    rng = np.random.default_rng(0)  # fixed, so that every seed is evaluated on the same folds
    # Order the groups by a projection, because hashes would change with the units of X.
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
    """Project the rows on one fixed direction, after dividing each column by its range."""
    lowest, highest = X.min(axis=0).astype(np.float64), X.max(axis=0).astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        spans = np.where(highest > lowest, highest - lowest, np.inf)
        direction = np.sqrt(np.arange(X.shape[1]) + np.pi) / spans
        return np.einsum("ij,j->i", X, direction, dtype=np.float64, casting="same_kind")


def _class_codes(sample: Block) -> np.ndarray | None:
    is_labelled = sample.y is not None and sample.y.ndim == 1
    return factorised(sample.y) if is_labelled else None


def _strata(codes: np.ndarray | None, owners: np.ndarray, n_groups: int) -> np.ndarray:
    """Return each group's class index, or −1 if the group has several classes or y has none."""
    strata = np.full(n_groups, -1)
    if codes is not None:
        strata[owners] = codes
        strata[owners[strata[owners] != codes]] = -1
    return strata


def _usable(
    sample: Block, codes: np.ndarray | None, folds: list[np.ndarray], fraction: float
) -> Iterator[HeldOut]:
    """Yield each fold that splits the sample. A class mostly inside a fold is not held out."""
    for groups in folds:
        is_held, spared = HeldOut(groups).has(sample), set[Label]()
        if codes is not None:
            shares = np.bincount(codes, is_held) / np.bincount(codes)
            is_spared = shares[codes] > (1 + fraction) / 2
            is_held, spared = is_held & ~is_spared, set(sample.y[is_spared].tolist())
        if 0 < is_held.sum() < len(sample):
            yield HeldOut(groups, tuple(sorted(spared)))
