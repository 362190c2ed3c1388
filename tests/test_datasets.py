import gzip
from pathlib import Path

import numpy as np
import pooch
import pytest

import delm


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def refuse(url, *_, **__):
        raise OSError(url)

    monkeypatch.setattr(pooch, "retrieve", refuse)
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")


def test_ocr_has_the_published_split(real_data):
    lines = gzip.decompress((real_data("ocr") / "letter.data.gz").read_bytes()).splitlines()
    X, y = delm.datasets.load_ocr()
    assert (X.shape, len(set(y))) == ((42_152, 16, 8), 26)
    for row, line in enumerate([8110, 9346, 20302]):
        fields = lines[line].decode().split()
        assert (y[row], X[row].ravel().tolist()) == (fields[1], list(map(int, fields[6:])))
    assert delm.datasets.load_ocr("test")[0].shape == (10_000, 16, 8)


def test_ocr_reads_however_it_was_saved(real_data, tmp_path):
    text = gzip.decompress((real_data("ocr") / "letter.data.gz").read_bytes())
    (tmp_path / "ocr").mkdir()
    (tmp_path / "ocr/letter.data").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n"))
    np.testing.assert_equal(delm.datasets.load_ocr(data_home=tmp_path), delm.datasets.load_ocr())


def test_mnist(real_data):
    real_data("mnist")
    X, y = delm.datasets.load_mnist()
    X_test, y_test = delm.datasets.load_mnist("test")
    assert (X.shape, X_test.shape) == ((60_000, 28, 28), (10_000, 28, 28))
    assert (y[:5].tolist(), y_test[:5].tolist()) == ([5, 0, 4, 1, 9], [7, 2, 1, 0, 4])
    assert delm.ELMClassifier(1000, random_state=0).fit(X, y).score(X_test, y_test) > 0.935


@pytest.mark.parametrize(
    "content", [b"1\ta\t2", gzip.compress(b"1\ta\t2" * 99)[:-9]], ids=["other", "cut"]
)
def test_the_wrong_file_is_refused(tmp_path, content):
    (tmp_path / "ocr").mkdir()
    (tmp_path / "ocr/letter.data.gz").write_bytes(content)
    with pytest.raises(ValueError, match="is not the published file"):
        delm.datasets.load_ocr(data_home=tmp_path)


def test_a_failed_download_names_the_way_round(monkeypatch):
    monkeypatch.delenv("DELM_DATA", raising=False)
    with pytest.raises(OSError, match=r"Could not download https://.*set DELM_DATA"):
        delm.datasets.load_mnist()


def write_norb(home, images, labels, pack=gzip.compress, edit=lambda content: content):
    (home / "norb").mkdir()
    stem = home / "norb/smallnorb-5x01235x9x18x6x2x96x96-testing"
    header = np.array([0x1E3D4C55, 4, *images.shape], "<i4").tobytes()
    Path(f"{stem}-dat.mat.gz").write_bytes(pack(edit(header + images.tobytes())))
    header = np.array([0x1E3D4C54, 1, len(labels), 1, 1], "<i4").tobytes()
    Path(f"{stem}-cat.mat.gz").write_bytes(pack(header + np.array(labels, "<i4").tobytes()))


@pytest.mark.parametrize("pack", [gzip.compress, bytes])
def test_norb_in_its_published_format(tmp_path, monkeypatch, pack):
    monkeypatch.setattr("delm.datasets._norb._BATCH_ROWS", 2)
    images = np.random.default_rng(0).integers(256, size=(5, 2, 96, 96), dtype=np.uint8)
    write_norb(tmp_path, images, [4, 0, 1, 2, 3], pack)
    X, y = delm.datasets.load_norb("test", data_home=tmp_path)
    means = sum(images[..., i::3, j::3] / 9 for i in range(3) for j in range(3))
    np.testing.assert_array_equal(X, means.round().astype(np.uint8), strict=True)
    assert y.tolist() == ["car", "animal", "human", "plane", "truck"]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 1], {"edit": lambda content: content[:-1]}, "ends early"),
        ([0, 1], {"edit": lambda content: content + b"0"}, "longer than its header"),
        ([0, 1], {"edit": lambda content: content[:9]}, "not the published file"),
        ([0, 1], {"edit": lambda content: b"MATLAB" + content}, "header"),
        (
            [0, 1],
            {"edit": lambda content: content[:8] + b"\xff\xff\xff\x7f" + content[12:]},
            "header",
        ),
        ([0, 1], {"pack": lambda content: gzip.compress(content)[:-3]}, "not the published file"),
        ([0, 5], {}, "labels other than 0 to 4"),
        ([0], {}, "1 labels for 2 images"),
    ],
)
def test_damaged_norb_is_refused(tmp_path, labels, options, message):
    write_norb(tmp_path, np.zeros((2, 2, 96, 96), np.uint8), labels, **options)
    with pytest.raises(ValueError, match=message):
        delm.datasets.load_norb("test", data_home=tmp_path)
