"""K-fold and leave-one-out scores of a ridge readout, computed from moments without refitting."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral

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
from delm.input_types import Data
from delm.layers import Chain, Readout
from delm.maths.devices import HOST, Portable
from delm.maths.hashing import scramble
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem
from delm.maths.symmetric import Symmetric, row_dots
from delm.readouts.online import require_additive
from delm.readouts.penalty import Penalty

_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class HashedFolds:
    """A step that sets each row's key to a fold, by a hash, so that duplicate rows share a fold."""

    n_folds: int

    def __call__(self, block: Block) -> Block:
        return replace(block, keys=scramble(with_keys(block).keys) % np.uint64(self.n_folds))


def count_folds(folds: Data) -> int:
    """Return the number of distinct folds in a `cv` array, after checking it."""
    folds = as_array(folds)
    folds = to_numpy(folds) if is_packed(folds) else folds
    if folds.dtype.kind not in "iub":
        raise ValueError(f"cv must number each row's fold with an integer, not {folds.dtype}.")
    if (count := len(np.asarray(np.unique(folds[:])))) < 2:
        raise ValueError("cv puts every row in one fold. There must be two or more.")
    return count


def k_fold_scores(scorer: Scorer, alpha: float, batch: Batch, scoring: str | None) -> np.ndarray:
    """Score each fold by the readout fitted on the others.

    `batch.cv` is the number of folds, or an array with each row's fold.
    """
    scoring = _checked_scoring(scorer, "kfold_scores", scoring)
    cv = batch.cv
    is_count = isinstance(cv, Integral)
    if (is_count and cv < 2) or not (is_count or len(np.shape(cv)) == 1):
        raise ValueError(f"cv must be 2 or more, or an array of each row's fold, not {cv!r}.")
    if is_count:
        _reject_overlapping_windows(batch, "kfold_scores")
        n_folds, batch = int(cv), replace(batch, cv=None)
    else:
        n_folds = count_folds(cv)
    steps = [HashedFolds(n_folds)] if is_count else []
    with _validator(scorer, alpha, batch, *steps) as validator:
        return validator.k_fold(n_folds, scoring)


def leave_one_out_score(scorer: Scorer, alpha: float, batch: Batch, scoring: str | None) -> float:
    scoring = _checked_scoring(scorer, "loo_score", scoring)
    _reject_overlapping_windows(batch, "loo_score")
    with _validator(scorer, alpha, batch) as validator:
        if validator.l1_ratio:
            raise ValueError("Leave-one-out is exact only with l1_ratio=0. Use kfold_scores.")
        return validator.leave_one_out(scoring)


def _reject_overlapping_windows(batch: Batch, action: str) -> None:
    if overlap_of(batch.X):
        raise ValueError(
            f"{action} would be optimistic, since these windows overlap, and each would be "
            "scored by its neighbours. Pass kfold_scores a cv that numbers long runs of them."
        )


def _checked_scoring(scorer: Scorer, action: str, scoring: str | None) -> str:
    """Return the metric's name. Raise an error if the hidden layers would leak the labels."""
    if scorer.network.uses_labels:
        raise ValueError(
            f"{action} would be optimistic for this {scorer.recipe.name}, whose hidden layers or "
            "features may have learned from the labels of the rows left out. Score it on rows that "
            "it has not seen, or use scikit-learn's cross_val_score, which refits the layers."
        )
    if scorer.network.has_target_means:
        raise ValueError(
            f"{action} would overrate this {scorer.recipe.name}, whose categories' target means "
            "hold the targets of the rows left out. Score it on rows that it has not seen, or use "
            "scikit-learn's cross_val_score, which finds the means anew."
        )
    require_additive(scorer.recipe, action, adds_rows=False)
    allowed = ("r2", "mse") if scorer.task == "regression" else ("accuracy", "mse")
    if scoring not in (None, *allowed):
        raise ValueError(f"scoring must be one of {allowed}, not {scoring!r}.")
    return scoring or allowed[0]


@contextmanager
def _validator(
    scorer: Scorer, alpha: float, batch: Batch, *steps: HashedFolds
) -> Iterator["Validator"]:
    """Open the rows on an engine, and yield a validator whose last hidden layer is in float64."""
    recipe, network, targets = scorer.recipe, scorer.network, scorer.targets
    last = tuple(layer.in_float64() for layer in network.hidden[-1])
    network = replace(network, hidden=[*network.hidden[:-1], last])
    l1_ratio = recipe.head.penalty.l1_ratio  # type: ignore[union-attr]
    with Engine(recipe.verbose) as engine:
        rows = open_batch(engine, network, scorer.task, batch)
        rows = weighted(engine, recipe, rows, scorer.task)
        rows = scorer.only_known(rows).then(*steps)
        yield Validator(engine, rows.then(targets), network.layers(), targets, alpha, l1_ratio)


@dataclass(frozen=True)
class Validator:
    """Cross-validates a ridge readout on fixed hidden `layers`, the last of which is in float64.

    The y of `rows` is already encoded by `targets`.
    """

    engine: Engine
    rows: Dataset
    layers: Chain
    targets: Targets
    alpha: float
    l1_ratio: float

    def k_fold(self, n_folds: int, scoring: str) -> np.ndarray:
        """Score each fold, in one pass or two for accuracy. A row's key is its fold's number."""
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
        readouts = {name: self._solve_without(total, folds[name]) for name in names}
        if scoring == "accuracy":
            predicted = self.rows.then(
                *self.layers, _PredictByFold(readouts), _IsCorrect(self.targets)
            )
            hits = self.engine.reduce(predicted, ByKey(Measure(1), n_folds), "Scoring")
            return np.array([hits[name].mean[0] for name in names])
        errors = [folds[n].squared_errors(*readouts[n].arrays().values()) for n in names]
        return np.array(
            [self._score(e, folds[n], scoring) for e, n in zip(errors, names, strict=True)]
        )

    def leave_one_out(self, scoring: str) -> float:
        """Return the leave-one-out score, from one pass for the moments and one for leverages."""
        self._check_memory(5)
        moments = moments_of(self.engine, self.rows, self.layers, self.targets, "Cross-validating")
        system = DirectSystem(moments, _FLOAT64)
        coef = system.solve(self.alpha)
        whitening = system.safe_factor(self.alpha or 1e-300).forward(np.eye(len(coef))).T
        readout = Readout(coef, system.intercept(coef))
        step = _PredictLeftOut(whitening, readout, moments.h_mean, moments.weight, self.targets)
        metric = _IsCorrect if scoring == "accuracy" else _SquaredErrors
        rows = self.rows.then(*self.layers, step, metric(self.targets))
        width = 1 if scoring == "accuracy" else self.targets.width
        cost = Cost(
            work_bytes=whitening.nbytes, row_bytes=24 * len(coef), row_flops=2 * whitening.size
        )
        mean = self.engine.reduce(rows, _MeasureWithCost(width, cost), "Scoring").mean
        if scoring == "accuracy":
            return float(mean[0])
        return self._score(mean * moments.weight, moments, scoring)

    def _solve_without(self, total: Moments, fold: Moments) -> Readout:
        """Solve the readout on all the rows except one fold, by subtracting the fold's moments."""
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
class _MeasureWithCost(Measure):
    """A `Measure` that declares the cost of the steps before it, which are not layers."""

    steps_cost: Cost

    def cost(self, width: int, itemsize: int) -> Cost:
        return self.steps_cost


@dataclass(frozen=True)
class _PredictByFold:
    """A step that predicts each row with the readout that was fitted without the row's fold."""

    readouts: dict[int, Readout]

    def __call__(self, block: Block) -> Block:
        predicted = np.empty((len(block), next(iter(self.readouts.values())).shape[1]))
        for fold, readout in self.readouts.items():
            predicted[block.keys == fold] = readout(block.X[block.keys == fold])
        return replace(block, X=predicted)


@dataclass(frozen=True, eq=False)
class _PredictLeftOut(Portable):
    """A step that maps hidden activations to leave-one-out predictions, by the rows' leverages."""

    whitening: np.ndarray
    readout: Readout
    h_mean: np.ndarray
    weight: float
    targets: Targets

    def __call__(self, block: Block) -> Block:
        H = self.device.put(block.X)
        whitened = (H - self.h_mean) @ self.whitening
        distances, predicted = HOST.put((row_dots(whitened, whitened), self.readout(H)))
        leverage = block.weights_or_ones() * (1 / self.weight + distances)
        if (leverage > 1 - 1e-9).any():
            raise ValueError(
                "A row decides its own prediction alone, so leaving it out is lost in rounding. "
                "Raise alpha, or use kfold_scores."
            )
        T = self.targets.matrix(block.y, _FLOAT64)
        return replace(block, X=T + (predicted - T) / (1 - leverage)[:, None])


@dataclass(frozen=True)
class _IsCorrect:
    """A step that replaces predictions by 1 for a correctly classified row, and 0 otherwise."""

    targets: Targets

    def __call__(self, block: Block) -> Block:
        if isinstance(self.targets, ClassTargets):
            hits = block.X.argmax(axis=1) == block.y
        else:
            hits = ((block.X > 0.5) == block.y).all(axis=1)
        return replace(block, X=hits[:, None].astype(float))


@dataclass(frozen=True)
class _SquaredErrors:
    targets: Targets

    def __call__(self, block: Block) -> Block:
        return replace(block, X=np.square(block.X - self.targets.matrix(block.y, _FLOAT64)))
