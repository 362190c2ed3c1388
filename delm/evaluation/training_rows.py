"""The features that `fit_transform` returns when categories are target-encoded."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from delm.data.batch import Batch
from delm.data.columns import to_numpy
from delm.engine.arguments import prepare_inputs
from delm.engine.mapping import RowMap, map_rows
from delm.engine.passes import Engine
from delm.fitting.categories import Codes
from delm.fitting.dividing import out_of_fold_means
from delm.fitting.opening import fitted_task, open_batch
from delm.fitting.recipe import Recipe
from delm.model import Network


def out_of_fold_features(recipe: Recipe, network: Network, batch: Batch) -> np.ndarray | da.Array:
    """Return the last hidden layer's output for training rows, with out-of-fold target means."""
    with Engine(recipe.verbose) as engine:
        batch = prepare_inputs(engine, batch, network.grid, network.input_spec.features)
        task = fitted_task(recipe, network)
        rows = open_batch(engine, network, task, batch)
        _, (codes, means) = out_of_fold_means(engine, recipe, network, rows, task)
    X = network.input_spec.open(batch.X, counts_first=True)
    if isinstance(X, da.Array):
        X = X.rechunk({1: -1}).map_blocks(partial(_out_of_fold_codes, codes), dtype=means.dtype)
    else:
        X = codes.pointed(to_numpy(X[:]), np.arange(X.shape[0], dtype=np.uint64))
    finish = partial(np.asarray, dtype=network.dtype)
    return map_rows(X, RowMap((means, *network.layers()[1:]), finish))


def _out_of_fold_codes(codes: Codes, X: np.ndarray, block_info: Any = None) -> np.ndarray:
    """Point the category codes of one Dask block at the means that exclude each row's fold."""
    start = block_info[0]["array-location"][0][0] if block_info else 0
    return codes.pointed(X, np.arange(start, start + len(X), dtype=np.uint64))
