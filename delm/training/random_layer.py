"""Random hidden layers."""

from dataclasses import dataclass, replace

import numpy as np

from delm.engine.dataset import Block
from delm.engine.inputs import rows_in_memory
from delm.engine.passes import Engine
from delm.layers import Chain, Dense, Layer, Radial, apply
from delm.maths.images import Layout
from delm.maths.weights import WEIGHTS, orthonormal, tilt, unit_vector
from delm.training.scaling import input_scaling
from delm.training.shaping import SHAPED_WEIGHTS, shaped_directions
from delm.training.survey import TrainingData

_GAINS = {"sigmoid": 1.3, "tanh": 0.65, "sine": 0.8}
# Among many columns, most directions hold only noise, so "auto" leans towards the strong ones.
_TILTED_WIDTHS = range(128, 5001)
_TILT = 0.8


def rows_to_sample(weights: str, standardize: bool, width: int) -> int:
    """How many rows the survey must keep for a first layer with these settings."""
    is_tilted = weights == "auto" and standardize and width in _TILTED_WIDTHS
    return 4096 if is_tilted or weights in SHAPED_WEIGHTS else 0


def suited_gain(activation: str, dimension: int) -> float:
    """The spread of pre-activations that suits g. In few dimensions, only sharp units differ."""
    return _GAINS.get(activation, 1.0) * (1 + 2 / dimension)


def width_gain(n_units: int) -> float:
    """A further factor for the top of a stack: on its smoothed input, many units must be sharp."""
    return max(1, n_units / 1000) ** 0.15


def unit_offsets(
    rng: np.random.Generator, activation: str, gain: float, n_units: int, narrowing: float = 1
) -> np.ndarray:
    """Random biases for pre-activations that spread by `gain`."""
    offsets = rng.standard_normal(n_units)
    if activation == "sine":
        return np.pi / 2 + 2 * narrowing * offsets
    return gain * offsets * (narrowing if activation == "relu" else 1)


def orthonormal_layer(
    rng: np.random.Generator, n_inputs: int, n_units: int, activation: str, dtype: np.dtype
) -> Dense:
    """An auto-encoder's g(XA + b), with A orthonormal and b of unit norm."""
    A, b = orthonormal(rng, n_inputs, n_units), unit_vector(rng, n_units)
    return Dense(np.ascontiguousarray(A, dtype), b.astype(dtype), activation)


@dataclass(frozen=True)
class RandomTrainer:
    """Draws one layer of a stack. Only its scaling and any tilt depend on the data."""

    engine: Engine
    n_units: int
    depth: int
    seed: int
    activation: str
    weights: str
    weight_scale: float | str
    standardize: bool
    dtype: np.dtype
    layout: Layout | None = None
    follows_filters: bool = False

    def __call__(self, data: TrainingData) -> Chain:
        width, sample = data.train.width, data.sample
        if self.follows_filters and sample is not None:  # a pass would convolve every image again
            data = replace(data, train=rows_in_memory(sample))
        if self.weights in SHAPED_WEIGHTS and sample is not None:
            return self._shaped(data, sample)
        if not self.standardize:
            return (self._draw(width, data.dimension),)
        scaling = input_scaling(self.engine, data, self.depth, self.dtype, total_variance=width)
        layer = self._draw(width, data.dimension)
        is_first = self.depth == 0 or self.follows_filters
        if (
            is_first
            and rows_to_sample(self.weights, True, width)
            and sample
            and isinstance(layer, Dense)
        ):
            rows = apply(scaling, sample.X)
            layer = replace(layer, weights=tilt(layer.weights, rows, sample.weights, _TILT))
        return (*scaling, layer)

    def _shaped(self, data: TrainingData, sample: Block) -> Chain:
        """Each unit's pre-activation spreads alike; without `standardize`, its norm is alike."""
        has_units = self.standardize and self.layout is None  # pixels share theirs
        scaling = input_scaling(self.engine, data, 0, self.dtype) if has_units else ()
        sample = replace(sample, X=apply(scaling, sample.X).astype(self.dtype))
        rng = np.random.default_rng([self.seed, self.depth])
        weights, bias = shaped_directions(rng, self.weights, sample, self.layout, self.n_units)
        if self.standardize:
            sizes = np.std(sample.X[:1000] @ weights, axis=0)
        else:
            sizes = np.linalg.norm(weights, axis=0)
        gain = (
            suited_gain(self.activation, data.dimension)
            if self.weight_scale == "auto"
            else self.weight_scale
        )
        factor = np.divide(float(gain), sizes, out=np.zeros_like(sizes), where=sizes > 0)
        return (*scaling, Dense(weights * factor, bias * factor, self.activation))

    def _draw(self, n_inputs: int, dimension: int) -> Layer:
        """A layer for inputs whose columns have a mean variance of one."""
        weight_rng, bias_rng = np.random.default_rng([self.seed, self.depth]).spawn(2)
        directions = WEIGHTS[self.weights](weight_rng, n_inputs, self.n_units)
        directions = np.ascontiguousarray(directions, self.dtype)
        gain = suited_gain(self.activation, dimension) * (
            width_gain(self.n_units) if self.depth else 1
        )
        gain = gain if self.weight_scale == "auto" else float(self.weight_scale)
        if self.activation == "rbf":
            gamma = gain**2 / (2 * n_inputs) * bias_rng.lognormal(sigma=0.5, size=self.n_units)
            return Radial(directions, gamma.astype(self.dtype))
        directions *= gain / n_inputs**0.5
        # In few dimensions, units must bend all over the range; in many, near the centre. Lower
        # layers leave only a few strong directions.
        narrowing = (
            1 if self.depth and not self.follows_filters else np.clip(4 / dimension**0.5, 0.25, 1)
        )
        bias = unit_offsets(bias_rng, self.activation, gain, self.n_units, narrowing)
        return Dense(directions, bias.astype(self.dtype), self.activation)
