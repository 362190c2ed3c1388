"""Running a fitted network on new rows: its activations, predictions and scores."""

import reprlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from delm.data.batch import Batch
from delm.data.dataset import Block, Dataset, prepare
from delm.data.inputs import Task, is_lazy, require_weight
from delm.data.intake import Intake
from delm.engine.mapping import RowMap, map_rows
from delm.engine.pairing import is_dask_frame, warn_if_unordered
from delm.engine.passes import Engine, Reduction, State
from delm.evaluation.scores import Accuracy, Residuals, r2_and_rmse
from delm.fitting.opening import fitted_task, open_batch, weighted
from delm.fitting.recipe import Recipe
from delm.fitting.sampling import Sample, with_keys
from delm.fitting.survey import with_numbers
from delm.fitting.targets import ClassTargets, LabelSets, OnlyKnown, RealTargets, Targets
from delm.fitting.weighting import by_class
from delm.maths.calibration import Calibration
from delm.model import Network

_MOST_CALIBRATION_ROWS = 100_000


def mapped(intake: Intake, X: Any, function: RowMap) -> Any:
    warn_if_unordered(X)
    return map_rows(intake.open(X), function)


def framed(
    X: Any, activations: Callable[[Any], Any], names: np.ndarray, dtype: str, library: str
) -> Any:
    """Give `activations(X)` as a data frame of that library, with the index of X if it has one."""
    import pandas as pd

    if is_dask_frame(X) and library == "pandas":
        meta = pd.DataFrame(np.empty((0, len(names)), dtype), columns=names)
        return X.map_partitions(
            partial(framed, activations=activations, names=names, dtype=dtype, library=library),
            meta=meta,
        )
    if is_lazy(H := activations(X)):
        if library != "pandas":
            raise ValueError(
                f"Lazy features cannot be a {library} frame. Use set_output(transform='pandas'), "
                "which gives a Dask data frame, or compute X first."
            )
        import dask.dataframe as dd

        return dd.from_dask_array(H, columns=list(names))
    if library == "polars":
        import polars

        return polars.DataFrame(H, schema=list(names), orient="row")
    return pd.DataFrame(H, X.index if isinstance(X, pd.DataFrame) else None, names, copy=False)


@dataclass(frozen=True)
class Scorer:
    """Compares a network's outputs with labelled rows, in one streaming pass for each call."""

    recipe: Recipe
    network: Network
    classes: Any

    @property
    def task(self) -> Task:
        return fitted_task(self.recipe, self.network)

    @property
    def targets(self) -> Targets:
        if self.task == "regression":
            return RealTargets.unscaled(self.network.readout.shape[1])
        return (
            LabelSets(len(self.classes))
            if self.task == "multilabel"
            else ClassTargets(self.classes)
        )

    def only_known(self, rows: Dataset) -> Dataset:
        if self.task == "classification":
            return rows.then(OnlyKnown(self.classes, "Correct it, or leave such rows out."))
        return with_numbers(rows, self.task)

    def reduce(self, batch: Batch, score: Reduction[State]) -> State:
        with Engine(self.recipe.verbose) as engine:
            rows = with_numbers(open_batch(engine, self.network, self.task, batch), self.task)
            return engine.reduce(
                rows.then(*self.network.layers(), self.network.readout), score, "Scoring"
            )

    def metrics(self, batch: Batch) -> dict[str, float]:
        if self.task == "regression":
            return r2_and_rmse(self.reduce(batch, Residuals(self.targets.width)))
        if (tally := self.reduce(batch, Accuracy(self.targets))).unknown_labels:
            warnings.warn(
                "y holds labels that the model never saw, which count as errors: "
                f"{reprlib.repr(sorted(tally.unknown_labels))}.",
                stacklevel=3,
            )
        return {"accuracy": tally.accuracy()}

    def sample(self, batch: Batch, size: int) -> Block:
        """Draw some of the rows, with the network's outputs as their X."""
        with Engine(self.recipe.verbose) as engine:
            rows = open_batch(engine, self.network, self.task, batch)
            rows = rows.then(*by_class(weighted(engine, self.recipe, rows, self.task)))
            rows = self.only_known(rows).then(
                with_keys, *self.network.layers(), self.network.readout
            )
            size = min(size, rows.n_rows)
            what = f"Sampling {size:,} rows of {self.targets.width:,} outputs"
            engine.require(128 * size * self.targets.width, what, "Pass fewer rows.")
            sample = engine.reduce(rows, Sample(size), "Predicting")
        require_weight(bool(sample))
        return sample.rows()

    def calibration(self, batch: Batch) -> Calibration:
        block = prepare(self.sample(batch, _MOST_CALIBRATION_ROWS), (targets := self.targets,))
        return targets.calibration(replace(block, X=targets.of_outputs(block.X)))
