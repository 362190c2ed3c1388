"""Record what a release stores, for test_compatibility.py. Run it with that release installed.

    python tests/stored/record.py tests/stored/RELEASE.zip

The archive holds models, streams, feature stores and unfinished checkpoints, and `answers.npz`:
what the release predicted from each. It needs the `test` extra, and Linux.
"""

import json
import pickle
import shutil
import sys
import tempfile
import warnings
from contextlib import chdir, suppress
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

AMOUNTS = np.exp(SALES / 2)
COUNTS = np.floor(AMOUNTS)
SERIES = np.sin(np.arange(40) / (2 + IMAGES[:60, 0, :1] ** 2))[:, :, None] * [1, 2]
WORDS = ["[UNK]", "red", "green", "cat", "dog"]
TEXTS = [f"{WORDS[1 + i % 2]} {WORDS[3 + i // 2 % 2]}" for i in range(60)]
# A model stores its network's absolute path, and this one is that of any working directory.
NETWORK = "/proc/self/cwd/network"

# For each loss: the targets that suit it.
LOSSES = {
    "squared_error": SALES,
    "huber": SALES,
    "quantile": SALES,
    "poisson": COUNTS,
    "tweedie": COUNTS,
    "gamma": AMOUNTS,
    "log_loss": LABELS,
}
ROWS_OF = {"rocket": SERIES, "pretrained": TEXTS}  # the others take SHOPS

# For each: the model, its rows, and the entry and the count of offers at which it is stopped.
INTERRUPTED = {
    "minibatches": (delm.MLMOELMRegressor((6, 8), max_iter=4), IMAGES, Y, "member-0", 5),
    "joint rounds": (delm.MLMOELMRegressor((6, 8), max_iter=4), IMAGES, Y, "progress-0", 2),
    "table": (delm.MLMOELMRegressor((6, 8), max_iter=4), SHOPS, SALES, "member-0", 5),
    "members": (delm.MLMOELMRegressor(), SHOPS, SALES, "member-1", 3),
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


def answer(model, rows):
    """Give all that a model says of some rows, as one array."""
    if hasattr(model, "predict_proba"):
        return model.predict_proba(rows)
    return np.array([model.predict(rows), *model.predict_interval(rows, 0.8)])


def record_defaults_and_losses(folder):
    models = {
        "default regressor": delm.MLMOELMRegressor().fit(SHOPS, SALES),
        "default classifier": delm.MLMOELMClassifier().fit(SHOPS, SALES > 0),
    }
    for loss, y in LOSSES.items():
        kind = "Classifier" if loss == "log_loss" else "Regressor"
        models[f"elm {loss}"] = getattr(delm, f"ELM{kind}")(30, loss=loss).fit(SHOPS, y)
        models[f"mlmo {loss}"] = getattr(delm, f"MLMOELM{kind}")((8, 12), loss=loss).fit(SHOPS, y)
    for name, model in models.items():
        model.save(folder / f"{name}.zarr")
    return {name: answer(model, SHOPS[:60]) for name, model in models.items()}


def write_network(folder):
    """Write a network that gives each word a vector."""
    import onnx
    from onnx import helper

    vectors = onnx.numpy_helper.from_array(IMAGES[: len(WORDS), 0].astype("f4"), "vectors")
    tokens = helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, ["n", "t"])
    gather = helper.make_node("Gather", ["vectors", "input_ids"], ["out"])
    graph = helper.make_graph([gather], "n", [tokens], [onnx.ValueInfoProto(name="out")], [vectors])
    folder.mkdir()
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "model.onnx")
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def record_extractors(folder):
    write_network(folder / "network")
    extractors = {
        "rocket": delm.RocketFeatures(700),
        "pretrained": delm.PretrainedFeatures(NETWORK),
    }
    answers = {}
    for name, extractor in extractors.items():
        with chdir(folder):
            model = delm.ELMClassifier(10, features=extractor).fit(ROWS_OF[name], LABELS[:60])
            model.save(f"{name}.zarr")
            answers[name] = answer(model, ROWS_OF[name])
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
        answers = record_models(folder) | record_defaults_and_losses(folder)
        answers |= record_extractors(folder) | record_checkpoints(folder)
        np.savez_compressed(folder / "answers.npz", **answers)
        record_stores(folder)
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", folder)
