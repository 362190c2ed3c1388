"""The base class of all estimators: fitting a recipe, `transform`, planning, saving, pickling."""

import copy
import os
import sys
import warnings
from collections.abc import Callable, Collection
from dataclasses import field, fields, replace
from functools import partial
from math import prod
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from delm.compat import HasMethods, Options, StrOptions, _get_output_config, needing
from delm.data.batch import Batch
from delm.data.secrets import hiding_secrets
from delm.engine.mapping import RowMap
from delm.estimators.bases import BaseEstimator, TransformerMixin
from delm.estimators.parameters import AUTO, ESTIMATORS, POSITIVE, parameter, with_parameters
from delm.estimators.persistence import (
    comparable_settings,
    is_fitted_attribute,
    map_features,
    restored_fit,
    stored_fit,
    with_pretrained_paths,
)
from delm.evaluation.explanation import with_mean_contributions
from delm.evaluation.outputs import mapped, output_frame
from delm.fitting.fit import fit
from delm.fitting.forecast import Forecast
from delm.fitting.planning import forecast
from delm.fitting.recipe import Goal, Recipe
from delm.fitting.results import Fitted
from delm.fitting.updating import partial_fit
from delm.input_types import Data, Json
from delm.model import Network
from delm.storage.encoding import decode, encode
from delm.storage.models import write_model
from delm.storage.stores import Path, StorageOptions

_PRECISIONS = (
    None,
    StrOptions({"float32", "float64"}),
    Options(type, {np.float32, np.float64}),
    np.dtype,
)
# Saving freezes the layers of a `partial_fit` model, so it warns if they have seen fewer rows.
_MIN_ROWS_TO_FREEZE_LAYERS = 100
_RECIPE_SETTINGS = {each.name for each in fields(Recipe)} - {"features"}


class _Transforming:
    """Holds `transform` outside `TransformerMixin`, whose wrapper would compute a lazy output."""

    def transform(self: Any, X: Data, layer: int = -1) -> Any:
        """Return the activations of a hidden layer, by default the last.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        layer : int, default=-1
            The hidden layer's index, from 0. The default is the last.

        Returns
        -------
        H : array of shape (n_rows, n_units)
            A lazy Dask array for zarr or Dask input, and a NumPy array otherwise. After
            `set_output(transform="pandas")`, a Dask or a pandas data frame.
        """
        depth = self._depth(layer)
        library = _get_output_config("transform", self)["dense"]
        widths = self._network.widths
        activations = self._activations(depth)
        if library == "default":
            return activations(X)
        return output_frame(
            X, activations, self._names(widths[layer]), self._network.dtype, library
        )

    def fit_transform(self: Any, X: Data, y: Data | None = None, **fit_params: Any) -> Any:
        """Call `fit`, and return the last hidden layer's activations for the same rows.

        Target-encoded categories get out-of-fold means, as in scikit-learn's `TargetEncoder`. The
        result then differs from that of `transform`.

        Parameters
        ----------
        X, y, **fit_params
            As for `fit`.

        Returns
        -------
        H : array of shape (n_rows, n_units)
            As for `transform`.
        """
        fitted = self.fit(X, y, **fit_params)
        return fitted._training_features(X, y, fit_params.get("sample_weight"))

    def _training_features(self: Any, X: Data, y: Data, sample_weight: Data) -> Any:
        """Return what `fit_transform` returns for the rows that were just fitted."""
        return self.transform(X)


@with_parameters
class Estimator(_Transforming, TransformerMixin, BaseEstimator):
    """The base of delm's estimators. A subclass declares its parameters and defines `_recipe`.

    `_goal` is the kind of target that the estimator takes. `_only_extracts` marks an extractor,
    which turns series, text or images into features and has no hidden layer.
    """

    weight_scale: float | str = parameter(AUTO, POSITIVE, default="auto")
    standardize: bool = parameter("boolean", default=True)
    normalize_rows: bool = parameter("boolean", default=False)
    whiten: bool = parameter("boolean", default=False)
    features: Any = parameter(None, HasMethods("_recipe"), dict, default=None)
    image_shape: Any = parameter(None, "array-like", default=None)
    channels: str = parameter(StrOptions({"auto", "first", "last"}), default="auto")
    augment: Json | None = parameter(None, dict, default=None)
    missing: str = parameter(StrOptions({"auto", "raise", "impute"}), default="auto")
    dtype: DTypeLike | None = parameter(*_PRECISIONS, default=None)
    random_state: int | np.random.RandomState | None = parameter("random_state", default=None)
    checkpoint: Path | None = parameter(None, str, os.PathLike, default=None)
    verbose: bool | str = parameter(AUTO, "verbose", default="auto")

    n_features_in_: int = field(init=False)
    feature_names_in_: np.ndarray = field(init=False)

    _fitted: Fitted = field(init=False)
    _goal: ClassVar[Goal] = None
    _only_extracts: ClassVar[bool] = False

    def _recipe(self) -> Recipe:
        """Return the steps that train this estimator: its hidden layers, and then its output layer.

        Each subclass defines this. `_whole_recipe` adds the parameters that all estimators share.
        """
        raise NotImplementedError

    def _ignored_parameters(self) -> dict[str, str]:
        """Map each parameter that has no effect here to the end of "It applies only ..."."""
        return {}

    def _whole_recipe(self, X: Data | None = None) -> Recipe:
        """Return `_recipe()` with `features`, and every parameter that `Recipe` has a field for."""
        settings = {
            name: getattr(self, name)
            for name in _RECIPE_SETTINGS & self._parameter_constraints.keys()
        }
        recipe = replace(self._recipe(), goal=self._goal, name=type(self).__name__, **settings)
        if isinstance(self.features, dict):
            return replace(recipe, column_extractors=map_features(self.features, _extractor_of))
        if self.features is None:
            return recipe
        return recipe.above(
            _fitted_or_recipe(self.features), _unfrozen(self.features)._only_extracts
        )

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn.

        If `features` is a dict, `features__<column>__<name>` sets a parameter of one column's
        extractor. If a pretrained network's files have moved, set its `model` on the fitted
        estimator. There is no need to fit again.

        Parameters
        ----------
        **params : dict

        Returns
        -------
        self
        """
        is_dict = isinstance(params.get("features", self.features), dict)
        nested = {k: v for k, v in params.items() if is_dict and k.startswith("features__")}
        super().set_params(**{k: v for k, v in params.items() if k not in nested})
        for key, value in nested.items():
            column, _, name = key.removeprefix("features__").rpartition("__")
            if column not in self.features:
                raise ValueError(
                    f"{key} must be features__<column>__<name>, of {[*self.features]}."
                )
            self.features[column].set_params(**{name: value})
        if self.__sklearn_is_fitted__() and any(key.endswith("model") for key in params):
            self._fitted.network = with_pretrained_paths(self, self._network)
        return self

    def _checked_recipe(self, X: Data | None = None) -> Recipe:
        """Validate the parameters, warn of those that are ignored, and return the whole recipe."""
        self._validate_params()
        self._warn_if_set(self._ignored_parameters())
        return self._whole_recipe(X)

    def _warn_if_set(self, unused: dict[str, str]) -> None:
        """Warn about each of these ignored parameters that is not at its default."""
        defaults: Json = {each.name: each.default for each in fields(self)}
        for name, when in unused.items():
            if not np.array_equal(getattr(self, name), defaults[name]):
                warnings.warn(f"{name} is ignored here. It applies only {when}.", stacklevel=2)

    def _fit(self, rows: Batch, validation: Batch | None = None, is_warm: bool = False) -> Self:
        """Fit the recipe, from the fitted model if `is_warm`. A failure changes nothing."""
        recipe = self._checked_recipe(rows.X)
        previous = self._fitted if is_warm and self.__sklearn_is_fitted__() else None
        identity = self.checkpoint and comparable_settings(self) | {"estimator": recipe.name}
        fitted = fit(
            recipe,
            rows,
            validation,
            previous=previous,
            checkpoint=self.checkpoint,
            identity=identity or None,
        )
        return self._set_fitted(fitted)

    def _partial_fit(self, recipe: Recipe, batch: Batch, classes: ArrayLike | None = None) -> Self:
        return self._set_fitted(partial_fit(recipe, vars(self).get("_fitted"), batch, classes))

    def _set_fitted(self, fitted: Fitted) -> Self:
        """Make `fitted` this estimator's fit, and set the attributes that are not properties."""
        for name in list(filter(is_fitted_attribute, vars(self))):
            delattr(self, name)
        input_spec, self._fitted = fitted.network.input_spec, fitted
        n_inputs = input_spec.extractor.shape[0] if input_spec.extractor else prod(input_spec.shape)
        fitted.attributes["n_features_in_"] = n_inputs
        if (names := input_spec.names) is not None:
            fitted.attributes["feature_names_in_"] = names
        self.__dict__.update(
            {k: v for k, v in fitted.attributes.items() if not hasattr(type(self), k)}
        )
        return self

    def _current_fit(self, calibration: bool = False) -> Fitted:
        """Return the fit. `RidgeModel` first updates its readout and, if asked, its calibration."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._fitted

    @property
    def _network(self) -> Network:
        return Estimator._current_fit(self).network

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self.missing == "impute"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _depth(self, layer: int) -> int:
        """Convert a hidden layer's index to the number of hidden layers up to and including it."""
        count = len(self._network.widths)
        if not isinstance(layer, Integral) or not -count <= layer < count:
            raise ValueError(f"layer must be from 0 to {count - 1}, or negative, not {layer!r}.")
        return layer % count + 1

    def _activations(self, n_layers: int) -> Callable[[Data], object]:
        """Return the function from X to the output of the first `n_layers` hidden layers."""
        network = self._network
        function = RowMap(network.layers(n_layers), partial(np.asarray, dtype=network.dtype))
        return partial(mapped, network, function=function, name="features", axes={"unit": None})

    def get_feature_names_out(self, input_features: Collection[str] | None = None) -> np.ndarray:
        """Return the names of `transform`'s columns, such as "elmregressor0" for the first unit.

        Parameters
        ----------
        input_features : array of str, optional
            Used only to check that they match the names seen by `fit`.

        Returns
        -------
        names : ndarray of str
        """
        known, width = self._network.input_spec.names, self._network.widths[-1]
        if input_features is not None and known is not None and list(input_features) != list(known):
            raise ValueError("input_features is not equal to feature_names_in_. Leave it out.")
        if input_features is not None and len(input_features) != self.n_features_in_:
            raise ValueError(f"input_features should have length equal to {self.n_features_in_}.")
        return self._names(width)

    def _names(self, width: int) -> np.ndarray:
        return np.array([f"{type(self).__name__.lower()}{i}" for i in range(width)], object)

    def plan(self, X: Data, y: Data | None = None, sample_weight: Data | None = None) -> Forecast:
        """Estimate the time and memory that `fit` would need, without training.

        The estimate is for the current cluster, or else for this machine. It runs the checks that
        `fit` begins with, and times a small matrix product on the workers. For a table, it also
        makes one pass over the data to find the categories.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        forecast : object
            Prints as a table. `forecast.totals` has the "passes", "flops", "memory_per_worker",
            "network_bytes" and "seconds". `forecast.stages` has the same for each step of the fit.
        """
        rows = Batch(X, y, sample_weight)
        return forecast(self._checked_recipe(X), rows, self.checkpoint is not None)

    @hiding_secrets()
    def save(
        self, path: Path, *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Save the fitted model as a zarr group, which `delm.load` reads.

        A save that fails or is killed leaves an older model at `path` intact.

        Training rows are never saved. So if the model is still in the warm-up of `partial_fit`, the
        loaded copy keeps its hidden layers for good. To stay in step with that copy, this model
        keeps them until its warm-up ends, and then refits them on all the rows so far.

        Parameters
        ----------
        path : path or URL
        overwrite : bool, default=False
            Whether to replace a saved model at `path`. Other files are never replaced.
        storage_options : dict, optional
            Passed to fsspec.
        """
        check_is_fitted(self)
        if ESTIMATORS.get(type(self).__name__) is not type(self):
            raise TypeError(
                f"{type(self).__name__} is not one of delm's estimators, so delm.load could not "
                "rebuild it without running code. Use pickle for a subclass."
            )
        write_model(path, self._stored(), overwrite, storage_options)
        warm_up = self._fitted.warm_up
        if warm_up and warm_up.n_trained >= _MIN_ROWS_TO_FREEZE_LAYERS:
            warm_up.is_paused = True

    @hiding_secrets()
    def to_onnx(self, path: Path, *, overwrite: bool = False) -> None:
        """Export the model as one ONNX file, which onnxruntime runs without delm.

        A model that was fitted on arrays has one input, "X". A model that was fitted on a table has
        an input of shape (n_rows, 1) for each column that it uses. Numeric columns are float64,
        with NaN for a missing value. Categories and ISO 8601 dates are strings.

        The first output is that of `predict`, or of `transform` if the model does not predict. A
        classifier's second output is that of `predict_proba`. The runtime raises an error on input
        that the file cannot read as `predict` would. Reservoirs and extractors cannot be exported.
        This method needs the `onnx` extra.

        Parameters
        ----------
        path : path or URL
        overwrite : bool, default=False
            Whether to replace an existing file.
        """
        from delm.files.exports import writing_file

        with needing("onnx", "Exporting"):
            from delm.files.onnx.export import as_onnx
        layers, *outputs = self._onnx_arguments()
        content = as_onnx(self._network, layers, *outputs)
        with writing_file(path, overwrite) as file:
            file.write(content)

    def _onnx_arguments(self) -> tuple[Any, ...]:
        """Return `as_onnx`'s arguments: layers, output shape, classes and calibration curves."""
        return self._network.layers(), None, None, None

    def _settings(self) -> Json:
        """Return the class name and the parameters, as plain values that can be stored."""
        parameters = self.get_params(deep=False)
        parameters["checkpoint"] = None  # a URL may hold secrets
        if "callback" in parameters:  # code is never stored
            parameters["callback"] = None
        settings = map_features(self.features, lambda each: each._settings())
        parameters["features"] = (
            {"columns": settings} if isinstance(self.features, dict) else settings
        )
        if hasattr(parameters.get("monotonic_cst"), "items"):  # such as a pandas series
            parameters["monotonic_cst"] = dict(parameters["monotonic_cst"].items())
        if self.dtype is not None:
            parameters["dtype"] = np.dtype(self.dtype).name
        if isinstance(self.random_state, np.random.RandomState):
            parameters["random_state"] = (
                self._network.seed if self.__sklearn_is_fitted__() else None
            )
        return {"estimator": type(self).__name__, "parameters": parameters}

    def _stored(self) -> Json:
        """Return what `save` writes: the settings and the fit, also those of fitted `features`."""
        features = {"features": map_features(self.features, lambda each: each._stored())}
        if not self.__sklearn_is_fitted__():
            return features
        fitted = self._fit_for_storing()
        exposed = {name: value for name, value in vars(self).items() if is_fitted_attribute(name)}
        return self._settings() | features | stored_fit(fitted, fitted.attributes | exposed)

    def _fit_for_storing(self) -> Fitted:
        """Return the fit for storing, after finishing what needs the rows kept in memory."""
        fitted = with_mean_contributions(self._current_fit(calibration=True))
        if fitted.warm_up and fitted.warm_up.n_trained < _MIN_ROWS_TO_FREEZE_LAYERS:
            warnings.warn(
                f"This stream's layers have seen only {fitted.warm_up.n_trained} rows. A saved or "
                "pickled model holds no rows, so its warm-up ends, and it keeps these layers as it "
                "goes on. For better ones, learn from more rows first.",
                stacklevel=2,
            )
        return fitted

    def _restore(self, stored: Json) -> None:
        """Set the fitted state of this estimator and its `features` from `_stored`'s values."""
        if isinstance(self.features, dict):
            for column, extractor in self.features.items():
                extractor._restore(stored["features"][column])
        elif stored.get("features") and self.features is not None:
            self.features._restore(stored["features"])
        if "network" in stored:
            fitted = restored_fit(stored, type(self).__name__)
            self._set_fitted(fitted)
            if fitted.network.uses_labels is None:  # earlier releases did not store it
                uses_labels = self._whole_recipe().has_seen_labels
                fitted.network = replace(fitted.network, uses_labels=uses_labels)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the fit in the format of `save`, so that pickles survive when modules move."""
        state = {k: v for k, v in vars(self).items() if k != "_fitted"}
        if self.__sklearn_is_fitted__():
            arrays: dict[str, np.ndarray] = {}
            fitted = self._fit_for_storing()
            lazy = {k: v for k, v in fitted.attributes.items() if k not in state}
            stored = stored_fit(fitted, lazy)
            state["_fitted"] = encode(stored, "fit", arrays.__setitem__), arrays
            if "callback" in state:  # code is never stored, as in `save`
                state["callback"] = None
        name = type(self).__name__
        kind = name if ESTIMATORS.get(name) is type(self) else type(self)
        return vars(sys.modules["delm"])["_unpickled"], (kind,), state

    def __setstate__(self, state: Json) -> None:
        self.__dict__.update(state)
        if "_fitted" in state:
            encoded, arrays = state["_fitted"]
            stored = decode(encoded, lambda name: np.require(arrays[name], requirements="W"))
            stored["attributes"] |= {k: v for k, v in state.items() if is_fitted_attribute(k)}
            self._set_fitted(restored_fit(stored, type(self).__name__))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Copy everything, including the rows kept by `partial_fit`, which pickling would drop."""
        other = object.__new__(type(self))
        other.__dict__.update(copy.deepcopy(vars(self), memo))
        return other

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__.update(vars(self))
        return other._set_fitted(self._fitted.copy()) if self.__sklearn_is_fitted__() else other


def _unfrozen(estimator: Any) -> Estimator:
    """Return the estimator inside a scikit-learn `FrozenEstimator`, or else the argument."""
    return getattr(estimator, "estimator", estimator)


def _fitted_or_recipe(features: object) -> Network | Recipe:
    """Return the network of a fitted `features` estimator, or the recipe of an unfitted one."""
    own = _unfrozen(features)
    return own._network if own.__sklearn_is_fitted__() else own._checked_recipe()


def _extractor_of(features: object) -> Any:
    """Return one column's extractor: its `InputSpec` if fitted, or else its `ExtractorSpec`."""
    if isinstance(features, type) or not getattr(_unfrozen(features), "_only_extracts", False):
        raise ValueError(
            f"A column's features must be TextFeatures() or PretrainedFeatures(), not {features!r}."
        )
    below = _fitted_or_recipe(features)
    return below.input_spec if isinstance(below, Network) else below.extractor


class Unsupervised(Estimator):
    """The base of the estimators that are fitted without targets."""

    def fit(self, X: Data, y: Data | None = None, sample_weight: Data | None = None) -> Self:
        """Fit the layers, streaming the rows on local threads or on the current Dask cluster.

        Parameters
        ----------
        X : array or data frame of shape (n_rows, ...)
            A NumPy, zarr, Dask or SciPy sparse array, or a pandas or Dask data frame. A row may be
            an image.
        y : ignored
            If y names a column of X, that column is left out. If y is a DataArray, its dimensions
            are the sample dimensions of an xarray X.
        sample_weight : column name or array of shape (n_rows,), optional
            A weight of 2 counts a row twice.

        Returns
        -------
        self
        """
        return self._fit(Batch.unlabelled(X, y, sample_weight))
