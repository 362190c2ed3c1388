"""Cross-fitted target encoding for a table's high-cardinality categorical columns.

The training rows are split into parts, and each part is encoded by the means of the other parts, so
no row sees its own target. Validation rows get the means of their fold's training rows, and new
rows get the means of all rows. A linear model of the other columns is subtracted from the targets
first, because its contribution would be noise in the mean of a small category.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.data.inputs import Task
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.fitting.targets import ClassTargets, RealTargets, Targets
from delm.layers import Chain, Ramps, Readout, TargetMeans, apply
from delm.maths.alpha import alpha_by_gcv
from delm.maths.hashing import scramble
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem
from delm.maths.weights import orthonormal

if TYPE_CHECKING:
    from delm.tables.encoding import Encoding

_N_PARTS = 5  # the number of parts for cross-fitting, so that no row sees its own target
_MOST_MEANS = 16  # more classes or targets than this are projected on this many random directions
# The smoothing strengths to try for each column, as numbers of pseudo-rows at the global mean.
_PRIOR_ROWS = 4.0 ** np.arange(-2, 4)
# A category with this many rows is not cross-fitted, as one row hardly moves its mean. The parts'
# means would differ so little that units could bend between them, just where new rows fall.
_MANY_ROWS = 150


def n_means(task: Task, n_targets: int) -> int:
    """Return the number of target-encoded columns that replace one categorical column."""
    return 1 if task == "classification" and n_targets <= 2 else min(n_targets, _MOST_MEANS)


def _parts_of(groups: np.ndarray) -> np.ndarray:
    return (scramble(groups) % np.uint64(_N_PARTS)).astype(np.intp)


@dataclass(frozen=True, eq=False)
class Codes:
    """The last columns of an encoded table, which hold integer category codes to target-encode.

    Attributes
    ----------
    starts
        The categories of all these columns are numbered in one sequence. This is each column's
        first number, followed by the total.
    others
        The indices of the remaining columns, except extracted features. Their linear effect is
        subtracted from y before the categories' means are taken.
    """

    starts: list[int]
    others: np.ndarray

    @classmethod
    def of(cls, encoding: "Encoding | None") -> Self | None:
        if encoding is None or not encoding.code_starts[-1]:
            return None
        is_other = [
            not (each.is_coded or each.extractor)
            for each in encoding.features
            for _ in range(each.width)
        ]
        return cls(encoding.code_starts, np.flatnonzero(is_other))

    @property
    def n_columns(self) -> int:
        return len(self.starts) - 1

    @property
    def count(self) -> int:
        return self.starts[-1]

    def pointed(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Shift each row's codes to the section of the means table that excludes the row's part."""
        X = X.astype(np.result_type(X.dtype, np.float32))
        X[:, -self.n_columns :] += self.count * (1 + _parts_of(groups)[:, None].astype(X.dtype))
        return X

    def __call__(self, block: Block) -> Block:
        return replace(block, X=self.pointed(block.X, block.groups))


@dataclass(frozen=True, eq=False)
class _SumByCode(Reduction[np.ndarray]):
    """The reduction that sums row counts, weights and weighted targets by part and category.

    Attributes
    ----------
    is_logarithmic
        Whether the loss has a log link, in which case log(1 + y / mean) is averaged.
    explained
        The linear model of the other columns, whose prediction is subtracted from the targets.
    """

    codes: Codes
    targets: Targets
    is_logarithmic: bool
    explained: Chain = ()

    @property
    def _n_means(self) -> int:
        task: Task = "classification" if isinstance(self.targets, ClassTargets) else "regression"
        return n_means(task, self.targets.width)

    def _residual_targets(self, block: Block) -> np.ndarray:
        """Return the values to average by category: the targets minus the linear model."""
        targets = self.targets
        T = targets.matrix(block.y, np.dtype(np.float64))
        if self.is_logarithmic and isinstance(targets, RealTargets) and targets.mean.all():
            T = np.log(2 + T * targets.scale / targets.mean)  # = log(1 + y / mean)
        if T.shape[1] > _MOST_MEANS:
            T = T @ orthonormal(np.random.default_rng(0), T.shape[1], _MOST_MEANS)
        T = T[:, -self._n_means :]
        if self.explained:
            T = T - apply(self.explained, block.X[:, self.codes.others])
        return np.asarray(T)

    def with_linear_model(self, sample: Block) -> Self:
        """Return a copy whose `explained` is a ridge on the sample's other columns, winsorised."""
        X, T = sample.X[:, self.codes.others].astype(np.float64), self._residual_targets(sample)
        if not X.size:
            return self
        low, high = np.quantile(X, [0.005, 0.995], axis=0, method="nearest")
        factors = 1 / np.where(high > low, X.clip(low, high).std(axis=0), np.inf)
        scaling = Ramps(np.diag(factors), -low * factors, 0 * low, (high - low) * factors)
        moments = Moments(X.shape[1], T.shape[1])
        moments.add(scaling(X), T, sample.weights)
        system = DirectSystem(moments, X.dtype)
        if system.is_constant:
            return self
        coef = system.solve(alpha_by_gcv(system, len(X)).best)
        return replace(self, explained=(scaling, Readout(coef, system.intercept(coef))))

    def cost(self, width: int, itemsize: int) -> Cost:
        n_bytes = 8 * (2 + self._n_means) * _N_PARTS * self.codes.count
        row_bytes = 24 * (width + self.targets.width)
        return Cost(n_bytes, row_bytes=row_bytes, row_flops=200 * width, tile_rows=8192)

    def start(self) -> np.ndarray:
        return np.zeros((2 + self._n_means, _N_PARTS, self.codes.count))

    def accumulate(self, state: np.ndarray, block: Block) -> None:
        weights, n_columns = block.weights_or_ones(), self.codes.n_columns
        codes = block.X[:, -n_columns:].astype(np.intp)
        cells = (codes + self.codes.count * _parts_of(block.groups)[:, None]).ravel()
        columns = np.ones(len(block)), weights, *(weights * self._residual_targets(block).T)
        for sums, values in zip(state, columns, strict=True):
            np.add.at(sums.reshape(-1), cells, values.repeat(n_columns))

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        state += other


@dataclass(frozen=True)
class CategoryMeans:
    """The target sums by part and category, from which target-encoding layers are built.

    Attributes
    ----------
    priors
        Each category's smoothing strength, as the weight of a pseudo-row at the global mean.
    are_large
        A mask of the categories that have enough rows to need no cross-fitting.
    """

    engine: Engine
    rows: Dataset
    summing: _SumByCode
    sums: np.ndarray
    priors: np.ndarray
    are_large: np.ndarray

    @classmethod
    def of(
        cls,
        engine: Engine,
        rows: Dataset,
        sample: Block,
        codes: Codes,
        targets: Targets,
        *,
        is_logarithmic: bool = False,
        is_grouped: bool = False,
    ) -> Self:
        """Sum the targets by category in one pass. `rows` must have groups and an encoded y."""
        summing = _SumByCode(codes, targets, is_logarithmic).with_linear_model(sample)
        sums = engine.reduce(rows, summing, "Averaging categories")
        n_rows = sums[0].sum(axis=0) * (not is_grouped)  # many rows may be only a few groups
        if isinstance(targets, ClassTargets) and targets.width == 2:
            share = np.average(sample.y, weights=sample.weights)
            n_rows *= 2 * min(share, 1 - share)  # the rarer class's rows determine the mean
        return cls(engine, rows, summing, sums, _best_priors(sums, codes), n_rows >= _MANY_ROWS)

    def of_all(self) -> tuple[TargetMeans, tuple[Codes, TargetMeans]]:
        """Return the encoding layer for new rows, and the cross-fitted steps for training rows."""
        layer, steps = self._layers(self.sums)
        layer.table[self.sums[0].sum(axis=0) < 2] = 0  # do not store a single row's target
        return layer, steps

    def without(self, held_out: Dataset) -> tuple[TargetMeans, tuple[Codes, TargetMeans]]:
        """Return the layer and steps of `of_all`, computed without the `held_out` rows."""
        rest = self.sums - self.engine.reduce(held_out, self.summing, None)
        rest[1:, rest[1] <= 1e-9 * self.sums[1]] = 0  # only rounding error is left
        return self._layers(rest)

    def _layers(self, sums: np.ndarray) -> tuple[TargetMeans, tuple[Codes, TargetMeans]]:
        (weights, residuals), codes = _centred(sums), self.summing.codes
        total, whole = weights.sum(axis=0, keepdims=True), residuals.sum(axis=1, keepdims=True)
        parts = self._shrunk(total - weights, whole - residuals)
        all_weights, all_residuals = (
            each.sum(axis=-2, keepdims=True) for each in _centred(self.sums)
        )
        parts = np.where(self.are_large, self._shrunk(all_weights, all_residuals), parts)
        table = np.concatenate([self._shrunk(total, whole), parts], axis=1).reshape(
            len(residuals), -1
        )
        dtype = np.result_type(self.rows.dtype, np.float32)
        layer = TargetMeans(
            np.array(table.T, dtype, order="C"), self.rows.width, codes.n_columns, dtype.name
        )
        return replace(layer, table=layer.table[: codes.count].copy()), (codes, layer)

    def _shrunk(self, weights: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Return smoothed means of part of each category, shrunk as much as its overall mean is.

        Otherwise the model would train on a different scale from the one that new rows get. A mean
        that rests on less than half of its category's weight is shrunk more.
        """
        totals = self.sums[1].sum(axis=0)
        shares = np.divide(weights, totals, out=np.ones_like(weights), where=totals > 0)
        return np.asarray(residuals / (weights + self.priors * shares.clip(0.5, 1)))


def _centred(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the summed weights, and the weighted target sums centred on the global mean."""
    weights, totals = sums[1], sums[2:]
    return weights, totals - weights * (totals.sum(axis=(1, 2), keepdims=True) / weights.sum())


def _best_priors(sums: np.ndarray, codes: Codes) -> np.ndarray:
    """Choose each column's smoothing by cross-validation over the parts. Return it by code."""
    weights, residuals = _centred(sums)
    other_weights = weights.sum(axis=0) - weights
    other_residuals = residuals.sum(axis=1, keepdims=True) - residuals
    squares, products = (
        np.square(other_residuals).sum(axis=0),
        (other_residuals * residuals).sum(axis=0),
    )
    priors, errors = _PRIOR_ROWS * weights.sum() / sums[0].sum(), []
    for prior in priors:
        factors = 1 / (other_weights + prior)
        by_code = (factors * (weights * factors * squares - 2 * products)).sum(axis=0)
        errors.append(np.add.reduceat(by_code, codes.starts[:-1]))
    return np.repeat(priors[np.argmin(errors, axis=0)], np.diff(codes.starts))
