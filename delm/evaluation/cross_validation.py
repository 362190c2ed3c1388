"""Cross-validating a readout without refitting it from the rows."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from delm.data.batch import Batch
from delm.data.columns import is_packed, to_numpy
from delm.data.dataset import Block, Dataset
from delm.data.inputs import as_array
from delm.data.windows import overlap_of
from delm.engine.passes import Engine
from delm.engine.plan import Cost
from delm.evaluation.outputs import Scorer
from delm.evaluation.scores import mean_r2
from delm.fitting.opening import open_batch, weighted
from delm.fitting.reductions import ByKey, Gram, Measure, moments_of
from delm.fitting.sampling import with_keys
from delm.fitting.targets import ClassTargets, Targets
from delm.layers import Chain, Readout
from delm.maths.devices import HOST, Portable
from delm.maths.hashing import scramble
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem
from delm.maths.symmetric import Symmetric, row_dots
from delm.readouts.online import require_sums
from delm.readouts.penalty import Penalty

_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class HashedFolds:
    """The step that sets each row's key to its fold, so that copies of a row share one."""

    n_folds: int

    def __call__(self, block: Block) -> Block:
        return replace(block, keys=scramble(with_keys(block).keys) % np.uint64(self.n_folds))


def count_folds(folds: Any) -> int:
    folds = as_array(folds)
    folds = to_numpy(folds) if is_packed(folds) else folds
    if folds.dtype.kind not in "iub":
        raise ValueError(f"cv must number each row's fold with an integer, not {folds.dtype}.")
    if (count := len(np.asarray(np.unique(folds[:])))) < 2:
        raise ValueError("cv puts every row in one fold. There must be two or more.")
    return count


def k_fold_scores(scorer: Scorer, alpha: float, batch: Batch, scoring: str | None) -> np.ndarray:
    """Score each fold by the readout of the others. `batch.cv` counts or numbers the folds."""
    scoring = _checked_scoring(scorer, "kfold_scores", scoring)
    cv = batch.cv
    is_count = isinstance(cv, Integral)
    if (is_count and cv < 2) or not (is_count or len(np.shape(cv)) == 1):
        raise ValueError(f"cv must be 2 or more, or an array of each row's fold, not {cv!r}.")
    if is_count:
        _refuse_windows(batch, "kfold_scores")
    n_folds, batch = (int(cv), replace(batch, cv=None)) if is_count else (count_folds(cv), batch)
    with _validation(scorer, alpha, batch, *[HashedFolds(n_folds)] * is_count) as validation:
        return validation.k_fold(n_folds, scoring)


def leave_one_out_score(scorer: Scorer, alpha: float, batch: Batch, scoring: str | None) -> float:
    scoring = _checked_scoring(scorer, "loo_score", scoring)
    _refuse_windows(batch, "loo_score")
    with _validation(scorer, alpha, batch) as validation:
        if validation.l1_ratio:
            raise ValueError("Leave-one-out is exact only with l1_ratio=0. Use kfold_scores.")
        return validation.leave_one_out(scoring)


def _refuse_windows(batch: Batch, action: str) -> None:
    if overlap_of(batch.X):
        raise ValueError(
            f"{action} would flatter the model, since these windows overlap, and each would be "
            "scored by its neighbours. Pass kfold_scores a cv that numbers long runs of them."
        )


def _checked_scoring(scorer: Scorer, action: str, scoring: str | None) -> str:
    if scorer.network.uses_labels:
        raise ValueError(
            f"{action} would flatter this {scorer.recipe.name}, whose hidden layers or features "
            "have learned from labels, perhaps those of the rows left out. Score it on rows that "
            "it has not seen, or use scikit-learn's cross_val_score, which refits the layers."
        )
    if scorer.network.has_target_means:
        raise ValueError(
            f"{action} would flatter this {scorer.recipe.name}, whose categories' target means "
            "hold the targets of the rows left out. Score it on rows that it has not seen, or use "
            "scikit-learn's cross_val_score, which finds the means anew."
        )
    require_sums(scorer.recipe, action, adds_rows=False)
    allowed = ("r2", "mse") if scorer.task == "regression" else ("accuracy", "mse")
    if scoring not in (None, *allowed):
        raise ValueError(f"scoring must be one of {allowed}, not {scoring!r}.")
    return scoring or allowed[0]


@contextmanager
def _validation(scorer: Scorer, alpha: float, batch: Batch, *steps: Any) -> Iterator["Validation"]:
    recipe, network, targets = scorer.recipe, scorer.network, scorer.targets
    network = replace(
        network,
        hidden=[*network.hidden[:-1], tuple(layer.in_float64() for layer in network.hidden[-1])],
    )
    l1_ratio = recipe.head.penalty.l1_ratio  # type: ignore[union-attr]
    with Engine(recipe.verbose) as engine:
        rows = weighted(
            engine, recipe, open_batch(engine, network, scorer.task, batch), scorer.task
        )
        rows = scorer.only_known(rows).then(*steps)
        yield Validation(engine, rows.then(targets), network.layers(), targets, alpha, l1_ratio)


@dataclass(frozen=True)
class Validation:
    """`rows` have their y encoded for `targets`, and `layers` end in float64."""

    engine: Engine
    rows: Dataset
    layers: Chain
    targets: Targets
    alpha: float
    l1_ratio: float

    def k_fold(self, n_folds: int, scoring: str) -> np.ndarray:
        """Score the folds that the rows' keys name, in one pass, or two for accuracy."""
        self._check_memory(n_folds + 2)
        *lower, last = self.layers
        gram = ByKey(Gram(last.shape[0], last, self.targets), n_folds)
        folds = self.engine.reduce(self.rows.then(*lower), gram, "Cross-validating")
        if len(folds) < n_folds:
            raise ValueError(
                f"Only {len(folds)} of the {n_folds} folds have rows with weight. Use fewer folds."
            )
        names = sorted(folds)
        total = Moments(last.shape[1], self.targets.width)
        for name in names:
            total.merge(folds[name])
        readouts = {name: self._without(total, folds[name]) for name in names}
        if scoring == "accuracy":
            predicted = self.rows.then(*self.layers, _ByOwnFold(readouts), _Hits(self.targets))
            hits = self.engine.reduce(predicted, ByKey(Measure(1), n_folds), "Scoring")
            return np.array([hits[name].mean[0] for name in names])
        errors = [folds[n].squared_errors(*readouts[n].arrays().values()) for n in names]
        return np.array(
            [self._score(e, folds[n], scoring) for e, n in zip(errors, names, strict=True)]
        )

    def leave_one_out(self, scoring: str) -> float:
        """Score each row as if left out, with a pass for the moments and one for leverages."""
        self._check_memory(5)
        moments = moments_of(self.engine, self.rows, self.layers, self.targets, "Cross-validating")
        system = DirectSystem(moments, _FLOAT64)
        coef = system.solve(self.alpha)
        whitening = system.safe_factor(self.alpha or 1e-300).forward(np.eye(len(coef))).T
        step = _LeftOut(
            whitening,
            Readout(coef, system.intercept(coef)),
            moments.h_mean,
            moments.weight,
            self.targets,
        )
        measure: Callable[[Block], Block] = (_Hits if scoring == "accuracy" else _Squares)(
            self.targets
        )
        width = 1 if scoring == "accuracy" else self.targets.width
        reduction = _Costed(
            width,
            Cost(
                work_bytes=whitening.nbytes, row_bytes=24 * len(coef), row_flops=2 * whitening.size
            ),
        )
        mean = self.engine.reduce(
            self.rows.then(*self.layers, step, measure), reduction, "Scoring"
        ).mean
        if scoring == "accuracy":
            return float(mean[0])
        return self._score(mean * moments.weight, moments, scoring)

    def _without(self, total: Moments, fold: Moments) -> Readout:
        rest = copy.deepcopy(total)
        rest.remove(fold)
        system = DirectSystem(rest, _FLOAT64)
        coef = Penalty(self.alpha, self.l1_ratio).solve(system, self.alpha, self.targets.scale)
        return Readout(coef, system.intercept(coef))

    def _score(self, squared_errors: np.ndarray, rows: Moments, scoring: str) -> float:
        if scoring == "mse":
            return float((squared_errors * self.targets.scale**2).mean() / rows.weight)
        return mean_r2(squared_errors, rows.tt)

    def _check_memory(self, n_moments: int) -> None:
        size = self.layers[-1].shape[1]
        self.engine.require(
            n_moments * Symmetric.nbytes(size) + 12 * size**2,
            f"Cross-validating {size:,} units",
            "Use fewer folds or units, or more memory.",
        )


@dataclass(frozen=True)
class _Costed(Measure):
    """Measures, after steps that are not layers and so need their cost declared."""

    of_steps: Cost

    def cost(self, width: int, itemsize: int) -> Cost:
        return self.of_steps


@dataclass(frozen=True)
class _ByOwnFold:
    readouts: dict[Any, Readout]

    def __call__(self, block: Block) -> Block:
        predicted = np.empty((len(block), next(iter(self.readouts.values())).shape[1]))
        for fold, readout in self.readouts.items():
            predicted[block.keys == fold] = readout(block.X[block.keys == fold])
        return replace(block, X=predicted)


@dataclass(frozen=True, eq=False)
class _LeftOut(Portable):
    """From H to what a fit without each row would predict for it."""

    whitening: np.ndarray
    readout: Readout
    h_mean: np.ndarray
    weight: float
    targets: Targets

    def __call__(self, block: Block) -> Block:
        H = self.device.put(block.X)
        whitened = (H - self.h_mean) @ self.whitening
        spread, predicted = HOST.put((row_dots(whitened, whitened), self.readout(H)))
        leverage = block.weights_or_ones() * (1 / self.weight + spread)
        if (leverage > 1 - 1e-9).any():
            raise ValueError(
                "A row decides its own prediction alone, so leaving it out is lost in rounding. "
                "Raise alpha, or use kfold_scores."
            )
        T = self.targets.matrix(block.y, _FLOAT64)
        return replace(block, X=T + (predicted - T) / (1 - leverage)[:, None])


@dataclass(frozen=True)
class _Hits:
    targets: Targets

    def __call__(self, block: Block) -> Block:
        if isinstance(self.targets, ClassTargets):
            hits = block.X.argmax(axis=1) == block.y
        else:
            hits = ((block.X > 0.5) == block.y).all(axis=1)
        return replace(block, X=hits[:, None].astype(float))


@dataclass(frozen=True)
class _Squares:
    targets: Targets

    def __call__(self, block: Block) -> Block:
        return replace(block, X=np.square(block.X - self.targets.matrix(block.y, _FLOAT64)))
