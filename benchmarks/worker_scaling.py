"""What a cluster costs: speed-up, traffic, many chunks, memory over time, and the forecast."""

import gc
import statistics
import tempfile
import warnings

import dask.array as da
import numpy as np
import psutil
from common import machine, seconds
from distributed import Client
from sklearn.exceptions import ConvergenceWarning

import delm
from delm.cli.options import local_cluster, start_workers
from delm.trainers.moelm.objective import Objective

MODELS = {
    "ELM": delm.ELMClassifier(1500, alpha=1.0, random_state=0, verbose=False),
    "MO-ELMAE": delm.MOELMAutoencoder(
        500, start="random", max_iter=1, random_state=0, verbose=False
    ),
}
N_ROWS = 400_000


def products(count):
    A = np.ones((1500, 1500), "f4")
    for _ in range(count):
        A @ (A + 1)


def on_each(client, count):
    return seconds(lambda: client.run(products, count))


def speed_up(data):
    with start_workers(1, 1, None) as one, start_workers(2, 1, None) as two:
        with Client(one) as first, Client(two) as second:
            gains = [on_each(first, 60) / on_each(second, 30) for _ in range(3)]
        print(f"Bare matrix products: {statistics.median(gains):.2f}x")
        for name, model in MODELS.items():
            times, forecasts = {one: [], two: []}, {}
            for cluster in (one, two) * 3:
                with Client(cluster):
                    times[cluster].append(seconds(lambda model=model: model.fit(*data)))
                    forecasts[cluster] = model.plan(*data).totals["seconds"]
            slow, fast = map(statistics.median, times.values())
            print(
                f"{name}: {slow:.1f} s on one worker, {fast:.1f} s on two: {slow / fast:.2f}x "
                f"(target 1.8x). Forecast: {forecasts[one]:.1f} s and {forecasts[two]:.1f} s."
            )


def traffic(X, y):
    def received(dask_worker):
        return sum(entry["total"] for entry in dask_worker.transfer_incoming_log)

    with local_cluster(4, threads=2) as client:
        for n_rows in (N_ROWS // 10, N_ROWS):
            before = sum(client.run(received).values())
            MODELS["ELM"].fit(X[:n_rows], y[:n_rows])
            moved = sum(client.run(received).values()) - before
            print(
                f"{n_rows:,} rows on 4 workers of 2 threads: {moved / 1e6:.1f} MB between workers"
            )


def many_chunks():
    X = da.random.default_rng(0).random((1_000_000, 8), chunks=(10, 8), dtype="f4")
    y = da.arange(len(X), chunks=100_000) % 2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        took = seconds(lambda: delm.ELMClassifier(100, alpha=1.0, verbose=False).fit(X, y))
    count = sum("large graph" in str(warning.message) for warning in caught)
    print(f"{X.npartitions:,} chunks: {took:.0f} s, {count} warnings of a large graph")


def memory_over_time(client, X, y):
    sizes, evaluate = [], Objective.evaluate

    def measuring(*arguments, **options):
        sizes.append(None)
        if len(sizes) in (100, 1100):
            gc.collect()
            sizes[-1] = resident(), max(client.run(resident).values())
        return evaluate(*arguments, **options)

    Objective.evaluate = measuring
    model = delm.MOELMAutoencoder(300, max_iter=100, tol=0, early_stopping=False, verbose=False)
    model.fit(X[:4000], y[:4000])
    Objective.evaluate = evaluate
    for count, (driver, worker) in zip((100, 1100), filter(None, sizes), strict=True):
        print(
            f"After {count:,} evaluations: driver {driver:.0f} MB, largest worker {worker:.0f} MB"
        )


def resident():
    return psutil.Process().memory_info().rss / 1e6


def main():
    print(machine())
    warnings.simplefilter("ignore", ConvergenceWarning)
    X = np.random.default_rng(0).standard_normal((N_ROWS, 100), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        delm.write_dataset(f"{folder}/data", X, (X[:, :5] * X[:, 5:10]).argmax(axis=1))
        data = delm.open_dataset(f"{folder}/data")
        speed_up(data)
        traffic(*data)
        with local_cluster(2, threads=1) as client:
            memory_over_time(client, *data)
            many_chunks()


if __name__ == "__main__":
    main()
