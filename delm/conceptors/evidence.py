"""The recipe steps that fit `ConceptorFilter` and `ConceptorClassifier`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delm.conceptors.algebra import Conceptor, best_aperture
from delm.data.batch import Batch
from delm.data.dataset import Block, Dataset
from delm.engine.passes import Engine
from delm.fitting.fit import fit
from delm.fitting.forecast import Work, moments
from delm.fitting.labels import class_codes, distinct_labels
from delm.fitting.opening import open_batch
from delm.fitting.recipe import Head, Job, Outline, Recipe, Trainer
from delm.fitting.reductions import ByKey, PerKey, Scatter
from delm.fitting.results import Fitted, HeadResult, Trained
from delm.fitting.survey import Survey
from delm.fitting.targets import ClassTargets
from delm.fitting.training_data import TrainingData
from delm.input_types import Json
from delm.layers import Chain, Dense, Evidence
from delm.maths.moments import Moments

# The `signs` of the `Evidence` layer: −1 stands for positive evidence, and 1 for negative.
_SIGNS = {"positive": [-1], "negative": [1], "combined": [-1, 1], "refined": [-1, 1]}


def correlation(moments: Moments) -> np.ndarray:
    """Return the uncentred correlation matrix E[zzᵀ], from the moments of the rows z."""
    R = moments.hh.dense() / moments.weight + np.outer(moments.h_mean, moments.h_mean)
    if not np.isfinite(R).all():
        raise OverflowError("The rows are too large to square. Rescale X.")
    return R


def class_moments(engine: Engine, rows: Dataset, n_classes: int) -> PerKey:
    """Sum the moments of each class in one pass. The rows' y must be class indices."""
    what = f"{n_classes:,} conceptors of size {rows.width:,}"
    engine.require(72 * n_classes * rows.width**2, what, "Use fewer units.")
    return engine.reduce(
        rows.then(_by_class), ByKey(Scatter(rows.width), n_classes), "Correlations"
    )


def _by_class(block: Block) -> Block:
    return replace(block, keys=block.y)


def evidence_layer(
    classes: list[Moments], evidence: str, aperture: float | str
) -> tuple[Evidence, list[float]]:
    """Return the `Evidence` layer for some classes' moments, and its two apertures.

    The apertures are those of the positive and of the negative evidence.
    """
    own = np.array(list(map(correlation, classes)))
    counts = np.array([m.weight for m in classes])
    others = (own.sum(axis=0) - own) / max(1, len(own) - 1)
    kinds = {-1: (own, counts), 1: (others, counts.sum() - counts)}
    roots, gains, apertures = {}, {}, []
    for sign, (matrices, n_rows) in kinds.items():
        values, vectors = np.linalg.eigh(matrices)
        values = values.clip(min=0)
        apertures.append(
            float(np.mean(list(map(best_aperture, values))) if aperture == "auto" else aperture)
        )
        gains[sign] = (evidence == "refined") / (n_rows + 1)
        shrunk = values * (1 - gains[sign][:, None])
        roots[sign] = vectors / np.sqrt(shrunk + apertures[-1] ** -2)[:, None]
    signs = _SIGNS[evidence]
    layer = Evidence(
        np.array([roots[s] for s in signs]),
        np.array([gains[s] for s in signs]),
        np.array(signs, float),
    )
    return layer, apertures


@dataclass(frozen=True)
class Filter(Trainer):
    """The trainer of `ConceptorFilter`: its layer is the given conceptor, or that of the rows."""

    aperture: float | str
    conceptor: Any

    def outline(self, job: Job) -> Outline:
        return Outline.dense(job.width, job.width)

    def works(self, job: Job) -> list[Work]:
        if self.conceptor is None:
            return [moments("Correlation", 1, 0, job.width, 0, n_solves=17)]
        if isinstance(job.recipe.features, Recipe):
            raise ValueError(
                "A conceptor belongs to the units that it was measured on, so features must be "
                "fitted. If a clone unfitted them, wrap them in sklearn.frozen.FrozenEstimator."
            )
        C = Conceptor(self.conceptor)
        if len(C.eigenvalues) != job.width:
            raise ValueError(f"conceptor is {C!r}, but it would filter {job.width} values a row.")
        return []

    def train(self, job: Job, data: TrainingData) -> Trained:
        if self.conceptor is None:
            R = correlation(job.engine.reduce(data.train, Scatter(job.width), "Correlation"))
            aperture = (
                best_aperture(np.linalg.eigvalsh(R)) if self.aperture == "auto" else self.aperture
            )
            C = Conceptor.from_correlation(R, aperture)
            attributes = {"aperture_": aperture}
        else:
            C, attributes = Conceptor(self.conceptor), {}
        return Trained([(Dense(C.matrix, np.zeros(job.width), "identity"),)], attributes)


@dataclass(frozen=True)
class ByEvidence(Head):
    """The head of `ConceptorClassifier`. It keeps each class's moments, for `partial_fit`."""

    evidence: str
    aperture: float | str

    def works(self, job: Job) -> list[Work]:
        if job.recipe.augment:
            raise ValueError(f"{job.recipe.name} does not augment rows. Set augment=None.")
        work = moments("Correlations", 1, job.below.fan_in, job.width, 0, 40 * job.n_targets)
        return [replace(work, state_bytes=job.n_targets * work.state_bytes)]

    def fit(self, job: Job, data: TrainingData, hidden: Chain, output: object) -> HeadResult:
        found = class_moments(job.engine, data.train.then(*hidden), job.n_targets)
        return HeadResult(hidden, *self._solved(found))

    def _solved(self, found: PerKey) -> tuple[Evidence, Json]:
        """Return the `Evidence` layer and the fitted attributes, from the moments of each class."""
        in_order = [found[code] for code in range(len(found))]
        layer, apertures = evidence_layer(in_order, self.evidence, self.aperture)
        return layer, {"apertures_": apertures, "class_moments_": [m.stored() for m in in_order]}

    def updated(
        self, recipe: Recipe, fitted: Fitted | None, batch: Batch, classes: object
    ) -> Fitted:
        if fitted is None:
            return fit(recipe, batch, is_partial=True)
        network, known = fitted.network, fitted.attributes["classes_"]
        with Engine(recipe.verbose) as engine:
            rows = open_batch(engine, network, "classification", batch)
            seen = engine.reduce(rows, Survey(rows.width, "classification"), None)
            labels = np.concatenate([*seen.classes, known[:0]])
            class_codes(known, labels)  # raises an error for labels of another type
            classes = distinct_labels(np.concatenate([known, labels]))
            found = class_moments(
                engine, rows.then(ClassTargets(classes), *network.layers()), len(classes)
            )
        old = zip(
            class_codes(classes, known).tolist(), fitted.attributes["class_moments_"], strict=True
        )
        found.merge(PerKey({code: Moments.restored(stored) for code, stored in old}))
        layer, attributes = self._solved(found)
        network = network.covering(seen.features.minimum, seen.features.maximum)
        network = replace(network, readout=layer, calibration=None)
        return Fitted(network, fitted.attributes | attributes | {"classes_": classes})
