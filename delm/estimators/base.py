"""What all estimators share: the settings of a recipe, extracting features, and saving."""

import copy
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import field, fields, replace
from functools import partial
from math import prod
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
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
    for_each_feature,
    is_fitted_attribute,
    restored_fit,
    stored_fit,
    with_networks_of,
)
from delm.evaluation.explanation import with_mean_contributions
from delm.evaluation.outputs import framed, mapped
from delm.fitting.fit import fit
from delm.fitting.forecast import Forecast
from delm.fitting.planning import forecast
from delm.fitting.recipe import Fitted, Goal, Recipe
from delm.fitting.updating import partial_fit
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
_ENOUGH_TO_KEEP_LAYERS = 100
_RECIPE_SETTINGS = {each.name for each in fields(Recipe)} - {"features"}


class _Transforming:
    """The methods that `TransformerMixin` must not wrap, since it would compute a lazy output."""

    def transform(self: Any, X: Any, layer: int = -1) -> Any:
        """Compute a hidden layer's activations.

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
        return framed(X, activations, self._names(widths[layer]), self._network.dtype, library)

    def fit_transform(self: Any, X: Any, y: Any = None, **fit_params: Any) -> Any:
        """Call `fit`, and give the last hidden layer's activations for the same rows.

        Categories get target means that leave out each row's own fold, as in scikit-learn's
        `TargetEncoder`. The result then differs from that of `transform`.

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

    def _training_features(self: Any, X: Any, y: Any, sample_weight: Any) -> Any:
        return self.transform(X)


@with_parameters
class Estimator(_Transforming, TransformerMixin, BaseEstimator):
    """A subclass declares its further parameters, and builds its `_recipe`."""

    weight_scale: float | str = parameter(AUTO, POSITIVE, default="auto")
    standardize: bool = parameter("boolean", default=True)
    normalize_rows: bool = parameter("boolean", default=False)
    whiten: bool = parameter("boolean", default=False)
    features: Any = parameter(None, HasMethods("_recipe"), dict, default=None)
    image_shape: Any = parameter(None, "array-like", default=None)
    channels: str = parameter(StrOptions({"auto", "first", "last"}), default="auto")
    augment: dict[str, Any] | None = parameter(None, dict, default=None)
    missing: str = parameter(StrOptions({"auto", "raise", "impute"}), default="auto")
    dtype: Any = parameter(*_PRECISIONS, default=None)
    random_state: Any = parameter("random_state", default=None)
    checkpoint: Path | None = parameter(None, str, os.PathLike, default=None)
    verbose: bool | str = parameter(AUTO, "verbose", default="auto")

    n_features_in_: int = field(init=False)
    feature_names_in_: np.ndarray = field(init=False)

    _fitted: Fitted = field(init=False)
    _goal: ClassVar[Goal] = None
    _only_extracts: ClassVar[bool] = False

    def _recipe(self) -> Recipe:
        """Give the trainers and the head. Parameters that a recipe shares are added to it."""
        raise NotImplementedError

    def _unused(self) -> dict[str, str]:
        """Name the parameters that have no effect with these settings, and say when they do."""
        return {}

    def _whole_recipe(self, X: Any = None) -> Recipe:
        settings = {
            name: getattr(self, name)
            for name in _RECIPE_SETTINGS & self._parameter_constraints.keys()
        }
        recipe = replace(self._recipe(), goal=self._goal, name=type(self).__name__, **settings)
        if isinstance(self.features, dict):
            return replace(recipe, column_extractors=for_each_feature(self.features, _extractor_of))
        if self.features is None:
            return recipe
        return recipe.above(
            _fitted_or_recipe(self.features), _unfrozen(self.features)._only_extracts
        )

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn.

        `features__<column>__<name>` reaches the extractor of one column. On a fitted model, setting
        the `model` of a `PretrainedFeatures` says where the same network now is.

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
            self._fitted.network = with_networks_of(self, self._network)
        return self

    def _checked_recipe(self, X: Any = None) -> Recipe:
        self._validate_params()
        self._warn_of(self._unused())
        return self._whole_recipe(X)

    def _warn_of(self, unused: dict[str, str]) -> None:
        defaults: dict[str, Any] = {each.name: each.default for each in fields(self)}
        for name, when in unused.items():
            if not np.array_equal(getattr(self, name), defaults[name]):
                warnings.warn(f"{name} is ignored here. It applies only {when}.", stacklevel=2)

    def _fit(self, rows: Batch, validation: Batch | None = None, is_warm: bool = False) -> Self:
        """Fit the recipe. The estimator changes only once that has succeeded."""
        recipe = self._checked_recipe(rows.X)
        previous = self._fitted if is_warm and self.__sklearn_is_fitted__() else None
        identity = self.checkpoint and comparable_settings(self) | {"estimator": recipe.name}
        return self._adopt(
            fit(
                recipe,
                rows,
                validation,
                previous=previous,
                checkpoint=self.checkpoint,
                identity=identity or None,
            )
        )

    def _partial_fit(self, recipe: Recipe, batch: Batch, classes: Any = None) -> Self:
        return self._adopt(partial_fit(recipe, vars(self).get("_fitted"), batch, classes))

    def _adopt(self, fitted: Fitted) -> Self:
        """Expose a fit's attributes, but for those that properties work out when asked."""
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

    def _current(self, calibration: bool = False) -> Fitted:
        """The fit, brought up to date if it learns lazily."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._fitted

    @property
    def _network(self) -> Network:
        return Estimator._current(self).network

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self.missing == "impute"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _depth(self, layer: int) -> int:
        """Count the hidden layers up to the one with this index."""
        count = len(self._network.widths)
        if not isinstance(layer, Integral) or not -count <= layer < count:
            raise ValueError(f"layer must be from 0 to {count - 1}, or negative, not {layer!r}.")
        return layer % count + 1

    def _activations(self, n_layers: int) -> Callable[[Any], Any]:
        network = self._network
        function = RowMap(network.layers(n_layers), partial(np.asarray, dtype=network.dtype))
        return partial(mapped, network, function=function, name="features", axes={"unit": None})

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the columns of `transform`'s output by the class and the unit, as `elmregressor0`.

        Parameters
        ----------
        input_features : array of str, optional
            Only compared with the names seen at `fit`.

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

    def plan(self, X: Any, y: Any = None, sample_weight: Any = None) -> Forecast:
        """Say what `fit` would cost here, or on the current cluster, without training.

        It makes the checks that `fit` begins with, and times a small matrix product on the workers.
        A table takes a pass, to find its categories.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        forecast : object
            It prints as a table. Its `totals` are the "passes", "flops", "memory_per_worker",
            "network_bytes" and "seconds", and its `stages` give the same for each stage.
        """
        rows = Batch(X, y, sample_weight)
        return forecast(self._checked_recipe(X), rows, self.checkpoint is not None)

    @hiding_secrets()
    def save(
        self, path: Path, *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Write the fitted model as a zarr group, which `delm.load` reads.

        A failed or killed save leaves an older model at `path` intact. No training rows are
        written, so a stream that is saved in its warm-up keeps its layers when it is loaded. This
        one keeps them too, until its warm-up ends and it fits them to all the rows so far.

        Parameters
        ----------
        path : path or URL
        overwrite : bool, default=False
            Whether to replace a saved model. Nothing else is ever replaced.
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
        if (warm_up := self._fitted.warm_up) and warm_up.n_trained >= _ENOUGH_TO_KEEP_LAYERS:
            warm_up.is_paused = True

    @hiding_secrets()
    def to_onnx(self, path: Path, *, overwrite: bool = False) -> None:
        """Write the model as one ONNX file, which onnxruntime runs without delm.

        A model of arrays has one input, "X". A model of tables has an input of shape (n_rows, 1)
        for each column that it uses: float64 for numbers, with NaN for a gap, and text for
        categories and ISO 8601 dates. The first output is that of `predict`, or else `transform`.
        A classifier's second is that of `predict_proba`. The runtime fails on input that the file
        cannot read as `predict` would. This needs the `onnx` extra.

        Parameters
        ----------
        path : path or URL
        overwrite : bool, default=False
        """
        from delm.files.exports import writing_file

        with needing("onnx", "Exporting"):
            from delm.files.onnx.export import as_onnx
        layers, *outputs = self._exported()
        content = as_onnx(self._network, layers, *outputs)
        with writing_file(path, overwrite) as file:
            file.write(content)

    def _exported(self) -> tuple[Any, ...]:
        """Give the layers to export, and any shape of the targets, classes and their curves."""
        return self._network.layers(), None, None, None

    def _settings(self) -> dict[str, Any]:
        """Give all that rebuilds the estimator as it was before any fit."""
        parameters: dict[str, Any] = self.get_params(deep=False)
        parameters["checkpoint"] = None  # a URL may hold secrets
        if "callback" in parameters:  # which is code
            parameters["callback"] = None
        settings = for_each_feature(self.features, lambda each: each._settings())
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

    def _stored(self) -> dict[str, Any]:
        """Give whatever is fitted, in it and in its features."""
        features = {"features": for_each_feature(self.features, lambda each: each._stored())}
        if not self.__sklearn_is_fitted__():
            return features
        fitted = self._finished()
        exposed = {name: value for name, value in vars(self).items() if is_fitted_attribute(name)}
        return self._settings() | features | stored_fit(fitted, fitted.attributes | exposed)

    def _finished(self) -> Fitted:
        """Give the fit as it is to be stored, having done all that needs the rows in memory."""
        fitted = with_mean_contributions(self._current(calibration=True))
        if fitted.warm_up and fitted.warm_up.n_trained < _ENOUGH_TO_KEEP_LAYERS:
            warnings.warn(
                f"This stream's layers have seen only {fitted.warm_up.n_trained} rows. A saved or "
                "pickled model holds no rows, so its warm-up ends, and it keeps these layers as it "
                "goes on. For better ones, learn from more rows first.",
                stacklevel=2,
            )
        return fitted

    def _restore(self, stored: dict[str, Any]) -> None:
        if isinstance(self.features, dict):
            for column, extractor in self.features.items():
                extractor._restore(stored["features"][column])
        elif stored.get("features") and self.features is not None:
            self.features._restore(stored["features"])
        if "network" in stored:
            self._adopt(fitted := restored_fit(stored, type(self).__name__))
            if fitted.network.uses_labels is None:  # which earlier releases did not store
                uses_labels = self._whole_recipe().has_seen_labels
                fitted.network = replace(fitted.network, uses_labels=uses_labels)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the fit in the stored format, which names no module that could later move."""
        state = {k: v for k, v in vars(self).items() if k != "_fitted"}
        if self.__sklearn_is_fitted__():
            arrays: dict[str, np.ndarray] = {}
            fitted = self._finished()
            lazy = {k: v for k, v in fitted.attributes.items() if k not in state}
            stored = stored_fit(fitted, lazy)
            state["_fitted"] = encode(stored, "fit", arrays.__setitem__), arrays
            if "callback" in state:  # which is code, and is left out as `save` leaves it out
                state["callback"] = None
        name = type(self).__name__
        kind = name if ESTIMATORS.get(name) is type(self) else type(self)
        return vars(sys.modules["delm"])["_unpickled"], (kind,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_fitted" in state:
            encoded, arrays = state["_fitted"]
            stored = decode(encoded, lambda name: np.require(arrays[name], requirements="W"))
            stored["attributes"] |= {k: v for k, v in state.items() if is_fitted_attribute(k)}
            self._adopt(restored_fit(stored, type(self).__name__))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy all, so that the copy of a stream goes on as the stream does."""
        other = object.__new__(type(self))
        other.__dict__.update(copy.deepcopy(vars(self), memo))
        return other

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__.update(vars(self))
        return other._adopt(self._fitted.copy()) if self.__sklearn_is_fitted__() else other


def _unfrozen(estimator: Any) -> Any:
    return getattr(estimator, "estimator", estimator)


def _fitted_or_recipe(features: Any) -> Network | Recipe:
    own: Estimator = _unfrozen(features)
    return own._network if own.__sklearn_is_fitted__() else own._checked_recipe()


def _extractor_of(features: Any) -> Any:
    if isinstance(features, type) or not getattr(_unfrozen(features), "_only_extracts", False):
        raise ValueError(
            f"A column's features must be TextFeatures() or PretrainedFeatures(), not {features!r}."
        )
    below = _fitted_or_recipe(features)
    return below.input_spec if isinstance(below, Network) else below.extractor


class Unsupervised(Estimator):
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the layers, streaming the rows on Dask's threads or on the current cluster.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
            NumPy, zarr, Dask or SciPy sparse, or a pandas or Dask data frame. Images are flattened.
        y : ignored
            But a column of X that it names is left out, and if it is a DataArray, its dimensions
            are the samples of an xarray X.
        sample_weight : column name or array of shape (n_rows,), optional
            A weight of 2 counts a row twice.

        Returns
        -------
        self
        """
        return self._fit(Batch.unlabelled(X, y, sample_weight))
