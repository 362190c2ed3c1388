"""delm beside LightGBM on the future, under constraints, with exposure and on quantiles.

    python benchmarks/hard_splits.py [future] [monotone] [exposure] [quantiles] [explain]
        [--seeds 3] [--validation]

--validation is for choosing defaults, as in public_tables.py. Every model has default settings and
one thread. LightGBM stops early.
"""

import argparse
import time
import warnings
from functools import partial

import lightgbm
import numpy as np
import pandas as pd
from common import machine, seconds
from public_tables import HOME, MODELS, for_peers, lightgbm_model, load, measure, own
from sklearn.compose import make_column_transformer
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_pinball_loss, mean_poisson_deviance
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder
from threadpoolctl import threadpool_limits

import delm

OWN = {"ELM": delm.ELMRegressor, "MLMO-ELM": delm.MLMOELMRegressor}


CONSTRAINTS = {
    "give_me_credit": {
        "MonthlyIncome": -1,
        "RevolvingUtilizationOfUnsecuredLines": 1,
        "NumberOfTimes90DaysLate": 1,
        "NumberOfTime30-59DaysPastDueNotWorse": 1,
    },
    "heloc": {"ExternalRiskEstimate": 1, "AverageMInFile": 1, "NumSatisfactoryTrades": 1},
    "king_county": {"sqft_living": 1, "grade": 1, "condition": 1, "view": 1},
}
LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]


def boosted(X, y, weights=None, offsets=None, **objective):
    model = lightgbm.LGBMRegressor(n_estimators=5000, learning_rate=0.05, n_jobs=1, verbose=-1)
    X, n, weights = for_peers(X), len(X) // 10, np.ones(len(X)) if weights is None else weights
    given = {"eval_set": [(X[:n], y[:n])], "eval_sample_weight": [weights[:n]]}
    if offsets is not None:
        given |= {"init_score": offsets[n:], "eval_init_score": [offsets[:n]]}
    stop = lightgbm.early_stopping(50, verbose=False)
    return model.set_params(**objective).fit(X[n:], y[n:], weights[n:], callbacks=[stop], **given)


def timed(work):
    started = time.process_time()
    return work(), time.process_time() - started


def future(seeds, validates):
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


def monotone(seeds, validates):
    for name, signs in CONSTRAINTS.items():
        data = load(name, validates)
        in_order = [signs.get(column, 0) for column in data[0]]
        models = {
            "LightGBM": partial(lightgbm_model, monotone_constraints=in_order),
            "MLMO-ELM": own("MLMOELM", monotonic_cst=signs),
            "free": MODELS["MLMO-ELM"],
        }
        measure(models["free"], [part[:3000] for part in data], 0)  # imports are not timed
        peer, held, free = (
            np.mean([measure(m, data, s) for s in seeds], 0) for m in models.values()
        )
        print(
            f"{name}, monotone: {held[0] / peer[0]:.3f}× LightGBM's error, and "
            f"{held[0] / free[0]:.3f}× that of the free fit in {held[1] / free[1]:.1f}× its time",
            flush=True,
        )


def exposure(seeds, validates):
    """Claims with their exposure, and then with a GLM's logarithm of the claims as the offset."""
    rows = pd.read_parquet(HOME / "long/fremtpl2.parquet").sample(frac=1, random_state=0)
    rows = rows.drop(columns="IDpol", errors="ignore")[: 4 * len(rows) // 5 if validates else None]
    X, n = rows.drop(columns=["target", "Exposure"]), 4 * len(rows) // 5
    claims, years = rows.target.to_numpy(), rows.Exposure.to_numpy()
    texts = list(X.select_dtypes(exclude="number"))
    encoder = make_column_transformer((OneHotEncoder(), texts), remainder=KBinsDiscretizer(10))
    glm = make_pipeline(encoder, PoissonRegressor(alpha=1e-5, solver="newton-cholesky"))
    glm.fit(X[:n], (claims / years)[:n], poissonregressor__sample_weight=years[:n])
    tariff = years * glm.predict(X)

    def show(name, predicted, took):
        deviance = mean_poisson_deviance(claims[n:], predicted[n:]) / years[n:].mean()
        total = predicted[:n].sum() / claims[:n].sum()
        print(
            f"fremtpl2, {name}: deviance {deviance:.4f}, total {total:.3f}, {took:.0f} s",
            flush=True,
        )

    show("GLM", tariff, 0)
    for kind, base, column in [("exposure", years, years), ("offset", tariff, np.log(tariff))]:
        fit = partial(boosted, X[:n], claims[:n], offsets=np.log(base[:n]), objective="poisson")
        peer, took = timed(fit)
        show(f"LightGBM with {kind}", base * peer.predict(for_peers(X)), took)
        model, given = delm.MLMOELMRegressor(loss="poisson", random_state=0), X.assign(given=column)
        _, took = timed(partial(model.set_params(**{kind: "given"}).fit, given[:n], claims[:n]))
        show(f"MLMO-ELM with {kind}", model.predict(given), took)


def quantiles(seeds, validates):
    for name in ("bike", "king_county", "housing"):
        X, y, X_test, y_test = load(name, validates)
        fits = [timed(partial(boosted, X, y, objective="quantile", alpha=q)) for q in LEVELS]
        theirs = np.transpose([peer.predict(for_peers(X_test)) for peer, _ in fits])
        model = delm.MLMOELMRegressor(loss="quantile", quantile=LEVELS, random_state=0)
        model.fit(X[:3000], y[:3000])  # imports are not timed
        _, took = timed(partial(model.fit, X, y))
        ours, actual = model.predict(X_test), y_test.to_numpy()
        own_loss, their_loss = (
            sum(mean_pinball_loss(actual, p, alpha=q) for p, q in zip(P.T, LEVELS, strict=True))
            for P in (ours, theirs)
        )
        print(
            f"{name}, five quantiles: {own_loss / their_loss:.3f}× LightGBM's pinball loss in "
            f"{took / sum(each for _, each in fits):.2f}× its time; shares below "
            f"{np.mean(actual[:, None] <= ours, axis=0).round(3)}; rows that cross: "
            f"{[(np.diff(P) < 0).any(axis=1).mean().round(3).item() for P in (ours, theirs)]}",
            flush=True,
        )


def explain(seeds, validates):
    X, y, X_test, _ = load("king_county")
    for name, kind in OWN.items():
        model = kind(random_state=0).fit(X, y)
        took = seconds(lambda model=model: model.explain(X_test[:1000]))
        print(f"king_county, {name}: explain takes {took:.2f} ms a row", flush=True)


if __name__ == "__main__":
    works = {each.__name__: each for each in (future, monotone, exposure, quantiles, explain)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(works))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    print(machine())
    warnings.simplefilter("ignore")
    with threadpool_limits(1), delm.config(threads=1):
        for name in arguments.works:
            works[name](range(arguments.seeds), arguments.validation)
