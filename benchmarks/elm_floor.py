"""An ELM on MNIST from zarr, and its predictions, against the bare BLAS calls of the same shapes.

python benchmarks/elm_floor.py [UNITS]

It times hpelm too, from the `peers` extra.
"""

import sys
import tempfile
from functools import partial

import numpy as np
from common import blas_floor, local_workers, machine, report_ratio
from libraries import hpelm_elm

import delm


def main():
    print(machine())
    n_units = int((sys.argv[1:] or [4000])[0])
    repeats = 5 if n_units <= 4000 else 1
    X, y = delm.datasets.load_mnist()
    floor = blas_floor(len(X), X[0].size, n_units)
    model = delm.ELMClassifier(n_units, alpha=10, verbose=False)
    rows = X.reshape(len(X), -1).astype("f4")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/mnist.zarr"
        delm.write_dataset(path, X, y)

        def fit(model=model):
            model.fit(*delm.open_dataset(path))

        def peer():
            scaled, T = (rows - rows.mean(axis=0)) / 66, np.eye(10)[y]
            return hpelm_elm(scaled, T, folder, n_units, "single", False, "sigm", 1, 10)

        report_ratio("fit, threads", fit, floor, repeats, 1.15, warms_up=repeats > 1)
        if n_units > 4000:
            return
        tuning = partial(fit, delm.ELMClassifier(n_units, verbose=False))
        report_ratio("fit, choosing alpha", tuning, floor, repeats, 1.25)
        peers = [peer() for _ in range(repeats)]  # each can be trained once
        report_ratio("fit; floor: hpelm", fit, lambda: peers.pop()(), repeats, 1)
        with local_workers():
            report_ratio("fit, two workers", fit, floor, repeats, 1.3)

    H = np.ones((len(X), n_units), "f4")
    weights = np.ones((rows.shape[1], n_units), "f4")
    coef = np.ones((n_units, 10), "f4")

    def products():
        return np.matmul(rows, weights, out=H) @ coef

    report_ratio("predict", lambda: model.predict(X), products, repeats, 1.2)


if __name__ == "__main__":
    main()
