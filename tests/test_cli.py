import json
import re
import subprocess
import sys

import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from helpers import table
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


def test_a_classifier_from_fit_to_features(cluster):
    run(
        "fit labels.zarr -o model.zarr --model mlmo-elm --hidden 5,9 --seed 1 --set max_iter=2,1 "
        f"--set early_stopping=false --set alpha=1e-2 --scheduler {cluster.scheduler_address}"
    )
    model = delm.load("model.zarr")
    assert (model.max_iter, model.early_stopping, model.alpha_) == ((2, 1), False, 0.01)
    accuracy = model.score(*delm.open_dataset("labels.zarr"))
    assert json.loads(run("score model.zarr labels.zarr --json").stdout) == {"accuracy": accuracy}
    run("predict model.zarr bare.zarr -o predictions.zarr")
    assert zarr.open_array("predictions.zarr")[:].tolist() == model.predict(X).tolist()
    run("transform model.zarr bare.zarr -o features.zarr --layer 0 --threads 1 --memory-limit 1GB")
    np.testing.assert_array_equal(zarr.open_array("features.zarr")[:], model.transform(X, layer=0))

    assert "network: 6-5-9-3" in run("info model.zarr").stdout
    assert json.loads(run("info features.zarr --json").stdout)["shape"] == [600, 5]
    assert json.loads(run("info labels.zarr --json").stdout)["arrays"]["y"]["dtype"] == "text"


def test_a_regressor_reports_r2_and_rmse():
    assert "Task: regression" in run("fit values.zarr -o model.zarr --hidden 30").stderr
    predictions = delm.load("model.zarr").predict(X)
    assert json.loads(run("score model.zarr values.zarr --json").stdout) == pytest.approx(
        {"r2": r2_score(Y, predictions), "rmse": root_mean_squared_error(Y, predictions)}
    )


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


def test_demo():
    output = subprocess.check_output([sys.executable, "-m", "delm", "demo"], text=True)
    accuracies = [float(figure) for figure in re.findall(r"test accuracy ([\d.]+)%", output)]
    assert len(accuracies) == 2
    assert min(accuracies) > 95
