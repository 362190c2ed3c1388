"""What goes into one `fit`, and what comes out."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from delm.engine.dataset import Dataset
from delm.engine.passes import Engine
from delm.layers import Chain, Readout
from delm.training.preprocessing import check_whitening_fits, preprocess
from delm.training.random_layer import rows_to_sample
from delm.training.survey import HoldOut, Task, TrainingData, survey


@dataclass(frozen=True)
class Network:
    """A fitted model.

    Attributes
    ----------
    preprocessing
        The layers ahead of the first hidden layer.
    hidden
        One chain per hidden layer: its scaling, then its units.
    readout, decoder
        From the last hidden layer to the targets, and back to the input, if the model has them.
    input_shape, target_shape
        One row of X, and of y, as they were at `fit`.
    dtype
        The precision of `transform`'s output.
    seed
        What `random_state` came to.
    """

    preprocessing: Chain
    hidden: list[Chain]
    readout: Readout | None
    decoder: Chain
    input_shape: tuple[int, ...]
    target_shape: tuple[int, ...]
    dtype: str
    seed: int


@dataclass(frozen=True)
class Job:
    """One call of `fit`, with its input opened but not yet read. A warm start has `previous`."""

    model: BaseEstimator
    previous: Network | None
    engine: Engine
    rows: Dataset
    validation: Dataset | None
    task: Task
    n_targets: int
    dtype: np.dtype
    seed: int

    def survey(self, hold_out: HoldOut | None = None) -> TrainingData:
        """The first pass, and any preprocessing."""
        model = self.model
        if model.whiten:
            check_whitening_fits(self.engine, self.rows.width)
        data = survey(
            self.engine,
            self.rows,
            self.task,
            n_targets=self.n_targets if self.task == "regression" else 0,
            measure_columns=model.standardize and not (model.normalize_rows or model.whiten),
            hold_out=hold_out,
            validation=self.validation,
            sample_rows=rows_to_sample(
                getattr(model, "weights", ""), model.standardize, self.rows.width
            ),
        )
        if self.previous is not None:
            chain = self.previous.preprocessing
            return replace(data.then(*chain), preprocessing=chain)
        return preprocess(self.engine, data, model.normalize_rows, model.whiten, self.dtype)


@dataclass(frozen=True)
class Fitted:
    """What training found. `attributes` become the estimator's."""

    preprocessing: Chain
    hidden: list[Chain]
    attributes: dict[str, Any]
    readout: Readout | None = None
    decoder: Chain = ()

    def reporting(self, **attributes: Any) -> Self:
        return replace(self, attributes=self.attributes | attributes)
