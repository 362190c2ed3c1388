"""Why a row got its score: Shapley values of its columns, from the training rows' mean."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from delm.evaluation.importance import columns_of
from delm.fitting.recipe import Fitted
from delm.layers import (
    Chain,
    Clip,
    Compress,
    Effect,
    Offset,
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
# The mean contributions take as many rows as this much arithmetic allows, if it allows so many.
_FLOPS_FOR_MEANS, _FEWEST_ROWS = 3e10, 50


@dataclass(frozen=True, eq=False)
class Contributions(NumPyLayer):
    """Each of the user's columns' share of one output, and last the baseline.

    The columns take their own values in place of the typical ones, one by one, in several orders.
    A column's share is the mean change that it makes, so the shares add up to the whole change.
    Their `means` over the training rows then move to the baseline.

    Attributes
    ----------
    lower, model
        The first layers, which treat each column on its own, and all the rest.
    typical, owners
        A typical output of those layers, and the user's column that each of its values comes from.
    added_owners
        The user's columns that each of the model's `added` layers reads, and then its `offsets`.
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
    means: np.ndarray | None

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
        out = np.empty((len(X), self.n_columns + 1))
        for rows, shares in self.by_output(X):
            if self.means is not None:
                shares += np.vstack([-self.means, self.means.sum(axis=0)])
            chosen = shares.sum(axis=1).argmax(axis=1) if self.output is None else self.output
            out[rows] = shares[np.arange(len(shares)), :, chosen]
        return out

    def by_output(self, X: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield uncentred shares, some rows at a time, as (n_rows, n_columns + 1, n_outputs)."""
        for rows in slices(len(X), max(1, _TILE_VALUES // (self.model.widest * self.shape[1]))):
            inputs = apply(self.lower, X[rows])
            added = [layer(X[rows]) for layer in (*self.model.added, *self.model.offsets)]
            shares = np.zeros((len(inputs), self.n_columns + 1, self.model.shape[1]))
            for order in self.orders:
                scores = self._along(order, inputs, added)
                shares[:, order] += np.diff(scores, axis=1) / len(self.orders)
            shares[:, -1] = scores[:, 0]
            yield rows, shares

    def _along(self, order: np.ndarray, inputs: np.ndarray, added: list[np.ndarray]) -> np.ndarray:
        """Give the scores at each step, in the shape (n_rows, n_steps + 1, n_outputs)."""
        turns = np.zeros(self.n_columns, int)
        turns[order] = np.arange(1, len(order) + 1)
        is_set = turns <= np.arange(len(order) + 1)[:, None]
        paths = np.where(is_set[:, self.owners], inputs[:, None], self.typical)
        readout = self.model.readout
        plain = replace(
            self.model, added=(), offsets=(), readout=Readout(readout.weights, readout.intercept)
        )
        scores = plain(paths.reshape(-1, paths.shape[2])).reshape(*paths.shape[:2], -1)
        pairs = zip(added, self.added_owners, strict=True)
        parts = [is_set[:, own].all(axis=1)[:, None] * values[:, None] for values, own in pairs]
        n_added, shape = len(self.model.added), scores.shape
        scores = sum(parts[:n_added], scores).reshape(-1, shape[2])
        offsets = np.reshape(sum(parts[n_added:]), (-1, 1))
        return np.reshape(readout.settled(scores, offsets), shape)


def with_mean_contributions(fitted: Fitted) -> Fitted:
    """Give a fit the mean contributions of the training rows that it holds, and drop those."""
    if (rows := fitted.training_rows) is None:
        return fitted
    if fitted.network.input_spec.has_columns and len(columns_of(fitted.network)) <= _MOST_COLUMNS:
        ((layer,), _) = explaining(fitted.network, None)
        layer = replace(layer, orders=layer.orders[[0, len(layer.orders) // 2]])  # one pair
        if (n_rows := int(_FLOPS_FOR_MEANS / layer.flops)) >= _FEWEST_ROWS:
            rows = rows[:n_rows]
            weights, found = rows.weights / rows.weights.sum(), layer.by_output(rows.X)
            means = sum(np.tensordot(weights[at], shares[:, :-1], 1) for at, shares in found)
            fitted.network = replace(fitted.network, mean_contributions=np.asarray(means))
    fitted.training_rows = None
    return fitted


def explaining(network: Network, output: int | None) -> tuple[tuple[Contributions], list[Any]]:
    """Give the layers from a row to its contributions, and the names of those."""
    groups, layers = columns_of(network), network.layers()
    if not network.input_spec.has_columns or len(groups) > _MOST_COLUMNS:
        raise ValueError(
            f"explain is for tables of up to {_MOST_COLUMNS:,} columns, and not for images or the "
            "input of an extractor."
        )
    owners = np.empty(layers[0].shape[0], int)
    for column, places in enumerate(groups.values()):
        owners[places] = column
    added: list[Effect | Offset] = [*network.added, *network.offsets]
    added_owners = [np.unique(owners[layer.inputs]) for layer in added]
    if isinstance(first := layers[0], TargetMeans):
        plain, coded = np.split(owners, [first.width - first.n_coded])
        owners = np.r_[plain, coded.repeat(first.table.shape[1])]
    used, rng = np.unique(owners), np.random.default_rng(0)
    forwards = [
        rng.permutation(used) for _ in range(np.clip(_STEPS // len(used) // 2, 1, _MOST_PAIRS))
    ]
    orders = np.vstack([forwards, np.fliplr(forwards)])
    model = network.output()
    if not isinstance(last := network.readout, Readout):  # as the evidence of conceptors is not
        same = Readout(np.eye(last.shape[1]), np.zeros(last.shape[1]))
        model = replace(model, hidden=(*model.hidden, last), readout=same)
    lower = tuple(takewhile(lambda each: isinstance(each, Clip | TargetMeans), model.lower))
    model = replace(model, lower=model.lower[len(lower) :])
    typical = _typical_row(layers[isinstance(first, TargetMeans) :])
    means = network.mean_contributions
    layer = Contributions(
        lower, model, typical, owners, added_owners, orders, len(groups), output, means
    )
    names = [*groups, "baseline" + "_" * ("baseline" in groups)]
    return (layer,), names


def _typical_row(layers: Chain) -> np.ndarray:
    """Give the input that the first layers scale to zero."""
    first, second = layers[0], layers[1:2] and layers[1]
    if isinstance(first, Compress) and isinstance(second, Scale):
        return np.asarray(replace(first, is_inverse=True)(second.shift[None])[0])
    return np.asarray(first.shift if isinstance(first, Scale) else np.zeros(first.shape[0]))
