"""The rows of a fit, as its survey divided and measured them, on their way through the layers."""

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

SAMPLE_ROWS = 4096
_TILE_VALUES = 2**18


def tiles(rows: Dataset, n_rows: int | None = None) -> Iterator[Block]:
    """Take the first rows of a dataset in memory through its steps, on the driver."""
    block, steps = read_whole(rows)[:n_rows], driver_device().put(rows.steps)
    widest = max([rows.source.width, *(layer.widest for layer in rows.layers)])
    for tile in slices(len(block), max(128, _TILE_VALUES // widest)):
        yield prepare(block[tile], steps)


def computed(rows: Dataset, n_rows: int | None = None) -> Block:
    """Give the first rows of a dataset in memory, after its steps."""
    return Block.concatenate([tile.on(HOST) for tile in tiles(rows, n_rows)])


def targets_of(rows: Dataset) -> Block:
    """Give the encoded y, the weights and the groups of a dataset in memory, with no X."""
    block = prepare(read_whole(rows), tuple(s for s in rows.steps if not isinstance(s, Layer)))
    return replace(block, X=block.X[:, :0])


def _keep_raw(block: Block) -> Block:
    return replace(block, raw=block.X)


def with_raw(rows: Dataset) -> Dataset:
    """Keep each encoded row beside its X, since target means replace the codes of categories."""
    changes = [i for i, step in enumerate(rows.steps) if isinstance(step, Layer | Codes)]
    first = min(changes, default=len(rows.steps))
    return replace(rows, steps=(*rows.steps[:first], _keep_raw, *rows.steps[first:]))


@dataclass(frozen=True)
class Fold:
    """One split into training and validation rows.

    Attributes
    ----------
    train, sample
        All the training rows, and those of them that are in the driver's memory.
    validation
        Held-out rows in the driver's memory, with their groups.
    held_out
        All the rows that `train` lacks, or None if the validation rows were given apart.
    is_latest
        Whether the validation rows are the latest by `order_by`.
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
    """Rows ready to train on. Their y is encoded for `targets`.

    Attributes
    ----------
    sampled
        A uniform sample in the driver's memory, in random order.
    folds
        The cross-validation folds, if any step needs them.
    columns
        Statistics of X as the user gave it.
    n_distinct
        The rows that are independent: exact copies count once.
    weighted_share
        The share of the rows whose weight is not zero.
    held_out
        The rows that `train` lacks, which the readout also learns from in the end.
    preprocessing
        The layers between the user's X and that of `train`.
    is_grouped
        Whether the folds hold out whole groups or stretches.
    is_table
        Whether the user's columns are those of a table, as opposed to pixels.
    offsetting
        The step that took any offsets out of y and the weights.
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
        assert self.targets is not None
        return self.targets

    @cached_property
    def sample(self) -> Block:
        """Some thousand of the rows, after every step so far."""
        return computed(self.sampled, SAMPLE_ROWS)

    @property
    def sample_targets(self) -> Block:
        """The same rows without X, which spares computing the layers."""
        return targets_of(self.sampled)[:SAMPLE_ROWS]

    @property
    def validation(self) -> Dataset | None:
        """The validation rows of the first fold."""
        return self.folds[0].validation if self.folds else None

    @property
    def telling_folds(self) -> tuple[Fold, ...]:
        """The folds whose rows are like new ones. Under `order_by`, only the latest rows are."""
        return self.folds[:1] if self.folds[0].is_latest else self.folds

    @property
    def input_width(self) -> int:
        return self.sampled.source.width

    @property
    def mean_row_weight(self) -> float:
        return self.columns.weight / self.n_rows

    @property
    def penalty_unit(self) -> float:
        """What the layers' penalties are multiplied by, so that small weights are not swamped."""
        return min(1.0, self.mean_row_weight)

    @property
    def dimension(self) -> int:
        """How many ways the rows of `train` can vary: layers widen them, but add no freedom."""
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
        """Use only these folds, and train on the training rows of the first."""
        if not folds:
            return self
        return replace(self, train=folds[0].train, held_out=folds[0].held_out, folds=tuple(folds))

    def from_memory(self) -> Self:
        """Train on the first fold's sample, if that has all its rows.

        Minibatches then depend neither on the rows' order, nor on whether copies came as weights.
        """
        if not self.folds or self.sampled.n_rows < self.n_distinct:
            return self
        return replace(
            self, train=self.folds[0].sample, n_rows=self.sampled.n_rows, weighted_share=1
        )

    def read_from(self, cache: Dataset) -> Self:
        """Take the training rows from their cache."""
        folds = (replace(f, train=cache) if f.train == self.train else f for f in self.folds)
        return replace(self, train=cache, folds=tuple(folds))

    def shuffled(
        self, engine: Engine, seed: int, encoding: Chain = (), dtype: np.dtype | None = None
    ) -> Shuffled:
        """Give the training rows in random order. None is read yet."""
        target_bytes = self.targets.row_bytes if self.targets else 0
        n_all = ceil(self.train.n_rows * self.weighted_share)
        return Shuffled(
            engine, self.train, encoding, target_bytes, self.mean_row_weight, n_all, seed, dtype
        )

    def preprocessed(self, layers: Chain) -> Self:
        return replace(self.then(*layers), preprocessing=self.preprocessing + layers)

    def augmented(self, augmentation: Augmentation) -> Self:
        """Add altered copies of the rows that are trained on. Validation rows stay as they are."""
        augment = augmentation.applied_to
        folds = (
            replace(f, train=augment(f.train), held_out=f.held_out and augment(f.held_out))
            for f in self.folds
        )
        return replace(self, train=augment(self.train), folds=tuple(folds))
