"""One table, saved by many tools, reads as the same values."""

import bz2
import datetime
import json
from pathlib import Path

import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from click.testing import CliRunner
from PIL import Image

import delm
from delm.cli import commands

rng = np.random.default_rng(0)
NUMBERS = pd.DataFrame(rng.uniform(0, 9, (60, 3)).round(2), columns=["a", "b", "y"])
NUMBERS.loc[3, "b"] = np.nan
TABLE = NUMBERS.assign(kind=["tall", "short"] * 30)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path, **options):
    delm.convert(path, "rows", overwrite=True, **options)
    return [None if part is None else part.compute() for part in delm.open_dataset("rows")]


def run(line, **options):
    result = CliRunner(**options).invoke(commands, line)
    assert result.exit_code == 0, result.output
    return result.output


def as_stream(path):
    with pa.ipc.new_stream(path, (table := pa.Table.from_pandas(TABLE)).schema) as writer:
        writer.write_table(table, 25)


def as_arff(path):
    head = "% pots\n@RELATION pots\n" + "".join(f"@attribute {name} numeric\n" for name in NUMBERS)
    rows = TABLE.to_csv(index=False, header=False, na_rep="?")
    Path(path).write_text(f"{head}@attribute kind {{tall,short}}\n@data\n{rows}")


def as_packed_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("row", data=np.arange(60)).make_scale()
        for name, column in NUMBERS.items():
            file[name] = ((column - 1) * 100).round().fillna(-999).astype("i2")
            file[name].attrs.update(
                scale_factor=[0.01], add_offset=[1.0], _FillValue=np.int16([-999])
            )


GRID = xr.Dataset(
    {name: (("lat", "lon"), column.to_numpy().reshape(6, 10)) for name, column in NUMBERS.items()}
)
WRITERS = {
    **{
        f"JSON by {way}": lambda p, way=way: TABLE.to_json(p, orient=way)
        for way in ("records", "columns", "index", "split")
    },
    "JSON Lines": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "wrapped JSON": lambda path: Path(path).write_text(
        json.dumps({"page": 1, "rows": TABLE.to_dict("records")}, indent=1)
    ),
    "Excel": lambda path: (
        TABLE.to_excel(f"{path}.xlsx", index=False, startrow=2) or Path(f"{path}.xlsx").rename(path)
    ),
    "Feather": TABLE.to_feather,
    "Arrow stream": as_stream,
    "ORC": TABLE.to_orc,
    "ARFF": as_arff,
    "bzip2": lambda path: Path(path).write_bytes(
        bz2.compress(TABLE.to_csv(index=False).encode(), 1)
    ),
    "single quotes": lambda path: TABLE.to_csv(path, index=False, quotechar="'", quoting=1),
    "packed HDF5": as_packed_hdf5,
    "classic NetCDF": lambda path: GRID.to_netcdf(path, engine="scipy"),
    "zarr variables": lambda path: GRID.to_zarr(path, consolidated=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_one_table(name):
    WRITERS[name]("table")
    X, y = read("table", target="y")
    np.testing.assert_allclose(np.c_[X[["a", "b"]], y], NUMBERS)
    assert len(X.columns) == 2 or X.kind.tolist() == TABLE.kind.tolist()


def test_parquet_with_partitions_embeddings_and_late_types():
    vectors = rng.random((60, 3), "f4")
    frame = TABLE.assign(
        vector=list(vectors), note=[None, "x"] * 30, year=[2030, 2031] * 30, tags=[[1], []] * 30
    )
    frame.to_parquet("parts", partition_cols=["kind", "year"])
    X, _ = read("parts", target="y", drop="tags")
    order = frame.sort_values("kind", kind="stable").index
    np.testing.assert_array_equal(X[["vector_0", "vector_1", "vector_2"]], vectors[order])
    assert (
        X[["kind", "year"]].to_numpy().tolist()
        == frame.loc[order, ["kind", "year"]].to_numpy().tolist()
    )
    with pytest.raises(ValueError, match="'tags' differ in length"):
        read("parts")
    run("fit parts --target y --drop tags --hidden 9 -o model")
    assert delm.load("model").predict(frame.drop(columns="tags")).shape == (60,)

    pq.write_table(pa.table({"s": [None], "x": [1]}), "0.parquet")
    pq.write_table(pa.table({"s": ["a"], "x": [2]}), "1.parquet")
    assert read("*.parquet")[0].s.fillna("gap").tolist() == ["gap", "a"]
    far = pa.table({"t": [datetime.datetime(9999, 1, 1)]})
    pq.write_table(far, "far", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read("far")[0].t[0].year == 9999


@pytest.mark.parametrize("path", ["delta", "delta/*.parquet"])
def test_a_delta_table_is_refused(path):
    Path("delta/_delta_log").mkdir(parents=True)
    TABLE.to_parquet("delta/0.parquet")
    with pytest.raises(ValueError, match="Delta table"):
        read(path)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["2030-01", "2030-12"], [pd.Timestamp("2030-01"), pd.Timestamp("2030-12")]),
        (["Mar 2030", "03/2031"], [pd.Timestamp("2030-03"), pd.Timestamp("2031-03")]),
        (["13.05.31", "01.02.31"], [pd.Timestamp("2031-05-13"), pd.Timestamp("2031-02-01")]),
        *(
            (texts, texts)
            for texts in (
                ["2010-11", "2011-12", "2012-13"],
                ["07.05.10", "07.10.10", "07.15.00"],
                ["0", "1", "2", "3+"],
            )
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Column 'v'")
def test_values_that_look_like_dates_or_numbers(values, expected):
    Path("a.csv").write_text("v,x\n" + "".join(f"{value},1\n" for value in values * 9))
    assert read("a.csv")[0].v.tolist() == expected * 9


def test_json_under_a_comment_is_not_taken_for_a_csv():
    Path("a.jsonl").write_text("// exported\n" + '{"a": 1, "b": 2}\n' * 3)
    with pytest.raises(ValueError, match=r"Line 1 .* is not JSON"):
        read("a.jsonl")


def test_rows_of_units_and_columns_lined_up_by_eye():
    Path("a.csv").write_text("a,b\n-,kg\n" + "1.5,2\n" * 9)
    with pytest.raises(ValueError, match=r"Line 2 .* 'kg' .* --skip-line 2 "):
        read("a.csv")
    assert read("a.csv", skip_lines=2)[0].to_numpy().tolist() == [[1.5, 2]] * 9
    Path("a.csv").write_text("Sizes,,Costs,\na,b,c,d\n" + "1,2,3,4\n" * 9)
    with pytest.warns(UserWarning, match="above the table"):
        assert list(read("a.csv")[0].columns) == list("abcd")
    for text in ("1.5  2.5\t3\n" * 9, "1.5\t2.5\t3\n" * 8 + "1.5\t\t2.5\t3\n"):
        Path("a.txt").write_text(text)
        assert read("a.txt")[0].to_numpy().tolist() == [[1.5, 2.5, 3]] * 9


def test_images_are_read_as_they_are_shown():
    Path("images/a").mkdir(parents=True)
    pixels, exif = np.zeros((4, 6, 4), "u1"), Image.Exif()
    pixels[0, 0], pixels[0, 1], exif[0x112] = (0, 0, 0, 255), 255, 6
    for suffix in ("png", "tif"):
        Image.fromarray(pixels).save(f"images/a/0.{suffix}", exif=exif)
    X, _ = read("images")
    assert X[:, :3, -1, 0].tolist() == [[0, 255, 128]] * 2


def test_other_small_print():
    Path("a.svm").write_text("1 1:1.0E-4\n0 1:2E0\n")
    assert read("a.svm")[0][:, 1].tolist() == [1e-4, 2]
    encoding = {"X": {"dtype": "i1", "_Unsigned": "true", "_FillValue": -1}}
    xr.Dataset({"X": (("r", "b"), [[200.0, np.nan]])}).to_zarr(
        "x", encoding=encoding, consolidated=False
    )
    np.testing.assert_array_equal(delm.open_dataset("x")[0], [[200, np.nan]])
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["X"], file["y"] = np.eye(2), np.array([[99, 97, 116], [111, 120, 32]], "u2").T
        file["y"].attrs["MATLAB_class"] = np.bytes_("char")
    with open("a.mat", "r+b") as file:
        file.write(b"MATLAB 7.3")
    assert read("a.mat")[1].tolist() == ["cat", "ox"]


def test_a_model_remembers_how_its_file_was_read():
    rows = NUMBERS.fillna(0).to_numpy()
    np.savez("a.npz", inputs=rows[:, :2], outputs=rows[:, 2]), np.save("a.npy", rows)
    NUMBERS.rename(columns={"a": "高さ"}).to_csv("a.csv", index=False, encoding="shift-jis")
    for name, flags in [("a.npz", "outputs"), ("a.npy", "0"), ("a.csv", "y --encoding shift-jis")]:
        run(f"fit {name} --hidden 9 -o model --overwrite --target {flags}")
        run(f"predict model {name} -o out.csv --overwrite")
        assert len(pd.read_csv("out.csv")) == 60
    assert "\\u9ad8" in run("info model", charset="cp1252")


def test_a_workbooks_table_is_found_behind_a_cover_and_a_margin(tmp_path):
    rows = pd.DataFrame({"a": [1.5, 2.5, 3.5], "b": [4.5, 5.5, 6.5]})
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"Exported": ["today"]}).to_excel(book, sheet_name="Cover", index=False)
        rows.to_excel(book, sheet_name="Rows", index=False, startrow=1, startcol=2)
    with pytest.warns(UserWarning, match="have other columns than"):
        delm.convert(tmp_path / "book.xlsx", tmp_path / "d.zarr")
    pd.testing.assert_frame_equal(delm.open_dataset(tmp_path / "d.zarr")[0].compute(), rows)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_svmlight_with_any_line_ending(tmp_path, end):
    (tmp_path / "rows").write_bytes(end.join(["# é", "1 1:2.5 2:3", "0 2:4", ""]).encode())
    delm.convert(tmp_path / "rows", tmp_path / "d.zarr")
    X, y = delm.open_dataset(tmp_path / "d.zarr")
    assert (X.compute().tolist(), y.compute().tolist()) == ([[0, 2.5, 3], [0, 0, 4]], [1, 0])


def test_a_workbook_gives_every_sheet_of_the_same_columns(tmp_path):
    rows = pd.DataFrame({"a": [1.5, 2, 3], "b": ["x", "y", "z"], "t": [1, 2, 3]})
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Notes": ["By hand"]}).to_excel(book, sheet_name="About", index=False)
        rows[:2].to_excel(book, sheet_name="May", index=False)
        rows[["t", "b", "a"]].to_excel(book, sheet_name="June", index=False, startrow=2)
    with pytest.warns(UserWarning, match="'About'"):
        delm.convert(path, tmp_path / "a.zarr", target="t")
    assert delm.open_dataset(tmp_path / "a.zarr")[0].a.compute().tolist() == [1.5, 2, 1.5, 2, 3]


def test_svmlight_with_several_labels_a_row(tmp_path):
    (tmp_path / "a.svm").write_text("0,2 1:0.5\n1 2:1\n 1:2\n")
    delm.convert(tmp_path / "a.svm", tmp_path / "a.zarr")
    found = delm.open_dataset(tmp_path / "a.zarr")[1].compute()
    assert found.tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]


def test_hdf5_after_a_block_of_the_users_own(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=4096) as file:
        file["X"] = np.eye(3)
    delm.convert(tmp_path / "a.h5", tmp_path / "a.zarr")
    np.testing.assert_array_equal(delm.open_dataset(tmp_path / "a.zarr")[0], np.eye(3))


@pytest.mark.parametrize("writer", ["dask", "polars", "pandas"])
def test_partitions_as_other_programs_write_them(tmp_path, writer):
    rows, path = pd.DataFrame({"a": [1.0, -999, 3], "g": ["01", "02", "02"]}), tmp_path / "table"
    {
        "dask": lambda: dd.from_pandas(rows, 1).to_parquet(path, partition_on="g"),
        "polars": lambda: pl.from_pandas(rows).write_parquet(path, partition_by="g"),
        "pandas": lambda: rows.to_parquet(path, partition_cols="g"),
    }[writer]()
    delm.convert(path, tmp_path / "a.zarr", na="-999")
    found = delm.open_dataset(tmp_path / "a.zarr")[0].compute()
    assert found.fillna(0).to_dict("list") == {"a": [1, 0, 3], "g": ["01", "02", "02"]}
    (path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta"):
        delm.convert(path / "g=02", tmp_path / "b.zarr")


def test_an_image_is_known_by_its_content():
    for name in ("a/0.jpg", "a/1.jfif", "b/0.jpe"):
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(Path("images", name), "JPEG")
    Path("images/b/notes.txt").write_text("Taken in May")
    assert read("images")[1].tolist() == ["a", "a", "b"]


def test_an_append_of_svmlight_loses_no_feature():
    Path("a.svm").write_text("1 1:0.5 2:1\n0 1:0.25\n")
    Path("b.svm").write_text("1 1:0.5 7:1\n")
    delm.convert("a.svm", "rows.zarr")
    with pytest.raises(ValueError, match="the feature 7"):
        delm.convert("b.svm", "rows.zarr", append=True)
    assert delm.open_dataset("rows.zarr")[0].shape == (2, 3)


def test_a_column_of_bytes_is_named():
    pd.DataFrame({"a": [1, 2], "photo": [b"\xff\xd8", b"\xff"]}).to_parquet("a.parquet")
    with pytest.raises(ValueError, match=r"'photo'.*--drop"):
        read("a.parquet")
