"""Time and peak memory for ten times the rows: shifted MNIST, 1,000 units, two 1 GB workers.

The larger set takes about 2.5 GB of disk while this runs.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import dask.array as da
import numpy as np
from common import local_workers, machine, peak_memory, seconds

import delm

SIZES = (800_000, 8_000_000)
BLOCK_ROWS = 20_000


def write_shifted(path, n_rows):
    X, y = delm.datasets.load_mnist()
    shifts = sorted(np.ndindex(13, 13), key=lambda shift: np.hypot(shift[0] - 6, shift[1] - 6))

    def block(block_id):
        lap, start = divmod(block_id[0] * BLOCK_ROWS, len(X))
        shifted = np.roll(X[start : start + BLOCK_ROWS], np.subtract(shifts[lap], 6), axis=(1, 2))
        return shifted.reshape(BLOCK_ROWS, -1)

    chunks = ((BLOCK_ROWS,) * (n_rows // BLOCK_ROWS), (784,))
    delm.write_dataset(
        path, da.map_blocks(block, chunks=chunks, dtype=X.dtype), np.resize(y, n_rows)
    )


def fit(path):
    model = delm.ELMClassifier(1000, random_state=0)
    with local_workers(2, "1GB") as client:
        workers = set(client.nthreads())
        took = seconds(lambda: model.fit(*delm.open_dataset(path)))
        assert set(client.nthreads()) == workers, "a worker was restarted"
        peaks = max(client.run(peak_memory).values()), peak_memory()
    return took, *peaks, model.score(*delm.datasets.load_mnist("test"))


def main():
    print(machine())
    results = []
    for n_rows in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            write_shifted(f"{folder}/rows.zarr", n_rows)
            # A fresh driver, so that its peak is this fit's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                took, worker, driver, accuracy = pool.submit(fit, f"{folder}/rows.zarr").result()
        results.append((took, worker, driver))
        print(
            f"{n_rows:>9,} rows: {took:6.1f} s, worker peak {worker / 1e6:.0f} MB, "
            f"driver peak {driver / 1e6:.0f} MB, accuracy {accuracy:.1%}",
            flush=True,
        )
    time, worker, driver = np.divide(results[1], results[0])
    print(
        f"time {time:.2f}x (target 10.5), worker {worker:.2f}x, driver {driver:.2f}x (target 1.15)"
    )


if __name__ == "__main__":
    main()
