"""Layers that learn together, under one loss: the forward pass and the way back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from delm.layers import Dense, Learnable
from delm.losses import Loss
from delm.maths.devices import HOST, Array, Portable, cast
from delm.maths.workspace import product

# Given a batch's X and T and its rows' shares, it fills a gradient and gives the loss.
Differentiator = Callable[[Array, Array, Array], Any]


@dataclass(frozen=True, eq=False)
class Perceptron(Portable):
    """Hidden layers, and a last one that gives the scores. Their parameters make one flat array.

    Attributes
    ----------
    feedback, feedback_weights
        "backprop" sends each layer's error to the one below through the transposed weights, and
        "sign" through their signs. "plain" uses `feedback_weights` instead, and "direct" sends
        the output's error through them to every layer.
    dropout
        A factor for each of the first layer's units, in each row of a batch.
    """

    layers: tuple[Learnable, ...]
    loss: Loss
    feedback: str = "backprop"
    feedback_weights: tuple[Array, ...] = ()
    dropout: Array = None

    @property
    def places(self) -> list[slice]:
        """Where each layer's parameters lie in the flat array."""
        edges = accumulate((layer.size for layer in self.layers), initial=0)
        return [slice(*ends) for ends in pairwise(edges)]

    @property
    def size(self) -> int:
        return sum(layer.size for layer in self.layers)

    @property
    def flops(self) -> int:
        """The arithmetic of one row's way forwards and back."""
        return sum(3 * layer.flops + 100 * layer.row_values for layer in self.layers)

    @property
    def row_values(self) -> int:
        """The activations that one row has."""
        return self.layers[0].shape[0] + sum(layer.row_values for layer in self.layers)

    def at(self, parameters: Array) -> Self:
        """Give the network whose weights are views of these parameters."""
        layers = tuple(
            map(lambda each, place: each.at(parameters[place]), self.layers, self.places)
        )
        return self.but(layers=layers)

    def scores(self, X: Array) -> Array:
        """Give the scores, which are valid until this thread next runs a network."""
        for depth, layer in enumerate(self.layers):
            X, _ = layer.forward(X, f"layer {depth}")
        return X

    def differentiator(self, parameters: Array, gradient: Array) -> Differentiator:
        return partial(self.at(parameters).backpropagate, gradient=self.at(gradient))

    def backpropagate(
        self, X: Array, T: Array, shares: Array, gradient: Self, errors: list[Array] | None = None
    ) -> Array:
        """Give the loss, in which rows count by their shares, and fill each layer's gradient.

        From the top down, `errors` gains the error in each layer's pre-activations.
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
                error = layer.sent_back(error, self._way_back(depth), f"error {depth}")
        return loss

    def _way_back(self, depth: int) -> Array:
        if self.feedback == "plain":
            return self.feedback_weights[depth - 1]
        weights = self.layers[depth].matrix
        if self.feedback == "sign":
            return (self.device.xp.sign(weights) * (weights.shape[0] + 1) ** -0.5).T
        return weights.T


def flat(layers: Sequence[Learnable], dtype: np.dtype) -> np.ndarray:
    """Give the layers' parameters as one array."""
    arrays = [array for layer in layers for array in layer.parameters]
    return np.concatenate(arrays, axis=None, dtype=dtype)


def layers_at(layers: Sequence[Learnable], parameters: Array) -> tuple[Learnable, ...]:
    """Give layers like these, in NumPy, with their own copies of the first of those parameters."""
    values, edges = HOST.put(parameters), accumulate((each.size for each in layers), initial=0)
    return tuple(
        layer.at(cast(values[start:stop], values.dtype, copy=True))
        for layer, (start, stop) in zip(layers, pairwise(edges), strict=True)
    )


def dense_stack(
    rng: np.random.Generator, widths: Sequence[int], activation: str, gain: float, dtype: np.dtype
) -> tuple[Dense, ...]:
    """Draw hidden layers, and an output layer that starts at zero."""
    layers = []
    for n_inputs, n_units in pairwise(widths[:-1]):
        drawn = gain * rng.standard_normal((n_inputs + 1, n_units)) / (n_inputs + 1) ** 0.5
        layers.append(Dense(drawn[:-1].astype(dtype), drawn[-1].astype(dtype), activation))
    return *layers, Dense(np.zeros(widths[-2:], dtype), np.zeros(widths[-1], dtype), "identity")
