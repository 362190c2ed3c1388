"""xarray scenes, and the frames of other libraries."""

import gc
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import xarray as xr
from helpers import assert_close

import delm

pytestmark = pytest.mark.filterwarnings("ignore:Of .* samples")

rng = np.random.default_rng(0)
PLACES = {"y": np.arange(30) * -2.0, "x": np.arange(20) + 100}
IMAGE = xr.DataArray(rng.normal(size=(3, 30, 20)), {"band": [1, 2, 7], **PLACES}, name="image")
TRUTH = (IMAGE.sel(band=1) > IMAGE.sel(band=7)).drop_vars("band", errors="ignore") + 1.0
LABELS = TRUTH.where(rng.random((30, 20)) < 0.6).rename("label")
IMAGE[1, :4, :5] = np.nan
ROWS, Y = IMAGE.values.reshape(3, -1).T, LABELS.values.ravel()
IS_WHOLE = np.isfinite(ROWS).all(axis=1)
IS_KEPT = IS_WHOLE & np.isfinite(Y)


def model(kind=delm.ELMClassifier, **settings):
    return kind(30, alpha=1.0, random_state=0, **settings)


@pytest.mark.parametrize("chunks", [None, {"y": 7, "x": 8, "band": 2}])
def test_a_scene_trains_as_its_usable_pixels_do(chunks, tmp_path):
    scene = IMAGE.chunk(chunks) if chunks else IMAGE
    n_gaps = (np.isfinite(Y) & ~IS_WHOLE).sum()
    with pytest.warns(
        UserWarning, match=f"{np.isnan(Y).sum()} that have no target, and {n_gaps} that"
    ):
        model().fit(scene, LABELS.T[::-1]).save(tmp_path / "model")
    fitted, expected = delm.load(tmp_path / "model"), model().fit(ROWS[IS_KEPT], Y[IS_KEPT])
    assert_close(fitted.output_weights_, expected.output_weights_, 1e-8)
    assert fitted.score(scene, LABELS) == expected.score(ROWS[IS_KEPT], Y[IS_KEPT])
    assert fitted.feature_importance(scene, LABELS).idxmin() == 2
    for method, last in [("predict", []), ("predict_proba", ["class"]), ("transform", ["unit"])]:
        output = getattr(fitted, method)(scene.isel(band=[2, 0, 1]))
        assert (list(output.dims), output.chunks is None) == (["y", "x", *last], chunks is None)
        output.to_zarr(tmp_path / method, consolidated=False)
        (found,) = xr.open_zarr(tmp_path / method, consolidated=False).data_vars.values()
        xr.testing.assert_equal(found.x, IMAGE.x)
        values = found.values.reshape(600, *found.shape[2:])
        assert np.isnan(values[~IS_WHOLE]).all()
        assert_close(values[IS_WHOLE], getattr(expected, method)(ROWS[IS_WHOLE]), 1e-8)
    with pytest.raises(ValueError, match=r"lacks \['7'\]"):
        fitted.predict(scene.assign_coords(band=[1, 2, 3]))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_dataset_with_text_and_a_variable_of_fewer_dimensions(is_lazy):
    soil = xr.DataArray(rng.choice(["clay", "sand"], 20), {"x": PLACES["x"]})
    target = (IMAGE.sel(band=1, drop=True) + 3 * (soil == "clay")).rename("target")
    scene = xr.Dataset({"image": IMAGE, "soil": soil, "target": target, "crs": 0})
    scene = scene.chunk(y=11) if is_lazy else scene
    fitted = delm.ELMRegressor(100, missing="impute", random_state=0).fit(scene, scene.target)
    assert list(fitted.feature_names_in_) == ["image[1]", "image[2]", "image[7]", "soil"]
    predicted = fitted.predict(scene[["soil", "image"]])
    assert float(abs(predicted - target).mean(skipna=False)) < 0.1
    lower, upper = fitted.predict_interval(scene)
    assert lower.dims == predicted.dims
    assert (lower < upper).all()
    with pytest.raises(ValueError, match="takes the variables"):
        fitted.predict(scene[["image"]])


def test_pixels_along_one_dimension_stay_plain_and_their_model_maps_a_scene():
    pixels, y = (
        xr.DataArray(ROWS[IS_WHOLE].T, {"band": [1, 2, 7]}, ["band", "pixel"]),
        xr.DataArray(Y[IS_WHOLE], dims="pixel"),
    )
    for fitted in (model().fit(pixels, y), model().partial_fit(pixels, y)):
        plain = fitted.predict(pixels)
        assert isinstance(plain, np.ndarray)
        np.testing.assert_array_equal(fitted.predict(IMAGE).values.ravel()[IS_WHOLE], plain)
    assert delm.RandomFeatures(4).fit(IMAGE, LABELS).transform(IMAGE).shape == (30, 20, 4)
    with pytest.raises(ValueError, match="different coordinates along 'x'"):
        model().fit(IMAGE, LABELS.assign_coords(x=np.arange(20)))


def test_a_scene_on_a_cluster(client):
    scene = IMAGE.chunk(y=8)
    assert (model().fit(scene, LABELS).predict(scene) == TRUTH).mean() > 0.9


def test_xarray_opens_a_dataset_that_we_write(tmp_path):
    delm.write_dataset(tmp_path / "rows", ROWS, np.array(["a", "b"] * 300))
    opened = xr.open_zarr(tmp_path / "rows", consolidated=False)
    np.testing.assert_array_equal(opened.X, ROWS)
    assert opened.y.dims == opened.X.dims[:1]


FRAME = pd.DataFrame({"size": rng.normal(size=300), "colour": rng.choice(["red", "blue"], 300)})
FRAME["when"] = pd.date_range("2030", periods=300, unit="us")
FRAME["y"] = FRAME["size"] + (FRAME.colour == "red")
FEATURES = ["size", "colour", "when"]


@pytest.mark.parametrize("kind", ["polars", "lazy polars", "Arrow", "Arrow dataset"])
def test_other_frames_give_the_model_of_pandas(kind, tmp_path):
    def converted(names):
        table = pa.Table.from_pandas(FRAME[names])
        return {
            "polars": pl.from_arrow,
            "lazy polars": lambda t: pl.from_arrow(t).lazy(),
            "Arrow": pa.table,
            "Arrow dataset": pyarrow.dataset.dataset,
        }[kind](table)

    expected = model(delm.ELMRegressor).fit(FRAME[FEATURES], FRAME.y).predict(FRAME)
    with delm.config(scratch=tmp_path):
        y = converted(["y"]) if kind == "lazy polars" else FRAME.y
        predicted = (
            model(delm.ELMRegressor).fit(converted(FEATURES), y).predict(converted(FEATURES[::-1]))
        )
        gc.collect()
        assert_close(np.asarray(predicted), expected, 1e-8)


def test_a_polars_query_that_may_reorder_its_rows_is_run_once_or_refused():
    query = pl.from_pandas(FRAME).lazy().unique()
    fitted = model(delm.ELMRegressor).fit(query.select(FEATURES), query.select("y"))
    expected = model(delm.ELMRegressor).fit(FRAME[FEATURES], FRAME.y)
    assert_close(fitted.predict(FRAME), expected.predict(FRAME), 1e-6)
    with pytest.raises(ValueError, match="sink_parquet"):
        model(delm.ELMRegressor).fit(query.select(FEATURES), FRAME.y)


def test_records_predict_as_a_service_would_send_them():
    fitted = model(delm.ELMRegressor).fit(FRAME[FEATURES], FRAME.y)
    sent = FRAME[:2].assign(when=FRAME.when.astype(str), size=[None, 1.5])
    expected = fitted.predict(FRAME[:2].assign(size=[np.nan, 1.5]))
    with warnings.catch_warnings(action="error"):
        assert_close(fitted.predict(sent.to_dict("records")), expected, 1e-12)
        assert_close(fitted.predict(sent.to_dict("list")), expected, 1e-12)
        assert_close(
            fitted.predict({"colour": sent.colour[0], "size": None, "when": "2030-01-01"}),
            expected[:1],
            1e-12,
        )


WHOLE = IMAGE.fillna(0)
SIGNAL = WHOLE.sel(band=1, drop=True)


def line():
    return delm.ELMRegressor(20, activation="identity", alpha=1e-9, random_state=0)


@pytest.mark.parametrize(
    "aside",
    [
        lambda y: y.stack(s=("x", "y")),
        lambda y: y.stack(s=("y", "x"))[::-1],
        lambda y: y.T,
        lambda y: y.assign_coords(y=y.y.astype("f4")).stack(s=("x", "y")),
    ],
)
def test_stacked_samples_meet_their_targets_and_weights(aside):
    places = {"y": 45 + np.arange(30) / 10}
    X, y = WHOLE.assign_coords(places).stack(s=("y", "x")).T, SIGNAL.assign_coords(places)
    noise, weights = 100 * (y.x > 110), aside(xr.ones_like(y) * (y.x <= 110))
    assert line().fit(X, aside(y + noise), weights).score(X, aside(y)) > 0.9999
    unlabelled = line().fit(X.values, y.values.ravel())
    assert unlabelled.score(X, aside(y + noise), weights) > 0.9999


@pytest.mark.parametrize("chunks", [None, 100])
def test_a_split_lines_its_parts_up_and_keeps_their_coordinates(chunks):
    X = xr.DataArray(ROWS[IS_WHOLE], {"s": np.arange(IS_WHOLE.sum())}, ["s", "f"])
    X = X.chunk(s=chunks) if chunks else X
    _, X_test, _, y_test = delm.train_test_split(X, X[::-1, 0], order_by=X.s[::-1])
    assert_close(y_test.values, X_test.values[:, 0])
    assert X_test.s.min() >= 0.8 * len(X)


@pytest.mark.parametrize(
    ("then", "now"),
    [
        (pd.date_range("2030", periods=3), pd.date_range("2031", periods=3)[::-1]),
        ([500, 850, 1000], [1000.01, 850.01, 500.01]),
        ([0.1, 0.2, 0.3], np.float32([0.3, 0.2, 0.1])),
    ],
)
def test_features_that_run_the_other_way_are_turned(tmp_path, then, now):
    X = WHOLE.rename(band="level")
    line().fit(X.assign_coords(level=then), SIGNAL).save(tmp_path / "model")
    assert delm.load(tmp_path / "model").score(X[::-1].assign_coords(level=now), SIGNAL) > 0.9999


def test_what_coordinates_leave_open_is_refused():
    X = WHOLE.rename(band="level")
    with pytest.raises(ValueError, match="only some of its values"):
        line().fit(X, SIGNAL).predict(X.assign_coords(level=[2, 7, 9]))
    with pytest.raises(ValueError, match="sample_weight lacks some"):
        line().fit(X, SIGNAL, xr.ones_like(SIGNAL)[:5])


@pytest.mark.parametrize("chunks", [None, 9])
def test_rasters_keep_their_band_and_their_fill_values(chunks):
    X = (IMAGE * 100).fillna(-9999).astype("i2").assign_attrs(_FillValue=-9999)
    y = LABELS.fillna(255).astype("u1").expand_dims(band=[1]).assign_attrs(_FillValue=255)
    fitted = model().fit(*(each.chunk(y=chunks) if chunks else each for each in (X, y)))
    assert (fitted.classes_.tolist(), fitted.classes_.dtype, fitted.n_features_in_) == (
        [1, 2],
        "u1",
        3,
    )
    assert fitted.predict(X).isnull().sum() == (~IS_WHOLE).sum()
