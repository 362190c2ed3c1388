"""Permutation importance: the rise in loss when one of the user's columns is shuffled."""

from math import prod
from typing import TYPE_CHECKING

import numpy as np

from delm.data.batch import Batch
from delm.data.dataset import prepare
from delm.engine.mapping import RowMap, map_rows
from delm.engine.progress import progress_bar
from delm.evaluation.metrics import own_loss_values
from delm.evaluation.outputs import Scorer
from delm.fitting.sampling import max_sample_rows
from delm.fitting.targets import log_losses
from delm.input_types import ColumnName
from delm.losses import Quantile, Tweedie
from delm.model import Network

if TYPE_CHECKING:
    import pandas as pd

# The sample shrinks, down to the fewest rows, to keep all the predictions within these flops.
_FLOPS, _FEWEST_ROWS = 5e11, 200
# A small sample is shuffled several times, until each column has had about this many rows.
_STEADY_ROWS, _MOST_SHUFFLES = 5000, 10


def permutation_importance(scorer: Scorer, batch: Batch) -> "pd.Series":
    import pandas as pd

    network, targets = scorer.network, scorer.targets
    if not network.input_spec.has_columns:
        raise ValueError("Sequences and extracted features have no columns to shuffle.")
    layers = scorer.layers()
    groups = columns_of(network)
    affordable = max(_FEWEST_ROWS, int(_FLOPS / len(groups) / sum(each.flops for each in layers)))
    rows = scorer.sample(batch, min(affordable, max_sample_rows(layers[0].shape[0])), ())
    rows = prepare(rows, (targets,))
    if np.ptp(rows.weights):  # resample by weight, since shuffling treats all rows alike
        size, totals = max(len(rows), min(_STEADY_ROWS, affordable)), np.cumsum(rows.weights)
        rows = rows[totals[:-1].searchsorted((np.arange(size) + 0.5) * totals[-1] / size)]
    outputs = RowMap(layers, np.asarray)
    shares = np.full(len(rows), 1 / len(rows))
    T = targets.matrix(rows.y, np.dtype(np.float64))

    def loss(X: np.ndarray) -> float:
        found = np.asarray(map_rows(X, outputs))
        if isinstance(scorer.recipe.loss, Tweedie | Quantile):
            return float(shares @ own_loss_values(scorer.recipe.loss, found, T))
        if scorer.task == "regression":
            return float(shares @ np.square(found - T).mean(axis=1))
        return float(
            shares @ log_losses(scorer.probabilities(found), T > 0, scorer.task == "multilabel")
        )

    rng = np.random.default_rng(network.seed)
    n_shuffles = int(np.clip(min(_STEADY_ROWS, affordable) // len(rows), 1, _MOST_SHUFFLES))
    permutations = [rng.permutation(len(rows)) for _ in range(n_shuffles)]
    X = rows.X.copy()
    before = loss(rows.X)
    rises = dict.fromkeys(groups, 0.0)
    with progress_bar(scorer.recipe.verbose, "Shuffling", len(groups), "columns") as bar:
        for name, places in groups.items():
            for order in permutations if places else ():
                X[:, places] = rows.X[:, places][order]
                rises[name] += (loss(X) - before) / n_shuffles
            X[:, places] = rows.X[:, places]
            bar.update()
    return pd.Series(rises, name="importance")


def columns_of(network: Network) -> dict[ColumnName, list[int]]:
    """Map each of the user's columns to its indices in an encoded row, or to [] if unused."""
    input_spec = network.input_spec
    if (encoding := input_spec.encoding) is None:
        names = (
            (input_spec.labels and input_spec.labels.columns)
            or _feature_coordinates(network)
            or range(prod(input_spec.shape))
        )
        return {name: [i] for i, name in enumerate(names)}
    groups: dict[ColumnName, list[int]] = {name: [] for name in encoding.columns}
    widths = [(f.name, f.width) for f in encoding.features]
    widths += [(f.name, 1) for f in encoding.features if f.is_coded]
    for place, name in enumerate(name for name, width in widths for _ in range(width)):
        groups[name].append(place)
    return groups


def _feature_coordinates(network: Network) -> list[ColumnName] | None:
    """Return the coordinates of a DataArray's only feature dimension, if it has just one."""
    axes = list(network.grid.variables.get(None, {}).values()) if network.grid else []
    return axes[0] if len(axes) == 1 and isinstance(axes[0], list) else None
