"""The pictures show the model's own numbers, and the report keeps users' text as text."""

import dask.array as da
import numpy as np
import pytest
from click.testing import CliRunner
from helpers import assert_close, table
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix

import delm
from delm import plotting
from delm.cli import commands

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, LABELS, Y = table()


@pytest.fixture
def ax():
    return Figure().subplots()


def test_training_curves(ax):
    model = delm.MLMOELMClassifier((4, 5), max_iter=3, distance_weight=0.1).fit(X, LABELS)
    drawn = {
        line.get_label(): list(line.get_ydata())
        for line in plotting.training_curves(model, layer=0, ax=ax).lines
    }
    assert drawn == {
        name: model.history_[0][name] for name in ("objective", "label", "distance", "penalty")
    }


@pytest.mark.parametrize("name", ["alpha_curve", "width_curve"])
def test_tuning_curves(ax, name):
    model = delm.ELMRegressor("auto", max_hidden=50).fit(X, Y)
    curve = getattr(plotting, name)(model, ax=ax).lines[0]
    np.testing.assert_array_equal(curve.get_data(), list(getattr(model, f"{name}_").values()))
    with pytest.raises(ValueError, match=f"no {name}_"):
        getattr(plotting, name)(delm.ELMRegressor(5, alpha=1).fit(X, Y), ax=ax)


def test_image_grids(ax):
    filters = delm.LRFFeatures(4, 2).fit(X.reshape(-1, 2, 3))
    sheet, last = (
        plotting.weights(filters, ax=ax).images[0].get_array(),
        filters.components_[3, :, :, 0],
    )
    assert_close(sheet[3:, 3:].data, 0.5 + last / np.abs(last).max() / 2)
    lossless = delm.ELMAutoencoder(6).fit(X)
    sheet = (
        plotting.reconstructions(lossless, da.from_array(X), image_shape=(2, 3), ax=ax)
        .images[1]
        .get_array()
    )
    np.testing.assert_allclose(sheet[:2].data, sheet[3:].data, atol=1e-6)


def test_streaming_displays(ax, many_tasks):
    model = delm.ELMClassifier(9).fit(X, LABELS)
    drawn = (
        plotting.confusion_matrix(model, da.from_array(X, 70), LABELS, ax=ax).images[0].get_array()
    )
    np.testing.assert_array_equal(drawn, confusion_matrix(LABELS, model.predict(X)))
    model = delm.ELMRegressor(9).fit(X, Y)
    points = (
        plotting.predicted_against_actual(model, X, Y, target=1, ax=ax).collections[0].get_offsets()
    )
    assert_close(
        np.sort(points.data, axis=0), np.sort(np.c_[Y[:, 1], model.predict(X)[:, 1]], axis=0)
    )


def test_the_report_keeps_markup_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    delm.write_dataset("data", X, np.array(["<script>alert(1)</script>", r"$\bad$", "a&b"])[LABELS])
    delm.ELMClassifier(9).fit(*delm.open_dataset("data")).save("model")
    assert CliRunner().invoke(commands, "score model data --report r.html").exit_code == 0
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert page.count('src="data:image/png') == page.count("src=") == 5
    assert "--overwrite" in CliRunner().invoke(commands, "score model data --report r.html").stderr


@pytest.mark.parametrize(
    ("plot", "model", "message"),
    [
        ("confusion_matrix", delm.ELMRegressor(3), "for classifiers"),
        ("predicted_against_actual", delm.ELMClassifier(3), "for regressors"),
    ],
)
def test_a_plot_names_the_kind_of_model_that_it_needs(plot, model, message):
    X, y = np.arange(40.0)[:, None], np.arange(40) % 2
    with pytest.raises(ValueError, match=message):
        getattr(delm.plotting, plot)(model.fit(X, y), X, y)
