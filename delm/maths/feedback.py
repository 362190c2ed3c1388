"""A dense network's gradient, with the backward weights of one's choice, and Adam."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import expit, log_softmax

from delm.maths.activations import ACTIVATIONS

_MOMENTUM, _SMOOTHING, _EPSILON = 0.9, 0.999, 1e-8
_CACHED_VALUES = 2**16


@dataclass(frozen=True)
class Net:
    """A network whose parameters are one flat array. Each layer's last row is its bias.

    Attributes
    ----------
    task
        It picks the loss: cross-entropy of a softmax or of sigmoids, or half the squared error.
    feedback, backward
        "plain" sends each layer's error to the one below through `backward`, and "direct" sends
        the output's error to every layer. "backprop" uses the transposed weights instead.
    """

    widths: tuple[int, ...]
    activation: str
    task: str
    feedback: str
    backward: tuple[np.ndarray, ...]

    @property
    def size(self) -> int:
        return sum((n_in + 1) * n_out for n_in, n_out in pairwise(self.widths))

    def layers(self, flat: np.ndarray) -> list[np.ndarray]:
        """Views."""
        shapes = [(n_in + 1, n_out) for n_in, n_out in pairwise(self.widths)]
        parts = np.split(flat, np.cumsum([rows * columns for rows, columns in shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def errors(
        self, layers: list[np.ndarray], X: np.ndarray, T: np.ndarray, shares: np.ndarray
    ) -> tuple[float, list[np.ndarray], list[np.ndarray]]:
        """The loss, with each row counted by its share; and each layer's input and error."""
        g, inputs, slopes = ACTIVATIONS[self.activation], [X], []
        for layer in layers[:-1]:
            Z = inputs[-1] @ layer[:-1]
            Z += layer[-1]
            before = Z.copy() if g.slope_needs_input else None
            g.apply(Z)
            inputs.append(Z)
            slopes.append(Z.copy() if before is None else before)
        losses, error = self._loss(inputs[-1] @ layers[-1][:-1] + layers[-1][-1], T)
        errors = [error * shares[:, None]]
        for depth in reversed(range(len(slopes))):
            back = layers[depth + 1][:-1].T if self.feedback == "backprop" else self.backward[depth]
            errors.insert(0, errors[-1 if self.feedback == "direct" else 0] @ back)
            g.backpropagate(errors[0], slopes[depth])
        return float(shares @ losses.sum(axis=1)), inputs, errors

    def gradient(
        self,
        layers: list[np.ndarray],
        X: np.ndarray,
        T: np.ndarray,
        shares: np.ndarray,
        out: list[np.ndarray],
    ) -> float:
        """Fills `out`, and gives the loss."""
        loss, inputs, errors = self.errors(layers, X, T, shares)
        for rows, error, gradient in zip(inputs, errors, out, strict=True):
            np.matmul(rows.T, error, out=gradient[:-1])
            error.sum(axis=0, out=gradient[-1])
        return loss

    def _loss(self, Z: np.ndarray, T: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.task == "regression":
            return np.square(Z - T) / 2, Z - T
        # The floor keeps subnormal numbers, on which BLAS crawls, out of the errors.
        if self.task == "multilabel":
            return np.logaddexp(0, Z) - T * Z, expit(Z.clip(-25, 25)) - T
        log_p = log_softmax(Z, axis=1)
        return -T * log_p, np.exp(log_p.clip(min=-25)) - T


def adam_step(state: np.ndarray, gradient: np.ndarray, n_steps: int, rate: float) -> None:
    """`state` has three rows: the parameters and Adam's two averages. `gradient` is destroyed."""
    rate *= (
        (1 - _SMOOTHING**n_steps) ** 0.5
        / (1 - _MOMENTUM**n_steps)
        * (1 - _MOMENTUM)
        / (1 - _SMOOTHING) ** 0.5
    )
    for start in range(0, len(gradient), _CACHED_VALUES):
        x, mean, square = state[:, start : start + _CACHED_VALUES]
        g = gradient[start : start + _CACHED_VALUES]
        g += 1e-15  # so that the averages of a dead unit stop short of subnormal numbers
        mean *= _MOMENTUM
        mean += g
        square *= _SMOOTHING
        square += np.square(g, out=g)
        np.sqrt(square, out=g)
        g += _EPSILON
        np.divide(mean, g, out=g)
        g *= rate
        x -= g
