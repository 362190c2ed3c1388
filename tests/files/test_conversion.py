"""Every format gives back the rows that were saved in it."""

import gzip
import io
import shutil
import struct

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import xarray
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from sklearn.datasets import dump_svmlight_file

import delm
from delm.files.readers import arrays as array_readers

X = np.random.default_rng(0).integers(1, 99, (30, 4)) / 4
Y = np.arange(30) % 3


@pytest.fixture(autouse=True)
def small_pieces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(array_readers, "PIECE_BYTES", 200)
    monkeypatch.setattr("delm.data.zarr_arrays.READ_BYTES", 230)


def converted(inputs, **options):
    delm.convert(inputs, "out.zarr", **{"overwrite": not options.get("append")} | options)
    return [part if part is None else part.compute() for part in delm.open_dataset("out.zarr")]


def idx(array):
    code = {
        np.dtype(name).newbyteorder("="): code for code, name in array_readers.IDX_TYPES.items()
    }[array.dtype]
    header = struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def hdf5(stream, prefix=b"", **datasets):
    with h5py.File("made.h5", "w", userblock_size=512 * bool(prefix)) as file:
        file.update(datasets)
    with open("made.h5", "rb") as made:
        stream.write(prefix + made.read()[len(prefix) :])


FORMATS = {
    "npz": (lambda f: np.savez(f, X=X, y=Y), {}),
    "named npz": (
        lambda f: np.savez_compressed(f, a=np.asfortranarray(X), b=Y, c=Y),
        {"x": "a", "target": "B"},
    ),
    "npy": (lambda f: np.save(f, np.c_[Y, X]), {"target": 0}),
    "fortran npy": (
        lambda f: np.save(f, np.asfortranarray(np.c_[X, Y]).astype(">f4", order="K")),
        {"target": -1},
    ),
    "hdf5": (lambda f: hdf5(f, **{"train/pixels": X, "labels": Y}), {}),
    "mat": (lambda f: scipy.io.savemat(f, {"X": X, "y": Y}), {}),
    "sparse mat": (
        lambda f: scipy.io.savemat(f, {"X": scipy.sparse.csc_array(X), "y": Y[:, None]}),
        {},
    ),
    "mat 7.3": (lambda f: hdf5(f, b"MATLAB 7.3 MAT-file", X=X.T, y=Y[None] * 1.0), {}),
    "svmlight": (lambda f: dump_svmlight_file(X, Y, f, comment="made"), {}),
    "parquet": (
        lambda f: (
            pd.DataFrame(X, columns=list("abcd"), index=Y)
            .assign(Label=Y)
            .to_parquet(f, row_group_size=7)
        ),
        {"target": "label"},
    ),
}


def saved(form):
    FORMATS[form][0](stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize("form", FORMATS)
def test_formats(tmp_path, form):
    (tmp_path / "data").write_bytes(saved(form))
    features, labels = converted("data", **FORMATS[form][1])
    np.testing.assert_array_equal(features, X)
    np.testing.assert_array_equal(labels, Y, strict=True)


@pytest.mark.parametrize("form", sorted(set(FORMATS) - {"svmlight"}))
def test_a_file_cut_short_is_refused(tmp_path, form):
    (tmp_path / "data").write_bytes(saved(form)[:-40])
    with pytest.raises(ValueError, match="damaged or cut short"):
        converted("data", **FORMATS[form][1])
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (struct.pack(">2xBB3I", 8, 3, 2**31, 2**31, 2**31), "at most"),
        (struct.pack(">2xBB2I", 8, 2, 2**32 - 1, 9) + bytes(90), "promises"),
        (npy(X).replace(b"(30, 4), }          ", b"(30, 40000000000), }"), "at most"),
        (npy(np.array([{}])), "only pickle"),
        (b"1 2000000000:1\n", "limit"),
        (b"1 1:1\n2 1:1 x:y\n", "Line 2"),
    ],
)
def test_absurd_files_are_refused(tmp_path, content, message):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        converted("data")


@given(
    arrays.arrays(
        st.sampled_from(["u1", "i2", "f4", "f8"]),
        arrays.array_shapes(min_dims=2, max_dims=3, max_side=20),
    ),
    st.lists(st.integers(1, 19), max_size=3),
    st.sampled_from(
        [idx, npy, lambda a: npy(np.asfortranarray(a)), lambda a: gzip.compress(idx(a))]
    ),
)
def test_appends_lose_no_value(tmp_path, array, cuts, encode):
    shutil.rmtree("out.zarr", ignore_errors=True)
    for part in filter(len, np.split(array, sorted(cuts))):
        (tmp_path / "part").write_bytes(encode(part))
        result, _ = converted("part", append=True)
    np.testing.assert_array_equal(result, array, strict=True)


@given(
    st.lists(
        st.tuples(st.integers(-(2**62), 2**62), st.text(max_size=5) | st.none(), st.booleans()),
        min_size=1,
        max_size=90,
    ),
    st.integers(0, 90),
)
def test_appends_to_a_table_lose_no_value(monkeypatch, rows, cut):
    monkeypatch.setattr("delm.storage.tables.READ_BYTES", 1)
    shutil.rmtree("out.zarr", ignore_errors=True)
    frame = pd.DataFrame(rows, columns=list("abc")).astype({"b": "string"})
    for part in filter(len, [frame[:cut], frame[cut:][list("cab")]]):
        part.to_parquet("part")
        result, _ = converted("part", append=True)
    pd.testing.assert_frame_equal(result[list("abc")], frame, check_dtype=False)


def test_a_failed_append_leaves_the_dataset_as_it_was(tmp_path):
    delm.write_dataset("out.zarr", X, Y)
    (tmp_path / "good").write_bytes(saved("npz"))
    (tmp_path / "bad").write_bytes(saved("npz")[:-40])
    with pytest.raises(ValueError, match="cut short"):
        converted(["good", "good", "bad"], append=True)
    np.testing.assert_array_equal(delm.open_dataset("out.zarr")[0], X)
    np.testing.assert_array_equal(converted("good", append=True)[1], np.r_[Y, Y])


def test_idx_files_find_their_labels(tmp_path):
    (tmp_path / "t-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(X.reshape(-1, 2, 2))))
    (tmp_path / "t-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(Y.astype("u1"))))
    images, labels = converted("t-images-idx3-ubyte.gz")
    assert (images.shape, labels.tolist()) == ((30, 2, 2), Y.tolist())
    np.save("few.npy", Y[1:])
    with pytest.raises(ValueError, match="more rows than targets"):
        converted("t-images-idx3-ubyte.gz", labels="few.npy")


def test_a_pattern_is_read_in_natural_order_and_split_at_random():
    frame = pd.DataFrame({"row": np.arange(1100), "b": 1.5})
    for i in range(11):
        frame[100 * i : 100 * i + 100].iloc[:, :: (-1) ** i].to_csv(f"part-{i}.csv", index=False)
    assert converted("part-*.csv")[0].equals(frame)
    train, _ = converted("part-*.csv", test_path="test.zarr", test_fraction=0.25)
    test = delm.open_dataset("test.zarr")[0].compute()
    assert sorted([*train["row"], *test["row"]]) == list(range(1100))
    assert 230 < len(test) < 320


def test_a_folder_of_images(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (4, 5, 7, 3), "u1")
    for name, image in zip(["a/1.png", "a/2.bmp", "b/1.PNG", "b/2.png"], pixels, strict=True):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "set" / name)
    (tmp_path / "set/a/._1.png").write_text("not an image")
    images, labels = converted("set")
    np.testing.assert_array_equal(images, pixels)
    assert labels.tolist() == list("aabb")
    Image.new("L", (9, 9)).save("set/b/3.png")
    with pytest.raises(ValueError, match="--image-size"):
        converted("set")
    assert converted("set", image_size=(4, 6))[0].shape == (5, 4, 6, 3)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": 0.25, "add_offset": 10, "_FillValue": -1000},
        {"_FillValue": -9999.0},
    ],
)
def test_xarrays_packing_is_undone_also_in_a_zip(zarr_format, encoding):
    gappy = np.where(X > 20, np.nan, X)
    dataset = xarray.Dataset({"X": (["row", "band"], gappy), "y": ("row", Y)})
    dataset.to_zarr("x.zarr", zarr_format=zarr_format, encoding={"X": encoding}, consolidated=False)
    for path in ["x.zarr", shutil.make_archive("x", "zip", ".", "x.zarr")]:
        for found, expected in zip(
            [*delm.open_dataset(path), *converted(path)], [gappy, Y] * 2, strict=True
        ):
            np.testing.assert_array_equal(found, expected)
    direct = delm.RandomFeatures(3, missing="impute").fit(zarr.open_array("x.zarr/X"))
    np.testing.assert_allclose(
        direct.transform(gappy).std(), direct.transform(zarr.open_array("x.zarr/X")).std().compute()
    )


@pytest.mark.slow
def test_s3(s3):
    options = {"storage_options": s3.storage_options}
    s3.pipe(
        "bucket/in.csv.gz",
        gzip.compress(pd.DataFrame(X).add_prefix("c").assign(y=Y).to_csv(index=False).encode()),
    )
    delm.convert("s3://bucket/*.gz", "s3://bucket/data", target="y", **options)
    delm.convert("s3://bucket/in.csv.gz", "s3://bucket/data", append=True, **options)
    features, labels = delm.open_dataset("s3://bucket/data", **options)
    model = delm.ELMClassifier(50, alpha=1e-6).fit(features, labels)
    for overwrite in (False, True):
        model.save("s3://bucket/model", overwrite=overwrite, **options)
    delm.write_array(
        "s3://bucket/out", delm.load("s3://bucket/model", **options).predict(features), **options
    )
    assert delm.open_dataset("s3://bucket/out", **options)[0].compute().tolist() == [*Y, *Y]
