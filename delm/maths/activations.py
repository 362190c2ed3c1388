"""Elementwise activations and their derivatives, computed in place."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Activation:
    """A function g, and the factor that it contributes to the chain rule.

    Attributes
    ----------
    apply
        Overwrites Z with g(Z).
    backpropagate
        Given (D, V), multiplies D by g′. V is g(Z), or Z if `slope_needs_input`; it is destroyed.
    """

    apply: Callable[[np.ndarray], object]
    backpropagate: Callable[[np.ndarray, np.ndarray], object]
    slope_needs_input: bool = False


def _sigmoid(Z: np.ndarray) -> None:
    # Through tanh, which NumPy vectorises and which cannot overflow.
    Z *= 0.5
    np.tanh(Z, out=Z)
    Z *= 0.5
    Z += 0.5


def _through_sigmoid(D: np.ndarray, S: np.ndarray) -> None:
    D *= S
    D *= np.subtract(1, S, out=S)


def _through_tanh(D: np.ndarray, S: np.ndarray) -> None:
    S *= S
    D *= np.subtract(1, S, out=S)


def _relu(Z: np.ndarray) -> None:
    # NumPy vectorises the maximum of two arrays, but not that of an array and a number.
    np.maximum(Z, np.zeros(Z.shape[-1], Z.dtype), out=Z)


def _through_relu(D: np.ndarray, S: np.ndarray) -> None:
    D *= S > 0


def _through_sine(D: np.ndarray, Z: np.ndarray) -> None:
    D *= np.cos(Z, out=Z)


def decay(Z: np.ndarray) -> None:
    """Overwrite Z with exp(−Z), stopping short of subnormal numbers, on which BLAS crawls."""
    np.clip(Z, 0, -0.4 * np.log(np.finfo(Z.dtype).tiny), out=Z)
    np.exp(np.negative(Z, out=Z), out=Z)


def _gaussian(Z: np.ndarray) -> None:
    decay(np.square(Z, out=Z))


def _through_gaussian(D: np.ndarray, Z: np.ndarray) -> None:
    D *= Z
    D *= -2
    _gaussian(Z)
    D *= Z


ACTIVATIONS = {
    "sigmoid": Activation(_sigmoid, _through_sigmoid),
    "tanh": Activation(lambda Z: np.tanh(Z, out=Z), _through_tanh),
    "relu": Activation(_relu, _through_relu),
    "sine": Activation(lambda Z: np.sin(Z, out=Z), _through_sine, slope_needs_input=True),
    "rbf": Activation(_gaussian, _through_gaussian, slope_needs_input=True),
    "identity": Activation(lambda Z: None, lambda D, S: None),
}
