"""The multi-objective ELM auto-encoder (MO-ELMAE), and the MLMO-ELM networks stacked from it."""

from collections.abc import Callable, Sequence
from dataclasses import field
from numbers import Real
from typing import Any, Self

import numpy as np

from delm.compat import Interval, StrOptions
from delm.data.batch import Batch
from delm.engine.watching import Record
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
from delm.input_types import Data
from delm.methods.moelm.descent import PATIENCE
from delm.methods.moelm.stack import USUAL_SIZES, Stack
from delm.methods.moelm.trainer import USUAL_ENCODER_ALPHA, USUAL_LABEL_ALPHA, MultiObjective
from delm.readouts.warm_start import RETRAIN_RATIO, warm_start_update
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
    """The base class of `MOELMAutoencoder` and the MLMO-ELMs, which declares their parameters.

    Their layers minimise a weighted sum of three objectives: reconstruction, distances and labels.
    """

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
    callback: Callable[[Record], object] | None = parameter(callable, None, default=None)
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
    """A multi-objective ELM auto-encoder: one hidden layer, trained with or without labels.

    The layer's output is S = g(Xβ_Xᵀ). With a random orthonormal A, H = g(XA + b) and targets T, it
    minimises ::

        w_r/2 ‖Hβ_X − X‖² + w_d/2 ‖S − XA‖² + w_l/2 ‖Sβ_T − T‖² + C_X/2 ‖β_X‖² + C_T/2 ‖β_T‖²

    The first three are the reconstruction, distance and label terms. By default it uses only the
    label term if y is given, and only the other two if not. `start` chooses between minibatch
    training, and alternating a ridge solve for β_T with L-BFGS steps on β_X.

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
        X: Data,
        y: Data | None = None,
        sample_weight: Data | None = None,
        X_val: Data | None = None,
        y_val: Data | None = None,
        *,
        sample_weight_val: Data | None = None,
    ) -> Self:
        """Train the layer, streaming the rows on local threads or on the current Dask cluster.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        y : column name, list of names, or array of shape (n_rows,) or (n_rows, n_targets), optional
            Floats, or several columns, are regression targets. Anything else is class labels.
        sample_weight : column name or array of shape (n_rows,), optional
        X_val, y_val : arrays, optional
            A validation set for early stopping. By default some rows of X are held out.
        sample_weight_val : column name or array, optional
            The weights of `X_val`.

        Returns
        -------
        self
        """
        return self._fit(
            Batch(X, y, sample_weight), Batch.of_validation(X_val, y_val, sample_weight_val)
        )

    def _recipe(self) -> Recipe:
        return Recipe([Stack(self._trainers([self.n_hidden]), self.start)])

    def _ignored_parameters(self) -> dict[str, str]:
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
            name: kind(getattr(self, name))
            for name, kind in kinds.items()
            if getattr(self, name) != "auto"
        }
        stack = Stack(trainers, self.start, chooses, given)
        return Recipe([stack], ridge, has_default_size=chooses, is_stack=True)

    def _fit(self, rows: Batch, validation: Batch | None = None, is_warm: bool = False) -> Self:
        """Fit the model. A warm start corrects an ensemble or a monotone model, keeping its layers.

        With `RETRAIN_RATIO` times as many rows as before, such a model is fitted afresh instead.
        A warm start of any other network continues its training.
        """
        if not (self.warm_start and self.__sklearn_is_fitted__()):
            return super()._fit(rows, validation)
        recipe, network = self._checked_recipe(rows.X), self._network
        is_average = recipe.blends_baselines and self.early_stopping and self.start_ == "minibatch"
        if not (is_average or network.constraints) or self.checkpoint:
            return super()._fit(rows, validation)
        if len(rows) >= RETRAIN_RATIO * (network.n_rows or np.inf):
            return Estimator._fit(self, rows, validation)
        fitted = warm_start_update(recipe, self._fitted, rows, validation)
        return self._set_fitted(fitted) if fitted else super()._fit(rows, validation)


@estimator
class MLMOELMClassifier(Classifier, _MLMOELM):
    """A multilayer multi-objective ELM (MLMO-ELM) classifier, whose hidden layers learn from y.

    It is usually delm's most accurate model for tables. By default it averages small neural
    networks, each trained by minibatches on all the cross-validation folds but one, and blends in a
    linear model where that helps. With given `hidden_layer_sizes`, it is one network under a ridge
    readout. With ``start="random"``, it is the published method: a stack of `MOELMAutoencoder`
    layers, each trained in turn by L-BFGS.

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
    """A multilayer multi-objective ELM (MLMO-ELM) regressor, whose hidden layers learn from y.

    It is usually delm's most accurate model for tables. By default it averages small neural
    networks, each trained by minibatches on all the cross-validation folds but one, and blends in a
    linear model where that helps. With given `hidden_layer_sizes`, it is one network under a ridge
    readout. With ``start="random"``, it is the published method: a stack of `MOELMAutoencoder`
    layers, each trained in turn by L-BFGS.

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
