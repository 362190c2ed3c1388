"""Filter banks: random, given, cut from the images, or learned by the LRF auto-encoder."""

from dataclasses import astuple, dataclass, replace
from math import prod
from typing import Any

import numpy as np

from delm.data.batch import Batch
from delm.data.dataset import Block, Dataset
from delm.data.inputs import rows_in_memory
from delm.engine.passes import Engine
from delm.engine.plan import Cost
from delm.fitting.fit import fit
from delm.fitting.forecast import Work
from delm.fitting.opening import open_batch
from delm.fitting.recipe import Fitted, Job, Outline, Recipe, Trained, Trainer
from delm.fitting.reductions import OfMoments
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, Convolution
from delm.maths.images import Pair
from delm.maths.moments import Moments
from delm.maths.weights import gaussian

_SAMPLED_PATCHES, _CUT_PATCHES = 200_000, 20_000
# Added to the patches' eigenvalues, as a share of their mean, before they are whitened.
_WHITENING_FLOOR = 0.2
# For patches as filters: that share; the contrast that counts as little, as a share of the pixels'
# variance; and the response below which a rectifier stays shut.
_PATCH_DAMPING, _LITTLE_CONTRAST, _THRESHOLD = 0.2, 0.2, 0.5
# Patches can be compared across channels only if these are in much the same units.
_MOST_UNEVEN, _LARGEST_OFFSET = 3, 30
_FEWEST_TO_SPARE_ONE = 8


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


@dataclass(frozen=True)
class Filters(Trainer):
    """Makes one stage of convolution and pooling. A size of None is chosen to suit the maps."""

    count: int
    size: Pair
    padding: Pair | None
    pool_size: Pair | None
    pool_stride: Pair | None
    pool_padding: Pair
    activation: str
    pooling: str
    pool_power: float
    weight_scale: float | str
    weights: Any
    is_last: bool
    encoder_alpha: float = 1.0
    keeps_moments: bool = False

    caches_output = False  # which is larger than the images, and as quick to compute again

    @property
    def _kind(self) -> str:
        """The name that `weights` has, or "given" for an array."""
        return self.weights if isinstance(self.weights, str) else "given"

    @property
    def _is_learned(self) -> bool:
        return self._kind == "autoencoder"

    def _blank(self, job: Job) -> Convolution:
        """Its layer, with filters of zeros. Raises if a window does not fit."""
        if job.recipe.features is not None:
            raise ValueError("An LRF model makes its own features. Give n_filters several stages.")
        image, size = job.below.image or job.layout, self.size
        padding = self.padding or ((size[0] - 1) // 2, (size[1] - 1) // 2)
        maps = [n + 2 * p - s + 1 for n, p, s in zip(astuple(image), padding, size, strict=False)]
        # The last stage leaves about six values along the longer side, or eight on a grey image,
        # where shape is all there is to go by. A lower stage halves that side.
        side = (
            max(2, 2 * round(max(maps) / (9 if image.channels == 1 else 7))) if self.is_last else 3
        )
        window = self.pool_size or (max(1, min(side, maps[0])), max(1, min(side, maps[1])))
        return Convolution(
            np.zeros((*size, image.channels, self.count), job.dtype),
            np.zeros(self.count, job.dtype),
            astuple(image),
            padding,
            self.activation,
            self.pooling,
            window,
            self.pool_stride or ((window[0] + 1) // 2, (window[1] + 1) // 2),
            self.pool_padding,
            self.pool_power,
        )

    def outline(self, job: Job) -> Outline:
        blank = self._blank(job)
        return Outline(blank.shape[1], prod(blank.filters.shape[:3]), blank.flops, blank.output)

    def works(self, job: Job) -> list[Work]:
        self._bank(blank := self._blank(job), job.seed, job.depth)
        if self._kind == "patches" and not job.recipe.standardize:
            raise ValueError("weights='patches' are made from the images. Set standardize=True.")
        return [Work(f"Filters of stage {job.depth + 1}", int(self._is_learned), 3 * blank.flops)]

    def train(self, job: Job, data: TrainingData) -> Trained:
        blank, standardize = self._blank(job), job.recipe.standardize
        filters = self._bank(blank, job.seed, job.depth)
        if self._is_learned:
            found = _patch_moments(job.engine, data.train, with_filters(blank, filters), job.depth)
            return Trained(
                [(self._decoded(blank, found, standardize),)], {"moments": found.stored()}
            )
        if not standardize:
            return Trained([(with_filters(blank, filters * self._gain),)])
        sample = rows_in_memory(data.sample[: max(16, _SAMPLED_PATCHES // prod(blank.map_size))])
        patches = job.engine.reduce(sample, PatchMoments(blank.in_float64()), None)
        if self._cuts_patches(job, patches, blank.filters.shape[2]):
            return Trained([(self._of_patches(job, blank, data.sample, patches),)])
        if self._kind != "given":
            filters = self._suited(filters, patches, blank.filters.shape[2])
        return Trained([(standardised(blank, filters, patches, self._gain),)])

    def _cuts_patches(self, job: Job, patches: Moments, n_channels: int) -> bool:
        if self._kind != "auto":
            return self._kind == "patches"
        if job.depth or n_channels not in (1, 3) or min(self.size) <= 2:
            return False
        spreads = _channel_spreads(patches, n_channels)
        is_even = 0 < spreads.max() < _MOST_UNEVEN * spreads.min()
        return bool(is_even and np.abs(patches.h_mean).max() < _LARGEST_OFFSET * spreads.min())

    def _of_patches(self, job: Job, blank: Convolution, sample: Block, raw: Moments) -> Convolution:
        """Take whitened patches of the images as filters, after Coates and others (2011)."""
        floor = _LITTLE_CONTRAST * float(raw.hh.diagonal().mean() / raw.weight) or 1.0
        blank = replace(blank, contrast_floor=floor)
        rng = np.random.default_rng([job.seed, job.depth, 3])
        X = sample.X[: max(16, 2 * self.count, _CUT_PATCHES // 20)]
        length = len(raw.h_mean)
        share = _CUT_PATCHES / (len(X) * prod(blank.map_size))
        probe = replace(blank, filters=blank.filters[..., :1], bias=blank.bias[:1])
        cut = np.concatenate(
            [rows[rng.random(len(rows)) < share] for _, rows, _ in probe.responses(X)], dtype=float
        )
        (found := Moments(length, 0)).add(cut.copy(), cut[:, :0])
        cut -= cut.mean(axis=1, keepdims=True)
        scatter = np.atleast_2d(np.cov(cut.T))
        scatter += (_PATCH_DAMPING * scatter.diagonal().mean() or 1) * np.eye(length)
        # A rectifier sees one sign, so each patch serves twice. A flat patch would match nothing.
        is_paired = self.activation == "relu"
        energy = np.square(cut).sum(axis=1) + 1e-12
        chances = np.minimum(energy, np.median(energy[energy >= energy.mean() / 10]))
        chosen = rng.choice(
            cut, -(-self.count // (1 + is_paired)), self.count > len(cut), chances / chances.sum()
        )
        filters = np.linalg.solve(scatter, (chosen - cut.mean(axis=0)).T)
        filters = np.hstack([filters, -filters])[:, : self.count]
        shifts = np.full(self.count, -_THRESHOLD * is_paired)
        if self.count >= _FEWEST_TO_SPARE_ONE:  # for brightness, to which the others are blind
            filters[:, -1], shifts[-1] = 1, 2
        layer = standardised(blank, filters, found, self._gain)
        return replace(layer, bias=layer.bias + (self._gain * shifts).astype(layer.dtype))

    def report(self, job: Job, findings: dict[str, Any]) -> dict[str, Any]:
        return {"patch_moments_": findings["moments"]} if self.keeps_moments else {}

    def updated(self, recipe: Recipe, fitted: Fitted | None, batch: Batch, classes: Any) -> Fitted:
        if fitted is None:
            return fit(recipe, batch)
        network, ((layer,),) = fitted.network, fitted.network.hidden
        assert isinstance(layer, Convolution)
        with Engine(recipe.verbose) as engine:
            rows = open_batch(engine, network, None, batch).then(*network.preprocessing)
            found = _patch_moments(
                engine, rows, with_filters(layer, self._bank(layer, network.seed, 0)), 0
            )
        found.merge(Moments.restored(fitted.attributes["patch_moments_"]))
        hidden: list[Chain] = [(self._decoded(layer, found, recipe.standardize),)]
        return Fitted(replace(network, hidden=hidden), {"patch_moments_": found.stored()})

    def _decoded(self, blank: Convolution, found: Moments, standardize: bool) -> Convolution:
        filters = decoded_filters(found, self.encoder_alpha, standardize)
        if standardize:
            return standardised(blank, filters, found, self._gain)
        return with_filters(blank, filters * self._gain)

    @property
    def _gain(self) -> float:
        return 1.0 if self.weight_scale == "auto" else float(self.weight_scale)

    def _bank(self, blank: Convolution, seed: int, depth: int) -> np.ndarray:
        """Draw the filters, or check those that were given. They are columns."""
        *size, count = blank.filters.shape
        if self._kind != "given":
            rng = np.random.default_rng([seed, depth, 2])
            return random_filters(rng, prod(size), count, self.weights != "gaussian")
        filters = np.asarray(self.weights, float)
        if filters.shape not in [(count, *size), (count, *size[:2]) * (size[2] == 1)]:
            raise ValueError(
                f"weights has shape {filters.shape}, but (n_filters, height, width, channels) is "
                f"{(count, *size)}. Set n_filters and filter_size to match."
            )
        return filters.reshape(count, -1).T

    def _suited(self, filters: np.ndarray, patches: Moments, n_channels: int) -> np.ndarray:
        """Remove each channel's units. "auto" also keeps only what real patches hold."""
        scatter = patches.hh.dense()
        units = _channel_spreads(patches, n_channels) * patches.weight**0.5
        factor = np.divide(1, units, out=np.zeros_like(units), where=units > 0)
        factor = np.tile(factor, len(filters) // n_channels)[:, None]
        if self.weights == "auto":
            scatter *= factor * factor.T
            filters = np.linalg.solve(
                scatter + _WHITENING_FLOOR * np.eye(len(scatter)), scatter @ filters
            )
        return filters * factor


def _channel_spreads(patches: Moments, n_channels: int) -> np.ndarray:
    return np.sqrt(patches.hh.diagonal().reshape(-1, n_channels).mean(axis=0) / patches.weight)


def _patch_moments(engine: Engine, rows: Dataset, encoder: Convolution, depth: int) -> Moments:
    return engine.reduce(rows, PatchMoments(encoder.in_float64()), f"Filters of stage {depth + 1}")
