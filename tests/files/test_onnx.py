import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from helpers import table

import delm
from delm.cli import commands

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X, LABELS, Y = table(400)
IMAGES = np.random.default_rng(0).random((400, 6, 7, 3), np.float32)
TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64}


def served(model, rows, path):
    model.to_onnx(path, overwrite=True)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)

    def fed(spec):
        if not isinstance(rows, pd.DataFrame):
            return rows.astype(TYPES[spec.type])
        column = rows[spec.name]
        if spec.type in TYPES:
            return column.to_numpy(float, na_value=np.nan)[:, None]
        return np.array([[str(value)] for value in column], object)

    return session.run(None, {spec.name: fed(spec) for spec in session.get_inputs()})


def assert_agrees(model, rows, path, tolerance=1e-4):
    first, *others = served(model, rows, path)
    expected = model.predict(rows) if hasattr(model, "predict") else model.transform(rows)
    assert first.shape == expected.shape
    if hasattr(model, "classes_"):
        assert np.mean(first == expected) > 0.995
    else:
        np.testing.assert_allclose(first, expected, atol=tolerance * np.abs(expected).max())
    assert bool(others) == hasattr(model, "predict_proba")
    for chances in others:
        np.testing.assert_allclose(chances, model.predict_proba(rows), atol=10 * tolerance)


@pytest.mark.parametrize(
    ("model", "rows", "y"),
    [
        *(
            (delm.ELMClassifier(30, activation=g), X, LABELS)
            for g in ("relu", "sigmoid", "sine", "rbf")
        ),
        (delm.ELMClassifier(30, normalize_rows=True, whiten=True), X.astype("f4"), X[:, 0] > 0),
        (delm.ELMClassifier(30), X, (X[:, :3] > 0).astype(int)),
        (delm.ELMRegressor(30, missing="impute"), np.where(X > 2, np.nan, X**3), Y),
        (
            delm.ELMRegressor(30, loss="poisson"),
            pd.DataFrame(X, columns=list("abcdef")),
            np.exp(X[:, 0]),
        ),
        (delm.MLELMClassifier((5, 30)), X, LABELS),
        (delm.HELMRegressor((5, 30)), X, Y[:, 0]),
        (delm.MLMOELMClassifier((5, 9), max_iter=1, activation="rbf"), X, LABELS),
        (delm.FeedbackAlignmentRegressor(9, max_iter=2), X, Y),
        (delm.FeedbackAlignmentClassifier(9, convolutions=[(3, 3)], max_iter=1), IMAGES, LABELS),
        (delm.ConceptorClassifier(12), X, LABELS),
        (delm.ConceptorClassifier(12), X, X[:, 0] > 0),
        (delm.StackedELMAutoencoder((5, 4)), X, None),
        (delm.LRFELMClassifier((4, 5), 3, n_hidden=20), IMAGES, LABELS),
        (
            delm.LRFFeatures(4, (3, 2), 3, pooling="max", activation="tanh", pool_padding=1),
            IMAGES,
            None,
        ),
        (
            delm.LRFFeatures(4, 3, 3, pooling="mean", pool_padding=1),
            IMAGES.transpose(0, 3, 1, 2),
            None,
        ),
    ],
    ids=lambda value: type(value).__name__ if hasattr(value, "fit") else "",
)
def test_the_runtime_agrees(model, rows, y, tmp_path):
    assert_agrees(model.set_params(random_state=0).fit(rows, y), rows, tmp_path / "m.onnx", 1e-3)


def test_a_table_with_gaps_dates_and_unseen_categories(tmp_path):
    rng, n = np.random.default_rng(0), 1500
    moments = pd.Timestamp("2023") + pd.to_timedelta(rng.integers(0, 10**8, n), "s")
    frame = pd.DataFrame(
        {
            "size": rng.lognormal(0, 3, n) * rng.choice([-1, 0, 1], n),
            "is new": rng.random(n) < 0.5,
            "colour": rng.choice([" red", "dark blue ", "True"], n),
            "postcode": pd.Categorical(rng.integers(100, 160, n)),
            "prediction": moments.normalize(),
            "moment": moments.tz_localize("UTC").tz_convert("America/New_York"),
        }
    )
    y = frame.postcode.astype(int) % 7 + frame.moment.dt.hour + (frame.colour == " red")
    frame = frame.mask(rng.random(frame.shape) < 0.05 * (frame.columns != "is new"))
    model = delm.ELMRegressor(200, random_state=0).fit(frame[:1000], y[:1000])
    new = frame.assign(
        postcode=frame.postcode.astype(float).replace(101, 999),
        colour=frame.colour.replace("True", "green"),
    )
    assert_agrees(model, new, tmp_path / "m.onnx", 1e-7)
    assert_agrees(model, new[:1].assign(colour=""), tmp_path / "m.onnx", 1e-7)


def test_the_command_and_what_it_refuses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    delm.ELMClassifier(9).fit(X, LABELS).save("elm")
    delm.conceptors.Reservoir(5).fit(X.reshape(-1, 3, 2)).save("reservoir")
    assert CliRunner().invoke(commands, "export elm -o m.onnx").exit_code == 0
    assert "--overwrite" in CliRunner().invoke(commands, "export elm -o m.onnx").output
    assert (
        "Reservoir begins with a reservoir"
        in CliRunner().invoke(commands, "export reservoir -o r.onnx").output
    )
    assert not (tmp_path / "r.onnx").exists()
