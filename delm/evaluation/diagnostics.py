"""The data behind reliability, lift and partial dependence plots: binned means of a sample."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from delm.data.batch import Batch
from delm.data.dataset import Block, prepare
from delm.engine.mapping import RowMap, map_rows
from delm.evaluation.importance import columns_of
from delm.evaluation.outputs import Scorer
from delm.fitting.sampling import max_sample_rows
from delm.input_types import ColumnName
from delm.maths.hashing import row_keys
from delm.maths.quantiles import weighted_quantiles

if TYPE_CHECKING:
    from delm.tables.encoding import Feature

_SAMPLE_ROWS, _EFFECT_ROWS = 100_000, 1000


@dataclass(frozen=True)
class Binned:
    """For each bin: its label, its share of the weight, and its mean target and mean prediction."""

    labels: list[Any]
    shares: np.ndarray
    observed: np.ndarray
    predicted: np.ndarray


@dataclass(frozen=True)
class Diagnostics:
    """A sample of encoded rows with their predictions, which can be binned for a plot.

    `rows.y` is the target, the target per unit of exposure, or 1 for the second of two classes.
    """

    scorer: Scorer
    rows: Block
    predicted: np.ndarray

    @classmethod
    def of(cls, scorer: Scorer, batch: Batch) -> Self:
        if not cls.suits(scorer):
            raise ValueError("This plot is for a model of one target or of two classes.")
        scorer = replace(scorer, recipe=replace(scorer.recipe, class_weight=None))
        size = max_sample_rows(scorer.layers()[0].shape[0], _SAMPLE_ROWS)
        rows = prepare(scorer.sample(batch, size, ()), (scorer.targets,))
        y = scorer.targets.matrix(rows.y, np.dtype(float))[:, -1]
        exposures = _exposures(scorer, rows.X)
        rows = replace(rows, y=y / exposures, weights=rows.weights * exposures)
        return cls(scorer, rows, _predictions(scorer, rows.X))

    @staticmethod
    def suits(scorer: Scorer) -> bool:
        """Return whether the model has one target or two classes, as these plots need."""
        return scorer.targets.width == 1 + (scorer.task == "classification")

    @property
    def axis_label(self) -> str:
        """The label of an axis that shows the bins' means."""
        if self.scorer.task == "classification":
            return f"Share of class {self.scorer.classes[-1]}"
        is_rate = any(layer.is_exposure for layer in self.scorer.network.offsets)
        return "Target per unit of exposure" if is_rate else "Mean target"

    def by_prediction(self, n_bins: int) -> Binned:
        bins = self._bins(self.predicted, n_bins)
        return self._binned(bins, list(range(1, len(bins) + 1)))

    def by_column(self, column: ColumnName, n_bins: int) -> tuple[Binned, np.ndarray]:
        """Bin the rows by one of the user's columns. Also return each bin's partial dependence."""
        network, X = self.scorer.network, self.rows.X
        places = columns_of(network).get(column)
        if not places:
            raise ValueError(f"{column!r} is not a feature of this model.")
        features = network.input_spec.encoding.features if network.input_spec.encoding else []
        feature = next((each for each in features if each.name == column), None)
        if feature and feature.kind == "category":
            owners = np.unique(row_keys(X[:, places]), return_inverse=True)[1]
            commonest = np.argsort(-np.bincount(owners, self.rows.weights), kind="stable")[:n_bins]
            bins = [np.flatnonzero(owners == each) for each in commonest]
        else:
            is_present = X[:, places[1]] == 0 if feature and "gap" in feature.parts else True
            bins = self._bins(np.where(is_present, X[:, places[0]], np.nan), n_bins)
        typical = X[[rows[len(rows) // 2] for rows in bins]][:, places]
        some, effects = self.rows[:_EFFECT_ROWS], []
        changed = some.X.copy()
        for values in typical:
            changed[:, places] = values
            effects.append(np.average(_predictions(self.scorer, changed), weights=some.weights))
        labels = [_label(network.input_spec.encoding, feature, values) for values in typical]
        return self._binned(bins, labels), np.array(effects)

    def _bins(self, values: np.ndarray, count: int) -> list[np.ndarray]:
        """Return the row indices of ascending bins of about equal weight. NaN is left out."""
        order = np.argsort(values, kind="stable")[: np.count_nonzero(~np.isnan(values))]
        levels = np.arange(1, count) / count
        edges = weighted_quantiles(values[order], self.rows.weights[order], levels)
        return [
            each
            for each in np.split(order, values[order].searchsorted(edges, "right"))
            if len(each)
        ]

    def _binned(self, bins: list[np.ndarray], labels: list[Any]) -> Binned:
        weights, both = self.rows.weights, np.c_[self.rows.y, self.predicted]
        means = np.array([np.average(both[rows], axis=0, weights=weights[rows]) for rows in bins])
        shares = np.array([weights[rows].sum() for rows in bins]) / weights.sum()
        return Binned(labels, shares, means[:, 0], means[:, 1])


def _exposures(scorer: Scorer, X: np.ndarray) -> np.ndarray:
    """Return each encoded row's exposure, which is 1 if the model has no exposure column."""
    logarithms = (layer(X)[:, 0] for layer in scorer.network.offsets if layer.is_exposure)
    return np.exp(sum(logarithms, np.zeros(len(X))))


def _predictions(scorer: Scorer, X: np.ndarray) -> np.ndarray:
    """Return each row's prediction per unit of exposure, or its second class's probability."""
    finish = np.asarray if scorer.task == "regression" else scorer.probabilities
    outputs = np.asarray(map_rows(X, RowMap(scorer.point_layers(), finish)))
    return np.asarray(outputs[:, -1] / _exposures(scorer, X))


def _label(encoding: Any, feature: "Feature | None", values: np.ndarray) -> float | str:
    """Decode one column's encoded values to the number, date or category that they stand for."""
    if feature is None or feature.kind == "number":
        return float(values[0])
    if feature.kind == "date":
        return str(np.datetime64(int(values[0]), "D"))
    flags = values[: len(feature.categories)]
    if flags.any():
        return feature.categories[flags.argmax()] or "(missing)"
    starts = np.array(encoding.code_starts)
    rank = int(values[-1] - starts[starts <= values[-1]].max()) if feature.is_coded else 0
    return ["(other)", *(feature.counts or ())][rank] or "(missing)"
