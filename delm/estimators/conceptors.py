"""Conceptors of data: as a filter, and as a classifier."""

from dataclasses import field, replace
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from delm.compat import StrOptions
from delm.engine.inputs import as_labels
from delm.engine.passes import Engine
from delm.engine.sequences import is_ragged
from delm.estimators.base import Estimator, Unsupervised
from delm.estimators.docs import documented
from delm.estimators.job import Fitted, Job
from delm.estimators.parameters import AUTO, COUNT, POSITIVE, parameter, with_parameters
from delm.estimators.predictors import Classifying
from delm.estimators.reservoirs import Reservoir
from delm.layers import Chain, Dense, Scale
from delm.maths.conceptors import Conceptor, best_aperture
from delm.maths.moments import Moments
from delm.training.conceptors import class_moments, correlation, evidence_layer
from delm.training.forecast import Work, moments
from delm.training.random_layer import RandomTrainer
from delm.training.reductions import Scatter
from delm.training.survey import Needs, Survey, Task
from delm.training.targets import ClassTargets, class_codes, distinct_labels

_USUAL_UNITS = 200


@documented
@with_parameters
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

    def _works(self, job: Job) -> list[Work]:
        return [moments("Correlation", 1, 0, job.width, 0, n_solves=17)]

    def _train(self, job: Job) -> Fitted:
        features = self._extractor(None)
        if self.conceptor is not None and features and not features.__sklearn_is_fitted__():
            raise ValueError(
                "A conceptor belongs to the units that it was measured on, so features must be "
                "fitted. If a clone unfitted them, wrap them in sklearn.frozen.FrozenEstimator."
            )
        data, attributes = job.survey(), {}
        if self.conceptor is None:
            R = correlation(job.engine.reduce(data.train, Scatter(job.width), "Correlation"))
            aperture = (
                best_aperture(np.linalg.eigvalsh(R)) if self.aperture == "auto" else self.aperture
            )
            C, attributes = Conceptor.from_correlation(R, aperture), {"aperture_": aperture}
        elif len((C := Conceptor(self.conceptor)).eigenvalues) != job.width:
            raise ValueError(f"conceptor is {C!r}, but it would filter {job.width} values a row.")
        layer = Dense(C.matrix, np.zeros(job.width), "identity")
        return Fitted(data.preprocessing, [(layer,)], attributes)

    @property
    def conceptor_(self) -> Conceptor:
        return Conceptor(self._layers()[-1].arrays()["weights"])

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if self.conceptor is not None:
            settings["parameters"]["conceptor"] = np.asarray(self.conceptor)
        return settings


@documented
@with_parameters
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

    apertures_: list[float] = field(init=False)

    def _task(self, y: Any) -> Task:
        return "classification"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = False
        return tags

    @available_if(lambda self: self.__sklearn_is_fitted__() and self._network.calibration)
    def predict_proba(self, X: Any) -> Any:
        """Estimate each class's probability. The method exists only after `calibrate`."""
        return super().predict_proba(X)

    def _extractor(self, X: Any) -> Estimator | None:
        if self.features is None and is_ragged(X):
            return Reservoir(10, output="path", spectral_radius=1.2, bias_scale=1, weight_scale=0.1)
        return super()._extractor(X)

    def _n_units(self, job: Job) -> int:
        return (
            (0 if job.extracted else _USUAL_UNITS)
            if self.n_hidden == "auto"
            else int(self.n_hidden or 0)
        )

    def _works(self, job: Job) -> list[Work]:
        width = self._n_units(job) or job.width
        work = moments("Correlations", 1, job.width, width, 0, n_solves=40 * job.n_targets)
        return [replace(work, state_bytes=job.n_targets * work.state_bytes)]

    def _train(self, job: Job) -> Fitted:
        if self.augment:
            raise ValueError("ConceptorClassifier does not augment rows. Set augment=None.")
        data = job.survey(Needs())
        code: Chain = (Scale(np.zeros(job.width), np.ones(job.width)),)
        if n_units := self._n_units(job):
            settings = "tanh", "gaussian", self.weight_scale, self.standardize, job.dtype
            code = RandomTrainer(job.engine, n_units, 0, job.seed, *settings)(data)
        assert isinstance(data.targets, ClassTargets)
        classes = data.targets.classes
        found = class_moments(job.engine, data.train.then(*code), len(classes))
        layer, attributes = self._solved(classes, [found[i] for i in range(len(classes))])
        return Fitted(data.preprocessing, [code], attributes, layer)

    def _solved(self, classes: np.ndarray, found: list[Moments]) -> tuple[Any, dict[str, Any]]:
        layer, apertures = evidence_layer(found, self.evidence, self.aperture)
        stored = [each.stored() for each in found]
        return layer, {"classes_": classes, "apertures_": apertures, "class_moments_": stored}

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows of old or new classes. The first call fixes the scaling and the hidden layer.

        Parameters
        ----------
        X, y : arrays
        classes : ignored
            A class exists once it has rows.
        sample_weight : array of shape (n_rows,), optional

        Returns
        -------
        self
        """
        self._require_targets(y)
        if not self.__sklearn_is_fitted__():
            return self._fit(X, y, sample_weight, None, None, is_partial=True)
        self._validate_params()
        with Engine(self.verbose) as engine:
            rows = self._rows(engine, X, as_labels(y), sample_weight)
            survey = Survey(rows.width, "classification", measures_columns=False)
            labels = np.concatenate([*engine.reduce(rows, survey, None).classes, self.classes_[:0]])
            class_codes(self.classes_, labels)  # which refuses labels of another type
            classes = distinct_labels(np.concatenate([self.classes_, labels]))
            found = class_moments(
                engine, rows.then(ClassTargets(classes), *self._layers()), len(classes)
            )
        old = zip(class_codes(classes, self.classes_).tolist(), self.class_moments_, strict=True)
        found.merge({code: Moments.restored(stored) for code, stored in old})
        layer, attributes = self._solved(classes, [found[i] for i in range(len(classes))])
        self._network = replace(self._network, readout=layer, calibration=None)
        self.__dict__.update(attributes)
        return self

    @property
    def conceptors_(self) -> list[Conceptor]:
        matrices = (correlation(Moments.restored(stored)) for stored in self.class_moments_)
        return [Conceptor.from_correlation(R, self.apertures_[0]) for R in matrices]
