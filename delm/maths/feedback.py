"""A dense network's gradient, with the backward weights of one's choice, and Adam."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from delm.maths.activations import ACTIVATIONS, clip
from delm.maths.devices import Array, Portable, cast, device_of, namespace, overwrite
from delm.maths.workspace import slices

_MOMENTUM, _SMOOTHING, _EPSILON = 0.9, 0.999, 1e-8
_CACHED_VALUES = 2**16


@dataclass(frozen=True)
class Net(Portable):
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
    backward: tuple[Array, ...]

    @property
    def size(self) -> int:
        return sum((n_in + 1) * n_out for n_in, n_out in pairwise(self.widths))

    def layers(self, flat: Array) -> list[Array]:
        """Views."""
        shapes = [(n_in + 1, n_out) for n_in, n_out in pairwise(self.widths)]
        edges = pairwise(accumulate((rows * columns for rows, columns in shapes), initial=0))
        reshape = namespace(flat).reshape
        return [reshape(flat[a:b], shape) for (a, b), shape in zip(edges, shapes, strict=True)]

    def errors(
        self, layers: list[Array], X: Array, T: Array, shares: Array
    ) -> tuple[Array, list[Array], list[Array]]:
        """The loss, with each row counted by its share; and each layer's input and error."""
        g, inputs, slopes = ACTIVATIONS[self.activation], [X], []
        for layer in layers[:-1]:
            Z = inputs[-1] @ layer[:-1, :]
            Z += layer[-1, :]
            before = cast(Z, Z.dtype, copy=True) if g.slope_needs_input else None
            g.apply(Z)
            inputs.append(Z)
            slopes.append(cast(Z, Z.dtype, copy=True) if before is None else before)
        losses, error = self._loss(inputs[-1] @ layers[-1][:-1, :] + layers[-1][-1, :], T)
        errors = [error * shares[:, None]]
        for depth in reversed(range(len(slopes))):
            back = (
                layers[depth + 1][:-1, :].T if self.feedback == "backprop" else self.backward[depth]
            )
            errors.insert(0, errors[-1 if self.feedback == "direct" else 0] @ back)
            g.backpropagate(errors[0], slopes[depth])
        return shares @ self.device.xp.sum(losses, axis=1), inputs, errors

    def gradient(
        self,
        layers: list[Array],
        X: Array,
        T: Array,
        shares: Array,
        out: list[Array],
    ) -> Array:
        """Fills `out`, and gives the loss."""
        loss, inputs, errors = self.errors(layers, X, T, shares)
        for rows, error, gradient in zip(inputs, errors, out, strict=True):
            overwrite(gradient[:-1, :], "matmul", rows.T, error)
            gradient[-1, :] = self.device.xp.sum(error, axis=0)
        return loss

    def _loss(self, Z: Array, T: Array) -> tuple[Array, Array]:
        xp = self.device.xp
        if self.task == "regression":
            return xp.square(Z - T) / 2, Z - T
        # The floor keeps subnormal numbers, on which BLAS crawls, out of the errors.
        if self.task == "multilabel":
            losses = xp.logaddexp(xp.zeros_like(Z), Z) - T * Z
            return losses, 1 / (1 + xp.exp(-clip(Z, -25, 25))) - T
        Z -= xp.max(Z, axis=1, keepdims=True)
        log_p = Z - xp.log(xp.sum(xp.exp(Z), axis=1, keepdims=True))
        return -T * log_p, xp.exp(clip(log_p, -25)) - T


def adam_step(state: Array, gradient: Array, n_steps: int, rate: float) -> None:
    """`state` has three rows: the parameters and Adam's two averages. `gradient` is destroyed."""
    rate *= (
        (1 - _SMOOTHING**n_steps) ** 0.5
        / (1 - _MOMENTUM**n_steps)
        * (1 - _MOMENTUM)
        / (1 - _SMOOTHING) ** 0.5
    )
    for block in slices(gradient.shape[0], device_of(gradient).block_size(_CACHED_VALUES)):
        x, mean, square, g = *(state[row, block] for row in range(3)), gradient[block]
        g += 1e-15  # so that the averages of a dead unit stop short of subnormal numbers
        mean *= _MOMENTUM
        mean += g
        square *= _SMOOTHING
        square += overwrite(g, "square")
        overwrite(g, "sqrt", square)
        g += _EPSILON
        overwrite(g, "divide", mean, g)
        g *= rate
        x -= g
