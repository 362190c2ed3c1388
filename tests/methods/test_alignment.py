"""Feedback alignment and its back-propagation baseline."""

import numpy as np
import pytest
from helpers import assert_close, in_zarr, table
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier

import delm
from delm.methods import alignment
from delm.training import minibatches

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, LABELS, Y = table(3000)


@pytest.mark.parametrize("feedback", ["plain", "direct", "sign", "backprop"])
def test_every_rule_trains_convolutions(feedback, tmp_path):
    images, labels = load_digits().images.astype("f4"), load_digits().target
    model = delm.FeedbackAlignmentClassifier(
        100,
        convolutions=((12, 3), (16, 3)),
        feedback=feedback,
        max_iter=15,
        batch_size=50,
        learning_rate=0.004,
        random_state=0,
    )
    model.fit(images[::2], labels[::2]).save(tmp_path / "model")
    assert delm.load(tmp_path / "model").score(images[1::2], labels[1::2]) > 0.88
    assert model.transform(images[:2], layer=0).shape == (2, 4 * 4 * 12)
    assert model.history_["alignment"][-1][-1] < (1 if feedback == "backprop" else 80)


def test_convolutions_that_cannot_work_are_refused():
    for settings, message in [
        ({"convolutions": (8, 3)}, "must list"),
        ({"activation": "sine"}, "never falls"),
        ({}, "not images"),
    ]:
        with pytest.raises(ValueError, match=message):
            delm.FeedbackAlignmentClassifier(**{"convolutions": [(8, 3)]} | settings).fit(X, LABELS)


@pytest.mark.parametrize("feedback", ["plain", "direct", "backprop"])
def test_it_learns_and_aligns(tmp_path, feedback):
    options = {"feedback": feedback, "max_iter": 25, "random_state": 0}
    X_new, labels, y = table(seed=1)
    delm.FeedbackAlignmentClassifier((30, 20), **options).fit(X, LABELS).save(tmp_path / "model")
    model = delm.load(tmp_path / "model")
    assert model.score(X_new, labels) > 0.75
    assert max(model.history_["alignment"][-1]) < (0.1 if feedback == "backprop" else 75)
    assert model.predict_proba(X_new).max(axis=1).mean() == pytest.approx(
        model.score(X_new, labels), abs=0.05
    )
    assert delm.FeedbackAlignmentRegressor((30, 20), **options).fit(X, Y).score(X_new, y) > 0.8


def test_a_final_ridge_and_label_sets():
    model = delm.FeedbackAlignmentClassifier(20, ridge_readout=True, max_iter=3).fit(X, LABELS)
    assert_close(
        model.output_weights_,
        RidgeClassifier(model.alpha_).fit(model.transform(X), LABELS).coef_,
        1e-6,
    )
    assert (
        delm.FeedbackAlignmentClassifier(20, max_iter=20, random_state=0)
        .fit(X, X[:, :2] > 0)
        .score(X, X[:, :2] > 0)
        > 0.9
    )


def test_replicas_do_as_well_and_give_one_model_anywhere(tmp_path, request, monkeypatch):
    order = np.argsort(LABELS)
    rows = in_zarr(tmp_path / "X", X[order], (100, 6)), LABELS[order]
    model = delm.FeedbackAlignmentClassifier(30, batch_size=10, max_iter=5, random_state=0)
    alone = clone(model).fit(*rows)
    monkeypatch.setattr(alignment, "_FEWEST_STEPS", 100)
    on_threads = clone(model).fit(*rows)
    assert not np.allclose(on_threads.output_weights_, alone.output_weights_)
    assert on_threads.score(X, LABELS) > alone.score(X, LABELS) - 0.02 > 0.72
    request.getfixturevalue("client")
    assert_close(model.fit(*rows).output_weights_, on_threads.output_weights_, 1e-6)


def test_replicas_are_stable_at_a_learning_rate_that_suits_one_network():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(30_000, 10)).astype("f4")
    y = np.sin(2 * rows[:, 0]) + rows[:, 1] * rows[:, 2] + 0.1 * rng.normal(size=len(rows))
    model = delm.FeedbackAlignmentRegressor((32, 32), batch_size=2, learning_rate=0.01, max_iter=3)
    model.set_params(random_state=0).fit(rows[:25_000], y[:25_000])
    assert model.score(rows[25_000:], y[25_000:]) > 0.7


def test_it_resumes_from_a_checkpoint(tmp_path, monkeypatch):
    model = delm.FeedbackAlignmentRegressor(9, max_iter=6, random_state=0)
    expected, epoch, epochs = clone(model).fit(X, Y), minibatches.averaged, []

    def stopping(work, n_replicas):
        epochs.append(work[0][1].n_taken // 30)
        if len(epochs) == 4:
            raise KeyboardInterrupt
        return epoch(work, n_replicas)

    monkeypatch.setattr(minibatches, "averaged", stopping)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(checkpoint=tmp_path).fit(X, Y)
    np.testing.assert_array_equal(model.fit(X, Y).output_weights_, expected.output_weights_)
    assert epochs == [0, 1, 2, 3, 3, 4, 5]


@pytest.mark.parametrize("rate", [50, 1e30])
def test_divergence_names_the_learning_rate(rate):
    with pytest.raises(ValueError, match=r"diverged.*Lower learning_rate"):
        delm.FeedbackAlignmentRegressor(learning_rate=rate).fit(X.astype("f4"), Y)
