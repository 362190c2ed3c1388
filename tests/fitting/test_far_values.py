"""A value far outside the training rows gives a sane prediction, and learning still sees it."""

import dask.array as da
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import assert_close

import delm

RNG = np.random.default_rng(0)
X = RNG.uniform(size=(1500, 3))
Y = 5 * X[:, 0] + np.sin(6 * X[:, 1]) + RNG.normal(size=1500) / 10
FAR = np.vstack([X[:20] * [1000, 1, 1], X[:20] * [1, -1e6, 1]])
LATER, LATER_Y = X + np.array([4, 0, 0]), Y + 20
REGRESSORS = [
    delm.ELMRegressor(),
    delm.ELMRegressor(100, weights="gaussian"),
    delm.MLELMRegressor((10, 100)),
    delm.MLMOELMRegressor(),
]


@pytest.mark.parametrize("model", REGRESSORS, ids=repr)
def test_a_mistyped_value_gives_a_sane_prediction_by_every_road(model, tmp_path):
    predicted = model.set_params(random_state=0).fit(X, Y).predict(FAR)
    assert np.abs(predicted - Y.mean()).max() < 1.5 * np.ptp(Y)
    model.save(tmp_path / "model")
    model.to_onnx(tmp_path / "model.onnx")
    (served,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": FAR})
    assert_close(served, predicted, 1e-4)
    assert_close(delm.load(tmp_path / "model").predict(da.from_array(FAR, 9)), predicted, 1e-6)
    assert_close(np.asarray(model.explain(FAR)).sum(axis=1), predicted, 1e-4)
    assert model.score(FAR, predicted + np.arange(40) / 1e4) > 0.999


def test_a_trend_goes_on_a_little_way():
    rows = [[1.4, 0, 0], [-0.4, 0, 0], [9, 0, 0]]
    usual, linear = (delm.ELMRegressor(n, random_state=0).fit(X, 5 * X[:, 0]) for n in (None, 0))
    assert_close(usual.predict(rows), [7, -2, 10], 1e-2)
    assert_close(linear.predict(rows), [7, -2, 45], 1e-2)


def test_the_ends_of_the_range_are_nobodys_values():
    clip = delm.ELMRegressor(10).fit(X, Y)._network.clip
    assert not np.isin([clip.lowest, clip.highest], X).any()


def test_categories_are_not_clipped():
    rows = pd.DataFrame({"x": X[:, 0], "shop": [f"s{i % 50}" for i in range(len(X))]})
    y = rows.x + np.arange(len(X)) % 50
    model = delm.ELMRegressor(random_state=0).fit(rows, y)
    assert model.score(rows.assign(x=1e6), y - rows.x + 1) > 0.95


@pytest.mark.parametrize(
    "learn",
    [
        lambda model: model.partial_fit(LATER, LATER_Y),
        lambda model: model.partial_fit(da.from_array(LATER, 500), LATER_Y),
        lambda model: model.partial_fit(LATER[:100], LATER_Y[:100]),
        lambda model: model.merge(model.empty_copy().partial_fit(LATER, LATER_Y)),
    ],
    ids=["large", "lazy", "small", "merged"],
)
def test_a_stream_widens_its_range(learn):
    model = learn(
        delm.ELMRegressor(50, random_state=0).partial_fit(np.tile(X, (8, 1)), np.tile(Y, 8))
    )
    assert model.score(LATER, LATER_Y) > 0.8
    assert model.predict(FAR).max() < 2 * LATER_Y.max()


def test_a_warm_start_widens_the_range():
    model = delm.MLMOELMRegressor(warm_start=True, random_state=0).fit(X, Y).fit(LATER, LATER_Y)
    assert model.score(LATER, LATER_Y) > 0.8


def test_forget_undoes_a_merge_on_far_rows_too():
    model = delm.ELMRegressor(20, alpha=1, keep_moments=True, random_state=0).fit(X, Y)
    before = model.predict(LATER)
    model.merge(model.empty_copy().partial_fit(LATER, LATER_Y)).forget(LATER, LATER_Y)
    assert_close(model.predict(LATER), before, 1e-6)


@pytest.mark.parametrize("gap", [1, 1e3, 1e5, 1e7, 1e9])
def test_a_long_table_is_fitted_as_well_as_in_float64_however_tight_its_clusters(gap):
    rng = np.random.default_rng(0)
    within, other = rng.normal(size=(2, 6000))
    rows = pd.DataFrame({"a": gap * rng.integers(2, size=6000) + within, "b": other})
    targets = np.sin(2 * within) + other + 0.1 * rng.normal(size=6000)
    usual, precise = (
        delm.ELMRegressor(300, dtype=dtype, random_state=0).fit(rows[:5000], targets[:5000])
        for dtype in (None, "float64")
    )
    assert usual.transform(rows[:2]).dtype == np.float64
    np.testing.assert_allclose(usual.predict(rows[5000:]), precise.predict(rows[5000:]), atol=0.02)
