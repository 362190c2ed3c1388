"""The multi-objective auto-encoder, and the networks stacked from it."""

from collections.abc import Sequence
from dataclasses import field
from numbers import Real
from typing import Any, Self

import numpy as np

from delm.compat import Interval, StrOptions
from delm.data.batch import Batch
from delm.estimators.base import Estimator
from delm.estimators.parameters import (
    ACTIVATION,
    AUTO,
    COUNT,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    estimator,
    layer_sizes,
    parameter,
    per_layer,
    with_parameters,
)
from delm.estimators.ridge import LOSS, Classifier, Regressor, RidgeModel
from delm.fitting.recipe import Recipe
from delm.methods.moelm.descent import PATIENCE
from delm.methods.moelm.stack import USUAL_SIZES, Stack
from delm.methods.moelm.trainer import USUAL_ENCODER_ALPHA, USUAL_LABEL_ALPHA, MultiObjective
from delm.readouts.warm_start import OUTGROWN, refreshed
from delm.training.loop import Stopping

PerLayer = float | Sequence[float]

_PER_LAYER = (
    "reconstruction_weight",
    "distance_weight",
    "label_weight",
    "encoder_alpha",
    "label_alpha",
)


@with_parameters
class _MultiObjective(Estimator):
    """Turns the parameters into one trainer per layer."""

    activation: str = parameter(AUTO, ACTIVATION, default="auto")
    start: str = parameter(StrOptions({"auto", "random", "minibatch"}), default="auto")
    reconstruction_weight: PerLayer | str = parameter(
        AUTO, NOT_NEGATIVE, "array-like", default="auto"
    )
    distance_weight: PerLayer | str = parameter(AUTO, NOT_NEGATIVE, "array-like", default="auto")
    label_weight: PerLayer = parameter(NOT_NEGATIVE, "array-like", default=1.0)
    encoder_alpha: PerLayer = parameter(NOT_NEGATIVE, "array-like", default=USUAL_ENCODER_ALPHA)
    label_alpha: PerLayer = parameter(NOT_NEGATIVE, "array-like", default=USUAL_LABEL_ALPHA)
    encoder_bias: bool = parameter("boolean", default=True)
    max_iter: int | Sequence[int] = parameter(COUNT, "array-like", default=100)
    tol: float = parameter(NOT_NEGATIVE, default=3e-3)
    early_stopping: bool = parameter("boolean", default=True)
    validation_fraction: float = parameter(FRACTION, default=0.2)
    max_time: float | None = parameter(POSITIVE, None, default=None)
    callback: Any = parameter(callable, None, default=None)
    warm_start: bool = parameter("boolean", default=False)

    start_: str = field(init=False)
    n_iter_: int = field(init=False)
    history_: Any = field(init=False)

    def _trainers(self, sizes: list[int]) -> list[MultiObjective]:
        shared = self.activation, self.weight_scale, bool(self.encoder_bias)
        columns = (per_layer(self, name, len(sizes)) for name in ("max_iter", *_PER_LAYER))
        return [
            MultiObjective(
                n_units,
                *shared,
                Stopping(int(n_rounds), self.tol, self.early_stopping, PATIENCE),
                *terms,
            )
            for n_units, n_rounds, *terms in zip(sizes, *columns, strict=True)
        ]

    def _fit(self, rows: Batch, validation: Batch | None = None, is_warm: bool = False) -> Self:
        return super()._fit(rows, validation, self.warm_start)


@estimator
class MOELMAutoencoder(_MultiObjective):
    """A hidden layer S = g(Xβ_Xᵀ), learned from up to three objectives.

    With a random orthonormal A and H = g(XA + b), it minimises ::

        w_r/2 ‖Hβ_X − X‖² + w_d/2 ‖S − XA‖² + w_l/2 ‖Sβ_T − T‖² + C_X/2 ‖β_X‖² + C_T/2 ‖β_T‖²

    by ridge for β_T and L-BFGS for β_X, in turn. Without y, the third term is left out.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> delm.MOELMAutoencoder(8, random_state=0).fit(X, y).transform(X).shape
    (150, 8)
    """

    n_hidden: int = parameter(COUNT, default=100, kw_only=False)

    _goal = "any"

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        *,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train the layer, streaming the rows on Dask's threads or on the current cluster.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        y : column name, list of names, or array of shape (n_rows,) or (n_rows, n_targets), optional
            Floats, or several columns, are real targets. Anything else is labels.
        sample_weight : column name or array of shape (n_rows,), optional
        X_val, y_val : arrays, optional
            Rows for stopping early. By default some rows of X are held out.
        sample_weight_val : column name or array, optional
            The weights of those rows.

        Returns
        -------
        self
        """
        return self._fit(
            Batch(X, y, sample_weight), Batch.of_validation(X_val, y_val, sample_weight_val)
        )

    def _recipe(self) -> Recipe:
        return Recipe([Stack(self._trainers([self.n_hidden]), self.start)])

    def _unused(self) -> dict[str, str]:
        return {} if self.early_stopping else {"validation_fraction": "with early_stopping=True"}


@with_parameters
class _MLMOELM(_MultiObjective, RidgeModel):
    hidden_layer_sizes: int | str | Sequence[int] = parameter(
        AUTO, COUNT, "array-like", default="auto", kw_only=False
    )
    n_members: int | str = parameter(AUTO, COUNT, default="auto")
    learning_rate: float | str = parameter(AUTO, POSITIVE, default="auto")
    dropout: float | str = parameter(AUTO, Interval(Real, 0, 1, closed="left"), default="auto")

    def _recipe(self) -> Recipe:
        sizes = per_layer(self, "hidden_layer_sizes", None)
        if "auto" in sizes and len(sizes) > 1:
            raise ValueError("hidden_layer_sizes must be 'auto' as a whole, or have every size.")
        chooses = "auto" in sizes
        trainers = self._trainers(list(USUAL_SIZES) if chooses else layer_sizes(self))
        ridge = self._ridge(untuned_alpha=float(trainers[-1].label_alpha))
        kinds = {"n_members": int, "learning_rate": float, "dropout": float}
        given = {
            k: kind(value) for k, kind in kinds.items() if (value := getattr(self, k)) != "auto"
        }
        stack = Stack(trainers, self.start, chooses, given)
        return Recipe([stack], ridge, has_default_size=chooses, is_stack=True)

    def _fit(self, rows: Batch, validation: Batch | None = None, is_warm: bool = False) -> Self:
        """In a warm start, correct an average of members, and go on training any other network."""
        if not (self.warm_start and self.__sklearn_is_fitted__()):
            return super()._fit(rows, validation)
        recipe, network = self._checked_recipe(rows.X), self._network
        is_average = recipe.mixes_candidates and self.early_stopping and self.start_ == "minibatch"
        if not (is_average or network.constraints) or self.checkpoint:
            return super()._fit(rows, validation)
        if len(rows) >= OUTGROWN * (network.n_rows or np.inf):
            return Estimator._fit(self, rows, validation)
        fitted = refreshed(recipe, self._fitted, rows, validation)
        return self._adopt(fitted) if fitted else super()._fit(rows, validation)


@estimator
class MLMOELMClassifier(Classifier, _MLMOELM):
    """MLMO-ELM for labels: a stack of `MOELMAutoencoder` layers under a ridge readout.

    By default it averages small networks, each trained by minibatches on all the cross-validation
    folds but one, and mixes in a linear model where that helps.
    With ``start="random"``, L-BFGS trains each layer in turn.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = delm.MLMOELMClassifier((30, 60), random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.93
    True
    """

    loss: str = parameter(LOSS, default="auto")


@estimator
class MLMOELMRegressor(Regressor, _MLMOELM):
    """MLMO-ELM for real targets: a stack of `MOELMAutoencoder` layers under a ridge readout.

    By default it averages small networks, each trained by minibatches on all the cross-validation
    folds but one, and mixes in a linear model where that helps.
    With ``start="random"``, L-BFGS trains each layer in turn.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import make_friedman1
    >>> X, y = make_friedman1(2000, noise=1, random_state=0)
    >>> model = delm.MLMOELMRegressor((20, 20), random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.9
    True
    """

    loss: str = parameter(LOSS, default="auto")
