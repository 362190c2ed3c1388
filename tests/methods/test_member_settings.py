"""The settings of MLMO-ELM's minibatch steps that a user can give."""

import numpy as np
import pytest
from sklearn.datasets import make_friedman1

import delm
from delm.training.steps import Steps

X, Y = make_friedman1(3000, 6, noise=0.1, random_state=0)
NOISY = Y + np.random.default_rng(0).normal(scale=15, size=len(Y))


@pytest.fixture
def taken(monkeypatch):
    """The steps of each member, by its seed."""
    found, start = {}, Steps.start
    monkeypatch.setattr(
        Steps, "start", lambda self: start(found.__setitem__(self.seed, self) or self)
    )
    return found


@pytest.mark.parametrize(("n_rows", "y"), [(3000, Y), (600, NOISY)], ids=["longer", "regularised"])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_every_member_takes_the_given_settings(taken, n_rows, y, dropout):
    model = delm.MLMOELMRegressor(learning_rate=0.02, dropout=dropout, random_state=0)
    model.fit(X[:n_rows], y[:n_rows])
    assert taken
    for steps in taken.values():
        factors = steps.model.dropout
        assert steps.optimiser.rate == 0.02
        assert (0 if factors is None else np.mean(factors == 0)) == pytest.approx(dropout, abs=0.03)


def test_a_tiny_learning_rate_learns_less():
    slow, usual = (
        delm.MLMOELMRegressor(learning_rate=rate, random_state=0).fit(X[:2000], Y[:2000])
        for rate in (1e-6, "auto")
    )
    assert 1 - slow.score(X[2000:], Y[2000:]) > 3 * (1 - usual.score(X[2000:], Y[2000:]))


@pytest.mark.parametrize("loss", ["squared_error", "gamma"])
def test_they_select_the_minibatch_start_even_on_few_rows(taken, loss):
    model = delm.MLMOELMRegressor(dropout=0.1, loss=loss, random_state=0).fit(X[:100], Y[:100])
    assert model.start_ == "minibatch"
    assert taken


@pytest.mark.parametrize("other", [{"start": "random"}, {"distance_weight": 1}])
@pytest.mark.parametrize("name", ["learning_rate", "dropout"])
def test_they_are_refused_where_no_such_steps_are_taken(name, other):
    with pytest.raises(ValueError, match=f"{name} applies only to"):
        delm.MLMOELMRegressor(**{name: 0.1}, **other).fit(X[:300], Y[:300])
