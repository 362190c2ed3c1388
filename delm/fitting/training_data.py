"""The data that trainers receive: the training rows, an in-memory sample, and the folds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Any, Self

import numpy as np

from delm.data.dataset import Block, Dataset, Step, prepare
from delm.data.inputs import read_whole
from delm.engine.executors import driver_device
from delm.engine.passes import Engine
from delm.engine.shuffling import Shuffled
from delm.fitting.augmentation import Augmentation
from delm.fitting.categories import Codes
from delm.fitting.targets import Targets
from delm.layers import Chain, Layer
from delm.maths.devices import HOST
from delm.maths.moments import ColumnStatistics
from delm.maths.workspace import slices

# Statistics such as the input scaling are learned from at most this many sampled rows.
SAMPLE_ROWS = 4096
_TILE_VALUES = 2**18  # the values in the widest layer's output that the driver computes at once


def tiles(rows: Dataset, n_rows: int | None = None) -> Iterator[Block]:
    """Apply an in-memory dataset's steps to its first `n_rows`, yielding one block at a time."""
    block, steps = read_whole(rows)[:n_rows], driver_device().put(rows.steps)
    widest = max([rows.source.width, *(layer.widest for layer in rows.layers)])
    for tile in slices(len(block), max(128, _TILE_VALUES // widest)):
        yield prepare(block[tile], steps)


def computed(rows: Dataset, n_rows: int | None = None) -> Block:
    """Apply an in-memory dataset's steps to its first `n_rows`, and return a single block."""
    return Block.concatenate([tile.on(HOST) for tile in tiles(rows, n_rows)])


def targets_only(rows: Dataset) -> Block:
    """Return an in-memory dataset's encoded y, weights and groups, without computing its X."""
    block = prepare(read_whole(rows), tuple(s for s in rows.steps if not isinstance(s, Layer)))
    return replace(block, X=block.X[:, :0])


def _keep_raw(block: Block) -> Block:
    return replace(block, raw=block.X)


def with_raw(rows: Dataset) -> Dataset:
    """Add a step that saves X in `Block.raw` before target encoding or any layer changes it."""
    changes = [i for i, step in enumerate(rows.steps) if isinstance(step, Layer | Codes)]
    first = min(changes, default=len(rows.steps))
    return replace(rows, steps=(*rows.steps[:first], _keep_raw, *rows.steps[first:]))


@dataclass(frozen=True)
class Fold:
    """One cross-validation split into training rows and validation rows.

    Attributes
    ----------
    train, sample
        All the fold's training rows, and the subset that is in the driver's memory.
    validation
        The held-out rows to score, with their groups. They are in the driver's memory.
    held_out
        All the rows that were removed from `train`, or None if the user passed `X_val`.
    is_latest
        Whether the validation rows are the latest rows by `order_by`.
    """

    train: Dataset
    sample: Dataset
    validation: Dataset
    held_out: Dataset | None
    is_latest: bool = False

    def then(self, *steps: Step) -> Self:
        return replace(
            self,
            train=self.train.then(*steps),
            sample=self.sample.then(*steps),
            validation=self.validation.then(*steps),
            held_out=self.held_out and self.held_out.then(*steps),
        )


@dataclass(frozen=True)
class TrainingData:
    """The rows of a fit after the survey, with y encoded as `targets` describes.

    Attributes
    ----------
    sampled
        A uniform sample of the rows, in random order, in the driver's memory.
    folds
        The cross-validation folds. Empty if no step needs validation rows.
    columns
        The statistics of X's columns before any preprocessing.
    n_distinct
        The estimated number of independent rows: exact duplicates count once.
    weighted_share
        The fraction of the rows whose weight is not zero.
    held_out
        The rows removed from `train` for validation. The final readout is fitted on them too.
    preprocessing
        The layers that have been applied to the user's X to give the X of `train`.
    is_grouped
        Whether the folds hold out whole groups, or contiguous ranges of time or of rows.
    is_table
        Whether X is tabular data, as opposed to pixels or the samples of a signal.
    offsetting
        The step that absorbed any offset or exposure into y and the weights.
    """

    train: Dataset
    sampled: Dataset
    folds: tuple[Fold, ...]
    targets: Targets | None
    columns: ColumnStatistics
    n_rows: int
    n_distinct: float
    weighted_share: float
    is_partial: bool
    held_out: Dataset | None = None
    preprocessing: Chain = ()
    is_grouped: bool = False
    is_table: bool = False
    offsetting: Any = None

    @property
    def labelled(self) -> Targets:
        """`targets`, for callers that know that the fit has a y."""
        assert self.targets is not None
        return self.targets

    @cached_property
    def sample(self) -> Block:
        """The first `SAMPLE_ROWS` sampled rows, after all the steps added so far."""
        return computed(self.sampled, SAMPLE_ROWS)

    @property
    def sample_targets(self) -> Block:
        """The y and weights of `sample`, without the cost of computing the layers."""
        return targets_only(self.sampled)[:SAMPLE_ROWS]

    @property
    def validation(self) -> Dataset | None:
        """The validation rows of the first fold."""
        return self.folds[0].validation if self.folds else None

    @property
    def evaluation_folds(self) -> tuple[Fold, ...]:
        """The folds that represent future data: with `order_by` the latest, otherwise all."""
        return self.folds[:1] if self.folds[0].is_latest else self.folds

    @property
    def input_width(self) -> int:
        return self.sampled.source.width

    @property
    def mean_row_weight(self) -> float:
        return self.columns.weight / self.n_rows

    @property
    def penalty_scale(self) -> float:
        """The factor for the hidden layers' penalties, so that they do not swamp small weights."""
        return min(1.0, self.mean_row_weight)

    @property
    def dimension(self) -> int:
        """An upper bound on the inputs' intrinsic dimension, which wider layers cannot raise."""
        return min(self.input_width, self.train.width)

    def then(self, *steps: Step) -> Self:
        return replace(
            self,
            train=self.train.then(*steps),
            sampled=self.sampled.then(*steps),
            folds=tuple(fold.then(*steps) for fold in self.folds),
            held_out=self.held_out and self.held_out.then(*steps),
        )

    def on(self, folds: Sequence[Fold]) -> Self:
        """Return the data restricted to `folds`, with the first fold's training rows as `train`."""
        if not folds:
            return self
        return replace(self, train=folds[0].train, held_out=folds[0].held_out, folds=tuple(folds))

    def from_memory(self) -> Self:
        """Use the first fold's in-memory sample as `train`, if the sample holds every row.

        Minibatches then depend neither on the row order nor on whether duplicates were given as
        repeated rows or as weights.
        """
        if not self.folds or self.sampled.n_rows < self.n_distinct:
            return self
        return replace(
            self, train=self.folds[0].sample, n_rows=self.sampled.n_rows, weighted_share=1
        )

    def read_from(self, cache: Dataset) -> Self:
        """Return the data with `train` replaced by `cache`, a cached copy of the same rows."""
        folds = (replace(f, train=cache) if f.train == self.train else f for f in self.folds)
        return replace(self, train=cache, folds=tuple(folds))

    def shuffled(
        self, engine: Engine, seed: int, encoding: Chain = (), dtype: np.dtype | None = None
    ) -> Shuffled:
        """Return a lazily shuffled view of the training rows, from which to draw minibatches."""
        target_bytes = self.targets.row_bytes if self.targets else 0
        n_all = ceil(self.train.n_rows * self.weighted_share)
        return Shuffled(
            engine, self.train, encoding, target_bytes, self.mean_row_weight, n_all, seed, dtype
        )

    def preprocessed(self, layers: Chain) -> Self:
        return replace(self.then(*layers), preprocessing=self.preprocessing + layers)

    def augmented(self, augmentation: Augmentation) -> Self:
        """Add augmented copies of the training rows, but not of the validation rows."""
        augment = augmentation.applied_to
        folds = (
            replace(f, train=augment(f.train), held_out=f.held_out and augment(f.held_out))
            for f in self.folds
        )
        return replace(self, train=augment(self.train), folds=tuple(folds))
