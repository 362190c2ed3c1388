"""Models that are tuned and calibrated for new customers, the future and rare events."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn
from helpers import assert_close, in_zarr
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, cross_validate

import delm
from delm.fitting import sampling

CLASSIFIERS = [delm.ELMClassifier(300), delm.MLMOELMClassifier()]


def customers(n_customers, n_months, seed=0):
    """Rows that hardly change from month to month, with one noisy label for each customer."""
    rng = np.random.default_rng(seed)
    traits, who = rng.normal(size=(n_customers, 5)), np.repeat(np.arange(n_customers), n_months)
    y = rng.random(n_customers) < 1 / (1 + np.exp(-traits[:, 0]))
    return traits[who] + rng.normal(scale=0.02, size=(len(who), 5)), y[who], who


X, Y, WHO = customers(400, 7)
NEW, TRUTH, _ = customers(4000, 1, seed=1)
BEST = log_loss(TRUTH, 1 / (1 + np.exp(-NEW[:, 0])))
SHUFFLE = np.random.default_rng(0).permutation(len(Y))


def seeded(model):
    return sklearn.clone(model).set_params(random_state=0)


@pytest.mark.parametrize("model", CLASSIFIERS, ids=repr)
def test_neighbours_that_are_near_copies_are_held_out_in_runs(model):
    assert log_loss(TRUTH, seeded(model).fit(X, Y).predict_proba(NEW)) < BEST + 0.07


@pytest.mark.parametrize("model", CLASSIFIERS, ids=repr)
def test_shuffled_rows_are_held_out_by_their_groups(model):
    rows = X[SHUFFLE], Y[SHUFFLE]
    blind, told = (
        log_loss(TRUTH, seeded(model).fit(*rows, groups=groups).predict_proba(NEW))
        for groups in (None, WHO[SHUFFLE].astype(str))
    )
    assert told < BEST + 0.07 < blind


@pytest.mark.parametrize("is_lazy", [False, True])
def test_groups_are_held_out_whole(folds, is_lazy):
    frame = pd.DataFrame(X[SHUFFLE]).rename(columns=str).assign(who=WHO[SHUFFLE] / 2, y=Y[SHUFFLE])
    frame = dd.from_pandas(frame, 3) if is_lazy else frame
    delm.ELMClassifier(9).fit(frame.drop(columns="y"), frame.y, groups="who")
    assert sorted(np.concatenate([validation[:, -1] for _, validation in folds])) == list(WHO / 2)
    for train, validation in folds:
        assert len(validation) == pytest.approx(len(Y) / 5, abs=14)
        assert not np.intersect1d(train[:, -1], validation[:, -1]).size


def test_the_latest_rows_are_held_out(folds):
    days = pd.Timestamp("1969-06-01") + pd.to_timedelta(WHO[SHUFFLE], "D")
    delm.ELMClassifier(9).fit(np.c_[X, WHO][SHUFFLE], Y[SHUFFLE], order_by=pd.Series(days))
    ((_, validation),) = folds
    assert sorted(validation[:, -1]) == list(WHO[WHO >= 320])


@pytest.mark.parametrize("by", [None, "groups", "order_by"])
@pytest.mark.parametrize("n_sampled", [50, 10_000])
def test_held_out_groups_all_rejoin_the_readout(monkeypatch, tmp_path, by, n_sampled):
    monkeypatch.setattr(sampling, "_FEWEST_SURVEYED", max(200, n_sampled))
    model = delm.ELMRegressor(20, random_state=0)
    model.fit(in_zarr(tmp_path / "X", X, (300, 5)), 1.0 * Y, **({by: WHO // 100} if by else {}))
    H = model.transform(X)
    assert_close(model.predict(X), sklearn.linear_model.Ridge(model.alpha_).fit(H, Y).predict(H))


def test_a_cluster_holds_out_the_same_groups(request, tmp_path):
    model, groups = delm.ELMClassifier(20, random_state=0), in_zarr(tmp_path / "g", WHO, (500,))
    expected = model.fit(X, Y, groups=WHO).predict_proba(NEW)
    request.getfixturevalue("client")
    assert_close(model.fit(X, Y, groups=groups).predict_proba(NEW), expected, 1e-6)


def test_layers_learn_from_the_latest_rows_in_the_end():
    rng = np.random.default_rng(0)
    rows = np.c_[rng.permutation(3000) / 3000, rng.normal(size=3000)]
    y, is_late = np.sin(3 * rows[:, 1]) * (rows[:, 0] > 0.92), rows[:, 0] > 0.92
    model = delm.MLMOELMRegressor(random_state=0).fit(rows, y, order_by=0)
    assert model.score(rows[is_late], y[is_late]) > 0.7
    lower, upper = model.predict_interval(rows[is_late])
    assert np.median(upper - lower) > 1  # as wide as the surprise that those rows were


def test_groups_that_cannot_be_used_are_refused():
    with pytest.raises(ValueError, match="one value in all the rows"):
        delm.ELMClassifier(9).fit(X, Y, groups=0 * WHO)
    with pytest.raises(ValueError, match="not by both"):
        delm.ELMClassifier(9).fit(X, Y, groups=WHO, order_by=WHO)
    with pytest.raises(ValueError, match="groups or order_by has 5 rows"):
        delm.ELMClassifier(9).fit(X, Y, groups=WHO[:5])


def test_groups_are_routed_by_scikit_learn(folds):
    with sklearn.config_context(enable_metadata_routing=True):
        model = delm.ELMClassifier(9).set_fit_request(groups=True)
        cross_validate(model, np.c_[X, WHO], Y, cv=GroupKFold(2), params={"groups": WHO})
    assert [set(np.unique(rows[:, -1], return_counts=True)[1]) for _, rows in folds] == [{7}] * 10


def test_a_small_class_of_sorted_rows_is_never_held_out_whole():
    rows, _, who = customers(300, 16)
    model = delm.MLMOELMClassifier(random_state=0).fit(rows, who // 2 % 40 * (who < 80))
    assert model.score(rows[who < 80], who[who < 80] // 2) > 0.97


def test_a_later_date_is_predicted_sanely():
    rng, days = np.random.default_rng(0), pd.date_range("2020-01-01", "2021-12-31", freq="3h")
    rows = pd.DataFrame({"day": days.floor("D"), "month": days.month, "year": days.year})
    rows["hour"], is_past = days.hour, days < "2021-08-01"
    y = np.sin(days.hour / 4) + rng.normal(size=731)[(days - days[0]).days] / 2
    order = rng.permutation(is_past.sum())
    model = delm.ELMRegressor(random_state=0).fit(rows.iloc[order], y.to_numpy()[order])
    assert model.score(rows[~is_past], y[~is_past]) > 0


@pytest.fixture(scope="module")
def rare():
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(80_000, 10))
    y = rng.random(80_000) < 1 / (1 + np.exp(6 - rows[:, :3] @ [1, 0.8, 0.6]))
    return rows[:20_000], y[:20_000], rows[20_000:], y[20_000:]


@pytest.mark.parametrize("model", CLASSIFIERS, ids=repr)
def test_rare_events_get_sharp_probabilities(rare, model):
    rows, y, unseen, truth = rare
    model, best = (each.fit(rows, y) for each in (seeded(model), LogisticRegression()))
    chances = model.predict_proba(unseen)
    assert log_loss(truth, chances) < 1.06 * log_loss(truth, best.predict_proba(unseen))
    np.testing.assert_array_equal(chances[:, 1] > 0.5, model.predict(unseen))


def test_calibrating_restores_the_base_rate(rare, tmp_path):
    import onnxruntime

    rows, y, unseen, truth = rare
    model = delm.ELMClassifier(50, class_weight="balanced", random_state=0).fit(rows, y)
    model.calibrate(unseen, truth).save(tmp_path / "model")
    chances = (model := delm.load(tmp_path / "model")).predict_proba(unseen)
    assert chances[:, 1].mean() == pytest.approx(truth.mean(), rel=0.02)
    model.to_onnx(tmp_path / "model.onnx")
    served = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": unseen[:99]})
    assert_close(served[1], chances[:99], 1e-6)


def test_conjugate_gradients_still_calibrate_when_runs_are_held_out():
    lower, upper = delm.ELMRegressor(20, solver="cg").fit(X, X[:, 0] + Y).predict_interval(NEW)
    assert np.mean((lower <= NEW[:, 0] + TRUTH) & (NEW[:, 0] + TRUTH <= upper)) > 0.8


def flags(n, rng):
    X = (rng.random((n, 2)) < 0.05) * 1.0
    return X, rng.random(n) < 0.01 * (1 + 2 * X[:, 0])


def test_rare_events_on_few_distinct_rows_keep_their_base_rate():
    X, y = flags(50_000, np.random.default_rng(0))
    model = delm.ELMClassifier(20, random_state=0).fit(X, y)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), rel=0.2)


def test_calibrate_on_few_distinct_rows_keeps_the_base_rate():
    rng = np.random.default_rng(0)
    model = delm.ELMClassifier(20, random_state=0).fit(*flags(50_000, rng))
    X, y = flags(50_000, rng)
    assert model.calibrate(X, y).predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), rel=0.2)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_customers_whose_features_do_not_change_are_held_out_whole(is_shuffled):
    rng = np.random.default_rng(0)

    def monthly(n, months):
        traits, who = rng.normal(size=(n, 6)), np.repeat(np.arange(n), months)
        who = rng.permutation(who) if is_shuffled else who
        level = traits[:, 0] + rng.normal(size=n)
        return traits[who], level[who] + 0.1 * rng.normal(size=len(who))

    model = delm.ELMRegressor(random_state=0).fit(*monthly(300, 8))
    found = model.evaluate(*monthly(3000, 1))
    assert found["coverage"] > 0.8
    assert found["r2"] > 0.3


def test_the_latest_rows_get_no_target_means_from_each_other():
    rng, t = np.random.default_rng(0), np.arange(7500)
    X = pd.DataFrame({"x": rng.normal(size=7500), "batch": [f"b{i // 25}" for i in t]})
    y = X.x + rng.normal(size=300)[t // 25] + 0.1 * rng.normal(size=7500)
    model = delm.ELMRegressor(100, random_state=0).fit(X[:5000], y[:5000], order_by=t[:5000])
    assert model.evaluate(X[5000:], y[5000:])["coverage"] > 0.78


def test_no_rare_event_among_the_latest_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 4))
    y = rng.random(3000) < 0.01 * np.exp(X[:, 0] / 2)
    y[-300:] = False  # by chance, or since they are yet to be reported
    model = delm.ELMClassifier(50, random_state=0).fit(X, y, order_by=np.arange(3000))
    assert model.predict_proba(X)[:, 1].mean() > y.mean() / 3


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_class_that_one_group_holds_is_learned(seed):
    rng, site = np.random.default_rng(0), np.repeat(np.arange(20), 40)
    y = np.maximum(site - 7, 0)
    X = 3 * rng.normal(size=(13, 8))[y] + 0.3 * rng.normal(size=(800, 8))
    model = delm.MLMOELMClassifier(random_state=seed).fit(X, y, groups=site)
    assert pd.Series(model.predict(X) == y).groupby(y).mean().min() > 0.8


def test_classes_that_are_each_one_group_are_all_learned():
    rng, y = np.random.default_rng(0), np.repeat(np.arange(8), 50)
    X = 3 * rng.normal(size=(8, 6))[y] + 0.3 * rng.normal(size=(400, 6))
    assert delm.MLMOELMClassifier(random_state=0).fit(X, y, groups=y).score(X, y) > 0.99


def small():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 2)), columns=["a", "b"])
    return X, X.a + X.b


def test_lazy_integer_groups_may_have_gaps():
    X, y = small()
    rows = X.assign(who=pd.array([None, *np.arange(599) // 6], "Int64"), y=y)
    expected = delm.ELMRegressor(10, random_state=0).fit(
        rows.drop(columns="y"), rows.y, groups="who"
    )
    lazy = dd.from_pandas(rows, 2)
    found = delm.ELMRegressor(10, random_state=0).fit(lazy.drop(columns="y"), lazy.y, groups="who")
    assert_close(found.predict(rows), expected.predict(rows), 1e-4)


@pytest.mark.parametrize(
    "order",
    [
        202401010000 * 100 + np.arange(600),
        pd.Series(pd.date_range("2024-01-01 00:00:01", periods=600, freq="ms")),
    ],
    ids=["serial numbers", "milliseconds"],
)
def test_an_order_may_have_fine_steps(order):
    X, y = small()
    assert_holds_out_the_last_rows(X, y, order)


def test_text_dates_that_are_a_feature_can_give_the_order():
    X, y = small()
    X["day"] = pd.date_range("2020-01-01", periods=600).strftime("%d/%m/%Y")
    assert delm.train_test_split(X, y, order_by="day")[1].index.min() >= 470
    assert_holds_out_the_last_rows(X[["a", "b"]], y, X.day)


def assert_holds_out_the_last_rows(X, y, order):
    y = y + np.random.default_rng(1).normal(size=len(y))
    models = [
        delm.ELMRegressor(10, random_state=0).fit(X, y, order_by=each)
        for each in (order, np.arange(len(y)))
    ]
    assert_close(*(model.predict_interval(X)[1] for model in models))


def ratings(n_products, n_each, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_products, 6))[rng.permutation(np.repeat(np.arange(n_products), n_each))]
    return X, np.rint(3 + X[:, 0] + 0.5 * rng.normal(size=len(X))).clip(1, 5)


def test_whole_number_targets_on_repeated_inputs_leave_rows_to_train_on():
    X, y = ratings(200, 100, 0)
    new, _ = ratings(500, 1, 1)
    jitter = 1e-6 * np.random.default_rng(2).normal(size=len(y))  # which keeps the rows distinct

    def width(targets):
        lower, upper = delm.ELMRegressor(50, random_state=0).fit(X, targets).predict_interval(new)
        return np.median(upper - lower)

    assert width(y) < 1.3 * width(y + jitter)


def test_mlmo_layers_learn_from_whole_number_targets_on_repeated_inputs():
    X, y = ratings(200, 100, 0)
    model = delm.MLMOELMRegressor((8, 8), max_iter=2, random_state=0).fit(X, y)
    assert model.score(*ratings(2000, 1, 1)) > 0.65  # the best possible is about 0.75


def test_a_shop_with_attributes_keeps_its_target_means():
    rng = np.random.default_rng(0)
    who, level, size = rng.integers(300, size=8000), rng.normal(size=300), rng.normal(size=300)
    X = pd.DataFrame({"shop": [f"shop {i}" for i in who], "size": size[who]})
    y = level[who] + 0.3 * rng.normal(size=8000)
    model = delm.ELMRegressor(100, random_state=0).fit(X[:6000], y[:6000])
    assert model.score(X[6000:], y[6000:]) > 0.8  # each shop's mean gives 0.91


def test_the_latest_of_many_rows_get_no_target_means_from_each_other():
    rng, n, t = np.random.default_rng(0), 105_000, np.arange(110_000)
    X = pd.DataFrame({"x": rng.normal(size=len(t)), "batch": [f"b{i // 25}" for i in t]})
    y = X.x + rng.normal(size=len(t) // 25)[t // 25] + 0.1 * rng.normal(size=len(t))
    model = delm.ELMRegressor(30, random_state=0).fit(X[:n], y[:n], order_by=t[:n])
    assert model.evaluate(X[n:], y[n:])["coverage"] > 0.78


@pytest.mark.parametrize("is_ordered", [False, True])
def test_rows_that_are_sorted_by_item_are_forecast_as_well_as_shuffled_ones(is_ordered):
    rng = np.random.default_rng(0)
    item, week = np.repeat(np.arange(100), 40), np.tile(np.arange(40), 100)
    X = pd.DataFrame(rng.normal(size=(100, 4))[item]).add_prefix("trait")
    X = X.assign(item=[f"i{i}" for i in item], week=week)
    y, past = rng.normal(size=100)[item] + 0.3 * rng.normal(size=4000), week < 35
    model = delm.MLMOELMRegressor(random_state=0)
    model.fit(X[past], y[past], order_by="week" if is_ordered else None)
    assert model.score(X[~past], y[~past]) > 0.87  # each item's mean gives 0.9


def test_an_item_that_began_last_week_is_forecast_near_what_it_sold():
    rng = np.random.default_rng(0)
    day, item = np.sort(rng.integers(700, size=6000)), rng.integers(25, size=6000)
    item[-60::2] = 25
    X = pd.DataFrame({"day": day, "item": [f"i{i}" for i in item]})
    y = rng.poisson(np.r_[rng.lognormal(1, 1, 25), 40][item]) * 1.0
    model = delm.MLMOELMRegressor(loss="poisson", random_state=0).fit(X, y, order_by="day")
    assert model.predict(X[item == 25]).mean() == pytest.approx(40, rel=0.3)


@pytest.mark.parametrize("n_values", [2, 8])
def test_copies_of_rows_of_many_categories_share_a_fold(n_values):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(n_values, size=(600, 20))).astype("category")
    rows = np.tile(np.arange(600), 3)
    model = delm.ELMRegressor(random_state=0).fit(X.iloc[rows], rng.normal(size=600)[rows])
    assert model.validation_losses_["model"] > 0.85
