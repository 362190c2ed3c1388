"""Explanations, importances and intervals mean what they say."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, table

import delm

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(3000, 3)), columns=["a", "b", "unused"])
X = X.assign(shop=rng.integers(30, size=3000).astype(str), empty=np.nan)
TERMS = pd.DataFrame({"a": np.sin(2 * X.a), "b": X.b**2 / 2, "shop": X.shop.astype(int) % 3})
Y = TERMS.sum(axis=1)

pytestmark = pytest.mark.filterwarnings("ignore:.*empty")


@pytest.mark.parametrize("kind", [delm.ELMRegressor, delm.MLMOELMRegressor])
def test_an_additive_targets_terms_are_recovered(kind):
    model = kind(random_state=0).fit(X, Y)
    found = model.explain(rows := X[100:400])
    assert list(found) == [*X, "baseline"]
    assert_close(found.sum(axis=1), model.predict(rows), 1e-6)
    assert (found[list(TERMS)] - TERMS[100:400]).std().max() < 0.1
    assert found.unused.abs().mean() < 0.02
    assert not found["empty"].any()
    lazy = model.explain(dd.from_pandas(rows, 2))
    pd.testing.assert_frame_equal(lazy.compute(), found, atol=1e-6)


def test_the_score_before_the_link_is_explained():
    model = delm.ELMRegressor(30, loss="poisson", random_state=0).fit(X, np.exp(X.a))
    assert_close(model.explain(X[:9]).sum(axis=1), np.log(model.predict(X[:9])), 1e-6)


def test_each_class_can_be_explained():
    rows, labels, _ = table()
    model = delm.MLMOELMClassifier(random_state=0).fit(rows, np.array(list("xyz"))[labels])
    scores = model.decision_function(rows[:20])
    assert_close(model.explain(rows[:20]).sum(axis=1), scores.max(axis=1), 1e-6)
    assert_close(model.explain(rows[:20], "y").sum(axis=1), scores[:, 1], 1e-6)
    with pytest.raises(ValueError, match=r"one of \['x', 'y', 'z'\]"):
        model.explain(rows, "w")
    assert len(delm.plotting.explanation(model, rows[:1]).patches) == 6


def test_importance_is_right_when_rows_repeat():
    flags = pd.DataFrame(np.random.default_rng(0).random((5000, 2)) < [0.5, 0.02]) * 1.0
    model = delm.ELMRegressor(20, random_state=0).fit(flags, y := flags @ [1, 5])
    found = model.feature_importance(flags, y)
    np.testing.assert_allclose(found, 2 * flags.var() * [1, 25], rtol=0.1)


@pytest.mark.parametrize("n_values", [1, 2, 7])
def test_intervals_cover_when_x_has_few_distinct_rows(n_values):
    rng = np.random.default_rng(0)
    rows = rng.integers(n_values, size=(9000, 1)).astype(float)
    y = rows[:, 0] + rng.normal(size=9000)
    model = delm.ELMRegressor(20, random_state=0).fit(rows[:3000], y[:3000])
    assert model.evaluate(rows[3000:], y[3000:])["coverage"] == pytest.approx(0.9, abs=0.025)


def test_scores_that_target_means_would_flatter_are_refused():
    model = delm.ELMRegressor(20).fit(X, Y)
    for score in (model.loo_score, model.kfold_scores):
        with pytest.raises(ValueError, match=r"target means.*cross_val_score"):
            score(X, Y)


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_contributions_add_up_where_a_prediction_is_held_at_its_limit(loss):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(500, 3))
    amounts = np.exp(rows[:, 0] / 2 + 0.1 * rng.normal(size=500))
    model = delm.ELMRegressor(0, loss=loss, random_state=0).fit(rows, amounts)
    far = np.array([[1.0, 0, 0], [20, 1, -1], [40, 0, 0]])
    predicted = model.predict(far)
    assert predicted[1] == predicted[2]
    np.testing.assert_allclose(model.explain(far).sum(axis=1), np.log(predicted), atol=1e-6)
