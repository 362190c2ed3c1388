"""The readout, and MLMO-ELM's layers, under each loss."""

import numpy as np
import pytest
from helpers import assert_close, table
from sklearn import linear_model, metrics

import delm

X, LABELS, _ = table(2500)
rng = np.random.default_rng(0)
MEANS = np.exp(X[:, 0] * X[:, 1] / 3)
AMOUNTS, WEIGHTS = rng.gamma(2, MEANS / 2), rng.uniform(0.5, 2, 2500)
CLAIMS = AMOUNTS * (rng.random(2500) < 0.5)


@pytest.mark.parametrize("y", [LABELS == 0, LABELS], ids=["two", "three"])
@pytest.mark.parametrize("solver", ["direct", "dual"])
def test_the_log_loss_is_logistic_regression_on_the_hidden_layer(y, solver):
    rows = X[:400], y[:400], WEIGHTS[:400]
    model = delm.ELMClassifier(20, loss="log_loss", alpha=2.0, solver=solver, random_state=0)
    H = model.fit(*rows).transform(X[:400])
    oracle = linear_model.LogisticRegression(C=0.5, tol=1e-10, max_iter=5000).fit(H, *rows[1:])
    found, expected = (each.decision_function(Z) for each, Z in ((model, X[:400]), (oracle, H)))
    if y.dtype != bool:
        found, expected = (each - each.mean(axis=1, keepdims=True) for each in (found, expected))
    assert_close(found, expected, 5e-3)


@pytest.mark.parametrize(("loss", "power", "y"), [("tweedie", 1.5, CLAIMS), ("gamma", 2, AMOUNTS)])
def test_a_deviance_is_scikit_learns_on_the_hidden_layer(loss, power, y):
    model = delm.ELMRegressor(20, loss=loss, alpha=3.0, random_state=0).fit(X, y, WEIGHTS)
    options = {"link": "log", "solver": "newton-cholesky", "tol": 1e-10}
    oracle = linear_model.TweedieRegressor(power=power, alpha=3 / WEIGHTS.sum(), **options)
    H, found = model.transform(X), model.evaluate(X, y)
    assert_close(model.predict(X), oracle.fit(H, y, WEIGHTS).predict(H), 2e-3)
    for name, predicted in [("loss", model.predict(X)), ("baseline_loss", 0 * y + y.mean())]:
        assert_close(found[name], metrics.mean_tweedie_deviance(y, predicted, power=power), 1e-6)


@pytest.mark.parametrize("model", [delm.ELMRegressor(100), delm.MLMOELMRegressor()], ids=repr)
def test_a_quantile_is_learned(model):
    model.set_params(loss="quantile", quantile=0.9, random_state=0).fit(X, AMOUNTS)
    unseen, _, _ = table(20_000, seed=1)
    means = np.exp(unseen[:, 0] * unseen[:, 1] / 3)
    truth, predicted = np.random.default_rng(1).gamma(2, means / 2), model.predict(unseen)
    assert np.mean(truth <= predicted) == pytest.approx(0.9, abs=0.03)
    found = model.evaluate(unseen, truth)
    assert_close(found["loss"], metrics.mean_pinball_loss(truth, predicted, alpha=0.9), 1e-6)
    assert found["loss"] < 0.93 * found["baseline_loss"]


@pytest.mark.parametrize("start", ["random", "minibatch"])
def test_the_layers_learn_hubers_loss(start):
    clean = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2]
    dirty = clean + 300 * (np.arange(2500) % 25 == 0)
    model = delm.MLMOELMRegressor((16, 16), start=start, loss="huber", random_state=0)
    assert model.fit(X, dirty).score(X, clean) > 0.9


def test_a_target_outside_the_domain_is_refused_by_its_row():
    y, weights = AMOUNTS.copy(), np.ones(2500)
    y[[3, 1700]], weights[3] = 0, 0
    with pytest.raises(ValueError, match=r"holds 0 at row 1700.*loss='tweedie'"):
        delm.MLMOELMRegressor(loss="gamma").fit(X, y, weights)
    with pytest.raises(ValueError, match="is for labels"):
        delm.ELMRegressor(loss="log_loss").fit(X, y)


def test_a_stream_of_labels_gets_the_ridge_that_its_sums_allow():
    model = delm.MLMOELMClassifier(keep_moments=True, random_state=0).fit(X[:2000], LABELS[:2000])
    H = model.partial_fit(X[2000:], LABELS[2000:]).transform(X)
    oracle = linear_model.RidgeClassifier(model.alpha_).fit(H, LABELS)
    assert model.start_ == "minibatch"
    assert_close(model.decision_function(X), oracle.decision_function(H), 1e-5)
