"""Changing a readout after its fit: adding rows, merging, forgetting and pruning."""

import copy
import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from math import prod
from numbers import Integral
from typing import Any, Generic, Self, TypeVar

import numpy as np
import scipy.sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from delm.engine.dataset import Block, Dataset, prepare
from delm.engine.inputs import as_labels, open_rows, read_whole, small_column
from delm.engine.passes import Engine
from delm.estimators.supervised import Supervised
from delm.estimators.warm_up import Batch, WarmUp
from delm.layers import Chain
from delm.training.learner import Learner
from delm.training.sampling import most_sampled_rows
from delm.training.stream import SMALL_BATCH, Stream
from delm.training.survey import with_numbers
from delm.training.targets import OnlyKnown
from delm.training.weighting import ByAge

Method = TypeVar("Method", bound=Callable[..., Any])

# Predicting may solve for the readout, and users predict from many threads.
_SOLVING = threading.RLock()


class unless_moments_are_gone(Generic[Method]):
    """A method that a model fitted without its moments does not have, as scikit-learn expects."""

    def __init__(self, method: Method) -> None:
        self._method = method

    def __get__(self, model: "Online | None", owner: type) -> Any:
        if model is not None and model.__sklearn_is_fitted__():
            model._kept(self._method.__name__)
        return self._method.__get__(model, owner)


class Online(Supervised):
    _learner: Learner | None = None
    _warm_up: WarmUp | None = None

    def merge(self, other: Self) -> Self:
        """Add all that another model has learned, as if this one had seen its rows too.

        Only the readout changes. `other` stays as it is.

        Parameters
        ----------
        other : estimator
            It must have the same hidden layers: start it from `empty_copy`, or give both ELMs one
            `random_state` and `standardize=False`. Both must hold their moments.

        Returns
        -------
        self
        """
        learner = self._updatable("merge")
        if type(other) is not type(self):
            raise TypeError(f"Cannot merge a {type(other).__name__} into a {type(self).__name__}.")
        theirs = other._updatable("merge")
        if other is self:
            raise ValueError("Merging a model with itself would count its rows twice.")
        self._require_same_layers(other)
        learner.stream.merge(theirs.stream)
        learner.tuned_at = learner.calibrated_at = 0
        self._network = replace(
            self._network, calibration=self._network.calibration or other._network.calibration
        )
        return self._changed(warm_up=None)

    def forget(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Remove rows, leaving the readout that a fit without them gives at the same alpha.

        Only the readout changes: the scaling and any learned layers still reflect the rows.

        Parameters
        ----------
        X, y, sample_weight : arrays
            The rows, exactly as they were learned.

        Returns
        -------
        self
        """
        learner = self._updatable("forget")
        if self.forgetting_factor < 1:
            raise ValueError(
                "With a forgetting_factor, a row's weight depends on its age, so forget cannot "
                "remove it exactly. Use forgetting_factor=1."
            )
        self._refresh()
        declared = learner.stream.classes if learner.has_declared_classes else None
        learner.stream.remove(self._summary(Batch(X, y, sample_weight)))
        learner.stream.declare(declared)
        learner.tuned_at, learner.calibrated_at = learner.stream.n_changes, 0
        return self._changed(warm_up=None)

    def _calibrated_by_user(self) -> None:
        if self._learner is not None:
            self._learner.calibrated_at = self._learner.stream.n_changes

    def empty_copy(self) -> Self:
        """Make a model with these hidden layers and no rows, to train elsewhere and `merge`.

        Train it with `partial_fit`, since `fit` would make new layers. If this model is in its
        warm-up, that ends, so that the two keep the same layers.

        Returns
        -------
        model : an estimator that can `transform` and `save`, but cannot predict yet
        """
        check_is_fitted(self)
        model, self._warm_up = self._with_no_rows(), None
        for name in ("classes_", "alpha_", "alpha_curve_"):
            model.__dict__.pop(name, None)
        return model

    def prune(self, n_units: int, X: Any = None, y: Any = None, sample_weight: Any = None) -> Self:
        """Keep the last hidden layer's most useful units, and solve the readout again at `alpha_`.

        Units are picked one by one, each for lowering the training objective most.

        Parameters
        ----------
        n_units : int
        X, y, sample_weight : arrays, optional
            The training rows, which are needed unless the model holds its moments.

        Returns
        -------
        self
        """
        width, alpha = self.n_hidden_, self.alpha_
        if not isinstance(n_units, Integral) or not 1 <= n_units <= width:
            raise ValueError(f"n_units must be from 1 to {width}, not {n_units!r}.")
        self._require_plain_sums("prune")
        model = copy.copy(self)
        if X is None and y is None:
            learner = self._kept("prune", ", or pass the training rows")
        else:
            model = self._with_no_rows()
            learner = Learner(model._summary(Batch(X, y, sample_weight)), alpha)
            learner.tuned_at = learner.stream.n_changes
            if self._learner is not None and self._learner.has_declared_classes:
                learner.stream.declare(self._learner.stream.classes)
                learner.has_declared_classes = True
            if self._has_supervised_layers:  # which these rows trained
                learner.stream.sample.clear()
        model._learner, units = learner.pruned(int(n_units))
        *lower, (*scaling, last) = model._network.hidden
        hidden: list[Chain] = [*lower, (*scaling, last.of_units(units))]
        model._network = replace(model._network, hidden=hidden, calibration=None)
        model._changed(warm_up=None)._refresh(calibration=True, alpha=alpha)
        model._learner = self._learner and model._learner
        self.__dict__.update(model.__dict__)
        return self

    def _partial_fit(self, batch: Batch, classes: Any = None) -> Self:
        self._validate_params()
        self._require_targets(batch.y)
        self._require_additive("partial_fit")
        declared = None if classes is None else np.asarray(as_labels(classes))
        warm_up = self._warm_up
        if self._learner is None:
            return self._train_layers(WarmUp(), batch, declared)
        if warm_up is None:
            self._add(batch, declared)
        elif warm_up.n_rows + len(batch) >= min(2 * warm_up.n_trained, self._warm_up_rows):
            return self._train_layers(warm_up, batch, declared)
        else:
            kept = batch.in_memory()
            self._add(batch, declared)
            warm_up.append(kept)
        return self._changed(warm_up)

    @property
    def _warm_up_rows(self) -> int:
        return most_sampled_rows(self.n_features_in_)

    @property
    def _layers_depend_on_rows(self) -> bool:
        return True

    def _train_layers(self, warm_up: WarmUp, batch: Batch, declared: np.ndarray | None) -> Self:
        """Fit afresh on the warm-up rows and this batch; or on the batch, if it is too large."""
        model = clone(self).set_params(
            keep_moments=True, solver="auto", checkpoint=None, features=self.features
        )
        if self._learner is not None:
            model.set_params(random_state=self._network.seed)
            with Engine(self.verbose) as engine:  # so that errors count rows within the batch
                self._learner.stream.check(engine, self._new_rows(engine, batch, declared))
            if declared is not None or self._learner.has_declared_classes:
                declared = self._learner.stream.all_classes(declared)
        limit = most_sampled_rows(self.n_features_in_ if self._learner else batch.width)
        joins = len(batch) < limit or not (batch.is_lazy or scipy.sparse.issparse(batch.X))
        rows = warm_up.joined(batch.in_memory()) if joins and warm_up.n_rows else batch
        is_last = len(rows) >= limit
        tunes_later = not (is_last or self._has_supervised_layers or self._picks_width)
        if tunes_later:
            model.set_params(alpha=1.0, l1_ratio=0)  # the learner tunes when it is first asked
        with warnings.catch_warnings(action=None if is_last else "ignore"):
            model._fit(*vars(rows).values(), None, None, is_partial=True)
        learner = model._learner
        if tunes_later:
            learner.tuned_at = learner.solved_at = learner.calibrated_at = 0
            model._set_calibration(None)
        if warm_up.n_rows and not joins:
            earlier = model._summary(warm_up.joined())
            earlier.fade(self.forgetting_factor ** len(batch))
            learner.stream.merge(earlier)
        if is_last and self._has_supervised_layers and model._fitted_task == "classification":
            _require_two_classes(model.classes_, len(rows))
        if declared is not None and model._fitted_task == "classification":
            OnlyKnown(np.unique(declared), _DECLARE)(Block(np.empty(0), learner.stream.classes))
            learner.stream.declare(declared)
            learner.has_declared_classes, learner.solved_at = True, 0

        kept = None
        if not is_last and (model._layers_depend_on_rows or model._network.encoding):
            kept = WarmUp([rows.in_memory()], len(rows), len(rows))
        parameters = self.get_params(deep=False)
        self.__dict__.update({k: v for k, v in model.__dict__.items() if k not in parameters})
        return self._changed(kept)

    def _add(self, batch: Batch, declared: np.ndarray | None) -> None:
        learner = self._kept("partial_fit")
        stream = learner.stream
        if batch.is_lazy or len(batch) > SMALL_BATCH:
            with Engine(self.verbose) as engine:
                rows = self._new_rows(engine, batch, declared)
                added = self._summary_of(engine, rows)
            stream.declare(stream.all_classes(added.classes))
            stream.fade(self.forgetting_factor**rows.n_rows)
            stream.merge(added)
        else:
            rows = self._new_rows(None, batch, declared)
            block = prepare(read_whole(rows), with_numbers(rows, stream.task).steps)
            stream.add_block(block, self._layers(), ByAge(self.forgetting_factor, rows.n_rows))
        if declared is not None and stream.task == "classification":
            stream.declare(declared)
            learner.has_declared_classes = True

    def _new_rows(
        self, engine: Engine | None, batch: Batch, declared: np.ndarray | None
    ) -> Dataset:
        """Without an engine, the batch must be in memory."""
        learner = self._kept("partial_fit")
        X, y = self._checked(batch.X), self._checked_y(batch.y)
        rows = open_rows(X, y, batch.sample_weight, engine.column if engine else small_column)
        if learner.stream.task == "classification":
            allowed = learner.stream.all_classes(declared)
            if allowed is not None and (declared is not None or learner.has_declared_classes):
                rows = rows.then(OnlyKnown(allowed, _DECLARE))
        return self._weighted(engine, rows, self._fitted_task)

    def _summary(self, batch: Batch) -> Stream:
        with Engine(self.verbose) as engine:
            rows = self._rows(engine, *vars(batch).values())
            return self._summary_of(engine, self._weighted(engine, rows, self._fitted_task))

    def _summary_of(self, engine: Engine, rows: Dataset) -> Stream:
        n_targets, ageing = (
            prod(self._network.target_shape),
            ByAge(self.forgetting_factor, rows.n_rows),
        )
        return Stream.of_rows(engine, rows, self._layers(), self._fitted_task, n_targets, ageing)

    def _with_no_rows(self) -> Self:
        alpha = self._learner.alpha if self._learner else self.alpha_
        model = copy.copy(self)
        *lower, last = self._network.hidden
        hidden = [*lower, tuple(layer.in_float64() for layer in last)]
        model._network = replace(self._network, hidden=hidden, readout=None, calibration=None)
        n_targets = prod(self._network.target_shape)
        stream = Stream.empty(self._fitted_task, self.n_features_in_, self.n_hidden_, n_targets)
        model._learner, model._warm_up = Learner(stream, alpha), None
        return model

    def _changed(self, warm_up: WarmUp | None) -> Self:
        assert self._learner is not None
        self._warm_up, self.solver_ = warm_up, "direct"
        if (classes := getattr(self._learner.stream.targets, "classes", None)) is not None:
            self.classes_ = classes
        return self

    def _refresh(self, calibration: bool = False, alpha: float | None = None) -> None:
        if (learner := self._learner) is None:
            return
        with _SOLVING:
            if not learner.stream.count:
                self._network = replace(self._network, readout=None, calibration=None)
            elif not learner.is_solved:
                self._solve(learner, alpha)
            # While supervised layers are still being fitted to these rows, the rows flatter them.
            if calibration and not (self._warm_up and self._has_supervised_layers):
                previous = self._network.calibration
                renewed = learner.calibration(self._layers(), self.l1_ratio, previous)
                self._network = replace(self._network, calibration=renewed)

    def _solve(self, learner: Learner, alpha: float | None) -> None:
        penalty = self._penalty()
        may_tune = alpha is None and (penalty.is_fixed or not self._has_supervised_layers)
        if may_tune and (curve := learner.tune(penalty)):
            self.__dict__["alpha_curve_"] = curve.as_dict("alpha")
        readout = learner.stream.targets.readout(
            *learner.solve(self.l1_ratio), np.dtype(np.float64)
        )
        self.__dict__["alpha_"] = learner.alpha
        self._network = replace(self._network, readout=readout)

    def _kept(self, action: str, or_else: str = "") -> Learner:
        check_is_fitted(self)
        if self._learner is None:
            raise NotFittedError(
                f"{action} needs the moments, and this model was fitted without keeping them. "
                f"Fit with keep_moments=True, or begin with partial_fit{or_else}."
            )
        return self._learner

    def _updatable(self, action: str) -> Learner:
        self._require_additive(action)
        return self._kept(action)

    def _require_plain_sums(self, action: str) -> None:
        if self._takes_sequences():
            raise ValueError(f"{action} does not take sequences. Give it the reservoir's output.")
        if self.augment:
            raise ValueError(f"{action} does not augment rows. Use fit, or set augment=None.")
        if self.loss != "squared_error":
            raise ValueError(
                f"{action} works on sums over the rows, and loss={self.loss!r} would need the rows "
                "again. Use fit, or loss='squared_error'."
            )

    def _require_additive(self, action: str) -> None:
        self._require_plain_sums(action)

    def _require_same_layers(self, other: Self) -> None:
        mine, theirs = self._layers(), other._layers()
        layouts = [m._network.encoding.layout for m in (self, other) if m._network.encoding]
        if len(mine) != len(theirs) or not all(map(lambda a, b: a.equals(b), mine, theirs)):
            raise ValueError(
                "The models have different hidden layers, so their readouts cannot be combined. "
                "Start one from the other's empty_copy() and train it with partial_fit "
                "(delm fit --layers-from), or give two ELMs one random_state and standardize=False."
            )
        if layouts and layouts[0] != layouts[-1]:
            raise ValueError(
                "The models have different columns or categories. Start one from the other's "
                "empty_copy() (delm fit --layers-from)."
            )
        self._check_shape("y", other._network.target_shape, self._network.target_shape)

    def _stored(self) -> dict[str, Any]:
        self._refresh(calibration=True)
        kept = {"learner": self._learner, "warm_up": self._warm_up}
        return super()._stored() | {name: part.stored() for name, part in kept.items() if part}

    def _restore(self, contents: dict[str, Any]) -> None:
        super()._restore(contents)
        if "learner" in contents:
            self._learner = Learner.restored(contents["learner"], self.n_features_in_)
        if "warm_up" in contents:
            self._warm_up = WarmUp.restored(contents["warm_up"])


_DECLARE = "Add it to classes=."


def _require_two_classes(classes: np.ndarray, n_rows: int) -> None:
    if len(classes) < 2:
        raise ValueError(
            f"The hidden layers learn from the labels of the first {n_rows:,} rows, which are all "
            f"{classes.tolist()[0]!r}. Shuffle the rows, or first fit a sample with "
            "keep_moments=True."
        )
