"""Shapley values for `explain`: how much each column contributes to a row's score."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from delm.evaluation.importance import columns_of
from delm.fitting.results import Fitted
from delm.input_types import ColumnName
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
# Permutations of the columns come in reversed pairs, and have about this many steps in all.
_STEPS, _MOST_PAIRS = 128, 8
_TILE_VALUES = 2**19
# The mean contributions use as many rows as these flops allow, and are skipped below 50 rows.
_FLOPS_FOR_MEANS, _FEWEST_ROWS = 3e10, 50


@dataclass(frozen=True, eq=False)
class Contributions(NumPyLayer):
    """A layer that maps a row to the Shapley value of each of the user's columns, and a baseline.

    Starting from a typical row, the columns take their real values one at a time, in several
    orders. A column's value is the mean change in the score that it causes, so the values sum to
    the whole change. Their `means` over the training rows are subtracted from the values and added
    to the baseline, so that an average row has values of 0.

    Attributes
    ----------
    lower, model
        The first layers, which treat each column on its own, and the rest of the network.
    typical, owners
        A typical output of `lower`, and the user's column that each of its values comes from.
    added_owners
        For each interaction effect and offset that the model adds, the user's columns it reads.
    orders
        The permutations of the user's columns, one in each row.
    output
        The index of the output to explain, or None for each row's highest.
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
        """Yield a slice of X and its uncentred values, of shape (n, n_columns + 1, n_outputs)."""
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
        """Return the scores as each column of `order` is set: (n_rows, n_steps + 1, n_outputs)."""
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
    """Compute a fit's mean Shapley values from its kept training rows, and drop the rows.

    The fit is changed in place, and returned.
    """
    rows = fitted.training_rows
    if rows is None:
        return fitted
    if fitted.network.input_spec.has_columns and len(columns_of(fitted.network)) <= _MOST_COLUMNS:
        ((layer,), _) = explaining(fitted.network, None)
        layer = replace(layer, orders=layer.orders[[0, len(layer.orders) // 2]])  # one pair
        n_rows = int(_FLOPS_FOR_MEANS / layer.flops)
        if n_rows >= _FEWEST_ROWS:
            rows = rows[:n_rows]
            weights, found = rows.weights / rows.weights.sum(), layer.by_output(rows.X)
            means = sum(np.tensordot(weights[at], shares[:, :-1], 1) for at, shares in found)
            fitted.network = replace(fitted.network, mean_contributions=np.asarray(means))
    fitted.training_rows = None
    return fitted


def explaining(
    network: Network, output: int | None
) -> tuple[tuple[Contributions], list[ColumnName]]:
    """Return a chain of one `Contributions` layer for a network, and its output columns' names."""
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
    first = layers[0]
    if isinstance(first, TargetMeans):
        plain, coded = np.split(owners, [first.width - first.n_coded])
        owners = np.r_[plain, coded.repeat(first.table.shape[1])]
    used, rng = np.unique(owners), np.random.default_rng(0)
    forwards = [
        rng.permutation(used) for _ in range(np.clip(_STEPS // len(used) // 2, 1, _MOST_PAIRS))
    ]
    orders = np.vstack([forwards, np.fliplr(forwards)])
    model = network.output()
    last = network.readout
    if not isinstance(last, Readout):  # a conceptor classifier ends in an `Evidence` layer
        identity = Readout(np.eye(last.shape[1]), np.zeros(last.shape[1]))
        model = replace(model, hidden=(*model.hidden, last), readout=identity)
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
    """Return the row that the scaling layers map to zero, from which the Shapley paths start."""
    first, second = layers[0], layers[1:2] and layers[1]
    if isinstance(first, Compress) and isinstance(second, Scale):
        return np.asarray(replace(first, is_inverse=True)(second.shift[None])[0])
    return np.asarray(first.shift if isinstance(first, Scale) else np.zeros(first.shape[0]))
