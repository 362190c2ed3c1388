"""A linear model as a rating table, and contributions that are measured from the mean."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from scipy.special import expit
from sklearn.linear_model import LinearRegression, RidgeClassifier

import delm


def policies(n_rows):
    rng = np.random.default_rng(0)
    town = rng.integers(40, size=n_rows)
    X = pd.DataFrame({"income": rng.lognormal(8, 1, n_rows), "town": [f"t{i}" for i in town]})
    X["fuel"], X["late"] = rng.choice(["diesel", "petrol", None], n_rows), rng.poisson(0.2, n_rows)
    score = np.sin(town) + (X.fuel == "diesel") + 2 * np.sqrt(X.late) - np.log(X.income) / 2 + 4
    X.loc[::9, "income"] = np.nan
    return X, score.to_numpy(), rng


def test_the_coefficients_of_an_array_are_scikit_learns():
    rng = np.random.default_rng(0)
    X = rng.normal([5, -300, 0], [1, 100, 0.01], (200, 3))
    Y = X @ rng.normal(size=(3, 2)) + rng.normal(size=(200, 2))
    pairs = [(delm.ELMRegressor, LinearRegression(), y) for y in (Y, Y[:, 0])]
    for kind, peer, y in [*pairs, (delm.ELMClassifier, RidgeClassifier(0), np.arange(200) % 3)]:
        model = kind(0, alpha=1e-9).fit(X, y)
        np.testing.assert_allclose(model.coef_, peer.fit(X, y).coef_, rtol=1e-5)
        np.testing.assert_allclose(model.intercept_, peer.intercept_, rtol=1e-5)
    assert not hasattr(delm.ELMRegressor(5).fit(X, Y), "coef_")


@pytest.mark.filterwarnings("ignore:Column .* holds categories")
def test_a_rating_table_gives_the_predictions_by_hand():
    X, score, rng = policies(1500)
    model = delm.ELMRegressor(0, loss="poisson").fit(X, rng.poisson(np.exp(score / 2)))
    table, new = model.coef_, X[:100].copy()
    new.loc[1, ["town", "fuel"]] = "elsewhere", "steam"
    scores = model.intercept_ + table["late"] * new.late
    scores += (table["income"] * new.income).fillna(table["income=(missing)"])
    for name in ("town", "fuel"):
        keys = new[name].fillna("(missing)")
        scores += [table.get(f"{name}={key}", table[f"{name}=(other)"]) for key in keys]
    assert_close(np.exp(scores).to_numpy(), model.predict(new), 1e-6)


@pytest.mark.parametrize("kind", [delm.ELMClassifier, delm.MLMOELMClassifier])
def test_contributions_average_zero_over_the_training_rows(kind):
    X, score, rng = policies(4000)
    model = kind(random_state=0).fit(X, rng.random(4000) < expit(2 * score - 3))
    copied, parts = pickle.loads(pickle.dumps(model)), model.explain(X)
    scores, baseline = model.decision_function(X), parts.pop("baseline")
    assert (parts.mean().abs() < 0.1 * parts.std()).all()
    assert np.abs(baseline - scores.mean()).max() < 0.1 * scores.std()
    assert_close(copied.explain(X[:50]).iloc[:, :-1].to_numpy(), parts[:50].to_numpy())


def test_a_default_model_of_very_wide_rows_has_its_coefficients():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 3)) @ rng.normal(size=(3, 4200))
    model = delm.ELMRegressor(random_state=0).fit(X, X[:, 0])
    assert model.score(X, X[:, 0]) > 0.99
    np.testing.assert_allclose(X @ model.coef_ + model.intercept_, model.predict(X), atol=1e-6)
