"""Estimators that compute the conceptors of rows: a filter and a classifier."""

from dataclasses import field, replace
from typing import Any, Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from delm.compat import StrOptions
from delm.conceptors.algebra import Conceptor
from delm.conceptors.evidence import ByEvidence, Filter, correlation
from delm.conceptors.reservoirs import Reservoir
from delm.data.sequences import is_ragged
from delm.estimators.base import Unsupervised
from delm.estimators.parameters import AUTO, COUNT, POSITIVE, estimator, parameter
from delm.estimators.predictors import Classifying
from delm.fitting.recipe import Recipe
from delm.input_types import Data, Json
from delm.maths.moments import Moments
from delm.methods.random_layer import Identity, RandomLayer

_USUAL_UNITS = 200


@estimator
class ConceptorFilter(Unsupervised):
    """A transformer that multiplies each row by a conceptor, by default that of the training rows.

    The conceptor C = R(R + I/a²)⁻¹, with R = E[xxᵀ], is a soft projection on the directions in
    which the rows vary. It equals the ridge regression of the rows on themselves, and takes one
    pass. For the conceptor of a hidden layer, pass that model as `features`. The filter can in turn
    be another model's `features`, or be saved.

    Examples
    --------
    >>> import delm
    >>> from delm.conceptors import ConceptorFilter
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> units = delm.RandomFeatures(50, random_state=0).fit(X)
    >>> ones, sevens = (ConceptorFilter(1, features=units).fit(X[y == k]) for k in (1, 7))
    >>> either = ones.conceptor_ | sevens.conceptor_
    >>> ConceptorFilter(conceptor=either, features=units).fit_transform(X).shape
    (1797, 50)
    """

    aperture: float | str = parameter(AUTO, POSITIVE, default="auto", kw_only=False)
    conceptor: Any = parameter(None, Conceptor, "array-like", default=None)

    aperture_: float = field(init=False)

    def _recipe(self) -> Recipe:
        return Recipe([Filter(self.aperture, self.conceptor)])

    def _ignored_parameters(self) -> dict[str, str]:
        unused = dict.fromkeys(("weight_scale", "standardize"), "to a model with hidden units")
        return unused | ({} if self.conceptor is None else {"aperture": "without a conceptor"})

    @property
    def conceptor_(self) -> Conceptor:
        return Conceptor(self._network.layers()[-1].arrays()["weights"])

    def _settings(self) -> Json:
        settings = super()._settings()
        if self.conceptor is not None:
            settings["parameters"]["conceptor"] = np.asarray(self.conceptor)
        return settings


@estimator
class ConceptorClassifier(Classifying):
    """A classifier that scores each class by how well a row fits the class's conceptor.

    Each row is encoded as a vector z, by a random hidden layer or by `features`. The positive
    evidence for a class is zᵀCz, where C is the conceptor of the class's rows. The negative
    evidence is zᵀ(¬O)z, where O is the conceptor of the other classes.

    To classify sequences, pass a `Reservoir` as `features`. A list of sequences of unequal length
    gets one by default. `partial_fit` adds rows, or a new class, without the old rows.

    Examples
    --------
    >>> import delm
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = delm.ConceptorClassifier(random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.95
    True
    """

    n_hidden: int | str | None = parameter(AUTO, None, COUNT, default="auto", kw_only=False)
    aperture: float | str = parameter(AUTO, POSITIVE, default="auto")
    evidence: str = parameter(
        StrOptions({"positive", "negative", "combined", "refined"}), default="refined"
    )

    class_moments_: list[Json] = field(init=False)
    apertures_: list[float] = field(init=False)

    _goal = "classification"

    @available_if(lambda self: self.__sklearn_is_fitted__() and self._network.calibration)
    def predict_proba(self, X: Data) -> Any:
        """Estimate each class's probability. The method exists only after `calibrate`."""
        return super().predict_proba(X)

    def _recipe(self, has_features: bool = False) -> Recipe:
        has_features = has_features or self.features is not None
        default = 0 if has_features else _USUAL_UNITS
        n_units = default if self.n_hidden == "auto" else int(self.n_hidden or 0)
        head = ByEvidence(self.evidence, self.aperture)
        if not n_units:
            return Recipe([Identity(float)], head)
        return Recipe([RandomLayer(n_units, "tanh", "gaussian", self.weight_scale)], head)

    def _whole_recipe(self, X: Data | None = None) -> Recipe:
        """Return the recipe, with a default reservoir if X is sequences of unequal length."""
        recipe = super()._whole_recipe()
        if self.features is not None or not is_ragged(X):
            return recipe
        path = Reservoir(10, output="path", spectral_radius=1.2, bias_scale=1, weight_scale=0.1)
        return replace(recipe, trainers=self._recipe(True).trainers, features=path._whole_recipe())

    def partial_fit(
        self, X: Data, y: Data, classes: object = None, sample_weight: Data | None = None
    ) -> Self:
        """Add rows of old or new classes. The first call fixes the scaling and the hidden layer.

        Parameters
        ----------
        X, y : arrays, or a data frame and column names
        classes : ignored
            A class is added when its first rows arrive.
        sample_weight : column name or array of shape (n_rows,), optional

        Returns
        -------
        self
        """
        return self._partial_fit(self._checked_recipe(X), self._labelled(X, y, sample_weight))

    @property
    def conceptors_(self) -> list[Conceptor]:
        matrices = (correlation(Moments.restored(stored)) for stored in self.class_moments_)
        return [Conceptor.from_correlation(R, self.apertures_[0]) for R in matrices]
