"""Record what a release stores, for test_compatibility.py. Run it with that release installed.

    python tests/stored/record.py tests/stored/RELEASE.zip

The archive holds models, streams, feature stores and unfinished checkpoints, and `answers.npz`:
what the release predicted from each.
"""

import pickle
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import delm
from delm.storage.checkpoints import Checkpoint

_rng = np.random.default_rng(0)
IMAGES = _rng.standard_normal((2400, 3, 3))
Y = np.tanh(IMAGES[:, 0, 0] * IMAGES[:, 1, 1]) + IMAGES[:, 2, 0] + 0.1 * _rng.standard_normal(2400)
LABELS = np.array(["ash", "élm", "oak"])[np.digitize(Y, [-0.5, 0.5])]
WEIGHTS = _rng.uniform(0, 2, 2400)
TABLE = pd.DataFrame(
    {
        "size": np.where(WEIGHTS < 0.2, np.nan, IMAGES[:, 2, 0]),
        "tree": LABELS,
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(2400) % 90, "D"),
        "wait": pd.to_timedelta(np.arange(2400) % 7, "D"),
        "is_wet": pd.array(IMAGES[:, 0, 0] > 0, "boolean"),
    }
)
_shops = _rng.integers(0, 40, 2400)
SHOPS = TABLE.assign(
    shop=[f"shop {i}" for i in _shops],
    opened=pd.date_range("2024-01-01", periods=2400, freq="5h", tz="Asia/Tokyo"),
)
SALES = Y + _rng.standard_normal(40)[_shops]
IDS = {"id": 2**40 + np.arange(50), "code": np.array([f"{i:03}" for i in range(50)], object)}

# For each: the model, its rows, and the entry and the count of offers at which it is stopped.
INTERRUPTED = {
    "minibatches": (delm.MLMOELMRegressor((6, 8), max_iter=4), IMAGES, Y, "start-0", 10),
    "joint rounds": (delm.MLMOELMRegressor((6, 8), max_iter=4), IMAGES, Y, "progress-0", 2),
    "table": (delm.MLMOELMRegressor((6, 8), max_iter=4), SHOPS, SALES, "start-0", 10),
    "layers": (
        delm.MLMOELMRegressor((4, 6), max_iter=2, start="random"),
        IMAGES,
        Y,
        "progress-1",
        5,
    ),
    "table layers": (
        delm.MLMOELMRegressor((4, 6), max_iter=2, start="random"),
        SHOPS,
        SALES,
        "progress-1",
        5,
    ),
    "epochs": (delm.FeedbackAlignmentRegressor(6, max_iter=4), IMAGES, Y, "", 2),
}


def record_models(folder):
    models = {
        "means": delm.ELMRegressor(40, keep_moments=True).fit,
        "means of classes": lambda X, _: delm.ELMClassifier(40).fit(X, LABELS),
        "network": delm.MLMOELMRegressor((8, 12), max_iter=4).fit,
        "stream": lambda X, y: delm.ELMRegressor(40).partial_fit(X[:300], y[:300]),
    }
    answers = {}
    for name, fit in models.items():
        (model := fit(SHOPS, SALES)).save(folder / f"{name}.zarr")
        answers[name] = getattr(model, "predict_proba", model.predict)(SHOPS)
    (folder / "stream.pickle").write_bytes(pickle.dumps(model))
    return answers


def record_stores(folder):
    (model := delm.RandomFeatures(20).fit(TABLE)).save(folder / "extractor.zarr")
    for name in ("features.zarr", "features.parquet"):
        delm.write_features(folder / name, model, TABLE[:50], keep=IDS)
    SHOPS.drop(columns="wait").assign(sales=SALES)[:200].to_csv(folder / "shops.csv", index=False)
    delm.convert(folder / "shops.csv", folder / "shops.zarr", target="sales")


def record_checkpoints(folder):
    answers = {}
    offer = Checkpoint.offer
    for name, (model, X, y, entry, count) in INTERRUPTED.items():
        answers[f"resumed {name}"] = model.set_params(random_state=0).fit(X, y).predict(X)
        budget = [None] * (count - 1)

        def stopping(journal, name, contents, entry=entry, budget=budget):
            offer(journal, name, contents)
            if name.startswith(entry):
                budget.pop()

        with mock.patch.object(Checkpoint, "offer", stopping), suppress(IndexError):
            model.set_params(checkpoint=folder / f"checkpoint of {name}").fit(X, y)
    return answers


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    np.random.seed(0)  # noqa: NPY002 - what random_state=None draws from
    with tempfile.TemporaryDirectory() as name, delm.config(threads=1):
        folder = Path(name)
        np.savez_compressed(
            folder / "answers.npz", **record_models(folder), **record_checkpoints(folder)
        )
        record_stores(folder)
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", folder)
