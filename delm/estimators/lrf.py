"""ELMs for images, with local receptive fields (LRF): fixed convolution filters and pooling."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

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
from delm.input_types import Data
from delm.layers import Convolution
from delm.methods.filters import Filters
from delm.methods.random_layer import RandomLayer

# The `weight_scale` of the sine units. At a small scale they approximate the strongest products of
# the pooled values.
_HIDDEN_GAIN = 0.6
# A number, a (height, width) or "auto"; or one of those for each stage.
_Size = int | str | Sequence[int | str | Sequence[int]]


@with_parameters
class _WithFilters(Estimator):
    n_filters: int | Sequence[int] = parameter(COUNT, "array-like", default=48, kw_only=False)
    filter_size: _Size = parameter(COUNT, "array-like", default=5, kw_only=False)
    pool_size: _Size = parameter(AUTO, COUNT, "array-like", default="auto", kw_only=False)
    padding: _Size = parameter(AUTO, WHOLE, "array-like", default="auto")
    activation: str = parameter(ACTIVATION, default="identity")
    pooling: str = parameter(StrOptions({"sqrt", "mean", "max"}), default="sqrt")
    pool_stride: _Size = parameter(AUTO, COUNT, "array-like", default="auto")
    pool_padding: _Size = parameter(WHOLE, "array-like", default=0)
    pool_power: float = parameter(POSITIVE, default=0.5)

    def _stages(self, weights: str | ArrayLike, **settings: Any) -> list[Trainer]:
        """Return a trainer for each convolution stage. An array of `weights` is for the first."""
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
    def components_(self) -> np.ndarray | list[np.ndarray]:
        stages = [layer for layer in self._network.layers() if isinstance(layer, Convolution)]
        filters = [np.moveaxis(stage.filters, -1, 0) for stage in stages]
        return filters[0] if isinstance(self.n_filters, Integral) else filters


@with_parameters
class _WithFilterBank(_WithFilters):
    weights: str | ArrayLike = parameter(
        StrOptions({"auto", "gaussian", "orthogonal", "patches", "autoencoder"}),
        "array-like",
        default="auto",
    )


@estimator
class LRFFeatures(_WithFilterBank, Unsupervised):
    """Image features from local receptive fields (LRF): fixed convolution filters and pooling.

    Each stage applies a convolution, an activation and pooling. The filters are random or are cut
    from the images, and are not trained by gradients. Pass it as another estimator's `features`, to
    fit and save the two as one model.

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
    """Convolution filters that are learned in one pass, by an ELM auto-encoder on image patches.

    Each filter reconstructs the patches from the response f of one random filter, so it is Σ
    patch·f / (C_X + Σ f²). With `standardize`, the patches are first centred and whitened. Without
    that, all the filters come out alike. Pass `components_` as an LRF-ELM's `weights`.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> delm.LRFAutoencoder(10, 3).fit(load_digits().images).components_.shape
    (10, 3, 3, 1)
    """

    n_filters: int = parameter(COUNT, default=48, kw_only=False)
    encoder_alpha: float = parameter(NOT_NEGATIVE, default=1.0)

    def _recipe(self) -> Recipe:
        return Recipe(
            self._stages("autoencoder", encoder_alpha=self.encoder_alpha, keeps_moments=True)
        )

    def partial_fit(
        self, X: Data, y: Data | None = None, sample_weight: Data | None = None
    ) -> Self:
        """Add images, so that the filters are those of one `fit` on all the images so far.

        The transform of `whiten=True` stays as the first call fitted it.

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
        gain: float | str = _HIDDEN_GAIN if self.standardize else "auto"
        hidden = [RandomLayer(self.n_hidden, "sine", "auto", gain)] if self.n_hidden else []
        return Recipe([*self._stages(self.weights), *hidden], self._ridge())


@estimator
class LRFELMClassifier(Classifier, _LRFELM):
    """An ELM image classifier with local receptive fields (LRF-ELM).

    It computes `LRFFeatures`, then an optional layer of `n_hidden` random sine units, and then a
    ridge readout.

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
    """An ELM image regressor with local receptive fields. `LRFELMClassifier` describes it."""
