"""Taking some minibatch steps on some rows, and the reduction that does so on the workers."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from delm.data.dataset import Block
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.maths.devices import HOST, Array, Portable, cast, dtype_of, namespace
from delm.maths.workspace import slices
from delm.training.fused import fused_steps, is_fusable
from delm.training.optimisers import Optimiser
from delm.training.perceptron import Differentiator

# Noise is drawn for this many minibatches. Each takes a run of it, at a stride that is prime.
_NOISY_BATCHES, _NOISE_STRIDE = 8, 7919
_RUN_VALUES = 2**20


class Differentiable(Protocol):
    @property
    def flops(self) -> int:
        """The arithmetic of one row's way forwards and back."""

    @property
    def row_values(self) -> int:
        """The activations that one row has."""

    def differentiator(self, parameters: Array, gradient: Array) -> Differentiator:
        """Give the function that fills `gradient`, for whatever `parameters` then hold."""


class TargetCoding(Protocol):
    @property
    def width(self) -> int:
        """The columns of T."""

    def matrix(self, y: Array, dtype: np.dtype) -> Array:
        """Give the targets T that a block's y stands for."""


def take_steps(
    model: Differentiable,
    optimiser: Optimiser,
    state: Array,
    n_taken: int,
    batches: Iterable[tuple[Array, Array, Array]],
) -> list[float]:
    """Move `state` by a step for each batch of (X, T, shares), and give each one's loss."""
    xp, losses = namespace(state), []
    gradient = xp.empty_like(state[0, :])
    differentiate = model.differentiator(state[0, :], gradient)
    with np.errstate(over="ignore", invalid="ignore"):  # the caller sees it in the losses
        for n_steps, batch in enumerate(batches, n_taken + 1):
            losses.append(differentiate(*batch))
            optimiser.step(state, gradient, n_steps)
    # Read once, since asking a GPU for a number waits for all that it has been given.
    return [float(loss) for loss in HOST.put(xp.stack(losses))]


@dataclass
class Replica(Portable):
    """An optimiser's `state`, after `n_batches` whose losses add up to `loss`."""

    state: Array
    n_batches: int = 0
    loss: float = 0.0

    def merge(self, other: Self) -> None:
        """Become the average of the two."""
        if other.n_batches:
            self.n_batches, self.loss = self.n_batches + other.n_batches, self.loss + other.loss
            with np.errstate(over="ignore", invalid="ignore"):
                self.state += other.n_batches / self.n_batches * (other.state - self.state)


@dataclass(frozen=True, eq=False)
class Steps(Reduction[Replica], Portable):
    """Each lane is a replica, which takes a step on each of its minibatches.

    Attributes
    ----------
    noise
        The spread of the Gaussian noise that is added to each column of X.
    origin, n_taken
        The optimiser's state that every replica begins from, and the steps that led there.
    """

    model: Differentiable
    optimiser: Optimiser
    targets: TargetCoding | None
    batch_rows: int
    seed: tuple[int, ...]
    noise: Array = None
    origin: Array = None
    n_taken: int = 0

    def cost(self, width: int, itemsize: int) -> Cost:
        n_bytes = self.origin.nbytes
        n_values = 4 * self.model.row_values + _NOISY_BATCHES * width
        work_bytes = 2 * n_bytes + self.batch_rows * n_values * self.origin.itemsize
        return Cost(n_bytes, work_bytes, row_flops=2 * self.model.flops)

    def start(self) -> Replica:
        return Replica(cast(self.origin, self.origin.dtype, copy=True))

    def fold(self, state: Replica, block: Block) -> None:
        dtype, size = dtype_of(self.origin), self.batch_rows
        shares = block.weights_or_ones()
        shares = cast(shares * (len(block) / size / self.device.xp.sum(shares)), dtype)
        # T may be far wider than y, so it is made for one run of batches at a time.
        n_outputs = self.targets.width if self.targets else 1
        for run in slices(len(block), size * max(16, _RUN_VALUES // (size * n_outputs))):
            rows = block[run]
            T = None if self.targets is None else self.targets.matrix(rows.y, dtype)
            losses = self._steps_on(state, cast(rows.X, dtype), T, shares[run])
            state.n_batches += len(losses)
            state.loss += sum(losses)

    def _steps_on(self, replica: Replica, X: Array, T: Array, shares: Array) -> list[float]:
        n_taken, size = self.n_taken + replica.n_batches, self.batch_rows
        batches = slices(X.shape[0], size)
        steps = np.arange(n_taken + 1, n_taken + 1 + len(batches))
        offsets = steps * _NOISE_STRIDE % ((_NOISY_BATCHES - 1) * size + 1)
        noise = None if self.noise is None else self._noise_rows
        model: Any = self.model
        optimiser: Any = self.optimiser
        if is_fusable(model, optimiser, state := replica.state):
            rows = X, T, shares
            return fused_steps(model, optimiser, state, n_taken, rows, size, noise, offsets)

        def batch(rows: slice, offset: int) -> tuple[Array, Array, Array]:
            inputs = X[rows, :]
            if noise is not None:
                inputs = inputs + noise[offset : offset + inputs.shape[0], :]
            return inputs, None if T is None else T[rows, :], shares[rows]

        return take_steps(model, optimiser, state, n_taken, map(batch, batches, offsets.tolist()))

    @cached_property
    def _noise_rows(self) -> Array:
        rng, spreads = np.random.default_rng([*self.seed, 4, self.n_taken]), HOST.put(self.noise)
        drawn = rng.standard_normal((_NOISY_BATCHES * self.batch_rows, len(spreads)), np.float32)
        return self.device.put(np.multiply(drawn, spreads, dtype=dtype_of(self.origin)))
