"""Convolution filters: random, user-given, sampled from the images, or auto-encoded."""

from dataclasses import astuple, dataclass, replace
from math import prod

import numpy as np
import numpy.typing as npt

from delm.data.batch import Batch
from delm.data.dataset import Block, Dataset
from delm.data.inputs import rows_in_memory
from delm.engine.passes import Engine
from delm.engine.plan import Cost
from delm.fitting.fit import fit
from delm.fitting.forecast import Work
from delm.fitting.opening import open_batch
from delm.fitting.recipe import Job, Outline, Recipe, Trainer
from delm.fitting.reductions import MomentsReduction
from delm.fitting.results import Fitted, Trained
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, Convolution
from delm.maths.images import Pair
from delm.maths.moments import Moments
from delm.maths.weights import gaussian

_SAMPLED_PATCHES, _CUT_PATCHES = 200_000, 20_000
# Added to the patches' eigenvalues, as a share of their mean, before they are whitened.
_WHITENING_FLOOR = 0.2
# For filters sampled from patches: the whitening floor; the contrast floor, as a share of the
# pixels' variance; and the response, in standard deviations, below which a ReLU gives zero.
_PATCH_DAMPING, _LITTLE_CONTRAST, _THRESHOLD = 0.2, 0.2, 0.5
# "auto" samples patches only if the channels have similar units: these limit the largest standard
# deviation and the largest mean, relative to the smallest standard deviation.
_MOST_UNEVEN, _LARGEST_OFFSET = 3, 30
_FEWEST_FOR_BRIGHTNESS_FILTER = 8


@dataclass(frozen=True)
class PatchMoments(MomentsReduction):
    """A reduction that accumulates the moments of image patches (H) and filter responses (T)."""

    layer: Convolution

    @property
    def _shape(self) -> tuple[int, int]:
        return prod(self.layer.filters.shape[:3]), self.layer.n_filters

    def cost(self, width: int, itemsize: int) -> Cost:
        length, count = self._shape
        row_flops = 2 * self.layer.flops + prod(self.layer.map_size) * length * (length + 200)
        return Cost(state_bytes=8 * length * (length + count), row_flops=row_flops)

    def accumulate(self, state: Moments, block: Block) -> None:
        n_positions = prod(self.layer.map_size)
        for rows, patches, maps in self.layer.responses(block.X):
            weights = None
            if block.weights is not None:
                weights = self.device.xp.repeat(block.weights[rows], n_positions)
            state.add(patches, maps, weights)


def random_filters(
    rng: np.random.Generator, length: int, count: int, orthogonal: bool
) -> np.ndarray:
    """Draw `count` filters as columns of norm about 1, orthogonalised by SVD if `orthogonal`."""
    filters = gaussian(rng, length, count)
    if not orthogonal:
        return filters / length**0.5
    U, _, Vt = np.linalg.svd(filters, full_matrices=False)
    return U @ Vt * max(1, count / length) ** 0.5


def with_filters(
    layer: Convolution, filters: np.ndarray, bias: np.ndarray | float = 0
) -> Convolution:
    filters = np.ascontiguousarray(filters, layer.dtype).reshape(layer.filters.shape)
    biases = np.zeros_like(layer.bias) + np.asarray(bias, layer.dtype)
    return replace(layer, filters=filters, bias=biases)


def decoded_filters(moments: Moments, alpha: float, whitens: bool) -> np.ndarray:
    """Solve for filters that each reconstruct the patches from one random feature map f.

    A filter is Σ patch·f / (alpha + Σ f²). On raw patches all the filters come out alike. So with
    `whitens`, patches and maps are centred, and the filters act on whitened patches.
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
    """Return `layer` with `filters`, whose responses get mean 0 and standard deviation `gain`."""
    std = np.sqrt(np.maximum((filters * (patches.hh @ filters)).sum(axis=0), 0) / patches.weight)
    filters = filters * np.divide(gain, std, out=np.zeros_like(std), where=std > 0)
    return with_filters(layer, filters, -patches.h_mean @ filters)


@dataclass(frozen=True)
class Filters(Trainer):
    """Trains one convolution-and-pooling layer of an LRF model. Sizes of None are automatic."""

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
    weights: npt.ArrayLike
    is_last: bool
    encoder_alpha: float = 1.0
    keeps_moments: bool = False

    caches_output = False  # the output is larger than the images, and as quick to recompute

    @property
    def _kind(self) -> str:
        """The `weights` option, such as "gaussian", or "given" if it is an array of filters."""
        return self.weights if isinstance(self.weights, str) else "given"

    @property
    def _is_learned(self) -> bool:
        return self._kind == "autoencoder"

    def _empty_layer(self, job: Job) -> Convolution:
        """Return the layer with its final shape but zero filters. Raise if a window is too big."""
        if job.recipe.features is not None:
            raise ValueError("An LRF model makes its own features. Give n_filters several stages.")
        image, size = job.below.image or job.layout, self.size
        padding = self.padding or ((size[0] - 1) // 2, (size[1] - 1) // 2)
        maps = [n + 2 * p - s + 1 for n, p, s in zip(astuple(image), padding, size, strict=False)]
        # The last stage leaves about six values along the longer side, or eight on a grey image,
        # where shape is all there is to go by. A lower stage halves that side.
        divisor = 9 if image.channels == 1 else 7
        side = max(2, 2 * round(max(maps) / divisor)) if self.is_last else 3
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
        blank = self._empty_layer(job)
        return Outline(blank.shape[1], prod(blank.filters.shape[:3]), blank.flops, blank.output)

    def works(self, job: Job) -> list[Work]:
        blank = self._empty_layer(job)
        self._initial_filters(blank, job.seed, job.depth)  # checks the shape of given filters
        if self._kind == "patches" and not job.recipe.standardize:
            raise ValueError("weights='patches' are made from the images. Set standardize=True.")
        return [Work(f"Filters of stage {job.depth + 1}", int(self._is_learned), 3 * blank.flops)]

    def train(self, job: Job, data: TrainingData) -> Trained:
        blank, standardize = self._empty_layer(job), job.recipe.standardize
        filters = self._initial_filters(blank, job.seed, job.depth)
        if self._is_learned:
            found = _patch_moments(job.engine, data.train, with_filters(blank, filters), job.depth)
            layer = self._decoded(blank, found, standardize)
            attributes = {"patch_moments_": found.stored()} if self.keeps_moments else {}
            return Trained([(layer,)], attributes)
        if not standardize:
            return Trained([(with_filters(blank, filters * self._gain),)])
        sample = rows_in_memory(data.sample[: max(16, _SAMPLED_PATCHES // prod(blank.map_size))])
        patches = job.engine.reduce(sample, PatchMoments(blank.in_float64()), None)
        if self._samples_patches(job.depth, patches, blank.filters.shape[2]):
            return Trained([(self._layer_from_patches(job, blank, data.sample, patches),)])
        if self._kind != "given":
            filters = self._adapted_to_patches(filters, patches, blank.filters.shape[2])
        return Trained([(standardised(blank, filters, patches, self._gain),)])

    def _samples_patches(self, depth: int, patches: Moments, n_channels: int) -> bool:
        if self._kind != "auto":
            return self._kind == "patches"
        if depth or n_channels not in (1, 3) or min(self.size) <= 2:
            return False
        stds = _channel_stds(patches, n_channels)
        is_even = 0 < stds.max() < _MOST_UNEVEN * stds.min()
        return bool(is_even and np.abs(patches.h_mean).max() < _LARGEST_OFFSET * stds.min())

    def _layer_from_patches(
        self, job: Job, blank: Convolution, sample: Block, raw: Moments
    ) -> Convolution:
        """Build a layer whose filters are whitened image patches (Coates and others, 2011).

        Dividing each patch by its contrast lets a filter find one shape in dark and light images.
        """
        floor = _LITTLE_CONTRAST * float(raw.hh.diagonal().mean() / raw.weight) or 1.0
        blank = replace(blank, contrast_floor=floor)
        rng = np.random.default_rng([job.seed, job.depth, 3])
        X = sample.X[: max(16, 2 * self.count, _CUT_PATCHES // 20)]
        length = len(raw.h_mean)
        share = _CUT_PATCHES / (len(X) * prod(blank.map_size))
        probe = replace(blank, filters=blank.filters[..., :1], bias=blank.bias[:1])
        picked = [rows[rng.random(len(rows)) < share] for _, rows, _ in probe.responses(X)]
        cut = np.concatenate(picked, dtype=float)
        found = Moments(length, 0)
        found.add(cut.copy(), cut[:, :0])
        cut -= cut.mean(axis=1, keepdims=True)
        scatter = np.atleast_2d(np.cov(cut.T))
        scatter += (_PATCH_DAMPING * scatter.diagonal().mean() or 1) * np.eye(length)
        # A ReLU passes one sign, so each patch is also negated. Flat patches match nothing, so they
        # are seldom drawn.
        is_paired = self.activation == "relu"
        energy = np.square(cut).sum(axis=1) + 1e-12
        chances = np.minimum(energy, np.median(energy[energy >= energy.mean() / 10]))
        n_chosen = -(-self.count // (1 + is_paired))
        chosen = rng.choice(cut, n_chosen, self.count > len(cut), chances / chances.sum())
        filters = np.linalg.solve(scatter, (chosen - cut.mean(axis=0)).T)
        filters = np.hstack([filters, -filters])[:, : self.count]
        shifts = np.full(self.count, -_THRESHOLD * is_paired)
        if (
            self.count >= _FEWEST_FOR_BRIGHTNESS_FILTER
        ):  # only the last filter responds to brightness
            filters[:, -1], shifts[-1] = 1, 2
        layer = standardised(blank, filters, found, self._gain)
        return replace(layer, bias=layer.bias + (self._gain * shifts).astype(layer.dtype))

    def updated(
        self, recipe: Recipe, fitted: Fitted | None, batch: Batch, classes: object
    ) -> Fitted:
        if fitted is None:
            return fit(recipe, batch)
        network, ((layer,),) = fitted.network, fitted.network.hidden
        assert isinstance(layer, Convolution)
        with Engine(recipe.verbose) as engine:
            rows = open_batch(engine, network, None, batch).then(*network.preprocessing)
            encoder = with_filters(layer, self._initial_filters(layer, network.seed, 0))
            found = _patch_moments(engine, rows, encoder, 0)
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

    def _initial_filters(self, blank: Convolution, seed: int, depth: int) -> np.ndarray:
        """Return the filters as columns: drawn at random, or the user's after a shape check."""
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

    def _adapted_to_patches(
        self, filters: np.ndarray, patches: Moments, n_channels: int
    ) -> np.ndarray:
        """Divide filters by each channel's standard deviation, and adapt "auto" ones to data.

        "auto" multiplies by Σ(Σ + cI)⁻¹, for the patches' covariance Σ, to drop what no patch
        holds.
        """
        scatter = patches.hh.dense()
        units = _channel_stds(patches, n_channels) * patches.weight**0.5
        factor = np.divide(1, units, out=np.zeros_like(units), where=units > 0)
        factor = np.tile(factor, len(filters) // n_channels)[:, None]
        if self.weights == "auto":
            scatter *= factor * factor.T
            damped = scatter + _WHITENING_FLOOR * np.eye(len(scatter))
            filters = np.linalg.solve(damped, scatter @ filters)
        return filters * factor


def _channel_stds(patches: Moments, n_channels: int) -> np.ndarray:
    return np.sqrt(patches.hh.diagonal().reshape(-1, n_channels).mean(axis=0) / patches.weight)


def _patch_moments(engine: Engine, rows: Dataset, encoder: Convolution, depth: int) -> Moments:
    return engine.reduce(rows, PatchMoments(encoder.in_float64()), f"Filters of stage {depth + 1}")
