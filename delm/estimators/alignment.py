"""Deep networks trained by feedback alignment."""

import warnings
from collections.abc import Sequence
from dataclasses import field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from delm.compat import StrOptions
from delm.engine.dataset import prepare
from delm.estimators.docs import documented
from delm.estimators.job import Fitted, Job
from delm.estimators.online import Online
from delm.estimators.parameters import (
    ACTIVATION,
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    layer_sizes,
    parameter,
    with_parameters,
)
from delm.estimators.ridge_models import Classifier, Regressor
from delm.layers import Chain, Readout
from delm.training.alignment import SAMPLE_ROWS, Schedule, Training, check_net_fits, draw_net
from delm.training.forecast import Work
from delm.training.scaling import input_scaling
from delm.training.stack import Fixed
from delm.training.survey import FEWEST_TO_HOLD_OUT, HoldOut, TrainingData
from delm.training.targets import RealTargets


@with_parameters
class _FeedbackAlignment(Online):
    hidden_layer_sizes: int | Sequence[int] = parameter(
        COUNT, "array-like", default=(300,), kw_only=False
    )
    activation: str = parameter(ACTIVATION, default="relu")
    feedback: str = parameter(StrOptions({"plain", "direct", "backprop"}), default="plain")
    learning_rate: float = parameter(POSITIVE, default=2e-3)
    batch_size: int = parameter(COUNT, default=200)
    max_iter: int = parameter(COUNT, default=100)
    tol: float = parameter(NOT_NEGATIVE, default=3e-3)
    early_stopping: bool = parameter("boolean", default=True)
    ridge_readout: bool = parameter("boolean", default=False)

    n_iter_: int = field(init=False)
    history_: Any = field(init=False)

    _has_supervised_layers = True

    @property
    def _ends_in_ridge(self) -> bool:
        return self.ridge_readout or self.keep_moments

    def _works(self, job: Job) -> list[Work]:
        widths = (job.width, *layer_sizes(self), job.n_targets)
        check_net_fits(job.engine, widths, job.dtype)
        size = sum(n_in * n_out for n_in, n_out in pairwise(widths))
        flops = 6 * size + 200 * size // self.batch_size
        works = [Work("Epochs", self.max_iter, flops, 12 * size, 12 * size, is_upper_bound=True)]
        if self._ends_in_ridge:
            return works + self._readout_works(job, layer_sizes(self))
        if self.l1_ratio or self.loss != "squared_error":
            raise ValueError("l1_ratio and loss belong to a ridge. Set ridge_readout=True.")
        return works

    def _train(self, job: Job) -> Fitted:
        holds_out = self.early_stopping or (self._ends_in_ridge and not self._penalty().is_fixed)
        hold_out = HoldOut(self.validation_fraction, FEWEST_TO_HOLD_OUT if holds_out else np.inf)
        data = self._survey(job, hold_out, SAMPLE_ROWS)
        scaling: Chain = ()
        if self.standardize:
            scaling = input_scaling(
                job.engine, data, 0, job.dtype, total_variance=min(job.width, 100)
            )
        widths = (job.width, *layer_sizes(self), data.labelled.width)
        gain = 1.0 if self.weight_scale == "auto" else float(self.weight_scale)
        rng = np.random.default_rng(job.seed)
        net, state = draw_net(
            rng, widths, self.activation, str(job.task), self.feedback, gain, job.dtype
        )
        schedule = Schedule(
            self.learning_rate, self.batch_size, self.max_iter, self.tol, self.early_stopping
        )
        training = Training(job.engine, data.then(*scaling), net, schedule, job.seed)
        parameters = training.run(state)
        if not training.has_converged:
            warnings.warn(
                f"The network was still improving after max_iter={self.max_iter} epochs. Raise it.",
                ConvergenceWarning,
                stacklevel=4,
            )

        first, *upper = training.hidden(parameters)
        chains: list[Chain] = [(*scaling, first), *((layer,) for layer in upper)]
        if self._ends_in_ridge:
            settings = self._settings_on_seen_rows(data, fallback=1.0)
            fitted = self._train_stack(job, data, list(map(Fixed, chains)), settings, caches=False)
        else:
            fitted = _with_own_head(data, chains, *training.head(parameters))
        return fitted.reporting(history_=training.history, n_iter_=len(training.history["loss"]))


def _with_own_head(
    data: TrainingData, chains: list[Chain], coef: np.ndarray, intercept: np.ndarray
) -> Fitted:
    targets, layers = data.labelled, sum(chains, start=())
    attributes = {} if isinstance(targets, RealTargets) else {"classes_": targets.classes}
    fitted = Fitted(
        data.preprocessing, chains, attributes, targets.readout(coef, intercept, layers[-1].dtype)
    )
    if data.probe is None:
        return fitted
    predicted = prepare(data.probe, (*layers, Readout(coef, intercept)))
    return replace(fitted, calibration=targets.calibration(predicted))


@documented
@with_parameters
class FeedbackAlignmentClassifier(Classifier, _FeedbackAlignment):
    """A network of any depth for labels, whose errors travel back through fixed random weights.

    It minimises the cross-entropy by Adam, on shuffled minibatches. On a cluster, each worker
    trains a replica on its own rows, and the replicas are averaged.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = delm.FeedbackAlignmentClassifier((50, 50), random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.93
    True
    """


@documented
@with_parameters
class FeedbackAlignmentRegressor(Regressor, _FeedbackAlignment):
    """The same network as `FeedbackAlignmentClassifier`, for the squared error of real targets."""
