"""The reservoir layer of an echo state network, which runs a batch of sequences at once."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from delm.layers.base import NumPyLayer

OUTPUTS = ("states", "last", "mean", "path")
_PATH_DEGREE = 3


@dataclass(frozen=True, eq=False)
class Recurrent(NumPyLayer):
    """A fixed recurrent layer (a reservoir) of leaky tanh units.

    The state becomes (1 − leak)·x + leak·tanh(x·weights + u·input_weights + bias) at each step,
    where u = (input − shift)·factor. A row is one flattened sequence of any length. Each step holds
    its channels and then a 1, or all zeros if it is padding.

    Attributes
    ----------
    output
        "states" gives a sequence of `n_steps` in the same form, with zeros during the washout too.
        "last" and "mean" give one state. "path" resamples a polynomial fit of the sequence at
        `n_points`, and gives the state and the input at each point.
    """

    kind = "recurrent"
    schema: ClassVar = {
        "leak": None,
        "washout": None,
        "output": None,
        "n_points": None,
        "n_steps": None,
        "weights": "uu",
        "input_weights": "cu",
        "bias": "u",
        "start": "u",
        "shift": "c",
        "factor": "c",
    }
    weights: np.ndarray
    input_weights: np.ndarray
    bias: np.ndarray
    start: np.ndarray
    shift: np.ndarray
    factor: np.ndarray
    leak: float
    washout: int
    output: str
    n_points: int
    n_steps: int

    def __post_init__(self) -> None:
        if self.output not in OUTPUTS:
            raise ValueError(f"Unknown output {self.output!r}.")

    @property
    def shape(self) -> tuple[int, int]:
        n_channels, n_units = self.input_weights.shape
        widths = {
            "states": self.n_steps * (n_units + 1),
            "path": self.n_points * (n_units + n_channels),
        }
        return self.n_steps * (n_channels + 1), int(widths.get(self.output) or n_units)

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    @property
    def flops(self) -> int:
        return (self.n_points if self.output == "path" else self.n_steps) * super().flops

    def __call__(self, X: np.ndarray) -> np.ndarray:
        steps = X.reshape(len(X), X.shape[1] // (len(self.shift) + 1), len(self.shift) + 1)
        lengths = np.count_nonzero(steps[:, :, -1], axis=1)
        inputs = ((steps[:, :, :-1] - self.shift) * self.factor).astype(self.dtype, copy=False)
        if self.output == "path":
            inputs = _resampled(inputs, lengths, self.n_points)
            states = self._run(inputs, np.full(len(X), self.n_points), 0, "states")[:, :, :-1]
            return np.concatenate([states, inputs], axis=2).reshape(len(X), self.shape[1])
        if self.output != "states" and (lengths <= self.washout).any():
            raise ValueError(
                f"All {lengths.min()} steps of a sequence are in the washout. Lower washout."
            )
        return self._run(inputs, lengths, self.washout, self.output).reshape(len(X), self.shape[1])

    def _run(
        self, inputs: np.ndarray, lengths: np.ndarray, washout: int, output: str
    ) -> np.ndarray:
        # Sort longest first, so that the unfinished sequences are always the leading rows.
        order = np.argsort(-lengths, kind="stable")
        n_units = len(self.bias)
        x = np.tile(self.start, (len(inputs), 1))
        shape = (*inputs.shape[:2], n_units + 1) if output == "states" else x.shape
        result = np.zeros(shape, self.dtype)
        for t in range(lengths.max(initial=0)):
            rows = order[: np.count_nonzero(lengths > t)]
            state = x[: len(rows)]
            drive = state @ self.weights
            drive += np.dot(inputs[rows, t], self.input_weights)
            drive += self.bias
            np.tanh(drive, out=drive)
            state[:] = drive if self.leak == 1 else state + self.leak * (drive - state)
            if t >= washout and output == "states":
                result[rows, t, :-1], result[rows, t, -1] = state, 1
            elif t >= washout and output == "mean":
                result[rows] += state
        if output == "last":
            result[order] = x
        elif output == "mean":
            result /= (lengths - washout)[:, None]
        return result


def _resampled(inputs: np.ndarray, lengths: np.ndarray, n_points: int) -> np.ndarray:
    points = np.empty((len(inputs), n_points, inputs.shape[2]), inputs.dtype)
    for length in np.unique(lengths):
        # Beyond a degree of 2√length, a fit to evenly spaced points swings wildly at its ends.
        degree = min(max(_PATH_DEGREE, n_points - 1), length - 1, int(2 * length**0.5))
        known, wanted = (
            np.polynomial.legendre.legvander(np.linspace(-1, 1, n), degree)
            for n in (length, n_points)
        )
        rows = lengths == length
        points[rows] = wanted @ np.linalg.pinv(known) @ inputs[rows, :length]
    return points
