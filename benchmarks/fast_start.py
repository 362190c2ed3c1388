"""The time to a good answer on larger data: MLMO-ELM on images, and an ELM on many categories.

    python benchmarks/fast_start.py [ocr] [mnist] [categories]

The last writes 20 million rows to a temporary folder, and trains on two workers of 1 GB.
"""

import sys
import tempfile
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
from common import local_workers, machine, peak_memory, seconds
from sklearn.neural_network import MLPClassifier

import delm

N_ROWS, BLOCK_ROWS = 20_000_000, 200_000


def timed(model, *data):
    return seconds(lambda: model.fit(*data))


def flat(load):
    return [(X.reshape(len(X), -1).astype("f4"), y) for X, y in map(load, ("train", "test"))]


def rmse(model, X, y):
    return np.sqrt(np.mean(np.square(model.predict(X) - y)))


def ocr():
    train, test = flat(delm.datasets.load_ocr)
    for sizes in ("auto", (200, 3000)):
        model = delm.MLMOELMClassifier(sizes, random_state=0)
        took = timed(model, *train)
        print(f"OCR, sizes {sizes}: {model.score(*test):.2%} in {took:.0f} s", flush=True)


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
    in_memory = {"ocr": ocr, "mnist": mnist}
    on_disk = {"categories": categories}
    for name in sys.argv[1:] or [*in_memory, *on_disk]:
        with tempfile.TemporaryDirectory() as folder:
            in_memory[name]() if name in in_memory else on_disk[name](folder)
