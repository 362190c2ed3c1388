"""Predicting and scoring, for any model that ends in a linear map."""

import reprlib
import warnings
from collections import Counter
from dataclasses import field, replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from delm.engine.dataset import Block, Dataset, prepare
from delm.engine.inputs import as_array, open_rows, require_weight
from delm.engine.mapping import RowMap, map_rows
from delm.engine.passes import Engine, Reduction, State
from delm.estimators.base import Estimator, as_y
from delm.estimators.parameters import with_parameters
from delm.layers import Readout
from delm.maths.calibration import USUAL_CURVE, Calibration, half_widths
from delm.training.sampling import Sample, with_keys
from delm.training.scores import (
    Accuracy,
    Confusions,
    Residuals,
    as_bound,
    as_label_sets,
    as_probabilities,
    as_scores,
    as_winners,
    r2_and_rmse,
)
from delm.training.survey import Task, with_numbers
from delm.training.targets import ClassTargets, LabelSets, OnlyKnown, RealTargets, Targets
from delm.training.weighting import by_class

_MOST_CALIBRATION_ROWS = 100_000
_UNCALIBRATED = (
    "This model has no calibration: it had no rows that its layers did not learn from, or it was "
    "pruned, or an earlier delm saved it. Call calibrate(X, y) with rows that it has not seen."
)


class Predictor(Estimator):
    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, X_val: Any = None, y_val: Any = None
    ) -> Self:
        """Train the model afresh, streaming the rows on Dask's threads or on the current cluster.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
            NumPy, zarr, Dask or SciPy sparse, or a pandas or Dask data frame. Images are flattened.
        y : array of shape (n_rows,) or (n_rows, n_targets)
            A classifier takes several columns of 0 and 1 as multilabel targets.
        sample_weight : array of shape (n_rows,), optional
            A weight of 2 counts a row twice.
        X_val, y_val : arrays, optional
            Rows for tuning, stopping early and calibrating, which are never trained on. By default
            some rows of X serve, and then rejoin the final ridge.

        Returns
        -------
        self
        """
        self._require_targets(y)
        return self._fit(X, y, sample_weight, X_val, y_val)

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Calibrate `predict_proba` or `predict_interval` anew, in one pass.

        Parameters
        ----------
        X, y : arrays
            Rows that the model did not learn from. Up to 100,000 of them count.
        sample_weight : array of shape (n_rows,), optional

        Returns
        -------
        self
        """
        targets = self._targets()
        block = prepare(
            self._sampled_outputs(X, y, sample_weight, _MOST_CALIBRATION_ROWS), (targets,)
        )
        self._set_calibration(targets.calibration(replace(block, X=targets.of_outputs(block.X))))
        self._calibrated_by_user()
        return self

    def _calibrated_by_user(self) -> None:
        pass

    def _sampled_outputs(self, X: Any, y: Any, sample_weight: Any, size: int) -> Block:
        with Engine(self.verbose) as engine:
            rows = self._rows(engine, X, y, sample_weight)
            rows = self._only_known(
                rows.then(*by_class(self._weighted(engine, rows, self._fitted_task)))
            )
            rows = rows.then(with_keys, *self._layers(), self._readout)
            sample = engine.reduce(rows, Sample(size), "Predicting")
        require_weight(bool(sample))
        return sample.rows()

    def _set_calibration(self, calibration: Calibration | None) -> None:
        self._network = replace(self._network, calibration=calibration)

    def _require_targets(self, y: Any) -> None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )

    @property
    def _fitted_task(self) -> Task:
        raise NotImplementedError

    def _targets(self) -> Targets:
        raise NotImplementedError

    def _refresh(self, calibration: bool = False) -> None:
        """Bring the readout up to date, if the model learns lazily."""

    @property
    def _readout(self) -> Readout:
        check_is_fitted(self)
        self._refresh()
        if self._network.readout is None:
            raise NotFittedError("This model holds no rows yet. Call partial_fit or merge.")
        return self._network.readout

    def _calibration(self) -> Calibration | None:
        _ = self._readout
        self._refresh(calibration=True)
        return self._network.calibration

    def _outputs(self, X: Any, finish: Any) -> Any:
        return map_rows(self._checked(X), RowMap((*self._layers(), self._readout), finish))

    def _checked_y(self, y: Any) -> Any:
        self._require_targets(y)
        y = as_y(y, self._fitted_task)
        self._check_shape("y", y.shape[1:], self._network.target_shape)
        return y

    def _rows(self, engine: Engine, X: Any, y: Any, sample_weight: Any) -> Dataset:
        """Labelled rows like those of `fit`."""
        return open_rows(self._checked(X), self._checked_y(y), sample_weight, engine.column)

    def _only_known(self, rows: Dataset) -> Dataset:
        if self._fitted_task == "classification":
            return rows.then(OnlyKnown(self.classes_, "Correct it, or leave such rows out."))
        return with_numbers(rows, self._fitted_task)

    def _reduce_outputs(self, X: Any, y: Any, sample_weight: Any, score: Reduction[State]) -> State:
        with Engine(self.verbose) as engine:
            rows = with_numbers(self._rows(engine, X, y, sample_weight), self._fitted_task)
            return engine.reduce(rows.then(*self._layers(), self._readout), score, "Scoring")


@with_parameters
class Classifying(ClassifierMixin, Predictor):
    classes_: np.ndarray = field(init=False)

    def _task(self, y: Any) -> Task:
        shape = as_array(y).shape
        return "multilabel" if len(shape) == 2 and shape[1] > 1 else "classification"

    @property
    def _fitted_task(self) -> Task:
        return "multilabel" if self._network.target_shape else "classification"

    def _targets(self) -> Targets:
        is_multilabel = self._readout and self._network.target_shape
        return LabelSets(len(self.classes_)) if is_multilabel else ClassTargets(self.classes_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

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
        labels : array of shape (n_rows,), or (n_rows, n_labels) of 0 and 1 if y was multilabel
            A lazy Dask array for zarr or Dask input, and a NumPy array otherwise.
        """
        if isinstance(self._targets(), LabelSets):
            return self._outputs(X, as_label_sets)
        return self._outputs(X, partial(as_winners, classes=self.classes_))

    def predict_proba(self, X: Any) -> Any:
        """Estimate each class's probability, by a softmax calibrated on held-out predictions.

        Parameters
        ----------
        X : array of shape (n_rows, ...)

        Returns
        -------
        probabilities : array of shape (n_rows, n_classes)
            In the order of `classes_`. If y was multilabel, each label's own probability.
            A lazy Dask array for zarr or Dask input, and a NumPy array otherwise.
        """
        if (calibration := self._calibration()) is None:
            warnings.warn(_UNCALIBRATED, stacklevel=2)
        curves = USUAL_CURVE[None] if calibration is None else calibration["values"]
        return self._outputs(X, partial(as_probabilities, curves=curves, targets=self._targets()))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy in one streaming pass.

        Labels that the model never saw count as errors, and are named in a warning. A multilabel
        row is right only if all its labels are.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        y : array of shape (n_rows,) or (n_rows, n_labels)
        sample_weight : array of shape (n_rows,), optional

        Returns
        -------
        accuracy : float
        """
        return self._metrics(X, y, sample_weight)["accuracy"]

    def _confusions(self, X: Any, y: Any) -> Counter[tuple[int, int]]:
        if self._fitted_task == "multilabel":
            raise ValueError("A confusion matrix needs one label a row, and this y has several.")
        return self._reduce_outputs(X, y, None, Confusions(self.classes_))

    def _metrics(self, X: Any, y: Any, sample_weight: Any = None) -> dict[str, float]:
        tally = self._reduce_outputs(X, y, sample_weight, Accuracy(self._targets()))
        if tally.unknown_labels:
            warnings.warn(
                "y holds labels that the model never saw, which count as errors: "
                f"{reprlib.repr(sorted(tally.unknown_labels))}.",
                stacklevel=3,
            )
        return {"accuracy": tally.accuracy()}


class Regressing(MultiOutputMixin, RegressorMixin, Predictor):
    def _task(self, y: Any) -> Task:
        return "regression"

    @property
    def _fitted_task(self) -> Task:
        return "regression"

    def _targets(self) -> Targets:
        return RealTargets.unscaled(self._readout.shape[1])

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

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Any, Any]:
        """Bound each row's targets, by a quantile of the model's errors on held-out rows.

        The width is the same for every row, so the coverage holds on average, not for each row.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        coverage : float, default=0.9
            The share of rows like the training rows whose target should lie inside.

        Returns
        -------
        lower, upper : arrays like the output of `predict`
        """
        if not isinstance(coverage, Real) or not 0 < float(coverage) < 1:
            raise ValueError(f"coverage must be between 0 and 1, such as 0.9, not {coverage!r}.")
        if (calibration := self._calibration()) is None:
            raise ValueError(_UNCALIBRATED)
        bound = partial(as_bound, widths=half_widths(calibration, coverage))
        bounds = self._outputs(X, bound)
        bounds = bounds if self._network.target_shape else bounds[..., 0]
        return bounds[:, 0], bounds[:, 1]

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
        residuals = Residuals(self._readout.shape[1])
        return r2_and_rmse(self._reduce_outputs(X, y, sample_weight, residuals))
