"""Fitting interaction effects: search the sample, sum all the rows, and let the folds decide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import nnls

from delm.data.dataset import Dataset
from delm.data.input_spec import InputSpec
from delm.fitting.interactions.factors import empty_effect, factors_of, named_factors
from delm.fitting.interactions.search import FEWEST_ROWS, Search, ranks_of
from delm.fitting.interactions.sums import CellSums, Residuals, SumByCell
from delm.fitting.newton import tuning_loss
from delm.fitting.recipe import Job
from delm.fitting.selection import Judge
from delm.fitting.training_data import TrainingData, computed, targets_of, with_raw
from delm.layers import Effect, Layer

# Rows that are enough to show that most columns of fractions are such.
_GLANCE = 64
# The search takes as many rows of the sample as have this many scores.
_SEARCHED_VALUES = 2**19
# The further standard errors that effects must gain on rows that the search has seen.
_SEARCHED_ERRORS = 2


@dataclass(frozen=True)
class Interactions:
    """The columns' names and the layer of each effect, and what they add to the validation rows."""

    names: Sequence[tuple[Any, ...]] = ()
    effects: tuple[Effect, ...] = ()
    scores: np.ndarray | float = 0.0


def fit_interactions(
    job: Job, data: TrainingData, input_spec: InputSpec, model: Layer, scores: np.ndarray
) -> Interactions:
    """Find the effects that the `model` lacks. Its out-of-fold `scores` are of the data's folds."""
    targets, width, wanted = data.labelled, data.input_width, job.recipe.interactions
    glance = targets_of(with_raw(data.sampled)).raw
    barred = {*job.signs, *(layer.column for layer in job.offsets)}
    factors = [each for each in factors_of(input_spec, width) if barred.isdisjoint(each.places)]
    if wanted == "auto":
        factors = [f for f in factors if f.is_discrete(glance[:_GLANCE]) and f.is_discrete(glance)]
    else:
        given = [named_factors(names, factors, glance) for names in wanted]
        factors = list(dict.fromkeys(factor for each in given for factor in each))
    if not factors:
        return Interactions()

    unseen = [targets_of(with_raw(fold.validation)).raw for fold in data.folds]
    none = np.empty(0, np.uint64), scores[:0]
    residuals = Residuals(targets, tuning_loss(targets.loss), model, *none)
    residuals = residuals.knowing(np.concatenate(unseen), scores)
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
        return [_shrunk(blank, each.prior, total, held) for blank, each, total, held in parts]

    totals = summed(data.train, "Summing interactions")
    by_fold = [
        [effect(raw) for effect in effects_without(fold.held_out)]
        for fold, raw in zip(data.folds, unseen, strict=True)
    ]
    added = np.concatenate(by_fold, axis=1)
    judge = Judge.of(data.telling_folds, targets)
    told = slice(len(judge.T))
    n_errors = (wanted == "auto") * (1 + _SEARCHED_ERRORS * min(1, len(judge.T) / len(sample)))
    weights = _weights(judge, residuals, scores[told], added[:, told], n_errors)
    kept = np.flatnonzero(weights).tolist()
    effects = effects_without(None)
    return Interactions(
        [tuple(factor.name for factor in chosen[i]) for i in kept],
        tuple(replace(effects[i], values=weights[i] * effects[i].values) for i in kept),
        np.tensordot(weights, added, 1),
    )


def _shrunk(blank: Effect, prior: float, total: CellSums, held_out: CellSums) -> Effect:
    """Give the effect of the rows that are in the total, but not held out."""
    n, lines = total.n_columns, held_out.table()
    both = [total.table(), np.hstack([lines[:, :n], -lines[:, n:]])]
    lines = replace(total, pieces=both).table()
    lines = lines[(lines[:, n] >= FEWEST_ROWS) & (lines[:, n + 1] > 0)]
    values = -lines[:, n + 2 :] / (lines[:, n + 1, None] + prior)
    return replace(blank, cells=lines[:, :n].copy(), values=values)


def _weights(
    judge: Judge, residuals: Residuals, scores: np.ndarray, added: np.ndarray, n_errors: float
) -> np.ndarray:
    """Weigh the effects on the validation rows. Together they must gain so many standard errors."""
    curvatures = np.maximum(residuals.loss.curvature(scores, judge.T), 1e-30)[:, None]
    roots = np.sqrt(curvatures * judge.shares[:, None])
    steps = -residuals.loss.gradient(scores, judge.T) / curvatures
    weights = nnls((roots * added).reshape(len(added), -1).T, (roots * steps).ravel())[0]
    gains = judge.losses(scores) - judge.losses(scores + np.tensordot(weights, added, 1))
    return np.asarray(weights * judge.is_clear(gains, n_errors))
