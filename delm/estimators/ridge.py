"""Classifiers and regressors that end in a ridge readout, and so can go on learning."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.exceptions import NotFittedError

from delm.compat import Interval, Options, StrOptions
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
from delm.fitting.recipe import Fitted, Recipe
from delm.losses import LOSSES, LogLoss, Loss, Quantile, Tweedie
from delm.readouts.online import Online, require_plain, require_sums
from delm.readouts.penalty import Penalty
from delm.readouts.ridge import Ridge

LOSS = StrOptions({"auto", *LOSSES})

_PARTIAL_FIT = """Learn from more rows, as if they had been in one `fit` with all the earlier ones.

        The readout is solved when it is next needed. Until the model has seen 10,000 rows (fewer
        if they are very wide), it keeps them and fits its scaling and layers to them again each
        time their number doubles. A batch that is refused leaves the model as it was.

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
            Labels to expect. Once any are given, others are refused. Without it, a new class may
            come at any time."""


class _unless_moments_are_gone:
    """A method that a model without its moments lacks. Unlike `available_if`, it says why."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, model: "RidgeModel | None", owner: type) -> Any:
        if model is not None and model.__sklearn_is_fitted__():
            model._require_moments(self._method.__name__)
        return self._method.__get__(model, owner)


@with_parameters
class RidgeModel(Predictor):
    alpha: float | str | Sequence[float] = parameter(
        AUTO, NOT_NEGATIVE, "array-like", default="auto"
    )
    l1_ratio: float = parameter(Interval(Real, 0, 1, closed="both"), default=0.0)
    loss: str = parameter(LOSS, default="squared_error")
    solver: str = parameter(StrOptions({"auto", "direct", "dual", "cg"}), default="auto")
    keep_moments: bool = parameter("boolean", default=False)
    forgetting_factor: float = parameter(Interval(Real, 0, 1, closed="right"), default=1.0)
    validation_fraction: float = parameter(FRACTION, default=0.2)
    interactions: Any = parameter(AUTO, Options(Integral, {0}), list, tuple, default="auto")
    monotonic_cst: Any = parameter(None, dict, "array-like", default=None)
    offset: str | int | None = parameter(None, str, WHOLE, default=None)

    solver_: str = field(init=False)
    validation_losses_: dict[str, float] = field(init=False)
    interactions_: list[tuple[Any, ...]] = field(init=False)

    def _whole_recipe(self, X: Any = None) -> Recipe:
        return replace(super()._whole_recipe(X), interactions=combinations(self.interactions))

    def _ridge(self, **settings: Any) -> Ridge:
        penalty = Penalty.of(self.alpha, self.l1_ratio)
        return Ridge(penalty, self.solver, self._loss(), self.keep_moments, **settings)

    def _loss(self) -> Loss | None:
        if self.loss != "auto":
            return LOSSES[self.loss]()
        return LogLoss() if self.offset is not None and self._goal == "labels" else None

    def _ridge_recipe(self, recipe: Recipe) -> Recipe:
        """Give the recipe a ridge readout, which updates need, if it has another head."""
        return recipe if isinstance(recipe.head, Ridge) else replace(recipe, head=self._ridge())

    def _unused(self) -> dict[str, str]:
        holds_out = getattr(self, "early_stopping", False) or self.augment
        if holds_out or getattr(self._recipe().head, "tunes", False):
            return {}
        return {"validation_fraction": "when rows are held out, to tune or to stop early"}

    @property
    def _online(self) -> Online:
        return Online(self._ridge_recipe(self._whole_recipe()), super()._current())

    def _current(self, calibration: bool = False) -> Fitted:
        learner = super()._current().learner
        if learner is not None and (
            calibration or not (learner.is_solved and learner.stream.count)
        ):
            self._online.refresh(calibration)
        return self._fitted

    def _require_moments(self, action: str, or_else: str = "") -> None:
        if super()._current().learner is None:
            raise NotFittedError(
                f"{action} needs the moments, and this model was fitted without keeping them. "
                f"Fit with keep_moments=True, or begin with partial_fit{or_else}."
            )

    def _updating(self, action: str) -> Online:
        require_sums(self._ridge_recipe(self._whole_recipe()), action)
        self._require_moments(action)
        return self._online

    @property
    def n_hidden_(self) -> int:
        return self._network.widths[-1]

    @property
    def alpha_(self) -> float:
        return float(self._solved("alpha_"))

    @property
    def alpha_curve_(self) -> dict[str, np.ndarray]:
        return dict(self._solved("alpha_curve_"))

    def _solved(self, name: str) -> Any:
        if self._readout and name not in self._fitted.attributes:
            raise AttributeError(f"There is no {name}, because alpha was not chosen or used.")
        return self._fitted.attributes[name]

    def merge(self, other: Self) -> Self:
        """Add all that another model has learned, as if this one had seen its rows too.

        Only the readout changes. `other` stays as it is.

        Parameters
        ----------
        other : estimator
            It must have the same hidden layers: start it from `empty_copy`, or give both ELMs one
            `random_state` and `standardize=False`. Both must hold their moments.

        Returns
        -------
        self
        """
        online = self._updating("merge")
        if type(other) is not type(self):
            raise TypeError(f"Cannot merge a {type(other).__name__} into a {type(self).__name__}.")
        if other is self:
            raise ValueError("Merging a model with itself would count its rows twice.")
        online.merge(other._updating("merge").fitted)
        return self._adopt(online.fitted)

    def forget(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Remove rows, leaving the readout that a fit without them gives at the same alpha.

        Only the readout changes: the scaling and any learned layers still reflect the rows.

        Parameters
        ----------
        X, y, sample_weight : arrays, or a data frame and column names
            The rows, exactly as they were learned.

        Returns
        -------
        self
        """
        self._updating("forget").forget(self._labelled(X, y, sample_weight))
        return self._adopt(self._fitted)

    def empty_copy(self) -> Self:
        """Make a model with these hidden layers and no rows, to train elsewhere and `merge`.

        Train it with `partial_fit`, since `fit` would make new layers. If this model is in its
        warm-up, that ends, so that the two keep the same layers.

        Returns
        -------
        model : an estimator that can `transform` and `save`, but cannot predict yet
        """
        if super()._current().learner is None:
            _ = self.alpha_
        empty, self._fitted.warm_up = self._online.emptied(), None
        for name in ("classes_", "alpha_", "alpha_curve_"):
            empty.attributes.pop(name, None)
        return copy.copy(self)._adopt(empty)

    def prune(self, n_units: int, X: Any = None, y: Any = None, sample_weight: Any = None) -> Self:
        """Keep the last hidden layer's most useful units, and solve the readout again at `alpha_`.

        Units are picked one by one, each for lowering the training objective most.

        Parameters
        ----------
        n_units : int
        X, y, sample_weight : arrays, or a data frame and column names, optional
            The training rows, which are needed unless the model holds its moments.

        Returns
        -------
        self
        """
        if not isinstance(n_units, Integral) or not 1 <= n_units <= self.n_hidden_:
            raise ValueError(f"n_units must be from 1 to {self.n_hidden_}, not {n_units!r}.")
        alpha, online = self.alpha_, self._online
        require_sums(online.recipe, "prune", adds_rows=False)
        rows = None if X is None and y is None else self._labelled(X, y, sample_weight)
        if rows is None:
            self._require_moments("prune", ", or pass the training rows")
        return self._adopt(online.pruned(int(n_units), alpha, rows))

    def kfold_scores(
        self, X: Any, y: Any, sample_weight: Any = None, *, cv: Any = 5, scoring: str | None = None
    ) -> np.ndarray:
        """Cross-validate the readout on these hidden layers, at `alpha_`.

        One pass gives every fold's moments, and from them its squared error. Accuracy takes a
        second pass, which only predicts. The model does not change.

        Parameters
        ----------
        X, y, sample_weight : arrays, or a data frame and column names
        cv : int or array of shape (n_rows,), default=5
            The number of folds, to which rows go by a hash of their content; or each row's fold.
        scoring : {"accuracy", "r2", "mse"}, optional
            By default, that of `score`. Rows count by their weights, class weights included.

        Returns
        -------
        scores : ndarray of shape (n_folds,)
        """
        return self._cross_validated(
            k_fold_scores, self._labelled(X, y, sample_weight, cv), scoring
        )

    def loo_score(
        self, X: Any, y: Any, sample_weight: Any = None, *, scoring: str | None = None
    ) -> float:
        """Score each row by the readout fitted without it: exact leave-one-out, in two passes.

        The hidden layers and `alpha_` stay fixed, and the model does not change.

        Parameters
        ----------
        X, y, sample_weight : arrays, or a data frame and column names
        scoring : {"accuracy", "r2", "mse"}, optional
            By default, that of `score`. Rows count by their weights, class weights included.

        Returns
        -------
        score : float
        """
        return float(
            self._cross_validated(leave_one_out_score, self._labelled(X, y, sample_weight), scoring)
        )

    def _cross_validated(
        self, method: Callable[..., Any], rows: Any, scoring: str | None
    ) -> np.ndarray:
        scorer = self._scorer
        require_plain(scorer.recipe, "Cross-validating the readout")
        return np.asarray(method(scorer, self._fitted.attributes.get("alpha_"), rows, scoring))


@with_parameters
class ClosedFormModel(RidgeModel):
    """A model whose layers do not iterate, so that `tol` is that of its readout."""

    tol: float = parameter(POSITIVE, default=1e-4)

    def _ridge(self, **settings: Any) -> Ridge:
        return super()._ridge(tol=self.tol, **settings)

    def _unused(self) -> dict[str, str]:
        iterates = self.solver in ("auto", "cg")
        return super()._unused() | ({} if iterates else {"tol": "to solver='cg'"})


@with_parameters
class Classifier(Classifying, RidgeModel):
    class_weight: Any = parameter(None, dict, StrOptions({"balanced"}), default=None)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        recipe = self._ridge_recipe(self._checked_recipe())
        return self._partial_fit(recipe, self._labelled(X, y, sample_weight), classes)

    partial_fit.__doc__ = _PARTIAL_FIT.format(_CLASSES)
    partial_fit = _unless_moments_are_gone(partial_fit)  # type: ignore[assignment]


@with_parameters
class Regressor(Regressing, RidgeModel):
    power: float = parameter(Interval(Real, 1, 2, closed="both"), default=1.5)
    quantile: float | Sequence[float] = parameter(FRACTION, "array-like", default=0.5)
    exposure: str | int | None = parameter(None, str, WHOLE, default=None)

    def _loss(self) -> Loss | None:
        if not isinstance(self.quantile, Real):
            return Quantile(self._levels())
        own = {"tweedie": Tweedie(float(self.power)), "quantile": Quantile(float(self.quantile))}
        return own.get(self.loss) or super()._loss()

    def _levels(self) -> tuple[float, ...]:
        levels = tuple(map(float, per_layer(self, "quantile", None)))
        if self.loss not in ("quantile", "auto") or sorted(set(levels)) != list(levels):
            raise ValueError(
                "A list for quantile needs loss='quantile', and levels in ascending order, such as "
                f"[0.1, 0.5, 0.9]. They are {self.loss!r} and {self.quantile!r}."
            )
        return levels

    def _unused(self) -> dict[str, str]:
        losses = {"power": "tweedie"} | (
            {"quantile": "quantile"} if isinstance(self.quantile, Real) else {}
        )
        unused = {name: f"to loss={loss!r}" for name, loss in losses.items() if loss != self.loss}
        return super()._unused() | unused

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        recipe = self._ridge_recipe(self._checked_recipe())
        return self._partial_fit(recipe, self._labelled(X, y, sample_weight))

    partial_fit.__doc__ = _PARTIAL_FIT.format("")
    partial_fit = _unless_moments_are_gone(partial_fit)  # type: ignore[assignment]
