"""Rows stay with their targets, whatever Dask does to a frame's order."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import delm

_rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"a": _rng.normal(size=1200), "shop": _rng.integers(0, 300, 1200)})
ROWS = ROWS.assign(y=3 * ROWS.a, w=1.0 * (ROWS.a > -1), key=_rng.permutation(1200))
SHOPS = pd.DataFrame({"shop": range(300), "floor": np.arange(300) % 3})
STEPS = {
    "merge": lambda frame, shops: frame.merge(shops, on="shop"),
    "sort": lambda frame, shops: frame.sort_values("shop"),
    "shuffle": lambda frame, shops: frame.shuffle("shop"),
    "set_index": lambda frame, shops: frame.set_index("shop"),
    "groupby": lambda frame, shops: frame.groupby("shop").sum(split_out=3),
    "filtered merge": lambda frame, shops: (m := frame.merge(shops, on="shop"))[m.floor > 0],
}


@pytest.fixture
def lazy(tmp_path):
    for name, frame in {"rows": ROWS, "shops": SHOPS}.items():
        dd.from_pandas(frame, npartitions=4).to_parquet(tmp_path / name)
    return dd.read_parquet(tmp_path / "rows"), dd.read_parquet(tmp_path / "shops")


def model(**settings):
    return delm.ELMRegressor(8, activation="identity", alpha=1e-6, random_state=0, **settings)


@pytest.mark.parametrize("step", STEPS)
def test_projections_of_one_frame_stay_paired(lazy, tmp_path, step):
    frame = STEPS[step](*lazy)
    X, y = frame[["a"]], frame.y + 100 * (frame.w == 0)
    fitted = model().fit(X, y, frame.w * (frame.w != 0), X_val=X, y_val=frame.y)
    np.testing.assert_allclose(fitted.predict(pd.DataFrame({"a": [1.0]})), 3, atol=1e-4)
    assert fitted.predict_interval(pd.DataFrame({"a": [0.0]}))[1] < 1e-3
    assert fitted.score(X, frame.y) > 0.9999
    delm.write_dataset(tmp_path / "d.zarr", X, frame.y)
    stored_X, stored_y = map(np.asarray, delm.open_dataset(tmp_path / "d.zarr"))
    np.testing.assert_allclose(3 * stored_X[:, 0], stored_y)


def test_updates_and_folds_stay_paired(lazy):
    frame = STEPS["merge"](*lazy)
    fitted = model().partial_fit(frame[["a"]], frame.y).partial_fit(frame[["a"]], frame.y)
    assert fitted.score(ROWS[["a"]], ROWS.y) > 0.9999
    assert fitted.kfold_scores(frame[["a"]], frame.y, cv=frame.floor).min() > 0.9999


def test_a_merged_frame_on_a_cluster_scores_as_in_pandas(lazy, client):
    frame, whole = STEPS["merge"](*lazy), ROWS.merge(SHOPS)
    scores = [
        delm.ELMRegressor(30, random_state=0).fit(X, y).score(X, y)
        for rows in (frame, whole)
        for X, y in [(rows[["a", "floor"]], rows.y * rows.floor)]
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-9)


def test_unrelated_frames_pair_by_a_unique_index(lazy):
    X = lazy[0].set_index("key")[["a"]]
    y = dd.from_pandas(ROWS, npartitions=3).set_index("key").y
    for targets in (y, y.compute()):
        assert model().fit(X, targets).score(ROWS[["a"]], ROWS.y) > 0.9999


@pytest.mark.parametrize("kind", ["unmerged y", "NumPy y", "arrays", "repeated index"])
def test_an_order_that_cannot_be_vouched_for_is_refused(lazy, kind):
    merged = STEPS["merge"](*lazy)
    X, y = {
        "unmerged y": (merged[["a"]], lazy[0].y),
        "NumPy y": (merged[["a"]], merged.y.compute().to_numpy()),
        "arrays": (merged[["a"]].to_dask_array(), merged.y.to_dask_array()),
        "repeated index": (lazy[0].set_index("shop")[["a"]], ROWS.set_index("shop").y.sort_index()),
    }[kind]
    with pytest.raises(ValueError, match=r"different orders.*persist"):
        model().fit(X, y)


def test_statistics_of_a_frame_do_not_count_as_reordering(lazy):
    frame = lazy[0]
    means = frame.shop.map(frame.groupby("shop").a.mean(), meta=("shop", float))
    X = (frame[["a"]] - frame[["a"]].mean()).assign(usual=means)
    try:
        X.to_delayed()
    except ValueError:
        pytest.skip("this Dask cannot fuse its own graph for such a frame")
    assert model().fit(X, ROWS.y.to_numpy()).score(X, frame.y) > 0.9999


def test_lazy_output_can_be_joined_back(lazy):
    frame, fitted = lazy[0].set_index("key")[["a"]], model().fit(ROWS[["a"]], ROWS.y)
    joined = frame.join(fitted.set_output(transform="pandas").transform(frame)).compute()
    np.testing.assert_allclose(joined.iloc[:, 1:], fitted.transform(joined[["a"]]))
    with pytest.warns(UserWarning, match="another order"):
        fitted.predict(frame)
