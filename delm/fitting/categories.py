"""Cross-fitted target means for a table's many categories, summed in the first pass."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from delm.data.dataset import Block
from delm.fitting.targets import ClassTargets, RealTargets, Targets, distinct_labels
from delm.layers import TargetMeans
from delm.layers.columns import N_FOLDS

MOST_MEANS = 8
# A category's mean is shrunk as if by this many rows of the overall mean.
_PRIOR_ROWS = 5


@dataclass(frozen=True)
class Codes:
    """Which of the encoded columns are codes: the last ones. `starts` are as in `Encoding`."""

    starts: tuple[int, ...]

    @property
    def n_columns(self) -> int:
        return len(self.starts) - 1

    @property
    def sums_bytes(self) -> int:
        return 8 * self.starts[-1]


def n_means(task: Any, n_targets: int) -> int:
    """The target means of each category. With too many targets there are none."""
    count = 1 if task == "classification" and n_targets <= 2 else n_targets
    return count if count <= MOST_MEANS else 0


class CodeSums:
    """The weight of each code, and its weighted sum of each target or label."""

    def __init__(self, codes: Codes) -> None:
        self._codes, self._weights = codes, np.zeros(codes.starts[-1])
        self._sums: dict[Any, np.ndarray] = {}

    def add(self, block: Block) -> None:
        codes = block.X[:, block.X.shape[1] - self._codes.n_columns :].astype(np.intp)
        weights = block.weights_or_ones()[:, None]
        np.add.at(self._weights, codes, weights)
        if block.y.ndim == 2:
            columns = dict(enumerate(block.y.T[: MOST_MEANS + 1]))
        else:
            columns = {
                label: block.y == label for label in distinct_labels(block.y)[: MOST_MEANS + 1]
            }
        for key, values in columns.items():
            if (sums := self._of(key)) is not None:
                np.add.at(sums, codes, weights * values[:, None])

    def _of(self, key: Any) -> np.ndarray | None:
        """A target's sums. None once there are so many that none will be used."""
        if key not in self._sums and len(self._sums) <= MOST_MEANS:
            self._sums[key] = np.zeros(len(self._weights))
        return self._sums.get(key)

    def merge(self, other: Self) -> None:
        self._weights += other._weights
        for key, more in other._sums.items():
            if (sums := self._of(key)) is not None:
                sums += more

    def layer(
        self, targets: Targets, n_targets: int, width: int, dtype: np.dtype, row_weight: float
    ) -> TargetMeans:
        """Give each code the standardised means of its category's rows in the other folds."""
        keys = list(targets.classes if isinstance(targets, ClassTargets) else range(targets.width))
        weights = self._weights.reshape(-1, N_FOLDS)
        others, table = weights.sum(axis=1, keepdims=True) - weights, []
        for i, key in enumerate(keys[len(keys) - n_targets :]):
            sums = self._sums[key].reshape(-1, N_FOLDS)
            gains = sums - weights * (sums.sum() / weights.sum())
            means = (gains.sum(axis=1, keepdims=True) - gains) / (others + _PRIOR_ROWS * row_weight)
            table.append(
                means.ravel() / (targets.scale[i] if isinstance(targets, RealTargets) else 1)
            )
        values = np.array(table, dtype).reshape(len(table), weights.size).T
        return TargetMeans(np.ascontiguousarray(values), width, self._codes.n_columns, dtype.name)
