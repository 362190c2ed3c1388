"""Shuffled rows: every row comes up, with its weight, and well mixed."""

from contextlib import closing

import numpy as np
import pytest
from helpers import in_zarr

import delm
from delm.data.inputs import open_rows
from delm.engine import cache, shuffling
from delm.engine.passes import Engine
from delm.engine.shuffling import Draw, Shuffled, batches
from delm.fitting.reductions import Collect

N_ROWS = 6400
NUMBERS = np.arange(N_ROWS, dtype=float)[:, None]


@pytest.fixture(autouse=True)
def many_parts(monkeypatch):
    monkeypatch.setattr(shuffling, "_PART_ROWS", 400)


def read(select, X=NUMBERS, weights=None, n_kept=N_ROWS, **options):
    with Engine() as engine:
        rows, mean = (
            open_rows(X, None, weights, engine.column),
            np.mean(1 if weights is None else weights),
        )
        with closing(Shuffled(engine, rows, (), 0, mean, N_ROWS, 0)) as shuffled:
            shuffled.reserve(n_kept, is_exact=True)
            return engine.reduce(select(shuffled), Collect(2 * N_ROWS), None, **options).joined()


def drawn(n_taken, n_steps, n_replicas=1, **options):
    draw = (0,), 100, n_replicas, n_taken, n_steps
    return read(lambda rows: batches([Draw(rows, *draw)]), n_lanes=n_replicas, **options).X[:, 0]


@pytest.mark.parametrize("mixed_bytes", [2**28, 30_000], ids=["one group", "several groups"])
def test_an_epoch_has_nearly_each_row_once(monkeypatch, mixed_bytes):
    monkeypatch.setattr(shuffling, "_MIXED_BYTES", mixed_bytes)
    rows = np.concatenate([drawn(n_taken, 4, 2) for n_taken in range(0, 32, 4)])
    assert len(rows) == N_ROWS
    assert len(set(rows)) > 0.99 * N_ROWS


@pytest.mark.parametrize("mixed_bytes", [2**28, 30_000, 14_000], ids=["16", "4", "2 parts at once"])
def test_each_minibatch_of_sorted_rows_comes_from_all_over(monkeypatch, mixed_bytes):
    monkeypatch.setattr(shuffling, "_MIXED_BYTES", mixed_bytes)
    for batch in drawn(3, 5).reshape(5, 100):
        assert len(set(batch // 800)) == 8


def test_heavy_rows_come_up_often_and_lightly():
    weights, draw = np.where(NUMBERS[:, 0] < 8, 400.0, 1), ((0,), 100, 1, 16, 16)
    rows = read(lambda rows: batches([Draw(rows, *draw)]), weights=weights, n_lanes=1)
    assert np.average(rows.X[:, 0] < 8, weights=rows.weights) == pytest.approx(1 / 3, abs=0.05)
    assert rows.weights.max() < 2 * weights.mean()


@pytest.mark.parametrize("n_kept", [N_ROWS, N_ROWS // 2])
def test_a_sample_stands_for_all_the_rows(n_kept):
    weights = np.linspace(0.01, 2, N_ROWS) ** 4
    rows = read(lambda rows: rows.sample(0, 2000), weights=weights, n_kept=n_kept)
    assert rows.weights.sum() == pytest.approx(weights.sum(), rel=0.06)
    assert rows.weights @ rows.X[:, 0] == pytest.approx(weights @ NUMBERS[:, 0], rel=0.06)


def test_heavy_rows_that_lie_together_do_not_swell_their_part(monkeypatch):
    monkeypatch.setattr(shuffling, "_PART_BYTES", 16 * 800)
    weights = np.where(NUMBERS[:, 0] < 8, 1e4, 1)
    rows = read(lambda rows: rows.sample(0, N_ROWS), weights=weights)
    assert N_ROWS + 700 < len(rows) <= N_ROWS + 800


@pytest.mark.parametrize("mixed_bytes", [2**28, 14_000], ids=["one group", "several groups"])
def test_the_whole_sample_is_exact(many_tasks, monkeypatch, mixed_bytes):
    monkeypatch.setattr(shuffling, "_MIXED_BYTES", mixed_bytes)
    weights = np.linspace(0.01, 2, N_ROWS) ** 4
    rows = read(lambda rows: rows.sample(0, N_ROWS), weights=weights)
    np.testing.assert_allclose(np.bincount(rows.X[:, 0].astype(int), rows.weights), weights)


@pytest.mark.parametrize("mixed_bytes", [2**28, 30_000], ids=["one group", "several groups"])
def test_the_order_is_the_same_from_disk_and_on_a_cluster(
    request, monkeypatch, tmp_path, mixed_bytes
):
    monkeypatch.setattr(shuffling, "_MIXED_BYTES", mixed_bytes)
    expected, stored = drawn(7, 9, 4), in_zarr(tmp_path / "X", NUMBERS, (333, 1))
    request.getfixturevalue("client")
    np.testing.assert_array_equal(drawn(7, 9, 4, X=stored), expected)
    monkeypatch.setattr(cache, "_SHARE_OF_MEMORY", 0)
    with delm.config(scratch=tmp_path / "scratch"):
        np.testing.assert_array_equal(drawn(7, 9, 4, X=stored), expected)
    assert not list((tmp_path / "scratch").iterdir())
