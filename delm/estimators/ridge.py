"""Base classes for models that end in a ridge readout: online updates, pruning, cross-validation.

The readout is the linear output layer. It is solved from the moments, which are sums over the rows
such as HᵀH and HᵀT. A model that keeps its moments can therefore add and remove rows.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError

from delm.compat import Interval, Options, StrOptions
from delm.data.batch import Batch
from delm.estimators.parameters import (
    AUTO,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    WHOLE,
    combinations,
    parameter,
    per_layer,
    with_parameters,
)
from delm.estimators.predictors import Classifying, Predictor, Regressing
from delm.evaluation.cross_validation import k_fold_scores, leave_one_out_score
from delm.fitting.recipe import Recipe
from delm.fitting.results import Fitted
from delm.input_types import ColumnName, Data
from delm.losses import LOSSES, LogLoss, Loss, Quantile, Tweedie
from delm.readouts.online import Online, require_additive, require_plain_ridge
from delm.readouts.penalty import Penalty
from delm.readouts.ridge import Ridge

LOSS = StrOptions({"auto", *LOSSES})

_PARTIAL_FIT = """Add a batch of rows to the model, without revisiting the earlier rows.

        The readout is then that of all the rows so far. It is solved when it is next needed.
        During a warm-up of 10,000 rows (fewer if they are very wide), the model keeps the rows, and
        refits its scaling and hidden layers each time their number doubles. A batch that raises an
        error leaves the model unchanged.

        After `fit`, this method exists only with `keep_moments=True`. It needs the squared error.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
            One row or more, in memory or lazy.
        y : column name, list of names, or array of shape (n_rows,) or (n_rows, n_targets){}
        sample_weight : column name or array of shape (n_rows,), optional

        Returns
        -------
        self
        """
_CLASSES = """
        classes : array, optional
            The labels to expect. Once they are given, any other label raises an error. By default,
            a new class may appear in any batch."""


class _requires_moments:
    """A descriptor that hides a method if the model was fitted without keeping its moments.

    Unlike scikit-learn's `available_if`, it raises an error that says why.
    """

    def __init__(self, method: Callable[..., object]) -> None:
        self._method = method

    def __get__(self, model: "RidgeModel | None", owner: type) -> object:
        if model is not None and model.__sklearn_is_fitted__():
            model._require_moments(self._method.__name__)
        return self._method.__get__(model, owner)


@with_parameters
class RidgeModel(Predictor):
    """The parameters and methods of every model that can end in a ridge readout."""

    alpha: float | str | Sequence[float] = parameter(
        AUTO, NOT_NEGATIVE, "array-like", default="auto"
    )
    l1_ratio: float = parameter(Interval(Real, 0, 1, closed="both"), default=0.0)
    loss: str = parameter(LOSS, default="squared_error")
    solver: str = parameter(StrOptions({"auto", "direct", "dual", "cg"}), default="auto")
    keep_moments: bool = parameter("boolean", default=False)
    forgetting_factor: float = parameter(Interval(Real, 0, 1, closed="right"), default=1.0)
    validation_fraction: float = parameter(FRACTION, default=0.2)
    interactions: str | int | Sequence[Sequence[ColumnName]] = parameter(
        AUTO, Options(Integral, {0}), list, tuple, default="auto"
    )
    monotonic_cst: Mapping[Any, int] | ArrayLike | None = parameter(
        None, dict, "array-like", default=None
    )
    offset: str | int | None = parameter(None, str, WHOLE, default=None)

    solver_: str = field(init=False)
    validation_losses_: dict[str, float] = field(init=False)
    interactions_: list[tuple[ColumnName, ...]] = field(init=False)

    def _whole_recipe(self, X: Data | None = None) -> Recipe:
        return replace(super()._whole_recipe(X), interactions=combinations(self.interactions))

    def _ridge(self, **settings: Any) -> Ridge:
        penalty = Penalty.of(self.alpha, self.l1_ratio)
        return Ridge(penalty, self.solver, self._loss(), self.keep_moments, **settings)

    def _loss(self) -> Loss | None:
        """Return the loss to minimise, or None if the training method is to choose the default."""
        if self.loss != "auto":
            return LOSSES[self.loss]()
        return LogLoss() if self.offset is not None and self._goal == "labels" else None

    def _ridge_recipe(self, recipe: Recipe) -> Recipe:
        """Return the recipe with a ridge readout as its head, since online updates need one."""
        return recipe if isinstance(recipe.head, Ridge) else replace(recipe, head=self._ridge())

    @property
    def _online(self) -> Online:
        return Online(self._ridge_recipe(self._whole_recipe()), super()._current_fit())

    def _current_fit(self, calibration: bool = False) -> Fitted:
        learner = super()._current_fit().learner
        if learner is not None and (
            calibration or not (learner.is_solved and learner.stream.count)
        ):
            self._online.refresh(calibration)
        return self._fitted

    def _require_moments(self, action: str, or_else: str = "") -> None:
        if super()._current_fit().learner is None:
            raise NotFittedError(
                f"{action} needs the moments, and this model was fitted without keeping them. "
                f"Fit with keep_moments=True, or begin with partial_fit{or_else}."
            )

    def _online_for(self, action: str) -> Online:
        """Return the online updater. Raise an error naming `action` if updates are impossible."""
        require_additive(self._ridge_recipe(self._whole_recipe()), action)
        self._require_moments(action)
        return self._online

    @property
    def n_hidden_(self) -> int:
        return self._network.widths[-1]

    @property
    def alpha_(self) -> float:
        return float(self._readout_attribute("alpha_"))

    @property
    def alpha_curve_(self) -> dict[str, np.ndarray]:
        return dict(self._readout_attribute("alpha_curve_"))

    def _readout_attribute(self, name: str) -> Any:
        """Return a fitted attribute that is known only once the readout has been solved."""
        if self._readout and name not in self._fitted.attributes:
            raise AttributeError(f"There is no {name}, because alpha was not chosen or used.")
        return self._fitted.attributes[name]

    def merge(self, other: Self) -> Self:
        """Add another model's training rows to this model's readout, by summing their moments.

        The hidden layers do not change, and nor does `other`.

        Parameters
        ----------
        other : estimator
            A model with the same hidden layers: start it from `empty_copy`, or give two ELMs the
            same `random_state` and `standardize=False`. Both models must have their moments, from
            `keep_moments=True` or `partial_fit`.

        Returns
        -------
        self
        """
        online = self._online_for("merge")
        if type(other) is not type(self):
            raise TypeError(f"Cannot merge a {type(other).__name__} into a {type(self).__name__}.")
        if other is self:
            raise ValueError("Merging a model with itself would count its rows twice.")
        online.merge(other._online_for("merge").fitted)
        return self._set_fitted(online.fitted)

    def forget(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        """Remove training rows from the readout, as if it had been fitted without them.

        The scaling and any trained hidden layers still reflect the rows, so this alone does not
        erase a person's data. The model needs its moments, from `keep_moments=True` or
        `partial_fit`.

        Parameters
        ----------
        X, y, sample_weight : arrays, or a data frame and column names
            The rows to remove, exactly as they were passed for training.

        Returns
        -------
        self
        """
        self._online_for("forget").forget(self._labelled(X, y, sample_weight))
        return self._set_fitted(self._fitted)

    def empty_copy(self) -> Self:
        """Return a copy with the same hidden layers and no rows, to train elsewhere and `merge`.

        Train the copy with `partial_fit`, since `fit` would make new layers. If this model is in
        the warm-up of `partial_fit`, the warm-up ends, so that both keep the same layers.

        Returns
        -------
        model : estimator
            It can `transform` and `save`, but cannot predict until it has been given rows.
        """
        if super()._current_fit().learner is None:
            _ = self.alpha_  # raises if the model has no ridge readout
        empty, self._fitted.warm_up = self._online.empty_copy(), None
        for name in ("classes_", "alpha_", "alpha_curve_"):
            empty.attributes.pop(name, None)
        return copy.copy(self)._set_fitted(empty)

    def prune(
        self,
        n_units: int,
        X: Data | None = None,
        y: Data | None = None,
        sample_weight: Data | None = None,
    ) -> Self:
        """Keep the last hidden layer's most useful units, and solve the readout again at `alpha_`.

        Forward selection adds, one at a time, the unit that lowers the training objective most.

        Parameters
        ----------
        n_units : int
            The number of units to keep.
        X, y, sample_weight : arrays, or a data frame and column names, optional
            The training rows, which are needed unless the model has kept its moments.

        Returns
        -------
        self
        """
        if not isinstance(n_units, Integral) or not 1 <= n_units <= self.n_hidden_:
            raise ValueError(f"n_units must be from 1 to {self.n_hidden_}, not {n_units!r}.")
        alpha, online = self.alpha_, self._online
        require_additive(online.recipe, "prune", adds_rows=False)
        rows = None if X is None and y is None else self._labelled(X, y, sample_weight)
        if rows is None:
            self._require_moments("prune", ", or pass the training rows")
        return self._set_fitted(online.pruned(int(n_units), alpha, rows))

    def kfold_scores(
        self,
        X: Data,
        y: Data,
        sample_weight: Data | None = None,
        *,
        cv: int | Data = 5,
        scoring: str | None = None,
    ) -> np.ndarray:
        """Cross-validate the readout, with the hidden layers and `alpha_` fixed.

        One pass sums the moments of each fold, which give its squared error. Accuracy takes a
        second pass. The model does not change. This raises an error if the hidden layers or a
        target encoding were fitted on labels, since the scores would be optimistic.

        Parameters
        ----------
        X, y, sample_weight : arrays, or a data frame and column names
        cv : int or array of shape (n_rows,), default=5
            The number of folds, to which rows are assigned by a hash of their values. Or an integer
            array with each row's fold.
        scoring : {"accuracy", "r2", "mse"}, optional
            The default is the metric of `score`. Sample weights and class weights apply.

        Returns
        -------
        scores : ndarray of shape (n_folds,)
        """
        rows = self._labelled(X, y, sample_weight, cv)
        return self._cross_validated(k_fold_scores, rows, scoring)

    def loo_score(
        self, X: Data, y: Data, sample_weight: Data | None = None, *, scoring: str | None = None
    ) -> float:
        """Compute the readout's exact leave-one-out score, in two passes over the data.

        The hidden layers and `alpha_` stay fixed, and the model does not change. Like
        `kfold_scores`, this raises an error if the hidden layers were fitted on labels.

        Parameters
        ----------
        X, y, sample_weight : arrays, or a data frame and column names
        scoring : {"accuracy", "r2", "mse"}, optional
            The default is the metric of `score`. Sample weights and class weights apply.

        Returns
        -------
        score : float
        """
        rows = self._labelled(X, y, sample_weight)
        return float(self._cross_validated(leave_one_out_score, rows, scoring))

    def _cross_validated(
        self, method: Callable[..., ArrayLike], rows: Batch, scoring: str | None
    ) -> np.ndarray:
        scorer = self._scorer
        require_plain_ridge(scorer.recipe, "Cross-validating the readout")
        return np.asarray(method(scorer, self._fitted.attributes.get("alpha_"), rows, scoring))


@with_parameters
class ClosedFormModel(RidgeModel):
    """A model whose hidden layers are not trained iteratively, so `tol` applies to the readout."""

    tol: float = parameter(POSITIVE, default=1e-4)

    def _ridge(self, **settings: Any) -> Ridge:
        return super()._ridge(tol=self.tol, **settings)

    def _ignored_parameters(self) -> dict[str, str]:
        iterates = self.solver in ("auto", "cg")
        return super()._ignored_parameters() | ({} if iterates else {"tol": "to solver='cg'"})


@with_parameters
class Classifier(Classifying, RidgeModel):
    """The base of the classifiers that have a ridge readout."""

    class_weight: dict[Any, float] | str | None = parameter(
        None, dict, StrOptions({"balanced"}), default=None
    )

    def partial_fit(
        self, X: Data, y: Data, classes: ArrayLike | None = None, sample_weight: Data | None = None
    ) -> Self:
        recipe = self._ridge_recipe(self._checked_recipe())
        return self._partial_fit(recipe, self._labelled(X, y, sample_weight), classes)

    partial_fit.__doc__ = _PARTIAL_FIT.format(_CLASSES)
    partial_fit = _requires_moments(partial_fit)  # type: ignore[assignment]


@with_parameters
class Regressor(Regressing, RidgeModel):
    """The base of the regressors that have a ridge readout."""

    power: float = parameter(Interval(Real, 1, 2, closed="both"), default=1.5)
    quantile: float | Sequence[float] = parameter(FRACTION, "array-like", default=0.5)
    exposure: str | int | None = parameter(None, str, WHOLE, default=None)

    def _loss(self) -> Loss | None:
        if not isinstance(self.quantile, Real):
            return Quantile(self._levels())
        own = {"tweedie": Tweedie(float(self.power)), "quantile": Quantile(float(self.quantile))}
        return own.get(self.loss) or super()._loss()

    def _levels(self) -> tuple[float, ...]:
        """Return a list of quantile levels as a validated tuple."""
        levels = tuple(map(float, per_layer(self, "quantile", None)))
        if self.loss not in ("quantile", "auto") or sorted(set(levels)) != list(levels):
            raise ValueError(
                "A list for quantile needs loss='quantile', and levels in ascending order, such as "
                f"[0.1, 0.5, 0.9]. They are {self.loss!r} and {self.quantile!r}."
            )
        return levels

    def _ignored_parameters(self) -> dict[str, str]:
        losses = {"power": "tweedie"}
        if isinstance(self.quantile, Real):
            losses["quantile"] = "quantile"
        unused = {name: f"to loss={loss!r}" for name, loss in losses.items() if loss != self.loss}
        return super()._ignored_parameters() | unused

    def partial_fit(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        recipe = self._ridge_recipe(self._checked_recipe())
        return self._partial_fit(recipe, self._labelled(X, y, sample_weight))

    partial_fit.__doc__ = _PARTIAL_FIT.format("")
    partial_fit = _requires_moments(partial_fit)  # type: ignore[assignment]
