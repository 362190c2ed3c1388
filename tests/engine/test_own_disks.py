"""Workers that do not share the driver's disk, and the scratch files that they then ask for."""

import os
import sys

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st

import delm
from delm.cli import commands
from delm.engine.passes import Engine

_rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"a": _rng.normal(size=600), "shop": _rng.choice(["n", "s"], 600)})
ROWS = ROWS.assign(y=3 * ROWS.a + (ROWS.shop == "n"))
# This path is another folder in each process that has another working directory.
OWN_DISK = "/proc/self/cwd"


@pytest.fixture
def move_workers(client, tmp_path, monkeypatch):
    """Put the workers on the driver's disk, and give the function that moves them to another."""
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    homes = client.run(os.getcwd)
    for name in ("driver", "workers"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "driver")
    client.run(os.chdir, tmp_path / "driver")
    with dask.config.set({"temporary-directory": OWN_DISK}):
        yield lambda: client.run(os.chdir, tmp_path / "workers")
    client.run(os.chdir, homes.popitem()[1])
    assert not list((tmp_path / "workers").iterdir())


def test_a_polars_query_is_sent_from_the_driver(move_workers):
    move_workers()
    query = pl.from_pandas(ROWS).lazy()
    model = delm.ELMRegressor(0).fit(query, "y")
    assert_close(model.predict(query).compute(), ROWS.y, 1e-3)


@pytest.mark.parametrize("form", ["parquet", "npz"])
def test_the_commands_send_the_files_that_they_convert(move_workers, connection, form):
    move_workers()
    ROWS.to_parquet("rows.parquet")
    np.savez("rows.npz", X=np.c_[ROWS.a, ROWS.shop == "n"], y=ROWS.y)
    for line in ("fit {} --target y --hidden 0 -o m.zarr", "predict m.zarr {} -o out.csv"):
        result = CliRunner().invoke(commands, f"{line.format(f'rows.{form}')} {connection}")
        assert result.exit_code == 0, result.output
    assert_close(pd.read_csv("out.csv").prediction, ROWS.y, 1e-3)


@pytest.mark.parametrize("n_passes", [1, 2, 4])
def test_a_fit_goes_on_once_its_workers_no_longer_share_the_disk(
    move_workers, monkeypatch, n_passes
):
    reduce, passes = Engine.reduce, []

    def moving(*arguments, **options):
        passes.append(len(passes) + 1 == n_passes and move_workers())
        return reduce(*arguments, **options)

    monkeypatch.setattr(Engine, "reduce", moving)
    monkeypatch.setattr("delm.engine.cache._SHARE_OF_MEMORY", 0)
    model = delm.MLMOELMRegressor((8, 8), max_iter=1, random_state=0)
    assert model.fit(dd.from_pandas(ROWS, 3).shuffle("a"), "y").score(ROWS, "y") > 0.9
    assert any(passes)


def test_a_stored_table_that_workers_lack_is_not_called_damaged(move_workers):
    delm.write_dataset("rows.zarr", ROWS, "y")
    move_workers()
    with pytest.raises(OSError, match="Not every worker can read"):
        delm.ELMRegressor(0).fit(*delm.open_dataset(f"{OWN_DISK}/rows.zarr"))


def test_scratch_at_a_url_uses_the_storage_options(s3, monkeypatch):
    monkeypatch.setattr("delm.engine.cache._SHARE_OF_MEMORY", 0)
    frame, scores = dd.from_pandas(ROWS, 3).sort_values("a"), []
    for place in ({}, {"scratch": "s3://bucket/scratch", "storage_options": s3.storage_options}):
        with delm.config(**place):
            model = delm.MLMOELMRegressor((8, 8), max_iter=1, random_state=0).fit(frame, "y")
        scores.append(model.score(ROWS, "y"))
    assert scores[0] == scores[1] > 0.9
    assert not s3.find("bucket")


@given(st.integers(0, 40), st.integers(0, 40), st.integers(0, 5))
def test_any_run_of_a_spilled_arrays_rows_is_read_back(monkeypatch, start, stop, width):
    monkeypatch.setattr("delm.engine.scratch._SLAB_BYTES", 100)
    array = np.asfortranarray(_rng.normal(size=(30, width)))
    with Engine() as engine:
        spilled = engine.scratch.folder.spill(array)
        np.testing.assert_array_equal(spilled[start:stop, ...], array[start:stop])
        np.testing.assert_array_equal(spilled.load(), array)
