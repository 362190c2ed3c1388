import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner

import delm
from delm.cli import commands
from delm.files import parquet_parts
from delm.storage import datasets
from delm.storage.stores import Location

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": rng.permutation(900),
        "code": [f"0{i}" for i in range(900)],
        "a": rng.normal(size=900).round(3),
    }
)
MODEL = delm.RandomFeatures(6, random_state=0).fit(FRAME[["a"]])
H = MODEL.transform(FRAME)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("delm.files.parquet_parts._PART_BYTES", 1200)
    monkeypatch.setattr("delm.data.zarr_arrays.READ_BYTES", 1200)
    FRAME[:550].to_csv("a.csv", index=False), FRAME[550:].to_csv("b.csv", index=False)
    MODEL.save("model")


def run(line):
    return CliRunner().invoke(commands, f"transform {line}")


def read(path):
    if path.endswith(".parquet"):
        frame = pd.read_parquet(path)
        return frame[["id", "code"]], frame.iloc[:, 2:].to_numpy()
    kept = {name: delm.open_dataset(path, y=name)[1].compute() for name in ("id", "code")}
    return pd.DataFrame(kept), delm.open_dataset(path)[0].compute()


@pytest.mark.parametrize("path", ["out.parquet", "out.zarr"])
def test_features_are_stopped_resumed_extended_and_joined(path, monkeypatch):
    writer = parquet_parts._WriteParts if path.endswith(".parquet") else datasets.Write
    fold, starts = writer.accumulate, []

    def stopping(self, state, block):
        starts.append(block.start)
        if len(starts) == 4:
            raise OSError(28, "No space left")
        fold(self, state, block)

    monkeypatch.setattr(writer, "accumulate", stopping)
    for name, flag in [("a", ""), ("b", "--append")]:
        starts.clear()
        line = f"model {name}.csv -o {path} --keep id --keep code --dtype float16 {flag}"
        line += f" --checkpoint {name} --threads 1"
        assert "No space" in run(line).output
        assert not flag or len(read(path)[0]) == 550
        assert run(line).exit_code == 0
        assert starts[4] == starts[3] > 0
    assert run(line).exit_code == 0  # as after a kill at the very end
    kept, values = read(path)
    assert values.dtype == np.float16
    assert len(kept) == len(kept.merge(FRAME, on=["id", "code"])) == 900
    np.testing.assert_array_equal(values, H.astype(np.float16))

    delm.RandomFeatures(6, random_state=1).fit(FRAME[["a"]]).save("other")
    assert (
        "its model is"
        in run(f"other b.csv -o {path} --keep id --keep code --dtype float16 --append").output
    )
    assert "its dtype is" in run(f"model b.csv -o {path} --keep id --keep code --append").output
    assert "--overwrite" in run(f"model b.csv -o {path} --keep id").output
    assert len(read(path)[0]) == 900


def test_the_command_resumes_a_checkpoint_of_write_array():
    delm.write_dataset("rows", FRAME[["a"]].to_numpy())
    delm.write_array("first", MODEL.transform(delm.open_dataset("rows")[0]), checkpoint="progress")
    result = run("model rows -o second --checkpoint progress")
    assert result.exit_code == 0, result.output
    np.testing.assert_allclose(zarr.open_array("second")[:], H)


def test_a_bare_array_is_extended_too():
    assert run("model a.csv -o out").exit_code == run("model b.csv -o out --append").exit_code == 0
    np.testing.assert_allclose(zarr.open_array("out")[:], H)
    assert zarr.open_array("out").attrs["delm"]["features"]["layer"] == 0


@pytest.mark.parametrize("path", ["out.parquet", "out.zarr"])
def test_from_python(path):
    delm.write_features(path, MODEL, FRAME[:5], keep=["id", "code"])
    delm.write_features(path, MODEL, FRAME[:100], keep=["id", "code"], overwrite=True)
    delm.write_dataset("table", FRAME[100:800])
    delm.write_features(
        path, MODEL, delm.open_dataset("table")[0], keep=["id", "code"], append=True
    )
    rest = FRAME[800:]
    delm.write_features(
        path, MODEL, rest[["a"]].to_numpy(), keep={"id": rest.id, "code": rest.code}, append=True
    )
    kept, values = read(path)
    assert kept.to_numpy().tolist() == FRAME[["id", "code"]].to_numpy().tolist()
    np.testing.assert_allclose(values, H)


@pytest.mark.parametrize("path", ["out.parquet", "out.zarr"])
def test_a_replacement_that_fails_leaves_the_older_features(path, monkeypatch):
    line = f"-o {path} --keep id --keep code --overwrite"
    assert run(f"model a.csv {line}").exit_code == 0
    move_to = Location.move_to

    def failing(self, target):
        if ".delm-draft" in self.path:
            raise OSError(28, "No space left")
        move_to(self, target)

    monkeypatch.setattr(Location, "move_to", failing)
    assert "No space left" in run(f"model b.csv {line}").output
    np.testing.assert_allclose(read(path)[1], H[:550], rtol=1e-5, atol=1e-6)


def test_parquet_is_written_and_replaced_in_an_object_store(tmp_path):
    url = f"memory://{tmp_path.name}/out.parquet"
    for name, rows in [("a", H[:550]), ("b", H[550:])]:
        assert run(f"model {name}.csv -o {url} --overwrite").exit_code == 0
        np.testing.assert_allclose(pd.read_parquet(url), rows, rtol=1e-5, atol=1e-6)
