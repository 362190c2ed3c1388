"""The rows of a fit, as its survey divided and measured them, on their way through the layers."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Any, Self

import numpy as np

from delm.data.dataset import Block, Dataset, Step, prepare
from delm.engine.executors import driver_device
from delm.engine.passes import Engine
from delm.engine.shuffling import Shuffled
from delm.fitting.augmentation import Augmentation
from delm.fitting.targets import Targets
from delm.layers import Chain
from delm.maths.devices import HOST
from delm.maths.moments import ColumnStatistics


@dataclass(frozen=True)
class TrainingData:
    """Rows ready to train on.

    Attributes
    ----------
    train, held_out
        Their y is encoded for `targets`.
    rejoining
        `held_out`, if it was taken from the training rows and so belongs in the final ridge.
    columns
        Statistics of X as the user gave it, held-out rows included.
    weighted_share
        That of the rows whose weight is not zero.
    n_effective
        How many independent rows they amount to: repeats count for little.
    sample
        Some of the rows, if they were asked for. Like `probe`, it goes through every layer.
    reference
        A sample like that, from which a table's scaling and units are made.
    n_independent
        The same for cross-validation, in which a row's copies are one row unless new rows will
        repeat it too.
    probe
        Rows to calibrate on: none that a supervised layer learns from.
    unseen_sample
        The probe as the user gave it, if it is among the training rows.
    preprocessing
        The layers between the user's X and that of `train`.
    is_grouped
        Whether the held-out rows are whole groups, runs or the latest.
    is_table
        Whether the user's columns are those of a table, as opposed to pixels.
    """

    train: Dataset
    held_out: Dataset | None
    rejoining: Dataset | None
    targets: Targets | None
    columns: ColumnStatistics
    n_effective: float
    input_width: int
    n_rows: int
    weighted_share: float
    n_independent: float
    sample: Block | None
    reference: Block | None
    probe: Block | None
    probe_is_trained_on: bool
    unseen_sample: Block | None
    is_partial: bool
    preprocessing: Chain = ()
    is_grouped: bool = False
    is_table: bool = False

    @property
    def labelled(self) -> Targets:
        assert self.targets is not None
        return self.targets

    @property
    def probe_is_about_to_rejoin(self) -> bool:
        return self.rejoining is not None and not self.probe_is_trained_on

    @property
    def typical_weight(self) -> float:
        """The mean weight of an independent row, with its copies."""
        return self.columns.weight / min(self.n_independent, self.n_rows)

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

    def then(self, *layers: Step) -> Self:
        placed = driver_device().put(layers)
        samples: dict[str, Any] = {
            "sample": self.sample,
            "reference": self.reference,
            "probe": self.probe,
        }
        samples = {name: rows and prepare(rows, placed).on(HOST) for name, rows in samples.items()}
        held_out, rejoining = (
            rows and rows.then(*layers) for rows in (self.held_out, self.rejoining)
        )
        train = self.train.then(*layers)
        return replace(self, train=train, held_out=held_out, rejoining=rejoining, **samples)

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
        """Leaving a row out would leave its copies in, so the probe serves until it rejoins."""
        return replace(
            self,
            train=augmentation.applied_to(self.train),
            rejoining=self.rejoining and augmentation.applied_to(self.rejoining),
            probe=self.probe if self.held_out else None,
            probe_is_trained_on=False,
        )
