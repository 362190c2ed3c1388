"""The compiled steps, against the array code and against finite differences."""

import hashlib
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from delm import losses
from delm.layers import Lookup
from delm.maths.workspace import slices
from delm.training import fused
from delm.training.fused import fused_steps, is_fusable
from delm.training.optimisers import Annealed, ColumnShrinkage, first_state
from delm.training.perceptron import Perceptron, dense_stack, flat
from delm.training.steps import take_steps

LOSSES = [
    (losses.SquaredError(), 1),
    (losses.SquaredError(), 19),
    (losses.Huber(0.7), 3),
    (losses.Quantile(0.8, 0.1), 1),
    (losses.Poisson(), 1),
    (losses.Gamma(), 1),
    (losses.Tweedie(1.3), 1),
    (losses.LogLoss(), 35),
    (losses.BinaryLogLoss(), 2),
]


def problem(loss, widths, counts=(), n_rows=100, batch_rows=32, seed=0):
    """Give a network and an optimiser that use every part of the kernel, and rows for them."""
    rng = np.random.default_rng(seed)
    first, *upper = dense_stack(rng, widths, "relu", 1.0, np.dtype(np.float32))
    upper[-1].weights[:] = rng.normal(0, 0.2, upper[-1].shape)
    for layer in (first, *upper):
        layer.bias[:] = rng.normal(0.1, 0.1, layer.bias.shape)
    X = rng.normal(size=(n_rows, widths[0]))
    if counts:
        rises = rng.normal(size=(sum(counts), widths[1])).astype(np.float32)
        centres = rng.random(sum(counts), np.float32)
        first = Lookup(first.weights, first.bias, "relu", rises, centres, 0.2, counts)
        X = np.c_[
            X, (np.array(counts) - 1) * rng.uniform(-0.2, 1.2, (n_rows, len(counts))).clip(0, 1)
        ]
    dropout = (rng.random((batch_rows, widths[1])) > 0.2).astype(np.float32)
    model = Perceptron((first, *upper), loss, dropout=dropout)
    T = rng.random((n_rows, widths[-1])) + 0.05
    if type(loss) is losses.LogLoss:
        T /= T.sum(axis=1, keepdims=True)
    inner = zip(model.places[1:-1], model.layers[1:-1], strict=True)
    matrices = tuple((at.start, *layer.shape) for at, layer in inner)
    binned = tuple(j % widths[0] for j in range(len(counts)))
    shrinkage = ColumnShrinkage(first, rng.uniform(0.5, 2, widths[0]), binned, 2.0)
    optimiser = Annealed(0.003, 120, 0.1, 1e-2, matrices, shrinkage)
    rows = tuple(each.astype(np.float32) for each in (X, T, rng.random(n_rows) / batch_rows))
    return model, optimiser, rows


def warm_state(model, optimiser):
    """With sums of squares from earlier steps, Adam does not magnify a tiny gradient's rounding."""
    state = first_state(optimiser, flat(model.layers, np.dtype(np.float32)))
    state[1], state[2] = np.random.default_rng(0).normal(0, 0.01, model.size), 0.01
    return state


def assert_steps_agree(model, optimiser, rows, batch_rows):
    state, expected = warm_state(model, optimiser), warm_state(model, optimiser)
    assert is_fusable(model, optimiser, state)
    batches = [[each[at] for each in rows] for at in slices(len(rows[0]), batch_rows)]
    expected_losses = take_steps(model, optimiser, expected, 3, batches)
    assert fused_steps(model, optimiser, state, 3, rows, batch_rows) == pytest.approx(
        expected_losses, rel=1e-4, abs=1e-6
    )
    start = warm_state(model, optimiser)
    np.testing.assert_allclose(state - start, expected - start, rtol=2e-3, atol=3e-6)


@pytest.mark.parametrize(("loss", "n_outputs"), LOSSES, ids=str)
def test_every_loss_takes_the_steps_of_the_array_code(loss, n_outputs):
    assert_steps_agree(*problem(loss, (5, 17, 33, 20, n_outputs), (4, 2, 9), 250), 32)


@pytest.mark.parametrize("n_threads", [2, 3, 8])
def test_threads_change_no_bit(n_threads, monkeypatch):
    monkeypatch.setattr(fused, "_FLOPS_PER_THREAD", 1)
    # The last batch has fewer rows than there are threads.
    model, optimiser, rows = problem(losses.LogLoss(), (5, 17, 33, 20, 3), (4, 2, 9), 3202)
    alone, together = warm_state(model, optimiser), warm_state(model, optimiser)
    expected = fused_steps(model, optimiser, alone, 0, rows, 32)
    assert fused_steps(model, optimiser, together, 0, rows, 32, n_threads=n_threads) == expected
    np.testing.assert_array_equal(together, alone)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    widths=st.lists(
        st.sampled_from([1, 2, 5, 6, 7, 15, 16, 17, 32, 33, 70]), min_size=3, max_size=5
    ),
    counts=st.lists(st.integers(2, 20), max_size=1),
    n_rows=st.integers(1, 60),
    batch_rows=st.integers(7, 40),
)
def test_any_widths_and_a_short_last_batch_do_too(widths, counts, n_rows, batch_rows):
    made = problem(losses.SquaredError(), widths, tuple(counts), n_rows, batch_rows)
    assert_steps_agree(*made, batch_rows)


@pytest.mark.parametrize(("loss", "n_outputs"), LOSSES, ids=str)
def test_the_gradient_is_that_of_finite_differences(loss, n_outputs):
    model, _, (X, T, shares) = problem(loss, (3, 7, 5, n_outputs), (4, 3), 20, 20)
    model, optimiser = replace(model, dropout=None), Annealed(0.0, 10)
    start = flat(model.layers, np.dtype(np.float32))
    state = first_state(optimiser, start)
    fused_steps(model, optimiser, state, 0, (X, T, shares), 20)  # which leaves it as the momentum
    precise = replace(model, layers=tuple(layer.in_float64() for layer in model.layers))

    def value(parameters):
        return shares @ loss.values(precise.at(parameters).scores(X), T.astype(np.float64))

    slopes = [(value(start + h) - value(start - h)) / 2e-6 for h in 1e-6 * np.eye(len(start))]
    np.testing.assert_allclose(state[1], slopes, rtol=1e-3, atol=1e-5)


def test_noise_is_added_from_each_steps_own_offset():
    model, optimiser, (X, T, shares) = problem(losses.SquaredError(), (4, 8, 1), (), 50, 20)
    noise, offsets = np.random.default_rng(1).random((60, 4), np.float32), np.array([40, 0, 13])
    noisy = X + np.r_[noise[40:], noise[:20], noise[13:23]]
    state, expected = warm_state(model, optimiser), warm_state(model, optimiser)
    fused_steps(model, optimiser, state, 0, (X, T, shares), 20, noise, offsets)
    fused_steps(model, optimiser, expected, 0, (noisy, T, shares), 20)
    np.testing.assert_array_equal(state, expected)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("column", [0, -1])
def test_a_value_that_is_not_finite_shows_in_the_loss(value, column):
    model, optimiser, rows = problem(losses.SquaredError(), (4, 8, 8, 1), (5,))
    rows[0][40, column] = value
    found = fused_steps(model, optimiser, warm_state(model, optimiser), 0, rows, 32)
    assert np.isfinite(found[0])
    assert not np.isfinite(found[1:]).any()


@pytest.mark.parametrize(
    "damage",
    [
        lambda m, o, s, r: (m, o, s[:, :-1], r),
        lambda m, o, s, r: (m, o, s[:3], r),
        lambda m, o, s, r: (m, o, s, (r[0][:, :-1], *r[1:])),
        lambda m, o, s, r: (m, o, s, (r[0], r[1][:-1], r[2])),
        lambda m, o, s, r: (replace(m, dropout=m.dropout[:, :3]), o, s, r),
        lambda m, o, s, r: (replace(m, layers=m.layers[::2]), o, s, r),
        lambda m, o, s, r: (m, replace(o, shrinkage=replace(o.shrinkage, binned=(4,))), s, r),
    ],
)
def test_shapes_that_do_not_fit_are_refused(damage):
    model, optimiser, rows = problem(losses.SquaredError(), (4, 8, 9, 1), (5,))
    model, optimiser, state, rows = damage(model, optimiser, warm_state(model, optimiser), rows)
    with pytest.raises(ValueError, match="do not fit the network"):
        fused_steps(model, optimiser, state, 0, rows, 32)


def digest_of_steps():
    digest = hashlib.sha256()
    for loss, n_outputs in LOSSES:
        model, optimiser, rows = problem(loss, (5, 17, 48, 33, n_outputs), (4, 9), 500)
        state = warm_state(model, optimiser)
        fused_steps(model, optimiser, state, 0, rows, 32)
        digest.update(state.tobytes())
    return digest.hexdigest()


def run_apart(cache, code, **variables):
    """Run code in a process that compiles afresh."""
    variables = os.environ | {"NUMBA_CACHE_DIR": str(cache)} | variables
    here = Path(__file__).parent
    done = subprocess.run(
        [sys.executable, "-Bc", code], env=variables, cwd=here, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [16, 32])
def test_every_width_of_vector_stays_in_bounds_and_gives_the_same_bits(tmp_path, lanes):
    code = f"""
from llvmlite import ir
from delm.maths import vectors
vectors.LANES, vectors._LLVM_VECTOR = {lanes}, ir.VectorType(ir.FloatType(), {lanes})
import test_kernel
test_kernel.test_any_widths_and_a_short_last_batch_do_too()
test_kernel.test_noise_is_added_from_each_steps_own_offset()
for value in "nan", "inf", "-inf":
    test_kernel.test_a_value_that_is_not_finite_shows_in_the_loss(float(value), -1)
print(test_kernel.digest_of_steps())
"""
    assert run_apart(tmp_path, code, NUMBA_BOUNDSCHECK="1") == digest_of_steps()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_prediction_needs_neither_the_trainer_nor_room_for_the_cache(tmp_path):
    from delm import MLMOELMRegressor

    X = np.random.default_rng(0).normal(size=(500, 3))
    MLMOELMRegressor(random_state=0).fit(X, X[:, 0] ** 2).save(tmp_path / "model")
    code = f"""
import resource, sys, delm
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
delm.load({str(tmp_path / "model")!r}).predict([[1.0, 2.0, 3.0]])
print("delm.training.kernel" in sys.modules)
"""
    assert run_apart(tmp_path / "cache", code) == "False"
