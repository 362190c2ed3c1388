"""Data frames as input, against scikit-learn's encoders."""

import copy

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, table
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

import delm

X, LABELS, Y = table(300)
FRAME = pd.DataFrame(
    {
        "gappy": np.where(X[:, 0] > 1, np.nan, X[:, 1]),
        "colour": np.array(["red", "blue", None])[LABELS],
        "count": pd.array(np.where(X[:, 2] > 1, None, LABELS * 3), "Int64"),
        "day": pd.Timestamp("1970-01-01") + pd.to_timedelta(np.arange(300) % 50, "D"),
    }
)


def by_hand(frame):
    numbers = SimpleImputer().fit_transform(frame[["gappy", "count"]].astype(float))
    one_hot = OneHotEncoder(sparse_output=False).fit_transform(frame[["colour"]].fillna(""))
    gaps, dates = frame.isna(), np.c_[np.arange(300) % 50, frame.day.dt.day_of_week]
    return np.c_[numbers[:, 0], gaps.gappy, one_hot, numbers[:, 1], gaps["count"], dates]


def fit(X, y=Y, **options):
    return delm.ELMRegressor(30, weights="gaussian", alpha=0.1, random_state=0, **options).fit(X, y)


def stored(path):
    delm.write_dataset(path, FRAME, Y)
    return delm.open_dataset(path)[0]


FORMS = {
    "pandas": lambda path: FRAME,
    "categorical": lambda path: FRAME.astype({"colour": pd.CategoricalDtype(["x", "red", "blue"])}),
    "objects": lambda path: FRAME.astype(object),
    "dask": lambda path: dd.from_pandas(FRAME, 11),
    "parquet": lambda path: FRAME.to_parquet(path) or dd.read_parquet(path),
    "stored": stored,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_table_is_one_hot_encoded_and_imputed(tmp_path, request, many_tasks, form, on_cluster):
    expected = fit(by_hand(FRAME)).predict(by_hand(FRAME))
    if on_cluster:
        request.getfixturevalue("client")
    frame = FORMS[form](tmp_path / "data")
    fit(frame).save(tmp_path / "model")
    model = delm.load(tmp_path / "model")
    predictions = model.predict(frame[list(FRAME)[::-1]].assign(extra="x"))
    assert isinstance(predictions, da.Array) == isinstance(frame, dd.DataFrame)
    assert_close(np.asarray(predictions), expected)
    assert_close(model.predict(FRAME[7:8].rename(columns=str.upper)), expected[7:8])
    assert (model.n_features_in_, list(model.feature_names_in_)) == (4, list(FRAME))


def test_an_unseen_category_is_reported():
    with pytest.warns(UserWarning, match=r"'colour'.*never saw.*'pink'"):
        assert np.isfinite(fit(FRAME).predict(FRAME.assign(colour="pink"))).all()


def test_ids_and_free_text_are_named_and_left_out():
    extra = FRAME.assign(
        note=[f"note {i}" for i in range(300)], user_id=np.arange(300) + 1, void=None
    )
    with pytest.warns(UserWarning, match="'note'.*never repeats.*'user_id'.*counts.*'void'.*empty"):
        model = fit(extra)
    assert_close(model.predict(FRAME), fit(FRAME).predict(FRAME))


def test_only_common_categories_get_a_column(monkeypatch):
    monkeypatch.setattr("delm.tables.statistics.MOST_CATEGORIES", 2)
    with pytest.warns(UserWarning, match="Only the 2 most common"):
        assert fit(FRAME)._network.layers()[0].shape[0] == 8


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.drop(columns="count"), r"lacks \['count'\]"),
        (FRAME.assign(gappy="ten"), "'gappy' should hold numbers.*'ten'"),
        (FRAME.assign(gappy=np.inf), "infinity in column 'gappy'"),
        (FRAME.assign(day=3), "'day' should hold dates"),
    ],
)
def test_faults_name_their_column(frame, message):
    with pytest.raises(ValueError, match=message):
        fit(FRAME).predict(frame)


def test_missing_overrides_the_default():
    with pytest.raises(ValueError, match="NaN in column 'gappy'"):
        fit(FRAME, missing="raise")
    gappy = np.where(X > 1.5, np.nan, X)
    filled = SimpleImputer().fit_transform(gappy)
    flagged = np.stack([filled, np.isnan(gappy)], axis=2).reshape(300, -1)
    images = da.from_array(gappy.reshape(-1, 2, 3), (70, 1, 2))
    for rows, plain in ((gappy, flagged), (images, filled.reshape(-1, 2, 3))):
        found = np.asarray(fit(rows, missing="impute").predict(rows))
        assert_close(found, fit(plain).predict(plain))


@pytest.mark.filterwarnings("ignore:Column 'colour' holds")
def test_a_stream_of_frames_learns_categories_during_its_warm_up():
    model = delm.ELMRegressor(30, weights="gaussian", alpha=0.1, random_state=0)
    for rows in np.split(np.arange(300), [1, 3, 4, 100]):
        model = copy.deepcopy(model.partial_fit(FRAME.iloc[rows], Y[rows]))
    assert_close(model.predict(FRAME), fit(FRAME).predict(FRAME))
