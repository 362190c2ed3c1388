import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import (
    log_loss,
    mean_pinball_loss,
    mean_poisson_deviance,
    mean_tweedie_deviance,
)

import delm

rng = np.random.default_rng(0)
X = rng.normal(size=(12_000, 4))
MEANS = np.exp(X[:, 0] + np.sin(2 * X[:, 1]))
COUNTS = rng.poisson(MEANS).astype(float)
TRAIN, TEST = slice(4000), slice(4000, None)


def coverage_in_tenths(model, X, y, by):
    lower, upper = model.predict_interval(X)
    is_inside = (lower <= y) & (y <= upper)
    return np.array([rows.mean() for rows in np.array_split(is_inside[np.argsort(by)], 10)])


@pytest.mark.parametrize(("solver", "n_rows"), [("direct", 2000), ("dual", 200), ("cg", 2000)])
def test_poisson_is_scikit_learns_on_the_hidden_layer(solver, n_rows):
    rows, y, weights = X[:n_rows], COUNTS[:n_rows], rng.uniform(0.5, 2, n_rows)
    model = delm.ELMRegressor(30, loss="poisson", alpha=3.0, solver=solver, random_state=0)
    model.set_params(**{"tol": 1e-9} if solver == "cg" else {})
    predicted, H = model.fit(rows, y, weights).predict(rows), model.transform(rows)
    oracle = PoissonRegressor(alpha=3 / weights.sum(), solver="newton-cholesky", tol=1e-10)
    np.testing.assert_allclose(predicted, oracle.fit(H, y, weights).predict(H), 2e-3)
    assert weights @ predicted == pytest.approx(weights @ y, rel=1e-3)


@pytest.mark.parametrize(
    "model", [delm.ELMRegressor(200), delm.MLMOELMRegressor((16, 32))], ids=["ELM", "MLMO"]
)
def test_poisson_with_defaults_is_close_to_the_truth(model, tmp_path):
    model.set_params(loss="poisson", random_state=0).fit(X[TRAIN], 1000 * COUNTS[TRAIN]).save(
        tmp_path / "m"
    )
    model, y = delm.load(tmp_path / "m"), 1000 * COUNTS[TEST]
    assert mean_poisson_deviance(y, model.predict(X[TEST])) < 1.15 * mean_poisson_deviance(
        y, 1000 * MEANS[TEST]
    )
    assert 0 < model.predict(100 * X).min() < model.predict(100 * X).max() < np.inf
    assert model.predict_interval(X[TEST])[0].min() >= 0
    # No count lies below an interval that includes 0, so the coverage may be up to 95%.
    assert 0.88 < coverage_in_tenths(model, X[TEST], y, MEANS[TEST]).mean() < 0.96
    assert np.mean(y > model.predict_interval(X[TEST])[1]) == pytest.approx(0.05, abs=0.02)


def test_poisson_refuses_what_is_no_count():
    for y, message in [
        (COUNTS - 1, "holds -1"),
        (0 * COUNTS, "not all zero"),
        (X[:, :2] ** 2, "one target"),
    ]:
        with pytest.raises(ValueError, match=message):
            delm.ELMRegressor(5, loss="poisson").fit(X, y)
    with pytest.raises(ValueError, match="Use a regressor"):
        delm.ELMClassifier(5, loss="poisson").fit(X, COUNTS > 0)
    with pytest.raises(ValueError, match="loss='poisson' needs them"):
        delm.ELMRegressor(5, loss="poisson").partial_fit(X, COUNTS)


@pytest.mark.parametrize(
    "spread",
    [np.ones(len(X)), np.exp(X[:, 0] / 2), np.exp(X[:, 3] / 2)],
    ids=["even", "by y", "by a column"],
)
@pytest.mark.parametrize("recalibrates", [False, True])
def test_intervals_hold_where_the_noise_is_large_and_where_it_is_small(spread, recalibrates):
    y = 3 * X[:, 0] + spread * np.random.default_rng(1).normal(size=len(X))
    model = delm.ELMRegressor(100, random_state=0).fit(X[TRAIN], y[TRAIN])
    if recalibrates:
        model.calibrate(X[-3000:], y[-3000:])
    tenths = coverage_in_tenths(model, X[4000:9000], y[4000:9000], spread[4000:9000])
    assert tenths.mean() == pytest.approx(0.9, abs=0.025)
    assert tenths.min() > 0.8


@pytest.mark.parametrize("name", ["bike", "king_county"])
def test_intervals_on_real_tables(name, real_data):
    frame = pd.read_parquet(real_data("tables") / f"{name}.parquet")
    # In the order of time, a fit would calibrate for later rows, and not for those of this split.
    frame = frame.sample(frac=1, random_state=0)
    tenths = []
    for seed in range(3):  # since the coverage of one split varies by 0.01
        train, test, y_train, y_test = delm.train_test_split(
            frame.drop(columns="target"), frame.target, random_state=seed
        )
        model = delm.ELMRegressor(random_state=seed).fit(train, y_train)
        tenths.append(coverage_in_tenths(model, test, y_test.to_numpy(), model.predict(test)))
    assert np.min(tenths) >= 0.8
    assert 0.88 <= np.mean(tenths) <= 0.92


@pytest.mark.parametrize("recalibrates", [False, True])
def test_intervals_for_counts_on_few_distinct_rows(recalibrates):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(20_000, 1)) * 1.0
    y = rng.poisson(0.3 + 0.3 * X[:, 0]) * 1.0
    model = delm.ELMRegressor(20, random_state=0).fit(X[::2], y[::2])
    if recalibrates:
        model.calibrate(X[1::2], y[1::2])
    lower, upper = model.predict_interval(X)
    assert np.mean((lower <= y) & (y <= upper)) > 0.87


@pytest.mark.parametrize(
    ("settings", "onset"),
    [
        ({"loss": "quantile"}, 0.4),
        ({"loss": "quantile", "quantile": 0.9}, 1.45),
        ({"loss": "huber"}, 0.4),
    ],
    ids=["median", "0.9", "huber"],
)
def test_a_target_that_is_mostly_zero_is_learned(settings, onset):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    y = 10 * np.maximum(X[:, 0] - onset, 0)
    model = delm.ELMRegressor(100, random_state=0, **settings).fit(X, y)
    assert model.score(X, y) > 0.7


@pytest.mark.parametrize("quantile", [0.1, 0.95])
@pytest.mark.parametrize("n_rows", [300, 2100], ids=["cross-validated", "held out"])
def test_an_outer_quantile_of_noisy_rows_is_not_overfitted(n_rows, quantile):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows + 5000, 4))
    centre, spread = X[:, 0], np.exp(X[:, 1] / 2)
    y, truth = centre + spread * rng.normal(size=len(X)), centre + spread * norm.ppf(quantile)
    model = delm.ELMRegressor(loss="quantile", quantile=quantile, random_state=0)
    predicted = model.fit(X[5000:], y[5000:]).predict(X[:5000])
    own, least = (mean_pinball_loss(y[:5000], p, alpha=quantile) for p in (predicted, truth[:5000]))
    assert own < 1.25 * least
    assert np.mean(y[:5000] <= predicted) == pytest.approx(quantile, abs=0.05)


def sparse_targets(loss, rng, n_rows):
    """Draw targets that X has nothing to do with, and that are mostly alike."""
    if loss == "poisson":
        return rng.poisson(0.08, n_rows)
    return rng.poisson(0.3, n_rows) * rng.gamma(2, 100, n_rows)


@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.5)])
@pytest.mark.parametrize(
    ("kind", "n_rows"),
    [(delm.ELMRegressor, 400), (delm.ELMRegressor, 1200), (delm.MLMOELMRegressor, 180)],
)
def test_few_rows_of_rare_claims_are_not_overfitted(kind, n_rows, loss, power):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n_rows + 3000, 5)), sparse_targets(loss, rng, n_rows + 3000)
    predicted = kind(loss=loss, random_state=0).fit(X[3000:], y[3000:]).predict(X[:3000])
    own, least = (
        mean_tweedie_deviance(y[:3000], p, power=power)
        for p in (predicted, np.full(3000, y.mean()))
    )
    assert own < 1.2 * least


@pytest.mark.parametrize("shares", [(0.94, 0.06), (0.9, 0.05, 0.05)], ids=["two", "three"])
@pytest.mark.parametrize("seed", range(3))
def test_few_rows_of_rare_classes_are_not_overfitted(shares, seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(3500, 5)), rng.choice(len(shares), 3500, p=shares)
    least = log_loss(y[:3000], np.tile(shares, (3000, 1)))
    for model in (delm.ELMClassifier(loss="log_loss"), delm.MLMOELMClassifier()):
        model.set_params(random_state=0).fit(X[3000:], y[3000:])
        assert log_loss(y[:3000], model.predict_proba(X[:3000])) < 1.2 * least


@pytest.mark.parametrize("loss", ["poisson", "tweedie", "gamma"])
@pytest.mark.parametrize("value", [0.1, 3.0, 7e5])
def test_a_deviance_fits_a_constant_target(loss, value):
    rows = np.random.default_rng(0).normal(size=(100, 3))
    model = delm.ELMRegressor(loss=loss, random_state=0).fit(rows, np.full(100, value))
    np.testing.assert_allclose(model.predict(rows), value, rtol=1e-4)


def test_a_zero_under_a_high_power_is_told_to_lower_the_power():
    with pytest.raises(ValueError, match="with a power below 2"):
        delm.ELMRegressor(10, loss="tweedie", power=2).fit(np.eye(5), np.arange(5.0))
