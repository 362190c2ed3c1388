"""Hidden layers that pass their input on to the readout, so it can fit any linear model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delm.fitting.forecast import Work
from delm.fitting.recipe import Job, Outline, Recipe, Trainer
from delm.fitting.results import Trained
from delm.fitting.scaling import input_scaling, scaling_works
from delm.fitting.training_data import TrainingData
from delm.layers import Ramps
from delm.methods.random_layer import Identity, RandomLayer

USUAL_UNITS = 1000
# Compared with the cost of running an extractor, more units are cheap.
_UNITS_OVER_FEATURES = 6000
# With fewer inputs, the skip connections count among the usual units. With more, they are extra.
_FEW_INPUTS = 128
# With more inputs than this, random units add little, so the readout gets only the inputs.
_MOST_SKIP_CONNECTIONS = 4096


@dataclass(frozen=True)
class Scaling(Trainer):
    """A trainer that only standardises the input, so that the model is linear."""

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
    """Trains a layer of random ReLUs plus skip connections, as in Pao's RVFL network."""

    random: RandomLayer

    def for_job(self, job: Job) -> Sequence[Trainer]:
        is_usual = (self.random.activation, self.random.weights) == ("relu", "auto")
        return [self if is_usual else self.random]

    def _inner_trainer(self, job: Job) -> RandomLayer | Scaling:
        """Return the step that draws the random units. Very wide input gets none, only scaling."""
        if job.width - job.n_extracted > _MOST_SKIP_CONNECTIONS:
            return Scaling()
        n_units = _UNITS_OVER_FEATURES if job.recipe.is_extracted else self.random.n_units
        return replace(self.random, n_units=n_units - job.width * (job.width < _FEW_INPUTS))

    def depends_on_rows(self, recipe: Recipe) -> bool:
        return self.random.depends_on_rows(recipe)

    def outline(self, job: Job) -> Outline:
        inner = self._inner_trainer(job)
        if isinstance(inner, Scaling):
            return inner.outline(job)
        return Outline.dense(job.width, job.width + inner.n_units)

    def works(self, job: Job) -> list[Work]:
        return self._inner_trainer(job).works(job)

    def train(self, job: Job, data: TrainingData) -> Trained:
        inner = self._inner_trainer(job)
        trained: Any = inner.train(job, data)
        if isinstance(inner, Scaling):
            return trained
        *scaling, units = trained.chains[0]
        unbounded = np.full(job.width, np.inf)
        relu_bounds = np.zeros(inner.n_units), np.full(inner.n_units, np.inf)
        low, high = (units.low, units.high) if isinstance(units, Ramps) else relu_bounds
        arrays = (
            np.hstack([np.eye(job.width), units.weights]),
            np.r_[np.zeros(job.width), units.bias],
            np.r_[-unbounded, low],
            np.r_[unbounded, high],
        )
        layer = Ramps(*(array.astype(job.dtype) for array in arrays))
        return Trained([(*scaling, layer)])
