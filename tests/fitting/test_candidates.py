"""A default model is no worse than a constant or a linear one, and says how the three compare."""

import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import assert_close
from scipy.special import expit
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, PoissonRegressor, RidgeCV
from sklearn.metrics import log_loss, mean_poisson_deviance, mean_squared_error

import delm
from delm.data.dataset import Block
from delm.fitting.selection import ValidationSet
from delm.losses import BinaryLogLoss, SquaredError

N_NEW = 2000
every_family = pytest.mark.parametrize("family", ["ELM", "MLMOELM"])


def noise(rng, n):
    return rng.normal(size=(n, 10)), rng.normal(size=n), {}


def coin(rng, n):
    return rng.normal(size=(n, 10)), rng.random(n) < 0.5, {}


def skewed_sum(rng, n):
    X = rng.lognormal(size=(n, 3))
    return X, X @ [3, 2, 1] + 0.5 * rng.normal(size=n), {}


def wide_sum(rng, n):
    X = rng.normal(size=(n, 50))
    return X, X @ rng.normal(size=50) / 7 + 0.2 * rng.normal(size=n), {}


def rare_class(rng, n):
    X = rng.normal(size=(n, 8))
    return X, (rng.random(n) < expit(X[:, 0] - 2.5)) | (np.arange(n) < 2), {}


def twelve_flags(rng, n):
    codes = rng.integers(12, size=n)
    return np.eye(12)[codes], rng.random(n) < 0.1 + 0.8 * (codes % 2), {}


def rare_counts(rng, n):
    X = rng.normal(size=(n, 6))
    return X, rng.poisson(np.exp(X[:, 0] / 2 - 1.5)) * 1.0, {"loss": "poisson"}


def loss_of(model, X, y, settings):
    if y.dtype == bool:
        return log_loss(y, model.predict_proba(X))
    return (mean_poisson_deviance if settings else mean_squared_error)(y, model.predict(X))


def fitted(family, X, y, **settings):
    kind = getattr(delm, family + ("Classifier" if y.dtype == bool else "Regressor"))
    return kind(random_state=0, **settings).fit(X, y)


@every_family
@pytest.mark.parametrize("n", [60, 400])
@pytest.mark.parametrize(
    "problem", [noise, coin, skewed_sum, wide_sum, rare_class, twelve_flags, rare_counts]
)
def test_a_default_model_is_near_the_better_of_a_constant_and_a_linear_model(family, problem, n):
    X, y, settings = problem(np.random.default_rng(n), n + N_NEW)
    if y.dtype == bool:
        peers = DummyClassifier(), LogisticRegression()
    else:
        linear = PoissonRegressor(alpha=0.1) if settings else RidgeCV(np.logspace(-2, 5, 15))
        peers = DummyRegressor(), linear
    constant, linear = (loss_of(each.fit(X[:n], y[:n]), X[n:], y[n:], settings) for each in peers)
    loss = loss_of(fitted(family, X[:n], y[:n], **settings), X[n:], y[n:], settings)
    assert loss < min(1.2 * constant, 1.7 * linear)


@every_family
@pytest.mark.parametrize("kind", ["amounts", "counts", "labels"])
def test_the_validation_losses_foretell_those_of_new_rows(family, kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 3))
    score, settings = X[:, 0] + np.sin(2 * X[:, 1]), {}
    if kind == "labels":
        y, peers = rng.random(8000) < expit(2 * score), (LogisticRegression(), DummyClassifier())
    elif kind == "counts":
        y, settings = rng.poisson(np.exp(score / 2)) * 1.0, {"loss": "poisson"}
        peers = PoissonRegressor(alpha=1e-3), DummyRegressor()
    else:
        y, peers = 50 * (score + rng.normal(size=8000)), (RidgeCV(), DummyRegressor())
    model = fitted(family, X[:2000], y[:2000], **settings)
    models = model, *(each.fit(X[:2000], y[:2000]) for each in peers)
    assert list(model.validation_losses_) == ["model", "linear", "constant"]
    expected = [loss_of(each, X[2000:], y[2000:], settings) for each in models]
    np.testing.assert_allclose(list(model.validation_losses_.values()), expected, rtol=0.1)


@every_family
def test_a_trend_in_dates_goes_on_by_every_road(family, tmp_path):
    rng, days = np.random.default_rng(0), np.arange(1000)
    X = pd.DataFrame({"day": pd.Timestamp("2030") + pd.to_timedelta(days, "D")})
    X["x"] = rng.normal(size=1000)
    y = days / 50 + 2 * np.abs(X.x) + 0.3 * rng.normal(size=1000)
    model, later = fitted(family, X[:700], y[:700]), X[700:]
    predicted = model.predict(later)
    assert np.sqrt(np.mean((predicted - y[700:]) ** 2)) < 1.2  # a level forecast has 3.5
    model.save(tmp_path / "model")
    model.to_onnx(tmp_path / "model.onnx")
    inputs = {"day": later.day.dt.strftime("%Y-%m-%d").to_numpy(object), "x": later.x.to_numpy()}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (served,) = session.run(None, {name: values[:, None] for name, values in inputs.items()})
    assert_close(served, predicted, 1e-5)
    lazy = delm.load(tmp_path / "model").predict(dd.from_pandas(later, 2))
    assert_close(lazy.compute(), predicted, 1e-9)
    assert_close(model.explain(later).sum(axis=1).to_numpy(), predicted, 1e-6)


@every_family
def test_probabilities_and_counts_keep_their_base_rate(family):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(2500, 8))
    y = rng.random(2500) < expit(X[:, 0] + X[:, 1] * X[:, 2] / 2 - 3)
    assert fitted(family, X, y).predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), rel=0.06)
    counts = rng.poisson(np.exp(X[:, 0] * X[:, 1] / 3 - 1)) * 1.0
    predicted = fitted(family, X, counts, loss="poisson").predict(X)
    assert predicted.mean() == pytest.approx(counts.mean(), rel=0.06)


@every_family
@pytest.mark.parametrize("loss", ["squared_error", "huber", "quantile", "gamma"])
def test_intervals_cover_and_are_no_wider_than_they_need_be(family, loss):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (5000, 2))
    y = 30 + 4 * X[:, 0] + 3 * np.sin(X[:, 1]) + rng.normal(size=5000)
    lower, upper = fitted(family, X[:800], y[:800], loss=loss).predict_interval(X[800:])
    assert np.mean((lower <= y[800:]) & (y[800:] <= upper)) == pytest.approx(0.91, abs=0.04)


def test_the_order_of_the_rows_does_not_change_a_model_of_small_data():
    X, y, _ = wide_sum(rng := np.random.default_rng(0), 300)
    y, order = y + np.sin(3 * X[:, 0]), rng.permutation(300)
    assert_close(*(fitted("MLMOELM", X[at], y[at]).predict(X) for at in (order, slice(None))), 1e-4)


@pytest.mark.parametrize(("n_members", "sizes", "width"), [(1, "auto", 32), (7, (8, 6), 42)])
def test_n_members_networks_are_averaged(n_members, sizes, width):
    X = np.random.default_rng(0).normal(size=(1500, 3))
    y = np.abs(X[:, 0]) + X[:, 1]
    model = fitted("MLMOELM", X[:1000], y[:1000], hidden_layer_sizes=sizes, n_members=n_members)
    assert model.transform(X).shape[1] == width
    assert model.score(X[1000:], y[1000:]) > 0.95
    with pytest.raises(ValueError, match="n_members needs early_stopping"):
        model.set_params(early_stopping=False).fit(X, y)


@pytest.mark.slow
def test_a_slow_starter_is_trained_on_and_pure_noise_is_not(passes):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(105_000, 8)).astype("f4")
    y = (np.floor(6 * X[:, 0]) + np.floor(6 * X[:, 1]) + (X[:, 2] > X[:, 3])) % 2 == 1
    assert fitted("MLMOELM", X[5000:], y[5000:]).score(X[:5000], y[:5000]) > 0.95
    passes.clear()
    fitted("MLMOELM", X[:20_000], rng.random(20_000) < 0.5)
    assert sum(n_rows for name, n_rows in passes if name == "stepping") < 40 * 20_000


@pytest.mark.parametrize("n_classes", [9, 40])
def test_many_classes_keep_their_target_means(n_classes):
    codes = np.random.default_rng(0).integers(800, size=7000)
    X, y = pd.DataFrame({"product": [f"p{code}" for code in codes]}), codes % n_classes
    model = delm.ELMClassifier(random_state=0).fit(X[:6000], y[:6000])
    assert model.score(X[6000:], y[6000:]) > 0.9


@pytest.mark.parametrize("is_lazy", [False, True])
def test_fit_transform_gives_means_that_leave_out_the_rows_own_targets(is_lazy):
    rng = np.random.default_rng(0)
    codes = rng.integers(400, size=2000)
    effects, noise = rng.normal(size=400)[codes], rng.normal(size=2000)
    rows = pd.DataFrame({"shop": [f"s{code}" for code in codes], "y": effects + noise})
    model = delm.ELMRegressor(0)
    unseen = np.asarray(model.fit_transform(dd.from_pandas(rows, 3) if is_lazy else rows, "y"))
    seen = model.transform(rows[["shop"]])
    assert np.corrcoef(unseen[:, -1], effects)[0, 1] > 0.7
    assert abs(np.corrcoef(unseen[:, -1], noise)[0, 1]) < 0.06
    assert np.corrcoef(seen[:, -1], noise)[0, 1] > 0.12


def judge_of(T, loss, groups):
    return ValidationSet(Block(T[:, :0], T, np.ones(len(T)), groups=groups), T, loss)


@pytest.mark.parametrize("loss", [SquaredError(), BinaryLogLoss()], ids=repr)
def test_the_best_mix_is_the_best_of_a_grid(loss):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(500, 1))
    judge = judge_of(1.0 * (rng.random((500, 1)) < expit(3 * truth)), loss, np.arange(500))
    first, second = (truth * scale + rng.normal(size=(500, 1)) for scale in (1, 1.5))
    grid = np.linspace(0, 1, 101)
    best = grid[np.argmin([judge.mean_loss(w * first + (1 - w) * second) for w in grid])]
    assert_close(judge.best_mix([first, np.nan * first, second]), [best, 0, 1 - best], 0.02)


def test_a_gain_must_be_clear_over_groups_and_not_only_over_rows():
    gains = np.repeat([3.0, -1, -1, 0.2], 100)
    T = np.zeros((400, 1))
    assert judge_of(T, SquaredError(), np.arange(400)).is_clear(gains)
    assert not judge_of(T, SquaredError(), np.arange(400) // 100).is_clear(gains)


@every_family
def test_a_table_of_counts_is_learned_as_its_rows_would_be(family):
    codes, y = np.arange(12).repeat(2), np.tile([False, True], 12)
    X, counts = pd.DataFrame({"kind": pd.Categorical(codes)}), np.where(y == codes % 2, 90, 10)
    model = getattr(delm, family + "Classifier")(random_state=0).fit(X, y, counts)
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], 0.1 + 0.8 * (codes % 2), atol=0.03)
