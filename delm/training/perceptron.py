"""A multilayer perceptron that is trained end to end: its forward and backward passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from delm.layers import Dense, Learnable
from delm.losses import Loss
from delm.maths.devices import HOST, Array, Portable, cast
from delm.maths.workspace import product

# Takes a batch's inputs, targets and row weights. Fills a gradient array, and returns the loss.
Differentiator = Callable[[Array, Array, Array], Array]


@dataclass(frozen=True, eq=False)
class Perceptron(Portable):
    """A network of hidden layers and an output layer, whose parameters form one flat array.

    Attributes
    ----------
    feedback, feedback_weights
        How errors reach lower layers: through the transposed weights ("backprop"), their signs
        ("sign"), or the fixed `feedback_weights`, layer by layer ("plain") or straight from the
        output ("direct").
    dropout
        The dropout mask: a factor for each row of a batch and each unit of the first layer.
    """

    layers: tuple[Learnable, ...]
    loss: Loss
    feedback: str = "backprop"
    feedback_weights: tuple[Array, ...] = ()
    dropout: Array = None

    @property
    def places(self) -> list[slice]:
        """The slice of the flat parameter array that belongs to each layer."""
        edges = accumulate((layer.size for layer in self.layers), initial=0)
        return [slice(*ends) for ends in pairwise(edges)]

    @property
    def size(self) -> int:
        return sum(layer.size for layer in self.layers)

    @property
    def flops(self) -> int:
        """The floating-point operations of the forward and backward pass for one row."""
        return sum(3 * layer.flops + 100 * layer.row_values for layer in self.layers)

    @property
    def row_values(self) -> int:
        """The number of input values and activations that are stored for one row."""
        return self.layers[0].shape[0] + sum(layer.row_values for layer in self.layers)

    def at(self, parameters: Array) -> Self:
        """Return a copy of the network whose weights are views of the flat `parameters`."""
        pairs = zip(self.layers, self.places, strict=True)
        return self.but(layers=tuple(layer.at(parameters[place]) for layer, place in pairs))

    def scores(self, X: Array) -> Array:
        """Return the raw outputs, in a buffer that this thread's next forward pass overwrites."""
        for depth, layer in enumerate(self.layers):
            X, _ = layer.forward(X, f"layer {depth}")
        return X

    def differentiator(self, parameters: Array, gradient: Array) -> Differentiator:
        return partial(self.at(parameters).backpropagate, gradient=self.at(gradient))

    def backpropagate(
        self, X: Array, T: Array, shares: Array, gradient: Self, errors: list[Array] | None = None
    ) -> Array:
        """Return the loss, with rows weighted by `shares`, and write its gradient to `gradient`.

        If `errors` is a list, each layer's pre-activation gradient is appended, last layer first.
        """
        inputs, memos = [], []
        for depth, layer in enumerate(self.layers):
            if depth == 1 and self.dropout is not None:
                X = X * self.dropout[: X.shape[0], :]
            inputs.append(X)
            X, memo = layer.forward(X, f"layer {depth}")
            memos.append(memo)
        loss = shares @ self.loss.values(X, T)
        error = top = self.loss.gradient(X, T) * shares[:, None]
        for depth, layer in reversed(list(enumerate(self.layers))):
            if depth == 0 and self.dropout is not None:
                error *= self.dropout[: error.shape[0], :]
            own = gradient.layers[depth]
            error = layer.backward(inputs[depth], memos[depth], error, own, f"maps {depth}")
            if errors is not None:
                errors.append(error)
            if depth and self.feedback == "direct":
                error = product(f"error {depth}", top, self.feedback_weights[depth - 1])
            elif depth:
                error = layer.input_gradient(error, self._backward_weights(depth), f"error {depth}")
        return loss

    def _backward_weights(self, depth: int) -> Array:
        if self.feedback == "plain":
            return self.feedback_weights[depth - 1]
        weights = self.layers[depth].matrix
        if self.feedback == "sign":
            return (self.device.xp.sign(weights) * (weights.shape[0] + 1) ** -0.5).T
        return weights.T


def flat(layers: Sequence[Learnable], dtype: np.dtype) -> np.ndarray:
    """Concatenate the parameters of all the layers into one flat array."""
    arrays = [array for layer in layers for array in layer.parameters]
    return np.concatenate(arrays, axis=None, dtype=dtype)


def layers_at(layers: Sequence[Learnable], parameters: Array) -> tuple[Learnable, ...]:
    """Return NumPy copies of `layers`, with weights from the start of the flat `parameters`."""
    values, edges = HOST.put(parameters), accumulate((each.size for each in layers), initial=0)
    return tuple(
        layer.at(cast(values[start:stop], values.dtype, copy=True))
        for layer, (start, stop) in zip(layers, pairwise(edges), strict=True)
    )


def dense_stack(
    rng: np.random.Generator, widths: Sequence[int], activation: str, gain: float, dtype: np.dtype
) -> tuple[Dense, ...]:
    """Initialise dense layers: random hidden layers, and a linear output layer of zeros."""
    layers = []
    for n_inputs, n_units in pairwise(widths[:-1]):
        drawn = gain * rng.standard_normal((n_inputs + 1, n_units)) / (n_inputs + 1) ** 0.5
        layers.append(Dense(drawn[:-1].astype(dtype), drawn[-1].astype(dtype), activation))
    return *layers, Dense(np.zeros(widths[-2:], dtype), np.zeros(widths[-1], dtype), "identity")
