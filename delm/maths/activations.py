"""Elementwise activations and their derivatives, computed in place."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from delm.maths.devices import Array, Device, device_of, dtype_of, overwrite

_LONGEST_BOUND = 2**18


@dataclass(frozen=True)
class Activation:
    """An activation function g and its derivative, both applied in place.

    Attributes
    ----------
    apply
        Overwrites the pre-activations Z with g(Z).
    backpropagate
        Given (D, V), multiplies the gradient D by g′(Z) and overwrites V. V is the output g(Z), or
        the input Z if `slope_needs_input`.
    is_monotonic
        Whether g never decreases, so that applying g before or after max pooling is the same.
    """

    apply: Callable[[Array], object]
    backpropagate: Callable[[Array, Array], object]
    slope_needs_input: bool = False
    is_monotonic: bool = True


def _sigmoid(Z: Array) -> None:
    # Computed from tanh, which NumPy vectorises and which cannot overflow.
    Z *= 0.5
    overwrite(Z, "tanh")
    Z *= 0.5
    Z += 0.5


def _sigmoid_backward(D: Array, S: Array) -> None:
    D *= S
    D *= overwrite(S, "subtract", 1.0, S)


def _tanh_backward(D: Array, S: Array) -> None:
    S *= S
    D *= overwrite(S, "subtract", 1.0, S)


def clip(Z: Array, low: float | None = None, high: float | None = None) -> Array:
    """Clip Z to [low, high] in place and return Z. A bound of None is not applied."""
    device = device_of(Z)
    # NumPy vectorises the maximum of two arrays, but not that of an array and a number.
    is_flat = isinstance(Z, np.ndarray) and Z.flags.c_contiguous and Z.size <= _LONGEST_BOUND
    values = Z.reshape(-1) if is_flat else Z
    for function, bound in (("maximum", low), ("minimum", high)):
        if bound is not None:
            length = values.shape[-1]
            row = _constant_row(max(length, _LONGEST_BOUND), float(bound), dtype_of(Z), device)
            device.into(values, function, values, row[:length])
    return Z


@lru_cache(16)
def _constant_row(length: int, value: float, dtype: np.dtype, device: Device) -> Array:
    return device.put(np.full(length, value, dtype))


def _relu_backward(D: Array, S: Array) -> None:
    D *= overwrite(S, "greater", S, 0.0)


def _sine_backward(D: Array, Z: Array) -> None:
    D *= overwrite(Z, "cos")


def decay(Z: Array) -> None:
    """Overwrite Z with exp(−Z), floored above the subnormal numbers, which slow BLAS down."""
    clip(Z, 0, -0.4 * np.log(np.finfo(dtype_of(Z)).tiny))
    overwrite(overwrite(Z, "negative"), "exp")


def _gaussian(Z: Array) -> None:
    decay(overwrite(Z, "square"))


def _gaussian_backward(D: Array, Z: Array) -> None:
    D *= Z
    D *= -2
    _gaussian(Z)
    D *= Z


ACTIVATIONS = {
    "sigmoid": Activation(_sigmoid, _sigmoid_backward),
    "tanh": Activation(lambda Z: overwrite(Z, "tanh"), _tanh_backward),
    "relu": Activation(lambda Z: clip(Z, 0), _relu_backward),
    "sine": Activation(
        lambda Z: overwrite(Z, "sin"), _sine_backward, slope_needs_input=True, is_monotonic=False
    ),
    "rbf": Activation(_gaussian, _gaussian_backward, slope_needs_input=True, is_monotonic=False),
    "identity": Activation(lambda Z: None, lambda D, S: None),
}
