import numpy as np

from delm.datasets._files import DataHome, check_md5, check_split, locate, read_bytes

_MIRROR = "https://storage.googleapis.com/cvdf-datasets/mnist"
# For each split: the file names' prefix, and the MD5 of the decompressed images and labels.
_SPLITS = {
    "train": ("train", "6bbc9ace898e44ae57da46a324031adb", "a25bea736e30d166cdddb491f175f624"),
    "test": ("t10k", "2646ac647ad5339dbf082846283269ea", "27ae3e4e09519cfbb04c329615203637"),
}


def load_mnist(
    split: str = "train", *, data_home: DataHome = None
) -> tuple[np.ndarray, np.ndarray]:
    """Load the MNIST digits of Yann LeCun and Corinna Cortes.

    Parameters
    ----------
    split : {"train", "test"}, default="train"
        60,000 or 10,000 rows.
    data_home : path, optional
        A folder with the published files in ``mnist/``. They are downloaded if missing.

    Returns
    -------
    X : uint8 ndarray of shape (n_rows, 28, 28)
    y : uint8 ndarray of shape (n_rows,)
    """
    check_split(split, _SPLITS)
    prefix, images_md5, labels_md5 = _SPLITS[split]

    def read(name: str, md5: str, header_bytes: int) -> np.ndarray:
        path = locate("mnist", f"{_MIRROR}/{prefix}-{name}-ubyte.gz", data_home)
        content = read_bytes(path)
        check_md5(content, md5, path)
        return np.frombuffer(content, np.uint8, offset=header_bytes).copy()

    images = read("images-idx3", images_md5, 16).reshape(-1, 28, 28)
    return images, read("labels-idx1", labels_md5, 8)
