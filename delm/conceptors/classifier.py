"""Conceptors of data: as a filter, and as a classifier."""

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
from delm.maths.moments import Moments
from delm.methods.random_layer import Identity, RandomLayer

_USUAL_UNITS = 200


@estimator
class ConceptorFilter(Unsupervised):
    """A layer that multiplies each row by a conceptor: that of the rows at `fit`, in one pass.

    It is the ELM readout whose target is its own input. For a hidden layer's conceptor, give that
    model as `features`. It can then be the `features` of another, or be saved.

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

    def _unused(self) -> dict[str, str]:
        unused = dict.fromkeys(("weight_scale", "standardize"), "to a model with hidden units")
        return unused | ({} if self.conceptor is None else {"aperture": "without a conceptor"})

    @property
    def conceptor_(self) -> Conceptor:
        return Conceptor(self._network.layers()[-1].arrays()["weights"])

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if self.conceptor is not None:
            settings["parameters"]["conceptor"] = np.asarray(self.conceptor)
        return settings


@estimator
class ConceptorClassifier(Classifying):
    """Classifies a code z by zᵀCz for each class's conceptor, and by zᵀ(¬O)z for the others' O.

    The code is a random hidden layer's output, or else that of `features`. For sequences, give a
    `Reservoir` as `features`; a list of sequences of unequal length gets one by default.
    `partial_fit` adds rows, or a new class, without the old rows.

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

    class_moments_: list[Any] = field(init=False)
    apertures_: list[float] = field(init=False)

    _goal = "classification"

    @available_if(lambda self: self.__sklearn_is_fitted__() and self._network.calibration)
    def predict_proba(self, X: Any) -> Any:
        """Estimate each class's probability. The method exists only after `calibrate`."""
        return super().predict_proba(X)

    def _recipe(self, has_features: bool = False) -> Recipe:
        has_features = has_features or self.features is not None
        n_units = (
            _USUAL_UNITS * (not has_features)
            if self.n_hidden == "auto"
            else int(self.n_hidden or 0)
        )
        code = (
            RandomLayer(n_units, "tanh", "gaussian", self.weight_scale)
            if n_units
            else Identity(float)
        )
        return Recipe([code], ByEvidence(self.evidence, self.aperture))

    def _whole_recipe(self, X: Any = None) -> Recipe:
        recipe = super()._whole_recipe()
        if self.features is not None or not is_ragged(X):
            return recipe
        path = Reservoir(10, output="path", spectral_radius=1.2, bias_scale=1, weight_scale=0.1)
        return replace(recipe, trainers=self._recipe(True).trainers, features=path._whole_recipe())

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows of old or new classes. The first call fixes the scaling and the hidden layer.

        Parameters
        ----------
        X, y : arrays, or a data frame and column names
        classes : ignored
            A class exists once it has rows.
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
