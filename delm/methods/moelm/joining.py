"""Merging an ensemble's members into one network, and widening a member's top hidden layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from delm.layers import Dense, Learnable
from delm.methods.moelm.members import Member
from delm.training.perceptron import Perceptron, flat


def joined(networks: Sequence[Perceptron], weights: Sequence[float]) -> Perceptron:
    """Merge networks into one block-diagonal network that outputs their weighted mean score."""
    if len(networks) == 1:
        return networks[0]
    depth = max(len(network.layers) for network in networks)
    by_depth: Any = list(zip(*(_deepened(each.layers, depth) for each in networks), strict=True))
    lowest, *middles, heads = by_depth
    arrays = {
        name: np.hstack([getattr(each, name) for each in lowest]) for name in ("weights", "bias")
    }
    if "rises" in lowest[0].learned:
        rises = [each.rises * (each.height / lowest[0].height) for each in lowest]
        arrays["rises"] = np.hstack(rises)
    upper = [
        Dense(
            block_diag(*(each.weights for each in layers)),
            np.hstack([each.bias for each in layers]),
            layers[0].activation,
        )
        for layers in middles
    ]
    shared = [(float(weight), each) for weight, each in zip(weights, heads, strict=True)]
    head = Dense(
        np.vstack([weight * each.weights for weight, each in shared]),
        sum(weight * each.bias for weight, each in shared),
        "identity",
    )
    return replace(networks[0], layers=(replace(lowest[0], **arrays), *upper, head))


def _deepened(layers: tuple[Learnable, ...], depth: int) -> tuple[Learnable, ...]:
    """Pad a network to `depth` layers, with identity ReLU layers after its first (ReLU) layer."""
    lowest, *upper = layers
    n_units, dtype = lowest.shape[1], lowest.dtype
    same = Dense(np.eye(n_units, dtype=dtype), np.zeros(n_units, dtype), "relu")
    return lowest, *[same] * (depth - len(layers)), *upper


def widened(member: Member, n_units: int, seed: int) -> tuple[Perceptron, np.ndarray]:
    """Widen a member's top hidden layer to `n_units`. Also return an L-BFGS preconditioner.

    Each new unit is the sum of two trained units, so it sees relevant directions. The
    preconditioner is a step size for each hidden parameter, from Adam's squared gradients.
    """
    *lower, top, head = member.network.layers
    *below, squares, _ = member.network.at(member.squares).layers
    n_further = n_units - top.shape[1]
    parents = np.random.default_rng([seed, 0]).integers(top.shape[1], size=(2, n_further))

    def wider(layer: Learnable, factor: float) -> Learnable:
        named = zip(layer.learned, layer.parameters, strict=True)
        arrays = {k: np.hstack([v, v[..., parents].sum(axis=-2) * factor]) for k, v in named}
        return layer.but(**arrays)

    head = Dense(
        np.pad(head.parameters[0], ((0, n_further), (0, 0))), head.parameters[1], "identity"
    )
    square = flat([*below, wider(squares, 0.5)], member.squares.dtype)
    network = replace(member.network, layers=(*lower, wider(top, 0.5**0.5), head))
    return network, 1 / np.sqrt(square + 0.1 * square.mean())
