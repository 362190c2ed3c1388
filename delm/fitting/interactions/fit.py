"""Fit interaction effects: search the sample, estimate on all rows, and weight by validation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from delm.data.dataset import Dataset
from delm.data.input_spec import InputSpec
from delm.fitting.interactions.factors import empty_effect, factors_of, named_factors
from delm.fitting.interactions.search import FEWEST_ROWS, Search, ranks_of
from delm.fitting.interactions.sums import CellSums, Residuals, SumByCell
from delm.fitting.newton import MIN_CURVATURE, tuning_loss
from delm.fitting.recipe import Job
from delm.fitting.selection import ValidationSet
from delm.fitting.training_data import TrainingData, computed, targets_only, with_raw
from delm.input_types import ColumnName
from delm.layers import Effect, Layer

_QUICK_CHECK_ROWS = 64  # a quick check on this many rows rules out most fractional columns
_SEARCHED_VALUES = 2**19  # the search uses at most this many scores (rows × outputs)
# Effects from the search must gain one standard error, plus up to this many more on small data,
# where the search has seen all the validation rows.
_SEARCHED_ERRORS = 2


@dataclass(frozen=True)
class Interactions:
    """The fitted effects: their column names, layers, and total score on the validation rows."""

    names: Sequence[tuple[ColumnName, ...]] = ()
    effects: tuple[Effect, ...] = ()
    scores: np.ndarray | float = 0.0


def fit_interactions(
    job: Job, data: TrainingData, input_spec: InputSpec, model: Layer, scores: np.ndarray
) -> Interactions:
    """Fit interaction effects to the residuals of `model`, given its out-of-fold `scores`."""
    targets, width, wanted = data.labelled, data.input_width, job.recipe.interactions
    encoded = targets_only(with_raw(data.sampled)).raw
    barred = {*job.signs, *(layer.column for layer in job.offsets)}
    factors = [each for each in factors_of(input_spec, width) if barred.isdisjoint(each.places)]
    if wanted == "auto":
        factors = [
            f
            for f in factors
            if f.is_discrete(encoded[:_QUICK_CHECK_ROWS]) and f.is_discrete(encoded)
        ]
    else:
        given = [named_factors(names, factors, encoded) for names in wanted]
        factors = list(dict.fromkeys(factor for each in given for factor in each))
    if not factors:
        return Interactions()

    validation_X = [targets_only(with_raw(fold.validation)).raw for fold in data.folds]
    none = np.empty(0, np.uint64), scores[:0]
    residuals = Residuals(targets, tuning_loss(targets.loss), model, *none)
    residuals = residuals.with_known_scores(np.concatenate(validation_X), scores)
    sample = computed(with_raw(data.sampled).then(residuals), _SEARCHED_VALUES // targets.width)
    residuals = residuals.suited_to(sample)
    columns = [ranks_of(factor.of(sample.raw)) for factor in factors]
    search = Search(columns, *residuals.of(sample), sample.groups)
    if wanted == "auto":
        found = list(search.found())
    else:
        found = [search.added(tuple(map(factors.index, each))) for each in given]
    if not found:
        return Interactions()

    chosen = [[factors[j] for j in each.columns] for each in found]
    blanks = [empty_effect(each, width, targets.width) for each in chosen]
    summing = SumByCell(residuals, blanks, [each.n_cells for each in found])

    def summed(rows: Dataset, label: str | None = None) -> list[CellSums]:
        return job.engine.reduce(with_raw(rows), summing, label)

    def effects_without(held_out: Dataset | None) -> list[Effect]:
        parts = zip(
            blanks, found, totals, summed(held_out) if held_out else summing.start(), strict=True
        )
        return [
            _smoothed_effect(blank, each.prior, total, held) for blank, each, total, held in parts
        ]

    totals = summed(data.train, "Summing interactions")
    by_fold = [
        [effect(raw) for effect in effects_without(fold.held_out)]
        for fold, raw in zip(data.folds, validation_X, strict=True)
    ]
    added = np.concatenate(by_fold, axis=1)
    val_set = ValidationSet.of(data.evaluation_folds, targets)
    evaluated = slice(len(val_set.T))
    n_errors = (wanted == "auto") * (1 + _SEARCHED_ERRORS * min(1, len(val_set.T) / len(sample)))
    weights = _effect_weights(val_set, residuals, scores[evaluated], added[:, evaluated], n_errors)
    kept = np.flatnonzero(weights).tolist()
    effects = effects_without(None)
    return Interactions(
        [tuple(factor.name for factor in chosen[i]) for i in kept],
        tuple(replace(effects[i], values=weights[i] * effects[i].values) for i in kept),
        np.tensordot(weights, added, 1),
    )


def _smoothed_effect(blank: Effect, prior: float, total: CellSums, held_out: CellSums) -> Effect:
    """Fill `blank` with each cell's effect −Σg / (Σh + prior), from `total` minus `held_out`."""
    n, lines = total.n_columns, held_out.table()
    both = [total.table(), np.hstack([lines[:, :n], -lines[:, n:]])]
    lines = replace(total, pieces=both).table()
    lines = lines[(lines[:, n] >= FEWEST_ROWS) & (lines[:, n + 1] > 0)]
    values = -lines[:, n + 2 :] / (lines[:, n + 1, None] + prior)
    return replace(blank, cells=lines[:, :n].copy(), values=values)


def _effect_weights(
    val_set: ValidationSet,
    residuals: Residuals,
    scores: np.ndarray,
    added: np.ndarray,
    n_errors: float,
) -> np.ndarray:
    """Return non-negative weights for the effects, or zeros if their gain is not significant."""
    curvatures = np.maximum(residuals.loss.curvature(scores, val_set.T), MIN_CURVATURE)[:, None]
    roots = np.sqrt(curvatures * val_set.shares[:, None])
    steps = -residuals.loss.gradient(scores, val_set.T) / curvatures
    weights = nnls((roots * added).reshape(len(added), -1).T, (roots * steps).ravel())[0]
    gains = val_set.losses(scores) - val_set.losses(scores + np.tensordot(weights, added, 1))
    return np.asarray(weights * val_set.is_clear(gains, n_errors))
