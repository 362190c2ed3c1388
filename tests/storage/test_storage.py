import json
import os
import shutil
import subprocess
import sys
import uuid

import dask.array as da
import numpy as np
import pytest
import zarr
from helpers import table
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import delm
from delm.data import zarr_arrays
from delm.storage.stores import Location

X, LABELS, Y = table(300)


@pytest.fixture(params=["folder", "url"])
def path(request, tmp_path):
    return str(tmp_path / "out") if request.param == "folder" else f"memory://{uuid.uuid4()}/out"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(zarr_arrays, "READ_BYTES", 200)


def failing():
    def fail(block, block_id=None):
        if block_id[0] == 2:
            raise RuntimeError("the source broke")
        return block

    return da.from_array(X, (100, 6)).map_blocks(fail, meta=X[:0])


@given(
    data=arrays(
        st.sampled_from(["u1", "i8", "f4", "?"]), array_shapes(min_side=0, max_side=30, max_dims=2)
    ),
    chunk=st.integers(1, 30),
)
def test_arrays_round_trip(tmp_path, small_chunks, many_tasks, data, chunk):
    delm.write_array(tmp_path / "out", da.from_array(data, chunk), overwrite=True)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out")[:], data, strict=True)
    assert os.listdir(tmp_path) == ["out"]


def test_misaligned_chunks_lose_no_rows_on_a_cluster(tmp_path, small_chunks, many_tasks, client):
    delm.write_dataset(tmp_path / "out", da.from_array(X, (7, 4)), da.from_array(LABELS, 11))
    stored_X, stored_y = delm.open_dataset(tmp_path / "out")
    np.testing.assert_array_equal(stored_X, X)
    np.testing.assert_array_equal(stored_y, LABELS)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_other_peoples_groups_open(tmp_path, zarr_format):
    group = zarr.create_group(tmp_path, zarr_format=zarr_format)
    group.create_array("images", data=X * (X[:, :1] > 9), chunks=(7, 2))  # no chunk is stored
    group.create_array("labels", data=LABELS)
    stored_X, stored_y = delm.open_dataset(tmp_path, x="images", y="labels")
    assert not stored_X.any().compute()
    np.testing.assert_array_equal(stored_y, LABELS)
    assert delm.open_dataset(tmp_path, x="images")[1] is None
    with pytest.raises(ValueError, match=r"no array 'X'. It has \['images', 'labels'\]"):
        delm.open_dataset(tmp_path)
    group["images"].attrs["scale_factor"] = 0.1
    group["images"].attrs["add_offset"] = 7
    assert (delm.open_dataset(tmp_path, x="images")[0] == 7).all().compute()


def test_an_output_is_replaced_only_on_request_and_only_by_a_whole_one(path):
    delm.write_dataset(path, X, LABELS)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        delm.write_dataset(path, X + 1)
    with pytest.raises(FileExistsError, match="is a delm dataset"):
        delm.RandomFeatures(3).fit(X).save(path, overwrite=True)
    with pytest.raises(RuntimeError, match="the source broke"):
        delm.write_dataset(path, failing(), overwrite=True)
    old, _ = delm.open_dataset(path)
    np.testing.assert_array_equal(old, X)

    delm.write_dataset(path, old + 1, overwrite=True)  # from itself
    new, y = delm.open_dataset(path)
    np.testing.assert_array_equal(new, X + 1)
    assert y is None
    assert new.name != old.name


def test_what_is_not_ours_is_never_replaced(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.txt").write_text("precious")
    zarr.create_array(tmp_path / "foreign", data=X)
    for name in ("notes", "notes/a.txt", "foreign"):
        with pytest.raises(FileExistsError, match="not written by delm"):
            delm.write_array(tmp_path / name, X, overwrite=True)
    assert (tmp_path / "notes" / "a.txt").read_text() == "precious"


def test_a_store_does_not_open_before_it_is_whole(path):
    def peek(block):
        with pytest.raises((FileNotFoundError, ValueError), match=r"does not exist|incomplete"):
            delm.open_dataset(path)
        raise RuntimeError("peeked")

    with pytest.raises(RuntimeError, match="peeked"):
        delm.write_dataset(path, da.from_array(X).map_blocks(peek, meta=X[:0]))
    with pytest.raises(FileNotFoundError, match="does not exist"):
        delm.open_dataset(path)


@pytest.mark.parametrize("move", [1, 2])
def test_a_failed_move_restores_the_old_store(path, monkeypatch, move):
    delm.write_array(path, X)
    moves, move_to = [], Location.move_to

    def flaky(self, target):
        moves.append(target)
        if len(moves) == move:
            raise OSError("disk full")
        move_to(self, target)

    monkeypatch.setattr(Location, "move_to", flaky)
    with pytest.raises(OSError, match="disk full"):
        delm.write_array(path, X + 1, overwrite=True)
    np.testing.assert_array_equal(delm.open_dataset(path)[0], X)


KILLED_SAVE = """
import os, sys, delm
model, rename = delm.RandomFeatures(9).fit([[0], [1]]), os.rename
def rename_and_die(*paths):
    rename(*paths)
    os._exit(9)
os.rename = rename_and_die
model.save(sys.argv[1], overwrite=True)
"""


def test_a_save_killed_between_its_moves_leaves_the_old_model(tmp_path):
    path = tmp_path / "model"
    delm.RandomFeatures(3).fit(X).save(path)
    assert subprocess.run([sys.executable, "-c", KILLED_SAVE, path], check=False).returncode == 9
    with pytest.warns(UserWarning, match="did not finish"):
        assert delm.load(path).n_hidden == 3
    with pytest.raises(FileExistsError):
        delm.RandomFeatures(4).fit(X).save(path)
    delm.RandomFeatures(4).fit(X).save(path, overwrite=True)
    assert delm.load(path).n_hidden == 4


@pytest.mark.parametrize(
    "damage", [os.remove, lambda file: file.write_bytes(file.read_bytes()[::-1])]
)
def test_damaged_chunks_are_errors_not_zeros(tmp_path, small_chunks, damage):
    delm.write_dataset(tmp_path / "data", X, LABELS)
    damage(tmp_path / "data/X/c/5/0")
    stored, _ = delm.open_dataset(tmp_path / "data")
    for data in (stored, stored + 1, zarr.open_array(tmp_path / "data/X")):
        with pytest.raises(OSError, match=r"Could not read rows \d+ to \d+ of .*data/X"):
            delm.RandomFeatures(3).fit(data)

    delm.ELMRegressor(3).fit(X, Y).save(tmp_path / "model")
    damage(tmp_path / "model/network.readout.weights/c/0/0")
    with pytest.raises(OSError, match="Could not read"):
        delm.load(tmp_path / "model")


def test_half_written_stores(tmp_path):
    delm.write_dataset(tmp_path / "data", X, LABELS)
    shutil.rmtree(tmp_path / "data/y")
    with pytest.raises(ValueError, match="has lost its array 'y'"):
        delm.open_dataset(tmp_path / "data")
    (tmp_path / "data/zarr.json").write_text('{"zarr_for')
    with pytest.raises(ValueError, match="damaged"):
        delm.open_dataset(tmp_path / "data")
    os.remove(tmp_path / "data/zarr.json")
    with pytest.raises(ValueError, match="half written"):
        delm.open_dataset(tmp_path / "data")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array(["a", None], object), "row 1 holds None"),
        (np.array(["a", 1], object), "row 1 holds 1"),
        (da.ones(4).map_blocks(lambda block: block / 2, dtype=int), "declares int64"),
    ],
)
def test_values_that_would_change_are_not_written(tmp_path, array, message):
    with pytest.raises(TypeError, match=message):
        delm.write_array(tmp_path / "out", array)
    assert not os.listdir(tmp_path)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "model",
    [
        delm.ELMRegressor(9, activation="rbf", dtype=np.float32, alpha=np.float64(2)),
        delm.ELMClassifier(np.int64(9), random_state=1),
        delm.MLMOELMRegressor((4, 5), max_iter=[1, 2]),
        delm.MOELMAutoencoder(4, max_iter=1, early_stopping=False),
    ],
    ids=lambda model: type(model).__name__,
)
def test_models_round_trip(path, model):
    model.fit(X, LABELS).save(path)
    loaded = delm.load(path)
    assert type(loaded) is type(model)
    assert loaded.get_params() == model.get_params() | {"dtype": model.dtype and "float32"}
    np.testing.assert_equal(loaded._fitted.attributes, model._fitted.attributes)
    for method in {"transform", "predict"} & set(dir(model)):
        np.testing.assert_array_equal(
            getattr(loaded, method)(X), getattr(model, method)(X), strict=True
        )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"ELMRegressor"', '"os.system"', "damaged, or needs a newer delm"),
        ('"kind": "scale"', '"kind": "eval"', "damaged, or needs a newer delm"),
        ('"format": 1', '"format": 99', "Upgrade delm"),
        ('"complete": true', '"complete": false', "incomplete"),
        ('"kind": "model"', '"kind": "dataset"', "not a delm model"),
    ],
)
def test_models_name_only_what_is_registered(tmp_path, old, new, message):
    delm.ELMRegressor(3).fit(X, Y).save(tmp_path)
    text = json.dumps(json.loads((tmp_path / "zarr.json").read_text()))
    (tmp_path / "zarr.json").write_text(text.replace(old, new))
    with pytest.raises(ValueError, match=message):
        delm.load(tmp_path)
