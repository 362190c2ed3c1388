"""The ridge alone, the default layer's direct links, and the likeliest labels."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from helpers import assert_close, table
from sklearn.linear_model import Ridge, RidgeClassifier, RidgeClassifierCV

import delm
from delm.fitting import sampling


def clouds(n_rows, width, n_classes, spread):
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=n_rows)
    return rng.normal(size=(n_classes, width))[y] + spread * rng.normal(size=(n_rows, width)), y


def test_no_hidden_units_is_the_ridge():
    X, _, y = table()
    model = delm.ELMRegressor(0, alpha=2.0, standardize=False).fit(X, y)
    assert_close(model.predict(X), Ridge(2.0).fit(X, y).predict(X), 1e-8)
    assert_close(delm.ELMRegressor(0).fit(X, y).transform(X).std(axis=0), np.ones(6), 0.05)


@pytest.mark.filterwarnings("ignore:The model never predicts")
@pytest.mark.parametrize(("n_rows", "width", "spread"), [(800, 60, 1.5), (2500, 200, 3.5)])
def test_the_default_is_as_good_as_a_linear_ridge(n_rows, width, spread):
    X, y = clouds(n_rows + 2000, width, 100, spread)
    own, linear = (
        model.fit(X[:n_rows], y[:n_rows]) for model in (delm.ELMClassifier(), RidgeClassifier())
    )
    assert own.score(X[n_rows:], y[n_rows:]) > linear.score(X[n_rows:], y[n_rows:]) - 0.01
    assert own.n_hidden_ == (1000 if width < 128 else 1000 + width)


def test_the_units_are_kept_where_they_gain():
    X = np.random.default_rng(0).normal(size=(3000, 5))
    y = X[:, 0] * X[:, 1]
    assert delm.ELMRegressor().fit(X[:2500], y[:2500]).score(X[2500:], y[2500:]) > 0.9


@pytest.mark.parametrize(("n_classes", "k"), [(2, 5), (12, 3)])
def test_the_likeliest_labels_are_those_of_the_probabilities(n_classes, k):
    X, codes = clouds(300, 8, n_classes, 2)
    model = delm.ELMClassifier(20).fit(X, np.char.add("c", codes.astype(str)).astype(object))
    chances = model.predict_proba(X)
    order = np.argsort(-chances, axis=1)[:, :k]
    for rows in (X, da.from_array(X, 70), xr.DataArray(X, dims=["case", "column"])):
        labels, found = map(np.asarray, model.predict_top(rows, k))
        np.testing.assert_array_equal(labels, model.classes_[order])
        assert_close(found, np.take_along_axis(chances, order, axis=1), 1e-9)
    with pytest.raises(ValueError, match="whole number from 1"):
        model.predict_top(X, 0)


def test_a_wide_ridge_does_not_mistake_an_exact_fit_for_a_good_one(monkeypatch):
    monkeypatch.setattr(sampling, "_SAMPLE_VALUES", 1)  # so that the distinct rows are estimated
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(400, 20)) @ rng.normal(size=(20, 600)) + rng.normal(size=(400, 600))
        y = X[:, 0] + 9 * rng.normal(size=400)
        assert delm.ELMRegressor(0).fit(X, y).score(X, y) < 0.9


def test_many_classes_on_few_rows_choose_alpha_as_the_direct_solver_does():
    X, y = clouds(360, 400, 30, 6)
    dual, direct = (
        delm.ELMClassifier(0, solver=name).fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
        for name in ("dual", "direct")
    )
    assert_close(dual.alpha_curve_["error"], direct.alpha_curve_["error"], 1e-6)


def test_few_held_out_events_do_not_talk_alpha_down():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 30))
    y = rng.random(3000) < 1 / (1 + np.exp(2.7 - X[:, 0] / 3))
    for seed in range(6):
        model = delm.ELMClassifier(300, random_state=seed).fit(X + seed, y)
        H = model.transform(X + seed)
        left_out = RidgeClassifierCV(np.logspace(0, 7, 29)).fit(H, y)
        assert model.alpha_ > left_out.alpha_ / 3
