"""One row's prediction and a fit on 1,000 rows, against a scikit-learn pipeline and LightGBM.

It also times a new process's first fit of MLMO-ELM, with Numba's cache empty and then filled.
"""

import os
import subprocess
import sys
import tempfile

import lightgbm
import numpy as np
from common import machine, report_ratio
from sklearn.datasets import make_friedman1
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import delm

X, y = make_friedman1(1000, 20, noise=1, random_state=0)


def compare(name, own, peer, times):
    def repeated(function):
        return lambda: [function() for _ in range(times)]

    report_ratio(f"{name}, {times} times", repeated(own), repeated(peer), 5, 1)


FIRST_FIT = """
import time, numpy, delm
X, model = numpy.random.default_rng(0).random((1000, 20)), delm.MLMOELMRegressor(random_state=0)
started = time.perf_counter()
model.fit(X, numpy.sin(3 * X[:, 0] * X[:, 1]) + X[:, 2])
print(f"{time.perf_counter() - started:.1f} s")
"""


def first_fits():
    with tempfile.TemporaryDirectory() as cache:
        for name in ("an empty cache", "a filled cache", "a filled cache"):
            print(f"The first fit, with {name}:", end=" ", flush=True)
            variables = os.environ | {"NUMBA_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", FIRST_FIT], env=variables, check=True)


def main():
    print(machine(), "The floor is StandardScaler, RBFSampler and a ridge.", sep="\n")
    for n_units in (100, 1000):
        for alpha, ridge in {1.0: Ridge(), "auto": RidgeCV(np.logspace(-4, 4, 17))}.items():
            own = delm.ELMRegressor(n_units, alpha=alpha)
            peer = make_pipeline(StandardScaler(), RBFSampler(n_components=n_units), ridge)
            fits = (lambda model=model: model.fit(X, y) for model in (own, peer))
            compare(f"fit {n_units} units, alpha {alpha}", *fits, 5)
        predictions = (lambda model=model: model.predict(X[:1]) for model in (own, peer))
        compare(f"one row, {n_units} units", *predictions, 500)
    models = delm.MLMOELMRegressor().fit(X, y), lightgbm.LGBMRegressor(verbose=-1).fit(X, y)
    predictions = (lambda model=model: model.predict(X[:1]) for model in models)
    compare("one row, MLMO-ELM against LightGBM", *predictions, 500)
    first_fits()


if __name__ == "__main__":
    main()
