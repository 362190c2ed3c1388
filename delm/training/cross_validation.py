"""Cross-validating a readout without refitting it from the rows."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delm.engine.columns import is_packed, to_numpy
from delm.engine.dataset import Block, Dataset
from delm.engine.inputs import as_array
from delm.engine.passes import Engine
from delm.engine.plan import Cost, require_memory
from delm.layers import Chain, Readout
from delm.maths.devices import HOST, Portable
from delm.maths.hashing import scramble
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem
from delm.maths.symmetric import Symmetric, row_dots
from delm.training.penalty import Penalty
from delm.training.reductions import ByKey, Gram, Measure, moments_of
from delm.training.sampling import with_keys
from delm.training.scores import mean_r2
from delm.training.targets import ClassTargets, Targets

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
        """The folds are the rows' keys. One pass, and for accuracy a second, of predictions."""
        self._check_memory(n_folds + 2)
        *lower, last = self.layers
        gram = ByKey(Gram(last.shape[0], last, self.targets), n_folds)
        folds = self.engine.reduce(self.rows.then(*lower), gram, "Cross-validating")
        if len(folds) < n_folds:
            raise ValueError(
                f"Only {len(folds)} of the {n_folds} folds have rows with weight. Use fewer folds."
            )
        names, total = sorted(folds), Moments(last.shape[1], self.targets.width)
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
        """A pass for the moments, and one for each row's leverage."""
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
        require_memory(
            n_moments * Symmetric.nbytes(size) + 12 * size**2,
            self.engine.driver.memory,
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
