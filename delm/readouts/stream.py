"""The state of online learning: the moments of all the rows so far, in the units of y."""

import copy
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.data.inputs import Task, read_whole
from delm.engine.passes import Engine
from delm.fitting.labels import check_classes, class_codes, distinct_labels
from delm.fitting.recipe import Job
from delm.fitting.reductions import moments_of
from delm.fitting.sampling import LowestKeys, max_sample_rows, with_keys
from delm.fitting.survey import Profile, Survey, with_numeric_y
from delm.fitting.targets import ClassTargets, LabelSets, RealTargets, Targets
from delm.fitting.training_data import TrainingData
from delm.fitting.weighting import ByAge
from delm.input_types import Json
from delm.layers import Chain, apply
from delm.maths.devices import HOST
from delm.maths.moments import ColumnStatistics, Moments
from delm.maths.symmetric import Cholesky

# Batches this small are buffered, as adding one row costs as much memory traffic as hundreds.
SMALL_BATCH = 256
_CALIBRATION_ROWS = 2000  # the size of the sample that is kept in memory for recalibration
_FLOAT64 = np.dtype(np.float64)
_LARGEST_VALUE = 1e140  # sums of the squares of larger values could overflow
_LAST_KEY = np.uint64(2**64 - 1)
# A sum that a removal shrinks to this fraction of itself has lost half its digits.
_CANCELLED = 1e-8


@dataclass
class Stream:
    """The moments (means, HᵀH and HᵀT) of the rows seen so far, with a sample of those rows.

    Every change is validated before it is made, so an error leaves the stream unchanged.

    Attributes
    ----------
    count
        The effective number of rows in the moments, after any forgetting factor.
    n_changes
        The total number of rows ever added or removed.
    sample
        Rows for calibration: chosen by hash or, with a forgetting factor, the latest.
    increments
        The updates to HᵀH since the last solve. Each (decay, U) made it decay·HᵀH + UᵀU. None after
        a change that is too large for a recursive update.
    """

    task: Task
    sums: Moments
    classes: np.ndarray | None
    sample: LowestKeys
    count: float = 0.0
    n_changes: int = 0
    rows_fade: bool = False
    increments: list[tuple[float, np.ndarray]] | None = None
    _waiting: list[tuple[float, Block]] = field(default_factory=list)

    @classmethod
    def empty(cls, task: Task, n_inputs: int, n_units: int, n_targets: int) -> Self:
        sums = Moments(n_units, 0 if task == "classification" else n_targets)
        return cls(task, sums, None, _new_sample(n_inputs))

    @classmethod
    def after_fit(cls, job: Job, data: TrainingData, moments: Moments) -> Self:
        targets, moments = data.labelled, moments.to(HOST)
        if isinstance(targets, RealTargets):
            moments = moments.rescaled(targets.scale, targets.mean)
        classes = targets.classes if isinstance(targets, ClassTargets) else None
        stream = cls(job.task, moments, classes, _new_sample(data.input_width))
        # Keep only rows that neither target encoding nor supervised layers have learned from.
        unseen = data.held_out and data.validation if job.recipe.uses_labels else data.sampled
        rows = read_whole(unseen) if unseen and not (job.codes or job.validation) else None
        ageing = ByAge(job.recipe.forgetting_factor, job.rows.n_rows)
        stream._record_rows(rows and Block(rows.X, rows.y, rows.weights), data.n_rows, ageing)
        return stream

    @classmethod
    def of_rows(
        cls, engine: Engine, rows: Dataset, layers: Chain, task: Task, n_targets: int, ageing: ByAge
    ) -> tuple[Self, ColumnStatistics]:
        """Build a stream from `rows` in two passes. Also return the statistics of X's columns."""
        stream = cls.empty(task, rows.width, layers[-1].shape[1], n_targets)
        found = stream.check(engine, rows)
        if found.n_rows:
            stream.declare(found.classes[0] if found.classes else None)
            rows = with_numeric_y(rows, task).then(stream.targets)
            stream.sums = moments_of(engine, rows, layers, stream.targets, "Adding rows").to(HOST)
            _require_moderate(np.sqrt(stream.sums.hh.diagonal()), np.sqrt(stream.sums.tt))
            stream._record_rows(found.sample.rows(), found.n_rows, ageing)
        return stream, found.features

    def check(self, engine: Engine, rows: Dataset) -> Profile:
        """Survey `rows` in one pass, and raise an error if they could not be added."""
        n_targets = 0 if self.task == "classification" else len(self.sums.tt)
        survey = Survey(rows.width, self.task, n_targets, True, self.sample.size)
        found = engine.reduce(with_numeric_y(rows, self.task), survey, "Surveying")
        self.all_classes(found.classes[0] if found.classes else None)
        return found

    @property
    def targets(self) -> Targets:
        width = len(self.sums.tt)
        if self.task == "classification":
            return ClassTargets(np.array([]) if self.classes is None else self.classes)
        return LabelSets(width) if self.task == "multilabel" else RealTargets.unscaled(width)

    @property
    def moments(self) -> Moments:
        """The up-to-date moments. Reading this property adds any buffered rows to `sums`."""
        if self._waiting:
            decay, blocks = 1.0, []
            for factor, block in reversed(self._waiting):
                blocks.append(replace(block, weights=block.weights * decay))
                decay *= factor
            rows, self._waiting = Block.concatenate(blocks), []
            if decay != 1:
                self.sums.decay(decay)
            if len(rows):
                targets = self.targets
                self.sums.add(rows.X, targets.matrix(targets(rows).y, _FLOAT64), rows.weights)
            if self.increments is not None:
                self.increments.append((decay, rows.X))
                if sum(len(U) for _, U in self.increments) > max(1, len(self.sums.ht) // 16):
                    self.increments = None
        return self.sums

    def all_classes(self, labels: np.ndarray | None) -> np.ndarray | None:
        """Return the union of the known classes and `labels`, without changing the stream."""
        if labels is None or self.task != "classification":
            return self.classes
        if self.classes is not None:
            labels = labels[class_codes(self.classes, labels) < 0]
            if not len(labels):
                return self.classes
            labels = np.concatenate([self.classes, labels])
        classes = distinct_labels(labels)
        check_classes(classes.tolist())
        return classes

    def declare(self, labels: np.ndarray | None) -> None:
        """Add any new `labels` to the classes, with a column of the moments for each."""
        self._set_classes(self.all_classes(labels))

    def _set_classes(self, classes: np.ndarray | None) -> None:
        if classes is self.classes or classes is None:
            return
        if self.classes is None:
            self.sums = Moments(len(self.sums.ht), len(classes))
        else:
            self.moments.rearrange_targets(class_codes(self.classes, classes))
        self.classes, self.increments = classes, None

    def add_block(self, rows: Block, layers: Chain, ageing: ByAge) -> None:
        """Buffer a small block of rows, whose weights already include the `ageing` factors."""
        rows = replace(rows, y=rows.y.copy(), weights=rows.weights_or_ones().copy())
        with np.errstate(over="ignore", invalid="ignore"):
            H, roots = apply(layers, rows.X), np.sqrt(rows.weights)[:, None]
            _require_moderate(H * roots, *([rows.y * roots] if rows.y.ndim == 2 else []))
        self.declare(rows.y if len(rows) else None)
        decay = ageing.factor**ageing.n_rows
        self._fade_counts(decay)
        self._record_rows(rows, len(rows), ageing)
        self._waiting.append((decay, replace(rows, X=H)))
        if sum(len(block) + 1 for _, block in self._waiting) > 2 * SMALL_BATCH:
            _ = self.moments

    def fade(self, decay: float) -> None:
        """Multiply the weight of every row so far by `decay`."""
        if decay != 1:
            self.moments.decay(decay)
            self._fade_counts(decay)
            self.increments = None

    def merge(self, other: Self) -> None:
        """Add the rows of `other` to this stream, leaving `other` unchanged."""
        self.declare(other.classes)
        self.moments.merge(self._aligned(other))
        if other.sample:
            rows = other.sample.rows()
            self.sample.add(self._as_latest(rows[::-1]) if other.rows_fade else rows)
        self.count += other.count
        self.n_changes += max(other.n_changes, 1)
        self.increments = None

    def remove(self, other: Self) -> None:
        """Subtract the rows of `other`. Raise an error if they cannot all have been added."""
        if not other.count:
            return
        before, rest = self.moments, self._without(other)
        sample = copy.deepcopy(self.sample)
        sample.remove(other.sample)
        self.sums, self.sample, self.increments = rest, sample, None
        self.count = max(self.count - other.count, 1) if rest.weight else 0
        self.n_changes += other.n_changes
        if self.classes is not None and rest.weight:
            had, has = before.t_mean * before.weight, rest.t_mean * rest.weight
            self._set_classes(self.classes[(had == 0) | (has > 1e-9 * had)])

    def _without(self, other: Self) -> Moments:
        never_added = ValueError(
            "These rows are not all in the model, or not with these targets and weights. "
            "Pass them exactly as they were when it learned them, and only once."
        )
        if self.all_classes(other.classes) is not self.classes:
            raise never_added
        before, gone = self.moments, self._aligned(other)
        left = before.weight - gone.weight
        if left <= 1e-12 * before.weight:
            if left < -1e-12 * before.weight or not np.allclose(before.h_mean, gone.h_mean):
                raise never_added
            return Moments(*before.ht.shape)
        rest = copy.deepcopy(before)
        rest.remove(gone)
        trace = before.hh.diagonal().sum() + 1e-12 * before.weight * before.h_mean @ before.h_mean
        try:
            Cholesky(rest.hh, 1e-11 * trace * before.weight / left + 1e-300)
        except np.linalg.LinAlgError:
            raise never_added from None
        if self.task != "regression" and rest.t_mean.min() < -1e-9:
            raise never_added
        is_lost = rest.hh.diagonal().sum() < _CANCELLED * before.hh.diagonal().sum()
        is_lost |= self.task == "regression" and (rest.tt < 1e-13 * before.tt).any()
        if is_lost and self.count - other.count > 1:
            raise ValueError(
                "These rows are so much larger than the others that subtracting them would leave "
                "mostly rounding. Fit again without them."
            )
        return rest

    def _aligned(self, other: Self) -> Moments:
        """Return `other`'s moments, with the target columns arranged as this stream's classes."""
        if not other.count:
            return Moments(*self.sums.ht.shape)
        moments = copy.copy(other.moments)
        if self.classes is not None and other.classes is not None:
            moments.rearrange_targets(class_codes(other.classes, self.classes))
        return moments

    def _fade_counts(self, decay: float) -> None:
        if decay != 1:
            self.count *= decay
            self.sample.decay(decay)

    def _record_rows(self, sample: Block | None, n_rows: int, ageing: ByAge) -> None:
        """Count `n_rows` new rows, and offer the rows of `sample` to the calibration sample."""
        self.rows_fade = ageing.factor < 1
        if sample and self.rows_fade:
            self.sample.add(self._as_latest(sample))
        elif sample:
            self.sample.add(sample if sample.keys is not None else with_keys(sample))
        self.count += min(n_rows, ageing.total)
        self.n_changes += max(n_rows, 1)

    def _as_latest(self, rows: Block) -> Block:
        places = np.arange(self.n_changes, self.n_changes + len(rows), dtype=np.uint64)
        return replace(rows, keys=_LAST_KEY - places)

    def stored(self) -> Json:
        """Return the state to save. The sample is left out, because it holds the user's rows."""
        return {
            "task": self.task,
            "sums": self.moments.stored(),
            "classes": self.classes,
            "count": self.count,
            "n_changes": self.n_changes,
        }

    @classmethod
    def restored(cls, stored: Json, n_inputs: int) -> Self:
        sums = Moments.restored(stored["sums"])
        rebuilt: Json = {"sums": sums, "sample": _new_sample(n_inputs)}
        if "sample" in stored:
            rebuilt["sample"].add(Block(**stored["sample"]))
        return cls(**stored | rebuilt)


def _new_sample(n_inputs: int) -> LowestKeys:
    return LowestKeys(max_sample_rows(n_inputs, _CALIBRATION_ROWS))


def _require_moderate(*arrays: np.ndarray) -> None:
    if not all((np.abs(array) < _LARGEST_VALUE).all() for array in arrays):
        raise OverflowError(
            "The batch holds values so large that their squares would overflow. Check X, y and "
            "sample_weight. The model is as it was."
        )
