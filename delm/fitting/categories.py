"""Target means for the categorical columns of a table that have many categories.

A training row gets the means of other rows, so that its own target never reaches it. A validation
row gets the means of its fold's training rows, and a new row gets those of all the rows. What a
linear model of the other columns explains is taken off the targets first, since in a small category
it would be noise.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from delm.data.dataset import Block, Dataset, Step
from delm.data.inputs import Task
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.fitting.targets import ClassTargets, RealTargets, Targets
from delm.layers import Chain, Ramps, Readout, TargetMeans, apply
from delm.maths.alpha import by_gcv
from delm.maths.hashing import scramble
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem
from delm.maths.weights import orthonormal

if TYPE_CHECKING:
    from delm.tables.encoding import Encoding

# The training rows are split into this many parts, and each gets the means of the others.
_N_PARTS = 5
# More classes or targets than this are projected on this many random directions.
_MOST_MEANS = 16
# The candidates for a column's shrinkage, as a number of rows that have the overall mean.
_PRIOR_ROWS = 4.0 ** np.arange(-2, 4)
# One row hardly moves the mean of so many. The parts' means would differ so little that units
# would bend between them, just where new rows fall.
_MANY_ROWS = 150


def n_means(task: Task, n_targets: int) -> int:
    """Count the target means that stand for one categorical column."""
    return 1 if task == "classification" and n_targets <= 2 else min(n_targets, _MOST_MEANS)


def _parts_of(groups: np.ndarray) -> np.ndarray:
    return (scramble(groups) % np.uint64(_N_PARTS)).astype(np.intp)


@dataclass(frozen=True, eq=False)
class Codes:
    """The last columns of a table's encoded rows, which hold the codes of categories.

    Attributes
    ----------
    starts
        The first code of each such column, and then the number of all the codes.
    others
        The places of the encoded columns that come from no coded category and no extractor.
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
        """Point each training row's codes at the means that leave out its part."""
        X = X.astype(np.result_type(X.dtype, np.float32))
        X[:, -self.n_columns :] += self.count * (1 + _parts_of(groups)[:, None].astype(X.dtype))
        return X

    def __call__(self, block: Block) -> Block:
        return replace(block, X=self.pointed(block.X, block.groups))


@dataclass(frozen=True, eq=False)
class _SumByCode(Reduction[np.ndarray]):
    """Sums the rows, their weights and their weighted targets, for each part and code.

    Attributes
    ----------
    is_logarithmic
        Whether the model will score the targets' logarithms, so that the means should follow those.
    explained
        The layers that predict the targets from the other columns.
    """

    codes: Codes
    targets: Targets
    is_logarithmic: bool
    explained: Chain = ()

    @property
    def _n_means(self) -> int:
        task: Task = "classification" if isinstance(self.targets, ClassTargets) else "regression"
        return n_means(task, self.targets.width)

    def _averaged(self, block: Block) -> np.ndarray:
        """Give the values of which means are taken."""
        targets = self.targets
        T = targets.matrix(block.y, np.dtype(np.float64))
        if self.is_logarithmic and isinstance(targets, RealTargets) and targets.mean.all():
            T = np.log(2 + T * targets.scale / targets.mean)  # which is log(1 + y / mean)
        if T.shape[1] > _MOST_MEANS:
            T = T @ orthonormal(np.random.default_rng(0), T.shape[1], _MOST_MEANS)
        T = T[:, -self._n_means :]
        if self.explained:
            T = T - apply(self.explained, block.X[:, self.codes.others])
        return np.asarray(T)

    def adjusted_on(self, sample: Block) -> Self:
        """Fit a ridge to the other columns of a sample, without their outliers."""
        X, T = sample.X[:, self.codes.others].astype(np.float64), self._averaged(sample)
        if not X.size:
            return self
        low, high = np.quantile(X, [0.005, 0.995], axis=0, method="nearest")
        factors = 1 / np.where(high > low, X.clip(low, high).std(axis=0), np.inf)
        scaling = Ramps(np.diag(factors), -low * factors, 0 * low, (high - low) * factors)
        moments = Moments(X.shape[1], T.shape[1])
        moments.add(scaling(X), T, sample.weights)
        if (system := DirectSystem(moments, X.dtype)).is_constant:
            return self
        coef = system.solve(by_gcv(system, len(X)).best)
        return replace(self, explained=(scaling, Readout(coef, system.intercept(coef))))

    def cost(self, width: int, itemsize: int) -> Cost:
        n_bytes = 8 * (2 + self._n_means) * _N_PARTS * self.codes.count
        row_bytes = 24 * (width + self.targets.width)
        return Cost(n_bytes, row_bytes=row_bytes, row_flops=200 * width, tile_rows=8192)

    def start(self) -> np.ndarray:
        return np.zeros((2 + self._n_means, _N_PARTS, self.codes.count))

    def fold(self, state: np.ndarray, block: Block) -> None:
        weights, n_columns = block.weights_or_ones(), self.codes.n_columns
        codes = block.X[:, -n_columns:].astype(np.intp)
        cells = (codes + self.codes.count * _parts_of(block.groups)[:, None]).ravel()
        columns = np.ones(len(block)), weights, *(weights * self._averaged(block).T)
        for sums, values in zip(state, columns, strict=True):
            np.add.at(sums.reshape(-1), cells, values.repeat(n_columns))

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        state += other


@dataclass(frozen=True)
class CategoryMeans:
    """The sums of the targets by category, from which the layers of means are made.

    Attributes
    ----------
    priors
        The shrinkage of each code, as a weight that has the overall mean.
    are_large
        Which categories have so many rows that every training row gets the same mean.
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
        """Sum rows that have groups and an encoded y, in one pass."""
        summing = _SumByCode(codes, targets, is_logarithmic).adjusted_on(sample)
        sums = engine.reduce(rows, summing, "Averaging categories")
        n_rows = sums[0].sum(axis=0) * (not is_grouped)  # since many rows may be few groups
        if isinstance(targets, ClassTargets) and targets.width == 2:
            share = np.average(sample.y, weights=sample.weights)
            n_rows *= 2 * min(share, 1 - share)  # a rare class's few rows decide a mean
        return cls(engine, rows, summing, sums, _best_priors(sums, codes), n_rows >= _MANY_ROWS)

    def of_all(self) -> tuple[TargetMeans, tuple[Step, ...]]:
        """Give the layer of means for new rows, and the steps for the training rows."""
        layer, steps = self._layers(self.sums)
        layer.table[self.sums[0].sum(axis=0) < 2] = 0  # which would store one row's target
        return layer, steps

    def without(self, held_out: Dataset) -> tuple[TargetMeans, tuple[Step, ...]]:
        """Give the same as if these rows had not been there."""
        rest = self.sums - self.engine.reduce(held_out, self.summing, None)
        rest[1:, rest[1] <= 1e-9 * self.sums[1]] = 0  # which would be rounding alone
        return self._layers(rest)

    def _layers(self, sums: np.ndarray) -> tuple[TargetMeans, tuple[Step, ...]]:
        (weights, gains), codes = _centred(sums), self.summing.codes
        total, whole = weights.sum(axis=0, keepdims=True), gains.sum(axis=1, keepdims=True)
        parts = self._shrunk(total - weights, whole - gains)
        all_weights, all_gains = (each.sum(axis=-2, keepdims=True) for each in _centred(self.sums))
        parts = np.where(self.are_large, self._shrunk(all_weights, all_gains), parts)
        table = np.concatenate([self._shrunk(total, whole), parts], axis=1).reshape(len(gains), -1)
        dtype = np.result_type(self.rows.dtype, np.float32)
        layer = TargetMeans(
            np.array(table.T, dtype, order="C"), self.rows.width, codes.n_columns, dtype.name
        )
        return replace(layer, table=layer.table[: codes.count].copy()), (codes, layer)

    def _shrunk(self, weights: np.ndarray, gains: np.ndarray) -> np.ndarray:
        """Give means of some of each category's rows, shrunk as far as that of all its rows is.

        The model would otherwise learn other values than new rows get. But a mean that rests on
        under half of the weight is shrunk more.
        """
        totals = self.sums[1].sum(axis=0)
        shares = np.divide(weights, totals, out=np.ones_like(weights), where=totals > 0)
        return np.asarray(gains / (weights + self.priors * shares.clip(0.5, 1)))


def _centred(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the weights, and the weighted targets less their overall mean."""
    weights, totals = sums[1], sums[2:]
    return weights, totals - weights * (totals.sum(axis=(1, 2), keepdims=True) / weights.sum())


def _best_priors(sums: np.ndarray, codes: Codes) -> np.ndarray:
    """Give each code the shrinkage with which its column's parts predict each other best."""
    weights, gains = _centred(sums)
    other_weights = weights.sum(axis=0) - weights
    other_gains = gains.sum(axis=1, keepdims=True) - gains
    squares, products = np.square(other_gains).sum(axis=0), (other_gains * gains).sum(axis=0)
    priors, errors = _PRIOR_ROWS * weights.sum() / sums[0].sum(), []
    for prior in priors:
        factors = 1 / (other_weights + prior)
        by_code = (factors * (weights * factors * squares - 2 * products)).sum(axis=0)
        errors.append(np.add.reduceat(by_code, codes.starts[:-1]))
    return np.repeat(priors[np.argmin(errors, axis=0)], np.diff(codes.starts))
