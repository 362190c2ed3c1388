"""Annealed minibatch steps on well-mixed rows in memory, as rounds of the training loop."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from delm.data.dataset import Block, prepare
from delm.layers import Chain
from delm.maths.devices import Array, Device, cast, dtype_of
from delm.maths.workspace import slices
from delm.training.loop import Method, Note, Progress
from delm.training.optimisers import STEPS_PER_AVERAGE, Annealed, first_state
from delm.training.steps import Differentiable, take_steps

N_ROUNDS = 8
# Rows are gathered, and progress is noted, for this many steps at a time.
_WINDOW_STEPS = 20
_NOISE_STRIDE = 7919  # a prime, so that no two windows take the same run


def whole_rounds(n_steps: float) -> int:
    """Round a number of steps so that each round ends on an average."""
    unit = N_ROUNDS * STEPS_PER_AVERAGE
    return unit * max(1, round(n_steps / unit))


@dataclass
class Minibatches(Method):
    """Steps on a `sample`, in which a row comes up about as often as its weight says.

    Attributes
    ----------
    inputs, matrix
        From the sample's X and y to those of the model.
    judge
        Gives the held-out loss of some parameters.
    noise
        The spread of the Gaussian noise that is added to each column of the model's X.
    """

    model: Differentiable
    optimiser: Annealed
    device: Device
    sample: Block
    inputs: Chain
    matrix: Callable[[Array, np.dtype], Array]
    judge: Callable[[Array], float]
    batch_rows: int
    seed: list[int]
    noise: Any = None
    _epoch: tuple[int, Any] = field(default=(-1, None), init=False)
    _noise_rows: Array = field(default=None, init=False)

    def start(self, parameters: np.ndarray) -> Progress:
        state = {"state": first_state(self.optimiser, parameters), "n_steps": 0, "losses": []}
        return self.resumed(Progress(parameters, state))

    def resumed(self, now: Progress) -> Progress:
        return Progress(**self.device.put(vars(now)))

    def round(self, now: Progress, note: Note) -> tuple[Progress, dict[str, Any]]:
        last = self.optimiser.n_steps * (now.n_rounds + 1) // N_ROUNDS
        while (n_taken := now.state["n_steps"]) < last:
            n_steps = min(last, n_taken + _WINDOW_STEPS)
            # A copy, since a checkpoint may still hold the last one.
            state = cast(now.state["state"], now.state["state"].dtype, copy=True)
            batches = self._batches(n_taken, n_steps, dtype_of(state))
            losses = take_steps(self.model, self.optimiser, state, n_taken, batches)
            losses = now.state["losses"] + losses
            now = replace(now, state={"state": state, "n_steps": n_steps, "losses": losses})
            note(now)
        average = cast(now.state["state"][3, :], now.state["state"].dtype, copy=True)
        figures = {"loss": float(np.mean(now.state["losses"])), "validation": self.judge(average)}
        return replace(now, parameters=average, state=now.state | {"losses": []}), figures

    def _batches(self, start: int, stop: int, dtype: np.dtype) -> list[tuple[Array, Array, Array]]:
        size = self.batch_rows
        rows = prepare(self.sample[self._order(start * size, stop * size)], self.inputs)
        rows = rows.on(self.device)
        X, shares = cast(rows.X, dtype), self.device.ones(size, dtype) / size
        T = None if rows.y is None else self.matrix(rows.y, dtype)
        if self.noise is not None:
            X = X + self._noise(start, X)
        return [(X[b, :], T if T is None else T[b, :], shares) for b in slices(len(rows), size)]

    def _order(self, start: int, stop: int) -> np.ndarray:
        """Give a run of the endless stream of shuffled epochs."""
        n_rows, runs = len(self.sample), []
        for epoch in range(start // n_rows, (stop - 1) // n_rows + 1):
            if epoch != self._epoch[0]:
                rng = np.random.default_rng([*self.seed, 3, epoch])
                totals = np.cumsum(self.sample.weights_or_ones())
                marks = (np.arange(n_rows) + rng.random()) * (totals[-1] / n_rows)
                self._epoch = epoch, rng.permutation(totals[:-1].searchsorted(marks))
            runs.append(self._epoch[1][max(0, start - epoch * n_rows) : stop - epoch * n_rows])
        return np.concatenate(runs)

    def _noise(self, n_steps: int, X: Array) -> Array:
        """Give a run of noise that was drawn once. Drawing it anew would take longer."""
        n_rows = _WINDOW_STEPS * self.batch_rows
        if self._noise_rows is None:
            rng = np.random.default_rng([*self.seed, 4])
            drawn = rng.standard_normal((2 * n_rows + 1, X.shape[1]), np.float32) * self.noise
            self._noise_rows = self.device.put(drawn.astype(dtype_of(X)))
        offset = n_steps * _NOISE_STRIDE % (n_rows + 1)
        return self._noise_rows[offset : offset + X.shape[0], :]
