"""ML-ELM and H-ELM: closed-form auto-encoders under a ridge readout."""

from collections.abc import Sequence
from typing import Any, ClassVar

from delm.estimators.autoencoders import SPARSITY_CONSTRAINTS, STACK_CONSTRAINTS, WithAutoencoders
from delm.estimators.docs import documented
from delm.estimators.job import Fitted, Job
from delm.estimators.parameters import layer_sizes
from delm.estimators.supervised import Classifier, Regressor, Supervised
from delm.training.autoencoder import Sparsity
from delm.training.random_layer import RandomTrainer


class _MLELM(WithAutoencoders, Supervised):
    _parameter_constraints: ClassVar[dict[str, Any]] = (
        Supervised._parameter_constraints | STACK_CONSTRAINTS
    )

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (100, 1000),
        *,
        activation: str = "sine",
        weight_scale: float | str = "auto",
        standardize: bool = True,
        normalize_rows: bool = False,
        whiten: bool = False,
        encoder_alpha: float | str | Sequence[float | str] = "auto",
        alpha: float | str = "auto",
        solver: str = "auto",
        validation_fraction: float = 0.1,
        dtype: Any = None,
        random_state: Any = None,
        verbose: bool | str = "auto",
    ) -> None:
        self._set_parameters(locals())

    def _train(self, job: Job) -> Fitted:
        sizes = layer_sizes(self)
        trainers = self._trainers(job, sizes)
        fitted = self._train_stack(job, self._survey(job, sizes), trainers, self.alpha)
        return fitted.reporting(**self._report(trainers))


class _HELM(WithAutoencoders, Supervised):
    _parameter_constraints: ClassVar[dict[str, Any]] = (
        Supervised._parameter_constraints | STACK_CONSTRAINTS | SPARSITY_CONSTRAINTS
    )
    n_iter_: int

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (100, 1000),
        *,
        activation: str = "sine",
        weight_scale: float | str = "auto",
        standardize: bool = True,
        normalize_rows: bool = False,
        whiten: bool = False,
        encoder_alpha: float | str | Sequence[float | str] = "auto",
        max_iter: int = 8,
        tol: float = 1e-5,
        alpha: float | str = "auto",
        solver: str = "auto",
        validation_fraction: float = 0.1,
        dtype: Any = None,
        random_state: Any = None,
        verbose: bool | str = "auto",
    ) -> None:
        self._set_parameters(locals())

    def _train(self, job: Job) -> Fitted:
        *lower, top = sizes = layer_sizes(self)
        if not lower:
            raise ValueError(
                "hidden_layer_sizes needs two or more sizes: the auto-encoders', then the random "
                "layer's. For a random layer alone, use ELMClassifier or ELMRegressor."
            )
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
        fitted = self._train_stack(job, self._survey(job, sizes), [*encoders, random], self.alpha)
        n_steps = max(encoder.n_steps for encoder in encoders)
        return fitted.reporting(**self._report(encoders), n_iter_=n_steps)


@documented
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
class MLELMRegressor(Regressor, _MLELM):
    """ML-ELM for real targets: a `StackedELMAutoencoder` under a ridge readout."""


@documented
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
class HELMRegressor(Regressor, _HELM):
    """H-ELM for real targets. `HELMClassifier` describes the layers."""
