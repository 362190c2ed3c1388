"""The algebra's laws, reservoirs against a loop, recall, and classification."""

import dask.array as da
import numpy as np
import pytest
from helpers import assert_close, table
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.linear_model import Ridge

import delm
from delm import conceptors as cc
from delm.conceptors import Conceptor

RNG = np.random.default_rng(0)
SEQUENCES = [RNG.standard_normal((length, 2)) for length in RNG.integers(5, 30, 40)]
PADDED = np.array(
    [np.pad(s, [(0, 30 - len(s)), (0, 0)], constant_values=np.nan) for s in SEQUENCES]
)


@st.composite
def conceptors(draw):
    """Often singular, and often sharing directions with each other."""
    values = draw(st.lists(st.sampled_from([0, 1]) | st.floats(0.01, 0.99), min_size=4, max_size=4))
    basis = np.linalg.qr(np.random.default_rng(draw(st.integers(0, 2))).standard_normal((4, 4)))[0]
    return Conceptor(basis * values @ basis.T)


def assert_same(C, B):
    np.testing.assert_allclose(C, B, atol=1e-7)


@given(conceptors(), conceptors(), conceptors(), st.floats(0.1, 10))
def test_the_laws(A, B, C, factor):
    assert_same(~~A, A)
    assert_same(~(A & B), ~A | ~B)
    assert_same(A & B, B & A)
    assert_same((A & B) & C, A & (B & C))
    assert_same((A | B) | C, A | (B | C))
    assert_same(A | A, A.scaled(2**0.5))
    assert_same(~A.scaled(factor), (~A).scaled(1 / factor))
    for lower, upper in [(np.zeros((4, 4)), A & B), (A & B, A), (A, A | B), (A | B, np.eye(4))]:
        assert np.linalg.eigvalsh(np.subtract(upper, lower)).min() > -1e-7
    assert -1e-12 <= A.similarity(B) <= 1 + 1e-12


@given(st.integers(0, 5), st.integers(0, 5))
def test_or_is_the_conceptor_of_the_summed_correlations(first_rank, second_rank):
    R, S = (
        Z.T @ Z
        for Z in (
            np.random.default_rng(r + i).normal(size=(r, 5))
            for i, r in enumerate([first_rank, second_rank])
        )
    )
    either = Conceptor.from_correlation(R, 3) | Conceptor.from_correlation(S, 3)
    assert_same(either, (R + S) @ np.linalg.inv(R + S + np.eye(5) / 9))


def test_a_layers_conceptor_is_ridge_onto_itself_and_filters_in_a_chain(tmp_path, passes):
    X, y, _ = table()
    units = delm.RandomFeatures(20, random_state=0).fit(X)
    H = units.transform(X)
    model = cc.ConceptorFilter(features=units).fit(da.from_array(X, 100))
    ridge = Ridge(len(X) / model.aperture_**2, fit_intercept=False).fit(H, H)
    assert_close(model.conceptor_.matrix, ridge.coef_)
    norms = [
        np.square(model.conceptor_.scaled(np.exp(step))).sum()
        for step in np.arange(-3.25, 3.5, 0.5)
    ]
    assert np.diff(norms).argmax() == 6
    negated = cc.ConceptorFilter(conceptor=~model.conceptor_, features=units)
    delm.ELMClassifier(30, features=negated).fit(X, y).save(tmp_path / "model")
    assert_close(delm.load(tmp_path / "model").features.features.transform(X), units.transform(X))
    with pytest.raises(ValueError, match="FrozenEstimator"):
        clone(negated).fit(X)
    chain = delm.load(tmp_path / "model")._network.layers()
    assert_close(delm.layers.apply(chain[:3], X), H - ridge.predict(H))


def test_a_feature_conceptor_adapts_to_its_fixed_point():
    Z = np.random.default_rng(0).standard_normal((20_000, 3)) * [0.05, 0.2, 0.5]
    expected = np.array([0.05, 0.2, 0.5]) ** 2 / (np.array([0.05, 0.2, 0.5]) ** 2 + 1 / 64)
    assert_close(cc.feature_conceptor(da.from_array(Z), 8), expected, 0.01)
    assert_close(cc.adapt_feature_conceptor(np.ones(3), Z, 8, 0.05), expected, 0.03)


def looped(layer, sequence):
    x, states = np.zeros(len(layer.bias)), []
    for p in (sequence - layer.shift) * layer.factor:
        x = 0.3 * x + 0.7 * np.tanh(x @ layer.weights + p @ layer.input_weights + layer.bias)
        states.append(x)
    return np.array(states)


def test_a_reservoir_is_a_loop_over_each_sequence(client, tmp_path):
    model = cc.Reservoir(12, leak_rate=0.7, washout=3, density=0.5, random_state=0)
    clone(model).fit(SEQUENCES[:5]).save(tmp_path / "model")
    fitted = delm.load(tmp_path / "model")
    expected = [looped(fitted._recurrent, sequence)[3:] for sequence in SEQUENCES]
    assert np.abs(np.linalg.eigvals(fitted._recurrent.weights)).max() == pytest.approx(0.9)
    lazy = fitted.transform(da.from_array(PADDED, (7, 11, 1))).compute()
    for states, row, wanted in zip(fitted.transform(SEQUENCES), lazy, expected, strict=True):
        assert_close(states[3:], wanted)
        assert_close(row[~np.isnan(row[:, 0])], wanted)
    for output, summary in [("last", lambda x: x[-1]), ("mean", lambda x: x.mean(axis=0))]:
        features = clone(model).set_params(output=output).fit(SEQUENCES[:5]).transform(SEQUENCES)
        assert_close(features, np.array(list(map(summary, expected))))
    with pytest.raises(ValueError, match="NaN before its end"):
        fitted.transform(PADDED[:, ::-1])


def test_an_echo_state_network_is_ridge_on_the_states(tmp_path):
    y = [np.cumsum(sequence[:, :1], axis=0) for sequence in SEQUENCES]
    cc.EchoStateRegressor(15, washout=2, alpha=0.1).fit(SEQUENCES, y).save(tmp_path / "model")
    model = delm.load(tmp_path / "model")
    H, T, predicted = (
        np.vstack([each[2:] for each in part])
        for part in (model.transform(SEQUENCES), y, model.predict(SEQUENCES))
    )
    ridge = Ridge(0.1).fit(H, T)
    assert_close(predicted.ravel(), ridge.predict(H).ravel())
    assert model.score(SEQUENCES, y) == pytest.approx(ridge.score(H, T))


def period_of(signal):
    upward = np.flatnonzero((signal[:-1] < 0) & (signal[1:] >= 0))
    return np.diff(upward).mean()


@pytest.mark.parametrize(
    "memory",
    [
        cc.PatternMemory(),
        cc.RandomFeatureMemory(),
        cc.RandomFeatureMemory(adaptation="fixed-point"),
    ],
    ids=["matrix", "online", "fixed point"],
)
def test_patterns_are_recalled_and_morphed(tmp_path, memory):
    waves = [np.sin(2 * np.pi * np.arange(1500) / period) for period in (8.83, 9.83)]
    memory.set_params(random_state=0).fit(waves).save(tmp_path / "memory")
    memory = delm.load(tmp_path / "memory")
    periods = [period_of(memory.recall(pattern, 600)[:, 0]) for pattern in (0, [0.5, 0.5], 1)]
    np.testing.assert_allclose(periods[::2], [8.83, 9.83], atol=0.1)
    assert periods[0] < periods[1] < periods[2]


def scaled(values):
    return (values - values.min()) / np.ptp(values)


@pytest.mark.parametrize("evidence", ["positive", "negative", "combined", "refined"])
def test_evidence_is_that_of_explicit_conceptors(evidence):
    X, y, _ = table(200, n_classes=4)
    model = delm.ConceptorClassifier(None, evidence=evidence).fit(X, y)
    counts, z = np.bincount(y), X[0] + 1
    own = [X[y == k].T @ X[y == k] / counts[k] for k in range(4)]

    def conceptor(R, n_rows, aperture):
        R = (n_rows * R + np.outer(z, z)) / (n_rows + 1) if evidence == "refined" else R
        return Conceptor.from_correlation(R, aperture)

    positive = [
        z @ conceptor(R, n, model.apertures_[0]).matrix @ z
        for R, n in zip(own, counts, strict=True)
    ]
    negative = [
        z @ (~conceptor((sum(own) - R) / 3, 200 - n, model.apertures_[1])).matrix @ z
        for R, n in zip(own, counts, strict=True)
    ]
    kinds = {"positive": [positive], "negative": [negative]}.get(evidence, [positive, negative])
    expected = 2 * np.mean([scaled(np.array(kind)) for kind in kinds], axis=0) - 1
    assert_close(model.decision_function([z])[0], expected)


def test_a_class_is_added_without_the_old_rows(tmp_path):
    X, y, _ = table(300, n_classes=4)
    model = delm.ConceptorClassifier(30, standardize=False, random_state=0)
    clone(model).fit(X[y > 0], y[y > 0]).save(tmp_path / "model")
    grown = delm.load(tmp_path / "model").partial_fit(X[y == 0], y[y == 0])
    assert_close(grown.decision_function(X), model.fit(X, y).decision_function(X))


def test_japanese_vowels(real_data):
    real_data("japanese_vowels")
    train, test = map(delm.datasets.load_japanese_vowels, ["train", "test"])
    assert delm.ConceptorClassifier(random_state=0).fit(*train).score(*test) > 0.97
    features = cc.Reservoir(50, output="mean")
    assert (
        delm.ELMClassifier(300, features=features, random_state=0).fit(*train).score(*test) > 0.95
    )


def test_random_features_tell_two_like_cycles_apart():
    n_recalled = 0
    for seed in range(8):
        rng, steps = np.random.default_rng(seed), np.arange(500)
        cycle = rng.uniform(-0.9, 0.9, 5)
        patterns = [each[steps % 5] for each in (cycle, cycle + rng.uniform(-0.2, 0.2, 5))]
        memory = delm.conceptors.RandomFeatureMemory(random_state=seed).fit(patterns)
        for i, pattern in enumerate(patterns):
            output = memory.recall(i, 10)[:, 0]
            n_recalled += min(np.abs(output - pattern[k : k + 10]).max() for k in range(5)) < 0.03
    assert n_recalled == 16
