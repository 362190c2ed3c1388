"""Hidden layers that pass their input on, so that the readout has all that a linear one has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delm.fitting.forecast import Work
from delm.fitting.recipe import Job, Outline, Recipe, Trained, Trainer
from delm.fitting.scaling import input_scaling, scaling_works
from delm.fitting.training_data import TrainingData
from delm.layers import Ramps
from delm.methods.random_layer import Identity, RandomLayer

USUAL_UNITS = 1000
# Beside the cost of an extractor, more units are cheap.
_UNITS_OVER_FEATURES = 6000
# With fewer inputs, the skip connections count among the usual units. With more, they are extra.
_FEW_INPUTS = 128
# Random units add little to so many inputs.
_MOST_SKIP_CONNECTIONS = 4096


@dataclass(frozen=True)
class Scaling(Trainer):
    """No hidden layer: the readout takes the scaled input."""

    is_linear = True

    @property
    def can_be_monotone(self) -> bool:
        return True

    def depends_on_rows(self, recipe: Recipe) -> bool:
        return recipe.standardize

    def outline(self, job: Job) -> Outline:
        return Outline(job.width, 1)

    def works(self, job: Job) -> list[Work]:
        return scaling_works(job)

    def train(self, job: Job, data: TrainingData) -> Trained:
        scaling = input_scaling(job, data, None, compresses=False)
        return Trained([scaling]) if scaling else Identity().train(job, data)


@dataclass(frozen=True)
class SkipLayer(Trainer):
    """A hidden layer of ReLU units, and of skip connections as in Pao's RVFL network."""

    random: RandomLayer

    def for_job(self, job: Job) -> Sequence[Trainer]:
        is_usual = (self.random.activation, self.random.weights) == ("relu", "auto")
        return [self if is_usual else self.random]

    def _rest(self, job: Job) -> RandomLayer | Scaling:
        """Give the trainer of the scaling, and of the units beside the skip connections."""
        if job.width - job.n_extracted > _MOST_SKIP_CONNECTIONS:
            return Scaling()
        n_units = _UNITS_OVER_FEATURES if job.recipe.is_extracted else self.random.n_units
        return replace(self.random, n_units=n_units - job.width * (job.width < _FEW_INPUTS))

    def depends_on_rows(self, recipe: Recipe) -> bool:
        return self.random.depends_on_rows(recipe)

    def outline(self, job: Job) -> Outline:
        if isinstance(rest := self._rest(job), Scaling):
            return rest.outline(job)
        return Outline.dense(job.width, job.width + rest.n_units)

    def works(self, job: Job) -> list[Work]:
        return self._rest(job).works(job)

    def train(self, job: Job, data: TrainingData) -> Trained:
        trained: Any = (rest := self._rest(job)).train(job, data)
        if isinstance(rest, Scaling):
            return Trained(trained.chains)
        *scaling, units = trained.chains[0]
        unbounded = np.full(job.width, np.inf)
        rectifiers = np.zeros(rest.n_units), np.full(rest.n_units, np.inf)
        low, high = (units.low, units.high) if isinstance(units, Ramps) else rectifiers
        arrays = (
            np.hstack([np.eye(job.width), units.weights]),
            np.r_[np.zeros(job.width), units.bias],
            np.r_[-unbounded, low],
            np.r_[unbounded, high],
        )
        layer = Ramps(*(array.astype(job.dtype) for array in arrays))
        return Trained([(*scaling, layer)])
