"""Interaction effects: what is found, what is not, and that every road gives the same scores."""

import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.base import is_classifier
from sklearn.metrics import log_loss, mean_pinball_loss, mean_poisson_deviance, mean_squared_error

import delm
from delm.cli import commands
from delm.fitting.interactions.sums import CellSums

every_family = pytest.mark.parametrize("family", ["ELM", "MLMOELM"])


def requests(n_rows, seed=0):
    """Rows whose score has an effect for each of 600 pairs of a role and a door."""
    effects, rng = np.random.default_rng(0).normal(size=(30, 20)), np.random.default_rng(seed)
    role, door = rng.integers(30, size=n_rows), rng.integers(20, size=n_rows)
    X = pd.DataFrame({"role": [f"r{i}" for i in role], "x": rng.normal(size=n_rows), "door": door})
    X["colour"] = rng.choice(["red", "green", "blue"], n_rows)
    return X, effects[role, door] + X.x.to_numpy() / 2, rng


def model_of(family, y, **settings):
    kind = getattr(delm, family + ("Regressor" if y.dtype == float else "Classifier"))
    return kind(random_state=0, **settings)


def three_classes(score, rng):
    return (np.c_[2 * score, -2 * score, 0 * score] + rng.gumbel(size=(len(score), 3))).argmax(1)


def noisy(score, rng):
    return score + rng.normal(0, 0.5, len(score))


TASKS = {
    "amounts": (noisy, {}, mean_squared_error),
    "huber": (noisy, {"loss": "huber"}, mean_squared_error),
    "median": (noisy, {"loss": "quantile"}, mean_pinball_loss),
    "counts": (lambda s, r: 1.0 * r.poisson(np.exp(s)), {"loss": "poisson"}, mean_poisson_deviance),
    "two classes": (lambda s, r: r.random(len(s)) < expit(2 * s), {}, log_loss),
    "three classes": (three_classes, {}, log_loss),
}


@every_family
@pytest.mark.parametrize("task", TASKS)
def test_a_pair_is_found_under_every_loss(family, task):
    draw, settings, metric = TASKS[task]
    X, score, rng = requests(9000)
    y, losses = draw(score, rng), []
    for interactions in (0, "auto"):
        model = model_of(family, y, interactions=interactions, **settings).fit(X[:6000], y[:6000])
        predict = model.predict_proba if is_classifier(model) else model.predict
        losses.append(metric(y[6000:], predict(X[6000:])))
    assert model.interactions_[0] == ("role", "door")
    assert losses[1] < 0.95 * losses[0]
    if task != "huber":
        # One member errs more than the average of them all, but must not seem to err less.
        assert 0.85 < model.validation_losses_["model"] / losses[1] < 1.5


def test_an_effect_is_the_shrunk_mean_of_all_the_rows_residuals():
    X, score, rng = requests(45_000)  # more than the sample
    y = noisy(score, rng) - X.x.to_numpy() / 2
    X = X[["role", "door"]]
    model = delm.ELMRegressor(0, alpha=1e15, interactions=[("door", "role")]).fit(X, y)
    means = pd.Series(y).groupby([X.role, X.door]).transform("mean")
    assert model.interactions_ == [("door", "role")]
    assert np.std(model.predict(X) - means) < 0.02


@every_family
@pytest.mark.parametrize("seed", range(3))
def test_noise_in_many_categories_has_no_interactions(family, seed):
    rng = np.random.default_rng(seed)
    X, y = rng.integers(8, size=(4000, 20)), rng.normal(size=4000)
    assert not model_of(family, y).fit(X[:2000], y[:2000]).interactions_


@every_family
@pytest.mark.parametrize("rule", ["groups", "order_by"])
def test_an_effect_that_new_rows_cannot_share_does_not_flatter(family, rule):
    rng, when = np.random.default_rng(0), np.arange(6000) // 30
    X = pd.DataFrame({"week": when // 7, "day": when % 7, "x": rng.normal(size=6000)})
    y = rng.normal(size=200)[when] + X.x.to_numpy() + rng.normal(0, 0.3, 6000)
    model = model_of(family, y).fit(X, y, **{rule: when})
    assert model.validation_losses_["model"] > 0.7
    shuffled = X.assign(y=y).sample(frac=1, random_state=0)
    assert model.fit(shuffled, "y").validation_losses_["model"] < 0.2


@every_family
@pytest.mark.parametrize("task", ["counts", "three classes"])
def test_every_road_gives_the_same_effects(family, task, tmp_path):
    draw, settings, _ = TASKS[task]
    X, score, rng = requests(4000)
    X.loc[X.door == 3, "door"] = np.nan
    y = draw(score, rng)
    model, new = model_of(family, y, **settings).fit(X, y), X[:200].copy()
    new.loc[:5, "door"] = [99, -1e30, 3, 4.0000001, 1e300, np.nan]
    assert model.interactions_
    method = "predict_proba" if is_classifier(model) else "predict"
    expected = getattr(model, method)(new)

    model.save(tmp_path / "model")
    loaded = delm.load(tmp_path / "model")
    assert loaded.interactions_ == model.interactions_
    assert_close(getattr(loaded, method)(dd.from_pandas(new, 3)).compute(), expected, 1e-9)
    model.to_onnx(tmp_path / "model.onnx")
    inputs = {
        k: v.to_numpy(float if v.dtype.kind == "f" else object)[:, None] for k, v in new.items()
    }
    served = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    assert_close(served[-1], expected, 1e-4)
    scores = model.decision_function(new).max(axis=1) if is_classifier(model) else np.log(expected)
    assert_close(model.explain(new).sum(axis=1).to_numpy(), scores, 1e-6)


def test_a_cluster_sums_the_same_effects(client):
    X, score, rng = requests(25_000)
    rows = X.assign(y=noisy(score, rng))
    model = delm.ELMRegressor(20, interactions=[("role", "door")], random_state=0)
    lazy = model.fit(dd.from_pandas(rows, 5), "y").predict(X[:500])
    assert_close(lazy, model.fit(rows, "y").predict(X[:500]), 1e-3)


def test_a_combination_of_one_row_is_not_stored():
    X, score, rng = requests(3000)
    X.loc[0, "door"] = 77
    model = delm.ELMRegressor(random_state=0).fit(X, noisy(score, rng))
    effect = model._network.added[model.interactions_.index(("role", "door"))]
    assert len(effect.cells) == (X.groupby(["role", "door"]).size() > 1).sum()


def test_the_weekday_of_a_date_can_be_combined():
    X, _, rng = requests(5000)
    X["when"] = pd.Timestamp("2030") + pd.to_timedelta(rng.integers(900, size=5000), "D")
    effects = rng.normal(size=(30, 7))[X.role.str[1:].astype(int), X.when.dt.weekday]
    model = delm.ELMRegressor(random_state=0).fit(X, noisy(effects, rng))
    assert model.interactions_[0] == ("role", "when.weekday")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"interactions": [("role", "gate")]}, "'gate', which is no feature"),
        ({"interactions": [("role", "x")]}, "'x', which holds fractions"),
        ({"interactions": ["role", "door"]}, "list of tuples"),
        ({"interactions": [("role",)], "keep_moments": True}, "without keep_moments"),
    ],
)
def test_interactions_that_cannot_be_are_refused(settings, message):
    X, score, _ = requests(300)
    with pytest.raises(ValueError, match=message):
        delm.ELMRegressor(**settings).fit(X, score)


def test_the_command_line_takes_products_of_columns(tmp_path):
    X, score, _ = requests(2000)
    X.assign(y=score).to_csv(tmp_path / "rows.csv", index=False)
    line = f"fit {tmp_path}/rows.csv --target y --set interactions=door*role -o {tmp_path}/model"
    commands.main(line.split(), standalone_mode=False)
    assert delm.load(tmp_path / "model").interactions_ == [("door", "role")]


@given(st.lists(st.integers(0, 30), min_size=1, max_size=200), st.integers(1, 20))
def test_cells_add_up_however_they_come(values, n_pieces):
    lines = np.c_[values, np.ones((len(values), 2)), np.arange(len(values))]
    sums, few = CellSums(1, 31, []), CellSums(1, 3, [])
    for piece in np.array_split(lines, n_pieces):
        sums.add(piece)
        few.add(piece)
        assert sum(map(len, few.pieces)) <= 6
    expected = pd.DataFrame(lines).groupby(0).sum().reset_index().to_numpy()
    assert_close(sums.table()[np.argsort(sums.table()[:, 0])], expected)
