"""The plain ELM: one random hidden layer."""

from typing import Any, ClassVar

from sklearn.utils._param_validation import StrOptions

from delm.engine.plan import require_memory
from delm.estimators.base import Estimator, Unsupervised
from delm.estimators.docs import documented
from delm.estimators.job import Fitted, Job
from delm.estimators.parameters import COUNT
from delm.estimators.supervised import Classifier, Regressor, Supervised
from delm.maths.weights import WEIGHTS
from delm.training.random_layer import RandomTrainer

_CONSTRAINTS = {"n_hidden": [COUNT], "weights": [StrOptions(set(WEIGHTS))]}


def _trainer(model: Estimator, job: Job) -> RandomTrainer:
    return RandomTrainer(
        job.engine,
        n_units=model.n_hidden,
        depth=0,
        seed=job.seed,
        activation=model.activation,
        weights=model.weights,
        weight_scale=model.weight_scale,
        standardize=model.standardize,
        dtype=job.dtype,
    )


@documented
class RandomFeatures(Unsupervised):
    """An ELM's hidden layer on its own: H = g(XA + b), with A and b random.

    Examples
    --------
    >>> import numpy as np, delm
    >>> delm.RandomFeatures(50, random_state=0).fit_transform(np.eye(3)).shape
    (3, 50)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = (
        Estimator._parameter_constraints | _CONSTRAINTS
    )

    def __init__(
        self,
        n_hidden: int = 1000,
        *,
        activation: str = "relu",
        weights: str = "auto",
        weight_scale: float | str = "auto",
        standardize: bool = True,
        normalize_rows: bool = False,
        whiten: bool = False,
        dtype: Any = None,
        random_state: Any = None,
        verbose: bool | str = "auto",
    ) -> None:
        self._set_parameters(locals())

    def _train(self, job: Job) -> Fitted:
        require_memory(
            (40 if self.weights == "orthogonal" else 16) * job.rows.width * self.n_hidden,
            job.engine.driver.memory,
            f"Drawing {job.rows.width:,} × {self.n_hidden:,} weights",
            "Use fewer units.",
        )
        data = job.survey()
        return Fitted(data.preprocessing, [_trainer(self, job)(data)], {})


class _ELM(Supervised):
    _parameter_constraints: ClassVar[dict[str, Any]] = (
        Supervised._parameter_constraints | _CONSTRAINTS
    )

    def __init__(
        self,
        n_hidden: int = 1000,
        *,
        activation: str = "relu",
        weights: str = "auto",
        weight_scale: float | str = "auto",
        standardize: bool = True,
        normalize_rows: bool = False,
        whiten: bool = False,
        alpha: float | str = "auto",
        solver: str = "auto",
        validation_fraction: float = 0.1,
        dtype: Any = None,
        random_state: Any = None,
        verbose: bool | str = "auto",
    ) -> None:
        self._set_parameters(locals())

    def _train(self, job: Job) -> Fitted:
        data = self._survey(job, [self.n_hidden])
        return self._train_stack(job, data, [_trainer(self, job)], self.alpha)


@documented
class ELMClassifier(Classifier, _ELM):
    """An Extreme Learning Machine for labels: a random hidden layer, and ridge on ±1 targets.

    With H = g(XA + b) for random A and b, it minimises ‖Hβ + t − T‖² + α‖β‖² in closed form.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = delm.ELMClassifier(500, random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.95
    True
    """


@documented
class ELMRegressor(Regressor, _ELM):
    """An Extreme Learning Machine for one or many real targets.

    With H = g(XA + b) for random A and b, it minimises ‖Hβ + t − y‖² + α‖β‖² in closed form.

    Examples
    --------
    >>> import numpy as np, delm
    >>> X = np.linspace(-3, 3, 200)[:, None]
    >>> model = delm.ELMRegressor(100, activation="tanh", random_state=0).fit(X, np.sin(X[:, 0]))
    >>> model.predict([[1.0]]).round(3)
    array([0.841])
    """
