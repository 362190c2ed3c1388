"""The closed-form auto-encoders."""

import warnings
from collections.abc import Sequence
from dataclasses import field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from delm.engine.inputs import as_features
from delm.engine.mapping import RowMap, map_rows
from delm.estimators.base import Estimator, Unsupervised
from delm.estimators.docs import documented
from delm.estimators.job import Fitted, Job
from delm.estimators.parameters import (
    ACTIVATION,
    AUTO,
    COUNT,
    NOT_NEGATIVE,
    layer_sizes,
    parameter,
    per_layer,
    with_parameters,
)
from delm.training.autoencoder import AutoencoderTrainer, Sparsity
from delm.training.forecast import Work, mapping, moments
from delm.training.penalty import Penalty
from delm.training.readout_settings import ReadoutSettings, check_readout_fits
from delm.training.stack import trained_stack


class WithAutoencoders(Estimator):
    """Turns the parameters into one trainer per auto-encoder, and reports what they found."""

    gain_: Any
    encoder_alpha_: Any

    def _trainers(self, job: Job, sizes: list[int], **overrides: Any) -> list[AutoencoderTrainer]:
        """Refuses, before any work, layers that memory cannot hold."""
        alphas = per_layer(self, "encoder_alpha", len(sizes))
        trainers = []
        for depth, n_inputs in enumerate([job.width, *sizes][:-1]):
            shape = (n_inputs, sizes[depth])
            alpha = 0 if alphas[depth] == 0 or n_inputs == sizes[depth] else 1
            ridge = ReadoutSettings(Penalty(alpha), "direct")
            check_readout_fits(job.engine, job.rows, shape, n_inputs, ridge)
            settings: dict[str, Any] = {
                "is_top": depth == len(sizes) - 1,
                "activation": self.activation,
                "weight_scale": self.weight_scale,
                **overrides,
            }
            trainers.append(
                AutoencoderTrainer(
                    job.engine,
                    n_units=sizes[depth],
                    depth=depth,
                    seed=job.seed,
                    standardize=self.standardize,
                    encoder_alpha=alphas[depth],
                    dtype=job.dtype,
                    **settings,
                )
            )
        return trainers

    def _encoder_works(self, job: Job, sizes: list[int]) -> list[Work]:
        self._trainers(job, sizes)
        works = []
        for depth, (n_inputs, n_units) in enumerate(pairwise([job.width, *sizes]), 1):
            works.append(moments(f"Layer {depth}", 1, n_inputs, n_units, n_inputs))
            works.append(
                mapping(f"Layer {depth}: gain, cache", 2, n_inputs, min(n_inputs, n_units))
            )
        return works

    def _report(self, trainers: list[AutoencoderTrainer]) -> dict[str, Any]:
        report = {
            "gain_": [trainer.gain for trainer in trainers],
            "encoder_alpha_": [trainer.alpha for trainer in trainers],
        }
        return report if self._is_stack else {name: value for name, (value,) in report.items()}

    @property
    def _is_stack(self) -> bool:
        return hasattr(self, "hidden_layer_sizes")

    @property
    def components_(self) -> Any:
        check_is_fitted(self)
        gains = self.gain_ if self._is_stack else [self.gain_]
        weights = [chain[-1].arrays()["weights"] for chain in self._network.hidden]
        components = [matrix.T / gain for matrix, gain in zip(weights, gains, strict=False)]
        return components if self._is_stack else components[0]


class _Autoencoder(WithAutoencoders, Unsupervised):
    def _works(self, job: Job) -> list[Work]:
        works = self._encoder_works(job, layer_sizes(self) if self._is_stack else [self.n_hidden])
        return works + [replace(work, name=f"{work.name}: decoder") for work in works[::2]]

    def _train(self, job: Job, sparsity: Sparsity | None = None) -> Fitted:
        sizes = layer_sizes(self) if self._is_stack else [self.n_hidden]
        trainers = self._trainers(job, sizes, sparsity=sparsity, decodes=True)
        data = job.survey()
        with trained_stack(job.engine, data, trainers) as (chains, _):
            report = self._report(trainers)
        if sparsity is not None:
            report["n_iter_"] = trainers[0].n_steps
        decoder = tuple(trainer.decoder for trainer in reversed(trainers))
        return Fitted(data.preprocessing, chains, report, decoder=decoder)

    def inverse_transform(self, X: Any) -> Any:
        """Reconstruct rows from the output of `transform`, by least squares at each layer.

        Parameters
        ----------
        X : array of shape (n_rows, n_units)

        Returns
        -------
        rows : array of shape (n_rows, n_features_in_)
            In the input's own units, or as `normalize_rows` and `whiten` left them. A lazy Dask
            array for zarr or Dask input, and a NumPy array otherwise.
        """
        check_is_fitted(self)
        decoder, X = self._network.decoder, as_features(X)
        self._check_shape("X", X.shape[1:], decoder[0].shape[:1])
        return map_rows(X, RowMap(decoder, partial(np.asarray, dtype=self._network.dtype)))


@documented
@with_parameters
class ELMAutoencoder(_Autoencoder):
    """The ELM auto-encoder: it solves Hβ ≈ X for a random H, and gives the features g(Xβᵀ).

    With fewer or more units than inputs, β minimises ‖Hβ − X‖² + C_X‖β‖². With as many, it is the
    best fit with βᵀβ = I, and the features are the rotation Xβᵀ.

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


@documented
@with_parameters
class SparseELMAutoencoder(_Autoencoder):
    """An ELM auto-encoder with sparse weights: β minimises ‖Hβ − X‖² + C_X‖β‖₁, by FISTA.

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

    def _train(self, job: Job, sparsity: Sparsity | None = None) -> Fitted:
        fitted = super()._train(job, Sparsity(self.max_iter, self.tol))
        if fitted.attributes["n_iter_"] == self.max_iter:
            warnings.warn(
                f"FISTA used all max_iter={self.max_iter} steps. Raise max_iter or tol.",
                ConvergenceWarning,
                stacklevel=4,
            )
        return fitted


@documented
@with_parameters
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
