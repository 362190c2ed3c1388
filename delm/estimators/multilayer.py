"""ML-ELM and H-ELM: stacks of ELM auto-encoders under a ridge readout."""

from collections.abc import Sequence
from dataclasses import field

import numpy as np

from delm.estimators.autoencoders import WithAutoencoders
from delm.estimators.parameters import (
    ACTIVATION,
    AUTO,
    COUNT,
    NOT_NEGATIVE,
    estimator,
    layer_sizes,
    parameter,
    per_layer,
    with_parameters,
)
from delm.estimators.ridge import Classifier, ClosedFormModel, Regressor, RidgeModel
from delm.fitting.recipe import Recipe
from delm.methods.autoencoder import Sparsity
from delm.methods.random_layer import RandomLayer


@with_parameters
class _MLELM(WithAutoencoders, ClosedFormModel):
    hidden_layer_sizes: int | Sequence[int] = parameter(
        COUNT, "array-like", default=(100, 1000), kw_only=False
    )
    activation: str = parameter(ACTIVATION, default="sine")
    encoder_alpha: float | str | Sequence[float | str] = parameter(
        AUTO, NOT_NEGATIVE, "array-like", default="auto"
    )

    def _recipe(self) -> Recipe:
        return Recipe(
            self._encoders(layer_sizes(self), self.activation), self._ridge(), is_stack=True
        )


@with_parameters
class _HELM(WithAutoencoders, RidgeModel):
    hidden_layer_sizes: int | str | Sequence[int | str] = parameter(
        AUTO, COUNT, "array-like", default=(100, 1000), kw_only=False
    )
    activation: str = parameter(ACTIVATION, default="sine")
    encoder_alpha: float | str | Sequence[float | str] = parameter(
        AUTO, NOT_NEGATIVE, "array-like", default="auto"
    )
    max_iter: int = parameter(COUNT, default=8)
    tol: float = parameter(NOT_NEGATIVE, default=1e-5)
    max_hidden: int = parameter(COUNT, default=4000)

    n_iter_: int = field(init=False)
    width_curve_: dict[str, np.ndarray] = field(init=False)

    def _recipe(self) -> Recipe:
        *lower, top = per_layer(self, "hidden_layer_sizes", None)
        if "auto" in lower:
            raise ValueError("Only the last of hidden_layer_sizes, which is random, can be 'auto'.")
        if not lower:
            raise ValueError(
                "hidden_layer_sizes needs two or more sizes: the auto-encoders', then the random "
                "layer's. For a random layer alone, use ELMClassifier or ELMRegressor."
            )
        encoders = self._encoders(
            list(map(int, lower)), "identity", sparsity=Sparsity(self.max_iter, self.tol)
        )
        n_units = self.max_hidden if top == "auto" else int(top)
        random = RandomLayer(n_units, self.activation, "orthogonal", self.weight_scale)
        return Recipe([*encoders, random], self._ridge(chooses_width=top == "auto"), is_stack=True)

    def _ignored_parameters(self) -> dict[str, str]:
        chooses_width = per_layer(self, "hidden_layer_sizes", None)[-1] == "auto"
        return super()._ignored_parameters() | (
            {} if chooses_width else {"max_hidden": "if the last size is 'auto'"}
        )


@estimator
class MLELMClassifier(Classifier, _MLELM):
    """A multilayer ELM (ML-ELM) classifier: a `StackedELMAutoencoder` under a ridge readout.

    The hidden layers are fitted one at a time, in closed form and without the labels. The model
    suits many correlated columns, such as pixels.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = delm.MLELMClassifier((50, 500), random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.95
    True
    """


@estimator
class MLELMRegressor(Regressor, _MLELM):
    """A multilayer ELM (ML-ELM) regressor: a `StackedELMAutoencoder` under a ridge readout."""


@estimator
class HELMClassifier(Classifier, _HELM):
    """A hierarchical ELM (H-ELM) classifier: sparse auto-encoders under an ELM.

    Linear `SparseELMAutoencoder` layers feed a random layer with orthogonal weights, and then a
    ridge readout. The last of `hidden_layer_sizes`, `activation` and `weight_scale` describe the
    random layer. `max_iter` is small on purpose: a few steps of FISTA fit only the input's
    strongest directions, which filters out noise.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = delm.HELMClassifier((50, 500), random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.95
    True
    """


@estimator
class HELMRegressor(Regressor, _HELM):
    """A hierarchical ELM (H-ELM) regressor. `HELMClassifier` describes the layers."""
