"""What a table's column says of the target reaches the model, however rare or oddly typed."""

import datetime
import io

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import delm


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def regressor(n_hidden=100, **settings):
    return delm.ELMRegressor(n_hidden, random_state=0, **settings)


@pytest.mark.parametrize("kind", ["classes", "targets"])
def test_categories_are_told_apart_with_more_than_8_outputs(rng, kind):
    codes = rng.permutation(np.repeat(np.arange(60), 50))
    X = pd.DataFrame({"shop": [f"s{code}" for code in codes], "a": rng.normal(size=3000)})
    if kind == "classes":
        model, y = delm.ELMClassifier(300, random_state=0), codes % 10
    else:
        model, y = regressor(300), rng.normal(size=(60, 9))[codes]
    assert model.fit(X, y).score(X, y) > 0.9


def test_an_id_of_no_effect_does_not_spoil_a_rare_event(rng):
    def rows(n_each):
        shops = rng.permutation(np.repeat([f"s{i}" for i in range(300)], n_each))
        X = pd.DataFrame({"shop": shops, "a": rng.normal(size=len(shops))})
        return X, rng.random(len(X)) < 1 / (1 + np.exp(5 - 0.6 * X.a.to_numpy()))

    (X, y), (new, truth) = rows(160), rows(600)

    def auc(columns):
        model = delm.ELMClassifier(100, random_state=0).fit(X[columns], y)
        return roc_auc_score(truth, model.predict_proba(new[columns])[:, 1])

    assert auc(["shop", "a"]) > auc(["a"]) - 0.03


def test_the_elm_sees_a_flag_that_its_sample_lacks(rng):
    n, flags = 100_000, [f"f{i}" for i in range(10)]
    X = pd.DataFrame({"a": rng.normal(size=n)} | {k: rng.permutation(n) < 20 for k in flags})
    y = X.a + 10 * X[flags].sum(axis=1) + 0.1 * rng.normal(size=n)
    model = regressor(200).fit(X, y)
    probe = pd.DataFrame(np.eye(11, 10, dtype=bool), columns=flags).assign(a=0.0)
    *flagged, plain = model.predict(probe)
    assert (np.array(flagged) - plain).min() > 1, np.array(flagged) - plain


def test_a_stream_in_order_of_time_learns_the_weekday():
    times = pd.date_range("2030-01-07", periods=50_000, freq="min")
    X, y = pd.DataFrame({"time": times}), 10.0 * (times.day_of_week > 4)
    model = regressor()
    for start in range(0, len(X), 10_000):
        model.partial_fit(X[start : start + 10_000], y[start : start + 10_000])
    assert model.score(X, y) > 0.9


def test_a_stream_learns_a_column_that_began_empty(rng):
    X = pd.DataFrame(rng.normal(size=(20_000, 2)), columns=["a", "sensor"])
    X.loc[:9999, "sensor"] = np.nan
    y = X.a + 5 * X.sensor.fillna(0)
    model = regressor().partial_fit(X[:10_000], y[:10_000])
    assert model.partial_fit(X[10_000:], y[10_000:]).score(X, y) > 0.9


def test_measurements_are_not_lost_among_a_commoner_word(rng):
    values, is_tested = rng.normal(size=3000), rng.random(3000) < 0.45
    X = pd.DataFrame({"lab": np.where(is_tested, values.round(6).astype(str), "not tested")})
    y = values * is_tested
    assert regressor().fit(X[:2000], y[:2000]).score(X[2000:], y[2000:]) > 0.9


@pytest.mark.parametrize("form", ["read_csv", "record"])
def test_a_date_may_be_missing_in_every_new_row(rng, form):
    days = pd.Series(pd.date_range("2030", periods=300)).where(rng.random(300) < 0.5)
    X = pd.DataFrame({"cancelled": days, "a": rng.normal(size=300)})
    model = regressor(20).fit(X, X.a + days.isna())
    new = {
        "read_csv": pd.read_csv(io.StringIO("cancelled,a\n,0.5\n")),
        "record": {"cancelled": np.nan, "a": 0.5},
    }
    expected = model.predict({"cancelled": None, "a": 0.5})
    np.testing.assert_allclose(model.predict(new[form]), expected)


def test_a_time_of_day_is_a_quantity(rng):
    seconds = rng.integers(0, 86_400, 3000)
    clocks = [datetime.time(s // 3600, s // 60 % 60, s % 60) for s in seconds.tolist()]
    X, y = pd.DataFrame({"clock": clocks}), np.sin(seconds / 10_000)
    assert regressor().fit(X[:2000], y[:2000]).score(X[2000:], y[2000:]) > 0.9


def test_durations_in_a_csv_train_as_in_the_frame(rng, tmp_path):
    seconds = rng.integers(0, 200_000, 3000)
    table = pd.DataFrame({"wait": pd.to_timedelta(seconds, "s"), "t": seconds / 7})
    table.to_csv(tmp_path / "a.csv", index=False)
    delm.convert(tmp_path / "a.csv", tmp_path / "a.zarr", target="t")
    X = delm.open_dataset(tmp_path / "a.zarr")[0].compute()
    assert regressor().fit(X[:2000], table.t[:2000]).score(X[2000:], table.t[2000:]) > 0.9


def test_one_typo_in_training_does_not_silence_unseen_categories(rng):
    X = pd.DataFrame({"colour": ["gren", *rng.choice(["red", "green", "blue"], 999).tolist()]})
    model = regressor(20).fit(X, 10.0 * (X.colour == "red"))
    with pytest.warns(UserWarning, match="'colour'.*never saw"):
        model.predict(X.assign(colour=X.colour.str.title()))


def test_amounts_with_2_percent_of_words_do_not_become_categories(rng):
    def table(prices):
        return pd.DataFrame({"price": [f"${price:,.2f}" for price in prices]})

    prices = 10.0 * rng.integers(1, 300, 5000)
    X = table(prices)
    X.loc[::50, "price"] = "on request"
    with pytest.raises(ValueError, match=r"'price'.*'on request'"):
        regressor().fit(X, prices)


def test_dashes_in_the_first_batch_do_not_settle_a_column(rng, tmp_path):
    refunds = ["-"] * 20_000 + rng.uniform(1, 99, 2000).round(4).tolist()
    table = pd.DataFrame({"refund": refunds, "t": rng.normal(size=22_000)})
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    delm.convert(tmp_path / "a.jsonl", tmp_path / "a.zarr", target="t")
    assert delm.open_dataset(tmp_path / "a.zarr")[0].refund.dtype.kind == "f"


def test_periods_train_as_dates_do():
    days = pd.date_range("2030", periods=700)
    y, tables = days.day_of_week > 4, [pd.DataFrame({"day": d}) for d in (days, days.to_period())]
    np.testing.assert_allclose(*(regressor().fit(X, 1.0 * y).predict(X) for X in tables))
