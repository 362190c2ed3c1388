"""The label term of a whole stack, as an objective in the weights of all its layers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.engine.cache import cached
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.fitting.targets import Targets
from delm.layers import Chain, Dense
from delm.maths.devices import HOST, Array, Portable, cast, dtype_of
from delm.maths.feedback import Net
from delm.maths.objective import Evaluation, Head
from delm.maths.symmetric import dot
from delm.trainers.moelm.objective import Objective


def dense_layers(matrices: Sequence[np.ndarray], activation: str) -> Chain:
    """Make layers of matrices whose last row is the bias."""
    return tuple(Dense(each[:-1].copy(), each[-1].copy(), activation) for each in matrices)


@dataclass(frozen=True)
class _LabelTerm(Reduction[Evaluation], Portable):
    """The label term and its gradient in every hidden layer."""

    net: Net
    parameters: Array
    targets: Targets
    label_weight: float

    def cost(self, width: int, itemsize: int) -> Cost:
        n_bytes = self.net.size * dtype_of(self.parameters).itemsize
        n_values = sum(self.net.widths)
        tile_rows = int(np.clip(2**19 // n_values, 512, 4096))
        return Cost(
            n_bytes, 3 * n_bytes, 24 * n_values, 6 * self.net.size + 100 * n_values, tile_rows
        )

    def start(self) -> Evaluation:
        return Evaluation(self.device.xp.zeros_like(self.parameters))

    def fold(self, state: Evaluation, block: Block) -> None:
        net = self.net
        dtype = dtype_of(self.parameters)
        slope = self.device.xp.empty_like(self.parameters)
        X, T = cast(block.X, dtype), self.targets.matrix(block.y, dtype)
        shares = cast(self.label_weight * block.weights_or_ones(), dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # the line search backs away
            loss = net.gradient(net.layers(self.parameters), X, T, shares, net.layers(slope))
        state.merge(Evaluation(slope, {"label": float(loss)}))


@dataclass(kw_only=True)
class JointObjective(Objective):
    """The top layer's label term and every layer's penalty. The encoder is all their weights.

    Attributes
    ----------
    inputs
        The layers from the rows to the net's input.
    rows_of_round
        Gives a round's rows, and the share of all the rows that they are.
    caches
        Holds those rows, until it is closed.
    """

    net: Net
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

    def _hidden(self, encoder: Array) -> list[Array]:
        return list(replace(self.net, widths=self.net.widths[:-1]).layers(encoder))

    def layers(self, encoder: Array) -> Chain:
        return dense_layers(self._hidden(HOST.put(encoder)), self.net.activation)

    def evaluate(self, encoder: Array, head: Head | None, with_gradient: bool = True) -> Evaluation:
        assert head is not None
        assert self.targets is not None
        device = self.engine.driver_device
        parameters = device.xp.concat(
            [encoder, device.put(np.vstack([head.coef, head.intercept]).ravel())]
        )
        terms = _LabelTerm(self.net, parameters, self.targets, self.weights.label)
        total = self.engine.reduce(self.rows, terms, None, stays=True)
        total.gradient = total.gradient[: encoder.shape[0]]  # type: ignore[index]
        total.terms["penalty"] = self.weights.label_alpha / 2 * dot(head.coef, head.coef)
        for layer, slope, alpha in zip(
            self._hidden(encoder), self._hidden(total.gradient), self.encoder_alphas, strict=True
        ):
            total.terms["penalty"] += alpha / 2 * dot(layer[:-1, :], layer[:-1, :])
            slope[:-1, :] += alpha * layer[:-1, :]
        return total
