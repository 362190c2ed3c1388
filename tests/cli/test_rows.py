"""Each output row has its input row, with its ids as they were, and each label finds its own."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from click.testing import CliRunner
from helpers import assert_close

import delm
from delm.cli import commands

_rng = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {"firm": ["BP", "Total"] * 30, "a": _rng.normal(size=60), "b": _rng.normal(size=60)}
)


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (model := delm.ELMRegressor(10, random_state=0).fit(ROWS, ROWS.a)).save("model.zarr")
    return model


def run(line):
    return CliRunner().invoke(commands, line, catch_exceptions=False)


WRITERS = {
    "csv": lambda rows, path: rows.to_csv(path, index=False),
    "bare.csv": lambda rows, path: rows.to_csv(path, index=False, header=False),
    "jsonl": lambda rows, path: rows.to_json(path, orient="records", lines=True),
    "xlsx": lambda rows, path: rows.to_excel(path, index=False),
}


@pytest.mark.parametrize("form", WRITERS)
def test_rows_of_gaps_and_a_firm_named_total_are_predicted(model, form):
    rows = ROWS[:8].copy()
    rows.loc[[0, 3]] = None
    WRITERS[form](rows, f"new.{form}")
    line = f"predict model.zarr new.{form} -o out.csv"
    if form == "bare.csv":
        assert "pass --no-header if they are ['firm', 'a', 'b']" in run(line).output
        line += " --no-header"
    assert run(line).exit_code == 0
    assert_close(pd.read_csv("out.csv").prediction, model.predict(rows), 1e-6)


@pytest.mark.parametrize("line", ["#12,1", "BP,1", "-,kg,m"])
def test_a_line_that_may_be_a_row_is_refused(line, tmp_path):
    (tmp_path / "new.csv").write_text(f"firm,a,b\n{line}\n" + "BP,1,2\n" * 5)
    assert "Line 2" in run("predict model.zarr new.csv -o out.csv").output


def test_in_training_only_a_row_of_sums_is_a_total(tmp_path):
    for last, n_rows in {"Total,9,9": 4, "Total,6,3": 3}.items():
        (tmp_path / "a.csv").write_text(f"firm,a,y\nBP,1,1\nEni,2,1\nOMV,3,1\n{last}\n")
        assert f"{n_rows} rows" in run("convert a.csv --target y -o a.zarr --overwrite").output


IDS = pa.table(
    {
        "long": pa.array([2**62 + 1, None, 2**62 + 3]),
        "code": ["007", "8", None],
        "at": pa.array([1_900_000_000_000_000_001, None, 7], pa.timestamp("ns")),
    }
)


@pytest.mark.parametrize("command", ["predict", "transform"])
def test_kept_columns_are_exact(command):
    table = pa.table({**ROWS[:3], **dict(zip(IDS.column_names, IDS.columns, strict=True))})
    pyarrow.parquet.write_table(table, "new.parquet")
    assert (
        run(f"{command} model.zarr new.parquet -o out.parquet --keep long,code,at").exit_code == 0
    )
    found = pyarrow.parquet.read_table("out.parquet")
    assert [int(each) for each in found["long"].to_pylist() if each] == [2**62 + 1, 2**62 + 3]
    assert found["code"].to_pylist()[:2] == ["007", "8"]
    assert found["at"].equals(IDS["at"])


@pytest.mark.parametrize("output", ["f.parquet", "f.zarr"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1, 2], ["007", "8"]),
        ([0.5, 1.0], [2**60 + 1, 2]),
        ([1, 2], [0.5, 1.0]),
        (np.array([1, 2], "M8[s]"), np.array([1, 2], "M8[ns]")),
    ],
)
def test_an_append_that_would_change_an_id_is_refused(model, output, first, second):
    delm.write_features(output, model, ROWS[:2], keep={"id": first})
    with pytest.raises(ValueError, match="exactly"):
        delm.write_features(output, model, ROWS[:2], keep={"id": second}, append=True)
    delm.write_features(output, model, ROWS[:2], keep={"id": first}, append=True)
    assert (
        len(pd.read_parquet(output) if "parquet" in output else delm.open_dataset(output)[0]) == 4
    )


def test_labels_are_matched_by_their_ids():
    ids = 2**60 + np.arange(60)
    ROWS.assign(ID=ids).to_parquet("rows.parquet")
    labels = pd.DataFrame({"id": ids, "label": ROWS.a * 2}).sample(50, random_state=0)
    labels.to_csv("labels.csv", index=False)
    with pytest.warns(UserWarning, match="Left out 10 rows"):
        delm.convert("rows.parquet", "d.zarr", labels="labels.csv")
    X, y = delm.open_dataset("d.zarr")
    assert_close(y.compute(), 2 * X.a.compute())
    pd.concat([labels, labels[:1]]).to_csv("labels.csv", index=False)
    assert "more than once" in run("convert rows.parquet --labels labels.csv -o e.zarr").output
    np.save("rows.npy", ROWS[["a", "b"]][:50])
    labels.assign(id=labels.index).to_csv("labels.csv", index=False)
    assert "looks like ids" in run("convert rows.npy --labels labels.csv -o e.zarr").output


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (_rng.integers(0, 2, 600) * 7, "Task: classification"),
        (_rng.integers(0, 10, 600), "Task: classification"),
        (_rng.integers(16, 80, 600), "Task: regression"),
        (_rng.integers(0, 10**6, 600), "Task: regression"),
        (_rng.choice(_rng.integers(100, 900, 15), 600), "Pass --task"),
        (_rng.integers(80, 400, 600) * 1000, "Task: regression"),
        (["on request", *_rng.integers(900, 2000, 59)] * 10, "has 'on request' in column 'age'"),
        (_rng.poisson(1.2, 600), "Pass --task"),
        (_rng.choice(["NA", "EU"], 600), "a class or a missing value"),
    ],
)
def test_the_task_follows_the_targets_values(targets, expected):
    pd.DataFrame({"a": _rng.normal(size=600), "age": targets}).to_csv("a.csv", index=False)
    assert expected in run("fit a.csv --target age --hidden 5 -o m.zarr").output


def test_weights_groups_and_explanations():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"a": rng.normal(size=400), "who": np.arange(400) % 40, "w": [0, 2] * 200})
    rows.assign(y=np.exp(rows.a / 2) + 99 * (rows.w == 0)).to_csv("rows.csv", index=False)
    line = "fit rows.csv --target y --weight w --groups who --set loss=gamma -o own.zarr --seed 0"
    assert run(line).exit_code == 0
    assert run("predict own.zarr rows.csv --explain -o out.csv").exit_code == 0
    out = pd.read_csv("out.csv")
    assert list(out) == ["prediction", "contribution_a", "contribution_who", "baseline"]
    assert_close(out.prediction, np.exp(rows.a / 2), 0.1)
    assert_close(out.iloc[:, 1:].sum(axis=1), np.log(out.prediction), 1e-5)
    assert "baseline loss" in run("score own.zarr rows.csv").output


@pytest.mark.parametrize("flag", ["--groups", "--order-by"])
@pytest.mark.parametrize("dropped", ["--drop who --drop b", "--drop b,WHO"])
def test_a_dropped_column_still_decides_the_folds(flag, dropped, folds):
    who = np.arange(400) % 40
    rows = pd.DataFrame({"a": who + np.arange(400) / 400, "who": who, "b": 1.0})
    rows.assign(y=np.sin(rows.a)).to_csv("rows.csv", index=False)
    result = run(f"fit rows.csv --target y {flag} who {dropped} -o own.zarr")
    assert result.exit_code == 0, result.output
    assert list(delm.load("own.zarr").feature_names_in_) == ["a"]
    trained, validated = (set(np.floor(X[:, 0])) for X in folds[0])
    assert validated
    assert trained.isdisjoint(validated)
    assert run("predict own.zarr rows.csv -o out.csv").exit_code == 0


@pytest.mark.parametrize("mark", [";", ",", "|"])
def test_the_one_column_that_a_model_needs_is_not_cut_at_its_punctuation(mark, tmp_path):
    texts = pd.DataFrame({"firm": [f"BP{mark} plc", f"Eni{mark} SpA"] * 30})
    delm.ELMRegressor(0).fit(texts, [1.0, 5.0] * 30).save("firms.zarr")
    (tmp_path / "new.csv").write_text("\n".join(["firm", *texts.firm[:4]]))
    assert run("predict firms.zarr new.csv -o out.csv").exit_code == 0
    assert_close(pd.read_csv("out.csv").prediction, np.array([1.0, 5.0] * 2), 0.05)


def test_a_lone_heading_has_no_row_to_predict(tmp_path):
    delm.ELMRegressor(0).fit(ROWS[["a"]], ROWS.a).save("one.zarr")
    (tmp_path / "new.csv").write_text("a\n")
    assert "holds no rows" in run("predict one.zarr new.csv -o out.csv").output


@pytest.mark.parametrize("ids", ["row_id,label", "label,key"])
def test_labels_whose_ids_have_another_name_do_not_pair_by_position(ids):
    ROWS.assign(id=_rng.permutation(60)).to_csv("rows.csv", index=False)
    labels = pd.DataFrame({"row_id": range(60), "key": range(60), "label": ROWS.firm})
    labels[ids.split(",")].to_csv("labels.csv", index=False)
    assert "looks like ids" in run("convert rows.csv --labels labels.csv -o d.zarr").output
    labels[["label"]].to_csv("labels.csv")  # with pandas' own count of the rows
    assert run("convert rows.csv --labels labels.csv -o d.zarr").exit_code == 0


@pytest.mark.parametrize(("first", "second"), [("csv", "parquet"), ("parquet", "csv")])
def test_boolean_labels_match_between_formats(first, second):
    rows = ROWS.assign(is_up=ROWS.a > 0)
    rows.to_csv("rows.csv", index=False)
    rows.to_parquet("rows.parquet")
    run(f"fit rows.{first} --target is_up --hidden 0 --set keep_moments=true -o m.zarr")
    run(f"fit rows.{second} --update m.zarr")
    model = delm.load("m.zarr")
    assert len(model.classes_) == 2
    assert model.score(rows, "is_up") > 0.9
    assert (
        f"accuracy: {model.score(rows, 'is_up'):.6g}" in run(f"score m.zarr rows.{second}").output
    )
