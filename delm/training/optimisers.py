"""The optimisers Adam, AdamW and Muon. Row 0 of an optimiser's state holds the parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from delm.layers import Dense, Lookup
from delm.maths.devices import HOST, Array, Portable, device_of, dtype_of, namespace, overwrite
from delm.maths.symmetric import dot, row_dots

_MOMENTUM, _EPSILON = 0.9, 1e-8
# Added to the gradient, so that a dead unit's moment estimates never become slow subnormal numbers.
_FLOOR = 1e-15
# Muon's quintic polynomial (Jordan et al., 2024), which quickly moves singular values to about 1.
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 3
# Scales a Muon step to the root mean square of a typical Adam step.
_MUON_SIZE = 0.2
_WARM_UP_SHARE, _SMOOTHING = 0.05, 0.99
_AVERAGED_SHARE, STEPS_PER_AVERAGE = 0.05, 5
MIN_SHRINK_FACTOR = 0.3  # the smallest factor by which one `ColumnShrinkage` step scales a column


def adam_constants(
    n_steps: Array, rate: Array, smoothing: float, shrinkage: Array = 1.0
) -> np.ndarray:
    """Return Adam's bias-corrected constants for step `n_steps`, or a row per step for arrays."""
    rate = rate * (1 - _MOMENTUM) / (1 - _MOMENTUM**n_steps)
    rate = rate / ((1 - smoothing) / (1 - smoothing**n_steps)) ** 0.5
    constants = np.broadcast_arrays(_MOMENTUM, smoothing, rate, shrinkage, _FLOOR, _EPSILON)
    return np.stack(constants, axis=-1)


def adam_step(state: Array, gradient: Array, constants: np.ndarray) -> None:
    """Take one AdamW step in place: apply decoupled weight decay, then Adam's update.

    The rows of `state` are the parameters, and the decaying sums of the gradient and its square.
    """
    x, mean, square = state[0, :], state[1, :], state[2, :]
    if isinstance(gradient, np.ndarray):
        from delm.maths.compiled import adam_sweep

        adam_sweep(x, mean, square, gradient, constants.astype(x.dtype))
        return
    momentum, smoothing, rate, shrinkage, floor, epsilon = constants.tolist()
    gradient = gradient + floor
    mean[...] = momentum * mean + gradient
    square[...] = smoothing * square + gradient * gradient
    x[...] = shrinkage * x - rate * mean / (namespace(x).sqrt(square) + epsilon)


def muon_size(shape: Sequence[int]) -> float:
    """Return Muon's step size for a weight matrix of this shape, at a learning rate of 1."""
    return float(_MUON_SIZE * max(shape) ** 0.5)


def orthogonalised(matrix: Array) -> Array:
    """Approximately orthogonalise a matrix: Newton-Schulz steps move singular values near 1."""
    is_tall, (linear, cubic, quintic) = matrix.shape[0] > matrix.shape[1], NEWTON_SCHULZ
    X = (matrix.T if is_tall else matrix) / (dot(matrix, matrix) ** 0.5 + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = X @ X.T
        polynomial = gram @ gram
        polynomial *= quintic
        polynomial += cubic * gram
        moved = polynomial @ X
        X *= linear
        X += moved
    return X.T if is_tall else X


@dataclass(frozen=True)
class Adam:
    """The Adam optimiser with a constant learning rate."""

    n_rows: ClassVar = 3  # of its state: the parameters and Adam's two moment estimates
    rate: float

    def step(self, state: Array, gradient: Array, n_steps: int) -> None:
        adam_step(state, gradient, adam_constants(n_steps, self.rate, 0.999))


@dataclass(frozen=True, eq=False)
class ColumnShrinkage:
    """A group lasso step that shrinks each input's first-layer weights, to remove noise columns.

    The less an input column affects the layer, the faster its weights decay. `variances` holds the
    variance of each input column, and `binned` the indices of those with piecewise-linear terms.
    """

    layer: Dense
    variances: np.ndarray
    binned: tuple[int, ...]
    strength: float

    def apply(self, parameters: Array, rate: float) -> None:
        device = device_of(parameters)
        there, here = (self.layer.at(each) for each in (parameters, HOST.put(parameters)))
        effects = row_dots(here.weights, here.weights) * self.variances
        if isinstance(here, Lookup):
            runs = np.split(here.table(), here.starts[1:-1])
            effects[list(self.binned)] += [run.var(axis=0).sum() for run in runs]
        sizes = np.sqrt(np.maximum(effects, 1e-12))
        factors = np.maximum(
            np.exp(-rate * self.strength * sizes.mean() / sizes), MIN_SHRINK_FACTOR
        )
        factors = factors.astype(dtype_of(parameters))[:, None]
        overwrite(there.weights, "multiply", there.weights, device.put(factors))
        if isinstance(there, Lookup):
            factors = np.repeat(factors[list(self.binned)], there.counts, axis=0)
            overwrite(there.rises, "multiply", there.rises, device.put(factors))


@dataclass(frozen=True, eq=False)
class Annealed(Portable):
    """AdamW, optionally with Muon, whose learning rate warms up and then decays to 0 at `n_steps`.

    The fourth row of its state is a moving average of the parameters, which is the trained result.

    Attributes
    ----------
    penalty
        The L2 regularisation in the objective, per unit of sample weight (unlike `decay`, AdamW's).
    matrices
        The offset and shape of each weight matrix that is updated by Muon instead of Adam.
    bounds
        Two rows, with the lower and upper bound that each parameter is clipped to after every step.
    """

    n_rows: ClassVar = 4
    rate: float
    n_steps: int
    decay: float = 0.0
    penalty: float = 0.0
    matrices: tuple[tuple[int, int, int], ...] = ()
    shrinkage: ColumnShrinkage | None = None
    bounds: Array = None

    @property
    def pull(self) -> float:
        """The fraction by which each update moves the moving average towards the parameters."""
        return min(1, STEPS_PER_AVERAGE / (_AVERAGED_SHARE * self.n_steps))

    def rate_at(self, n_steps: Array) -> Array:
        progress = n_steps / (self.n_steps + 1)
        rise, fall = progress / _WARM_UP_SHARE, (1 - progress) / (1 - _WARM_UP_SHARE)
        return self.rate * np.minimum(rise, fall)

    def adam_constants(self, n_steps: Array, is_moved: bool) -> np.ndarray:
        """Return Adam's constants at a step. Without `is_moved`, only weight decay applies."""
        rate = self.rate_at(n_steps)
        return adam_constants(n_steps, rate * is_moved, _SMOOTHING, 1 - rate * self.decay)

    def step(self, state: Array, gradient: Array, n_steps: int) -> None:
        rate, parameters, start = float(self.rate_at(n_steps)), state[0, :], 0
        moving, averaging = (self.adam_constants(n_steps, is_moved) for is_moved in (True, False))
        if self.penalty:
            gradient += self.penalty * parameters
        for place, *shape in self.matrices:
            before, matrix = slice(start, place), slice(place, place + shape[0] * shape[1])
            adam_step(state[:, before], gradient[before], moving)
            adam_step(state[:, matrix], gradient[matrix], averaging)
            weights, momentum = (
                namespace(state).reshape(state[i, matrix], (*shape,)) for i in (0, 1)
            )
            weights -= rate * muon_size(shape) * orthogonalised(momentum)
            start = matrix.stop
        rest = slice(start, gradient.shape[0])
        adam_step(state[:, rest], gradient[rest], moving)
        if self.bounds is not None:
            overwrite(parameters, "maximum", parameters, self.bounds[0, :])
            overwrite(parameters, "minimum", parameters, self.bounds[1, :])
        if n_steps % STEPS_PER_AVERAGE == 0:
            if self.shrinkage:
                self.shrinkage.apply(parameters, STEPS_PER_AVERAGE * rate)
            average = state[3, :]
            average += self.pull * (parameters - average)


Optimiser = Adam | Annealed


def first_state(optimiser: Optimiser, parameters: np.ndarray) -> np.ndarray:
    state = np.zeros((optimiser.n_rows, len(parameters)), parameters.dtype)
    state[0] = state[3:] = parameters
    return state


def trained_parameters(state: np.ndarray) -> np.ndarray:
    """Return a copy of the state's moving average of the parameters, or else of the parameters."""
    return np.array(state[3 if len(state) > 3 else 0])
