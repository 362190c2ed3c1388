"""A fit can be watched, and bounded."""

import logging

import numpy as np
import pytest
from helpers import table
from sklearn.base import clone

import delm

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
        return record.round == 3

    model = clone(model).set_params(callback=callback, checkpoint=tmp_path / "stopped").fit(X, Y)
    assert [record.round for record in records] == [1, 2, 3]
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
