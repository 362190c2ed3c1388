"""Base classes for classifiers and regressors: predicting, scoring, calibrating and explaining."""

import reprlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from delm.compat import _get_output_config
from delm.data.batch import Batch
from delm.data.kinds import is_dask_frame, is_data_array, is_dataset
from delm.engine.mapping import RowMap
from delm.engine.pairing import needs_index_to_align
from delm.estimators.base import Estimator
from delm.estimators.bases import ClassifierMixin, MultiOutputMixin, RegressorMixin
from delm.estimators.parameters import with_parameters
from delm.evaluation.coefficients import is_linear, unscaled
from delm.evaluation.explanation import explaining, with_mean_contributions
from delm.evaluation.importance import permutation_importance
from delm.evaluation.outputs import Scorer, as_frame_like, mapped, output_frame
from delm.evaluation.scores import as_label_sets, as_labels, as_scores, as_top, field_of
from delm.evaluation.training_rows import out_of_fold_features
from delm.fitting.recipe import Goal
from delm.input_types import Data, Json
from delm.layers import Readout
from delm.model import Network

if TYPE_CHECKING:
    import pandas as pd

_UNCALIBRATED = (
    "This model has no calibration: it was fitted without validation rows, or it was pruned, or "
    "an earlier delm saved it. Call calibrate(X, y) with rows that it has not seen."
)


class Predictor(Estimator):
    """The methods that classifiers and regressors share."""

    def fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Data | None = None,
        X_val: Data | None = None,
        y_val: Data | None = None,
        *,
        groups: Data | None = None,
        order_by: Data | None = None,
        sample_weight_val: Data | None = None,
    ) -> Self:
        """Fit the model, streaming the rows on local threads or on the current Dask cluster.

        Parameters
        ----------
        X : array or data frame of shape (n_rows, ...)
            A NumPy, zarr, Dask or SciPy sparse array, or a pandas or Dask data frame. A row may be
            an image.
        y : column name, list of names, or array of shape (n_rows,) or (n_rows, n_targets)
            The targets. A column of X that is named here, or as `sample_weight`, is not used as a
            feature. With a lazy data frame, prefer a name, which keeps each row with its target. A
            classifier treats several columns of 0 and 1 as multilabel targets.
        sample_weight : column name or array of shape (n_rows,), optional
            A weight of 2 counts a row twice.
        X_val, y_val : arrays, optional
            A validation set for tuning, early stopping and calibration, which is never trained on.
            By default, cross-validation folds of X are used, and a ridge readout is finally fitted
            on all the rows. If y is a column name, `y_val` defaults to the same name.
        groups : column name or array of shape (n_rows,), optional
            The rows of one group, such as a customer, are held out together, so that the model is
            tuned and calibrated for new groups.
        order_by : column name or array of shape (n_rows,), optional
            The rows with the highest values, such as the latest times, are held out, so that the
            model is tuned and calibrated for the future. It cannot be combined with `groups`.
        sample_weight_val : column name or array, optional
            The weights of `X_val`. It defaults to the column that `sample_weight` names, if `X_val`
            has that column.

        Returns
        -------
        self
        """
        rows = self._labelled(X, y, sample_weight).grouped(groups, order_by)
        return self._fit(rows, Batch.of_validation(X_val, y_val, sample_weight_val))

    def _training_features(self, X: Data, y: Data, sample_weight: Data) -> Any:
        if not self._network.has_target_means or self._whole_recipe().features is not None:
            return self.transform(X)
        H = out_of_fold_features(self._whole_recipe(), self._network, Batch(X, y, sample_weight))
        library = _get_output_config("transform", self)["dense"]
        return H if library == "default" else as_frame_like(X, H, self._names(H.shape[1]), library)

    def calibrate(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        """Calibrate `predict_proba` or `predict_interval` on new rows, in one pass.

        If the model has a `class_weight`, a second pass adjusts the probabilities to the class
        frequencies of these rows. The likeliest class may then differ from that of `predict`.

        Parameters
        ----------
        X, y : arrays, or a data frame and column names
            Rows that the model was not trained on. A sample of up to 100,000 of them is used.
        sample_weight : column name or array of shape (n_rows,), optional

        Returns
        -------
        self
        """
        calibration = self._scorer.calibration(self._labelled(X, y, sample_weight))
        self._fitted.network = replace(self._network, calibration=calibration)
        if (learner := self._fitted.learner) is not None:
            learner.calibrated_at = learner.stream.n_changes
        return self

    def evaluate(self, X: Data, y: Data, sample_weight: Data | None = None) -> Json:
        """Compute the usual metrics in one streaming pass, as scikit-learn defines them.

        Parameters
        ----------
        X, y : arrays, or a data frame and column names
        sample_weight : column name or array of shape (n_rows,), optional

        Returns
        -------
        metrics : dict
            For a regressor: "r2", "rmse", "mae" and, if it is calibrated, the "coverage" of its 90%
            intervals. With a Poisson, Tweedie, gamma or quantile loss, two more passes add the mean
            deviance or pinball loss as "loss", and the best constant's as "baseline_loss".

            For a classifier: "accuracy", "balanced_accuracy", "f1_macro", "log_loss", "roc_auc" and
            "average_precision". With two classes, the last two treat the second class as positive.
            With more, they are one-against-rest means. "per_class" maps each label to its
            "precision", "recall", "f1", "support", "roc_auc" and "average_precision".
        """
        scorer, rows = self._calibrated_scorer, self._labelled(X, y, sample_weight)
        return scorer.evaluate(rows, True).metrics() | scorer.own_losses(rows)

    def feature_importance(
        self, X: Data, y: Data, sample_weight: Data | None = None
    ) -> "pd.Series":
        """Compute permutation importance: the rise in the loss when each column is shuffled.

        It uses a sample of up to 10,000 rows, drawn in one pass. The loss is the log loss for a
        classifier. For a regressor it is the model's deviance or pinball loss, or else the mean
        squared error. A categorical or date column is shuffled as a whole. Columns that carry the
        same information share their importance.

        Parameters
        ----------
        X, y : arrays, or a data frame and column names
            Pass test rows to see which columns the model needs in order to generalise.
        sample_weight : column name or array of shape (n_rows,), optional

        Returns
        -------
        importance : pandas.Series
            Indexed by the columns of X, in their order at `fit`.
        """
        return permutation_importance(self._calibrated_scorer, self._labelled(X, y, sample_weight))

    def explain(self, X: Data, output: object = None) -> Any:
        """Split each row's score into a contribution from each column, and a baseline.

        The contributions are approximate Shapley values. They are centred, so that each column's
        contribution averages about zero over the training rows, and the baseline is about the mean
        score of those rows. X may have up to 2,048 columns.

        Parameters
        ----------
        X : array or data frame of shape (n_rows, n_columns)
        output : label, int or float, optional
            The output to explain, if there are several: a class label, the position of a target or
            of a multilabel column, or a quantile level. With more than two classes, it defaults to
            each row's likeliest class.

        Returns
        -------
        contributions : data frame
            A column for each column of X, and then "baseline". Each row sums to `predict`, to its
            logarithm under a log link, or to `decision_function`. It is lazy if X is.
        """
        n_outputs = self._readout.shape[1]
        network = with_mean_contributions(self._fitted).network
        labels = np.arange(n_outputs) if network.target_shape else vars(self).get("classes_", ())
        choices = list(network.levels or np.asarray(labels).tolist())
        if n_outputs == 1 and output is not None and [output] != choices[-1:]:
            raise ValueError("This model has one score, so leave output out.")
        if n_outputs > 1 and output not in choices and (output is not None or network.output_shape):
            raise ValueError(f"Pass output=, as one of {reprlib.repr(choices)}.")
        index = None if output is None or n_outputs == 1 else choices.index(output)
        layers, names = explaining(network, index)
        contributions = partial(mapped, network, function=RowMap(layers, np.asarray))
        return output_frame(X, contributions, np.array(names, object), "float64", "pandas")

    @property
    def _calibrated_scorer(self) -> Scorer:
        self._current_fit(calibration=True)
        return self._scorer

    def _onnx_arguments(self) -> tuple[Any, ...]:
        scorer = self._calibrated_scorer
        curves = scorer.curves if hasattr(self, "predict_proba") else None
        return scorer.layers(), self._network.output_shape, scorer.classes, curves

    def _labelled(
        self, X: Data, y: Data, sample_weight: Data | None = None, cv: Data | None = None
    ) -> Batch:
        """Bundle the arguments as a `Batch`, and raise scikit-learn's error if y is missing."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        return Batch(X, y, sample_weight, cv)

    @property
    def _readout(self) -> Readout:
        readout: Readout | None = self._current_fit().network.readout
        if readout is None:
            raise NotFittedError("This model holds no rows yet. Call partial_fit or merge.")
        return readout

    @property
    def _intercept(self) -> np.ndarray:
        """The intercept for `coef_` if the model is linear, and otherwise the readout's."""
        network = self._solved_network
        return unscaled(network)[1] if is_linear(network) else self._readout.intercept

    @property
    def _solved_network(self) -> Network:
        """The network, after any pending solve of its readout. Raises if it has no readout."""
        _ = self._readout
        return self._network

    @property
    def _scorer(self) -> Scorer:
        return Scorer(self._whole_recipe(), self._solved_network, vars(self).get("classes_"))

    def _outputs(
        self,
        X: Data,
        finish: Callable[[np.ndarray], np.ndarray],
        name: str = "prediction",
        units: Sequence[int] | np.ndarray = (),
    ) -> Any:
        """Run the network on X, and apply `finish` to each block of its outputs.

        `name` labels an xarray or data frame result. The activations of the hidden `units` are
        appended to the outputs, for `finish` to use.
        """
        layers = self._solved_network.predicting_layers(units)
        labels = self._network.target_labels
        classes = vars(self).get("classes_")
        axes: Json = {"bound": None} if name == "bounds" else {}
        is_by_class = classes is not None and not self._network.target_shape
        if levels := self._network.levels:
            axes["quantile"] = list(levels)
        else:
            axes |= {"class": classes} if is_by_class else {"target": labels and labels.columns}
        return mapped(self._network, X, RowMap(layers, finish), name, axes)


@with_parameters
class Classifying(ClassifierMixin, Predictor):
    """The prediction methods of a classifier."""

    classes_: np.ndarray = field(init=False)

    _goal: ClassVar[Goal] = "labels"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self._goal == "labels"
        return tags

    @property
    def output_weights_(self) -> np.ndarray:
        return self._readout.weights.T

    @property
    def intercept_(self) -> np.ndarray:
        return self._intercept

    def decision_function(self, X: Data) -> Any:
        """Return each row's raw score for each class.

        Under the squared error, a score is about 1 for the row's own class and −1 for the others.
        Under the log loss, which is the default of MLMO-ELM and feedback alignment, the scores are
        log odds.

        Parameters
        ----------
        X : array of shape (n_rows, ...)

        Returns
        -------
        scores : array of shape (n_rows, n_classes), or (n_rows,) for the second of two classes
            A lazy Dask array for zarr or Dask input, and a NumPy array otherwise.
        """
        return self._outputs(X, partial(as_scores, flat=self._readout.shape[1] == 1), "score")

    def predict(self, X: Data) -> Any:
        """Predict each row's label.

        Parameters
        ----------
        X : array of shape (n_rows, ...), data frame, dict or list of dicts
            For a lazy frame whose row order may vary, use `delm.with_predictions` instead.

        Returns
        -------
        labels : array of shape (n_rows,), or (n_rows, n_labels) of 0 and 1 if y was multilabel
            A lazy Dask array for zarr or Dask input, and a NumPy array otherwise.
        """
        if self._readout and self._network.target_shape:
            return self._outputs(X, as_label_sets)
        return self._outputs(X, partial(as_labels, classes=self.classes_))

    def predict_proba(self, X: Data) -> Any:
        """Estimate each class's probability, by a softmax calibrated on out-of-fold scores.

        Parameters
        ----------
        X : array of shape (n_rows, ...)

        Returns
        -------
        probabilities : array of shape (n_rows, n_classes)
            In the order of `classes_`. If y was multilabel, each label's own probability.
            A lazy Dask array for zarr or Dask input, and a NumPy array otherwise.
        """
        scorer = self._calibrated_scorer
        if scorer.network.calibration is None:
            warnings.warn(_UNCALIBRATED, stacklevel=2)
        return self._outputs(X, scorer.probabilities, "probability")

    def predict_top(self, X: Data, k: int = 5) -> tuple[Any, Any]:
        """Return each row's k likeliest labels, without storing every class's probability.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        k : int, default=5
            The number of labels. If there are fewer classes, all are returned.

        Returns
        -------
        labels, probabilities : arrays of shape (n_rows, k)
            The likeliest first, with the values of `predict_proba`. They are lazy if X is.
        """
        if not isinstance(k, Integral) or k < 1:
            raise ValueError(f"k must be a whole number from 1, not {k!r}.")
        scorer = self._calibrated_scorer
        if scorer.network.calibration is None:
            warnings.warn(_UNCALIBRATED, stacklevel=2)
        k = min(k, len(self.classes_))
        finish = partial(as_top, probabilities=scorer.probabilities, classes=self.classes_, k=k)
        top = partial(mapped, self._network, X, axes={"rank": None})
        if is_data_array(X) or is_dataset(X) or needs_index_to_align(X):
            # These outputs cannot hold a structured array, so each field is mapped on its own.
            labels, chances = (
                top(RowMap(scorer.layers(), partial(field_of, finish=finish, name=name)), name)
                for name in ("label", "probability")
            )
            return labels, chances
        records = top(RowMap(scorer.layers(), finish))
        return records["label"], records["probability"]

    def score(self, X: Data, y: Data, sample_weight: Data | None = None) -> float:
        """Compute the accuracy in one streaming pass.

        Labels that were not seen in training count as errors, and are named in a warning. A
        multilabel row is correct only if all its labels are.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        y : column name, list of names, or array of shape (n_rows,) or (n_rows, n_labels)
        sample_weight : column name or array of shape (n_rows,), optional

        Returns
        -------
        accuracy : float
        """
        return float(
            self._scorer.evaluate(self._labelled(X, y, sample_weight)).metrics()["accuracy"]
        )


class Regressing(MultiOutputMixin, RegressorMixin, Predictor):
    """The prediction methods of a regressor."""

    _goal = "regression"

    @property
    def output_weights_(self) -> np.ndarray:
        weights = self._readout.weights
        return weights.T if self._network.output_shape else weights[:, 0]

    @property
    def intercept_(self) -> np.ndarray | float:
        return self._intercept if self._network.output_shape else self._intercept[0]

    def predict(self, X: Data) -> Any:
        """Predict each row's targets.

        Parameters
        ----------
        X : array of shape (n_rows, ...), data frame, dict or list of dicts
            For a lazy frame whose row order may vary, use `delm.with_predictions` instead.

        Returns
        -------
        y : float64 array of shape (n_rows,) or (n_rows, n_targets), as y was at `fit`
            With a list for `quantile`, it has a column for each.
            A lazy Dask array for zarr or Dask input, and a NumPy array otherwise.
        """
        return self._outputs(X, partial(as_scores, flat=not self._network.output_shape))

    def predict_interval(self, X: Data, coverage: float = 0.9) -> tuple[Any, Any]:
        """Return a prediction interval for each row, from the model's out-of-fold errors.

        Given enough validation rows, the width varies from row to row, and the interval is
        asymmetric if the errors are skewed. The coverage holds on average, not for each row.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        coverage : float, default=0.9
            The share of targets that should lie inside, for rows like the training rows.

        Returns
        -------
        lower, upper : arrays like the output of `predict`
        """
        if not isinstance(coverage, Real) or not 0 < float(coverage) < 1:
            raise ValueError(f"coverage must be between 0 and 1, such as 0.9, not {coverage!r}.")
        scorer = self._calibrated_scorer
        scorer.require_one_prediction("predict_interval")
        if scorer.network.calibration is None:
            raise ValueError(_UNCALIBRATED)
        finish = scorer.bounds(coverage)
        bounds = self._outputs(X, finish, "bounds", finish.units)
        targets = slice(None) if self._network.target_shape else 0
        if is_dask_frame(bounds):  # its columns are the lower bounds, and then the upper bounds
            lower, upper = np.array(bounds.columns, object).reshape(2, -1)[:, targets].tolist()
            return bounds[lower], bounds[upper]
        rows = (slice(None),) * (bounds.ndim - 2)
        return bounds[*rows, 0, targets], bounds[*rows, 1, targets]

    def score(self, X: Data, y: Data, sample_weight: Data | None = None) -> float:
        """Compute R², averaged over the targets, in one streaming pass.

        If the model predicts several quantiles, the one nearest the median is scored.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        y : column name, list of names, or array of shape (n_rows,) or (n_rows, n_targets)
        sample_weight : column name or array of shape (n_rows,), optional

        Returns
        -------
        r2 : float
        """
        return float(self._scorer.evaluate(self._labelled(X, y, sample_weight)).metrics()["r2"])
