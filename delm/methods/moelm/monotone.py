"""Bounds on a network's weights that make its scores monotone in some inputs.

Each layer has a direction: its units never fall (1) or never rise (−1) as the constrained columns
move their way. A weight keeps that true if its sign is the product of the directions at its ends,
and the weights of the free columns may be anything. The layers' directions alternate, so that
rectifiers give minima of maxima, as in Sill's networks (1997), and not only convex functions.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from delm.layers import Dense, Lookup
from delm.training.perceptron import Perceptron, flat


def monotone(
    network: Perceptron, inputs: np.ndarray, outputs: np.ndarray, X: np.ndarray
) -> tuple[Perceptron, np.ndarray]:
    """Bring a drawn network within bounds. Give it, and its parameters' lowest and highest values.

    `inputs` has the direction of each column of the sample X, and `outputs` that of each score.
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


def _bound(layer: Dense, inputs: np.ndarray, units: np.ndarray, side: int) -> Any:
    """Give the layer whose parameters are this one's bounds on one side."""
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
    """Cut off the weights of the wrong sign, and keep the mean of each unit's input."""
    weights = layer.weights.clip(lowest, highest).astype(layer.dtype)
    lost = X[:, : len(weights)].mean(axis=0) @ (layer.weights - weights)
    return replace(layer, weights=weights, bias=layer.bias + lost)
