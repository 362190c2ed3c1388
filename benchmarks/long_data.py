"""The default MLMO-ELM on long data: beside LightGBM, and with more workers or threads.

python benchmarks/long_data.py [poker] [flights] [parquet] [workers] [threads]
"""

import argparse
import tempfile
import time
import warnings
from functools import partial

import dask.array as da
import dask.dataframe as dd
import lightgbm
import numpy as np
import pandas as pd
from common import local_workers, machine, peak_memory, seconds
from public_tables import HOME, PATHS, TABLES, for_peers, load
from sklearn.datasets import make_friedman1
from sklearn.metrics import root_mean_squared_error
from threadpoolctl import threadpool_limits

import delm

BLOCK_ROWS = 100_000


def poker_hands(n_rows, seed):
    """Five cards, each a suit and a rank, and the kind of hand that they make."""
    cards = np.random.default_rng(seed).random((n_rows, 52), "f4").argsort(axis=1)[:, :5]
    suits, ranks = np.divmod(cards, 13)
    ordered = np.sort(ranks, axis=1)
    n_pairs = (ranks[:, :, None] == ranks[:, None]).sum(axis=(1, 2)) // 2 - 2
    is_straight = (n_pairs == 0) & (np.ptp(ranks, axis=1) == 4)
    is_straight |= (ordered == [0, 9, 10, 11, 12]).all(axis=1)
    kinds = n_pairs + 7 * is_straight + 8 * (np.ptp(suits, axis=1) == 0)
    return pd.DataFrame(np.c_[suits, ranks]), pd.Series(kinds)


def rule(block_id):
    """Twelve Gaussian columns, and last the sign of a sum of twelve waves with varying heights."""
    X = np.random.default_rng([1, block_id[0]]).standard_normal((BLOCK_ROWS, 12), "f4")
    A, B, C = np.random.default_rng(99).standard_normal((3, 12, 12)).astype("f4") / 12**0.5
    return np.c_[X, (np.sin(1.5 * X @ A) * np.abs(X @ B)) @ C[0] > 0].astype("f4")


def stored_rule(path, n_rows):
    rows = da.map_blocks(rule, chunks=((BLOCK_ROWS,) * (n_rows // BLOCK_ROWS), (13,)), dtype="f4")
    delm.write_dataset(path, rows[:, :12], rows[:, 12].astype("i1"))
    return delm.open_dataset(path)


def processor_seconds(function):
    with threadpool_limits(1), delm.config(threads=1):
        started = time.process_time()
        return function(), time.process_time() - started


def stopped_early(model, X, y):
    X, n, stop = for_peers(X), len(X) // 10, lightgbm.early_stopping(50, verbose=False)
    model.set_params(n_estimators=5000, learning_rate=0.05, n_jobs=1, verbose=-1)
    return model.fit(X[n:], y[n:], eval_set=[(X[:n], y[:n])], callbacks=[stop])


def poker(folder):
    for n_rows in (200_000, 1_500_000):
        model, rows = delm.MLMOELMClassifier(random_state=0), poker_hands(n_rows, 0)
        took = seconds(partial(model.fit, *rows))
        error = 1 - model.score(*poker_hands(500_000, 1))
        print(f"Poker, {n_rows:,} hands: {error:.4%} error in {took:.0f} s", flush=True)


def flights(folder):
    X = pd.read_parquet(HOME / "long/flights.parquet").sample(frac=1, random_state=1)
    y, n = X.pop("target"), 3 * len(X) // 4
    boosting = lightgbm.LGBMClassifier(num_leaves=127)
    peer, theirs = processor_seconds(lambda: stopped_early(boosting, X[:n], y[:n]))
    model, ours = processor_seconds(
        lambda: delm.MLMOELMClassifier(random_state=0).fit(X[:n], y[:n])
    )
    print(
        f"The flights: {1 - model.score(X[n:], y[n:]):.2%} error in {ours:.1f} s, against "
        f"LightGBM's {1 - peer.score(for_peers(X[n:]), y[n:]):.2%} in {theirs:.1f} s",
        flush=True,
    )


def sales(index):
    """Friedman #1, and the effect of one of 50 shops."""
    X, y = make_friedman1(BLOCK_ROWS, noise=1, random_state=index)
    shops = np.random.default_rng(index).integers(50, size=BLOCK_ROWS)
    frame = pd.DataFrame(X.astype("f4")).add_prefix("x")
    return frame.assign(shop=pd.Series(shops).map("s{}".format), y=y + np.sin(shops) * X[:, 0] * 3)


def parquet(folder):
    for index in range(30):
        sales(index).to_parquet(f"{folder}/{index}.parquet")
    test = sales(30)
    truth = test.pop("y")

    def ours():
        frame = dd.read_parquet(folder)
        return delm.MLMOELMRegressor(random_state=0).fit(frame.drop(columns="y"), frame.y)

    def theirs():
        frame = pd.read_parquet(folder)
        model = lightgbm.LGBMRegressor(n_jobs=1, verbose=-1)
        return model.fit(for_peers(frame.drop(columns="y")), frame.y)

    for name, fit, rows in [("MLMO-ELM", ours, test), ("LightGBM", theirs, for_peers(test))]:
        model, took = processor_seconds(fit)
        error = root_mean_squared_error(truth, model.predict(rows))
        print(f"3 million rows of Parquet, {name}: RMSE {error:.4f} in {took:.0f} s", flush=True)


def on_workers(n_workers, X, y):
    model, test = delm.MLMOELMClassifier(random_state=0), np.vstack([rule([998]), rule([997])])
    with local_workers(n_workers, "1GB") as client:
        before = time.process_time()
        took = seconds(lambda: model.fit(X, y))
        share, peak = (time.process_time() - before) / took, max(client.run(peak_memory).values())
    error = 1 - model.score(test[:, :12], test[:, 12].astype("i1"))
    print(
        f"{len(X):,} rows, {n_workers} worker(s): {error:.3%} error in {took:.0f} s. The driver "
        f"and the scheduler took {share:.0%} of a core, and a worker peaked at {peak / 1e6:.0f} MB",
        flush=True,
    )


def workers(folder):
    X, y = stored_rule(f"{folder}/rows", 3_000_000)
    for n_workers in (1, 2):
        on_workers(n_workers, X, y)


def threads(folder):
    """Compare two threads with one, on the 22 larger public tables."""
    gains = []
    for table in (name for name in TABLES if PATHS.get(name, HOME).parent.name != "more_tables"):
        X, y, *_ = load(table)
        kind = delm.MLMOELMRegressor if y.dtype.kind == "f" else delm.MLMOELMClassifier
        times = []
        for n_threads in (1, 2):
            with threadpool_limits(n_threads), delm.config(threads=n_threads):
                times.append(seconds(partial(kind(random_state=0).fit, X, y)))
        gains.append(times[0] / times[1])
    mean = np.exp(np.mean(np.log(gains)))
    print(f"Two threads are {mean:.2f}× as fast as one ({min(gains):.2f} to {max(gains):.2f})")


if __name__ == "__main__":
    every_work = (poker, flights, parquet, workers, threads)
    works = {each.__name__: each for each in every_work}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(works))
    print(machine())
    warnings.simplefilter("ignore")
    delm.MLMOELMClassifier(max_iter=1).fit(*poker_hands(2000, 0))  # compiling is not timed
    for name in parser.parse_args().works:
        with tempfile.TemporaryDirectory() as folder:
            works[name](folder)
