"""A fit can be watched, and bounded."""

import logging
import pickle

import numpy as np
import pytest
from helpers import table
from sklearn.base import clone

import delm
from delm.training import minibatches

X, _, Y = table(2000)
MODELS = [
    delm.MLMOELMRegressor(random_state=0),
    delm.MLMOELMRegressor((8, 9), start="random", max_iter=4, random_state=0),
    delm.FeedbackAlignmentRegressor(20, max_iter=6, random_state=0),
]

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_a_callback_stops_a_fit_which_a_checkpoint_then_finishes(model, tmp_path):
    expected = clone(model).set_params(checkpoint=tmp_path / "whole").fit(X, Y).predict(X)
    records = []

    def callback(record):
        records.append(record)
        return record.step == 3

    model = clone(model).set_params(callback=callback, checkpoint=tmp_path / "stopped").fit(X, Y)
    assert [record.step for record in records] == [1, 2, 3]
    assert all(np.isfinite(record.validation_loss) for record in records)
    assert model.score(X, Y) > 0.5
    model.save(tmp_path / "model")
    assert delm.load(tmp_path / "model").callback is None
    np.testing.assert_array_equal(model.set_params(callback=None).fit(X, Y).predict(X), expected)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_a_fit_that_is_out_of_time_ends_after_one_round_with_its_readout(model, caplog):
    with caplog.at_level(logging.INFO, "delm"):
        model = clone(model).set_params(max_time=1e-9).fit(X, Y)
    assert sum("held-out loss" in line for line in caplog.messages) == 1
    assert any("Surveying: 2,000 rows" in line for line in caplog.messages)
    assert model.score(X, Y) > 0.1


@pytest.mark.parametrize("model", [MODELS[0], MODELS[2]], ids=repr)
def test_a_round_that_max_time_cut_short_is_finished_on_resuming(model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        minibatches, "AVERAGING_INTERVAL", 10
    )  # so that a round has several stretches
    monkeypatch.setattr(minibatches.stretches, "__defaults__", (10,))
    expected = clone(model).set_params(checkpoint=tmp_path / "whole").fit(X, Y).predict(X)
    one_round = clone(model).set_params(callback=lambda record: True).fit(X, Y).predict(X)
    model = clone(model).set_params(checkpoint=tmp_path / "stopped", max_time=1e-9)
    assert not np.allclose(model.fit(X, Y).predict(X), one_round)
    np.testing.assert_array_equal(model.set_params(max_time=None).fit(X, Y).predict(X), expected)


def test_a_stop_in_the_second_training_of_order_by_gives_the_first_model():
    model, days, records = clone(MODELS[0]), np.arange(len(X)), []
    model.set_params(callback=records.append).fit(X, Y, order_by=days)
    _, again = (r.step for r in records if (r.stage, r.round) == ("Minibatch start 1", 1))
    early, later = (
        model.set_params(callback=lambda r, n=n: r.step == n).fit(X, Y, order_by=days).predict(X)
        for n in (again, again + 2)
    )
    np.testing.assert_array_equal(early, later)


def test_a_checkpoint_keeps_the_first_training_of_order_by(tmp_path):
    days, records = np.arange(len(X)), []
    model = delm.MLMOELMRegressor((8, 8), max_iter=4, random_state=0, checkpoint=tmp_path / "c")
    model.set_params(callback=lambda r: r.round == 5).fit(X, Y, order_by=days)
    model.set_params(callback=lambda r: records.append(r) or True).fit(X, Y, order_by=days)
    assert (records[0].stage, records[0].round) == ("Minibatch start 1", 6)


def test_history_has_the_minibatches_of_a_layer_that_starts_alone():
    model = delm.MOELMAutoencoder(8, start="minibatch", max_iter=1, random_state=0).fit(X)
    assert len(model.history_.get("minibatch_loss", ())) == 8


def test_the_log_gives_the_pace_of_shuffling_and_of_minibatches(caplog):
    with caplog.at_level(logging.INFO, "delm"):
        delm.MLMOELMRegressor((8, 8), max_iter=1, random_state=0).fit(X, Y)
    paced = [line for line in caplog.messages if "a second" in line]
    assert any("Minibatch" in line for line in paced), caplog.messages
    assert any("Shuffling" in line for line in paced), caplog.messages


@pytest.mark.parametrize(
    ("answer", "stops"), [(True, True), (np.True_, True), (57, False), ("x", False)]
)
def test_only_true_ends_the_training(answer, stops):
    rows, records = np.random.default_rng(0).normal(size=(300, 3)), []
    model = delm.MLMOELMRegressor(callback=lambda record: records.append(record) or answer)
    model.set_params(random_state=0).fit(rows, rows[:, 0])
    assert (len(records) == 1) == stops


def test_a_fitted_model_is_pickled_without_its_callback():
    rows = np.random.default_rng(0).normal(size=(300, 3))
    model = delm.MLMOELMRegressor(callback=lambda record: True).fit(rows, rows[:, 0])
    restored = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(restored.predict(rows), model.predict(rows))
    assert restored.callback is None
    assert model.callback is not None
