"""Sign constraints on a network's weights that make its scores monotone in some inputs.

Each layer has a direction: its units never fall (1) or never rise (−1) as a constrained column
moves in its own direction. A weight preserves this if its sign is the product of the directions at
its two ends. Weights from unconstrained columns are free. The layers' directions alternate, so that
ReLUs give minima of maxima, as in Sill's networks (1997), and not only convex functions.
"""

from dataclasses import replace

import numpy as np

from delm.layers import Dense, Lookup
from delm.training.perceptron import Perceptron, flat


def monotone(
    network: Perceptron, inputs: np.ndarray, outputs: np.ndarray, X: np.ndarray
) -> tuple[Perceptron, np.ndarray]:
    """Clip a new network's weights to be monotone. Return it, and its parameters' bounds.

    `inputs` has the direction (1, −1 or 0) of each column of the sample X, and `outputs` that of
    each score. The bounds are two rows: each parameter's lowest and highest value.
    """
    layers, lowest, highest = [], [], []
    for depth, layer in enumerate(network.layers):
        assert isinstance(layer, Dense)
        units = outputs if layer is network.layers[-1] else np.full(layer.shape[1], (-1) ** depth)
        lowest.append(_bound(layer, inputs, units, -1))
        highest.append(_bound(layer, inputs, units, 1))
        layers.append(_within(layer, lowest[-1].weights, highest[-1].weights, X))
        inputs, X = units, layers[-1](X)
    bounds = np.array([flat(each, X.dtype) for each in (lowest, highest)])
    return replace(network, layers=tuple(layers)), bounds


def _bound(layer: Dense, inputs: np.ndarray, units: np.ndarray, side: int) -> Dense:
    """Return a layer holding the lower (`side` −1) or upper (1) bounds of `layer`'s parameters."""
    n_plain = len(layer.weights)
    sources = {"weights": inputs[:n_plain]}
    if isinstance(layer, Lookup):
        sources["rises"] = np.repeat(inputs[n_plain:], layer.counts)
    bounds = {
        name: np.where((own[:, None] == 0) | (np.outer(own, units) == side), side * np.inf, 0)
        for name, own in sources.items()
    }
    return layer.but(bias=np.full(len(units), side * np.inf), **bounds)


def _within(layer: Dense, lowest: np.ndarray, highest: np.ndarray, X: np.ndarray) -> Dense:
    """Clip a layer's weights to their bounds, shifting the biases to keep the means on X."""
    weights = layer.weights.clip(lowest, highest).astype(layer.dtype)
    lost = X[:, : len(weights)].mean(axis=0) @ (layer.weights - weights)
    return replace(layer, weights=weights, bias=layer.bias + lost)
