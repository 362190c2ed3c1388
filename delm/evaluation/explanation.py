"""Why a row got its score: Shapley values of its columns, against a typical row."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from delm.evaluation.importance import columns_of
from delm.layers import (
    Chain,
    Clip,
    Compress,
    LogReadout,
    Output,
    Readout,
    Scale,
    TargetMeans,
    apply,
)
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
    lower, model
        The first layers, which treat each column on its own, and all the rest.
    typical, owners
        A typical output of those layers, and the user's column that each of its values comes from.
    added_owners
        For each of the model's `added` layers, the user's columns that it reads.
    orders
        The user's column that each step sets.
    output
        The one that is explained, or None for each row's highest.
    """

    lower: Chain
    model: Output
    typical: np.ndarray
    owners: np.ndarray
    added_owners: list[np.ndarray]
    orders: np.ndarray
    n_columns: int
    output: int | None

    @property
    def shape(self) -> tuple[int, int]:
        return (self.lower or [self.model])[0].shape[0], self.n_columns + 1

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)

    @property
    def flops(self) -> int:
        return self.orders.size * self.model.flops

    def __call__(self, X: np.ndarray) -> np.ndarray:
        out, n_steps = np.zeros((len(X), self.n_columns + 1)), self.orders.shape[1]
        for rows in slices(len(X), max(1, _TILE_VALUES // (self.model.widest * (n_steps + 1)))):
            inputs = apply(self.lower, X[rows])
            added = [layer(X[rows]) for layer in self.model.added]
            for order in self.orders:
                scores = self._along(order, inputs, added)
                chosen = scores[:, -1].argmax(axis=1) if self.output is None else self.output
                scores = scores[np.arange(len(scores)), :, chosen]
                out[rows, order] += np.diff(scores) / len(self.orders)
                out[rows, -1] = scores[:, 0]
        return out

    def _along(self, order: np.ndarray, inputs: np.ndarray, added: list[np.ndarray]) -> np.ndarray:
        """Give the scores at each step, in the shape (n_rows, n_steps + 1, n_outputs)."""
        turns = np.zeros(self.n_columns, int)
        turns[order] = np.arange(1, len(order) + 1)
        is_set = turns <= np.arange(len(order) + 1)[:, None]
        paths = np.where(is_set[:, self.owners], inputs[:, None], self.typical)
        readout = self.model.readout
        plain = replace(self.model, added=(), readout=Readout(readout.weights, readout.intercept))
        scores = plain(paths.reshape(-1, paths.shape[2])).reshape(*paths.shape[:2], -1)
        for values, owners in zip(added, self.added_owners, strict=True):
            scores += is_set[:, owners].all(axis=1)[:, None] * values[:, None]
        return scores.clip(*readout.limits) if isinstance(readout, LogReadout) else scores


def explaining(network: Network, output: int | None) -> tuple[Chain, list[Any]]:
    """Give the layers from a row to its contributions, and the names of those."""
    groups, layers = columns_of(network), network.layers()
    if not network.intake.has_columns or len(groups) > _MOST_COLUMNS:
        raise ValueError(
            f"explain is for tables of up to {_MOST_COLUMNS:,} columns, and not for images or the "
            "input of an extractor."
        )
    owners = np.empty(layers[0].shape[0], int)
    for column, places in enumerate(groups.values()):
        owners[places] = column
    added_owners = [np.unique(owners[layer.inputs]) for layer in network.added]
    if isinstance(means := layers[0], TargetMeans):
        plain, coded = np.split(owners, [means.width - means.n_coded])
        owners = np.r_[plain, coded.repeat(means.table.shape[1])]
    used, rng = np.unique(owners), np.random.default_rng(0)
    forwards = [
        rng.permutation(used) for _ in range(np.clip(_STEPS // len(used) // 2, 1, _MOST_PAIRS))
    ]
    orders = np.vstack([forwards, np.fliplr(forwards)])
    model = network.output()
    lower = tuple(takewhile(lambda each: isinstance(each, Clip | TargetMeans), model.lower))
    model = replace(model, lower=model.lower[len(lower) :])
    typical = _typical_row(layers[isinstance(means, TargetMeans) :])
    layer = Contributions(lower, model, typical, owners, added_owners, orders, len(groups), output)
    names = [*groups, "baseline" + "_" * ("baseline" in groups)]
    return (layer,), names


def _typical_row(layers: Chain) -> np.ndarray:
    """Give the input that the first layers scale to zero."""
    first, second = layers[0], layers[1:2] and layers[1]
    if isinstance(first, Compress) and isinstance(second, Scale):
        return np.asarray(replace(first, is_inverse=True)(second.shift[None])[0])
    return np.asarray(first.shift if isinstance(first, Scale) else np.zeros(first.shape[0]))
