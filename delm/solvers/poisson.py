"""Poisson regression as a series of weighted least-squares problems."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from delm.data.dataset import Block
from delm.fitting.targets import LogTargets
from delm.layers import Chain, apply
from delm.maths.devices import HOST, Portable

# No row asks its logarithm to rise by more than this in one step.
_LONGEST_STEP = 3
_RANGE = 30


@dataclass(frozen=True)
class Linearised(Portable):
    """The step that gives each row the target and weight of one step of Newton's method.

    `layers` predict the logarithm of the mean. Without them, it begins near the row's own value.
    """

    targets: LogTargets
    layers: Chain = ()

    def at(self, layers: Chain) -> Self:
        return replace(self, layers=layers)

    def logarithms(self, block: Block) -> np.ndarray:
        mean = self.targets.amounts.mean
        if not self.layers:
            return np.log((self._amounts(block) + mean) / 2)
        return HOST.put(apply(self.layers, block.X)).clip(
            np.log(mean) - _RANGE, self.targets.highest
        )

    def _amounts(self, block: Block) -> np.ndarray:
        standard = self.targets.amounts
        y = block.y * standard.scale + standard.mean
        if y.min() < -1e-9 * (standard.scale + standard.mean).max():
            raise ValueError(
                f"loss='poisson' is for counts and amounts, but y holds {y.min():g}. Drop negative "
                "values, or use loss='squared_error'."
            )
        return np.maximum(y, 0)

    def __call__(self, block: Block) -> Block:
        if not len(block):
            return block
        y = self._amounts(block)
        means = np.exp(logarithms := self.logarithms(block))
        # Any curvature leads to the same minimum. A larger one keeps a step from overshooting.
        curvature = np.maximum(means, (y - means) / _LONGEST_STEP)
        weights = block.weights_or_ones() * curvature[:, 0]
        return replace(block, y=logarithms + (y - means) / curvature, weights=weights)
