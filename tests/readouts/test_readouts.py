"""Other norms, class weights, label sets, probabilities and intervals."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from helpers import assert_close, table
from sklearn.linear_model import ElasticNet, Ridge, RidgeClassifier
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV, LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline

import delm

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("l1_ratio", [0.5, 1])
def test_a_sparse_readout_is_the_elastic_net(l1_ratio):
    X, labels, y = table(400)
    oracle = ElasticNet(5 / 400, l1_ratio=l1_ratio, tol=1e-12, max_iter=10**6)
    options = {"alpha": 5, "l1_ratio": l1_ratio, "random_state": 0}
    for model, T in [
        (delm.ELMRegressor(40, **options).fit(X, y), y),
        (delm.ELMRegressor(40, **options).partial_fit(X, y), y),
        (delm.ELMClassifier(40, **options).fit(X, labels), 2 * np.eye(3)[labels] - 1),
    ]:
        assert_close(model.output_weights_, oracle.fit(model.transform(X), T).coef_, 1e-3)
        assert (model.output_weights_ == 0).mean() > 0.1


@pytest.mark.parametrize("n_rows", [300, 2500])
def test_a_sparse_readout_tunes_itself(n_rows):
    X, _, y = table(n_rows + 1000)
    dense, sparse = (
        delm.ELMRegressor(150, weights="gaussian", l1_ratio=ratio, random_state=0).fit(
            X[1000:], y[1000:, 1]
        )
        for ratio in (0, 1)
    )
    assert sparse.score(X[:1000], y[:1000, 1]) > dense.score(X[:1000], y[:1000, 1]) - 0.02
    assert (sparse.output_weights_ == 0).mean() > 0.2


def test_huber_minimises_hubers_loss(many_tasks):
    X, _, y = table(300)
    y = y[:, 0] + 50 * (np.arange(300) % 15 == 0)
    model = delm.ELMRegressor(15, loss="huber", alpha=0.5, random_state=0).fit(X, y)
    H = np.c_[model.transform(X), np.ones(300)]
    threshold = 2 * np.median(np.abs(model.predict(X) - y))

    def objective(beta):
        return 2 * scipy.special.huber(threshold, H @ beta - y).sum() + 0.5 * beta[:-1] @ beta[:-1]

    assert_close(model.predict(X), H @ scipy.optimize.minimize(objective, np.zeros(16)).x, 3e-3)


@pytest.mark.parametrize("n_rows", [500, 3000])
def test_huber_tunes_itself_despite_outliers(n_rows):
    X, _, y = table(n_rows + 1000)
    dirty = y[1000:, 0] + 1e4 * (np.arange(n_rows) % 20 == 0)
    clean = delm.ELMRegressor(100, random_state=0).fit(X[1000:], y[1000:, 0])
    robust = delm.ELMRegressor(100, loss="huber", random_state=0).fit(X[1000:], dirty)
    assert robust.score(X[:1000], y[:1000, 0]) > clean.score(X[:1000], y[:1000, 0]) - 0.03


@pytest.mark.parametrize("class_weight", ["balanced", {0: 5, 2: 0.5}])
def test_class_weights_are_scikit_learns(tmp_path, class_weight):
    X, y, _ = table()
    delm.ELMClassifier(30, class_weight=class_weight).fit(X, da.from_array(y, 99)).save(
        tmp_path / "m"
    )
    model = delm.load(tmp_path / "m")
    ridge = RidgeClassifier(model.alpha_, class_weight=class_weight).fit(model.transform(X), y)
    assert_close(model.output_weights_, ridge.coef_, 1e-6)
    assert model.class_weight == class_weight


def test_a_misspelt_class_weight_is_refused():
    with pytest.raises(ValueError, match="lists '1', which is not among"):
        delm.ELMClassifier(5, class_weight={"1": 3}).fit(*table(50)[:2])


@pytest.mark.parametrize("n_rows", [300, 3000])
def test_label_sets(n_rows):
    X, _, y = table(n_rows)
    Y = np.c_[y > y.mean(0), X[:, 0] > 1].astype(int)
    model = delm.ELMClassifier(60, random_state=0).fit(X, scipy.sparse.csr_array(Y))
    ridge = RidgeClassifier(model.alpha_).fit(model.transform(X), Y)
    assert_close(model.decision_function(X), ridge.decision_function(model.transform(X)), 1e-6)
    assert model.score(X, Y) == accuracy_score(Y, model.predict(X)) > 0.7
    np.testing.assert_array_equal(model.predict_proba(X) > 0.5, model.predict(X))
    online = delm.ELMClassifier(60, alpha=1).partial_fit(X[:9], Y[:9]).partial_fit(X[9:], Y[9:])
    assert_close(online.output_weights_, RidgeClassifier(1).fit(online.transform(X), Y).coef_)
    with pytest.raises(ValueError, match="only 0 and 1, not 2"):
        model.fit(X, 2 * Y)


def calibration_error(probabilities, y):
    confidence, is_right = probabilities.max(axis=1), probabilities.argmax(axis=1) == y
    bins = (confidence * 15).astype(int)
    return np.abs(np.bincount(bins, confidence - is_right)).sum() / len(y)


def streamed(model, X, y):
    for start in range(0, len(X), 200):
        model.partial_fit(X[start : start + 200], y[start : start + 200])
    return model


WAYS = {
    "tuned": lambda role, X, y: getattr(delm, "ELM" + role)(200, random_state=0).fit(X, y),
    "overfitted": lambda role, X, y: getattr(delm, "ELM" + role)(
        900, weights="gaussian", alpha=1e-3, random_state=0
    ).fit(X[:1500], y[:1500]),
    "dual": lambda role, X, y: getattr(delm, "ELM" + role)(
        1200, weights="gaussian", alpha=1e-9, random_state=0
    ).fit(X[:800], y[:800]),
    "streamed": lambda role, X, y: streamed(getattr(delm, "ELM" + role)(200, random_state=0), X, y),
    "supervised": lambda role, X, y: getattr(delm, "MLMOELM" + role)(
        100, start="random", max_iter=5, validation_fraction=0.5, random_state=0
    ).fit(X, y),
    "given": lambda role, X, y: getattr(delm, "ELM" + role)(200, random_state=0).fit(
        X[:300], y[:300], X_val=X[300:], y_val=y[300:]
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_probabilities_and_intervals_hold_on_new_rows(tmp_path, way):
    X, labels, y = table(3000)
    X_new, new_labels, y_new = table(10_000, seed=1)
    WAYS[way]("Classifier", X, labels).save(tmp_path / "classifier")
    probabilities = delm.load(tmp_path / "classifier").predict_proba(da.from_array(X_new)).compute()
    assert calibration_error(probabilities, new_labels) < 0.04
    WAYS[way]("Regressor", X, y).save(tmp_path / "regressor")
    lower, upper = delm.load(tmp_path / "regressor").predict_interval(X_new, coverage=0.8)
    np.testing.assert_allclose(((lower < y_new) & (y_new < upper)).mean(axis=0), 0.8, atol=0.04)


@pytest.mark.parametrize("solver", ["direct", "dual"])
def test_an_interval_is_a_quantile_of_the_left_out_errors(solver):
    X, _, y = table(99)
    y = y[:, 1]
    model = delm.ELMRegressor(50, alpha=0.2, solver=solver).fit(X, y)
    errors = np.abs(cross_val_predict(Ridge(0.2), model.transform(X), y, cv=LeaveOneOut()) - y)
    lower, upper = model.predict_interval(X, 0.895)
    assert_close((upper - lower) / 2, np.full(99, np.sort(errors)[89]))
    with pytest.raises(ValueError, match="needs 999 rows"):
        model.predict_interval(X, 0.999)


def test_a_model_with_no_unseen_rows_says_so():
    X, labels, y = table()
    options = {"alpha": 1, "early_stopping": False, "max_iter": 2}
    with pytest.warns(UserWarning, match="no calibration"):
        delm.MLMOELMClassifier(9, **options).fit(X, labels).predict_proba(X)
    model = delm.MLMOELMRegressor(9, **options).fit(X[:300], y[:300])
    with pytest.raises(ValueError, match=r"Call calibrate\(X, y\)"):
        model.predict_interval(X)
    lower, upper = model.calibrate(X[300:], y[300:]).predict_interval(X[300:])
    assert np.mean((lower <= y[300:]) & (y[300:] <= upper)) == pytest.approx(0.9, abs=0.01)


def test_frames_out_keep_the_index_and_stay_lazy():
    frame = pd.DataFrame(table(50)[0], index=np.arange(50) * 2).add_prefix("c")
    model = delm.StackedELMAutoencoder((4, 2)).set_output(transform="pandas")
    features = model.fit_transform(frame)
    assert list(features) == list(model.get_feature_names_out())
    assert features.index.equals(frame.index)
    assert model.transform(frame, layer=0).shape == (50, 4)
    lazy = model.fit_transform(da.from_array(frame.to_numpy()))
    assert isinstance(lazy, dd.DataFrame)
    assert lazy.compute().shape == (50, 2)


def test_a_searched_pipeline_stays_lazy():
    X, y, _ = table()
    X = da.from_array(X, (100, 6))
    pipeline = make_pipeline(
        delm.ELMAutoencoder(9, random_state=0), delm.ELMClassifier(random_state=0)
    )
    search = GridSearchCV(pipeline, {"elmclassifier__n_hidden": [1, 40]}, cv=2).fit(X, y)
    assert search.best_params_ == {"elmclassifier__n_hidden": 40}
    assert isinstance(search.predict(X), da.Array)
