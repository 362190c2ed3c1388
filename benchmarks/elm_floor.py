"""An ELM on MNIST from zarr, and its predictions, against the bare BLAS calls of the same shapes.

python benchmarks/elm_floor.py [UNITS]
"""

import sys
import tempfile

import numpy as np
from common import blas_floor, local_workers, machine, report_ratio

import delm


def main():
    print(machine())
    n_units = int((sys.argv[1:] or [4000])[0])
    repeats, target = (5, 1.1) if n_units <= 4000 else (1, 1.15)
    X, y = delm.datasets.load_mnist()
    floor = blas_floor(len(X), X[0].size, n_units)
    model = delm.ELMClassifier(n_units, alpha=10, dtype="float32", verbose=False)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/mnist.zarr"
        delm.write_dataset(path, X, y)

        def fit():
            model.fit(*delm.open_dataset(path))

        report_ratio("fit, threads", fit, floor, repeats, target, warms_up=repeats > 1)
        if n_units > 4000:
            return
        with local_workers():
            report_ratio("fit, two workers", fit, floor, repeats, 1.3)

    rows = X.reshape(len(X), -1).astype("f4")
    H = np.ones((len(X), n_units), "f4")
    weights = np.ones((rows.shape[1], n_units), "f4")
    coef = np.ones((n_units, 10), "f4")

    def products():
        return np.matmul(rows, weights, out=H) @ coef

    report_ratio("predict", lambda: model.predict(X), products, repeats, 1.2)


if __name__ == "__main__":
    main()
