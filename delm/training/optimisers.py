"""Rules that turn a minibatch's gradient into a step. A state's first row is the parameters."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from delm.layers import Dense, Lookup
from delm.maths.devices import HOST, Array, Portable, device_of, dtype_of, namespace, overwrite
from delm.maths.symmetric import dot, row_dots

_MOMENTUM, _EPSILON = 0.9, 1e-8
# Added to the gradient, so that the averages of a dead unit stop short of subnormal numbers.
_FLOOR = 1e-15
# The quintic of Jordan et al. (2024), which takes singular values quickly to about 1.
_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 3
# An orthogonal step then has the root mean square that Adam's usually has.
_MUON_SIZE = 0.2
_WARM_UP_SHARE, _SMOOTHING = 0.05, 0.99
_AVERAGED_SHARE, STEPS_PER_AVERAGE = 0.05, 5
_LEAST_FACTOR = 0.3


def adam_step(
    state: Array, gradient: Array, n_steps: int, rate: float, smoothing: float, decay: float = 0
) -> None:
    """Take a step of Adam, with decoupled weight `decay`.

    The rows of `state` are the parameters, and the decaying sums of the gradient and its square.
    """
    shrinkage = 1 - rate * decay
    rate *= (1 - _MOMENTUM) / (1 - _MOMENTUM**n_steps)
    rate /= ((1 - smoothing) / (1 - smoothing**n_steps)) ** 0.5
    x, mean, square = state[0, :], state[1, :], state[2, :]
    if isinstance(gradient, np.ndarray):
        from delm.maths.compiled import adam_sweep

        constants = np.array([_MOMENTUM, smoothing, rate, shrinkage, _FLOOR, _EPSILON], x.dtype)
        adam_sweep(x, mean, square, gradient, constants)
        return
    gradient = gradient + _FLOOR
    mean[...] = _MOMENTUM * mean + gradient
    square[...] = smoothing * square + gradient * gradient
    x[...] = shrinkage * x - rate * mean / (namespace(x).sqrt(square) + _EPSILON)


def orthogonalised(matrix: Array) -> Array:
    """Bring a matrix's singular values near to 1, by Newton-Schulz steps."""
    is_tall, (linear, cubic, quintic) = matrix.shape[0] > matrix.shape[1], _NEWTON_SCHULZ
    X = (matrix.T if is_tall else matrix) / (dot(matrix, matrix) ** 0.5 + 1e-12)
    for _ in range(_NEWTON_SCHULZ_STEPS):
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
    """Adam at a constant rate."""

    n_rows: ClassVar = 3  # of its state
    rate: float

    def step(self, state: Array, gradient: Array, n_steps: int) -> None:
        adam_step(state, gradient, n_steps, self.rate, 0.999)


@dataclass(frozen=True, eq=False)
class ColumnShrinkage:
    """Decays each column's weights in the first layer, the faster the less that column matters.

    It is the proximal step of a group lasso, so that columns of noise fade away.

    Attributes
    ----------
    variances, binned
        Those of the layer's plain inputs, and which of them it also looks up.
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
            from delm.maths.compiled import table_variances

            effects[list(self.binned)] += table_variances(here.starts, here.table())
        sizes = np.sqrt(np.maximum(effects, 1e-12))
        factors = np.maximum(np.exp(-rate * self.strength * sizes.mean() / sizes), _LEAST_FACTOR)
        factors = factors.astype(dtype_of(parameters))[:, None]
        overwrite(there.weights, "multiply", there.weights, device.put(factors))
        if isinstance(there, Lookup):
            factors = np.repeat(factors[list(self.binned)], there.counts, axis=0)
            overwrite(there.rises, "multiply", there.rises, device.put(factors))


@dataclass(frozen=True, eq=False)
class Annealed(Portable):
    """AdamW whose rate rises briefly and then falls to zero at `n_steps`.

    The fourth row of its state is a moving average of the parameters, which is the result.

    Attributes
    ----------
    penalty
        The objective's own on the parameters, for each unit of the rows' weight.
    matrices
        The place and shape of each that Muon moves instead, by its orthogonalised momentum.
    """

    n_rows: ClassVar = 4
    rate: float
    n_steps: int
    decay: float = 0.0
    penalty: float = 0.0
    matrices: tuple[tuple[int, int, int], ...] = ()
    shrinkage: ColumnShrinkage | None = None

    def step(self, state: Array, gradient: Array, n_steps: int) -> None:
        progress, parameters, start = n_steps / (self.n_steps + 1), state[0, :], 0
        rate = self.rate * min(progress / _WARM_UP_SHARE, (1 - progress) / (1 - _WARM_UP_SHARE))
        if self.penalty:
            gradient += self.penalty * parameters

        def adam(part: slice, rate: float) -> None:
            adam_step(state[:, part], gradient[part], n_steps, rate, _SMOOTHING, self.decay)

        for place, *shape in self.matrices:
            adam(slice(start, place), rate)
            adam(part := slice(place, start := place + shape[0] * shape[1]), 0.0)
            weights, momentum = (
                namespace(state).reshape(state[i, part], (*shape,)) for i in (0, 1)
            )
            weights *= 1 - rate * self.decay
            weights -= rate * _MUON_SIZE * max(shape) ** 0.5 * orthogonalised(momentum)
        adam(slice(start, gradient.shape[0]), rate)
        if n_steps % STEPS_PER_AVERAGE == 0:
            if self.shrinkage:
                self.shrinkage.apply(parameters, STEPS_PER_AVERAGE * rate)
            pull, average = STEPS_PER_AVERAGE / (_AVERAGED_SHARE * self.n_steps), state[3, :]
            average += min(1, pull) * (parameters - average)


Optimiser = Adam | Annealed


def first_state(optimiser: Optimiser, parameters: np.ndarray) -> np.ndarray:
    state = np.zeros((optimiser.n_rows, len(parameters)), parameters.dtype)
    state[0] = state[3:] = parameters
    return state
