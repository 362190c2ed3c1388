"""Columns, targets, bands and labels keep their names and types: in a fit, a store or a model."""

import datetime
import io
import pickle
import tracemalloc
from decimal import Decimal

import dask.array as da
import dask.dataframe as dd
import h5py
import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from helpers import assert_close
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics import accuracy_score
from sklearn.utils import get_tags

import delm

X = np.random.default_rng(0).normal(size=(300, 3))
FRAME, Y = pd.DataFrame(X, columns=list("abc")), X[:, 0] - X[:, 1]
TARGETS = pd.DataFrame({"p": Y, "q": 10 * X[:, 2]})
CODES = np.digitize(X[:, 0], [-0.5, 0.5])
_DAYS = pd.date_range("2024-01-01", periods=3)
# Three values of each of pandas' types.
VALUES = {
    **{
        t: pd.array([1, 2, 4], t)
        for t in ("int8", "uint64", "float32", "Int64", "UInt8", "Float32")
    },
    "long": pd.array([2**60 + 1, 2**60 + 2, 2**61], "Int64"),
    "boolean": pd.array([True, False, True], "boolean"),
    "sparse": pd.arrays.SparseArray([0.0, 1, 2], fill_value=0),
    "string": pd.array(["x", "é", "z"], "string"),
    "category": pd.Categorical(["x", "y", "z"]),
    "category of numbers": pd.Categorical([7, 1, 30]),
    "time": _DAYS.array,
    "time in a zone": _DAYS.tz_localize("Asia/Tokyo").array,
    "duration": (_DAYS - _DAYS[0]).array,
    "period": _DAYS.to_period("D").array,
    "interval": pd.interval_range(0, 3).array,
    "cut": pd.cut([0, 1, 2], 3),
    "date": pd.array(_DAYS.date, object),
    "clock": pd.array([datetime.time(hour) for hour in (1, 2, 3)], object),
    "decimal": pd.array([Decimal(n) for n in (1, 2, 4)], object),
    "boxed": pd.array([1, 2, 4], object),
    "arrow number": pd.array([1, 2, 4], pd.ArrowDtype(pa.int32())),
    "arrow text": pd.array(["x", "y", "z"], pd.ArrowDtype(pa.string())),
    "arrow date": pd.array(_DAYS.date, pd.ArrowDtype(pa.date32())),
    "arrow decimal": pd.array([Decimal(n) for n in (1, 2, 4)], pd.ArrowDtype(pa.decimal128(5, 1))),
}


def model(**settings):
    return delm.ELMRegressor(20, random_state=0, **settings)


def column(kind):
    return pd.Series(VALUES[kind].take(CODES))


def copies(fitted, path):
    fitted.save(path, overwrite=True)
    joblib.dump(fitted, dumped := io.BytesIO())
    return delm.load(path), joblib.load(io.BytesIO(dumped.getvalue()))


def check_a_frame_survives(rows, folder):
    expected = (fitted := model(alpha=1.0, dtype="float64").fit(rows, Y)).predict(rows)
    for other in copies(fitted, folder / "m.zarr"):
        np.testing.assert_array_equal(other.predict(rows), expected)
    delm.write_dataset(folder / "d.zarr", rows, Y, overwrite=True)
    stored = delm.open_dataset(folder / "d.zarr")
    assert_close(fitted.predict(stored[0]).compute(), expected, 1e-5)
    assert_close(fitted.fit(*stored).predict(rows), expected, 1e-5)


@pytest.mark.parametrize("kind", VALUES)
def test_a_column_of_any_type_is_stored_and_saved(tmp_path, kind):
    check_a_frame_survives(pd.DataFrame({"x": column(kind)}), tmp_path)


@hypothesis_settings(max_examples=12)
@given(st.dictionaries(st.sampled_from(list(VALUES)), st.booleans(), min_size=2, max_size=4))
def test_so_is_any_mix_of_them_with_gaps(tmp_path, kinds):
    gaps = pd.Series(np.arange(len(X)) % 7 == 0)
    columns = {kind: column(kind).mask(gaps & has_gaps) for kind, has_gaps in kinds.items()}
    rows = pd.DataFrame(columns).assign(word=column("string"))
    check_a_frame_survives(rows, tmp_path)


@pytest.mark.parametrize("kind", VALUES)
def test_labels_of_any_type_are_stored_and_saved(tmp_path, kind):
    labels = column(kind)
    predicted = (fitted := delm.ELMClassifier(30, random_state=0).fit(X, labels)).predict(X)
    assert fitted.score(X, labels) > 0.85
    for other in copies(fitted, tmp_path / "m.zarr"):
        assert other.predict(X).tolist() == predicted.tolist()
        assert other.score(X, labels) == fitted.score(X, labels)
    for i, rows in enumerate([X, FRAME.assign(word="w")]):
        delm.write_dataset(tmp_path / f"{i}.zarr", rows, labels)
        stored = delm.open_dataset(tmp_path / f"{i}.zarr")[1].compute()
        np.testing.assert_array_equal(pd.factorize(stored)[0], pd.factorize(labels)[0])


@pytest.mark.parametrize(
    "kind", ["Int64", "long", "boolean", "category of numbers", "arrow number"]
)
def test_lazy_labels_suit_scikit_learns_metrics(kind):
    labels = dd.from_pandas(column(kind), npartitions=3)
    predicted = delm.ELMClassifier(30, random_state=0).fit(X, labels).predict(X)
    assert accuracy_score(column(kind).tolist(), predicted) > 0.85


def test_the_tags_know_of_imputing():
    assert get_tags(model(missing="impute")).input_tags.allow_nan
    assert not get_tags(model()).input_tags.allow_nan


@pytest.mark.parametrize("kind", ["duration", "boolean", "time in a zone", "cut", "decimal"])
def test_a_saved_stream_goes_on_as_an_unsaved_one(tmp_path, kind, recwarn):
    rows = FRAME.assign(x=column(kind))[["b", "x"]]
    unsaved = model().partial_fit(rows[:100], Y[:100])
    expected, *others = (
        each.partial_fit(rows[100:], Y[100:]).predict(rows)
        for each in (unsaved, *copies(unsaved, tmp_path / "m.zarr"))
    )
    assert_close(others, [expected] * 2)
    H = unsaved.transform(rows)
    assert_close(expected, Ridge(unsaved.alpha_).fit(H, Y).predict(H), 1e-6)
    assert not recwarn


def test_a_pickled_stream_keeps_its_calibration():
    fitted = model().partial_fit(X, Y)
    twin = pickle.loads(pickle.dumps(fitted))
    assert_close(twin.predict_interval(X), fitted.predict_interval(X))


def test_a_numeric_frame_keeps_its_names_in_a_store(tmp_path):
    delm.write_dataset(tmp_path / "d.zarr", FRAME, TARGETS)
    delm.write_dataset(tmp_path / "turned.zarr", FRAME[list("cab")], TARGETS[["q", "p"]])
    (rows, y), turned = (delm.open_dataset(tmp_path / f"{name}.zarr") for name in ("d", "turned"))
    assert isinstance(rows, da.Array)
    for fitted in (model().fit(rows[:200], y[:200]), model().fit(FRAME[:200], TARGETS[:200])):
        expected = fitted.score(X, TARGETS.to_numpy())
        for other in (fitted, *copies(fitted, tmp_path / "m.zarr")):
            assert other.score(*turned) == pytest.approx(expected)
            assert other.score(FRAME[list("bac")], TARGETS[["q", "p"]]) == pytest.approx(expected)


def test_names_that_a_model_cannot_check_are_reported():
    with pytest.warns(UserWarning, match="fitted without feature names"):
        model().fit(X, Y).predict(FRAME)


@pytest.mark.parametrize("first", [20, 200], ids=["refitted", "added"])
def test_an_update_matches_its_targets_by_name(first):
    fits = [
        model(alpha=1.0)
        .partial_fit(FRAME[:first], TARGETS[:first])
        .partial_fit(FRAME[first:], y[first:])
        for y in (TARGETS, TARGETS[["q", "p"]])
    ]
    assert_close(fits[1].predict(FRAME), fits[0].predict(FRAME))
    with pytest.raises(ValueError, match=r"lacks \['q'\]"):
        fits[1].partial_fit(FRAME, TARGETS.set_axis(["p", "r"], axis=1))


def test_models_with_their_targets_in_other_orders_do_not_merge():
    first, second = (
        model(standardize=False).partial_fit(X, TARGETS[c]) for c in (["p", "q"], ["q", "p"])
    )
    with pytest.raises(ValueError, match="another order"):
        first.merge(second)


def test_columns_of_two_levels_match_by_name():
    rows = FRAME.set_axis(pd.MultiIndex.from_product([["sales"], ["min", "mean", "max"]]), axis=1)
    fitted = model().fit(rows, Y)
    np.testing.assert_array_equal(fitted.predict(rows.iloc[:, ::-1]), fitted.predict(rows))
    with pytest.raises(ValueError, match="max"):
        fitted.predict(rows.rename(columns={"max": "std"}))


def test_bands_and_dimensions_match_by_name():
    values = np.random.default_rng(0).normal(size=(300, 3, 3))
    cube = xr.DataArray(values, dims=("pixel", "band", "day"), coords={"band": ["r", "g", "b"]})
    for rows in (cube, cube.isel(day=0)):
        fitted = model().fit(rows, Y)
        turned = rows.sortby("band").transpose("pixel", ..., "band")
        np.testing.assert_array_equal(fitted.predict(turned), fitted.predict(rows))
        assert_close(fitted.predict(turned.chunk(pixel=100)).compute(), fitted.predict(rows))
        with pytest.raises(ValueError, match=r"lacks \['b'\]"):
            fitted.predict(rows.assign_coords(band=["r", "g", "nir"]))


@pytest.mark.parametrize("kind", ["h5py", "xarray"])
@pytest.mark.slow
def test_an_array_in_a_file_is_never_loaded_whole(tmp_path, kind):
    values = np.random.default_rng(0).normal(size=(250_000, 40))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        if kind == "h5py":
            rows = file.create_dataset("X", data=values)
        else:
            stored = xr.Dataset({"X": (("row", "band"), values)}).chunk(row=10_000)
            stored.to_zarr(tmp_path / "x.zarr", consolidated=False)
            rows = xr.open_zarr(tmp_path / "x.zarr", chunks=None, consolidated=False).X
        tracemalloc.start()
        with delm.config(threads=1, memory_limit="50MB"):
            predicted = model().fit(rows, values[:, 0]).predict(rows)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 50e6 < values.nbytes
    assert_close(predicted, model().fit(values, values[:, 0]).predict(values))


def test_workers_reopen_an_hdf5_file(tmp_path, client):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["X"], file["y"] = X, Y
    with h5py.File(tmp_path / "x.h5") as file:
        assert_close(
            model().fit(file["X"], file["y"]).output_weights_, model().fit(X, Y).output_weights_
        )


@pytest.mark.parametrize("gaps", [False, True])
def test_long_integers_are_written_exactly(tmp_path, gaps):
    rows = FRAME.assign(n=column("long").mask((CODES == 2) & gaps))
    delm.write_dataset(tmp_path / "d.zarr", rows)
    assert delm.open_dataset(tmp_path / "d.zarr")[0].n.compute().tolist() == rows.n.tolist()


def test_a_checkpoint_tells_long_labels_apart(tmp_path):
    classifier = delm.ELMClassifier(5, checkpoint=tmp_path / "c").fit(X, 2**60 + (X[:, 0] > 0))
    with pytest.raises(ValueError, match="other work"):
        classifier.fit(X, 2**60 + (X[:, 1] > 0))
