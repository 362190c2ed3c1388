"""Every device gives NumPy's model, and only NumPy comes out.

array-api-strict's pretend device refuses any mix with arrays elsewhere, so it finds stray
transfers without a GPU.
"""

import itertools
import pickle
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
from click.testing import CliRunner
from helpers import assert_close, excess, table
from sklearn.base import clone
from sklearn.datasets import load_digits

import delm
from delm.cli import commands
from delm.conceptors import ConceptorClassifier, Reservoir
from delm.maths import symmetric
from delm.maths.devices import HOST, Device
from delm.maths.symmetric import Symmetric
from delm.methods.moelm.objective import LayerObjective
from delm.training import steps

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "error:An output .* was resized"
)

X, LABELS, Y = table(2500)
WEIGHTS = np.random.default_rng(0).uniform(0, 2, len(X))
IMAGES, DIGITS = load_digits().images[:500], load_digits().target[:500]
COLOURED = np.stack([IMAGES, IMAGES[:, ::-1], IMAGES**2], axis=1)
ROWS = {
    "targets": (X, Y, WEIGHTS),
    "labels": (X, LABELS),
    "label sets": (X, X[:, :3] > 0),
    "few": (X[:50], Y[:50]),
    "images": (IMAGES, DIGITS, WEIGHTS[:500]),
    "coloured": (COLOURED, DIGITS),
    "sequences": (IMAGES, DIGITS),
}
CLOSED_FORM = [
    *(
        ("targets", delm.ELMRegressor(60, activation=name))
        for name in ("relu", "sigmoid", "tanh", "sine", "rbf", "identity")
    ),
    ("labels", delm.ELMClassifier(60, class_weight="balanced")),
    ("labels", delm.ELMClassifier("auto", max_hidden=60)),
    ("label sets", delm.ELMClassifier(60)),
    ("few", delm.ELMRegressor(80)),
    ("targets", delm.ELMRegressor(40, alpha=0)),
    ("targets", delm.ELMRegressor(40, solver="cg", tol=1e-12)),
    ("targets", delm.ELMRegressor(40, solver="cg", tol=1e-12, activation="rbf")),
    ("targets", delm.ELMRegressor(40, loss="huber", alpha=1.0)),
    ("targets", delm.ELMRegressor(20, l1_ratio=0.5, alpha=1.0)),
    ("targets", delm.MLELMRegressor((6, 40))),
    ("labels", delm.HELMClassifier((10, 40))),
    ("labels", ConceptorClassifier(20)),
    ("targets", delm.RandomFeatures(20)),
    ("targets", delm.StackedELMAutoencoder((20, 4))),
    ("images", delm.ELMClassifier(60, normalize_rows=True, whiten=True, augment={"shift": 1})),
    ("images", delm.LRFELMClassifier(4, 3, n_hidden=50)),
    ("images", delm.LRFAutoencoder(4, 3, pooling="mean")),
    ("coloured", delm.LRFELMClassifier((4, 5), 3, pooling="max", pool_padding=1)),
    ("coloured", delm.LRFELMClassifier(8, 3, weights="patches", activation="relu")),
    ("sequences", delm.ELMClassifier(30, features=Reservoir(10, output="mean"))),
]
ITERATIVE = [
    *(
        ("targets", delm.MLMOELMRegressor((8, 8), start="random", activation=name, max_iter=1))
        for name in ("relu", "sigmoid", "tanh", "sine", "rbf")
    ),
    ("targets", delm.MLMOELMRegressor((8, 8), max_iter=1, dtype="float64")),
    ("labels", delm.MOELMAutoencoder(8, start="minibatch", distance_weight=0.1, max_iter=1)),
    ("labels", delm.MLMOELMClassifier(8, distance_weight=0.1, reconstruction_weight=1, max_iter=1)),
    ("labels", delm.MOELMAutoencoder(8, label_weight=0, distance_weight=0, max_iter=1)),
    ("labels", delm.FeedbackAlignmentClassifier((8, 8), max_iter=2)),
    *(
        (
            "coloured",
            delm.FeedbackAlignmentClassifier(
                8, convolutions=((4, 3), (5, 3)), feedback=rule, max_iter=1, dtype="float64"
            ),
        )
        for rule in ("plain", "direct", "sign")
    ),
    ("label sets", delm.FeedbackAlignmentClassifier(8, feedback="backprop", max_iter=2)),
    ("targets", delm.FeedbackAlignmentRegressor((8, 8), feedback="direct", max_iter=2)),
]


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed")


@pytest.fixture(params=["strict", "cpu", "cuda"])
def device(request):
    if request.param == "strict":
        strict = pytest.importorskip("array_api_strict")
        return Device("array_api_strict", strict.Device("device1"))
    torch = request.getfixturevalue("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    with delm.config(device=request.param):
        return delm.engine.executors.chosen_device()


@pytest.fixture
def uploads(device, monkeypatch):
    """The shape of each array that is copied to the device."""
    shapes, upload = [], type(device)._from_host
    monkeypatch.setattr(
        type(device), "_from_host", lambda self, a: shapes.append(a.shape) or upload(self, a)
    )
    return shapes


def outputs(model, rows):
    method = next(filter(None, (getattr(model, m, None) for m in METHODS)))
    return method(rows)


METHODS = ("predict_proba", "decision_function", "predict", "transform")


@pytest.mark.parametrize(("rows", "model"), CLOSED_FORM + ITERATIVE, ids=lambda v: str(v)[:70])
def test_it_gives_numpys_model(device, uploads, rows, model):
    """In float64, a few steps of an iterative method have not yet amplified the rounding."""
    model, rows = clone(model).set_params(random_state=0), ROWS[rows]
    expected = outputs(clone(model).fit(*rows), rows[0])
    with delm.config(device=device):
        model.fit(*rows)
        uploads.clear()
        on_device = outputs(model, rows[0])
    assert uploads
    assert type(on_device) is np.ndarray
    assert_close(on_device, expected, 1e-5)
    assert_close(outputs(model, rows[0]), on_device, 1e-9)
    assert not any(name in pickle.dumps(model) for name in (b"torch", b"array_api"))


@pytest.mark.parametrize(
    "model",
    [
        delm.MLMOELMRegressor((20, 20), activation="tanh", max_iter=8),
        delm.FeedbackAlignmentRegressor(30, max_iter=8),
    ],
)
def test_float32_training_is_as_good(device, model):
    model, rows = clone(model).set_params(random_state=0), X.astype("f4")
    expected = clone(model).fit(rows[:2000], Y[:2000]).score(rows[2000:], Y[2000:])
    with delm.config(device=device):
        found = model.fit(rows[:2000], Y[:2000]).score(rows[2000:], Y[2000:])
    assert found == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("dtype", ["u1", "?", "u2", "i4", "u8", "f2", ">f4", "g"])
def test_any_input_type(device, dtype):
    rows = IMAGES.reshape(500, -1).astype(dtype)[::-1]
    rows.flags.writeable = False
    model = delm.ELMClassifier(30, alpha=1.0, random_state=0)
    expected = model.fit(rows, DIGITS[::-1]).decision_function(rows)
    with delm.config(device=device):
        assert_close(model.fit(rows, DIGITS[::-1]).decision_function(rows), expected, 1e-4)


def test_lanes_segments_and_lazy_rows(device, many_tasks):
    model, lazy = delm.ELMRegressor(60, random_state=0), da.from_array(X, (300, 6))
    expected = model.fit(X, Y).predict(X)
    with delm.config(device=device):
        predictions = model.fit(lazy, Y).predict(lazy)
    assert_close(predictions.compute(), expected)


@pytest.mark.slow
def test_on_a_cluster(device, client):
    for model in (
        delm.ELMRegressor(60),
        delm.MLMOELMRegressor((8, 8), max_iter=1, dtype="float64"),
    ):
        expected = model.set_params(random_state=0).fit(X, Y).predict(X)
        with delm.config(device=device):
            found = model.fit(X, Y).predict(da.from_array(X, (1000, 6))).compute()
        assert_close(found, expected, 1e-5)


def test_updates_and_cross_validation(device, tmp_path):
    def work():
        model = delm.ELMRegressor(30, keep_moments=True, random_state=0).fit(X[:1500], Y[:1500])
        model.partial_fit(X[1500:], Y[1500:]).partial_fit(X[:9], Y[:9]).forget(X[:500], Y[:500])
        model.save(tmp_path / "m.zarr", overwrite=True)
        scores = *model.kfold_scores(X, Y), model.loo_score(X, Y)
        assert b"torch" not in pickle.dumps(model)
        return delm.load(tmp_path / "m.zarr").predict(X), scores

    expected = work()
    with delm.config(device=device):
        for found, wanted in zip(work(), expected, strict=True):
            assert_close(found, wanted)


def test_a_checkpoint_resumes_bit_for_bit(device, tmp_path, monkeypatch):
    model, evaluate = (
        delm.MLMOELMRegressor(8, start="random", max_iter=2, random_state=0),
        LayerObjective.evaluate,
    )
    calls = itertools.count()

    def interrupted(*arguments, **options):
        if next(calls) == 16:
            raise KeyboardInterrupt
        return evaluate(*arguments, **options)

    with delm.config(device=device):
        expected = model.fit(X, Y).predict(X)
        with monkeypatch.context() as patch:
            patch.setattr(LayerObjective, "evaluate", interrupted)
            with pytest.raises(KeyboardInterrupt):
                model.set_params(checkpoint=tmp_path / "progress").fit(X, Y)
        assert (tmp_path / "progress/progress-0.npz").exists()
        np.testing.assert_array_equal(model.fit(X, Y).predict(X), expected)


def test_rows_and_weights_stay_on_the_device(device, uploads):
    def n_uploads(n_rounds):
        uploads.clear()
        with delm.config(device=device):
            delm.MLMOELMRegressor(9, max_iter=n_rounds, early_stopping=False, alpha=1.0).fit(X, Y)
        return [sum(map(test, uploads)) for test in (lambda s: s[0] > 100, (7, 9).__eq__)]

    assert n_uploads(1) == n_uploads(3)


def test_small_networks_take_their_steps_in_the_compiled_kernel(device, monkeypatch):
    monkeypatch.delattr(steps, "take_steps")
    with delm.config(device=device):
        model = delm.MLMOELMRegressor(random_state=0).fit(X[:2000], Y[:2000])
    expected = clone(model).fit(X[:2000], Y[:2000]).score(X[2000:], Y[2000:])
    assert model.score(X[2000:], Y[2000:]) == pytest.approx(expected, abs=0.01)


def test_the_factor_in_tiles(device, monkeypatch):
    monkeypatch.setattr(symmetric, "CHOLESKY_TILE", 7)
    monkeypatch.setattr(symmetric, "PANEL_ROWS", 6)
    H, B = np.random.default_rng(0).standard_normal((2, 20, 20))
    matrix = Symmetric(20, device)
    matrix.add_product(H)
    assert_close(matrix @ B, H.T @ H @ B)
    assert_close(matrix.factor(0.5).solve(B), np.linalg.solve(H.T @ H + 0.5 * np.eye(20), B))
    assert_close(HOST.put(matrix).dense(), H.T @ H)
    with pytest.raises(np.linalg.LinAlgError):
        matrix.factor(-1)


@pytest.mark.parametrize("alpha", [1e-6, 1e-4, 1e-2, 1.0])
def test_the_precision_guard_holds(device, alpha):
    rows, _, targets = table(20_000, 3)
    model = delm.ELMRegressor(300, activation="tanh", alpha=alpha, random_state=0)
    with delm.config(device=device):
        model.fit(rows.astype("f4"), targets)
    assert excess(model, rows.astype("f4"), targets, None) < 1e-4


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_users_lower_precision_is_set_aside(device, torch, precision):
    rows = np.tile(X, 50).astype("f4")
    model = delm.ELMRegressor(256, alpha=100.0, random_state=0)
    with delm.config(device=device):
        expected = model.fit(rows, Y).predict(rows)
        torch.set_float32_matmul_precision(precision)
        try:
            with torch.autocast(device.place[:4]):
                np.testing.assert_array_equal(model.fit(rows, Y).predict(rows), expected)
            assert torch.get_float32_matmul_precision() == precision
        finally:
            torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_gpus_memory_is_held_to_the_limit(device, torch):
    rows, _, targets = table(200_000, 50)
    for model in (delm.ELMRegressor(3000), delm.MLMOELMRegressor((500, 1000), max_iter=1)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with delm.config(device=device, memory_limit="1GB"):
            model.fit(rows, targets).predict(rows)
        assert torch.cuda.max_memory_allocated() - before < 1e9


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("workers", [[], ["--workers", "1"]], ids=["threads", "a worker"])
@pytest.mark.slow
def test_the_command(device, tmp_path, monkeypatch, workers):
    monkeypatch.chdir(tmp_path)
    delm.write_dataset("d.zarr", X, LABELS)
    words = f"fit d.zarr -o m.zarr --hidden 50 --device {device.place[:4]}".split()
    result = CliRunner().invoke(commands, [*words, *workers])
    assert result.exit_code == 0, result.output
    assert delm.load("m.zarr").score(X, LABELS) > 0.75


def test_a_missing_device_is_named(torch):
    model = delm.ELMRegressor(5).fit(X, Y)
    for work in (lambda: model.fit(X, Y), lambda: model.predict(X)):
        with pytest.raises(ValueError, match=r"no device cuda:99.*nvidia-smi"):  # noqa: SIM117
            with delm.config(device="cuda:99"):
                work()


def test_a_misspelt_device_is_refused():
    with pytest.raises(ValueError, match="'cuda'"), delm.config(device="gpu"):
        pass


def test_pytorch_is_optional():
    code = (
        "import sys, delm; model = delm.ELMRegressor(5).fit([[0], [1]], [0, 1])\n"
        "assert 'torch' not in sys.modules; sys.modules['torch'] = None\n"
        "with delm.config(device='cpu'): model.predict([[2]])"
    )
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "gpu extra" in error.splitlines()[-1]
