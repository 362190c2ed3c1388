"""A model holds nobody's rows, no message holds a password, and none of a user's files is lost."""

import pickle
import traceback
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import Client

import delm

_rng = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "name": [f"person-{i}" for i in range(400)],
        "employer": [f"firm {i % 25}" for i in range(380)] + [f"person-{i}" for i in range(20)],
        "age": _rng.uniform(20, 70, 400),
    }
)
PAY = _rng.normal(4e4, 1e4, 400)


def saved_bytes(model, path):
    model.save(path)
    arrays = zarr.open_group(path, mode="r").arrays()
    return b"".join([(path / "zarr.json").read_bytes(), *(a[...].tobytes() for _, a in arrays)])


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("kind", [delm.ELMRegressor, delm.MLMOELMRegressor])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_nothing_that_is_stored_holds_a_row(tmp_path, kind, method):
    model = kind(20, keep_moments=True, random_state=0)
    getattr(model, method)(PEOPLE[:300], PAY[:300]).partial_fit(PEOPLE[300:], PAY[300:])
    for i, each in enumerate([model, model.empty_copy()]):
        for content in (pickle.dumps(each), saved_bytes(each, tmp_path / f"{i}.zarr")):
            assert b"firm 3" in content
            assert b"person-" not in content
            assert not any(value.tobytes() in content for value in PAY)


def test_saving_a_stream_of_few_rows_says_what_it_costs(tmp_path):
    model = delm.ELMRegressor(5).partial_fit(PEOPLE[["age"]][:9], PAY[:9])
    with pytest.warns(UserWarning, match="only 9 rows"):
        model.save(tmp_path / "model")


@pytest.mark.parametrize(
    "action",
    [
        delm.load,
        delm.open_dataset,
        lambda url: delm.convert(url, "memory://out"),
        delm.ELMRegressor(2).fit([[0], [1]], [0, 1]).to_onnx,
    ],
)
def test_no_error_repeats_a_password(action):
    url = "memory://ann:" + "sesame@host/place"
    if hasattr(action, "__self__"):
        action(url)  # so that the second export finds it there
    with pytest.raises((OSError, ValueError)) as caught:
        action(url + "-elsewhere" * (not hasattr(action, "__self__")))
    told = "".join(traceback.format_exception(caught.value))
    assert "@host/place" in told
    assert "sesame" not in told


def test_local_workers_refuse_a_client_without_their_keys(cluster):
    with pytest.raises(OSError, match=r"reset by peer|Timed out|closed"):
        Client(cluster.scheduler_address.replace("tls", "tcp"), timeout=1, set_as_default=False)


def test_replacing_a_store_keeps_the_files_that_the_user_put_in_it(tmp_path):
    model = delm.ELMRegressor(5).fit(rows := PEOPLE[["age"]], PAY)
    writers = {
        "model.zarr": lambda path: model.save(path, overwrite=True),
        "data.zarr": lambda path: delm.write_dataset(path, rows, PAY, overwrite=True),
        "features.parquet": lambda path: delm.write_features(path, model, rows, overwrite=True),
    }
    for name, write in writers.items():
        write(path := tmp_path / name)
        own = set(path.rglob("*"))
        Path(path, "notes").mkdir()
        Path(path, "notes/why.txt").write_text("mine")
        delm.write_array(path / "scores.zarr", PAY)
        write(path)
        assert Path(path, "notes/why.txt").read_text() == "mine"
        np.testing.assert_array_equal(delm.open_dataset(path / "scores.zarr")[0], PAY)
        assert {
            each for each in path.rglob("*") if not {"notes", "scores.zarr"} & {*each.parts}
        } == own
