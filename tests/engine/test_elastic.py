"""Workers may join, differ, lag or pause. That changes the time, and never the result."""

import logging
import threading
import time
from collections import Counter
from contextlib import contextmanager

import dask.array as da
import numpy as np
import pytest
from distributed import Client, Scheduler, SpecCluster, Status, Worker, get_worker
from helpers import table
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

import delm
from delm.data.dataset import Block
from delm.data.inputs import rows_in_memory
from delm.engine import plan, workers
from delm.engine.calls import Process
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost, make_plan
from delm.engine.subtotals import Sum
from delm.storage.checkpoints import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, LABELS, Y = table(4096)
LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}


@contextmanager
def threaded_workers(*sizes):
    """Workers in this process, with these numbers of threads. Each is named by its place."""

    def spec(n_threads):
        return {"cls": Worker, "options": {"nthreads": n_threads, "memory_limit": 0, **LOOPBACK}}

    specs, scheduler = dict(enumerate(map(spec, sizes))), {"cls": Scheduler, "options": LOOPBACK}
    with SpecCluster(specs, scheduler, spec(1)) as cluster, Client(cluster) as client:
        if sizes:
            client.wait_for_workers(len(sizes))
        yield client


def pause(client, name):
    def pausing(dask_worker):
        if dask_worker.name == name:
            dask_worker.status = Status.paused

    client.run(pausing)


class Naps(Reduction):
    """Sleeps through each of 64 lanes, and lists the worker that took each row."""

    def __init__(self, *seconds):
        self.seconds = seconds

    def cost(self, width, itemsize):
        return Cost(row_flops=20_000_000)

    def start(self):
        return []

    def accumulate(self, state, block):
        time.sleep(self.seconds[min(name := get_worker().name, len(self.seconds) - 1)])
        state.extend((row, name) for row in block.y)

    def merge(self, state, other):
        state.extend(other)

    def shares(self, meanwhile=lambda: None):
        (timer := threading.Timer(0.3, meanwhile)).start()
        visits = Engine().reduce(rows_in_memory(Block(X, np.arange(len(X)))), self, None)
        timer.join()
        assert [row for row, _ in visits] == list(range(len(X)))
        return Counter(name for _, name in visits[::64])


@given(st.permutations(range(16)), st.integers(0, 16))
def test_subtotals_merge_alike_in_any_order_and_leave_their_inputs_alone(order, cut):
    def merge(state, other):
        state[0] = f"({state[0]} {other[0]})"

    def tree(lanes):
        half = len(lanes) // 2
        return f"({tree(lanes[:half])} {tree(lanes[half:])})" if half else str(lanes[0])

    first, second = Sum(merge, {}, set()), Sum(merge, {}, set())
    for i, lane in enumerate(order):
        (first if i < cut else second).add(lane, 1, [str(lane)])
    before = repr(first.subtotals)
    second.update(first.subtotals, is_borrowed=True)
    assert second.subtotals == {(0, 16): [tree(range(16))]}
    assert repr(first.subtotals) == before


def test_lanes_follow_the_shape_unless_their_states_would_not_fit():
    def cut(n_workers, threads, memory):
        cost, rows = Cost(10**7, row_flops=10**9), rows_in_memory(Block(X))
        processes = [Process(threads, memory)] * n_workers
        return make_plan(rows, cost, processes, copies_state=True, is_elastic=True)

    assert cut(1, 1, 10**9).lanes == cut(100, 8, 10**10).lanes
    assert len(cut(1, 1, 10**9).lanes) == 64
    assert len(cut(3, 1, 10**8).lanes) == 3


@pytest.mark.parametrize(
    "model",
    [delm.ELMRegressor(60), delm.MLMOELMRegressor((6, 20), start="random", max_iter=1)],
    ids=["ELM", "MLMO-ELM"],
)
def test_any_workers_give_the_same_bits(model, monkeypatch):
    monkeypatch.setattr(plan, "_LANE_FLOPS", 1e5)
    monkeypatch.setattr(plan, "_LANE_FLOPS_PER_STATE_BYTE", 1)
    monkeypatch.setattr("delm.engine.dispatch._FLOPS_PER_SECOND", 1e8)
    monkeypatch.setattr("delm.engine.dispatch._FEW_SHARES", 1)
    monkeypatch.setattr("delm.engine.dispatch._MOST_MERGED", 2)
    fits = []
    for sizes in [(1,), (1, 3, 2)]:
        with threaded_workers(*sizes):
            fits.append(
                clone(model).set_params(random_state=0).fit(X.astype("f4"), Y).output_weights_
            )
    np.testing.assert_array_equal(*fits)


def test_a_pass_resumes_from_its_subtotals_even_without_the_cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_LANE_FLOPS", 1e5)
    monkeypatch.setattr(plan, "_SAVED_STAGE_FLOPS", 1e6)
    monkeypatch.setattr(plan, "_STAGE_FLOPS_PER_STATE_BYTE", 0)
    model = delm.ELMRegressor(60, random_state=0, checkpoint=tmp_path / "stopped")
    save, saved = Checkpoint.save, []

    def stopping(self, name, contents):
        save(self, name, contents)
        if isinstance(contents, dict) and "subtotals" in contents:
            saved.append(sum(size for _, size, _ in contents["subtotals"]))
            if len(saved) == 3:
                raise KeyboardInterrupt

    with threaded_workers(1):
        expected = clone(model).set_params(checkpoint=tmp_path / "whole").fit(X, Y)
        monkeypatch.setattr(Checkpoint, "save", stopping)
        with pytest.raises(KeyboardInterrupt):
            model.fit(X, Y)
    np.testing.assert_array_equal(model.fit(X, Y).output_weights_, expected.output_weights_)
    assert saved[3] > saved[2]


def test_a_worker_that_joins_takes_its_share():
    with threaded_workers(1) as client:
        assert Naps(0.05).shares(lambda: client.cluster.scale(2))[1] >= 12


def test_an_adaptive_cluster_grows():
    with threaded_workers(1) as client:
        client.cluster.adapt(
            minimum=1, maximum=3, interval="100ms", target_duration="1s", wait_count=100
        )
        assert len(Naps(0.06).shares()) == 3


def test_a_larger_worker_takes_more_and_a_slower_one_less():
    with threaded_workers(1, 4):
        assert Naps(0.05).shares()[1] >= 44
    with threaded_workers(1, 1):
        assert Naps(0.02, 0.1).shares()[0] >= 42


def test_workers_that_pause_or_leave_are_passed_over():
    with threaded_workers(1, 1, 1) as client:
        pause(client, 2)
        shares = Naps(0.04).shares(lambda: pause(client, 1))
        assert set(shares) <= {0, 1}
        assert shares[0] >= 48
        assert delm.MLELMRegressor((9, 50)).fit(X, Y).score(X, Y) > 0.5
    with threaded_workers(1, 1) as client:
        assert Naps(0.04).shares(lambda: client.cluster.scale(1))[0] >= 40


def test_without_workers_a_fit_says_so_and_gives_up(caplog, monkeypatch):
    monkeypatch.setattr(workers, "_QUIET_SECONDS", 0)
    caplog.set_level(logging.WARNING, "delm")  # a quiet cluster may have silenced the handler
    with (
        threaded_workers(),
        delm.config(worker_timeout="500ms"),
        pytest.raises(TimeoutError, match=r"no running worker.*worker_timeout"),
    ):
        delm.ELMRegressor().fit(X, Y)
    assert any(r.levelno == logging.WARNING and "waiting for" in r.message for r in caplog.records)
    with (
        pytest.raises(ValueError, match="worker_timeout must be"),
        delm.config(worker_timeout="soon"),
    ):
        pass


def test_a_task_can_fit_an_array_that_is_still_being_persisted():
    model = delm.ELMRegressor(50, alpha=1.0, weights="gaussian", random_state=0)

    def task():
        rows = da.from_array(X, (1000, 6)).map_blocks(np.copy).persist()
        return clone(model).fit(rows - rows.mean(axis=0), Y)

    expected = clone(model).fit(X - X.mean(axis=0), Y)
    with threaded_workers(1) as client:
        np.testing.assert_allclose(
            client.submit(task).result(60).predict(X), expected.predict(X), atol=1e-6
        )
