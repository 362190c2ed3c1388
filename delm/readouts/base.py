"""The ridge readout's settings, its problem and solution, and the interface of its solvers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from delm.data.dataset import Dataset
from delm.engine.passes import Engine
from delm.fitting.forecast import Work
from delm.fitting.targets import Targets
from delm.fitting.training_data import TrainingData
from delm.fitting.validation import summed_losses
from delm.layers import Chain, Readout
from delm.losses import Loss, SquaredError
from delm.maths.alpha import Curve, ValidationError
from delm.maths.ridge import RidgeSystem
from delm.readouts.penalty import Penalty


@dataclass(frozen=True)
class RidgeSettings:
    """The user's settings for the ridge readout.

    `untuned_alpha` replaces a tuned alpha if supervised layers have left no rows to validate on.
    """

    penalty: Penalty
    solver: str = "auto"
    loss: Loss | None = SquaredError()  # noqa: RUF009
    keeps_moments: bool = False
    chooses_width: bool = False
    tol: float = 1e-4
    untuned_alpha: float = 1.0

    @property
    def reweights(self) -> bool:
        """Whether the loss needs iteratively reweighted least squares, and not a single solve."""
        return self.loss not in (None, SquaredError())

    @property
    def tunes(self) -> bool:
        return self.chooses_width or not self.penalty.is_fixed

    @property
    def needs_moments(self) -> bool:
        return self.keeps_moments or self.chooses_width or not self.penalty.is_plain_ridge

    @property
    def needs_float64(self) -> bool:
        """Whether to solve in float64, as float32 rounding could not be detected and corrected."""
        return self.penalty.may_be_zero or self.keeps_moments or not self.penalty.is_plain_ridge


@dataclass(frozen=True)
class Problem:
    """The sizes of a readout problem. `fan_in` and `row_flops` describe the last hidden layer."""

    settings: RidgeSettings
    n_rows: int
    n_units: int
    n_targets: int
    fan_in: int
    row_flops: int
    n_folds: int = 0

    @property
    def n_solves(self) -> int:
        """The number of matrix factorisations in a fit. Leave-one-out costs about one."""
        return 1 + max(1, self.n_folds) * (3 if self.settings.tunes else 1)

    @property
    def side_bytes(self) -> int:
        """The memory for layer weights and trial coefficients, besides the solver's matrix."""
        settings = self.settings
        each = 1200 if settings.chooses_width else 32 if settings.penalty.is_fixed else 200
        return self.n_units * (16 * self.fan_in + each * self.n_targets)


@dataclass(frozen=True)
class Solution:
    """A solved readout, with the linear system and the tuning curves that produced it.

    Attributes
    ----------
    hidden
        The last hidden layer's chain, which the solver may have narrowed or converted to float64.
    by_fold
        The readout fitted to each fold's training rows alone.
    """

    hidden: Chain
    system: RidgeSystem
    coef: np.ndarray
    alpha: float
    solver: str
    alpha_curve: Curve | None = None
    width_curve: Curve | None = None
    by_fold: Sequence[Readout] = ()

    @property
    def intercept(self) -> np.ndarray:
        return self.system.intercept(self.coef)

    @property
    def readout(self) -> Readout:
        return Readout(self.coef, self.intercept)

    def moved_to(self, coef: np.ndarray, intercept: np.ndarray) -> "Solution":
        """Return a copy with these coefficients. The shared `system` is changed to match."""
        self.system.t_mean = intercept + self.system.h_mean @ coef
        return replace(self, coef=coef)


@dataclass(frozen=True)
class Solver(ABC):
    """A method of solving one ridge `problem`, which also reports its limits and its cost."""

    name: ClassVar[str]  # as in `solver=` and `solver_`
    problem: Problem

    def unsupported_reason(self) -> str | None:
        """Return the reason why this solver does not support the settings, or None if it does."""
        if self.problem.settings.needs_moments:
            return (
                "does not form the moments that keep_moments, l1_ratio and an automatic width need"
            )
        return None

    @abstractmethod
    def effort(self) -> float:
        """Estimate the flops per row. `solver="auto"` picks the solver with the fewest."""

    @abstractmethod
    def check(self, engine: Engine, rows: Dataset) -> None:
        """Raise `MemoryError` if the solve would not fit in the driver's or the workers' memory."""

    @abstractmethod
    def works(self) -> list[Work]:
        """List the solver's passes over the data, for the cost forecast."""

    @abstractmethod
    def solve(self, engine: Engine, data: TrainingData, hidden: Chain) -> Solution:
        """Tune alpha and fit the readout. Raise `LostPrecision` if float32 is too inaccurate."""


def validation_error(
    folds: Sequence[Dataset], targets: Targets, readouts: Sequence[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """Return the validation loss of k candidate readouts, pooled over the folds."""
    pairs = zip(folds, readouts, strict=True)
    sums, weights = zip(*(summed_losses(rows, *own, targets) for rows, own in pairs), strict=True)
    return np.asarray(np.nan_to_num(sum(sums), nan=np.inf).min(axis=1) / sum(weights))


def error_on_folds(data: TrainingData, hidden: Chain) -> ValidationError | None:
    """Return a function that evaluates candidate readouts on the folds, or None without folds."""
    folds = [fold.validation.then(*hidden) for fold in data.folds]
    return partial(validation_error, folds, data.labelled) if folds else None
