"""Frozen features under the default ELM: series, text, images, and many classes.

    python benchmarks/extractors.py [series] [long] [columns] [banking] [clinc] [cifar] [classes]

It needs the `peers` and `pretrained` extras, and downloads two networks from the Hugging Face hub.
"""

import argparse
import io
import json
import os
import tempfile
import time
import warnings
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
from common import machine, peak_memory, seconds
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from PIL import Image
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegressionCV, RidgeClassifier
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import delm

HOME = Path(os.environ["DELM_DATA"])
SENTENCES = delm.PretrainedFeatures("Xenova/all-MiniLM-L6-v2")


def scored(model, X, y, X_test, y_test):
    """The accuracy, and the seconds of fitting and predicting."""
    started = time.perf_counter()
    accuracy = np.mean(np.ravel(model.fit(X, y).predict(X_test)) == y_test)
    return accuracy, time.perf_counter() - started


def series(folder):
    from aeon.classification.convolution_based import MiniRocketClassifier

    found, glitched = [], []
    for i, path in enumerate([HOME / "series/Adiac.npz", *sorted(HOME.glob("series/*.npz"))]):
        data = [np.load(path)[name] for name in ("X_train", "y_train", "X_test", "y_test")]
        own = delm.ELMClassifier(features=delm.RocketFeatures(channels="first"), random_state=0)
        with threadpool_limits(1), delm.config(threads=1):
            pair = [scored(model, *data) for model in (own, MiniRocketClassifier(random_state=0))]
        if i:  # the first only compiles
            found.append(pair)
            glitched.append(own.score(with_glitches(data[2]), data[3]))
            print(f"{path.stem}: {np.round(pair, 3).tolist()}", flush=True)
    (accuracy, took), (theirs, their_time) = np.mean(found, axis=0)
    print(
        f"Series: {accuracy:.3f} against aeon's {theirs:.3f}, in {took / their_time:.2f}× its time"
    )
    print(f"With a glitch in each test case: {np.mean(glitched):.3f}")


def with_glitches(X):
    """One reading of each case is 40 standard deviations above the mean."""
    X, steps = X.copy(), np.random.default_rng(0).integers(X.shape[2], size=len(X))
    X[np.arange(len(X)), 0, steps] = X.mean() + 40 * X.std()
    return X


def waves(block_id):
    """Noisy waves of 100 steps, and last which of five periods each has."""
    rng = np.random.default_rng(block_id[0])
    kinds = rng.integers(5, size=(10_000, 1))
    X = np.sin(np.arange(100) / (2 + kinds / 5) + 7 * rng.random(kinds.shape))
    return np.c_[X + rng.normal(size=X.shape), kinds].astype("f4")


def long(folder):
    rows = da.map_blocks(waves, chunks=((10_000,) * 20, (101,)), dtype="f4")
    delm.write_dataset(f"{folder}/waves", rows[:, :100, None], rows[:, 100].astype(int))
    model, test = delm.ELMClassifier(features=delm.RocketFeatures(), random_state=0), waves([99])
    with delm.config(memory_limit="3GB"):
        took = seconds(lambda: model.fit(*delm.open_dataset(f"{folder}/waves")))
    accuracy = model.score(test[:, :100], test[:, 100].astype(int))
    print(f"200,000 series: {accuracy:.1%} in {took:.0f} s, within {peak_memory() / 1e9:.1f} GB")


def texts(name):
    rows = pd.read_parquet(HOME / f"texts/{name}.parquet")
    parts = (rows[rows.split == split] for split in ("train", "test"))
    return [column for part in parts for column in (part.text, part.label)]


def banking(folder):
    model = delm.ELMClassifier(features=SENTENCES, random_state=0)
    print("Banking77: {:.2%} in {:.0f} s".format(*scored(model, *texts("banking77"))), flush=True)


def columns(folder):
    """Banking77's text beside two columns of noise. CatBoost gets only the first ten intents."""
    from catboost import CatBoostClassifier

    rng, (text, y, text_test, y_test) = np.random.default_rng(0), texts("banking77")
    X, X_test = (
        each.to_frame().assign(a=rng.normal(size=len(each)), b=rng.normal(size=len(each)))
        for each in (text, text_test)
    )
    own = {"features": {"text": delm.TextFeatures()}, "random_state": 0}
    models = {"ELM": delm.ELMClassifier(**own), "MLMO-ELM": delm.MLMOELMClassifier(**own)}
    peer = CatBoostClassifier(text_features=["text"], verbose=0, allow_writing_files=False)
    for count, chosen in [(10, models | {"CatBoost": peer}), (77, models)]:
        train, test = (each.isin(np.unique(y)[:count]) for each in (y, y_test))
        for name, model in chosen.items():
            accuracy, took = scored(model, X[train], y[train], X_test[test], y_test[test])
            print(f"{count} intents, {name}: {accuracy:.1%} in {took:.0f} s", flush=True)


def clinc(folder):
    X, y, X_test, y_test = texts("clinc150")
    whole, stream = (delm.ELMClassifier(features=SENTENCES, random_state=0) for _ in range(2))
    for classes in np.unique(y).reshape(-1, 10):
        stream.partial_fit(X[y.isin(classes)], y[y.isin(classes)])
    scores = [model.score(X_test, y_test) for model in (stream, whole.fit(X, y))]
    print("CLINC150: {:.2%} ten classes at a time, and {:.2%} at once".format(*scores), flush=True)


def resnet(folder):
    """Write timm's ResNet-18, up to its last feature maps, as ONNX for images of 64 × 64."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    nodes = []

    def node(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def convolved(X, name, norm, stride=1):
        pads = [weights[f"{name}.weight"].shape[-1] // 2] * 4
        X = node("Conv", X, f"{name}.weight", strides=[stride] * 2, pads=pads)
        parts = "weight", "bias", "running_mean", "running_var"
        return node("BatchNormalization", X, *(f"{norm}.{part}" for part in parts))

    X = node("Relu", convolved("images", "conv1", "bn1", 2))
    X = node("MaxPool", X, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{i}.{j}" for i in range(1, 5) for j in range(2)):
        stride = 1 + (f"{block}.downsample.0.weight" in weights)
        Z = node("Relu", convolved(X, f"{block}.conv1", f"{block}.bn1", stride))
        if stride > 1:
            X = convolved(X, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        X = node("Relu", node("Add", X, convolved(Z, f"{block}.conv2", f"{block}.bn2")))
    used = [numpy_helper.from_array(weights[k], k) for n in nodes for k in n.input if k in weights]
    ends = [
        [helper.make_tensor_value_info(name, 1, ["n", None, None, None])] for name in ("images", X)
    ]
    graph = helper.make_graph(nodes, "resnet18", *ends, used)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    Path(folder, "model.onnx").write_bytes(model.SerializeToString())
    scaling = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(scaling | {"size": 64}))
    return delm.PretrainedFeatures(folder)


def cifar(folder):
    data = []
    for split in ("train", "test"):
        rows = pd.read_parquet(HOME / f"cifar10/{split}.parquet").sample(frac=1, random_state=0)
        data += [np.array([Image.open(io.BytesIO(each)) for each in rows.image]), rows.label]
    X, y, X_test, y_test = data
    model = delm.ELMClassifier(features=(features := resnet(folder)), random_state=0)
    accuracy, took = scored(model, *data)
    scaler = StandardScaler()
    H, H_test = scaler.fit_transform(features.fit_transform(X)), features.transform(X_test)
    probe = LogisticRegressionCV(Cs=[1e-3, 3e-3, 1e-2, 1e-1], cv=3).fit(H, y)
    theirs = probe.score(scaler.transform(H_test), y_test)
    print(f"CIFAR-10: {accuracy:.2%} in {took:.0f} s, against a tuned probe's {theirs:.2%}")


def classes(folder):
    rng = np.random.default_rng(0)
    for n_rows, width, spread in [(20_000, 384, 3.6), (3000, 10_000, 9)]:
        y = rng.integers(1000, size=n_rows + 2000)
        X = rng.standard_normal((1000, width), "f4")[y]
        X += spread * rng.standard_normal(X.shape, "f4")
        data = X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]
        models = delm.ELMClassifier(random_state=0), delm.ELMClassifier(0), RidgeClassifier()
        cells = ["{:.1%} in {:.1f} s".format(*scored(model, *data)) for model in models]
        print(f"1,000 classes, {n_rows:,} × {width:,}; default, n_hidden=0, scikit-learn: {cells}")


if __name__ == "__main__":
    works = {
        each.__name__: each for each in (long, series, columns, banking, clinc, cifar, classes)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(works))
    print(machine())
    warnings.simplefilter("ignore")
    for name in parser.parse_args().works:
        with tempfile.TemporaryDirectory() as folder:
            works[name](folder)
