"""An ELM of 4,000 units on MNIST from zarr, against the bare BLAS calls of the same shapes."""

import tempfile

import numpy as np
from common import machine, report_ratio, seconds, two_workers
from scipy.linalg import blas, lapack

import delm

N_UNITS = 4000
REPEATS = 5


def blas_floor(n_rows, n_inputs):
    """sgemm, ssyrk and dpotrf on all cores, into memory that is already mapped."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_inputs, n_rows), np.float32).T
    W = rng.standard_normal((N_UNITS, n_inputs), np.float32).T
    H, G = np.ones((n_rows, N_UNITS), "f4", "F"), np.ones((N_UNITS, N_UNITS), "f4", "F")
    A = np.asfortranarray(np.eye(N_UNITS))  # its own factor, so it needs no resetting

    def floor():
        blas.sgemm(1, X, W, c=H, overwrite_c=True)
        blas.ssyrk(1, H, c=G, trans=1, overwrite_c=True)
        lapack.dpotrf(A, lower=True, clean=False, overwrite_a=True)

    return floor


def main():
    print(machine())
    X, y = delm.datasets.load_mnist()
    floor = blas_floor(len(X), X[0].size)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/mnist.zarr"
        delm.write_dataset(path, X, y)

        def fit():
            model = delm.ELMClassifier(N_UNITS, alpha=10, dtype="float32", verbose=False)
            model.fit(*delm.open_dataset(path))

        report_ratio("fixed alpha, threads", fit, floor, REPEATS, 1.2)
        with two_workers():
            report_ratio("fixed alpha, two workers", fit, floor, REPEATS, 1.3)

        for seed in range(3):
            model = delm.ELMClassifier(N_UNITS, random_state=seed)
            took = seconds(lambda model=model: model.fit(*delm.open_dataset(path)))
            accuracy = model.score(*delm.datasets.load_mnist("test"))
            print(f"defaults, seed {seed}: {accuracy:.2%} in {took:.1f} s (target 97.0%)")


if __name__ == "__main__":
    main()
