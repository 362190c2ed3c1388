"""Random hidden layers."""

import numpy as np

from delm.layers import Dense, Layer, Radial
from delm.maths.weights import WEIGHTS

# The spread of the pre-activations that suits each activation, given many inputs.
_GAINS = {"sigmoid": 1.3, "tanh": 0.65, "sine": 0.8}


def random_layer(
    seed: int,
    n_inputs: int,
    n_units: int,
    *,
    activation: str,
    weights: str,
    weight_scale: float | str,
    dtype: np.dtype,
) -> Layer:
    """A layer for inputs whose columns have a mean variance of one."""
    weight_rng, bias_rng = np.random.default_rng(seed).spawn(2)
    directions = np.ascontiguousarray(WEIGHTS[weights](weight_rng, n_inputs, n_units), dtype)
    offsets = bias_rng.standard_normal(n_units)
    # In few dimensions, units must be sharper to differ from each other.
    suited = _GAINS.get(activation, 1.0) * (1 + 2 / n_inputs)
    gain = suited if weight_scale == "auto" else float(weight_scale)
    if activation == "rbf":
        gamma = gain**2 * np.exp(0.5 * offsets) / (2 * n_inputs)
        return Radial(directions, gamma.astype(dtype))
    if activation == "relu":
        # Few inputs need kinks all over their range; many are best cut near their centre.
        offsets *= np.clip(4 / n_inputs**0.5, 0.35, 1)
    directions *= gain / n_inputs**0.5
    return Dense(directions, (gain * offsets).astype(dtype), activation)
