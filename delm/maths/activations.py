"""Elementwise activations and their derivatives, computed in place."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from delm.maths.devices import Array, Device, device_of, dtype_of, overwrite

_LONGEST_BOUND = 2**18


@dataclass(frozen=True)
class Activation:
    """A function g, and the factor that it contributes to the chain rule.

    Attributes
    ----------
    apply
        Overwrites Z with g(Z).
    backpropagate
        Given (D, V), multiplies D by g′. V is g(Z), or Z if `slope_needs_input`; it is destroyed.
    is_monotonic
        Whether g never falls, so that it gives the same before and after a maximum.
    """

    apply: Callable[[Array], object]
    backpropagate: Callable[[Array, Array], object]
    slope_needs_input: bool = False
    is_monotonic: bool = True


def _sigmoid(Z: Array) -> None:
    # Through tanh, which NumPy vectorises and which cannot overflow.
    Z *= 0.5
    overwrite(Z, "tanh")
    Z *= 0.5
    Z += 0.5


def _through_sigmoid(D: Array, S: Array) -> None:
    D *= S
    D *= overwrite(S, "subtract", 1.0, S)


def _through_tanh(D: Array, S: Array) -> None:
    S *= S
    D *= overwrite(S, "subtract", 1.0, S)


def clip(Z: Array, low: float | None = None, high: float | None = None) -> Array:
    """Clip Z in place."""
    device = device_of(Z)
    # NumPy vectorises the maximum of two arrays, but not that of an array and a number.
    is_flat = isinstance(Z, np.ndarray) and Z.flags.c_contiguous and Z.size <= _LONGEST_BOUND
    values = Z.reshape(-1) if is_flat else Z
    for function, bound in (("maximum", low), ("minimum", high)):
        if bound is not None:
            length = values.shape[-1]
            row = _filled(max(length, _LONGEST_BOUND), float(bound), dtype_of(Z), device)
            device.into(values, function, values, row[:length])
    return Z


@lru_cache(16)
def _filled(length: int, value: float, dtype: np.dtype, device: Device) -> Array:
    return device.put(np.full(length, value, dtype))


def _through_relu(D: Array, S: Array) -> None:
    D *= overwrite(S, "greater", S, 0.0)


def _through_sine(D: Array, Z: Array) -> None:
    D *= overwrite(Z, "cos")


def decay(Z: Array) -> None:
    """Overwrite Z with exp(−Z), stopping short of subnormal numbers, on which BLAS crawls."""
    clip(Z, 0, -0.4 * np.log(np.finfo(dtype_of(Z)).tiny))
    overwrite(overwrite(Z, "negative"), "exp")


def _gaussian(Z: Array) -> None:
    decay(overwrite(Z, "square"))


def _through_gaussian(D: Array, Z: Array) -> None:
    D *= Z
    D *= -2
    _gaussian(Z)
    D *= Z


ACTIVATIONS = {
    "sigmoid": Activation(_sigmoid, _through_sigmoid),
    "tanh": Activation(lambda Z: overwrite(Z, "tanh"), _through_tanh),
    "relu": Activation(lambda Z: clip(Z, 0), _through_relu),
    "sine": Activation(
        lambda Z: overwrite(Z, "sin"), _through_sine, slope_needs_input=True, is_monotonic=False
    ),
    "rbf": Activation(_gaussian, _through_gaussian, slope_needs_input=True, is_monotonic=False),
    "identity": Activation(lambda Z: None, lambda D, S: None),
}
