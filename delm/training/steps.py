"""Taking minibatch optimiser steps on a block of rows, as a reduction that workers can run."""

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

# Noise is drawn once for this many minibatches. Each step uses a slice, moved by a prime stride.
_NOISY_BATCHES, _NOISE_STRIDE = 8, 7919
_RUN_VALUES = 2**20


class Differentiable(Protocol):
    @property
    def flops(self) -> int:
        """The floating-point operations of the forward and backward pass for one row."""

    @property
    def row_values(self) -> int:
        """The number of input values and activations that are stored for one row."""

    def differentiator(self, parameters: Array, gradient: Array) -> Differentiator:
        """Return a function of a batch that fills `gradient` at the current `parameters`."""


class TargetCoding(Protocol):
    @property
    def width(self) -> int:
        """The number of columns in the target matrix."""

    def matrix(self, y: Array, dtype: np.dtype) -> Array:
        """Encode `y` as the target matrix that the loss takes, such as one-hot labels."""


def take_steps(
    model: Differentiable,
    optimiser: Optimiser,
    state: Array,
    n_taken: int,
    batches: Iterable[tuple[Array, Array, Array]],
) -> list[float]:
    """Update `state` by one step per batch of (inputs, targets, weights). Return the losses."""
    xp, losses = namespace(state), []
    gradient = xp.empty_like(state[0, :])
    differentiate = model.differentiator(state[0, :], gradient)
    with np.errstate(over="ignore", invalid="ignore"):  # divergence shows in the losses
        for n_steps, batch in enumerate(batches, n_taken + 1):
            losses.append(differentiate(*batch))
            optimiser.step(state, gradient, n_steps)
    # Read the losses only once, since each read from a GPU waits for all its queued work.
    return [float(loss) for loss in HOST.put(xp.stack(losses))]


@dataclass
class Replica(Portable):
    """One copy of a network in training: its optimiser state, batch count and summed loss."""

    state: Array
    n_batches: int = 0
    loss: float = 0.0

    def merge(self, other: Self) -> None:
        """Average `other` into this replica in place, weighting each by its batch count."""
        if other.n_batches:
            self.n_batches, self.loss = self.n_batches + other.n_batches, self.loss + other.loss
            with np.errstate(over="ignore", invalid="ignore"):
                self.state += other.n_batches / self.n_batches * (other.state - self.state)


@dataclass(frozen=True, eq=False)
class Steps(Reduction[Replica], Portable):
    """A reduction that trains a copy of a model on each row range, and averages the copies."""

    model: Differentiable
    optimiser: Optimiser
    targets: TargetCoding | None
    batch_rows: int
    seed: tuple[int, ...]
    noise: Array = None  # the standard deviation of the Gaussian noise added to each column of X
    origin: Array = None  # the optimiser state that every copy starts from
    n_taken: int = 0  # the number of steps that led to `origin`
    n_threads: int = 1  # that may share each step of the compiled kernel

    def cost(self, width: int, itemsize: int) -> Cost:
        n_bytes = self.origin.nbytes
        n_values = 4 * self.model.row_values + _NOISY_BATCHES * width
        work_bytes = 2 * n_bytes + self.batch_rows * n_values * self.origin.itemsize
        return Cost(n_bytes, work_bytes, row_flops=2 * self.model.flops)

    def start(self) -> Replica:
        return Replica(cast(self.origin, self.origin.dtype, copy=True))

    def accumulate(self, state: Replica, block: Block) -> None:
        dtype, size = dtype_of(self.origin), self.batch_rows
        shares = block.weights_or_ones()
        shares = cast(shares * (len(block) / size / self.device.xp.sum(shares)), dtype)
        # The target matrix may be far wider than y, so build it for a few batches at a time.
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
        state = replica.state
        if is_fusable(model, optimiser, state):
            rows, n_threads = (X, T, shares), self.n_threads
            return fused_steps(
                model, optimiser, state, n_taken, rows, size, noise, offsets, n_threads
            )

        def batch(rows: slice, offset: int) -> tuple[Array, Array, Array]:
            inputs = X[rows, :]
            if noise is not None:
                inputs = inputs + noise[offset : offset + inputs.shape[0], :]
            return inputs, None if T is None else T[rows, :], shares[rows]

        return take_steps(model, optimiser, state, n_taken, map(batch, batches, offsets.tolist()))

    @cached_property
    def _noise_rows(self) -> Array:
        rng, stds = np.random.default_rng([*self.seed, 4, self.n_taken]), HOST.put(self.noise)
        drawn = rng.standard_normal((_NOISY_BATCHES * self.batch_rows, len(stds)), np.float32)
        return self.device.put(np.multiply(drawn, stds, dtype=dtype_of(self.origin)))
