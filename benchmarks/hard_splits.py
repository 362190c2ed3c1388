"""delm beside LightGBM on the future, on exposure and on quantiles.

    python benchmarks/hard_splits.py [future] [exposure] [quantiles] [explain] [--seeds 3]

Every model has its default settings and one thread. LightGBM stops early, as in public_tables.py.
"""

import argparse
import warnings

import lightgbm
import numpy as np
import pandas as pd
from common import machine, seconds
from public_tables import HOME, MODELS, for_peers, load, measure
from sklearn.compose import make_column_transformer
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_pinball_loss, mean_poisson_deviance
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder
from threadpoolctl import threadpool_limits

import delm

OWN = {"ELM": delm.ELMRegressor, "MLMO-ELM": delm.MLMOELMRegressor}


def boosted(X, y, weights=None, **objective):
    model = lightgbm.LGBMRegressor(n_estimators=5000, learning_rate=0.05, n_jobs=1, verbose=-1)
    X, n, weights = for_peers(X), len(X) // 10, np.ones(len(X)) if weights is None else weights
    judge = {"eval_set": [(X[:n], y[:n])], "eval_sample_weight": [weights[:n]]}
    stop = lightgbm.early_stopping(50, verbose=False)
    return model.set_params(**objective).fit(X[n:], y[n:], weights[n:], callbacks=[stop], **judge)


def future(seeds):
    """Train on the first four fifths of rows that are stored in the order of time."""
    for name in ("tables/bike", "tables/electricity", "long/flights"):
        X = pd.read_parquet(HOME / f"{name}.parquet")
        y, n = X.pop("target"), 4 * len(X) // 5
        order = np.random.default_rng(0).permutation(n)  # so that LightGBM stops on a random tenth
        past, shuffled, later = (X[:n], y[:n]), (X.iloc[order], y.iloc[order]), (X[n:], y[n:])
        found = {
            model: np.mean([measure(MODELS[model], (*rows, *later), s) for s in seeds], axis=0)
            for model, rows in [("LightGBM", shuffled), ("ELM", past), ("MLMO-ELM", past)]
        }
        constant = np.sqrt(np.mean((y[n:] - y[:n].mean()) ** 2)) if y.dtype.kind == "f" else 0.5
        cells = [f"{model} {error:.4g} in {took:.1f} s" for model, (error, took) in found.items()]
        print(f"{name}: a constant {constant:.4g}, {', '.join(cells)}", flush=True)


def exposure(seeds):
    X = pd.read_parquet(HOME / "long/fremtpl2.parquet").sample(frac=1, random_state=0)
    X = X.drop(columns="IDpol", errors="ignore")
    years, n = X.pop("Exposure").to_numpy(), 4 * len(X) // 5
    rates = X.pop("target").to_numpy() / years
    texts = list(X.select_dtypes(exclude="number"))
    encoder = make_column_transformer((OneHotEncoder(), texts), remainder=KBinsDiscretizer(10))
    glm = make_pipeline(encoder, PoissonRegressor(alpha=1e-5, solver="newton-cholesky"))
    rows = X[:n], rates[:n], years[:n]
    predicted = {
        "GLM": lambda: glm.fit(*rows[:2], poissonregressor__sample_weight=rows[2]).predict(X[n:]),
        "LightGBM": lambda: boosted(*rows, objective="poisson").predict(for_peers(X[n:])),
        "MLMO-ELM": lambda: (
            OWN["MLMO-ELM"](loss="poisson", random_state=0).fit(*rows).predict(X[n:])
        ),
    }
    for name, predict in predicted.items():
        deviance = mean_poisson_deviance(rates[n:], predict(), sample_weight=years[n:])
        print(f"fremtpl2, {name}: a deviance of {deviance:.4f}", flush=True)


def quantiles(seeds):
    for name in ("bike", "king_county", "housing"):
        X, y, X_test, y_test = load(name)
        peer = boosted(X, y, objective="quantile", alpha=0.9).predict(for_peers(X_test))
        model = delm.MLMOELMRegressor(loss="quantile", quantile=0.9, random_state=0).fit(X, y)
        own, other = (
            mean_pinball_loss(y_test, p, alpha=0.9) for p in (model.predict(X_test), peer)
        )
        print(f"{name}, the 0.9 quantile: {own / other:.3f}× LightGBM's pinball loss", flush=True)


def explain(seeds):
    X, y, X_test, _ = load("king_county")
    for name, kind in OWN.items():
        model = kind(random_state=0).fit(X, y)
        took = seconds(lambda model=model: model.explain(X_test[:1000]))
        print(f"king_county, {name}: explain takes {took:.2f} ms a row", flush=True)


if __name__ == "__main__":
    works = {each.__name__: each for each in (future, exposure, quantiles, explain)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(works))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print(machine())
    warnings.simplefilter("ignore")
    with threadpool_limits(1), delm.config(threads=1):
        for name in arguments.works:
            works[name](range(arguments.seeds))
