"""A network's gradient, with the backward weights of one's choice, and Adam."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from delm.maths.activations import ACTIVATIONS, clip
from delm.maths.devices import Array, Portable, cast, device_of, namespace, overwrite
from delm.maths.stages import Stage
from delm.maths.workspace import product, slices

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
        the output's error to every layer. "backprop" uses the transposed weights instead, and
        "sign" their signs.
    stages
        The convolutional layers, which come first. `widths` begins with that of their output.
    """

    widths: tuple[int, ...]
    activation: str
    task: str
    feedback: str
    backward: tuple[Array, ...]
    stages: tuple[Stage, ...] = ()

    @property
    def shapes(self) -> list[tuple[int, int]]:
        dense = [(n_in + 1, n_out) for n_in, n_out in pairwise(self.widths)]
        return [stage.shape for stage in self.stages] + dense

    @property
    def size(self) -> int:
        return sum(rows * columns for rows, columns in self.shapes)

    @property
    def flops(self) -> int:
        """The arithmetic of one row's way forwards and back."""
        return 6 * self.size + sum(
            prod(s.maps) * (6 * prod(s.shape) + 600 * s.n_filters) for s in self.stages
        )

    @property
    def row_values(self) -> int:
        """The activations that one row has."""
        return sum(self.widths) + sum(prod(s.maps) * s.n_filters for s in self.stages)

    def layers(self, flat: Array) -> list[Array]:
        """Give each layer as a view of the parameters."""
        shapes = self.shapes
        edges = pairwise(accumulate((rows * columns for rows, columns in shapes), initial=0))
        reshape = namespace(flat).reshape
        return [reshape(flat[a:b], shape) for (a, b), shape in zip(edges, shapes, strict=True)]

    def errors(
        self, layers: list[Array], X: Array, T: Array, shares: Array
    ) -> Iterator[tuple[Array, Array, Array]]:
        """From the top down, yield the loss, and a layer's input and error. Rows count by shares.

        An input is valid only until the next is asked for.
        """
        g, inputs, slopes = ACTIVATIONS[self.activation], [X], []
        stages, winners = self.stages, {}
        for depth, layer in enumerate(layers[:-1]):
            if depth < len(stages):
                Z, winners[depth] = stages[depth].forward(inputs[-1], layer, f"layer {depth}")
            else:
                Z = product(f"layer {depth}", inputs[-1], layer[:-1, :])
                Z += layer[-1, :]
            slopes.append(cast(Z, Z.dtype, copy=True) if g.slope_needs_input else Z)
            g.apply(Z)
            inputs.append(Z)
        losses, error = self._loss(inputs[-1] @ layers[-1][:-1, :] + layers[-1][-1, :], T)
        loss = shares @ self.device.xp.sum(losses, axis=1)
        error = top = error * shares[:, None]
        for depth in reversed(range(len(slopes))):
            yield loss, inputs[depth + 1], error
            back = self._backward(layers[depth + 1], depth)
            if self.feedback == "direct" or depth + 1 >= len(stages):
                error = product(f"error {depth}", top if self.feedback == "direct" else error, back)
            else:
                error = stages[depth + 1].sent_back(error, back, f"error {depth}")
            g.backpropagate(error, slopes[depth])
            if depth < len(stages):
                error = stages[depth].unpooled(error, winners[depth], f"maps {depth}")
        yield loss, X, error

    def _backward(self, above: Array, depth: int) -> Array:
        if self.feedback == "sign":
            return (self.device.xp.sign(above[:-1, :]) * above.shape[0] ** -0.5).T
        return above[:-1, :].T if self.feedback == "backprop" else self.backward[depth]

    def gradient(
        self, layers: list[Array], X: Array, T: Array, shares: Array, out: list[Array]
    ) -> Array:
        """Fill `out` with each layer's gradient, and give the loss."""
        ones = self.device.xp.ones_like(shares)
        errors = self.errors(layers, X, T, shares)
        for depth, gradient in reversed(list(enumerate(out))):
            loss, rows, error = next(errors)
            if depth < len(self.stages):
                self.stages[depth].gradient(rows, error, gradient)
                continue
            overwrite(gradient[:-1, :], "matmul", rows.T, error)
            gradient[-1, :] = ones @ error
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


def draw_net(
    rng: np.random.Generator,
    widths: tuple[int, ...],
    activation: str,
    task: str,
    feedback: str,
    gain: float,
    dtype: np.dtype,
    stages: tuple[Stage, ...] = (),
) -> tuple[Net, np.ndarray]:
    """Draw a network and Adam's state. The output weights start at zero, free to align at once."""
    forward_rng, backward_rng = rng.spawn(2)
    net = Net(widths, activation, task, feedback, (), stages)
    shapes = [(above, rows - 1) for rows, above in net.shapes[1:]]
    if feedback == "direct":
        outputs = [stage.output.size for stage in stages] + list(widths[1:-1])
        shapes = [(widths[-1], width) for width in outputs]
    backward = (
        (backward_rng.standard_normal(shape) / shape[1] ** 0.5).astype(dtype) for shape in shapes
    )
    net = replace(net, backward=tuple(backward))
    state = np.zeros((3, net.size), dtype)
    for layer in net.layers(state[0])[:-1]:
        layer[:] = gain * forward_rng.standard_normal(layer.shape) / len(layer) ** 0.5
    return net, state


def adam_step(
    state: Array,
    gradient: Array,
    n_steps: int,
    rate: float,
    smoothing: float = _SMOOTHING,
    decay: float = 0,
) -> None:
    """Take a step of Adam, with decoupled weight `decay`. The gradient is destroyed.

    `state` has three rows: the parameters, and the averages of the gradient and of its square.
    """
    shrinkage = 1 - rate * decay
    rate *= (
        (1 - smoothing**n_steps) ** 0.5
        / (1 - _MOMENTUM**n_steps)
        * (1 - _MOMENTUM)
        / (1 - smoothing) ** 0.5
    )
    for block in slices(gradient.shape[0], device_of(gradient).block_size(_CACHED_VALUES)):
        x, mean, square, g = *(state[row, block] for row in range(3)), gradient[block]
        g += 1e-15  # so that the averages of a dead unit stop short of subnormal numbers
        mean *= _MOMENTUM
        mean += g
        square *= smoothing
        square += overwrite(g, "square")
        overwrite(g, "sqrt", square)
        g += _EPSILON
        overwrite(g, "divide", mean, g)
        g *= rate
        if decay:
            x *= shrinkage
        x -= g
