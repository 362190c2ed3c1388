"""Work keeps to `memory_limit`, or is refused."""

import threading
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from dask.system import CPU_COUNT
from hypothesis import example, given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

import delm
from delm.data.dataset import Block
from delm.data.inputs import rows_in_memory
from delm.engine.blas import blas_threads, users_blas_threads
from delm.engine.passes import Engine
from delm.fitting.reductions import Measure
from delm.maths import workspace


def peak(work, limit):
    """The most bytes that it allocated, and whether it was refused."""
    workspace._buffers = threading.local()  # or earlier tests' would come free
    tracemalloc.start()
    try:
        with delm.config(memory_limit=limit, threads=1):
            work()
        return tracemalloc.get_traced_memory()[1], False
    except MemoryError:
        return tracemalloc.get_traced_memory()[1], True
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@settings(max_examples=8)
@given(
    n_rows=st.sampled_from([300, 2500, 6000]),
    width=st.sampled_from([4, 200, 1500]),
    n_units=st.sampled_from([20, 300, 900]),
    n_outputs=st.sampled_from([2, 30, 200]),
    role=st.sampled_from([delm.ELMRegressor, delm.ELMClassifier]),
    alpha=st.sampled_from([1.0, "auto"]),
    limit=st.sampled_from([30e6, 60e6, 120e6]),
)
@example(2500, 8, 40, 2000, delm.ELMRegressor, 1.0, 60e6)
@example(2500, 8, 40, 1000, delm.ELMClassifier, 1.0, 60e6)
def test_a_fit_keeps_to_the_limit(n_rows, width, n_units, n_outputs, role, alpha, limit):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((n_rows, width), "f4"), np.arange(n_rows) % n_outputs
    y = y if role is delm.ELMClassifier else rng.standard_normal((n_rows, n_outputs), "f4")
    assert peak(lambda: role(n_units, alpha=alpha).fit(X, y), limit)[0] <= limit


def test_refusing_is_not_the_only_way_that_it_does():
    X = np.random.default_rng(0).standard_normal((20_000, 100), "f4")
    most, is_refused = peak(lambda: delm.ELMRegressor(500).fit(X, X[:, :5]), 60e6)
    assert most <= 60e6
    assert not is_refused


def test_many_classes_are_refused_after_one_pass(passes):
    X, y = np.random.default_rng(0).standard_normal((3000, 4)), np.arange(3000) % 1000
    with delm.config(memory_limit="60MB"), pytest.raises(MemoryError, match="1,000 outputs"):
        delm.MLMOELMClassifier((5, 5)).fit(X, y)
    assert [name for name, _ in passes] == ["survey"]


@pytest.mark.parametrize("method", ["predict", "score", "fit"])
def test_wide_sparse_rows(method):
    rng = np.random.default_rng(0)
    X, y = scipy.sparse.random(200, 2**17, 1e-4, "csr", random_state=rng), rng.random(200)
    model = delm.ELMRegressor(5, alpha=1.0).fit(X[:20], y[:20])
    most, is_refused = peak(
        lambda: getattr(model, method)(*(X, y)[: 1 + (method != "predict")]), 100e6
    )
    assert most <= 100e6
    assert method == "fit" or not is_refused


def blas_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.mark.skipif(CPU_COUNT < 2, reason="BLAS gets one thread anyway")
def test_limits_that_end_in_any_order_restore_the_users():
    with threadpool_limits(2):
        first, second = blas_threads(1), blas_threads(1)
        first.__enter__()
        second.__enter__()
        assert users_blas_threads() == 2
        first.__exit__(None, None, None)
        assert blas_counts() == {1}
        second.__exit__(None, None, None)
        assert blas_counts() == {2}


def test_a_limit_that_blas_already_has_is_kept():
    """As in joblib's workers, where more threads would fight over the cores."""
    seen = []

    class Watching(Measure):
        def accumulate(self, state, block):
            seen.extend(blas_counts())

    rows = rows_in_memory(Block(np.ones((100_000, 200))))
    for threads in (None, 2):
        with threadpool_limits(1), delm.config(threads=threads), Engine() as engine:
            seen.clear()
            engine.reduce(rows, Watching(200), None, most_lanes=1)
        assert set(seen) == {min(threads or 1, CPU_COUNT)}
