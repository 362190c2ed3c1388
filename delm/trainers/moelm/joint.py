"""The label term of a whole stack, as an objective in the weights of all its layers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from delm.data.dataset import Dataset
from delm.engine.cache import cached
from delm.fitting.newton import Backpropagate
from delm.layers import Chain
from delm.maths.devices import Array
from delm.maths.symmetric import dot
from delm.trainers.moelm.objective import Objective
from delm.trainers.moelm.terms import Evaluation, Head
from delm.training.perceptron import Perceptron, layers_at


@dataclass(kw_only=True)
class JointObjective(Objective):
    """The top layer's label term and every layer's penalty. The encoder is all their weights.

    Attributes
    ----------
    inputs
        The layers from the rows to the network's input.
    rows_of_round
        Gives a round's rows, and the share of all the rows that they are.
    caches
        Holds those rows, until it is closed.
    """

    network: Perceptron
    n_rows: int
    inputs: Chain
    encoder_alphas: Sequence[float]
    rows_of_round: Callable[[int], tuple[Dataset, float]]
    caches: ExitStack = field(default_factory=ExitStack)
    _share: float = 0.0

    def begin_round(self, index: int) -> None:
        assert self.targets is not None
        rows, share = self.rows_of_round(index)
        if share != self._share:
            self.caches.close()
            cache = cached(
                self.engine,
                rows.then(*self.inputs),
                self.targets.row_bytes,
                "Caching",
                to_disk=share < 1,
                kept_share=min(1, share * self.n_rows / rows.n_rows),
            )
            self.rows, self._share = self.caches.enter_context(cache), share

    def layers(self, encoder: Array) -> Chain:
        return layers_at(self.network.layers[:-1], encoder)

    def evaluate(self, encoder: Array, head: Head | None, with_gradient: bool = True) -> Evaluation:
        assert head is not None
        assert self.targets is not None
        device = self.engine.driver_device
        last = device.put(np.vstack([head.coef, head.intercept]).ravel())
        network = self.network.at(device.xp.concat([encoder, last]))
        label_term = Backpropagate(network, self.targets, self.weights.label)
        total = self.engine.reduce(self.rows, label_term, None, stays=True)
        penalty = self.weights.label_alpha / 2 * dot(head.coef, head.coef)
        slopes = network.at(total.gradient).layers
        for layer, slope, alpha in zip(network.layers, slopes, self.encoder_alphas, strict=False):
            for name in (name for name in layer.learned if name != "bias"):
                weights, gradient = getattr(layer, name), getattr(slope, name)
                gradient += alpha * weights
                penalty += alpha / 2 * dot(weights, weights)
        terms = {"label": total.loss, "penalty": penalty}
        return Evaluation(total.gradient[: encoder.shape[0]], terms)
