"""Deep networks trained by feedback alignment."""

from collections.abc import Callable, Sequence
from dataclasses import field
from numbers import Integral
from typing import Self

import numpy as np

from delm.compat import StrOptions
from delm.data.batch import Batch
from delm.engine.watching import Record
from delm.estimators.parameters import (
    ACTIVATION,
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    estimator,
    layer_sizes,
    parameter,
    with_parameters,
)
from delm.estimators.ridge import Classifier, Regressor, RidgeModel
from delm.fitting.recipe import Recipe
from delm.input_types import Json
from delm.maths.activations import ACTIVATIONS
from delm.methods.alignment import FeedbackAlignment, Schedule, TrainedHead


@with_parameters
class _FeedbackAlignment(RidgeModel):
    hidden_layer_sizes: int | Sequence[int] = parameter(
        COUNT, "array-like", default=(300,), kw_only=False
    )
    convolutions: Sequence[Sequence[int]] = parameter("array-like", default=())
    activation: str = parameter(ACTIVATION, default="relu")
    feedback: str = parameter(StrOptions({"plain", "direct", "sign", "backprop"}), default="plain")
    learning_rate: float = parameter(POSITIVE, default=2e-3)
    batch_size: int = parameter(COUNT, default=200)
    max_iter: int = parameter(COUNT, default=100)
    tol: float = parameter(NOT_NEGATIVE, default=3e-3)
    early_stopping: bool = parameter("boolean", default=True)
    max_time: float | None = parameter(POSITIVE, None, default=None)
    callback: Callable[[Record], object] | None = parameter(callable, None, default=None)
    ridge_readout: bool = parameter("boolean", default=False)

    n_iter_: int = field(init=False)
    history_: Json = field(init=False)

    def _recipe(self) -> Recipe:
        schedule = Schedule(
            self.learning_rate, self.batch_size, self.max_iter, self.tol, self.early_stopping
        )
        trainer = FeedbackAlignment(
            tuple(layer_sizes(self)),
            self.activation,
            self.feedback,
            self.weight_scale,
            schedule,
            self._convolutions(),
        )
        return Recipe(
            [trainer], self._ridge() if self.ridge_readout or self.keep_moments else TrainedHead()
        )

    def _convolutions(self) -> tuple[tuple[int, int], ...]:
        pairs = np.array(self.convolutions, object)
        if pairs.size and not (
            pairs.shape[1:] == (2,)
            and all(isinstance(n, Integral) and int(n) > 0 for n in pairs.flat)
        ):
            raise ValueError(
                "convolutions must list (filters, size) for each layer, as in ((32, 3), (64, 3)), "
                f"not {self.convolutions!r}."
            )
        if pairs.size and not ACTIVATIONS[self.activation].is_monotonic:
            raise ValueError("convolutions need an activation that never falls, such as 'relu'.")
        return tuple((int(count), int(size)) for count, size in pairs)

    def _fit(self, rows: Batch, validation: Batch | None = None, is_warm: bool = False) -> Self:
        if not (self.ridge_readout or self.keep_moments):
            if self.l1_ratio or self.loss not in ("auto", "squared_error"):
                raise ValueError("l1_ratio and loss belong to a ridge. Set ridge_readout=True.")
            self._warn_if_set(dict.fromkeys(("alpha", "solver"), "with ridge_readout=True"))
        return super()._fit(rows, validation)


@estimator
class FeedbackAlignmentClassifier(Classifier, _FeedbackAlignment):
    """A neural network classifier that is trained by feedback alignment.

    Feedback alignment (Lillicrap and others, 2016) is back-propagation in which the errors travel
    back through fixed random matrices, instead of the transposed weights. The network minimises the
    cross-entropy by Adam, on shuffled minibatches. On long data, several copies of it (replicas)
    train on different rows and are averaged regularly. Their number depends only on the data, not
    on the number of workers.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = delm.FeedbackAlignmentClassifier((50, 50), random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.93
    True
    """


@estimator
class FeedbackAlignmentRegressor(Regressor, _FeedbackAlignment):
    """A neural network regressor that is trained by feedback alignment.

    It minimises the squared error. `FeedbackAlignmentClassifier` describes the training.
    """
