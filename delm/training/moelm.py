"""Training one MO-ELMAE: its starting point, its preconditioner and its result."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from delm.engine.dataset import Dataset
from delm.engine.passes import Engine
from delm.engine.plan import Cost, require_memory
from delm.layers import Dense
from delm.maths.devices import Array
from delm.maths.lbfgs import LBFGS
from delm.maths.moments import Moments
from delm.maths.objective import TERMS
from delm.maths.symmetric import Symmetric
from delm.training.descent import PATIENCE, Descent, History, LayerSettings, Progress
from delm.training.objective import Objective, as_layer
from delm.training.random_layer import orthonormal_layer
from delm.training.reductions import Measure, Scatter
from delm.training.survey import TrainingData

_LBFGS_MEMORY = 10
_WIDEST_WHITENING = 5000
_WHITENING_DAMPING = 0.3
_GAINS = {"sigmoid": 2.0, "relu": 2.0}


@dataclass(frozen=True)
class TrainedLayer:
    layer: Dense
    history: History
    n_rounds: int
    still_improving: bool


def check_layer_fits(
    engine: Engine, rows: Dataset, n_inputs: int, settings: LayerSettings, dtype: np.dtype
) -> None:
    n_units = settings.n_units
    encoder_bytes = (n_inputs + 1) * n_units * dtype.itemsize
    gram_bytes = Symmetric.nbytes(n_units)
    needed = (2 * _LBFGS_MEMORY + 14) * encoder_bytes + 4 * gram_bytes + 12 * n_units**2
    require_memory(
        needed + 24 * min(n_inputs, _WIDEST_WHITENING) ** 2,
        engine.driver.memory,
        f"Training a layer of {n_inputs:,} × {n_units:,} weights",
        "Use fewer units, or more memory.",
    )
    engine.plan(rows, Cost(max(gram_bytes, encoder_bytes), work_bytes=3 * encoder_bytes))


def train_layer(
    engine: Engine,
    data: TrainingData,
    settings: LayerSettings,
    dtype: np.dtype,
    previous: TrainedLayer | None = None,
) -> TrainedLayer:
    """Train on `data`, whose X is the layer's scaled input; from `previous`, if that is given."""
    rng = np.random.default_rng([settings.seed, settings.depth])
    random = orthonormal_layer(rng, data.train.width, settings.n_units, settings.activation, dtype)
    inputs = _InputShape(engine, data.train, dtype)
    encoder = _first_encoder(rng, random, inputs.rms_norm, settings)
    history: History = {name: [] for name in (*TERMS, "objective", "validation")}
    if previous is not None:
        encoder = np.vstack([previous.layer.weights, previous.layer.bias], dtype=dtype)
        history = {name: list(values) for name, values in previous.history.items()}

    objective = Objective(
        engine, data.train, data.targets, random, settings.weights, settings.has_bias
    )
    optimiser = LBFGS(_LBFGS_MEMORY, inputs.whitening(settings.has_bias))
    encoder = engine.driver_device.put(encoder)
    descent = Descent(objective, optimiser, data.held_out, settings, Progress(encoder, history))
    done = descent.run()

    losses = done.history["objective" if data.held_out is None else "validation"]
    still_improving = not done.is_finished and _is_falling(losses, settings.tol)
    layer = as_layer(done.best if descent.stops_early else done.encoder, settings.activation)
    return TrainedLayer(layer, done.history, done.n_rounds, still_improving)


def _is_falling(losses: list[float], tol: float) -> bool:
    """Whether the last loss is the lowest, at a pace that would not end the training."""
    before = losses[:-1]
    return not before or losses[-1] < (1 - tol / PATIENCE) * min(before)


def _first_encoder(
    rng: np.random.Generator, random: Dense, rms_norm: float, settings: LayerSettings
) -> np.ndarray:
    """Aᵀ, scaled so that the pre-activations spread by `weight_scale`."""
    scale = settings.weight_scale
    gain = _GAINS.get(settings.activation, 1.0) if scale == "auto" else float(scale)
    weights = random.weights * (gain * max(random.shape) ** 0.5 / rms_norm)
    bias = gain * rng.standard_normal(settings.n_units) / random.shape[0] ** 0.5
    if settings.depth and settings.activation in ("sigmoid", "relu"):
        bias -= 1  # start upper units mostly off, where they are selective
    return np.vstack([weights, bias * settings.has_bias], dtype=random.dtype)


class _InputShape:
    """What one pass tells of a layer's input: its size and, if not too wide, its covariance."""

    def __init__(self, engine: Engine, rows: Dataset, dtype: np.dtype) -> None:
        self._dtype, self._device = dtype, engine.driver_device
        self._moments: Moments | None = None
        if rows.width <= _WIDEST_WHITENING:
            self._moments = m = engine.reduce(rows, Scatter(rows.width), None)
            mean, variance = m.h_mean, m.hh.diagonal() / m.weight
        else:
            columns = engine.reduce(rows, Measure(rows.width), None)
            mean, variance = columns.mean, columns.variance
        self.deviation = float(np.sqrt(variance.mean()))
        self.rms_norm = float(np.sqrt(variance.sum() + mean @ mean)) or 1.0

    def whitening(self, has_bias: bool) -> Callable[[Array], Array] | None:
        """Multiplication by the damped inverse of E[xxᵀ], where x ends in the bias's one."""
        m = self._moments
        if m is None or not self.deviation:
            return None
        identity = np.eye(m.hh.size)
        covariance = m.hh.dense() / m.weight + _WHITENING_DAMPING * self.deviation**2 * identity
        if not has_bias:
            covariance += np.outer(m.h_mean, m.h_mean)
        # By blocks, because the whole matrix is near singular when the mean is large.
        centre = np.vstack([identity, -m.h_mean * has_bias])
        inverse = centre @ np.linalg.solve(covariance, centre.T)
        inverse[-1, -1] += has_bias
        return partial(operator.matmul, self._device.put(inverse.astype(self._dtype)))
