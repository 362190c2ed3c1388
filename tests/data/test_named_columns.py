"""y and the weights as names of X's columns, and predictions that go back beside their rows."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from helpers import assert_close
from sklearn.pipeline import make_pipeline

import delm

_rng = np.random.default_rng(0)
ROWS = pd.DataFrame(_rng.normal(size=(300, 5)), columns=list("abcde"))
ROWS = ROWS.assign(y=ROWS.a * ROWS.b, w=_rng.integers(0, 3, 300) * 1.0, z=ROWS.a + ROWS.c)
X = ROWS[list("abcde")]
TABLE = ROWS.assign(
    shop=_rng.choice(["n", "s", "e"], 300),
    id=_rng.permutation(300),
    label=np.where(ROWS.a > 0, "up", "down"),
)
COLUMNS = ["shop", "b", "a"]


def stored(frame, folder):
    delm.write_dataset(folder / "rows.zarr", frame, overwrite=True)
    return delm.open_dataset(folder / "rows.zarr")[0]


FORMS = {
    "pandas": lambda frame, _: frame,
    "dask": lambda frame, _: dd.from_pandas(frame, 3),
    "shuffled": lambda frame, _: dd.from_pandas(frame, 3).shuffle("a"),
    "polars": lambda frame, _: pl.from_pandas(frame),
    "query": lambda frame, _: pl.from_pandas(frame).lazy().unique(),
    "arrow": lambda frame, _: pa.Table.from_pandas(frame),
    "arrow dataset": lambda frame, _: pyarrow.dataset.dataset(pa.Table.from_pandas(frame)),
    "records": lambda frame, _: frame.to_dict("records"),
    "xarray": lambda frame, _: frame.to_xarray(),
    "stored": stored,
}


def regressor(**settings):
    return delm.ELMRegressor(20, alpha=1.0, random_state=0, **settings)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("y", ["y", ["y", "z"]], ids=["one", "two"])
def test_named_columns_give_the_model_of_their_values(tmp_path, form, y):
    rows = FORMS[form](ROWS if y != "y" else ROWS.drop(columns="z"), tmp_path)
    model, expected = regressor().fit(rows, y, "w"), regressor().fit(X, ROWS[y], ROWS.w)
    assert list(model.feature_names_in_) == list(X)
    assert_close(model.predict(X), expected.predict(X), 1e-6)
    assert model.score(rows, y, "w") == pytest.approx(expected.score(X, ROWS[y], ROWS.w))


CALLS = {
    "evaluate": lambda model, *rows: model.evaluate(*rows)["rmse"],
    "calibrate": lambda model, *rows: model.calibrate(*rows).predict_interval(X),
    "feature_importance": lambda model, *rows: model.feature_importance(*rows).to_numpy(),
    "loo_score": lambda model, *rows: model.loo_score(*rows),
    "kfold_scores": lambda model, *rows: model.kfold_scores(*rows),
    "partial_fit": lambda _, *rows: regressor().partial_fit(*rows).partial_fit(*rows).predict(X),
    "forget": lambda model, *rows: model.partial_fit(*rows).forget(*rows).predict(X),
    "prune": lambda model, *rows: model.prune(5, *rows).predict(X),
    "plan": lambda model, *rows: model.plan(*rows).totals["flops"],
    "fit_transform": lambda model, X, y, w: model.fit_transform(X, y, sample_weight=w),
    "unsupervised": lambda _, *rows: delm.RandomFeatures(5, random_state=0).fit(*rows).transform(X),
}


@pytest.mark.parametrize("form", ["pandas", "dask"])
@pytest.mark.parametrize("call", CALLS)
def test_every_method_takes_names(form, call):
    found, expected = (
        CALLS[call](regressor(keep_moments=True).fit(X, ROWS.y), *rows)
        for rows in [(FORMS[form](ROWS.drop(columns="z"), None), "y", "w"), (X, ROWS.y, ROWS.w)]
    )
    assert_close(np.asarray(found), np.asarray(expected), 1e-6)


def test_validation_rows_splits_and_datasets_take_the_name(tmp_path):
    frame = FORMS["shuffled"](ROWS[["a", "c", "z"]], None)
    X_train, X_test, y_train, y_test = delm.train_test_split(frame, "z", random_state=0)
    assert delm.ELMRegressor(0).fit(X_train, y_train).score(X_test, y_test) > 0.999
    model = delm.ELMRegressor(0).fit(frame, "z", X_val=frame.assign(z=frame.z + 5))
    assert np.subtract(*model.predict_interval(X)[::-1]).mean() > 5
    delm.write_dataset(tmp_path / "d.zarr", frame, "z")
    stored_X, stored_y = map(np.asarray, delm.open_dataset(tmp_path / "d.zarr"))
    assert_close(stored_X.sum(axis=1), stored_y)


def test_a_feature_may_also_weigh_a_score():
    model = regressor().fit(ROWS, "y")
    assert model.score(ROWS, "y", "w") == model.score(ROWS, ROWS.y, ROWS.w)


def test_names_are_told_from_labels():
    assert list(delm.ELMClassifier(0).fit(X[:4], ["a", "b", "a", "b"]).classes_) == ["a", "b"]
    with pytest.raises(ValueError, match="could name columns"):
        delm.ELMClassifier(0).fit(X[:2], ["a", "b"])
    for y in ("price", ["y", "price"]):
        with pytest.raises(ValueError, match="no column 'price' for y"):
            regressor().fit(ROWS, y)


@pytest.mark.parametrize("form", ["pandas", "polars", "query"])
def test_too_many_columns_are_refused(form, monkeypatch):
    monkeypatch.setattr("delm.tables.names.MOST_COLUMNS", 7)
    with pytest.raises(ValueError, match="8 columns, and the limit"):
        regressor().fit(FORMS[form](ROWS, None), "y")


@pytest.fixture(scope="module")
def classifier():
    return delm.ELMClassifier(20, random_state=0).fit(TABLE[COLUMNS], TABLE.label)


@pytest.mark.parametrize("form", ["pandas", "dask", "shuffled", "polars", "query", "arrow"])
def test_with_predictions_gives_the_same_kind_of_frame(classifier, form):
    frame = FORMS[form](TABLE, None)
    scored = delm.with_predictions(classifier, frame, proba=True)
    assert type(scored) is type(frame)
    scored = scored.filter(pl.col("prediction") != "").collect() if form == "query" else scored
    scored = scored.compute() if form in ("dask", "shuffled") else scored
    scored = scored if isinstance(scored, pd.DataFrame) else scored.to_pandas()
    assert list(scored) == [*TABLE, "prediction", "probability_down", "probability_up"]
    assert sorted(scored.id) == list(range(300))
    assert list(scored.prediction) == list(classifier.predict(scored))
    assert_close(scored.iloc[:, -2:].to_numpy(), classifier.predict_proba(scored))


def test_with_predictions_names_targets_and_overwrites_nothing(client):
    model = regressor().fit(ROWS, ["y", "z"])
    scored = delm.with_predictions(model, dd.from_pandas(ROWS.assign(prediction_y=1), 3))
    expected = model.predict(ROWS)
    model.fit(ROWS, ["a", "b"])
    assert_close(scored[["prediction_y_", "prediction_z"]].compute().to_numpy(), expected)
    assert (scored.prediction_y == 1).all().compute()


def test_with_predictions_takes_a_pipeline_and_refuses_what_it_cannot_serve():
    pipeline = make_pipeline(regressor()).fit(X, ROWS.y)
    assert_close(delm.with_predictions(pipeline, X).prediction, pipeline.predict(X))
    with pytest.raises(TypeError, match="predict_proba"):
        delm.with_predictions(pipeline, X, proba=True)
    with pytest.raises(TypeError, match="must be a data frame"):
        delm.with_predictions(pipeline, X.to_numpy())


PIPELINES = {
    "read": lambda f: f,
    "select": lambda f: f[[*COLUMNS, "id"]],
    "filter": lambda f: f[f.shop.isin(["n", "s"]) & (f.c > -1)],
    "assign": lambda f: f.assign(a=f.a - f.a.mean()),
    "standardise": lambda f: f.assign(a=f.a / f.a.std()),
    "dropna": lambda f: f.dropna().fillna({"a": 0}),
    "repartition": lambda f: f.repartition(npartitions=4),
    "concat": lambda f: dd.concat([f, f.assign(a=-f.a)]),
    "random_split": lambda f: f.random_split([0.5, 0.5], random_state=0)[0],
    "persist": lambda f: f.persist(),
    "own step": lambda f: f.map_partitions(lambda rows: rows.assign(a=-rows.a)),
    "set_index": lambda f: f.set_index("id"),
    "groupby": lambda f: f.groupby("id").first(),
}


@pytest.mark.parametrize("steps", PIPELINES)
def test_a_lazy_prediction_can_be_assigned_to_its_frame(classifier, tmp_path, steps):
    dd.from_pandas(TABLE, 6).to_parquet(tmp_path / "rows", write_index=False)
    frame = PIPELINES[steps](dd.read_parquet(tmp_path / "rows"))
    scored = frame.assign(p=classifier.predict(frame[COLUMNS]))
    chances = classifier.predict_proba(frame[COLUMNS])
    scored["up"] = chances.probability_up if isinstance(chances, dd.DataFrame) else chances[:, 1]
    for rows in (scored.compute(), scored[[*COLUMNS, "p", "up"]].compute()):
        assert list(rows.p) == list(classifier.predict(rows))
        assert_close(rows.up, classifier.predict_proba(rows)[:, 1])


def test_predictions_of_a_stored_table_have_its_partitions(classifier, tmp_path, monkeypatch):
    frame = stored(TABLE, tmp_path)
    monkeypatch.setattr("delm.data.frames.READ_BYTES", 1000)
    scored = frame.assign(p=classifier.predict_proba(frame)[:, 1]).compute()
    assert_close(scored.p, classifier.predict_proba(TABLE)[:, 1])


def test_probabilities_that_come_as_a_frame_are_named_by_class(classifier, tmp_path):
    classifier.predict_proba(dd.from_pandas(TABLE, 3).set_index("id")).to_parquet(tmp_path / "p")
    found = pd.read_parquet(tmp_path / "p")
    assert list(found) == ["probability_down", "probability_up"]
    assert_close(found.loc[TABLE.id].to_numpy(), classifier.predict_proba(TABLE))
