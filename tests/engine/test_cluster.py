import os
import time

import numpy as np
import psutil
import pytest
from helpers import assert_close, in_zarr, table
from sklearn.base import clone

import delm
from delm.cli.options import local_cluster
from delm.data.dataset import Block
from delm.data.inputs import rows_in_memory
from delm.engine import submitting
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost

X, LABELS, Y = table(3000)


def test_closed_form_fits_agree_wherever_they_run(tmp_path, many_tasks, request):
    stored = in_zarr(tmp_path / "X", X, (100, 6))
    model = delm.ELMClassifier(50, random_state=0)
    fits = []
    for threads in (1, 2, 7):
        with delm.config(threads=threads):
            fits.append(clone(model).fit(stored, LABELS))
    request.getfixturevalue("client")
    fits.append(clone(model).fit(stored, LABELS))
    for fit in fits[1:]:
        assert_close(fit.output_weights_, fits[0].output_weights_, 1e-10)


def test_every_worker_folds_and_each_row_counts_once(client, many_tasks):
    class Visits(Reduction):
        def cost(self, width, itemsize):
            return Cost(tile_rows=100)

        def start(self):
            return []

        def accumulate(self, state, block):
            state.extend((row, os.getpid()) for row in block.y)

        def merge(self, state, other):
            state.extend(other)

    visits = Engine().reduce(rows_in_memory(Block(X, np.arange(len(X)))), Visits(), None)
    rows, processes = zip(*visits, strict=True)
    assert sorted(rows) == list(range(len(X)))
    assert set(processes) == set(client.run(os.getpid).values())


def test_a_fit_inside_a_task_does_not_wait_for_the_cluster(client):
    fits = [client.submit(delm.ELMRegressor(9, random_state=i).fit, X, Y) for i in range(2)]
    assert all(fit.result(timeout=60).n_features_in_ == 6 for fit in fits)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_worker_deaths_change_nothing(monkeypatch):
    monkeypatch.setattr("delm.engine.plan._LANE_FLOPS", 1)
    monkeypatch.setattr("delm.engine.plan._LANE_FLOPS_PER_STATE_BYTE", 1)
    monkeypatch.setattr(submitting, "_INLINE_BYTES", 2000)  # so that rows and weights are scattered
    model = delm.MLMOELMClassifier((8, 40), start="random", max_iter=1, random_state=0)
    submit, runs, killed = submitting.Submitter.submit, [], []

    def submit_and_kill(self, *arguments):
        futures = submit(self, *arguments)
        runs.append(None)
        if len(runs) in (10, 25):
            killed.append(max(self.client.run(os.getpid, on_error="ignore").values()))
            psutil.Process(killed[-1]).kill()
        return futures

    with local_cluster(2, threads=1):
        expected = clone(model).fit(X, LABELS)
        monkeypatch.setattr(submitting.Submitter, "submit", submit_and_kill)
        model.fit(X, LABELS)
    assert len(killed) == 2
    np.testing.assert_array_equal(model.output_weights_, expected.output_weights_)


def test_our_clusters_listen_on_loopback_only(client):
    processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
    sockets = [c for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}


def test_an_interrupt_cancels_the_work(client, many_tasks, monkeypatch):
    class Slow(Reduction):
        def cost(self, width, itemsize):
            return Cost(tile_rows=30)

        def start(self):
            return []

        def accumulate(self, state, block):
            time.sleep(0.2)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    def n_tasks():
        return client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))

    monkeypatch.setattr(submitting.Arrivals, "during", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        Engine().reduce(rows_in_memory(Block(X)), Slow(), None)
    deadline = time.monotonic() + 4  # the work would take 10 seconds
    while n_tasks() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not n_tasks()
    assert caught.traceback  # which a notebook keeps, with every future in its frames
