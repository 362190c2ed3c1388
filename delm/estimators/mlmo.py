"""The multi-objective auto-encoder, and the networks stacked from it."""

import warnings
from collections.abc import Sequence
from dataclasses import field
from typing import Any, Self

from sklearn.exceptions import ConvergenceWarning

from delm.estimators.base import Estimator
from delm.estimators.docs import documented
from delm.estimators.job import Fitted, Job
from delm.estimators.online import Online
from delm.estimators.parameters import (
    ACTIVATION,
    AUTO,
    COUNT,
    FRACTION,
    NOT_NEGATIVE,
    layer_sizes,
    parameter,
    per_layer,
    with_parameters,
)
from delm.estimators.ridge_models import Classifier, Regressor
from delm.training.descent import LayerSettings
from delm.training.forecast import Work, reading, rounds
from delm.training.mlmo import MOELMTrainer
from delm.training.moelm import check_layer_fits
from delm.training.objective import Weights
from delm.training.stack import trained_stack
from delm.training.survey import FEWEST_TO_HOLD_OUT, HoldOut, Needs, Task, infer_task

PerLayer = float | Sequence[float]

_PER_LAYER = (
    "reconstruction_weight",
    "distance_weight",
    "label_weight",
    "encoder_alpha",
    "label_alpha",
    "max_iter",
)


@with_parameters
class _MultiObjective(Estimator):
    """Turns the parameters into one trainer per layer."""

    activation: str = parameter(ACTIVATION, default="sigmoid")
    reconstruction_weight: PerLayer | str = parameter(
        AUTO, NOT_NEGATIVE, "array-like", default="auto"
    )
    distance_weight: PerLayer | str = parameter(AUTO, NOT_NEGATIVE, "array-like", default="auto")
    label_weight: PerLayer = parameter(NOT_NEGATIVE, "array-like", default=1.0)
    encoder_alpha: PerLayer = parameter(NOT_NEGATIVE, "array-like", default=0.01)
    label_alpha: PerLayer = parameter(NOT_NEGATIVE, "array-like", default=0.1)
    encoder_bias: bool = parameter("boolean", default=True)
    max_iter: int | Sequence[int] = parameter(COUNT, "array-like", default=100)
    tol: float = parameter(NOT_NEGATIVE, default=3e-3)
    early_stopping: bool = parameter("boolean", default=True)
    validation_fraction: float = parameter(FRACTION, default=0.1)
    warm_start: bool = parameter("boolean", default=False)

    n_iter_: int = field(init=False)
    history_: Any = field(init=False)

    def _trainers(self, job: Job, sizes: list[int]) -> list[MOELMTrainer]:
        """Refuses, before any work, settings that cannot train."""
        values = {name: per_layer(self, name, len(sizes)) for name in _PER_LAYER}
        previous = self._previous_layers(job, sizes) if job.previous else [None] * len(sizes)
        trainers = []
        for depth, n_inputs in enumerate([job.width, *sizes[:-1]]):
            own = {name: value[depth] for name, value in values.items()}
            settings = LayerSettings(
                n_units=sizes[depth],
                depth=depth,
                seed=job.seed,
                activation=self.activation,
                weight_scale=self.weight_scale,
                weights=_weights(own, has_labels=job.task is not None),
                has_bias=bool(self.encoder_bias),
                max_iter=int(own["max_iter"]),
                tol=self.tol,
                early_stopping=self.early_stopping,
            )
            check_layer_fits(job.engine, job.rows, n_inputs, settings, job.dtype)
            trainers.append(
                MOELMTrainer(job.engine, settings, self.standardize, job.dtype, previous[depth])
            )
        return trainers

    def _layer_works(self, job: Job, sizes: list[int]) -> list[Work]:
        works = []
        for n_inputs, trainer in zip([job.width, *sizes], self._trainers(job, sizes), strict=False):
            own = trainer.settings
            name = f"Layer {own.depth + 1}"
            works.append(reading(f"{name}: cache, scaling", 2 + bool(own.depth), n_inputs))
            works += rounds(name, own.max_iter, n_inputs, own.n_units, job.n_targets)
        return works

    def _previous_layers(self, job: Job, sizes: list[int]) -> list[Any]:
        chains = self._network.hidden
        units: list[Any] = [chain[-1] for chain in chains]
        preprocessing = {layer.kind for layer in self._network.preprocessing}
        fitted = {
            "input width": (self._network.hidden[0][0].shape[0], job.width),
            "layer sizes": ([layer.shape[1] for layer in units], sizes),
            "activation": (units[0].activation, self.activation),
            "standardize": (len(chains[0]) > 1, self.standardize),
            "normalize_rows": ("normalize_rows" in preprocessing, self.normalize_rows),
            "whiten": ("dense" in preprocessing, self.whiten),
        }
        for name, (before, now) in fitted.items():
            if before != now:
                raise ValueError(
                    f"warm_start cannot change the {name}, from {before} to {now}. "
                    "Set warm_start=False to start afresh."
                )
        histories = self.history_ if isinstance(self.history_, list) else [self.history_]
        return list(zip(chains, histories, strict=True))

    def _hold_out(self, needed: bool) -> HoldOut | None:
        return HoldOut(self.validation_fraction, FEWEST_TO_HOLD_OUT) if needed else None

    def _report(self, trainers: list[MOELMTrainer]) -> dict[str, Any]:
        for trainer in trainers:
            if trainer.still_improving:
                warnings.warn(
                    f"Hidden layer {trainer.settings.depth + 1} was still improving after "
                    f"max_iter={trainer.settings.max_iter} rounds. Raise max_iter, or fit again "
                    "with warm_start=True.",
                    ConvergenceWarning,
                    stacklevel=5,
                )
        return {
            "n_iter_": max(trainer.n_rounds for trainer in trainers),
            "history_": [trainer.history for trainer in trainers],
        }


def _weights(values: dict[str, Any], has_labels: bool) -> Weights:
    label = float(values["label_weight"]) if has_labels else 0.0
    reconstruction, distance = (
        float(not label) if values[name] == "auto" else float(values[name])
        for name in ("reconstruction_weight", "distance_weight")
    )
    if not (reconstruction or distance or label):
        raise ValueError(
            "The objective has no term. Make reconstruction_weight or distance_weight positive, "
            "or pass y with a positive label_weight."
        )
    alphas = float(values["encoder_alpha"]), float(values["label_alpha"])
    return Weights(reconstruction, distance, label, *alphas)


@documented
@with_parameters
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

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, X_val: Any = None, y_val: Any = None
    ) -> Self:
        """Train the layer, streaming the rows on Dask's threads or on the current cluster.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        y : array of shape (n_rows,) or (n_rows, n_targets), optional
            Floats, or several columns, are real targets. Anything else is labels.
        sample_weight : array of shape (n_rows,), optional
        X_val, y_val : arrays, optional
            Rows for stopping early. By default some rows of X are held out.

        Returns
        -------
        self
        """
        return self._fit(X, y, sample_weight, X_val, y_val)

    def _task(self, y: Any) -> Task:
        return None if y is None else infer_task(y)

    def _works(self, job: Job) -> list[Work]:
        return self._layer_works(job, [self.n_hidden])

    def _train(self, job: Job) -> Fitted:
        trainers = self._trainers(job, [self.n_hidden])
        data = job.survey(Needs(self._hold_out(self.early_stopping)))
        with trained_stack(job.engine, data, trainers, iterates=True) as (chains, _):
            report = self._report(trainers)
        return Fitted(data.preprocessing, chains, {**report, "history_": report["history_"][0]})


@with_parameters
class _MLMOELM(_MultiObjective, Online):
    hidden_layer_sizes: int | Sequence[int] = parameter(
        COUNT, "array-like", default=(100, 500), kw_only=False
    )

    _has_supervised_layers = True

    def _works(self, job: Job) -> list[Work]:
        sizes = layer_sizes(self)
        return self._layer_works(job, sizes) + self._readout_works(job, sizes)

    def _train(self, job: Job) -> Fitted:
        sizes = layer_sizes(self)
        trainers = self._trainers(job, sizes)
        data = self._survey(
            job, self._hold_out(self.early_stopping or not self._penalty().is_fixed)
        )
        settings = self._settings_on_seen_rows(data, trainers[-1].settings.weights.label_alpha)
        fitted = self._train_stack(job, data, trainers, settings, iterates=True)
        return fitted.reporting(**self._report(trainers))


@documented
@with_parameters
class MLMOELMClassifier(Classifier, _MLMOELM):
    """MLMO-ELM for labels: a stack of `MOELMAutoencoder` layers under a ridge readout.

    Each layer is trained on the output of the one before.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = delm.MLMOELMClassifier((30, 60), random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.93
    True
    """


@documented
@with_parameters
class MLMOELMRegressor(Regressor, _MLMOELM):
    """MLMO-ELM for real targets: a stack of `MOELMAutoencoder` layers under a ridge readout.

    Each layer is trained on the output of the one before, against standardised targets.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import make_friedman1
    >>> X, y = make_friedman1(2000, noise=1, random_state=0)
    >>> model = delm.MLMOELMRegressor((20, 20), random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.9
    True
    """
