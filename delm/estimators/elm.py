"""The plain Extreme Learning Machine (ELM): one random hidden layer."""

from dataclasses import field
from typing import Any

import numpy as np

from delm.compat import StrOptions
from delm.estimators.base import Estimator, Unsupervised
from delm.estimators.parameters import (
    ACTIVATION,
    AUTO,
    COUNT,
    WHOLE,
    estimator,
    parameter,
    with_parameters,
)
from delm.estimators.ridge import Classifier, ClosedFormModel, Regressor
from delm.evaluation.coefficients import coefficients, is_linear
from delm.fitting.recipe import Recipe, Trainer
from delm.maths.weights import WEIGHTS
from delm.methods.random_layer import RandomLayer
from delm.methods.shaping import SHAPED_WEIGHTS
from delm.methods.skip_layer import USUAL_UNITS, Scaling, SkipLayer


@with_parameters
class _WithRandomLayer(Estimator):
    activation: str = parameter(ACTIVATION, default="relu")
    weights: str = parameter(StrOptions({*WEIGHTS, *SHAPED_WEIGHTS}), default="auto")

    def _layer(self, n_units: int) -> RandomLayer:
        return RandomLayer(n_units, self.activation, self.weights, self.weight_scale)


@estimator
class RandomFeatures(_WithRandomLayer, Unsupervised):
    """A random hidden layer as a transformer: H = g(XA + b), where A and b are random.

    This is the hidden layer of `ELMClassifier` and `ELMRegressor`, without their readout.

    Examples
    --------
    >>> import numpy as np, delm
    >>> delm.RandomFeatures(50, random_state=0).fit_transform(np.eye(3)).shape
    (3, 50)
    """

    n_hidden: int = parameter(COUNT, default=1000, kw_only=False)

    def _recipe(self) -> Recipe:
        return Recipe([self._layer(self.n_hidden)])


@with_parameters
class _ELM(_WithRandomLayer, ClosedFormModel):
    n_hidden: int | str | None = parameter(AUTO, WHOLE, None, default=None, kw_only=False)
    max_hidden: int = parameter(COUNT, default=4000)

    width_curve_: dict[str, np.ndarray] = field(init=False)

    def _recipe(self) -> Recipe:
        chooses_width = self.n_hidden == "auto"
        layer: Trainer = self._layer(self.max_hidden if chooses_width else int(self.n_hidden or 0))
        if not self.n_hidden:
            layer = Scaling() if self.n_hidden == 0 else SkipLayer(self._layer(USUAL_UNITS))
        return Recipe(
            [layer],
            self._ridge(chooses_width=chooses_width),
            has_default_size=self.n_hidden is None,
        )

    @property
    def coef_(self) -> Any:
        network = self._solved_network
        if not is_linear(network):
            raise AttributeError("coef_ is for a linear model of the columns. Set n_hidden=0.")
        table = coefficients(network).T
        is_array = isinstance(table, np.ndarray)
        if len(table) > 1 or (is_array and (self._goal == "labels" or network.output_shape)):
            names = network.levels or vars(self).get("classes_")
            return table if is_array or names is None else table.set_axis(list(names))
        return table[0] if is_array else table.iloc[0].rename("coef")

    def _ignored_parameters(self) -> dict[str, str]:
        unused = {} if self.n_hidden == "auto" else {"max_hidden": "to n_hidden='auto'"}
        if self.n_hidden == 0:
            unused |= dict.fromkeys(["activation", "weights", "weight_scale"], "to hidden units")
        return super()._ignored_parameters() | unused


@estimator
class ELMClassifier(Classifier, _ELM):
    """An Extreme Learning Machine classifier: a random hidden layer under a ridge readout.

    The hidden layer is H = g(XA + b), where A and b are random and never trained. The readout (the
    linear output layer) minimises ‖Hβ + t − T‖² + α‖β‖² in closed form, where t is the intercept
    and T codes the classes as ±1. The rows are streamed, so they need not fit in memory.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = delm.ELMClassifier(500, random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.95
    True
    """


@estimator
class ELMRegressor(Regressor, _ELM):
    """An Extreme Learning Machine regressor: a random hidden layer under a ridge readout.

    The hidden layer is H = g(XA + b), where A and b are random and never trained. The readout (the
    linear output layer) minimises ‖Hβ + t − y‖² + α‖β‖² in closed form, where t is the intercept. y
    may have several columns. The rows are streamed, so they need not fit in memory.

    Examples
    --------
    >>> import numpy as np, delm
    >>> X = np.linspace(-3, 3, 200)[:, None]
    >>> model = delm.ELMRegressor(100, activation="tanh", random_state=0).fit(X, np.sin(X[:, 0]))
    >>> model.predict([[1.0]]).round(3)
    array([0.841])
    """
