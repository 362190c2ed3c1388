import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner
from helpers import table
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import r2_score, root_mean_squared_error

import delm
from delm.cli import commands

X, LABELS, Y = table()


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    delm.write_dataset("labels.zarr", X, np.array(["a", "b", "c"])[LABELS])
    delm.write_dataset("values.zarr", X, Y)
    delm.write_dataset("bare.zarr", X)


def run(line, exit_code=0):
    result = CliRunner().invoke(commands, line, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def test_a_classifier_from_fit_to_features(connection):
    run(
        "fit labels.zarr -o model.zarr --model mlmo-elm --hidden 5,9 --seed 1 --set max_iter=2,1 "
        f"--set early_stopping=false --set alpha=1e-2 {connection}"
    )
    model = delm.load("model.zarr")
    assert (model.max_iter, model.early_stopping, model.alpha_) == ((2, 1), False, 0.01)
    accuracy = model.score(*delm.open_dataset("labels.zarr"))
    assert json.loads(run("score model.zarr labels.zarr --json").stdout)["accuracy"] == accuracy
    run("predict model.zarr bare.zarr -o predictions.zarr")
    assert zarr.open_array("predictions.zarr")[:].tolist() == model.predict(X).tolist()
    run("transform model.zarr bare.zarr -o features.zarr --layer 0 --threads 1 --memory-limit 1GB")
    np.testing.assert_array_equal(zarr.open_array("features.zarr")[:], model.transform(X, layer=0))

    assert "network: 6-5-9-3" in run("info model.zarr").stdout
    assert json.loads(run("info features.zarr --json").stdout)["shape"] == [600, 5]
    assert json.loads(run("info labels.zarr --json").stdout)["arrays"]["y"]["dtype"] == "text"


def test_a_setting_may_be_a_list_of_lists():
    delm.write_dataset("images.zarr", X.reshape(-1, 2, 3), LABELS)
    line = "fit images.zarr -o m.zarr --model feedback-alignment --set max_iter=1 --set "
    assert "such as [[32,3]" in run(line + "convolutions=[[2,3]", 2).output
    run(line + "convolutions=[[2,3],[4,1]]")
    assert delm.load("m.zarr").convolutions == [[2, 3], [4, 1]]


def test_a_regressor_reports_r2_and_rmse():
    assert "Task: regression" in run("fit values.zarr -o model.zarr --hidden 30").stderr
    predictions = delm.load("model.zarr").predict(X)
    found = json.loads(run("score model.zarr values.zarr --json").stdout)
    assert found["r2"] == pytest.approx(r2_score(Y, predictions))
    assert found["rmse"] == pytest.approx(root_mean_squared_error(Y, predictions))
    assert found["baseline"]["rmse"] == pytest.approx(Y.std(axis=0).mean())


@pytest.mark.parametrize(
    ("y", "flags", "expected"),
    [
        (LABELS, "", delm.ELMClassifier),
        (LABELS, "--task regression", delm.ELMRegressor),
        (Y[:, 1].astype(int), "", delm.ELMRegressor),
        (None, "--model random-features", delm.RandomFeatures),
        (LABELS, "--model ml-elm", delm.MLELMClassifier),
        (Y, "--model h-elm --hidden 5,9", delm.HELMRegressor),
        (None, "--model elm-ae --set whiten=true", delm.ELMAutoencoder),
        (None, "--model sparse-elm-ae", delm.SparseELMAutoencoder),
        (None, "--model stacked-elm-ae", delm.StackedELMAutoencoder),
        (None, "--model mo-elmae", delm.MOELMAutoencoder),
    ],
)
def test_the_estimator_follows_the_targets(y, flags, expected):
    delm.write_dataset("data.zarr", X, y)
    run(f"fit data.zarr -o model.zarr --hidden 5 {flags}")
    assert type(delm.load("model.zarr")) is expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit missing.zarr -o new.zarr", "missing.zarr does not exist"),
        ("fit bare.zarr -o new.zarr", "has no targets"),
        ("fit labels.zarr -o new.zarr --target z", "no array 'z'"),
        ("fit labels.zarr -o model.zarr", "--overwrite"),
        ("fit labels.zarr -o labels.zarr --overwrite", "is a delm dataset"),
        ("fit labels.zarr -o new.zarr --set colour=red", "Invalid parameter 'colour'"),
        ("fit labels.zarr -o new.zarr --set alpha=-1", "'alpha' parameter"),
        ("fit labels.zarr -o new.zarr --task regression", "use a classifier"),
        ("fit labels.zarr -o new.zarr --hidden 2000 --memory-limit 1MB", "is available"),
        ("score labels.zarr model.zarr", "not a delm model"),
        ("score model.zarr labels.zarr", "only extracts features"),
        ("transform model.zarr model.zarr -o new.zarr", "is a model, not a dataset"),
        ("transform model.zarr bare.zarr -o new.csv", "End it in .zarr"),
    ],
)
def test_errors_are_one_line(line, message):
    delm.RandomFeatures(3).fit(X).save("model.zarr")
    last = run(line, exit_code=1).stderr.splitlines()[-1]
    assert last.startswith("Error: ")
    assert message in last


def test_progress_is_shown_on_request_and_otherwise_kept_out_of_logs():
    assert "rows/s" not in run("fit labels.zarr -o model.zarr --hidden 5").stderr
    shown = run("fit labels.zarr -o model.zarr --hidden 5 --overwrite --set verbose=true").stderr
    assert re.search(r"Fitting the readout: 100%.* rows/s", shown)


def test_help_does_not_import_the_numeric_stack():
    code = "import sys, delm.cli; assert 'numpy' not in sys.modules; delm.cli.main()"
    assert "Example" in subprocess.check_output(
        [sys.executable, "-c", code, "fit", "-h"], text=True
    )


@pytest.mark.slow
def test_demo():
    output = subprocess.check_output([sys.executable, "-m", "delm", "demo"], text=True)
    accuracies = [float(figure) for figure in re.findall(r"test accuracy ([\d.]+)%", output)]
    assert len(accuracies) == 3
    assert min(accuracies) > 95


@pytest.fixture
def frame():
    frame = pd.DataFrame(X).add_prefix("c").assign(kind=np.array(["=1+1", "-1", "-x"])[LABELS])
    frame.insert(0, "ID", [f"{i:04}" for i in range(600)])
    frame.to_csv("train.csv", index=False)
    return frame


def test_from_a_csv_to_predictions(frame):
    log = run("fit train.csv --target KIND --drop c5 -o model.zarr --hidden 50 --seed 0").stderr
    assert "Task: classification" in log
    assert "'ID', which is text that never repeats" in log
    expected = delm.load("model.zarr").predict(frame)
    assert json.loads(run("score model.zarr train.csv --json").stdout)["accuracy"] == np.mean(
        expected == frame["kind"]
    )

    frame.drop(columns="kind").assign(c5="n/a?").iloc[:, ::-1].to_csv(
        "new.csv", sep=";", decimal=",", index=False
    )
    run("predict model.zarr new.csv -o out.csv --keep id")
    written = pd.read_csv("out.csv", dtype=str)
    assert written["ID"].tolist() == frame["ID"].tolist()
    assert written["prediction"].tolist() == [p if p == "-1" else f"'{p}" for p in expected]
    run("predict model.zarr new.csv -o out.csv --raw --overwrite")
    assert pd.read_csv("out.csv", dtype=str)["prediction"].tolist() == expected.tolist()
    run("predict model.zarr new.csv -o out.parquet --proba")
    np.testing.assert_allclose(pd.read_parquet("out.parquet").iloc[:, 1:].sum(axis=1), 1)
    assert "--overwrite" in run("predict model.zarr new.csv -o out.csv", 1).stderr
    assert "also an input" in run("predict model.zarr new.csv -o new.csv --overwrite", 2).stderr


def test_a_file_without_a_header_may_lack_its_target(frame):
    frame[["kind", "c0", "c1"]].to_csv("train.csv", header=False, index=False)
    frame[["c0", "c1"]].to_csv("new.csv", header=False, index=False)
    run("fit train.csv --target 0 -o model.zarr --hidden 20")
    for name in ("train", "new"):
        run(f"predict model.zarr {name}.csv -o {name}.tsv")
    assert Path("train.tsv").read_text() == Path("new.tsv").read_text()


def test_labels_that_were_never_seen_are_named(frame):
    run("convert train.csv -o train.zarr")
    run("fit train.zarr --target kind -o model.zarr --hidden 9")
    run("score model.zarr train.zarr")
    frame.assign(kind=frame["kind"] + ".").to_csv("test.csv", index=False)
    assert "'-x.'" in run("score model.zarr test.csv").stderr


def test_updating_and_merging(frame):
    for i in range(3):
        frame[i::3].to_csv(f"{i}.csv", index=False)
    run("fit 0.csv --target kind -o a.zarr --hidden 20 --set keep_moments=true --set alpha=1")
    run("fit 1.csv --update a.zarr")
    run("fit 2.csv --layers-from a.zarr -o b.zarr")
    run("merge a.zarr b.zarr -o both.zarr")
    model = delm.load("both.zarr")
    ridge = RidgeClassifier(1).fit(model.transform(frame), frame["kind"])
    np.testing.assert_allclose(model.output_weights_, ridge.coef_)


@pytest.mark.parametrize("name", commands.commands)
def test_help_has_an_example(name):
    assert f"Example: delm {name}" in run(f"{name} --help").stdout


@pytest.mark.slow
def test_real_tables_with_defaults(real_data):
    housing, adult = real_data("california_housing"), real_data("adult")
    run(
        f"convert {housing}/housing.csv -o train.zarr --test-output test.zarr "
        "--target median_house_value"
    )
    run("fit train.zarr -o housing.zarr --seed 0")
    assert json.loads(run("score housing.zarr test.zarr --json").stdout)["r2"] >= 0.75
    Path("test.csv").write_text((adult / "adult.test").read_text().replace("K.", "K"))
    run(f"fit {adult}/adult.data --target target -o adult.zarr --seed 0")
    assert json.loads(run("score adult.zarr test.csv --json").stdout)["accuracy"] >= 0.85


def predictions(line):
    result = run(f"predict model {line} -o out.csv --overwrite")
    return pd.read_csv("out.csv", dtype=str), result.stderr


def test_a_model_remembers_how_its_file_was_spelt():
    days = pd.date_range("2024-01-01", periods=len(X))
    frame = pd.DataFrame(
        {"400": X[:, 0], "day": days.strftime("%d/%m/%Y"), "t": X[:, 0] + days.month}
    )
    frame.to_csv("a.csv", index=False)
    run("fit a.csv --target t --na=-999 -o model --hidden 20")
    Path("open.csv").write_text("400,day\n-999,01/02/2024\n")
    Path("plain.csv").write_text("400,day\nNA,2024-02-01\n")
    found, message = predictions("open.csv")
    assert found.equals(predictions("plain.csv")[0])
    assert "--date-order day-first" in message


def test_numerals_can_be_names_and_labels():
    frame = pd.DataFrame(X[:, :2], columns=["400", "402"])
    frame.assign(grade=np.array(["1", "2", "3+"])[LABELS]).to_csv("a.csv", index=False)
    run("fit a.csv --target grade --text grade -o model --hidden 20")
    assert json.loads(run("score model a.csv --json").stdout)["accuracy"] > 0.4
    frame.to_csv("new.csv", index=False)
    assert len(predictions("new.csv")[0]) == len(X)
    Path("gap.csv").write_text("400,402\n1,2\n,\n3,4\n")
    assert len(predictions("gap.csv")[0]) == 3


def test_rows_without_a_target_are_predicted():
    run("fit values.zarr -o model --hidden 5")
    np.savez("new.npz", X=X, y=np.where(X[:, :2] > 0, Y, np.nan))
    assert len(predictions("new.npz")[0]) == len(X)


def test_long_ids_are_kept_whole():
    ids = pd.array([2**60 + i for i in range(len(X) - 1)] + [None], "Int64")
    frame = pd.DataFrame({"id": ids, "a": X[:, 0], "t": Y[:, 0]})
    frame.to_parquet("a.parquet")
    frame.rename(columns={"id": "ID"}).to_parquet("b.parquet")
    frame.to_csv("a.csv", index=False)
    run("convert a.csv -o converted")
    run("fit a.csv --target t -o model --hidden 5")
    for inputs in ("a.parquet b.parquet", "converted"):
        assert predictions(f"{inputs} --keep id")[0]["id"][1] == str(2**60 + 1)


def test_what_is_not_a_target_is_not_taken_for_one():
    pd.DataFrame(X[:, :3], columns=list("xyz")).to_csv("points.csv", index=False)
    run("fit points.csv --model elm-ae --hidden 2 -o encoder")
    assert delm.load("encoder").n_features_in_ == 3
    np.save("X.npy", X)
    pd.Series(LABELS, name="label").to_csv("y.csv")
    run("convert X.npy --labels y.csv -o joined")
    np.testing.assert_array_equal(delm.open_dataset("joined")[1], LABELS)
    assert "names no column" in run("fit labels.zarr --drop 0 -o model", 1).stderr


@pytest.mark.slow
def test_the_log_of_a_fit_on_workers_holds_none_of_dasks_chatter(tmp_path):
    X = np.random.default_rng(0).normal(size=(300, 3))
    delm.write_dataset(tmp_path / "rows", X, X[:, 0])
    line = "-m delm fit rows -o model --hidden 20 --workers 2 --log-level info"
    log = subprocess.run(
        [sys.executable, *line.split()], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stderr
    assert "INFO Fitting the readout" in log
    assert "Register worker" not in log
