"""What choosing alpha costs on MNIST with 4,000 units, against a fixed alpha and the peers.

The peers get the same hidden layer, where they can take one. It needs `pip install ".[peers]"`.
`--slow` adds RidgeClassifierCV, which takes many minutes.
"""

import contextlib
import io
import statistics
import sys

import numpy as np
from common import machine, seconds
from sklearn.linear_model import RidgeClassifier, RidgeClassifierCV
from sklearn.model_selection import GridSearchCV, ShuffleSplit

import delm

N_UNITS = 4000
ALPHAS = np.logspace(-1, 4, 11)


def main():
    print(machine())
    (X, y) = delm.datasets.load_mnist()
    test = delm.datasets.load_mnist("test")
    tuned = delm.ELMClassifier(N_UNITS, random_state=0, verbose=False)
    fixed = delm.ELMClassifier(N_UNITS, alpha=10, random_state=0, verbose=False)
    times = [[seconds(lambda m=m: m.fit(X, y)) for m in (tuned, fixed)] for _ in range(3)]
    own, plain = map(statistics.median, zip(*times, strict=True))
    print(f"Tuned {own:.1f} s, fixed {plain:.1f} s: {own / plain:.2f}x (target 1.4x)")

    online = fixed.empty_copy().partial_fit(X, y)
    hindsight = {
        alpha: online.empty_copy().set_params(alpha=alpha).merge(online).score(*test)
        for alpha in ALPHAS
    }
    best = max(hindsight, key=hindsight.get)
    print(
        f"Tuned: {tuned.score(*test):.2%} at alpha {tuned.alpha_:.3g}. "
        f"Best in hindsight: {hindsight[best]:.2%} at {best:.3g} (target: within 0.15 points)"
    )

    one_split = ShuffleSplit(1, test_size=0.1, random_state=0)
    peers = {
        "GridSearchCV, one split": lambda: GridSearchCV(
            RidgeClassifier(solver="cholesky"), {"alpha": ALPHAS}, cv=one_split
        ).fit(tuned.transform(X), y),
        "hpelm, one split": lambda: tune_hpelm(X.reshape(len(X), -1) / np.float32(255), y),
    }
    if "--slow" in sys.argv:
        peers["RidgeClassifierCV"] = lambda: RidgeClassifierCV(ALPHAS).fit(tuned.transform(X), y)
    for name, peer in peers.items():
        took = seconds(peer)
        print(f"{name}: {took:.1f} s, {took / own:.1f}x delm's (target 5x)", flush=True)


def tune_hpelm(X, y):
    """It has no search for alpha, so this is the least work that its parts allow."""
    import hpelm

    T, cut = np.eye(10, dtype=np.float32)[y], 54_000
    with contextlib.redirect_stdout(io.StringIO()):
        model = hpelm.ELM(X.shape[1], 10, precision="single", batch=4000, norm=0)
    model.add_neurons(N_UNITS, "sigm")
    solver = model.nnet

    def add(rows):
        for start in rows[::4000]:
            batch = slice(start, min(start + 4000, rows.stop))
            solver.add_batch(X[batch], T[batch])

    def solve(alpha):
        HH, HT = solver.get_corr()
        return solver.solve_corr(HH + alpha * np.eye(N_UNITS, dtype=HH.dtype), HT)

    add(range(cut))
    H = model.project(X[cut:])
    best = max(ALPHAS, key=lambda alpha: np.mean((H @ solve(alpha)).argmax(axis=1) == y[cut:]))
    add(range(cut, len(X)))
    return solve(best)


if __name__ == "__main__":
    main()
