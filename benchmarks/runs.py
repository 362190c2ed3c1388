"""Training runs that are measured in a fresh process each, and remembered between invocations."""

import io
import os
import tempfile
import warnings
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from common import Remembered, peak_memory, seconds
from PIL import Image
from sklearn.exceptions import ConvergenceWarning

import delm

VALIDATION_ROWS = 10_000


def load_cifar10(part="train"):
    """From JPEG copies, so that figures are not comparable with published ones."""
    frame = pd.read_parquet(f"{os.environ['DELM_DATA']}/cifar10/{part}.parquet")
    frame = frame.sample(frac=1, random_state=0)
    (jpegs,) = (column for _, column in frame.items() if isinstance(column.iloc[0], bytes))
    images = np.stack([np.asarray(Image.open(io.BytesIO(each)).convert("RGB")) for each in jpegs])
    return images, frame.label.to_numpy(str)


def measure(model, data, *, on="test", share=1.0):
    """Train on the first `share` of a set's training rows, from zarr, and score.

    With `on="validation"`, the last 10,000 training rows are set aside and scored instead.
    """
    load = load_cifar10 if data == "cifar10" else getattr(delm.datasets, f"load_{data}")
    X, y = load()
    scored = load("test") if on == "test" else (X[-VALIDATION_ROWS:], y[-VALIDATION_ROWS:])
    n_rows = min(round(share * len(X)), len(X) - (on == "validation") * VALIDATION_ROWS)
    with tempfile.TemporaryDirectory() as folder:
        delm.write_dataset(f"{folder}/train.zarr", X[:n_rows], y[:n_rows])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            took = seconds(lambda: model.fit(*delm.open_dataset(f"{folder}/train.zarr")))
    sizes = getattr(model, "hidden_layer_sizes", None) or [model.n_hidden_]
    widths = [model.n_features_in_, *sizes, len(model.classes_)]
    return {
        "accuracy": 100 * model.score(*scored),
        "seconds": took,
        "peak_gb": peak_memory() / 1e9,
        "network": "-".join(map(str, widths)),
        "parameters": sum((n_in + 1) * n_out for n_in, n_out in pairwise(widths)),
    }


def remembered_runs(name):
    """`measure`, with its results kept in build/NAME.json."""
    return partial(Remembered(Path(__file__).parent.parent / f"build/{name}.json"), measure)
