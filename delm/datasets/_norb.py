import gzip
import struct
import zlib
from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np

from delm.datasets._files import GZIP_MAGIC, DataHome, check_split, corrupt_file_error, locate

_FOLDER_URL = "https://cs.nyu.edu/~ylclab/data/norb-v1.0-small"
# For each split: the file names' stem, and the MD5 of the gzipped images and labels.
_SPLITS = {
    "train": (
        "5x46789x9x18x6x2x96x96-training",
        "66054832f9accfe74a0f4c36a75bc0a2",
        "23c8b86101fbf0904a000b43d3ed2fd9",
    ),
    "test": (
        "5x01235x9x18x6x2x96x96-testing",
        "e4ad715691ed5a3a5f138751a4ceb071",
        "5aa791cd7e6016cf957ce9bdb93b8603",
    ),
}
_CLASSES = np.array(["animal", "human", "plane", "truck", "car"])
_MAGIC = {"u1": 0x1E3D4C55, "<i4": 0x1E3D4C54}
_N_ROWS = 24_300
_BATCH_ROWS = 500


def load_norb(split: str = "train", *, data_home: DataHome = None) -> tuple[np.ndarray, np.ndarray]:
    """Load small NORB (LeCun, Huang and Bottou, 2004): stereo pairs of toys, for research use.

    The 96×96 images are down-sampled to 32×32 by averaging. Their lighting varies widely, so
    train with ``normalize_rows=True`` and ``whiten=True``.

    Parameters
    ----------
    split : {"train", "test"}, default="train"
        24,300 rows each.
    data_home : path, optional
        A folder with the published files in ``norb/``. They are downloaded if missing.

    Returns
    -------
    X : uint8 ndarray of shape (n_rows, 2, 32, 32)
    y : str ndarray of shape (n_rows,)
        "animal", "human", "plane", "truck" or "car".
    """
    check_split(split, _SPLITS)
    stem, *hashes = _SPLITS[split]
    images, labels = (
        locate("norb", f"{_FOLDER_URL}/smallnorb-{stem}-{part}.mat.gz", data_home, f"md5:{md5}")
        for part, md5 in zip(("dat", "cat"), hashes, strict=True)
    )
    codes = np.concatenate(list(_batches(labels, "<i4", ())))
    if codes.min() < 0 or codes.max() >= len(_CLASSES):
        raise corrupt_file_error(labels, "it holds labels other than 0 to 4")
    X = np.concatenate([_down_sample(batch) for batch in _batches(images, "u1", (2, 96, 96))])
    if len(X) != len(codes):
        raise corrupt_file_error(labels, f"it has {len(codes)} labels for {len(X)} images")
    return X, _CLASSES[codes]


def _down_sample(images: np.ndarray) -> np.ndarray:
    sums = images.reshape(-1, 2, 32, 3, 32, 3).sum(axis=(3, 5), dtype=np.uint16)
    return ((sums + 4) // 9).astype(np.uint8)


def _batches(path: Path, dtype: str, row_shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Stream the rows of a NORB binary matrix file, after checking its header.

    The header is int32: a magic number, the rank and at least three sizes. Values follow in C
    order.
    """
    rank = 1 + len(row_shape)
    row_bytes = prod(row_shape) * np.dtype(dtype).itemsize
    header = struct.Struct(f"<{2 + max(3, rank)}i")
    with path.open("rb") as raw:
        file = gzip.open(raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw  # noqa: SIM115
        try:
            magic, found_rank, n_rows, *sizes = header.unpack(file.read(header.size))
            found = (magic, found_rank, *sizes[: rank - 1])
            if found != (_MAGIC[dtype], rank, *row_shape) or not 0 < n_rows <= _N_ROWS:
                raise corrupt_file_error(path, "its header is not that of small NORB")
            for start in range(0, n_rows, _BATCH_ROWS):
                size = min(_BATCH_ROWS, n_rows - start) * row_bytes
                content = file.read(size)
                if len(content) < size:
                    raise corrupt_file_error(path, "it ends early")
                yield np.frombuffer(content, dtype).reshape(-1, *row_shape)
            if file.read(1):  # reading to the end also checks the archive's CRC
                raise corrupt_file_error(path, "it is longer than its header says")
        except (OSError, EOFError, zlib.error, struct.error) as error:
            raise corrupt_file_error(path, str(error)) from error
