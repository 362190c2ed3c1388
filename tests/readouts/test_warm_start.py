"""Bringing a default MLMO-ELM up to date."""

import copy

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from scipy.special import expit
from sklearn.base import clone
from sklearn.metrics import mean_poisson_deviance

import delm

pytestmark = pytest.mark.filterwarnings("ignore:Column .* holds categories")
NEW = {"big": 60, "small": 0.5}


def sales(n_rows, days, seed, has_new=False):
    """Items, of which there are too many for one column each, in stores, of which there are few."""
    rng, levels = np.random.default_rng(seed), np.random.default_rng(0).normal(1, 0.7, 25)
    day, item, store = (rng.integers(*ends, n_rows) for ends in (days, (0, 25), (0, 4)))
    rows = pd.DataFrame({"date": pd.Timestamp("2030") + pd.to_timedelta(day, "D")})
    rows = rows.assign(item=[f"i{i}" for i in item], store=[f"s{i}" for i in store])
    rows["price"] = rng.uniform(0.7, 1.3, n_rows)
    means = np.exp(levels[item] + store / 4 + 0.4 * np.sin(day / 58 + item)) / rows.price**2
    for i, (name, mean) in enumerate(NEW.items() if has_new else ()):
        rows.loc[i::10, "item"] = name
        means[i::10] = mean / 1.6 * np.exp(store[i::10] / 4) / rows.price[i::10] ** 2
    if has_new:
        rows.loc[2::10, "store"], means[2::10] = "mall", 3 * means[2::10] / np.exp(store[2::10] / 4)
    return rows.assign(sold=1.0 * rng.poisson(means))


PAST, WEEK = sales(10_000, (0, 730), 1), sales(600, (730, 737), 2, has_new=True)
FUTURE, LATER = sales(4000, (737, 800), 3), sales(4000, (737, 744), 4, has_new=True)


@pytest.fixture(scope="module")
def trained():
    return delm.MLMOELMRegressor(loss="poisson", warm_start=True, random_state=0).fit(PAST, "sold")


def deviance(model, rows):
    return mean_poisson_deviance(rows.sold, model.predict(rows))


@pytest.mark.parametrize("rows", [WEEK, pd.concat([PAST, WEEK])], ids=["new", "old and new"])
def test_new_categories_are_learned_and_the_rest_is_kept(trained, rows, tmp_path):
    trained.save(tmp_path / "old")
    model = delm.load(tmp_path / "old").fit(rows, "sold")
    for name, mean in NEW.items():
        assert model.predict(LATER[LATER.item == name]).mean() == pytest.approx(mean, rel=0.3)
    mall = LATER[LATER.store == "mall"]
    assert model.predict(mall).sum() == pytest.approx(mall.sold.sum(), rel=0.15)
    for known in (PAST, FUTURE):
        assert deviance(model, known) < 1.05 * deviance(trained, known)
    model.save(tmp_path / "new")
    assert_close(delm.load(tmp_path / "new").predict(LATER), model.predict(LATER))
    assert_close(
        model.explain(LATER[:50]).sum(axis=1).to_numpy(), np.log(model.predict(LATER[:50]))
    )


def test_old_and_new_rows_do_about_as_well_as_a_fresh_fit(trained, passes):
    rows = pd.concat([PAST, WEEK])
    model = copy.deepcopy(trained).fit(rows, "sold")
    assert "stepping" not in dict(passes)
    fresh = clone(model).fit(rows, "sold")
    assert deviance(model, FUTURE) < 1.05 * deviance(fresh, FUTURE)
    # The layers have not learned how a new item's sales vary, only their level.
    assert deviance(model, LATER) < 1.15 * deviance(fresh, LATER)


@pytest.mark.parametrize(("n_rows", "factor"), [(1000, 13 / 11), (10_000, 3)])
def test_a_change_counts_as_far_as_its_rows_outweigh_the_earlier_ones(trained, n_rows, factor):
    model = copy.deepcopy(trained).fit(PAST.assign(sold=3 * PAST.sold)[:n_rows], "sold")
    assert model.predict(PAST).sum() == pytest.approx(factor * PAST.sold.sum(), rel=0.05)


def test_far_more_rows_train_the_layers_afresh():
    model = delm.MLMOELMRegressor(warm_start=True, random_state=0).fit(PAST[:200], "sold")
    assert_close(
        model.fit(PAST[:900], "sold").predict(FUTURE),
        clone(model).fit(PAST[:900], "sold").predict(FUTURE),
    )


def test_new_rows_may_lack_a_class():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 3))
    y = np.digitize(expit(3 * X[:, 0] * X[:, 1]), [0.3, 0.7])
    model = delm.MLMOELMClassifier(warm_start=True, random_state=0).fit(X[:1000], y[:1000])
    few = np.flatnonzero(y[:1100] < 2)[-40:]
    assert model.fit(X[few], y[few]).classes_.tolist() == [0, 1, 2]
    assert model.score(X[1100:], y[1100:]) > 0.85


def test_a_few_rows_without_sales_change_little(trained):
    model = copy.deepcopy(trained).fit(PAST[:20].assign(sold=0.0), "sold")
    assert model.predict(PAST).sum() == pytest.approx(PAST.sold.sum(), rel=0.01)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_another_loss_is_not_taken_for_the_old_one():
    rows, model = PAST[:1000], delm.MLMOELMRegressor(warm_start=True, max_iter=5, random_state=0)
    model.fit(rows, "sold").set_params(loss="poisson").fit(rows, "sold")
    assert model.predict(rows).mean() == pytest.approx(rows.sold.mean(), rel=0.05)
    y = rows.sold + np.random.default_rng(0).random(1000)
    for level in (0.9, 0.2):
        model.set_params(loss="quantile", quantile=level).fit(X := rows.drop(columns="sold"), y)
        assert np.mean(y < model.predict(X)) == pytest.approx(level, abs=0.06)
