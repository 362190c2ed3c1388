"""MLMO-ELM's hidden layers: a stack of MO-ELMAEs."""

from dataclasses import dataclass

import numpy as np

from delm.engine.passes import Engine
from delm.layers import Chain, Dense
from delm.training.moelm import History, LayerSettings, TrainedLayer, train_layer
from delm.training.reductions import Measure
from delm.training.scaling import centring, standardizer
from delm.training.survey import TrainingData


@dataclass
class MOELMTrainer:
    """Trains one layer of a stack, and keeps its report in `result`."""

    engine: Engine
    settings: LayerSettings
    standardize: bool
    dtype: np.dtype
    previous: tuple[Chain, History] | None = None

    def __call__(self, data: TrainingData) -> Chain:
        start = None
        if self.previous is None:
            scaling = self._scaling(data)
        else:
            chain, history = self.previous
            assert isinstance(chain[-1], Dense)
            scaling, start = chain[:-1], TrainedLayer(chain[-1], history, 0, False)
        self.result = train_layer(
            self.engine, data.then(*scaling), self.settings, self.dtype, start
        )
        return (*scaling, self.result.layer)

    def _scaling(self, data: TrainingData) -> Chain:
        if not self.standardize:
            return ()
        if self.settings.depth == 0:
            return (standardizer(data.columns, 1, data.train.dtype, self.dtype),)
        return (
            centring(
                self.engine.reduce(data.train, Measure(data.train.width), None), 1, self.dtype
            ),
        )
