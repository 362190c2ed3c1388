"""MLMO-ELM's hidden layers: a stack of MO-ELMAEs."""

import warnings
from dataclasses import dataclass, field

import numpy as np

from delm.engine.passes import Engine
from delm.layers import Chain, Dense
from delm.training.descent import History, LayerSettings
from delm.training.moelm import TrainedLayer, train_layer
from delm.training.scaling import input_scaling
from delm.training.survey import TrainingData


@dataclass
class MOELMTrainer:
    """Trains one layer of a stack, and keeps its report."""

    engine: Engine
    settings: LayerSettings
    standardize: bool
    dtype: np.dtype
    previous: tuple[Chain, History] | None = None
    history: History = field(init=False)
    n_rounds: int = field(init=False)
    still_improving: bool = field(init=False)

    def __call__(self, data: TrainingData) -> Chain:
        if self.settings.depth == 0 and data.columns.weight < 0.05 * data.n_effective:
            warnings.warn(
                f"sample_weight sums to only {data.columns.weight:.3g}, so encoder_alpha and "
                "label_alpha may swamp the data. Scale it to a mean of 1.",
                stacklevel=2,
            )
        scaling: Chain = ()
        start = None
        if self.previous is not None:
            chain, history = self.previous
            assert isinstance(chain[-1], Dense)
            scaling, start = chain[:-1], TrainedLayer(chain[-1], history, 0, False)
        elif self.standardize:
            scaling = input_scaling(self.engine, data, self.settings.depth, self.dtype)
        result = train_layer(self.engine, data.then(*scaling), self.settings, self.dtype, start)
        self.history, self.n_rounds = result.history, result.n_rounds
        self.still_improving = result.still_improving
        return (*scaling, result.layer)
