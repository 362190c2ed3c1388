"""What a fit's steps return, and the fitted model that the fit makes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from delm.data.dataset import Block
from delm.fitting.targets import Targets
from delm.input_types import Json
from delm.layers import Chain, Readout, Scale
from delm.model import Network


@dataclass(frozen=True)
class TrainedOutput:
    """The output layer that a supervised trainer has trained together with its hidden layers.

    Attributes
    ----------
    readout, targets
        The layer, and the encoding of y that it predicts.
    least_alpha
        The smallest penalty that is safe for a ridge readout on those hidden layers.
    scores
        An ensemble's out-of-fold scores, by fold. If they are given, `readout` is final.
    """

    readout: Readout
    targets: Targets
    least_alpha: float = 0.0
    scores: Sequence[np.ndarray] | None = None


@dataclass(frozen=True)
class Trained:
    """A trainer's result. Checkpoints store it by these names.

    Attributes
    ----------
    chains
        The layers that make up each hidden layer, such as a scaling and then a dense layer.
    attributes
        The fitted attributes of each of these hidden layers, such as `n_iter_`.
    decoder
        The layers that map the output back to the input, if the trainer fits any.
    warning
        The message for the user, if training ended before it had converged.
    """

    chains: list[Chain]
    attributes: Json = field(default_factory=dict)
    decoder: Chain = ()
    warning: str = ""
    output: TrainedOutput | None = None


@dataclass(frozen=True)
class HeadResult:
    """The result of fitting the head (the output layer).

    Attributes
    ----------
    hidden
        The last hidden layer's chain, which the head may have narrowed or converted to float64.
    readout, targets
        The output layer, and the encoding of y that it predicts. If `targets` is None, `readout`
        gives the model's final outputs.
    scores
        The out-of-fold scores of the validation rows, for each fold that the head used.
    """

    hidden: Chain
    readout: Any
    attributes: Json
    targets: Targets | None = None
    scores: Sequence[np.ndarray] = ()
    learner: Any = None


@dataclass(frozen=True)
class LinearModel:
    """The linear baseline, (X − centre)·slopes + intercept, with its out-of-fold `scores`."""

    centre: np.ndarray
    slopes: np.ndarray
    intercept: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, scaling: Scale, readout: Readout, scores: np.ndarray) -> Self:
        """Return the model that `readout` makes of the columns after `scaling`."""
        slopes = readout.weights * scaling.factor[:, None]
        return cls(scaling.shift.astype(np.float64), slopes, readout.intercept, scores)


@dataclass
class Fitted:
    """A fitted model: its network, its fitted attributes (such as `alpha_`) and online state.

    `learner` and `warm_up` let `partial_fit` continue. `training_rows` is a small sample, kept
    until `explain` or saving computes each column's mean contribution from it.
    """

    network: Network
    attributes: Json
    learner: Any = None
    warm_up: Any = None
    training_rows: Block | None = None

    def copy(self) -> "Fitted":
        return replace(self, attributes=dict(self.attributes))
