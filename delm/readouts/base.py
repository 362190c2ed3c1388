"""What a ridge readout is asked to be, and what each way of solving it must say of itself."""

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
    """What the readout is to be.

    Attributes
    ----------
    untuned_alpha
        It stands in for a tuned one, where only rows that trained the layers exist.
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
        """Whether the loss that was asked for takes a series of weighted least-squares problems."""
        return self.loss not in (None, SquaredError())

    @property
    def tunes(self) -> bool:
        return self.chooses_width or not self.penalty.is_fixed

    @property
    def needs_moments(self) -> bool:
        return self.keeps_moments or self.chooses_width or not self.penalty.is_plain_ridge

    @property
    def needs_float64(self) -> bool:
        """Whether float32's rounding could not be caught, and undone, within this fit."""
        return self.penalty.may_be_zero or self.keeps_moments or not self.penalty.is_plain_ridge


@dataclass(frozen=True)
class Problem:
    """The shape of a readout. `fan_in` and `row_flops` are those of computing one row of H."""

    settings: RidgeSettings
    n_rows: int
    n_units: int
    n_targets: int
    fan_in: int
    row_flops: int
    n_folds: int = 0

    @property
    def n_solves(self) -> int:
        """The factorisations that a fit takes. Leaving out each row costs about one."""
        return 1 + max(1, self.n_folds) * (3 if self.settings.tunes else 1)

    @property
    def side_bytes(self) -> int:
        """What any solver needs besides its matrix: the weights, and candidate coefficients."""
        settings = self.settings
        each = 1200 if settings.chooses_width else 32 if settings.penalty.is_fixed else 200
        return self.n_units * (16 * self.fan_in + each * self.n_targets)


@dataclass(frozen=True)
class Solution:
    """A solved readout.

    Attributes
    ----------
    hidden
        The chain that was given: narrower or in float64, if the fit made it so.
    by_fold
        The readout that each fold's training rows alone gave.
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
        """Give the solution with another readout. The system, which it shares, follows."""
        self.system.t_mean = intercept + self.system.h_mean @ coef
        return replace(self, coef=coef)


@dataclass(frozen=True)
class Solver(ABC):
    """One way from hidden rows to a readout, for one problem."""

    name: ClassVar[str]  # as in `solver=` and `solver_`
    problem: Problem

    def objection(self) -> str | None:
        """Say why it cannot do what the settings ask, if it cannot."""
        if self.problem.settings.needs_moments:
            return (
                "does not form the moments that keep_moments, l1_ratio and an automatic width need"
            )
        return None

    @abstractmethod
    def effort(self) -> float:
        """The arithmetic for each row, by which `solver="auto"` compares it with the others."""

    @abstractmethod
    def check(self, engine: Engine, rows: Dataset) -> None:
        """Raise `MemoryError` if the driver or the workers cannot hold it."""

    @abstractmethod
    def works(self) -> list[Work]:
        """List its passes."""

    @abstractmethod
    def solve(self, engine: Engine, data: TrainingData, hidden: Chain) -> Solution:
        """Tune and solve. Raises `LostPrecision` if float32's rounding would show."""


def validation_error(
    folds: Sequence[Dataset], targets: Targets, readouts: Sequence[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """Give the mean loss of k readouts for each fold, over the folds' validation features."""
    pairs = zip(folds, readouts, strict=True)
    sums, weights = zip(*(summed_losses(rows, *own, targets) for rows, own in pairs), strict=True)
    return np.asarray(np.nan_to_num(sum(sums), nan=np.inf).min(axis=1) / sum(weights))


def error_on_folds(data: TrainingData, hidden: Chain) -> ValidationError | None:
    folds = [fold.validation.then(*hidden) for fold in data.folds]
    return partial(validation_error, folds, data.labelled) if folds else None
