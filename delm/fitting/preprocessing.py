"""Contrast normalisation and ZCA whitening of images, applied before the first hidden layer."""

import numpy as np

from delm.engine.passes import Engine
from delm.fitting.reductions import Scatter
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, Dense, NormalizeRows, Scale

# This fraction of the mean eigenvalue is added to each, so that whitening does not amplify noise.
WHITENING_FLOOR = 0.1


def check_whitening_fits(engine: Engine, width: int) -> None:
    what = f"Whitening {width:,} columns"
    engine.require(56 * width**2, what, "Down-sample, or set whiten=False.")


def preprocess(
    engine: Engine, data: TrainingData, normalize_rows: bool, whiten: bool, dtype: np.dtype
) -> TrainingData:
    """Add the row normalisation and whitening layers to `data`. Whitening takes one pass."""
    width = data.train.width
    chain: Chain = (NormalizeRows(width, dtype.name),) if normalize_rows else ()
    if whiten:
        rows = data.train.then(*chain)
        moments = engine.reduce(rows, Scatter(width), "Whitening")
        values, vectors = np.linalg.eigh(moments.hh.dense() / moments.weight)
        floor = WHITENING_FLOOR * values.mean() or 1
        zca = vectors / np.sqrt(values + floor) @ vectors.T
        chain += (
            Scale(moments.h_mean.astype(np.result_type(rows.dtype, dtype)), np.ones(width, dtype)),
            Dense(zca.astype(dtype), np.zeros(width, dtype), "identity"),
        )
    return data.preprocessed(chain)
