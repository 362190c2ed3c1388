"""Running a fitted network on new rows, to get its outputs or to compare them with targets."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from delm.compat import meta_of
from delm.data.batch import Batch
from delm.data.dataset import Block, Dataset, prepare
from delm.data.input_spec import InputSpec
from delm.data.inputs import Task, require_weight
from delm.data.kinds import (
    as_dask_column,
    is_dask_frame,
    is_dataset,
    is_lazy,
    is_pandas,
    lengths_of,
)
from delm.data.xarray_layout import Grid
from delm.data.xarray_rows import on_samples
from delm.engine.mapping import RowMap, map_rows
from delm.engine.pairing import needs_index_to_align, require_known_order
from delm.engine.passes import Engine, Reduction, State
from delm.evaluation.assignable import Assignable
from delm.evaluation.metrics import (
    ClassificationSums,
    ClassificationTotals,
    OwnLosses,
    RegressionTotals,
    Residuals,
)
from delm.fitting.labels import RejectUnknownLabels
from delm.fitting.opening import fitted_task, open_batch, weighted
from delm.fitting.recipe import Recipe
from delm.fitting.sampling import Sample, split_into_copies, with_keys
from delm.fitting.survey import with_numeric_y
from delm.fitting.targets import (
    ClassTargets,
    LabelSets,
    Logits,
    RealTargets,
    Targets,
    as_probabilities,
)
from delm.fitting.weighting import by_class
from delm.input_types import Data, Frame, Json
from delm.layers import Chain, LogitReadout, LogReadout, Readout
from delm.losses import Quantile, Tweedie
from delm.maths.calibration import DEFAULT_CALIBRATION_CURVE, Calibration, base_rate_offsets
from delm.maths.intervals import Bounds, interval_units
from delm.model import Network

if TYPE_CHECKING:
    import pandas as pd

_MOST_CALIBRATION_ROWS = 100_000
_EVALUATED_COVERAGE = 0.9


def mapped(
    network: Network, X: Any, function: RowMap, name: str = "prediction", axes: Json | None = None
) -> Any:
    """Apply `function` to the rows of X, and return the result in a form that suits X's type.

    xarray input gives a DataArray called `name`, whose further dimensions and their coordinates are
    `axes`. A Dask frame of unknown row order gives a series or frame with the same index. Any other
    input gives a NumPy array, or a Dask array if it is lazy.
    """
    input_spec, grid = network.input_spec, network.grid
    if is_dataset(X) and not grid and input_spec.names is not None:
        grid = Grid({column: {} for column in input_spec.names if column in X.data_vars})
    on_rows = partial(_on_rows, input_spec, function)
    if grid and (samples := grid.arranged(X)):
        if not samples.is_plain:
            return on_samples(samples, on_rows, function.empty(0), axes or {}, name)
        (X,) = samples.features
    if needs_index_to_align(X):
        on_part = partial(_with_index, input_spec, function, name, list((axes or {}).values()))
        return X.map_partitions(on_part, meta=on_part(meta_of(X)))
    rows = input_spec.open(require_known_order(X))
    if not is_dask_frame(X) or name == "features":  # a whole partition's features are too large
        return map_rows(rows, function)
    array: Any = map_rows(rows, function, lengths_of(X))
    return Assignable.of(array, X, on_rows)


def _with_index(
    input_spec: InputSpec, function: RowMap, name: str, labels: list[Any], rows: "pd.DataFrame"
) -> "pd.Series | pd.DataFrame":
    """Return one partition's outputs as a series or a data frame with the partition's index."""
    import pandas as pd

    values = _on_rows(input_spec, function, rows)
    if values.ndim == 1:
        return pd.Series(as_dask_column(values, labels[0] if labels else ()), rows.index, name=name)
    values = values.reshape(len(values), prod(values.shape[1:]))
    suffixes = labels[0] if len(labels) == 1 and labels[0] is not None else range(values.shape[1])
    return pd.DataFrame(values, rows.index, [f"{name}_{suffix}" for suffix in suffixes])


def _on_rows(input_spec: InputSpec, function: RowMap, rows: Data) -> np.ndarray:
    return function(input_spec.open(rows))


def output_frame(
    X: Any, activations: Callable[[Data], object], names: np.ndarray, dtype: str, library: str
) -> Frame:
    """Return `activations(X)` as a "pandas" or "polars" data frame, keeping X's index if any."""
    import pandas as pd

    if is_dask_frame(X) and library == "pandas":
        meta = pd.DataFrame(np.empty((0, len(names)), dtype), columns=names)
        return X.map_partitions(
            partial(
                output_frame, activations=activations, names=names, dtype=dtype, library=library
            ),
            meta=meta,
        )
    return as_frame_like(X, activations(X), names, library)


def as_frame_like(X: Any, H: Any, names: np.ndarray, library: str) -> Frame:
    """Return the array H as a "pandas" or "polars" data frame, with the index of a pandas X."""
    import pandas as pd

    if is_lazy(H):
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
    index = X.index if is_pandas(X) else None
    return pd.DataFrame(H, index, names, copy=False)


@dataclass(frozen=True)
class Scorer:
    """Compares a fitted network's outputs with labelled rows, for metrics and for calibration."""

    recipe: Recipe
    network: Network
    classes: Any

    @property
    def task(self) -> Task:
        return fitted_task(self.recipe, self.network)

    @property
    def targets(self) -> ClassTargets | LabelSets | RealTargets:
        if self.task == "regression":
            return RealTargets.unscaled(prod(self.network.target_shape))
        return (
            LabelSets(len(self.classes))
            if self.task == "multilabel"
            else ClassTargets(self.classes)
        )

    def only_known(self, rows: Dataset) -> Dataset:
        """Add a step that rejects unknown labels, or that converts targets to numbers."""
        if self.task == "classification":
            return rows.then(
                RejectUnknownLabels(self.classes, "Correct it, or leave such rows out.")
            )
        return with_numeric_y(rows, self.task)

    def layers(self, units: Iterable[int] = ()) -> Chain:
        """Return the layers from a row to its outputs, followed by the activations of `units`."""
        return self.network.predicting_layers(units)

    def point_layers(self, units: Iterable[int] = ()) -> Chain:
        """Return `layers(units)`, but of several quantiles keep only the one nearest the median."""
        if not (levels := self.network.levels):
            return self.layers(units)
        central = np.abs(np.subtract(levels, 0.5)).argmin()
        return *self.layers(), Readout(np.eye(len(levels))[:, [central]], np.zeros(1))

    def require_one_prediction(self, action: str) -> None:
        if self.network.levels:
            raise ValueError(
                f"{action} is for one quantile. Take two columns of predict as bounds."
            )

    @property
    def _readout_targets(self) -> Targets:
        """The target encoding that matches the readout's scores: `Logits` under the log loss."""
        plain: Any = self.targets
        return Logits.of(plain) if isinstance(self.network.readout, LogitReadout) else plain

    @property
    def curves(self) -> np.ndarray:
        """The parameters that map scores to probabilities: calibrated, or else the defaults."""
        if (calibration := self.network.calibration) is not None:
            return calibration["values"]
        return (
            self._readout_targets.usual_curve
            if isinstance(self._readout_targets, Logits)
            else DEFAULT_CALIBRATION_CURVE
        )[None]

    @property
    def probabilities(self) -> Callable[[np.ndarray], np.ndarray]:
        offsets = (self.network.calibration or {}).get("offsets", 0.0)  # type: ignore[call-overload]
        return partial(as_probabilities, curves=self.curves, targets=self.targets, offsets=offsets)

    def bounds(self, coverage: float) -> Bounds:
        """Return the function that maps outputs to prediction intervals of this coverage."""
        assert self.network.calibration is not None
        readout = self.network.readout
        lowest = 0 if isinstance(readout, LogReadout) else getattr(readout, "lowest", -np.inf)
        return Bounds.of(self.network.calibration, coverage, lowest)

    def reduce(self, batch: Batch, score: Reduction[State], layers: Chain | None = None) -> State:
        """Reduce the batch, with X replaced by the predictions or by the output of `layers`."""
        with Engine(self.recipe.verbose) as engine:
            rows = with_numeric_y(open_batch(engine, self.network, self.task, batch), self.task)
            return engine.reduce(rows.then(*layers or self.point_layers()), score, "Scoring")

    def evaluate(
        self, batch: Batch, uses_calibration: bool = False
    ) -> ClassificationTotals | RegressionTotals:
        """Evaluate the model in one pass, and return the totals that give its metrics.

        `uses_calibration` adds the metrics of probabilities or intervals. A classifier warns of
        unknown labels, and of classes that it never predicts.
        """
        targets, is_calibrated = self.targets, uses_calibration and self.network.calibration
        if isinstance(targets, RealTargets):
            bounds = None
            with suppress(ValueError):  # too few rows were calibrated on for this coverage
                bounds = self.bounds(_EVALUATED_COVERAGE) if is_calibrated else None
            layers = self.point_layers(bounds.units if bounds else ())
            return self.reduce(batch, Residuals(targets.width, bounds), layers)
        probabilities = self.probabilities if uses_calibration else None
        totals = self.reduce(batch, ClassificationSums(targets, probabilities))
        totals.warn()
        return totals

    def sample(self, batch: Batch, size: int, layers: Chain | None = None) -> Block:
        """Sample up to `size` rows, with X replaced by the predictions or by `layers`' output.

        Duplicates are merged into one weighted row, and are split again if all the rows repeat.
        """
        layers = self.point_layers() if layers is None else layers
        with Engine(self.recipe.verbose) as engine:
            rows = open_batch(engine, self.network, self.task, batch)
            rows = rows.then(*by_class(weighted(engine, self.recipe, rows, self.task)))
            rows = self.only_known(rows) if layers else with_numeric_y(rows, self.task)
            rows = rows.then(with_keys, *layers)
            size = min(size, rows.n_rows)
            what = f"Sampling {size:,} rows of {self.targets.width:,} outputs"
            engine.require(
                size * (128 * self.targets.width + 24 * rows.width), what, "Pass fewer rows."
            )
            sample = engine.reduce(rows, Sample(size), "Predicting")
        require_weight(bool(sample))
        found = sample.rows()
        return split_into_copies(found, found.weights.sum() / size)[0]

    def calibration(self, batch: Batch) -> Calibration:
        """Fit a calibration of the probabilities or the intervals on a sample of the batch."""
        self.require_one_prediction("calibrate")
        targets, (n_units, n_outputs) = self._readout_targets, self.network.readout.shape
        has_units = self.task == "regression" and not self.network.constraints
        units = interval_units(n_units, _MOST_CALIBRATION_ROWS * has_units)
        rows = prepare(self.sample(batch, _MOST_CALIBRATION_ROWS, self.layers(units)), (targets,))
        outputs, H = np.split(rows.X, [n_outputs], axis=1)
        found = targets.calibration(replace(rows, X=targets.of_outputs(outputs)), units, H)
        if self.recipe.class_weight is not None and self.task == "classification":
            plain = replace(self, recipe=replace(self.recipe, class_weight=None))
            rows = prepare(plain.sample(batch, _MOST_CALIBRATION_ROWS), (self.targets,))
            chances = as_probabilities(rows.X, found["values"], self.targets)
            truth = self.targets.matrix(rows.y, chances.dtype)
            found["offsets"] = base_rate_offsets(chances, truth, rows.weights)
        return found

    def own_losses(self, batch: Batch) -> dict[str, float]:
        """Return the mean deviance or pinball loss of the model and of the best constant.

        The result is empty if the model has another loss.
        """
        loss = self.recipe.loss
        if not isinstance(loss, Tweedie | Quantile):
            return {}
        rows = self.sample(batch, _MOST_CALIBRATION_ROWS)
        constant = loss.predictions(loss.best_constant(rows.y, rows.weights))
        means = self.reduce(batch, OwnLosses(loss, constant), layers=self.layers()).mean
        if self.network.offsets and isinstance(loss, Tweedie):
            means[1] = self._loss_of_constant_rate(batch, loss)
        return {"loss": float(means[0]), "baseline_loss": float(means[1])}

    def _loss_of_constant_rate(self, batch: Batch, loss: Tweedie) -> float:
        """Return the mean deviance of the best constant multiple of the exposure or offset."""
        readout = self.network.readout

        def layers_for(log_rate: np.ndarray) -> Chain:
            flat = readout.but(weights=0 * readout.weights, intercept=log_rate)
            network = replace(self.network, readout=flat, linear=None, added=())
            return replace(self, network=network).layers()

        zero = np.zeros_like(readout.intercept)
        rows = self.sample(batch, _MOST_CALIBRATION_ROWS, layers_for(zero))
        weights = rows.weights * rows.X[:, 0] ** (2 - loss.power)
        layers = layers_for(loss.best_constant(rows.y / rows.X, weights).astype(zero.dtype))
        return float(self.reduce(batch, OwnLosses(loss, zero + 1), layers=layers).mean[0])
