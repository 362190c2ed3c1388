"""Conjugate gradients against the direct solver, on many rows of few columns.

python benchmarks/solvers.py [ROWS]
"""

import sys

import numpy as np
from common import machine, seconds
from sklearn.datasets import make_friedman1

import delm


def main():
    print(machine())
    n_rows = int((sys.argv[1:] or [1_000_000])[0])
    X, y = make_friedman1(n_rows + 100_000, noise=1, random_state=0)
    X, test = X[:n_rows].astype(np.float32), (X[n_rows:], y[n_rows:])
    for solver in ("cg", "direct"):
        model = delm.ELMRegressor(5000, solver=solver, random_state=0, verbose=False)
        took = seconds(lambda model=model: model.fit(X, y[:n_rows]))
        print(
            f"{solver}: {took:.0f} s in {model.coef_.dtype}, alpha {model.alpha_:.3g}, "
            f"test R² {model.score(*test):.5f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
