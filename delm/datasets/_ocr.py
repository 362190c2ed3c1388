import codecs
import random

import numpy as np

from delm.datasets._files import DataHome, check_md5, check_split, locate, read_bytes

_URL = "https://ai.stanford.edu/~btaskar/ocr/letter.data.gz"
_ARCHIVE_HASH = "sha256:4ef9522ffeaa68cad889ad8d02ad3fca411fe6a656546c236a183866157b3b34"
# The MD5 of only the letters and pixels, so that line endings and spacing do not matter.
_CONTENT_MD5 = "509b7d6ade0513b4fc65b7b8a96748dc"
_N_ROWS = 52_152
_SPLITS = {"train": slice(42_152), "test": slice(42_152, None)}


def load_ocr(split: str = "train", *, data_home: DataHome = None) -> tuple[np.ndarray, np.ndarray]:
    """Load the handwritten letters collected by Rob Kassel and prepared by Ben Taskar.

    The rows are shuffled and split as in Hugo Larochelle's MLPython, which published results use.

    Parameters
    ----------
    split : {"train", "test"}, default="train"
        42,152 or 10,000 rows. By custom, the last 10,000 training rows are for validation.
    data_home : path, optional
        A folder with the published file in ``ocr/``. It is downloaded if missing.

    Returns
    -------
    X : uint8 ndarray of shape (n_rows, 16, 8)
        Pixels of 0 or 1.
    y : str ndarray of shape (n_rows,)
        The letters "a" to "z".
    """
    check_split(split, _SPLITS)
    path = locate("ocr", _URL, data_home, _ARCHIVE_HASH)
    lines = (line.split() for line in read_bytes(path).removeprefix(codecs.BOM_UTF8).splitlines())
    content = b"".join(b"".join(fields[1:2] + fields[6:]) for fields in lines)
    check_md5(content, _CONTENT_MD5, path)
    table = np.frombuffer(content, np.uint8).reshape(_N_ROWS, -1)[_shuffled_order()[_SPLITS[split]]]
    return (table[:, 1:] - ord("0")).reshape(-1, 16, 8), table[:, 0].view("S1").astype(str)


def _shuffled_order() -> list[int]:
    """Return the row order of the published split, by reproducing Python 2's `random.shuffle`."""
    order, rng = list(range(_N_ROWS)), random.Random(12345)
    for i in range(_N_ROWS - 1, 0, -1):
        j = int(rng.random() * (i + 1))
        order[i], order[j] = order[j], order[i]
    return order
