"""Every entry point keeps rows with their partners, on frames and arrays as users make them."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

import delm

N = 600
_rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"a": _rng.normal(size=N), "id": 1000 + _rng.permutation(N)})
ROWS = ROWS.assign(y=3 * ROWS.a, shop=_rng.integers(0, 50, N))


def line(**settings):
    return delm.ELMRegressor(8, activation="identity", alpha=1e-6, random_state=0, **settings)


def fitted():
    return line().fit(ROWS[["a"]], ROWS.y)


@pytest.mark.parametrize("output", ["f.parquet", "f.zarr"])
def test_lazy_polars_ids_beside_a_null_are_kept_exactly(tmp_path, output):
    ids = [2**62 + 1, None, 2**62 + 3]
    query = pl.DataFrame({"a": [0.1, 0.2, 0.3], "id": ids}).lazy()
    delm.write_features(path := tmp_path / output, fitted(), query, keep="id")
    if output.endswith(".parquet"):
        found = pq.read_table(path)["id"].to_pylist()
    else:
        found = np.asarray(delm.open_dataset(path, y="id")[1]).tolist()
    assert [int(each) if each else None for each in found] == ids


def pixels():
    values = np.random.default_rng(1).normal(size=(200, 3))
    X = xr.DataArray(values, {"pixel": np.arange(200), "band": [1, 2, 7]}, ["pixel", "band"])
    return X, X.sel(band=1, drop=True).copy()


@pytest.mark.parametrize("kind", ["fill value", "bands first"])
def test_written_features_of_a_data_array_are_those_of_transform(tmp_path, kind):
    X, y = pixels()
    if kind == "fill value":
        X[::10, 1] = -9999.0
        X = X.assign_attrs(_FillValue=-9999.0)
    else:
        X = X.T  # as image.stack(pixel=("y", "x")) gives it
    model = line(missing="impute").fit(X, y)
    delm.write_features(tmp_path / "f.zarr", model, X)
    found = np.asarray(delm.open_dataset(tmp_path / "f.zarr")[0])
    np.testing.assert_allclose(found, model.transform(X), atol=1e-4)


def test_write_dataset_lines_y_up_by_its_coordinates(tmp_path):
    X, y = pixels()
    delm.write_dataset(tmp_path / "d.zarr", X, y[::-1])
    stored_X, stored_y = map(np.asarray, delm.open_dataset(tmp_path / "d.zarr"))
    np.testing.assert_allclose(stored_X[:, 0], stored_y)


def test_partial_fit_on_an_extractor_lines_y_up_by_its_coordinates():
    levels = np.random.default_rng(2).uniform(1, 5, 60)
    series = np.sin(np.arange(40) / levels[:, None])
    X = xr.DataArray(series, {"case": np.arange(60)}, ["case", "step"])
    y = xr.DataArray(levels, {"case": np.arange(60)}, ["case"])

    def predicted(targets):
        model = delm.ELMRegressor(20, features=delm.RocketFeatures(500), random_state=0)
        return np.asarray(model.partial_fit(X, targets).predict(X))

    np.testing.assert_allclose(predicted(y[::-1]), predicted(y), atol=1e-3)


def test_x_and_y_that_are_each_sliced_by_date_fit():
    frame = dd.from_pandas(ROWS.set_index(pd.date_range("2030", periods=N, name="day")), 4)
    X, y = frame[["a"]], frame.y
    model = line().fit(X.loc[:"2030-10-01"], y.loc[:"2030-10-01"])
    assert model.score(X.loc["2030-10-02":], y.loc["2030-10-02":]) > 0.999


@pytest.mark.parametrize("method", ["fit", "predict"])
def test_a_standardised_frame_of_one_partition_is_not_refused(tmp_path, method):
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    frame = dd.read_csv(tmp_path / "rows.csv")
    X = (frame[["a"]] - frame[["a"]].mean()) / frame[["a"]].std()
    whole = X.compute()
    if method == "fit":
        assert line().fit(X, frame.y).score(whole, ROWS.y) > 0.999
    else:
        predicted = line().fit(whole, ROWS.y).predict(X).compute()
        np.testing.assert_allclose(predicted, ROWS.y, atol=1e-3)


def test_a_dataset_of_one_sample_dimension_is_split():
    X = xr.Dataset({"a": ("time", ROWS.a.to_numpy())}, {"time": pd.date_range("2030", periods=N)})
    y = (3 * X.a).rename("y")[::-1]
    X_train, X_test, y_train, y_test = delm.train_test_split(X, y, random_state=0)
    assert line().fit(X_train, y_train).score(X_test, y_test) > 0.999


def test_predictions_known_only_by_their_index_are_not_written_without_it(tmp_path):
    X = dd.from_pandas(ROWS.set_index("id").sort_index(), 4).shuffle("shop")[["a"]]
    predicted = fitted().predict(X)
    assert predicted.index.name == "id"  # since the order is unknown
    with pytest.raises(ValueError, match="another order"):
        delm.write_array(tmp_path / "p.zarr", predicted)


@pytest.mark.parametrize("kind", ["float ids", "text ids", "one other id"])
def test_named_ids_that_disagree_do_not_pair_by_position(tmp_path, kind):
    ROWS.set_index("id")[["a"]].to_parquet(tmp_path / "X.parquet")
    y = ROWS.set_index("id").y.sort_index()
    y.index = {
        "float ids": y.index.astype(float),
        "text ids": y.index.astype(str),
        "one other id": pd.Index([*y.index[:-1], 9999], name="id"),
    }[kind]
    with pytest.raises(ValueError, match="no unique index"):
        line().fit(dd.read_parquet(tmp_path / "X.parquet"), dd.from_pandas(y, 2))


def test_a_row_counter_that_dask_stored_proves_no_match(tmp_path):
    labels = ROWS.sort_values("id", ignore_index=True)
    dd.from_pandas(ROWS[["a"]], 3).to_parquet(tmp_path / "X")
    dd.from_pandas(labels[["y"]], 3).to_parquet(tmp_path / "y")
    with pytest.raises(ValueError, match="no unique index"):
        line().fit(dd.read_parquet(tmp_path / "X"), dd.read_parquet(tmp_path / "y").y)


def test_a_gap_that_a_kept_columns_dtype_denies_is_refused(tmp_path):
    pq.write_table(pa.table({"a": [0.1, 0.2, 0.3], "id": [1, None, 3]}), tmp_path / "in.parquet")
    frame = dd.read_parquet(tmp_path / "in.parquet")
    with pytest.raises(ValueError, match="numpy_nullable"):
        delm.write_features(tmp_path / "f.parquet", fitted(), frame, keep="id")


@pytest.mark.parametrize("form", ["csv", "json", "parquet"])
def test_a_plain_read_of_files_is_predicted_in_its_order(tmp_path, form):
    getattr(dd.from_pandas(ROWS, 3), f"to_{form}")(tmp_path / "rows")
    X = getattr(dd, f"read_{form}")(str(tmp_path / "rows/*"))
    np.testing.assert_allclose(fitted().predict(X).compute(), ROWS.y, atol=1e-3)
