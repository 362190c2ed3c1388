"""ELMs with local receptive fields, for images."""

from numbers import Integral
from typing import Any, Self

import numpy as np

from delm.compat import StrOptions
from delm.data.batch import Batch
from delm.estimators.base import Estimator, Unsupervised
from delm.estimators.parameters import (
    ACTIVATION,
    AUTO,
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    WHOLE,
    estimator,
    parameter,
    per_layer,
    per_stage,
    with_parameters,
)
from delm.estimators.ridge import Classifier, ClosedFormModel, Regressor
from delm.fitting.recipe import Recipe, Trainer
from delm.layers import Convolution
from delm.methods.filters import Filters
from delm.methods.random_layer import RandomLayer

# Gentle sines span the strongest products of the pooled values.
_HIDDEN_GAIN = 0.6


@with_parameters
class _WithFilters(Estimator):
    n_filters: Any = parameter(COUNT, "array-like", default=48, kw_only=False)
    filter_size: Any = parameter(COUNT, "array-like", default=5, kw_only=False)
    pool_size: Any = parameter(AUTO, COUNT, "array-like", default="auto", kw_only=False)
    padding: Any = parameter(AUTO, WHOLE, "array-like", default="auto")
    activation: str = parameter(ACTIVATION, default="identity")
    pooling: str = parameter(StrOptions({"sqrt", "mean", "max"}), default="sqrt")
    pool_stride: Any = parameter(AUTO, COUNT, "array-like", default="auto")
    pool_padding: Any = parameter(WHOLE, "array-like", default=0)
    pool_power: float = parameter(POSITIVE, default=0.5)

    def _stages(self, weights: Any, **settings: Any) -> list[Trainer]:
        """Make a trainer for each stage. Filters that were given are those of the first."""
        counts = per_layer(self, "n_filters", None)
        names = "filter_size", "padding", "pool_size", "pool_stride", "pool_padding"
        sizes: Any = zip(
            counts, *(per_stage(self, name, len(counts)) for name in names), strict=True
        )
        shared = self.activation, self.pooling, float(self.pool_power), self.weight_scale
        banks = [weights] + [weights if isinstance(weights, str) else "auto"] * (len(counts) - 1)
        return [
            Filters(*own, *shared, bank, depth == len(counts), **settings)  # type: ignore[call-arg]
            for depth, (own, bank) in enumerate(zip(sizes, banks, strict=True), 1)
        ]

    @property
    def components_(self) -> Any:
        stages = [layer for layer in self._network.layers() if isinstance(layer, Convolution)]
        filters = [np.moveaxis(stage.filters, -1, 0) for stage in stages]
        return filters[0] if isinstance(self.n_filters, Integral) else filters


@with_parameters
class _WithFilterBank(_WithFilters):
    weights: Any = parameter(
        StrOptions({"auto", "gaussian", "orthogonal", "patches", "autoencoder"}),
        "array-like",
        default="auto",
    )


@estimator
class LRFFeatures(_WithFilterBank, Unsupervised):
    """Local receptive fields: stages of convolution, an activation and pooling, with fixed filters.

    Pass it as any other estimator's `features`, to train and save the two as one model.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> delm.LRFFeatures(10, 3, 2, pool_stride=2).fit_transform(load_digits().images).shape
    (1797, 160)
    """

    def _recipe(self) -> Recipe:
        return Recipe(self._stages(self.weights))


@estimator
class LRFAutoencoder(_WithFilters, Unsupervised):
    """Filters learned in one pass: each rebuilds the images from the map f of one random filter.

    A filter is Σ patch·f / (C_X + Σ f²). With `standardize`, the patches are centred and whitened,
    or else all the filters come out alike. Give `components_` to an LRF-ELM as its `weights`.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> delm.LRFAutoencoder(10, 3).fit(load_digits().images).components_.shape
    (10, 3, 3, 1)
    """

    n_filters: Any = parameter(COUNT, default=48, kw_only=False)
    encoder_alpha: float = parameter(NOT_NEGATIVE, default=1.0)

    def _recipe(self) -> Recipe:
        return Recipe(
            self._stages("autoencoder", encoder_alpha=self.encoder_alpha, keeps_moments=True)
        )

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add images, giving the filters of one `fit` on them all. Any whitening stays fixed.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        y : ignored
        sample_weight : column name or array of shape (n_rows,), optional

        Returns
        -------
        self
        """
        return self._partial_fit(self._checked_recipe(), Batch.unlabelled(X, y, sample_weight))


@with_parameters
class _LRFELM(_WithFilterBank, ClosedFormModel):
    n_hidden: int | None = parameter(None, COUNT, default=None)

    def _recipe(self) -> Recipe:
        gain: Any = _HIDDEN_GAIN if self.standardize else "auto"
        hidden = [RandomLayer(self.n_hidden, "sine", "auto", gain)] if self.n_hidden else []
        return Recipe([*self._stages(self.weights), *hidden], self._ridge())


@estimator
class LRFELMClassifier(Classifier, _LRFELM):
    """LRF-ELM for labels: `LRFFeatures`, then `n_hidden` random sine units if any, then ridge.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> digits = load_digits()
    >>> X, y = digits.images, digits.target
    >>> model = delm.LRFELMClassifier(16, 3, random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.97
    True
    """


@estimator
class LRFELMRegressor(Regressor, _LRFELM):
    """LRF-ELM for real targets. `LRFELMClassifier` describes the layers."""
