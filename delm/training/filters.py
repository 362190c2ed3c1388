"""Filter banks: random, given, or learned by the LRF auto-encoder."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from delm.engine.dataset import Block, Dataset
from delm.engine.inputs import rows_in_memory
from delm.engine.passes import Engine
from delm.engine.plan import Cost
from delm.layers import Chain, Convolution
from delm.maths.moments import Moments
from delm.maths.weights import gaussian
from delm.training.reductions import OfMoments
from delm.training.survey import TrainingData

SAMPLE_ROWS = 4096
_SAMPLED_PATCHES = 200_000
# Added to the patches' eigenvalues, as a share of their mean, before they are whitened.
_WHITENING_FLOOR = 0.2


@dataclass(frozen=True)
class PatchMoments(OfMoments):
    """The moments of (patches, their feature maps)."""

    layer: Convolution

    @property
    def _shape(self) -> tuple[int, int]:
        return prod(self.layer.filters.shape[:3]), self.layer.n_filters

    def cost(self, width: int, itemsize: int) -> Cost:
        length, count = self._shape
        row_flops = 2 * self.layer.flops + prod(self.layer.map_size) * length * (length + 200)
        return Cost(state_bytes=8 * length * (length + count), row_flops=row_flops)

    def fold(self, state: Moments, block: Block) -> None:
        n_positions = prod(self.layer.map_size)
        for rows, patches, maps in self.layer.responses(block.X):
            weights = (
                None
                if block.weights is None
                else self.device.xp.repeat(block.weights[rows], n_positions)
            )
            state.add(patches, maps, weights)


def random_filters(
    rng: np.random.Generator, length: int, count: int, orthogonal: bool
) -> np.ndarray:
    """As columns, of norm 1 on average. SVD makes them, or else the rows, orthogonal."""
    filters = gaussian(rng, length, count)
    if not orthogonal:
        return filters / length**0.5
    U, _, Vt = np.linalg.svd(filters, full_matrices=False)
    return U @ Vt * max(1, count / length) ** 0.5


def with_filters(layer: Convolution, filters: np.ndarray, bias: Any = 0) -> Convolution:
    filters = np.ascontiguousarray(filters, layer.dtype).reshape(layer.filters.shape)
    return replace(
        layer, filters=filters, bias=np.zeros_like(layer.bias) + np.asarray(bias, layer.dtype)
    )


def decoded_filters(moments: Moments, alpha: float, whitens: bool) -> np.ndarray:
    """Each filter rebuilds the patches from its own map f alone: Σ patch·f / (alpha + Σ f²).

    On raw patches the filters all come out alike. So with `whitens`, both are centred, and the
    result is the filter that acts on whitened patches.
    """
    if not whitens:
        cross = moments.ht + moments.weight * np.outer(moments.h_mean, moments.t_mean)
        return cross / np.maximum(alpha + moments.tt + moments.weight * moments.t_mean**2, 1e-300)
    filters = moments.ht / np.maximum(alpha + moments.tt, 1e-300)
    scatter = moments.hh.dense()
    scatter /= scatter.diagonal().mean() or 1
    return np.linalg.solve(scatter + _WHITENING_FLOOR * np.eye(len(scatter)), filters)


def standardised(
    layer: Convolution, filters: np.ndarray, patches: Moments, gain: float
) -> Convolution:
    """Each filter's response to the patches gets a mean of 0 and a spread of `gain`."""
    spread = np.sqrt(np.maximum((filters * (patches.hh @ filters)).sum(axis=0), 0) / patches.weight)
    filters = filters * np.divide(gain, spread, out=np.zeros_like(spread), where=spread > 0)
    return with_filters(layer, filters, -patches.h_mean @ filters)


@dataclass
class FilterTrainer:
    """Trains one stage of a stack. `blank` is its layer, with filters of zeros."""

    engine: Engine
    blank: Convolution
    depth: int
    seed: int
    weights: str | np.ndarray
    standardize: bool
    weight_scale: float | str
    encoder_alpha: float = 1.0
    moments: dict[str, Any] | None = field(default=None, init=False)

    def __call__(self, data: TrainingData) -> Chain:
        if isinstance(self.weights, str) and self.weights == "autoencoder":
            moments = self.patch_moments(data.train)
            self.moments = moments.stored()
            return (self.decoded(moments),)
        filters = self._drawn() if isinstance(self.weights, str) else self.weights
        if not self.standardize:
            return (with_filters(self.blank, filters * self._gain),)
        assert data.sample is not None
        sample = data.sample[: max(16, _SAMPLED_PATCHES // prod(self.blank.map_size))]
        patches = self.engine.reduce(
            rows_in_memory(sample), PatchMoments(self.blank.in_float64()), None
        )
        if isinstance(self.weights, str):
            filters = self._suited(filters, patches)
        return (standardised(self.blank, filters, patches, self._gain),)

    def patch_moments(self, rows: Dataset) -> Moments:
        """One pass, with the maps of this stage's random filters."""
        encoder = with_filters(self.blank, self._drawn()).in_float64()
        return self.engine.reduce(rows, PatchMoments(encoder), f"Filters of stage {self.depth + 1}")

    def decoded(self, moments: Moments) -> Convolution:
        filters = decoded_filters(moments, self.encoder_alpha, self.standardize)
        if self.standardize:
            return standardised(self.blank, filters, moments, self._gain)
        return with_filters(self.blank, filters * self._gain)

    @property
    def _gain(self) -> float:
        return 1.0 if self.weight_scale == "auto" else float(self.weight_scale)

    def _drawn(self) -> np.ndarray:
        *size, count = self.blank.filters.shape
        rng = np.random.default_rng([self.seed, self.depth, 2])
        return random_filters(rng, prod(size), count, self.weights != "gaussian")

    def _suited(self, filters: np.ndarray, patches: Moments) -> np.ndarray:
        """Each channel loses its units. "auto" also keeps only what real patches hold."""
        n_channels, scatter = self.blank.filters.shape[2], patches.hh.dense()
        units = np.sqrt(scatter.diagonal().reshape(-1, n_channels).mean(axis=0))
        factor = np.divide(1, units, out=np.zeros_like(units), where=units > 0)
        factor = np.tile(factor, len(filters) // n_channels)[:, None]
        if self.weights == "auto":
            scatter *= factor * factor.T
            filters = np.linalg.solve(
                scatter + _WHITENING_FLOOR * np.eye(len(scatter)), scatter @ filters
            )
        return filters * factor
