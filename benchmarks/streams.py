"""Calibration on real data, and the cost and drift of predicting after every row."""

import os

import numpy as np
import pandas as pd
from common import machine, seconds
from sklearn.linear_model import Ridge
from sklearn.model_selection import train_test_split

import delm


def calibration_error(model, X, y, n_bins=15):
    probabilities = model.predict_proba(X)
    confidence = probabilities.max(axis=1)
    is_right = model.classes_[probabilities.argmax(axis=1)] == y
    return np.abs(
        np.bincount((confidence * n_bins).astype(int), confidence - is_right)
    ).sum() / len(y)


def calibration():
    for name in ("ocr", "mnist"):
        load = getattr(delm.datasets, f"load_{name}")
        models = [delm.ELMClassifier(random_state=seed).fit(*load()) for seed in range(3)]
        errors = [f"{calibration_error(model, *load('test')):.3f}" for model in models]
        print(f"{name}: expected calibration error {', '.join(errors)} (target 0.02)")
    X = pd.read_csv(f"{os.environ['DELM_DATA']}/california_housing/housing.csv")
    y = X.pop("median_house_value")
    for seed in range(3):
        X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, random_state=seed)
        model = delm.ELMRegressor(random_state=seed).fit(X_train, y_train)
        lower, upper = model.predict_interval(X_test)
        covered = np.mean((lower <= y_test) & (y_test <= upper))
        print(f"housing: R² {model.score(X_test, y_test):.3f}, 90% intervals cover {covered:.1%}")


def row_by_row(n_units, n_rows):
    X = np.random.default_rng(0).standard_normal((n_rows, 10))
    y = np.sin(X[:, :3]).sum(axis=1)
    model = delm.ELMRegressor(n_units, alpha=0.01, standardize=False, random_state=0)

    def stream():
        for i in range(n_rows):
            model.partial_fit(X[i : i + 1], y[i : i + 1]).predict(X[:1])

    each = seconds(stream) / n_rows
    exact = Ridge(0.01).fit(model.transform(X), y).coef_
    drift = np.abs(model.output_weights_ - exact).max() / np.abs(exact).max()
    print(f"{n_units} units, {n_rows:,} updates: {1e3 * each:.1f} ms each, off by {drift:.0e}")


if __name__ == "__main__":
    print(machine())
    calibration()
    for size in (500, 1000, 2000):
        row_by_row(size, 500)
    row_by_row(100, 100_000)
