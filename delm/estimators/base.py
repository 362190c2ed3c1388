"""What all estimators share: opening their input, mapping rows, and saving."""

import os
from contextlib import ExitStack
from dataclasses import field, replace
from functools import partial
from math import prod
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from delm.compat import HasMethods, Options, StrOptions
from delm.engine.dataset import Dataset
from delm.engine.inputs import as_labels, as_targets, open_rows
from delm.engine.mapping import RowMap, map_rows
from delm.engine.passes import Engine
from delm.estimators.features import Features
from delm.estimators.intake import Intake, by_name, check_shape
from delm.estimators.job import Fitted, Job, Network, resumed
from delm.estimators.parameters import AUTO, POSITIVE, parameter, with_parameters
from delm.layers import Chain
from delm.storage.checkpoints import checkpointing
from delm.storage.models import write_model
from delm.storage.stores import Path, StorageOptions
from delm.training.augmentation import Augmentation
from delm.training.forecast import Forecast, Work, moments, reading
from delm.training.survey import Task
from delm.training.weighting import by_class

_PLANNED_ROWS, _PLANNED_LABELS = 200, 100_000
_PRECISIONS = (
    None,
    StrOptions({"float32", "float64"}),
    Options(type, {np.float32, np.float64}),
    np.dtype,
)


@with_parameters
class Estimator(Features, TransformerMixin, BaseEstimator):
    """Subclasses declare their further parameters, and give `_train`."""

    weight_scale: float | str = parameter(AUTO, POSITIVE, default="auto")
    standardize: bool = parameter("boolean", default=True)
    normalize_rows: bool = parameter("boolean", default=False)
    whiten: bool = parameter("boolean", default=False)
    features: Any = parameter(None, HasMethods("_layers"), default=None)
    image_shape: Any = parameter(None, "array-like", default=None)
    channels: str = parameter(StrOptions({"auto", "first", "last"}), default="auto")
    augment: dict[str, Any] | None = parameter(None, dict, default=None)
    missing: str = parameter(StrOptions({"auto", "raise", "impute"}), default="auto")
    dtype: Any = parameter(*_PRECISIONS, default=None)
    random_state: Any = parameter("random_state", default=None)
    checkpoint: Path | None = parameter(None, str, os.PathLike, default=None)
    verbose: bool | str = parameter(AUTO, "verbose", default="auto")

    _network: Network = field(init=False)
    n_features_in_: int = field(init=False)
    feature_names_in_: np.ndarray = field(init=False)

    def _train(self, job: Job) -> Fitted:
        raise NotImplementedError

    def _task(self, y: Any) -> Task:
        return None

    def _extractor(self, X: Any) -> "Estimator | None":
        """The model's `features`."""
        return getattr(self.features, "estimator", self.features)  # which may be frozen

    def _takes_sequences(self, X: Any = None) -> bool:
        return (features := self._extractor(X)) is not None and features._takes_sequences()

    def _learn_intake(self, X: Any) -> tuple[Intake, Any]:
        features = self._extractor(X)
        if features is not None and features.__sklearn_is_fitted__() and features._network.encoding:
            return features._intake, features._intake.open(X)
        return Intake.learn(type(self).__name__, X, self.missing, self._takes_sequences(X))

    def _weighted(self, engine: Engine | None, rows: Dataset, task: Task) -> Dataset:
        """The rows with any weights that the parameters add."""
        return rows

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, X_val: Any, y_val: Any, is_partial: bool = False
    ) -> Self:
        """The estimator changes only once training has succeeded."""
        self._validate_params()
        task = self._task(y)
        features = self._extractor(X)
        target_name = getattr(y, "name", None) if hasattr(y, "iloc") else None
        y = as_y(y, task)
        previous = getattr(self, "_network", None) if getattr(self, "warm_start", False) else None
        if previous is not None and previous.encoding is not None:
            intake, X = self._intake, self._checked(X)
        else:
            intake, X = self._learn_intake(X)
        target_shape = () if y is None else tuple(y.shape[1:])
        with Engine(self.verbose) as engine, ExitStack() as stack:
            validation = None
            if X_val is not None or y_val is not None:
                if X_val is None or (task is not None and y_val is None):
                    raise ValueError("X_val and y_val go together. Pass both, or neither.")
                X_val, y_val = intake.open(X_val, "X_val"), as_y(y_val, task)
                if y_val is not None:
                    self._check_shape("y_val", y_val.shape[1:], target_shape)
                validation = open_rows(X_val, y_val, None, engine.column, suffix="_val")
            rows = self._weighted(engine, open_rows(X, y, sample_weight, engine.column), task)
            if validation is not None:
                validation = validation.then(*by_class(rows))
            dtype, seed = self._precision(X.dtype), previous.seed if previous else self._seed()
            n_targets = prod(target_shape)
            job = Job(
                self,
                previous,
                engine,
                rows,
                validation,
                task,
                n_targets,
                dtype,
                seed,
                intake.shape,
                is_partial,
            )
            if self.checkpoint is not None:
                job = resumed(job, intake, stack.enter_context(checkpointing(self.checkpoint)))
            fitted = self._train(job.with_features(features))

        for name in (*self._fitted_attributes(), "_learner", "_warm_up"):
            self.__dict__.pop(name, None)
        if fitted.learner is not None:
            self.__dict__["_learner"] = fitted.learner
        self._network = Network(
            fitted.preprocessing,
            fitted.hidden,
            fitted.readout,
            fitted.decoder,
            intake.shape,
            target_shape,
            dtype.name,
            job.seed,
            fitted.calibration,
            intake.encoding,
            {"targets": [target_name]} if isinstance(target_name, str) else None,
            intake.takes_sequences,
        )
        self.__dict__.update(fitted.attributes, n_features_in_=prod(intake.shape))
        if (names := intake.names) is not None:
            self.feature_names_in_ = names
        return self

    def _precision(self, input_dtype: np.dtype) -> np.dtype:
        if self.dtype is None:
            is_double = input_dtype.kind == "f" and input_dtype.itemsize >= 8
            return np.dtype(np.float64 if is_double else np.float32)
        if np.dtype(self.dtype) not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, not {self.dtype}.")
        return np.dtype(self.dtype)

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _fitted_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if is_fitted_attribute(name)}

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_network")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _intake(self) -> Intake:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        network = self._network
        return Intake(
            type(self).__name__, network.input_shape, network.encoding, network.takes_sequences
        )

    def _checked(self, X: Any) -> Any:
        return self._intake.open(X)

    def _check_shape(self, name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
        check_shape(type(self).__name__, name, shape, expected)

    def _layers(self, n_hidden: int | None = None) -> Chain:
        check_is_fitted(self)
        return sum(self._network.hidden[:n_hidden], start=self._network.preprocessing)

    def _widths(self) -> list[int]:
        return [chain[-1].shape[1] for chain in self._network.hidden]

    def _activations(self, X: Any, n_layers: int) -> Any:
        finish = partial(np.asarray, dtype=self._network.dtype)
        return map_rows(self._checked(X), RowMap(self._layers(n_layers), finish))

    def plan(self, X: Any, y: Any = None) -> Forecast:
        """Say what `fit` would cost here, or on the current cluster, without training.

        It makes the checks that `fit` begins with, and times a small matrix product on the workers.
        A table takes a pass, to find its categories.

        Parameters
        ----------
        X, y : arrays

        Returns
        -------
        forecast : object
            It prints as a table. Its `totals` are the "passes", "flops", "memory_per_worker",
            "network_bytes" and "seconds", and its `stages` give the same for each stage.
        """
        self._validate_params()
        task = self._task(y) if y is not None else None
        features = self._extractor(X)
        y, (intake, X) = as_y(y, task), self._learn_intake(X)
        n_targets = 0 if y is None else prod(y.shape[1:])
        if task == "classification":
            n_targets = len(np.unique(np.asarray(y[:_PLANNED_LABELS]))) if y.shape[0] >= 0 else 2
        with Engine(self.verbose) as engine:
            rows, dtype = open_rows(X, y, None, engine.column), self._precision(X.dtype)
            job = Job(self, None, engine, rows, None, task, n_targets, dtype, 0, intake.shape)
            if features is not None:  # a few rows are enough to tell their width and cost
                few = open_rows(X[:_PLANNED_ROWS], None, None, engine.column)
                job = replace(
                    job, extracted=replace(job, rows=few).with_features(features).extracted
                )
            works = [reading("Survey", 1 + (self.normalize_rows or self.whiten), rows.width)]
            if self.whiten:
                works.append(moments("Whitening", 1, 0, job.width, 0, n_solves=17))
            if job.extracted:
                works.append(Work("Features", 3, sum(layer.flops for layer in job.extracted)))
            if self.augment:
                rows = Augmentation.of(self.augment, job.layout, 0).applied_to(rows)
            return Forecast.of(engine, rows, works + self._works(job), dtype)

    def _works(self, job: Job) -> list[Work]:
        """The passes after the survey. Raises if `_train` would refuse the job."""
        return []

    def save(
        self, path: Path, *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Write the fitted model as a zarr group, which `delm.load` reads.

        A failed or killed save leaves an older model at `path` intact.

        Parameters
        ----------
        path : path or URL
        overwrite : bool, default=False
            Whether to replace a saved model. Nothing else is ever replaced.
        storage_options : dict, optional
            Passed to fsspec.
        """
        check_is_fitted(self)
        if not type(self).__module__.startswith("delm."):
            raise TypeError(
                f"{type(self).__name__} is not one of delm's estimators, so delm.load could not "
                "rebuild it without running code. Use pickle for a subclass."
            )
        write_model(path, self._stored(), overwrite, storage_options)

    def _settings(self) -> dict[str, Any]:
        """All that rebuilds the estimator as it was before any fit."""
        parameters = self.get_params(deep=False) | {"checkpoint": None}  # a URL may hold secrets
        if self.features is not None:
            parameters["features"] = self.features._settings()
        if self.dtype is not None:
            parameters["dtype"] = np.dtype(self.dtype).name
        if isinstance(self.random_state, np.random.RandomState):
            parameters["random_state"] = (
                self._network.seed if self.__sklearn_is_fitted__() else None
            )
        return {"estimator": type(self).__name__, "parameters": parameters}

    def _stored(self) -> dict[str, Any]:
        return self._settings() | {
            "features": self._stored_features(),
            "network": self._network.stored(),
            "attributes": self._fitted_attributes(),
        }

    def _stored_features(self) -> dict[str, Any] | None:
        """What is fitted among them, at any depth."""
        if (features := self._extractor(None)) is None:
            return None
        is_fitted = features.__sklearn_is_fitted__()
        return features._stored() if is_fitted else {"features": features._stored_features()}

    def _restore_features(self, stored: dict[str, Any] | None) -> None:
        if stored and "network" in stored:
            self.features._restore(stored)
        elif stored and self.features is not None:
            self.features._restore_features(stored["features"])

    def _restore(self, contents: dict[str, Any]) -> None:
        self._network = Network.restored(contents["network"])
        self._restore_features(contents.get("features"))
        attributes = contents["attributes"]
        self.__dict__.update({k: v for k, v in attributes.items() if is_fitted_attribute(k)})
        if self._network.encoding is None and hasattr(self, "feature_names_in_"):
            self._network = replace(self._network, encoding=by_name(self.feature_names_in_))


class Unsupervised(Estimator):
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the layers, streaming the rows on Dask's threads or on the current cluster.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
            NumPy, zarr, Dask or SciPy sparse, or a pandas or Dask data frame. Images are flattened.
        y : ignored
        sample_weight : array of shape (n_rows,), optional
            A weight of 2 counts a row twice.

        Returns
        -------
        self
        """
        return self._fit(X, None, sample_weight, None, None)


def is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def as_y(y: Any, task: Task) -> Any:
    if task is None:
        return None
    return as_labels(y) if task == "classification" else as_targets(y)
