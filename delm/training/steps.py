"""The kernel that takes some steps on some rows, in one process. It knows nothing of the driver."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from delm.maths.devices import HOST, Array, namespace
from delm.training.optimisers import Optimiser
from delm.training.perceptron import Differentiator


class Differentiable(Protocol):
    def differentiator(self, parameters: Array, gradient: Array) -> Differentiator:
        """Give the function that fills `gradient`, for whatever `parameters` then hold."""


def take_steps(
    model: Differentiable,
    optimiser: Optimiser,
    state: Array,
    n_taken: int,
    batches: Iterable[tuple[Array, Array, Array]],
) -> list[float]:
    """Move `state` by a step for each batch of (X, T, shares), and give each one's loss."""
    xp, losses = namespace(state), []
    gradient = xp.empty_like(state[0, :])
    differentiate = model.differentiator(state[0, :], gradient)
    with np.errstate(over="ignore", invalid="ignore"):  # the caller sees it in the losses
        for n_steps, batch in enumerate(batches, n_taken + 1):
            losses.append(differentiate(*batch))
            optimiser.step(state, gradient, n_steps)
    # Read once, since asking a GPU for a number waits for all that it has been given.
    return [float(loss) for loss in HOST.put(xp.stack(losses))]
