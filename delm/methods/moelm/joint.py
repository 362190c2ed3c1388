"""The objective for refining all the layers of an MLMO-ELM together by L-BFGS."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from delm.fitting.newton import Backpropagate
from delm.layers import Chain
from delm.maths.devices import Array
from delm.maths.symmetric import dot
from delm.methods.moelm.objective import Objective
from delm.methods.moelm.terms import Evaluation, LabelWeights
from delm.training.perceptron import Perceptron, layers_at


@dataclass(kw_only=True)
class JointObjective(Objective):
    """A network's supervised loss plus L2 penalties. The encoder is all its hidden weights."""

    network: Perceptron
    encoder_alphas: Sequence[float]

    def layers(self, encoder: Array) -> Chain:
        return layers_at(self.network.layers[:-1], encoder)

    def evaluate(
        self, encoder: Array, head: LabelWeights | None, with_gradient: bool = True
    ) -> Evaluation:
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
