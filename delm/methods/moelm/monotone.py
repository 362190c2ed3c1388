"""Bounds on a network's weights that make its scores monotone in some inputs.

Each input and unit has a direction: it never falls (1), never rises (−1) or stays the same (0) as
the constrained columns move their way. A weight keeps that true if its sign is the product of the
directions at its ends. The layers' directions alternate, so that rectifiers give minima of maxima,
as in Sill's monotonic networks (1997), and not only convex functions.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from delm.layers import Dense, Lookup
from delm.training.perceptron import Perceptron, flat

# The most units that see only the free columns, if all columns but a few are free.
_FREE_SHARE = 0.5


def monotone(
    network: Perceptron, inputs: np.ndarray, outputs: np.ndarray, X: np.ndarray
) -> tuple[Perceptron, np.ndarray]:
    """Bring a drawn network within bounds. Give it, and its parameters' lowest and highest values.

    `inputs` has the direction of each column of the sample X, and `outputs` that of each score.
    """
    layers, lowest, highest = [], [], []
    n_free = _FREE_SHARE * np.mean(inputs == 0)
    for depth, layer in enumerate(network.layers):
        assert isinstance(layer, Dense)
        units = (-1) ** depth * (np.arange(layer.shape[1]) >= int(n_free * layer.shape[1]))
        units = outputs if layer is network.layers[-1] else units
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
