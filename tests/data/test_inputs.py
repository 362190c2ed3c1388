"""Every way of holding the same rows gives the same model."""

import os
import tracemalloc
from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from helpers import assert_close, in_zarr, table
from hypothesis import given
from hypothesis import strategies as st

import delm
from delm.engine.passes import Engine

X, LABELS, Y = table(400)


def fit(X, y=Y, weights=None):
    return delm.ELMRegressor(20, random_state=0).fit(X, y, weights)


def chunkings(size):
    cuts = st.lists(st.integers(0, size), max_size=6)
    return cuts.map(lambda cuts: tuple(b - a for a, b in pairwise([0, *sorted(cuts), size])))


@given(chunkings(400), st.integers(1, 6), chunkings(400), chunkings(400), st.integers(1, 5))
def test_any_chunking(many_tasks, x_rows, x_columns, y_rows, w_rows, threads):
    weights = np.arange(400) % 3
    expected = fit(X, Y, weights)
    lazy_X, lazy_y = da.from_array(X, (x_rows, x_columns)), da.from_array(Y, (y_rows, 1))
    with delm.config(threads=threads):
        model = fit(lazy_X, lazy_y, da.from_array(weights, (w_rows,)))
        assert model.score(lazy_X, lazy_y) == pytest.approx(expected.score(X, Y))
    assert_close(model.predict(lazy_X).compute(), expected.predict(X))


def filtered(array, chunks):
    """Unknown sizes, with some blocks empty."""
    padded = da.from_array(np.concatenate([array[:150] * np.nan, array]), (chunks, -1))
    return padded[~da.isnan(padded[:, 0])]


FORMS = {
    "zarr 2": lambda path: in_zarr(path, X, (33, 4), zarr_format=2),
    "zarr 3": lambda path: in_zarr(path, X, (400, 1)),
    "shards": lambda path: in_zarr(path, X, (10, 6), shards=(70, 6)),
    "images": lambda path: in_zarr(path, X.reshape(-1, 3, 2), (50, 2, 1)),
    "from_zarr": lambda path: da.from_zarr(in_zarr(path, X, (33, 4))),
    "sliced": lambda path: da.from_zarr(in_zarr(path, np.r_[X, X] * 255, (33, 4)))[:400] / 255,
    "rechunked": lambda path: da.from_zarr(in_zarr(path, X, (33, 4))).rechunk((50, 6)),
    "centred": lambda path: (lazy := da.from_array(X, 20)) - lazy.mean(0) + X.mean(0),
    "shuffled": lambda path: da.from_array(X[(order := LABELS.argsort())], 25)[order.argsort()],
    "cumulative": lambda path: da.from_array(np.diff(X, axis=0, prepend=0), 10).cumsum(0),
    "persisted": lambda path: (da.from_array(X, (70, 3)) * 2).persist() / 2,
    "filtered": lambda path: filtered(X, 40),
    "fortran": lambda path: np.asfortranarray(X),
    "list": lambda path: X.tolist(),
    "sparse": lambda path: scipy.sparse.coo_array(X),
    "pandas": lambda path: pd.DataFrame(X, columns=list("abcdef")).convert_dtypes(),
    "dask frame": lambda path: dd.from_pandas(pd.DataFrame(X, columns=list("abcdef")), 3),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("on_cluster", [False, True])
def test_any_form(tmp_path, request, many_tasks, form, on_cluster):
    rows = X.reshape(-1, 3, 2) if form == "images" else X
    expected = fit(rows).predict(rows)
    if on_cluster:
        request.getfixturevalue("client")
    data = FORMS[form](tmp_path / "X")
    predictions = fit(data, filtered(Y, 111)).predict(data)
    assert isinstance(predictions, da.Array) == (
        isinstance(data, zarr.Array) or dask.is_dask_collection(data)
    )
    delm.write_array(tmp_path / "out", predictions)
    assert_close(zarr.open_array(tmp_path / "out")[:], expected)


def test_peer_to_peer_rechunks(client):
    assert_close(
        fit(da.from_array(X, (400, 1)).rechunk((50, 6), method="p2p")).output_weights_,
        fit(X).output_weights_,
    )


@pytest.mark.parametrize("form", ["sliced", "rechunked", "centred", "filtered"])
def test_row_local_graphs_are_not_staged(tmp_path, monkeypatch, form):
    monkeypatch.delattr(Engine, "computed")
    assert fit(FORMS[form](tmp_path / "X")).score(X, Y) > 0.5


def test_relative_paths_reach_workers_in_another_folder(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    assert os.getcwd() not in client.run(os.getcwd).values()
    delm.write_dataset("data.zarr", in_zarr("X.zarr", X, (50, 6)), Y)
    for data in (
        zarr.open_array("X.zarr"),
        da.from_zarr("X.zarr") + 0,
        delm.open_dataset("data.zarr")[0],
    ):
        assert_close(fit(data).output_weights_, fit(X).output_weights_)


def test_mapping_is_lazy_and_each_pass_reads_each_block_once():
    reads = []

    def read(block):
        reads.append(len(block))
        return block

    lazy = da.from_array(X, (50, 6)).map_blocks(read, meta=X[:0])
    model = delm.ELMClassifier(20, random_state=0).fit(lazy, LABELS)
    assert sum(reads) == 2 * len(X)
    outputs = [model.predict(lazy), model.decision_function(lazy), model.transform(lazy)]
    assert sum(reads) == 2 * len(X)
    assert [output.shape for output in outputs] == [(400,), (400, 3), (400, 20)]
    assert_close(outputs[2][120:130].compute(), model.transform(X[120:130]))
    assert sum(reads) == 2 * len(X) + 50


def test_wide_output_comes_in_small_blocks(tmp_path):
    stored = zarr.create_array(tmp_path / "X", shape=(10**6, 6), dtype="f4", chunks=(10**6, 6))
    features = delm.RandomFeatures(5000).fit(X).transform(stored)
    assert features.shape == (10**6, 5000)
    assert features.blocks[0].nbytes < 40e6


@pytest.mark.slow
def test_memory_stays_under_the_limit_whatever_the_rows(tmp_path):
    rng = da.random.default_rng(0)
    peaks = []
    for n_rows in (100_000, 1_000_000):
        rows = rng.random((n_rows, 40), dtype="f4", chunks=(5000, 40))
        tracemalloc.start()
        with delm.config(memory_limit="25MB", threads=1):
            model = delm.ELMClassifier(300, random_state=0).fit(rows, rows[:, 0] > 0.5)
            assert model.score(rows, rows[:, 0] > 0.5) > 0.9
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert max(peaks) < 25e6 < rows.nbytes / 3
    assert peaks[1] < 1.15 * peaks[0]
