"""partial_fit, merge and forget, against one fit on the same rows."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, table
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge, RidgeClassifier

import delm
from delm.maths import symmetric

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

FIXED = {"standardize": False, "alpha": 0.1, "random_state": 0}


def batches(n_rows, cuts):
    return np.split(np.arange(n_rows), sorted(cuts))


@given(st.sets(st.integers(1, 599), max_size=8), st.booleans(), st.sampled_from([1, 0.99]))
def test_any_batches_give_one_fit(cuts, is_lazy, factor):
    X, labels, y = table()
    order = np.argsort(-labels)  # later classes sort ahead of earlier ones
    X, labels, y = X[order], np.array(["a", "bb", "ccc"])[labels[order]], y[order]
    w = np.random.default_rng(0).integers(0, 3, 600) + np.eye(600)[0]
    for model, target in [(delm.ELMClassifier, labels), (delm.ELMRegressor, y)]:
        online = model(40, forgetting_factor=factor, **FIXED)
        for rows in batches(600, cuts | {1}):
            part = da.from_array(X[rows], (50, 6)) if is_lazy else X[rows]
            online.partial_fit(part, target[rows], sample_weight=w[rows]).predict(X[:1])
        whole = clone(online).fit(X, target, w)
        assert_close(online.output_weights_, whole.output_weights_)
        assert_close(online.intercept_, whole.intercept_)


@pytest.mark.parametrize("options", [FIXED, {"random_state": 0}], ids=["fixed", "defaults"])
def test_a_saved_stream_keeps_its_layers_and_loses_no_row(tmp_path, options):
    X, y, _ = table()
    model = delm.ELMClassifier(40, **options).partial_fit(X[:150], y[:150])
    H = model.transform(X)
    for rows in batches(450, [1, 3, 100, 350]):
        model.save(tmp_path / "model", overwrite=True)
        model = pickle.loads(pickle.dumps(delm.load(tmp_path / "model")))
        model.partial_fit(X[150:][rows], y[150:][rows])
    assert_close(model.transform(X), H)
    assert_close(model.output_weights_, RidgeClassifier(model.alpha_).fit(H, y).coef_, 1e-6)


@pytest.mark.parametrize("factor", [1, 0.998])
def test_row_by_row_is_exact_and_seldom_factorises(monkeypatch, factor):
    X, _, y = table(800)
    factorisations = []
    factorise = symmetric.Cholesky.__init__
    monkeypatch.setattr(
        symmetric.Cholesky, "__init__", lambda *a: factorisations.append(factorise(*a))
    )
    model = delm.ELMRegressor(60, forgetting_factor=factor, **FIXED)
    for i in range(800):
        model.partial_fit(X[i : i + 1], y[i : i + 1]).predict(X[:1])
    assert len(factorisations) < 12
    ridge = Ridge(0.1).fit(model.transform(X), y, factor ** np.arange(800)[::-1])
    assert_close(model.output_weights_, ridge.coef_)


def test_a_forgetting_factor_follows_a_drift():
    X = np.random.default_rng(0).standard_normal((3000, 3))
    y = X[:, 0] * np.repeat([1, -1], 1500)
    scores = []
    for factor in (1, 0.99):
        model = delm.ELMRegressor(30, forgetting_factor=factor, random_state=0)
        for rows in batches(2900, range(50, 2900, 50)):
            model.partial_fit(X[rows], y[rows])
        scores.append(model.score(X[2900:], y[2900:]))
    assert scores[0] < 0.2 < 0.95 < scores[1]


@pytest.mark.parametrize("family", ["ELM", "MLELM", "HELM", "MLMOELM"])
def test_one_row_and_sorted_labels_do_no_lasting_harm(monkeypatch, family):
    monkeypatch.setattr("delm.fitting.sampling._SAMPLE_ROWS", 700)
    X, y = load_digits(return_X_y=True)
    order = np.argsort(y[::2], kind="stable") * 2
    options = {"max_iter": 3} if family == "MLMOELM" else {}
    size = 300 if family == "ELM" else (40, 300)
    model = getattr(delm, family + "Classifier")(size, random_state=0, **options)
    alphas = set()
    for rows in batches(len(order), [1, 2, *range(10, len(order), 40)]):
        model.partial_fit(X[order[rows]], y[order[rows]])
        assert set(model.predict(X[:50])) <= set(model.classes_)
        alphas.add(model.alpha_)
    assert model._fitted.warm_up is None
    assert len(alphas) > 2
    assert (
        model.score(X[1::2], y[1::2])
        > clone(model).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) - 0.03
    )
    assert_close(
        model.output_weights_,
        RidgeClassifier(model.alpha_).fit(model.transform(X[::2]), y[::2]).coef_,
        1e-5,
    )


def test_a_large_batch_ends_the_warm_up_and_keeps_its_rows(monkeypatch):
    monkeypatch.setattr("delm.fitting.sampling._SAMPLE_ROWS", 300)
    X, _, y = table()
    model = delm.ELMRegressor(30, forgetting_factor=0.999).partial_fit(X[:40], y[:40])
    model.partial_fit(da.from_array(X[40:]), y[40:])
    ridge = Ridge(model.alpha_).fit(model.transform(X), y, 0.999 ** np.arange(600)[::-1])
    assert_close(model.output_weights_, ridge.coef_, 1e-6)


def test_a_reused_buffer_is_not_seen_twice():
    X, _, y = table(40)
    model, row, target = delm.ELMRegressor(10, alpha=1), np.empty((1, 6)), np.empty((1, 2))
    for row[0], target[0] in zip(X, y, strict=True):
        model.partial_fit(row, target)
    assert_close(model.output_weights_, Ridge(1).fit(model.transform(X), y).coef_)


def test_declared_classes_are_kept_and_enforced():
    X, y, _ = table(100)
    model = delm.ELMClassifier(20).partial_fit(X[:1], y[:1], classes=[0, 1, 2, 9])
    assert model.decision_function(X).shape == (100, 4)
    model.partial_fit(X[1:], y[1:])
    assert model.classes_.tolist() == [0, 1, 2, 9]
    with pytest.raises(ValueError, match=r"holds 5.*Add it to classes="):
        model.partial_fit(X[:1], [5])
    assert model.partial_fit(X[:1], [5], classes=[5]).classes_.tolist() == [0, 1, 2, 5, 9]


@pytest.mark.parametrize("options", [FIXED, {}], ids=["fixed", "defaults"])
@pytest.mark.parametrize("n_rows", [3, 400])
def test_a_rejected_batch_changes_nothing(options, n_rows):
    X, y, _ = table()
    model = delm.ELMClassifier(20, **options).partial_fit(X[:100], y[:100])
    before = pickle.dumps(model)
    good, new = X[:n_rows], np.full(n_rows, 7)
    last = (np.arange(n_rows) == n_rows - 1)[:, None]
    for bad, message in [
        ((np.where(last, np.nan, good), new), f"NaN at row {n_rows - 1}"),
        ((good[:, :5], new), "5 features"),
        ((good, new[1:]), "inconsistent"),
        ((good, new.astype(str)), "Convert y"),
        ((good, new + 0.5), "continuous"),
        ((good, new, None, -np.ones(n_rows)), "negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*bad)
        assert pickle.dumps(model) == before


def test_a_second_fit_starts_afresh():
    X, y, _ = table()
    model = delm.ELMClassifier(20, random_state=0).partial_fit(X[:50], y[:50] + 10).fit(X, y)
    assert_close(model.output_weights_, clone(model).fit(X, y).output_weights_)
    with pytest.raises(ValueError, match="keep_moments=True"):
        model.partial_fit(X, y)


@pytest.mark.parametrize("family", ["ELM", "HELM", "MLMOELM"])
def test_merging_and_forgetting_are_refitting_the_readout(tmp_path, family):
    X, labels, y = table()
    first, second = labels > 0, labels == 0
    for role, ridge, target in [("Classifier", RidgeClassifier, labels), ("Regressor", Ridge, y)]:
        options = {"max_iter": 1} if family == "MLMOELM" else {}
        model = getattr(delm, family + role)(
            30 if family == "ELM" else (8, 30), keep_moments=True, random_state=0, **options
        ).fit(X[first], target[first])
        H = model.transform(X)
        model.empty_copy().save(tmp_path / role)
        other = delm.load(tmp_path / role)
        with pytest.raises(NotFittedError, match="no rows yet"):
            other.predict(X)
        theirs = other.partial_fit(X[second], target[second]).predict(X)

        assert model.merge(other) is model
        assert_close(model.output_weights_, ridge(model.alpha_).fit(H, target).coef_, 1e-6)
        np.testing.assert_array_equal(other.predict(X), theirs)
        for gone, left in [(np.s_[:100], np.s_[100:]), (second & (np.arange(600) >= 100), None)]:
            left = left or first & (np.arange(600) >= 100)
            assert model.forget(X[gone], target[gone]) is model
            expected = ridge(model.alpha_).fit(H[left], target[left])
            assert_close(
                model.output_weights_,
                expected.coef_.reshape(model.output_weights_.shape),
                1e-6,
            )
        np.testing.assert_array_equal(model.transform(X), H)


def test_forgetting_everything_leaves_an_empty_model():
    X, y, _ = table(80)
    model = delm.ELMClassifier(20, **FIXED).partial_fit(X, y).forget(X, y)
    with pytest.raises(NotFittedError, match="no rows yet"):
        model.predict(X)
    assert_close(
        model.partial_fit(X[:40], y[:40]).output_weights_,
        clone(model).fit(X[:40], y[:40]).output_weights_,
    )


def test_rows_that_cannot_be_forgotten_are_refused():
    X, _, y = table(80)
    X[0] *= 1e9
    model = delm.ELMRegressor(20, **FIXED).partial_fit(X, y)
    before = model.output_weights_
    for rows, message in [((X[:1], y[:1]), "mostly rounding"), ((-X[:1], y[:1]), "not all in")]:
        with pytest.raises(ValueError, match=message):
            model.forget(*rows)
    np.testing.assert_array_equal(model.output_weights_, before)


def test_what_cannot_be_merged_is_refused():
    X, y, _ = table(80)
    model = delm.ELMClassifier(20, **FIXED).partial_fit(X, y)
    for other, message in [
        (clone(model).set_params(random_state=1).partial_fit(X, y), "different hidden layers"),
        (clone(model).set_params(standardize=True).partial_fit(X, y), "different hidden layers"),
        (clone(model).fit(X, y), "keep_moments=True"),
        (clone(model).partial_fit(X, y.astype(str)), "Convert y"),
        (model, "itself"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.merge(other)


@pytest.mark.parametrize("setting", [{"loss": "huber"}, {"class_weight": "balanced"}])
def test_settings_that_need_all_the_rows_are_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        delm.ELMClassifier(**setting).partial_fit(*table(20)[:2])


def test_lazy_batches_run_on_a_cluster(client, many_tasks):
    X, y, _ = table()
    model = delm.ELMClassifier(30, **FIXED)
    for rows in (np.s_[:300], np.s_[300:]):
        model.partial_fit(da.from_array(X, (64, 6))[rows], y[rows])
    assert_close(model.output_weights_, RidgeClassifier(0.1).fit(model.transform(X), y).coef_)


def test_the_users_calibration_stays():
    X, _, y = table()
    model = delm.ELMRegressor(20).partial_fit(X[:300], y[:300, 0])
    lower, upper = model.calibrate(X[300:], y[300:, 0] + 50).predict_interval(X)
    assert (upper - lower).min() > 99


def test_fitted_features_survive_a_save_in_the_warm_up(tmp_path):
    X, y, _ = table()
    frame = pd.DataFrame(X).add_prefix("c")
    features = delm.ELMAutoencoder(4).fit(frame)
    model = delm.ELMClassifier(20, features=features)
    model.partial_fit(frame.iloc[:50, ::-1], y[:50]).save(tmp_path)
    model = delm.load(tmp_path).partial_fit(frame[50:], y[50:])
    assert model._network.layers()[1].equals(features._network.layers()[1])
    assert list(model.feature_names_in_) == list(frame)


def test_categories_stay_categories_in_the_warm_up():
    model = delm.ELMRegressor(5)
    for codes in ([1, 2], [2, 7, 9]):
        model.partial_fit(pd.DataFrame({"store": pd.Categorical(codes)}), codes)
    assert model._network.input_spec.encoding.features[0].categories == ("1", "2", "7", "9")


def test_a_copy_made_in_the_warm_up_merges_back_and_declared_classes_stay():
    X, y, _ = table()
    model = delm.ELMClassifier(20).partial_fit(X[:100], y[:100], classes=[0, 1, 2])
    other = model.empty_copy().partial_fit(X[100:200], y[100:200])
    model.partial_fit(X[200:], y[200:]).merge(other).forget(X[y == 2], y[y == 2])
    assert model.classes_.tolist() == [0, 1, 2]
