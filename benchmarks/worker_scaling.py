"""What a cluster costs: traffic, many chunks, memory over time, and the forecast."""

import gc
import tempfile
import warnings

import dask.array as da
import numpy as np
import psutil
from common import machine, seconds
from sklearn.exceptions import ConvergenceWarning

import delm
from delm.cli.options import local_cluster
from delm.methods.moelm.objective import LayerObjective

MODELS = {
    "ELM": delm.ELMClassifier(1500, alpha=1.0, random_state=0, verbose=False),
    "MO-ELMAE": delm.MOELMAutoencoder(
        500, start="random", max_iter=1, random_state=0, verbose=False
    ),
}
N_ROWS = 400_000


def forecasts(data):
    for n_workers in (1, 2):
        with local_cluster(n_workers, threads=1):
            for name, model in MODELS.items():
                took = seconds(lambda model=model: model.fit(*data))
                forecast = model.plan(*data).totals["seconds"]
                print(f"{name} on {n_workers} workers: {took:.1f} s; forecast {forecast:.1f} s")


def traffic(X, y):
    def sent(dask_worker):
        return sum(entry["total"] for entry in dask_worker.transfer_outgoing_log)

    with local_cluster(4, threads=2) as client:
        for n_rows in (N_ROWS // 10, N_ROWS):
            before = sum(client.run(sent).values())
            MODELS["ELM"].fit(X[:n_rows], y[:n_rows])
            moved = sum(client.run(sent).values()) - before
            print(
                f"{n_rows:,} rows on 4 workers of 2 threads: {moved / 1e6:.1f} MB sent by workers"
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
    sizes, evaluate = [], LayerObjective.evaluate

    def measuring(*arguments, **options):
        sizes.append(None)
        if len(sizes) in (100, 1100):
            gc.collect()
            sizes[-1] = resident(), max(client.run(resident).values())
        return evaluate(*arguments, **options)

    LayerObjective.evaluate = measuring
    model = delm.MOELMAutoencoder(
        300, start="random", max_iter=100, tol=0, early_stopping=False, verbose=False
    )
    model.fit(X[:4000], y[:4000])
    LayerObjective.evaluate = evaluate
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
        traffic(*data)
        forecasts(data)
        with local_cluster(2, threads=1) as client:
            memory_over_time(client, *data)
            many_chunks()


if __name__ == "__main__":
    main()
