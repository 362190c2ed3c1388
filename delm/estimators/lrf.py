"""ELMs with local receptive fields, for images."""

from dataclasses import astuple, replace
from math import prod
from numbers import Integral
from typing import Any, Self

import numpy as np

from delm.compat import Interval, StrOptions
from delm.engine.inputs import open_rows
from delm.engine.passes import Engine
from delm.estimators.base import Estimator, Unsupervised
from delm.estimators.docs import documented
from delm.estimators.job import Fitted, Job
from delm.estimators.online import Online
from delm.estimators.parameters import (
    ACTIVATION,
    AUTO,
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    parameter,
    per_layer,
    with_parameters,
)
from delm.estimators.ridge_models import Classifier, Regressor
from delm.layers import Convolution
from delm.maths.images import Pair
from delm.maths.moments import Moments
from delm.training.filters import SAMPLE_ROWS, FilterTrainer
from delm.training.forecast import Work
from delm.training.random_layer import RandomTrainer
from delm.training.stack import trained_stack
from delm.training.survey import Needs

# Gentle sines span the strongest products of the pooled values.
_HIDDEN_GAIN = 0.6
_WHOLE = Interval(Integral, 0, None, closed="left")


@with_parameters
class _WithFilters(Estimator):
    n_filters: Any = parameter(COUNT, "array-like", default=48, kw_only=False)
    filter_size: Any = parameter(COUNT, "array-like", default=5, kw_only=False)
    pool_size: Any = parameter(AUTO, COUNT, "array-like", default="auto", kw_only=False)
    padding: Any = parameter(AUTO, _WHOLE, "array-like", default="auto")
    activation: str = parameter(ACTIVATION, default="identity")
    pooling: str = parameter(StrOptions({"sqrt", "mean", "max"}), default="sqrt")
    pool_stride: Any = parameter(AUTO, COUNT, "array-like", default="auto")
    pool_padding: Any = parameter(_WHOLE, "array-like", default=0)
    pool_power: float = parameter(POSITIVE, default=0.5)

    def _stages(self, job: Job) -> list[Convolution]:
        """With filters of zeros. Raises, before any work, if a window does not fit."""
        if job.extracted:
            raise ValueError("An LRF model makes its own features. Give n_filters several stages.")
        counts, layout, stages = per_layer(self, "n_filters", None), job.layout, list[Convolution]()
        names = ("filter_size", "padding", "pool_size", "pool_stride", "pool_padding")
        settings = zip(counts, *(self._pairs(name, len(counts)) for name in names), strict=True)
        for count, size, padding, pool_size, stride, pool_padding in settings:
            padding = _or(padding, ((size[0] - 1) // 2, (size[1] - 1) // 2))
            maps = [
                n + 2 * p - s + 1 for n, p, s in zip(astuple(layout), padding, size, strict=False)
            ]
            pool_size = _or(pool_size, _window(maps, is_last=len(stages) == len(counts) - 1))
            stages.append(
                Convolution(
                    np.zeros((*size, layout.channels, count), job.dtype),
                    np.zeros(count, job.dtype),
                    astuple(layout),
                    padding,
                    self.activation,
                    self.pooling,
                    pool_size,
                    _or(stride, ((pool_size[0] + 1) // 2, (pool_size[1] + 1) // 2)),
                    pool_padding,
                    float(self.pool_power),
                )
            )
            layout = stages[-1].output
        return stages

    def _pairs(self, name: str, n_stages: int) -> list[Any]:
        """For each stage, (height, width) or "auto"."""
        value = getattr(self, name)
        is_one = isinstance(value, str | Integral) or (n_stages == 1 and len(value) == 2)
        values = [value] * n_stages if is_one else list(value)
        pairs: list[Any] = [(item, item) if isinstance(item, Integral) else item for item in values]
        least = 0 if "padding" in name else 1
        if len(pairs) != n_stages or not all(
            pair == "auto" and name not in ("filter_size", "pool_padding")
            if isinstance(pair, str)
            else np.shape(pair) == (2,)
            and all(isinstance(n, Integral) and int(n) >= least for n in pair)
            for pair in pairs
        ):
            raise ValueError(
                f"{name} must be a whole number from {least} or a (height, width), or one of those "
                f"for each of the {n_stages} stages, but is {value!r}."
            )
        return [pair if isinstance(pair, str) else (int(pair[0]), int(pair[1])) for pair in pairs]

    def _filter_trainers(self, job: Job) -> list[FilterTrainer]:
        stages = self._stages(job)
        banks = [
            self._bank(stage) if not depth else self._upper_bank
            for depth, stage in enumerate(stages)
        ]
        return [
            FilterTrainer(
                job.engine,
                stage,
                depth,
                job.seed,
                bank,
                self.standardize,
                self.weight_scale,
                getattr(self, "encoder_alpha", 1.0),
            )
            for depth, (stage, bank) in enumerate(zip(stages, banks, strict=True))
        ]

    @property
    def _upper_bank(self) -> str:
        return self.weights if isinstance(self.weights, str) else "auto"

    def _bank(self, stage: Convolution) -> str | np.ndarray:
        if isinstance(self.weights, str):
            return self.weights
        filters, (*size, count) = np.asarray(self.weights, float), stage.filters.shape
        if filters.shape not in [(count, *size), (count, *size[:2]) * (size[2] == 1)]:
            raise ValueError(
                f"weights has shape {filters.shape}, but (n_filters, height, width, channels) is "
                f"{(count, *size)}. Set n_filters and filter_size to match."
            )
        return filters.reshape(count, -1).T

    def _filter_works(self, job: Job) -> list[Work]:
        is_learned = self._upper_bank == "autoencoder"
        stages = enumerate(self._stages(job), 1)
        return [Work(f"Filters of stage {i}", 1 + 2 * is_learned, s.flops) for i, s in stages]

    @property
    def components_(self) -> Any:
        stages = [layer for layer in self._layers() if isinstance(layer, Convolution)]
        filters = [np.moveaxis(stage.filters, -1, 0) for stage in stages]
        return filters[0] if isinstance(self.n_filters, Integral) else filters


def _or(setting: Any, automatic: Pair) -> Pair:
    return automatic if setting == "auto" else setting


def _window(maps: list[int], is_last: bool) -> Pair:
    """The last stage leaves about six values along the longer side. A lower one halves it."""
    side = max(2, 2 * round(max(maps) / 7)) if is_last else 3
    return max(1, min(side, maps[0])), max(1, min(side, maps[1]))


@with_parameters
class _WithFilterBank(_WithFilters):
    weights: Any = parameter(
        StrOptions({"auto", "gaussian", "orthogonal", "autoencoder"}), "array-like", default="auto"
    )


class _Extractor(_WithFilters, Unsupervised):
    def _works(self, job: Job) -> list[Work]:
        return self._filter_works(job)

    def _train(self, job: Job) -> Fitted:
        trainers = self._filter_trainers(job)
        data = job.survey(Needs(sample_rows=SAMPLE_ROWS))
        with trained_stack(job.engine, data, trainers, caches=False) as (chains, _):
            moments = trainers[0].moments
        attributes = {"patch_moments_": moments} if isinstance(self, LRFAutoencoder) else {}
        return Fitted(data.preprocessing, chains, attributes)


@documented
@with_parameters
class LRFFeatures(_WithFilterBank, _Extractor):
    """Local receptive fields: stages of convolution, an activation and pooling, with fixed filters.

    Pass it as any other estimator's `features`, to train and save the two as one model.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> delm.LRFFeatures(10, 3, 2, pool_stride=2).fit_transform(load_digits().images).shape
    (1797, 160)
    """


@documented
@with_parameters
class LRFAutoencoder(_Extractor):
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

    weights = "autoencoder"

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add images, giving the filters of one `fit` on them all. Any whitening stays fixed.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        y : ignored
        sample_weight : array of shape (n_rows,), optional

        Returns
        -------
        self
        """
        if self.augment:
            raise ValueError("partial_fit does not augment rows. Use fit, or set augment=None.")
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight)
        network, ((layer,),) = self._network, self._network.hidden
        assert isinstance(layer, Convolution)
        with Engine(self.verbose) as engine:
            trainer = FilterTrainer(
                engine,
                layer,
                0,
                network.seed,
                self.weights,
                self.standardize,
                self.weight_scale,
                self.encoder_alpha,
            )
            rows = open_rows(self._checked(X), None, sample_weight, engine.column)
            moments = trainer.patch_moments(rows.then(*network.preprocessing))
        moments.merge(Moments.restored(self.patch_moments_))
        self._network = replace(network, hidden=[(trainer.decoded(moments),)])
        self.patch_moments_: dict[str, Any] = moments.stored()
        return self


@with_parameters
class _LRFELM(_WithFilterBank, Online):
    n_hidden: int | None = parameter(None, COUNT, default=None)
    tol: float = parameter(POSITIVE, default=1e-4)

    def _sizes(self, job: Job) -> list[int]:
        return [stage.shape[1] for stage in self._stages(job)] + [self.n_hidden or 0] * bool(
            self.n_hidden
        )

    def _works(self, job: Job) -> list[Work]:
        sizes = self._sizes(job)
        inputs = None if self.n_hidden else prod(self._stages(job)[-1].filters.shape[:3])
        return self._filter_works(job) + self._readout_works(job, sizes, inputs)

    def _train(self, job: Job) -> Fitted:
        trainers: list[Any] = self._filter_trainers(job)
        if self.n_hidden:
            trainers.append(
                RandomTrainer(
                    job.engine,
                    n_units=self.n_hidden,
                    depth=len(trainers),
                    seed=job.seed,
                    activation="sine",
                    weights="auto",
                    weight_scale=_HIDDEN_GAIN if self.standardize else "auto",
                    standardize=self.standardize,
                    dtype=job.dtype,
                    follows_filters=True,
                )
            )
        data = self._survey(job, sample_rows=SAMPLE_ROWS)
        return self._train_stack(job, data, trainers, caches=False)


@documented
@with_parameters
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


@documented
@with_parameters
class LRFELMRegressor(Regressor, _LRFELM):
    """LRF-ELM for real targets. `LRFELMClassifier` describes the layers."""
