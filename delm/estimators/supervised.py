"""Classifiers and regressors: any hidden layers, under a ridge readout."""

import reprlib
import warnings
from collections.abc import Sequence
from dataclasses import field
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.validation import check_is_fitted

from delm.engine.inputs import as_labels, as_targets, numeric_targets, open_rows
from delm.engine.mapping import RowMap, map_rows
from delm.engine.passes import Engine, Reduction, State
from delm.estimators.base import Estimator
from delm.estimators.job import Fitted, Job
from delm.estimators.parameters import (
    AUTO,
    FRACTION,
    NOT_NEGATIVE,
    parameter,
    with_parameters,
)
from delm.layers import Readout
from delm.training.readout import check_readout_fits, fit_readout, hold_out_for_alpha
from delm.training.scores import Accuracy, Residuals, as_scores, as_winners, r2_and_rmse
from delm.training.stack import Trainer, trained_stack
from delm.training.survey import HoldOut, Task, TrainingData
from delm.training.targets import ClassTargets


@with_parameters
class Supervised(Estimator):
    alpha: float | str = parameter(AUTO, NOT_NEGATIVE, default="auto")
    solver: str = parameter(StrOptions({"auto", "direct", "dual"}), default="auto")
    validation_fraction: float = parameter(FRACTION, default=0.1)

    alpha_: float = field(init=False)
    solver_: str = field(init=False)

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, X_val: Any = None, y_val: Any = None
    ) -> Self:
        """Train the model, streaming the rows on Dask's threads or on the current cluster.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
            NumPy, zarr, Dask or SciPy sparse, or a data frame of numbers. Images are flattened.
        y : array of shape (n_rows,), or (n_rows, n_targets) for a regressor
        sample_weight : array of shape (n_rows,), optional
            A weight of 2 counts a row twice.
        X_val, y_val : arrays, optional
            Rows for choosing `alpha` and stopping early, which are never trained on. By default
            some rows of X serve, and then rejoin the final ridge.

        Returns
        -------
        self
        """
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        return self._fit(X, y, sample_weight, X_val, y_val)

    def _survey(self, job: Job, sizes: list[int], hold_out: HoldOut | None = None) -> TrainingData:
        """Refuses, before any work, a readout that memory cannot hold."""
        shape = ([job.rows.width, *sizes][-2], sizes[-1])
        check_readout_fits(job.engine, job.rows, shape, job.n_targets, self.solver, self.alpha)
        return job.survey(hold_out or hold_out_for_alpha(self.alpha, self.validation_fraction))

    def _train_stack(
        self,
        job: Job,
        data: TrainingData,
        trainers: Sequence[Trainer],
        alpha: float | str,
        iterates: bool = False,
    ) -> Fitted:
        with trained_stack(job.engine, data, trainers, iterates) as (chains, last_input):
            fit = fit_readout(job.engine, last_input, chains[-1], alpha, self.solver)
        attributes: dict[str, Any] = {"alpha_": fit.alpha, "solver_": fit.solver}
        if isinstance(data.targets, ClassTargets):
            attributes["classes_"] = data.targets.classes
        return Fitted(data.preprocessing, [*chains[:-1], fit.hidden], attributes, fit.readout)

    @property
    def _readout(self) -> Readout:
        check_is_fitted(self)
        assert self._network.readout is not None
        return self._network.readout

    def _outputs(self, X: Any, finish: Any) -> Any:
        return map_rows(self._checked(X), RowMap((*self._layers(), self._readout), finish))

    def _reduce_outputs(
        self, X: Any, y: Any, sample_weight: Any, reduction: Reduction[State], *steps: Any
    ) -> State:
        with Engine(self.verbose) as engine:
            rows = open_rows(X, y, sample_weight, engine.column)
            return engine.reduce(
                rows.then(*steps, *self._layers(), self._readout), reduction, "Scoring"
            )


class Classifier(ClassifierMixin, Supervised):
    classes_: np.ndarray

    def _task(self, y: Any) -> Task:
        return "classification"

    @property
    def coef_(self) -> np.ndarray:
        return self._readout.weights.T

    @property
    def intercept_(self) -> np.ndarray:
        return self._readout.intercept

    def decision_function(self, X: Any) -> Any:
        """Score each class: about 1 for the row's own, and −1 for the others.

        Parameters
        ----------
        X : array of shape (n_rows, ...)

        Returns
        -------
        scores : array of shape (n_rows, n_classes), or (n_rows,) for the second of two classes
            A lazy Dask array for zarr or Dask input, and a NumPy array otherwise.
        """
        return self._outputs(X, partial(as_scores, flat=self._readout.shape[1] == 1))

    def predict(self, X: Any) -> Any:
        """Predict each row's label.

        Parameters
        ----------
        X : array of shape (n_rows, ...)

        Returns
        -------
        labels : array of shape (n_rows,)
            A lazy Dask array for zarr or Dask input, and a NumPy array otherwise.
        """
        check_is_fitted(self)
        return self._outputs(X, partial(as_winners, classes=self.classes_))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy in one streaming pass.

        Labels that the model never saw count as errors, and are named in a warning.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        y : array of shape (n_rows,)
        sample_weight : array of shape (n_rows,), optional

        Returns
        -------
        accuracy : float
        """
        return self._metrics(X, y, sample_weight)["accuracy"]

    def _metrics(self, X: Any, y: Any, sample_weight: Any = None) -> dict[str, float]:
        X, y = self._checked(X), as_labels(y)
        tally = self._reduce_outputs(X, y, sample_weight, Accuracy(self.classes_))
        if tally.unknown_labels:
            warnings.warn(
                "y holds labels that the model never saw, which count as errors: "
                f"{reprlib.repr(sorted(tally.unknown_labels))}.",
                stacklevel=3,
            )
        return {"accuracy": tally.accuracy()}


class Regressor(MultiOutputMixin, RegressorMixin, Supervised):
    def _task(self, y: Any) -> Task:
        return "regression"

    @property
    def coef_(self) -> np.ndarray:
        weights = self._readout.weights
        return weights.T if self._network.target_shape else weights[:, 0]

    @property
    def intercept_(self) -> np.ndarray | float:
        intercept = self._readout.intercept
        return intercept if self._network.target_shape else intercept[0]

    def predict(self, X: Any) -> Any:
        """Predict each row's targets.

        Parameters
        ----------
        X : array of shape (n_rows, ...)

        Returns
        -------
        y : float64 array of shape (n_rows,) or (n_rows, n_targets), as y was at `fit`
            A lazy Dask array for zarr or Dask input, and a NumPy array otherwise.
        """
        check_is_fitted(self)
        return self._outputs(X, partial(as_scores, flat=not self._network.target_shape))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute R², averaged over the targets, in one streaming pass.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        y : array of shape (n_rows,) or (n_rows, n_targets)
        sample_weight : array of shape (n_rows,), optional

        Returns
        -------
        r2 : float
        """
        return self._metrics(X, y, sample_weight)["r2"]

    def _metrics(self, X: Any, y: Any, sample_weight: Any = None) -> dict[str, float]:
        X, y = self._checked(X), as_targets(y)
        self._check_shape("y", y.shape[1:], self._network.target_shape)
        residuals = Residuals(self._readout.shape[1])
        return r2_and_rmse(self._reduce_outputs(X, y, sample_weight, residuals, numeric_targets))
