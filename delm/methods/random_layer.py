"""The hidden layer of a plain ELM, whose weights are drawn at random and never trained."""

from dataclasses import dataclass, replace

import numpy as np

from delm.data.dataset import Block, prepare
from delm.data.inputs import rows_in_memory
from delm.fitting.forecast import Work
from delm.fitting.recipe import Job, Outline, Recipe, Trainer
from delm.fitting.results import Trained
from delm.fitting.scaling import column_min_max, input_scaling, is_table, scaling_works
from delm.fitting.training_data import SAMPLE_ROWS, TrainingData
from delm.layers import Chain, Dense, Layer, Radial, Ramps, Scale, apply
from delm.maths.weights import WEIGHTS, orthonormal, tilt, unit_vector
from delm.methods.shaping import SHAPED_WEIGHTS, shaped_directions
from delm.methods.table_units import ColumnSample

_GAINS = {"sigmoid": 1.3, "tanh": 0.65, "sine": 0.8}
# Among many columns most directions hold only noise, so weights="auto" is *tilted* towards the
# high-variance ones, and spends fewer units on noise.
_TILTED_WIDTHS = range(128, 5001)
_TILT = 0.8
_TILT_OF_FEATURES = 0.6  # an extractor's weak directions hold less noise
_MOST_GUIDING_TARGETS = 100


def _follows_filters(job: Job) -> bool:
    return job.below.image is not None


def suited_gain(activation: str, dimension: int) -> float:
    """Return the best standard deviation of pre-activations for an activation function.

    It is larger for a low input `dimension`, where only steep units differ from each other.
    """
    return _GAINS.get(activation, 1.0) * (1 + 2 / dimension)


def width_gain(n_units: int) -> float:
    """Return an extra gain for a wide top layer, whose smoothed input needs steeper units."""
    return max(1, n_units / 1000) ** 0.15


def unit_offsets(
    rng: np.random.Generator, activation: str, gain: float, n_units: int, narrowing: float = 1
) -> np.ndarray:
    """Draw random biases for units whose pre-activations have the standard deviation `gain`."""
    offsets = rng.standard_normal(n_units)
    if activation == "sine":
        return np.pi / 2 + 2 * narrowing * offsets
    return gain * offsets * (narrowing if activation == "relu" else 1)


def orthonormal_layer(
    rng: np.random.Generator, n_inputs: int, n_units: int, activation: str, dtype: np.dtype
) -> Dense:
    """Draw an auto-encoder's random layer g(XA + b), with A orthonormal and b of unit norm."""
    A = orthonormal(rng, n_inputs, n_units)
    b = unit_vector(rng, n_units)
    return Dense(np.ascontiguousarray(A, dtype), b.astype(dtype), activation)


@dataclass(frozen=True)
class RandomLayer(Trainer):
    """Draws one random hidden layer. The data only guides the scaling and the distribution."""

    n_units: int
    activation: str
    weights: str = "auto"
    weight_scale: float | str = "auto"

    def depends_on_rows(self, recipe: Recipe) -> bool:
        return recipe.standardize or self.weights in SHAPED_WEIGHTS

    def outline(self, job: Job) -> Outline:
        return Outline.dense(job.width, self.n_units)

    def works(self, job: Job) -> list[Work]:
        if "masked" in self.weights and (job.recipe.features is not None or not job.layout):
            raise ValueError(f"weights={self.weights!r} masks images, not the output of features.")
        per_weight = 16 if self.weights in ("auto", "gaussian") else 56
        n_sampled = min(SAMPLE_ROWS, job.rows.n_rows)
        tilting = self._tilts(job) * (32 * job.width + 16 * n_sampled) * job.width
        what = f"Drawing {job.width:,} × {self.n_units:,} weights for the hidden units"
        job.engine.require(per_weight * job.width * self.n_units + tilting, what)
        return [] if _follows_filters(job) or "masked" in self.weights else scaling_works(job)

    def _tilts(self, job: Job) -> bool:
        is_first = job.depth == 0 or _follows_filters(job)
        is_wanted = self.weights == "auto" and job.recipe.standardize
        return is_first and is_wanted and job.width in _TILTED_WIDTHS

    def train(self, job: Job, data: TrainingData) -> Trained:
        if _follows_filters(job):  # a pass would convolve every image again
            train, sampled = rows_in_memory(data.sample), rows_in_memory(data.sample)
            data = replace(data, train=train, sampled=sampled)
        if self.weights in SHAPED_WEIGHTS:
            return Trained([self._shaped(job, data, data.sample)])
        if self._draws_for_tables(job) and is_table(job, data):
            return Trained([self._for_a_table(job, data)])
        scaling = input_scaling(job, data, job.width)
        layer = self._draw(job, data.dimension)
        if self._tilts(job) and isinstance(layer, Dense):
            rows = apply(scaling, data.sample.X)
            share = _TILT_OF_FEATURES if job.recipe.is_extracted else _TILT
            layer = replace(layer, weights=tilt(layer.weights, rows, data.sample.weights, share))
        return Trained([(*scaling, layer)])

    def _draws_for_tables(self, job: Job) -> bool:
        """Return whether the settings and the column count allow units designed for tables.

        Among many columns, as in an embedding, each says little, and tilted weights do better.
        """
        n_columns = len(job.encoding.features) if job.encoding else job.width
        is_usual = (self.weights, self.activation, self.weight_scale) == ("auto", "relu", "auto")
        return is_usual and n_columns < _TILTED_WIDTHS.start

    def _for_a_table(self, job: Job, data: TrainingData) -> Chain:
        scaling = input_scaling(job, data, None)
        rng = np.random.default_rng([job.seed, 0])
        rows = prepare(data.sample, scaling)
        groups = job.encoding.groups if job.encoding else []
        ends = apply(scaling, column_min_max(data)).astype(np.float64)
        columns = ColumnSample.of(rows, groups, ends)
        if data.targets is not None and data.targets.width <= _MOST_GUIDING_TARGETS:
            columns = columns.guided(rng, data.targets.matrix(columns.rows.y, np.dtype(np.float64)))
        units = columns.units(rng, self.n_units)
        arrays = (np.ascontiguousarray(each, job.dtype) for each in units.arrays().values())
        return *scaling, Ramps(*arrays)

    def _gain(self, automatic: float) -> float:
        return automatic if self.weight_scale == "auto" else float(self.weight_scale)

    def _shaped(self, job: Job, data: TrainingData, sample: Block) -> Chain:
        """Draw masked or row-difference units of equal variance (or norm, if unstandardised)."""
        layout = job.layout if "masked" in self.weights else None
        scaling = () if layout else input_scaling(job, data)  # pixels are all on one scale
        sample = replace(sample, X=apply(scaling, sample.X).astype(job.dtype))
        rng = np.random.default_rng([job.seed, job.depth])
        weights, bias = shaped_directions(rng, self.weights, sample, layout, self.n_units)
        if job.recipe.standardize:
            sizes = np.std(sample.X[:1000] @ weights, axis=0)
        else:
            sizes = np.linalg.norm(weights, axis=0)
        gain = self._gain(suited_gain(self.activation, data.dimension))
        factor = np.divide(gain, sizes, out=np.zeros_like(sizes), where=sizes > 0)
        return (*scaling, Dense(weights * factor, bias * factor, self.activation))

    def _draw(self, job: Job, dimension: int) -> Layer:
        """Draw a random dense or RBF layer, for input columns whose mean variance is 1."""
        n_inputs = job.width
        weight_rng, bias_rng = np.random.default_rng([job.seed, job.depth]).spawn(2)
        directions = WEIGHTS[self.weights](weight_rng, n_inputs, self.n_units)
        directions = np.ascontiguousarray(directions, job.dtype)
        widening = width_gain(self.n_units) if job.depth else 1
        gain = self._gain(suited_gain(self.activation, dimension) * widening)
        if self.activation == "rbf":
            gamma = gain**2 / (2 * n_inputs) * bias_rng.lognormal(sigma=0.5, size=self.n_units)
            return Radial(directions, gamma.astype(job.dtype))
        directions *= gain / n_inputs**0.5
        # In few dimensions, biases must cover the whole input range; in many, only its centre. An
        # upper layer counts as few, since lower layers leave only a few strong directions.
        is_upper = job.depth and not _follows_filters(job)
        narrowing = 1 if is_upper else np.clip(4 / dimension**0.5, 0.25, 1)
        bias = unit_offsets(bias_rng, self.activation, gain, self.n_units, narrowing)
        return Dense(directions, bias.astype(job.dtype), self.activation)


@dataclass(frozen=True)
class Identity(Trainer):
    """A trainer whose layer only casts to `dtype` (or the job's), for models with no units."""

    dtype: type | None = None

    def outline(self, job: Job) -> Outline:
        return Outline(job.width, 1)

    def works(self, job: Job) -> list[Work]:
        return []

    def train(self, job: Job, data: TrainingData) -> Trained:
        dtype = self.dtype or job.dtype
        return Trained([(Scale(np.zeros(job.width, dtype), np.ones(job.width, dtype)),)])
