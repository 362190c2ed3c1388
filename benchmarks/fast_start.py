"""The time to a good answer on larger data: MLMO-ELM beside its random start and a small MLP.

    python benchmarks/fast_start.py [ocr] [mnist] [friedman] [lbfgs] [sorted] [categories]

The last two write 20 million rows to a temporary folder, and train on two workers of 1 GB.
"""

import sys
import tempfile
import warnings
from unittest import mock

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from common import local_workers, machine, peak_memory, seconds
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.neural_network import MLPClassifier, MLPRegressor

import delm
from delm.methods.moelm import descent

N_ROWS, BLOCK_ROWS = 20_000_000, 200_000


def timed(model, *data):
    return seconds(lambda: model.fit(*data))


def flat(load):
    return [(X.reshape(len(X), -1).astype("f4"), y) for X, y in map(load, ("train", "test"))]


def rmse(model, X, y):
    return np.sqrt(np.mean(np.square(model.predict(X) - y)))


def ocr():
    train, test = flat(delm.datasets.load_ocr)
    times = {}
    for name in ("minibatch", "random"):
        model = delm.MLMOELMClassifier((200, 3000), start=name, random_state=0)
        times[name] = took = timed(model, *train)
        print(f"OCR, {name} start: {model.score(*test):.2%} in {took:.0f} s", flush=True)
    print(f"OCR: {times['minibatch'] / times['random']:.2f}× the time")


def mnist():
    (X, y), (X_test, y_test) = flat(delm.datasets.load_mnist)
    peer = MLPClassifier((256,), random_state=0)
    scaled = X / 255
    took = 0
    while not took or peer.score(X_test / 255, y_test) < 0.973:
        took += seconds(lambda: peer.partial_fit(scaled, y, classes=range(10)))
    model = delm.MLMOELMClassifier((128, 128), max_iter=7, random_state=0)
    own = timed(model, X, y)
    print(
        f"MNIST: {1 - model.score(X_test, y_test):.2%} error in {own:.1f} s, which is "
        f"{own / took:.2f}× the MLP's {took:.1f} s to 2.7%"
    )


def friedman():
    train, test = (make_friedman1(n, noise=1, random_state=n) for n in (2_000_000, 200_000))
    peer = MLPRegressor(hidden_layer_sizes=(256,), max_iter=1, random_state=0)
    model = delm.MLMOELMRegressor((32, 64), max_iter=15, random_state=0)
    own, took = timed(model, *train), timed(peer, *train)
    print(
        f"Friedman #1: RMSE {rmse(model, *test):.4f} in {own:.1f} s, which is {own / took:.2f}× "
        f"the {took:.1f} s of the MLP's epoch to {rmse(peer, *test):.4f}"
    )


def lbfgs():
    """What L-BFGS adds after the start."""
    test = make_friedman1(200_000, noise=0, random_state=0)
    model = delm.MLMOELMRegressor((32, 64), start="minibatch", random_state=0)
    for n_rows in (5000, 1_000_000):
        train = make_friedman1(n_rows, noise=1, random_state=n_rows)
        for name, steps_per_round in [("no L-BFGS", 0), ("the default", 10)]:
            with mock.patch.object(descent, "STEPS_PER_ROUND", steps_per_round):
                took = timed(own := clone(model), *train)
            error = rmse(own, *test)
            print(
                f"{n_rows:,} rows, {name}: {error:.4f} from the truth, in {took:.1f} s", flush=True
            )


def sorted_block(block_id):
    """Friedman #1 with its target last, in the order of the first column."""
    rng = np.random.default_rng(block_id[0])
    offset = block_id[0] * BLOCK_ROWS
    X = rng.random((BLOCK_ROWS, 10))
    X[:, 0] = (offset + np.arange(BLOCK_ROWS)) / N_ROWS
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + X[:, 3:5] @ [10, 5]
    return np.c_[X, y + rng.standard_normal(BLOCK_ROWS)].astype("f4")


def sorted_rows(folder):
    chunks = ((BLOCK_ROWS,) * (N_ROWS // BLOCK_ROWS), (11,))
    rows = da.map_blocks(sorted_block, chunks=chunks, dtype="f4")
    delm.write_dataset(f"{folder}/rows", rows[:, :10], rows[:, 10])
    test = make_friedman1(200_000, noise=1, random_state=0)
    model = delm.MLMOELMRegressor((32, 64), random_state=0)
    with local_workers(2, "1GB") as client:
        took = timed(model, *delm.open_dataset(f"{folder}/rows"))
        print(
            f"Sorted rows: RMSE {rmse(model, *test):.4f} over noise of 1, in {took:.0f} s; "
            f"worker peak {max(client.run(peak_memory).values()) / 1e6:.0f} MB",
            flush=True,
        )


def sales(index):
    rng = np.random.default_rng([1, index])
    effects = np.random.default_rng(0).normal(size=100_000)
    shops = rng.integers(100_000, size=BLOCK_ROWS)
    price = rng.lognormal(size=BLOCK_ROWS)
    times = pd.to_datetime(rng.integers(1.6e9, 1.7e9, BLOCK_ROWS), unit="s")
    y = (
        effects[shops]
        + np.sin(times.hour.to_numpy() / 4)
        - np.log(price)
        + rng.normal(size=BLOCK_ROWS)
    )
    return pd.DataFrame(
        {"shop": "s" + pd.Series(shops).astype(str), "time": times, "price": price, "y": y}
    )


def categories(folder):
    test = sales(N_ROWS)
    for n_rows in (N_ROWS // 10, N_ROWS):
        rows = dd.from_map(sales, range(n_rows // BLOCK_ROWS))
        path = f"{folder}/{n_rows}"
        delm.write_dataset(path, rows.drop(columns="y"), rows.y)
        model = delm.ELMRegressor(200, random_state=0)
        with local_workers(2, "1GB") as client:
            took = timed(model, *delm.open_dataset(path))
            peak = max(client.run(peak_memory).values())
        print(
            f"{n_rows:,} rows of 100,000 categories: RMSE {rmse(model, test, test.y):.3f} "
            f"over noise of 1, in {took:.0f} s; worker peak {peak / 1e6:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    print(machine())
    warnings.simplefilter("ignore")
    in_memory = {"ocr": ocr, "mnist": mnist, "friedman": friedman, "lbfgs": lbfgs}
    on_disk = {"sorted": sorted_rows, "categories": categories}
    for name in sys.argv[1:] or [*in_memory, *on_disk]:
        with tempfile.TemporaryDirectory() as folder:
            in_memory[name]() if name in in_memory else on_disk[name](folder)
