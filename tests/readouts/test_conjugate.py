"""The conjugate-gradient solver, against the exact objective."""

import numpy as np
import pytest
from helpers import excess, table
from sklearn.exceptions import ConvergenceWarning

import delm
from delm.readouts import conjugate
from delm.readouts.base import Problem, RidgeSettings
from delm.readouts.choice import preferred
from delm.readouts.penalty import Penalty

X, LABELS, Y = table(12_000, n_classes=12)
ORDER = np.argsort(X[:, 0])
CASES = {
    "plain": (X, Y, None),
    "float32": (X.astype("f4"), Y, None),
    "sorted": (X[ORDER], Y[ORDER], None),
    "weights": (X, Y, np.exp(2 * np.random.default_rng(0).standard_normal(len(X)))),
    "rare classes": (X, np.where(np.arange(len(X)) < 5, 99, LABELS), None),
    "outliers": (X * np.where(np.arange(len(X)) % 1000, 1, 30)[:, None], Y, None),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("alpha", [0.1, "auto"])
def test_it_comes_within_tol(many_tasks, case, alpha):
    role = delm.ELMClassifier if case == "rare classes" else delm.ELMRegressor
    model = role(120, solver="cg", alpha=alpha, random_state=0).fit(*CASES[case])
    assert model.solver_ == "cg"
    assert -1e-6 < excess(model, *CASES[case]) < 1e-4


@pytest.mark.parametrize("n_rows", [30, 12_000])
def test_on_a_cluster_and_on_few_rows(client, many_tasks, n_rows):
    model = delm.ELMRegressor(60, activation="rbf", solver="cg", tol=1e-8).fit(
        X[:n_rows], Y[:n_rows]
    )
    assert excess(model, X[:n_rows], Y[:n_rows], None) < 1e-8


def test_rows_that_repeat():
    few = np.arange(len(X)) % 12
    model = delm.ELMRegressor(20, solver="cg", alpha=1.0).fit(X[few], Y[few])
    assert excess(model, X[few], Y[few], None) < 1e-4
    for start in range(5):  # most rows are copies of 200, which the sample overrates if it has them
        rows = np.where(
            np.arange(len(X)) < 4000,
            np.arange(len(X)),
            4000 + 200 * start + np.arange(len(X)) % 200,
        )
        assert excess(model.fit(X[rows], Y[rows]), X[rows], Y[rows], None) < 1e-4


def test_it_resumes_without_repeating_a_pass(passes, monkeypatch, tmp_path):
    def steps():
        return [name for name, n_rows in passes if n_rows == len(X) and name != "fingerprint"]

    model = delm.ELMRegressor(120, solver="cg", tol=1e-9, random_state=0)
    expected, whole = model.fit(X, Y).output_weights_, steps()
    passes.clear()
    start = conjugate.ErrorSums.start

    def interrupted(self):
        if steps().count("errorsums") > whole.count("errorsums") // 2:
            raise KeyboardInterrupt
        return start(self)

    with monkeypatch.context() as patch:
        patch.setattr(conjugate.ErrorSums, "start", interrupted)
        with pytest.raises(KeyboardInterrupt):
            model.set_params(checkpoint=tmp_path / "progress").fit(X, Y)
    np.testing.assert_array_equal(model.fit(X, Y).output_weights_, expected)
    assert sorted(steps()) == sorted([*whole, "survey", "errorsums"])  # and the one cut short


def test_stopping_short_warns(monkeypatch):
    monkeypatch.setattr(conjugate, "_MOST_PASSES", 2)
    with pytest.warns(ConvergenceWarning, match="short of tol"):
        delm.ELMRegressor(120, solver="cg").fit(X, Y)


@pytest.mark.parametrize(
    ("n_rows", "n_inputs", "n_units", "settings", "expected"),
    [
        (2_000_000, 10, 5000, {}, "cg"),
        (2_000_000, 10, 5000, {"keeps_moments": True}, "direct"),
        (2_000_000, 10, 500, {}, "direct"),
        (2_000_000, 784, 5000, {}, "direct"),
        (60_000, 10, 5000, {}, "direct"),
        (1000, 10, 5000, {}, "dual"),
    ],
)
def test_auto_takes_it_only_for_a_large_gain(n_rows, n_inputs, n_units, settings, expected):
    settings = RidgeSettings(Penalty("auto"), **settings)
    problem = Problem(settings, n_rows, n_units, 1, n_inputs, 2 * n_inputs * n_units)
    assert preferred(problem).name == expected
