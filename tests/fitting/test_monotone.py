"""Monotone constraints hold for every input, on every road."""

from functools import cache

import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import lsq_linear
from scipy.special import expit
from sklearn.base import is_classifier

import delm

SIGNS = {"income": -1, "late": 1}


def loans(n_rows, seed=0):
    """A risk that mostly follows the constraints, but has waves that they must flatten."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"income": rng.lognormal(size=n_rows), "late": 1.0 * rng.poisson(2, n_rows)})
    branch, X["age"] = rng.integers(30, size=n_rows), rng.normal(size=n_rows)
    X["branch"] = [f"b{i}" for i in branch]
    risk = np.sin(3 * X.income) / 2 - np.log(X.income) * (1 + X.age.abs()) / 2 + np.sin(branch)
    risk += np.minimum(X.late, 3) / 2 - 0.5 * (X.late == 2)
    X.loc[::17, "income"] = np.nan
    return X, risk.to_numpy(), rng


MODELS = {
    "labels": (delm.MLMOELMClassifier, {}),
    "labels by squares": (delm.MLMOELMClassifier, {"loss": "squared_error"}),
    "amounts": (delm.MLMOELMRegressor, {}),
    "counts": (delm.MLMOELMRegressor, {"loss": "poisson"}),
    "quantiles": (delm.MLMOELMRegressor, {"quantile": [0.2, 0.8]}),
    "given sizes": (delm.MLMOELMRegressor, {"hidden_layer_sizes": (9, 7), "activation": "tanh"}),
    "linear labels": (delm.ELMClassifier, {"n_hidden": 0}),
    "linear logits": (delm.ELMClassifier, {"n_hidden": 0, "loss": "log_loss"}),
    "linear median": (delm.ELMRegressor, {"n_hidden": 0, "loss": "quantile", "alpha": 1.0}),
}


@cache
def fitted(name, directions=1):
    (kind, parameters), (X, risk, rng) = MODELS[name], loans(2000)
    signs = {column: directions * sign for column, sign in SIGNS.items()}
    model = kind(monotonic_cst=signs, random_state=0, **parameters)
    if is_classifier(model):
        return model.fit(X, rng.random(len(X)) < expit(2 * risk - 1))
    is_count = parameters.get("loss") == "poisson"
    return model.fit(
        X, rng.poisson(np.exp(risk / 2)) if is_count else risk + rng.gumbel(size=len(X)) / 3
    )


@pytest.fixture(scope="module", params=[(n, d) for n in MODELS for d in (1, -1)], ids=str)
def served(request, tmp_path_factory):
    model, path = fitted(*request.param), tmp_path_factory.mktemp("monotone") / "model.onnx"
    model.to_onnx(path)
    return model, onnxruntime.InferenceSession(path)


NUMBERS = st.floats(-5, 10) | st.floats(-1e12, 1e12)


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=10)
@given(st.sampled_from(list(SIGNS)), st.lists(NUMBERS, min_size=5, max_size=30), st.integers(0, 32))
def test_no_input_breaks_a_constraint(served, column, numbers, branch):
    (model, session), (income, late, age, *others) = served, numbers
    X = pd.DataFrame({column: np.sort([*others, *np.linspace(-1, 9, 100)])})
    rest = {"income": income, "late": late, "age": age, "branch": f"b{branch}"}
    X = X.assign(**{name: value for name, value in rest.items() if name != column})
    inputs = {k: v.to_numpy(object if k == "branch" else float)[:, None] for k, v in X.items()}
    if is_classifier(model):
        outputs = [
            model.predict(X),
            model.predict_proba(X)[:, 1],
            session.run(None, inputs)[1][:, 1],
        ]
    else:
        outputs = [model.predict(X), session.run(None, inputs)[0]]
        outputs += model.predict_interval(X) if outputs[0].ndim == 1 else ()
    for values in (np.asarray(each, float) for each in outputs):
        steps = model.monotonic_cst[column] * np.diff(values, axis=0)
        assert steps.min() >= -1e-12 * max(1, np.abs(values).max())


def test_a_monotone_network_bends_both_ways_and_interacts():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (6000, 3))
    y = np.minimum(X[:, 0], -X[:, 1]) + np.tanh(3 * X[:, 0]) * np.abs(X[:, 2]) + np.sin(2 * X[:, 2])
    model = delm.MLMOELMRegressor(monotonic_cst=[1, -1, 0], random_state=0)
    assert model.fit(X[:4000], y[:4000]).score(X[4000:], y[4000:]) > 0.98


def test_a_series_of_directions_is_read_by_its_labels():
    X, risk, _ = loans(300)
    model = delm.ELMRegressor(0, monotonic_cst=pd.Series({"late": -1, "income": 0})).fit(X, risk)
    assert model.coef_["income"] < model.coef_["late"] == pytest.approx(0)


def test_a_linear_model_is_the_ridge_with_bounds():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 5)) @ rng.normal(size=(5, 5))
    y, signs = X @ [1, -1, 1, -1, 1] + rng.normal(size=200), np.array([1, 1, -1, -1, 0])
    model = delm.ELMRegressor(0, alpha=3, monotonic_cst=signs).fit(X, y)
    H = model.transform(X)
    bounds = np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf)
    stacked = np.vstack([H - H.mean(axis=0), 3**0.5 * np.eye(5)]), np.r_[y - y.mean(), np.zeros(5)]
    assert_close(model.output_weights_, lsq_linear(*stacked, bounds, "bvls").x, 1e-8)
    assert np.abs(model.output_weights_).min() < 1e-12


def test_a_cluster_and_a_warm_start_keep_the_constraints(client):
    X, risk, _ = loans(3000)
    rows, model = X.assign(y=risk), delm.MLMOELMRegressor(monotonic_cst=SIGNS, warm_start=True)
    model.fit(dd.from_pandas(rows, 3), "y").fit(rows[:1000].assign(y=-risk[:1000]), "y")
    assert (model.predict(X.assign(income=1.2 * X.income)) <= model.predict(X) + 1e-12).all()
    assert not {"income", "late"} & {name for each in model.interactions_ for name in each}
    with pytest.raises(ValueError, match="cannot change monotonic_cst"):
        model.set_params(monotonic_cst={"age": 1}).fit(rows, "y")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (delm.ELMRegressor(monotonic_cst=SIGNS), "n_hidden=0, or an MLMO-ELM"),
        (delm.MLMOELMRegressor(start="random", monotonic_cst=SIGNS), "cannot hold"),
        (delm.MLMOELMRegressor(alpha=1, monotonic_cst=SIGNS), "cannot hold"),
        (delm.MLMOELMRegressor(activation="sine", monotonic_cst=SIGNS), "cannot hold"),
        (delm.ELMRegressor(0, whiten=True, monotonic_cst=SIGNS), "cannot hold"),
        (delm.ELMRegressor(0, keep_moments=True, monotonic_cst=SIGNS), "keep_moments"),
        (delm.ELMRegressor(0, monotonic_cst={"branch": 1}), "no numeric feature"),
        (delm.ELMRegressor(0, monotonic_cst={"wage": 1}), "names 'wage'"),
        (delm.ELMRegressor(0, monotonic_cst={"age": 2}), "-1, 0 or 1"),
        (delm.ELMRegressor(0, monotonic_cst=[1, 0]), "each of the 4 columns"),
        (delm.ELMRegressor(0, monotonic_cst=SIGNS, interactions=[("late",)]), "is monotone"),
        (delm.MLMOELMClassifier(monotonic_cst=SIGNS), "one target or two classes"),
    ],
)
def test_what_cannot_hold_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(loans(90)[0], np.arange(90) % 3)


def test_a_plain_ridge_does_not_replace_a_constrained_one():
    (X, risk, _), model = loans(90), delm.ELMRegressor(0, monotonic_cst=SIGNS)
    with pytest.raises(ValueError, match="cannot keep monotonic_cst"):
        model.partial_fit(X, risk)
    with pytest.raises(ValueError, match="cannot keep monotonic_cst"):
        model.fit(X, risk).prune(2, X, risk)
