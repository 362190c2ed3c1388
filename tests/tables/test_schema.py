"""One table means one thing, in whatever form it comes, and nothing in it is guessed at."""

import json

import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from helpers import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import delm

pytestmark = pytest.mark.filterwarnings("ignore:Left out", "ignore:Column .* holds categories")

N = 120
COLUMNS = {
    "amount": lambda rng: rng.normal(size=N).round(4) * 64,
    "count": lambda rng: rng.integers(0, 9, N),
    "gappy": lambda rng: np.where(rng.random(N) < 0.2, np.nan, rng.integers(0, 99, N) / 4),
    "flag": lambda rng: rng.random(N) < 0.5,
    "colour": lambda rng: rng.choice(np.array(["red", "grün", "a, b", None]), N),
    "shop": lambda rng: [f"shop {i}" for i in rng.integers(0, 30, N)],
    "postcode": lambda rng: [f"{i:05}" for i in rng.integers(990, 1015, N)],
    "version": lambda rng: rng.choice(["1.2.10", "1.3.11", "2.0.1"], N),
    "region": lambda rng: rng.choice(np.array(["NA", "EU", None]), N),
    "day": lambda rng: pd.Timestamp("2023") + pd.to_timedelta(rng.integers(0, 500, N), "D"),
    "time": lambda rng: pd.Timestamp("2023") + pd.to_timedelta(rng.integers(0, 9999, N), "h"),
}
TABLES = st.builds(
    lambda names, seed: pd.DataFrame(
        {name: COLUMNS[name](np.random.default_rng([seed, i])) for i, name in enumerate(names)}
    ),
    st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=5, unique=True),
    st.integers(0, 99),
)
Y = np.random.default_rng(0).normal(size=N).round(6)


def fit(X, y=Y, n_hidden=30):
    return delm.ELMRegressor(n_hidden, alpha=1.0, dtype="float64", random_state=0).fit(X, y)


def converted(path, **options):
    delm.convert(path, path.with_suffix(".zarr"), overwrite=True, **options)
    return delm.open_dataset(path.with_suffix(".zarr"))


def forms_of(table, folder):
    labelled = table.assign(target=Y)
    writers = {
        "csv": lambda path: labelled.to_csv(path, index=False),
        "xlsx": lambda path: labelled.to_excel(path, index=False),
        "json": lambda path: labelled.to_json(path, orient="records", date_format="iso"),
        "jsonl": lambda path: labelled.to_json(
            path, orient="records", lines=True, date_format="iso"
        ),
        "parquet": labelled.to_parquet,
    }
    for suffix, write in writers.items():
        write(path := folder / f"table.{suffix}")
        yield converted(path, target="target")[0]
    yield dd.from_pandas(table, 3)
    yield pl.from_pandas(table)
    yield pl.from_pandas(table).lazy()
    yield json.loads(table.to_json(orient="records", date_format="iso"))


@settings(max_examples=12)
@given(TABLES)
def test_every_form_of_a_table_gives_one_schema_and_one_model(tmp_path, table):
    expected = fit(table)
    for X in forms_of(table, tmp_path):
        model = fit(X)
        assert (
            model._network.input_spec.encoding.layout
            == expected._network.input_spec.encoding.layout
        )
        assert_close(np.asarray(model.predict(X)), expected.predict(table), 1e-6)
        assert_close(np.asarray(expected.predict(X)), expected.predict(table), 1e-6)


MOMENTS = st.builds(
    "{}{}{}".format,
    st.sampled_from(
        [
            "2023-03-26",
            "2023-10-29",
            "2024-02-29",
            "2023-02-29",
            "1961-07-01",
            "2023-13-01",
            "18/05/2023",
        ]
    ),
    st.sampled_from(["", "T02:30", " 01:59:59", "T23:00:00.5", "T24:10", "T12"]),
    st.sampled_from(["", "Z", "+01:00", "-0330", "+0030", "+02", " UTC", "+99"]),
)
WORDS = st.sampled_from(
    [
        "red",
        " red",
        "red\xa0",
        "gru\u0308n",
        "grün",
        "",
        "NA",
        "None",
        "tRue",
        "TRUE",
        "7",
        "7.0",
        "007",
        "31",
        "2.5",
        "new",
    ]
)


@pytest.fixture(scope="module", params=[None, "Europe/Berlin", "UTC"])
def exported(request, tmp_path_factory):
    rng = np.random.default_rng(0)
    times = pd.date_range("2023", periods=600, freq="17h", tz=request.param)
    words = rng.choice(np.array(["red", "grün", "true", "007", None]), 600)
    table = pd.DataFrame(
        {
            "t": times,
            "word": words,
            "code": rng.integers(0, 30, 600).astype(str),
            "x": rng.normal(size=600),
        }
    )
    model = fit(table, times.hour + table.x + table.code.astype(int) % 3 + (words == "red"), 80)
    model.to_onnx(path := tmp_path_factory.mktemp("onnx") / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options)

    def run(row):
        feed = {k: np.array([[v]], float if k == "x" else object) for k, v in row.items()}
        return session.run(None, feed)[0]

    return model, run


@settings(max_examples=150)
@given(MOMENTS, WORDS, WORDS, st.sampled_from([0.5, np.nan, np.inf]))
def test_the_export_agrees_with_predict_or_fails(exported, t, word, code, x):
    (model, run), row = exported, {"t": t, "word": word, "code": code, "x": x}
    try:
        found = run(row)
    except Exception:  # onnxruntime's errors share no other base
        found = None
    if found is not None:
        np.testing.assert_allclose(found, model.predict(row), atol=1e-6)


@pytest.mark.parametrize(
    "t", ["2023-05-01", "2023-05-01T09:30-0330", "2024-02-29 23:00:00+01:00", ""]
)
def test_the_export_takes_plain_input(exported, t):
    (model, run), row = exported, {"t": t, "word": " red", "code": "99", "x": np.nan}
    np.testing.assert_allclose(run(row), model.predict(row), atol=1e-6)


VALUES = np.random.default_rng(1).uniform(1, 900, N).round(2)
DAYS = pd.Timestamp("2029-12-20") + pd.to_timedelta(np.arange(N) % 40 * 3, "D")


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        (["?", *map(str, VALUES[1:])], [np.nan, *VALUES[1:]]),
        ([f"R$ {v:.2f}".replace(".", ",") for v in VALUES], VALUES),
        ([f"{v} kg" for v in VALUES], VALUES),
        ([f"{v:,} EUR" for v in VALUES], VALUES),
        (DAYS.strftime("%Y-%m-%d"), DAYS),
        (DAYS.strftime("%A, %B %d, %Y"), DAYS),
        (DAYS.strftime("%d/%m/%Y"), DAYS),
        (DAYS.strftime("%Y-%m-%dT%H:%M+09:00"), DAYS),
        (np.where(VALUES > 400, "TRUE", "False"), VALUES > 400),
    ],
)
def test_text_that_holds_numbers_or_dates_trains_as_they_do(tmp_path, text, typed):
    expected = fit(pd.DataFrame({"a": typed})).predict(pd.DataFrame({"a": typed}))
    (frame := pd.DataFrame({"a": text})).assign(y=Y).to_csv(
        tmp_path / "a.csv", index=False, sep=";"
    )
    for X in (frame, converted(tmp_path / "a.csv", target="y")[0]):
        assert_close(np.asarray(fit(X).predict(X)), expected, 1e-6)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["$5", "€7"] * 60, "'€7', in the row 1, is not in \\$"),
        (["ten", *map(str, VALUES[1:])], "'ten', in the row 0, cannot be read as one"),
        (["13/12/99", "25/03/55"] * 60, "'25/03/55', in the row 1, could be in either century"),
        (["01/02/2030", "03/04/2030"] * 60, "the day or the month first"),
        (["1,234", "5,678"] * 60, "a decimal mark or a thousands separator"),
        ([{"b": 1}] * N, "lists or records"),
    ],
)
def test_what_has_two_meanings_is_refused_by_name(values, message):
    with pytest.raises(ValueError, match=f"olumn 'a'.*{message}"):
        fit(pd.DataFrame({"a": values}))


def test_numerals_serve_as_codes_and_as_amounts():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 60, 3000) * 2
    X = pd.DataFrame({"a": codes.astype(str)})
    assert fit(X, y := rng.normal(size=120)[codes], 100).score(X, y) > 0.95
    assert (
        fit(X, codes / 1, 100).score(pd.DataFrame({"a": (codes + 1).astype(str)}), codes + 1.0)
        > 0.5
    )


def test_a_name_decides_nothing(tmp_path):
    ids = np.random.default_rng(0).choice([7, 500, 90210], N)
    X = pd.DataFrame({"id": ids, "y": VALUES, "year": 1900 + np.arange(N), "kind": "a"})
    assert [each.name for each in fit(X)._network.input_spec.encoding.features] == list(X)
    delm.write_dataset(tmp_path / "d.zarr", X)
    assert delm.open_dataset(tmp_path / "d.zarr")[1] is None
    assert_close(delm.open_dataset(tmp_path / "d.zarr", y="y")[1].compute(), VALUES)


def test_times_keep_their_clock_through_a_change_of_offset(tmp_path):
    times = pd.date_range("2030-02-01", periods=2000, freq="2h", tz="America/New_York")
    table = pd.DataFrame({"t": times, "y": 5.0 * (times.hour < 8)})
    table.to_csv(tmp_path / "a.csv", index=False)
    X, y = converted(tmp_path / "a.csv", target="y")
    assert (X.t.compute().dt.hour == times.hour).all()
    for model in (fit(X, y, 200), fit(table[["t"]], table.y, 200)):
        for later in (times, times.tz_localize(None), times.astype(str)):
            assert model.score(pd.DataFrame({"t": later}), table.y) > 0.95
    with pytest.raises(ValueError, match="is in UTC, but the column keeps a local clock"):
        fit(X, y).predict({"t": "2030-03-01T05:00Z"})


def test_each_record_must_have_each_key():
    model = fit(pd.DataFrame({"price": VALUES, "b": Y}))
    assert np.isfinite(model.predict([{"price": 1, "b": 0}, {"b": 0, "price": None}])).all()
    with pytest.raises(ValueError, match=r"\['b'\].*'price'"):
        model.predict([{"price": 1, "b": 0}, {"b": 0}])


def test_a_row_is_encoded_once_in_a_fit(monkeypatch):
    from delm.tables.encoding import Encoding

    counts, encode = [], Encoding.__call__
    monkeypatch.setattr(
        Encoding,
        "__call__",
        lambda self, rows, **k: counts.append(len(rows)) or encode(self, rows, **k),
    )
    table = pd.DataFrame({"a": VALUES, "b": COLUMNS["shop"](np.random.default_rng(0))})
    for X in (table, dd.from_pandas(table, 3)):
        counts.clear()
        delm.MLMOELMRegressor((4, 4), random_state=0).fit(X, Y)
        assert sum(counts) == N
