"""Classifiers and regressors that end in a ridge readout."""

from numbers import Integral
from typing import Any, Self

import numpy as np

from delm.compat import StrOptions
from delm.engine.dataset import Dataset
from delm.engine.inputs import open_rows
from delm.engine.passes import Engine
from delm.estimators.job import Job
from delm.estimators.online import Online, unless_moments_are_gone
from delm.estimators.parameters import parameter, with_parameters
from delm.estimators.predictors import Classifying, Regressing
from delm.estimators.warm_up import Batch
from delm.training.cross_validation import HashedFolds, Validation, count_folds
from delm.training.survey import Task, TrainingData
from delm.training.targets import ClassTargets
from delm.training.weighting import ByClass, balanced

_PARTIAL_FIT = """Learn from more rows, as if they had been in one `fit` with all the earlier ones.

        The readout is solved when it is next needed. Until the model has seen 10,000 rows (fewer
        if they are very wide), it keeps them and fits its scaling and layers to them again each
        time their number doubles. A batch that is refused leaves the model as it was.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
            One row or more, in memory or lazy.
        y : array of shape (n_rows,) or (n_rows, n_targets){}
        sample_weight : array of shape (n_rows,), optional

        Returns
        -------
        self
        """
_CLASSES = """
        classes : array, optional
            Labels to expect. Once any are given, others are refused. Without it, a new class may
            come at any time."""


class _CrossValidated(Online):
    def kfold_scores(
        self, X: Any, y: Any, sample_weight: Any = None, *, cv: Any = 5, scoring: str | None = None
    ) -> np.ndarray:
        """Cross-validate the readout on these hidden layers, at `alpha_`.

        One pass gives every fold's moments, and from them its squared error. Accuracy takes a
        second pass, which only predicts. The model does not change.

        Parameters
        ----------
        X, y, sample_weight : arrays
        cv : int or array of shape (n_rows,), default=5
            The number of folds, to which rows go by a hash of their content; or each row's fold.
        scoring : {"accuracy", "r2", "mse"}, optional
            By default, that of `score`. Rows count by their weights, class weights included.

        Returns
        -------
        scores : ndarray of shape (n_folds,)
        """
        scoring = self._scoring("kfold_scores", scoring)
        is_count = isinstance(cv, Integral)
        if (is_count and cv < 2) or not (is_count or len(np.shape(cv)) == 1):
            raise ValueError(f"cv must be 2 or more, or an array of each row's fold, not {cv!r}.")
        with Engine(self.verbose) as engine:
            X, y = self._checked(X), self._checked_y(y)
            rows = open_rows(X, y, sample_weight, engine.column, keys=None if is_count else cv)
            n_folds = int(cv) if is_count else count_folds(cv)
            validation = self._validation(engine, rows, *[HashedFolds(n_folds)] * is_count)
            return validation.k_fold(n_folds, scoring)

    def loo_score(
        self, X: Any, y: Any, sample_weight: Any = None, *, scoring: str | None = None
    ) -> float:
        """Score each row by the readout fitted without it: exact leave-one-out, in two passes.

        The hidden layers and `alpha_` stay fixed, and the model does not change.

        Parameters
        ----------
        X, y, sample_weight : arrays
        scoring : {"accuracy", "r2", "mse"}, optional
            By default, that of `score`. Rows count by their weights, class weights included.

        Returns
        -------
        score : float
        """
        scoring = self._scoring("loo_score", scoring)
        if self.l1_ratio:
            raise ValueError("Leave-one-out is exact only with l1_ratio=0. Use kfold_scores.")
        with Engine(self.verbose) as engine:
            rows = self._rows(engine, X, y, sample_weight)
            return self._validation(engine, rows).leave_one_out(scoring)

    def _scoring(self, action: str, scoring: str | None) -> str:
        if self._has_supervised_layers:
            raise ValueError(
                f"{action} would flatter a {type(self).__name__}, whose hidden layers have learned "
                "from the labels of the rows left out. Score it on rows that it has not seen, or "
                "use scikit-learn's cross_val_score, which refits the layers."
            )
        self._require_plain_sums(action)
        allowed = ("r2", "mse") if isinstance(self, Regressing) else ("accuracy", "mse")
        if scoring not in (None, *allowed):
            raise ValueError(f"scoring must be one of {allowed}, not {scoring!r}.")
        return scoring or allowed[0]

    def _validation(self, engine: Engine, rows: Dataset, *steps: Any) -> Validation:
        targets = self._targets()
        rows = self._only_known(self._weighted(engine, rows, self._fitted_task))
        layers = self._layers(-1) + tuple(layer.in_float64() for layer in self._network.hidden[-1])
        rows = rows.then(*steps, targets)
        return Validation(engine, rows, layers, targets, self.alpha_, self.l1_ratio)


@with_parameters
class Classifier(Classifying, _CrossValidated):
    class_weight: Any = parameter(None, dict, StrOptions({"balanced"}), default=None)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        return self._partial_fit(Batch(X, y, sample_weight), classes)

    partial_fit.__doc__ = _PARTIAL_FIT.format(_CLASSES)
    partial_fit = unless_moments_are_gone(partial_fit)  # type: ignore[assignment]

    def _weighted(self, engine: Engine | None, rows: Dataset, task: Task) -> Dataset:
        rows = super()._weighted(engine, rows, task)
        if self.class_weight is None:
            return rows
        if task == "multilabel":
            raise ValueError("class_weight does not apply to multilabel y. Use sample_weight.")
        if isinstance(self.class_weight, dict):
            return rows.then(ByClass(self.class_weight))
        assert engine is not None
        return rows.then(balanced(engine, rows))

    def _survey(self, job: Job, *arguments: Any, **options: Any) -> TrainingData:
        data = super()._survey(job, *arguments, **options)
        if isinstance(self.class_weight, dict) and not job.is_partial:
            assert isinstance(data.targets, ClassTargets)
            ByClass(self.class_weight).check_labels(data.targets.classes)
        return data

    def _require_additive(self, action: str) -> None:
        super()._require_additive(action)
        if self.class_weight == "balanced":
            raise ValueError(
                f"class_weight='balanced' depends on all the rows, so {action} cannot keep it. "
                "Pass a dict, such as one made with sklearn.utils.compute_class_weight."
            )


class Regressor(Regressing, _CrossValidated):
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._partial_fit(Batch(X, y, sample_weight))

    partial_fit.__doc__ = _PARTIAL_FIT.format("")
    partial_fit = unless_moments_are_gone(partial_fit)  # type: ignore[assignment]
