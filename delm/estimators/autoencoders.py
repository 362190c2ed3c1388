"""ELM auto-encoders, whose weights are solved from sums over the rows."""

from collections.abc import Sequence
from dataclasses import field
from functools import partial
from typing import Any

import numpy as np

from delm.data.input_spec import check_shape
from delm.data.inputs import as_features
from delm.engine.mapping import RowMap, map_rows
from delm.estimators.base import Estimator, Unsupervised
from delm.estimators.parameters import (
    ACTIVATION,
    AUTO,
    COUNT,
    NOT_NEGATIVE,
    estimator,
    layer_sizes,
    parameter,
    per_layer,
)
from delm.fitting.recipe import Recipe
from delm.input_types import Data
from delm.methods.autoencoder import Autoencoder, Sparsity


class WithAutoencoders(Estimator):
    """The base of the estimators whose hidden layers are ELM auto-encoders."""

    gain_: Any
    encoder_alpha_: Any

    def _encoders(self, sizes: list[int], activation: str, **settings: Any) -> list[Autoencoder]:
        """Return a trainer for each auto-encoder. `settings` are passed on to `Autoencoder`."""
        alphas = per_layer(self, "encoder_alpha", len(sizes))
        return [
            Autoencoder(
                n_units, activation, self.weight_scale, alpha, depth == len(sizes), **settings
            )
            for depth, (n_units, alpha) in enumerate(zip(sizes, alphas, strict=True), 1)
        ]

    @property
    def components_(self) -> Any:
        weights = [chain[-1].arrays()["weights"].T for chain in self._network.hidden]
        if not isinstance(self.gain_, list):
            return weights[0] / self.gain_
        return [matrix / gain for matrix, gain in zip(weights, self.gain_, strict=False)]


class _Autoencoder(WithAutoencoders, Unsupervised):
    def _ignored_parameters(self) -> dict[str, str]:
        return {} if self.standardize else {"weight_scale": "with standardize=True"}

    def inverse_transform(self, X: Data) -> Any:
        """Reconstruct rows from the output of `transform`, by least squares at each layer.

        Parameters
        ----------
        X : array of shape (n_rows, n_units)

        Returns
        -------
        rows : array of shape (n_rows, n_features)
            In the input's original units, but `normalize_rows` and `whiten` are not undone. A lazy
            Dask array for zarr or Dask input, and a NumPy array otherwise.
        """
        decoder, X = self._network.decoder, as_features(X)
        check_shape(type(self).__name__, "X", X.shape[1:], decoder[0].shape[:1])
        return map_rows(X, RowMap(decoder, partial(np.asarray, dtype=self._network.dtype)))


@estimator
class ELMAutoencoder(_Autoencoder):
    """An ELM auto-encoder, which learns features in closed form and without labels.

    It draws a random hidden layer H, solves Hβ ≈ X for β, and outputs g(Xβᵀ). If the numbers of
    units and inputs differ, β minimises ‖Hβ − X‖² + C_X‖β‖². If they are equal, β is the best fit
    with βᵀβ = I, and the output is the rotation Xβᵀ.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> X = load_digits().data
    >>> model = delm.ELMAutoencoder(20, random_state=0).fit(X)
    >>> model.inverse_transform(model.transform(X)).shape
    (1797, 64)
    """

    n_hidden: int = parameter(COUNT, default=100, kw_only=False)
    activation: str = parameter(ACTIVATION, default="sigmoid")
    encoder_alpha: float | str = parameter(AUTO, NOT_NEGATIVE, default="auto")

    def _recipe(self) -> Recipe:
        return Recipe(self._encoders([self.n_hidden], self.activation, decodes=True))


@estimator
class SparseELMAutoencoder(_Autoencoder):
    """An `ELMAutoencoder` with sparse weights: β minimises ‖Hβ − X‖² + C_X‖β‖₁, by FISTA.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> model = delm.SparseELMAutoencoder(100, random_state=0).fit(load_digits().data)
    >>> bool((model.components_ == 0).mean() > 0.4)
    True
    """

    n_hidden: int = parameter(COUNT, default=100, kw_only=False)
    activation: str = parameter(ACTIVATION, default="identity")
    encoder_alpha: float | str = parameter(AUTO, NOT_NEGATIVE, default="auto")
    max_iter: int = parameter(COUNT, default=2000)
    tol: float = parameter(NOT_NEGATIVE, default=1e-5)

    n_iter_: int = field(init=False)

    def _recipe(self) -> Recipe:
        sparsity = Sparsity(self.max_iter, self.tol)
        return Recipe(
            self._encoders([self.n_hidden], self.activation, sparsity=sparsity, decodes=True)
        )


@estimator
class StackedELMAutoencoder(_Autoencoder):
    """A stack of `ELMAutoencoder` layers, each trained on the output of the one before.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> delm.StackedELMAutoencoder((40, 10)).fit_transform(load_digits().data).shape
    (1797, 10)
    """

    hidden_layer_sizes: int | Sequence[int] = parameter(
        COUNT, "array-like", default=(200, 50), kw_only=False
    )
    activation: str = parameter(ACTIVATION, default="sigmoid")
    encoder_alpha: float | str | Sequence[float | str] = parameter(
        AUTO, NOT_NEGATIVE, "array-like", default="auto"
    )

    def _recipe(self) -> Recipe:
        return Recipe(
            self._encoders(layer_sizes(self), self.activation, decodes=True), is_stack=True
        )
