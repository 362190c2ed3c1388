"""The plain ELM: one random hidden layer."""

from dataclasses import field

import numpy as np

from delm.compat import StrOptions
from delm.engine.plan import require_memory
from delm.estimators.base import Estimator, Unsupervised
from delm.estimators.docs import documented
from delm.estimators.job import Fitted, Job
from delm.estimators.online import Online
from delm.estimators.parameters import (
    ACTIVATION,
    AUTO,
    COUNT,
    POSITIVE,
    parameter,
    with_parameters,
)
from delm.estimators.ridge_models import Classifier, Regressor
from delm.maths.weights import WEIGHTS
from delm.training.forecast import Work
from delm.training.random_layer import RandomTrainer, rows_to_sample
from delm.training.shaping import SHAPED_WEIGHTS
from delm.training.survey import Needs


@with_parameters
class _WithRandomLayer(Estimator):
    activation: str = parameter(ACTIVATION, default="relu")
    weights: str = parameter(StrOptions({*WEIGHTS, *SHAPED_WEIGHTS}), default="auto")

    def _sample_rows(self, job: Job) -> int:
        if "masked" in self.weights and (self.features is not None or not job.layout):
            raise ValueError(f"weights={self.weights!r} masks images, not the output of features.")
        return rows_to_sample(self.weights, self.standardize, job.width)

    def _trainer(self, job: Job, n_units: int) -> RandomTrainer:
        return RandomTrainer(
            job.engine,
            n_units=n_units,
            depth=0,
            seed=job.seed,
            activation=self.activation,
            weights=self.weights,
            weight_scale=self.weight_scale,
            standardize=self.standardize,
            dtype=job.dtype,
            layout=job.layout if "masked" in self.weights else None,
        )


@documented
@with_parameters
class RandomFeatures(_WithRandomLayer, Unsupervised):
    """An ELM's hidden layer on its own: H = g(XA + b), with A and b random.

    Examples
    --------
    >>> import numpy as np, delm
    >>> delm.RandomFeatures(50, random_state=0).fit_transform(np.eye(3)).shape
    (3, 50)
    """

    n_hidden: int = parameter(COUNT, default=1000, kw_only=False)

    def _train(self, job: Job) -> Fitted:
        require_memory(
            (40 if self.weights == "orthogonal" else 16) * job.width * self.n_hidden,
            job.engine.driver.memory,
            f"Drawing {job.width:,} × {self.n_hidden:,} weights",
            "Use fewer units.",
        )
        data = job.survey(Needs(sample_rows=self._sample_rows(job)))
        return Fitted(data.preprocessing, [self._trainer(job, self.n_hidden)(data)], {})


@with_parameters
class _ELM(_WithRandomLayer, Online):
    n_hidden: int | str = parameter(AUTO, COUNT, default=1000, kw_only=False)
    max_hidden: int = parameter(COUNT, default=4000)
    tol: float = parameter(POSITIVE, default=1e-4)

    width_curve_: dict[str, np.ndarray] = field(init=False)

    @property
    def _picks_width(self) -> bool:
        return self.n_hidden == "auto"

    @property
    def _layers_depend_on_rows(self) -> bool:
        is_shaped = self.weights in SHAPED_WEIGHTS or self.features is not None
        return self.standardize or self.whiten or self._picks_width or is_shaped

    @property
    def _n_units(self) -> int:
        return self.max_hidden if self._picks_width else int(self.n_hidden)

    def _works(self, job: Job) -> list[Work]:
        return self._readout_works(job, [self._n_units])

    def _train(self, job: Job) -> Fitted:
        data = self._survey(job, sample_rows=self._sample_rows(job))
        return self._train_stack(job, data, [self._trainer(job, self._n_units)])


@documented
@with_parameters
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
@with_parameters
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
