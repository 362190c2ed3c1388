import gzip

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


@pytest.mark.parametrize("content", [b"1\ta\t2", gzip.compress(b"1\ta\t2" * 99)[:-9]])
def test_the_wrong_file_is_refused(tmp_path, content):
    (tmp_path / "ocr").mkdir()
    (tmp_path / "ocr/letter.data.gz").write_bytes(content)
    with pytest.raises(ValueError, match="is not the published file"):
        delm.datasets.load_ocr(data_home=tmp_path)


def test_a_failed_download_names_the_way_round(monkeypatch):
    monkeypatch.delenv("DELM_DATA", raising=False)
    with pytest.raises(OSError, match=r"Could not download https://.*set DELM_DATA"):
        delm.datasets.load_mnist()
