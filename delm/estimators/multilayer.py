"""ML-ELM and H-ELM: closed-form auto-encoders under a ridge readout."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np

from delm.estimators.autoencoders import WithAutoencoders
from delm.estimators.docs import documented
from delm.estimators.job import Fitted, Job
from delm.estimators.online import Online
from delm.estimators.parameters import (
    ACTIVATION,
    AUTO,
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    layer_sizes,
    parameter,
    per_layer,
    with_parameters,
)
from delm.estimators.ridge_models import Classifier, Regressor
from delm.training.autoencoder import Sparsity
from delm.training.forecast import Work
from delm.training.random_layer import RandomTrainer


@with_parameters
class _MLELM(WithAutoencoders, Online):
    hidden_layer_sizes: int | Sequence[int] = parameter(
        COUNT, "array-like", default=(100, 1000), kw_only=False
    )
    activation: str = parameter(ACTIVATION, default="sine")
    encoder_alpha: float | str | Sequence[float | str] = parameter(
        AUTO, NOT_NEGATIVE, "array-like", default="auto"
    )
    tol: float = parameter(POSITIVE, default=1e-4)

    def _works(self, job: Job) -> list[Work]:
        sizes = layer_sizes(self)
        return self._encoder_works(job, sizes) + self._readout_works(job, sizes)

    def _train(self, job: Job) -> Fitted:
        sizes = layer_sizes(self)
        trainers = self._trainers(job, sizes)
        fitted = self._train_stack(job, self._survey(job), trainers)
        return fitted.reporting(**self._report(trainers))


@with_parameters
class _HELM(WithAutoencoders, Online):
    hidden_layer_sizes: Any = parameter(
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

    @property
    def _picks_width(self) -> bool:
        return per_layer(self, "hidden_layer_sizes", None)[-1] == "auto"

    def _sizes(self) -> list[int]:
        *lower, top = per_layer(self, "hidden_layer_sizes", None)
        if "auto" in lower:
            raise ValueError("Only the last of hidden_layer_sizes, which is random, can be 'auto'.")
        if not lower:
            raise ValueError(
                "hidden_layer_sizes needs two or more sizes: the auto-encoders', then the random "
                "layer's. For a random layer alone, use ELMClassifier or ELMRegressor."
            )
        return [*map(int, lower), self.max_hidden if top == "auto" else int(top)]

    def _works(self, job: Job) -> list[Work]:
        sizes = self._sizes()
        return self._encoder_works(job, sizes[:-1]) + self._readout_works(job, sizes)

    def _train(self, job: Job) -> Fitted:
        *lower, top = self._sizes()
        sparsity = Sparsity(self.max_iter, self.tol)
        encoders = self._trainers(job, lower, activation="identity", sparsity=sparsity)
        random = RandomTrainer(
            job.engine,
            n_units=top,
            depth=len(lower),
            seed=job.seed,
            activation=self.activation,
            weights="orthogonal",
            weight_scale=self.weight_scale,
            standardize=self.standardize,
            dtype=job.dtype,
        )
        fitted = self._train_stack(job, self._survey(job), [*encoders, random])
        n_steps = max(encoder.n_steps for encoder in encoders)
        return fitted.reporting(**self._report(encoders), n_iter_=n_steps)


@documented
@with_parameters
class MLELMClassifier(Classifier, _MLELM):
    """ML-ELM for labels: a `StackedELMAutoencoder` under a ridge readout.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = delm.MLELMClassifier((50, 500), random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.95
    True
    """


@documented
@with_parameters
class MLELMRegressor(Regressor, _MLELM):
    """ML-ELM for real targets: a `StackedELMAutoencoder` under a ridge readout."""


@documented
@with_parameters
class HELMClassifier(Classifier, _HELM):
    """H-ELM for labels: linear `SparseELMAutoencoder` layers under an ELM with orthogonal weights.

    The last of `hidden_layer_sizes` is the ELM's, and so are `activation` and `weight_scale`.
    FISTA is stopped early on purpose: few steps fit only the input's strong directions.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = delm.HELMClassifier((50, 500), random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.95
    True
    """


@documented
@with_parameters
class HELMRegressor(Regressor, _HELM):
    """H-ELM for real targets. `HELMClassifier` describes the layers."""
