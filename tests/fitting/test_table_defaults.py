"""What the defaults make of real tables: wild values, gaps, dates, many categories, repeats."""

import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import delm
from delm.data.batch import Batch
from delm.data.dataset import prepare
from delm.data.inputs import read_whole
from delm.engine.passes import Engine
from delm.fitting.dividing import out_of_fold_means
from delm.fitting.opening import open_batch

MODELS = [
    delm.ELMRegressor(200, random_state=0),
    delm.MLELMRegressor((20, 200), random_state=0),
    delm.MLMOELMRegressor((16, 32), random_state=0),
]
every_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)


def score(model, X, y):
    n = 3 * len(X) // 4
    return clone(model).fit(X[:n], y[:n]).score(X[n:], y[n:])


def postcodes(n_rows=12_000, n_codes=1200):
    rng = np.random.default_rng(0)
    codes, size = rng.integers(n_codes, size=n_rows), rng.standard_normal(n_rows)
    y = rng.standard_normal(n_codes)[codes] + 0.5 * size + 0.1 * rng.standard_normal(n_rows)
    return pd.DataFrame({"postcode": [f"P{code}" for code in codes], "size": size}), y


@every_model
def test_a_sentinel_does_not_erase_its_column(model):
    X = np.random.default_rng(0).standard_normal((3000, 3))
    y = np.sin(2 * X[:, 0])
    X[5, 0] = 9999
    assert score(model, X, y) > 0.95


@every_model
def test_a_gap_is_information(model):
    rng = np.random.default_rng(0)
    is_gap, income = rng.random(3000) < 0.3, rng.standard_normal(3000)
    X = pd.DataFrame({"income": np.where(is_gap, np.nan, income), "age": rng.random(3000)})
    assert score(model, X, np.where(is_gap, 3, income)) > 0.99


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_hours_and_weekdays_carry_over_to_later_months(zone):
    times = pd.date_range("2021-01-01", periods=6000, freq="h", tz=zone)
    y = np.sin(times.hour.to_numpy() / 4) + (times.day_of_week >= 5)
    assert score(MODELS[0], pd.DataFrame({"time": times}), y) > 0.97


@every_model
def test_many_categories_are_told_apart(model):
    assert score(model, *postcodes()) > 0.85


def test_a_target_mean_never_holds_its_own_row():
    X, y = postcodes(2000, 50)
    X = X[["postcode"]]
    model = clone(MODELS[0]).fit(X, y)
    network, recipe = model._network, model._whole_recipe()

    def training_means(y):
        with Engine() as engine:
            rows = open_batch(engine, network, "regression", Batch(X, y))
            rows, steps = out_of_fold_means(engine, recipe, network, rows, "regression")
            return prepare(read_whole(rows), rows.steps + steps).X[:, -1] * y.std(ddof=0)

    moved = training_means(y + 100 * (X.index == 0)) - training_means(y)
    is_alike = (X.iloc[:, 0] == X.iloc[0, 0]).to_numpy()
    assert abs(moved[0]) < 0.1  # the overall mean moves by 0.05, and the shrinkage may change
    assert 0.6 < np.mean(moved[is_alike] > 1) < 0.95


@pytest.mark.parametrize(("noise", "least", "most"), [(0.1, 0, 1), (4, 4, 64)])
def test_new_rows_get_the_means_of_all_the_rows_shrunk_as_the_noise_asks(noise, least, most):
    rng = np.random.default_rng(0)
    codes = rng.integers(200, size=4000)
    X = pd.DataFrame({"postcode": [f"P{code}" for code in codes]})
    y = pd.Series(rng.normal(size=200)[codes] + noise * rng.normal(size=4000))
    network = clone(MODELS[0]).fit(X, y)._network
    means = network.preprocessing[0](network.input_spec.encoding(X, [0]))[:, -1] * y.std(ddof=0)
    groups = (y - y.mean()).groupby(codes)
    priors = groups.transform("sum") / means - groups.transform("size")
    np.testing.assert_allclose(priors, priors.median(), atol=0.05)
    assert least <= priors.median().round(2) <= most  # the best is noise², or about so


@pytest.mark.parametrize("n_codes", [30, 1500])
def test_target_means_teach_nothing_of_random_labels(n_codes):
    X, _ = postcodes(6000, n_codes)
    rng = np.random.default_rng(1)
    X, y = X.join(pd.DataFrame(rng.random((6000, 8))).add_prefix("x")), rng.integers(2, size=6000)
    model = delm.ELMClassifier(300, random_state=0).fit(X, y)
    assert model.predict_proba(X).std() < 0.05


def test_the_encoding_is_saved_and_goes_on_learning(tmp_path):
    X, y = postcodes(3000, 100)
    X["sold"] = pd.date_range("2020-01-01", periods=3000, freq="7h")
    model = clone(MODELS[0]).set_params(alpha=1.0, keep_moments=True).fit(X[:2000], y[:2000])
    expected = model.predict(X)
    model.save(tmp_path / "model")
    joblib.dump(model, tmp_path / "pickle")
    for copy in (delm.load(tmp_path / "model"), joblib.load(tmp_path / "pickle")):
        np.testing.assert_array_equal(copy.predict(X), expected)
    other = model.empty_copy().partial_fit(X[2000:], y[2000:])
    assert model.merge(other).score(X[2000:], y[2000:]) > 0.9
    with pytest.raises(ValueError, match="other target means"):
        model.forget(X[:9], y[:9])
    assert model.transform(X).shape == (3000, 200)


@pytest.mark.parametrize("start", [0, 5000])
@pytest.mark.parametrize("name", ["Unnamed: 0", "index", "row.names", "order_id", "PassengerId"])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_row_counter_is_left_out_if_it_is_named_as_one(start, name, is_lazy):
    counter = start + np.arange(400)
    X = pd.DataFrame({name: counter, "week": counter, "paid": counter, "id": counter % 200})
    with pytest.warns(UserWarning, match=f"features: column '{name}', which counts the rows\\.$"):
        model = delm.ELMRegressor(0).fit(dd.from_pandas(X, 7) if is_lazy else X, counter / 2)
    assert model.score(X, counter / 2) > 0.99


@pytest.mark.parametrize("how", ["repeated", "one common row", "uneven weights"])
def test_the_automatic_alpha_holds(how):
    rng = np.random.default_rng(0)
    X, unseen = rng.standard_normal((2, 1500, 5))
    y, rows, weights = X[:, 0] + rng.standard_normal(1500), np.arange(1500), None
    if how == "uneven weights":
        weights = rng.lognormal(0, 2, 1500)
    else:
        rows = np.tile(rows, 8) if how == "repeated" else np.r_[rows, np.zeros(20_000, int)]
    model = delm.ELMRegressor(500, random_state=0).fit(X[rows], y[rows], weights)
    assert model.score(unseen, unseen[:, 0]) > 0.8


@pytest.mark.parametrize("model", [delm.ELMRegressor(), delm.MLMOELMRegressor()], ids=repr)
def test_new_rows_get_the_target_means_that_the_model_learned_from(model):
    rng = np.random.default_rng(0)
    shops = rng.integers(200, size=4000)
    sales, rows = rng.normal(size=200)[shops], pd.DataFrame({"shop": [f"s{i}" for i in shops]})
    model.set_params(random_state=0).fit(rows[:3000], sales[:3000])
    assert model.score(rows[3000:], sales[3000:]) > 0.999
