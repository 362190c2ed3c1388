"""delm beside early-stopped LightGBM and CatBoost on public tables.

    python benchmarks/public_tables.py [--validation] [--seeds 3]
        [--models NAME ...] [--tables NAME ...] [--picture docs/error-against-time.png]

Rows are shuffled once. Three quarters, or at most 30,000, train, and up to 20,000 test. With
--validation the last quarter of the training rows stands in for the test rows, which is how every
default was chosen. Each fit has one thread, and is timed by the processor's clock. Each core takes
one table at a time, and fits every model on it in turn.
"""

import argparse
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from common import machine
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from threadpoolctl import threadpool_limits

import delm

HOME = Path(os.environ["DELM_DATA"])
PATHS = {
    path.stem: path
    for folder in ("tables", "more_tables")
    for path in sorted(HOME.glob(f"{folder}/*.parquet"))
}
TABLES = [*PATHS, "adult", "housing"]


def load(name, validates=False):
    """The training rows and their targets, then the test rows and theirs."""
    if name == "adult":
        options = {"skipinitialspace": True, "na_values": "?"}
        rows = pd.concat(
            pd.read_csv(HOME / f"adult/adult.{n}", **options) for n in ("data", "test")
        )
        rows["target"] = rows.target.str.rstrip(".")
    elif name == "housing":
        rows = pd.read_csv(HOME / "california_housing/housing.csv")
        rows = rows.rename(columns={"median_house_value": "target"}).astype({"target": float})
    else:
        rows = pd.read_parquet(PATHS[name])
    rows = rows.iloc[np.random.default_rng(0).permutation(len(rows))].reset_index(drop=True)
    n_train = min(30_000, 3 * len(rows) // 4)
    train, test = rows[:n_train], rows[n_train : n_train + 20_000]
    if validates:
        train, test = train[: 3 * n_train // 4], train[3 * n_train // 4 :]
    return [part for each in (train, test) for part in (each.drop(columns="target"), each.target)]


def for_peers(X):
    """Dates as numbers, and text as categories."""
    dates = X.select_dtypes("datetime")
    texts = X.select_dtypes(exclude=["number", "bool", "datetime"])
    return X.astype(dict.fromkeys(dates, "int64") | dict.fromkeys(texts, "category"))


def lightgbm_model(X, y, seed, **settings):
    kind = lightgbm.LGBMRegressor if y.dtype.kind == "f" else lightgbm.LGBMClassifier
    model = kind(n_estimators=5000, learning_rate=0.05, n_jobs=1, verbose=-1, random_state=seed)
    X, n, stop = for_peers(X), len(X) // 10, lightgbm.early_stopping(50, verbose=False)
    model.set_params(**settings).fit(X[n:], y[n:], eval_set=[(X[:n], y[:n])], callbacks=[stop])
    return model, for_peers


def catboost_model(X, y, seed):
    import catboost

    def prepared(rows):
        texts = for_peers(rows).select_dtypes("category")
        return for_peers(rows).assign(**texts.astype(object).fillna("").astype(str))

    kind = catboost.CatBoostRegressor if y.dtype.kind == "f" else catboost.CatBoostClassifier
    texts = list(for_peers(X).select_dtypes("category"))
    model = kind(
        cat_features=texts, thread_count=1, verbose=0, random_seed=seed, allow_writing_files=False
    )
    X, n = prepared(X), len(X) // 10
    return model.fit(X[n:], y[n:], eval_set=(X[:n], y[:n]), early_stopping_rounds=50), prepared


def own(stem, **settings):
    def fit(X, y, seed):
        kind = getattr(delm, stem + ("Regressor" if y.dtype.kind == "f" else "Classifier"))
        with delm.config(threads=1):
            return kind(random_state=seed, verbose=False, **settings).fit(X, y), lambda rows: rows

    return fit


MODELS = {
    "LightGBM": lightgbm_model,
    "CatBoost": catboost_model,
    "ELM": own("ELM"),
    "MLMO-ELM": own("MLMOELM"),
}


def error_of(model, X, y):
    """The RMSE; or for two classes 1 − AUC, and for more the log loss."""
    if y.dtype.kind == "f":
        return root_mean_squared_error(y, model.predict(X))
    chances = model.predict_proba(X)
    if len(model.classes_) == 2:
        return 1 - roc_auc_score(y == model.classes_[1], chances[:, 1])
    return log_loss(y, chances, labels=model.classes_)


def measure(fit, data, seed):
    """The error, and the fit's seconds."""
    X, y, X_test, y_test = data
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        started = time.process_time()
        model, prepared = fit(X, y, seed)
        seconds = time.process_time() - started
        return error_of(model, prepared(X_test), y_test), seconds


def measure_all(names, arguments, table):
    for name in names:  # imports are not timed
        measure(MODELS[name], [part[:3000] for part in load("magic")], 0)
    data = load(table, arguments.validation)
    seeds = range(arguments.seeds)
    return np.mean([[measure(MODELS[n], data, seed) for n in names] for seed in seeds], axis=0)


def draw(names, ratios, path):
    """Draw each table's error against its time, as multiples of LightGBM's, and their means."""
    from matplotlib.figure import Figure

    ax = (figure := Figure(figsize=(7.5, 4.2), layout="constrained")).subplots()
    for name, own in zip(names, np.swapaxes(ratios, 0, 1), strict=True):
        dots = ax.scatter(own[:, 1], own[:, 0], s=14, alpha=0.45, linewidths=0)
        error, seconds = np.exp(np.log(own).mean(axis=0))
        label = f"{name}: {error:.2f}× the error in {seconds:.1f}× the time"
        colour = dots.get_facecolor()[0, :3]
        ax.plot(seconds, error, "D", color=colour, markersize=9, markeredgecolor="k", label=label)
    ax.plot(1, 1, "k+", markersize=14, label="LightGBM")
    ax.axhline(1, color="grey", linewidth=0.5)
    ax.set(xscale="log", yscale="log", xlabel="Training time ÷ LightGBM's")
    ax.set(ylabel="Test error ÷ LightGBM's", title=f"{len(ratios)} public tables, default settings")
    ax.set_xticks(ticks := [0.1, 0.3, 1, 3, 10, 30], map(str, ticks))
    ax.set_yticks(ticks := [0.25, 0.5, 0.75, 1, 1.5, 2], map(str, ticks))
    ax.minorticks_off()
    ax.legend(title="A dot is one table, and a diamond the geometric mean", loc="lower right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=list(MODELS)[1:], choices=list(MODELS)[1:])
    parser.add_argument("--tables", nargs="+", default=TABLES)
    parser.add_argument("--picture")
    arguments = parser.parse_args()
    names, ratios = ["LightGBM", *arguments.models], []
    print(f"{machine()}\n\n| Table | {' | '.join(names)} |\n{'| --- ' * (len(names) + 1)}|")
    pool = ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))
    results = pool.map(partial(measure_all, names, arguments), arguments.tables)
    for table, found in zip(arguments.tables, results, strict=True):
        ratios.append(found[1:] / found[0])
        cells = [f"{error:.2f} ({seconds:.1f}×)" for error, seconds in ratios[-1]]
        print(
            f"| {table} | {found[0, 0]:.4g} in {found[0, 1]:.2f} s | {' | '.join(cells)} |",
            flush=True,
        )
    summaries = {
        "Geometric mean": np.exp(np.log(ratios).mean(axis=0)),
        "Median": np.median(ratios, axis=0),
    }
    for name, summary in summaries.items():
        cells = [f"**{error:.3f}** ({seconds:.2f}×)" for error, seconds in summary]
        print(f"| **{name}** | | {' | '.join(cells)} |")
    n_won = (np.array(ratios)[:, :, 0] < 1).sum(axis=0)
    print(f"| **Tables won** | | {' | '.join(map(str, n_won))} |")
    if arguments.picture:
        draw(arguments.models, np.array(ratios), arguments.picture)


if __name__ == "__main__":
    main()
