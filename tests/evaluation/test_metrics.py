import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from helpers import in_zarr, table
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import delm
from delm.cli import commands
from delm.evaluation import metrics as streaming
from delm.maths.histograms import Histogram

X, LABELS, Y = table(3000)
rng = np.random.default_rng(0)
WEIGHTS = rng.uniform(0, 3, len(X))


@pytest.mark.parametrize("n_bins", [2**15, 400])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_a_classifiers_metrics_are_scikit_learns(
    n_classes, n_bins, tmp_path, many_tasks, monkeypatch
):
    monkeypatch.setattr(streaming, "_BINS", n_bins)
    y = np.array(list("abcd"))[(X[:, :n_classes] + rng.normal(size=(len(X), n_classes))).argmax(1)]
    model = delm.ELMClassifier(30, random_state=0).fit(X[:1000], y[:1000])
    found = model.evaluate(in_zarr(tmp_path / "X", X, (700, 6)), y, WEIGHTS)
    predicted, P, weights = model.predict(X), model.predict_proba(X), {"sample_weight": WEIGHTS}
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(y, predicted, **weights))
    assert found["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(y, predicted, **weights)
    )
    assert found["f1_macro"] == pytest.approx(
        metrics.f1_score(y, predicted, average="macro", **weights)
    )
    assert found["log_loss"] == pytest.approx(metrics.log_loss(y, P, **weights))
    kept = slice(1, 2) if n_classes == 2 else slice(None)
    truth, tolerance = (y[:, None] == model.classes_)[:, kept], 1e-9 if n_bins > len(X) else 5e-3
    for name in ("roc_auc", "average_precision"):
        expected = getattr(metrics, f"{name}_score")(truth, P[:, kept], **weights)
        assert found[name] == pytest.approx(expected, abs=tolerance)
    expected = metrics.precision_recall_fscore_support(y, predicted, **weights)
    per_class = pd.DataFrame(found["per_class"]).loc[["precision", "recall", "f1", "support"]]
    np.testing.assert_allclose(per_class, expected)


def test_label_sets_and_regression():
    sets = (X[:, :3] + rng.normal(size=(len(X), 3)) > 0).astype(int)
    model = delm.ELMClassifier(30, random_state=0).fit(X, sets)
    found = model.evaluate(X, sets)
    assert found["f1_macro"] == pytest.approx(
        metrics.f1_score(sets, model.predict(X), average="macro")
    )
    assert found["roc_auc"] == pytest.approx(metrics.roc_auc_score(sets, model.predict_proba(X)))

    model = delm.ELMRegressor(30, random_state=0).fit(X, Y)
    pair, (lower, upper) = (Y, model.predict(X)), model.predict_interval(X)
    assert model.evaluate(X, Y, WEIGHTS) == pytest.approx(
        {
            "r2": metrics.r2_score(*pair, sample_weight=WEIGHTS),
            "rmse": metrics.root_mean_squared_error(*pair, sample_weight=WEIGHTS),
            "mae": metrics.mean_absolute_error(*pair, sample_weight=WEIGHTS),
            "coverage": np.average(((lower <= Y) & (upper >= Y)).mean(axis=1), weights=WEIGHTS),
        }
    )


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=200), st.integers(2, 9), st.randoms())
def test_a_histogram_is_bounded_and_ignores_order(values, size, random):
    found = []
    for _ in range(2):
        random.shuffle(values)
        found.append(total := Histogram(size))
        for part in np.array_split(values, random.randint(1, 5)):
            (own := Histogram(size)).add(part, np.ones((len(part), 1)))
            total.merge(own)
    (edges, counts), other = (each.bins() for each in found)
    assert len(edges) <= size
    np.testing.assert_array_equal(edges, other[0])
    np.testing.assert_array_equal(
        counts[:, 0], np.bincount(np.searchsorted(edges, values, "right") - 1)
    )


def test_a_class_that_is_never_predicted_is_named_and_the_baseline_shows_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    y = np.where(rng.random(len(X)) < 0.01, "fraud", "fine")
    model = delm.ELMClassifier(20, random_state=0).fit(X, y)
    with pytest.warns(UserWarning, match=r"never predicts \['fraud'\].*class_weight"):
        model.score(X, y)
    model.save("model"), delm.write_dataset("rows", X, y)
    result = CliRunner().invoke(commands, "score model rows --json --report page.html")
    found = json.loads(result.stdout)
    assert found["accuracy"] == found["baseline"]["accuracy"] == np.mean(y == "fine")
    assert found["per_class"]["fraud"]["recall"] == 0
    assert all(
        part in (tmp_path / "page.html").read_text() for part in ("ROC", "Columns", "class_weight")
    )


def test_importance_is_by_the_users_columns():
    frame = pd.DataFrame(
        {
            "row_id": np.arange(len(X)),
            "shop": rng.choice([f"shop {i}" for i in range(40)], len(X)),
            "when": pd.Timestamp("2030") + pd.to_timedelta(rng.integers(0, 9000, len(X)), "h"),
            "size": X[:, 0],
            "noise": X[:, 1],
        }
    )
    parts = {
        "shop": frame.shop.str[5:].astype(int) / 12,
        "when": frame.when.dt.hour / 3,
        "size": 3 * X[:, 0],
    }
    y = sum(parts.values())
    with pytest.warns(UserWarning, match="row_id"):
        model = delm.ELMRegressor(300, random_state=0).fit(frame, y)
    found = model.feature_importance(frame[frame.columns[::-1]], y)
    assert list(found.index) == list(frame.columns)
    # Shuffling one term of a sum adds twice its variance to the squared error.
    expected = [0, *(2 * np.var(part) for part in parts.values()), 0]
    np.testing.assert_allclose(found, expected, rtol=0.15, atol=0.05)
    classifier = delm.ELMClassifier(50, random_state=0).fit(X, X[:, 2] > 0)
    assert classifier.feature_importance(X, X[:, 2] > 0).idxmax() == 2


def test_importance_follows_a_quantile_models_own_loss():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(size=(4000, 2)), columns=["spread", "level"])
    y = 4 * X.spread**2 * rng.normal(size=4000) + 0.7 * X.level
    model = delm.ELMRegressor(30, loss="quantile", quantile=0.9, random_state=0).fit(X, y)
    found = model.feature_importance(X, y)
    assert found["spread"] > 3 * abs(found["level"])


def test_the_score_command_takes_the_exposure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"a": rng.normal(size=1000), "w": rng.choice([0.05, 1.0], 1000)})
    rows["y"] = rng.poisson(rows.w * np.exp(rows.a / 2)) / rows.w
    rows.to_csv("rows.csv", sep=";", decimal=",", index=False)
    line = "fit rows.csv --target y --weight w --task regression --set loss=poisson -o m.zarr"
    assert CliRunner().invoke(commands, line).exit_code == 0
    expected = delm.load("m.zarr").evaluate(rows[["a"]], rows.y, rows.w)["loss"]
    result = CliRunner().invoke(commands, "score m.zarr rows.csv --weight w --json")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["loss"] == pytest.approx(expected, rel=1e-3)
