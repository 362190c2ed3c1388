import numpy as np

from delm.datasets._files import DataHome, check_split, corrupt_file_error, locate

_URL = "https://raw.githubusercontent.com/sktime/sktime/main/sktime/datasets/data/JapaneseVowels"
_SIZES = {"train": 270, "test": 370}
_N_CHANNELS = 12


def load_japanese_vowels(
    split: str = "train", *, data_home: DataHome = None
) -> tuple[list[np.ndarray], np.ndarray]:
    """Load Japanese Vowels (Kudo, Toyama and Shimbo, 1999): time series from nine speakers.

    Parameters
    ----------
    split : {"train", "test"}, default="train"
        270 or 370 utterances.
    data_home : path, optional
        A folder with the .ts files in ``japanese_vowels/``. They are downloaded if missing.

    Returns
    -------
    X : list of ndarray of shape (n_steps, 12)
    y : ndarray of shape (n_utterances,)
        The speaker, from 1 to 9.
    """
    check_split(split, _SIZES)
    path = locate("japanese_vowels", f"{_URL}/JapaneseVowels_{split.upper()}.ts", data_home)
    try:
        rows = [line.split(":") for line in path.read_text("utf-8").partition("@data")[2].split()]
        X = [np.array([channel.split(",") for channel in row[:-1]], float).T for row in rows]
        y = np.array([int(row[-1]) for row in rows])
    except ValueError as error:
        raise corrupt_file_error(path, str(error)) from error
    if len(X) != _SIZES[split] or any(item.shape[1:] != (_N_CHANNELS,) for item in X):
        raise corrupt_file_error(path, "it has other sizes")
    return X, y
