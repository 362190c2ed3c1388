"""Why a row got its score: Shapley values of its columns, against a typical row."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from delm.evaluation.importance import columns_of
from delm.layers import Chain, Clip, Compress, LogReadout, Output, Scale, TargetMeans, apply
from delm.layers.base import NumPyLayer
from delm.maths.workspace import slices
from delm.model import Network

_MOST_COLUMNS = 2048
# The orders come in pairs, one the reverse of the other, and have about this many steps in all.
_STEPS, _MOST_PAIRS = 128, 8
_TILE_VALUES = 2**19


@dataclass(frozen=True, eq=False)
class Contributions(NumPyLayer):
    """Each of the user's columns' share of one output, and last the output for a typical row.

    The columns take their own values in place of the typical ones, one by one, in several orders.
    A column's share is the mean change that it makes, so the shares add up to the whole change.

    Attributes
    ----------
    turns
        For each order, the step at which each input takes its value, from 1.
    orders
        The user's column that each step sets.
    output
        The one that is explained, or None for each row's highest.
    """

    layers: Chain
    typical: np.ndarray
    turns: np.ndarray
    orders: np.ndarray
    n_columns: int
    output: int | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.turns.shape[1], self.n_columns + 1

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)

    @property
    def flops(self) -> int:
        return self.orders.size * sum(layer.flops for layer in self.layers)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        out, n_steps = np.zeros((len(X), self.n_columns + 1)), self.orders.shape[1]
        widest = max(layer.widest for layer in self.layers)
        for rows in slices(len(X), max(1, _TILE_VALUES // (widest * (n_steps + 1)))):
            for turns, order in zip(self.turns, self.orders, strict=True):
                paths = np.where(
                    turns <= np.arange(n_steps + 1)[:, None], X[rows, None], self.typical
                )
                scores = apply(self.layers, paths.reshape(-1, X.shape[1]))
                scores = scores.reshape(len(paths), n_steps + 1, -1)
                chosen = scores[:, -1].argmax(axis=1) if self.output is None else self.output
                scores = scores[np.arange(len(paths)), :, chosen]
                out[rows, order] += np.diff(scores) / len(self.orders)
                out[rows, -1] = scores[:, 0]
        return out


def explaining(network: Network, output: int | None) -> tuple[Chain, list[Any]]:
    """Give the layers from a row to its contributions, and the names of those."""
    groups, layers, readout = columns_of(network), network.layers(), network.readout
    if not network.intake.has_columns or len(groups) > _MOST_COLUMNS:
        raise ValueError(
            f"explain is for tables of up to {_MOST_COLUMNS:,} columns, and not for images or the "
            "input of an extractor."
        )
    owners = np.empty(layers[0].shape[0], int)
    for column, places in enumerate(groups.values()):
        owners[places] = column
    if isinstance(means := layers[0], TargetMeans):
        plain, coded = np.split(owners, [means.width - means.n_coded])
        owners = np.r_[plain, coded.repeat(means.table.shape[1])]
    used, rng = np.unique(owners), np.random.default_rng(0)
    forwards = [
        rng.permutation(used) for _ in range(np.clip(_STEPS // len(used) // 2, 1, _MOST_PAIRS))
    ]
    orders = np.vstack([forwards, np.fliplr(forwards)])
    turns = 1 + np.argsort(orders, axis=1)[:, used.searchsorted(owners)]
    *upper, last = network.predicting_layers()
    lower = tuple(takewhile(lambda each: isinstance(each, Clip | TargetMeans), upper))
    if isinstance(readout, LogReadout):
        scores = _Logarithms(readout.weights, readout.intercept, readout.limits)
        last = replace(last, readout=scores) if isinstance(last, Output) else scores
    rest = *upper[len(lower) :], last
    typical = _typical_row(layers[isinstance(means, TargetMeans) :])
    layer = Contributions(rest, typical, turns, orders, len(groups), output)
    names = [*groups, "baseline" + "_" * ("baseline" in groups)]
    return (*lower, layer), names


class _Logarithms(LogReadout):
    """Gives the logarithms of the predictions."""

    def unlinked(self, scores: np.ndarray) -> np.ndarray:
        return scores.clip(*self.limits)


def _typical_row(layers: Chain) -> np.ndarray:
    """Give the input that the first layers scale to zero."""
    first, second = layers[0], layers[1:2] and layers[1]
    if isinstance(first, Compress) and isinstance(second, Scale):
        return np.asarray(replace(first, is_inverse=True)(second.shift[None])[0])
    return np.asarray(first.shift if isinstance(first, Scale) else np.zeros(first.shape[0]))
