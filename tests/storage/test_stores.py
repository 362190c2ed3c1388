"""Stores stay whole, whatever else is done to them, and open from wherever they are."""

import functools
import http.server
import json
import threading
import zipfile
from pathlib import Path

import dask.array as da
import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import table

import delm
from delm.storage.stores import Location

X, LABELS, Y = table()


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("more.npz", X=X, y=LABELS)


def fitted():
    return delm.ELMClassifier(10, keep_moments=True, random_state=0).fit(X, LABELS)


@pytest.mark.parametrize("rows", [X, pd.DataFrame(X).assign(word="w")], ids=["array", "table"])
def test_a_replaced_store_is_noticed(rows):
    delm.write_dataset("d.zarr", rows, LABELS)
    opened = delm.open_dataset("d.zarr")
    delm.write_dataset("d.zarr", rows[::-1], LABELS[::-1], overwrite=True)
    with pytest.raises(ValueError, match="replaced after it was opened"):
        delm.ELMClassifier(5).fit(*opened)


def test_so_is_one_that_zarr_itself_replaced():
    opened = zarr.create_array("x.zarr", data=LABELS[:, None])
    zarr.create_array("x.zarr", data=LABELS[:, None].astype(float), overwrite=True)
    with pytest.raises(ValueError, match="replaced"):
        delm.RandomFeatures(2).fit(opened)


def test_zarrs_default_format_changes_nothing():
    model = fitted()
    with zarr.config.set({"default_zarr_format": 2}):
        for _ in range(2):
            model.save("m.zarr", overwrite=True)
            delm.write_array("a.zarr", X, overwrite=True)
            delm.convert("more.npz", "d.zarr", append=True)
    rows = delm.open_dataset("d.zarr")
    assert delm.load("m.zarr").score(*rows) == model.score(X, LABELS)
    assert (len(rows[0]), len(delm.open_dataset("a.zarr")[0])) == (1200, 600)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_an_append_shows_after_consolidation_even_to_zarr():
    delm.convert("more.npz", "d.zarr")
    zarr.consolidate_metadata("d.zarr")
    before = delm.open_dataset("d.zarr")[0]
    delm.convert("more.npz", "d.zarr", append=True)
    assert len(delm.open_dataset("d.zarr")[0]) == zarr.open("d.zarr")["X"].shape[0] == 1200
    np.testing.assert_array_equal(before, X)


@pytest.mark.parametrize("url", ["d.zarr", "memory://locked.zarr", "s3://bucket/d.zarr"])
def test_a_second_writer_is_refused(url, request):
    options = request.getfixturevalue("s3").storage_options if "s3" in url else None
    np.savez("rows.npz", X=X, y=LABELS)
    delm.write_dataset(url, X, LABELS, overwrite=True, storage_options=options)
    with Location(url, options).locked():
        for way in ({"append": True}, {"overwrite": True}):
            with pytest.raises(FileExistsError, match="Another process is writing"):
                delm.convert("rows.npz", url, storage_options=options, **way)
    delm.convert("rows.npz", url, append=True, storage_options=options)
    assert len(delm.open_dataset(url, storage_options=options)[0]) == 1200


def test_the_lock_of_a_dead_writer_is_cleared():
    delm.convert("more.npz", "d.zarr")
    with Location("d.zarr", None).locked():
        machine, _, rest = Path("d.zarr.delm-lock").read_text().split("-")
    Path("d.zarr.delm-lock").write_text(f"{machine}-99999999-{rest}")
    assert delm.convert("more.npz", "d.zarr", append=True)["rows"] == 600
    assert not list(Path().glob("*.delm-*"))


def test_a_small_first_write_does_not_fix_tiny_chunks():
    delm.write_dataset("d.zarr", X[:5], LABELS[:5])
    assert delm.convert("more.npz", "d.zarr", append=True)["rows"] == 600
    assert zarr.open("d.zarr")["X"].nchunks == 1
    np.testing.assert_array_equal(delm.open_dataset("d.zarr")[0], np.vstack([X[:5], X]))


def test_long_integers_are_not_appended_to_floats():
    np.savez("floats.npz", X=X, y=LABELS + 0.5)
    np.savez("long.npz", X=X, y=LABELS + 2**60)
    delm.convert("floats.npz", "d.zarr")
    with pytest.raises(ValueError, match="cannot hold exactly"):
        delm.convert("long.npz", "d.zarr", append=True)


def test_any_array_of_a_model_with_a_wrong_shape_is_refused():
    fitted().save("m.zarr")
    paths = [p for p in Path("m.zarr").glob("*/zarr.json") if "curve" not in str(p)]
    assert len(paths) > 10
    for path in paths:
        metadata = json.loads(intact := path.read_text())
        shape = [*metadata["shape"][:-1], metadata["shape"][-1] - 1]
        path.write_text(json.dumps(metadata | {"shape": shape}))
        with pytest.raises(ValueError, match="damaged"):
            delm.load("m.zarr")
        path.write_text(json.dumps(metadata | {"shape": [10**14] * len(shape)}))
        with pytest.raises(MemoryError, match="damaged"):
            delm.load("m.zarr")
        path.write_text(intact)


def test_stores_open_over_http_and_as_objects(tmp_path):
    delm.write_dataset("d[1].zarr", X, LABELS)
    (model := fitted()).save("m.zarr")
    expected = model.score(X, LABELS)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert (
                delm.load(f"{url}/m.zarr").score(*delm.open_dataset(f"{url}/d[1].zarr")) == expected
            )
            with pytest.raises(FileNotFoundError):
                delm.load(f"{url}/none.zarr")
        finally:
            server.shutdown()
    for path in Path("d[1].zarr").rglob("*"):
        if path.is_file():
            fsspec.filesystem("memory").pipe_file(f"/{path}", path.read_bytes())
    stores = (
        zarr.storage.LocalStore("d[1].zarr"),
        zarr.storage.FsspecStore.from_url("memory://d[1].zarr"),
    )
    for store in ("memory://d[1].zarr", *stores):
        assert model.score(*delm.open_dataset(store)) == expected


def test_a_zip_is_a_zip():
    model = fitted()
    for _ in range(2):
        model.save("m.zip", overwrite=True)
        delm.write_dataset("d.zip", X, LABELS, overwrite=True)
    assert zipfile.is_zipfile("m.zip")
    assert delm.load("m.zip").score(*delm.open_dataset("d.zip")) == model.score(X, LABELS)
    assert sorted(path.name for path in Path().iterdir()) == ["d.zip", "m.zip", "more.npz"]
    with pytest.raises(FileExistsError, match="Unzip"):
        delm.convert("more.npz", "d.zip", append=True)


def test_a_mistyped_scratch_bucket_is_not_created(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.storage_options)
    rows = da.from_array(X, (20, 6)).cumsum(axis=0)
    with delm.config(scratch="s3://buckte/tmp"), pytest.raises(FileNotFoundError, match="buckte"):
        delm.RandomFeatures(2).fit(rows)
    assert s3.ls("", refresh=True) == ["bucket"]
    with delm.config(scratch="s3://bucket/tmp"):
        delm.RandomFeatures(2).fit(rows)


@pytest.mark.parametrize("pipeline", ["BatchedCodecPipeline", "FusedCodecPipeline"])
def test_a_missing_chunk_is_an_error_under_every_pipeline(pipeline):
    if not hasattr(zarr.core.codec_pipeline, pipeline):
        pytest.skip(f"this zarr has no {pipeline}")
    with zarr.config.set({"codec_pipeline.path": f"zarr.core.codec_pipeline.{pipeline}"}):
        delm.write_dataset("d.zarr", X, LABELS)
        np.testing.assert_array_equal(delm.open_dataset("d.zarr")[0], X)
        Path("d.zarr/X/c/0/0").unlink()
        with pytest.raises(OSError, match="missing"):
            delm.open_dataset("d.zarr")[0].compute()


@pytest.mark.skipif(not hasattr(zarr.Array, "read_chunk_sizes"), reason="this zarr has none")
def test_rectilinear_chunks():
    with zarr.config.set({"array.rectilinear_chunks": True}):
        rows = zarr.create_array(
            "x.zarr", shape=X.shape, dtype=float, chunks=[[50, 450, 100], [2, 4]]
        )
        rows[:] = X
        model = delm.ELMClassifier(10, random_state=0)
        np.testing.assert_allclose(
            model.fit(rows, LABELS).output_weights_, fitted().output_weights_
        )
        np.testing.assert_array_equal(delm.open_dataset("x.zarr")[0], X)
