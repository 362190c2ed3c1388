"""Predicting and scoring, for any model that ends in a linear map."""

import reprlib
import warnings
from dataclasses import field, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from delm.compat import _get_output_config
from delm.data.batch import Batch
from delm.data.kinds import is_dask_frame, is_data_array, is_dataset
from delm.engine.mapping import RowMap
from delm.engine.pairing import is_known_by_its_index
from delm.estimators.base import Estimator
from delm.estimators.bases import ClassifierMixin, MultiOutputMixin, RegressorMixin
from delm.estimators.parameters import with_parameters
from delm.evaluation.coefficients import is_linear, unscaled
from delm.evaluation.explanation import explaining, with_mean_contributions
from delm.evaluation.importance import permutation_importance
from delm.evaluation.outputs import Scorer, as_frame_like, framed, mapped
from delm.evaluation.scores import as_label_sets, as_scores, as_top, as_winners, field_of
from delm.evaluation.training_rows import out_of_fold_features
from delm.fitting.recipe import Goal
from delm.layers import Readout
from delm.model import Network

_UNCALIBRATED = (
    "This model has no calibration: it had no rows that its layers did not learn from, or it was "
    "pruned, or an earlier delm saved it. Call calibrate(X, y) with rows that it has not seen."
)


class Predictor(Estimator):
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        *,
        groups: Any = None,
        order_by: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train the model afresh, streaming the rows on Dask's threads or on the current cluster.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
            NumPy, zarr, Dask or SciPy sparse, or a pandas or Dask data frame. Images are flattened.
        y : column name, list of names, or array of shape (n_rows,) or (n_rows, n_targets)
            A column of X that is named here, or as the weights, is no feature. With a lazy frame,
            prefer a name. A classifier takes several columns of 0 and 1 as multilabel targets.
        sample_weight : column name or array of shape (n_rows,), optional
            A weight of 2 counts a row twice.
        X_val, y_val : arrays, optional
            Rows for tuning, stopping early and calibrating, which are never trained on. By default
            some rows of X serve, and then rejoin the final ridge. If y is a name, so is y_val.
        groups : column name or array of shape (n_rows,), optional
            Rows of one group, such as a customer, are held out together, so that the model is
            tuned and calibrated for new groups.
        order_by : column name or array of shape (n_rows,), optional
            The rows with the highest values, such as the latest times, are the ones held out.
        sample_weight_val : column name or array, optional
            The weights of `X_val`. If `sample_weight` names a column that it has too, that serves.

        Returns
        -------
        self
        """
        rows = self._labelled(X, y, sample_weight).grouped(groups, order_by)
        return self._fit(rows, Batch.of_validation(X_val, y_val, sample_weight_val))

    def _training_features(self, X: Any, y: Any, sample_weight: Any) -> Any:
        if not self._network.has_target_means or self._whole_recipe().features is not None:
            return self.transform(X)
        H = out_of_fold_features(self._whole_recipe(), self._network, Batch(X, y, sample_weight))
        library = _get_output_config("transform", self)["dense"]
        return H if library == "default" else as_frame_like(X, H, self._names(H.shape[1]), library)

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Calibrate `predict_proba` or `predict_interval` anew, in one pass.

        After `class_weight`, a second pass gives the probabilities these rows' own base rates.
        The likeliest class may then differ from that of `predict`.

        Parameters
        ----------
        X, y : arrays, or a data frame and column names
            Rows that the model did not learn from. Up to 100,000 of them count.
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

    def evaluate(self, X: Any, y: Any, sample_weight: Any = None) -> dict[str, Any]:
        """Compute the usual metrics in one streaming pass, as scikit-learn defines them.

        Parameters
        ----------
        X, y : arrays, or a data frame and column names
        sample_weight : column name or array of shape (n_rows,), optional

        Returns
        -------
        metrics : dict
            A regressor gives "r2", "rmse" and "mae", and if it is calibrated the "coverage" of its
            90% intervals. A classifier gives "accuracy", "balanced_accuracy", "f1_macro",
            "log_loss", "roc_auc" and "average_precision". The last two are those of the second of
            two classes, or else the mean of each class against the rest. Its "per_class" maps each
            label to its "precision", "recall", "f1", "support", "roc_auc" and "average_precision".
            Under a deviance or a quantile's loss, two more passes give its mean as "loss", and
            that of the best constant as "baseline_loss".
        """
        scorer, rows = self._calibrated_scorer, self._labelled(X, y, sample_weight)
        return scorer.judged(rows, True).metrics() | scorer.own_losses(rows)

    def feature_importance(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Measure how much the loss rises when each column is shuffled.

        One pass draws a sample of up to 10,000 rows. The loss is the log loss, the model's own
        deviance or pinball loss, or else the mean squared error. A category or a date is one
        column. Columns that repeat each other share their credit.

        Parameters
        ----------
        X, y : arrays, or a data frame and column names
            Rows that the model did not learn from show what it needs in order to generalise.
        sample_weight : column name or array of shape (n_rows,), optional

        Returns
        -------
        importance : pandas.Series
            Indexed by the columns of X, in their order at `fit`.
        """
        return permutation_importance(self._calibrated_scorer, self._labelled(X, y, sample_weight))

    def explain(self, X: Any, output: Any = None) -> Any:
        """Split each row's score into a contribution from each column, and a baseline.

        The contributions are Shapley values, centred so that each column's average about zero over
        the training rows. The baseline is then about those rows' mean score.

        Parameters
        ----------
        X : array or data frame of shape (n_rows, n_columns)
        output : label or int, optional
            With more than two classes, the one to explain: by default each row's likeliest. With
            several targets or labels, the position of one. With several quantiles, its level.

        Returns
        -------
        contributions : data frame
            A column for each of X's, and then "baseline". Each row adds up to `predict`, to its
            logarithm under a logarithmic link, or to `decision_function`. It is lazy if X is.
        """
        n_outputs, network = self._readout.shape[1], with_mean_contributions(self._fitted).network
        labels = np.arange(n_outputs) if network.target_shape else vars(self).get("classes_", ())
        choices = list(network.levels or np.asarray(labels).tolist())
        if n_outputs == 1 and output is not None and [output] != choices[-1:]:
            raise ValueError("This model has one score, so leave output out.")
        if n_outputs > 1 and output not in choices and (output is not None or network.output_shape):
            raise ValueError(f"Pass output=, as one of {reprlib.repr(choices)}.")
        index = None if output is None or n_outputs == 1 else choices.index(output)
        layers, names = explaining(network, index)
        contributions = partial(mapped, network, function=RowMap(layers, np.asarray))
        return framed(X, contributions, np.array(names, object), "float64", "pandas")

    @property
    def _calibrated_scorer(self) -> Scorer:
        self._current(calibration=True)
        return self._scorer

    def _exported(self) -> tuple[Any, ...]:
        scorer = self._calibrated_scorer
        curves = scorer.curves if hasattr(self, "predict_proba") else None
        return scorer.layers(), self._network.output_shape, scorer.classes, curves

    def _labelled(self, X: Any, y: Any, sample_weight: Any = None, cv: Any = None) -> Batch:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        return Batch(X, y, sample_weight, cv)

    @property
    def _readout(self) -> Readout:
        readout: Readout | None = self._current().network.readout
        if readout is None:
            raise NotFittedError("This model holds no rows yet. Call partial_fit or merge.")
        return readout

    @property
    def _intercept(self) -> np.ndarray:
        """That of `coef_` if the model is linear, and else that of `output_weights_`."""
        network = self._predicting
        return unscaled(network)[1] if is_linear(network) else self._readout.intercept

    @property
    def _predicting(self) -> Network:
        """The network, once it is known to have an up-to-date readout."""
        _ = self._readout
        return self._network

    @property
    def _scorer(self) -> Scorer:
        return Scorer(self._whole_recipe(), self._predicting, vars(self).get("classes_"))

    def _outputs(self, X: Any, finish: Any, name: str = "prediction", units: Any = ()) -> Any:
        layers = self._predicting.predicting_layers(units)
        labels = self._network.target_labels
        classes = vars(self).get("classes_")
        axes: dict[str, Any] = {"bound": None} if name == "bounds" else {}
        is_by_class = classes is not None and not self._network.target_shape
        if levels := self._network.levels:
            axes["quantile"] = list(levels)
        else:
            axes |= {"class": classes} if is_by_class else {"target": labels and labels.columns}
        return mapped(self._network, X, RowMap(layers, finish), name, axes)


@with_parameters
class Classifying(ClassifierMixin, Predictor):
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

    def decision_function(self, X: Any) -> Any:
        """Score each class.

        Under the squared error, a score is about 1 for the row's own class and −1 for the others.
        Under the log loss, which MLMO-ELM and feedback alignment usually learn, it is the log odds.

        Parameters
        ----------
        X : array of shape (n_rows, ...)

        Returns
        -------
        scores : array of shape (n_rows, n_classes), or (n_rows,) for the second of two classes
            A lazy Dask array for zarr or Dask input, and a NumPy array otherwise.
        """
        return self._outputs(X, partial(as_scores, flat=self._readout.shape[1] == 1), "score")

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
        if self._readout and self._network.target_shape:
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
        if (scorer := self._calibrated_scorer).network.calibration is None:
            warnings.warn(_UNCALIBRATED, stacklevel=2)
        return self._outputs(X, scorer.probabilities, "probability")

    def predict_top(self, X: Any, k: int = 5) -> tuple[Any, Any]:
        """Give each row's likeliest labels, without holding every class's probability.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        k : int, default=5
            How many to give. If there are fewer classes, it gives them all.

        Returns
        -------
        labels, probabilities : arrays of shape (n_rows, k)
            The likeliest first, with the values of `predict_proba`. They are lazy if X is.
        """
        if not isinstance(k, Integral) or k < 1:
            raise ValueError(f"k must be a whole number from 1, not {k!r}.")
        if (scorer := self._calibrated_scorer).network.calibration is None:
            warnings.warn(_UNCALIBRATED, stacklevel=2)
        k = min(k, len(self.classes_))
        finish = partial(as_top, probabilities=scorer.probabilities, classes=self.classes_, k=k)
        top, names = (
            partial(mapped, self._network, X, axes={"rank": None}),
            ("label", "probability"),
        )
        if is_data_array(X) or is_dataset(X) or is_known_by_its_index(X):  # which take no records
            labels, chances = (
                top(RowMap(scorer.layers(), partial(field_of, finish=finish, name=name)), name)
                for name in names
            )
            return labels, chances
        records = top(RowMap(scorer.layers(), finish))
        return records["label"], records["probability"]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy in one streaming pass.

        Labels that the model never saw count as errors, and are named in a warning. A multilabel
        row is right only if all its labels are.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        y : column name, list of names, or array of shape (n_rows,) or (n_rows, n_labels)
        sample_weight : column name or array of shape (n_rows,), optional

        Returns
        -------
        accuracy : float
        """
        return float(self._scorer.judged(self._labelled(X, y, sample_weight)).metrics()["accuracy"])


class Regressing(MultiOutputMixin, RegressorMixin, Predictor):
    _goal = "regression"

    @property
    def output_weights_(self) -> np.ndarray:
        weights = self._readout.weights
        return weights.T if self._network.output_shape else weights[:, 0]

    @property
    def intercept_(self) -> np.ndarray | float:
        return self._intercept if self._network.output_shape else self._intercept[0]

    def predict(self, X: Any) -> Any:
        """Predict each row's targets.

        Parameters
        ----------
        X : array of shape (n_rows, ...)

        Returns
        -------
        y : float64 array of shape (n_rows,) or (n_rows, n_targets), as y was at `fit`
            With a list for `quantile`, it has a column for each.
            A lazy Dask array for zarr or Dask input, and a NumPy array otherwise.
        """
        return self._outputs(X, partial(as_scores, flat=not self._network.output_shape))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Any, Any]:
        """Bound each row's targets, by a quantile of the model's errors on held-out rows.

        The width follows the prediction and the row, and each side follows its own errors. The
        coverage holds on average over the rows.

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
        (scorer := self._calibrated_scorer).require_one_prediction("predict_interval")
        if scorer.network.calibration is None:
            raise ValueError(_UNCALIBRATED)
        bounds = self._outputs(X, finish := scorer.bounds(coverage), "bounds", finish.units)
        targets = slice(None) if self._network.target_shape else 0
        if is_dask_frame(bounds):  # which has the lower bounds' columns, and then the upper ones'
            lower, upper = np.array(bounds.columns, object).reshape(2, -1)[:, targets].tolist()
            return bounds[lower], bounds[upper]
        rows = (slice(None),) * (bounds.ndim - 2)
        return bounds[*rows, 0, targets], bounds[*rows, 1, targets]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute R², averaged over the targets, in one streaming pass.

        Of several quantiles, the one nearest the median is scored.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        y : column name, list of names, or array of shape (n_rows,) or (n_rows, n_targets)
        sample_weight : column name or array of shape (n_rows,), optional

        Returns
        -------
        r2 : float
        """
        return float(self._scorer.judged(self._labelled(X, y, sample_weight)).metrics()["r2"])
