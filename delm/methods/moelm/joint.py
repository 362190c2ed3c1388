"""The label term of a whole stack, as an objective in the weights of all its layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from delm.engine.shuffling import Shuffled
from delm.engine.watching import log
from delm.fitting.newton import Backpropagate
from delm.layers import Chain
from delm.maths.devices import Array
from delm.maths.symmetric import dot
from delm.methods.moelm.objective import Objective
from delm.methods.moelm.terms import Evaluation, LabelWeights
from delm.training.perceptron import Perceptron, layers_at

# The variance that a gradient may have, beside the square of its mean.
_MOST_NOISE = 0.1


@dataclass(kw_only=True)
class JointObjective(Objective):
    """The top layer's label term and every layer's penalty. The encoder is all their weights.

    Attributes
    ----------
    shuffled
        All the rows. The objective is that of the first `n_sampled`, which stand for them.
    most_rows
        The largest sample that the steps could be worth.
    """

    network: Perceptron
    encoder_alphas: Sequence[float]
    shuffled: Shuffled
    most_rows: int

    def take_rows(self, n_sampled: int) -> None:
        self.n_sampled, self.rows = n_sampled, self.shuffled.sample(0, n_sampled)

    def choose_rows(
        self, encoder: Array, head: LabelWeights | None, precondition: Callable[[Array], Array]
    ) -> bool:
        """Grow the sample until its gradient is mostly signal, as its two halves show."""
        n_rows = self.shuffled.n_all
        if self.n_sampled >= n_rows:
            return True
        head = head or self.best_head(encoder)
        halves = pairwise((0, self.n_sampled // 2, self.n_sampled))
        on_halves = (replace(self, rows=self.shuffled.sample(*ends)) for ends in halves)
        gradients: list[Array] = [each.evaluate(encoder, head).gradient for each in on_halves]
        first, second = gradients
        signal, gap = dot(first, precondition(second)), first - second
        variance = dot(gap, precondition(gap)) / 4
        needed = self.n_sampled * variance / (_MOST_NOISE * signal) if signal > 0 else np.inf
        log.info("L-BFGS needs %.3g rows for its gradient, and may have %d", needed, self.most_rows)
        if needed > self.most_rows:
            return False
        if needed > self.n_sampled:
            self.take_rows(min(n_rows, self.most_rows, max(2 * self.n_sampled, int(needed))))
        return True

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
