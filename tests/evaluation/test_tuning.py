"""Choosing alpha and the width, pruning, and cross-validation, each against refitting."""

import dask
import dask.array as da
import numpy as np
import pytest
from helpers import assert_close, table
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import LeaveOneOut, PredefinedSplit, cross_val_predict, cross_val_score

import delm

ALPHAS = [1e-4, 1e-2, 1, 100, 1e4, 1e6]


@pytest.mark.parametrize("n_hidden", [150, 1100])
def test_the_curve_of_a_list_is_the_held_out_error(passes, n_hidden):
    X, _, y = table(1800)
    X, y, X_val, y_val = X[:1200], y[:1200, 1], X[1200:], y[1200:, 1]
    model = delm.ELMRegressor(n_hidden, alpha=ALPHAS[::-1], random_state=0)
    model.fit(X, y, X_val=X_val, y_val=y_val)
    assert [name for name, n_rows in passes if n_rows == 1200] == ["survey", "gram"]
    H, H_val = model.transform(X), model.transform(X_val)
    errors = [np.mean((Ridge(a).fit(H, y).predict(H_val) - y_val) ** 2) / y.var() for a in ALPHAS]
    assert model.alpha_curve_["alpha"].tolist() == ALPHAS
    np.testing.assert_allclose(model.alpha_curve_["error"], errors, rtol=0.02)
    assert model.alpha_ == ALPHAS[np.argmin(errors)]


@pytest.mark.parametrize(
    ("alphas", "end"), [([1e4, 1e5, 1e6], "smallest"), ([1e-7, 1e-1], "largest")]
)
def test_a_winner_at_the_end_of_a_list_warns(alphas, end):
    X, y, _ = table(200)
    with pytest.warns(UserWarning, match=f"is the {end} in the list"):
        delm.ELMClassifier(150, alpha=alphas, random_state=0).fit(X, y)


@pytest.mark.parametrize("alpha", [[], [np.inf, 1], [1, -1], ["a"], [[1, 2]]])
def test_a_bad_list_is_refused(alpha):
    with pytest.raises(ValueError, match="numbers of 0 or more"):
        delm.ELMClassifier(alpha=alpha).fit(*table(20)[:2])


def test_each_width_scores_as_a_model_of_that_width():
    X, _, y = table(500)
    X, y, X_val, y_val = X[:150], y[:150, 0], X[150:], y[150:, 0]
    options = {"alpha": 0.01, "weights": "gaussian", "random_state": 0}
    model = delm.ELMRegressor("auto", max_hidden=140, **options)
    model.fit(X, y, None, X_val, y_val)
    for width, error in zip(*model.width_curve_.values(), strict=True):
        narrow = delm.ELMRegressor(width, **options).fit(X, y)
        expected = np.mean((narrow.predict(X_val) - y_val) ** 2)
        assert error == pytest.approx(expected / y.var())
        if width == model.n_hidden_:
            assert_close(model.predict(X_val), narrow.predict(X_val))
    assert 1 < model.n_hidden_ < 100
    assert model.transform(X).shape == (150, model.n_hidden_)


def test_an_h_elm_picks_its_last_width(tmp_path):
    X, y, _ = table(2500)
    delm.HELMClassifier((8, "auto"), max_hidden=300, random_state=0).fit(X, y).save(tmp_path / "m")
    model = delm.load(tmp_path / "m")
    assert model.n_hidden_ in model.width_curve_["n_hidden"]
    assert_close(
        model.output_weights_,
        RidgeClassifier(model.alpha_).fit(model.transform(X), y).coef_,
        1e-6,
    )


@pytest.mark.parametrize("keep_moments", [True, False])
def test_pruning_is_forward_selection(keep_moments):
    X, _, y = table(200)
    model = delm.ELMRegressor(25, alpha=2, keep_moments=keep_moments, random_state=0).fit(X, y)
    H, T = model.transform(X), (y - y.mean(0)) / y.std(0)

    def objective(units):
        ridge = Ridge(2).fit(H[:, units], T)
        return np.square(ridge.predict(H[:, units]) - T).sum() + 2 * np.square(ridge.coef_).sum()

    kept = []
    for _ in range(6):
        kept.append(min(set(range(25)) - set(kept), key=lambda unit: objective([*kept, unit])))
    assert model.prune(6, *(() if keep_moments else (X, y))) is model
    assert_close(model.transform(X), H[:, sorted(kept)])
    assert_close(model.predict(X), Ridge(2).fit(H[:, kept], y).predict(H[:, kept]))
    assert hasattr(model, "partial_fit") == keep_moments
    lower, upper = model.predict_interval(X)
    assert 0.85 < np.mean((lower < y) & (y < upper)) < 0.97


def test_pruning_needs_moments_or_rows():
    model = delm.ELMClassifier(10).fit(*table(50)[:2])
    with pytest.raises(ValueError, match="or pass the training rows"):
        model.prune(3)
    with pytest.raises(ValueError, match="from 1 to 10"):
        model.prune(11)


@pytest.mark.parametrize("family", ["ELM", "MLELM"])
def test_k_fold_is_refitting_without_each_fold(many_tasks, passes, family):
    X, labels, y = table(300)
    folds = np.random.default_rng(0).choice([3, 4, 7], 300)
    classifier = getattr(delm, family + "Classifier")(40, alpha=0.3).fit(X, labels)
    regressor = getattr(delm, family + "Regressor")(40, alpha=0.3).fit(X, y)
    for model, ridge, target, scoring, sklearn_name, n_passes in [
        (classifier, RidgeClassifier, labels, None, "accuracy", 2),
        (regressor, Ridge, y, None, "r2", 1),
        (regressor, Ridge, y, "mse", "neg_mean_squared_error", 1),
    ]:
        passes.clear()
        scores = model.kfold_scores(da.from_array(X, (70, 6)), target, cv=folds, scoring=scoring)
        assert len(passes) == n_passes
        expected = cross_val_score(
            ridge(0.3), model.transform(X), target, cv=PredefinedSplit(folds), scoring=sklearn_name
        )
        assert_close(scores, np.abs(expected))


def test_hashed_folds_ignore_order_and_count_weights_as_repeats():
    X, y, _ = table(300)
    model = delm.ELMClassifier(30, random_state=0).fit(X, y)
    counts = np.random.default_rng(0).integers(0, 4, 300)
    repeats = np.repeat(np.arange(300), counts)[::-1]
    scores = model.kfold_scores(X, y, counts, cv=4)
    assert_close(scores, model.kfold_scores(X[repeats], y[repeats], cv=4))
    assert len(set(scores)) == 4


@pytest.mark.parametrize("n_hidden", [15, 90])
def test_leave_one_out_is_refitting_without_each_row(passes, n_hidden):
    X, labels, y = table(60)
    w = np.random.default_rng(0).uniform(0.5, 2, 60)
    for model, ridge, target, scoring in [
        (delm.ELMClassifier, RidgeClassifier, labels, "accuracy"),
        (delm.ELMRegressor, Ridge, y, "mse"),
    ]:
        model = model(n_hidden, alpha=0.3, random_state=0).fit(X, target)
        predicted = cross_val_predict(
            ridge(0.3), model.transform(X), target, cv=LeaveOneOut(), params={"sample_weight": w}
        )
        each = predicted == target if scoring == "accuracy" else ((predicted - y) ** 2).mean(axis=1)
        passes.clear()
        assert model.loo_score(X, target, w, scoring=scoring) == pytest.approx(w @ each / w.sum())
        assert len(passes) == 2


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("method", ["kfold_scores", "loo_score"])
def test_cross_validation_is_refused_on_supervised_layers(method):
    X, y, _ = table(100)
    with pytest.raises(ValueError, match="learned from the labels"):
        getattr(delm.MLMOELMClassifier(4, max_iter=1).fit(X, y), method)(X, y)


def test_cross_validation_runs_on_a_cluster(client, many_tasks):
    X, y, _ = table(400)
    model = delm.ELMClassifier(30, random_state=0).fit(X, y)
    scores = [*model.kfold_scores(X, y), model.loo_score(X, y)]
    with dask.config.set(scheduler="threads"):
        assert_close(scores, [*model.kfold_scores(X, y), model.loo_score(X, y)])
